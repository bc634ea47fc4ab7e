"""Recipes: a named schedule with so many stages per rank, on cuts that are leveled for what it holds in memory.

There are too many to simulate for a large problem, so a formula ranks them first.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from pipecompile.planner.candidate import Candidate, FitPolicy, FixedOrder
from pipecompile.planner.constraints import Constraints
from pipecompile.planner.evaluation import Simulation
from pipecompile.planner.leveling import Leveler
from pipecompile.planner.loads import COPY_SHARE, Needs, Waits, estimated_loads
from pipecompile.planner.problem import KEPT, PARAMETERS, SAVED, Problem
from pipecompile.planner.schedules import Schedule
from pipecompile.planner.simulator import Floats, Ints
from pipecompile.planner.starts import Starts

LEVELINGS, QUEUED = 3, 0.1
"""How often a recipe's cuts are leveled until it fits.

Each time the ranks leave room for what the estimate missed before, and `Waits.queued` grows by the second figure.
"""
COPY_STEPS, COPY_STEP, SMALL_LOSS = 2, 1.2, 0.02
"""How often, and by what factor, the share of time for copies is changed while fitting loses more than the last."""
SAMPLE_RANKS = 8
"""What a schedule holds grows in proportion to the ranks, so it is counted on at most this many."""


class Recipe(NamedTuple):
    estimate: float
    """Of the step time."""
    name: str
    schedule: Schedule
    chunks: int


class Recipes:
    def __init__(
        self,
        problem: Problem,
        constraints: Constraints,
        starts: Starts,
        simulate: Callable[[Candidate, float], Simulation],
    ) -> None:
        """`simulate` also fits a candidate into memory, unless it is slower than the given time without that."""
        self._problem, self._constraints, self._starts, self._simulate = problem, constraints, starts, simulate

    @cached_property
    def ranked(self) -> list[Recipe]:
        """The most promising first."""
        recipes = []
        for name, schedule, chunks in self._starts.schedules(self._starts.all_chunks()):
            if name == "gpipe" and self._constraints.schedule == "auto":  # 1F1B is as fast, and holds less
                continue
            recipes.append(Recipe(self._estimate(schedule, chunks), name, schedule, chunks))
        return sorted(recipes, key=lambda recipe: recipe.estimate)

    @property
    def estimate(self) -> float:
        """Of the best one's step time."""
        return self.ranked[0].estimate if self.ranked else math.inf

    def starts(self, recipe: Recipe, to_beat: float) -> Iterator[Simulation]:
        """Attempts at a recipe, until one fits or is slower than `to_beat`."""
        problem, (_, name, schedule, chunks) = self._problem, recipe
        partition = self._starts.balanced(schedule.place(problem.ranks, chunks * problem.ranks))
        if problem.least_time(partition, schedule.kinds) > 1.5 * to_beat:  # leveling gains less than that
            return
        order = FixedOrder(name, schedule.keys(problem.ranks, chunks, problem.microbatches))
        waits = Waits.of(order.keys, partition.placement, problem.barrier)
        margin = np.zeros(problem.ranks)
        for attempt in range(LEVELINGS):
            leveler = Leveler(problem, self._constraints, partition.placement, waits._replace(queued=attempt * QUEUED))
            previous, partition = partition, leveler.leveled(partition, margin)
            if attempt and partition == previous:
                return
            tried = list(self._fitted(Candidate(partition, order), to_beat))
            yield from tried
            if tried[0].stuck or tried[0].time > to_beat or any(start.fits for start in tried):
                return
            margin += min((start.excess for start in tried), key=np.sum)

    def _fitted(self, candidate: Candidate, to_beat: float) -> Iterator[Simulation]:
        """As it is; with as much offload as is free; and with recomputation first, if that may do better."""
        start = self._simulate(candidate, to_beat)
        yield start
        if start.stuck or start.time > to_beat or start.fits:
            return
        policies = self._constraints.fit_policies
        if len(policies) > 1:
            mixes = list(self._with_free_offload(start))
            yield from mixes
            if any(mix.fits for mix in mixes) and not self._problem.per_rank("host_load").any():
                return
        for policy in policies[-1:]:
            yield self._simulate(replace(candidate, fit_policy=policy), to_beat)

    def _with_free_offload(self, plain: Simulation) -> Iterator[Simulation]:
        """Copy more while recomputation is what slows the order, or less while the copies are, as long as that pays."""

        def fitted(copy_share: float) -> Simulation:
            return self._simulate(replace(plain.candidate, fit_policy=FitPolicy(0.0, True, copy_share)), math.inf)

        share = COPY_SHARE
        yield (best := fitted(share))
        slowed, recomputing = best.time - plain.time, plain.problem.microbatches * (best.load.max() - plain.load.max())
        for _ in range(COPY_STEPS):
            if not best.fits or best.time <= (1 + SMALL_LOSS) * plain.time:
                return
            share *= COPY_STEP if 2 * recomputing > slowed else 1 / COPY_STEP
            yield (other := fitted(share))
            if other.time >= best.time:
                return
            best = other

    def _estimate(self, schedule: Schedule, chunks: int) -> float:
        """The step time if the ranks' loads and memory were level, with what uneven stages and messages add."""
        problem, ranks = self._problem, self._problem.ranks
        count, rank = chunks * ranks, np.array(schedule.place(ranks, chunks * ranks))
        bounds = _nearest(problem.total_time, np.linspace(0, problem.total_time[-1], count + 1))
        bounds[[0, -1]] = 0, len(problem.layers)
        before, after = np.append(rank[0], rank[:-1]), np.append(rank[1:], rank[-1])
        times = problem.stage_time(bounds[:-1], bounds[1:], rank, before, after)
        message = np.quantile(problem.cut_bytes, 0.25)  # the cuts will go where little crosses them
        usual_cut = np.abs(problem.cut_bytes - message).argmin(axis=0, keepdims=True)
        delay = problem.message_costs(usual_cut, rank, after).delay.max()

        for_b, for_w = _mean_waits(schedule, ranks, chunks)
        most = problem.microbatches - 1
        for_b, for_w = most if problem.barrier else min(for_b, most), min(for_w, most)
        saved, kept, weights = problem.totals[[SAVED, KEPT, PARAMETERS], -1] / ranks
        largest = np.diff(problem.totals[SAVED, bounds]).max()
        reserved = problem.per_rank("context_memory") + min(ranks - 1, 2) * problem.per_rank("connection_memory")
        needs = Needs(
            time=times.sum() / ranks,
            saved=saved,
            fixed=weights + reserved + for_w * kept + 2 * chunks * message,
            waiting=for_b * saved,
            inputs=np.asarray(for_b * chunks * message),
            in_use=max(largest, kept / chunks) + problem.per_layer("working_bytes").max(),
            largest=largest,
        )
        load = estimated_loads(problem, self._constraints, np.arange(ranks), needs).mean()
        period = max(load + schedule.unevenness * (times.max() - times.mean()), times.max()) + chunks * delay
        return float(problem.microbatches * period + (ranks - 1) * schedule.idle * load / chunks)


def _nearest(rising: Floats, targets: Floats) -> Ints:
    return np.searchsorted((rising[:-1] + rising[1:]) / 2, targets)


@lru_cache(maxsize=256)
def _mean_waits(schedule: Schedule, ranks: int, chunks: int) -> tuple[float, float]:
    """How many micro-batches wait for B, and for W, at the average stage."""
    sample = min(ranks, SAMPLE_RANKS)
    waits = Waits.of(schedule.keys(sample, chunks, 4 * sample), schedule.place(sample, chunks * sample), barrier=False)
    return float(waits.for_b.mean()) * ranks / sample, float(waits.for_w.mean()) * ranks / sample
