"""Before a step, give each of its unequal micro-batches a place in the plan.

A rank waits where a light micro-batch stands beside a heavy one, and while the pipeline fills and drains. So the work
should rise to one peak and fall again. Where the peak belongs depends on the plan, so a few such hills are compared by
the longest path through the plan's tasks.

    work 5 1 8 3 7 2 6 4   becomes   1 3 5 7 8 6 4 2
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from pipecompile.ir.plan import HOST_ACTIONS, Plan
from pipecompile.planner.problem import SPLIT, Partition, Problem

RISING_SHARES = (0.75, 0.5, 1.0, 0.0)
"""For each hill that is tried, the share of the micro-batches that come before its peak."""


class _Node(NamedTuple):
    """A task, and the two that it waits for. Tasks are numbered from 1 along the timeline; 0 is the step's start."""

    previous: int
    """On its rank."""
    sender: int
    delay: float
    """Of the sender's message."""
    duration: float
    """With what else it waits for in the plan, such as a copy from the host."""
    place: int


_nodes_by_plan: dict[int, list[tuple[int, int, float, float, int]]] = {}
"""By `id`, since hashing a plan would take as long as the rest. Plain tuples unpack faster than `_Node`s."""


def best_sequence(plan: Plan, work: Sequence[float]) -> list[int]:
    """For each place in the plan, the index of the micro-batch that should take it. The given order wins a tie.

    A task's time is taken to be in proportion to its micro-batch's `work`, and the heaviest to be of the planned
    size. The micro-batches must be free to run in any order, which slices of a row are not.
    """
    assert len(work) == plan.microbatches
    given, heaviest = list(range(len(work))), max(work)
    if plan.ranks == 1 or min(work) == heaviest:
        return given
    lightest_first = sorted(given, key=work.__getitem__)
    hills = [[lightest_first[index] for index in _hill(len(work), share)] for share in RISING_SHARES]
    return min([given, *hills], key=lambda sequence: step_time(plan, [work[index] / heaviest for index in sequence]))


def step_time(plan: Plan, scales: Sequence[float]) -> float:
    """How long the step takes if the tasks of each micro-batch take this many times as long as planned."""
    if id(plan) not in _nodes_by_plan:
        _nodes_by_plan[id(plan)] = [(*node,) for node in _nodes(plan)]
        weakref.finalize(plan, _nodes_by_plan.pop, id(plan))
    ends = [0.0]
    for previous, sender, delay, duration, place in _nodes_by_plan[id(plan)]:
        free, arrival = ends[previous], ends[sender] + delay
        ends.append((free if free > arrival else arrival) + duration * scales[place])  # max() takes twice as long
    return max(ends)


@cache
def _hill(count: int, rising_share: float) -> tuple[int, ...]:
    """The numbers below `count`, dealt out evenly to a rising and a falling slope."""
    rising: list[int] = []
    falling: list[int] = []
    for number in range(count):
        slope = rising if len(rising) + 0.5 <= rising_share * (number + 1) else falling
        slope.append(number)
    return (*rising, *reversed(falling))


def _nodes(plan: Plan) -> list[_Node]:
    problem = Problem(plan.layers, plan.hardware, plan.microbatches)
    stages, _ = problem.stages(Partition.of(plan.stages, plan.placement), SPLIT)
    delays = (stages.wire + stages.latency).tolist()

    nodes, ends, latest = [], [0.0], [0] * plan.ranks
    numbers: dict[tuple[str, int, int], int] = {}
    for rank, kind, stage, place, _, end in plan.timeline:
        if kind in HOST_ACTIONS:
            continue
        source = stage - 1 if kind == "F" else stage + 1
        sender = 0 if kind in ("R", "W") else numbers.get((kind, source, place), 0)
        delay = delays[min(stage, source)] if sender else 0.0
        duration = end - max(ends[latest[rank]], ends[sender] + delay)
        nodes.append(_Node(latest[rank], sender, delay, duration, place))
        ends.append(end)
        numbers[kind, stage, place] = latest[rank] = len(nodes)
    return nodes
