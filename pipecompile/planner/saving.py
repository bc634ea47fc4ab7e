"""Get a simulated order within the memory limit, by recomputation and offload. The order stays as it is."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pipecompile.ir.plan import REDO_ALL, Plan
from pipecompile.planner.engine import Engine
from pipecompile.planner.evaluation import Candidate, Outcome, Script
from pipecompile.planner.offloading import Parcels, Track
from pipecompile.planner.problem import Problem
from pipecompile.planner.recomputing import Ladder, ladder, least_recomputed
from pipecompile.planner.schedules import SCHEDULES
from pipecompile.planner.simulator import LANE, NO_STEPS, B, F, Floats, Ints
from pipecompile.planner.starts import Constraints

RESIDENT = 3
"""With `offload=True` a rank holds this many of a stage's micro-batches: one in use, one leaving and one arriving."""
ATTEMPTS = 3
"""Saving shifts the times, and with them the messages in flight, so it may have to be done again with less room."""


@dataclass(frozen=True)
class Saver:
    problem: Problem
    recomputed: Ints | None = None
    """The layers' levels, if they are not to be chosen."""
    eager: float = 0.0
    """The share of each rank's stages that are offloaded even if memory is not short."""
    resident: float = math.inf
    only: Collection[int] | None = None
    """The stages that may offload, if not all."""
    on_work: Callable[[Outcome, float], None] = lambda outcome, simulations: None

    @classmethod
    def of(cls, problem: Problem, constraints: Constraints, on_work: Callable[[Outcome, float], None]) -> Saver:
        recomputed = np.full(len(problem.layers), REDO_ALL) if constraints.recompute is True else None
        eager = SCHEDULES[constraints.schedule].offloads if constraints.schedule in SCHEDULES else 0.0
        if constraints.offload is True and not eager:
            return cls(problem, recomputed, 1.0, RESIDENT, on_work=on_work)
        return cls(problem, recomputed, eager * bool(constraints.offload), on_work=on_work)

    @classmethod
    def like(cls, plan: Plan, problem: Problem) -> Saver:
        """One that fits the stage code that was generated for a plan."""
        return cls(problem, np.array(plan.recomputed) if plan.recomputed else None, 1.0, only=plan.offloaded_stages)

    def simulate(self, candidate: Candidate, engine: Engine) -> Outcome:
        outcome = Outcome(self.problem, candidate, engine, Script(self.recomputed))
        self.on_work(outcome, 1)
        return outcome

    def apply(self, plain: Outcome) -> Outcome:
        """If the limit cannot be met, the result comes as near as it can."""
        saving = plain.candidate.saving
        share, may_offload = saving or (0.0, False)
        if plain.stuck or not (self.eager or ((share or may_offload) and not plain.fits)):
            return plain
        plain = plain if plain.is_replay else plain.replayed
        room, best = plain.room, plain
        for attempt in range(ATTEMPTS):
            outcome = plain
            if share and not plain.fits:
                target = room + (1 - share) * plain.excess
                outcome = plain.rescripted(recomputed=least_recomputed(plain, self._ladder, target))
                self.on_work(outcome, 6)
            if self.eager or (may_offload and not outcome.fits):
                budget = room if may_offload else np.full(len(room), math.inf)
                outcome = outcome.rescripted(steps=self._host_steps(outcome, budget))
                self.on_work(outcome, 4 + self.problem.ranks / 8)
            has_gained = outcome.excess.sum() < best.excess.sum()
            best = outcome if has_gained or not attempt else best
            if outcome.fits or not has_gained or saving is None or not outcome.stages.message.any():
                break
            room = room - outcome.excess - (attempt + 1) * outcome.stages.message.max()
        return best

    @cached_property
    def _ladder(self) -> Ladder:
        return ladder(self.problem)

    def _host_steps(self, outcome: Outcome, room: Floats) -> Ints:
        stages, times, positions = outcome.stages, outcome.times, outcome.positions
        starts = times.starts.copy()
        starts[B] = np.where(stages.redo[:, None] >= 0, times.redo_starts, starts[B])
        room = room + 1e-12 * np.abs(room)
        if self.resident < math.inf:
            in_use = np.maximum(stages.saved, stages.kept) + stages.working + 2 * np.append(stages.message, 0.0)
            room = np.minimum(room, outcome.over_stages(in_use + (self.resident - 1) * stages.stored))
        excess = outcome.levels(stages) - room[stages.rank, None]
        busy, used = np.empty((3, 2, 2 * positions[F].size)), np.zeros(3, np.int64)
        rows = [NO_STEPS]
        for rank in range(self.problem.ranks):
            used[slice(None) if stages.switch[rank] == rank else LANE] = 0
            mine = stages.by_rank[stages.first[rank] : stages.first[rank + 1]]
            in_order = positions[:, mine].argsort(axis=None)
            track = Track(*(each[:, mine].ravel()[in_order] for each in (starts, times.ends, excess)))

            chunk, microbatch = np.unravel_index(positions[F, mine].argsort(axis=None), positions[F, mine].shape)
            movable = stages.stored[mine[chunk]] > 0
            if self.only is not None:
                movable &= np.isin(mine[chunk], list(self.only))
            chunk, microbatch, stage = chunk[movable], microbatch[movable], mine[chunk[movable]]
            made, needed = positions[F, stage, microbatch], positions[B, stage, microbatch]
            eager = (chunk < math.ceil(self.eager * len(mine))).astype(np.int64)
            parcels = Parcels(made, needed, stages.stored[stage], stages.copy[stage], eager)

            at, keys = outcome.engine.place(track, parcels, busy, used)
            parcel, action = np.nonzero(at >= 0)
            columns = (np.full(len(parcel), rank), at[parcel, action], action, stage[parcel], microbatch[parcel])
            rows.append(np.column_stack(columns)[np.lexsort((keys[parcel, action], at[parcel, action]))])
        return np.concatenate(rows)
