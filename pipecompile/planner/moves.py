"""The search's steps from one candidate to a neighbour. Most take work from the rank that holds the others up."""

from __future__ import annotations

import math
from dataclasses import replace
from random import Random

import numpy as np

from pipecompile.planner.evaluation import Candidate, FixedOrder, Outcome, Priority, Saving
from pipecompile.planner.problem import FUSED, SPLIT, Partition
from pipecompile.planner.simulator import Floats
from pipecompile.planner.starts import Constraints

Run = tuple[int, int, int]
"""A stage: its first layer, the layer after its last, and its rank."""


class Moves:
    def __init__(self, constraints: Constraints, ranks: int, random: Random) -> None:
        self._constraints, self._ranks, self._random = constraints, ranks, random
        self._count = constraints.stage_count(ranks)

    def neighbour(self, outcome: Outcome) -> Candidate | None:
        """None if the move that was drawn is not allowed."""
        candidate, random = outcome.candidate, self._random
        if candidate.saving is not None and random.random() < 0.2:
            return self._other_saving(outcome, candidate.saving)
        if random.random() < self._share_of_order_moves(outcome):
            return self._reorder(outcome)
        moves = [self._shift, self._shift, self._swap]
        if self._count is None:
            moves += [self._peel, self._peel, self._exchange, self._merge, self._move]
        elif self._constraints.stages_per_rank is None:
            moves.append(self._move)
        if isinstance(candidate.order, FixedOrder):
            moves = [self._shift]
        partition = candidate.partition
        runs = list(zip(partition.bounds, partition.bounds[1:], partition.placement, strict=False))
        for _ in range(1 if random.random() < 0.7 else 2):
            runs = [run for run in random.choice(moves)(runs, outcome) if run[0] < run[1]]
        moved = Partition((0, *(run[1] for run in runs)), tuple(run[2] for run in runs))
        if moved == partition or not self._allows(moved, candidate):
            return None
        return replace(candidate, partition=moved)

    def _allows(self, partition: Partition, candidate: Candidate) -> bool:
        count = len(candidate.partition.placement) if isinstance(candidate.order, FixedOrder) else self._count
        return (
            len(set(partition.placement)) == self._ranks
            and count in (None, len(partition.placement))
            and all(cut in partition.bounds for cut in self._constraints.forced)
        )

    def _share_of_order_moves(self, outcome: Outcome) -> float:
        """Idle time that even loads would remove calls for another partition, and the rest for another order."""
        work = outcome.problem.microbatches * outcome.load
        uneven, waiting = work.max() - work.mean(), outcome.time - work.max()
        return (
            0.1 + (0.8 if isinstance(outcome.candidate.order, FixedOrder) else 0.3) * waiting / (uneven + waiting)
            if 0 < waiting < math.inf
            else 0.1
        )

    # Which rank

    def _busy_rank(self, outcome: Outcome) -> int:
        if not outcome.fits:
            return self._among_first(outcome.room - outcome.activations)
        return self._among_first(-(outcome.load if self._random.random() < 0.5 else outcome.finish))

    def _idle_rank(self, outcome: Outcome) -> int:
        return self._among_first(outcome.load)

    def _among_first(self, scores: np.ndarray) -> int:
        """One of the ranks with the lowest scores, and now and then any."""
        place = int(self._random.expovariate(1 / (1 + self._ranks / 8))) % self._ranks
        return int(scores.argsort(kind="stable")[place])

    def _stage_on(self, runs: list[Run], rank: int) -> int:
        return self._random.choice([at for at, run in enumerate(runs) if run[2] == rank] or range(len(runs)))

    def _layers(self, run: Run) -> int:
        """How many of a stage's layers to move: mostly few."""
        length = run[1] - run[0]
        return min(length, 1 + int(self._random.expovariate(1 / (0.4 + length / 12))))

    # Partition and placement

    def _shift(self, runs: list[Run], outcome: Outcome) -> list[Run]:
        """Pass layers from a busy rank's stage to a neighbour, or along a row of stages to an idle rank's."""
        random = self._random
        source = self._stage_on(runs, self._busy_rank(outcome))
        target = source + random.choice((-1, 1))
        if random.random() < 0.4:
            idle = self._idle_rank(outcome)
            target = min(
                (at for at, run in enumerate(runs) if run[2] == idle), key=lambda at: abs(at - source), default=-1
            )
        if not 0 <= target < len(runs):
            return runs
        bounds, amount = [0, *(run[1] for run in runs)], self._layers(runs[source])
        for cut in range(min(source, target) + 1, max(source, target) + 1):
            bounds[cut] += amount if target < source else -amount
        return [(bounds[at], bounds[at + 1], run[2]) for at, run in enumerate(runs)]

    def _peel(self, runs: list[Run], outcome: Outcome, ranks: tuple[int, int] | None = None) -> list[Run]:
        """Make a new stage, on an idle rank, of some layers of a busy one."""
        source, target = ranks or (self._busy_rank(outcome), self._idle_rank(outcome))
        at = self._stage_on(runs, source)
        (start, stop, rank), amount = runs[at], self._layers(runs[at])
        first = self._random.choice((start, stop - amount, self._random.randint(start, stop - amount)))
        parts = [(start, first, rank), (first, first + amount, target), (first + amount, stop, rank)]
        return [*runs[:at], *(part for part in parts if part[0] < part[1]), *runs[at + 1 :]]

    def _exchange(self, runs: list[Run], outcome: Outcome) -> list[Run]:
        """Two ranks trade layers, which moves less work than a whole layer."""
        busy, idle = self._busy_rank(outcome), self._idle_rank(outcome)
        return self._peel(self._peel(runs, outcome, (idle, busy)), outcome, (busy, idle))

    def _move(self, runs: list[Run], outcome: Outcome) -> list[Run]:
        at = self._stage_on(runs, self._busy_rank(outcome))
        return [*runs[:at], (*runs[at][:2], self._idle_rank(outcome)), *runs[at + 1 :]]

    def _swap(self, runs: list[Run], outcome: Outcome) -> list[Run]:
        first = self._stage_on(runs, self._busy_rank(outcome))
        second = (first + 1) % len(runs) if self._random.random() < 0.3 else self._random.randrange(len(runs))
        ranks = {first: runs[second][2], second: runs[first][2]}
        return [(start, stop, ranks.get(at, rank)) for at, (start, stop, rank) in enumerate(runs)]

    def _merge(self, runs: list[Run], outcome: Outcome) -> list[Run]:
        if len(runs) < 2:
            return runs
        at = self._random.randrange(len(runs) - 1)
        return [*runs[:at], (runs[at][0], runs[at + 1][1], self._random.choice(runs[at : at + 2])[2]), *runs[at + 2 :]]

    # Order

    def _reorder(self, outcome: Outcome) -> Candidate:
        candidate, random = outcome.candidate, self._random
        order, draw = candidate.order, random.random()
        if candidate.budget is not None and draw < 0.1:
            return replace(candidate, budget=None)
        w_gap = random.choice((0.0, 1.0, random.random(), 2 * random.random()))
        if isinstance(order, FixedOrder) and draw > 0.2:
            return replace(candidate, order=FixedOrder("auto", self._nudged(order.keys), order.policy))
        if isinstance(order, FixedOrder):
            policy = (
                order.policy._replace(w_gap=w_gap) if random.random() < 0.5 else order.policy._replace(late_w_gap=w_gap)
            )
            if draw < 0.1:
                policy = policy._replace(window=random.choice((0.0, math.inf, random.expovariate(0.2))))
            return replace(candidate, order=FixedOrder("auto", order.keys, policy))
        return replace(candidate, order=self._other_priority(order, w_gap))

    def _other_saving(self, outcome: Outcome, saving: Saving) -> Candidate | None:
        """Recompute more and offload less, or the reverse; or let the order hold more or less to begin with."""
        candidate, random = outcome.candidate, self._random
        if len(self._constraints.savings) > 1 and random.random() < 0.5:
            share = min(1.0, max(0.0, saving.recompute + random.gauss(0, 0.25)))
            return replace(candidate, saving=saving._replace(recompute=share)) if share != saving.recompute else None
        if candidate.budget is None:
            return None
        ranks = np.arange(self._ranks) == self._busy_rank(outcome) if random.random() < 0.5 else True
        return replace(candidate, budget=candidate.budget * np.exp(ranks * random.gauss(0, 0.2)))

    def _nudged(self, keys: Floats) -> Floats:
        """Move one kind of task earlier or later, on a run of stages, for the first, the last or all micro-batches."""
        random = self._random
        kinds, stages, microbatches = keys.shape
        first = random.randrange(stages)
        run = random.choice((slice(first, first + 1), slice(first, None), slice(first + 1), slice(None)))
        edge = random.randint(1, min(microbatches, 2 * self._ranks))
        part = random.choice((slice(None), slice(edge), slice(-edge, None)))
        nudged = keys.copy()
        nudged[random.randrange(kinds), run, part] += random.choice((-1, 1)) * (0.6 + random.expovariate(0.5))
        return nudged

    def _other_priority(self, order: Priority, w_gap: float) -> Priority:
        random = self._random
        scale = random.choice((0.05, 0.3, 1.0))
        changes = [
            order._replace(pace=max(order.pace, 0.02) * math.exp(random.gauss(0, scale))),
            order._replace(pace=max(order.pace, 0.02) * math.exp(random.gauss(0, scale))),
            order._replace(lag=order.lag + random.gauss(0, scale * (1 + abs(order.lag)))),
            order._replace(window=random.choice((0.0, math.inf, random.expovariate(1), random.expovariate(5)))),
            order._replace(w_gap=w_gap, kinds=SPLIT if random.random() < 0.8 else FUSED),
        ]
        return random.choice(changes)
