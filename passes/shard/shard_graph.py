"""A copy of a joint graph in which values are being replaced by their pieces.

A value that has been split lives on as the `cat` of its pieces. A reader that can work piece by piece looks through
that node, and any other reads it; so the graph is right at every moment, and what nobody reads whole is never made.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple

import sympy
import torch
from torch.fx import Node

from pipecompile.ir.ctx import Op
from pipecompile.ir.graph import (
    Info,
    Joint,
    Phase,
    TensorType,
    amend,
    ancestors,
    body,
    call_ctx,
    context,
    ctx_op,
    info,
    operands,
    tensor_type,
)
from pipecompile.ir.interpreter import copied
from pipecompile.ir.operators import is_getitem, is_view, remove_dead_nodes, storage_of
from pipecompile.passes.analysis.units import floating_nodes

aten = torch.ops.aten

Bounds = tuple[int, ...]
Place = tuple[int, float]
"""A position of the graph as it was, and the index of a piece. All the pieces come before what is WHOLE there."""
WHOLE = math.inf


class Parts(NamedTuple):
    axis: int
    bounds: Bounds
    nodes: Sequence[Node]
    is_stored: bool
    """A parameter or its gradient, or a view or a cast of one."""


class Site(NamedTuple):
    """Where the work of some positions is done instead, piece by piece."""

    position: int
    bounds: Bounds


class ShardGraph:
    def __init__(self, joint: Joint) -> None:
        self.joint = replace(joint, graph=copied(body(joint.graph)))
        self.sites: dict[int, Site] = {}
        self.parts: dict[Node, Parts] = {}
        """By the node that joins them."""
        self.places: dict[Node, Place] = {}
        self._slices: dict[tuple[Node, int, range], Node] = {}

    def place(self, node: Node, shard: float = WHOLE) -> Place:
        if node in self.places:
            return self.places[node]
        position = info(node).position
        if position in self.sites and (shard != WHOLE or info(node).phase.is_backward):
            return self.sites[position].position, shard
        return position, WHOLE

    def writer(self, node: Node, shard: float = WHOLE) -> Writer:
        """For nodes that do the work of `node`, or one piece of it."""
        return Writer(self, info(node), self.place(node, shard))

    def parts_of(self, node: Node, axis: int, bounds: Bounds) -> Parts | None:
        parts = self.parts.get(node)
        return parts if parts is not None and (parts.axis, parts.bounds) == (axis, bounds) else None

    def is_stored(self, node: Node) -> bool:
        return node in self.parts and self.parts[node].is_stored

    def part(self, node: Node, axis: int, bounds: Bounds, shard: int, reader: Writer) -> Node:
        """A value that is whole is sliced where it is made, so that only the slice travels."""
        if parts := self.parts_of(node, axis, bounds):
            return parts.nodes[shard]
        rows, whole = range(*bounds[shard : shard + 2]), tensor_type(node)
        result = replace(whole, shape=with_size(whole.shape, axis, len(rows)))
        if self.is_stored(node) or info(node).phase is Phase.PREPARE:
            return reader.add(aten.slice.Tensor, (node, axis, rows.start, rows.stop), result)
        if (node, axis, rows) not in self._slices:
            made = self.writer(node).add(aten.slice.Tensor, (node, axis, rows.start, rows.stop), result)
            self._slices[node, axis, rows] = made
        return self._slices[node, axis, rows]

    def whole(self, node: Node, reader: Writer) -> Node:
        """A view that the backward pass takes of an activation is taken again by each piece, which has that already."""
        is_backward = info(node).phase.is_backward
        if not (is_backward and is_view(node)) or is_getitem(node) or info(storage_of(node)).phase.is_backward:
            return node
        return reader.copy(node, lambda operand: self.whole(operand, reader), info(node).type)

    def join(self, node: Node, parts: Parts) -> None:
        """Let the readers of `node` read these."""
        joined = self.writer(node).add(aten.cat.default, (list(parts.nodes), parts.axis), tensor_type(node).dense())
        self.parts[joined] = parts
        node.replace_all_uses_with(joined)

    def narrowed(self, whole: TensorType, axis: int, size: int) -> TensorType:
        """A piece of its own, with its axes in the same order in memory."""
        shape = with_size(whole.shape, axis, size)
        strides, step = list(whole.strides), sympy.S.One
        for at in reversed(whole.order(self.joint.sizes)):
            if strides[at] != 0:
                strides[at], step = step, step * shape[at]
        return replace(whole, shape=shape, strides=tuple(strides))

    def finished(self) -> Joint:
        """Give each piece a position of its own, and put the nodes in the order of their positions."""
        graph = self.joint.graph
        self._reorder(body(graph))
        remove_dead_nodes(graph)
        self._join_weights_where_read()
        self._reorder(body(graph))
        places = self._settled_places()
        positions = {place: position for position, place in enumerate(sorted(set(places.values())))}
        for node, place in places.items():
            amend(node, position=positions[place])

        def turn(node: Node) -> tuple[bool, int]:
            is_backward = info(node).phase.is_backward
            return is_backward, -info(node).position if is_backward else info(node).position

        self._reorder(sorted(body(graph), key=turn))
        return self.joint

    def _reorder(self, nodes: Iterable[Node]) -> None:
        last = context(self.joint.graph)
        for node in ancestors(nodes):
            if last.next is not node:
                last.append(node)
            last = node

    def _join_weights_where_read(self) -> None:
        """Or a whole weight would be sent from the first stage, and held until the backward pass."""
        for joined in filter(self.is_stored, body(self.joint.graph)):
            for user in list(joined.users):
                user.replace_input_with(joined, self.writer(user).copy(joined, lambda part: part, info(joined).type))
            self.joint.graph.erase_node(joined)

    def _settled_places(self) -> dict[Node, Place]:
        """Activations must flow to later places and gradients to earlier ones, whatever was left whole in between."""
        nodes, floating = body(self.joint.graph), floating_nodes(self.joint)
        places = {node: self.place(node) for node in nodes}
        casts = {node for parts in self.parts.values() if parts.is_stored for node in parts.nodes} - floating
        for node in reversed(nodes):
            if node in casts and not info(node).phase.is_backward:
                readers = [user for user in node.users if not info(user).phase.is_backward] or list(node.users)
                places[node] = min(places[reader] for reader in readers)
        for node in nodes:
            is_backward = info(node).phase.is_backward
            read = (each for each in operands(node) if each not in floating)
            same_way = [places[each] for each in read if info(each).phase.is_backward == is_backward]
            places[node] = (min if is_backward else max)([places[node], *same_way])
        return places


@dataclass(frozen=True)
class Writer:
    """Adds nodes at one place, with one origin and phase."""

    shards: ShardGraph
    like: Info
    place: Place

    def add(self, target: Any, args: tuple[Any, ...], type: Any, **kwargs: Any) -> Node:
        graph = self.shards.joint.graph
        if isinstance(target, Op):
            node = call_ctx(graph, target, *args, **kwargs)
        else:
            node = graph.call_function(target, args, kwargs)
        node.meta["info"], self.shards.places[node] = replace(self.like, type=type), self.place
        return node

    def copy(self, node: Node, operand_for: Callable[[Node], Node], type: Any) -> Node:
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), operand_for)
        assert isinstance(args, tuple) and isinstance(kwargs, dict)
        return self.add(ctx_op(node) or node.target, args, type, **kwargs)

    def __call__(self, target: Any, *args: Any, gives: torch.dtype | None = None) -> Node:
        """An elementwise operator. By default it gives the widest of its operands' dtypes."""
        types = [tensor_type(arg) for arg in args if isinstance(arg, Node)]
        rank = max(len(each.shape) for each in types)
        columns = zip(*((sympy.S.One,) * (rank - len(each.shape)) + each.shape for each in types), strict=True)
        shape = tuple(next((size for size in sizes if size != 1), sympy.S.One) for sizes in columns)
        dtype = gives or max((each.dtype for each in types), key=lambda it: (it.is_floating_point, it.itemsize))
        model = next((each for each in types if each.shape == shape and 0 not in each.strides), types[0].dense(shape))
        return self.add(target, args, replace(model, dtype=dtype))

    def test(self, target: Any, *args: Any) -> Node:
        return self(target, *args, gives=torch.bool)

    def cast(self, value: Node, dtype: torch.dtype) -> Node:
        given = tensor_type(value)
        if given.dtype == dtype:
            return value
        return self.add(aten._to_copy.default, (value,), replace(given, dtype=dtype), dtype=dtype)

    def reshape(self, value: Node, shape: Sequence[sympy.Expr]) -> Node:
        given = tensor_type(value)
        if given.shape == tuple(shape):
            return value
        return self.add(aten.reshape.default, (value, plain(shape)), given.dense(shape))

    def reduce(self, target: Any, value: Node, axis: int) -> Node:
        given = tensor_type(value)
        return self.add(target, (value, [axis], True), given.dense(with_size(given.shape, axis, 1)))

    def within(self, indices: Node, rows: range) -> tuple[Node, Node]:
        """The indices as those of a piece, with the others moved to its nearest end; and which are the others."""
        shifted = self(aten.sub.Tensor, indices, rows.start) if rows.start else indices
        local = self(aten.clamp.default, shifted, 0, len(rows) - 1)
        return local, self.test(aten.ne.Tensor, local, shifted)


def runs(bounds: Bounds) -> list[range]:
    return [range(*ends) for ends in pairwise(bounds)]


def with_size(shape: Sequence[sympy.Expr], axis: int, size: int) -> tuple[sympy.Expr, ...]:
    return (*shape[:axis], sympy.Integer(size), *shape[axis + 1 :])


def plain(shape: Sequence[sympy.Expr]) -> list[Any]:
    return [int(size) if size.is_Integer else size for size in shape]


def wide(dtype: torch.dtype) -> torch.dtype:
    """In which to add up pieces, so that they round no more often than one kernel would."""
    return torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype
