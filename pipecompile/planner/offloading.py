"""Choose which activations go to the host, and when. Only numbers and arrays, as in the simulator.

As in PipeOffload, the longest-lived go first. Each leaves in the first free slot after its F and comes back in the
last before its B, so nothing waits. Only where that leaves too much does a rank wait for a copy.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from pipecompile.planner.simulator import LANE, OFFLOAD, RELEASE, RELOAD, Floats, Ints


class Track(NamedTuple):
    """One rank's tasks, in order, as simulated without offload. A B begins with its R."""

    starts: Floats
    ends: Floats
    excess: Floats
    """By how much the rank is over its budget during each."""


class Parcels(NamedTuple):
    """What each F of that rank stores, in order."""

    made: Ints
    """The positions on the track of the F and of its B."""
    needed: Ints
    size: Floats
    copy: Floats
    eager: Ints
    """Whether it goes even if memory is not short."""


def place(track: Track, parcels: Parcels, busy: Floats, used: Ints) -> tuple[Ints, Floats]:
    """For each parcel and host action, its position, or -1; and a key that orders the actions at one position.

    Of path p, the first used[p] slots are taken, from busy[p, 0] to busy[p, 1] and sorted. This adds to them.
    """
    at, keys = np.full((len(parcels.made), 3), -1), np.full((len(parcels.made), 3), -1.0)
    _use_free_slots(track, parcels, busy, used, at, keys)
    _wait_for_copies(track, parcels, at, keys)
    for parcel in range(len(at)):
        if at[parcel, OFFLOAD] == at[parcel, RELEASE]:
            keys[parcel, OFFLOAD] = -2.0
    return at, keys


def _use_free_slots(track: Track, parcels: Parcels, busy: Floats, used: Ints, at: Ints, keys: Floats) -> None:
    slack = 1e-12 * track.ends[-1]
    for parcel in np.argsort(track.ends[parcels.made] - track.starts[parcels.needed], kind="mergesort"):
        first, needed, length = parcels.made[parcel] + 1, parcels.needed[parcel], parcels.copy[parcel]
        if first == needed or not (parcels.eager[parcel] or track.excess[first:needed].max() > 0):
            continue
        earliest, latest = track.ends[first - 1], track.starts[needed] - length
        out = _slot(busy, used, OFFLOAD, earliest, latest, length, slack)
        back = _slot(busy, used, RELOAD, latest, earliest, length, slack)
        if out + length > back + slack:
            continue
        release = max(first, int(np.searchsorted(track.starts, out + length - slack)))
        reload = max(first, min(needed, int(np.searchsorted(track.ends, back + slack, side="right"))))
        helps = release < reload and track.excess[release:reload].max() > 0
        if helps or (parcels.eager[parcel] and release <= reload):
            offload = max(first, min(release, int(np.searchsorted(track.ends, out + slack, side="right"))))
            at[parcel, OFFLOAD], at[parcel, RELEASE], at[parcel, RELOAD] = offload, release, reload
            keys[parcel, OFFLOAD], keys[parcel, RELOAD] = out, back
            track.excess[release:reload] -= parcels.size[parcel]
            for path, start in ((OFFLOAD, out), (LANE, out), (LANE, back), (RELOAD, back)):
                _take(busy, used, path, start, length)


def _slot(busy: Floats, used: Ints, action: int, start: float, limit: float, length: float, slack: float) -> float:
    """Move an offload later, or a reload earlier, until its paths are free or it has passed the limit."""
    moved = length > 2 * slack
    while moved and (start <= limit if action == OFFLOAD else start >= limit):
        moved = False
        for path in (LANE, action):
            other = np.searchsorted(busy[path, 1, : used[path]], start + slack, side="right")
            if other < used[path] and busy[path, 0, other] < start + length - slack:
                start = busy[path, 1, other] if action == OFFLOAD else busy[path, 0, other] - length
                moved = True
    return start


def _take(busy: Floats, used: Ints, path: int, start: float, length: float) -> None:
    slot, count = np.searchsorted(busy[path, 0, : used[path]], start), used[path]
    for side in range(2):
        busy[path, side, slot + 1 : count + 1] = busy[path, side, slot:count].copy()
        busy[path, side, slot] = start + side * length
    used[path] += 1


def _wait_for_copies(track: Track, parcels: Parcels, at: Ints, keys: Floats) -> None:
    """Wherever memory is still short, keep away the parcel for which that costs the least waiting."""
    oldest = 0
    for now in range(len(track.excess)):
        while oldest < len(at) and parcels.needed[oldest] <= now:
            oldest += 1
        while track.excess[now] > 0:
            parcel = _cheapest(track, parcels, at, keys, oldest, now)
            if parcel < 0:
                break
            if at[parcel, OFFLOAD] < 0:
                first, needed = parcels.made[parcel] + 1, parcels.needed[parcel]
                back = track.starts[needed] - parcels.copy[parcel]
                at[parcel, OFFLOAD], keys[parcel, OFFLOAD] = first, track.ends[first - 1]
                at[parcel, RELOAD] = max(now + 1, min(needed, int(np.searchsorted(track.ends, back, side="right"))))
                at[parcel, RELEASE], keys[parcel, RELOAD] = at[parcel, RELOAD], max(back, 0.0)
            if now < at[parcel, RELEASE]:
                track.excess[now : at[parcel, RELEASE]] -= parcels.size[parcel]
                at[parcel, OFFLOAD], at[parcel, RELEASE] = min(now, at[parcel, OFFLOAD]), now
            else:
                track.excess[at[parcel, RELOAD] : now + 1] -= parcels.size[parcel]
                at[parcel, RELOAD] = now + 1


def _cheapest(track: Track, parcels: Parcels, at: Ints, keys: Floats, oldest: int, now: int) -> int:
    best, least = -1, math.inf
    for parcel in range(oldest, np.searchsorted(parcels.made, now)):
        needed, length = parcels.needed[parcel], parcels.copy[parcel]
        if needed <= now or at[parcel, RELEASE] <= now < at[parcel, RELOAD]:
            continue
        late = max(0.0, track.ends[now] + length - track.starts[needed])
        if at[parcel, OFFLOAD] < 0:
            wait = 2 * length + late + max(0.0, track.ends[parcels.made[parcel]] + length - track.starts[now])
        else:
            wait = keys[parcel, OFFLOAD] + length - track.starts[now] if now < at[parcel, RELEASE] else late
        wait = (wait - 1e-6 * (track.starts[needed] - track.starts[now])) / parcels.size[parcel]
        if wait < least:
            best, least = parcel, wait
    return best
