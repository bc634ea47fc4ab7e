"""What each rank holds over a simulated step. Only numbers and arrays, as in the simulator."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from pipecompile.planner.simulator import (
    ACTION,
    RELEASE,
    RELOAD,
    STAGE,
    B,
    F,
    Floats,
    Ints,
    Stages,
    W,
    first_steps,
    is_due,
    target_of,
)


def levels(loop: Callable[..., None], stages: Stages, order: Ints, microbatches: int, steps: Ints) -> Floats:
    """For each task, by flat index, the most that its rank holds beyond its weights during it and the wait before it.

    `order` has the tasks by end time, and may have each R as one more kind. As in the generated programs, memory
    changes hands between tasks: a reload's is taken at the host step, and an offload's given up at the release; both
    ends hold a message from when its producer ends until its consumer does.
    """
    ranks, result = len(stages.first) - 1, np.zeros(stages.duration.size * microbatches)
    by_rank = np.zeros(ranks), np.zeros(ranks), np.zeros(ranks, np.bool_), np.zeros(ranks, np.int64)
    loop(stages, order, microbatches, steps, (*by_rank, first_steps(steps, ranks)), result)
    return result


def levels_loop(stages: Stages, order: Ints, microbatches: int, steps: Ints, by_rank: Any, result: Floats) -> None:
    kinds, count = stages.duration.shape
    held, peak, redone, position, next_step = by_rank
    for index in order:
        kind, stage = divmod(index // microbatches, count)
        rank, kept = stages.rank[stage], stages.kept[stage]
        if kind == kinds or (kind == B and not redone[rank]):
            _change(held, peak, rank, stages.saved[stage] - stages.stored[stage], stages.working[stage])
        redone[rank] = kind == kinds
        if kind == kinds:
            continue
        if kind == F:
            _change(held, peak, rank, stages.stored[stage], stages.working[stage])
        if kind == B:
            _change(held, peak, rank, kept - stages.saved[stage], stages.working[stage])
        if kind == kinds - 1 != F:
            _change(held, peak, rank, -kept, stages.working[stage])
        if kind != W:
            for neighbour, sign in ((target_of(1 - kind, stage, count), -1.0), (target_of(kind, stage, count), 1.0)):
                if neighbour >= 0:
                    for end in (rank, stages.rank[neighbour]):
                        _change(held, peak, end, sign * stages.message[min(stage, neighbour)], 0.0)

        result[index], peak[rank] = peak[rank], 0.0
        position[rank] += 1
        while is_due(steps, next_step[rank], rank, position[rank]):
            action, size = steps[next_step[rank], ACTION], stages.stored[steps[next_step[rank], STAGE]]
            next_step[rank] += 1
            if action == RELEASE:
                held[rank] -= size
            elif action == RELOAD:
                _change(held, peak, rank, size, 0.0)


def _change(held: Floats, peak: Floats, rank: int, amount: float, working: float) -> None:
    peak[rank] = max(peak[rank], held[rank] + max(amount, 0.0) + working)
    held[rank] += amount
