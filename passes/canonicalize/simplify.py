"""Tidy the captured graph, so that later passes meet fewer forms and the generated code has fewer lines."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from pipecompile.errors import CaptureError
from pipecompile.ir.ctx import Op
from pipecompile.ir.graph import Joint, amend, body, ctx_op, info, insert, operands, tensor_type
from pipecompile.ir.operators import arguments, fill_value, is_view, op_name, remove_dead_nodes
from pipecompile.ir.sizes import as_argument

aten = torch.ops.aten

_IDENTITIES = {"detach", "alias", "lift_fresh", "lift_fresh_copy"}
_RESHAPES = (aten.view.default, aten._unsafe_view.default, aten.reshape.default)
_LAZY_SIGNS: dict[Any, Any] = {aten._conj.default: aten.conj_physical.default, aten._neg_view.default: aten.neg.default}


def simplify(joint: Joint) -> Joint:
    """Drop operators that do nothing, and reads of a tensor that need only its shape.

    y = detach(view(view(x, [b, s, 8]), [b*s, 8])); z = zeros_like(y)
    becomes   y = reshape(x, [b*s, 8]); z = full([b*s, 8], 0)

    `reshape` replaces `view` because a received tensor may be laid out differently from the traced one.
    """
    for node in body(joint.graph):
        if ctx_op(node) in (Op.OUTPUT, Op.UPDATE):
            amend(node, position=info(operands(node)[0]).position)
        if op_name(node) == "squeeze":  # in a micro-batch of one row it would remove the rows' axis too
            node.target, node.args, node.kwargs = (
                aten.reshape.default,
                (node.args[0], as_argument(tensor_type(node).shape)),
                {},
            )
        if op_name(node) == "cat":
            _drop_empty_parts(node)
        if node.target in _LAZY_SIGNS:
            _apply_sign(node)
        if node.target in _RESHAPES:
            node.target = aten.reshape.default
            if (inner := operands(node)[0]).target is aten.reshape.default:
                node.replace_input_with(inner, operands(inner)[0])
        if (simpler := _unchanged_operand(node) or _fill(node)) is not None:
            node.replace_all_uses_with(simpler)
        elif op_name(node) in ("as_strided", "as_strided_scatter"):
            _pin_strides(node)
    remove_dead_nodes(joint.graph)
    keep_gradients_flowing_back(body(joint.graph))
    return joint


def _drop_empty_parts(node: Node) -> None:
    """cat([empty, keys]), with which a key-value cache begins, becomes clone(keys)."""
    result, given = tensor_type(node), arguments(node)["tensors"]
    parts = [part for part in given if tensor_type(part).shape != (0,)]
    if len(parts) == 1 < len(given) and tensor_type(parts[0]).dtype == result.dtype and result == result.dense():
        node.target, node.args, node.kwargs = (
            aten.clone.default,
            (parts[0],),
            {"memory_format": torch.contiguous_format},
        )


def _apply_sign(node: Node) -> None:
    """These views only set a flag on the tensor, which a transfer would lose."""
    if not operands(node):  # of a Python number
        value = tensor_type(node)
        node.update_arg(0, insert(node, aten.scalar_tensor.default, node.args, value, dtype=value.dtype))
    node.target = _LAZY_SIGNS[node.target]


def _unchanged_operand(node: Node) -> Node | None:
    if not operands(node):
        return None
    name, operand = op_name(node), operands(node)[0]
    if name in _IDENTITIES:
        return operand
    if (
        name in ("reshape", "expand", "slice", "slice_backward")
        and tensor_type(node).shape == tensor_type(operand).shape
    ):
        return operand
    if name == "clone" and not node.kwargs and tensor_type(node) == tensor_type(operand) and _is_whole(operand):
        return operand
    if name == "slice_scatter" and tensor_type(node) == tensor_type(operands(node)[-1]):
        return operands(node)[-1]
    if name == "t" and op_name(operand) == "t":
        return operands(operand)[0]
    return None


def _is_whole(node: Node) -> bool:
    """Whether a value covers all of the memory that it looks at."""
    while op_name(node) in ("reshape", "t", "transpose", "permute", "unsqueeze"):
        node = operands(node)[0]
    return not is_view(node)


def _fill(node: Node) -> Node | None:
    name = op_name(node)
    value = 0 if name in ("empty_like", "new_empty") else fill_value(node)
    if value is None or not (name.startswith("new_") or name.endswith("_like")):
        return None
    result = tensor_type(node)
    if result.strides != result.dense().strides:
        return None
    return insert(
        node, aten.full.default, (as_argument(result.shape), value), result, dtype=result.dtype, device=result.device
    )


def _pin_strides(node: Node) -> None:
    """`as_strided` reads memory, not elements, so its operand is first copied into the layout that was traced."""
    operand = operands(node)[0]
    layout = tensor_type(operand)
    if not _is_whole(operand):
        raise CaptureError(
            f"as_strided is applied to a part of a larger tensor, at {info(node).origin}. Call .clone() first."
        )
    shape, strides = as_argument(layout.shape), as_argument(layout.strides)
    empty = insert(node, aten.empty_strided.default, (shape, strides), layout, dtype=layout.dtype, device=layout.device)
    node.update_arg(0, insert(node, aten.copy.default, (empty, operand), layout))


def keep_gradients_flowing_back(nodes: Sequence[Node]) -> None:
    """Place none of these nodes later in the model than a backward node among them that it reads."""
    backward = {node for node in nodes if info(node).phase.is_backward}
    for node in nodes:
        earlier = [info(operand).position for operand in operands(node) if operand in backward]
        if earlier and min(earlier) < info(node).position:
            amend(node, position=min(earlier))
