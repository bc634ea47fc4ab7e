"""Search partition, placement and order together.

    simulate the starts -> keep the best 12 -> anneal -> 6 -> anneal -> 3 -> anneal -> 1 -> anneal -> simplify

Effort is called `work`. It is in seconds, but counted from the tasks simulated and never by a clock, so the same
inputs give the same plan. `until` is the total work at which a part of the search stops.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from operator import attrgetter
from random import Random

import numpy as np

from pipecompile.planner.candidate import NO_FITTING, ONE_AT_A_TIME, Candidate, FitPolicy, PriorityRule, priority_rules
from pipecompile.planner.constraints import Constraints
from pipecompile.planner.cuts import smallest_cuts
from pipecompile.planner.engine import INTERPRETED, Engine
from pipecompile.planner.evaluation import Decisions, Simulation
from pipecompile.planner.fitting import MemoryFitter
from pipecompile.planner.moves import Moves
from pipecompile.planner.problem import FUSED, Partition, Problem
from pipecompile.planner.recipes import Recipe, Recipes
from pipecompile.planner.schedules import looped
from pipecompile.planner.starts import Starts

EQUAL = 1e-9
"""Times that differ by less than this share are equal."""
MUCH_SLOWER = 1.05
SETUP_SECONDS = 2.5e-4
"""The work that a simulation is charged before its first task."""
SURVIVORS = (12, 6, 3, 1)
"""How many starts go on in each round of annealing."""
FITTED_ROUND = 150
"""A fit costs a dozen simulations, so a start that needs one goes on only if it can have this many in each round."""
NAMED_SECONDS = 1.0
"""Beyond this work, a named schedule that holds twice what fits is simulated only once. Fitting them gets as much."""
LEAST_RECIPES = 4
"""So many are tried whatever the work: every schedule that takes any number of stages per rank, at the best number."""
ROUGH_SECONDS, ROUGH_RECIPES = 0.6, 10
"""A rough plan tries no further recipe after this much work, or after this many."""
LEVELING_SECONDS = 2.5e-4
"""The work that a recipe is charged for each of its stages."""
W_LAGS = (0.0, 1.0, 2.0, 4.0, 8.0)

_time = attrgetter("time")


class Search:
    """The search for one problem. Call `best_start` first, and then `improve` or `recut`."""

    def __init__(
        self, problem: Problem, constraints: Constraints, engine: Engine, on_work: Callable[[float], object]
    ) -> None:
        self.problem, self.constraints, self.engine = problem, constraints, engine
        self._on_work = on_work
        self._random = Random(0)
        self._moves = Moves(constraints, problem.ranks, self._random)
        self._starts, self._rules = Starts(problem, constraints), priority_rules(problem)
        self._fitter = MemoryFitter.of(problem, constraints, self._charge)
        self._work = 0.0
        self.recipes = Recipes(problem, constraints, self._starts, self._simulate)
        self._other_starts: list[Simulation] = []
        self.nearest: Simulation | None = None
        """Until a plan fits in memory, the one that came nearest."""

    @cached_property
    def named(self) -> list[Simulation]:
        """The named schedules, each on all its cuts that could be the fastest."""
        named: list[Simulation] = []
        fastest_that_fits = math.inf
        for name, schedule, chunks in self._starts.schedules():
            own: list[Simulation] = []
            for candidate, heeds_memory in self._starts.named(name, schedule, chunks):
                if own and not heeds_memory and self._is_needless(candidate, own, fastest_that_fits):
                    continue
                own.append(start := self._simulate(candidate))
                if start.time < fastest_that_fits and start.fits:
                    fastest_that_fits = start.time
            named += own
        self._update_nearest(named)
        return named

    def _is_needless(self, candidate: Candidate, siblings: list[Simulation], to_beat: float) -> bool:
        """Whether other cuts, or another policy, can do nothing for a schedule that has been simulated."""
        first = siblings[0]
        if self._work > NAMED_SECONDS and not first.stuck and (first.excess > first.activations / 2).any():
            return True
        if candidate.partition == siblings[-1].candidate.partition:
            return False
        least = self.problem.least_time(candidate.partition, candidate.order.kinds)
        return least > min(to_beat, *map(_time, siblings)) * (1 + EQUAL)

    def all_schedules_fit(self) -> bool:
        """Whether every schedule fits that smaller micro-batches could help. GPipe holds the whole batch anyway."""
        names = {start.name for start in self.named} - {"gpipe"}
        return names <= {start.name for start in self.named if start.fits}

    def best_start(self, work: float) -> Simulation | None:
        """Simulate further starts, as far as `work` allows, and return the best of them and of the named ones."""
        to_beat, self._other_starts = _fastest_time(self.named), []
        if self.constraints.schedule == "auto" or any(start.time < to_beat for start in self.named):
            self._follow_recipes(to_beat, work)
        if self.constraints.schedule == "auto":
            self._other_starts += self._starts_by_rule(self._work + work, [*self.named, *self._other_starts])
        if self.constraints.fit_policies:
            self._other_starts += self._fitted_starts(self._work + work)
        return best_of([*self.named, *self._other_starts])

    def follow(self, recipe: Recipe, to_beat: float) -> float:
        """Add a recipe's starts, and return the time of the fastest that fits."""
        starts = list(self.recipes.starts(recipe, to_beat))
        self._add_work(LEVELING_SECONDS * recipe.chunks * self.problem.ranks)
        self._other_starts += starts
        self._update_nearest(starts)
        return _fastest_time(starts)

    def rough_start(self, work: float) -> Simulation | None:
        """The best of the recipes that were followed, and of the priority rules as far as `work` allows."""
        if self.constraints.schedule == "auto" and (work > 0 or best_of(self._other_starts) is None):
            self._other_starts += self._starts_by_rule(self._work + work, self._other_starts)
        return best_of(self._other_starts)

    def improve(self, work: float, tolerance: float = 0.0, rival: float = math.inf) -> Simulation | None:
        """Anneal the best starts, and return the simplest plan that is as good as the fastest.

        A plan is as good if it is within `tolerance` of the fastest, and no slower than `rival`.
        """
        starts = [start for start in (*self.named, *self._other_starts) if start.fits]
        starts = starts or self._starts_from_least_memory(self._work + work / 2)
        if not starts:
            return None
        starts.sort(key=_time)
        pool = _fastest_of_each(starts, _kind_of_start)
        most = len(pool)
        if starts[0].candidate.fit_policy is not None and not self.problem.barrier:
            most = max(1, int(work / len(SURVIVORS) / (FITTED_ROUND * self._work_of(starts[0]))))
        for survivors in SURVIVORS:
            pool = sorted(pool, key=_time)[: min(survivors, most)]
            share = 0.9 * work / len(SURVIVORS) / len(pool)
            pool = [self._anneal(survivor, self._work + share) for survivor in pool]

        (winner,) = pool
        allowed = max(winner.time, min(winner.time * (1 + tolerance), rival)) * (1 + EQUAL)
        as_good = [simulation for simulation in (*starts, winner) if simulation.time <= allowed]
        simplest, fastest = min(as_good, key=_complexity), min(as_good, key=_time)
        finalists = [simplest]
        for finalist in dict.fromkeys((simplest, fastest)):
            finalists.append(self._simplify(finalist, allowed, self._work + 0.1 * work / 2))
        return min(finalists, key=_complexity)

    def recut(self, start: Simulation | None, work: float) -> Simulation | None:
        """For a named schedule that does not fit on its balanced cuts: move them until it does, and then for speed."""
        until = self._work + work
        best = start or self._reduce_memory(until)
        while best.fits and self._work < until:
            if neighbour := self._neighbour(best):
                candidate = replace(best.candidate, partition=neighbour.partition, fit_policy=neighbour.fit_policy)
                best = best_of([best, self._simulate(candidate)]) or best
        return best if best.fits else None

    def resume(self, previous: Simulation, work: float) -> Simulation | None:
        """Go on from the best plan of a problem with slightly different limits, unless that is now much slower."""
        again = self._simulate_within_limit(previous.candidate)
        starts = [again, *self.named]
        if not again.fits:
            for policy in self.constraints.fit_policies:
                starts.append(self._simulate(replace(previous.candidate, fit_policy=policy, budget=previous.budget)))
        start = best_of(starts)
        if start is None or start.time > MUCH_SLOWER * previous.time:
            start = best_of(filter(None, (start, self.best_start(work))))
        if start and self.constraints.schedule == "auto":
            return self._anneal(start, self._work + work)
        return start

    # Simulating, and counting the work

    def _simulate(self, candidate: Candidate, worst: float = math.inf) -> Simulation:
        """Recomputation and offload only add time, so a candidate that is slower than `worst` is not fitted."""
        simulation = self._fitter.simulate(candidate, self.engine)
        return simulation if simulation.time > worst else self._fitter.fit(simulation)

    def _simulate_within_limit(self, candidate: Candidate, worst: float = math.inf) -> Simulation:
        """Messages in flight take memory that the simulator's budget omits, so leave them room and try again."""
        simulation = self._simulate(candidate, worst)
        for attempt in range(3):
            if simulation.stuck or simulation.time > worst or simulation.fits or candidate.fit_policy is not None:
                break
            budget = simulation.room - simulation.max_by_rank(simulation.stages.working)
            if candidate.budget is not None:
                budget = np.minimum(candidate.budget, budget)
            margin = attempt * simulation.stages.message.max(initial=0)
            candidate = replace(candidate, budget=budget - simulation.excess - margin)
            simulation = self._simulate(candidate, worst)
        return simulation

    def _work_of(self, simulation: Simulation) -> float:
        stages, ranks = len(simulation.stages.rank), self.problem.ranks
        tasks = simulation.times.ends.size * (0.5 + stages / ranks / 8 + ranks / 64)
        return SETUP_SECONDS + self.engine.seconds_per_task * tasks

    def _charge(self, simulation: Simulation, repeats: float) -> None:
        self._add_work(repeats * self._work_of(simulation))

    def _add_work(self, work: float) -> None:
        self._work += work
        self._on_work(work)

    def _neighbour(self, simulation: Simulation) -> Candidate | None:
        self._work += SETUP_SECONDS / 10
        return self._moves.neighbour(simulation)

    def _update_nearest(self, simulations: Iterable[Simulation]) -> None:
        for simulation in simulations:
            if self.nearest is None or (not self.nearest.fits and _overflow(simulation) < _overflow(self.nearest)):
                self.nearest = simulation

    # Starts

    def _follow_recipes(self, to_beat: float, work: float) -> None:
        """Unless the problem is small, at least those that a rough plan would try."""
        began, rough = self._work, 0.0 if self.engine is INTERPRETED else ROUGH_SECONDS
        for tried, recipe in enumerate(self.recipes.ranked):
            allowed = max(work, rough) if tried < ROUGH_RECIPES else work
            if tried >= LEAST_RECIPES and self._work >= began + allowed:
                return
            to_beat = min(to_beat, self.follow(recipe, to_beat))

    def _starts_by_rule(self, until: float, earlier: list[Simulation]) -> list[Simulation]:
        """The priority rules on evenly loaded partitions. If no earlier start fits, also ONE_AT_A_TIME."""
        starts: list[Simulation] = []
        partitions = list(self._starts.even())
        if not any(start.fits for start in earlier):
            count = self.constraints.stage_count(self.problem.ranks) or self.problem.ranks
            keeps_all = self.problem.barrier and not self.constraints.fit_policies
            in_flight = self.problem.microbatches if keeps_all else 1
            smallest = smallest_cuts(
                self.problem, looped(self.problem.ranks, count), self.constraints.forced, in_flight
            )
            named = [start.candidate.partition for start in earlier]
            partitions = list(dict.fromkeys([smallest, *partitions, *named]))
            starts += [self._simulate(Candidate(partition, ONE_AT_A_TIME)) for partition in partitions]
            self._update_nearest(starts)
        for rule in self._rules:
            for partition in partitions:
                if self._work >= until and starts:
                    return starts
                starts.append(self._simulate_within_limit(Candidate(partition, rule)))
        return starts

    def _fitted_starts(self, until: float) -> list[Simulation]:
        """Recompute and offload on the orders that would be faster than any that fits, the fastest first."""
        starts = [*self.named, *self._other_starts]
        plain, to_beat = [start for start in starts if start.candidate.fit_policy is None], _fastest_time(starts)
        faster = sorted((start for start in plain if start.time < to_beat), key=_time)
        too_large = sorted(_fastest_of_each(faster, _kind_of_order), key=_time)

        fitted: list[Simulation] = []
        for candidate, least_time in self._worth_fitting(too_large, fitted, until):
            for policy in self._policies_to_try(fitted):
                allowance = NAMED_SECONDS if candidate.budget is None else 0.0
                if least_time < to_beat and (to_beat == math.inf or self._work < until + allowance):
                    start = self._simulate(replace(candidate, fit_policy=policy), to_beat)
                    fitted.append(start)
                    if start.fits:
                        to_beat = min(to_beat, start.time)
        self._update_nearest(fitted)
        return fitted

    def _policies_to_try(self, fitted: list[Simulation]) -> list[FitPolicy]:
        """With a barrier all orders have as much to get rid of and as long for it, so one mix serves them all.

        Little can be copied to the host within the forward pass, so the mixes that offload little go first.
        """
        policies = self.constraints.fit_policies
        if not self.problem.barrier or len(policies) == 1:
            return policies
        if self.constraints.schedule == "auto" and (best := best_of(fitted)):
            return [best.candidate.fit_policy or NO_FITTING]
        return sorted([*policies, FitPolicy(recompute=0.9, offload=True)], reverse=True)

    def _worth_fitting(
        self, too_large: list[Simulation], tried: list[Simulation], until: float
    ) -> Iterator[tuple[Candidate, float]]:
        """Candidates, each with a time that it cannot beat. The caller adds to `tried` while it reads them."""
        if not too_large:
            return
        if self.problem.barrier:
            yield from self._fastest_rules_to_fit(until=(self._work + until) / 2)
        for start in too_large:
            if self._could_fit(start.candidate.partition):
                yield start.candidate, start.time
        if not self.problem.barrier:
            yield from ((candidate, 0.0) for candidate in self._rules_to_fit())

        if not any(
            start.fits for start in (*tried, *self._other_starts) if start.candidate.fit_policy
        ):  # smaller stages need less at once
            simplest = [start for start in too_large if start.name in (self.constraints.schedule, "1f1b")]
            for base in dict.fromkeys([*simplest[:1], nearest_of(too_large)]):
                *coarser, finest = [base.candidate, *self._starts.subdivided(base)]
                for candidate in coarser:
                    if self._could_fit(candidate.partition):
                        yield candidate, 0.0
                yield finest, 0.0  # if it does not fit either, it shows how much would

    def _rules_to_fit(self) -> Iterator[Candidate]:
        if self.constraints.schedule == "auto":
            for partition in filter(self._could_fit, self._starts.even()):
                budget = self.problem.budget(partition, in_flight=self.problem.ranks)
                for rule in self._rules[:2]:
                    yield Candidate(partition, rule, budget)

    def _fastest_rules_to_fit(self, until: float) -> list[tuple[Candidate, float]]:
        """With a barrier every order has about as much to get rid of, so its time before that predicts the result."""
        unfitted = []
        for candidate in self._rules_to_fit():
            if self._work >= until:
                break
            unfitted.append(self._simulate(replace(candidate, fit_policy=NO_FITTING)))
        return [(start.candidate, start.time) for start in sorted(unfitted, key=_time)]

    def _could_fit(self, partition: Partition) -> bool:
        """Whatever is recomputed or offloaded, a stage's backward pass needs all of one micro-batch's activations."""
        stages, fixed = self.problem.stages(partition, FUSED)
        room = (self.problem.per_rank("memory") * (1 + 1e-12) - fixed)[stages.rank]
        return bool((stages.saved + stages.working <= room).all())

    def _starts_from_least_memory(self, until: float) -> list[Simulation]:
        """The last resort, where no start fits even with one micro-batch at a time."""
        nearest = self._reduce_memory(until)
        if not nearest.fits:
            return []
        faster = [self._simulate_within_limit(replace(nearest.candidate, order=rule)) for rule in self._rules]
        return [start for start in (nearest, *faster) if start.fits]

    # Local searches

    def _reduce_memory(self, until: float) -> Simulation:
        """Move layers until the plan fits, whatever its time. A move may add a little, to get past a large layer."""
        assert self.nearest is not None
        current = self.nearest
        while self._work < until and not self.nearest.fits:
            if neighbour := self._neighbour(current):
                moved = self._simulate(replace(current.candidate, partition=neighbour.partition))
                if _overflow(moved)[1] <= _overflow(current)[1] * (1 + 0.3 * self._random.expovariate(1)):
                    current = moved
                self._update_nearest([moved])
        return self.nearest

    def _anneal(self, start: Simulation, until: float) -> Simulation:
        """Simulated annealing. The temperature is a share of the ranks' idle time, and falls to 0 with the work."""
        best = current = start
        score, idle, began = _score(start), _idle_time(start), self._work
        while self._work < until:
            candidate = self._neighbour(current)
            if candidate is None:
                continue
            temperature = 0.02 * idle * (until - self._work) / (until - began)
            acceptable = score + max(temperature, 0.0) * self._random.expovariate(1)
            if self.problem.barrier and self._seems_worse(candidate, current, acceptable):
                continue
            moved = self._simulate_within_limit(candidate, worst=acceptable)
            if not moved.stuck and _score(moved) <= acceptable and moved.fits:
                current, score, idle = moved, _score(moved), _idle_time(moved)
                if moved.time < best.time * (1 - EQUAL):
                    best = moved
        return best

    def _seems_worse(self, candidate: Candidate, current: Simulation, acceptable: float) -> bool:
        """With a barrier, neighbours recompute much the same layers. Trying those first spares most of them a fit."""
        recomputed = current.decisions.recomputed
        if (
            recomputed is None
            or candidate.fit_policy != current.candidate.fit_policy
            or self._fitter.recomputed is not None
        ):
            return False
        trial = Simulation(self.problem, candidate, self.engine, Decisions(recomputed))
        self._charge(trial, 1)
        return trial.stuck or _score(trial) > acceptable

    def _simplify(self, best: Simulation, allowed: float, until: float) -> Simulation:
        """Take away memory, and then stages, for as long as the step takes at most `allowed`."""

        def attempt(candidate: Candidate) -> bool:
            nonlocal best
            other = self._simulate(candidate, allowed)
            is_fast = other.time <= allowed and other.fits
            if is_fast and _complexity(other) < _complexity(best):
                best = other
            return is_fast

        # With a barrier an order can do nothing for memory but let fewer Ws wait.
        order = best.candidate.order
        if self.problem.barrier and isinstance(order, PriorityRule) and (order.w_gap >= 0 or order.lag > 0):
            for lag in W_LAGS:
                if attempt(replace(best.candidate, order=order._replace(lag=lag, w_gap=-1.0))):
                    break

        # Bisect for the least memory.
        original, low, high = best.candidate, float(best.fixed.max()), best.peak
        for _ in range(7 if low < high else 0):
            if self._work >= until:
                break
            middle = (low + high) / 2
            if attempt(replace(original, budget=middle - best.fixed)):
                high = middle
            else:
                low = middle

        # Merge neighbours on one rank.
        if isinstance(original.order, PriorityRule) and self.constraints.stage_count(self.problem.ranks) is None:
            for cut in range(len(original.partition.placement) - 1, 0, -1):
                bounds, placement = best.candidate.partition
                if placement[cut - 1] == placement[cut] and self._work < until:
                    merged = Partition(bounds[:cut] + bounds[cut + 1 :], placement[:cut] + placement[cut + 1 :])
                    attempt(replace(best.candidate, partition=merged))

        while self._work < until:
            if neighbour := self._neighbour(best):
                attempt(neighbour)
        return best


def best_of(simulations: Iterable[Simulation]) -> Simulation | None:
    """The fastest that fits in memory; among equals, the simplest."""
    simulations = list(simulations)
    slowest = _fastest_time(simulations) * (1 + EQUAL)
    equals = [simulation for simulation in simulations if simulation.time <= slowest and simulation.fits]
    return min(equals, key=_complexity, default=None)


def nearest_of(simulations: Iterable[Simulation]) -> Simulation:
    """The one that is least over the memory limit."""
    return min(simulations, key=_overflow)


def _fastest_time(simulations: Iterable[Simulation]) -> float:
    """Among those that fit. Memory is counted for as few as can be."""
    return next((simulation.time for simulation in sorted(simulations, key=_time) if simulation.fits), math.inf)


def _fastest_of_each(by_time: list[Simulation], group: Callable[[Simulation], object]) -> list[Simulation]:
    return list({group(simulation): simulation for simulation in reversed(by_time)}.values())


def _kind_of_start(start: Simulation) -> tuple[Partition, type, bool]:
    """Starts that agree in this would anneal to much the same plan."""
    candidate = start.candidate
    return candidate.partition, type(candidate.order), candidate.fit_policy is None


def _kind_of_order(start: Simulation) -> tuple[str, Partition, bool]:
    """Starts that agree in this hold much the same. With a barrier, no budget limits the Ws that a policy puts off."""
    return start.name, start.candidate.partition, start.problem.barrier and start.is_replay


def _complexity(simulation: Simulation) -> tuple[bool, float, int, bool]:
    """Among equally fast plans, prefer no recomputation or offload; then less memory, fewer stages, and a name."""
    peak = float(f"{simulation.peak:.12g}")
    return simulation.recomputes_or_offloads, peak, len(simulation.stages.rank), simulation.name == "auto"


def _score(simulation: Simulation) -> float:
    """What annealing lowers. The step time alone has wide plateaus, so the ranks' mean finish counts a little too."""
    mean_finish = float(simulation.finish.sum()) / simulation.problem.ranks
    return simulation.time + 0.15 * (mean_finish - simulation.time + simulation.reduction_time)


def _idle_time(simulation: Simulation) -> float:
    """Of the average rank."""
    return simulation.time - simulation.problem.microbatches * simulation.load.mean()


def _overflow(simulation: Simulation) -> tuple[float, float]:
    """How far it is over the memory limit: on the worst rank, and on all together."""
    if simulation.stuck:
        return math.inf, math.inf
    return float(simulation.excess.max()), float(simulation.excess.sum())
