"""A smaller call of the same operator, to be timed in the place of one that is too large.

mm(bf16[4096, 4096], bf16[4096, 128256])   becomes   mm(bf16[4096, 4096], bf16[4096, 8000])
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import sympy
import torch
from torch.fx import Node

from pipecompile.costs.memory_bound import family
from pipecompile.ir.ctx import Op
from pipecompile.ir.graph import (
    TensorType,
    amend,
    call_ctx,
    context,
    ctx_op,
    info,
    new_graph,
    operands,
    result_types,
    tensor_type,
)
from pipecompile.ir.operators import has_tag, op_name
from pipecompile.ir.sizes import Sizes, concrete

TILE = 64
"""A size keeps its remainder by this, since an odd size gets a slower kernel."""

_SHRINKABLE = frozenset(
    {"mm", "bmm", "addmm", "addmm_", "pipecompile::addmm_", "baddbmm", "_grouped_mm"}
    | {"transformers::grouped_mm_fallback", "add_", "_to_copy", "copy", "silu", "zeros_like"}
    | {"pipecompile::head_loss"}
    | {"_softmax", "_safe_softmax", "_log_softmax", "logsumexp", "sum", "mean", "amax", "nll_loss"}
    | {"pipecompile::softmax_gradient", "pipecompile::logit_statistics", "embedding", "index_add_"}
)
"""Beside aten's pointwise ones. They take no size as an argument, and ask only that some of their axes be equal."""


def shrunk(node: Node, sizes: Sizes, fits: Callable[[Node], bool]) -> Node | None:
    """Halve the longest axes until the call fits. The result is a node in a graph of its own."""
    is_pointwise = has_tag(node, torch.Tag.pointwise) and "::" not in op_name(node)
    if not (is_pointwise or ctx_op(node) is Op.ACCUMULATE or family(node) in _SHRINKABLE):
        return None
    while not fits(node):
        values = [value for source in (*operands(node), node) for value in result_types(source)]
        longest = max((concrete(size, sizes) for value in values for size in value.shape), default=0)
        if longest < 2 * TILE:
            return None
        node = _resized(node, sizes, longest, longest // 2 // TILE * TILE + longest % TILE)
    return node


def _resized(node: Node, sizes: Sizes, old: int, new: int) -> Node:
    """A copy of the node in which every axis of size `old` has size `new`."""
    graph = new_graph()

    def resize(value: TensorType) -> TensorType:
        shape = [new if concrete(size, sizes) == old else concrete(size, sizes) for size in value.shape]
        strides, step = [0] * len(shape), 1
        for axis in reversed(value.order(sizes)):
            if value.strides[axis] != 0:
                strides[axis] = step
                step *= shape[axis]
        return replace(value, shape=tuple(map(sympy.Integer, shape)), strides=tuple(map(sympy.Integer, strides)))

    def source(operand: Node) -> Node:
        if operand.op == "placeholder":
            return context(graph)
        made = call_ctx(graph, Op.INPUT, operand.name)
        made.meta["info"] = replace(info(operand), type=resize(tensor_type(operand)))
        return made

    copy = graph.node_copy(node, source)
    result = info(node).type
    if isinstance(result, tuple):
        amend(copy, type=tuple(part and resize(part) for part in result))
    elif result is not None:
        amend(copy, type=resize(result))
    return copy
