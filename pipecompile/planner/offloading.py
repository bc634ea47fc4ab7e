"""Choose which activations go to the host, and when. As in the simulator, `copies_loop` makes no new array.

As in PipeOffload, the longest-lived buffers go first. Each leaves in the first free slot after its F and comes back in
the last before its B, so nothing waits. Only where that leaves too much does a rank wait for a copy. A buffer for which
the host has no room stays on the device.

    tasks      F0  F1       F2  F3  ...     B0
    copies         offload          reload
    buffer 0   ===========          ==========    on the device; the release ends the first span
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pipecompile.planner.simulator import COPY_STREAM, OFFLOAD, RELEASE, RELOAD, Floats, Ints


class RankTasks(NamedTuple):
    """One rank's tasks, in order, as simulated without offload. A B begins with its R."""

    starts: Floats
    ends: Floats
    excess: Floats
    """By how much the rank is over its budget during each."""
    host_room: Floats
    """What the host has left during each. A buffer counts from the task after its F through its B."""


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
    has_room: Ints
    """Whether the host may have room for it. `copies_loop` clears this."""


class Bookings(NamedTuple):
    """The copies so far, in order, on each resource: OFFLOAD, COPY_STREAM and RELOAD."""

    starts: Floats
    """[resource, copy]"""
    ends: Floats
    counts: Ints


def schedule_copies(
    loop: Callable[..., None], tasks: RankTasks, buffers: Buffers, bookings: Bookings
) -> tuple[Ints, Floats]:
    """For each buffer and host action: after how many tasks it comes, or -1; and a key that orders those that tie.

    This adds the rank's copies to `bookings`. `loop` is `copies_loop`, compiled or not.
    """
    position, keys = np.full((len(buffers.made), 3), -1), np.full((len(buffers.made), 3), -1.0)
    longest_lived_first = np.argsort(tasks.ends[buffers.made] - tasks.starts[buffers.needed], kind="stable")
    loop(tasks, buffers, longest_lived_first, bookings, position, keys)
    keys[position[:, OFFLOAD] == position[:, RELEASE], OFFLOAD] = -2.0  # a copy must begin before its release
    return position, keys


def copies_loop(
    tasks: RankTasks, buffers: Buffers, order: Ints, bookings: Bookings, position: Ints, keys: Floats
) -> None:
    for buffer in order:
        _try_free_slots(tasks, buffers, buffer, bookings, position, keys)
    _wait_for_copies(tasks, buffers, position, keys)


def _try_free_slots(
    tasks: RankTasks, buffers: Buffers, buffer: int, bookings: Bookings, position: Ints, keys: Floats
) -> None:
    """Offload a buffer if its two copies fit between its F and its B, and memory is short in between."""
    first, needed, length = buffers.made[buffer] + 1, buffers.needed[buffer], buffers.copy[buffer]
    if first == needed or not (buffers.always[buffer] or _is_short(tasks, first, needed)):
        return
    if not _host_has_room(tasks, buffers, buffer):
        return
    slack = 1e-12 * tasks.ends[-1]
    earliest, latest = tasks.ends[first - 1], tasks.starts[needed] - length
    out = _free_slot(bookings, OFFLOAD, earliest, latest, length, slack)
    back = _free_slot(bookings, RELOAD, latest, earliest, length, slack)
    if out + length > back + slack:
        return

    release = max(first, _count_below(tasks.starts, out + length - slack))
    reload = max(first, min(needed, _count_up_to(tasks.ends, back + slack)))
    if _is_short(tasks, release, reload) or (buffers.always[buffer] and release <= reload):
        offload = max(first, min(release, _count_up_to(tasks.ends, out + slack)))
        position[buffer, OFFLOAD], position[buffer, RELEASE], position[buffer, RELOAD] = offload, release, reload
        keys[buffer, OFFLOAD], keys[buffer, RELOAD] = out, back
        _subtract(tasks.excess, release, reload, buffers.size[buffer])
        _subtract(tasks.host_room, first, needed + 1, buffers.size[buffer])
        for resource, start in ((OFFLOAD, out), (COPY_STREAM, out), (COPY_STREAM, back), (RELOAD, back)):
            _book(bookings, resource, start, length)


def _free_slot(bookings: Bookings, action: int, start: float, limit: float, length: float, slack: float) -> float:
    """Move an offload later, or a reload earlier, until its resources are free or it has passed the limit."""
    is_offload, moved = action == OFFLOAD, length > 2 * slack
    while moved and (start <= limit if is_offload else start >= limit):
        moved = False
        for resource in (COPY_STREAM, action):
            count = bookings.counts[resource]
            other = _count_up_to(bookings.ends[resource, :count], start + slack)
            if other < count and bookings.starts[resource, other] < start + length - slack:
                start = bookings.ends[resource, other] if is_offload else bookings.starts[resource, other] - length
                moved = True
    return start


def _book(bookings: Bookings, resource: int, start: float, length: float) -> None:
    starts, ends, slot = bookings.starts[resource], bookings.ends[resource], bookings.counts[resource]
    while slot > 0 and starts[slot - 1] >= start:
        starts[slot], ends[slot] = starts[slot - 1], ends[slot - 1]
        slot -= 1
    starts[slot], ends[slot] = start, start + length
    bookings.counts[resource] += 1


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
                reload = max(now + 1, min(needed, _count_up_to(tasks.ends, back)))
                position[buffer, OFFLOAD], position[buffer, RELEASE], position[buffer, RELOAD] = first, reload, reload
                keys[buffer, OFFLOAD], keys[buffer, RELOAD] = tasks.ends[first - 1], max(back, 0.0)
                _subtract(tasks.host_room, first, needed + 1, buffers.size[buffer])
            if now < position[buffer, RELEASE]:  # release it earlier
                _subtract(tasks.excess, now, position[buffer, RELEASE], buffers.size[buffer])
                position[buffer, OFFLOAD], position[buffer, RELEASE] = min(now, position[buffer, OFFLOAD]), now
            else:  # reload it later
                _subtract(tasks.excess, position[buffer, RELOAD], now + 1, buffers.size[buffer])
                position[buffer, RELOAD] = now + 1


def _cheapest_to_wait_for(
    tasks: RankTasks, buffers: Buffers, position: Ints, keys: Floats, oldest: int, now: int
) -> int:
    """Among the buffers on the device during task `now`, the one whose absence adds the least waiting per byte."""
    best, least = -1, math.inf
    for buffer in range(oldest, len(position)):
        made, needed, length = buffers.made[buffer], buffers.needed[buffer], buffers.copy[buffer]
        if made >= now:
            break
        if needed <= now or not buffers.has_room[buffer] or position[buffer, RELEASE] <= now < position[buffer, RELOAD]:
            continue
        late = max(0.0, tasks.ends[now] + length - tasks.starts[needed])
        if position[buffer, OFFLOAD] < 0:
            wait = 2 * length + late + max(0.0, tasks.ends[made] + length - tasks.starts[now])
        elif now < position[buffer, RELEASE]:
            wait = keys[buffer, OFFLOAD] + length - tasks.starts[now]
        else:
            wait = late
        wait = (wait - 1e-6 * (tasks.starts[needed] - tasks.starts[now])) / buffers.size[buffer]
        if wait < least and (position[buffer, OFFLOAD] >= 0 or _host_has_room(tasks, buffers, buffer)):
            best, least = buffer, wait
    return best


# The rest are one-liners in numpy, but numba takes seconds to compile those.


def _is_short(tasks: RankTasks, start: int, stop: int) -> bool:
    """Whether the rank is over its budget during any of these tasks."""
    while start < stop and tasks.excess[start] <= 0:
        start += 1
    return start < stop


def _host_has_room(tasks: RankTasks, buffers: Buffers, buffer: int) -> bool:
    task, needed = buffers.made[buffer] + 1, buffers.needed[buffer]
    while buffers.has_room[buffer] and task <= needed and tasks.host_room[task] < math.inf:
        buffers.has_room[buffer] = buffers.size[buffer] <= tasks.host_room[task]
        task += 1
    return bool(buffers.has_room[buffer])


def _subtract(by_task: Floats, start: int, stop: int, size: float) -> None:
    for task in range(start, stop):
        by_task[task] -= size


def _count_up_to(times: Floats, limit: float) -> int:
    """How many of the sorted times are at most `limit`."""
    low, high = 0, len(times)
    while low < high:
        middle = (low + high) // 2
        if times[middle] <= limit:
            low = middle + 1
        else:
            high = middle
    return low


def _count_below(times: Floats, limit: float) -> int:
    count = _count_up_to(times, limit)
    while count > 0 and times[count - 1] == limit:
        count -= 1
    return count
