"""The work and the memory within the operators of `ops/head.py`, which their operands and results do not show."""

from __future__ import annotations

import math

import sympy
import torch
from torch.fx import Node

from pipecompile.ir.graph import info, tensor_type
from pipecompile.ir.operators import arguments, op_name
from pipecompile.ir.sizes import Sizes, concrete
from pipecompile.ops.head import ADD_BIAS, HEADS, LogitStep, chunk_and_block, parsed

SOFTMAX_LAUNCHES = 4
"""For a block, each way."""
_GPU = torch.device("cuda")


def head_flops(node: Node) -> sympy.Expr:
    """The products, and for each logit one operation in the softmax and in each step, each way."""
    given = arguments(node)
    width = tensor_type(given["hidden"]).shape[1]
    return _logits(node) * (2 * width * _products(node) + _passes(node) * (1 + len(parsed(given["steps"]))))


def logit_traffic(node: Node) -> sympy.Expr:
    """The bytes that move between the products, and so cannot overlap with their arithmetic."""
    if op_name(node) not in HEADS:
        return sympy.S.Zero
    sizes = _itemsizes(node)
    steps, softmax = sum(sizes[:-1]) + sum(sizes[1:]), 2 * sizes[-1]
    statistics = 12 * sizes[-1] if arguments(node)["statistics"] else 0
    derivative = steps + 2 * softmax + 2 * sizes[0] if _passes(node) == 2 else 0
    return _logits(node) * (steps + softmax + statistics + derivative)


def chunk_traffic(node: Node, sizes: Sizes) -> int:
    """What the products move beyond one pass over the operands: the logits, and the weight again for each chunk."""
    given = arguments(node)
    weight, total = tensor_type(given["weight"]), given.get("total")
    chunks, _ = _chunks_and_blocks(node, sizes)
    per_chunk = _passes(node) * weight.nbytes(sizes) + (2 * tensor_type(total).nbytes(sizes) if total else 0)
    return max(chunks - 1, 0) * per_chunk + _products(node) * concrete(_logits(node), sizes) * weight.dtype.itemsize


def head_launches(node: Node, sizes: Sizes) -> int:
    chunks, blocks = _chunks_and_blocks(node, sizes)
    return 1 + chunks * _products(node) + blocks * _passes(node) * (SOFTMAX_LAUNCHES + len(_steps(node)))


def _chunks_and_blocks(node: Node, sizes: Sizes) -> tuple[int, int]:
    """How many a GPU makes."""
    given = arguments(node)
    tokens = concrete(tensor_type(given["hidden"]).shape[0], sizes)
    chunk, block = chunk_and_block(int(tensor_type(given["weight"]).shape[0]), _GPU)
    return math.ceil(tokens / chunk), math.ceil(tokens / block)


def workspace(node: Node, sizes: Sizes) -> int:
    """The most bytes that a call holds beside its operands and results: a chunk's logits, and a block's temporaries."""
    if op_name(node) not in HEADS:
        return 0
    given = arguments(node)
    hidden, classes = tensor_type(given["hidden"]), int(tensor_type(given["weight"]).shape[0])
    device = _GPU if info(node).imitates_gpu else hidden.device
    chunk, block = (min(most, concrete(hidden.shape[0], sizes)) for most in chunk_and_block(classes, device))
    return classes * (chunk * hidden.dtype.itemsize + block * _temporaries(node))


def _temporaries(node: Node) -> int:
    """In bytes for each logit of a block. An operator's operand lives until its result exists."""
    sizes = _itemsizes(node)
    tangents = latest = peak = 0
    for step, size in zip(_steps(node), sizes[1:], strict=True):
        peak = max(peak, tangents + latest + size)
        tangents, latest = (tangents + size, 0) if step.name == "tanh" else (tangents, size)
    results = 2 if arguments(node)["statistics"] else 1
    peak = max(peak, tangents + latest + results * sizes[-1])
    if _passes(node) == 2 and sizes[-1] < torch.float32.itemsize:
        peak = max(peak, tangents + sizes[-1] + torch.float32.itemsize)
    return peak


def _steps(node: Node) -> list[LogitStep]:
    return [step for step in parsed(arguments(node)["steps"]) if step != ADD_BIAS]


def _itemsizes(node: Node) -> list[int]:
    """Of a logit after the product, and after each step."""
    sizes = [tensor_type(arguments(node)["hidden"]).dtype.itemsize]
    for step in _steps(node):
        sizes.append(step.operand.itemsize if step.name == "to" else sizes[-1])
    return sizes


def _logits(node: Node) -> sympy.Expr:
    given = arguments(node)
    return tensor_type(given["hidden"]).shape[0] * tensor_type(given["weight"]).shape[0]


def _passes(node: Node) -> int:
    return 2 if "gradient" in arguments(node) else 1


def _products(node: Node) -> int:
    given = arguments(node)
    return 1 + int(given["output_mask"][0]) + int(given["total"] is not None) if "gradient" in given else 1
