"""The driver's way to the ranks, on which a command that has no result can wait for the next one.

A round trip blocks the script and leaves the devices idle, so an iteration should have few:

    pipe.step(...)             [zero the gradients]  run
    pipe.clip_grad_norm_(...)  [reduce them]         take their norms
    opt.step()                 [scale them]          update and broadcast
    opt.zero_grad()

What stands in brackets was deferred. Every command of a session passes through here and runs after all that was
deferred before it, so none can tell the difference.
"""

from __future__ import annotations

import itertools
import zlib
from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from pipecompile.launch.cluster import Arguments, Cluster, Facts
from pipecompile.runtime.rank import DeferredCommand, Rank

T = TypeVar("T")


@dataclass(frozen=True)
class _AfterDeferred(Generic[T]):
    """A command that first catches up on deferred ones."""

    deferred: tuple[DeferredCommand, ...]
    command: Callable[..., T]

    @property
    def __name__(self) -> str:
        """The launches choose their time-outs and their messages by it."""
        return self.command.__name__

    def __call__(self, rank: Rank, *arguments: Any) -> T:
        rank.catch_up(self.deferred)
        return self.command(rank, *arguments)


class CommandQueue:
    """A `Cluster` that can also defer a command."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self.device, self.threads, self.index = cluster.device, cluster.threads, cluster.index
        self._deferred: list[DeferredCommand] = []
        self._alone: deque[tuple[Callable[..., None], Any]] = deque()
        self._numbers = itertools.count(1)

    def defer(self, command: Callable[..., None], *arguments: Any) -> None:
        """Have every rank run it, with the same arguments, before its next command. If it fails the ranks stop."""
        self._deferred.append(DeferredCommand(next(self._numbers), command, arguments))

    def defer_alone(self, command: Callable[..., None], item: Any) -> None:
        """Likewise for a command that frees a list of items.

        A finalizer may call this. Under torchrun it reaches only this process's rank, so the processes need not agree.
        """
        self._alone.append((command, item))

    def flush(self, facts: Facts = dict) -> None:
        """Run what has been deferred now, in a round trip of its own."""
        if self._deferred:
            deferred = tuple(self._deferred)
            self._cluster.call(Rank.catch_up, lambda rank: (deferred,), self._with_queue(facts))
            self._deferred.clear()

    def call(self, command: Callable[..., T], arguments: Arguments, facts: Facts = dict) -> list[T]:
        if not (deferred := (*self._deferred, *self._take_alone())):
            return self._cluster.call(command, arguments, facts)
        results = self._cluster.call(_AfterDeferred(deferred, command), arguments, self._with_queue(facts))
        # A call that raises may not have reached the ranks. Then these go again, and a rank skips those it has run.
        self._deferred.clear()
        return results

    def read(self, command: Callable[..., T], arguments: Mapping[int, tuple[Any, ...]]) -> dict[int, T]:
        """It does not see what has been deferred, since one process alone cannot have that run."""
        self._cluster.linger()  # the other processes may read later than this one
        return self._cluster.read(command, arguments)

    def agree(self, facts: Facts) -> None:
        self._cluster.agree(self._with_queue(facts))

    def from_first(self, compute: Callable[[], T]) -> T:
        return self._cluster.from_first(compute)

    def gather(self, value: T) -> list[T]:
        return self._cluster.gather(value)

    def linger(self) -> None:
        self._cluster.linger()

    def close(self) -> None:
        self._cluster.close()

    def _take_alone(self) -> list[DeferredCommand]:
        items: dict[Callable[..., None], list[Any]] = defaultdict(list)
        while self._alone:
            command, item = self._alone.popleft()
            items[command].append(item)
        return [DeferredCommand(next(self._numbers), command, (each,)) for command, each in items.items()]

    def _with_queue(self, facts: Facts) -> Facts:
        """Under torchrun, a `zero_grad()` that only some processes call must be noticed."""

        def described() -> Mapping[str, object]:
            if not self._deferred:
                return facts()
            names = ", ".join(deferred.command.__name__ for deferred in self._deferred)
            checksum = zlib.crc32(repr([deferred.arguments for deferred in self._deferred]).encode())
            return {**facts(), "calls before this one": f"{names} (checksum {checksum:08x})"}

        return described
