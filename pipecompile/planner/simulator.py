"""The one simulator. It runs each rank's tasks in the order of their keys, with as much freedom as a policy allows.

With no freedom it replays a fixed order; with some it is the list scheduler that the search steers. The functions
here use only numbers and arrays, so that `engine` can compile them.
Arrays of tasks are indexed [kind, stage, micro-batch]. Micro-batches pass through each stage in order.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
F, B, W = 0, 1, 2
OFFLOAD, RELEASE, RELOAD = 0, 1, 2
"""As in HOST_ACTIONS. An array of host steps has a row for each, rank by rank, with these columns:"""
RANK, POSITION, ACTION, STAGE, MICROBATCH = range(5)
NO_STEPS = np.zeros((0, 5), np.int64)
LANE = RELEASE
"""A copy needs its switch's way out or back, and its rank's lane. Tables of these have rows OFFLOAD, LANE, RELOAD."""


class Stages(NamedTuple):
    """A cut and placed model."""

    rank: Ints
    duration: Floats
    """[kind, stage]. Without a row for W, B includes it; without a row for B either, there is no backward pass."""
    saved: Floats
    kept: Floats
    working: Floats
    stored: Floats
    """What F leaves behind: all that is saved, or what recomputing it needs."""
    redo: Floats
    """The time of R, or -1 for a stage that recomputes nothing."""
    copy: Floats
    """The time to move what is stored to the host or back, and below how long that keeps the rank from computing."""
    copy_load: Floats
    message: Floats
    """The bytes, and below the times, of a message between a stage and the next. All are 0 within a rank."""
    wire: Floats
    latency: Floats
    by_rank: Ints
    """The stages of rank r are by_rank[first[r] : first[r + 1]], in model order."""
    first: Ints
    switch: Ints
    """For each rank, the first of those that share its path to the host."""


class Times(NamedTuple):
    starts: Floats
    ends: Floats
    started: Ints
    """The tasks' flat indices in the order in which they started. If they are fewer than all, the ranks are stuck."""
    redo_starts: Floats
    """[stage, micro-batch]"""
    copy_starts: Floats
    """For each host step."""


def sum_by_rank(stages: Stages, values: Floats) -> Floats:
    return np.asarray(np.bincount(stages.rank, values), float)


class Policy(NamedTuple):
    window: float = 0.0
    """A rank that would wait may run a task whose key is up to this much higher."""
    w_gap: float = -1.0
    """If negative, W keeps its place. Otherwise it runs when memory is short, or in a gap of this share of its time."""
    late_w_gap: float = 0.0
    """The same share, once the rank has taken in its last micro-batch."""


class _Progress(NamedTuple):
    ready: Floats
    """When each task's input is there."""
    following: Ints
    """[kind, stage]: the next micro-batch."""
    room: Floats
    free_at: Floats
    wake: Floats
    link_free_at: Floats
    copied_at: Floats
    path_free_at: Floats
    position: Ints
    next_step: Ints


def run(loop: Callable[..., int], stages: Stages, keys: Floats, policy: Policy, budget: Floats, steps: Ints) -> Times:
    """No rank starts a task that would take its activations above `budget`, were none recomputed or offloaded.

    `loop` is `run_loop`, compiled or not. The arrays are made here, since numba would take seconds to learn how.
    """
    kinds, count, microbatches = keys.shape
    ranks = len(budget)
    progress = _Progress(
        ready=np.full((kinds, count, microbatches + 1), math.inf),
        following=np.zeros((kinds, count), np.int64),
        room=budget * (1 + 1e-12),
        free_at=np.zeros(ranks),
        wake=np.zeros(ranks),
        link_free_at=np.zeros((ranks, ranks)),
        copied_at=np.zeros((count, microbatches)),
        path_free_at=np.zeros((3, ranks)),
        position=np.zeros(ranks, np.int64),
        next_step=first_steps(steps, ranks),
    )
    progress.ready[F, 0, :microbatches] = 0.0
    starts, ends, started = np.zeros(keys.shape), np.zeros(keys.shape), np.empty(keys.size, np.int64)
    times = Times(starts, ends, started, np.zeros((count, microbatches)), np.zeros(len(steps)))
    return times._replace(started=started[: loop(stages, keys, policy, steps, progress, times)])


def first_steps(steps: Ints, ranks: int) -> Ints:
    return steps[:, RANK].searchsorted(np.arange(ranks)) if len(steps) else np.zeros(ranks, np.int64)


def run_loop(stages: Stages, keys: Floats, policy: Policy, steps: Ints, progress: _Progress, times: Times) -> int:
    """Returns how many tasks have run.

    R runs just before its B, as soon as the rank is free, and so may not have to wait for the gradient.
    """
    kinds, count, microbatches = keys.shape
    ready, following, room, free_at, wake, link_free_at, copied_at, path_free_at, position, next_step = progress
    starts, ends, started, redo_starts, copy_starts = times
    done = 0
    while True:
        rank = 0
        for other in range(1, len(wake)):
            if wake[other] < wake[rank]:
                rank = other
        now = wake[rank]
        if now == math.inf:
            return done
        if is_due(steps, next_step[rank], rank, position[rank]):
            step = next_step[rank]
            next_step[rank] += 1
            copy_starts[step], free_at[rank] = _host_step(stages, steps[step], now, copied_at, path_free_at)
            wake[rank] = free_at[rank]
            continue
        kind, stage, wake[rank] = _choose(stages, keys, policy, ready, following, rank, now, room[rank])
        if kind < 0:
            continue
        microbatch = following[kind, stage]
        following[kind, stage] += 1
        started[done] = (kind * count + stage) * microbatches + microbatch
        done += 1
        position[rank] += 1
        if kind == B:
            redo_starts[stage, microbatch] = max(free_at[rank], copied_at[stage, microbatch])
            now = max(now, redo_starts[stage, microbatch] + max(stages.redo[stage], 0.0))
        starts[kind, stage, microbatch] = now
        end = ends[kind, stage, microbatch] = free_at[rank] = wake[rank] = now + stages.duration[kind, stage]
        room[rank] -= _growth(stages, kind, stage)

        if kind + 1 < kinds and (kind == B or stage == count - 1):
            ready[kind + 1, stage, microbatch] = end
        target = target_of(kind, stage, count)
        if target >= 0:
            peer, link = stages.rank[target], min(stage, target)
            link_free_at[rank, peer] = max(link_free_at[rank, peer], end) + stages.wire[link]
            arrival = ready[kind, target, microbatch] = link_free_at[rank, peer] + stages.latency[link]
            wake[peer] = max(free_at[peer], min(wake[peer], arrival))


def is_due(steps: Ints, step: int, rank: int, position: int) -> bool:
    return step < len(steps) and steps[step, RANK] == rank and steps[step, POSITION] == position


def _host_step(stages: Stages, step: Ints, now: float, copied_at: Floats, path_free_at: Floats) -> tuple[float, float]:
    """When the copy starts, and when the rank can go on."""
    rank, action, stage, microbatch = step[RANK], step[ACTION], step[STAGE], step[MICROBATCH]
    if action == RELEASE:
        return now, max(now, copied_at[stage, microbatch])
    switch = stages.switch[rank]
    start = max(now, path_free_at[LANE, rank], path_free_at[action, switch])
    end = start + stages.copy[stage]
    copied_at[stage, microbatch] = path_free_at[LANE, rank] = path_free_at[action, switch] = end
    return start, now + stages.copy_load[stage]


def _choose(
    stages: Stages, keys: Floats, policy: Policy, ready: Floats, following: Ints, rank: int, now: float, room: float
) -> tuple[int, int, float]:
    """The kind and stage of the task that a rank starts now; or a kind of -1, and when it should look again."""
    mine = stages.by_rank[stages.first[rank] : stages.first[rank + 1]]
    kinds, _, microbatches = keys.shape

    # A rank that may overtake keeps room for its oldest micro-batch's forward pass, or it could be stuck for ever.
    oldest, reserved = following[F, mine[-1]], 0.0
    if room < math.inf and policy.window > 0:
        for stage in mine:
            if following[F, stage] == oldest:
                reserved += max(stages.saved[stage], stages.kept[stage])

    first_key = best_key = weight_key = crowded_key = soonest = math.inf
    best_kind = best_stage = weight_stage = -1
    for stage in mine:
        for kind in range(kinds):
            microbatch = following[kind, stage]
            if microbatch == microbatches:
                continue
            key, at = keys[kind, stage, microbatch], ready[kind, stage, microbatch]
            if kind == W and policy.w_gap >= 0:
                if at <= now and key < weight_key:
                    weight_key, weight_stage = key, stage
            elif _growth(stages, kind, stage) + (reserved if kind == F and microbatch > oldest else 0.0) > room:
                crowded_key = min(crowded_key, key)
            else:
                first_key = min(first_key, key)
                if at > now:
                    soonest = min(soonest, at)
                elif key < best_key:
                    best_key, best_kind, best_stage = key, kind, stage

    if weight_stage >= 0 and crowded_key < first_key:
        return W, weight_stage, now
    if best_kind >= 0 and best_key <= first_key + policy.window:
        return best_kind, best_stage, now
    w_gap = policy.w_gap if following[F, mine[0]] < microbatches else policy.late_w_gap
    if weight_stage >= 0 and soonest - now >= w_gap * stages.duration[W, weight_stage]:
        return W, weight_stage, now
    return -1, -1, soonest


def _growth(stages: Stages, kind: int, stage: int) -> float:
    """By how much a task changes the activations that its rank holds."""
    kinds = len(stages.duration)
    if kind == F:
        return stages.saved[stage]
    if kind == B:
        return (stages.kept[stage] if kinds > W else 0.0) - stages.saved[stage]
    return -stages.kept[stage]


def target_of(kind: int, stage: int, count: int) -> int:
    """The stage that a task sends to, or -1."""
    if kind == F:
        return stage + 1 if stage + 1 < count else -1
    return stage - 1 if kind == B else -1
