"""Search partition, placement and order together: local search from many starts, of which the best go on longest."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from random import Random

import numpy as np

from pipecompile.planner.cuts import smallest_cuts
from pipecompile.planner.engine import Engine
from pipecompile.planner.evaluation import Candidate, Outcome, Priority
from pipecompile.planner.moves import Moves
from pipecompile.planner.problem import FUSED, Partition, Problem
from pipecompile.planner.saving import Saver
from pipecompile.planner.schedules import looped
from pipecompile.planner.simulator import sum_by_rank
from pipecompile.planner.starts import OFFLOAD_LOOPS, Constraints, Starts

EQUAL = 1e-9
"""Times that differ by less than this share are equal."""
MUCH_SLOWER = 1.05
TRIAL_SECONDS = 2.5e-4
"""What a simulation costs before its first task."""
ONE_AT_A_TIME = Priority(pace=1e6, lag=0.0, window=0.0, w_gap=-1.0, kinds=FUSED)
PRIORITIES = [
    Priority(0.5, 0.0, math.inf, 0.0),
    Priority(1.0, 0.0, math.inf, 0.0),
    Priority(0.2, 2.0, math.inf, 0.0),
    Priority(0.7, 0.0, 0.3, 0.0),
]
_SURVIVORS = (12, 6, 3, 1)


class Search:
    """Its work is in seconds, but counted from the tasks simulated, so the same inputs give the same plan."""

    def __init__(
        self, problem: Problem, constraints: Constraints, engine: Engine, on_work: Callable[[float], object]
    ) -> None:
        self.problem, self.constraints, self.engine = problem, constraints, engine
        self._on_work = on_work
        self._random = Random(0)
        self._moves = Moves(constraints, problem.ranks, self._random)
        self._starts = Starts(problem, constraints)
        self._saver = Saver.of(problem, constraints, self._charge)
        self._work = 0.0
        self.named = [self._simulate(candidate) for candidate in self._starts.named()]
        self._others: list[Outcome] = []
        self.smallest = min(self.named, key=_overflow, default=None)
        """Until a plan fits, the one that came nearest."""

    def is_roomy(self) -> bool:
        """Whether every schedule fits that smaller micro-batches could help. GPipe holds the whole batch anyway."""
        return {each.name for each in self.named} - {"gpipe"} <= {each.name for each in self.named if each.fits}

    def best_start(self, work: float) -> Outcome | None:
        """Simulate further starts, as far as `work` allows, and return the best of them and of the named ones."""
        if self.constraints.schedule == "auto":
            self._others = self._other_starts(self._work + work)
        if self.constraints.savings:
            self._others += self._saving_starts(self._work + work)
        return best_of([*self.named, *self._others])

    def recut(self, start: Outcome | None, work: float) -> Outcome | None:
        """A named schedule does not fit on its balanced cuts: move them until it does, and then for speed."""
        until = self._work + work
        best = start or self._shrink(until)
        while best.fits and self._work < until:
            if candidate := self._neighbour(best):
                candidate = replace(best.candidate, partition=candidate.partition, saving=candidate.saving)
                best = best_of([best, self._simulate(candidate)]) or best
        return best if best.fits else None

    def resume(self, before: Outcome, work: float) -> Outcome | None:
        """Go on from the best plan of a problem with slightly different limits, unless that is now much slower."""
        outcome = self._fit(before.candidate)
        starts = [outcome, *self.named]
        if not outcome.fits:
            saved = (replace(before.candidate, saving=each, budget=before.budget) for each in self.constraints.savings)
            starts += map(self._simulate, saved)
        start = best_of(starts)
        if start is None or start.time > MUCH_SLOWER * before.time:
            start = best_of(filter(None, (start, self.best_start(work))))
        return self._climb(start, self._work + work) if start and self.constraints.schedule == "auto" else start

    def improve(self, work: float, tolerance: float = 0.0, rival: float = math.inf) -> Outcome | None:
        """After `best_start`. Prefers less memory, and then fewer stages, among plans that are as good as the fastest.

        Those are the plans that are within `tolerance` of it and no slower than `rival`.
        """
        starts = [outcome for outcome in (*self.named, *self._others) if outcome.fits]
        starts = starts or self._make_room(self._work + work / 2)
        if not starts:
            return None
        starts.sort(key=lambda outcome: outcome.time)
        pool = list({_family(each.candidate): each for each in starts[::-1]}.values())
        for survivors in _SURVIVORS:
            pool = sorted(pool, key=lambda outcome: outcome.time)[:survivors]
            share = 0.9 * work / len(_SURVIVORS) / len(pool)
            pool = [self._climb(outcome, self._work + share) for outcome in pool]

        allowed = max(pool[0].time, min(pool[0].time * (1 + tolerance), rival)) * (1 + EQUAL)
        equals = [outcome for outcome in (*starts, *pool) if outcome.time <= allowed]
        leanest = min(equals, key=_leanness)
        share = 0.1 * work / 2
        fastest = min(equals, key=lambda outcome: outcome.time)
        trimmed = [self._trim(outcome, allowed, self._work + share) for outcome in dict.fromkeys((leanest, fastest))]
        return min([leanest, *trimmed], key=_leanness)

    def _simulate(self, candidate: Candidate, worst: float = math.inf) -> Outcome:
        """Saving only costs time, so it is skipped where the result is already worse than `worst`."""
        outcome = self._saver.simulate(candidate, self.engine)
        return outcome if outcome.time > worst else self._saver.apply(outcome)

    def _charge(self, outcome: Outcome, simulations: float) -> None:
        stages, ranks = len(outcome.stages.rank), self.problem.ranks
        tasks = outcome.times.ends.size * (0.5 + stages / ranks / 8 + ranks / 64)
        work = simulations * (TRIAL_SECONDS + self.engine.seconds_per_task * tasks)
        self._work += work
        self._on_work(work)

    def _fit(self, candidate: Candidate, worst: float = math.inf) -> Outcome:
        """Messages in flight take memory that the scheduler cannot refuse, so leave them room and try again."""
        outcome = self._simulate(candidate, worst)
        for attempt in range(3):
            if outcome.stuck or outcome.time > worst or outcome.fits or candidate.saving is not None:
                break
            budget = outcome.room - outcome.over_stages(outcome.stages.working)
            budget = budget if candidate.budget is None else np.minimum(candidate.budget, budget)
            candidate = replace(
                candidate, budget=budget - outcome.excess - attempt * outcome.stages.message.max(initial=0)
            )
            outcome = self._simulate(candidate, worst)
        return outcome

    def _other_starts(self, until: float) -> list[Outcome]:
        outcomes: list[Outcome] = []
        partitions = list(self._starts.even())
        if not any(outcome.fits for outcome in self.named):
            count = self.constraints.stage_count(self.problem.ranks) or self.problem.ranks
            smallest = smallest_cuts(self.problem, looped(self.problem.ranks, count), self.constraints.forced)
            partitions = list(
                dict.fromkeys([smallest, *partitions, *(each.candidate.partition for each in self.named)])
            )
            outcomes += [self._simulate(Candidate(partition, ONE_AT_A_TIME)) for partition in partitions]
            self._note(outcomes)
        for candidate in (Candidate(partition, priority) for priority in PRIORITIES for partition in partitions):
            if self._work >= until and outcomes:
                break
            outcomes.append(self._fit(candidate))
        return outcomes

    def _saving_starts(self, until: float) -> list[Outcome]:
        """Recompute and offload on the orders that would be faster than any that fits, the fastest first."""
        plain = [outcome for outcome in (*self.named, *self._others) if not outcome.stuck]
        bar = min((outcome.time for outcome in plain if outcome.fits), default=math.inf)
        if self.constraints.offload and any(outcome.time < bar for outcome in plain):
            plain += map(self._simulate, self._starts.named(OFFLOAD_LOOPS))
        plain.sort(key=lambda outcome: outcome.time)
        unfit = list({(each.name, each.candidate.partition): each for each in plain[::-1] if each.time < bar}.values())

        outcomes: list[Outcome] = []
        for candidate, least_time in self._to_save(sorted(unfit, key=lambda outcome: outcome.time), outcomes):
            for saving in self.constraints.savings:
                if least_time < bar and (bar == math.inf or self._work < until or candidate.budget is None):
                    outcomes.append(outcome := self._simulate(replace(candidate, saving=saving), bar))
                    bar = min(bar, outcome.time) if outcome.fits else bar
        self._note(outcomes)
        return outcomes

    def _to_save(self, unfit: list[Outcome], tried: list[Outcome]) -> Iterator[tuple[Candidate, float]]:
        """Candidates, each with a time that it cannot beat. `tried` grows while this is read."""
        yield from ((each.candidate, each.time) for each in unfit if self._could_fit(each.candidate.partition))
        if unfit and self.constraints.schedule == "auto":
            for partition in filter(self._could_fit, self._starts.even()):
                stages, _ = self.problem.stages(partition, FUSED)
                budget = self.problem.ranks * sum_by_rank(stages, stages.saved)
                yield from ((Candidate(partition, priority, budget), 0.0) for priority in PRIORITIES[:2])
        if unfit and not any(outcome.fits for outcome in tried):
            simplest = [each for each in unfit if each.name in (self.constraints.schedule, "1f1b")]
            for base in dict.fromkeys([*simplest[:1], min(unfit, key=_overflow)]):
                *coarser, finest = [base.candidate, *self._starts.subdivided(base)]
                yield from ((each, 0.0) for each in coarser if self._could_fit(each.partition))
                yield finest, 0.0  # if it does not fit either, it shows how much would

    def _could_fit(self, partition: Partition) -> bool:
        """Whatever is saved, a stage's backward pass needs all of one micro-batch's activations."""
        stages, fixed = self.problem.stages(partition, FUSED)
        room = (self.problem.per_rank("memory") * (1 + 1e-12) - fixed)[stages.rank]
        return bool((stages.saved + stages.working <= room).all())

    def _note(self, outcomes: Iterable[Outcome]) -> None:
        self.smallest = min(filter(None, (self.smallest, *outcomes)), key=_overflow, default=None)

    def _make_room(self, until: float) -> list[Outcome]:
        """No start fits, even one micro-batch at a time."""
        smallest = self._shrink(until)
        if not smallest.fits:
            return []
        faster = [self._fit(replace(smallest.candidate, order=priority)) for priority in PRIORITIES]
        return [outcome for outcome in (smallest, *faster) if outcome.fits]

    def _shrink(self, until: float) -> Outcome:
        """Move layers for memory's sake alone. The walk may step back a little, to get past a large layer."""
        assert self.smallest is not None
        current = self.smallest
        while self._work < until and not self.smallest.fits:
            if candidate := self._neighbour(current):
                outcome = self._simulate(replace(current.candidate, partition=candidate.partition))
                if _overflow(outcome)[1] <= _overflow(current)[1] * (1 + 0.3 * self._random.expovariate(1)):
                    current = outcome
                self._note([outcome])
        return self.smallest

    def _neighbour(self, outcome: Outcome) -> Candidate | None:
        self._work += TRIAL_SECONDS / 10
        return self._moves.neighbour(outcome)

    def _climb(self, start: Outcome, until: float) -> Outcome:
        """Annealing. The ranks' mean finish is part of the score, since the step time alone has wide plateaus."""
        best = current = start
        began = self._work
        while self._work < until:
            candidate = self._neighbour(current)
            if candidate is None:
                continue
            idle = current.time - self.problem.microbatches * current.load.mean()
            heat = 0.02 * idle * (until - self._work) / (until - began)
            bar = _score(current) + max(heat, 0.0) * self._random.expovariate(1)
            outcome = self._fit(candidate, worst=bar)
            if not outcome.stuck and _score(outcome) <= bar and outcome.fits:
                current = outcome
                if outcome.time < best.time * (1 - EQUAL):
                    best = outcome
        return best

    def _trim(self, outcome: Outcome, allowed: float, until: float) -> Outcome:
        """Take away memory, and then stages, for as long as the step takes at most `allowed`."""

        def attempt(candidate: Candidate) -> bool:
            nonlocal outcome
            other = self._simulate(candidate, allowed)
            is_fast = other.time <= allowed and other.fits
            if is_fast and _leanness(other) < _leanness(outcome):
                outcome = other
            return is_fast

        low, high = float(outcome.fixed.max()), outcome.peak
        free = outcome.candidate
        for _ in range(7 if low < high else 0):
            if self._work >= until:
                break
            middle = (low + high) / 2
            low, high = (low, middle) if attempt(replace(free, budget=middle - outcome.fixed)) else (middle, high)
        if isinstance(free.order, Priority) and self.constraints.stage_count(self.problem.ranks) is None:
            for cut in range(len(free.partition.placement) - 1, 0, -1):
                bounds, placement = outcome.candidate.partition
                if placement[cut - 1] == placement[cut] and self._work < until:
                    merged = Partition(bounds[:cut] + bounds[cut + 1 :], placement[:cut] + placement[cut + 1 :])
                    attempt(replace(outcome.candidate, partition=merged))
        while self._work < until:
            if (candidate := self._neighbour(outcome)) is not None:
                attempt(candidate)
        return outcome


def best_of(outcomes: Iterable[Outcome]) -> Outcome | None:
    """The fastest that fits; among equals, one that saves nothing, then less memory, then fewer stages."""
    fitting = [outcome for outcome in outcomes if outcome.fits]
    fastest = min((outcome.time for outcome in fitting), default=0.0)
    return min((each for each in fitting if each.time <= fastest * (1 + EQUAL)), key=_leanness, default=None)


def _family(candidate: Candidate) -> tuple[Partition, type, bool]:
    return candidate.partition, type(candidate.order), candidate.saving is None


def _leanness(outcome: Outcome) -> tuple[bool, float, int, bool]:
    return outcome.saves, float(f"{outcome.peak:.12g}"), len(outcome.stages.rank), outcome.name == "auto"


def _score(outcome: Outcome) -> float:
    return outcome.time + 0.15 * (float(outcome.finish.mean()) - outcome.time + outcome.reduction_time)


def _overflow(outcome: Outcome) -> tuple[float, float]:
    return (math.inf, math.inf) if outcome.stuck else (float(outcome.excess.max()), float(outcome.excess.sum()))
