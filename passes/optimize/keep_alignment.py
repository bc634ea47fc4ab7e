"""Keep the operands of CUDA's fused attention aligned, wherever a cut falls."""

from __future__ import annotations

from torch.fx import Node

from pipecompile.ir.graph import Joint, Phase, TensorType, amend, body, info, operands
from pipecompile.ir.operators import arguments, is_view, op_name, remove_dead_nodes
from pipecompile.passes.analysis.placements import quotient
from pipecompile.passes.analysis.units import floating_nodes

ALIGNMENT = 16
"""The kernels demand that every stride but the last is a multiple of this many bytes."""
_KERNELS = tuple(f"_scaled_dot_product_{name}_attention" for name in ("efficient", "flash", "cudnn"))
_ALIGNED_ARGUMENTS = ("query", "key", "value", "attn_bias")


def keep_alignment(joint: Joint) -> Joint:
    """Take a view that owes its alignment to a wider tensor at the kernel, so that the wider tensor crosses a cut.

    bias = pad(bias, [0, 3])[..., :5] | y = attention(q, k, v, bias)
    becomes   wide = pad(bias, [0, 3]) | y = attention(q, k, v, wide[..., :5])

    A value arrives in the next stage without its gaps, so there the rows of the view would be five elements apart.
    """
    floating = floating_nodes(joint)
    copies: dict[tuple[Node, int], Node] = {}
    for kernel in body(joint.graph):
        if not op_name(kernel).startswith(_KERNELS):
            continue
        position = info(kernel).position
        for operand in dict.fromkeys(map(arguments(kernel).get, _ALIGNED_ARGUMENTS)):
            if operand is None or operand in floating:  # each stage makes those for itself
                continue
            views = _views_behind(operand)
            is_new = (operand, position) not in copies
            if is_new and info(kernel).phase is Phase.F and not all(map(_is_aligned_without_gaps, views)):
                copies[operand, position] = _repeated_at(kernel, views)
            kernel.replace_input_with(operand, copies.get((operand, position), operand))  # the derivative's too
    remove_dead_nodes(joint.graph)
    return joint


def _views_behind(node: Node) -> list[Node]:
    """Those that lead from an allocation to this value, in their order."""
    views = []
    while is_view(node):
        views.append(node)
        node = operands(node)[0]
    return views[::-1]


def _is_aligned_without_gaps(view: Node) -> bool:
    value = info(view).type
    if not isinstance(value, TensorType):  # a split, whose parts are judged one by one
        return True
    innermost = [size for size, stride in zip(value.shape, value.strides, strict=True) if stride == 1]
    return any(quotient(size * value.dtype.itemsize, ALIGNMENT) is not None for size in innermost)


def _repeated_at(kernel: Node, views: list[Node]) -> Node:
    """No cut falls between nodes of one position."""
    copies: dict[Node, Node] = {}
    for view in views:
        with kernel.graph.inserting_before(kernel):
            copies[view] = kernel.graph.node_copy(view, lambda node: copies.get(node, node))
        amend(copies[view], position=info(kernel).position)
    return copies[views[-1]]
