"""The operators that do a few operations per element at most, so that their traffic is their cost.

A derivative named `x_backward` or `x_backward_data` is of the same kind as `x`, and is not listed.
"""

from __future__ import annotations

import re

import torch
from torch.fx import Node

from pipecompile.ir.ctx import Op
from pipecompile.ir.graph import ctx_op
from pipecompile.ir.operators import has_tag, op_name


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


ELEMENTWISE = _names("""
    add_ _to_copy copy clone masked_fill where rsub floor_divide complex polar addr linalg_cross glu
    gelu silu mish elu celu hardswish hardsigmoid hardtanh hardshrink softshrink softplus leaky_relu threshold
    log_sigmoid _prelu_kernel rrelu_with_noise rrelu_with_noise_functional native_dropout _masked_scale
    _thnn_fused_lstm_cell _thnn_fused_lstm_cell_backward_impl _thnn_fused_gru_cell
    fake_quantize_per_tensor_affine_cachemask pipecompile::dequantize_4bit""")
"""Beside those that are tagged as pointwise."""
FILLS = _names("""
    empty empty_like empty_strided empty_permuted zeros zeros_like ones ones_like full full_like new_empty
    new_empty_strided new_zeros new_ones new_full fill zero scalar_tensor _efficientzerotensor arange linspace logspace
    eye tril_indices triu_indices hann_window hamming_window blackman_window bartlett_window kaiser_window fft_fftfreq
    fft_rfftfreq rand rand_like randn randn_like randint randint_like randperm uniform normal_functional exponential
    cauchy geometric log_normal random""")
"""These take at most a shape from their operand."""
REDUCTIONS = _names("""
    sum nansum mean prod amax amin aminmax max min argmax argmin all any count_nonzero std var std_mean var_mean norm
    linalg_vector_norm dist renorm trace logsumexp cumsum cumprod cummax cummin logcumsumexp _softmax _safe_softmax
    _log_softmax sort topk kthvalue median nanmedian mode histc isin bucketize _is_all_true _is_any_true
    mse_loss smooth_l1_loss huber_loss soft_margin_loss binary_cross_entropy_with_logits
    pipecompile::logit_statistics""")
NORMS = _names("""
    native_layer_norm _fused_rms_norm native_group_norm native_batch_norm batch_norm cudnn_batch_norm miopen_batch_norm
    _native_batch_norm_legit _native_batch_norm_legit_functional _native_batch_norm_legit_no_training
    _batch_norm_no_update _batch_norm_with_update_functional _weight_norm_interface""")
WINDOWS = _names("""
    avg_pool2d avg_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d max_pool2d_with_indices max_pool3d_with_indices
    adaptive_max_pool2d adaptive_max_pool3d fractional_max_pool2d fractional_max_pool3d upsample_nearest1d
    upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d
    upsample_linear1d upsample_bilinear2d upsample_bicubic2d upsample_trilinear3d _upsample_bilinear2d_aa
    _upsample_bicubic2d_aa grid_sampler_2d grid_sampler_3d cudnn_grid_sampler affine_grid_generator
    cudnn_affine_grid_generator""")
COPIES = _names("""
    cat stack repeat flip roll rot90 tril triu diag_embed block_diag constant_pad_nd reflection_pad1d reflection_pad2d
    reflection_pad3d replication_pad1d replication_pad2d replication_pad3d slice slice_scatter select select_scatter
    diagonal diagonal_scatter as_strided_scatter unfold im2col col2im pixel_shuffle pixel_unshuffle channel_shuffle
    _unsafe_view _reshape_copy unsafe_split unsafe_split_with_sizes _cudnn_rnn_flatten_weight""")
LOOKUPS = _names("""
    embedding embedding_dense embedding_renorm index _unsafe_index index_select gather take index_put index_put_
    _unsafe_index_put _index_put_impl put index_add index_add_ index_copy index_fill index_reduce scatter scatter_add
    scatter_reduce masked_scatter masked_select nonzero nonzero_static repeat_interleave bincount searchsorted
    max_unpool2d max_unpool3d nll_loss nll_loss2d multi_margin_loss multilabel_margin_loss
    _embedding_bag_per_sample_weights fake_quantize_per_channel_affine_cachemask pipecompile::softmax_gradient
    pipecompile::fill_placeholders pipecompile::local_order""")
"""Their integers and masks say where to read or write, or how much."""
PROBABILITIES = _names("bernoulli multinomial normal poisson binomial _standard_gamma binary_cross_entropy")
"""They check that their operands are positive, or between 0 and 1."""
ASSERTIONS = _names("_assert_async _assert_scalar _assert_tensor_metadata _linalg_check_errors")

_ALL = ELEMENTWISE | FILLS | REDUCTIONS | NORMS | WINDOWS | COPIES | LOOKUPS | PROBABILITIES | ASSERTIONS
_PASS = re.compile(r"_(forward|backward|backward_data)$")


def family(node: Node) -> str:
    """The name under which an operator is listed here."""
    return _PASS.sub("", op_name(node))


def is_memory_bound(node: Node) -> bool:
    if ctx_op(node) is Op.ACCUMULATE:
        return True
    return family(node) in _ALL or has_tag(node, torch.Tag.pointwise) or has_tag(node, torch.Tag.view_copy)
