"""How a step is abandoned: the executor calls `check` before each task, and treats the error as that task's failure."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

_conditions: list[Callable[[], bool]] = []


class AbandonedError(Exception):
    """The rank has skipped the rest of its tasks because it was told to."""


@contextmanager
def abandoning_when(condition: Callable[[], bool]) -> Iterator[None]:
    """Meanwhile a step in this process stops computing as soon as the condition holds."""
    _conditions.append(condition)
    try:
        yield
    finally:
        _conditions.remove(condition)


def check() -> None:
    for condition in _conditions:
        if condition():
            raise AbandonedError
