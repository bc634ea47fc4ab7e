"""Let a stage run on a micro-batch that has no images, or in which a mask selects nothing."""

from __future__ import annotations

from torch.fx import Node

from pipecompile.ir.graph import Phase, body, operands, result_types, tensor_type
from pipecompile.ir.operators import op_name
from pipecompile.ir.sizes import selection_symbols
from pipecompile.ir.stage import StageGraphs
from pipecompile.ops.unless_empty import UNLESS_EMPTY


def allow_empty(stage: StageGraphs) -> StageGraphs:
    """Spell out the sizes that an empty tensor leaves ambiguous, and skip the kernels that would fail on one.

    y = attention(reshape(x, [n, -1, 8]))   becomes   y = unless_empty_attention(reshape(x, [n, 5, 8]))
    """
    for phase, graph in stage.graphs.items():
        for node in body(graph) if phase is not Phase.PREPARE else ():
            if op_name(node) == "reshape" and _may_be_empty(node):
                node.update_arg(1, [int(size) if size.is_Integer else size for size in tensor_type(node).shape])
            elif node.target in UNLESS_EMPTY and _may_be_empty(operands(node)[0]):
                node.target = UNLESS_EMPTY[node.target]
    return stage


def _may_be_empty(node: Node) -> bool:
    return any(selection_symbols(result.numel) for result in result_types(node))
