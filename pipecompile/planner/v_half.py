"""V-Half: a V whose pattern repeats every six slots, and holds about half of 1F1B's activations."""

from __future__ import annotations

from collections import deque
from functools import lru_cache

from pipecompile.ir.plan import Task

PERIOD = 6


def in_flight(ranks: int) -> int:
    """The most micro-batches that a rank holds."""
    return (ranks + 2) // 2


@lru_cache(maxsize=2)
def orders(ranks: int, microbatches: int) -> list[list[Task]]:
    """Go through the pattern's F and B, and give each the first free slot on a grid of equal slots.

    A W is placed only when an F needs its memory. Tasks change places only while a rank fills its memory, and for
    the last micro-batch: that tightens both ends, and leaves the steady state the slack that unequal costs need.
    """
    grids = [_Grid(2 * in_flight(ranks)) for _ in range(ranks)]
    arrival = [0] * microbatches
    for _, rank, task in _pattern(ranks, microbatches):
        is_last = task.microbatch == microbatches - 1
        arrival[task.microbatch] = grids[rank].add(task, arrival[task.microbatch], may_overtake=is_last)
    return [grid.finish() for grid in grids]


def _pattern(ranks: int, microbatches: int) -> list[tuple[int, int, Task]]:
    """The slot and the rank of each F and B, by slot."""
    turn = 3 * ranks + (3 if ranks % 2 == 0 else 0)
    pattern = []
    for rank in range(ranks):
        down, up = rank, 2 * ranks - 1 - rank
        first = {("F", down): 2 * rank, ("F", up): 3 * ranks - 2 - rank}
        first |= {("B", up): turn - 1 + 2 * rank, ("B", down): turn + 3 * ranks - 2 - rank}
        for (kind, stage), slot in first.items():
            for microbatch in range(microbatches):
                pattern.append((slot + PERIOD * microbatch, rank, Task(kind, stage, microbatch)))
    return sorted(pattern)


class _Grid:
    """One rank's slots."""

    def __init__(self, room: int) -> None:
        self._room = room
        """How many more forwards the rank can take before it has to free memory."""
        self._room_from = self._end = 0
        self._slots: dict[int, Task] = {}
        self._after: dict[tuple[str, int], int] = {}
        """By kind and stage, the slot after the latest such task."""
        self._weights: deque[tuple[Task, int]] = deque()
        """The Ws that are not placed yet, each with its earliest slot."""

    def add(self, task: Task, earliest: int, may_overtake: bool) -> int:
        """Place an F or a B, and return the slot after it."""
        if not self._room and not may_overtake:
            earliest = max(earliest, self._end)
        if task.kind == "F" and self._room:
            self._room -= 1
        elif task.kind == "F":
            self._room_from = max(self._room_from, self._place(*self._weights.popleft()))
            earliest = max(earliest, self._room_from)
        end = self._place(task, earliest)
        if task.kind == "B":
            self._weights.append((task._replace(kind="W"), end))
        self._end = max(self._end, end)
        return end

    def finish(self) -> list[Task]:
        for weight in self._weights:
            self._place(*weight)
        return [self._slots[slot] for slot in sorted(self._slots)]

    def _place(self, task: Task, earliest: int) -> int:
        slot = max(earliest, self._after.get((task.kind, task.stage), 0))
        while slot in self._slots:
            slot += 1
        self._slots[slot] = task
        self._after[task.kind, task.stage] = slot + 1
        return slot + 1
