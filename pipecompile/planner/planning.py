"""The planner's entry points."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, tee

import numpy as np
from tqdm import tqdm

from pipecompile.errors import PlanError
from pipecompile.ir.plan import MAX_LAYERS, MAX_MICROBATCHES, MAX_TASKS, Plan
from pipecompile.planner.engine import Engine, compiled, engine_for
from pipecompile.planner.evaluation import Outcome
from pipecompile.planner.problem import SPLIT, Problem
from pipecompile.planner.search import Search, best_of
from pipecompile.planner.starts import Constraints, Starts
from pipecompile.utils.quantities import format_bytes

Measure = Callable[[Plan], Sequence[float]]
"""From a plan to the memory that each rank's generated program would need."""

SEARCH_SECONDS, LARGE_SEARCH_SECONDS = 9.0, 24.0
"""The search's work on an ordinary problem, and on the largest."""
RECUT_SECONDS, RETUNE_SECONDS = 3.0, 0.3
"""The work on finding cuts on which a named schedule fits in memory; and on better ones, if saving makes it fit."""
CORRECTIONS = 4
"""How often a plan is made again because its programs need more memory, or less, than its layers add up to."""
WORTH_STEPS, MODEL_SEARCH_SECONDS = 50, 10.0
"""For a real model, whose costs are only estimates, it takes no longer than this many steps would, nor than this."""
FEW_RANKS_SECONDS, SECONDS_PER_RANK = 1.5, 0.4
"""Nor than the larger of these: on a few ranks a longer search gains less than the estimates are off."""
SHORT_SEARCH_SECONDS, WORTH_COMPILING_SECONDS = 0.3, 5.0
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
    _check_possible(first, constraints)
    work, engine = effort(first, constraints, in_seconds)
    total, style = 1.6 * max(work, RECUT_SECONDS), "planning: {percentage:3.0f}%|{bar}| {elapsed}"
    with tqdm(total=total, delay=PROGRESS_DELAY_SECONDS, mininterval=2, leave=False, bar_format=style) as bar:

        def advance(done: float) -> None:
            bar.update(min(done, 0.99 * total - bar.n))

        tolerance = MEASUREMENT_TOLERANCE * in_seconds + slack
        planner = _Planner(chain([first], problems), constraints, engine, tolerance, prefer_first, advance)
        best = planner.search(work)
        if measure is not None:
            best = planner.corrected(best, measure, work)
    if not best.fits:
        raise _does_not_fit(best, constraints, margin=0.0 if measure is None else 0.01)
    return best.plan()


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
        self._named: list[Outcome] = []

    def search(self, work: float, correction: tuple[float, ...] = ()) -> Outcome:
        """The best plan that fits, or else the one that comes nearest."""
        constraints = self._constraints
        searches: list[Search] = []
        starts: dict[Outcome, Search] = {}
        self._problems, problems = tee(self._problems)
        for problem in problems:
            if not Starts(problem, constraints).is_possible(constraints.least_stages(problem.ranks)):
                break
            searches.append(search := self._search_of(replace(problem, correction=correction)))
            if start := search.best_start(work / 4 / len(searches)):
                starts[start] = search
            is_ample = problem.ranks == 1 or 2 * problem.microbatches > AMPLE_MICROBATCHES_PER_RANK * problem.ranks
            if start and (start.candidate.saving is None if self._prefer_first else search.is_roomy() and is_ample):
                break
        self._named = [outcome for search in searches for outcome in search.named if not outcome.stuck]
        best = best_of(starts)
        search = searches[-1] if best is None else starts[best]
        if constraints.schedule == "auto":
            rival = best_of(self._named)
            best = search.improve(work, self._tolerance, math.inf if rival is None else rival.time)
        elif best is None or best.candidate.saving is not None:
            best = search.recut(best, RECUT_SECONDS if best is None else RETUNE_SECONDS)
        assert search.smallest is not None
        return best or search.smallest

    def corrected(self, outcome: Outcome, measure: Measure, work: float) -> Outcome:
        """Hold the plan's real programs to the limit, since layers' costs only roughly add up to their memory."""
        tried = [_measured(outcome, measure)]
        if outcome.fits and tried[0].fits and all(each.fits for each in self._named):
            return tried[0]
        nearly = [each for each in self._named if (each.excess <= 0.2 * each.problem.per_rank("memory")).all()]
        rival = min(nearly, key=lambda each: each.time, default=outcome)  # its programs may fit after all
        is_worth_measuring = rival is not outcome and (not outcome.fits or rival.time <= outcome.time)
        spare = [_measured(rival, measure)] if is_worth_measuring else []
        for attempt in range(CORRECTIONS):
            problem = tried[-1].problem
            if attempt:  # the corrections may not settle, so take the worst of them
                worst = np.max([each.problem.correction for each in tried], axis=0)
                problem = replace(problem, correction=tuple(worst.tolist()))
            resumed = self._search_of(problem).resume(tried[-1], work / 12)
            if resumed is None and not outcome.fits and not tried[-1].fits:
                break
            outcome = resumed or self.search(work / 4, problem.correction)
            tried.append(_measured(outcome, measure))
            if any(each.fits for each in tried):
                break
        return best_of([*tried, *spare]) or min(tried, key=lambda each: each.excess.max())

    def _search_of(self, problem: Problem) -> Search:
        return Search(problem, self._constraints, self._engine, self._on_work)


def _measured(outcome: Outcome, measure: Measure) -> Outcome:
    plan = outcome.plan()
    correction = np.subtract(measure(plan), plan.peak_memory) + (plan.correction or 0.0)
    problem = replace(outcome.problem, correction=tuple(correction.tolist()))
    return Outcome(problem, outcome.candidate, outcome.engine, outcome.script._replace(keys=outcome.turns))


def effort(problem: Problem, constraints: Constraints, in_seconds: bool) -> tuple[float, Engine]:
    """The work that a search is worth, and the engine for it."""
    tasks = SPLIT * len(problem.layers) * problem.microbatches
    work = min(0.15 * len(problem.layers) * (problem.ranks > 1), SEARCH_SECONDS)
    work = max(work, min(LARGE_SEARCH_SECONDS, 2e-4 * tasks)) if constraints.schedule == "auto" else 0.0
    if in_seconds:
        step = problem.microbatches * float(problem.total_time[-1]) / problem.ranks
        work = min(work, WORTH_STEPS * step, MODEL_SEARCH_SECONDS)
    starts = 20 * SPLIT * 2 * problem.ranks * problem.microbatches
    if work >= WORTH_COMPILING_SECONDS or (work and not in_seconds):
        enough = max(FEW_RANKS_SECONDS, SECONDS_PER_RANK * problem.ranks) if in_seconds else work
        return min(work, enough), compiled()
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


def _does_not_fit(least: Outcome, constraints: Constraints, margin: float) -> DoesNotFitError:
    rank, name = int(least.excess.argmax()), constraints.schedule
    needed = least.fixed[rank] + least.activations[rank]
    weights = least.fixed[rank] - (least.problem.correction or [0.0] * least.problem.ranks)[rank]
    reserved = least.problem.reserved_memory(least.candidate.partition)[rank]
    weights -= reserved
    outside = f", the CUDA context and NCCL's buffers {format_bytes(reserved)}," if reserved else ""
    passing = "activations, or the update's temporaries," if margin else "activations"
    ways = ["Raise gpus or memory_limit", "use smaller micro-batches" if name == "auto" else "use schedule='auto'"]
    ways += [f"pass {option}='auto'" for option in ("recompute", "offload") if not getattr(constraints, option)]
    return DoesNotFitError(
        f"no {'' if name == 'auto' else f'{name} '}plan fits {format_bytes(least.problem.hardware[rank].memory)} per "
        f"rank; the least found is {format_bytes(needed * (1 + margin), round_up=True)} on rank {rank}, of which "
        f"weights, gradients and optimizer state take {format_bytes(weights)}{outside} and {passing} "
        f"{format_bytes(max(0.0, needed - weights - reserved))}. {', or '.join(ways)}."
    )
