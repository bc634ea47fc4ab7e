"""Make plans from decisions that are already taken: those in a file, or those of a plan for another batch."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from pipecompile.errors import PlanError
from pipecompile.ir.costs import Hardware
from pipecompile.ir.plan import HOST_ACTIONS, MAX_TASKS, Plan, Task
from pipecompile.planner.candidate import (
    BARRIER_RULES,
    ONE_AT_A_TIME,
    PRIORITY_RULES,
    Candidate,
    FitPolicy,
    FixedOrder,
    PriorityRule,
    in_turns,
    keys_of,
)
from pipecompile.planner.engine import engine_for
from pipecompile.planner.evaluation import Decisions, Simulation
from pipecompile.planner.fitting import MemoryFitter
from pipecompile.planner.problem import FORWARD_ONLY, KIND_NAMES, SPLIT, Partition, Problem
from pipecompile.planner.schedules import SCHEDULES, Schedule
from pipecompile.planner.search import best_of
from pipecompile.planner.simulator import Floats, sum_by_rank


def replay(
    problem: Problem, partition: Partition, orders: Sequence[Sequence[Task]], name: str, recomputed: Sequence[int] = ()
) -> Plan:
    """The plan that runs each rank's tasks in the given order. Raises PlanError if they could not run."""
    return replayed(problem, partition, orders, name, recomputed).plan()


def replayed(
    problem: Problem, partition: Partition, orders: Sequence[Sequence[Task]], name: str, recomputed: Sequence[int]
) -> Simulation:
    """The simulation behind `replay`. The orders themselves say whether the backward pass is reversed."""
    if _reverses_backward(orders, problem.microbatches):
        problem = replace(problem, barrier=True, reverses_backward=True)
    kinds = _check_orders(orders, partition.placement, problem)
    if len(kinds) == FORWARD_ONLY and any(recomputed):
        raise PlanError("it recomputes layers, but has no backward tasks")
    keys = keys_of(in_turns(orders, problem), len(kinds), len(partition.placement), problem.microbatches)
    rows = [row for rank, order in enumerate(orders) for row in _host_steps(rank, order, problem)]
    decisions = Decisions(
        recomputed=np.array(recomputed) if any(recomputed) else None,
        host_steps=np.array(rows, np.int64).reshape(-1, 5),
    )
    simulation = Simulation(problem, Candidate(partition, FixedOrder(name, keys)), engine_for(keys.size), decisions)
    if simulation.stuck:
        raise _deadlock(simulation, orders, kinds)
    return simulation


def simulated(plan: Plan) -> Simulation:
    """The plan's decisions once more, on its present costs, hardware and replicas."""
    partition = Partition.of(plan.stages, plan.placement)
    return replayed(Problem.of(plan), partition, plan.orders(), plan.schedule, plan.recomputed)


def adapted(
    plan: Plan, microbatches: int, training: bool, barrier: bool = False, reverses_backward: bool = False
) -> Plan:
    """A plan that runs the same stage code: for another count of micro-batches, for forward only, or with a barrier.

    A plan that has a barrier, or reverses its backward pass, also serves a step that needs neither.
    """
    has_backward = plan.timeline[-1].kind != "F"
    is_order_valid = training == has_backward and plan.has_order_for(barrier, reverses_backward)
    if is_order_valid and microbatches == plan.microbatches:
        return plan
    correction = plan.correction if training else ()
    problem = replace(Problem.of(plan), microbatches=microbatches, correction=correction)
    problem = replace(problem, barrier=barrier, reverses_backward=reverses_backward)
    partition = Partition.of(plan.stages, plan.placement)
    if is_order_valid and training and microbatches < plan.microbatches:
        fewer = _with_fewer(plan, microbatches)
        return replace(replay(problem, partition, fewer, plan.schedule, plan.recomputed), binding=plan.binding)

    orders = _orders_to_try(plan, problem, training)
    if training and (plan.recomputed or plan.host_steps or barrier):
        fitter, policy = MemoryFitter.like(plan, problem), FitPolicy(0.0, bool(plan.host_steps))
        budget = None if barrier else _room_for_in_flight(plan, problem, partition)
    else:
        fitter, budget, policy = MemoryFitter(problem), None, None
    engine = engine_for(len(orders) * SPLIT * len(plan.stages) * microbatches)
    tried = [fitter.fit(fitter.simulate(Candidate(partition, order, budget, policy), engine)) for order in orders]
    best = best_of(tried) or tried[-1]
    if best.stuck:  # the costs are for another size of micro-batch, so the limit cannot be held against this one
        without_limit = replace(plan, hardware=unlimited(plan.hardware))
        return adapted(without_limit, microbatches, training, barrier, reverses_backward)
    return replace(best.plan(), binding=plan.binding)


def for_replicas(plan: Plan, replicas: int) -> Plan:
    """The same plan with the memory and the iteration time of so many replicas. Fewer may not fit."""
    if replicas == plan.replicas:
        return plan
    return replace(simulated(replace(plan, replicas=replicas)).plan(), binding=plan.binding)


def unlimited(hardware: Sequence[Hardware]) -> tuple[Hardware, ...]:
    return tuple(replace(device, memory=math.inf, host_memory=math.inf) for device in hardware)


def named_order(plan: Plan, microbatches: int) -> FixedOrder | None:
    """The order of the plan's named schedule, if it has one and its stages are placed as that says."""
    schedule = SCHEDULES.get(plan.schedule)
    if schedule is None or not _is_placed_as(plan, schedule):
        return None
    return FixedOrder(plan.schedule, schedule.keys(plan.ranks, len(plan.stages) // plan.ranks, microbatches))


def _with_fewer(plan: Plan, microbatches: int) -> list[list[Task]]:
    """The orders of the micro-batches whose backward tasks come first. In a reversed pass those offload least."""
    first = plan.microbatches - microbatches if plan.reverses_backward else 0
    renumbered = ((task._replace(microbatch=task.microbatch - first) for task in order) for order in plan.orders())
    return [[task for task in order if 0 <= task.microbatch < microbatches] for order in renumbered]


def _orders_to_try(plan: Plan, problem: Problem, training: bool) -> Sequence[PriorityRule | FixedOrder]:
    """The last holds the least memory."""
    if not training:
        return [PriorityRule(pace=1.0, lag=0.0, window=math.inf, w_gap=0.0, kinds=FORWARD_ONLY)]
    if named := named_order(plan, problem.microbatches):
        return [named]
    return BARRIER_RULES if problem.barrier else [*PRIORITY_RULES, ONE_AT_A_TIME]


def _room_for_in_flight(plan: Plan, problem: Problem, partition: Partition) -> Floats:
    """Per rank, the activations of as many micro-batches as the plan has in flight, were they all kept."""
    stages, _ = problem.stages(partition, SPLIT)
    now, most = np.zeros((2, len(plan.stages)))
    for event in plan.timeline:
        if event.kind == "F":
            now[event.stage] += 1
        elif event.kind in ("W", "BW"):
            now[event.stage] -= 1
        most[event.stage] = max(most[event.stage], now[event.stage])
    return sum_by_rank(stages, most * np.maximum(stages.saved, stages.kept))


def _is_placed_as(plan: Plan, schedule: Schedule) -> bool:
    chunks, rest = divmod(len(plan.stages), plan.ranks)
    if rest or schedule.chunks not in (None, chunks):
        return False
    return plan.placement == schedule.place(plan.ranks, len(plan.stages))


def _deadlock(simulation: Simulation, orders: Sequence[Sequence[Task]], kinds: Sequence[str]) -> PlanError:
    started = zip(*np.unravel_index(simulation.times.started, simulation.times.ends.shape), strict=True)
    done = {Task(kinds[kind], stage, simulation.problem.turn(kinds[kind], turn)) for kind, stage, turn in started}
    places = []
    for rank, order in enumerate(orders):
        if waiting := next((task for task in order if task.kind in kinds and task not in done), None):
            places.append(f"rank {rank} at {waiting}")
    return PlanError(f"the order would deadlock, with {', '.join(places[:4])}: each waits for a task that comes later")


def _host_steps(rank: int, order: Sequence[Task], problem: Problem) -> Iterator[tuple[int, ...]]:
    """The host steps as rows for the simulator. Between an F and its B come all three actions, in order, or none."""
    taken: dict[tuple[int, int], int] = {}  # by stage and micro-batch, how many actions have come since the F
    position = 0
    for task in order:
        buffer = task.stage, task.microbatch
        if task.kind in HOST_ACTIONS:
            if taken.get(buffer) != HOST_ACTIONS.index(task.kind):
                raise PlanError(f"rank {rank} has {task} out of turn; the order is F, {', '.join(HOST_ACTIONS)}, B")
            yield rank, position, taken[buffer], task.stage, problem.turn(task.kind, task.microbatch)
            taken[buffer] += 1
            continue
        position += 1
        if task.kind == "F":
            taken[buffer] = 0
        elif task.kind != "W" and taken.get(buffer, 0) in (0, len(HOST_ACTIONS)):
            taken.pop(buffer, None)
        elif task.kind != "W":
            raise PlanError(f"rank {rank} has {task} before {Task(HOST_ACTIONS[taken[buffer]], *buffer)}")
    if unused := [buffer for buffer, count in taken.items() if count]:
        raise PlanError(f"rank {rank} has {Task('offload', *unused[0])}, but no backward task for it")


def _reverses_backward(orders: Sequence[Sequence[Task]], microbatches: int) -> bool:
    """Whether the first backward task is the last micro-batch's. `_check_orders` holds the others to that."""
    backward = (task.microbatch for order in orders for task in order if task.kind in ("B", "BW"))
    return microbatches > 1 and next(backward, 0) == microbatches - 1


def _check_orders(orders: Sequence[Sequence[Task]], placement: Sequence[int], problem: Problem) -> tuple[str, ...]:
    """Raise unless every task comes once, on its rank and in its turn. Returns their kinds."""
    microbatches = problem.microbatches
    used = {task.kind for order in orders for task in order}.difference(HOST_ACTIONS)
    kinds = next((names for names in KIND_NAMES.values() if used <= set(names)), None)
    if kinds is None:
        raise PlanError("the orders mix BW with B or W; a plan splits every backward task or none")
    if len(kinds) * len(placement) * microbatches > MAX_TASKS:
        raise PlanError(f"it would have over {MAX_TASKS:,} tasks")
    counts: Counter[tuple[str, int]] = Counter()
    for rank, order in enumerate(orders):
        backward = None
        for task in order:
            if task.stage >= len(placement) or task.microbatch >= microbatches:
                raise PlanError(f"there is no {task} with {len(placement)} stages and {microbatches} micro-batches")
            if placement[task.stage] != rank:
                raise PlanError(
                    f"{task} is in the order of rank {rank}, but its stage is on rank {placement[task.stage]}"
                )
            if task.kind in HOST_ACTIONS:
                continue
            if task.kind != "F":
                backward = task
            elif backward and problem.reverses_backward:
                raise PlanError(f"rank {rank} has {backward} before {task}, but a reversed backward pass needs every F")
            turn, count = problem.turn(task.kind, task.microbatch), counts[task.kind, task.stage]
            if turn != count:
                due = task._replace(microbatch=problem.turn(task.kind, count))
                raise PlanError(f"rank {rank} has {task} {'twice' if turn < count else f'where {due} is due'}")
            counts[task.kind, task.stage] += 1
    for stage, rank in enumerate(placement):
        for kind in kinds:
            if counts[kind, stage] < microbatches:
                missing = Task(kind, stage, problem.turn(kind, counts[kind, stage]))
                raise PlanError(f"the order of rank {rank} lacks {missing}")
    return kinds
