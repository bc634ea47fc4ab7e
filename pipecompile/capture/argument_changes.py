"""What a call does to the containers that it is given. It is traced on copies, so the caller's stay as they were.

labels = inputs.pop("labels")     shows only if the same dictionary is passed again
collected.append(h)               may show at once
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import CodeType
from typing import Any, NamedTuple

from pipecompile.capture.bytecode import line_changing, line_with_local
from pipecompile.capture.places import MISSING
from pipecompile.capture.python_state import Snapshot
from pipecompile.compat import tracing


class ArgumentChange(NamedTuple):
    argument: str
    path: str
    """Of the entry."""
    at: str
    """For a message: the line, if it is known."""
    is_removal: bool


class WatchedArguments:
    """Make this before the call."""

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        self._snapshots = tracing.for_real(
            lambda: {name: Snapshot({name: value}, follows_code=False) for name, value in arguments.items()}
        )

    def changes(self, codes: Sequence[CodeType]) -> Iterator[ArgumentChange]:
        """`codes` are the functions that have run."""
        for name, snapshot in self._snapshots.items():
            for place in tracing.for_real(snapshot.changed_places):
                line = line_changing(place.path, codes) if isinstance(place.key, str) else None
                line = line or line_with_local(name, codes)
                yield ArgumentChange(name, place.path, f" at {line}" if line else "", place.get() is MISSING)


def about_writes(changes: Iterable[ArgumentChange]) -> list[str]:
    """A warning for each argument that gains an entry, or has one replaced."""
    writes = {change.argument: change for change in reversed(list(changes)) if not change.is_removal}
    return [
        f"the model sets {change.path}{change.at}, and your {name!r} does not get that value, as it would in eager. "
        "Return the value, or change a copy of the container there."
        for name, change in writes.items()
    ]
