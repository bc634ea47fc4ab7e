"""Truth tables that stand for attention masks.

A mask has an element for each query and key, which is a billion for each row of 32,768 tokens. But it is nearly
always made by elementwise operators from a few predicates, and each of those is a vector: either a flag for each key,
or a boundary for each query, before which the predicate holds. So the mask is a truth table of those predicates.

    where((keys <= queries) & is_real[keys], 0, -inf)      is      keys < queries + 1      is_real    not is_real
                                                                   true                    0          -inf
                                                                   false                   -inf       -inf

Each entry of the table is a region of the mask.

A comparison of values that ascend only in runs, such as a packed row's positions, has a boundary within the query's
own run. For the other keys it is a predicate that is not known, and the mask must not depend on that.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

MOST_PREDICATES = 16
MOST_VALUES = 4
"""Of a tensor that is computed and then turned into a table."""
_UNKNOWN = -1
LARGEST_INTEGER = 2**23


class NoStructureError(Exception):
    """A value is not a table of a few predicates, or it would cost too much to find out."""


class MaskShape(NamedTuple):
    """The size of a mask, apart from its heads."""

    rows: int
    queries: int
    keys: int


class Region(NamedTuple):
    """For query i of row r, the keys j with start[r, i] <= j < stop[r, i] and flags[r, j]. Axes may be broadcast."""

    start: np.ndarray
    stop: np.ndarray
    """Never below `start`."""
    flags: np.ndarray

    def counts(self) -> np.ndarray:
        """How many keys each query has."""
        if self.flags.all():
            return self.stop - self.start
        before = flags_before(self.flags)
        return gather(before, self.stop) - gather(before, self.start)

    def where(self, predicate: np.ndarray, holds: bool) -> Region:
        """The part in which a predicate holds, or does not."""
        if predicate.dtype == bool:
            return self._replace(flags=self.flags & (predicate == holds))
        boundary = np.minimum(np.maximum(predicate, self.start), self.stop)
        return self._replace(stop=boundary) if holds else self._replace(start=boundary)


class Regions:
    """A mask as disjoint regions, in each of which its values are of one kind."""

    def __init__(self, table: Tensor, predicates: list[np.ndarray | None], extent: MaskShape) -> None:
        unknown = tuple(axis for axis, predicate in enumerate(predicates) if predicate is None)
        low, high = table.numpy().min(unknown, keepdims=True), table.numpy().max(unknown, keepdims=True)
        self._table, self._predicates, self._keys = np.where(low == high, low, _UNKNOWN), predicates, extent.keys

    def of(self, *kinds: int) -> Iterator[Region]:
        """Those of these kinds that hold any key."""
        whole = Region(np.zeros((1, 1), np.int64), np.full((1, 1), self._keys), np.ones((1, self._keys), bool))
        return _regions_within(whole, np.isin(self._table, kinds), self._predicates)

    def has(self, *kinds: int) -> bool:
        return next(self.of(*kinds), None) is not None


def _regions_within(region: Region, is_wanted: np.ndarray, predicates: list[np.ndarray | None]) -> Iterator[Region]:
    """Split a region by one predicate after another. Most combinations of them are empty, and are dropped early."""
    if not is_wanted.any() or not (region.start < region.stop).any():
        return
    if is_wanted.all():
        if region.counts().any():
            yield region
        return
    predicate, *later = predicates
    if predicate is None or np.array_equal(is_wanted[0], is_wanted[-1]):
        yield from _regions_within(region, is_wanted[0], later)
        return
    for holds in (0, 1):
        if is_wanted[holds].any():
            yield from _regions_within(region.where(predicate, bool(holds)), is_wanted[holds], later)


def flags_before(flags: np.ndarray) -> np.ndarray:
    """[rows, keys + 1]: how many flags are set before each key."""
    counts = np.zeros((len(flags), flags.shape[1] + 1), np.int64)
    np.cumsum(flags, 1, out=counts[:, 1:])
    return counts


def gather(values: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """values[r, indices[r, i]], where either may have one row for all."""
    return values.ravel()[indices + np.arange(len(values))[:, None] * values.shape[1]]


class Layers(NamedTuple):
    """A tensor that has one value in each of these regions, and the background elsewhere."""

    background: Tensor
    regions: list[tuple[Tensor, Region]]
    """An axis of size 1 is broadcast, and a boundary may lie beyond the last key."""


class Sum(NamedTuple):
    """The integers by_query[r, i] + by_key[r, j]."""

    by_query: np.ndarray
    by_key: np.ndarray

    def plus(self, other: Sum, factor: int = 1) -> Sum:
        return Sum(self.by_query + factor * other.by_query, self.by_key + factor * other.by_key)

    def shifted(self, number: int) -> Sum:
        return Sum(self.by_query + number, self.by_key)

    def negated(self) -> Sum:
        return Sum(-self.by_query, -self.by_key)


class Predicates:
    """Makes the tables of one mask.

    A table has an axis for each predicate: of size 2, for false and true, or of size 1 if it does not depend on it.
    """

    def __init__(self, extent: MaskShape) -> None:
        self._extent = extent
        self._vectors: list[np.ndarray | None] = []
        """Boolean flags [rows, keys], integer boundaries [rows, queries], or None for one that is not known."""

    def regions(self, kinds: Tensor) -> Regions:
        """Of a table of small natural numbers."""
        regions = Regions(kinds, self._vectors, self._extent)
        if regions.has(_UNKNOWN):
            raise NoStructureError
        return regions

    def is_negative(self, number: Sum) -> Tensor:
        by_query, by_key = number.by_query, self._for_each_key(number.by_key)
        steps = np.diff(by_key)
        if np.count_nonzero(steps < 0) > np.count_nonzero(steps > 0):
            return ~self.is_negative(number.negated().shifted(-1))
        runs = _AscendingRuns(by_key, self._extent.queries)
        return self._known_within(runs.start, runs.stop, self._predicate(runs.search(-by_query)))

    def is_zero(self, number: Sum) -> Tensor:
        """It is known for all keys where the equal ones are neighbours, as are the ids in 1 1 2 2 2 0 0."""
        by_key, wanted, keys = self._for_each_key(number.by_key), -number.by_query, self._extent.keys
        order = np.argsort(by_key, 1, kind="stable")
        ordered = _AscendingRuns(gather(by_key, order), self._extent.queries)
        first, after = ordered.search(wanted), ordered.search(wanted + 1)
        start = gather(order, np.minimum(first, keys - 1))
        stop = start + after - first
        is_one_run = (first == after) | (gather(order, np.maximum(after - 1, 0)) == stop - 1)
        if is_one_run.all():
            return self._between(start, stop)
        runs = _AscendingRuns(by_key, self._extent.queries)
        is_zero = self._between(
            np.where(is_one_run, start, runs.search(wanted)), np.where(is_one_run, stop, runs.search(wanted + 1))
        )
        return self._known_within(np.where(is_one_run, 0, runs.start), np.where(is_one_run, keys, runs.stop), is_zero)

    def _for_each_key(self, values: np.ndarray) -> np.ndarray:
        return np.broadcast_to(values, (len(values), self._extent.keys))

    def _known_within(self, start: np.ndarray, stop: np.ndarray, table: Tensor) -> Tensor:
        """The table for these keys, and an unknown truth for the others, which the rest of the mask may overrule."""
        is_known = self._between(start, stop)
        return table if is_known.all() else torch.where(is_known, table, self._new_predicate(None))

    def _between(self, start: np.ndarray, stop: np.ndarray) -> Tensor:
        return ~self._predicate(start) & self._predicate(stop)

    def _predicate(self, values: np.ndarray) -> Tensor:
        """The table that is true where these flags are, or before these boundaries."""
        holds = values if values.dtype == bool else values == self._extent.keys
        if holds.all() or not values.any():
            return constant_table(torch.tensor(bool(holds.all())))
        for axis, known in enumerate(self._vectors):
            if known is not None and known.dtype == values.dtype and np.array_equal(known, values):
                return _truths(axis)
        return self._new_predicate(values)

    def _new_predicate(self, values: np.ndarray | None) -> Tensor:
        if len(self._vectors) == MOST_PREDICATES:
            raise NoStructureError
        self._vectors.append(values)
        return _truths(len(self._vectors) - 1)

    def table_of(self, layers: Layers) -> Tensor:
        rows, queries, keys = self._extent
        table = constant_table(layers.background)
        for value, (start, stop, flags) in layers.regions:
            is_between = self._between(*(np.minimum(ends[:rows, :queries], keys) for ends in (start, stop)))
            table = torch.where(is_between & self._predicate(flags[:rows, :keys]), value, table)
        return table


def constant_table(value: Tensor) -> Tensor:
    return value.reshape([1] * MOST_PREDICATES)


def _truths(axis: int) -> Tensor:
    """The table of the predicate that has this axis."""
    return torch.tensor([False, True]).reshape([2 if other == axis else 1 for other in range(MOST_PREDICATES)])


class _AscendingRuns:
    """Cuts a row's keys where their values fall, as packed positions do, and gives query i the run of key i."""

    def __init__(self, values: np.ndarray, queries: int) -> None:
        rows, keys = values.shape
        is_first = np.ones((rows, keys), bool)
        is_first[:, 1:] = values[:, 1:] < values[:, :-1]
        runs = np.cumsum(is_first).reshape(rows, keys) - 1
        own_runs = runs[:, np.minimum(np.arange(queries), keys - 1)]
        apart = 16 * LARGEST_INTEGER  # so that the values of all runs ascend together
        self._ordered, self._own_offsets = (values + runs * apart).ravel(), own_runs * apart
        self._row_starts = np.arange(rows)[:, None] * keys
        firsts = np.append(np.flatnonzero(is_first), rows * keys)
        self.start, self.stop = firsts[own_runs] - self._row_starts, firsts[own_runs + 1] - self._row_starts

    def search(self, wanted: np.ndarray) -> np.ndarray:
        """The first key of each query's run whose value is not below the wanted one, or else the run's end."""
        return np.searchsorted(self._ordered, wanted + self._own_offsets) - self._row_starts


def layers_of(values: Tensor) -> Layers:
    """Of values [rows, queries, keys]. All but one of the distinct values must each fill one region."""
    distinct = list(_distinct(values))
    background, regions = None, []
    for index, (value, places) in enumerate(distinct):
        may_be_background = background is None and index == len(distinct) - 1
        if not may_be_background and (region := _as_region(places)) is not None:
            regions.append((value, region))
        elif background is None:
            background = value
        else:
            raise NoStructureError
    if background is None:
        raise NoStructureError
    return Layers(background, regions)


def _distinct(values: Tensor) -> Iterator[tuple[Tensor, np.ndarray]]:
    """Each distinct value, with its places."""
    is_left = np.ones(values.shape, bool)
    for _ in range(MOST_VALUES):
        value = values[np.unravel_index(is_left.argmax(), values.shape)].clone()
        places = values == value
        if value.is_floating_point() and value == 0:
            places &= values.signbit() == value.signbit()
        yield value, places.numpy()
        is_left &= ~places.numpy()
        if not is_left.any():
            return
    raise NoStructureError


def _as_region(places: np.ndarray) -> Region | None:
    """None unless each query has one run of the keys that any query has."""
    zero, beyond = np.zeros((1, 1), np.int64), np.full((1, 1), sys.maxsize)
    _, queries, keys = places.shape
    if keys == 1:
        return Region(zero, places[:, :, 0] * beyond, np.ones((1, 1), bool))
    if queries == 1:
        return Region(zero, beyond, places[:, 0])
    counts, start = np.count_nonzero(places, 2), places.argmax(2)
    region = Region(start, np.where(counts > 0, keys - places[:, :, ::-1].argmax(2), start), np.asarray(places.any(1)))
    return region if np.array_equal(region.counts(), counts) else None
