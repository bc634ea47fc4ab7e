"""Find the rank that keeps the others waiting. Under both launches, a second thread of each rank says what it does."""

from __future__ import annotations

import logging
import sys
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from pipecompile.launch.cluster import Failure
from pipecompile.runtime.places import Stack, model_line, package, user_line
from pipecompile.runtime.rank import Rank
from pipecompile.runtime.transport import Awaited, DistributedTransport

logger = logging.getLogger("pipecompile")

TICK = 0.25
"""Seconds between two looks at a rank."""
ANSWER_SECONDS = 2.0
"""How long a rank has to say what it does."""
BUSY_ANSWER_SECONDS = 60.0
"""The same during slow work, which may hold the interpreter's lock for long."""
MAX_LISTED = 16

_TRAINING = {
    **dict.fromkeys(("run", "resume", "deliver", "profile", "undo", "check_eager_calls"), "a step"),
    **dict.fromkeys(("gradient_norms", "scale_gradients", "zero_grad", "catch_up"), "work on the gradients"),
    **dict.fromkeys(("fetch", "store", "read"), "copying weights or buffers"),  # in chunks, or a step's buffers
    "step_optimizer": "the optimizer's step",
    **dict.fromkeys(("reduce_gradients", "broadcast"), "an exchange of weights or gradients"),
    "time_links": "measuring the links",
    "open_connections": "connecting to the other ranks",
}
"""The commands of a training loop, each with the words for it in a message."""
_SLOW_WORK = {"from_first": "planning or other work for all ranks"}


def is_slow_work(command: str) -> bool:
    """Planning, loading and saving take as long as they take, whatever `timeout` suits a step."""
    return command not in _TRAINING


def patience(timeout: float) -> float:
    """How long a rank is waited for that is at slow work, and answers."""
    return max(10 * timeout, 3600)


def backend_timeout(timeout: float) -> float:
    """The time-out for gloo and NCCL. They must not give up first, since they cannot say which rank has stalled."""
    return 2 * patience(timeout)


@dataclass(frozen=True)
class Status:
    """What a rank is doing, in words, and the ranks that it waits for."""

    doing: str
    awaited: tuple[int, ...] = ()
    waited: float = 0.0
    """For how many seconds."""
    is_slow_work: bool = False


class Observer:
    """Tells what a rank is doing. The rank's thread sets the attributes, and a second thread calls the methods."""

    def __init__(self) -> None:
        self.rank: Rank | None = None
        self.transport: DistributedTransport | None = None
        self.thread = threading.get_ident()
        self.command: str | None = None
        self.awaited: Awaited | None = None
        """A wait for something other than a transfer."""
        self._seen: Awaited | None = None
        self._waited, self._looked = 0.0, time.monotonic()

    def look(self) -> float:
        """Call it every tick. Returns how long the present wait has lasted, not counting a suspension."""
        transport, now = self.transport, time.monotonic()
        transfer = None if transport is None else transport.awaited()
        awaited = transfer or self.awaited
        if awaited is not None and awaited is self._seen:
            self._waited += min(now - self._looked, 4 * TICK)
        else:
            self._waited = 0.0
        self._seen, self._looked = awaited, now
        return self._waited

    def status(self) -> Status:
        waited, awaited, command, rank = self.look(), self._seen, self.command, self.rank
        frame = sys._current_frames().get(self.thread)
        stack: Stack = [] if frame is None else list(traceback.walk_stack(frame))[::-1]
        is_in_library = any(package(frame) == "pipecompile" for frame, _ in stack)
        is_slow = (is_in_library and awaited is None) if command is None else is_slow_work(command)
        instruction = (awaited and awaited.instruction) or (rank and rank.instruction)
        if instruction:
            place = f"in {instruction}"
        elif command is not None:
            place = f"in {(_TRAINING | _SLOW_WORK).get(command, 'loading or saving')}"
        elif awaited:
            place = "at the start of a call"
        else:
            place = "compiling" if is_in_library else "in the script"
        if awaited is not None and (peers := tuple(awaited.peers)):
            return waiting(peers, waited, place, is_slow)
        line = model_line(stack) or user_line(stack)
        return Status(f"is {place}" + (f", at {line.splitlines()[0]}" if line else ""), is_slow_work=is_slow)


def waiting(peers: tuple[int, ...], seconds: float, place: str, is_slow: bool) -> Status:
    whom = f"rank {peers[0]}" if len(peers) == 1 else f"{len(peers)} ranks"
    return Status(f"has waited {seconds:.0f} s for {whom} {place}", peers, seconds, is_slow)


class Inquiry:
    """One round of asking every rank for its status."""

    def __init__(self, ranks: int, timeout: float, is_slow: bool) -> None:
        self.statuses: dict[int, Status] = {}
        self.number = time.monotonic_ns()
        """Goes with the question and its answers, since an answer may come too late for its round."""
        self._ranks, self._timeout = ranks, timeout
        self._deadline = time.monotonic() + (BUSY_ANSWER_SECONDS if is_slow else ANSWER_SECONDS)

    def hear(self, rank: int, number: int, status: Status) -> None:
        if number == self.number:
            self.statuses[rank] = status

    @property
    def is_over(self) -> bool:
        return len(self.statuses) == self._ranks or time.monotonic() > self._deadline

    def failure(self, on_slow_work: Callable[[str], None]) -> Failure | None:
        """The failure of the rank that has stalled. None if no rank has waited too long."""
        statuses = self.statuses
        waiter = max(statuses, key=lambda rank: statuses[rank].waited, default=None)
        if waiter is None or statuses[waiter].waited < self._timeout:
            return None
        waited, culprit = statuses[waiter].waited, _culprit(waiter, statuses)
        if culprit in statuses and statuses[culprit].is_slow_work and waited < patience(self._timeout):
            on_slow_work(f"rank {culprit} {statuses[culprit].doing}")
            return None
        silent = "gives no answer: it is stopped, cut off, or in a call that holds the interpreter's lock"
        listed = [culprit, *(rank for rank in range(self._ranks) if rank != culprit)][:MAX_LISTED]
        lines = [
            f"has stalled: a rank has waited {waited:.0f} seconds for it. If it is only slow, raise timeout.",
            *(f"  rank {rank} {statuses[rank].doing if rank in statuses else silent}" for rank in sorted(listed)),
        ]
        if self._ranks > MAX_LISTED:
            lines.append(f"  and {self._ranks - MAX_LISTED} more")
        return Failure(culprit, "\n".join(lines), True)


class SlowWorkLog:
    """Logs why the time-out has passed without an error, at most once a minute."""

    def __init__(self, timeout: float) -> None:
        self._timeout, self._next = timeout, 0.0

    def __call__(self, text: str) -> None:
        if time.monotonic() >= self._next:
            self._next = time.monotonic() + max(self._timeout, 60)
            logger.warning("pipecompile: %s. The others wait for up to %.0f s.", text, patience(self._timeout))


def _culprit(waiter: int, statuses: Mapping[int, Status]) -> int:
    """Follow the waits to a rank that is silent, or else to one that waits for nobody."""
    reached = list(dict.fromkeys(statuses[waiter].awaited))
    for rank in reached:  # it grows
        if rank not in statuses:
            return rank
        reached += [peer for peer in statuses[rank].awaited if peer not in reached]
    return next((rank for rank in reached if not statuses[rank].awaited), reached[0])
