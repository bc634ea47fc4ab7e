"""Each operator's floating-point operations and memory traffic, as expressions in the size symbols."""

from __future__ import annotations

from functools import lru_cache

import sympy
from torch.fx import Node

from pipecompile.costs.arithmetic import TOKEN_ATTENTION_NAMES, counted_flops
from pipecompile.costs.memory_bound import FILLS, is_memory_bound
from pipecompile.ir.ctx import Op
from pipecompile.ir.graph import TensorType, ctx_op, info, is_eager, operands, result_types, tensor_type
from pipecompile.ir.operators import arguments, is_getitem, is_view, op_name
from pipecompile.ir.sizes import Sizes, concrete

CHEAP_FLOPS_PER_BYTE = 2

_ROW_READS = ("embedding", "index", "_unsafe_index", "index_select", "gather", "take")
_BAG_READS = ("_embedding_bag", "_embedding_bag_forward_only")


def is_free(node: Node) -> bool:
    """Whether a node does no work on any element."""
    return is_view(node) or is_getitem(node) or ctx_op(node) not in (None, Op.ACCUMULATE)


def is_guessed(node: Node) -> bool:
    """Whether nothing is known of an operator's work, so that it is priced as if it only moved its data."""
    return not (is_free(node) or is_eager(node) or is_memory_bound(node)) and counted_flops(node) is None


def flops(node: Node) -> sympy.Expr:
    """An operator that has no formula of its own does one operation per element of its result."""
    if is_free(node):
        return sympy.S.Zero
    if is_eager(node):
        return info(node).flops
    if (counted := counted_flops(node)) is not None:
        return counted
    if _adds_to_gradient(node):
        return tensor_type(operands(node)[-1]).numel
    return sympy.Add(*(result.numel for result in result_types(node)))


def traffic(node: Node) -> sympy.Expr:
    """Bytes read and written. A lookup touches only the rows that it needs."""
    if is_free(node):
        return sympy.S.Zero
    name = op_name(node)
    read = [value for operand in operands(node) for value in result_types(operand)]
    if _adds_to_gradient(node):
        return stored_bytes(read[-1]) + 2 * _dense_bytes(read[-1])
    if name in ("addmm_", "pipecompile::addmm_"):  # they have no result, but write their total
        return sympy.Add(*map(stored_bytes, read), _dense_bytes(read[0]))
    written = sympy.Add(*map(_dense_bytes, result_types(node)))
    if name in FILLS:
        return written
    if name in _ROW_READS:
        return 2 * written
    if name in _BAG_READS:
        return flops(node) * read[0].dtype.itemsize + written
    if name in TOKEN_ATTENTION_NAMES:
        return _token_attention_reads(node) + written
    return sympy.Add(*map(stored_bytes, read), written)


def is_cheap(node: Node, sizes: Sizes) -> bool:
    """Whether computing a value again is known to take about as long as moving it would."""
    if is_eager(node) or is_guessed(node):
        return False
    return concrete(flops(node), sizes) <= CHEAP_FLOPS_PER_BYTE * concrete(traffic(node), sizes)


def _adds_to_gradient(node: Node) -> bool:
    """Such a node has no result, and works only on as many elements as its last operand has."""
    return ctx_op(node) is Op.ACCUMULATE or op_name(node) == "index_add_"


def _token_attention_reads(node: Node) -> sympy.Expr:
    """Of the step's cache it touches only its own tokens and about `span` before them. The gradient is also written."""
    given = arguments(node)
    passes = {given["cache"]: 1, given.get("cache_gradient"): 2}
    total = sympy.S.Zero
    for operand in operands(node):
        value = tensor_type(operand)
        if operand in passes:
            halves, _, heads, features = value.shape
            tokens = tensor_type(given["query"]).shape[2] + given["span"]
            total += passes[operand] * halves * tokens * heads * features * value.dtype.itemsize
        else:
            total += stored_bytes(value)
    return total


def _dense_bytes(value: TensorType) -> sympy.Expr:
    return value.numel * value.dtype.itemsize


@lru_cache(maxsize=4096)
def stored_bytes(value: TensorType) -> sympy.Expr:
    """An axis that is expanded has a stride of 0, and takes no memory."""
    stored = (size for size, stride in zip(value.shape, value.strides, strict=True) if stride != 0)
    return sympy.Mul(*stored) * value.dtype.itemsize
