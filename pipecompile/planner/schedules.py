"""The named schedules. Each gives the order of one rank's tasks; rank i runs stage i."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from pipecompile.ir.plan import Task

Schedule = Callable[[int, int, int], Iterator[Task]]


def forward_only(rank: int, ranks: int, microbatches: int) -> Iterator[Task]:
    for microbatch in range(microbatches):
        yield Task("F", rank, microbatch)


def gpipe(rank: int, ranks: int, microbatches: int) -> Iterator[Task]:
    """All forwards, then all backwards.

    rank 0  F0 F1 F2 .. .. .. BW0 BW1 BW2
    rank 1  .. F0 F1 F2 BW0 BW1 BW2
    """
    yield from forward_only(rank, ranks, microbatches)
    for microbatch in range(microbatches):
        yield Task("BW", rank, microbatch)


def one_f_one_b(rank: int, ranks: int, microbatches: int) -> Iterator[Task]:
    """Enough forwards to fill the ranks downstream, then one forward and one backward in turn.

    rank 0  F0 F1 .. .. BW0 F2 BW1 .. BW2
    rank 1  .. F0 BW0 F1 BW1 F2 BW2
    """
    return _staggered(rank, microbatches, {"F": 0, "BW": ranks - 1 - rank})


def zero_bubble(rank: int, ranks: int, microbatches: int) -> Iterator[Task]:
    """ZB-H1: 1F1B with W split off and put off, on rank i by i micro-batches, so that it fills the idle end.

    rank 0  F0 F1 .. B0 W0 F2 B1 W1 B2 W2
    rank 1  .. F0 B0 F1 B1 W0 F2 B2 W1 W2
    """
    return _staggered(rank, microbatches, {"F": 0, "B": ranks - 1 - rank, "W": ranks - 1})


def _staggered(stage: int, microbatches: int, lags: dict[str, int]) -> Iterator[Task]:
    """Rounds of one task of each kind, each kind lagging by its number of micro-batches."""
    for round_ in range(microbatches + max(lags.values())):
        for kind, lag in lags.items():
            if 0 <= round_ - lag < microbatches:
                yield Task(kind, stage, round_ - lag)


SCHEDULES: dict[str, Schedule] = {"1f1b": one_f_one_b, "zero_bubble": zero_bubble, "gpipe": gpipe}
