"""Which operators Inductor may compile. Any other runs as it does in eager mode, with the same kernel and errors."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import torch
from torch.fx import Node

from pipecompile.ir.ctx import SOURCES, Op
from pipecompile.ir.graph import Phase, ctx_key, ctx_op, info, operands, result_types, tensor_type
from pipecompile.ir.operators import has_effect, has_tag, is_getitem, is_random, op_name, storage_of
from pipecompile.ir.stage import StageGraphs

_LOOPS = frozenset(
    {"sum", "mean", "var", "var_mean", "amax", "amin", "logsumexp", "native_layer_norm", "native_layer_norm_backward"}
    | {"_softmax", "_safe_softmax", "_log_softmax", "_softmax_backward_data", "_log_softmax_backward_data"}
    | {"_to_copy", "cat", "stack", "constant_pad_nd", "slice_backward", "select_backward", "slice_scatter"}
    | {"select_scatter", "hardswish", "hardswish_backward", "hardsigmoid_backward", "hardtanh_backward"}
    | {"elu_backward", "leaky_relu_backward", "mish_backward", "softplus_backward", "nll_loss_backward"}
)
"""Beside those tagged as pointwise. An index out of range would abort compiled code, so the only operator here that
takes indices is `nll_loss_backward`, whose forward has checked them."""
_ROUNDING = frozenset({"round", "floor", "ceil", "trunc", "frac", "floor_divide", "remainder", "fmod"})
_DTYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.bool)
"""Of results. With integers a division by zero must raise."""


def fusible(stage: StageGraphs) -> set[Node]:
    """The operators that Inductor may fuse, and the nodes that take their results apart."""
    nodes = stage.nodes()
    devices = {result.device.type for node in nodes for result in result_types(node)}
    device = "cuda" if "cuda" in devices else "cpu"
    loops = {node for node in nodes if _is_loop(node, device)}
    exact = _without_weights(nodes) | _ancestors(filter(_rounds, nodes), nodes, lambda node: node in loops)
    if Phase.R in stage.graphs:
        exact |= _ancestors(filter(_looks_for_ties, nodes), nodes, lambda node: True)
    chosen = {node for node in loops if node.name not in exact}
    return chosen | {node for node in nodes if is_getitem(node) and operands(node)[0] in chosen}


def _is_loop(node: Node, device: str) -> bool:
    if getattr(node.target, "namespace", None) != "aten" or has_effect(node) or is_random(node):
        return False
    results, given = result_types(node), [each for operand in operands(node) for each in result_types(operand)]
    return (
        (has_tag(node, torch.Tag.pointwise) or op_name(node) in _LOOPS)
        and all(each.dtype in _DTYPES for each in results)
        and all(each.device.type == device and not each.dtype.is_complex for each in (*results, *given))
    )


def _without_weights(nodes: Iterable[Node]) -> set[str]:
    """Masks and tables of positions are cheap, and their last bit may decide a comparison."""
    found: set[Node] = set()
    for node in nodes:
        is_source = ctx_op(node) in (*SOURCES, Op.PREPARED) and ctx_op(node) is not Op.WEIGHT
        if is_source or (node.op == "call_function" and found.issuperset(operands(node))):
            found.add(node)
    return {node.name for node in found}


def _rounds(node: Node) -> bool:
    """Such an operator turns an error in the last bit into a whole step, as in quantization."""
    if op_name(node) != "_to_copy":
        return op_name(node) in _ROUNDING or node.kwargs.get("rounding_mode") is not None
    return tensor_type(node).dtype not in _DTYPES or _is_round_trip(node)


def _is_round_trip(cast: Node) -> bool:
    """As in `x.half().float()`, which torch 2.11 compiles to `x`."""
    if op_name(narrow := storage_of(operands(cast)[0])) != "_to_copy":
        return False
    before, between, after = (tensor_type(each).dtype for each in (operands(narrow)[0], narrow, cast))
    return between.is_floating_point and between.itemsize < min(before.itemsize, after.itemsize)


def _looks_for_ties(node: Node) -> bool:
    """The derivative of a maximum compares it with its operand, so F and R must agree on that to the last bit."""
    floats = [each for each in operands(node) if any(value.dtype.is_floating_point for value in result_types(each))]
    return op_name(node) in ("eq", "ne") and info(node).phase.is_backward and len(floats) == 2


def _ancestors(roots: Iterable[Node], nodes: Iterable[Node], enters: Callable[[Node], bool]) -> set[str]:
    """By name, which a recomputed node shares with its original. The walk passes through views and saved values."""
    savers: dict[str, list[Node]] = {}
    for node in nodes:
        if ctx_op(node) in (Op.SAVE, Op.CHECKPOINT):
            savers.setdefault(ctx_key(node), []).extend(operands(node))
    found = set(stack := list(roots))
    while stack:
        node = stack.pop()
        for each in savers.get(ctx_key(node), []) if ctx_op(node) is Op.LOAD else operands(node):
            is_passive = getattr(each.target, "is_view", False) or is_getitem(each) or ctx_op(each) is Op.LOAD
            if each not in found and (is_passive or enters(each)):
                found.add(each)
                stack.append(each)
    return {node.name for node in found}
