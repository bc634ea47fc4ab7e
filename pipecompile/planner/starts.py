"""The plans that need no search: the named schedules, and partitions that give every rank the same load."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby, product

import numpy as np

from pipecompile.ir.plan import MAX_TASKS
from pipecompile.planner.cuts import balanced_cuts, in_pieces
from pipecompile.planner.evaluation import Candidate, FixedOrder, Outcome, Saving
from pipecompile.planner.problem import FUSED, SPLIT, Partition, Problem
from pipecompile.planner.schedules import SCHEDULES, Schedule, looped, zigzag
from pipecompile.planner.simulator import B, F, Floats, Policy, sum_by_rank

LOOPS, OFFLOAD_LOOPS = (2, 3, 4), (8, 16)
"""The stages per rank that a looping schedule tries; and also these when memory is short and it may offload."""
_SQUEEZES = [Policy(0.0, *gaps) for gaps in product((0.0, 0.5, 1.0), repeat=2)] + [Policy(math.inf, 0.0)]
_ORDERS = {"auto" if schedule.offloads else name: schedule for name, schedule in SCHEDULES.items()}
"""The search takes only the order from the schedules that offload, and so does not give it their name."""


@dataclass(frozen=True)
class Constraints:
    schedule: str = "auto"
    stages_per_rank: int | None = None
    forced: tuple[int, ...] = ()
    """The layers at which a stage must begin."""
    recompute: bool | str = False
    offload: bool | str = False
    """Each is True, False, or "auto" for as much as the limit needs."""

    @property
    def savings(self) -> list[Saving]:
        """The ways of getting within the limit that are worth starting from."""
        shares = [0.0] if self.recompute != "auto" else [0.0, 0.5, 1.0] if self.offload else [1.0]
        return [Saving(share, bool(self.offload)) for share in shares if self.recompute or self.offload]

    def stage_count(self, ranks: int) -> int | None:
        """The number of stages, if the search may not choose it. Forced cuts add as few as they can."""
        if self.stages_per_rank is not None:
            return self.stages_per_rank * ranks
        return max(ranks, len(self.forced) + 1) if self.forced else None

    def least_stages(self, ranks: int) -> int:
        if self.stages_per_rank is not None or self.schedule == "auto":
            return self.stage_count(ranks) or ranks
        return ranks * (SCHEDULES[self.schedule].chunks or max(LOOPS[0], math.ceil((len(self.forced) + 1) / ranks)))


class Starts:
    def __init__(self, problem: Problem, constraints: Constraints) -> None:
        self._problem, self._constraints = problem, constraints
        self._cuts: dict[tuple[float, ...], Partition | None] = {}

    def named(self, loops: Sequence[int] = LOOPS) -> Iterator[Candidate]:
        """Every allowed schedule on balanced cuts; and again on cuts that heed the memory limit, if those differ."""
        problem, wanted = self._problem, self._constraints.schedule
        allowed = {wanted: SCHEDULES[wanted]} if wanted != "auto" else _ORDERS
        for name, schedule in allowed.items():
            for chunks in self.chunks(schedule, loops):
                placement = schedule.place(problem.ranks, chunks * problem.ranks)
                keys = schedule.keys(problem.ranks, chunks, problem.microbatches)
                for partition in self._partitions(placement, keys):
                    yield Candidate(partition, FixedOrder(name, keys))
                    if schedule.in_flight is not None:
                        stages, _ = problem.stages(partition, SPLIT)
                        budget = schedule.in_flight(problem.ranks) * sum_by_rank(stages, stages.saved)
                        yield from (Candidate(partition, FixedOrder(name, keys, each), budget) for each in _SQUEEZES)

    def chunks(self, schedule: Schedule, loops: Sequence[int]) -> list[int]:
        """The numbers of stages per rank that both the schedule and the constraints allow."""
        problem, constraints = self._problem, self._constraints
        least = math.ceil((len(constraints.forced) + 1) / problem.ranks)
        count = constraints.stage_count(problem.ranks)
        if schedule.chunks is not None:
            options = [schedule.chunks]
        else:
            options = list(loops) if count is None else [constraints.stages_per_rank or max(2, least)]
        if count is not None and (constraints.stages_per_rank is not None or constraints.schedule == "auto"):
            options = [chunks for chunks in options if chunks * problem.ranks == count]
        if loops != LOOPS:
            options = [chunks for chunks in options if chunks in loops and count is None]
        return [chunks for chunks in options if least <= chunks and self.is_possible(chunks * problem.ranks)]

    def even(self) -> Iterator[Partition]:
        """Looped and zigzag placements, from one stage per rank to one stage per layer."""
        problem = self._problem
        if (count := self._constraints.stage_count(problem.ranks)) is not None:
            placements = dict.fromkeys(place(problem.ranks, count) for place in (looped, zigzag))
            yield from filter(None, map(self._balanced, placements))
            return
        most = math.ceil(len(problem.layers) / problem.ranks)
        rounds = sorted({min(each, most) for each in (1, 2, 3, 4, 6, 8, 12, 16)})
        spread = (
            _spread(problem, place(problem.ranks, each * problem.ranks))
            for each in rounds
            for place in (looped, zigzag)
        )
        for partition in dict.fromkeys([self._balanced(looped(problem.ranks, problem.ranks)), *spread]):
            if (
                partition
                and len(set(partition.placement)) == problem.ranks
                and self.is_possible(len(partition.placement))
            ):
                yield partition

    def subdivided(self, outcome: Outcome) -> Iterator[Candidate]:
        """The same order with each stage in ever more pieces on its rank, so that less is needed at once."""
        partition, count = outcome.candidate.partition, 2
        while self._constraints.stages_per_rank is None and count < 2 * max(map(len, partition.ranges)):
            finer = in_pieces(self._problem, partition, count)
            if not self.is_possible(len(finer.placement)):
                break
            whole = np.searchsorted(partition.bounds, finer.bounds[:-1], side="right") - 1
            shift = np.linspace(0, 0.4, len(whole))[:, None]
            keys = np.array([outcome.turns[F, whole] + shift, outcome.turns[B, whole] - shift])
            assert len(keys) == FUSED  # a W that waits would hold what the pieces are meant to free
            yield Candidate(finer, FixedOrder(outcome.name, keys))
            count *= 2

    def is_possible(self, stages: int) -> bool:
        return stages <= len(self._problem.layers) and SPLIT * stages * self._problem.microbatches <= MAX_TASKS

    def _balanced(self, placement: tuple[int, ...]) -> Partition | None:
        speeds = tuple(self._problem.hardware[rank].speed for rank in placement)
        if speeds not in self._cuts:
            self._cuts[speeds] = balanced_cuts(self._problem, placement, self._constraints.forced)
        cut = self._cuts[speeds]
        return cut and cut._replace(placement=placement)

    def _partitions(self, placement: tuple[int, ...], keys: Floats) -> Iterator[Partition]:
        problem = self._problem
        balanced = self._balanced(placement)
        assert balanced is not None
        yield balanced
        if np.isinf(problem.per_rank("memory")).all():
            return
        passed = [np.searchsorted(backward, forward) for forward, backward in zip(keys[F], keys[B], strict=True)]
        in_flight = [int((np.arange(1, problem.microbatches + 1) - each).max()) for each in passed]
        stages, fixed = problem.stages(balanced, SPLIT)
        if (fixed + sum_by_rank(stages, stages.saved * in_flight) > problem.per_rank("memory")).any():
            fitting = balanced_cuts(problem, placement, self._constraints.forced, in_flight)
            if fitting not in (None, balanced):
                yield fitting


def _spread(problem: Problem, visits: Sequence[int]) -> Partition:
    """Deal the layers to ranks in the order of `visits`. A layer too heavy for a visit is first given a rank."""
    times, speeds = np.diff(problem.total_time), problem.per_rank("speed")
    rounds = len(visits) // problem.ranks
    heavy = times > max(1.5 * times.sum() / len(visits), 2 * float(np.median(times)))
    owners, loads = np.zeros(len(times), int), np.zeros(problem.ranks)
    latest_first = np.array(visits[::-1][: problem.ranks])
    for layer in reversed(np.flatnonzero(heavy)):
        owners[layer] = latest_first[((loads + times[layer]) / speeds)[latest_first].argmin()]
        loads[owners[layer]] += times[layer]

    # Fill the ranks to one level, like water; those that a heavy layer has filled beyond it get no more.
    is_open = np.ones(problem.ranks, bool)
    for _ in range(problem.ranks):
        level = (times[~heavy].sum() + loads[is_open].sum()) / speeds[is_open].sum()
        is_open &= loads / speeds <= level * (1 + 1e-9)
    shares = np.maximum(level * speeds - loads, 0) / rounds

    light, owed, dealt = list(np.flatnonzero(~heavy)), np.zeros(problem.ranks), 0
    for rank in visits:
        owed[rank] += shares[rank]
        while dealt < len(light) and owed[rank] > times[light[dealt]] / 2:
            owners[light[dealt]] = rank
            owed[rank] -= times[light[dealt]]
            dealt += 1
    for layer in light[dealt:]:
        owners[layer] = owed.argmax()
        owed[owners[layer]] -= times[layer]
    runs = [(int(rank), len(list(run))) for rank, run in groupby(owners)]
    return Partition(tuple(accumulate((length for _, length in runs), initial=0)), tuple(rank for rank, _ in runs))
