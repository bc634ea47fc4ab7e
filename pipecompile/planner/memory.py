"""Count what each rank holds over a simulated step. As in the simulator, `levels_loop` makes no new array."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipecompile.planner.simulator import (
    ACTION,
    OFFLOAD,
    RANK,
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


class _Holdings(NamedTuple):
    """The state of the count, by rank."""

    held: Floats
    peak: Floats
    """Since the rank's last task ended."""
    has_recomputed: NDArray[np.bool_]
    """Whether its last task was an R."""
    position: Ints
    next_step: Ints


def levels(loop: Callable[..., None], stages: Stages, order: Ints, microbatches: int, steps: Ints) -> Floats:
    """For each task, by flat index, the most that its rank holds beyond its weights during it and the wait before it.

    `order` has the tasks by end time, and may have each R as one more kind. As in the generated programs, memory
    changes hands between tasks: a reload's is taken at the host step, and an offload's given up at the release; both
    ends hold a message from when its producer ends until its consumer does.
    """
    ranks = len(stages.first) - 1
    progress = _Holdings(
        held=np.zeros(ranks),
        peak=np.zeros(ranks),
        has_recomputed=np.zeros(ranks, np.bool_),
        position=np.zeros(ranks, np.int64),
        next_step=first_steps(steps, ranks),
    )
    result = np.zeros(stages.duration.size * microbatches)
    loop(stages, order, microbatches, steps, progress, result)
    return result


def host_peaks(stages: Stages, steps: Ints) -> Floats:
    """Each rank's peak on the host. Its copies run in order, so a reload's place is free for the next offload."""
    actions = steps[:, ACTION]
    changes = stages.stored[steps[:, STAGE]] * ((actions == OFFLOAD).astype(int) - (actions == RELOAD))
    by_rank = np.split(changes, steps[:, RANK].searchsorted(np.arange(1, len(stages.first) - 1)))
    return np.array([own.cumsum().max(initial=0.0) for own in by_rank])


def levels_loop(
    stages: Stages, order: Ints, microbatches: int, steps: Ints, progress: _Holdings, result: Floats
) -> None:
    kinds, count = stages.duration.shape
    held, peak, has_recomputed, position, next_step = progress
    for index in order:
        kind, stage = divmod(index // microbatches, count)
        rank, kept, working = stages.rank[stage], stages.kept[stage], stages.working[stage]
        is_r = kind == kinds
        if is_r or (kind == B and not has_recomputed[rank]):
            _change(held, peak, rank, stages.saved[stage] - stages.stored[stage], working)
        has_recomputed[rank] = is_r
        if is_r:
            continue

        if kind == F:
            _change(held, peak, rank, stages.stored[stage], working)
        if kind == B:
            _change(held, peak, rank, kept - stages.saved[stage], working)
        if kind != F and kind == kinds - 1:  # W, or a B that includes it
            _change(held, peak, rank, -kept, working)

        # The message that the task has read goes, and the one that it has written comes.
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
