"""The planner's entry point: choose the effort, search each number of micro-batches, and check the result's memory."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, tee

import numpy as np
from tqdm import tqdm

from pipecompile.errors import PlanError
from pipecompile.ir.plan import MAX_LAYERS, MAX_MICROBATCHES, MAX_TASKS, Plan
from pipecompile.planner.constraints import Constraints
from pipecompile.planner.engine import Engine, compiled, engine_for
from pipecompile.planner.evaluation import Simulation
from pipecompile.planner.limits import why_nothing_fits
from pipecompile.planner.overlapping import overlapping_orders
from pipecompile.planner.problem import SPLIT, Problem
from pipecompile.planner.search import LEAST_RECIPES, MUCH_SLOWER, ROUGH_RECIPES, ROUGH_SECONDS, Search, best_of
from pipecompile.planner.starts import Starts

Measure = Callable[[Plan], Sequence[float]]
"""From a plan to the memory that each rank's generated program would need."""

SEARCH_SECONDS, LARGE_SEARCH_SECONDS = 9.0, 24.0
"""The search's work on an ordinary problem, and on the largest."""
RECUT_SECONDS, RETUNE_SECONDS = 3.0, 0.3
"""For finding cuts on which a named schedule fits in memory; and better ones, if it has to recompute or offload."""
CORRECTIONS = 4
"""How often a plan is made again because its programs need more memory, or less, than its layers add up to."""
WORTH_STEPS, MODEL_SEARCH_SECONDS = 50, 10.0
"""A real model's costs are only estimates, so its search takes at most this many steps' time, and this long."""
FEW_RANKS_SECONDS, SECONDS_PER_RANK = 1.5, 0.4
"""It also stops at the larger of these: on a few ranks a longer search gains less than the estimates are off."""
SHORT_SEARCH_SECONDS, WORTH_COMPILING_SECONDS = 0.3, 5.0
"""A model whose search is worth less than the second figure gets only the first, and does not wait for numba."""
MEASUREMENT_TOLERANCE = 0.005
"""Estimated times that are closer than this share count as equal."""
AMPLE_MICROBATCHES_PER_RANK = 8
"""More are tried only while memory rules out a named schedule."""
MANY_MICROBATCHES_PER_RANK = 32
"""From here on, and from the ample number with a barrier, more are tried only while they might bring a fit."""
MANY_RANKS, CLOSE_ESTIMATE = 16, 0.03
"""From so many ranks on, only numbers of micro-batches whose estimates are within this of the best are searched."""
WORTH_DOUBLING = 0.01
"""Beyond the ample number, micro-batches are halved again only while the estimate gains this share of the step."""
PROGRESS_DELAY_SECONDS = 3


class DoesNotFitError(PlanError):
    """Plans exist, but none within the memory limit."""


def microbatch_counts(rows: int, ranks: int) -> Iterator[int]:
    """The counts worth trying, in rising order: about 1, 2, 4, ... per rank, each cutting the rows most evenly."""
    most, wanted, last = min(rows, MAX_MICROBATCHES), ranks, 0
    while last < most and wanted < 2 * max(most, ranks):
        count = even_count(rows, min(wanted, most))
        if count > last:
            yield count
        last, wanted = count, 2 * wanted


def even_count(rows: int, at_most: int) -> int:
    """The fewest micro-batches whose largest is as small as with `at_most`."""
    return math.ceil(rows / math.ceil(rows / at_most))


def best_plan(
    problems: Iterable[Problem],
    constraints: Constraints,
    in_seconds: bool = False,
    measure: Measure | None = None,
    prefer_first: bool = False,
    slack: float = 0.0,
) -> Plan:
    """The fastest plan found for any of the problems, which differ in their rising number of micro-batches.

    With `in_seconds` the costs are estimates for a real model, so the effort follows what a step takes. With
    `prefer_first` the other problems count only if the limit makes the first one recompute or offload. `slack` is
    a further share of the step that may be given up for less memory.
    """
    problems = iter(problems)
    first = next(problems)
    check_possible(first, constraints)
    work, engine = effort(first, constraints, in_seconds)
    total, style = 1.6 * max(work, RECUT_SECONDS), "planning: {percentage:3.0f}%|{bar}| {elapsed}"
    with tqdm(total=total, delay=PROGRESS_DELAY_SECONDS, mininterval=2, leave=False, bar_format=style) as bar:

        def advance(done: float) -> None:
            bar.update(min(done, 0.99 * total - bar.n))

        tolerance = slack + (MEASUREMENT_TOLERANCE if in_seconds else 0.0)
        planner = _Planner(chain([first], problems), constraints, engine, tolerance, prefer_first, advance)
        best = planner.search(work)
        if measure is not None:
            best = planner.corrected(best, measure, work)
    if not best.fits:
        raise DoesNotFitError(why_nothing_fits(best, constraints, margin=0.0 if measure is None else 0.01))
    plan = best.plan()
    for overlapping in overlapping_orders(plan, best.problem, constraints):
        if (counted := overlapping if measure is None else with_measured_memory(overlapping, measure)).fits:
            return counted.plan()
    return plan


def rough_plan(problems: Iterable[Problem], constraints: Constraints) -> Plan | None:
    """A good plan in about a second, to compare pipelines by: the best of a few starts, fitted into memory.

    The problems are as for `best_plan`. None if nothing was found that fits, or the layers are too few.
    """
    work = 0.0

    def add_work(done: float) -> None:
        nonlocal work
        work += done

    problems = _possible(problems, constraints)
    searches = _until_ample(Search(problem, constraints, _engine_for_starts(problem), add_work) for problem in problems)
    if not searches:
        return None
    recipes = [(recipe, search) for search in searches for recipe in search.recipes.ranked]
    recipes.sort(key=lambda pair: pair[0].estimate)

    fastest, best = math.inf, searches[-1]
    for tried, (recipe, search) in enumerate(recipes[:ROUGH_RECIPES]):
        if work >= ROUGH_SECONDS and (fastest < math.inf or tried >= LEAST_RECIPES):
            break
        if (time := search.follow(recipe, fastest)) < fastest:
            fastest, best = time, search
    start = best.rough_start(ROUGH_SECONDS / 2 - work)
    return None if start is None else start.plan()


def _until_ample(searches: Iterable[Search]) -> list[Search]:
    """For rising numbers of micro-batches: up to the ample one, and on while the estimate gains enough."""
    taken: list[Search] = []
    for search in searches:
        least = min((earlier.recipes.estimate for earlier in taken), default=math.inf)
        if taken and _is_ample(taken[-1].problem) and search.recipes.estimate >= (1 - WORTH_DOUBLING) * least:
            break
        taken.append(search)
    return taken


def _possible(problems: Iterable[Problem], constraints: Constraints) -> Iterator[Problem]:
    """As long as they have the layers for their stages, and the memory for their weights."""
    for problem in problems:
        try:
            check_possible(problem, constraints)
        except PlanError:
            return
        if problem.held_bytes.sum() > problem.per_rank("memory").sum():
            return
        yield problem


class _Planner:
    def __init__(
        self,
        problems: Iterator[Problem],
        constraints: Constraints,
        engine: Engine,
        tolerance: float,
        prefer_first: bool,
        on_work: Callable[[float], object],
    ) -> None:
        self._problems, self._constraints, self._engine = problems, constraints, engine
        self._tolerance, self._prefer_first, self._on_work = tolerance, prefer_first, on_work
        self._named: list[Simulation] = []

    def search(self, work: float, correction: tuple[float, ...] = ()) -> Simulation:
        """The best plan that fits, or else the one that comes nearest."""
        searches: list[Search] = []
        best_starts: dict[Simulation, Search] = {}
        promising = self._promising_counts(correction)
        for problem in self._possible_problems(correction):
            if promising and problem.microbatches < max(promising) and problem.microbatches not in promising:
                continue
            if any(MUCH_SLOWER * start.time < time_without_idling(problem) for start in best_starts):
                break  # smaller micro-batches would be less efficient still
            search = self._search_of(problem)
            searches.append(search)
            if self._constraints.schedule != "auto":
                _check_no_deadlock(search.named)
            if start := search.best_start(work / 4 / len(searches)):
                best_starts[start] = search
                if self._has_enough_microbatches(search, start, promising):
                    break
            elif _is_out_of_reach(searches):
                break
        self._named = [named for search in searches for named in search.named if not named.stuck]

        best = best_of(best_starts)
        search = searches[-1] if best is None else best_starts[best]
        if self._constraints.schedule == "auto":
            rival = best_of(self._named)
            best = search.improve(work, self._tolerance, math.inf if rival is None else rival.time)
        elif best is None or best.candidate.fit_policy is not None:
            best = search.recut(best, RECUT_SECONDS if best is None else RETUNE_SECONDS)
        assert search.nearest is not None
        return best or search.nearest

    def _possible_problems(self, correction: tuple[float, ...]) -> Iterator[Problem]:
        self._problems, problems = tee(self._problems)
        for problem in problems:
            if not Starts(problem, self._constraints).is_possible(self._constraints.least_stages(problem.ranks)):
                return
            yield replace(problem, correction=correction)

    def _promising_counts(self, correction: tuple[float, ...]) -> list[int]:
        """On many ranks, the numbers of micro-batches with the best estimates. Otherwise all are searched."""
        first = next(self._possible_problems(correction))
        if first.ranks < MANY_RANKS or first.barrier or self._prefer_first:
            return []
        searches = _until_ample(map(self._search_of, self._possible_problems(correction)))
        estimates = {search.problem.microbatches: search.recipes.estimate for search in searches}
        return [count for count in estimates if estimates[count] <= (1 + CLOSE_ESTIMATE) * min(estimates.values())]

    def _has_enough_microbatches(self, search: Search, start: Simulation, promising: list[int]) -> bool:
        """Smaller ones shorten the bubbles, and save memory too unless a barrier holds them all."""
        problem = search.problem
        if promising:
            return problem.microbatches >= max(promising)
        if self._prefer_first:
            return problem.barrier or start.candidate.fit_policy is None
        is_ample = _is_ample(problem)
        if problem.barrier and is_ample:
            return True
        return search.all_schedules_fit() and (problem.ranks == 1 or is_ample)

    def corrected(self, planned: Simulation, measure: Measure, work: float) -> Simulation:
        """Hold the plan's real programs to the limit, since layers' costs only roughly add up to their memory."""
        measured = [with_measured_memory(planned, measure)]
        if planned.fits and measured[0].fits and all(named.fits for named in self._named):
            return measured[0]

        # The programs of a named schedule that nearly fits may fit after all.
        nearly = [named for named in self._named if (named.excess <= 0.2 * named.problem.per_rank("memory")).all()]
        rival = min(nearly, key=lambda named: named.time, default=planned)
        is_worth_measuring = rival is not planned and (not planned.fits or rival.time <= planned.time)
        rivals = [with_measured_memory(rival, measure)] if is_worth_measuring else []

        for _ in range(CORRECTIONS):
            problem = with_worst_correction(measured)
            resumed = self._search_of(problem).resume(measured[-1], work / 12)
            if resumed is None and not planned.fits and not measured[-1].fits:
                break
            planned = resumed or self.search(work / 4, problem.correction)
            measured.append(with_measured_memory(planned, measure))
            if any(result.fits for result in measured):
                break
        return best_of([*measured, *rivals]) or min(measured, key=lambda result: result.excess.max())

    def _search_of(self, problem: Problem) -> Search:
        return Search(problem, self._constraints, self._engine, self._on_work)


def _is_ample(problem: Problem) -> bool:
    return 2 * problem.microbatches > AMPLE_MICROBATCHES_PER_RANK * problem.ranks


def time_without_idling(problem: Problem) -> float:
    return problem.microbatches * float(problem.total_time[-1] / problem.per_rank("speed").sum())


def _is_out_of_reach(searches: Sequence[Search]) -> bool:
    """Whether more micro-batches than the last search's, where nothing fits, would not help either.

    What they save halves with each doubling, so all further doublings together save as much as the last one.
    """
    problem = searches[-1].problem
    enough = AMPLE_MICROBATCHES_PER_RANK if problem.barrier else MANY_MICROBATCHES_PER_RANK
    nearest = [search.nearest for search in searches[-2:] if search.nearest and not search.nearest.stuck]
    if 2 * problem.microbatches <= enough * problem.ranks or len(nearest) < 2:
        return False
    before, now = (float(simulation.excess.max()) for simulation in nearest)
    return now > 2 * (before - now)


def with_measured_memory(simulation: Simulation, measure: Measure) -> Simulation:
    """The same plan, with the correction that makes its peaks those of its programs."""
    plan = simulation.plan()
    correction = np.subtract(measure(plan), plan.peak_memory) + (plan.correction or 0.0)
    problem = replace(simulation.problem, correction=tuple(correction.tolist()))
    decisions = simulation.decisions._replace(keys=simulation.start_order)
    return Simulation(problem, simulation.candidate, simulation.engine, decisions)


def with_worst_correction(measured: Sequence[Simulation]) -> Problem:
    """The problem for the next attempt. The corrections may not settle, so each rank gets the worst of them.

    A barrier multiplies a layer's error by all micro-batches, on whichever rank next recomputes that layer. So once a
    corrected plan has failed too, every rank also leaves room for that failure.
    """
    problem = measured[-1].problem
    worst = np.max([earlier.problem.correction for earlier in measured], axis=0)
    if problem.barrier and len(measured) > 1:
        worst = worst + measured[-1].excess.max()
    return replace(problem, correction=tuple(worst.tolist()))


def effort(problem: Problem, constraints: Constraints, in_seconds: bool) -> tuple[float, Engine]:
    """The work that a search is worth, and the engine for it."""
    layers, ranks, microbatches = len(problem.layers), problem.ranks, problem.microbatches
    work = 0.0
    if constraints.schedule == "auto":
        ordinary = min(SEARCH_SECONDS, 0.15 * layers) if ranks > 1 else 0.0
        large = min(LARGE_SEARCH_SECONDS, 2e-4 * (SPLIT * layers * microbatches))
        work = max(ordinary, large)
    if work and not in_seconds:
        return work, compiled()

    step_time = microbatches * float(problem.total_time[-1]) / ranks
    work = min(work, WORTH_STEPS * step_time, MODEL_SEARCH_SECONDS)
    if work >= WORTH_COMPILING_SECONDS:
        return min(work, max(FEW_RANKS_SECONDS, SECONDS_PER_RANK * ranks)), compiled()
    return min(work, SHORT_SEARCH_SECONDS), _engine_for_starts(problem)


def _engine_for_starts(problem: Problem) -> Engine:
    tasks = 20 * SPLIT * 2 * problem.ranks * problem.microbatches  # some twenty starts, of two stages per rank
    return engine_for(tasks // 3)


def check_possible(problem: Problem, constraints: Constraints) -> None:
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
        way_out = "Use fewer stages per rank, or schedule='auto'."
        if layers < ranks:
            way_out = f"Use gpus={layers * problem.replicas} or fewer, or more replicas."
        too_few = "is only 1 layer" if layers == 1 else f"are only {layers} layers"
        raise PlanError(f"there {too_few} to make {needed} stages on {ranks} ranks. {way_out}")
    if SPLIT * needed * problem.microbatches > MAX_TASKS:
        raise PlanError(f"the plan would have over {MAX_TASKS:,} tasks; use fewer micro-batches or stages")


def _check_no_deadlock(named: Iterable[Simulation]) -> None:
    """A replay waits for no memory, so one that is stuck shows a fault in its schedule."""
    for simulation in named:
        if simulation.is_replay and simulation.stuck:
            raise PlanError(
                f"the schedule {simulation.name!r} would deadlock on {simulation.problem.ranks} ranks with "
                f"{simulation.problem.microbatches} micro-batches. Correct its order, or use another schedule."
            )
