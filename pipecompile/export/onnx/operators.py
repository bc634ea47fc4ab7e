"""The operators that torch.onnx does not translate by itself, and our own nodes for those that nobody does."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, Union

import onnxscript
import torch
import torch.nn.functional as F
from onnxscript import BFLOAT16, DOUBLE, FLOAT, FLOAT16, INT64
from torch import Tensor
from torch.fx import Node

from pipecompile.ir.graph import TensorType, ctx_key, info, is_eager, operands, tensor_type
from pipecompile.ir.operators import arguments, is_getitem, op_name

DOMAIN = "pipecompile"

op: Any = onnxscript.opset18  # its annotations are for onnxscript, and mypy cannot follow them
Floats = TypeVar("Floats", bound=Union[FLOAT, FLOAT16, BFLOAT16, DOUBLE])  # noqa: UP007 - onnxscript reads it

_GROUPED_PRODUCTS = ("_grouped_mm", "transformers::grouped_mm_fallback")


def replacement(node: Node) -> Callable[..., Any] | None:
    """A function with the node's arguments and results that exports better than its operator."""
    if op_name(node) == "_scaled_dot_product_flash_attention_for_cpu":
        is_only_output_read = all(is_getitem(user) and user.args[1] == 0 for user in node.users)
        return _attention if is_only_output_read else None
    if node.target is torch.ops.aten.bernoulli.default:
        return _bernoulli
    return None


def custom_translations(steps: Sequence[Node]) -> dict[Any, Any]:
    """From operators among these steps to ONNX functions."""
    return {step.target: _grouped_product for step in steps if op_name(step) in _GROUPED_PRODUCTS}


def is_inexpressible(node: Node) -> bool:
    """Whether it is clear without trying that ONNX cannot express a step."""
    if op_name(node) in ("as_strided", "as_strided_scatter"):  # ONNX tensors have no strides, so they must be dense
        source = tensor_type(operands(node)[0])
        return source.strides != source.dense().strides
    if op_name(node) in _GROUPED_PRODUCTS:
        ranks = [len(tensor_type(operand).shape) for operand in operands(node)]
        return ranks != [2, 3, 1] or arguments(node).get("out_dtype") is not None
    return is_eager(node)


def own_node(node: Node, args: Sequence[Any], kwargs: dict[str, Any], size: Callable[[Any], Any]) -> Any:
    """A node of our domain with the step's tensors as inputs, its other arguments as text, and its results' types."""
    tensors: list[Tensor] = []

    def described(value: Any) -> str:
        if isinstance(value, Tensor):
            tensors.append(value)
            return f"input {len(tensors) - 1}"
        return f"[{', '.join(map(described, value))}]" if isinstance(value, (list, tuple)) else str(value)

    texts = [*map(described, args), *(f"{name}={described(value)}" for name, value in kwargs.items())]
    attributes: dict[str, Any] = {"operator": op_name(node), "arguments": ", ".join(texts)}
    if is_eager(node):
        attributes["module"] = ctx_key(node)
    result = info(node).type
    types = list(result) if isinstance(result, tuple) else [result]
    present = [tensor for tensor in types if isinstance(tensor, TensorType)]
    op_type = op_name(node).removeprefix("ctx.").replace("::", "_")
    values = iter(foreign_node(f"{DOMAIN}::{op_type}", tensors, attributes, present, size))
    results = [None if tensor is None else next(values) for tensor in types]
    return results if isinstance(result, tuple) else results[0]


def foreign_node(
    name: str,
    inputs: Sequence[Tensor],
    attributes: dict[str, Any],
    types: Sequence[TensorType],
    size: Callable[[Any], Any],
) -> list[Tensor]:
    """Make the exporter write a node that it does not know. In ONNX a complex number is a last axis of two reals."""
    shapes = []
    for tensor in types:
        shape = list(map(size, tensor.shape))
        shapes.append([*shape, 2] if tensor.dtype.is_complex else shape)
    results = torch.onnx.ops.symbolic_multi_out(
        name,
        [torch.view_as_real(value) if value.is_complex() else value for value in inputs],
        attributes,
        dtypes=[tensor.dtype.to_real() for tensor in types],
        shapes=shapes,
        version=1,
    )
    # Some translations, such as batch norm's, fail on the direct result of such a node. The optimizer drops the copy.
    typed = zip((result.clone() for result in results), types, strict=True)
    return [torch.view_as_complex(result) if tensor.dtype.is_complex else result for result, tensor in typed]


def _attention(
    query: Tensor, key: Tensor, value: Tensor, dropout_p: float = 0.0, is_causal: bool = False, **options: Any
) -> tuple[Tensor]:
    """The exporter knows the public function, but not all that the CPU's kernel for it takes."""
    group = query.shape[1] // key.shape[1]
    if group > 1:
        key, value = (heads.unsqueeze(2).expand(-1, -1, group, -1, -1).flatten(1, 2) for heads in (key, value))
    result = F.scaled_dot_product_attention(query, key, value, dropout_p=dropout_p, is_causal=is_causal, **options)
    mask = options.get("attn_mask")
    if mask is not None:  # a query that may see no key gives 0, and in ONNX NaN
        result = result.masked_fill(mask.amax(-1, keepdim=True) == -math.inf, 0)
    return (result,)


def _bernoulli(probabilities: Tensor) -> Tensor:
    """The optimizer does not know that ONNX's `Bernoulli` is random, and would merge two draws into one."""
    return (torch.rand_like(probabilities, dtype=torch.float32) < probabilities).to(probabilities.dtype)


def _grouped_product(rows: Any, weights: Any, offs: Any, bias: None = None, out_dtype: int = -1) -> Any:
    return _each_group(rows, weights, op.Cast(offs, to=INT64.dtype))


@onnxscript.script(onnxscript.values.Opset(f"{DOMAIN}.functions", 1), default_opset=op)
def _each_group(rows: Floats, weights: Floats, ends: INT64) -> Floats:
    """Multiply the rows from ends[i - 1] to ends[i] by weights[i], as a mixture of experts does. Later rows give 0."""
    zero = op.Constant(value_ints=[0])
    start = op.Identity(zero)
    products = op.MatMul(op.Slice(rows, zero, zero, zero), op.Gather(weights, op.Constant(value_int=0)))
    for group in range(op.Size(ends)):
        end = op.Unsqueeze(op.Gather(ends, group), zero)
        products = op.Concat(products, op.MatMul(op.Slice(rows, start, end, zero), op.Gather(weights, group)), axis=0)
        start = op.Identity(end)
    return op.Pad(products, op.Concat(zero, zero, op.Sub(op.Shape(rows, end=1), start), zero, axis=0))
