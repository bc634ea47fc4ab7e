"""Bound the values of an attention mask without building it.

A mask has an element for each query and key, which is a billion for each row of 32,768 tokens. But it is nearly
always made by elementwise operators from vectors, such as positions and padding. So this does interval arithmetic:
for each query, it follows the least and the greatest value among the keys up to that query, and among the later keys.

    keys <= queries      is [True, True] in the past and [False, False] in the future, for each query

The bounds span all rows and heads. They may be too wide, and are never too narrow.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_aggregate

from pipecompile.capture.conditions import Reader
from pipecompile.ir.ctx import Op
from pipecompile.ir.graph import ancestors, ctx_key, ctx_op, operands, result_types, tensor_type
from pipecompile.ir.interpreter import interpret
from pipecompile.ir.operators import arguments, has_tag, is_view, op_name
from pipecompile.ir.sizes import ROWS, Sizes, concrete

PAST, FUTURE = 0, 1
MOST_ELEMENTS = 2**22
"""No larger tensor is made on the host, unless it has only a few elements for each token."""

_MONOTONIC = frozenset(
    {"lt", "le", "gt", "ge", "add", "sub", "rsub", "neg", "minimum", "maximum", "clamp", "where", "masked_fill"}
)
"""Monotonic in each operand while the others are held fixed. So is any operator whose operands are all boolean."""
_ELEMENTWISE = _MONOTONIC | {"_to_copy"}
_REARRANGING = frozenset(
    {"view", "_unsafe_view", "reshape", "clone", "alias", "detach", "lift_fresh", "unsqueeze", "squeeze", "repeat"}
)
"""These leave each element with its query and its key, if they leave the sizes of the last two axes."""


class Bounds(NamedTuple):
    """Each is [queries, 2], for PAST and FUTURE. The last key stands in for a future that is empty."""

    low: Tensor
    high: Tensor


class UnboundedError(Exception):
    """The mask's values cannot be bounded cheaply."""


class _Plane(NamedTuple):
    """The last two axes of a mask."""

    queries: int
    keys: int
    is_transposed: bool = False
    """Whether the queries are on the last axis."""


StoredBounds = dict[tuple[Node, _Plane], Bounds]
"""Of buffers and constants, for as long as those stay the same."""


def mask_bounds(mask: Node, queries: int, keys: int, read: Reader, sizes: Sizes, stored: StoredBounds) -> Bounds:
    return _Walk(read, sizes, stored).bounds(mask, _Plane(queries, keys))


class _Walk:
    """Follows a mask back through the operators that make it, for one batch."""

    def __init__(self, read: Reader, sizes: Sizes, stored: StoredBounds) -> None:
        self._read, self._sizes, self._stored = read, sizes, stored
        self._known: StoredBounds = {}

    def bounds(self, node: Node, plane: _Plane) -> Bounds:
        known = self._stored if ctx_op(node) in (Op.BUFFER, Op.CONSTANT) else self._known
        if (node, plane) not in known:
            found = self._by_rule(node, plane) or _of_values(self._values(node, plane), plane)
            if found.low.isnan().any() or found.high.isnan().any():
                raise UnboundedError
            known[node, plane] = found
        return known[node, plane]

    def _by_rule(self, node: Node, plane: _Plane) -> Bounds | None:
        """A node's bounds from its operands'. None for a vector, which is cheap to compute, or if no rule applies."""
        name, given, shape = op_name(node), arguments(node), self._shape(node)
        if len(shape) < 2 or 1 in shape[-2:] or ctx_op(node):
            return None
        if name == "full":
            value = torch.full((plane.queries, 2), self._plain(given["fill_value"]), dtype=tensor_type(node).dtype)
            return Bounds(value, value)
        if not operands(node):
            return None
        operand = operands(node)[0]
        if name == "expand" or (name in _REARRANGING and self._shape(operand)[-2:] == shape[-2:]):
            return self.bounds(operand, plane)
        if name in ("slice", "select"):
            return self._of_part(node, plane)
        if name == "t" or (name == "transpose" and _are_last_two((given["dim0"], given["dim1"]), len(shape))):
            return self.bounds(operand, plane._replace(is_transposed=not plane.is_transposed))
        if name in ("tril", "triu"):
            return _of_triangle(self.bounds(operand, plane), plane, name, self._plain(given["diagonal"]))
        if name in _ELEMENTWISE or has_tag(node, torch.Tag.pointwise):
            return self._of_elementwise(node, plane)
        return None

    def _of_part(self, node: Node, plane: _Plane) -> Bounds | None:
        """The bounds of a whole table hold for its top left corner, so one reading of a buffer serves all lengths."""
        given, whole = arguments(node), operands(node)[0]
        shape = self._shape(whole)
        if given["dim"] % len(shape) < len(shape) - 2:
            return self.bounds(whole, plane)
        if op_name(node) == "select" or self._plain(given["start"]) not in (0, None) or given["step"] != 1:
            return None
        queries, keys = (shape[-1], shape[-2]) if plane.is_transposed else shape[-2:]
        low, high = self.bounds(whole, plane._replace(queries=queries, keys=keys))
        return Bounds(low[: plane.queries], high[: plane.queries])

    def _of_elementwise(self, node: Node, plane: _Plane) -> Bounds:
        inputs = operands(node)
        bounds = [self.bounds(operand, plane) for operand in inputs]

        def call(*values: Tensor) -> Tensor:
            tensors = dict(zip(inputs, values, strict=True))
            for operand in inputs:
                if not tensor_type(operand).shape:  # a tensor without axes has less say in the result's dtype
                    tensors[operand] = tensors[operand][0, 0]
            args, kwargs = map_aggregate(
                (node.args, node.kwargs),
                lambda value: tensors[value] if isinstance(value, Node) else self._plain(value),
            )
            assert callable(node.target)
            return node.target(*args, **kwargs)

        if _is_monotonic(node):
            return _at_corners(call, bounds)
        result = call(*(low for low, _ in bounds))
        varies = torch.stack([low != high for low, high in bounds]).any(0)
        if result.dtype == torch.bool:
            return Bounds(result & ~varies, result | varies)
        if varies.any():
            raise UnboundedError
        return Bounds(result, result)

    def _values(self, node: Node, plane: _Plane) -> Tensor:
        if op := ctx_op(node):
            return self._read(op, ctx_key(node)).detach().cpu()
        nodes = ancestors([node])
        most = max(MOST_ELEMENTS, 4 * self._sizes[ROWS] * max(plane.queries, plane.keys))
        for made in nodes:
            is_large = any(concrete(result.numel, self._sizes) > most for result in result_types(made))
            if is_large and not ctx_op(made) and not is_view(made):
                raise UnboundedError
        return interpret(nodes, self._read, self._sizes, [node])[0]

    def _shape(self, node: Node) -> list[int]:
        return [concrete(size, self._sizes) for result in result_types(node)[:1] for size in result.shape]

    def _plain(self, argument: Any) -> Any:
        return torch.device("cpu") if isinstance(argument, torch.device) else concrete(argument, self._sizes)


def _are_last_two(axes: Sequence[int], rank: int) -> bool:
    return {axis % rank for axis in axes} == {rank - 2, rank - 1}


def _is_monotonic(node: Node) -> bool:
    dtype = tensor_type(node).dtype
    if all(tensor_type(operand).dtype == torch.bool for operand in operands(node)):
        return True
    if op_name(node) == "_to_copy":
        return dtype.is_floating_point
    may_wrap_around = dtype in (torch.uint8, torch.int8, torch.int16)
    return op_name(node) in _MONOTONIC and not may_wrap_around


def _at_corners(function: Callable[..., Tensor], inputs: Sequence[Bounds]) -> Bounds:
    """A monotonic function is least and greatest where each of its inputs is."""
    choices = [[low] if torch.equal(low, high) else [low, high] for low, high in inputs]
    results = torch.stack([function(*corner) for corner in itertools.product(*choices)])
    return Bounds(results.amin(0), results.amax(0))


def _key_ranges(plane: _Plane) -> Bounds:
    """The first and the last key of each query's past and future."""
    queries, last = torch.arange(plane.queries), plane.keys - 1
    firsts = torch.stack([torch.zeros_like(queries), (queries + 1).clamp(max=last)], 1)
    return Bounds(firsts, torch.stack([queries.clamp(max=last), torch.full_like(queries, last)], 1))


def _of_triangle(whole: Bounds, plane: _Plane, name: str, diagonal: int) -> Bounds:
    def cut(values: Tensor, keys: Tensor) -> Tensor:
        offsets = keys - torch.arange(plane.queries)[:, None]
        if plane.is_transposed:
            offsets = -offsets
        return values.masked_fill(offsets > diagonal if name == "tril" else offsets < diagonal, 0)

    return _at_corners(cut, [whole, _key_ranges(plane)])


def _of_values(values: Tensor, plane: _Plane) -> Bounds:
    values = values[(None,) * 3]
    if plane.is_transposed:
        values = values.mT
    if values.shape[-2] == 1:
        return _of_keys(values.flatten(0, -2).expand(-1, plane.keys), plane)
    if values.shape[-1] == 1:
        rows = values.flatten(0, -3)
        return Bounds(rows.amin(0).expand(-1, 2), rows.amax(0).expand(-1, 2))
    return _of_table(values, plane)


def _of_keys(rows: Tensor, plane: _Plane) -> Bounds:
    """Of values that are the same for each query."""
    firsts, lasts = _key_ranges(plane)

    def running(values: Tensor, accumulate: Callable[..., Any]) -> Tensor:
        from_start, to_end = accumulate(values, 0).values, accumulate(values.flip(0), 0).values.flip(0)
        return torch.stack([from_start[lasts[:, PAST]], to_end[firsts[:, FUTURE]]], 1)

    return Bounds(running(rows.amin(0), torch.cummin), running(rows.amax(0), torch.cummax))


def _of_table(table: Tensor, plane: _Plane) -> Bounds:
    """Of a mask that exists already, a few queries at a time."""
    firsts, lasts = _key_ranges(plane)
    keys, others = torch.arange(plane.keys), [*range(table.ndim - 2), -1]
    step = max(1, MOST_ELEMENTS // (math.prod(table.shape[:-2]) * plane.keys))
    low, high = (table.new_empty(plane.queries, 2) for _ in range(2))
    for start in range(0, plane.queries, step):
        some = slice(start, start + step)
        block = table[..., some, :]
        past = torch.where(keys <= lasts[some, PAST, None], block, block[..., :1])
        future = torch.where(keys >= firsts[some, FUTURE, None], block, block[..., -1:])
        for side, values in ((PAST, past), (FUTURE, future)):
            low[some, side], high[some, side] = values.amin(others), values.amax(others)
    return Bounds(low, high)
