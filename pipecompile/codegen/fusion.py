"""Decide which blocks Inductor compiles, and which of their operators it may fuse.

Any other operator runs inside the compiled block as it does in eager mode, with the same kernel and the same errors.
"""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from pipecompile.codegen.text import literal
from pipecompile.compat.inductor import operator_name
from pipecompile.ir.block import Block, Bundle, unbundled
from pipecompile.ir.ctx import SOURCES, Op
from pipecompile.ir.fusion import BlockSpec, OperatorSpec, TensorLayout
from pipecompile.ir.graph import Phase, TensorType, body, ctx_key, ctx_op, info, operands, result_types, tensor_type
from pipecompile.ir.operators import has_effect, has_tag, is_getitem, is_random, op_name, schema, storage_of
from pipecompile.ir.stage import StageGraphs

MIN_FUSIBLE = 2
"""A block with fewer operators to fuse has nothing to gain, and runs as it is."""

_LOOPS = frozenset(
    {"sum", "mean", "var", "var_mean", "amax", "amin", "logsumexp", "native_layer_norm", "native_layer_norm_backward"}
    | {"_softmax", "_safe_softmax", "_log_softmax", "_softmax_backward_data", "_log_softmax_backward_data"}
    | {"_to_copy", "cat", "stack", "constant_pad_nd", "slice_backward", "select_backward", "slice_scatter"}
    | {"select_scatter", "hardswish", "hardswish_backward", "hardsigmoid_backward", "hardtanh_backward"}
    | {"elu_backward", "leaky_relu_backward", "mish_backward", "softplus_backward", "nll_loss_backward"}
    | {"_fused_rms_norm", "_fused_rms_norm_backward"}
)
"""The fusible operators, beside those tagged as pointwise. None may look up an index, for one that is out of range
would abort a generated kernel. `nll_loss_backward` only compares its labels."""
_FILLS = frozenset({"zeros", "zeros_like", "new_zeros", "ones", "ones_like", "full", "full_like", "scalar_tensor"})
"""Generated code gives exactly their values, and needs no memory for them."""
_PRODUCTS = frozenset({"mm", "bmm", "addmm"})
"""Inductor calls the same library kernels for them, and more directly than a fallback does."""
_VIEWS = frozenset(
    {"reshape", "view", "t", "transpose", "permute", "expand", "squeeze", "unsqueeze", "select", "slice", "narrow"}
    | {"split", "split_with_sizes", "unbind", "alias", "detach", "diagonal", "unfold"}
    | {"view_as_real", "view_as_complex", "_conj"}
)
"""A block with another view is not compiled. `as_strided`, for one, can see memory that Inductor lays out freely."""
_ROUNDING = frozenset({"round", "floor", "ceil", "trunc", "frac", "floor_divide", "remainder", "fmod"})
_DTYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.bool)
"""Of fused results. With integers a division by zero must raise."""


def block_specs(stage: StageGraphs, blocks: Iterable[Block]) -> dict[tuple[int, str], BlockSpec]:
    """The blocks that are to be compiled, by the stage's index and their name. `stage` has the flat graphs."""
    nodes = stage.nodes()
    device = _device(nodes)
    exact = _exact_values(nodes, device, recomputes=Phase.R in stage.graphs)
    weights = {ctx_key(node): tensor_type(node) for node in nodes if ctx_op(node) is Op.WEIGHT}

    specs = {}
    for block in filter(_can_compile, blocks):
        # A block serves all its calls, so an operator stays exact if it must in any of them.
        pairs = (pair for call in block.calls for pair in zip(block.graph.nodes, call.nodes, strict=False))
        kept_exact = {node for node, original in pairs if original.name in exact}
        fusible = {node for node in _operators(block) if _is_fusible(node, node in kept_exact, device)}
        if sum(_is_loop(node, device) for node in fusible) >= MIN_FUSIBLE:
            specs[stage.index, block.name] = _spec(block, fusible, weights)
    return specs


def fusible_loops(nodes: Sequence[Node]) -> set[Node]:
    """The operators of a whole graph that Inductor will generate code for, as far as is known before the cut."""
    device = _device(nodes)
    exact = _exact_values(nodes, device, recomputes=False)
    loops = {node for node in nodes if node.name not in exact and _is_loop(node, device)}
    return {node for node in loops if not is_random(node)} | {node for node in nodes if op_name(node) in _FILLS}


def _device(nodes: Iterable[Node]) -> str:
    on_gpu = any(result.device.type == "cuda" for node in nodes for result in result_types(node))
    return "cuda" if on_gpu else "cpu"


def _can_compile(block: Block) -> bool:
    values = [*unbundled(block.parameters), *unbundled(block.results)]
    values += [node for node in body(block.graph) if is_getitem(node)]
    if not all(isinstance(info(node).type, TensorType) for node in values):
        return False
    return all(op_name(node) in _VIEWS for node in body(block.graph) if _is_view_operator(node))


def _is_view_operator(node: Node) -> bool:
    return getattr(node.target, "is_view", False)


def _operators(block: Block) -> list[Node]:
    return [node for node in body(block.graph) if not _is_view_operator(node) and not is_getitem(node)]


def _is_fusible(node: Node, is_exact: bool, device: str) -> bool:
    if op_name(node) in _FILLS:
        return _has_plain_types(node, device)
    if is_exact:
        return False
    return _is_loop(node, device) or (op_name(node) in _PRODUCTS and _has_plain_types(node, device))


def _is_loop(node: Node, device: str) -> bool:
    if getattr(node.target, "namespace", None) != "aten" or has_effect(node):
        return False
    return (has_tag(node, torch.Tag.pointwise) or op_name(node) in _LOOPS) and _has_plain_types(node, device)


def _has_plain_types(node: Node, device: str) -> bool:
    results = result_types(node)
    given = [tensor for operand in node.all_input_nodes for tensor in result_types(operand)]
    if any(tensor.device.type != device for tensor in (*results, *given)):
        return False
    is_exotic = any(tensor.dtype.is_complex or _is_float8(tensor.dtype) for tensor in given)
    return not is_exotic and all(tensor.dtype in _DTYPES for tensor in results)


def _is_float8(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize == 1


# Values whose last bit decides something. They are known by name, which a recomputed node shares with its original.


def _exact_values(nodes: Sequence[Node], device: str, recomputes: bool) -> set[str]:
    exact = _without_weights(nodes)
    exact |= _ancestors(filter(_rounds, nodes), nodes, lambda node: _is_loop(node, device))
    if recomputes:
        exact |= _ancestors(filter(_looks_for_ties, nodes), nodes, lambda node: True)
    return exact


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
    if node.target is torch.ops.aten.view.dtype:  # the model goes on with the bits themselves
        return True
    if op_name(node) != "_to_copy":
        return op_name(node) in _ROUNDING or node.kwargs.get("rounding_mode") is not None
    return tensor_type(node).dtype not in _DTYPES or _is_round_trip(node)


def _is_round_trip(cast: Node) -> bool:
    """As in `x.half().float()`, which torch 2.11 compiles to `x`."""
    narrow = storage_of(operands(cast)[0])
    if op_name(narrow) != "_to_copy":
        return False
    before, between, after = (tensor_type(node).dtype for node in (operands(narrow)[0], narrow, cast))
    return between.is_floating_point and between.itemsize < min(before.itemsize, after.itemsize)


def _looks_for_ties(node: Node) -> bool:
    """The derivative of a maximum compares it with its operand, so F and R must agree on that to the last bit."""
    if op_name(node) not in ("eq", "ne") or not info(node).phase.is_backward:
        return False
    return sum(tensor_type(operand).dtype.is_floating_point for operand in operands(node)) == 2


def _ancestors(roots: Iterable[Node], nodes: Iterable[Node], enters: Callable[[Node], bool]) -> set[str]:
    """The roots, and what leads to them through views, saved values and the nodes that `enters` accepts."""
    saved: dict[str, list[Node]] = defaultdict(list)
    for node in nodes:
        if ctx_op(node) in (Op.SAVE, Op.CHECKPOINT):
            saved[ctx_key(node)] += operands(node)
    stack = list(roots)
    found = set(stack)
    while stack:
        node = stack.pop()
        for operand in saved[ctx_key(node)] if ctx_op(node) is Op.LOAD else operands(node):
            only_passes_on = _is_view_operator(operand) or is_getitem(operand) or ctx_op(operand) is Op.LOAD
            if operand not in found and (only_passes_on or enters(operand)):
                found.add(operand)
                stack.append(operand)
    return {node.name for node in found}


# The description that the ranks get.


def _spec(block: Block, fusible: Container[Node], weights: Mapping[str, TensorType]) -> BlockSpec:
    layouts, gradients = [], set()
    for at, placeholder in enumerate(unbundled(block.parameters)):
        tensor, original = tensor_type(placeholder), block.calls[0].nodes[at]
        if ctx_op(original) is Op.GRAD:  # it is laid out like its weight
            gradients.add(at)
            tensor = replace(tensor, strides=weights.get(ctx_key(original), tensor).strides)
        layouts.append(_layout(tensor))
    spec = BlockSpec(
        key="",
        symbols=tuple(symbol.name for symbol in block.symbols),
        needs_device=block.needs_device,
        parameters=_lengths(block.parameters),
        results=_lengths(block.results),
        operands=tuple(layouts),
        gradients=frozenset(gradients),
        operators=tuple(_operator_spec(node, node in fusible) for node in _operators(block)),
    )
    return replace(spec, key=hashlib.sha256(repr((spec, _wiring(block))).encode()).hexdigest())


def _lengths(values: Sequence[Node | Bundle]) -> tuple[int | None, ...]:
    return tuple(len(value.nodes) if isinstance(value, Bundle) else None for value in values)


def _operator_spec(node: Node, is_fusible: bool) -> OperatorSpec:
    result = info(node).type
    results: list[TensorLayout | None] = []
    if isinstance(result, tuple):
        read = {user.args[1] for user in node.users}
        for at, tensor in enumerate(result):
            results.append(_layout(tensor) if tensor is not None and at in read else None)
    elif result is not None:
        results.append(_layout(result))
    name = operator_name(node.target)
    assert name is not None
    return OperatorSpec(name, is_fusible, tuple(results), isinstance(result, tuple), schema(node.target).is_mutable)


def _layout(tensor: TensorType) -> TensorLayout:
    shape, strides = literal(tensor.shape, str), literal(tensor.strides, str)
    return TensorLayout(tensor.dtype, shape, strides, on_cpu=tensor.device.type == "cpu")


def _wiring(block: Block) -> list[Any]:
    """The graph without its names, which differ from stage to stage."""
    places = {node: f"%{at}" for at, node in enumerate(block.graph.nodes)}
    nodes = [node for node in block.graph.nodes if node.op != "placeholder"]
    return [(node.target, map_arg((node.args, node.kwargs), places.__getitem__)) for node in nodes]
