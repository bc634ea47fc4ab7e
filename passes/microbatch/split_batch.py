"""Turn the graph of the whole batch into the graph of a micro-batch."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import sympy
import torch
from torch.fx import Node
from torch.fx.node import map_aggregate

from pipecompile.ir.ctx import Op
from pipecompile.ir.eager import EagerCall
from pipecompile.ir.graph import (
    Joint,
    Merge,
    Phase,
    amend,
    ancestors,
    ctx_key,
    ctx_op,
    info,
    insert,
    is_eager,
    operands,
    tensor_type,
)
from pipecompile.ir.operators import arguments, op_name, remove_dead_nodes, set_argument
from pipecompile.ir.sizes import ROWS, for_whole_batch, has_rows
from pipecompile.passes.analysis.axis_rules import ADDITIVE
from pipecompile.passes.analysis.batch_axis import BatchPlacement, BatchPlacements, CrossSampleError, OnlyIn
from pipecompile.passes.analysis.follow_axis import is_inexact
from pipecompile.passes.analysis.placements import BATCH_AXIS, PARTIAL, REPLICATE, Shard
from pipecompile.passes.canonicalize.count_labels import MEAN
from pipecompile.passes.microbatch.epilogue import move_to_epilogue
from pipecompile.passes.microbatch.loop_over_microbatches import loop_over_microbatches, share_of

aten = torch.ops.aten

_SHAPE_ARGUMENTS = ("size", "shape", "sizes", "input_size", "input_sizes", "self_size", "repeats", "stride", "N")


def split_batch(joint: Joint) -> Joint:
    """Make the micro-batches' losses and gradients add up to exactly those of the whole batch.

    count = sum(mask); loss = sum(errors * mask) / count + mean(x) + penalty(w)
    becomes   prepare: count = sum(whole mask)
              forward: loss = sum(errors * mask) / count + mean(x) * b/batch + penalty(w) * b/batch

    If there is a cross-sample dependency, the result's `cross_sample` or `unsplittable` says where.
    """
    if joint.unsplittable is not None:
        return loop_over_microbatches(joint, joint.unsplittable)
    try:
        found = BatchPlacements(joint)
    except CrossSampleError as error:
        return loop_over_microbatches(joint, str(error))

    placements = dict(found.of)
    _hoist(found.hoisted, placements)
    for node, placement in found.of.items():
        if placement not in (OnlyIn.MICROBATCH, OnlyIn.EPILOGUE):
            _use_whole_batch_size(node, gives_rows=isinstance(placement, Shard))
    for node, placement in found.of.items():
        if placement not in (OnlyIn.MICROBATCH, OnlyIn.EPILOGUE) and joint.split_inputs:
            _take_shares(node, placements, may_average=node not in found.weight_free)

    late = {node for node, placement in placements.items() if placement is OnlyIn.EPILOGUE}
    outputs = [node for node in found.of if ctx_op(node) is Op.OUTPUT and node not in late]
    merges = {ctx_key(node): _merge_of(placements[operands(node)[0]]) for node in outputs}
    eager = _with_replicated_results(joint, placements)
    joint = replace(joint, merges=merges, cross_sample=found.cross_sample, eager=eager)
    joint = move_to_epilogue(joint, late, lambda value: _merge_of(placements[value]))
    remove_dead_nodes(joint.graph)
    return joint


def _merge_of(placement: BatchPlacement) -> Merge:
    if isinstance(placement, Shard):
        return Merge("concatenate", placement.dim, placement.outer)
    return Merge("sum" if placement == PARTIAL else "first")


def _with_replicated_results(joint: Joint, placements: dict[Node, BatchPlacement]) -> dict[str, EagerCall]:
    """Mark the results of eager modules that probing found equal for all micro-batches. The ranks check them."""
    calls = dict(joint.eager)
    for node in placements:
        if is_eager(node) and Op(node.target) is Op.EAGER:
            replicated = tuple(int(str(result.args[1])) for result in node.users if placements[result] == REPLICATE)
            calls[ctx_key(node)] = replace(calls[ctx_key(node)], shared=replicated)
    return calls


def _hoist(nodes: list[Node], placements: dict[Node, BatchPlacement]) -> None:
    """Replace nodes by copies that run, with all that they read, in `prepare`."""
    copies: dict[Node, Node] = {}
    for node in ancestors(nodes):
        with node.graph.inserting_before(node):
            copy = copies[node] = node.graph.node_copy(node, lambda operand: copies.get(operand, operand))
        copy.args, copy.kwargs = map_aggregate((copy.args, copy.kwargs), for_whole_batch)
        amend(copy, phase=Phase.PREPARE)
    for node in nodes:
        node.replace_all_uses_with(copies[node])
        placements[copies[node]] = placements[node]


def _use_whole_batch_size(node: Node, gives_rows: bool) -> None:
    """In a shape `b` means the micro-batch's rows. As a number, as in `total / b`, it means the whole batch's."""
    if gives_rows and op_name(node) == "arange":
        return
    for name, value in arguments(node).items():
        values = value if isinstance(value, (list, tuple)) else [value]
        if any(map(has_rows, values)) and not (gives_rows and name in _SHAPE_ARGUMENTS):
            set_argument(node, name, map_aggregate(value, for_whole_batch))


def _take_shares(node: Node, placements: dict[Node, BatchPlacement], may_average: bool) -> None:
    """Scale what would otherwise be counted once for each micro-batch."""
    name, placement = op_name(node), placements[node]
    if ctx_op(node) is Op.ACCUMULATE and placement == REPLICATE:
        node.update_arg(2, _scaled(operands(node)[0], node))
        return
    length = _sharded_length(node, placements)
    if length is None:
        if placement == PARTIAL and name in ADDITIVE and is_inexact(tensor_type(node)):
            _make_terms_partial(node, placements)
    elif may_average and (name == "mean" or arguments(node).get("reduction") == MEAN):
        if placement == PARTIAL:
            placements[_scale_mean(node, length)] = PARTIAL
        elif name.endswith("backward") and "nll" not in name:  # that one divides by an operand, the count of labels
            node.update_arg(0, _scaled(operands(node)[0], node, length))


def _sharded_length(node: Node, placements: dict[Node, BatchPlacement]) -> sympy.Symbol | None:
    """What an operator's sharded operands count: rows, or the elements that a mask selects. None if it has none."""
    for operand in operands(node) if arguments(node) else ():
        if isinstance(placement := placements[operand], Shard):
            return BATCH_AXIS.length_in(tensor_type(operand).shape[placement.dim])
    return None


def _make_terms_partial(node: Node, placements: dict[Node, BatchPlacement]) -> None:
    """Each micro-batch adds its share of a replicated term, or of a number."""

    def as_partial(term: Any) -> Any:
        if isinstance(term, Node):
            return term if placements.get(term) == PARTIAL else _scaled(term, node)
        return share_of(ROWS) * for_whole_batch(term) if term else term

    given = arguments(node)
    for name in ADDITIVE[op_name(node)]:
        set_argument(node, name, map_aggregate(given[name], as_partial))


def _scale_mean(mean: Node, length: sympy.Symbol) -> Node:
    """A mean divides by its own number of elements. If a mask has selected those, there may be none."""
    users, result, after = list(mean.users), tensor_type(mean), mean.next
    scaled = _scaled(mean, after, length)
    scaled.meta["info"] = info(mean)
    if length != ROWS:
        count_type = result.dense([], torch.long)
        count = insert(scaled, aten.full.default, ([], length), count_type, dtype=torch.long, device=result.device)
        is_empty = insert(scaled, aten.eq.Scalar, (count, 0), result.dense([], torch.bool))
        scaled = insert(after, aten.masked_fill.Scalar, (scaled, is_empty, 0), result)
        scaled.meta["info"] = info(mean)
    for user in users:
        user.replace_input_with(mean, scaled)
    return scaled


def _scaled(value: Node, before: Node, length: sympy.Symbol = ROWS) -> Node:
    """A value times the micro-batch's share of the batch."""
    result = tensor_type(value)
    dtype = result.dtype if is_inexact(result) else torch.get_default_dtype()
    return insert(before, aten.mul.Tensor, (value, share_of(length)), result.dense(dtype=dtype))
