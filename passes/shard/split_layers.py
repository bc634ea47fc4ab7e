"""Shard the layers whose weights the plan holds in shards, so that the shards may run on different ranks."""

from __future__ import annotations

from dataclasses import replace

import sympy
import torch
from torch.fx import Node

from pipecompile.errors import PlanError
from pipecompile.ir.ctx import Op
from pipecompile.ir.graph import Joint, TensorType, body, ctx_key, ctx_op, info, operands, tensor_type
from pipecompile.ir.operators import arguments, has_effect, is_view, op_name, set_argument
from pipecompile.ir.shards import ShardBounds, shards_of
from pipecompile.ir.sizes import as_argument
from pipecompile.passes.analysis.follow_axis import rule_for
from pipecompile.passes.analysis.placements import Partial, Shard
from pipecompile.passes.canonicalize.count_labels import NONE, spell_out_reduction
from pipecompile.passes.shard.cross_entropy import NLL, CrossEntropy, match_cross_entropy
from pipecompile.passes.shard.large_layers import find_layers, kept_whole
from pipecompile.passes.shard.shard_graph import (
    Bounds,
    NodeWriter,
    ShardedValue,
    ShardGraph,
    Site,
    ranges_of,
    summing_dtype,
)
from pipecompile.passes.shard.shard_loss import shard_loss
from pipecompile.passes.shard.shard_statistics import shard_statistics
from pipecompile.passes.shard.strategies import PRODUCTS, OperandDims, factors, operand_dims, summed_operand_dims

aten = torch.ops.aten


def split_layers(joint: Joint, splits: ShardBounds) -> Joint:
    """A new graph that names only the shards of these parameters. Each shard's work has a position of its own.

    y = mm(x, w.T); dx = mm(dy, w); accumulate(w, mm(dy.T, x))
    becomes   y0 = mm(x, w0.T) | y1 = mm(x, w1.T) | y = cat(y0, y1)
              dx = mm(dy0, w0) + mm(dy1, w1); accumulate(w0, mm(dy0.T, x)); accumulate(w1, mm(dy1.T, x))

    Where y leads to a cross-entropy, the shards go on through it, and y is never joined. A use that cannot be sharded
    reads the concatenation of the shards.
    """
    if not splits:
        return joint
    for name, reason in kept_whole(joint).items():
        if name in splits:
            raise PlanError(f"{name} cannot be held in shards, since {reason}. Compile with split_layers=False.")
    return _LayerSharder(joint, splits).run()


class _LayerSharder:
    """First marks the nodes that make up each layer, then rewrites the graph from its first node to its last."""

    def __init__(self, joint: Joint, splits: ShardBounds) -> None:
        self._graph, self._splits = ShardGraph(joint), splits
        self._marked: dict[Node, tuple[Shard | Partial, Bounds]] = {}
        """The nodes that are sharded whatever their operands are, with the placement of their result."""
        self._losses: dict[Node, CrossEntropy] = {}
        """By their log-softmax."""

    def run(self) -> Joint:
        self._mark_layers()
        nodes = body(self._graph.joint.graph)
        for node in nodes:
            if ctx_op(node) is Op.ACCUMULATE and ctx_key(node) in self._splits:
                self._mark_gradient(operands(node)[0], 0, self._splits[ctx_key(node)])
        for node in nodes:
            self._rewrite(node)
        return self._graph.finished()

    def _mark_layers(self) -> None:
        joint, sites = self._graph.joint, self._graph.sites
        forward = {info(node).position for node in body(joint.graph) if not info(node).phase.is_backward}
        for layer in find_layers(joint):
            if layer.name not in self._splits or any(info(node).position in sites for node in layer.nodes):
                continue
            bounds = self._splits[layer.name]
            self._marked |= {node: (placement, bounds) for node, placement in layer.nodes.items()}
            positions = {info(node).position for node in layer.nodes}
            if layer.loss is not None:
                self._losses[layer.loss.softmax] = _unreduced(layer.loss)
                positions.add(info(layer.loss.softmax).position)
            # A forward node that was simplified away may have left its derivative.
            positions |= set(range(min(positions), max(positions))) - forward - sites.keys()
            sites |= dict.fromkeys(positions, Site(layer.position, bounds))

    def _mark_gradient(self, node: Node, dim: int, bounds: Bounds) -> bool:
        """Mark the way from a sharded layer's backward pass to its weight's gradient. False if there is none."""
        name = op_name(node)
        if name == "embedding_dense_backward":
            dims: OperandDims | None = {} if dim == 0 and not arguments(node)["scale_grad_by_freq"] else None
        else:
            dims = operand_dims(node, dim)
        if dims is None or not info(node).phase.is_backward:
            return False
        if name in (*PRODUCTS, "sum", "embedding_dense_backward"):
            site = self._graph.sites.get(info(node).position)
            is_marked = site is not None and site.bounds == bounds
        elif is_view(node) or name in ("_to_copy", "add", "clone"):
            found = [self._mark_gradient(operand, at, bounds) for operand, at in dims.items()]
            is_marked = any(found)
        else:
            is_marked = False
        if is_marked:
            self._marked[node] = Shard(dim), bounds
        return is_marked

    def _rewrite(self, node: Node) -> None:
        graph = self._graph
        if ctx_op(node) in (Op.WEIGHT, Op.GRAD) and ctx_key(node) in self._splits:
            self._shard_source(node)
        elif ctx_op(node) is Op.ACCUMULATE and ctx_key(node) in self._splits:
            self._shard_accumulation(node)
        elif node in self._losses:
            shard_loss(graph, self._losses[node], graph.sites[info(node).position].bounds)
        elif op_name(node) == "pipecompile::logit_statistics":
            shard_statistics(graph, node)
        elif has_effect(node):
            if not ctx_op(node) and operands(node) and graph.is_stored(operands(node)[0]):
                self._shard_addition_in_place(node, graph.values[operands(node)[0]])
        elif node in self._marked:
            self._rewrite_marked(node, *self._marked[node])
        elif any(operand in graph.values for operand in operands(node)):
            self._follow_operands(node)

    def _rewrite_marked(self, node: Node, placement: Shard | Partial, bounds: Bounds) -> None:
        if op_name(node) == "embedding_dense_backward":
            self._shard_lookup_gradient(node, bounds)
        elif isinstance(placement, Shard):
            self._shard_result(node, placement.dim, bounds)
        elif op_name(node) == "embedding":
            self._shard_lookup(node, bounds)
        else:
            self._add_up_shards(node, summed_operand_dims(node)[0], bounds)

    def _follow_operands(self, node: Node) -> None:
        """A view or a cast of a weight stays in shards, and so does the backward pass of a sharded layer."""
        if not isinstance(info(node).type, TensorType):
            return
        graph, first = self._graph, operands(node)[0]
        site = graph.sites.get(info(node).position)
        is_stored = graph.is_stored(first) and (is_view(node) or op_name(node) == "_to_copy")
        if is_stored:
            bounds = graph.values[first].bounds
        elif site is not None and info(node).phase.is_backward:
            bounds = site.bounds
        else:
            return

        def reads_shards(dims: OperandDims) -> bool:
            return any(graph.shards_along(operand, dim, bounds) for operand, dim in dims.items())

        for dim, size in enumerate(tensor_type(node).shape):
            if size == bounds[-1] and reads_shards(operand_dims(node, dim) or {}):
                return self._shard_result(node, dim, bounds, is_stored)
        for dims in summed_operand_dims(node):
            if reads_shards(dims):
                return self._add_up_shards(node, dims, bounds)

    def _shard_source(self, node: Node) -> None:
        shards = []
        for index, shard in enumerate(shards_of(ctx_key(node), self._splits)):
            assert shard.rows is not None
            write = NodeWriter(self._graph, info(node), (info(node).position, index))
            result = self._graph.shard_type(tensor_type(node), 0, len(shard.rows))
            shards.append(write.call(ctx_op(node), (shard.key,), result, **node.kwargs))
        self._graph.join(node, ShardedValue(0, self._splits[ctx_key(node)], shards, is_stored=True))

    def _shard_accumulation(self, node: Node) -> None:
        gradient, bounds = operands(node)[0], self._splits[ctx_key(node)]
        for index, shard in enumerate(shards_of(ctx_key(node), self._splits)):
            write = self._writer(node, {gradient: 0}, bounds, index)
            write.call(Op.ACCUMULATE, (shard.key, self._graph.shard(gradient, 0, bounds, index, write)), None)
        node.graph.erase_node(node)

    def _shard_addition_in_place(self, node: Node, total: ShardedValue) -> None:
        for index, rows in enumerate(ranges_of(total.bounds)):
            write = self._graph.writer(node, index)
            if op_name(node) == "index_add_":
                given = arguments(node)
                assert given["dim"] == total.dim == 0
                local, values = _own_rows(given["index"], given["source"], rows, write)
                write.call(node.target, (total.shards[index], 0, local, values), None)
            else:
                dims = operand_dims(node, total.dim)
                assert dims is not None, f"no rule shards {node.target}, which adds to a gradient"
                self._copy(node, dims, total.bounds, index, write, None)
        node.graph.erase_node(node)

    def _shard_result(self, node: Node, dim: int, bounds: Bounds, is_stored: bool = False) -> None:
        dims, rule = operand_dims(node, dim), rule_for(node)
        assert dims is not None and rule is not None
        shards = []
        for index, entries in enumerate(ranges_of(bounds)):
            result = self._graph.shard_type(tensor_type(node), dim, len(entries))
            shard = self._copy(node, dims, bounds, index, self._writer(node, dims, bounds, index), result)
            if rule.shape_argument is not None:
                set_argument(shard, rule.shape_argument, as_argument(result.shape))
            shards.append(shard)
        self._graph.join(node, ShardedValue(dim, bounds, shards, is_stored))

    def _add_up_shards(self, node: Node, dims: OperandDims, bounds: Bounds) -> None:
        """The sum runs from shard to shard: from the first in the forward pass, and from the last in the backward."""
        result, total = tensor_type(node), None
        indices = range(len(bounds) - 1)
        for index in reversed(indices) if info(node).phase.is_backward else indices:
            write = self._graph.writer(node, index)
            term = self._copy(node, dims, bounds, index, write, result)
            if total is None:
                total = write.cast(term, summing_dtype(result.dtype))
                continue
            if op_name(node) == "addmm":  # the bias is added once
                term.target, term.args = aten.mm.default, factors(term)
            total = write(aten.add.Tensor, total, term)
        assert total is not None
        node.replace_all_uses_with(write.cast(total, result.dtype))

    def _shard_lookup(self, node: Node, bounds: Bounds) -> None:
        """Nothing below the first shard or above the last is clamped, so an id out of range still raises."""
        table, ids, found = arguments(node)["weight"], arguments(node)["indices"], node
        for index, rows in enumerate(ranges_of(bounds)):
            write, local = self._graph.writer(node, index), ids
            if rows.start > 0:
                local = write(aten.clamp_min.default, write(aten.sub.Tensor, ids, rows.start), 0)
            if rows.stop < bounds[-1]:
                local = write(aten.clamp_max.default, local, len(rows) - 1)
            shard = self._graph.shard(table, 0, bounds, index, write)
            own = write.call(aten.embedding.default, (shard, local), tensor_type(node))
            if rows.start > 0:
                is_own_or_later = _per_row(write.test(aten.ge.Scalar, ids, rows.start), write)
                own = write(aten.where.self, is_own_or_later, own, found)
            found = own
        node.replace_all_uses_with(found)

    def _shard_lookup_gradient(self, node: Node, bounds: Bounds) -> None:
        given, shards = arguments(node), []
        for index, rows in enumerate(ranges_of(bounds)):
            write = self._graph.writer(node, index)
            local, values = _own_rows(given["indices"], given["grad_output"], rows, write)
            padding = given["padding_idx"] - rows.start if given["padding_idx"] in rows else -1
            result = self._graph.shard_type(tensor_type(node), 0, len(rows))
            shards.append(write.call(node.target, (values, local, len(rows), padding, False), result))
        self._graph.join(node, ShardedValue(0, bounds, shards))

    def _copy(
        self, node: Node, dims: OperandDims, bounds: Bounds, index: int, write: NodeWriter, result: TensorType | None
    ) -> Node:
        """The node's operator on one shard of some operands, and on all of the others."""

        def operand_for(operand: Node) -> Node:
            if operand in dims:
                return self._operand_shard(operand, dims[operand], bounds, index, write)
            return self._graph.whole(operand, write)

        return write.copy(node, operand_for, result)

    def _operand_shard(self, node: Node, dim: int, bounds: Bounds, index: int, write: NodeWriter) -> Node:
        """Zeros are made in shards, and a gradient and its transpose share their slices."""
        if op_name(node) == "full":
            result = self._graph.shard_type(tensor_type(node), dim, len(ranges_of(bounds)[index]))
            return write.call(node.target, (as_argument(result.shape), *node.args[1:]), result, **node.kwargs)
        if op_name(node) != "t":
            return self._graph.shard(node, dim, bounds, index, write)
        shard = self._operand_shard(operands(node)[0], len(tensor_type(node).shape) - 1 - dim, bounds, index, write)
        given = tensor_type(shard)
        transposed = replace(given, shape=given.shape[::-1], strides=given.strides[::-1])
        return write.call(aten.t.default, (shard,), transposed)

    def _writer(self, node: Node, dims: OperandDims, bounds: Bounds, index: int) -> NodeWriter:
        """What follows a weight's gradient, such as the cast to its dtype, is done where each shard of it is made."""
        graph, write = self._graph, self._graph.writer(node, index)
        if info(node).position in graph.sites:
            return write
        slots = []
        for operand, dim in dims.items():
            shards = graph.shards_along(operand, dim, bounds)
            if shards and info(shards[index]).phase.is_backward:
                slots.append(graph.slot(shards[index]))
        return replace(write, slot=min(slots)) if slots else write


def _unreduced(loss: CrossEntropy) -> CrossEntropy:
    """The loss with each token's term spelled out. `count_labels` has done that, unless the labels have no rows."""
    for pick in loss.picks:
        if op_name(pick) in NLL and arguments(pick)["reduction"] != NONE:
            spell_out_reduction(pick)
    return match_cross_entropy(loss.softmax) or loss


def _own_rows(ids: Node, values: Node, rows: range, write: NodeWriter) -> tuple[Node, Node]:
    """The ids within a shard, and the values with zeros for the other shards' ids."""
    local, is_elsewhere = write.local_indices(ids, rows)
    return local, write(aten.masked_fill.Scalar, values, _per_row(is_elsewhere, write), 0)


def _per_row(mask: Node, write: NodeWriter) -> Node:
    given = tensor_type(mask)
    return write.call(aten.unsqueeze.default, (mask, -1), given.dense([*given.shape, sympy.S.One]))
