"""Each operator's floating-point operations and memory traffic, as expressions in the size symbols."""

from __future__ import annotations

import sympy
from torch.fx import Node

from pipecompile.ir.graph import info, is_eager, method, operands, result_types, tensor_type
from pipecompile.ir.operators import arguments, is_getitem, is_view, op_name
from pipecompile.ir.sizes import Sizes, concrete

CHEAP_FLOPS_PER_BYTE = 2

_LEFT_FACTOR = {"mm": 0, "bmm": 0, "mv": 0, "dot": 0, "addmm": 1, "addmm_": 1, "baddbmm": 1, "addmv": 1}
_LOOKUPS = ("embedding", "index", "index_select", "gather")


def is_free(node: Node) -> bool:
    """Whether a node does no work on any element."""
    return is_view(node) or is_getitem(node) or method(node) not in (None, "accumulate")


def flops(node: Node) -> sympy.Expr:
    """A multiplication and an addition count as two; any other operator does one per element of its result."""
    name, given = op_name(node), arguments(node)
    if is_free(node):
        return sympy.S.Zero
    if is_eager(node):
        return info(node).flops
    if name in _LEFT_FACTOR:
        left, right = (
            tensor_type(factor) for factor in node.args[_LEFT_FACTOR[name] :][:2] if isinstance(factor, Node)
        )
        return 2 * left.numel * (right.shape[-1] if len(right.shape) > 1 else 1)
    if name in ("convolution", "convolution_backward"):
        wide = given["input"] if given["transposed"] else given.get("grad_output", node)
        passes = sum(given["output_mask"][:2]) if "output_mask" in given else 1
        return 2 * passes * tensor_type(wide).numel * sympy.Mul(*tensor_type(given["weight"]).shape[1:])
    if name.startswith("_scaled_dot_product"):
        query, key, value = (tensor_type(given[part]).shape for part in ("query", "key", "value"))
        scores = sympy.Mul(*query[:-1], key[-2])
        products = 3 * query[-1] + 2 * value[-1] if name.endswith("backward") else query[-1] + value[-1]
        return 2 * scores * products
    if name in ("ctx.accumulate", "index_add_"):
        return tensor_type(operands(node)[-1]).numel
    return sympy.Add(*(result.numel for result in result_types(node)))


def traffic(node: Node) -> sympy.Expr:
    """Bytes read and written. A lookup touches only the rows that it needs."""
    if is_free(node):
        return sympy.S.Zero
    name, read = op_name(node), operands(node)
    if name in _LOOKUPS:
        touched = [node, node]
    elif name in ("ctx.accumulate", "index_add_"):
        touched = [read[-1]] * 3
    else:
        touched = [*read, node]
    return sympy.Add(*(result.numel * result.dtype.itemsize for each in touched for result in result_types(each)))


def is_cheap(node: Node, sizes: Sizes) -> bool:
    """Whether computing a value again takes about as long as moving it would."""
    return not is_eager(node) and concrete(flops(node), sizes) <= CHEAP_FLOPS_PER_BYTE * concrete(traffic(node), sizes)
