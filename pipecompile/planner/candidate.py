"""A candidate plan: the choices that the search varies.

The simulator orders each rank's tasks by a number, the task's *key*. An order is therefore an array of keys, indexed
[kind, stage, micro-batch], together with a `Policy` that says how far a rank may depart from it.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pipecompile.ir.plan import Task
from pipecompile.planner.problem import FUSED, KIND_NAMES, SPLIT, Partition, Problem
from pipecompile.planner.simulator import B, F, Floats, Policy, Stages, W


class PriorityRule(NamedTuple):
    """An order for any partition, as a formula for the keys:

        key = the task's start along its micro-batch's critical path + pace * period * micro-batch

    The period is the busiest rank's work on one micro-batch.
    """

    pace: float
    """A low pace puts forwards first, and a high one holds less memory."""
    lag: float
    """Periods by which every B is put off. A barrier does that anyway, so there: micro-batches by which every W is."""
    window: float
    """`Policy.window`, in periods."""
    w_gap: float
    """Both of the policy's gaps."""
    kinds: int = SPLIT

    def keys_and_policy(self, stages: Stages, period: float, microbatches: int) -> tuple[Floats, Policy]:
        period = period or 1.0
        durations = stages.duration + period * 1e-6  # so that keys grow along the path even where it takes no time
        delays = np.zeros(len(stages.rank))
        delays[:-1] = stages.wire + stages.latency

        offsets = np.empty(durations.shape)
        forward_path = (durations[F] + delays).cumsum()
        offsets[F] = forward_path - durations[F] - delays
        if self.kinds >= FUSED:
            backward_path = (durations[B] + delays)[::-1].cumsum()[::-1]
            offsets[B] = forward_path[-1] + backward_path - durations[B] + self.lag * period
        spacing = (self.pace + 1e-9) * period
        if self.kinds == SPLIT:
            offsets[W] = offsets[B] + ((self.lag + 0.5) * spacing if stages.barrier else durations[B] / 2)
        keys = offsets[:, :, None] + spacing * np.arange(microbatches)
        return keys, Policy(self.window * period, self.w_gap, self.w_gap)


PRIORITY_RULES = [
    PriorityRule(pace=0.5, lag=0.0, window=math.inf, w_gap=0.0),
    PriorityRule(pace=1.0, lag=0.0, window=math.inf, w_gap=0.0),
    PriorityRule(pace=0.2, lag=2.0, window=math.inf, w_gap=0.0),
    PriorityRule(pace=0.7, lag=0.0, window=0.3, w_gap=0.0),
]
"""Those that the search starts from."""
BARRIER_RULES = [
    PriorityRule(pace=0.3, lag=0.0, window=math.inf, w_gap=-1.0),
    PriorityRule(pace=0.01, lag=0.0, window=math.inf, w_gap=-1.0),
    PriorityRule(pace=0.01, lag=0.0, window=math.inf, w_gap=0.0),
    PriorityRule(pace=0.3, lag=0.0, window=math.inf, w_gap=-1.0, kinds=FUSED),
]
"""The same with a barrier. All micro-batches are held in any case, so a low pace costs only messages that wait.

The first two keep each W beside its B: where activations are recomputed, what waits for W is larger than what B frees.
"""
ONE_AT_A_TIME = PriorityRule(pace=1e6, lag=0.0, window=0.0, w_gap=-1.0, kinds=FUSED)
"""The order that holds the least: a micro-batch ends before the next one begins."""


def priority_rules(problem: Problem) -> list[PriorityRule]:
    return BARRIER_RULES if problem.barrier else PRIORITY_RULES


@dataclass(frozen=True, eq=False)
class FixedOrder:
    """An order for one placement, from a named schedule or a plan file."""

    name: str
    keys: Floats
    policy: Policy = Policy()  # noqa: RUF009 - it is immutable

    @property
    def kinds(self) -> int:
        return len(self.keys)


class FitPolicy(NamedTuple):
    """How a candidate whose order holds too much gets within the memory limit."""

    recompute: float
    """The share of the excess that recomputation removes."""
    offload: bool
    """Whether offload removes the rest."""
    copy_share: float = math.inf
    """Recomputation also removes what would keep the rank's copies going for more than this share of its time."""


NO_FITTING = FitPolicy(recompute=0.0, offload=False)
"""The order may hold more than the limit, and nothing is done about it."""


@dataclass(frozen=True, eq=False)
class Candidate:
    partition: Partition
    order: PriorityRule | FixedOrder
    budget: Floats | None = None
    """Per rank, the activations that the order may hold, counted before recomputation and offload.

    Without a `fit_policy`, the order also has to stay within what the weights leave of the limit.
    """
    fit_policy: FitPolicy | None = None


def in_turns(orders: Iterable[Iterable[Task]], problem: Problem) -> list[list[Task]]:
    """The orders with the simulator's numbers in place of the micro-batches'."""
    return [[task._replace(microbatch=problem.turn(task.kind, task.microbatch)) for task in order] for order in orders]


def keys_of(orders: Iterable[Iterable[Task]], kinds: int, stages: int, microbatches: int) -> Floats:
    """Each task's place in its rank's order, or NaN if no order has it. Micro-batches beyond the count are dropped."""
    keys = np.full((kinds, stages, microbatches), math.nan)
    kind_index = {name: index for index, name in enumerate(KIND_NAMES[kinds])}
    for order in orders:
        for place, task in enumerate(order):
            if task.microbatch < microbatches and task.kind in kind_index:
                keys[kind_index[task.kind], task.stage, task.microbatch] = place
    return keys
