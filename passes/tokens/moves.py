"""Write the nodes that move tokens: between the padded batch and the tokens, and between all tokens and the counted."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import sympy
import torch
from torch.fx import Graph, Node

from pipecompile.ir.ctx import Op
from pipecompile.ir.graph import Info, Origin, Phase, TensorType, call_ctx, tensor_type
from pipecompile.ir.sizes import ROWS, Sizes, as_argument
from pipecompile.ir.tokens import COUNTED, IS_COUNTED, PADDED_ROWS, TOKEN_POSITIONS, TOKEN_ROWS
from pipecompile.passes.tokens.extents import Extent

aten = torch.ops.aten


class TokenMoves:
    """Appends to a graph. `tokens` is `b` for all of a micro-batch's tokens, and `n` for its counted ones."""

    def __init__(self, graph: Graph, device: torch.device, sizes: Sizes) -> None:
        """`sizes` only have to show the order of a tensor's axes in memory."""
        self._graph, self._sizes = graph, sizes
        self._indices = TensorType((ROWS,), (sympy.S.One,), torch.long, device)
        self._shared = Info(None, Origin(), Phase.F, 0)
        self.input, self._counted = cache(self._new_input), cache(self._new_counted)
        self._coordinate, self._places = cache(self._new_coordinate), cache(self._new_places)

    def add(self, like: Info, target: Any, args: tuple[Any, ...], type: Any, **kwargs: Any) -> Node:
        node = self._graph.call_function(target, args, kwargs)
        node.meta["info"] = replace(like, type=type, by_autograd=False, draw=None)
        return node

    def gather(self, like: Info, padded: Node, extent: Extent, offset: int, tokens: sympy.Symbol) -> Node:
        """[rows, s, 8] becomes [1, b, 8]. `like` has the result's shape."""
        assert isinstance(like.type, TensorType)
        table = self._permuted(like, padded, _rows_beside_positions(extent, len(like.type.shape)))
        before, after = _sizes_around(like.type, extent, tokens)
        table = self._reshaped(like, table, [*before, _places_in(extent), *after])
        places = self._places(extent, offset, tokens)
        picked = like.type.dense([*before, tokens, *after])
        picked = replace(picked, device=tensor_type(padded).device)
        places = self._on_device_of(table, places)
        return self._reshaped(
            like, self.add(like, aten.index_select.default, (table, len(before), places), picked), like.type.shape
        )

    def put_back(self, like: Info, value: Node, extent: Extent, offset: int, tokens: sympy.Symbol) -> Node:
        """The reverse, with zeros at all other places. The micro-batches' results add up to the batch's."""
        assert isinstance(like.type, TensorType)
        before, after = _sizes_around(tensor_type(value), extent, tokens)
        source = self._reshaped(like, value, [*before, tokens, *after])
        zeros = self._zeros(like, like.type.dense([*before, _places_in(extent), *after]))
        places = self._on_device_of(source, self._places(extent, offset, tokens))
        table = self.add(like, aten.index_add.default, (zeros, len(before), places, source), tensor_type(zeros))
        order = _rows_beside_positions(extent, len(like.type.shape))
        return self._permuted(
            like, self._reshaped(like, table, [like.type.shape[dim] for dim in order]), _inverse(order)
        )

    def narrow(self, like: Info, value: Node, dim: int) -> Node:
        """[1, b, 8] becomes [1, n, 8], with its axes in the same order in memory."""
        order = tensor_type(value).order(self._sizes)
        source, dim = self._permuted(like, value, order), order.index(dim)
        result = _with_length(tensor_type(source), dim, COUNTED)
        picked = self.add(like, aten.index_select.default, (source, dim, self._counted()), result)
        return self._permuted(like, picked, _inverse(order))

    def widen(self, like: Info, value: Node, dim: int) -> Node:
        """The reverse, with zeros for the tokens that do not count."""
        order = tensor_type(value).order(self._sizes)
        source, dim = self._permuted(like, value, order), order.index(dim)
        zeros = self._zeros(like, _with_length(tensor_type(source), dim, ROWS))
        filled = self.add(like, aten.index_copy.default, (zeros, dim, self._counted(), source), tensor_type(zeros))
        return self._permuted(like, filled, _inverse(order))

    def _new_input(self, name: str, type: TensorType) -> Node:
        node = call_ctx(self._graph, Op.INPUT, name)
        node.meta["info"] = replace(self._shared, type=type)
        return node

    def _new_counted(self) -> Node:
        """The counted tokens' indices in the micro-batch. Their number is given, so that no GPU is waited for."""
        mask = self.input(IS_COUNTED, self._indices.dense(dtype=torch.bool))
        found = self._indices.dense([COUNTED, sympy.S.One])
        return self._reshaped(
            self._shared, self.add(self._shared, aten.nonzero_static.default, (mask,), found, size=COUNTED), [COUNTED]
        )

    def _new_coordinate(self, name: str, tokens: sympy.Symbol) -> Node:
        given = self.input(name, self._indices)
        return given if tokens == ROWS else self.narrow(self._shared, given, 0)

    def _new_places(self, extent: Extent, offset: int, tokens: sympy.Symbol) -> Node:
        """Each token's index in a value whose rows and positions have been flattened."""
        places = self._coordinate(TOKEN_POSITIONS, tokens)
        type = tensor_type(places)
        if offset:
            places = self.add(self._shared, aten.sub.Tensor, (places, offset), type)
        if extent.row_dim is None:
            return places
        starts = self.add(self._shared, aten.mul.Tensor, (self._coordinate(TOKEN_ROWS, tokens), extent.length), type)
        return self.add(self._shared, aten.add.Tensor, (starts, places), type)

    def _on_device_of(self, table: Node, places: Node) -> Node:
        device, type = tensor_type(table).device, tensor_type(places)
        if device == type.device:
            return places
        return self.add(self._shared, aten._to_copy.default, (places,), replace(type, device=device), device=device)

    def _zeros(self, like: Info, type: TensorType) -> Node:
        shape = as_argument(type.shape)
        return self.add(like, aten.full.default, (shape, 0), type, dtype=type.dtype, device=type.device)

    def _reshaped(self, like: Info, value: Node, shape: Sequence[sympy.Expr]) -> Node:
        if tuple(shape) == tensor_type(value).shape:
            return value
        return self.add(like, aten.reshape.default, (value, as_argument(shape)), tensor_type(value).dense(shape))

    def _permuted(self, like: Info, value: Node, order: Sequence[int]) -> Node:
        if list(order) == sorted(order):
            return value
        old = tensor_type(value)
        shape, strides = (tuple(sizes[dim] for dim in order) for sizes in (old.shape, old.strides))
        return self.add(like, aten.permute.default, (value, list(order)), replace(old, shape=shape, strides=strides))


def _places_in(extent: Extent) -> sympy.Expr:
    return extent.length if extent.row_dim is None else PADDED_ROWS * extent.length


def _sizes_around(type: TensorType, extent: Extent, tokens: sympy.Symbol) -> tuple[list[sympy.Expr], list[sympy.Expr]]:
    """The sizes before and after the tokens' axis, but for those that are 1."""
    before, after = type.shape[: extent.dim], (type.shape[extent.dim] / tokens, *type.shape[extent.dim + 1 :])
    return [size for size in before if size != 1], [size for size in after if size != 1]


def _rows_beside_positions(extent: Extent, rank: int) -> list[int]:
    order = list(range(rank))
    if extent.row_dim is not None and extent.row_dim != extent.dim:
        order.remove(extent.row_dim)
        order.insert(order.index(extent.dim), extent.row_dim)
    return order


def _with_length(type: TensorType, dim: int, length: sympy.Symbol) -> TensorType:
    return type.dense([*type.shape[:dim], length, *type.shape[dim + 1 :]])


def _inverse(order: Sequence[int]) -> list[int]:
    return [list(order).index(dim) for dim in range(len(order))]
