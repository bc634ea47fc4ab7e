"""An optimizer's `state` while its entries are on the ranks."""

from __future__ import annotations

import weakref
import zlib
from collections import UserDict, defaultdict
from collections.abc import Callable, Mapping
from typing import Any

from pipecompile.errors import PipeCompileError
from pipecompile.launch import wire

Entries = Mapping[Any, Any]


class OptimizerState(UserDict[Any, Any]):
    """The first use after a step fetches the entries. If the script changes them, the next step sends them back."""

    def __init__(self, entries: Entries) -> None:
        self.here: defaultdict[Any, Any] = defaultdict(dict, entries)
        """The entries in this process. Using these fetches nothing."""
        self.fetch: weakref.WeakMethod[Callable[[], Entries]] | None = None
        """Set while the ranks have entries. A parameter that has none there yet gets an empty one."""
        self._checksums: dict[Any, int] | None = None
        """Of what has been fetched."""

    @property
    def data(self) -> dict[Any, Any]:  # type: ignore[override]
        if self.fetch is not None and self._checksums is None:
            if (fetch := self.fetch()) is None:
                raise PipeCompileError(
                    "this state has gone with its optimizer; keep the optimizer, or its state_dict()"
                )
            fetched = fetch()
            self.here.update({key: entry for key, entry in fetched.items() if not _is_empty(entry)})
            self._checksums = {key: _checksum(entry) for key, entry in fetched.items()}
        return self.here

    def __missing__(self, key: Any) -> Any:
        return self.here[key]

    @property
    def is_edited(self) -> bool:
        fetched = self._checksums or {}
        return any(_checksum(self.here.get(key, {})) != checksum for key, checksum in fetched.items())

    def forget(self) -> None:
        """Drop what has been fetched, as a step is about to outdate it."""
        for key in self._checksums or ():
            self.here.pop(key, None)
        self._checksums = None

    def detach(self) -> None:
        """From now on the entries in this process are the state."""
        self.fetch = self._checksums = None

    def copy(self) -> Any:
        return defaultdict(dict, self.data)

    def __reduce__(self) -> Any:
        return self.copy().__reduce__()


def _is_empty(entry: Any) -> bool:
    return isinstance(entry, dict) and not entry


def _checksum(entry: Any) -> int:
    """A version counter would miss a write through `.data`."""
    return zlib.crc32(wire.dumps(entry))
