"""The named schedules: where each puts the stages, and in what order a rank runs its tasks.

To add one, write a function `(rank, ranks, chunks, microbatches)` that yields the rank's tasks, and enter it in
`SCHEDULES` at the end of this file. The options, the command line, plan files, the search and the tests all read that
table, and the runtime needs no change. An order that has a formula may return its `Slots`, which is much faster.

`chunks` is the number of stages per rank. Each stage must take its micro-batches in order. An order may list more
micro-batches than there are: the extra ones are dropped, which keeps any order valid.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count

import numpy as np

from pipecompile.errors import PlanError
from pipecompile.ir.plan import Task
from pipecompile.planner import v_half
from pipecompile.planner.candidate import keys_of
from pipecompile.planner.problem import FUSED, KIND_NAMES, SPLIT
from pipecompile.planner.simulator import F, Floats, Ints

Slots = Ints
"""One rank's order as a table [kind, chunk, micro-batch]: it runs its tasks by rising slot."""


def looped(ranks: int, stages: int) -> tuple[int, ...]:
    """The rank of each stage, round and round: 0 1 2 0 1 2."""
    return tuple(stage % ranks for stage in range(stages))


def zigzag(ranks: int, stages: int) -> tuple[int, ...]:
    """The rank of each stage, there and back in a V: 0 1 2 2 1 0."""
    return tuple(min(stage % (2 * ranks), (-1 - stage) % (2 * ranks)) for stage in range(stages))


def gpipe(rank: int, ranks: int, chunks: int, microbatches: int) -> Iterator[Task]:
    """All forwards, then all backwards.

    rank 0  F0 F1 F2 .. .. .. BW0 BW1 BW2
    rank 1  .. F0 F1 F2 BW0 BW1 BW2
    """
    return _staggered(rank, microbatches, {"F": 0, "BW": microbatches})


def one_f_one_b(rank: int, ranks: int, chunks: int, microbatches: int) -> Iterator[Task]:
    """Enough forwards to fill the ranks downstream, then one forward and one backward in turn.

    rank 0  F0 F1 .. .. BW0 F2 BW1 .. BW2
    rank 1  .. F0 BW0 F1 BW1 F2 BW2
    """
    return _staggered(rank, microbatches, {"F": 0, "BW": ranks - 1 - rank})


def zero_bubble(rank: int, ranks: int, chunks: int, microbatches: int) -> Iterator[Task]:
    """ZB-H1: 1F1B with W split off and put off, on rank i by i micro-batches, so that it fills the idle end.

    rank 0  F0 F1 .. B0 W0 F2 B1 W1 B2 W2
    rank 1  .. F0 B0 F1 B1 W0 F2 B2 W1 W2
    """
    return _staggered(rank, microbatches, {"F": 0, "B": ranks - 1 - rank, "W": ranks - 1})


def interleaved(rank: int, ranks: int, chunks: int, microbatches: int) -> Slots:
    """1F1B over several stages per rank. Micro-batches go in groups of `ranks`, through one chunk after another.

    With two ranks and two chunks, rank 0 has stages 0 and 2. Its forwards, as stage.micro-batch, are

    F0.0 F0.1 F2.0 F2.1 | F0.2 F0.3 F2.2 F2.3
    """
    warm_up = 2 * (ranks - 1 - rank) + (chunks - 1) * ranks
    return _in_groups(chunks, microbatches, ranks, lags=(0, warm_up))


def gis(rank: int, ranks: int, chunks: int, microbatches: int, share: float = 1.0) -> Slots:
    """PipeOffload's generalized interleaved schedule: the shortest warm-up, and W split off.

    A group has `share` micro-batches per rank. Smaller groups, down to a share of a half, hold less memory.
    """
    group = math.ceil(share * ranks)
    warm_up = ranks - 1 - rank + (chunks - 1) * group
    return _in_groups(chunks, microbatches, group, lags=(0, warm_up, warm_up))


def pipe_offload(rank: int, ranks: int, chunks: int, microbatches: int) -> Slots:
    """PipeOffload's order: one pattern of time slots, repeated for every micro-batch.

    A rank's first chunks hold their activations longest, so those are the ones worth offloading.
    """
    half = math.ceil(ranks / 2)
    chunk = np.arange(chunks)
    offsets = 3 * half * chunk + 3 * (chunk // (chunks // math.gcd(chunks, half)))
    turn = offsets[-1] + 3 * (ranks - 1 - rank) + 1
    backward = turn + offsets[::-1]
    return np.array([offsets, backward, backward + 1])[:, :, None] + 3 * chunks * np.arange(microbatches)


def zbv(rank: int, ranks: int, chunks: int, microbatches: int) -> Iterator[Task]:
    """ZB-V: fill the memory of 1F1B with forwards on the way down the V and up, then repeat F B W for each stage.

    rank 0  stage 0                 stage 3
    rank 1          stage 1 stage 2
    """
    down, up = rank, 2 * ranks - 1 - rank
    pattern = [("F", down)] * (2 * (ranks - rank) - 1) + [("F", up), ("F", down)] * rank
    pattern += [("F", up), ("B", up), ("W", up)] * (ranks - rank)
    pattern += [("F", down), ("B", down), ("W", down), ("F", up), ("B", up), ("W", up)] * microbatches
    counters = {step: count() for step in pattern}
    return (Task(*step, next(counters[step])) for step in pattern)


def half_memory_v(rank: int, ranks: int, chunks: int, microbatches: int) -> Iterator[Task]:
    """V-Half. Its ranks' orders depend on each other, so `v_half.py` makes them together."""
    return iter(v_half.orders(ranks, microbatches)[rank])


def _in_groups(chunks: int, microbatches: int, size: int, lags: Sequence[int]) -> Slots:
    """Each group of `size` micro-batches goes through the chunks in turn, and back in reverse.

    The kinds take turns and lag as in `_staggered`.
    """
    group, member = np.divmod(np.arange(microbatches), size)
    turns = (group * chunks + np.arange(chunks)[:, None]) * size + member
    return np.array([SPLIT * ((turns if kind == F else turns[::-1]) + lag) + kind for kind, lag in enumerate(lags)])


def _staggered(stage: int, microbatches: int, lags: dict[str, int]) -> Iterator[Task]:
    """Rounds of one task of each kind, each kind lagging by its number of micro-batches."""
    for round_ in range(microbatches + max(lags.values())):
        for kind, lag in lags.items():
            if 0 <= round_ - lag < microbatches:
                yield Task(kind, stage, round_ - lag)


@dataclass(frozen=True)
class Schedule:
    """An entry of `SCHEDULES`."""

    order: Callable[[int, int, int, int], Iterator[Task] | Slots]
    """From (rank, ranks, chunks, microbatches) to that rank's tasks."""
    kinds: int
    """FUSED if the tasks are F and BW, and SPLIT if they are F, B and W."""
    chunks: int | None = 1
    """Stages per rank. None if any number will do."""
    place: Callable[[int, int], tuple[int, ...]] = looped
    """From (ranks, stages) to the rank of each stage."""
    in_flight: Callable[[int], int] | None = None
    """If given, tasks may move into idle time. From the number of ranks to the micro-batches that a rank may hold."""
    offloads: float = 0.0
    """The share of each rank's stages, from its first, that are offloaded whatever the memory limit."""
    idle: float = 1.0
    """The share of a stage's time for which a rank idles for each other rank. This and the next only rank recipes."""
    unevenness: float = 1.0
    """The share of the slowest stage's excess over the mean that every micro-batch waits for."""

    def keys(self, ranks: int, chunks: int, microbatches: int) -> Floats:
        """The order as the simulator takes it."""
        orders = [self.order(rank, ranks, chunks, microbatches) for rank in range(ranks)]
        listed = [order for order in orders if not isinstance(order, np.ndarray)]
        keys = keys_of(listed, self.kinds, ranks * chunks, microbatches)
        placement = np.array(self.place(ranks, ranks * chunks))
        for rank, slots in enumerate(orders):
            if isinstance(slots, np.ndarray):
                places = slots.argsort(axis=None, kind="stable").argsort(kind="stable")
                keys[:, placement == rank] = places.reshape(slots.shape)
        if np.isnan(keys).any():
            kind, stage, microbatch = np.argwhere(np.isnan(keys))[0].tolist()
            task = Task(KIND_NAMES[self.kinds][kind], stage, microbatch)
            raise PlanError(f"the schedule {self.order!r} never runs {task}. Check its order and its `kinds`.")
        return keys


SCHEDULES = {
    "1f1b": Schedule(one_f_one_b, FUSED),
    "zero_bubble": Schedule(zero_bubble, SPLIT, idle=1 / 3),
    "gpipe": Schedule(gpipe, FUSED),
    "interleaved": Schedule(interleaved, FUSED, chunks=None),
    "v_half": Schedule(half_memory_v, SPLIT, 2, zigzag, in_flight=v_half.in_flight),
    "zbv": Schedule(zbv, SPLIT, 2, zigzag, in_flight=lambda ranks: ranks, idle=1 / 3, unevenness=0.1),
    "gis": Schedule(gis, SPLIT, chunks=None, idle=2 / 3),
    "gis_half": Schedule(partial(gis, share=0.5), SPLIT, chunks=None),
    "po_half": Schedule(pipe_offload, SPLIT, chunks=None, offloads=0.5),
    "po_full": Schedule(pipe_offload, SPLIT, chunks=None, offloads=1.0),
}
