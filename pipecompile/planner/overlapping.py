"""Reorder a step's last W tasks, so that more of the replicas' reduction runs beside them.

A gradient can leave only after its last W. With one W at the end, there is little work left to hide it behind. So the
last W tasks are put off, and run one part of the stage after another:

    before   B2 W2 B3 W3                  with the stage in two parts, a and b
                      ------------
    after    B2 B3 Wb2 Wb3 Wa2 Wa3
                       ------------       the reduction
"""

from __future__ import annotations

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from pipecompile.ir.plan import Plan, Task
from pipecompile.planner.constraints import Constraints
from pipecompile.planner.cuts import subdivide
from pipecompile.planner.evaluation import Simulation
from pipecompile.planner.problem import SPLIT, Partition, Problem
from pipecompile.planner.replay import replayed

WORTH_HIDING = 0.02
"""The share of an iteration that another order must save."""
PARTS_OF_A_STAGE = (1, 4, 8)
PUT_OFF = (2, 4, 8, 16)
"""The numbers of micro-batches to try. Each holds what its W reads until the end."""
MOST_TASKS = 50_000
"""In a longer step the reduction is a small part, and trying would be slow."""


def overlapping_orders(plan: Plan, problem: Problem, constraints: Constraints) -> list[Simulation]:
    """Those that fit in memory and shorten the iteration, the best first. A named schedule keeps its order."""
    if constraints.schedule != "auto" or plan.host_steps or plan.microbatches == 1:
        return []
    to_beat = (1 - WORTH_HIDING) * plan.iteration_time
    if plan.iteration_time - plan.after_step.reduction >= to_beat:
        return []

    whole, times = Partition.of(plan.stages, plan.placement), {}
    may_cut = constraints.stage_count(plan.ranks) is None
    for partition in dict.fromkeys(subdivide(problem, whole, parts if may_cut else 1) for parts in PARTS_OF_A_STAGE):
        if SPLIT * len(partition.placement) * plan.microbatches > MOST_TASKS:
            break
        orders = [list(_in_parts(order, whole, partition)) for order in plan.orders()]
        for count in dict.fromkeys(min(count, plan.microbatches) for count in PUT_OFF):
            put_off = [_with_last_w_at_end(order, count) for order in orders]
            simulation = replayed(problem, partition, put_off, "auto", plan.recomputed)
            if not simulation.fits:
                break
            if (time := simulation.plan().iteration_time) < to_beat:
                times[simulation] = time
                to_beat = time - WORTH_HIDING / 2 * time  # a later one has more stages, or holds more
    return sorted(times, key=times.__getitem__)


def _in_parts(order: Sequence[Task], whole: Partition, partition: Partition) -> Iterator[Task]:
    """Each task as one for each part of its stage, with B and W apart."""
    parts = defaultdict(list)
    for part, start in enumerate(partition.bounds[:-1]):
        parts[bisect_right(whole.bounds, start) - 1].append(part)
    for kinds, stage, microbatch in order:
        for kind in kinds:
            for part in parts[stage] if kind == "F" else reversed(parts[stage]):
                yield Task(kind, part, microbatch)


def _with_last_w_at_end(order: Sequence[Task], count: int) -> list[Task]:
    """The last `count` of each stage, in the order in which the stages ended."""
    left = Counter(task.stage for task in order if task.kind == "W")
    kept, put_off = [], defaultdict(list)
    ends = []
    for task in order:
        if task.kind == "W" and left[task.stage] <= count:
            put_off[task.stage].append(task)
        else:
            kept.append(task)
        if task.kind == "W":
            left[task.stage] -= 1
            if not left[task.stage]:
                ends.append(task.stage)
    return kept + [task for stage in ends for task in put_off[stage]]
