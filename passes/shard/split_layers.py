"""Split the layers whose weights are held in pieces, so that the pieces may run on different ranks."""

from __future__ import annotations

from dataclasses import replace

import sympy
import torch
from torch.fx import Node

from pipecompile.errors import PlanError
from pipecompile.ir.ctx import Op
from pipecompile.ir.graph import Joint, TensorType, body, ctx_key, ctx_op, info, operands, tensor_type
from pipecompile.ir.operators import arguments, has_effect, is_view, op_name, set_argument
from pipecompile.ir.shards import Splits, shards_of
from pipecompile.passes.analysis.shard_rules import PRODUCTS, SHAPE_ARGUMENTS, Axes, factors, operand_axes, summed_axes
from pipecompile.passes.canonicalize.count_labels import NONE, spell_out_reduction
from pipecompile.passes.shard.large_layers import find_layers, kept_whole
from pipecompile.passes.shard.shard_graph import Bounds, Parts, ShardGraph, Site, Writer, plain, runs, wide
from pipecompile.passes.shard.split_loss import NLL, Loss, match_loss, split_loss

aten = torch.ops.aten


def split_layers(joint: Joint, splits: Splits) -> Joint:
    """A new graph that names only the pieces of these parameters. Each piece's work has a position of its own.

    y = mm(x, w.T); dx = mm(dy, w); accumulate(w, mm(dy.T, x))
    becomes   y0 = mm(x, w0.T) | y1 = mm(x, w1.T) | y = cat(y0, y1)
              dx = mm(dy0, w0) + mm(dy1, w1); accumulate(w0, mm(dy0.T, x)); accumulate(w1, mm(dy1.T, x))

    Where y leads to a cross-entropy, the pieces go on through it, and y is never joined. A use that cannot be split
    reads the concatenation of the pieces.
    """
    if not splits:
        return joint
    for name, reason in kept_whole(joint).items():
        if name in splits:
            raise PlanError(f"{name} cannot be held in pieces, since {reason}. Compile with split_layers=False.")
    return _Splitter(joint, splits).run()


class _Splitter:
    def __init__(self, joint: Joint, splits: Splits) -> None:
        self._shards, self._splits = ShardGraph(joint), splits
        self._wanted: dict[Node, tuple[int | None, Bounds]] = {}
        """The nodes that are split whatever their operands are, with the axis of their result's pieces."""
        self._losses: dict[Node, Loss] = {}

    def run(self) -> Joint:
        self._mark_layers()
        nodes = body(self._shards.joint.graph)
        for node in nodes:
            if ctx_op(node) is Op.ACCUMULATE and ctx_key(node) in self._splits:
                self._mark_gradient(operands(node)[0], 0, self._splits[ctx_key(node)])
        for node in nodes:
            self._split(node)
        return self._shards.finished()

    def _mark_layers(self) -> None:
        sites = self._shards.sites
        forward = {info(node).position for node in body(self._shards.joint.graph) if not info(node).phase.is_backward}
        for layer in find_layers(self._shards.joint):
            if layer.name not in self._splits or any(info(node).position in sites for node in layer.nodes):
                continue
            bounds, nodes = self._splits[layer.name], list(layer.nodes)
            self._wanted |= {node: (axis, bounds) for node, axis in layer.nodes.items()}
            if layer.loss is not None:
                self._losses[layer.loss.softmax] = _unreduced(layer.loss)
                nodes.append(layer.loss.softmax)
            positions = {info(node).position for node in nodes}
            simplified = set(range(min(positions), max(positions))) - forward  # their derivatives may be left
            sites |= dict.fromkeys(positions | (simplified - sites.keys()), Site(layer.position, bounds))

    def _mark_gradient(self, node: Node, axis: int, bounds: Bounds) -> bool:
        """Mark the way from a split layer's backward pass to its weight's gradient. False if there is none."""
        site, name = self._shards.sites.get(info(node).position), op_name(node)
        is_lookup = name == "embedding_dense_backward" and not arguments(node)["scale_grad_by_freq"]
        axes = {} if is_lookup and axis == 0 else operand_axes(node, axis)
        if not info(node).phase.is_backward or axes is None:
            return False
        if name in (*PRODUCTS, "sum", "embedding_dense_backward"):
            is_marked = site is not None and site.bounds == bounds
        else:
            is_passed = is_view(node) or name in ("_to_copy", "add", "clone")
            is_marked = is_passed and sum(self._mark_gradient(*each, bounds) for each in axes.items()) > 0
        if is_marked:
            self._wanted[node] = axis, bounds
        return is_marked

    def _split(self, node: Node) -> None:
        shards, name = self._shards, op_name(node)
        if ctx_op(node) in (Op.WEIGHT, Op.GRAD, Op.ACCUMULATE) and ctx_key(node) in self._splits:
            (self._accumulate if ctx_op(node) is Op.ACCUMULATE else self._source)(node)
        elif node in self._losses:
            split_loss(shards, self._losses[node], shards.sites[info(node).position].bounds)
        elif has_effect(node):
            if not ctx_op(node) and operands(node) and shards.is_stored(operands(node)[0]):
                self._add_in_place(node, shards.parts[operands(node)[0]])
        elif node in self._wanted:
            axis, bounds = self._wanted[node]
            if name.startswith("embedding"):
                (self._look_up if name == "embedding" else self._lookup_gradient)(node, bounds)
            elif axis is None:
                self._add_up(node, summed_axes(node)[0], bounds)
            else:
                self._map(node, axis, bounds)
        elif any(operand in shards.parts for operand in operands(node)):
            self._follow(node)

    def _follow(self, node: Node) -> None:
        """A view or a cast of a weight stays in pieces, and so does the backward pass of a split layer."""
        shards, first = self._shards, operands(node)[0]
        site = shards.sites.get(info(node).position)
        is_stored = shards.is_stored(first) and (is_view(node) or op_name(node) == "_to_copy")
        if not isinstance(info(node).type, TensorType):
            return
        if is_stored:
            bounds = shards.parts[first].bounds
        elif site is not None and info(node).phase.is_backward:
            bounds = site.bounds
        else:
            return

        def fits(axes: Axes | None) -> bool:
            return any(shards.parts_of(operand, axis, bounds) for operand, axis in (axes or {}).items())

        for axis, size in enumerate(tensor_type(node).shape):
            if size == bounds[-1] and fits(operand_axes(node, axis)):
                return self._map(node, axis, bounds, is_stored)
        if axes := next(filter(fits, summed_axes(node)), None):
            self._add_up(node, axes, bounds)

    def _source(self, node: Node) -> None:
        whole, parts = tensor_type(node), []
        for index, shard in enumerate(shards_of(ctx_key(node), self._splits)):
            assert shard.rows is not None
            op = Writer(self._shards, info(node), (info(node).position, index))
            part = self._shards.narrowed(whole, 0, len(shard.rows))
            parts.append(op.add(ctx_op(node), (shard.label,), part, **node.kwargs))
        self._shards.join(node, Parts(0, self._splits[ctx_key(node)], parts, True))

    def _accumulate(self, node: Node) -> None:
        gradient, bounds = operands(node)[0], self._splits[ctx_key(node)]
        for index, shard in enumerate(shards_of(ctx_key(node), self._splits)):
            op = self._writer(node, {gradient: 0}, bounds, index)
            op.add(Op.ACCUMULATE, (shard.label, self._shards.part(gradient, 0, bounds, index, op)), None)
        node.graph.erase_node(node)

    def _add_in_place(self, node: Node, total: Parts) -> None:
        for shard, rows in enumerate(runs(total.bounds)):
            op = self._shards.writer(node, shard)
            if op_name(node) == "index_add_":
                given = arguments(node)
                assert given["dim"] == total.axis == 0
                local, values = _own_rows(given["index"], given["source"], rows, op)
                op.add(node.target, (total.nodes[shard], 0, local, values), None)
            else:
                axes = operand_axes(node, total.axis)
                assert axes is not None, f"no rule splits {node.target}, which adds to a gradient"
                self._copy(node, axes, total.bounds, shard, op, None)
        node.graph.erase_node(node)

    def _map(self, node: Node, axis: int, bounds: Bounds, is_stored: bool = False) -> None:
        axes, parts = operand_axes(node, axis), []
        assert axes is not None
        for shard, rows in enumerate(runs(bounds)):
            result = self._shards.narrowed(tensor_type(node), axis, len(rows))
            parts.append(self._copy(node, axes, bounds, shard, self._writer(node, axes, bounds, shard), result))
            if op_name(node) in SHAPE_ARGUMENTS:
                set_argument(parts[-1], SHAPE_ARGUMENTS[op_name(node)], plain(result.shape))
        self._shards.join(node, Parts(axis, bounds, parts, is_stored))

    def _add_up(self, node: Node, axes: Axes, bounds: Bounds) -> None:
        """The sum runs from piece to piece, the way in which the pass goes."""
        result, total = tensor_type(node), None
        for shard in range(len(bounds) - 1)[:: -1 if info(node).phase.is_backward else 1]:
            op = self._shards.writer(node, shard)
            term = self._copy(node, axes, bounds, shard, op, result)
            if total is not None and op_name(node) == "addmm":  # the bias is added once
                term.target, term.args = aten.mm.default, factors(term)
            total = op.cast(term, wide(result.dtype)) if total is None else op(aten.add.Tensor, total, term)
        assert total is not None
        node.replace_all_uses_with(op.cast(total, result.dtype))

    def _look_up(self, node: Node, bounds: Bounds) -> None:
        """Nothing below the first piece or above the last is clamped, so an id out of range still raises."""
        given, found = arguments(node), node
        for shard, rows in enumerate(runs(bounds)):
            op, ids = self._shards.writer(node, shard), given["indices"]
            local = op(aten.clamp_min.default, op(aten.sub.Tensor, ids, rows.start), 0) if shard else ids
            local = op(aten.clamp_max.default, local, len(rows) - 1) if rows.stop < bounds[-1] else local
            table = self._shards.part(given["weight"], 0, bounds, shard, op)
            own = op.add(aten.embedding.default, (table, local), tensor_type(node))
            if shard:
                own = op(aten.where.self, _per_row(op.test(aten.ge.Scalar, ids, rows.start), op), own, found)
            found = own
        node.replace_all_uses_with(found)

    def _lookup_gradient(self, node: Node, bounds: Bounds) -> None:
        given, parts = arguments(node), []
        for shard, rows in enumerate(runs(bounds)):
            op, padding = self._shards.writer(node, shard), given["padding_idx"]
            local, values = _own_rows(given["indices"], given["grad_output"], rows, op)
            args = values, local, len(rows), padding - rows.start if padding in rows else -1, False
            parts.append(op.add(node.target, args, self._shards.narrowed(tensor_type(node), 0, len(rows))))
        self._shards.join(node, Parts(0, bounds, parts, False))

    def _copy(self, node: Node, axes: Axes, bounds: Bounds, shard: int, op: Writer, result: TensorType | None) -> Node:
        def operand_for(operand: Node) -> Node:
            if operand in axes:
                return self._part(operand, axes[operand], bounds, shard, op)
            return self._shards.whole(operand, op)

        return op.copy(node, operand_for, result)

    def _part(self, node: Node, axis: int, bounds: Bounds, shard: int, op: Writer) -> Node:
        """A gradient and its transpose share their slices, and zeros are made in pieces."""
        if op_name(node) == "full":
            result = self._shards.narrowed(tensor_type(node), axis, len(runs(bounds)[shard]))
            return op.add(node.target, (plain(result.shape), *node.args[1:]), result, **node.kwargs)
        if op_name(node) != "t":
            return self._shards.part(node, axis, bounds, shard, op)
        part = self._part(operands(node)[0], len(tensor_type(node).shape) - 1 - axis, bounds, shard, op)
        given = tensor_type(part)
        return op.add(aten.t.default, (part,), replace(given, shape=given.shape[::-1], strides=given.strides[::-1]))

    def _writer(self, node: Node, axes: Axes, bounds: Bounds, shard: int) -> Writer:
        """What follows a weight's gradient, such as the cast to its dtype, is done where each piece of it is made."""
        shards, op = self._shards, self._shards.writer(node, shard)
        made = [parts.nodes[shard] for each in axes.items() if (parts := shards.parts_of(*each, bounds))]
        places = [shards.place(each) for each in made if info(each).phase.is_backward]
        return replace(op, place=min(places)) if places and info(node).position not in shards.sites else op


def _unreduced(loss: Loss) -> Loss:
    """`count_labels` has done this already, unless the labels have no rows."""
    reduced = [pick for pick in loss.picks if op_name(pick) in NLL and arguments(pick)["reduction"] != NONE]
    for pick in reduced:
        spell_out_reduction(pick)
    return match_loss(loss.softmax) or loss


def _own_rows(ids: Node, values: Node, rows: range, op: Writer) -> tuple[Node, Node]:
    """The ids within a piece, and the values with zeros for the other pieces' ids."""
    local, is_elsewhere = op.within(ids, rows)
    return local, op(aten.masked_fill.Scalar, values, _per_row(is_elsewhere, op), 0)


def _per_row(mask: Node, op: Writer) -> Node:
    given = tensor_type(mask)
    return op.add(aten.unsqueeze.default, (mask, -1), given.dense([*given.shape, sympy.S.One]))
