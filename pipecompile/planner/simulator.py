"""The simulator: it runs each rank's tasks in the order of their keys, with as much freedom as a policy allows.

With no freedom it replays a fixed order, and with some it is the list scheduler that the search steers.

Arrays of tasks are indexed [kind, stage, micro-batch], and micro-batches pass through each stage in order. For a
reversed backward pass, `Problem.turn` renumbers them. `run_loop` and what it calls use only numbers and arrays, and
make no new array, so that `engine` can compile them.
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
"""As in HOST_ACTIONS."""
RANK, POSITION, ACTION, STAGE, MICROBATCH = range(5)
"""The columns of an array of host steps. It has a row for each step, rank by rank."""
NO_STEPS = np.zeros((0, 5), np.int64)
COPY_STREAM = RELEASE
"""A copy needs its rank's copy stream, and its switch's path to the host (OFFLOAD) or back (RELOAD).

Tables of these three resources use the row of RELEASE, which copies nothing, for the stream.
"""


class Stages(NamedTuple):
    """A cut and placed model, as arrays by stage. Sizes and times are per micro-batch, as in `LayerCost`."""

    rank: Ints
    duration: Floats
    """[kind, stage]. Without a row for W, B includes it; without a row for B either, there is no backward pass."""
    saved: Floats
    """The bytes that B reads."""
    kept: Floats
    """The bytes held from B to W."""
    working: Floats
    """The bytes of temporaries."""
    stored: Floats
    """The bytes that F leaves behind: all that is saved, or what recomputing it needs."""
    recompute: Floats
    """The time of R, or -1 for a stage that recomputes nothing."""
    copy: Floats
    """The time to move what is stored to the host or back."""
    copy_load: Floats
    """How long such a copy keeps the rank from computing."""
    message: Floats
    """The bytes of a message between a stage and the next. This and the next two are 0 within a rank."""
    wire: Floats
    """How long the message occupies the link."""
    latency: Floats
    by_rank: Ints
    """The stages of rank r are by_rank[first[r] : first[r + 1]], in model order."""
    first: Ints
    switch: Ints
    """For each rank, the first of those that share its path to the host."""
    barrier: bool
    """Whether the backward tasks wait for the last stage's last F, whatever their keys."""


class Times(NamedTuple):
    """The result of a simulation."""

    starts: Floats
    ends: Floats
    started: Ints
    """The tasks' flat indices in the order in which they started. If they are fewer than all, the ranks are stuck."""
    recompute_starts: Floats
    """[stage, micro-batch]"""
    copy_starts: Floats
    """For each host step."""


def sum_by_rank(stages: Stages, values: Floats) -> Floats:
    return np.asarray(np.bincount(stages.rank, values), float)


class Policy(NamedTuple):
    """How far a rank may depart from the order of its keys. By default not at all."""

    window: float = 0.0
    """A rank that would wait may run a task whose key is up to this much higher."""
    w_gap: float = -1.0
    """If negative, W keeps its place. Otherwise it runs when memory is short, or in a gap of this share of its time."""
    late_w_gap: float = 0.0
    """The same share, once the rank has taken in its last micro-batch."""


class _Progress(NamedTuple):
    """The state of a simulation. Arrays are by rank, unless they say otherwise."""

    ready: Floats
    """[kind, stage, micro-batch]: when the task's input is there."""
    following: Ints
    """[kind, stage]: the next micro-batch."""
    room: Floats
    """What is left of the budget."""
    free_at: Floats
    wake: Floats
    """When the rank next looks for something to do."""
    link_free_at: Floats
    """[sender, receiver]"""
    copied_at: Floats
    """[stage, micro-batch]: when the latest copy to or from the host ends."""
    path_free_at: Floats
    """[OFFLOAD, COPY_STREAM or RELOAD, rank]"""
    position: Ints
    """How many tasks the rank has run."""
    next_step: Ints
    """The row of its next host step."""


def run(loop: Callable[..., int], stages: Stages, keys: Floats, policy: Policy, budget: Floats, steps: Ints) -> Times:
    """Simulate a step. No rank starts a task that would take its activations above `budget`.

    The budget counts activations as if none were recomputed or offloaded. `loop` is `run_loop`, compiled or not. The
    arrays are made here, since numba would take seconds to compile that.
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
    done = loop(stages, keys, policy, steps, progress, times)
    return times if done == keys.size else times._replace(started=started[:done])


def first_steps(steps: Ints, ranks: int) -> Ints:
    """For each rank, the row of its first host step."""
    return steps[:, RANK].searchsorted(np.arange(ranks)) if len(steps) else np.zeros(ranks, np.int64)


def run_loop(stages: Stages, keys: Floats, policy: Policy, steps: Ints, progress: _Progress, times: Times) -> int:
    """Let the rank that wakes first take its next step, until none will wake again. Returns how many tasks have run.

    R runs just before its B, as soon as the rank is free, and so may not have to wait for the gradient.
    """
    kinds, count, microbatches = keys.shape
    ready, following, room, free_at, wake, link_free_at, copied_at, path_free_at, position, next_step = progress
    starts, ends, started, recompute_starts, copy_starts = times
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
            recompute_starts[stage, microbatch] = max(free_at[rank], copied_at[stage, microbatch])
            now = max(now, recompute_starts[stage, microbatch] + max(stages.recompute[stage], 0.0))
        starts[kind, stage, microbatch] = now
        end = ends[kind, stage, microbatch] = free_at[rank] = wake[rank] = now + stages.duration[kind, stage]
        room[rank] -= _growth(stages, kind, stage)

        # The last stage's F makes its B ready, and any B its W. Otherwise a message does.
        if kind + 1 < kinds and (kind == B or stage == count - 1):
            ready[kind + 1, stage, microbatch] = end
        target = target_of(kind, stage, count)
        if target >= 0:
            peer, link = stages.rank[target], min(stage, target)
            link_free_at[rank, peer] = max(link_free_at[rank, peer], end) + stages.wire[link]
            arrival = ready[kind, target, microbatch] = link_free_at[rank, peer] + stages.latency[link]
            wake[peer] = max(free_at[peer], min(wake[peer], arrival))


def is_due(steps: Ints, step: int, rank: int, position: int) -> bool:
    """Whether this row is a host step that the rank takes after `position` tasks."""
    return step < len(steps) and steps[step, RANK] == rank and steps[step, POSITION] == position


def _host_step(stages: Stages, step: Ints, now: float, copied_at: Floats, path_free_at: Floats) -> tuple[float, float]:
    """When the copy starts, and when the rank can go on."""
    rank, action, stage, microbatch = step[RANK], step[ACTION], step[STAGE], step[MICROBATCH]
    if action == RELEASE:
        return now, max(now, copied_at[stage, microbatch])
    switch = stages.switch[rank]
    start = max(now, path_free_at[COPY_STREAM, rank], path_free_at[action, switch])
    end = start + stages.copy[stage]
    copied_at[stage, microbatch] = path_free_at[COPY_STREAM, rank] = path_free_at[action, switch] = end
    return start, now + stages.copy_load[stage]


def _choose(
    stages: Stages, keys: Floats, policy: Policy, ready: Floats, following: Ints, rank: int, now: float, room: float
) -> tuple[int, int, float]:
    """The kind and stage of the task that a rank starts now; or a kind of -1, and when it should look again."""
    own = stages.by_rank[stages.first[rank] : stages.first[rank + 1]]
    kinds, count, microbatches = keys.shape
    if stages.barrier and following[F, count - 1] < microbatches:
        kinds = 1  # only F

    # A rank that may overtake keeps room for its oldest micro-batch's forward pass, or it could be stuck for ever.
    oldest, reserved = following[F, own[-1]], 0.0
    if room < math.inf and policy.window > 0:
        for stage in own:
            if following[F, stage] == oldest:
                reserved += max(stages.saved[stage], stages.kept[stage])

    # The lowest keys among the tasks that fit, those that are also ready, the movable Ws, and those that do not fit.
    first_key = best_key = weight_key = too_large_key = math.inf
    soonest = math.inf
    best_kind = best_stage = weight_stage = -1
    for stage in own:
        for kind in range(kinds):
            microbatch = following[kind, stage]
            if microbatch == microbatches:
                continue
            key, ready_at = keys[kind, stage, microbatch], ready[kind, stage, microbatch]
            if kind == W and policy.w_gap >= 0:
                if ready_at <= now and key < weight_key:
                    weight_key, weight_stage = key, stage
            elif _growth(stages, kind, stage) + (reserved if kind == F and microbatch > oldest else 0.0) > room:
                too_large_key = min(too_large_key, key)
            else:
                first_key = min(first_key, key)
                if ready_at > now:
                    soonest = min(soonest, ready_at)
                elif key < best_key:
                    best_key, best_kind, best_stage = key, kind, stage

    if weight_stage >= 0 and too_large_key < first_key:  # a W frees memory for the task that is due
        return W, weight_stage, now
    if best_kind >= 0 and best_key <= first_key + policy.window:
        return best_kind, best_stage, now
    w_gap = policy.w_gap if following[F, own[0]] < microbatches else policy.late_w_gap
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
