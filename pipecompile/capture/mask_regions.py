"""Describe an attention mask exactly without building it.

A mask has an element for each query and key, which is a billion for each row of 32,768 tokens. But it is nearly
always made by elementwise operators from a few predicates, and each of those is a vector: either a flag for each key,
or a boundary for each query, before which the predicate holds. So the mask is a truth table of those predicates.

    where((keys <= queries) & is_real[keys], 0, -inf)      is      keys < queries + 1      is_real    not is_real
                                                                   true                    0          -inf
                                                                   false                   -inf       -inf

The walk runs the graph's own operators on such tables. Each entry of the last table is a region of the mask.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_aggregate

from pipecompile.capture.answers import Reader
from pipecompile.errors import PipeCompileError, RankError
from pipecompile.ir.graph import ancestors, ctx_op, operands, result_types, tensor_type
from pipecompile.ir.interpreter import interpret
from pipecompile.ir.operators import arguments, has_tag, is_view, op_name
from pipecompile.ir.sizes import Sizes, concrete

MOST_ELEMENTS = 2**25
"""What no rule covers is computed on the host, unless it needs a larger tensor than this."""
MOST_PREDICATES = 10
_LARGEST_INTEGER = 2**30
"""Sums below this do not overflow in int32."""

_COMPARISONS = frozenset({"lt", "le", "gt", "ge", "eq", "ne"})
_ELEMENTWISE = frozenset({"_to_copy", "where", "masked_fill", "rsub", "__and__", "__or__"})
"""Besides those that PyTorch tags as pointwise."""
_RESHAPING = frozenset(
    {"view", "_unsafe_view", "reshape", "clone", "alias", "detach", "lift_fresh", "unsqueeze", "squeeze"}
)


class Extent(NamedTuple):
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


class Regions:
    """A mask as disjoint regions, in each of which it has one value."""

    def __init__(self, table: Tensor, predicates: list[np.ndarray], extent: Extent) -> None:
        self._table, self._predicates, self._extent = table.numpy(), predicates, extent

    def of(self, kind: int) -> Iterator[Region]:
        """Those whose values are of this kind. Some may be empty."""
        for truths in np.argwhere(self._table == kind):
            start, stop = np.zeros((1, 1), np.int64), np.full((1, 1), self._extent.keys)
            flags = np.ones((1, self._extent.keys), bool)
            for predicate, holds, size in zip(self._predicates, truths, self._table.shape, strict=False):
                if size == 1:
                    continue
                if predicate.dtype == bool:
                    flags = flags & (predicate if holds else ~predicate)
                elif holds:
                    stop = np.minimum(stop, predicate)
                else:
                    start = np.maximum(start, predicate)
            yield Region(start, np.maximum(start, stop), flags)


def mask_regions(
    mask: Node, extent: Extent, classify: Callable[[Tensor], Tensor], read: Reader, sizes: Sizes
) -> Regions | None:
    """The regions of a mask [rows, heads, queries, keys], or None if its heads differ or it has no such structure.

    `classify` gives the kind of each value, as a small integer.
    """
    axes = _Axes(-4, -2, -1)
    try:
        with torch.autocast("cpu", enabled=False):
            try:
                walk = _Walk(extent, read, sizes)
                table = classify(walk.table(mask, axes))
            except _NoStructureError:
                walk = _Walk(extent, read, sizes)
                table = walk.table_of_values(classify(walk.values(mask, axes)))
    except RankError:
        raise
    except (_NoStructureError, RuntimeError, IndexError, PipeCompileError):
        return None  # the graph then makes the mask as the model does, and reports any error in that
    return Regions(table, walk.predicates, extent)


def flags_before(flags: np.ndarray) -> np.ndarray:
    """[rows, keys + 1]: how many flags are set before each key."""
    counts = np.zeros((len(flags), flags.shape[1] + 1), np.int64)
    np.cumsum(flags, 1, out=counts[:, 1:])
    return counts


def gather(values: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """values[r, indices[r, i]], where either may have one row for all."""
    return values.ravel()[indices + np.arange(len(values))[:, None] * values.shape[1]]


class _NoStructureError(Exception):
    """A value is not a table of a few predicates, or it would cost too much to find out."""


class _Axes(NamedTuple):
    """Where a tensor has the mask's axes, counted from the end. It must be constant along all its other axes.

    An axis may be longer than the mask's, which then takes its beginning.
    """

    row: int | None
    query: int | None
    key: int | None

    def moved(self, move: Callable[[int], int | None]) -> _Axes:
        return _Axes(*(None if axis is None else move(axis) for axis in self))

    def within(self, shape: list[int]) -> _Axes:
        """Without those along which a tensor of this shape is broadcast."""
        return self.moved(lambda axis: axis if -axis <= len(shape) and shape[axis] != 1 else None)

    @property
    def is_vector(self) -> bool:
        return self.query is None or self.key is None


class _Sum(NamedTuple):
    """The integers by_query[r, i] + by_key[r, j]."""

    by_query: np.ndarray
    by_key: np.ndarray

    def plus(self, other: _Sum, factor: int = 1) -> _Sum:
        return _Sum(self.by_query + factor * other.by_query, self.by_key + factor * other.by_key)

    def negated(self) -> _Sum:
        return _Sum(-self.by_query, -self.by_key)


def _constant(number: int) -> _Sum:
    return _Sum(np.full((1, 1), number), np.zeros((1, 1), np.int64))


class _Walk:
    """Follows a mask back through the operators that make it, for one batch.

    A table has an axis for each predicate: of size 2, for false and true, or of size 1 if it does not depend on it.
    """

    def __init__(self, extent: Extent, read: Reader, sizes: Sizes) -> None:
        self._extent, self._read, self._sizes = extent, read, sizes
        self._tables: dict[tuple[Node, _Axes], Tensor] = {}
        self.predicates: list[np.ndarray] = []
        """Boolean flags [rows, keys], or integer boundaries [rows, queries]."""

    def table(self, node: Node, axes: _Axes) -> Tensor:
        axes = axes.within(self._shape(node))
        if (node, axes) not in self._tables:
            found = None if axes.is_vector or ctx_op(node) else self._by_rule(node, axes)
            self._tables[node, axes] = self.table_of_values(self.values(node, axes)) if found is None else found
        return self._tables[node, axes]

    def _by_rule(self, node: Node, axes: _Axes) -> Tensor | None:
        name = op_name(node)
        if name == "full":
            value = self._plain(arguments(node)["fill_value"])
            return torch.full([1] * MOST_PREDICATES, value, dtype=tensor_type(node).dtype)
        if (earlier := self._operand_axes(node, axes)) is not None:
            return self.table(operands(node)[0], earlier)
        if name in ("tril", "triu") and {axes.query, axes.key} == {-2, -1}:
            return self._of_triangle(node, axes)
        if name in _COMPARISONS and (compared := self._of_comparison(node, axes)) is not None:
            return compared
        if name in _ELEMENTWISE or has_tag(node, torch.Tag.pointwise):
            return self._of_elementwise(node, axes)
        return None

    def _operand_axes(self, node: Node, axes: _Axes) -> _Axes | None:
        """The axes in the operand of a node that only moves elements. None for other nodes."""
        if not operands(node):
            return None
        name, given = op_name(node), arguments(node)
        before, after = self._shape(operands(node)[0]), self._shape(node)
        rank = len(before)
        if name == "expand":
            return axes
        if name in _RESHAPING and "dtype" not in given:
            places = {(math.prod(before[:axis]), before[axis]): axis for axis in range(-rank, 0)}
            moved = axes.moved(lambda axis: places.get((math.prod(after[:axis]), after[axis])))
            return moved if moved.count(None) == axes.count(None) else None
        if name == "repeat":
            is_kept = all(axis is None or -axis > rank or before[axis] in (1, after[axis]) for axis in axes)
            return axes if is_kept else None
        if name in ("t", "transpose"):
            first, second = (given.get("dim0", 0) % rank - rank, given.get("dim1", 1) % rank - rank)
            return axes.moved(lambda axis: {first: second, second: first}.get(axis, axis))
        if name == "permute":
            return axes.moved(lambda axis: given["dims"][axis] % rank - rank)
        if name == "select":
            return axes.moved(lambda axis: axis - 1 if axis <= given["dim"] % rank - rank else axis)
        if name == "slice":
            return axes if self._plain(given["start"]) in (0, None) and given["step"] == 1 else None
        if name == "constant_pad_nd":
            pads = [self._plain(pad) for pad in given["pad"]]
            is_beyond_keys = axes.key == -1 and before[-1] >= self._extent.keys
            return axes if is_beyond_keys and not any([pads[0], *pads[2:]]) else None
        return None

    def _of_elementwise(self, node: Node, axes: _Axes) -> Tensor:
        def real(argument: Any) -> Any:
            if not isinstance(argument, Node):
                return self._plain(argument)
            table = self.table(argument, axes)
            return table if tensor_type(argument).shape else table.reshape(())  # which has less say in the dtype

        args, kwargs = map_aggregate((node.args, node.kwargs), real)
        if op_name(node) == "masked_fill":
            args = (*torch.broadcast_tensors(*args[:2]), *args[2:])
        assert callable(node.target)
        return node.target(*args, **kwargs)

    def _of_triangle(self, node: Node, axes: _Axes) -> Tensor:
        keys_ahead = _Sum(-np.arange(self._extent.queries)[None], np.arange(self._extent.keys)[None])
        offset = keys_ahead if axes.key == -1 else keys_ahead.negated()
        diagonal = self._plain(arguments(node)["diagonal"])
        if op_name(node) == "tril":
            is_kept = self._is_negative(offset.plus(_constant(-diagonal - 1)))
        else:
            is_kept = ~self._is_negative(offset.plus(_constant(-diagonal)))
        whole = self.table(operands(node)[0], axes)
        return torch.where(is_kept, whole, whole.new_zeros(()))

    def _of_comparison(self, node: Node, axes: _Axes) -> Tensor | None:
        """Of integers such as `keys <= queries`, `abs(queries - keys) < 128` or `ids[queries] == ids[keys]`."""
        name, (left, right) = op_name(node), node.args
        is_distance = isinstance(left, Node) and op_name(left) == "abs" and name not in ("eq", "ne")
        first = self._sum(operands(left)[0] if is_distance and isinstance(left, Node) else left, axes)
        if first is None or (second := self._sum(right, axes)) is None:
            return None
        if name in ("eq", "ne"):
            is_equal = self._is_zero(first.plus(second, -1))
            return is_equal if name == "eq" else ~is_equal
        if name in ("le", "gt"):
            second = second.plus(_constant(1))
        is_less = self._is_negative(first.plus(second, -1))
        if is_distance:
            is_less = is_less & self._is_negative(first.negated().plus(second, -1))
        return is_less if name in ("lt", "le") else ~is_less

    def _sum(self, value: Any, axes: _Axes) -> _Sum | None:
        """None unless the value is such a sum, in a dtype that holds it exactly."""
        if not isinstance(value, Node):
            number = self._plain(value)
            return _constant(number) if isinstance(number, int) and abs(number) < _LARGEST_INTEGER else None
        if tensor_type(value).dtype not in (torch.int32, torch.int64):
            return None
        found = self._sum_by_rule(value, axes.within(self._shape(value)))
        if found is None or any(part.min() <= -_LARGEST_INTEGER or part.max() >= _LARGEST_INTEGER for part in found):
            return None
        return found

    def _sum_by_rule(self, node: Node, axes: _Axes) -> _Sum | None:
        if axes.is_vector:
            vector, zero = self.values(node, axes).flatten(1).long().numpy(), np.zeros((1, 1), np.int64)
            return _Sum(vector, zero) if axes.key is None else _Sum(zero, vector)
        if ctx_op(node):
            return None
        if (earlier := self._operand_axes(node, axes)) is not None:
            return self._sum(operands(node)[0], earlier)
        if op_name(node) in ("add", "sub") and arguments(node)["alpha"] == 1:
            first, second = (self._sum(term, axes) for term in node.args[:2])
            if first is not None and second is not None:
                return first.plus(second, 1 if op_name(node) == "add" else -1)
        return None

    def _is_negative(self, number: _Sum) -> Tensor:
        by_query, by_key = number.by_query, self._for_each_key(number.by_key)
        steps = np.diff(by_key)
        if (steps >= 0).all():
            return self._predicate(_search(by_key, -by_query))
        if (steps <= 0).all():
            return ~self._predicate(_search(-by_key, by_query + 1))
        raise _NoStructureError

    def _is_zero(self, number: _Sum) -> Tensor:
        """Equal keys must be neighbours, but their runs may be in any order, as are the ids in 1 1 2 2 2 0 0."""
        by_key = self._for_each_key(number.by_key)
        order = np.argsort(by_key, 1, kind="stable")
        ordered = gather(by_key, order)
        if ((np.diff(ordered) == 0) & (np.diff(order) != 1)).any():
            raise _NoStructureError
        first, after = _search(ordered, -number.by_query), _search(ordered, 1 - number.by_query)
        start = gather(order, np.minimum(first, self._extent.keys - 1))
        return ~self._predicate(start) & self._predicate(start + after - first)

    def _for_each_key(self, values: np.ndarray) -> np.ndarray:
        return np.broadcast_to(values, (len(values), self._extent.keys))

    def _predicate(self, values: np.ndarray) -> Tensor:
        """The table that is true where these flags are, or before these boundaries."""
        holds = values if values.dtype == bool else values == self._extent.keys
        if holds.all() or not values.any():
            return torch.full([1] * MOST_PREDICATES, bool(holds.all()))
        is_same = [known.dtype == values.dtype and np.array_equal(known, values) for known in self.predicates]
        index = [*is_same, True].index(True)
        if index == MOST_PREDICATES:
            raise _NoStructureError
        if index == len(self.predicates):
            self.predicates.append(values)
        return torch.tensor([False, True]).reshape([2 if axis == index else 1 for axis in range(MOST_PREDICATES)])

    def table_of_values(self, values: Tensor) -> Tensor:
        """Of values [rows, queries, keys]. All but one of the distinct values must each fill one region."""
        distinct = _distinct(values)
        if len(distinct) == 1:
            return distinct[0][0].reshape([1] * MOST_PREDICATES)
        regions, background = [], None
        for index, (value, places) in enumerate(distinct):
            is_needed = background is not None or index < len(distinct) - 1
            if is_needed and (region := self._as_region(places)) is not None:
                regions.append((value, region))
            elif background is None:
                background = value
            else:
                raise _NoStructureError
        assert background is not None
        table = background
        for value, region in regions:
            table = torch.where(region, value, table)
        return table

    def _as_region(self, places: np.ndarray) -> Tensor | None:
        """The table that is true in these places, if each query has one run of the keys that any query has."""
        if places.shape[2] == 1:
            return self._predicate(places[:, :, 0] * self._extent.keys)
        if places.shape[1] == 1:
            return self._predicate(places[:, 0])
        counts = np.count_nonzero(places, 2)
        start = places.argmax(2)
        stop = np.where(counts > 0, self._extent.keys - places[:, :, ::-1].argmax(2), start)
        region = Region(start, stop, places.any(1))
        if not np.array_equal(region.counts(), counts):
            return None
        return ~self._predicate(start) & self._predicate(stop) & self._predicate(region.flags)

    def values(self, node: Node, axes: _Axes) -> Tensor:
        """Compute a node, as [rows, queries, keys]. An axis along which it is broadcast has size 1."""
        nodes = ancestors([node])
        for made in nodes:
            is_large = any(concrete(result.numel, self._sizes) > MOST_ELEMENTS for result in result_types(made))
            if is_large and not ctx_op(made) and not is_view(made):
                raise _NoStructureError
        values = interpret(nodes, self._read, self._sizes, [node])[0].detach()
        axes = axes.within(list(values.shape))
        for axis in range(-values.ndim, 0):
            first = values.narrow(axis, 0, 1)
            if axis in axes and values.stride(axis) != 0:
                values = values.narrow(axis, 0, self._extent[axes.index(axis)])
            elif values.shape[axis] == 1 or values.stride(axis) == 0 or bool((values == first).all()):
                values = first
            else:
                raise _NoStructureError
        shape = [1 if axis is None else values.shape[axis] for axis in axes]
        kept = [axis for axis in axes if axis is not None]
        return values.movedim(kept, list(range(len(kept)))).reshape(shape)

    def _shape(self, node: Node) -> list[int]:
        return [concrete(size, self._sizes) for result in result_types(node)[:1] for size in result.shape]

    def _plain(self, argument: Any) -> Any:
        return torch.device("cpu") if isinstance(argument, torch.device) else concrete(argument, self._sizes)


def _search(ordered: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """How many of its row's ordered values are below each wanted one."""
    rows = np.arange(len(ordered))[:, None]
    apart = rows * 16 * _LARGEST_INTEGER
    return np.searchsorted((ordered + apart).ravel(), wanted + apart) - rows * ordered.shape[1]


def _distinct(values: Tensor, most: int = 4) -> list[tuple[Tensor, np.ndarray]]:
    """Each distinct value, with its places."""
    found, is_left = [], np.ones(values.shape, bool)
    while is_left.any():
        if len(found) == most:
            raise _NoStructureError
        value = values[np.unravel_index(is_left.argmax(), values.shape)]
        places = (values == value).numpy()
        found.append((value, places))
        is_left &= ~places
    return found
