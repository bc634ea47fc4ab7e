"""Choose which activations go to the host, and when. Only numbers and arrays, as in the simulator.

As in PipeOffload, the longest-lived buffers go first. Each leaves in the first free slot after its F and comes back in
the last before its B, so nothing waits. Only where that leaves too much does a rank wait for a copy.

    tasks      F0  F1      F2  F3  ...  B0
    copies         offload         reload
    buffer 0   ============        ===========     on the device; the release ends the first span
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from pipecompile.planner.simulator import COPY_STREAM, OFFLOAD, RELEASE, RELOAD, Floats, Ints


class RankTasks(NamedTuple):
    """One rank's tasks, in order, as simulated without offload. A B begins with its R."""

    starts: Floats
    ends: Floats
    excess: Floats
    """By how much the rank is over its budget during each."""


class Buffers(NamedTuple):
    """The activations that each F of one rank stores, in order."""

    made: Ints
    """The position of the F among the rank's tasks."""
    needed: Ints
    """That of its B."""
    size: Floats
    copy: Floats
    """The time that one copy takes."""
    always: Ints
    """Whether it goes even if memory is not short."""


def schedule_copies(tasks: RankTasks, buffers: Buffers, busy: Floats, used: Ints) -> tuple[Ints, Floats]:
    """For each buffer and host action: after how many tasks it comes, or -1; and a key that orders those that tie.

    `busy` and `used` are the copies so far on each resource r (OFFLOAD, COPY_STREAM or RELOAD). There are used[r], in
    order, and copy i lasts from busy[r, 0, i] to busy[r, 1, i]. This function adds its own.
    """
    position, keys = np.full((len(buffers.made), 3), -1), np.full((len(buffers.made), 3), -1.0)
    _use_free_slots(tasks, buffers, busy, used, position, keys)
    _wait_for_copies(tasks, buffers, position, keys)
    for buffer in range(len(position)):
        if position[buffer, OFFLOAD] == position[buffer, RELEASE]:
            keys[buffer, OFFLOAD] = -2.0
    return position, keys


def _use_free_slots(tasks: RankTasks, buffers: Buffers, busy: Floats, used: Ints, position: Ints, keys: Floats) -> None:
    """Offload the buffers whose two copies fit between their F and their B, if memory is short in between."""
    slack = 1e-12 * tasks.ends[-1]
    for buffer in np.argsort(tasks.ends[buffers.made] - tasks.starts[buffers.needed], kind="mergesort"):
        first, needed, length = buffers.made[buffer] + 1, buffers.needed[buffer], buffers.copy[buffer]
        if first == needed or not (buffers.always[buffer] or tasks.excess[first:needed].max() > 0):
            continue
        earliest, latest = tasks.ends[first - 1], tasks.starts[needed] - length
        out = _free_slot(busy, used, OFFLOAD, earliest, latest, length, slack)
        back = _free_slot(busy, used, RELOAD, latest, earliest, length, slack)
        if out + length > back + slack:
            continue
        release = max(first, int(np.searchsorted(tasks.starts, out + length - slack)))
        reload = max(first, min(needed, int(np.searchsorted(tasks.ends, back + slack, side="right"))))
        helps = release < reload and tasks.excess[release:reload].max() > 0
        if helps or (buffers.always[buffer] and release <= reload):
            offload = max(first, min(release, int(np.searchsorted(tasks.ends, out + slack, side="right"))))
            position[buffer, OFFLOAD], position[buffer, RELEASE], position[buffer, RELOAD] = offload, release, reload
            keys[buffer, OFFLOAD], keys[buffer, RELOAD] = out, back
            tasks.excess[release:reload] -= buffers.size[buffer]
            for resource, start in ((OFFLOAD, out), (COPY_STREAM, out), (COPY_STREAM, back), (RELOAD, back)):
                _take_slot(busy, used, resource, start, length)


def _free_slot(busy: Floats, used: Ints, action: int, start: float, limit: float, length: float, slack: float) -> float:
    """Move an offload later, or a reload earlier, until its resources are free or it has passed the limit."""
    moved = length > 2 * slack
    while moved and (start <= limit if action == OFFLOAD else start >= limit):
        moved = False
        for resource in (COPY_STREAM, action):
            other = np.searchsorted(busy[resource, 1, : used[resource]], start + slack, side="right")
            if other < used[resource] and busy[resource, 0, other] < start + length - slack:
                start = busy[resource, 1, other] if action == OFFLOAD else busy[resource, 0, other] - length
                moved = True
    return start


def _take_slot(busy: Floats, used: Ints, resource: int, start: float, length: float) -> None:
    slot, count = np.searchsorted(busy[resource, 0, : used[resource]], start), used[resource]
    for side in range(2):
        busy[resource, side, slot + 1 : count + 1] = busy[resource, side, slot:count].copy()
        busy[resource, side, slot] = start + side * length
    used[resource] += 1


def _wait_for_copies(tasks: RankTasks, buffers: Buffers, position: Ints, keys: Floats) -> None:
    """Wherever memory is still short, keep away the buffer for which that costs the least waiting."""
    oldest = 0
    for now in range(len(tasks.excess)):
        while oldest < len(position) and buffers.needed[oldest] <= now:
            oldest += 1
        while tasks.excess[now] > 0:
            buffer = _cheapest_to_wait_for(tasks, buffers, position, keys, oldest, now)
            if buffer < 0:
                break
            if position[buffer, OFFLOAD] < 0:
                first, needed = buffers.made[buffer] + 1, buffers.needed[buffer]
                back = tasks.starts[needed] - buffers.copy[buffer]
                position[buffer, OFFLOAD], keys[buffer, OFFLOAD] = first, tasks.ends[first - 1]
                reload = max(now + 1, min(needed, int(np.searchsorted(tasks.ends, back, side="right"))))
                position[buffer, RELEASE] = position[buffer, RELOAD] = reload
                keys[buffer, RELOAD] = max(back, 0.0)
            if now < position[buffer, RELEASE]:
                tasks.excess[now : position[buffer, RELEASE]] -= buffers.size[buffer]
                position[buffer, OFFLOAD], position[buffer, RELEASE] = min(now, position[buffer, OFFLOAD]), now
            else:
                tasks.excess[position[buffer, RELOAD] : now + 1] -= buffers.size[buffer]
                position[buffer, RELOAD] = now + 1


def _cheapest_to_wait_for(
    tasks: RankTasks, buffers: Buffers, position: Ints, keys: Floats, oldest: int, now: int
) -> int:
    """Among the buffers on the device during task `now`, the one whose absence adds the least waiting per byte."""
    best, least = -1, math.inf
    for buffer in range(oldest, np.searchsorted(buffers.made, now)):
        needed, length = buffers.needed[buffer], buffers.copy[buffer]
        if needed <= now or position[buffer, RELEASE] <= now < position[buffer, RELOAD]:
            continue
        late = max(0.0, tasks.ends[now] + length - tasks.starts[needed])
        if position[buffer, OFFLOAD] < 0:
            wait = 2 * length + late + max(0.0, tasks.ends[buffers.made[buffer]] + length - tasks.starts[now])
        elif now < position[buffer, RELEASE]:
            wait = keys[buffer, OFFLOAD] + length - tasks.starts[now]
        else:
            wait = late
        wait = (wait - 1e-6 * (tasks.starts[needed] - tasks.starts[now])) / buffers.size[buffer]
        if wait < least:
            best, least = buffer, wait
    return best
