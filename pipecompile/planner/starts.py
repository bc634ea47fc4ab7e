"""The candidates that the search starts from: the named schedules, and partitions that load every rank equally."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import groupby, product

import numpy as np

from pipecompile.ir.plan import MAX_TASKS
from pipecompile.planner.both_passes import cuts_for_both_passes, in_whole_rounds
from pipecompile.planner.candidate import Candidate, FixedOrder
from pipecompile.planner.constraints import USUAL_CHUNKS, Constraints
from pipecompile.planner.cuts import balanced_cuts, even_cuts, subdivide
from pipecompile.planner.evaluation import Simulation
from pipecompile.planner.leveling import Leveler
from pipecompile.planner.problem import FUSED, SPLIT, Partition, Problem
from pipecompile.planner.schedules import SCHEDULES, Schedule, looped, zigzag
from pipecompile.planner.simulator import B, F, Floats, Policy, sum_by_rank

MANY_CHUNKS = (6, 8, 12, 16)
"""Further numbers of stages per rank. Small stages idle less, and need less memory at once."""
MOST_CHUNKS = 32

_GAP_FILLING = [Policy(0.0, *gaps) for gaps in product((0.0, 0.5, 1.0), repeat=2)] + [Policy(math.inf, 0.0)]
"""The policies to try for a schedule whose tasks may move into idle time."""


class Starts:
    def __init__(self, problem: Problem, constraints: Constraints) -> None:
        self._problem, self._constraints = problem, constraints
        self._balanced: dict[tuple[int, ...], Partition] = {}
        self._cuts_to_compare: dict[tuple[int, ...], list[Partition]] = {}

    def schedules(self, chunk_counts: Sequence[int] = USUAL_CHUNKS) -> Iterator[tuple[str, Schedule, int]]:
        """Every allowed schedule, with its name and each of its numbers of stages per rank."""
        for name, schedule in self._allowed_schedules().items():
            for chunks in self._allowed_chunks(schedule, chunk_counts):
                yield name, schedule, chunks

    def all_chunks(self) -> Sequence[int]:
        """For the search also many stages per rank, and every number that shares out the layers evenly."""
        if self._constraints.schedule != "auto":
            return USUAL_CHUNKS
        per_rank = len(self._problem.layers) // self._problem.ranks
        dividing = [chunks for chunks in range(2, MOST_CHUNKS + 1) if per_rank % chunks == 0]
        return sorted({*USUAL_CHUNKS, *MANY_CHUNKS, *dividing})

    def named(self, name: str, schedule: Schedule, chunks: int) -> Iterator[tuple[Candidate, bool]]:
        """A schedule's candidates on one set of cuts after another, and whether those cuts heed the memory limit."""
        problem = self._problem
        placement = schedule.place(problem.ranks, chunks * problem.ranks)
        keys = schedule.keys(problem.ranks, chunks, problem.microbatches)
        for_speed = self.cuts_to_compare(placement)
        for partition in dict.fromkeys([*for_speed, *self._within_memory(placement, keys)]):
            heeds_memory = partition not in for_speed
            yield Candidate(partition, FixedOrder(name, keys)), heeds_memory
            if schedule.in_flight is not None:
                budget = problem.budget(partition, schedule.in_flight(problem.ranks))
                for policy in _GAP_FILLING:
                    yield Candidate(partition, FixedOrder(name, keys, policy), budget), heeds_memory

    def cuts_to_compare(self, placement: tuple[int, ...]) -> list[Partition]:
        """Which cuts are fastest depends on how much of a delay the order hides, so the simulator chooses."""
        if placement not in self._cuts_to_compare:
            problem, forced, balanced = self._problem, self._constraints.forced, self.balanced(placement)
            partitions: list[Partition | None] = [balanced]
            if len(placement) > problem.ranks and not problem.barrier:
                partitions.append(Leveler(problem, self._constraints, placement).leveled(balanced))
            if (problem.stages(balanced, SPLIT)[0].latency > 0).any() or problem.cut_bytes.any():
                partitions.append(balanced_cuts(problem, placement, forced, with_delays=True))
            even = even_cuts(problem, placement)
            if set(forced) <= set(even.bounds):
                partitions.append(even)
            distinct = dict.fromkeys(filter(None, partitions))
            self._cuts_to_compare[placement] = sorted(distinct, key=lambda cuts: problem.least_time(cuts, SPLIT))
        return self._cuts_to_compare[placement]

    def balanced(self, placement: tuple[int, ...]) -> Partition:
        if placement not in self._balanced:
            partition = self._cuts(placement)
            assert partition is not None
            self._balanced[placement] = partition
        return self._balanced[placement]

    def even(self) -> Iterator[Partition]:
        """Evenly loaded partitions, looped and zigzag, from one stage per rank to one stage per layer."""
        problem, ranks = self._problem, self._problem.ranks
        count = self._constraints.stage_count(ranks)
        if count is not None:
            placements = dict.fromkeys((looped(ranks, count), zigzag(ranks, count)))
            yield from map(self.balanced, placements)
            return

        times, most_rounds = np.diff(problem.total_time), math.ceil(len(problem.layers) / ranks)
        partitions = [self.balanced(looped(ranks, ranks))]
        for rounds in sorted({min(rounds, most_rounds) for rounds in (1, 2, 3, 4, 6, 8, 12, 16)}):
            partitions += [_deal_layers(problem, place(ranks, rounds * ranks), times) for place in (looped, zigzag)]
            if problem.barrier and rounds > 1:
                partitions.append(
                    _deal_layers(problem, looped(ranks, rounds * ranks), in_whole_rounds(problem, rounds))
                )
        for partition in dict.fromkeys(partitions):
            if len(set(partition.placement)) == ranks and self.is_possible(len(partition.placement)):
                yield partition

    def subdivided(self, base: Simulation) -> Iterator[Candidate]:
        """The same order with each stage cut into 2, 4, 8, ... on its rank, so that less memory is needed at once."""
        partition, count = base.candidate.partition, 2
        while self._constraints.stages_per_rank is None and count < 2 * max(map(len, partition.ranges)):
            finer = subdivide(self._problem, partition, count)
            if not self.is_possible(len(finer.placement)):
                break
            parents = np.searchsorted(partition.bounds, finer.bounds[:-1], side="right") - 1
            shift = np.linspace(0, 0.4, len(parents))[:, None]
            keys = np.array([base.start_order[F, parents] + shift, base.start_order[B, parents] - shift])
            assert len(keys) == FUSED  # a W that waits would hold what the smaller stages are meant to free
            yield Candidate(finer, FixedOrder(base.name, keys))
            count *= 2

    def is_possible(self, stages: int) -> bool:
        return stages <= len(self._problem.layers) and SPLIT * stages * self._problem.microbatches <= MAX_TASKS

    def _allowed_schedules(self) -> dict[str, Schedule]:
        wanted = self._constraints.schedule
        if wanted != "auto":
            return {wanted: SCHEDULES[wanted]}
        # From a schedule that always offloads the search takes only the order, so the result does not get its name.
        return {"auto" if schedule.offloads else name: schedule for name, schedule in SCHEDULES.items()}

    def _allowed_chunks(self, schedule: Schedule, chunk_counts: Sequence[int]) -> list[int]:
        """The numbers of stages per rank that both the schedule and the constraints allow."""
        ranks, constraints = self._problem.ranks, self._constraints
        least, stage_count = constraints.least_chunks(ranks), constraints.stage_count(ranks)
        if schedule.chunks is not None:
            options = [schedule.chunks]
        elif stage_count is None:
            options = list(chunk_counts)
        else:
            options = [constraints.stages_per_rank or max(2, least)]

        if stage_count is not None and (constraints.stages_per_rank is not None or constraints.schedule == "auto"):
            options = [chunks for chunks in options if chunks * ranks == stage_count]
        return [chunks for chunks in options if least <= chunks and self.is_possible(chunks * ranks)]

    def _cuts(self, placement: tuple[int, ...], in_flight: Sequence[int] | None = None) -> Partition | None:
        balance = cuts_for_both_passes if self._problem.barrier else balanced_cuts
        return balance(self._problem, placement, self._constraints.forced, in_flight)

    def _within_memory(self, placement: tuple[int, ...], keys: Floats) -> Iterator[Partition]:
        """If the balanced cuts hold too much, the best on which every stage has room in its share of its rank."""
        problem, limits = self._problem, self._problem.per_rank("memory")
        if np.isinf(limits).all():
            return
        in_flight = list(map(_most_in_flight, keys[F], keys[B]))
        if problem.barrier:
            in_flight = [problem.microbatches] * len(placement)
        stages, fixed = problem.stages(self.balanced(placement), SPLIT)
        is_over = fixed + sum_by_rank(stages, stages.saved * in_flight) > limits
        if is_over.any() and (fitting := self._cuts(placement, in_flight)):
            yield fitting


def _most_in_flight(forward_keys: Floats, backward_keys: Floats) -> int:
    """The most micro-batches that a stage holds between their F and their B."""
    begun, ended = np.arange(1, len(forward_keys) + 1), np.searchsorted(backward_keys, forward_keys)
    return int((begun - ended).max())


def _deal_layers(problem: Problem, visits: Sequence[int], times: Floats) -> Partition:
    """Deal out the layers, like cards, to the ranks in the order of `visits`, so that all get the same load."""
    speeds = problem.per_rank("speed")
    owners, loads = np.zeros(len(times), int), np.zeros(problem.ranks)

    # A layer that is too heavy for one visit goes first, to the rank that would end it soonest.
    is_heavy = times > max(1.5 * times.sum() / len(visits), 2 * float(np.median(times)))
    latest_first = np.array(visits[::-1][: problem.ranks])
    for layer in reversed(np.flatnonzero(is_heavy)):
        owners[layer] = latest_first[((loads + times[layer]) / speeds)[latest_first].argmin()]
        loads[owners[layer]] += times[layer]

    # The others fill the ranks to one level. A rank that a heavy layer has filled beyond it gets no more.
    is_open = np.ones(problem.ranks, bool)
    for _ in range(problem.ranks):
        level = (times[~is_heavy].sum() + loads[is_open].sum()) / speeds[is_open].sum()
        is_open &= loads / speeds <= level * (1 + 1e-9)
    per_visit = np.maximum(level * speeds - loads, 0) / (len(visits) // problem.ranks)

    light, owed, dealt = list(np.flatnonzero(~is_heavy)), np.zeros(problem.ranks), 0
    for rank in visits:
        owed[rank] += per_visit[rank]
        while dealt < len(light) and owed[rank] > times[light[dealt]] / 2:
            owners[light[dealt]] = rank
            owed[rank] -= times[light[dealt]]
            dealt += 1
    for layer in light[dealt:]:
        owners[layer] = owed.argmax()
        owed[owners[layer]] -= times[layer]

    bounds, placement = [0], []
    for rank, run in groupby(owners.tolist()):
        bounds.append(bounds[-1] + len(list(run)))
        placement.append(rank)
    return Partition(tuple(bounds), tuple(placement))
