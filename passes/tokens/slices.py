"""Let a document go on in the next micro-batch, as in TeraPipe."""

from __future__ import annotations

from dataclasses import replace

import sympy
import torch
from torch.fx import Node

from pipecompile.ir.ctx import Op
from pipecompile.ir.graph import Joint, body, info, insert, operands, tensor_type
from pipecompile.ir.operators import arguments, set_argument
from pipecompile.ir.sizes import as_argument
from pipecompile.ir.tokens import CACHED
from pipecompile.ops.token_attention import TOKEN_ATTENTION, TOKEN_ATTENTION_BACKWARD
from pipecompile.passes.analysis.index_rules import are_equal
from pipecompile.passes.tokens.token_axis import NotTokenwiseError, described


def slice_attention(joint: Joint) -> Joint:
    """Keep each attention's keys and values on the rank for the later slices, and their gradients for the earlier.

    out = token_attention(q, k, v); dq, dk, dv = token_attention_backward(dout, q, k, v)
    becomes   out = token_attention(q, k, v, ctx.cache("0"))
              dq, dk, dv = token_attention_backward(dout, q, ctx.cache("0"), ctx.cache("0.grad"))

    That is right only if the slices run forward in their order and backward in reverse, which `is_sliced` demands.
    """
    firsts: list[Node] = []
    names: dict[Node, str] = {}
    for node in body(joint.graph):
        if node.target is TOKEN_ATTENTION:
            if not info(node).phase.is_backward:
                firsts.append(node)
            names[node] = f"attention {firsts.index(_first_run(node, firsts))}"
            set_argument(node, "cache", _cache(node, names[node]))
        elif node.target is TOKEN_ATTENTION_BACKWARD:
            name = names[operands(arguments(node)["out"])[0]]
            set_argument(node, "cache", _cache(node, name))
            set_argument(node, "cache_gradient", _cache(node, f"{name}, gradient {node.name}", is_gradient=True))
            set_argument(node, "key", None)
            set_argument(node, "value", None)
    return replace(joint, is_sliced=True)


def _first_run(node: Node, firsts: list[Node]) -> Node:
    """Under the model's own checkpointing, attention runs again in the backward pass, when the slices are reversed."""
    if not info(node).phase.is_backward:
        return node
    for first in firsts:
        pairs = ((arguments(first)[name], arguments(node)[name]) for name in ("key", "value"))
        if all(are_equal(*pair) for pair in pairs):
            return first
    raise NotTokenwiseError(f"{described(node)} runs only in the backward pass")


def _cache(node: Node, name: str, is_gradient: bool = False) -> Node:
    key, value = (tensor_type(arguments(node)[operand]) for operand in ("key", "value"))
    if key.shape != value.shape:
        raise NotTokenwiseError(f"{described(node)} has keys and values of different widths")
    dtype = torch.promote_types(key.dtype, torch.float32) if is_gradient else key.dtype
    cache = key.dense([sympy.Integer(2), CACHED, key.shape[1], key.shape[3]], dtype)
    return insert(node, Op.CACHE, (name, as_argument(cache.shape), dtype), cache)
