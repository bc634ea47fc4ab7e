"""Turn the graph of the whole batch into the graph of a micro-batch."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import sympy
import torch
from torch.fx import Node
from torch.fx.node import map_aggregate

from pipecompile.compat.tracing import IntTrueDiv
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
from pipecompile.passes.analysis.row_kinds import ADDITIVE, CrossSampleError, Kind, RowKinds, is_inexact
from pipecompile.passes.analysis.row_rules import SHARE, Rows, unit_of
from pipecompile.passes.canonicalize.count_labels import MEAN
from pipecompile.passes.microbatch.epilogue import move_to_epilogue
from pipecompile.passes.microbatch.loop_over_parts import loop_over_parts

aten = torch.ops.aten

_SHAPE_ARGUMENTS = ("size", "shape", "sizes", "input_size", "input_sizes", "self_size", "repeats", "stride", "N")


def split_batch(joint: Joint) -> Joint:
    """Make the micro-batches' losses and gradients add up to exactly those of the whole batch.

    count = sum(mask); loss = sum(errors * mask) / count + mean(x) + penalty(w)
    becomes   prepare: count = sum(whole mask)
              forward: loss = sum(errors * mask) / count + mean(x) * b/batch + penalty(w) * b/batch

    If rows interact, `cross_sample` or `unsplittable` says where.
    """
    if joint.unsplittable is not None:
        return loop_over_parts(joint, joint.unsplittable)
    try:
        found = RowKinds(joint)
    except CrossSampleError as error:
        return loop_over_parts(joint, str(error))

    kinds: dict[Node, Any] = dict(found.of)
    _hoist(found.hoisted, kinds)
    for node, kind in found.of.items():
        if kind not in (Kind.OWN, Kind.LATE) and not (isinstance(kind, Rows) and op_name(node) == "arange"):
            _use_whole_batch_size(node, gives_rows=isinstance(kind, Rows))
    for node, kind in found.of.items():
        if kind not in (Kind.OWN, Kind.LATE) and joint.split_inputs:
            _take_shares(node, kinds, may_average=node not in found.weight_free)

    def merge_of(value: Node) -> Merge:
        if isinstance(kind := kinds[value], Rows):
            return Merge("concatenate", kind.axis, kind.outer)
        return Merge("sum" if kind is Kind.PARTIAL else "first")

    late = {node for node, kind in kinds.items() if kind is Kind.LATE}
    outputs = (node for node in found.of if ctx_op(node) is Op.OUTPUT and node not in late)
    joint = replace(
        joint, merges={ctx_key(node): merge_of(operands(node)[0]) for node in outputs}, cross_sample=found.cross_sample
    )
    joint = move_to_epilogue(replace(joint, eager=_with_shared_results(joint, kinds)), late, merge_of)
    remove_dead_nodes(joint.graph)
    return joint


def _with_shared_results(joint: Joint, kinds: dict[Node, Any]) -> dict[str, EagerCall]:
    """A trial has found them equal for all micro-batches, and the ranks check that they stay so."""
    calls = dict(joint.eager)
    for node in (node for node in kinds if is_eager(node) and Op(node.target) is Op.EAGER):
        shared = tuple(int(str(part.args[1])) for part in node.users if kinds[part] is Kind.SHARED)
        calls[ctx_key(node)] = replace(calls[ctx_key(node)], shared=shared)
    return calls


def _hoist(nodes: list[Node], kinds: dict[Node, Any]) -> None:
    """Replace nodes by copies that run, with all that they read, in `prepare`."""
    copies: dict[Node, Node] = {}
    for node in ancestors(nodes):
        with node.graph.inserting_before(node):
            copy = copies[node] = node.graph.node_copy(node, lambda operand: copies.get(operand, operand))
        copy.args, copy.kwargs = map_aggregate((copy.args, copy.kwargs), for_whole_batch)
        amend(copy, phase=Phase.PREPARE)
    for node in nodes:
        node.replace_all_uses_with(copies[node])
        kinds[copies[node]] = kinds[node]


def _use_whole_batch_size(node: Node, gives_rows: bool) -> None:
    """In a shape `b` means the micro-batch's rows. As a number, as in `total / b`, it means the whole batch's."""
    for name, value in arguments(node).items():
        values = value if isinstance(value, (list, tuple)) else [value]
        if any(map(has_rows, values)) and not (gives_rows and name in _SHAPE_ARGUMENTS):
            set_argument(node, name, map_aggregate(value, for_whole_batch))


def _take_shares(node: Node, kinds: dict[Node, Any], may_average: bool) -> None:
    """Scale what would otherwise be counted once for each micro-batch."""
    name, kind, given = op_name(node), kinds[node], arguments(node)
    sizes = [
        tensor_type(each).shape[kinds[each].axis] for each in operands(node) if given and isinstance(kinds[each], Rows)
    ]
    if ctx_op(node) is Op.ACCUMULATE and kind is Kind.SHARED:
        node.update_arg(2, _share_of(node.args[2], node))
    elif kind is Kind.PARTIAL and name in ADDITIVE and not sizes and is_inexact(tensor_type(node)):

        def term(value: Any) -> Any:
            if isinstance(value, Node):
                return value if kinds.get(value) is Kind.PARTIAL else _share_of(value, node)
            return value and SHARE * for_whole_batch(value)

        for argument in ADDITIVE[name]:
            set_argument(node, argument, map_aggregate(given[argument], term))
    elif sizes and may_average and kind is Kind.PARTIAL and (name == "mean" or given.get("reduction") == MEAN):
        kinds[_scale_mean(node, unit_of(sizes[0]))] = kind
    elif sizes and may_average and given.get("reduction") == MEAN and name.endswith("backward") and "nll" not in name:
        node.update_arg(0, _share_of(node.args[0], node, unit_of(sizes[0])))


def _scale_mean(mean: Node, unit: sympy.Symbol) -> Node:
    """It divides by its own number of elements. Where a mask has selected those, there may be none."""
    users, result = list(mean.users), tensor_type(mean)
    after, scaled = mean.next, _share_of(mean, mean.next, unit)
    if unit != ROWS:
        scaled.meta["info"] = info(mean)
        count = insert(
            scaled, aten.full.default, ([], unit), result.dense([], torch.long), dtype=torch.long, device=result.device
        )
        is_empty = insert(scaled, aten.eq.Scalar, (count, 0), result.dense([], torch.bool))
        scaled = insert(after, aten.masked_fill.Scalar, (scaled, is_empty, 0), result)
    scaled.meta["info"] = info(mean)
    for user in users:
        user.replace_input_with(mean, scaled)
    return scaled


def _share_of(value: Any, before: Node, unit: sympy.Symbol = ROWS) -> Node:
    result = tensor_type(value)
    dtype = result.dtype if is_inexact(result) else torch.get_default_dtype()
    return insert(before, aten.mul.Tensor, (value, IntTrueDiv(unit, for_whole_batch(unit))), result.dense(dtype=dtype))
