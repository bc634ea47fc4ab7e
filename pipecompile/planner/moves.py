"""The search's moves: random changes that turn a candidate into a neighbour.

Most take work from the rank that holds the others up. With a letter for each layer's rank, and A as the busy one:

    shift_cut     AAAA|BB    becomes  AAA|BBB
    split_off     AAAA|BB             A|B|AA|BB
    exchange      AAAA|BB             A|B|AA|B|A
    move_stage    AA|BB|AA            AA|BB|BB
    swap_ranks    AAAA|BB             BBBB|AA
    merge_stages  AA|BB|AA            AA|BBBB

The other moves change the order of the tasks, or the mix of recomputation and offload.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from random import Random
from typing import NamedTuple

import numpy as np

from pipecompile.planner.candidate import Candidate, FitPolicy, FixedOrder, PriorityRule
from pipecompile.planner.constraints import Constraints
from pipecompile.planner.evaluation import Simulation
from pipecompile.planner.problem import FUSED, SPLIT, Partition
from pipecompile.planner.simulator import Floats


class _Stage(NamedTuple):
    start: int
    stop: int
    rank: int


class Moves:
    def __init__(self, constraints: Constraints, ranks: int, random: Random) -> None:
        self._constraints, self._ranks, self._random = constraints, ranks, random
        self._stage_count = constraints.stage_count(ranks)

    def neighbour(self, current: Simulation) -> Candidate | None:
        """Draw a move and apply it. None if it changes nothing, or breaks a constraint."""
        candidate, random = current.candidate, self._random
        if candidate.fit_policy is not None and random.random() < 0.2:
            return self._change_fitting(current, candidate.fit_policy)

        # Idle time that even loads would remove calls for another partition, and the rest for another order.
        weight = 0.8 if isinstance(candidate.order, FixedOrder) else 0.3
        if random.random() < 0.1 + weight * current.waiting_share:
            return self._change_order(candidate, current.problem.barrier)
        return self._change_partition(current)

    # Which rank, which stage, how many layers

    def _busy_rank(self, current: Simulation) -> int:
        if not current.fits:
            return self._rank_with_low(current.room - current.activations)
        return self._rank_with_low(-(self._load(current) if self._random.random() < 0.5 else current.finish))

    def _idle_rank(self, current: Simulation) -> int:
        return self._rank_with_low(self._load(current))

    def _load(self, current: Simulation) -> Floats:
        """With a barrier, now the whole load and now one pass's."""
        return self._random.choice([current.load, *current.pass_loads]) if current.problem.barrier else current.load

    def _rank_with_low(self, scores: Floats) -> int:
        """One of the ranks with the lowest scores, and now and then any."""
        place = int(self._random.expovariate(1 / (1 + self._ranks / 8))) % self._ranks
        return int(scores.argsort(kind="stable")[place])

    def _stage_on(self, stages: list[_Stage], rank: int) -> int:
        return self._random.choice(_indices_on(stages, rank) or range(len(stages)))

    def _layers_to_move(self, stage: _Stage) -> int:
        """Mostly few."""
        length = stage.stop - stage.start
        return min(length, 1 + int(self._random.expovariate(1 / (0.4 + length / 12))))

    # Partition and placement

    def _change_partition(self, current: Simulation) -> Candidate | None:
        candidate, moves = current.candidate, self._partition_moves(current.candidate)
        bounds, placement = candidate.partition
        stages = list(map(_Stage, bounds, bounds[1:], placement))
        for _ in range(1 if self._random.random() < 0.7 else 2):
            move = self._random.choice(moves)
            stages = [stage for stage in move(stages, current) if stage.start < stage.stop]

        _, stops, ranks = zip(*stages, strict=True)
        partition = Partition((0, *stops), ranks)
        if partition == candidate.partition or not self._allows(partition, candidate):
            return None
        return replace(candidate, partition=partition)

    def _partition_moves(self, candidate: Candidate) -> list[Callable[[list[_Stage], Simulation], list[_Stage]]]:
        """Those that the constraints allow. One that is listed twice is drawn twice as often."""
        if isinstance(candidate.order, FixedOrder):  # its keys are for one placement
            return [self._shift_cut]
        moves = [self._shift_cut, self._shift_cut, self._swap_ranks]
        if self._stage_count is None:
            return [*moves, self._split_off, self._split_off, self._exchange, self._merge_stages, self._move_stage]
        if self._constraints.stages_per_rank is None:
            return [*moves, self._move_stage]
        return [*moves]

    def _allows(self, partition: Partition, candidate: Candidate) -> bool:
        count = len(candidate.partition.placement) if isinstance(candidate.order, FixedOrder) else self._stage_count
        return (
            len(set(partition.placement)) == self._ranks
            and count in (None, len(partition.placement))
            and all(cut in partition.bounds for cut in self._constraints.forced)
        )

    def _shift_cut(self, stages: list[_Stage], current: Simulation) -> list[_Stage]:
        """Pass layers from a busy rank's stage to a neighbour, or along a row of stages to an idle rank's."""
        source = self._stage_on(stages, self._busy_rank(current))
        target = source + self._random.choice((-1, 1))
        if self._random.random() < 0.4:
            idle_stages = _indices_on(stages, self._idle_rank(current))
            target = min(idle_stages, key=lambda index: abs(index - source), default=-1)
        if not 0 <= target < len(stages):
            return stages
        bounds, amount = [0, *(stage.stop for stage in stages)], self._layers_to_move(stages[source])
        for cut in range(min(source, target) + 1, max(source, target) + 1):
            bounds[cut] += amount if target < source else -amount
        return [_Stage(bounds[index], bounds[index + 1], stage.rank) for index, stage in enumerate(stages)]

    def _split_off(self, stages: list[_Stage], current: Simulation) -> list[_Stage]:
        """Make a new stage, on an idle rank, of some layers of a busy one."""
        return self._hand_over(stages, self._busy_rank(current), self._idle_rank(current))

    def _exchange(self, stages: list[_Stage], current: Simulation) -> list[_Stage]:
        """Two ranks trade layers, which can move less work than a whole layer."""
        busy, idle = self._busy_rank(current), self._idle_rank(current)
        return self._hand_over(self._hand_over(stages, idle, busy), busy, idle)

    def _hand_over(self, stages: list[_Stage], source: int, target: int) -> list[_Stage]:
        index = self._stage_on(stages, source)
        (start, stop, rank), amount = stages[index], self._layers_to_move(stages[index])
        first = self._random.choice((start, stop - amount, self._random.randint(start, stop - amount)))
        parts = _Stage(start, first, rank), _Stage(first, first + amount, target), _Stage(first + amount, stop, rank)
        return [*stages[:index], *(part for part in parts if part.start < part.stop), *stages[index + 1 :]]

    def _move_stage(self, stages: list[_Stage], current: Simulation) -> list[_Stage]:
        index = self._stage_on(stages, self._busy_rank(current))
        return [*stages[:index], stages[index]._replace(rank=self._idle_rank(current)), *stages[index + 1 :]]

    def _swap_ranks(self, stages: list[_Stage], current: Simulation) -> list[_Stage]:
        first = self._stage_on(stages, self._busy_rank(current))
        second = (first + 1) % len(stages) if self._random.random() < 0.3 else self._random.randrange(len(stages))
        swapped = stages.copy()
        swapped[first] = stages[first]._replace(rank=stages[second].rank)
        swapped[second] = stages[second]._replace(rank=stages[first].rank)
        return swapped

    def _merge_stages(self, stages: list[_Stage], current: Simulation) -> list[_Stage]:
        if len(stages) < 2:
            return stages
        index = self._random.randrange(len(stages) - 1)
        left, right = stages[index : index + 2]
        merged = _Stage(left.start, right.stop, self._random.choice((left.rank, right.rank)))
        return [*stages[:index], merged, *stages[index + 2 :]]

    # Order

    def _change_order(self, candidate: Candidate, barrier: bool) -> Candidate:
        order, random = candidate.order, self._random
        draw = random.random()
        if candidate.budget is not None and draw < 0.1:
            return replace(candidate, budget=None)
        w_gap = random.choice((0.0, 1.0, random.random(), 2 * random.random()))
        if isinstance(order, PriorityRule):
            if barrier and random.random() < 0.5:  # `lag` then bounds how many Ws wait, which no budget can
                w_gap = -1.0
            return replace(candidate, order=self._change_rule(order, w_gap))
        if draw > 0.2:
            return replace(candidate, order=FixedOrder("auto", self._shift_keys(order.keys), order.policy))

        if random.random() < 0.5:
            policy = order.policy._replace(w_gap=w_gap)
        else:
            policy = order.policy._replace(late_w_gap=w_gap)
        if draw < 0.1:
            policy = policy._replace(window=random.choice((0.0, math.inf, random.expovariate(0.2))))
        return replace(candidate, order=FixedOrder("auto", order.keys, policy))

    def _shift_keys(self, keys: Floats) -> Floats:
        """Move one kind of task earlier or later, on a run of stages, for the first, the last or all micro-batches."""
        random = self._random
        kinds, stage_count, microbatch_count = keys.shape
        first = random.randrange(stage_count)
        stages = random.choice((slice(first, first + 1), slice(first, None), slice(first + 1), slice(None)))
        edge = random.randint(1, min(microbatch_count, 2 * self._ranks))
        microbatches = random.choice((slice(None), slice(edge), slice(-edge, None)))
        kind, direction = random.randrange(kinds), random.choice((-1, 1))
        shifted = keys.copy()
        shifted[kind, stages, microbatches] += direction * (0.6 + random.expovariate(0.5))
        return shifted

    def _change_rule(self, rule: PriorityRule, w_gap: float) -> PriorityRule:
        random = self._random
        scale = random.choice((0.05, 0.3, 1.0))
        changes = [
            rule._replace(pace=max(rule.pace, 0.02) * math.exp(random.gauss(0, scale))),
            rule._replace(pace=max(rule.pace, 0.02) * math.exp(random.gauss(0, scale))),
            rule._replace(lag=rule.lag + random.gauss(0, scale * (1 + abs(rule.lag)))),
            rule._replace(window=random.choice((0.0, math.inf, random.expovariate(1), random.expovariate(5)))),
            rule._replace(w_gap=w_gap, kinds=SPLIT if random.random() < 0.8 else FUSED),
        ]
        return random.choice(changes)

    # Fitting memory

    def _change_fitting(self, current: Simulation, policy: FitPolicy) -> Candidate | None:
        """Recompute more and offload less, or the reverse; or let the order hold more or less to begin with."""
        candidate, random = current.candidate, self._random
        if len(self._constraints.fit_policies) > 1 and random.random() < 0.5:
            if policy.copy_share < math.inf:
                copy_share = policy.copy_share * math.exp(random.gauss(0, 0.25))
                return replace(candidate, fit_policy=policy._replace(copy_share=copy_share))
            share = min(1.0, max(0.0, policy.recompute + random.gauss(0, 0.25)))
            if share == policy.recompute:
                return None
            return replace(candidate, fit_policy=policy._replace(recompute=share))
        if candidate.budget is None or current.problem.barrier:
            return None
        ranks = self._busy_rank(current) if random.random() < 0.5 else slice(None)
        exponents = np.zeros(self._ranks)
        exponents[ranks] = random.gauss(0, 0.2)
        return replace(candidate, budget=candidate.budget * np.exp(exponents))


def _indices_on(stages: list[_Stage], rank: int) -> list[int]:
    return [index for index, stage in enumerate(stages) if stage.rank == rank]
