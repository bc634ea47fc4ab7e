"""Which operators can make a run of one axis of their result from the same run of their operands.

An operator that is not listed here is given the pieces joined: that costs memory, never correctness.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import sympy
import torch
from torch.fx import Node

from pipecompile.ir.graph import TensorType, info, operands, tensor_type
from pipecompile.ir.operators import arguments, has_tag, is_random, op_name

Axes = dict[Node, int]
"""The operands that are taken in pieces, each with the axis. The others are taken whole."""

_IN_PLACE_PRODUCTS = ("addmm_", "pipecompile::addmm_")
PRODUCTS = ("mm", "addmm", "bmm", *_IN_PLACE_PRODUCTS)
SHAPE_ARGUMENTS = {"reshape": "shape", "expand": "size", "full": "size"} | dict.fromkeys(
    ("slice_backward", "select_backward"), "input_sizes"
)
"""The argument that spells out the result's shape."""
_ELEMENTWISE = ("_to_copy", "masked_fill", "where", "expand", "full")


def operand_axes(node: Node, axis: int) -> Axes | None:
    """What a run of this axis of the result is made from. None if it may need all of an operand's."""
    name, given = op_name(node), arguments(node)
    if name in PRODUCTS:
        return _factor_axes(node, axis)
    if not isinstance(info(node).type, TensorType) or not given or is_random(node):
        return None
    shape = tensor_type(node).shape
    if name in _ELEMENTWISE or has_tag(node, torch.Tag.pointwise):
        return _broadcast(operands(node), shape, axis)
    if name in ("index", "index_put"):
        return _indexed_axes(given, shape, axis)
    source = _source_axis(node, axis) if operands(node) else None
    return None if source is None else {operands(node)[0]: source}


def summed_axes(node: Node) -> list[Axes]:
    """The ways of taking the operands in pieces such that the pieces' results add up."""
    if op_name(node) == "sum":
        return [{operands(node)[0]: axis} for axis in summed_dims(node)]
    if op_name(node) not in PRODUCTS or op_name(node) in _IN_PLACE_PRODUCTS or not _is_plain_product(node):
        return []
    left, right = factors(node)
    return [{left: _rank(left) - 1, right: _rank(right) - 2}]


def summed_dims(node: Node) -> list[int]:
    rank = _rank(operands(node)[0])
    return sorted(dim % rank for dim in arguments(node).get("dim") or range(rank)) if rank else []


def factors(product: Node) -> tuple[Node, Node]:
    left, right = product.args[-2:]
    assert isinstance(left, Node) and isinstance(right, Node)
    return left, right


def reshaped_axis(before: TensorType, axis: int, after: TensorType) -> int | None:
    """Where a reshape leaves an axis, if it leaves it whole."""
    inner = sympy.expand(sympy.Mul(*before.shape[axis + 1 :]))
    same = (at for at, size in enumerate(after.shape) if size == before.shape[axis])
    return next((at for at in same if sympy.expand(sympy.Mul(*after.shape[at + 1 :])) == inner), None)


def _is_plain_product(node: Node) -> bool:
    return not node.kwargs and len(set(node.args)) == len(node.args)


def _factor_axes(node: Node, axis: int) -> Axes | None:
    if not _is_plain_product(node):
        return None
    left, right = factors(node)
    shape = (*tensor_type(left).shape[:-1], tensor_type(right).shape[-1])
    if axis < len(shape) - 2:
        return None
    return {right if axis == len(shape) - 1 else left: axis} | _broadcast(operands(node)[:-2], shape, axis)


def _broadcast(nodes: Iterable[Node], shape: tuple[sympy.Expr, ...], axis: int) -> Axes:
    aligned = {node: axis - len(shape) + _rank(node) for node in nodes}
    return {node: at for node, at in aligned.items() if at >= 0 and tensor_type(node).shape[at] != 1}


def _indexed_axes(given: dict[str, Any], shape: tuple[sympy.Expr, ...], axis: int) -> Axes | None:
    """`logits[mask]` and its gradient: the axes after those that are indexed."""
    is_mask = [
        index is not None and tensor_type(index).dtype in (torch.bool, torch.uint8) for index in given["indices"]
    ]
    indexed = sum(_rank(index) if mask else 1 for index, mask in zip(given["indices"], is_mask, strict=True))
    if axis - len(shape) + _rank(given["self"]) < indexed:
        return None
    return _broadcast([given[name] for name in ("self", "values") if name in given], shape, axis)


def _source_axis(node: Node, axis: int) -> int | None:
    """For the operators that only move or add up the other axes of one operand."""
    name, given, rank = op_name(node), arguments(node), _rank(node)
    if name == "reshape":
        return reshaped_axis(tensor_type(node), axis, tensor_type(operands(node)[0]))
    if name == "t":
        return rank - 1 - axis
    if name == "transpose":
        first, second = given["dim0"] % rank, given["dim1"] % rank
        return {first: second, second: first}.get(axis, axis)
    if name == "permute":
        return int(given["dims"][axis] % rank)
    if name in ("slice", "slice_backward"):
        return None if given["dim"] % rank == axis else axis
    if name in ("unsqueeze", "select_backward"):
        return None if given["dim"] % rank == axis else axis - (given["dim"] % rank < axis)
    if name == "select":
        return axis + (given["dim"] % (rank + 1) <= axis)
    if name == "sum":
        kept = [at for at in range(_rank(operands(node)[0])) if at not in summed_dims(node)]
        return (axis if axis in kept else None) if given.get("keepdim") else kept[axis]
    return None


def _rank(node: Node) -> int:
    return len(tensor_type(node).shape)
