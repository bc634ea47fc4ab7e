"""Describe an attention mask exactly without building it, by running its graph on the tables of `mask_tables.py`."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_aggregate

from pipecompile.capture.answers import Reader
from pipecompile.capture.mask_tables import (
    LARGEST_INTEGER,
    Layers,
    MaskShape,
    NoStructureError,
    Predicates,
    Regions,
    Sum,
    constant_table,
    layers_of,
)
from pipecompile.errors import PipeCompileError, RankError
from pipecompile.ir.ctx import Op
from pipecompile.ir.graph import ancestors, ctx_op, operands, result_types, tensor_type
from pipecompile.ir.interpreter import interpret
from pipecompile.ir.operators import arguments, has_tag, is_view, op_name
from pipecompile.ir.sizes import Sizes, concrete

MOST_ELEMENTS = 2**24
"""What no rule covers is computed on the host, unless it needs a larger tensor than this."""
_EXACT_DTYPES = (torch.int32, torch.int64, torch.float32, torch.float64)
"""These hold the sum of two integers below LARGEST_INTEGER exactly."""

_COMPARISONS = frozenset({"lt", "le", "gt", "ge", "eq", "ne"})
_ELEMENTWISE = frozenset({"_to_copy", "where", "masked_fill", "rsub", "__and__", "__or__"})
"""Besides those that PyTorch tags as pointwise."""
_RESHAPING = frozenset(
    {"view", "_unsafe_view", "reshape", "clone", "alias", "detach", "lift_fresh", "unsqueeze", "squeeze"}
)


def mask_regions(
    mask: Node,
    extent: MaskShape,
    classify: Callable[[Tensor], Tensor],
    read: Reader,
    sizes: Sizes,
    stored: dict[Any, Any],
) -> Regions | None:
    """The regions of a mask [rows, heads, queries, keys], or None if its heads differ or it has no such structure.

    `classify` gives the kind of each value, as a small natural number. `stored` keeps what is found out about buffers
    and constants, and the caller empties it when one of those changes.
    """
    if 0 in extent:
        return None
    walk, axes = _Walk(extent, read, sizes, stored), _Axes(-4, -2, -1)
    try:
        with suppress(NoStructureError), torch.autocast("cpu", enabled=False):
            return walk.predicates.regions(classify(walk.table(mask, axes)))
        predicates, kinds = Predicates(extent), classify(walk.values(mask, axes))
        return predicates.regions(predicates.table_of(layers_of(kinds)))
    except RankError:
        raise
    except (NoStructureError, _HeadsDifferError, RuntimeError, IndexError, PipeCompileError):
        return None  # the graph then makes the mask as the model does, and reports any error in that


class _HeadsDifferError(Exception):
    """As with ALiBi. Computing the whole mask would hardly ever show anything else."""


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


class _Walk:
    """Follows a mask back through the operators that make it, for one batch."""

    def __init__(self, extent: MaskShape, read: Reader, sizes: Sizes, stored: dict[Any, Any]) -> None:
        self._extent, self._read, self._sizes, self._stored = extent, read, sizes, stored
        self._tables: dict[tuple[Node, _Axes], Tensor] = {}
        self.predicates = Predicates(extent)

    def table(self, node: Node, axes: _Axes) -> Tensor:
        axes = axes.within(self._shape(node))
        if (node, axes) not in self._tables:
            found = None if axes.is_vector or ctx_op(node) else self._by_rule(node, axes)
            self._tables[node, axes] = self.predicates.table_of(self._layers(node, axes)) if found is None else found
        return self._tables[node, axes]

    def _layers(self, node: Node, axes: _Axes) -> Layers:
        if ctx_op(node) not in (Op.BUFFER, Op.CONSTANT):
            return layers_of(self.values(node, axes))
        if (node, axes) not in self._stored:  # of the whole table, so that one reading serves all lengths
            try:
                self._stored[node, axes] = layers_of(self._whole_values(node, axes))
            except (NoStructureError, _HeadsDifferError) as error:
                self._stored[node, axes] = type(error)
        if not isinstance(found := self._stored[node, axes], Layers):
            raise found
        return found

    def _by_rule(self, node: Node, axes: _Axes) -> Tensor | None:
        name = op_name(node)
        if name == "full":
            value = self._plain(arguments(node)["fill_value"])
            return constant_table(torch.full((), value, dtype=tensor_type(node).dtype))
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
        keys_ahead = Sum(-np.arange(self._extent.queries)[None], np.arange(self._extent.keys)[None])
        offset = keys_ahead if axes.key == -1 else keys_ahead.negated()
        diagonal = self._plain(arguments(node)["diagonal"])
        if op_name(node) == "tril":
            is_kept = self.predicates.is_negative(offset.shifted(-diagonal - 1))
        else:
            is_kept = ~self.predicates.is_negative(offset.shifted(-diagonal))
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
            is_equal = self.predicates.is_zero(first.plus(second, -1))
            return is_equal if name == "eq" else ~is_equal
        if name in ("le", "gt"):
            second = second.shifted(1)
        is_less = self.predicates.is_negative(first.plus(second, -1))
        if is_distance:
            is_less = is_less & self.predicates.is_negative(first.negated().plus(second, -1))
        return is_less if name in ("lt", "le") else ~is_less

    def _sum(self, value: Any, axes: _Axes) -> Sum | None:
        """None unless the value is such a sum, in a dtype that holds it exactly."""
        if not isinstance(value, Node):
            number = self._plain(value)
            is_exact = isinstance(number, (int, float)) and abs(number) < LARGEST_INTEGER and number == int(number)
            return Sum(np.full((1, 1), int(number)), np.zeros((1, 1), np.int64)) if is_exact else None
        if tensor_type(value).dtype not in _EXACT_DTYPES:
            return None
        found = self._sum_by_rule(value, axes.within(self._shape(value)))
        if found is None or any(part.min() <= -LARGEST_INTEGER or part.max() >= LARGEST_INTEGER for part in found):
            return None
        return found

    def _sum_by_rule(self, node: Node, axes: _Axes) -> Sum | None:
        if axes.is_vector:
            vector, zero = self.values(node, axes).flatten(1), np.zeros((1, 1), np.int64)
            if vector.is_floating_point() and not (vector == vector.long()).all():
                return None
            return Sum(vector.long().numpy(), zero) if axes.key is None else Sum(zero, vector.long().numpy())
        if ctx_op(node):
            return None
        if (earlier := self._operand_axes(node, axes)) is not None:
            return self._sum(operands(node)[0], earlier)
        if op_name(node) == "_to_copy":
            return self._sum(operands(node)[0], axes)
        if op_name(node) in ("add", "sub") and arguments(node)["alpha"] == 1:
            first, second = (self._sum(term, axes) for term in node.args[:2])
            if first is not None and second is not None:
                return first.plus(second, 1 if op_name(node) == "add" else -1)
        return None

    def values(self, node: Node, axes: _Axes) -> Tensor:
        """Compute a node, as [rows, queries, keys]. An axis along which it is broadcast has size 1."""
        rows, queries, keys = self._extent
        return self._whole_values(node, axes)[:rows, :queries, :keys]

    def _whole_values(self, node: Node, axes: _Axes) -> Tensor:
        nodes = ancestors([node])
        for made in nodes:
            is_large = any(concrete(result.numel, self._sizes) > MOST_ELEMENTS for result in result_types(made))
            if is_large and not ctx_op(made) and not is_view(made):
                raise NoStructureError
        values = interpret(nodes, self._read, self._sizes, [node])[0].detach()
        axes = axes.within(list(values.shape))
        for axis in range(-values.ndim, 0):
            if values.shape[axis] > 1 and (axis not in axes or values.stride(axis) == 0):
                first = values.narrow(axis, 0, 1)
                if values.stride(axis) != 0 and not (values == first).all():
                    raise _HeadsDifferError
                values = first
        shape = [1 if axis is None else values.shape[axis] for axis in axes]
        kept = [axis for axis in axes if axis is not None]
        return values.movedim(kept, list(range(len(kept)))).reshape(shape)

    def _shape(self, node: Node) -> list[int]:
        return [concrete(size, self._sizes) for result in result_types(node)[:1] for size in result.shape]

    def _plain(self, argument: Any) -> Any:
        return torch.device("cpu") if isinstance(argument, torch.device) else concrete(argument, self._sizes)
