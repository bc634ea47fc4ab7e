"""Estimate a rank's load, with the recomputation and offload that its memory needs, from sums over its stages.

The estimates cost no simulation. They propose cuts and orders, and the simulator judges those.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from pipecompile.planner.constraints import Constraints
from pipecompile.planner.problem import SAVED, Problem
from pipecompile.planner.simulator import B, F, Floats, Ints, W

COPY_SHARE = 0.45
"""How much of a rank's time its copies can fill before they hold it up."""
OVERFLOW_PRICE = 20.0
"""Memory beyond the limit multiplies a load: by 1 plus this many times its share of the limit."""


class Needs(NamedTuple):
    """What stages ask of their rank. Sizes and times are per micro-batch, unless they say otherwise."""

    time: Floats
    saved: Floats
    fixed: Floats
    """Weights, messages and what waits for W: nothing moves these."""
    waiting: Floats
    """The activations of all micro-batches between their F and their B."""
    inputs: Floats
    """What is left of those if everything is recomputed."""
    in_use: Floats
    """What a running task holds. This and the next are the largest stage's, and the others are sums."""
    largest: Floats
    """The activations that one copy moves."""


SUMS = Needs._fields.index("in_use")
"""How many of the fields add up."""


class Waits(NamedTuple):
    """By stage, how many micro-batches wait in the middle of a step."""

    for_b: Floats
    for_w: Floats
    queued: float = 0.0
    """The share of those before B whose messages queue up at the stage's ends."""

    @classmethod
    def of(cls, keys: Floats, placement: tuple[int, ...], barrier: bool) -> Waits:
        """From each task's place in its rank's order, by Little's law."""
        kinds, count, microbatches = keys.shape
        tasks_per_microbatch = kinds * np.bincount(placement)[list(placement)]
        waits = (np.diff(keys, axis=0).max(axis=2) - 1) / tasks_per_microbatch
        waits = np.minimum(waits, microbatches - 1)
        for_b = np.full(count, float(microbatches - 1)) if barrier else waits[F]
        return cls(for_b, waits[B] if kinds > W else np.zeros(count))


def free_offload(problem: Problem, rank: Ints, needs: Needs, spare: Floats, copy_share: float) -> Floats:
    """How much of what waits the host can take without holding the rank up. `spare` is the device's room for it.

    Recomputation removes the rest. It also shrinks the buffers, until one that leaves and one that returns have room.
    """
    round_trip = np.maximum(problem.per_rank("ranks_per_switch"), 2) / problem.per_rank("host_bandwidth")
    copying = needs.saved * round_trip[rank]
    by_time = needs.waiting * np.minimum(_ratio(copy_share * needs.time, copying), 1.0)
    by_room = needs.waiting * np.minimum(_ratio(spare, 2 * needs.largest), 1.0) - spare
    by_host = problem.per_rank("host_memory")[rank] - 2 * needs.largest
    return np.maximum(np.minimum(np.minimum(by_time, by_room), by_host), 0.0)


def estimated_loads(problem: Problem, constraints: Constraints, rank: Ints, needs: Needs) -> Floats:
    """The time per micro-batch. It grows steeply where the rank cannot fit at all."""
    limit = problem.per_rank("memory")[rank]
    if np.isinf(limit).all():
        return needs.time
    spare = np.minimum(limit - needs.fixed - needs.in_use, needs.waiting)
    offloaded = free_offload(problem, rank, needs, spare, COPY_SHARE) if constraints.offload else 0.0
    left = needs.waiting - np.maximum(spare, 0.0) - offloaded
    if constraints.recompute is True:
        load = needs.time * (1 + problem.totals[F, -1] / (problem.total_time[-1] or 1.0))
    elif constraints.recompute:
        load = needs.time * (1 + _recomputation_share(problem, needs, left))
    elif constraints.offload:
        copied = needs.saved * _ratio(left, needs.waiting)
        load = needs.time + 2 * copied / problem.per_rank("host_bandwidth")[rank]
    else:
        load = needs.time

    least = np.minimum(needs.inputs, needs.waiting) if constraints.recompute else needs.waiting
    if constraints.offload:
        least = np.maximum(least - problem.per_rank("host_memory")[rank], 0.0)
    return load * (1 + OVERFLOW_PRICE * np.maximum(least - spare, 0.0) / limit)


def _recomputation_share(problem: Problem, needs: Needs, freed: Floats) -> Floats:
    """What it adds to the time to free so many bytes: the cheap values first, and then all but the stages' inputs."""
    cheap_bytes, cheap_time = (float(problem.per_layer(name).sum()) for name in ("cheap_bytes", "cheap_time"))
    cheap = needs.waiting * cheap_bytes / (problem.totals[SAVED, -1] or 1.0)
    costly = np.maximum(needs.waiting - cheap - needs.inputs, 0.1 * needs.waiting)
    time = cheap_time * np.clip(_ratio(freed, cheap), 0.0, 1.0)
    time += (problem.totals[F, -1] - cheap_time) * _ratio(np.maximum(freed - cheap, 0.0), costly)
    return time / (problem.total_time[-1] or 1.0)


def _ratio(part: Floats, whole: Floats) -> Floats:
    """Where the whole is 0, the ratio is very large, or 0 if the part is too."""
    return part / np.maximum(whole, 1e-100)
