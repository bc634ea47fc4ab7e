"""Which operators treat the rows of a batch independently.

Shapes are symbolic, so the axis that holds the rows is the one whose size has the symbol `b`. An operator keeps rows
apart if its results have that same axis and it does not work along it. An operator that is not listed here is taken
to mix rows: that costs speed, never correctness. To teach the compiler a new one, add it to a table below.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import sympy
import torch
from torch.fx import Node

from pipecompile.compat.tracing import IntTrueDiv
from pipecompile.ir.graph import TensorType, operands, result_types, tensor_type
from pipecompile.ir.operators import arguments, has_tag, op_name
from pipecompile.ir.sizes import BATCH, ROWS, has_rows, row_symbols


@dataclass(frozen=True)
class Rows:
    """A tensor with a part for each row. Its `axis` is laid out as [outer, b, the rest]."""

    axis: int
    outer: sympy.Expr = sympy.S.One
    numbers: sympy.Expr | None = None
    """If it holds row numbers, as from `arange(b)`: how many there are. They are right only as an index into rows of
    the same micro-batch.
    """
    order: Node | None = None
    into: Node | None = None
    """The sort that has rearranged its rows, and the one that has rearranged the rows that its numbers stand for."""


SHARE = IntTrueDiv(ROWS, BATCH)


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


PRODUCTS = _names("mm bmm mv dot addmm baddbmm addmv")
LOSSES = _names(
    "mse_loss smooth_l1_loss huber_loss soft_margin_loss binary_cross_entropy binary_cross_entropy_with_logits"
)
FILLS = _names("""full zeros ones empty empty_strided rand randn randint new_zeros new_ones new_empty new_full
    new_empty_strided expand repeat""")
"""These may make rows out of a tensor that has none: all the rows are alike."""

_ALONG_NO_AXIS = (
    PRODUCTS
    | LOSSES
    | FILLS
    | _names("""
    t transpose permute unsqueeze clone copy _to_copy fill zero where masked_fill conj_physical view_as_real
    view_as_complex complex polar zeros_like ones_like empty_like full_like rand_like randn_like randint_like
    native_dropout bernoulli uniform normal normal_functional exponential gelu mish hardswish hardsigmoid hardtanh
    leaky_relu elu celu softplus softshrink hardshrink threshold log_sigmoid_forward _prelu_kernel floor_divide rsub
    rrelu_with_noise_functional _assert_async""")
)
_ALONG_DIM = _names("""
    sum mean prod amax amin max min aminmax argmax argmin any all var std var_mean std_mean logsumexp nansum median
    linalg_vector_norm norm count_nonzero _softmax _log_softmax _safe_softmax cumsum cumprod cummax cummin logcumsumexp
    sort topk kthvalue flip roll glu cat stack slice select split split_with_sizes unsafe_split unbind unfold
    slice_scatter select_scatter diagonal diagonal_scatter linalg_cross _fft_r2c _fft_c2c _fft_c2r
    _softmax_backward_data _log_softmax_backward_data slice_backward select_backward""")
_ALONG_LAST_TWO = _names("""
    tril triu _cdist_forward _scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention
    _scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention""")
_ALONG_ALL_BUT_FIRST = _names("""
    convolution native_group_norm _native_batch_norm_legit_no_training max_pool2d_with_indices max_pool3d_with_indices
    avg_pool2d avg_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d adaptive_max_pool2d adaptive_max_pool3d
    upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d _upsample_nearest_exact2d
    upsample_linear1d upsample_bilinear2d upsample_bicubic2d upsample_trilinear3d _upsample_bilinear2d_aa
    _upsample_bicubic2d_aa reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d
    replication_pad3d im2col col2im pixel_shuffle pixel_unshuffle channel_shuffle grid_sampler_2d grid_sampler_3d
    max_unpool2d max_unpool3d nll_loss_forward nll_loss2d_forward""")
_SAME_PLACE = _names("gather scatter scatter_add scatter_reduce")
_LOOKUPS = _names("index _unsafe_index index_put _unsafe_index_put")
_KEEP_NUMBERS = _names("reshape unsqueeze expand t transpose permute clone _to_copy repeat")
_DIM_ARGUMENTS = ("dim", "dims", "dimension", "dim1", "dim2")
_PER_FEATURE_ARGUMENTS = ("weight", "bias", "running_mean", "running_var")


def row_axes(tensor: TensorType) -> list[int]:
    return [axis for axis, size in enumerate(tensor.shape) if has_rows(size)]


def row_axis(tensor: TensorType) -> int | None:
    """The one axis whose size is a multiple of the rows. None if the shape depends on them in any other way, or not."""
    axes = row_axes(tensor)
    if len(axes) != 1:
        return None
    size = tensor.shape[axes[0]]
    return axes[0] if _is_factor(size / unit_of(size)) else None


def unit_of(size: sympy.Expr) -> sympy.Symbol:
    """What a size counts: rows, or the elements that a mask selects."""
    return min(row_symbols(size), key=str)


@cache
def is_whole(size: sympy.Expr) -> bool:
    size = sympy.cancel(size) if size.is_Mul and size.has(sympy.Add) else size
    return bool(size.is_integer)


def _is_factor(size: sympy.Expr) -> bool:
    size = sympy.cancel(size) if size.is_Mul and size.has(sympy.Add) else size
    return not has_rows(size) and is_whole(size)


def result_rows(node: Node, rows: Mapping[Node, Rows]) -> Rows | None:
    """The layout of a node's result, given those of its operands that have rows. None if it may mix rows."""
    name = op_name(node)
    results = [result for result in result_types(node) if row_axes(result)]
    axes = [row_axis(result) for result in results]
    if None in axes or (axis := axes[0]) is None:
        return None
    if not rows:
        count = results[0].shape[0]
        if name == "arange" and node.args in ((count,), (0, count), (0, count, 1)):
            return Rows(0, numbers=count)
        return Rows(axis) if name in FILLS else None

    first, layout = next(iter(rows.items()))
    size = tensor_type(first).shape[layout.axis]
    if name == "reshape":
        outer = sympy.Mul(*tensor_type(first).shape[: layout.axis], layout.outer) / sympy.Mul(*results[0].shape[:axis])
        fits = _is_factor(outer) and _is_factor(results[0].shape[axis] / (unit_of(size) * outer))
        fits &= layout.order is None or (results[0].shape[axis] == size and outer == 1)
        return replace(layout, axis=axis, outer=sympy.cancel(outer)) if fits else None
    if name == "index" and unit_of(results[0].shape[axis]) != unit_of(size):
        return Rows(axis) if _selects_own_rows(arguments(node), rows) else None
    if name == "pipecompile::ctc_loss":
        given = [rows.get(operand) for operand in node.args[:4] if isinstance(operand, Node)]
        return Rows(0) if given == [Rows(1), Rows(0), Rows(0), Rows(0)] else None

    if any(result.shape[at] != size for result, at in zip(results, axes, strict=True) if at is not None):
        return None
    if not same_layout(rows) or not _keeps_rows_apart(node, rows):
        return None
    return replace(layout, axis=axis) if name in _KEEP_NUMBERS else Rows(axis, layout.outer, order=layout.order)


def same_layout(rows: Mapping[Node, Rows]) -> bool:
    return len({(tensor_type(node).shape[each.axis], each.outer, each.order) for node, each in rows.items()}) == 1


def _selects_own_rows(given: dict[str, Any], rows: Mapping[Node, Rows]) -> bool:
    """`x[mask]`, where both begin with the rows. What it selects is then in the order of the rows."""
    masks = given["indices"]
    if len(masks) != 1 or tensor_type(masks[0]).dtype != torch.bool:
        return False
    return rows.get(given["self"]) == rows.get(masks[0]) == Rows(0)


def _keeps_rows_apart(node: Node, rows: Mapping[Node, Rows]) -> bool:
    name, given = op_name(node), arguments(node)
    if name in _LOOKUPS:
        return _looks_up_own_rows(given, rows)
    if any(layout.numbers is not None for layout in rows.values()):
        return name in _KEEP_NUMBERS
    if name in _ALONG_NO_AXIS or has_tag(node, torch.Tag.pointwise):
        return True
    if name == "as_strided":
        return _keeps_outer_stride(given, rows)
    if name == "embedding":
        return given["weight"] not in rows and not given["scale_grad_by_freq"]
    if name in ("index_select", "gather") and given["self"] not in rows:
        return name == "index_select" or rows[given["index"]].axis == given["dim"] % _rank(given["index"])
    if name in _SAME_PLACE and not (len(rows) == len(operands(node)) and len({r.axis for r in rows.values()}) == 1):
        return False
    if name.startswith("_native_batch_norm_legit") and name not in _ALONG_ALL_BUT_FIRST:
        return given["input"] in rows and rows[given["input"]].axis == 1  # instance norm: rows pose as channels
    if any(given.get(argument) in rows for argument in _PER_FEATURE_ARGUMENTS):
        return False
    return all(layout.axis not in _worked_axes(name, given, operand) for operand, layout in rows.items())


def _worked_axes(name: str, given: dict[str, Any], operand: Node) -> Iterable[int]:
    rank = _rank(operand)
    if name in ("stack", "select_backward") or (name == "select_scatter" and operand is given["src"]):
        return ()  # `dim` counts the result's axes, and names one that the operand lacks
    if name in _ALONG_DIM | _SAME_PLACE or name == "index_select":
        named = [given[argument] for argument in _DIM_ARGUMENTS if given.get(argument) is not None]
        dims = [dim for value in named for dim in (value if isinstance(value, (list, tuple)) else [value])]
        return [dim % rank for dim in dims] or range(rank)
    if name in _ALONG_LAST_TWO:
        return range(rank - 2, rank)
    if name in _ALONG_ALL_BUT_FIRST:
        return range(1, rank) if rank > 1 or operand is given.get("target") else range(rank)
    if name in ("native_layer_norm", "_fused_rms_norm"):
        return range(rank - len(given["normalized_shape"]), rank)
    if name == "constant_pad_nd":
        return [rank - 1 - index // 2 for index, width in enumerate(given["pad"]) if width != 0]
    return range(rank)


def _looks_up_own_rows(given: dict[str, Any], rows: Mapping[Node, Rows]) -> bool:
    """`table[ids]`, `x[:, positions]`, `x[arange(b), positions]`, and the same as assignments; `x[mask] = 0`."""
    table, indices, values = given["self"], list(given["indices"]), given.get("values")
    per_row = [index for index in indices if index in rows]
    if any(layout.numbers is not None for operand, layout in rows.items() if operand in (table, values)):
        return False
    if any(index is not None and tensor_type(index).dtype in (torch.bool, torch.uint8) for index in indices):
        if table not in rows or values is None or values in rows or len(indices) != 1:
            return False
        return tensor_type(values).numel == 1 or _rank(values) <= _rank(table) - _rank(indices[0])
    if len({rows[index].axis - _rank(index) for index in per_row}) > 1:
        return False
    numbered = [position for position, index in enumerate(indices) if index in rows and rows[index].numbers is not None]
    if table not in rows:
        return values is None and not numbered
    axis = rows[table].axis
    if axis >= len(indices) or indices[axis] is None:
        return not per_row
    if numbered != [axis] or rows[indices[axis]].into is not rows[table].order or rows[table].outer != 1:
        return False
    return tensor_type(table).shape[axis] == rows[indices[axis]].numbers


def _keeps_outer_stride(given: dict[str, Any], rows: Mapping[Node, Rows]) -> bool:
    """Rows that each fill one block of memory stay in it: a longer reach would take the last one out of bounds."""
    source = tensor_type(given["self"])
    in_blocks = rows[given["self"]].axis == 0 and source.strides[0] == source.dense().strides[0]
    return (
        in_blocks
        and has_rows(given["size"][0])
        and given["stride"][0] == source.strides[0]
        and not given["storage_offset"]
    )


def _rank(node: Node) -> int:
    return len(tensor_type(node).shape)
