"""The table of rules that says, for each operator, along which axes it can run shard by shard.

A rule gives the dimensions of a call's tensors labels, as einsum does. Dimensions with the same label are one axis, and
the operator treats each index of that axis by itself. A dimension labelled None is needed whole:

    mm         [m, k], [k, n] -> [m, n]       k is summed
    softmax    [0, None] -> [0, None]         along dimension 1
    add        [0, 1], [1] -> [0, 1]          the second operand is broadcast

An operator that is neither in `RULES` nor tagged as pointwise needs all of its operands whole. That costs speed or
memory, never exactness. To add one, put its name under a rule, and a call of it in tests/passes/analysis.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import sympy
import torch
from torch.fx import Node

from pipecompile.ir.graph import tensor_type
from pipecompile.passes.analysis.axis_labels import AxisLabels, Dims, OperatorCall, broadcast
from pipecompile.passes.analysis.matrix_rules import SIGNATURES, by_signature, solve, trilinear
from pipecompile.passes.analysis.placements import ReduceOp, Shape


@dataclass(frozen=True)
class AxisRule:
    labels: Callable[[OperatorCall], AxisLabels | None]
    shape_argument: str | None = None
    """The argument that spells out the result's shape, for which each shard must be given its own."""


def _all_but(rank: int, dims: Collection[int]) -> list[int | None]:
    return [None if dim in dims else dim for dim in range(rank)]


def _without(rank: int, dims: Collection[int]) -> list[int]:
    return [dim for dim in range(rank) if dim not in dims]


def named_dims(given: dict[str, Any], rank: int) -> list[int]:
    """The dimensions along which a call works. If it names none, it works along all."""
    named: list[int] = []
    for name in ("dim", "dims", "dimension", "dim1", "dim2"):
        if (value := given.get(name)) is not None:
            named += value if isinstance(value, (list, tuple)) else [value]
    return sorted(dim % rank for dim in named or range(rank)) if rank else []


def _pointwise(call: OperatorCall) -> AxisLabels:
    """A result of another shape is an empty buffer."""
    labels = range(len(call.results[0]))
    operands = [broadcast(operand.shape, labels) for operand in call.operands]
    return AxisLabels(operands, [labels if shape == call.results[0] else () for shape in call.results])


def _loss(call: OperatorCall) -> AxisLabels:
    """Pointwise, and then perhaps reduced."""
    if call.given["reduction"] == 0:
        return _pointwise(call)
    labels = range(max(len(operand.shape) for operand in call.operands))
    reduce_op: ReduceOp = "avg" if call.given["reduction"] == 1 else "sum"
    return AxisLabels([broadcast(operand.shape, labels) for operand in call.operands], [()], reduce_op)


def _product(left: str, right: str, result: str, call: OperatorCall) -> AxisLabels:
    """An operand before the two factors is added to their product."""
    addends = call.operands[:-2]
    operands = [*(broadcast(addend.shape, result) for addend in addends), left, right]
    return AxisLabels(operands, [result], "sum", addends[0].name if addends else None)


def _along_dims(call: OperatorCall) -> AxisLabels:
    """It works along the dimensions that it names. Those of its tensors that have a lower rank lack them."""
    shapes = [operand.shape for operand in call.operands]
    rank = max(map(len, [*shapes, *call.results]))
    dims = named_dims(call.given, rank)

    def labels_of(shape: Shape) -> Dims:
        if shape == (0,):  # `cat` skips such a tensor, whatever the rank of the others
            return ()
        return _all_but(rank, dims) if len(shape) == rank else _without(rank, dims)

    return AxisLabels(list(map(labels_of, shapes)), list(map(labels_of, call.results)))


def _reduction(reduce_op: ReduceOp, call: OperatorCall) -> AxisLabels:
    return AxisLabels([range(call.rank)], _along_dims(call).results, reduce_op)


def _cross(call: OperatorCall) -> AxisLabels:
    labels = _all_but(call.rank, named_dims(call.given, call.rank))
    return AxisLabels([broadcast(operand.shape, labels) for operand in call.operands], [labels])


def _unfold(call: OperatorCall) -> AxisLabels:
    labels = _all_but(call.rank, named_dims(call.given, call.rank))
    return AxisLabels([labels], [labels])


def _diagonal(call: OperatorCall) -> AxisLabels:
    dims = named_dims(call.given, call.rank)
    matrices, diagonals = _all_but(call.rank, dims), _without(call.rank, dims)
    if "src" in call.given:
        return AxisLabels([matrices, diagonals], [matrices])
    return AxisLabels([matrices], [diagonals])


def _diag_embed(call: OperatorCall) -> AxisLabels:
    rank = call.rank + 1
    dims = named_dims(call.given, rank)
    return AxisLabels([_without(rank, dims)], [_all_but(rank, dims)])


def _permutation(call: OperatorCall) -> AxisLabels:
    order = list(range(call.rank))
    if "dims" in call.given:
        order = [dim % call.rank for dim in call.given["dims"]]
    elif "dim0" not in call.given:
        order.reverse()
    elif call.rank:
        first, second = call.given["dim0"], call.given["dim1"]
        order[first], order[second] = order[second], order[first]
    return AxisLabels([range(call.rank)], [order])


def _reshape(call: OperatorCall) -> AxisLabels:
    """The dimensions that it leaves whole. `follow_axis.py` also follows a symbolic axis into a merged dimension."""
    before, after = call.operands[0].shape, call.results[0]
    sources = [None if size == 1 else reshaped_dim(after, dim, before) for dim, size in enumerate(after)]
    return AxisLabels([range(call.rank)], [sources])


@lru_cache(maxsize=4096)
def reshaped_dim(before: Shape, dim: int, after: Shape) -> int | None:
    """Where a reshape leaves a dimension, if it leaves it whole."""
    inner = sympy.expand(sympy.Mul(*before[dim + 1 :]))
    for candidate, size in enumerate(after):
        if size == before[dim] and sympy.expand(sympy.Mul(*after[candidate + 1 :])) == inner:
            return candidate
    return None


def _repeat(call: OperatorCall) -> AxisLabels:
    labels = [dim if count == 1 else None for dim, count in enumerate(call.given["repeats"])]
    return AxisLabels([broadcast(call.operands[0].shape, labels)], [labels])


def _new_tensor(call: OperatorCall) -> AxisLabels:
    """It reads only its operand's dtype and device, so the operand may be sharded like the result."""
    result = call.results[0]
    labels = [result.index(size) if size in result else None for size in call.operands[0].shape]
    once_each = [None if label in labels[:dim] else label for dim, label in enumerate(labels)]
    return AxisLabels([once_each], [range(len(result))])


def _as_strided(call: OperatorCall) -> AxisLabels | None:
    """Entries that each fill one block of memory stay in it: a longer reach would take the last one out of bounds."""
    source = tensor_type(call.operands[0].node)
    if not source.shape or not call.results[0] or call.given["storage_offset"]:
        return None
    return (
        AxisLabels([[0]], [[0]]) if call.given["stride"][0] == source.strides[0] == source.dense().strides[0] else None
    )


def _leading(count: int, call: OperatorCall) -> AxisLabels:
    """The first `count` dimensions of all tensors, but for the layer's parameters and statistics."""
    labels = range(count)
    operands = [() if operand.name in _PER_FEATURE else labels[: len(operand.shape)] for operand in call.operands]
    return AxisLabels(operands, [labels[: len(shape)] for shape in call.results])


_PER_FEATURE = ("weight", "bias", "running_mean", "running_var")


def _all_but_last(count: int, call: OperatorCall) -> AxisLabels:
    return _leading(call.rank - count, call)


def _per_sample(call: OperatorCall) -> AxisLabels | None:
    """Only the first dimension, unless the operand is a single sample."""
    return _leading(1, call) if call.rank > 1 else None


def _margin_loss(call: OperatorCall) -> AxisLabels | None:
    """One loss for each sample, and then perhaps reduced."""
    labels = _per_sample(call)
    if labels is None or call.given["reduction"] == 0:
        return labels
    return labels._replace(reduce_op="avg" if call.given["reduction"] == 1 else "sum")


def _layer_norm(call: OperatorCall) -> AxisLabels:
    return _all_but_last(len(call.given["normalized_shape"]), call)


def _frozen_batch_norm(call: OperatorCall) -> AxisLabels:
    return AxisLabels(_leading(1, call).operands, [[0], *[()] * (len(call.results) - 1)])


def _batch_norm(call: OperatorCall) -> AxisLabels | None:
    """Each channel is normalized by itself. Instance norm relies on that: it lets the samples pose as channels."""
    channels = (None, 1)
    operands = [[1] if operand.name in _PER_FEATURE else channels for operand in call.operands]
    statistics = [() if shape == (0,) else [1] for shape in call.results[1:]]
    return AxisLabels(operands, [channels, *statistics])


def _attention(call: OperatorCall) -> AxisLabels:
    """The results of a low rank are seeds and empty buffers."""
    rank = len(call.results[0])
    labels = range(rank - 2)
    operands = [broadcast(operand.shape, [*labels, None, None]) for operand in call.operands]
    return AxisLabels(operands, [labels if len(shape) >= rank - 1 else () for shape in call.results])


def _token_attention(call: OperatorCall) -> AxisLabels:
    """A micro-batch has whole documents, or reads the earlier slices' keys from a cache. The seed has one axis."""

    def labels_of(shape: Shape) -> Dims:
        return {1: (), 2: (0,)}.get(len(shape), (None, None, 0))

    operands = [() if operand.name == "cache" else labels_of(operand.shape) for operand in call.operands]
    return AxisLabels(operands, list(map(labels_of, call.results)))


def _loss_by_class(call: OperatorCall) -> AxisLabels | None:
    """Scores [samples, classes, height, width] and a label for each place."""
    if call.given["reduction"] != 0:
        return _per_sample(call)
    labels = {"self": (0, None, 1, 2), "target": (0, 1, 2)}
    return AxisLabels([labels.get(operand.name, ()) for operand in call.operands], [(0, 1, 2), ()])


def _constant_pad(call: OperatorCall) -> AxisLabels:
    padded = [call.rank - 1 - index // 2 for index, width in enumerate(call.given["pad"]) if width != 0]
    labels = _all_but(call.rank, padded)
    return AxisLabels([labels], [labels])


def _edge_pad(call: OperatorCall) -> AxisLabels:
    return _all_but_last(len(call.given["padding"]) // 2, call)


def _embedding(call: OperatorCall) -> AxisLabels | None:
    """If gradients are scaled by an id's frequency, they depend on all the ids."""
    labels = range(len(call.operands[1].shape))
    return None if call.given["scale_grad_by_freq"] else AxisLabels([(), labels], [labels])


def _gather(call: OperatorCall) -> AxisLabels:
    """Along `dim` any index may name any entry, so there the index can be sharded, and the table cannot."""
    labels = range(len(call.results[0]))
    return AxisLabels([_all_but(call.rank, named_dims(call.given, call.rank)), labels], [labels])


def _grid_sample(call: OperatorCall) -> AxisLabels:
    """Each point of the grid looks up its own value, anywhere in its sample."""
    points = range(2, call.rank)
    return AxisLabels([[0, 1], [0, *points]], [[0, 1, *points]])


def _index_select(call: OperatorCall) -> AxisLabels:
    dims = named_dims(call.given, call.rank)
    return AxisLabels([_all_but(call.rank, dims), dims[: len(call.operands[1].shape)]], [range(call.rank)])


def _index_write(call: OperatorCall) -> AxisLabels:
    """`index_add` and its like, whose one index serves all the other dimensions."""
    labels = _all_but(call.rank, named_dims(call.given, call.rank))
    return AxisLabels([labels if operand.name in ("self", "source") else () for operand in call.operands], [labels])


def _each_in_table(call: OperatorCall) -> AxisLabels:
    """It looks up each element of one operand in the others."""
    labels = range(len(call.results[0]))
    return AxisLabels([labels if operand.name in ("self", "elements") else () for operand in call.operands], [labels])


def _searchsorted(call: OperatorCall) -> AxisLabels:
    """One sequence for all values, or one for each row of them."""
    return _each_in_table(call) if call.rank == 1 else _all_but_last(1, call)


def is_mask(index: Node | None) -> bool:
    return index is not None and tensor_type(index).dtype in (torch.bool, torch.uint8)


def _index(call: OperatorCall) -> AxisLabels | None:
    """`table[indices]` and `table[indices] = values`."""
    indices = [operand for operand in call.operands if operand.name == "indices"]
    indexed = _indexed_dims(call.given["indices"])
    if not indexed:
        return None
    table: Dims = _all_but(call.rank, indexed)
    writes = "values" in call.given

    # The indices are broadcast together. Their dimensions replace the indexed ones, or lead if those are not adjacent.
    index_rank = max(1 if is_mask(index.node) else len(index.shape) for index in indices)
    is_free = not writes and not any(is_mask(index.node) for index in indices)
    picked = [("index", dim) if is_free else None for dim in range(index_rank)]
    kept = _without(call.rank, indexed)
    start = indexed[0] if indexed[-1] - indexed[0] + 1 == len(indexed) else 0
    selected = [*kept[:start], *picked, *kept[start:]]
    index_labels = [broadcast(index.shape, picked) for index in indices]
    if not writes:
        return AxisLabels([table, *index_labels], [selected])

    values = call.operands[-1].shape
    are_alike = len(values) <= len(kept) or all(size == 1 for size in values)
    if len(call.given["indices"]) == 1 and is_mask(indices[0].node) and are_alike:  # `x[mask] = 0` is `masked_fill`
        table, index_labels = range(call.rank), [indexed]
    return AxisLabels([table, *index_labels, broadcast(values, selected)], [table])


def _indexed_dims(indices: Sequence[Node | None]) -> list[int]:
    dims: list[int] = []
    start = 0
    for index in indices:
        width = len(tensor_type(index).shape) if index is not None and is_mask(index) else 1
        if index is not None:
            dims += range(start, start + width)
        start += width
    return dims


def _rule(
    labels: Callable[[OperatorCall], AxisLabels | None], names: str, shape_argument: str | None = None
) -> dict[str, AxisRule]:
    return dict.fromkeys(names.split(), AxisRule(labels, shape_argument))


POINTWISE = AxisRule(_pointwise)
"""For the operators that PyTorch tags so."""

RULES: dict[str, AxisRule] = {
    **_rule(
        _pointwise,
        """clone copy _to_copy fill zero where masked_fill conj_physical complex polar zeros_like ones_like empty_like
        full_like rand_like randn_like randint_like native_dropout bernoulli uniform normal normal_functional
        exponential gelu mish hardswish hardsigmoid hardtanh leaky_relu elu celu softplus softshrink hardshrink
        threshold log_sigmoid_forward _prelu_kernel floor_divide rsub rrelu_with_noise_functional
        random cauchy geometric log_normal poisson binomial _standard_gamma""",
    ),
    **_rule(_pointwise, "expand full zeros ones empty empty_strided rand randn randint", "size"),
    **_rule(_new_tensor, "new_zeros new_ones new_empty new_full new_empty_strided", "size"),
    **_rule(_repeat, "repeat"),
    **_rule(_reshape, "reshape", "shape"),
    **_rule(_as_strided, "as_strided", "size"),
    **_rule(_permutation, "t transpose permute"),
    **_rule(partial(_all_but_last, 0), "view_as_real"),
    **_rule(partial(_all_but_last, 1), "view_as_complex multinomial _sample_dirichlet"),
    **_rule(partial(_product, "mk", "kn", "mn"), "mm _int_mm addmm addmm_ pipecompile::addmm_"),
    **_rule(partial(_product, "bmk", "bkn", "bmn"), "bmm baddbmm"),
    **_rule(partial(_product, "mk", "k", "m"), "mv addmv"),
    **_rule(partial(_product, "k", "k", ""), "dot vdot"),
    **_rule(partial(_product, "m", "n", "mn"), "addr"),
    **_rule(partial(_product, "bmk", "bkn", "mn"), "addbmm"),
    **_rule(trilinear, "_trilinear"),
    **_rule(solve, "linalg_solve_triangular _linalg_solve_ex linalg_lu_solve"),
    **{name: AxisRule(partial(by_signature, signature)) for name, signature in SIGNATURES.items()},
    **_rule(partial(_reduction, "sum"), "sum nansum"),
    **_rule(partial(_reduction, "avg"), "mean"),
    **_rule(
        _loss,
        "mse_loss smooth_l1_loss huber_loss soft_margin_loss binary_cross_entropy binary_cross_entropy_with_logits",
    ),
    **_rule(
        _along_dims,
        """prod amax amin max min aminmax argmax argmin any all var std var_mean std_mean logsumexp median
        linalg_vector_norm norm count_nonzero _softmax _log_softmax _safe_softmax cumsum cumprod cummax cummin
        logcumsumexp sort topk kthvalue flip roll glu cat stack unsqueeze slice select split split_with_sizes
        unsafe_split unbind slice_scatter select_scatter scatter scatter_add scatter_reduce _fft_r2c _fft_c2c _fft_c2r
        _softmax_backward_data _log_softmax_backward_data mode nanmedian rot90 unsafe_split_with_sizes""",
    ),
    **_rule(_along_dims, "slice_backward select_backward", "input_sizes"),
    **_rule(_cross, "linalg_cross"),
    **_rule(_unfold, "unfold"),
    **_rule(_diagonal, "diagonal diagonal_scatter"),
    **_rule(_diag_embed, "diag_embed"),
    **_rule(_constant_pad, "constant_pad_nd"),
    **_rule(
        _edge_pad,
        "reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d replication_pad3d",
    ),
    **_rule(_embedding, "embedding"),
    **_rule(_gather, "gather"),
    **_rule(_grid_sample, "grid_sampler_2d grid_sampler_3d"),
    **_rule(_index_select, "index_select"),
    **_rule(_index_write, "index_add index_copy index_fill index_reduce"),
    **_rule(_each_in_table, "bucketize isin"),
    **_rule(_searchsorted, "searchsorted"),
    **_rule(_index, "index _unsafe_index index_put _unsafe_index_put"),
    **_rule(_loss_by_class, "nll_loss2d_forward"),
    **_rule(_token_attention, "pipecompile::token_attention"),
    **_rule(_margin_loss, "multi_margin_loss"),
    **_rule(_layer_norm, "native_layer_norm _fused_rms_norm"),
    **_rule(_batch_norm, "_native_batch_norm_legit _native_batch_norm_legit_functional"),
    **_rule(_frozen_batch_norm, "_native_batch_norm_legit_no_training"),
    **_rule(
        _attention,
        """_scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention
        _scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention""",
    ),
    **_rule(
        _per_sample,
        """convolution native_group_norm max_pool2d_with_indices max_pool3d_with_indices avg_pool2d avg_pool3d
        _adaptive_avg_pool2d _adaptive_avg_pool3d adaptive_max_pool2d adaptive_max_pool3d upsample_nearest1d
        upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d _upsample_nearest_exact2d upsample_linear1d
        upsample_bilinear2d upsample_bicubic2d upsample_trilinear3d _upsample_bilinear2d_aa _upsample_bicubic2d_aa
        im2col col2im pixel_shuffle pixel_unshuffle channel_shuffle max_unpool2d
        max_unpool3d nll_loss_forward _upsample_nearest_exact3d fractional_max_pool2d
        fractional_max_pool3d pipecompile::logit_statistics""",
    ),
}

# A `Partial` value may pass only through these.
LINEAR = frozenset(
    {"reshape", "t", "transpose", "permute", "unsqueeze", "expand", "select", "slice", "unbind", "clone"}
    | {
        "_to_copy",
        "neg",
        "sum",
        "mean",
        "mul",
        "div",
        "mm",
        "bmm",
        "mv",
        "dot",
        "index",
        "pipecompile::segment_attention_backward",
    }
)
"""Linear in one operand while the others are held fixed."""
ADDITIVE = {
    **dict.fromkeys(("add", "sub", "rsub", "where"), ("self", "other")),
    **dict.fromkeys(("slice_scatter", "select_scatter"), ("self", "src")),
    **dict.fromkeys(("cat", "stack"), ("tensors",)),
    "lerp": ("self", "end"),
}
"""Linear in all of these arguments together. A replicated one must first be made partial, or each shard adds it."""
