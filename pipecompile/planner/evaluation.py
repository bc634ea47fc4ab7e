"""Simulate a candidate plan and judge it."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from pipecompile.ir.plan import HOST_ACTIONS, Event, HostStep, Plan, Task
from pipecompile.planner.engine import Engine
from pipecompile.planner.problem import FUSED, KIND_NAMES, SPLIT, Partition, Problem
from pipecompile.planner.simulator import NO_STEPS, RELEASE, B, F, Floats, Ints, Policy, Stages, W, sum_by_rank


class Priority(NamedTuple):
    """Keys for any partition: `pace` periods per micro-batch, plus the task's time along the critical path.

    A period is the busiest rank's work on one micro-batch. A low pace puts forwards first, and a high one saves memory.
    """

    pace: float
    lag: float
    """Periods by which every B is put off."""
    window: float
    """In periods."""
    w_gap: float
    kinds: int = SPLIT


@dataclass(frozen=True, eq=False)
class FixedOrder:
    """Keys from a schedule, or a file, for one placement."""

    name: str
    keys: Floats
    policy: Policy = Policy()  # noqa: RUF009 - it is immutable

    @property
    def kinds(self) -> int:
        return len(self.keys)


class Saving(NamedTuple):
    """How a candidate whose order holds too much gets within the limit."""

    recompute: float
    """The share of the excess that recomputation removes."""
    offload: bool
    """Whether offload removes the rest."""


@dataclass(frozen=True, eq=False)
class Candidate:
    partition: Partition
    order: Priority | FixedOrder
    budget: Floats | None = None
    """Per rank, for activations before any saving. Without a `saving` it is at most what the weights leave."""
    saving: Saving | None = None


class Script(NamedTuple):
    """What has been settled for a candidate."""

    recomputed: Ints | None = None
    keys: Floats | None = None
    """A fixed order, in place of the candidate's."""
    steps: Ints = NO_STEPS


class Outcome:
    """A simulated candidate. Memory is worked out only if it is asked for."""

    def __init__(self, problem: Problem, candidate: Candidate, engine: Engine, script: Script = Script()) -> None:  # noqa: B008
        self.problem, self.candidate, self.engine, self.script = problem, candidate, engine, script
        self.stages, self.fixed = problem.stages(candidate.partition, candidate.order.kinds, script.recomputed)
        self.load = sum_by_rank(self.stages, self.stages.duration.sum(axis=0) + np.maximum(self.stages.redo, 0.0))
        """Each rank's work on one micro-batch."""
        self.room = problem.per_rank("memory") - self.fixed
        if script.keys is not None:
            keys, policy = script.keys, Policy()
        elif isinstance(candidate.order, FixedOrder):
            keys, policy = candidate.order.keys, candidate.order.policy
        else:
            keys, policy = _keys(self.stages, candidate.order, float(self.load.max()), problem.microbatches)
        self.is_replay = policy.window == 0 and policy.w_gap < 0
        self.budget = np.full(problem.ranks, math.inf)  # a replay has no choice to make
        if not self.is_replay and candidate.saving is None:
            self.budget = self.room - self.over_stages(self.stages.working)
        if not self.is_replay and candidate.budget is not None:
            self.budget = np.minimum(self.budget, candidate.budget)
        self.times = engine.run(self.stages, keys, policy, self.budget, script.steps)
        self.stuck = len(self.times.started) < keys.size
        self.reduction_time = problem.reduction_time(candidate.partition)
        self.time = math.inf if self.stuck else float(self.times.ends.max()) + self.reduction_time

    @property
    def name(self) -> str:
        return self.candidate.order.name if isinstance(self.candidate.order, FixedOrder) else "auto"

    @property
    def saves(self) -> bool:
        return len(self.script.steps) > 0 or bool((self.stages.redo >= 0).any())

    def over_stages(self, values: Floats) -> Floats:
        """For each rank, the largest of its stages' values."""
        return np.maximum.reduceat(values[self.stages.by_rank], self.stages.first[:-1])

    @cached_property
    def turns(self) -> Floats:
        """Each task's place in the order of starting."""
        turns = np.empty(self.times.ends.shape)
        turns.ravel()[self.times.started] = np.arange(turns.size)
        return turns

    @cached_property
    def positions(self) -> Ints:
        """Each task's place in its rank's order."""
        started, shape = self.times.started, self.times.ends.shape
        ranks = self.stages.rank[started // shape[2] % shape[1]]
        by_rank = ranks.argsort(kind="stable")
        positions = np.empty(shape, np.int64)
        before = shape[0] * shape[2] * self.stages.first[ranks[by_rank]]
        positions.ravel()[started[by_rank]] = np.arange(len(started)) - before
        return positions

    @cached_property
    def by_end(self) -> Ints:
        """The tasks' flat indices, with each R as one more kind."""
        order, ends, redo = self.times.started, self.times.ends.ravel(), self.stages.redo
        if (redo >= 0).any():
            stage, microbatch = np.nonzero(np.broadcast_to(redo[:, None] >= 0, self.times.redo_starts.shape))
            indices = len(ends) + stage * self.problem.microbatches + microbatch
            order = np.insert(order, self.turns[B, stage, microbatch].astype(int), indices)
            ends = np.append(ends, self.times.redo_starts + redo[:, None])
        return order[ends[order].argsort(kind="stable")]

    def levels(self, stages: Stages) -> Floats:
        """What each task's rank holds during it, were these the stages."""
        levels = self.engine.levels(stages, self.by_end, self.problem.microbatches, self.script.steps)
        return levels.reshape(self.times.ends.shape)

    @cached_property
    def activations(self) -> Floats:
        """The peak per rank, with messages in flight. When those are held depends on the times that really occur."""
        if not self.is_replay and self.stages.message.any():
            return self.replayed.activations
        return self.over_stages(self.levels(self.stages).max(axis=(0, 2)))

    @cached_property
    def peak(self) -> float:
        return float((self.fixed + self.activations).max())

    @cached_property
    def excess(self) -> Floats:
        """By how much each rank is over its limit."""
        is_over = self.fixed + self.activations > self.problem.per_rank("memory") * (1 + 1e-12)
        return np.where(is_over, self.activations - self.room, 0.0)

    @cached_property
    def fits(self) -> bool:
        if self.stuck:
            return False
        stages = self.stages
        most = (stages.saved + stages.stored + stages.kept + stages.working).sum() + 2 * stages.message.sum()
        return self.problem.microbatches * most < self.room.min() or not self.excess.any()

    @cached_property
    def finish(self) -> Floats:
        """When each rank ends."""
        return self.over_stages(self.times.ends[:, :, -1].max(axis=0))

    @cached_property
    def replayed(self) -> Outcome:
        """The same order with each task as early as it can be, which is how the ranks will run it."""
        return self.rescripted()

    def rescripted(self, **changes: Any) -> Outcome:
        return Outcome(self.problem, self.candidate, self.engine, self.script._replace(keys=self.turns, **changes))

    def plan(self) -> Plan:
        if not self.is_replay:
            return self.replayed.plan()
        problem, partition, recomputed = self.problem, self.candidate.partition, self.script.recomputed
        rows = self.script.steps.tolist()
        steps = [HostStep(rank, at, Task(HOST_ACTIONS[action], *parcel)) for rank, at, action, *parcel in rows]
        return Plan(
            schedule=self.name,
            stages=partition.ranges,
            placement=partition.placement,
            microbatches=problem.microbatches,
            timeline=self._timeline(),
            peak_memory=tuple(
                int(size) if size.is_integer() else size for size in (self.fixed + self.activations).tolist()
            ),
            reduction_time=self.reduction_time,
            layers=problem.layers,
            hardware=problem.hardware,
            ties=problem.ties,
            recomputed=tuple(recomputed.tolist()) if recomputed is not None and recomputed.any() else (),
            host_steps=tuple(steps),
            correction=problem.correction,
            reserved_memory=tuple(problem.reserved_memory(partition).tolist()),
        )

    def _timeline(self) -> tuple[Event, ...]:
        assert not self.stuck
        times, stages = self.times, self.stages
        starts = np.concatenate([times.starts, [times.redo_starts]])
        ends = np.concatenate([times.ends, [times.redo_starts + stages.redo[:, None]]])
        kind, stage, microbatch = at = np.unravel_index(self.by_end, starts.shape)
        names = np.array([*KIND_NAMES[self.candidate.order.kinds], "R"])[kind]
        columns = (stages.rank[stage], names, stage, microbatch, starts[at], ends[at])
        events = list(map(Event, *(column.tolist() for column in columns)))

        copies: dict[tuple[int, int], list[Event]] = defaultdict(list)
        for (rank, _, action, owner, j), start in zip(self.script.steps.tolist(), times.copy_starts, strict=True):
            if action != RELEASE:
                span = float(start), float(start + stages.copy[owner])
                copies[owner, j].append(Event(rank, HOST_ACTIONS[action], owner, j, *span))
        if copies:  # they follow their F, so that the stable sort leaves each after what it depends on
            events = [each for e in events for each in (e, *copies.pop((e.stage, e.microbatch), ()))]
            events.sort(key=lambda event: event.end)
        return tuple(events)


def _keys(stages: Stages, priority: Priority, period: float, microbatches: int) -> tuple[Floats, Policy]:
    period = period or 1.0
    steps = stages.duration + period * 1e-6  # so that keys grow along the path even where it takes no time
    delays = np.append(stages.wire + stages.latency, 0.0)
    offsets = np.empty(steps.shape)
    path = np.cumsum(steps[F] + delays)
    offsets[F] = path - steps[F] - delays
    if priority.kinds >= FUSED:
        back = np.cumsum((steps[B] + delays)[::-1])[::-1]
        offsets[B] = path[-1] + back - steps[B] + priority.lag * period
    if priority.kinds == SPLIT:
        offsets[W] = offsets[B] + steps[B] / 2
    keys = offsets[:, :, None] + (priority.pace + 1e-9) * period * np.arange(microbatches)
    return keys, Policy(priority.window * period, priority.w_gap, priority.w_gap)


def keys_of(orders: Iterable[Iterable[Task]], kinds: int, stages: int, microbatches: int) -> Floats:
    """Each task's place in its rank's order. Micro-batches beyond the count are dropped."""
    keys = np.empty((kinds, stages, microbatches))
    index = {name: at for at, name in enumerate(KIND_NAMES[kinds])}
    for order in orders:
        for place, task in enumerate(order):
            if task.microbatch < microbatches and task.kind in index:
                keys[index[task.kind], task.stage, task.microbatch] = place
    return keys
