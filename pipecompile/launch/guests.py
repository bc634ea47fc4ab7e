"""Let a second model use the same processes and connections, with tensors and programs of its own."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from pipecompile.launch.cluster import Arguments, Cluster, Facts
from pipecompile.runtime.rank import Rank

T = TypeVar("T")
_guests: weakref.WeakKeyDictionary[Rank, dict[int, Rank]] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class _AsGuest(Generic[T]):
    """A command for the second `Rank` that a process has for this guest."""

    guest: int
    command: Callable[..., T]

    @property
    def __name__(self) -> str:
        return self.command.__name__

    def __call__(self, host: Rank, *arguments: Any) -> T:
        guests = _guests.setdefault(host, {})
        if self.guest not in guests:
            guests[self.guest] = Rank(host.index, host.state.device, host.transport)
        return self.command(guests[self.guest], *arguments)


class GuestCluster:
    """A `Cluster` on the ranks of another. Their commands take turns, so their transfers cannot cross."""

    def __init__(self, host: Cluster, guest: int) -> None:
        self._host, self._guest = host, guest
        self.device, self.threads, self.index = host.device, host.threads, host.index

    def call(self, command: Callable[..., T], arguments: Arguments, facts: Facts = dict) -> list[T]:
        return self._host.call(_AsGuest(self._guest, command), arguments, lambda: {"model": self._guest, **facts()})

    def read(self, command: Callable[..., T], arguments: Mapping[int, tuple[Any, ...]]) -> dict[int, T]:
        return self._host.read(_AsGuest(self._guest, command), arguments)

    def from_first(self, compute: Callable[[], T]) -> T:
        return self._host.from_first(compute)

    def gather(self, value: T) -> list[T]:
        return self._host.gather(value)

    def agree(self, facts: Facts) -> None:
        self._host.agree(facts)

    def linger(self) -> None:
        self._host.linger()

    def close(self) -> None:
        """The ranks end with their host."""
