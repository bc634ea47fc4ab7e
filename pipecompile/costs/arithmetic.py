"""FLOP formulas for the operators that do more than a few operations per element. A multiply-add counts as two."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import sympy
from torch.fx import Node

from pipecompile.costs.head import head_flops
from pipecompile.ir.graph import result_types, tensor_type
from pipecompile.ir.operators import arguments, op_name
from pipecompile.ops.head import HEADS

Shape = tuple[sympy.Expr, ...]
Formula = Callable[[Node], sympy.Expr | None]

LEFT_FACTOR = {
    **dict.fromkeys(("mm", "bmm", "mv", "dot", "vdot", "_int_mm", "_scaled_mm", "_scaled_mm_v2"), 0),
    **dict.fromkeys(("addmm", "addmm_", "pipecompile::addmm_", "_addmm_activation", "addmv", "baddbmm", "addbmm"), 1),
}
"""The plain matrix products, each with the position of its left factor. The right one comes next."""
GROUPED_PRODUCTS = ("_grouped_mm", "_scaled_grouped_mm", "_scaled_grouped_mm_v2", "transformers::grouped_mm_fallback")
GROUPED_BACKWARD = "transformers::grouped_mm_fallback_backward"
ATTENTION = (
    "_scaled_dot_product_flash_attention_for_cpu",
    "_scaled_dot_product_flash_attention",
    "_scaled_dot_product_efficient_attention",
    "_scaled_dot_product_cudnn_attention",
    "_scaled_dot_product_fused_attention_overrideable",
)
"""Their operands are [batch, heads, length, features]. Each has a derivative whose name ends in `_backward`."""
TOKEN_ATTENTION_NAMES = ("pipecompile::token_attention", "pipecompile::token_attention_backward")

_BOTTOM_RIGHT = 2
"""As `custom_mask_type` of the efficient kernel. 1 is top left, and 0 is no mask."""


def counted_flops(node: Node) -> sympy.Expr | None:
    """None if the operator has no formula of its own, or if its shapes do not tell."""
    formula = _FORMULAS.get(op_name(node))
    return formula(node) if formula else None


def attention_shape(node: Node) -> tuple[sympy.Expr, sympy.Expr] | None:
    """Of fused attention, the mean number of keys that a query sees, and a head's features. None for other calls."""
    name = op_name(node)
    if "attention" not in name or (counted := counted_flops(node)) is None:
        return None
    query = tensor_type(arguments(node)["query"])
    products = 5 if name.endswith("backward") else 2
    return counted / (2 * products * query.numel), query.shape[-1]


def _shape(operand: Any) -> Shape:
    return tensor_type(operand).shape


def _factors(node: Node, first: int = 0) -> tuple[Shape, Shape]:
    left, right = list(arguments(node).values())[first : first + 2]
    return _shape(left), _shape(right)


def _product(node: Node) -> sympy.Expr:
    left, right = _factors(node, LEFT_FACTOR[op_name(node)])
    columns = right[-1] if len(right) > 1 else 1
    return 2 * sympy.Mul(*left) * columns


def _packed_product(node: Node) -> sympy.Expr:
    """The weight's shape is that of its packing."""
    left, _ = _factors(node)
    return 2 * tensor_type(node).numel * left[-1]


def _grouped_product(node: Node) -> sympy.Expr:
    """The groups share out one axis of a 2-D factor, so together they do the work of one product."""
    left, right = _factors(node)
    batch = left[0] if len(left) == len(right) == 3 else 1
    return 2 * batch * left[-2] * left[-1] * right[-1]


def _grouped_backward(node: Node) -> sympy.Expr:
    return 2 * _grouped_product(node)


def _convolution(node: Node) -> sympy.Expr:
    given = arguments(node)
    wide = given["input"] if given["transposed"] else given.get("grad_output", node)
    passes = sum(given["output_mask"][:2]) if "output_mask" in given else 1
    return 2 * passes * tensor_type(wide).numel * sympy.Mul(*_shape(given["weight"])[1:])


def _time_first_convolution(node: Node) -> sympy.Expr:
    width, channels, _ = _shape(arguments(node)["weight"])
    return 2 * tensor_type(node).numel * width * channels


def _attention(node: Node, length_axis: int) -> sympy.Expr | None:
    """Grouped heads share their keys and values, but each head of the queries still does its own work."""
    name, given = op_name(node), arguments(node)
    if given.get("cu_seqlens_q") is not None or len(_shape(given["query"])) != 4:
        return None  # packed sequences, whose lengths are values
    query, key, value = (_shape(given[part]) for part in ("query", "key", "value"))
    queries, keys = query[length_axis], key[length_axis]
    heads = sympy.Mul(*(size for axis, size in enumerate(query[:-1]) if axis != length_axis))

    scores = queries * keys
    if given.get("is_causal") or given.get("custom_mask_type"):
        # Of unequal lengths, the CUDA flash kernel lines up the ends, and the others the beginnings.
        is_flash = "flash" in name and "for_cpu" not in name
        scores = _causal_scores(queries, keys, is_flash or given.get("custom_mask_type") == _BOTTOM_RIGHT)

    if name.endswith("backward"):  # the scores again, and the gradients of the scores, queries, keys and values
        return 2 * heads * scores * (3 * query[-1] + 2 * value[-1])
    return 2 * heads * scores * (query[-1] + value[-1])


def _segment_attention(node: Node) -> sympy.Expr:
    """The segments' lengths are values, so the traced batch's stand for them. The derivative repeats the forward."""
    given = arguments(node)
    products = 2 + 5 if op_name(node).endswith("backward") else 2
    return 2 * products * tensor_type(given["query"]).numel * given["usual_length"]


def _token_attention(node: Node) -> sympy.Expr:
    """The ranges are values, so `span`, their mean length, stands for them."""
    given = arguments(node)
    _, heads, tokens, features = _shape(given["query"])
    scores = heads * tokens * given["span"]
    if op_name(node).endswith("backward"):
        return 2 * scores * (3 * features + 2 * _shape(given["out"])[-1])
    return 2 * scores * (features + _shape(given["value"])[-1])


def _causal_scores(queries: sympy.Expr, keys: sympy.Expr, is_bottom_right: bool) -> sympy.Expr:
    """A triangle, and beside it the keys that all queries see, or below it the queries that see all keys."""
    side = sympy.Min(queries, keys)
    rest = keys - side if is_bottom_right else queries - side
    return side * (side + 1) / 2 + side * rest


def _trilinear(node: Node) -> sympy.Expr:
    """A multiply-add for each combination of the three operands' indices."""
    given = arguments(node)
    sizes: dict[int, sympy.Expr] = {}
    for index in "123":
        shape, expanded = _shape(given[f"i{index}"]), given[f"expand{index}"]
        rank = len(shape) + len(expanded)
        axes = sorted(set(range(rank)) - {axis % rank for axis in expanded})
        sizes.update((axis, size) for axis, size in zip(axes, shape, strict=True) if size != 1)
    return 2 * sympy.Mul(*sizes.values())


def _distances(node: Node, per_feature: int) -> sympy.Expr:
    given = arguments(node)
    points = given["x1"] if "x1" in given else given["self"]
    pairs = node.args[0] if op_name(node).endswith("backward") else node  # the distances, or their gradient
    return per_feature * sympy.Mul(*_shape(pairs)) * _shape(points)[-1]


def _recurrence(node: Node) -> sympy.Expr:
    """Each token meets each matrix once. The derivative has a product for the state and one for the weights."""
    given = arguments(node)
    if "weight" in given:
        matrices = [weight for weight in given["weight"] if len(_shape(weight)) == 2]
    else:
        matrices = list(given.values())[1:3]  # then come the biases, or placeholders for them
    passes = 1
    if op_name(node).endswith("backward"):
        passes += given["output_mask"][3] if "output_mask" in given else 1
    tokens = sympy.Mul(*_shape(given["input"])[:-1])
    return 2 * passes * tokens * sympy.Add(*(tensor_type(matrix).numel for matrix in matrices))


def _fourier_transform(node: Node) -> sympy.Expr:
    """The customary 5 n log2(n), and half of that for a real signal."""
    given, name = arguments(node), op_name(node)
    signal = tensor_type(node if name == "_fft_c2r" else given["self"])
    points = sympy.Mul(*(signal.shape[axis] for axis in given["dim"]))
    per_level = 5 if name == "_fft_c2c" else sympy.Rational(5, 2)
    return per_level * signal.numel * sympy.ceiling(sympy.log(points, 2))


def _bags(node: Node) -> sympy.Expr:
    """An addition for each element of each row that is looked up."""
    return tensor_type(arguments(node)["indices"]).numel * result_types(node)[0].shape[-1]


def _ctc_loss(node: Node) -> sympy.Expr:
    """Two sweeps over the frames and the labels with blanks between them, each with a log-sum-exp of three terms."""
    given = arguments(node)
    frames, rows, classes = _shape(given["log_probs"])
    states = 2 * tensor_type(given["targets"]).numel + rows
    return frames * (2 * 12 * states + 3 * rows * classes)


_FORMULAS: dict[str, Formula] = {
    **dict.fromkeys(LEFT_FACTOR, _product),
    **dict.fromkeys(("_weight_int8pack_mm", "_weight_int4pack_mm", "_weight_int4pack_mm_for_cpu"), _packed_product),
    **dict.fromkeys(GROUPED_PRODUCTS, _grouped_product),
    GROUPED_BACKWARD: _grouped_backward,
    **dict.fromkeys(("convolution", "convolution_backward"), _convolution),
    **dict.fromkeys(HEADS, head_flops),
    "conv_tbc": _time_first_convolution,
    **dict.fromkeys(ATTENTION, partial(_attention, length_axis=2)),
    **dict.fromkeys((f"{name}_backward" for name in ATTENTION), partial(_attention, length_axis=2)),
    **dict.fromkeys(("_flash_attention_forward", "_flash_attention_backward"), partial(_attention, length_axis=1)),
    "_efficient_attention_forward": partial(_attention, length_axis=1),
    "_efficient_attention_backward": partial(_attention, length_axis=1),
    "_trilinear": _trilinear,
    "_euclidean_dist": partial(_distances, per_feature=2),
    **dict.fromkeys(("_cdist_forward", "_pdist_forward"), partial(_distances, per_feature=3)),
    **dict.fromkeys(("_cdist_backward", "_pdist_backward"), partial(_distances, per_feature=4)),
    **dict.fromkeys(("mkldnn_rnn_layer", "mkldnn_rnn_layer_backward"), _recurrence),
    **dict.fromkeys(("_cudnn_rnn", "_cudnn_rnn_backward", "miopen_rnn", "miopen_rnn_backward"), _recurrence),
    **dict.fromkeys(("_fft_c2c", "_fft_r2c", "_fft_c2r"), _fourier_transform),
    **dict.fromkeys(("_embedding_bag", "_embedding_bag_forward_only"), _bags),
    **dict.fromkeys(("_embedding_bag_backward", "_embedding_bag_dense_backward"), _bags),
    **dict.fromkeys(TOKEN_ATTENTION_NAMES, _token_attention),
    "pipecompile::ctc_loss": _ctc_loss,
    **dict.fromkeys(("pipecompile::segment_attention", "pipecompile::segment_attention_backward"), _segment_attention),
}
