"""Let a stage run on a micro-batch that has no images, or in which a mask selects nothing."""

from __future__ import annotations

import torch
from torch.fx import Node

from pipecompile.ir.graph import Phase, ancestors, body, insert, operands, result_types, tensor_type
from pipecompile.ir.operators import op_name
from pipecompile.ir.sizes import as_argument, has_rows, selection_symbols
from pipecompile.ir.stage import StageGraphs
from pipecompile.ops.unless_empty import EXTREME_OR_ZERO, UNLESS_EMPTY

aten = torch.ops.aten


def allow_empty(stage: StageGraphs) -> StageGraphs:
    """Spell out the sizes that an empty tensor leaves ambiguous, and skip the kernels that would fail on one.

    y = attention(reshape(x, [n, -1, 8]))   becomes   y = unless_empty_attention(reshape(x, [n, 5, 8]))
    """
    for phase, graph in stage.graphs.items():
        for node in body(graph) if phase is not Phase.PREPARE else ():
            if op_name(node) == "reshape" and _may_be_empty(node):
                node.update_arg(1, as_argument(tensor_type(node).shape))
            elif node.target in UNLESS_EMPTY and _may_be_empty(operands(node)[0]):
                node.target = UNLESS_EMPTY[node.target]
            elif op_name(node) == "_assert_async":
                _hold_if_empty(node)
    return stage


def _hold_if_empty(assertion: Node) -> None:
    """An assertion about the images says nothing of a micro-batch that has none.

    assert(x.mean() < 1)   becomes   assert((x.mean() < 1) | (x.numel() == 0))
    """
    holds = operands(assertion)[0]
    summaries = ancestors([holds], skip=_has_rows)
    sources = [operand for node in summaries for operand in operands(node) if _has_rows(operand)]
    if not sources or not all(map(_may_be_empty, sources)):
        return
    for node in summaries:
        if node.target in EXTREME_OR_ZERO and _is_only_asserted(node):
            node.target = EXTREME_OR_ZERO[node.target]
    result, size = tensor_type(holds), sum(part.numel for source in sources for part in result_types(source))
    count_type = result.dense([], torch.long)
    count = insert(assertion, aten.full.default, ([], size), count_type, dtype=torch.long, device=result.device)
    is_empty = insert(assertion, aten.eq.Scalar, (count, 0), result.dense([], torch.bool))
    assertion.update_arg(
        0, insert(assertion, aten.logical_or.default, (holds, is_empty), result.dense(dtype=torch.bool))
    )


def _is_only_asserted(node: Node) -> bool:
    return op_name(node) == "_assert_async" or (bool(node.users) and all(map(_is_only_asserted, node.users)))


def _has_rows(node: Node) -> bool:
    return any(has_rows(result.numel) for result in result_types(node))


def _may_be_empty(node: Node) -> bool:
    return any(selection_symbols(result.numel) for result in result_types(node))
