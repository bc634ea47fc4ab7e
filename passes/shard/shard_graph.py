"""A copy of a joint graph in which values are being replaced by their shards.

A value that has been sharded lives on as the `cat` of its shards. A reader that can run shard by shard looks through
that node, and any other reads it. So the graph is right at every moment, and what nobody reads whole is never made.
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
    OutputShard,
    Phase,
    TensorType,
    amend,
    ancestors,
    body,
    call_ctx,
    context,
    ctx_key,
    ctx_op,
    info,
    operands,
    tensor_type,
)
from pipecompile.ir.interpreter import copied
from pipecompile.ir.operators import is_getitem, is_view, remove_dead_nodes, storage_of
from pipecompile.ir.sizes import as_argument
from pipecompile.passes.analysis.units import floating_nodes

aten = torch.ops.aten

Bounds = tuple[int, ...]
"""Where the shards of a dimension begin and end: from 0 to its size."""
Slot = tuple[int, float]
"""A position of the graph as it was, and the index of a shard. Each slot becomes a position of the new graph."""
WHOLE = math.inf
"""In place of a shard's index. What is done whole at a position comes after all the shards there."""


class ShardedValue(NamedTuple):
    dim: int
    bounds: Bounds
    shards: Sequence[Node]
    is_stored: bool = False
    """A parameter or its gradient, or a view or a cast of one."""


class Site(NamedTuple):
    """The position at which a layer's shards run. The work of the layer's other positions moves there too."""

    position: int
    bounds: Bounds


class ShardGraph:
    def __init__(self, joint: Joint) -> None:
        self.joint = replace(joint, graph=copied(body(joint.graph)))
        self.sites: dict[int, Site] = {}
        """By each position of a sharded layer."""
        self.values: dict[Node, ShardedValue] = {}
        """By the node that joins the shards."""
        self.slots: dict[Node, Slot] = {}
        """Of the new nodes."""
        self._slices: dict[tuple[Node, int, range], Node] = {}

    def slot(self, node: Node, index: float = WHOLE) -> Slot:
        if node in self.slots:
            return self.slots[node]
        position = info(node).position
        if position in self.sites and (index != WHOLE or info(node).phase.is_backward):
            return self.sites[position].position, index
        return position, WHOLE

    def writer(self, node: Node, index: float = WHOLE) -> NodeWriter:
        """For nodes that do the work of `node`, or of one shard of it."""
        return NodeWriter(self, info(node), self.slot(node, index))

    def shards_along(self, node: Node, dim: int, bounds: Bounds) -> Sequence[Node]:
        """Empty unless the value is sharded in just this way."""
        value = self.values.get(node)
        return value.shards if value is not None and (value.dim, value.bounds) == (dim, bounds) else ()

    def is_stored(self, node: Node) -> bool:
        return node in self.values and self.values[node].is_stored

    def shard(self, node: Node, dim: int, bounds: Bounds, index: int, reader: NodeWriter) -> Node:
        """One shard of a value. A value that is whole is sliced where it is made, so that only the slice travels."""
        if shards := self.shards_along(node, dim, bounds):
            return shards[index]
        entries, whole = range(bounds[index], bounds[index + 1]), tensor_type(node)
        args = node, dim, entries.start, entries.stop
        result = replace(whole, shape=with_size(whole.shape, dim, len(entries)))
        if self.is_stored(node) or info(node).phase is Phase.PREPARE:
            return reader.call(aten.slice.Tensor, args, result)
        if (node, dim, entries) not in self._slices:
            self._slices[node, dim, entries] = self.writer(node).call(aten.slice.Tensor, args, result)
        return self._slices[node, dim, entries]

    def whole(self, node: Node, reader: NodeWriter) -> Node:
        """All of a value. If it is a backward pass's view of an activation, each shard takes that view for itself."""
        is_backward_view = info(node).phase.is_backward and is_view(node) and not is_getitem(node)
        if not is_backward_view or info(storage_of(node)).phase.is_backward:
            return node
        return reader.copy(node, lambda operand: self.whole(operand, reader), info(node).type)

    def join(self, node: Node, value: ShardedValue) -> None:
        """Let the readers of `node` read the concatenation of these shards."""
        joined = self.writer(node).call(aten.cat.default, (list(value.shards), value.dim), tensor_type(node).dense())
        self.values[joined] = value
        node.replace_all_uses_with(joined)

    def shard_type(self, whole: TensorType, dim: int, size: int) -> TensorType:
        """That of a shard with memory of its own, in which its dimensions have the same order as the whole's."""
        shape = with_size(whole.shape, dim, size)
        strides, step = list(whole.strides), sympy.S.One
        for at in reversed(whole.order(self.joint.sizes)):
            if strides[at] != 0:
                strides[at], step = step, step * shape[at]
        return replace(whole, shape=shape, strides=tuple(strides))

    def finished(self) -> Joint:
        """Give each slot a position of its own, and put the nodes in the order of their positions."""
        graph = self.joint.graph
        if self.joint.trains:
            self._output_shards()
        self._reorder(body(graph))
        remove_dead_nodes(graph)
        self._join_weights_where_read()
        self._reorder(body(graph))
        slots = self._settled_slots()
        positions = {slot: position for position, slot in enumerate(sorted(set(slots.values())))}
        for node, slot in slots.items():
            amend(node, position=positions[slot])

        def turn(node: Node) -> tuple[bool, int]:
            is_backward = info(node).phase.is_backward
            return is_backward, -info(node).position if is_backward else info(node).position

        self._reorder(sorted(body(graph), key=turn))
        return self.joint

    def _output_shards(self) -> None:
        """Logits that only the caller may want are neither sent to one rank nor joined there."""
        for output in body(self.joint.graph):
            value = self.values.get(operands(output)[0]) if ctx_op(output) is Op.OUTPUT else None
            if value is not None and not value.is_stored:
                for part, shard in enumerate(value.shards):
                    key = tuple(OutputShard(ctx_key(output), value.dim, part))
                    self.writer(shard).call(Op.OUTPUT, (key, shard), None)
                self.joint.graph.erase_node(output)

    def _reorder(self, nodes: Iterable[Node]) -> None:
        """Put the nodes in this order, as far as their operands allow."""
        last = context(self.joint.graph)
        for node in ancestors(nodes):
            if last.next is not node:
                last.append(node)
            last = node

    def _join_weights_where_read(self) -> None:
        """Or a whole weight would be sent from the first stage, and held until the backward pass."""
        for joined in filter(self.is_stored, body(self.joint.graph)):
            for user in list(joined.users):
                user.replace_input_with(joined, self.writer(user).copy(joined, lambda shard: shard, info(joined).type))
            self.joint.graph.erase_node(joined)

    def _settled_slots(self) -> dict[Node, Slot]:
        """Activations must flow to later slots and gradients to earlier ones, whatever was left whole in between."""
        nodes, floating = body(self.joint.graph), floating_nodes(self.joint)
        slots = {node: self.slot(node) for node in nodes}

        # The cast of a weight's shard goes to its first reader.
        casts = {node for value in self.values.values() if value.is_stored for node in value.shards} - floating
        for node in reversed(nodes):
            if node in casts and not info(node).phase.is_backward:
                readers = [user for user in node.users if not info(user).phase.is_backward] or list(node.users)
                slots[node] = min(slots[reader] for reader in readers)

        for node in nodes:
            is_backward = info(node).phase.is_backward
            for operand in operands(node):
                if operand not in floating and info(operand).phase.is_backward == is_backward:
                    both = slots[node], slots[operand]
                    slots[node] = min(both) if is_backward else max(both)
        return slots


@dataclass(frozen=True)
class NodeWriter:
    """Adds nodes to one slot, with one origin and phase."""

    graph: ShardGraph
    like: Info
    slot: Slot

    def call(self, target: Any, args: tuple[Any, ...], type: Any, **kwargs: Any) -> Node:
        """An operator or an operation on `ctx`, whose result has this type."""
        graph = self.graph.joint.graph
        if isinstance(target, Op):
            node = call_ctx(graph, target, *args, **kwargs)
        else:
            node = graph.call_function(target, args, kwargs)
        node.meta["info"] = replace(self.like, type=type)
        self.graph.slots[node] = self.slot
        return node

    def copy(self, operator: Node, operand_for: Callable[[Node], Node], type: Any) -> Node:
        args, kwargs = torch.fx.map_arg((operator.args, operator.kwargs), operand_for)
        assert isinstance(args, tuple) and isinstance(kwargs, dict)
        return self.call(operator.target, args, type, **kwargs)

    def __call__(self, target: Any, *args: Any, gives: torch.dtype | None = None) -> Node:
        """A pointwise operator. By default it gives the widest of its operands' dtypes."""
        types = [tensor_type(arg) for arg in args if isinstance(arg, Node)]
        shape = _broadcast_shape([given.shape for given in types])
        widest = max((given.dtype for given in types), key=lambda dtype: (dtype.is_floating_point, dtype.itemsize))
        full_size = [given for given in types if given.shape == shape and 0 not in given.strides]
        layout = full_size[0] if full_size else types[0].dense(shape)
        return self.call(target, args, replace(layout, dtype=gives or widest))

    def test(self, target: Any, *args: Any) -> Node:
        """A pointwise operator that gives truth values."""
        return self(target, *args, gives=torch.bool)

    def cast(self, value: Node, dtype: torch.dtype) -> Node:
        given = tensor_type(value)
        if given.dtype == dtype:
            return value
        return self.call(aten._to_copy.default, (value,), replace(given, dtype=dtype), dtype=dtype)

    def reshape(self, value: Node, shape: Sequence[sympy.Expr]) -> Node:
        given = tensor_type(value)
        if given.shape == tuple(shape):
            return value
        return self.call(aten.reshape.default, (value, as_argument(shape)), given.dense(shape))

    def reduce(self, target: Any, value: Node, dim: int) -> Node:
        """The dimension is kept, with size 1."""
        given = tensor_type(value)
        return self.call(target, (value, [dim], True), given.dense(with_size(given.shape, dim, 1)))

    def local_indices(self, indices: Node, entries: range) -> tuple[Node, Node]:
        """The indices as those into a shard with these entries, clamped to it; and which of them lie outside it."""
        shifted = self(aten.sub.Tensor, indices, entries.start) if entries.start else indices
        local = self(aten.clamp.default, shifted, 0, len(entries) - 1)
        return local, self.test(aten.ne.Tensor, local, shifted)


def _broadcast_shape(shapes: Sequence[Sequence[sympy.Expr]]) -> tuple[sympy.Expr, ...]:
    result = [sympy.S.One] * max(map(len, shapes))
    for shape in reversed(shapes):
        for dim, size in enumerate(shape, start=len(result) - len(shape)):
            if size != 1:
                result[dim] = size
    return tuple(result)


def ranges_of(bounds: Bounds) -> list[range]:
    return [range(start, stop) for start, stop in pairwise(bounds)]


def with_size(shape: Sequence[sympy.Expr], dim: int, size: int) -> tuple[sympy.Expr, ...]:
    return (*shape[:dim], sympy.Integer(size), *shape[dim + 1 :])


def summing_dtype(dtype: torch.dtype) -> torch.dtype:
    """In which to add up shards, so that they round no more often than one kernel would."""
    return torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype
