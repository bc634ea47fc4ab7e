"""Weight what each micro-batch adds to a sum by its share of the batch."""

from __future__ import annotations

from typing import Any

import sympy
import torch
from torch.fx import Node
from torch.fx.node import map_aggregate

from pipecompile.compat.tracing import IntTrueDiv
from pipecompile.ir.ctx import Op
from pipecompile.ir.graph import ctx_op, info, insert, operands, tensor_type
from pipecompile.ir.operators import arguments, op_name, set_argument
from pipecompile.ir.sizes import ROWS, for_whole_batch
from pipecompile.passes.analysis.axis_rules import ADDITIVE
from pipecompile.passes.analysis.batch_axis import BatchPlacement
from pipecompile.passes.analysis.follow_axis import is_inexact
from pipecompile.passes.analysis.placements import BATCH_AXIS, PARTIAL, REPLICATE, Shard
from pipecompile.passes.canonicalize.count_labels import MEAN

aten = torch.ops.aten


def take_shares(node: Node, placements: dict[Node, BatchPlacement], may_average: bool) -> None:
    """Scale what would otherwise be counted once for each micro-batch."""
    name, placement = op_name(node), placements[node]
    if ctx_op(node) is Op.ACCUMULATE and placement == REPLICATE:
        node.update_arg(2, scaled(operands(node)[0], node))
        return
    length = _sharded_length(node, placements)
    if length is None:
        if placement == PARTIAL and name in ADDITIVE and is_inexact(tensor_type(node)):
            _make_terms_partial(node, placements)
    elif may_average and (name == "mean" or arguments(node).get("reduction") == MEAN):
        if placement == PARTIAL:
            placements[_scale_mean(node, length)] = PARTIAL
        elif name.endswith("backward") and "nll" not in name:  # that one divides by an operand, the count of labels
            node.update_arg(0, scaled(operands(node)[0], node, length))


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
            return term if placements.get(term) == PARTIAL else scaled(term, node)
        return _share_of(ROWS) * for_whole_batch(term) if term else term

    given = arguments(node)
    for name in ADDITIVE[op_name(node)]:
        set_argument(node, name, map_aggregate(given[name], as_partial))


def _scale_mean(mean: Node, length: sympy.Symbol) -> Node:
    """A mean divides by its own number of elements. If a mask has selected those, there may be none."""
    users, result, after = list(mean.users), tensor_type(mean), mean.next
    share = scaled(mean, after, length)
    share.meta["info"] = info(mean)
    if length != ROWS:
        count_type = result.dense([], torch.long)
        count = insert(share, aten.full.default, ([], length), count_type, dtype=torch.long, device=result.device)
        is_empty = insert(share, aten.eq.Scalar, (count, 0), result.dense([], torch.bool))
        share = insert(after, aten.masked_fill.Scalar, (share, is_empty, 0), result)
        share.meta["info"] = info(mean)
    for user in users:
        user.replace_input_with(mean, share)
    return share


def scaled(value: Node, before: Node, length: sympy.Symbol = ROWS) -> Node:
    """A value times the micro-batch's share of the batch."""
    result = tensor_type(value)
    dtype = result.dtype if is_inexact(result) else torch.get_default_dtype()
    return insert(before, aten.mul.Tensor, (value, _share_of(length)), result.dense(dtype=dtype))


def _share_of(length: sympy.Symbol) -> sympy.Expr:
    """b/batch for the rows, and likewise for the elements that a mask selects."""
    return IntTrueDiv(length, for_whole_batch(length))
