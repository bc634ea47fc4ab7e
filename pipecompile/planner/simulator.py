"""The one simulator. It runs each rank's tasks in the order of their keys, with as much freedom as a policy allows.

With no freedom it replays a fixed order; with some it is the list scheduler that the search steers. The functions
here use only numbers and arrays, so that numba can compile them for a long search. A short one runs them as they are.
Arrays of tasks are indexed [kind, stage, micro-batch]. Micro-batches pass through each stage in order.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
F, B, W = 0, 1, 2


class Stages(NamedTuple):
    """A cut and placed model."""

    rank: Ints
    duration: Floats
    """[kind, stage]. Without a row for W, B includes it; without a row for B either, there is no backward pass."""
    saved: Floats
    kept: Floats
    message: Floats
    """The bytes, and below the times, of a message between a stage and the next. All are 0 within a rank."""
    wire: Floats
    latency: Floats
    by_rank: Ints
    """The stages of rank r are by_rank[first[r] : first[r + 1]], in model order."""
    first: Ints


def sum_by_rank(stages: Stages, values: Floats) -> Floats:
    return np.asarray(np.bincount(stages.rank, values), float)


class Policy(NamedTuple):
    window: float = 0.0
    """A rank that would wait may run a task whose key is up to this much higher."""
    w_gap: float = -1.0
    """If negative, W keeps its place. Otherwise it runs when memory is short, or in a gap of this share of its time."""
    late_w_gap: float = 0.0
    """The same share, once the rank has taken in its last micro-batch."""


def run(stages: Stages, keys: Floats, policy: Policy, budget: Floats) -> tuple[Floats, Floats, Ints]:
    """Return each task's start and end, and the tasks' flat indices in the order in which they started.

    If those are fewer than all, the ranks are stuck. No rank starts a task that takes its activations above `budget`.
    """
    kinds, count, microbatches = keys.shape
    ranks = len(budget)
    ready = np.full((kinds, count, microbatches + 1), math.inf)
    ready[F, 0, :microbatches] = 0.0
    following = np.zeros((kinds, count), np.int64)
    starts, ends = np.zeros(keys.shape), np.zeros(keys.shape)
    started = np.empty(keys.size, np.int64)
    room = budget * (1 + 1e-12)
    free_at, wake = np.zeros(ranks), np.zeros(ranks)
    link_free_at = np.zeros((ranks, ranks))
    done = 0
    while True:
        rank = int(wake.argmin())
        now = wake[rank]
        if now == math.inf:
            return starts, ends, started[:done]
        kind, stage, wake[rank] = _choose(stages, keys, policy, ready, following, rank, now, room[rank])
        if kind < 0:
            continue
        microbatch = following[kind, stage]
        following[kind, stage] += 1
        started[done] = (kind * count + stage) * microbatches + microbatch
        done += 1
        starts[kind, stage, microbatch] = now
        end = ends[kind, stage, microbatch] = free_at[rank] = wake[rank] = now + stages.duration[kind, stage]
        room[rank] -= _growth(stages, kind, stage)

        if kind + 1 < kinds and (kind == B or stage == count - 1):
            ready[kind + 1, stage, microbatch] = end
        target = _target(kind, stage, count)
        if target >= 0:
            peer, link = stages.rank[target], min(stage, target)
            link_free_at[rank, peer] = max(link_free_at[rank, peer], end) + stages.wire[link]
            arrival = ready[kind, target, microbatch] = link_free_at[rank, peer] + stages.latency[link]
            wake[peer] = max(free_at[peer], min(wake[peer], arrival))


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


def _target(kind: int, stage: int, count: int) -> int:
    """The stage that a task sends to, or -1."""
    if kind == F:
        return stage + 1 if stage + 1 < count else -1
    return stage - 1 if kind == B else -1


def peaks(stages: Stages, order: Ints, microbatches: int) -> Floats:
    """The most that each rank holds beyond its weights, given the tasks' flat indices by end time.

    As in the generated programs, both ends hold a message from when its producer ends until its consumer does.
    """
    count, ranks = len(stages.rank), len(stages.first) - 1
    held, peak = np.zeros(ranks), np.zeros(ranks)
    for index in order:
        kind, stage = divmod(index // microbatches, count)
        rank = stages.rank[stage]
        growth = _growth(stages, kind, stage)
        within = stages.kept[stage] - stages.saved[stage] if kind == B else growth
        peak[rank] = max(peak[rank], held[rank] + within)
        held[rank] += growth
        if kind != W:
            for neighbour, sign in ((_target(1 - kind, stage, count), -1.0), (_target(kind, stage, count), 1.0)):
                if neighbour >= 0:
                    for end in (rank, stages.rank[neighbour]):
                        held[end] += sign * stages.message[min(stage, neighbour)]
                        peak[end] = max(peak[end], held[end])
    return peak


class Engine(NamedTuple):
    """Both engines give the same results, bit for bit."""

    run: Callable[..., Any]
    peaks: Callable[..., Any]
    seconds_per_task: float
    """Roughly. The search counts its effort by this, never by a clock."""


INTERPRETED = Engine(run, peaks, 1.2e-5)


@cache
def compiled() -> Engine:
    """Some sixty times as fast. The first use after an install compiles for a few seconds."""
    import numba
    from numba.extending import register_jitable

    for helper in (_choose, _growth, _target):
        register_jitable(helper)
    try:
        return Engine(numba.njit(cache=True)(run), numba.njit(cache=True)(peaks), 2e-7)
    except RuntimeError:  # there is no folder that its cache could be written to
        return Engine(numba.njit(run), numba.njit(peaks), 2e-7)
