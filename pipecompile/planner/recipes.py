"""Recipes: a named schedule with so many stages per rank, on cuts that are leveled for what it holds in memory.

There are too many to simulate for a large problem, so a formula ranks them first.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from pipecompile.planner.candidate import Candidate, FitPolicy, FixedOrder
from pipecompile.planner.constraints import Constraints
from pipecompile.planner.evaluation import Simulation
from pipecompile.planner.leveling import Leveler
from pipecompile.planner.loads import COPY_SHARE, Needs, Waits, estimated_loads
from pipecompile.planner.problem import FUSED, KEPT, PARAMETERS, SAVED, Problem
from pipecompile.planner.schedules import Schedule, zigzag
from pipecompile.planner.simulator import Floats
from pipecompile.planner.starts import Starts

LEVELINGS = 3
"""How often a recipe's cuts are leveled. Each time the ranks leave room for what the estimate missed before."""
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

    def ranked(self) -> list[Recipe]:
        """The most promising first."""
        recipes = []
        for name, schedule, chunks in self._starts.schedules(self._starts.all_chunks()):
            recipes.append(Recipe(self._estimate(schedule, chunks), name, schedule, chunks))
        return sorted(recipes, key=lambda recipe: recipe.estimate)

    def starts(self, recipe: Recipe, to_beat: float) -> Iterator[Simulation]:
        """Attempts at a recipe, until one fits or is slower than `to_beat`."""
        problem, (_, name, schedule, chunks) = self._problem, recipe
        partition = self._starts.balanced(schedule.place(problem.ranks, chunks * problem.ranks))
        if problem.least_time(partition, schedule.kinds) > 1.5 * to_beat:  # leveling gains less than that
            return
        order = FixedOrder(name, schedule.keys(problem.ranks, chunks, problem.microbatches))
        waits = Waits.of(order.keys, partition.placement, problem.barrier)
        leveler, margin = Leveler(problem, self._constraints, partition.placement, waits), np.zeros(problem.ranks)
        for attempt in range(LEVELINGS):
            previous, partition = partition, leveler.leveled(partition, margin)
            if attempt and partition == previous:
                return
            tried = list(self._fitted(Candidate(partition, order), to_beat))
            yield from tried
            if tried[-1].time > to_beat or any(start.fits for start in tried):
                return
            margin += tried[-1].excess

    def _fitted(self, candidate: Candidate, to_beat: float) -> Iterator[Simulation]:
        """As it is; with as much offload as is free; and with recomputation first, if that may do better."""
        start = self._simulate(candidate, to_beat)
        yield start
        if start.time > to_beat or start.fits:
            return
        policies = self._constraints.fit_policies
        if len(policies) > 1:
            policies = [FitPolicy(recompute=0.0, offload=True, copy_share=COPY_SHARE), policies[-1]]
        for policy in policies:
            fitted = self._simulate(replace(candidate, fit_policy=policy), to_beat)
            yield fitted
            if fitted.fits and not self._problem.per_rank("host_load").any():
                return

    def _estimate(self, schedule: Schedule, chunks: int) -> float:
        """The step time if the ranks' loads and memory were level, with what uneven stages and messages add."""
        problem, ranks = self._problem, self._problem.ranks
        count, rank = chunks * ranks, np.array(schedule.place(ranks, chunks * ranks))
        bounds = _nearest(problem.total_time, np.linspace(0, problem.total_time[-1], count + 1))
        bounds[[0, -1]] = 0, len(problem.layers)
        before, after = np.append(rank[0], rank[:-1]), np.append(rank[1:], rank[-1])
        times = problem.stage_time(bounds[:-1], bounds[1:], rank, before, after)
        message = np.quantile(problem.cut_bytes, 0.25)  # the cuts will go where little crosses them
        usual_cut = np.abs(problem.cut_bytes - message).argmin(keepdims=True)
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
            inputs=for_b * chunks * message,
            in_use=max(largest, kept / chunks) + problem.per_layer("working_bytes").max(),
            largest=largest,
        )
        load = estimated_loads(problem, self._constraints, np.arange(ranks), needs).mean()

        # W fills a third of the idle time where it is split off, and a V hides half of the rest.
        idle_stages = (ranks - 1) * (1 if schedule.kinds == FUSED else 1 / 3 if schedule.place is zigzag else 2 / 3)
        period = load + times.max() - times.mean() + chunks * delay
        return float(problem.microbatches * period + idle_stages * load / chunks)


def _nearest(rising: Floats, targets: Floats) -> np.ndarray:
    return np.searchsorted((rising[:-1] + rising[1:]) / 2, targets)


@lru_cache(maxsize=256)
def _mean_waits(schedule: Schedule, ranks: int, chunks: int) -> tuple[float, float]:
    """How many micro-batches wait for B, and for W, at the average stage."""
    sample = min(ranks, SAMPLE_RANKS)
    waits = Waits.of(schedule.keys(sample, chunks, 4 * sample), schedule.place(sample, chunks * sample), barrier=False)
    return float(waits.for_b.mean()) * ranks / sample, float(waits.for_w.mean()) * ranks / sample
