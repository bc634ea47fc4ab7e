"""Search partition, placement and order together: local search from many starts, of which the best go on longest."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from random import Random

import numpy as np

from pipecompile.planner.cuts import smallest_cuts
from pipecompile.planner.evaluation import Candidate, FixedOrder, Outcome, Priority
from pipecompile.planner.moves import Moves
from pipecompile.planner.problem import FUSED, Partition, Problem
from pipecompile.planner.schedules import looped
from pipecompile.planner.simulator import Engine, Floats
from pipecompile.planner.starts import Constraints, Starts

EQUAL = 1e-9
"""Times that differ by less than this share are equal."""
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
        self._work = 0.0
        self.named = [self._simulate(candidate) for candidate in self._starts.named()]
        self._others: list[Outcome] = []
        self.smallest: Outcome | None = None
        """The plan of least memory that was seen, if the search had to look for one that fits."""

    def best_named(self) -> Outcome | None:
        return best_of(self.named)

    def is_roomy(self) -> bool:
        """Whether every schedule fits that smaller micro-batches could help. GPipe holds the whole batch anyway."""
        return {*map(_name, self.named)} - {"gpipe"} <= {_name(outcome) for outcome in self.named if outcome.fits}

    def recut_named(self, work: float) -> Outcome | None:
        """The named schedule does not fit on its balanced cuts: move them until it does, and then for speed."""
        self.smallest = min((outcome for outcome in self.named if not outcome.stuck), key=_overflow)
        order, until = self.smallest.candidate.order, self._work + work
        best = self._shrink(order, until)
        while best.fits and self._work < until:
            if candidate := self._neighbour(best):
                best = best_of([best, self._simulate(Candidate(candidate.partition, order))]) or best
        return best if best.fits else None

    def best_start(self, work: float) -> Outcome | None:
        """Simulate further starts until `work` is spent, and return the best of them and of the named ones."""
        self._others = self._other_starts(self._work + work)
        return best_of([*self.named, *self._others])

    def improve(self, work: float, tolerance: float = 0.0, rival: float = math.inf) -> Outcome | None:
        """After `best_start`. Prefers less memory, and then fewer stages, among plans that are as good as the fastest.

        Those are the plans that are within `tolerance` of it and no slower than `rival`.
        """
        starts = [outcome for outcome in (*self.named, *self._others) if outcome.fits]
        starts = starts or self._make_room(self._work + work / 2)
        if not starts:
            return None
        starts.sort(key=lambda outcome: outcome.time)
        pool = list({(each.candidate.partition, type(each.candidate.order)): each for each in starts[::-1]}.values())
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

    def _simulate(self, candidate: Candidate) -> Outcome:
        outcome = Outcome(self.problem, candidate, self.engine)
        stages, ranks = len(candidate.partition.placement), self.problem.ranks
        work = TRIAL_SECONDS + self.engine.seconds_per_task * outcome.ends.size * (
            0.5 + stages / ranks / 8 + ranks / 64
        )
        self._work += work
        self._on_work(work)
        return outcome

    def _fit(self, candidate: Candidate, worst: float = math.inf) -> Outcome:
        """Messages in flight take memory that the scheduler cannot refuse, so leave them room and try again."""
        outcome = self._simulate(candidate)
        for _ in range(3):
            if outcome.stuck or outcome.time > worst or outcome.fits:
                break
            budget = outcome.room if candidate.budget is None else np.minimum(candidate.budget, outcome.room)
            candidate = replace(candidate, budget=budget - _excess(outcome))
            outcome = self._simulate(candidate)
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
            self.smallest = min(outcomes, key=_overflow)
        for candidate in (Candidate(partition, priority) for priority in PRIORITIES for partition in partitions):
            if self._work >= until and outcomes:
                break
            outcomes.append(self._fit(candidate))
        return outcomes

    def _make_room(self, until: float) -> list[Outcome]:
        """Nothing fits, even one micro-batch at a time."""
        smallest = self._shrink(ONE_AT_A_TIME, until)
        if not smallest.fits:
            return []
        faster = [self._fit(replace(smallest.candidate, order=priority)) for priority in PRIORITIES]
        return [outcome for outcome in (smallest, *faster) if outcome.fits]

    def _shrink(self, order: Priority | FixedOrder, until: float) -> Outcome:
        """Move layers for memory's sake alone. The walk may step back a little, to get past a large layer."""
        assert self.smallest is not None
        current = self.smallest
        while self._work < until and not self.smallest.fits:
            if candidate := self._neighbour(current):
                outcome = self._simulate(Candidate(candidate.partition, order))
                if _overflow(outcome)[1] <= _overflow(current)[1] * (1 + 0.3 * self._random.expovariate(1)):
                    current = outcome
                self.smallest = min(self.smallest, outcome, key=_overflow)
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
            other = self._simulate(candidate)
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
    """The fastest that fits; among equals, the one with less memory, and then with fewer stages."""
    fitting = [outcome for outcome in outcomes if outcome.fits]
    fastest = min((outcome.time for outcome in fitting), default=0.0)
    return min((each for each in fitting if each.time <= fastest * (1 + EQUAL)), key=_leanness, default=None)


def _name(outcome: Outcome) -> str:
    order = outcome.candidate.order
    return order.name if isinstance(order, FixedOrder) else "auto"


def _leanness(outcome: Outcome) -> tuple[float, int, bool]:
    return float(f"{outcome.peak:.12g}"), len(outcome.candidate.partition.placement), _name(outcome) == "auto"


def _score(outcome: Outcome) -> float:
    return outcome.time + 0.15 * (float(outcome.finish.mean()) - outcome.time + outcome.reduction_time)


def _excess(outcome: Outcome) -> Floats:
    return np.maximum(outcome.activations - outcome.room, 0.0)


def _overflow(outcome: Outcome) -> tuple[float, float]:
    excess = _excess(outcome) + (math.inf if outcome.stuck else 0.0)
    return float(excess.max()), float(excess.sum())
