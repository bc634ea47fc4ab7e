"""Move the cuts until the ranks' loads are level, with what each has to recompute to fit its memory.

Equal stages do not make equal ranks: a rank's stages may all be rounded up, or one may hold the embedding. So each run
of stages on different ranks is cut again, by dynamic programming, given what those ranks have in the other runs.

    ranks   0 1 2 3 | 0 1 2 3        then        0 1 | 2 3 0 1 | 2 3
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from pipecompile.planner.constraints import Constraints
from pipecompile.planner.loads import SUMS, Needs, Waits, estimated_loads
from pipecompile.planner.problem import KEPT, PARAMETERS, SAVED, SPLIT, Partition, Problem
from pipecompile.planner.simulator import Floats, Ints

REACH = 8
"""The most layers by which a cut moves in one sweep."""
SWEEPS = 6
POWER = 16
"""The sum of the loads' powers stands for the highest load, and still tells apart the lower ones."""
UNEVEN_STAGES, DELAYS = 1.0, 0.5
"""The weights, beside the loads', of the stages' variance and of their messages' delays. Both make ranks wait."""


class Leveler:
    def __init__(
        self, problem: Problem, constraints: Constraints, placement: tuple[int, ...], waits: Waits | None = None
    ) -> None:
        """Without `waits`, memory is ignored."""
        self._problem, self._constraints, self._waits = problem, constraints, waits
        self._rank = np.array(placement)
        self._before, self._after = np.append(placement[0], placement[:-1]), np.append(placement[1:], placement[-1])

    def leveled(self, partition: Partition, margin: Floats | float = 0.0) -> Partition:
        """`margin` is the memory that each rank needs beyond the estimate."""
        bounds, reserved = np.array(partition.bounds), self._reserved(partition) + margin
        unchanged = 0
        for sweep in range(SWEEPS):
            before = bounds.copy()
            for run in self._runs(first=self._problem.ranks // 2 if sweep % 2 else 0):
                self._recut(bounds, run, reserved)
            unchanged = unchanged + 1 if np.array_equal(before, bounds) else 0
            if unchanged == 2:
                break
        return partition._replace(bounds=tuple(bounds.tolist()))

    def _reserved(self, partition: Partition) -> Floats:
        """What each rank holds throughout, beside its own layers' weights."""
        weights = np.bincount(self._rank, np.diff(self._problem.totals[PARAMETERS, list(partition.bounds)]))
        return self._problem.stages(partition, SPLIT)[1] - weights

    def _runs(self, first: int) -> Iterator[Ints]:
        """The longest runs of stages that repeat no rank. One begins at the stage `first`, if there are several."""
        ranks, start = self._rank.tolist(), 0
        for stop in range(1, len(ranks) + 1):
            if stop == len(ranks) or ranks[stop] in ranks[start:stop] or (stop == first and len(ranks) > 2 * first + 1):
                if stop - start > 1:
                    yield np.arange(start, stop)
                start = stop

    def _recut(self, bounds: Ints, run: Ints, reserved: Floats) -> None:
        """Move the cuts within a run of stages. Tables are [stage, its start's option, its stop's option]."""
        cuts = bounds[run[0] : run[-1] + 2]
        is_free = ~np.isin(cuts, (cuts[0], cuts[-1], *self._constraints.forced))
        shifts = np.array(sorted(range(-REACH, REACH + 1), key=abs))  # so that a tie leaves a cut where it is
        options = np.clip(cuts[:, None] + is_free[:, None] * shifts, cuts[0], cuts[-1])
        costs = self._costs(bounds, run, options[:-1, :, None], options[1:, None, :], reserved)

        best, choices = np.zeros(len(shifts)), []
        for table in costs:
            totals = best[:, None] + table
            choices.append(totals.argmin(axis=0))
            best = totals.min(axis=0)
        option = 0
        for index in reversed(range(len(run))):
            option = choices[index][option]
            cuts[index] = options[index, option]

    def _costs(self, bounds: Ints, run: Ints, starts: Ints, stops: Ints, reserved: Floats) -> Floats:
        stage, rank = run[:, None, None], self._rank[run]
        by_stage = self._by_stage(bounds)
        mean_stage = float(by_stage[0].mean()) or 1.0
        usual_load = float(self._loads(np.arange(len(reserved)), self._by_rank(by_stage, reserved)).mean()) or 1.0

        by_stage[:, run] = 0.0
        others = self._by_rank(by_stage, reserved)[:, rank, None, None]
        own = self._needs(stage, starts, stops)
        together = np.concatenate([others[:SUMS] + own[:SUMS], np.maximum(others[SUMS:], own[SUMS:])])
        loads = self._loads(rank[:, None, None], together)

        delays = self._problem.message_costs(stops, self._rank[stage], self._after[stage]).delay
        waiting = UNEVEN_STAGES * (own[0] / mean_stage - 1) ** 2 + DELAYS * delays / mean_stage
        costs = np.clip(loads / usual_load, 0.0, 1e9) ** POWER / POWER + waiting * len(reserved) / len(self._rank)
        return np.where(starts < stops, costs, np.inf)

    def _by_stage(self, bounds: Ints) -> Floats:
        return self._needs(np.arange(len(self._rank)), bounds[:-1], bounds[1:])

    def _by_rank(self, by_stage: Floats, reserved: Floats) -> Floats:
        by_rank = np.zeros((len(by_stage), len(reserved)))
        for field, row in enumerate(by_stage):
            (np.add if field < SUMS else np.maximum).at(by_rank[field], self._rank, row)
        if self._waits is not None:
            by_rank[Needs._fields.index("fixed")] += reserved
        return by_rank

    def _loads(self, rank: Ints, needs: Floats) -> Floats:
        if self._waits is None:
            return needs[0]
        return estimated_loads(self._problem, self._constraints, rank, Needs(*needs))

    def _needs(self, stage: Ints, starts: Ints, stops: Ints) -> Floats:
        """The fields of `Needs`, as rows. Where memory is ignored, only the first."""
        problem, rank = self._problem, self._rank[stage]
        time = problem.stage_time(starts, stops, rank, self._before[stage], self._after[stage])
        if self._waits is None:
            return time[None]
        saved, kept, weights = (
            problem.totals[row, stops] - problem.totals[row, starts] for row in (SAVED, KEPT, PARAMETERS)
        )
        for_b, for_w = self._waits.for_b[stage], self._waits.for_w[stage]
        inputs, outputs = problem.cut_bytes[starts], problem.cut_bytes[stops]
        working = problem.per_layer("working_bytes")  # the first and the last layer's stand for the stage's
        working = np.maximum(working[np.minimum(starts, len(working) - 1)], working[stops - 1])
        needs = Needs(
            time=time,
            saved=saved,
            fixed=weights + for_w * kept + (1 + self._waits.queued * for_b) * (inputs + outputs),
            waiting=for_b * saved,
            inputs=for_b * inputs,
            in_use=np.maximum(saved, kept) + working,
            largest=saved,
        )
        return np.array(np.broadcast_arrays(*needs))
