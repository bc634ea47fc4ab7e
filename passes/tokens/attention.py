"""Recognize PyTorch's fused attention kernels, which are the one place where tokens may read each other."""

from __future__ import annotations

from typing import NamedTuple

from torch.fx import Node

from pipecompile.ir.graph import operands, tensor_type
from pipecompile.ir.operators import arguments, is_getitem, op_name
from pipecompile.ir.sizes import ROWS
from pipecompile.passes.tokens.extents import extent_of

_KERNELS = frozenset(
    f"_scaled_dot_product_{name}"
    for name in ("flash_attention_for_cpu", "flash_attention", "efficient_attention", "cudnn_attention")
)
TOKENS = 2
"""The axis of the tokens in [rows, heads, tokens, features]."""


class Attention(NamedTuple):
    """The arguments of a kernel."""

    query: Node
    key: Node
    value: Node
    mask: Node | None
    is_causal: bool
    dropout_p: float
    scale: float | None


def is_attention(node: Node) -> bool:
    return op_name(node) in _KERNELS


def is_attention_backward(node: Node) -> bool:
    return op_name(node).endswith("_backward") and op_name(node).removesuffix("_backward") in _KERNELS


def attention_of(node: Node) -> Attention:
    given = arguments(node)
    mask = given.get("attn_mask", given.get("attn_bias"))
    query, key, value = given["query"], given["key"], given["value"]
    return Attention(query, key, value, mask, given["is_causal"], given["dropout_p"], given["scale"])


def forward_of(backward: Node) -> Node:
    return operands(arguments(backward)["out"])[0]


def is_replaceable(node: Node, has_rows: bool) -> bool:
    """Whether it is attention among one row's tokens, of which the model reads only the usual results."""
    call = attention_of(node)
    extent, rows = extent_of(call.query), ROWS if has_rows else 1
    if extent is None or (call.mask is not None and call.is_causal):
        return False
    if call.dropout_p and tensor_type(call.query).device.type == "cpu":  # token attention has dropout only on CUDA
        return False
    for shape in (tensor_type(operand).shape for operand in (call.query, call.key, call.value)):
        if len(shape) != 4 or (shape[0], shape[TOKENS]) != (rows, extent.length):
            return False
    if is_attention_backward(node):
        out = arguments(node)["out"]
        return is_getitem(out) and is_attention(forward_of(node)) and all(part.args[1] != 3 for part in node.users)
    return all(is_attention_backward(user) for part in node.users if part.args[1] != 0 for user in part.users)
