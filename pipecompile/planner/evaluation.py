"""Simulate a candidate plan, and read its step time, its memory and its timeline from the result."""

from __future__ import annotations

import math
from collections import defaultdict
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from pipecompile.ir.plan import HOST_ACTIONS, Event, HostStep, Plan, Task
from pipecompile.planner.candidate import Candidate, FixedOrder
from pipecompile.planner.engine import Engine
from pipecompile.planner.memory import host_peaks
from pipecompile.planner.problem import KIND_NAMES, Problem
from pipecompile.planner.simulator import NO_STEPS, RELEASE, B, F, Floats, Ints, Policy, Stages, sum_by_rank


class Decisions(NamedTuple):
    """What has been settled for a candidate since it was first simulated."""

    recomputed: Ints | None = None
    """Each layer's level, as in `Plan.recomputed`."""
    keys: Floats | None = None
    """A fixed order, in place of the candidate's."""
    host_steps: Ints = NO_STEPS


_NO_DECISIONS = Decisions()


class Simulation:
    """One simulated step of a candidate. Most are rejected for their time, so memory is counted only on demand."""

    def __init__(
        self, problem: Problem, candidate: Candidate, engine: Engine, decisions: Decisions = _NO_DECISIONS
    ) -> None:
        self.problem, self.candidate, self.engine, self.decisions = problem, candidate, engine, decisions
        self.stages, self.fixed = problem.stages(candidate.partition, candidate.order.kinds, decisions.recomputed)
        self.room = problem.per_rank("memory") - self.fixed
        """What each rank has left for activations."""

        keys, policy = self._keys_and_policy()
        self.is_replay = policy.window == 0 and policy.w_gap < 0
        """Whether the ranks have no choice of their next task."""
        self.budget = self._budget()
        self.times = engine.run(self.stages, keys, policy, self.budget, decisions.host_steps)
        self.stuck = len(self.times.started) < keys.size
        self.reduction_time = problem.reduction_time(candidate.partition, candidate.order.kinds)
        self.time = math.inf if self.stuck else float(self.times.ends.max()) + self.reduction_time
        """What the search minimizes."""

    def _keys_and_policy(self) -> tuple[Floats, Policy]:
        order = self.candidate.order
        if self.decisions.keys is not None:
            return self.decisions.keys, Policy()
        if isinstance(order, FixedOrder):
            return order.keys, order.policy
        return order.keys_and_policy(self.stages, float(self.load.max()), self.problem.microbatches)

    def _budget(self) -> Floats:
        if not self.is_replay and self.candidate.fit_policy is None:
            budget = self.room - self.max_by_rank(self.stages.working)
        else:
            budget = np.full(self.problem.ranks, math.inf)
        if not self.is_replay and self.candidate.budget is not None:
            return np.minimum(budget, self.candidate.budget)
        return budget

    @property
    def name(self) -> str:
        return self.candidate.order.name if isinstance(self.candidate.order, FixedOrder) else "auto"

    @property
    def recomputes_or_offloads(self) -> bool:
        return len(self.decisions.host_steps) > 0 or bool((self.stages.recompute >= 0).any())

    def max_by_rank(self, by_stage: Floats) -> Floats:
        return np.maximum.reduceat(by_stage[self.stages.by_rank], self.stages.first[:-1])

    # Time

    @cached_property
    def load(self) -> Floats:
        """Each rank's work on one micro-batch."""
        return sum_by_rank(self.stages, self.stages.duration.sum(axis=0) + np.maximum(self.stages.recompute, 0.0))

    @cached_property
    def pass_loads(self) -> Floats:
        """[pass, rank]: the load in the parts that have to be even each by itself. Only a barrier makes them two."""
        if not self.problem.barrier:
            return self.load[None]
        forward = sum_by_rank(self.stages, self.stages.duration[F])
        return np.array([forward, self.load - forward])

    @cached_property
    def finish(self) -> Floats:
        """When each rank ends."""
        return self.max_by_rank(self.times.ends[:, :, -1].max(axis=0))

    @cached_property
    def waiting_share(self) -> float:
        """Of the ranks' idle time, the share that would remain if their loads were even."""
        busiest = self.problem.microbatches * self.pass_loads.max(axis=1).sum()
        uneven, waiting = busiest - (self.problem.microbatches * self.load).mean(), self.time - busiest
        return waiting / (uneven + waiting) if 0 < waiting < math.inf else 0.0

    # Order

    @cached_property
    def start_order(self) -> Floats:
        """Each task's place among those of all ranks, by when they started. As keys, these replay the simulation."""
        places = np.empty(self.times.ends.shape)
        places.ravel()[self.times.started] = np.arange(places.size)
        return places

    @cached_property
    def positions(self) -> Ints:
        """Each task's place in its rank's order."""
        started = self.times.started
        kinds, stage_count, microbatches = self.times.ends.shape
        ranks = self.stages.rank[started // microbatches % stage_count]
        by_rank = ranks.argsort(kind="stable")
        on_earlier_ranks = kinds * microbatches * self.stages.first[ranks[by_rank]]
        positions = np.empty(self.times.ends.shape, np.int64)
        positions.ravel()[started[by_rank]] = np.arange(len(started)) - on_earlier_ranks
        return positions

    @cached_property
    def by_end(self) -> Ints:
        """The tasks' flat indices, sorted by end time. R counts as one more kind, after the others."""
        order, ends, recompute = self.times.started, self.times.ends.ravel(), self.stages.recompute
        if (recompute >= 0).any():
            has_r = np.broadcast_to(recompute[:, None] >= 0, self.times.recompute_starts.shape)
            stage, microbatch = np.nonzero(has_r)
            indices = len(ends) + stage * self.problem.microbatches + microbatch
            order = np.insert(order, self.start_order[B, stage, microbatch].astype(int), indices)
            ends = np.append(ends, self.times.recompute_starts + recompute[:, None])
        return order[ends[order].argsort(kind="stable")]

    @cached_property
    def replayed(self) -> Simulation:
        """The same order with each task as early as it can be, which is how the ranks will run it."""
        return self.replayed_with()

    def replayed_with(self, **changes: Any) -> Simulation:
        """The same order under other `Decisions`."""
        decisions = self.decisions._replace(keys=self.start_order, **changes)
        return Simulation(self.problem, self.candidate, self.engine, decisions)

    # Memory

    def levels(self, stages: Stages) -> Floats:
        """For each task, the activations that its rank holds during it, if the stages had these sizes."""
        levels = self.engine.levels(stages, self.by_end, self.problem.microbatches, self.decisions.host_steps)
        return levels.reshape(self.times.ends.shape)

    @cached_property
    def activations(self) -> Floats:
        """Each rank's peak, with the messages in flight."""
        if not self.is_replay and self.stages.message.any():
            return self.replayed.activations  # how long a message is held depends on the times that really occur
        return self.max_by_rank(self.levels(self.stages).max(axis=(0, 2)))

    @cached_property
    def peak(self) -> float:
        return float((self.fixed + self.activations).max())

    @cached_property
    def host_memory(self) -> Floats:
        return host_peaks(self.stages, self.decisions.host_steps)

    @cached_property
    def excess(self) -> Floats:
        """By how much each rank is over its limit."""
        is_over = self.fixed + self.activations > self.problem.per_rank("memory") * (1 + 1e-12)
        return np.where(is_over, self.activations - self.room, 0.0)

    @cached_property
    def fits(self) -> bool:
        if self.stuck:
            return False
        # Counting is slow, and needless if one rank could hold everything at once.
        stages = self.stages
        per_microbatch = (stages.saved + stages.stored + stages.kept + stages.working).sum() + 2 * stages.message.sum()
        return self.problem.microbatches * per_microbatch < self.room.min() or not self.excess.any()

    # The result

    def plan(self) -> Plan:
        if not self.is_replay:
            return self.replayed.plan()
        problem, partition, recomputed = self.problem, self.candidate.partition, self.decisions.recomputed
        host_steps = []
        for rank, position, action, stage, turn in self.decisions.host_steps.tolist():
            kind = HOST_ACTIONS[action]
            host_steps.append(HostStep(rank, position, Task(kind, stage, problem.turn(kind, turn))))
        return Plan(
            schedule=self.name,
            stages=partition.ranges,
            placement=partition.placement,
            microbatches=problem.microbatches,
            timeline=self._with_copies(self._task_events()),
            peak_memory=_sizes(self.fixed + self.activations),
            reduction_time=self.reduction_time,
            layers=problem.layers,
            hardware=problem.hardware,
            ties=problem.ties,
            recomputed=tuple(recomputed.tolist()) if recomputed is not None and recomputed.any() else (),
            host_steps=tuple(host_steps),
            correction=problem.correction,
            reserved_memory=tuple(problem.reserved_memory(partition).tolist()),
            replicas=problem.replicas,
            host_memory=_sizes(self.host_memory),
        )

    def _task_events(self) -> list[Event]:
        assert not self.stuck
        times, stages = self.times, self.stages
        starts = np.concatenate([times.starts, [times.recompute_starts]])
        ends = np.concatenate([times.ends, [times.recompute_starts + stages.recompute[:, None]]])
        kind, stage, turn = tasks = np.unravel_index(self.by_end, starts.shape)
        names = np.array([*KIND_NAMES[self.candidate.order.kinds], "R"])[kind]
        microbatch = np.where(kind == F, turn, self.problem.turn("B", turn))
        columns = (stages.rank[stage], names, stage, microbatch, starts[tasks], ends[tasks])
        return list(map(Event, *(column.tolist() for column in columns)))

    def _with_copies(self, tasks: list[Event]) -> tuple[Event, ...]:
        """Add the copies to and from the host, and keep the events sorted by end time."""
        copies: dict[tuple[int, int], list[Event]] = defaultdict(list)
        for step, start in zip(self.decisions.host_steps.tolist(), self.times.copy_starts.tolist(), strict=True):
            rank, _, action, stage, turn = step
            if action != RELEASE:
                microbatch = self.problem.turn(HOST_ACTIONS[action], turn)
                end = start + float(self.stages.copy[stage])
                copies[stage, microbatch].append(Event(rank, HOST_ACTIONS[action], stage, microbatch, start, end))
        if not copies:
            return tuple(tasks)

        events = []
        for task in tasks:  # copies follow their F, so that the stable sort leaves each after what it depends on
            events.append(task)
            events.extend(copies.pop((task.stage, task.microbatch), ()))
        return tuple(sorted(events, key=lambda event: event.end))


def _sizes(by_rank: Floats) -> tuple[float, ...]:
    return tuple(int(size) if size.is_integer() else size for size in by_rank.tolist())
