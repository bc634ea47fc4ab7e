"""Fit a simulated order into the memory limit, by recomputation and then offload. The order stays as it is."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from pipecompile.ir.plan import RECOMPUTE_ALL, Plan
from pipecompile.planner.candidate import NO_FITTING, Candidate, FitPolicy
from pipecompile.planner.constraints import Constraints
from pipecompile.planner.engine import Engine
from pipecompile.planner.evaluation import Decisions, Simulation
from pipecompile.planner.loads import Needs, free_offload
from pipecompile.planner.offloading import Bookings, Buffers, RankTasks
from pipecompile.planner.problem import Problem
from pipecompile.planner.schedules import SCHEDULES
from pipecompile.planner.selective_checkpointing import RecomputeSteps, cheapest_first, least_recomputed
from pipecompile.planner.simulator import COPY_STREAM, NO_STEPS, B, F, Floats, Ints, sum_by_rank

RESIDENT = 3
"""With `offload=True` a rank holds this many of a stage's micro-batches: one in use, one leaving and one arriving."""
ATTEMPTS = 3
"""Fitting shifts the times, and with them the messages in flight, and the host also holds buffers that are under way.

So it may have to be done again with less room.
"""

OnWork = Callable[[Simulation, float], None]
"""Is told of work that costs about as much as this simulation, so many times."""


@dataclass(frozen=True)
class MemoryFitter:
    problem: Problem
    recomputed: Ints | None = None
    """Each layer's level, if that is not to be chosen."""
    always_offloaded: float = 0.0
    """The share of each rank's stages that are offloaded even if memory is not short."""
    resident: float = math.inf
    """The most micro-batches of a stage that stay on the device."""
    offloadable_stages: Collection[int] | None = None
    """None for all."""
    may_recompute: bool = False
    """Whether recomputation removes what the host has no room for, whatever share the policy gives it."""
    on_work: OnWork = lambda simulation, repeats: None

    @classmethod
    def of(cls, problem: Problem, constraints: Constraints, on_work: OnWork) -> MemoryFitter:
        recomputed = np.full(len(problem.layers), RECOMPUTE_ALL) if constraints.recompute is True else None
        fitter = cls(problem, recomputed, may_recompute=constraints.recompute == "auto", on_work=on_work)
        schedule = SCHEDULES.get(constraints.schedule)
        if constraints.offload and schedule is not None and schedule.offloads:
            return replace(fitter, always_offloaded=schedule.offloads)
        if constraints.offload is True:
            return replace(fitter, always_offloaded=1.0, resident=RESIDENT)
        return fitter

    @classmethod
    def like(cls, plan: Plan, problem: Problem) -> MemoryFitter:
        """One that recomputes and offloads only what the plan does, so that the plan's stage code can be reused."""
        recomputed = np.array(plan.recomputed) if plan.recomputed else None
        return cls(problem, recomputed, always_offloaded=1.0, offloadable_stages=plan.offloaded_stages)

    def simulate(self, candidate: Candidate, engine: Engine) -> Simulation:
        simulation = Simulation(self.problem, candidate, engine, Decisions(self.recomputed))
        self.on_work(simulation, 1)
        return simulation

    def fit(self, plain: Simulation) -> Simulation:
        """Follow the candidate's `fit_policy`. If the limit cannot be met, the result comes as near as it can."""
        given = plain.candidate.fit_policy
        policy = given or NO_FITTING
        may_help = policy.recompute or policy.offload
        if plain.stuck or not (self.always_offloaded or (may_help and not plain.fits)):
            return plain

        plain = plain if plain.is_replay else plain.replayed
        room, best = plain.room, plain
        is_inexact = plain.stages.message.any() or np.isfinite(self.problem.per_rank("host_memory")).any()
        for attempt in range(ATTEMPTS):
            fitted = self._fit_into(room, plain, policy)
            has_gained = fitted.excess.sum() < best.excess.sum()
            if has_gained or attempt == 0:
                best = fitted
            if fitted.fits or not has_gained or given is None or not is_inexact:
                break
            room = room - fitted.excess - (attempt + 1) * fitted.stages.message.max(initial=0.0)
        return best

    def _fit_into(self, room: Floats, plain: Simulation, policy: FitPolicy) -> Simulation:
        fitted = plain
        left_to_offload = (1 - policy.recompute) * plain.excess
        if self.may_recompute and policy.offload:
            left_to_offload = np.minimum(left_to_offload, self._host_relief(plain, policy))
        if (left_to_offload < plain.excess).any():
            target = room + left_to_offload
            fitted = plain.replayed_with(recomputed=least_recomputed(plain, self._recompute_steps, target))
            self.on_work(fitted, 6)
        if self.always_offloaded or (policy.offload and not fitted.fits):
            budget = room if policy.offload else np.full(len(room), math.inf)
            fitted = fitted.replayed_with(host_steps=self._host_steps(fitted, budget))
            self.on_work(fitted, 4 + self.problem.ranks / 8)
        return fitted

    def _host_relief(self, plain: Simulation, policy: FitPolicy) -> Floats:
        """How much offload can take off each rank. A buffer that leaves and one that returns are in both places."""
        stages, largest = plain.stages, plain.max_by_rank(plain.stages.saved)
        if policy.copy_share == math.inf:
            return np.maximum(self.problem.per_rank("host_memory") - 2 * largest, 0.0)
        in_use = plain.max_by_rank(np.maximum(stages.saved, stages.kept) + stages.working)
        waiting = plain.activations - in_use
        needs = Needs(plain.load, sum_by_rank(stages, stages.saved), plain.fixed, waiting, waiting, in_use, largest)
        spare = np.minimum(plain.room - in_use, waiting)
        return free_offload(self.problem, np.arange(self.problem.ranks), needs, spare, policy.copy_share)

    @cached_property
    def _recompute_steps(self) -> RecomputeSteps:
        return cheapest_first(self.problem)

    def _host_steps(self, simulation: Simulation, room: Floats) -> Ints:
        """The offloads, releases and reloads that keep each rank within `room`, as the simulator's rows."""
        stages, times, positions = simulation.stages, simulation.times, simulation.positions
        starts = times.starts.copy()
        starts[B] = np.where(stages.recompute[:, None] >= 0, times.recompute_starts, starts[B])
        room = room + 1e-12 * np.abs(room)
        if self.resident < math.inf:
            in_use = np.maximum(stages.saved, stages.kept) + stages.working + 2 * np.append(stages.message, 0.0)
            room = np.minimum(room, simulation.max_by_rank(in_use + (self.resident - 1) * stages.stored))
        excess = simulation.levels(stages) - room[stages.rank, None]

        most_copies = 2 * positions[F].size
        bookings = Bookings(np.empty((3, most_copies)), np.empty((3, most_copies)), np.zeros(3, np.int64))
        rows = [NO_STEPS]
        for rank in range(self.problem.ranks):
            bookings.counts[COPY_STREAM] = 0
            if stages.switch[rank] == rank:  # the first on its switch; the others find its copies in their way
                bookings.counts[:] = 0
            own = stages.by_rank[stages.first[rank] : stages.first[rank + 1]]
            in_order = positions[:, own].argsort(axis=None)
            by_task = [table[:, own].ravel()[in_order] for table in (starts, times.ends, excess)]
            by_task.append(np.full(len(in_order), self.problem.hardware[rank].host_memory * (1 + 1e-13)))
            tasks = RankTasks(*by_task)
            buffers, stage, turn = self._buffers(simulation, own)

            position, keys = simulation.engine.schedule_copies(tasks, buffers, bookings)
            buffer, action = steps = np.nonzero(position >= 0)
            columns = (np.full(len(buffer), rank), position[steps], action, stage[buffer], turn[buffer])
            rows.append(np.column_stack(columns)[np.lexsort((keys[steps], position[steps]))])
        return np.concatenate(rows)

    def _buffers(self, simulation: Simulation, own: Ints) -> tuple[Buffers, Ints, Ints]:
        """What a rank with the stages `own` could offload, and each buffer's stage and `Problem.turn`."""
        stages, positions = simulation.stages, simulation.positions
        chunk, microbatch = np.unravel_index(positions[F, own].argsort(axis=None), positions[F, own].shape)
        movable = stages.stored[own[chunk]] > 0
        if self.offloadable_stages is not None:
            movable &= np.isin(own[chunk], list(self.offloadable_stages))
        chunk, microbatch = chunk[movable], microbatch[movable]
        stage, turn = own[chunk], self.problem.turn("B", microbatch)
        buffers = Buffers(
            made=positions[F, stage, microbatch],
            needed=positions[B, stage, turn],
            size=stages.stored[stage],
            copy=stages.copy[stage],
            always=(chunk < math.ceil(self.always_offloaded * len(own))).astype(np.int64),
            has_room=np.ones(len(stage), np.int64),
        )
        return buffers, stage, turn
