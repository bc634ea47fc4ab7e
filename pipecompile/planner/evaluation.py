"""Simulate a candidate plan and judge it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from pipecompile.errors import PlanError
from pipecompile.ir.plan import Event, Plan, Task
from pipecompile.planner import simulator
from pipecompile.planner.problem import FUSED, KIND_NAMES, SPLIT, Partition, Problem
from pipecompile.planner.simulator import B, Engine, F, Floats, Ints, Policy, Stages, W, sum_by_rank

INTERPRETED_TASKS = 20_000
"""A single simulation of more tasks than this is worth compiling the simulator for."""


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


@dataclass(frozen=True, eq=False)
class Candidate:
    partition: Partition
    order: Priority | FixedOrder
    budget: Floats | None = None
    """Per rank, for activations. By default all that the weights leave."""


class Outcome:
    """A simulated candidate. Memory is worked out only if it is asked for."""

    def __init__(self, problem: Problem, candidate: Candidate, engine: Engine) -> None:
        self.problem, self.candidate, self._engine = problem, candidate, engine
        self.stages, self.fixed = problem.stages(candidate.partition, candidate.order.kinds)
        self.load = sum_by_rank(self.stages, self.stages.duration.sum(axis=0))
        """Each rank's work on one micro-batch."""
        self.room = problem.per_rank("memory") - self.fixed
        budget = self.room if candidate.budget is None else np.minimum(candidate.budget, self.room)
        if isinstance(candidate.order, FixedOrder):
            keys, policy = candidate.order.keys, candidate.order.policy
        else:
            keys, policy = _keys(self.stages, candidate.order, float(self.load.max()), problem.microbatches)
        self._is_replay = policy.window == 0 and policy.w_gap < 0
        if self._is_replay:
            budget = np.full(problem.ranks, math.inf)  # it has no choice to make
        self.starts, self.ends, self.started = engine.run(self.stages, keys, policy, budget)
        self.stuck = len(self.started) < keys.size
        self.reduction_time = problem.reduction_time(candidate.partition)
        self.time = math.inf if self.stuck else float(self.ends.max()) + self.reduction_time

    @cached_property
    def by_end(self) -> Ints:
        return self.started[self.ends.ravel()[self.started].argsort(kind="stable")]

    @cached_property
    def activations(self) -> Floats:
        """The peak per rank, with messages in flight. When those are held depends on the times that really occur."""
        if not self._is_replay and self.stages.message.any():
            return self.replayed().activations
        return self._engine.peaks(self.stages, self.by_end, self.problem.microbatches)

    @cached_property
    def peak(self) -> float:
        return float((self.fixed + self.activations).max())

    @cached_property
    def fits(self) -> bool:
        if self.stuck:
            return False
        stages = self.stages
        most = (stages.saved + stages.kept).sum() + 2 * stages.message.sum()
        if self.problem.microbatches * most < self.room.min():
            return True
        return bool((self.fixed + self.activations <= self.problem.per_rank("memory") * (1 + 1e-12)).all())

    @cached_property
    def finish(self) -> Floats:
        """When each rank ends."""
        return np.maximum.reduceat(self.ends[:, self.stages.by_rank, -1].max(axis=0), self.stages.first[:-1])

    def replayed(self) -> Outcome:
        """The same order with each task as early as it can be, which is how the ranks will run it."""
        order = self.candidate.order
        keys = np.empty(self.ends.shape)
        keys.ravel()[self.started] = np.arange(keys.size)
        fixed = FixedOrder(order.name if isinstance(order, FixedOrder) else "auto", keys)
        return Outcome(self.problem, Candidate(self.candidate.partition, fixed), self._engine)

    def plan(self) -> Plan:
        problem, (partition, order) = self.problem, (self.candidate.partition, self.candidate.order)
        assert isinstance(order, FixedOrder) and not self.stuck
        kind, stage, microbatch = np.unravel_index(self.by_end, self.ends.shape)
        ends, ranks = self.ends[kind, stage, microbatch], self.stages.rank[stage]
        names = np.array(KIND_NAMES[order.kinds])[kind]
        columns = (ranks, names, stage, microbatch, self.starts[kind, stage, microbatch], ends)
        return Plan(
            schedule=order.name,
            stages=partition.ranges,
            placement=partition.placement,
            microbatches=problem.microbatches,
            timeline=tuple(map(Event, *(column.tolist() for column in columns))),
            peak_memory=tuple(
                int(size) if size.is_integer() else size for size in (self.fixed + self.activations).tolist()
            ),
            reduction_time=self.reduction_time,
            layers=problem.layers,
            hardware=problem.hardware,
            ties=problem.ties,
        )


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
            if task.microbatch < microbatches:
                keys[index[task.kind], task.stage, task.microbatch] = place
    return keys


def engine_for(tasks: int) -> Engine:
    return simulator.compiled() if tasks > INTERPRETED_TASKS else simulator.INTERPRETED


def replay(problem: Problem, partition: Partition, orders: Sequence[Sequence[Task]], name: str) -> Plan:
    """The plan that runs each rank's tasks in the given order. The orders must be complete."""
    kinds = len({task.kind for order in orders for task in order})
    keys = keys_of(orders, kinds, len(partition.placement), problem.microbatches)
    outcome = Outcome(problem, Candidate(partition, FixedOrder(name, keys)), engine_for(keys.size))
    if outcome.stuck:
        names = KIND_NAMES[kinds]
        done = {Task(names[k], s, m) for k, s, m in zip(*np.unravel_index(outcome.started, keys.shape), strict=True)}
        waiting = [next((task for task in order if task not in done), None) for order in orders]
        places = [f"rank {rank} at {task}" for rank, task in enumerate(waiting) if task]
        raise PlanError(
            f"the order would deadlock, with {', '.join(places[:4])}: each waits for a task that comes later"
        )
    return outcome.plan()
