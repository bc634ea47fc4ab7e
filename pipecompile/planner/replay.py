"""Plans from decisions that have been made: those in a file, or those of a plan for another batch."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from pipecompile.errors import PlanError
from pipecompile.ir.costs import Hardware
from pipecompile.ir.plan import HOST_ACTIONS, MAX_TASKS, Plan, Task
from pipecompile.planner.engine import engine_for
from pipecompile.planner.evaluation import Candidate, FixedOrder, Outcome, Priority, Saving, Script, keys_of
from pipecompile.planner.problem import FORWARD_ONLY, KIND_NAMES, SPLIT, Partition, Problem
from pipecompile.planner.saving import Saver
from pipecompile.planner.schedules import SCHEDULES
from pipecompile.planner.search import ONE_AT_A_TIME, PRIORITIES, best_of
from pipecompile.planner.simulator import Floats, sum_by_rank


def replay(
    problem: Problem, partition: Partition, orders: Sequence[Sequence[Task]], name: str, recomputed: Sequence[int] = ()
) -> Plan:
    """The plan that runs each rank's tasks in the given order. Raises PlanError if they could not run."""
    return replayed(problem, partition, orders, name, recomputed).plan()


def replayed(
    problem: Problem, partition: Partition, orders: Sequence[Sequence[Task]], name: str, recomputed: Sequence[int]
) -> Outcome:
    names = _check_orders(orders, partition.placement, problem.microbatches)
    if len(names) == FORWARD_ONLY and any(recomputed):
        raise PlanError("it recomputes layers, but has no backward tasks")
    keys = keys_of(orders, len(names), len(partition.placement), problem.microbatches)
    steps = np.array([row for rank, order in enumerate(orders) for row in _host_steps(rank, order)], np.int64)
    script = Script(np.array(recomputed) if any(recomputed) else None, None, steps.reshape(-1, 5))
    outcome = Outcome(problem, Candidate(partition, FixedOrder(name, keys)), engine_for(keys.size), script)
    if outcome.stuck:
        started = zip(*np.unravel_index(outcome.times.started, keys.shape), strict=True)
        done = {Task(names[kind], stage, microbatch) for kind, stage, microbatch in started}
        waiting = [next((task for task in order if task.kind in names and task not in done), None) for order in orders]
        places = [f"rank {rank} at {task}" for rank, task in enumerate(waiting) if task]
        raise PlanError(
            f"the order would deadlock, with {', '.join(places[:4])}: each waits for a task that comes later"
        )
    return outcome


def adapted(plan: Plan, microbatches: int, training: bool) -> Plan:
    """A plan with the same stages on the same ranks, for another count of micro-batches or for forward only."""
    has_backward = plan.timeline[-1].kind != "F"
    if microbatches == plan.microbatches and training == has_backward:
        return plan
    problem = Problem(plan.layers, plan.hardware, microbatches, plan.ties, plan.correction if training else ())
    partition = Partition.of(plan.stages, plan.placement)
    if training and has_backward and microbatches < plan.microbatches:
        fewer = [[task for task in order if task.microbatch < microbatches] for order in plan.orders()]
        return replace(replay(problem, partition, fewer, plan.schedule, plan.recomputed), binding=plan.binding)

    orders: Sequence[Priority | FixedOrder] = [*PRIORITIES, ONE_AT_A_TIME]
    if not training:
        orders = [Priority(pace=1.0, lag=0.0, window=math.inf, w_gap=0.0, kinds=FORWARD_ONLY)]
    elif (schedule := SCHEDULES.get(plan.schedule)) and _is_placed_as(plan, plan.schedule):
        orders = [FixedOrder(plan.schedule, schedule.keys(plan.ranks, len(plan.stages) // plan.ranks, microbatches))]
    candidates, saver = [Candidate(partition, order) for order in orders], Saver(problem)
    if training and (plan.recomputed or plan.host_steps):
        saver, budget = Saver.like(plan, problem), _unsaved_peak(plan, problem, partition)
        candidates = [Candidate(partition, order, budget, Saving(0.0, bool(plan.host_steps))) for order in orders]
    engine = engine_for(len(orders) * SPLIT * len(plan.stages) * microbatches)
    outcomes = [saver.apply(saver.simulate(candidate, engine)) for candidate in candidates]
    best = best_of(outcomes) or outcomes[-1]
    if best.stuck:  # the costs are for another size of micro-batch, so the limit cannot be held against this one
        return adapted(replace(plan, hardware=unlimited(plan.hardware)), microbatches, training)
    return replace(best.plan(), binding=plan.binding)


def unlimited(hardware: Sequence[Hardware]) -> tuple[Hardware, ...]:
    return tuple(replace(each, memory=math.inf) for each in hardware)


def _unsaved_peak(plan: Plan, problem: Problem, partition: Partition) -> Floats:
    """Room for as many micro-batches as the plan has in flight."""
    stages, _ = problem.stages(partition, SPLIT)
    now, most = np.zeros((2, len(plan.stages)))
    for event in plan.timeline:
        now[event.stage] += (event.kind == "F") - event.kind.endswith("W")
        most[event.stage] = max(most[event.stage], now[event.stage])
    return sum_by_rank(stages, most * np.maximum(stages.saved, stages.kept))


def _is_placed_as(plan: Plan, name: str) -> bool:
    schedule, (chunks, rest) = SCHEDULES[name], divmod(len(plan.stages), plan.ranks)
    return (
        not rest
        and schedule.chunks in (None, chunks)
        and plan.placement == schedule.place(plan.ranks, len(plan.stages))
    )


def _host_steps(rank: int, order: Sequence[Task]) -> Iterator[tuple[int, ...]]:
    """As rows for the simulator. Between an F and its B come all three actions, in order, or none."""
    taken: dict[tuple[int, int], int] = {}
    position = 0
    for task in order:
        parcel = task.stage, task.microbatch
        if task.kind in HOST_ACTIONS:
            if taken.get(parcel) != HOST_ACTIONS.index(task.kind):
                raise PlanError(f"rank {rank} has {task} out of turn; the order is F, {', '.join(HOST_ACTIONS)}, B")
            yield rank, position, taken[parcel], *parcel
            taken[parcel] += 1
            continue
        position += 1
        if task.kind == "F":
            taken[parcel] = 0
        elif task.kind != "W" and taken.get(parcel, 0) in (0, len(HOST_ACTIONS)):
            taken.pop(parcel, None)
        elif task.kind != "W":
            raise PlanError(f"rank {rank} has {task} before {Task(HOST_ACTIONS[taken[parcel]], *parcel)}")
    if unused := [parcel for parcel, count in taken.items() if count]:
        raise PlanError(f"rank {rank} has {Task('offload', *unused[0])}, but no backward task for it")


def _check_orders(orders: Sequence[Sequence[Task]], placement: Sequence[int], microbatches: int) -> tuple[str, ...]:
    """Returns the kinds of task."""
    used = {task.kind for order in orders for task in order}.difference(HOST_ACTIONS)
    kinds = next((names for names in KIND_NAMES.values() if used <= set(names)), None)
    if kinds is None:
        raise PlanError("the orders mix BW with B or W; a plan splits every backward task or none")
    if len(kinds) * len(placement) * microbatches > MAX_TASKS:
        raise PlanError(f"it would have over {MAX_TASKS:,} tasks")
    counts: Counter[tuple[str, int]] = Counter()
    for rank, order in enumerate(orders):
        for task in order:
            if task.stage >= len(placement) or task.microbatch >= microbatches:
                raise PlanError(f"there is no {task} with {len(placement)} stages and {microbatches} micro-batches")
            if placement[task.stage] != rank:
                raise PlanError(
                    f"{task} is in the order of rank {rank}, but its stage is on rank {placement[task.stage]}"
                )
            if task.kind in HOST_ACTIONS:
                continue
            due = task._replace(microbatch=counts[task.kind, task.stage])
            if task != due:
                raise PlanError(f"rank {rank} has {task} {'twice' if task < due else f'where {due} is due'}")
            counts[task.kind, task.stage] += 1
    for stage, rank in enumerate(placement):
        for kind in kinds:
            if counts[kind, stage] < microbatches:
                raise PlanError(f"the order of rank {rank} lacks {Task(kind, stage, counts[kind, stage])}")
    return kinds
