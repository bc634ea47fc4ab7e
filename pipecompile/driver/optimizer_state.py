"""An optimizer's `state` while its entries are on the ranks."""

from __future__ import annotations

import sys
import weakref
from collections import UserDict, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import nullcontext, suppress
from typing import Any

from torch import Tensor

from pipecompile.errors import OnceWarner, PipeCompileError
from pipecompile.launch import wire

MUCH_TO_REFRESH = 10**8
"""Bytes."""
Entries = Mapping[Any, Any]
Fetch = Callable[[Collection[Any] | None], Entries]
"""Given parameters, or None for everything. A parameter that has no entry on the ranks yet gets an empty one."""


class OptimizerState(UserDict[Any, Any]):
    """The first use after a step fetches the entries. If the script changes them, the next step sends them back.

    What the script goes on holding of them is brought up to date after each step, as the optimizer would have done.
    """

    def __init__(self, entries: Entries) -> None:
        self.here: defaultdict[Any, Any] = defaultdict(dict, entries)
        """The entries in this process. Using these fetches nothing."""
        self._fetch: weakref.WeakMethod[Fetch] | None = None
        """Set while the ranks have entries."""
        self.is_blank = False
        """Whether the latest step has left no entries, as plain SGD's does. Then nothing ends with the ranks."""
        self._checksums: dict[Any, int] = {}
        """Of what has been fetched."""
        self._has_all = False
        self._held: dict[Any, dict[Any, Any]] = {}
        """During a step: what the script holds of each parameter's entry."""
        self._warn_once = OnceWarner()

    @property
    def data(self) -> dict[Any, Any]:  # type: ignore[override]
        if self._fetch is not None and not self._has_all:
            self._take(None)
            self._has_all = True
        return self.here

    def __missing__(self, key: Any) -> Any:
        return self.here[key]

    @property
    def is_edited(self) -> bool:
        return any(wire.fingerprint(self.here.get(key, {})) != checksum for key, checksum in self._checksums.items())

    def attach(self, sent: Iterable[Any], fetch: Fetch) -> None:
        """The ranks have taken over these entries."""
        self.forget()
        for key in sent:
            self.here.pop(key, None)
        self._fetch = weakref.WeakMethod(fetch)

    def forget(self) -> None:
        """Drop what has been fetched, as a step is about to outdate it."""
        for key in self._checksums.keys() & self.here.keys():
            if (held := _pop_held(self.here, key)) is not None and isinstance(key, Tensor):
                self._held[key] = held
        self._checksums, self._has_all, self.is_blank = {}, False, False

    def refresh(self) -> None:
        """After that step."""
        if self._held:
            tensors = [value for entry in self._held.values() for value in entry.values() if isinstance(value, Tensor)]
            self._take(list(self._held))
            if sum(tensor.nbytes for tensor in tensors) > MUCH_TO_REFRESH:
                self._warn_once(
                    "the script still holds the optimizer's state, perhaps in a state_dict(). As in eager that follows "
                    "the training, so every step fetches it from the ranks. Delete it once it is saved, or deepcopy it."
                )

    def detach(self) -> None:
        """From now on the entries in this process are the state."""
        self._fetch = None

    def _fetched(self, parameters: Collection[Any] | None) -> Entries:
        with suppress(PipeCompileError) if self.is_blank else nullcontext():
            if self._fetch is None or (fetch := self._fetch()) is None:
                raise PipeCompileError(
                    "this state has gone with the optimizer that stepped it; keep that one, or its state_dict()"
                )
            return fetch(parameters)
        return {}

    def _take(self, parameters: Collection[Any] | None) -> None:
        for key, entry in self._fetched(parameters).items():
            if key not in self._checksums:
                if key in self._held:
                    self.here[key] = entry = _updated(self._held.pop(key), entry)
                elif not _is_empty(entry):
                    self.here[key] = entry
                self._checksums[key] = wire.fingerprint(entry)
        self._held = {}

    def copy(self) -> Any:
        return defaultdict(dict, self.data)

    def __reduce__(self) -> Any:
        return self.copy().__reduce__()


def _pop_held(entries: dict[Any, Any], key: Any) -> dict[Any, Any] | None:
    """Remove an entry. Returns it if something else refers to it, or else those of its tensors that live on."""
    entry, unshared = entries.pop(key), object()
    if not isinstance(entry, dict):
        return None
    if sys.getrefcount(entry) > sys.getrefcount(unshared):  # a dictionary has no weak references
        return entry
    tensors = weakref.WeakValueDictionary({name: value for name, value in entry.items() if isinstance(value, Tensor)})
    del entry
    return dict(tensors) or None


def _updated(held: dict[Any, Any], new: Mapping[Any, Any]) -> dict[Any, Any]:
    values = dict(new)
    for name, value in new.items():
        old = held.get(name)
        if (
            isinstance(old, Tensor)
            and isinstance(value, Tensor)
            and (old.shape, old.dtype) == (value.shape, value.dtype)
        ):
            old.data.copy_(value)
            values[name] = old
    held.clear()
    held.update(values)
    return held


def _is_empty(entry: Any) -> bool:
    return isinstance(entry, dict) and not entry
