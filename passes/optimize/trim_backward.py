"""Spare passes over memory that autograd's formulas make, since each of them knows only its own operator."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node

from pipecompile.ir.graph import Joint, TensorType, body, info, insert, operands, tensor_type
from pipecompile.ir.operators import arguments, op_name, remove_dead_nodes

aten = torch.ops.aten
_BY_NUMBER = (aten.mul.Scalar, aten.div.Scalar)


def trim_backward(joint: Joint) -> Joint:
    """The derivative of a norm's mean of squares takes five passes over the activations. It needs one:

    dx = dx + (expand(d) / n) * (x**1 * 2)   becomes   dx = addcmul(dx, d / n * 2, x)

    In half precision the results would be rounded otherwise than eager's, so there only copies are spared.
    """
    for rule in (_drop_first_power, _stack_in_place, _join_slices, _scale_smaller_factor, _multiply_and_add):
        for node in body(joint.graph):
            if info(node).phase.is_backward and (simpler := rule(node)) is not None:
                node.replace_all_uses_with(simpler)
        remove_dead_nodes(joint.graph)
    return joint


def _drop_first_power(node: Node) -> Node | None:
    is_first = node.target is aten.pow.Tensor_Scalar and node.args[1] == 1
    if not is_first or tensor_type(base := operands(node)[0]) != tensor_type(node):
        return None
    return base if all(user.target in _BY_NUMBER and _may_read(user, base) for user in node.users) else None


def _stack_in_place(node: Node) -> Node | None:
    """clone(permute(stack(parts)))   becomes   stack(permute(part) for part in parts), as behind a fused q, k and v."""
    if op_name(node) != "clone" or node.kwargs.get("memory_format") is not torch.contiguous_format:
        return None
    if op_name(permuted := operands(node)[0]) != "permute" or op_name(stack := operands(permuted)[0]) != "stack":
        return None
    parts, rank = arguments(stack)["tensors"], len(tensor_type(node).shape)
    if (
        not _only_feeds(stack, node)
        or not _only_feeds(permuted, node)
        or any(tensor_type(each).dtype != tensor_type(node).dtype for each in parts)
    ):
        return None
    new, order = arguments(stack)["dim"] % rank, [axis % rank for axis in arguments(permuted)["dims"]]
    inner = [axis - (axis > new) for axis in order if axis != new]
    views = [insert(node, aten.permute.default, (part, inner), _permuted(tensor_type(part), inner)) for part in parts]
    return insert(node, aten.stack.default, (views, order.index(new)), tensor_type(node))


def _join_slices(node: Node) -> Node | None:
    """slice_backward(a, :k) + slice_backward(b, k:)   becomes   cat([a, b]), as behind a rotary embedding."""
    parts = operands(node)
    if node.target is not aten.add.Tensor or node.kwargs or len(parts) != 2:
        return None
    for part in parts:
        if op_name(part) != "slice_backward" or tensor_type(part) != tensor_type(node) or not _only_feeds(part, node):
            return None
    low, high = sorted(map(arguments, parts), key=lambda given: given["start"] != 0)
    shape = tensor_type(node).shape
    axis = low["dim"] % len(shape)
    lengths = [tensor_type(given["grad_output"]).shape[axis] for given in (low, high)]
    is_alike = high["dim"] % len(shape) == axis and low["step"] == high["step"] == 1
    if not is_alike or (low["start"], high["start"]) != (0, lengths[0]) or sum(lengths) != shape[axis]:
        return None
    return insert(node, aten.cat.default, ([low["grad_output"], high["grad_output"]], axis), tensor_type(node))


def _scale_smaller_factor(node: Node) -> Node | None:
    """(expand(d) / n) * (x * 2)   becomes   (d / n * 2) * x"""
    if node.target is not aten.mul.Tensor or len(operands(node)) != 2 or not _is_wide(node):
        return None
    (first, numbers), (second, more) = (_without_numbers(each, node) for each in operands(node))
    for expanded, other in ((first, second), (second, first)):
        if op_name(expanded) == "expand" and tensor_type(other) == tensor_type(node) and numbers + more:
            small = operands(expanded)[0]
            for target, number in numbers + more:
                small = insert(node, target, (small, number), tensor_type(small).dense())
            return insert(node, aten.mul.Tensor, (other, small), tensor_type(node))
    return None


def _without_numbers(factor: Node, product: Node) -> tuple[Node, list[tuple[Any, Any]]]:
    numbers: list[tuple[Any, Any]] = []
    while factor.target in _BY_NUMBER and _is_wide(factor) and _only_feeds(factor, product):
        numbers.insert(0, (factor.target, factor.args[1]))
        factor = operands(factor)[0]
    return factor, numbers


def _multiply_and_add(node: Node) -> Node | None:
    if node.target is not aten.add.Tensor or node.kwargs or len(operands(node)) != 2 or not _is_wide(node):
        return None
    for total, product in (operands(node), operands(node)[::-1]):
        is_product = product.target is aten.mul.Tensor and all(isinstance(each, Node) for each in product.args)
        if (
            is_product
            and _only_feeds(product, node)
            and info(product).position == info(node).position
            and _is_wide(product)
            and tensor_type(total) == tensor_type(node)
        ):
            return insert(node, aten.addcmul.default, (total, *product.args), tensor_type(node))
    return None


def _is_wide(node: Node) -> bool:
    """Whether it and its operands are of one dtype with at least 32 bits, on one device."""
    kinds = {(tensor_type(each).dtype, tensor_type(each).device) for each in (node, *operands(node))}
    return len(kinds) == 1 and tensor_type(node).dtype in (torch.float32, torch.float64)


def _only_feeds(node: Node, reader: Node) -> bool:
    """Whether a node can be merged into the one that it leads to."""
    is_alone = info(node).phase.is_backward and len(node.users) == 1
    return is_alone and all(_may_read(reader, operand) for operand in operands(node))


def _may_read(reader: Node, value: Node) -> bool:
    """Activations only travel forward, so a backward node cannot read those of a later place."""
    return info(value).phase.is_backward or info(value).position <= info(reader).position


def _permuted(value: TensorType, order: list[int]) -> TensorType:
    shape, strides = (tuple(part[axis] for axis in order) for part in (value.shape, value.strides))
    return TensorType(shape, strides, value.dtype, value.device)
