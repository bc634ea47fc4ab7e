"""Reaching the files from all processes, so that an error in one is raised in each."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TypeVar

from pipecompile.errors import CheckpointError
from pipecompile.launch.cluster import Arguments, Cluster
from pipecompile.runtime.checkpoint_files import DataFileWriter, Saved, SavedTensor
from pipecompile.runtime.checkpoints import attempt

T = TypeVar("T")


def on_ranks(cluster: Cluster, command: Callable[..., T], arguments: Arguments) -> list[T]:
    """Like `cluster.call`, but trouble with a file raises CheckpointError and not RankError."""
    replies = cluster.call(attempt, lambda rank: (command, *arguments(rank)))
    for reply in replies:
        if isinstance(reply, CheckpointError):
            raise reply
    return replies


def agreed_path(cluster: Cluster, call: str, path: Any, facts: Mapping[str, object]) -> Path:
    if not isinstance(path, (str, os.PathLike)):
        raise TypeError(f"{call}() takes the path of a folder first, not a {type(path).__name__}")
    if not os.fspath(path):
        raise ValueError(f"the path is empty; give {call}() that of a folder")
    cluster.agree(lambda: {"call": call, "path": os.fspath(path), **facts})
    return cluster.from_first(lambda: Path(path).expanduser().resolve())


@contextmanager
def explained(outcome: str) -> Iterator[None]:
    try:
        yield
    except (OSError, CheckpointError) as error:
        raise CheckpointError(f"{outcome}: {error}") from None


class DriverFile:
    """The data file for what no rank holds. The first process writes it, one value at a time."""

    def __init__(self, cluster: Cluster, path: str, cleanup: ExitStack) -> None:
        self._cluster, self._writer = cluster, DataFileWriter(path)
        self._stack = cleanup.enter_context(ExitStack())
        cluster.from_first(lambda: bool(self._stack.enter_context(self._writer)))

    def write(self, action: Callable[[DataFileWriter], T]) -> T:
        return self._cluster.from_first(lambda: action(self._writer))

    def add(self, value: Any, what: str) -> Saved:
        return self.write(lambda writer: writer.add(value, what))

    def add_tensor(self, tensor: Any) -> SavedTensor:
        return self.write(lambda writer: writer.add_tensor(tensor))

    def close(self) -> None:
        self._cluster.from_first(self._stack.close)


def listed(names: Sequence[str], shown: int = 3) -> str:
    return ", ".join(names[:shown]) + (f" and {len(names) - shown} more" if len(names) > shown else "")
