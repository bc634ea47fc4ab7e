"""The planner's entry points."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain

from tqdm import tqdm

from pipecompile.errors import PlanError
from pipecompile.ir.costs import Hardware
from pipecompile.ir.plan import MAX_LAYERS, MAX_MICROBATCHES, MAX_TASKS, Plan
from pipecompile.planner import simulator
from pipecompile.planner.evaluation import Candidate, FixedOrder, Outcome, Priority, engine_for, replay
from pipecompile.planner.problem import FORWARD_ONLY, SPLIT, Partition, Problem
from pipecompile.planner.schedules import SCHEDULES
from pipecompile.planner.search import ONE_AT_A_TIME, PRIORITIES, Search, best_of
from pipecompile.planner.starts import Constraints, Starts
from pipecompile.quantities import format_bytes

SEARCH_SECONDS, LARGE_SEARCH_SECONDS = 9.0, 36.0
"""The search's work on an ordinary problem, and on the largest."""
RECUT_SECONDS = 3.0
"""The work on finding cuts on which a named schedule fits in memory."""
WORTH_STEPS = 50
"""For a real model it takes no longer than this many steps would."""
SHORT_SEARCH_SECONDS, WORTH_COMPILING_SECONDS = 0.5, 5.0
MEASUREMENT_TOLERANCE = 0.005
"""Estimated times that are closer than this share count as equal."""
AMPLE_MICROBATCHES_PER_RANK = 8
"""More are tried only while memory rules out a named schedule."""
PROGRESS_DELAY_SECONDS = 3


class DoesNotFitError(PlanError):
    """Plans exist, but none within the memory limit."""


def microbatch_counts(rows: int, ranks: int) -> Iterator[int]:
    """The counts worth trying, in rising order: about 1, 2, 4, ... per rank, each cutting the rows most evenly."""
    most, wanted, last = min(rows, MAX_MICROBATCHES), ranks, 0
    while last < most and wanted < 2 * max(most, ranks):
        if (count := even_count(rows, min(wanted, most))) > last:
            yield count
        last, wanted = count, 2 * wanted


def even_count(rows: int, at_most: int) -> int:
    """The fewest micro-batches whose largest is as small as with `at_most`."""
    return math.ceil(rows / math.ceil(rows / at_most))


def best_plan(problems: Iterable[Problem], constraints: Constraints, in_seconds: bool = False) -> Plan:
    """The fastest plan found for any of the problems, which differ in their rising number of micro-batches.

    With `in_seconds` the costs are estimates for a real model, so the effort follows what a step takes.
    """
    problems = iter(problems)
    first = next(problems)
    _check_possible(first, constraints)
    work, engine = _effort(first, constraints, in_seconds)
    is_auto = constraints.schedule == "auto"
    searches: list[Search] = []
    starts: dict[Outcome, Search] = {}
    style = "planning: {percentage:3.0f}%|{bar}| {elapsed}"
    with tqdm(total=1.25 * work, delay=PROGRESS_DELAY_SECONDS, mininterval=5, leave=False, bar_format=style) as bar:

        def advance(done: float) -> None:
            bar.update(min(done, 1.24 * work - bar.n))

        for problem in chain([first], problems):
            if not Starts(problem, constraints).is_possible(constraints.least_stages(problem.ranks)):
                break
            searches.append(search := Search(problem, constraints, engine, advance))
            if start := search.best_start(work / 4) if is_auto else search.best_named():
                starts[start] = search
            if (
                start
                and search.is_roomy()
                and (problem.ranks == 1 or 2 * problem.microbatches > AMPLE_MICROBATCHES_PER_RANK * problem.ranks)
            ):
                break
        best = best_of(starts)
        if best is None and not is_auto:
            best = searches[-1].recut_named(RECUT_SECONDS)
        if is_auto:
            named = best_of(outcome for search in searches for outcome in search.named)
            search = searches[-1] if best is None else starts[best]
            best = search.improve(work, MEASUREMENT_TOLERANCE * in_seconds, math.inf if named is None else named.time)
    if best is None:
        raise _does_not_fit(searches[-1])
    return best.replayed().plan()


def adapted(plan: Plan, microbatches: int, training: bool) -> Plan:
    """A plan with the same stages on the same ranks, for another count of micro-batches or for forward only."""
    has_backward = plan.timeline[-1].kind != "F"
    if microbatches == plan.microbatches and training == has_backward:
        return plan
    problem = Problem(plan.layers, plan.hardware, microbatches, plan.ties)
    partition = Partition.of(plan.stages, plan.placement)
    if training and has_backward and microbatches < plan.microbatches:
        return replace(replay(problem, partition, plan.orders(), plan.schedule), binding=plan.binding)

    orders: Sequence[Priority | FixedOrder] = [*PRIORITIES, ONE_AT_A_TIME]
    if not training:
        orders = [Priority(pace=1.0, lag=0.0, window=math.inf, w_gap=0.0, kinds=FORWARD_ONLY)]
    elif (schedule := SCHEDULES.get(plan.schedule)) and _is_placed_as(plan, plan.schedule):
        orders = [FixedOrder(plan.schedule, schedule.keys(plan.ranks, len(plan.stages) // plan.ranks, microbatches))]
    engine = engine_for(len(orders) * SPLIT * len(plan.stages) * microbatches)
    outcomes = [Outcome(problem, Candidate(partition, order), engine) for order in orders]
    best = best_of(outcomes) or outcomes[-1]
    if best.stuck:  # the costs are for another size of micro-batch, so the limit cannot be held against this one
        return adapted(replace(plan, hardware=unlimited(plan.hardware)), microbatches, training)
    return replace(best.replayed().plan(), binding=plan.binding)


def unlimited(hardware: Sequence[Hardware]) -> tuple[Hardware, ...]:
    return tuple(replace(each, memory=math.inf) for each in hardware)


def _is_placed_as(plan: Plan, name: str) -> bool:
    schedule, (chunks, rest) = SCHEDULES[name], divmod(len(plan.stages), plan.ranks)
    return (
        not rest
        and schedule.chunks in (None, chunks)
        and plan.placement == schedule.place(plan.ranks, len(plan.stages))
    )


def _effort(problem: Problem, constraints: Constraints, in_seconds: bool) -> tuple[float, simulator.Engine]:
    tasks = SPLIT * len(problem.layers) * problem.microbatches
    work = min(0.15 * len(problem.layers) * (problem.ranks > 1), SEARCH_SECONDS)
    work = max(work, min(LARGE_SEARCH_SECONDS, 2e-4 * tasks)) if constraints.schedule == "auto" else 0.0
    if in_seconds:
        work = min(work, WORTH_STEPS * problem.microbatches * float(problem.total_time[-1]) / problem.ranks)
    starts = 20 * SPLIT * 2 * problem.ranks * problem.microbatches
    if work >= WORTH_COMPILING_SECONDS or (work and not in_seconds):
        return work, simulator.compiled()
    return min(work, SHORT_SEARCH_SECONDS), engine_for(starts // 3)


def _check_possible(problem: Problem, constraints: Constraints) -> None:
    layers, ranks, name = len(problem.layers), problem.ranks, constraints.schedule
    needed = constraints.least_stages(ranks)
    if layers > MAX_LAYERS:
        raise PlanError(f"there are {layers} layers, and the planner takes at most {MAX_LAYERS}; merge small ones")
    if len(constraints.forced) + 1 > needed:
        raise PlanError(
            f"split_at makes {len(constraints.forced) + 1} stages, but schedule={name!r} has {needed} on {ranks} "
            f"ranks. Name at most {needed - 1} modules, or leave schedule and stages_per_gpu to be chosen."
        )
    if layers < needed:
        way_out = f"Use gpus={layers} or fewer." if layers < ranks else "Use fewer stages per rank, or schedule='auto'."
        raise PlanError(
            f"there {'is only 1 layer' if layers == 1 else f'are only {layers} layers'} to make {needed} stages on "
            f"{ranks} ranks. {way_out}"
        )
    if SPLIT * needed * problem.microbatches > MAX_TASKS:
        raise PlanError(f"the plan would have over {MAX_TASKS:,} tasks; use fewer micro-batches or stages")


def _does_not_fit(search: Search) -> DoesNotFitError:
    options = [outcome for outcome in (*search.named, search.smallest) if outcome is not None and not outcome.stuck]
    least = min(options, key=lambda outcome: (outcome.activations - outcome.room).max())
    rank = int((least.activations - least.room).argmax())
    name = search.constraints.schedule
    return DoesNotFitError(
        f"no {'' if name == 'auto' else f'{name} '}plan fits {format_bytes(search.problem.hardware[rank].memory)} per "
        f"rank; the least found is {format_bytes(least.fixed[rank] + least.activations[rank])} on rank {rank}, of "
        f"which weights, gradients and optimizer state take {format_bytes(least.fixed[rank])}. Raise gpus or "
        f"memory_limit{', or use smaller micro-batches' if name == 'auto' else ', or use schedule=' + repr('auto')}."
    )
