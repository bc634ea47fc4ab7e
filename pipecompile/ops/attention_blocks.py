"""Divide attention over ranges of keys into the blocks that attention kernels take.

The ranges are first read as bands, typically one for each document. `tiles` serves kernels that take one sequence a
call, and `batches` serves flash attention, which takes many. All positions of keys are in the step's numbering, and
those of queries count from the micro-batch's first token.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
from torch import Tensor

_GROWS, _SLIDES, _STAYS, _SHRINKS, _JUMPS = range(5)
"""How a query's range follows from that of the query before it."""
_MAY_FOLLOW = {_GROWS: (_SLIDES, _STAYS, _SHRINKS), _SLIDES: (_SHRINKS,), _STAYS: (_SHRINKS,), _SHRINKS: ()}

FEW_QUERIES = 16
"""A band with fewer queries is not worth a tile of its own."""
MAX_BATCHES = 8
"""Ranges that need more calls of flash attention are too irregular for it."""


class Band(NamedTuple):
    """Consecutive queries whose ranges are a window that moves by one key a query, cut off at the ends of `keys`."""

    queries: range
    keys: range


class Tile(NamedTuple):
    """Consecutive queries, and keys of which each sees at least one."""

    queries: range
    keys: range
    is_causal: bool = False
    """Whether the last query sees all keys, and each query before it one fewer."""
    limits: bytes | None = None
    """If it needs a mask: each query's start and stop among the tile's keys, as int64."""
    continues: bool = False
    """Whether an earlier tile has other keys for these queries, so that the results must be merged."""


@dataclass
class BandBatch:
    """Bands with the same window, whose keys ascend and do not overlap."""

    left: tuple[int, float]
    right: tuple[int, float]
    """The least and the most keys that the window may reach to each side, aligned at a band's last query and key."""
    bands: list[Band] = field(default_factory=list)

    def admit(self, band: Band, left: tuple[int, float], right: tuple[int, float]) -> bool:
        """Add a band if it fits, and return whether it did."""
        left = max(left[0], self.left[0]), min(left[1], self.left[1])
        right = max(right[0], self.right[0]), min(right[1], self.right[1])
        if left[0] > left[1] or right[0] > right[1] or band.keys.start < self.bands[-1].keys.stop:
            return False
        self.left, self.right = left, right
        self.bands.append(band)
        return True


class KeyRanges:
    """A micro-batch's `ranges`, and what follows from them. Equal ranges share one object, as all layers ask alike."""

    def __init__(self, content: bytes) -> None:
        self._content = content

    def __hash__(self) -> int:
        return hash((len(self._content), self._content[:24], self._content[-24:]))  # hashing all would take too long

    def __eq__(self, other: object) -> bool:
        return isinstance(other, KeyRanges) and self._content == other._content

    @staticmethod
    def of(ranges: Tensor) -> KeyRanges:
        """`ranges` is an int64 tensor on the CPU, with a token's index, start and stop in each row."""
        return _shared(KeyRanges(ranges.numpy().tobytes()))

    @cached_property
    def _table(self) -> np.ndarray:
        return np.frombuffer(self._content, np.int64).reshape(-1, 3)

    @cached_property
    def tokens(self) -> range:
        """The micro-batch's own tokens."""
        return range(int(self._table[0, 0]), int(self._table[0, 0]) + len(self._table))

    @cached_property
    def keys(self) -> range:
        """The least range that holds its own tokens and all keys that they see."""
        start = min([self.tokens.start, *(band.keys.start for band in self.bands)])
        return range(start, max([self.tokens.stop, *(band.keys.stop for band in self.bands)]))

    @cached_property
    def has_blind_queries(self) -> bool:
        """Whether some query sees no key. Those belong to no band."""
        return sum(len(band.queries) for band in self.bands) < len(self.tokens)

    @cached_property
    def bands(self) -> list[Band]:
        own, starts, stops = self._table.T
        moves = _moves(own, starts, stops)
        ends = [*(np.flatnonzero(np.diff(moves)) + 1).tolist(), len(moves)] if len(moves) else []
        firsts, previous, position = [0], None, 0
        for end in ends:
            move = int(moves[position])
            if move == _JUMPS:
                firsts.extend(range(position + 1, end + 1))
                previous = None
            elif previous is None or move in _MAY_FOLLOW[previous]:
                previous = move
            else:
                firsts.append(position + 1)
                previous = move if end > position + 1 else None
            position = end
        return [
            Band(range(first, end), range(starts[first], stops[end - 1]))
            for first, end in zip(firsts, [*firsts[1:], len(own)], strict=True)
            if starts[first] < stops[first]
        ]

    @cached_property
    def batches(self) -> list[BandBatch] | None:
        """None if there would be too many."""
        batches: list[BandBatch] = []
        for band in self.bands:
            left, right = self._window(band)
            if not any(batch.admit(band, left, right) for batch in batches):
                batches.append(BandBatch(left, right, [band]))
            if len(batches) > MAX_BATCHES:
                return None
        return batches

    def _window(self, band: Band) -> tuple[tuple[int, float], tuple[int, float]]:
        """A side that hides no key may as well reach further."""
        last_start, first_stop = int(self._table[band.queries[-1], 1]), int(self._table[band.queries[0], 2])
        left, right = band.keys.stop - 1 - last_start, first_stop - band.keys.stop + len(band.queries) - 1
        hides_left, hides_right = last_start > band.keys.start, first_stop < band.keys.stop
        return (left, left if hides_left else math.inf), (right, right if hides_right else math.inf)

    def tiles(self, height: int) -> list[Tile]:
        """In the order of their queries. Those with a mask have at most `height` queries."""
        return [tile for queries in self._runs(height) for tile in self._cover(queries, height)]

    def _runs(self, height: int) -> list[range]:
        """Each band's queries, with small bands joined to small neighbours."""
        runs: list[range] = []
        is_open = False
        for band in self.bands:
            is_small = len(band.queries) < FEW_QUERIES
            if is_open and is_small and runs[-1].stop == band.queries.start and len(runs[-1]) < height // 2:
                runs[-1] = range(runs[-1].start, band.queries.stop)
            else:
                runs.append(band.queries)
            is_open = is_small
        return runs

    def _cover(self, queries: range, height: int) -> list[Tile]:
        limits = self._table[queries.start : queries.stop, 1:]
        starts, stops = limits.T
        keys = range(starts.min(), stops.max())
        if starts.max() == keys.start:
            if stops.min() == keys.stop:
                return [Tile(queries, keys)]
            if (np.diff(stops) == 1).all():
                return [Tile(queries, keys, is_causal=True)]
        if len(queries) <= height:
            return [Tile(queries, keys, limits=(limits - keys.start).tobytes())]
        parts = [queries[first : first + height] for first in range(0, len(queries), height)]
        return [tile for part in parts for tile in self._cover(part, height)]


@lru_cache(maxsize=128)
def _shared(ranges: KeyRanges) -> KeyRanges:
    return ranges


def _moves(own: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """The move from each query to the next."""
    of_start, of_stop = np.diff(starts), np.diff(stops)
    moves = np.full(len(of_start), _JUMPS)
    for move, (start, stop) in {_GROWS: (0, 1), _SLIDES: (1, 1), _STAYS: (0, 0), _SHRINKS: (1, 0)}.items():
        moves[(of_start == start) & (of_stop == stop)] = move
    is_blind = starts >= stops
    moves[is_blind[:-1] | is_blind[1:] | (starts[1:] >= stops[:-1])] = _JUMPS
    # Queries behind a document's last key make a band of their own, so that all documents have the same window.
    moves[(stops[:-1] == own[:-1] + 1) & (of_stop == 0)] = _JUMPS
    return moves
