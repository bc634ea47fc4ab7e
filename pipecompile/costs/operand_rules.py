"""Which operators may be called on synthetic operands, and with which values.

On a GPU a bad index trips an assertion in the kernel, and that ends the process's CUDA context. So this is a list of
what is allowed. An operator gets synthetic integers or masks only if their values cannot matter, or if a rule here
makes valid ones. Any other keeps its formula.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.fx import Node

from pipecompile.costs.arithmetic import ATTENTION, GROUPED_BACKWARD, LEFT_FACTOR, TOKEN_ATTENTION_NAMES
from pipecompile.costs.formulas import is_guessed
from pipecompile.costs.memory_bound import ASSERTIONS, COPIES, ELEMENTWISE, FILLS, REDUCTIONS, family
from pipecompile.costs.operands import Below, CausalRanges, Exactly, HeavyDiagonal, Values
from pipecompile.ir.ctx import Op
from pipecompile.ir.graph import ctx_op, operands, result_types, tensor_type
from pipecompile.ir.operators import arguments, has_tag, is_getitem, op_name, schema
from pipecompile.ir.sizes import Sizes, concrete
from pipecompile.ops.head import HEADS

Chosen = Mapping[Node, Values]
"""The values for those operands that need special ones."""
Rule = Callable[[dict[str, Any], Sizes], Chosen | None]
"""From an operator's arguments by name to valid values, or to None if there are none."""

ALIGNMENT = 16
"""CUDA's grouped products assert that each group and each row begins at a multiple of this many bytes."""

_ANY_VALUES = ELEMENTWISE | FILLS | REDUCTIONS | COPIES | {*LEFT_FACTOR, "_weight_int8pack_mm"}
_LEAVE_STATE = frozenset(
    {*ATTENTION, "_flash_attention", "_efficient_attention", "cudnn_batch_norm", "miopen_batch_norm"}
    | {"max_pool2d_with_indices", "max_pool3d_with_indices", "adaptive_max_pool2d", "adaptive_max_pool3d"}
)
_MASKS = (torch.bool, torch.uint8)
_DTYPES = frozenset(
    {*_MASKS, torch.int8, torch.int16, torch.int32, torch.int64, torch.float8_e4m3fn, torch.float8_e5m2}
    | {torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128}
)


def valid_values(node: Node, sizes: Sizes) -> Chosen | None:
    """The values for those operands that need special ones. None if the operator must not be called."""
    name = op_name(node)
    synthetic = [operand for operand in operands(node) if not is_forward_state(operand, node)]
    if not all(_can_make(operand, sizes, may_be_empty=name == "cat") for operand in synthetic):
        return None
    if any(concrete(size, sizes) < 0 for result in result_types(node) for size in result.shape):
        return None
    if name in _RULES:
        return _RULES[name](arguments(node), sizes)
    is_foreign = "::" in name
    if ctx_op(node) is Op.ACCUMULATE:
        return {}
    if family(node) in _ANY_VALUES or (has_tag(node, torch.Tag.pointwise) and not is_foreign):
        return {}
    if name in ASSERTIONS or schema(node.target) is None or not schema(node.target).returns:
        return None
    if is_guessed(node) and not is_foreign:
        return None  # it may need more of its operands than that they are between 0 and 1
    return {} if all(map(_holds_floats, synthetic)) else None


def is_forward_state(operand: Node, reader: Node) -> bool:
    """Whether a kernel has left it for its own derivative, as attention does its seed. Only that kernel can make it."""
    if family(reader) not in _LEAVE_STATE or not op_name(reader).endswith("backward") or not is_getitem(operand):
        return False
    maker = operands(operand)[0]
    return family(maker) == family(reader) and not op_name(maker).endswith("backward")


def _can_make(operand: Node, sizes: Sizes, may_be_empty: bool) -> bool:
    """No index is valid along an empty axis, and a mask may select nothing in a micro-batch."""
    least = 0 if may_be_empty else 1
    has_elements = all(isinstance(size, int) and size >= least for size in _shape(operand, sizes))
    return has_elements and tensor_type(operand).dtype in _DTYPES


def _holds_floats(operand: Node) -> bool:
    dtype = tensor_type(operand).dtype
    return dtype.is_floating_point or dtype.is_complex


def _shape(operand: Node, sizes: Sizes) -> list[int]:
    return [concrete(size, sizes) for size in tensor_type(operand).shape]


def _strides(operand: Node, sizes: Sizes) -> list[int]:
    return [concrete(stride, sizes) for stride in tensor_type(operand).strides]


def _embedding(given: dict[str, Any], sizes: Sizes) -> Chosen:
    rows = _shape(given["weight"], sizes)[0] if "weight" in given else concrete(given["num_weights"], sizes)
    return {given["indices"]: Below(rows)}


def _along_dim(given: dict[str, Any], sizes: Sizes) -> Chosen:
    shape = _shape(given["self"], sizes)
    return {given["index"]: Below(shape[given["dim"]] if shape else 1)}


def _subscripts(given: dict[str, Any], sizes: Sizes) -> Chosen | None:
    """With a mask among them, the other operands would have to fit the number that it selects."""
    limits: dict[Node, int] = {}
    for index, size in zip(given["indices"], _shape(given["self"], sizes), strict=False):
        if index is None:
            continue
        if tensor_type(index).dtype in _MASKS:
            return None
        limits[index] = min(size, limits.get(index, size))
    return {index: Below(limit) for index, limit in limits.items()}


def _nothing_selected(given: dict[str, Any], sizes: Sizes) -> Chosen:
    """The source must have an element for each that the mask selects."""
    return {given["mask"]: Below(1)}


def _class_labels(given: dict[str, Any], sizes: Sizes) -> Chosen:
    shape = _shape(given["self"], sizes)
    return {given["target"]: Below(shape[1] if len(shape) > 1 else shape[0])}


def _token_labels(given: dict[str, Any], sizes: Sizes) -> Chosen:
    classes = _shape(given["exponentials"], sizes)[given["dim"]]
    return dict.fromkeys(given["labels"], Below(classes))


def _head_labels(given: dict[str, Any], sizes: Sizes) -> Chosen:
    return {given["labels"]: Below(_shape(given["weight"], sizes)[0])}


def _even_groups(given: dict[str, Any], sizes: Sizes) -> Chosen | None:
    """`offs` says where each group ends, along the left factor's rows, the right one's columns, or the inner axis."""
    left, right = list(given.values())[:2]
    if given["offs"] is None:
        return {}
    left_rank, right_rank = len(_shape(left, sizes)), len(_shape(right, sizes))
    if left_rank == 3:
        total, is_innermost = _shape(right, sizes)[1], True  # in the result
    elif right_rank == 3:
        total, is_innermost = _shape(left, sizes)[0], _strides(left, sizes)[0] == 1
    else:
        total, is_innermost = _shape(right, sizes)[0], 1 in (_strides(left, sizes)[1], _strides(right, sizes)[0])
    step = ALIGNMENT // tensor_type(left).dtype.itemsize if is_innermost else 1
    steps, (groups,) = total // step, _shape(given["offs"], sizes)
    if steps < groups:
        return None
    return {given["offs"]: Exactly(tuple(steps * (group + 1) // groups * step for group in range(groups)))}


def _aligned_groups(given: dict[str, Any], sizes: Sizes) -> Chosen | None:
    for factor in (given["self"], given["mat2"]):
        if max(_strides(factor, sizes)[-2:]) * tensor_type(factor).dtype.itemsize % ALIGNMENT:
            return None
    return _even_groups(given, sizes)


def _regular_matrices(given: dict[str, Any], sizes: Sizes) -> Chosen:
    tensors = [value for value in given.values() if isinstance(value, Node)]
    return {tensor: HeavyDiagonal() for tensor in tensors if len(tensor_type(tensor).shape) >= 2}


def _causal_ranges(given: dict[str, Any], sizes: Sizes) -> Chosen | None:
    """Documents in which a query sees `span` keys on average. With a cache, that may take a slice of a longer one."""
    tokens, span = _shape(given["ranges"], sizes)[0], max(1, concrete(given["span"], sizes))
    room = 0 if given["cache"] is None else _shape(given["cache"], sizes)[1] - tokens
    if room < 0:
        return None
    past = min(max(0, span - (tokens + 1) // 2), room)
    return {given["ranges"]: CausalRanges(past, 2 * span - 1)}


def _for(rule: Rule, names: str) -> dict[str, Rule]:
    return dict.fromkeys(names.split(), rule)


_RULES = {
    **_for(_embedding, "embedding embedding_dense_backward"),
    **_for(_along_dim, "gather scatter scatter_add scatter_reduce"),
    **_for(_along_dim, "index_select index_add index_add_ index_copy index_fill index_reduce"),
    **_for(_subscripts, "index _unsafe_index index_put index_put_ _unsafe_index_put _index_put_impl"),
    **_for(_nothing_selected, "masked_scatter masked_scatter_backward"),
    **_for(_class_labels, "nll_loss_forward nll_loss_backward nll_loss2d_forward nll_loss2d_backward"),
    **_for(_class_labels, "multi_margin_loss multi_margin_loss_backward"),
    **_for(_token_labels, "pipecompile::softmax_gradient"),
    **dict.fromkeys(TOKEN_ATTENTION_NAMES, _causal_ranges),
    **dict.fromkeys(HEADS, _head_labels),
    **_for(_aligned_groups, "_grouped_mm"),
    **_for(_even_groups, f"transformers::grouped_mm_fallback {GROUPED_BACKWARD}"),
    **_for(_regular_matrices, "linalg_cholesky_ex cholesky_solve cholesky_inverse linalg_inv_ex linalg_lu_factor_ex"),
    **_for(_regular_matrices, "_linalg_solve_ex linalg_solve_triangular triangular_solve _linalg_det _linalg_slogdet"),
    **_for(_regular_matrices, "linalg_qr _linalg_svd _linalg_eigh"),
}
