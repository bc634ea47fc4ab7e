"""Each rule against the real operator: along every axis that a rule offers, the shards' results make up the whole's.

Most tensors are cubes, so that no shape can hide a wrong label. Each call says how many axes it must offer.
"""

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import pipecompile.ops.operators  # noqa: F401  (it defines pipecompile::addmm_)
from pipecompile.ir.graph import body, new_graph, result_types
from pipecompile.ir.operators import arguments, is_random, op_name
from pipecompile.ops.logit_statistics import LOGIT_STATISTICS
from pipecompile.passes.analysis.axis_rules import ADDITIVE, LINEAR, RULES
from pipecompile.passes.analysis.follow_axis import rule_for, shard_strategies
from pipecompile.passes.analysis.placements import PARTIAL, REPLICATE, Partial, Shard
from tests.support.single_calls import meta, node_of

aten = torch.ops.aten
N = 4
SHARDS = (range(1), range(1, N))
GENERATOR = torch.Generator().manual_seed(0)


def cube(rank=3):
    return torch.rand([N] * rank, generator=GENERATOR, dtype=torch.float64) + 0.01


def ids(*shape):
    return torch.randint(N, shape, generator=GENERATOR)


X, Y, MATRIX, VECTOR, IMAGES, VOLUMES = cube(), cube(), cube(2), cube(1), cube(4), cube(5)
P, MASK, ORDER, COMPLEX = X / 2, X > 0.5, Y.argsort(1), torch.complex(X, Y)
SHAPE, STRIDES = [N, N, N], [N * N, N, 1]
CALLS = []


def calls(axes, operators, *args, **kwargs):
    for name in operators.split():
        packet, _, overload = name.partition(".")
        operator = getattr(getattr(aten, packet), overload or "default")
        CALLS.append(pytest.param(axes, operator, args, kwargs, id=f"{name}-{len(CALLS)}"))


# Pointwise, by the table and by PyTorch's tag.
calls(3, "sin clone _to_copy zero conj_physical zeros_like ones_like empty_like rand_like randn_like bernoulli", P)
calls(3, "uniform normal_functional exponential gelu mish hardswish hardsigmoid hardtanh leaky_relu elu celu", X)
calls(3, "softplus softshrink hardshrink log_sigmoid_forward frexp.Tensor", X)
calls(3, "fill.Scalar full_like randint_like", X, 3)
calls(3, "add.Tensor copy complex polar floor_divide rsub.Tensor normal.Tensor_Tensor", X, cube(2)[:, :1])
calls(3, "_prelu_kernel", X - 0.5, VECTOR.view(1, N, 1))
calls(3, "where.self", MASK[0], X, VECTOR)
calls(3, "masked_fill.Scalar", X, MASK[:, :1], 2)
calls(3, "threshold", X, 0.5, 2)
calls(3, "native_dropout", X, 0.5, True)
calls(3, "rrelu_with_noise_functional", X, Y)
calls(3, "random cauchy log_normal poisson _standard_gamma", X)
calls(3, "geometric", X, 0.5)
calls(3, "binomial", (9 * X).round(), P)

# New tensors and views.
calls(3, "expand", X[:, :1], SHAPE)
calls(3, "zeros ones empty.memory_format rand randn", SHAPE)
calls(3, "full", SHAPE, 2.0)
calls(3, "randint", 5, SHAPE)
calls(3, "empty_strided", SHAPE, STRIDES)
calls(3, "new_zeros new_ones new_empty", MATRIX, SHAPE)
calls(3, "new_full", MATRIX, SHAPE, 2.0)
calls(3, "new_empty_strided", MATRIX, SHAPE, STRIDES)
calls(2, "repeat", X, [2, 1, 3, 1])
calls(1, "reshape", X, [N * N, N])
calls(2, "reshape", X, [N, 1, 2, 2, N])
calls(0, "reshape", X, [2, N, 2 * N])
calls(1, "as_strided", X, [N, 2, 3], [N * N, 1, 2])
calls(0, "as_strided", X, [N, 2], [N, 1])
calls(2, "t", MATRIX)
calls(3, "transpose.int", X, 0, -1)
calls(3, "permute", X, [1, -1, 0])
calls(3, "view_as_real", COMPLEX)
calls(2, "view_as_complex", X[..., :2].contiguous())
calls(2, "unfold", X, 1, 2, 2)
calls(1, "diagonal", X, 0, 0, 1)
calls(1, "diagonal_scatter", X, MATRIX, 0, 0, 2)
calls(2, "diag_embed", X)
calls(2, "diag_embed", X, 1, 2, 0)
calls(1, "rot90", X, 1, [0, 2])
calls(2, "constant_pad_nd", X, [0, 0, 1, -1])

# Products and reductions, which may give a partial result.
calls(3, "mm", MATRIX, cube(2))
calls(3, "addmm", VECTOR, MATRIX, cube(2), beta=2)
calls(3, "addmm_", X[0], MATRIX, cube(2))
calls(4, "bmm", X, Y)
calls(4, "baddbmm", MATRIX, X, Y)
calls(2, "mv", MATRIX, VECTOR)
calls(2, "addmv", cube(1), MATRIX, VECTOR)
calls(1, "dot vdot", VECTOR, cube(1))
calls(2, "addr", MATRIX, VECTOR, cube(1))
calls(4, "addbmm", MATRIX, X, Y)
calls(3, "_int_mm", ids(N, N).to(torch.int8), ids(N, N).to(torch.int8))
calls(4, "_trilinear", MATRIX, X, cube(2), [1, 3], [0], [1, 2], [2, 3])
calls(3, "sum nansum mean", X)
calls(3, "sum.dim_IntList nansum mean.dim", X, [0, -1])
calls(3, "sum.dim_IntList mean.dim", X, [1], True)
for reduction in range(3):
    calls(3, "mse_loss smooth_l1_loss huber_loss soft_margin_loss", X, Y, reduction)
    calls(3, "binary_cross_entropy", P, Y, VECTOR, reduction)
    calls(3, "binary_cross_entropy_with_logits", X, Y, MATRIX, VECTOR, reduction)

# Stacks of matrices.
DEFINITE = X @ X.mT + torch.eye(N)
LU, PIVOTS, _ = aten.linalg_lu_factor_ex(X)
calls(1, "tril triu linalg_inv_ex _linalg_det _linalg_slogdet linalg_matrix_exp linalg_qr _linalg_svd", X)
calls(1, "linalg_lu linalg_lu_factor_ex linalg_eig _linalg_eigvals linalg_pinv.atol_rtol_tensor", X)
calls(1, "linalg_cholesky_ex cholesky_inverse _linalg_eigh", DEFINITE)
calls(0, "linalg_inv_ex _linalg_det", MATRIX)
calls(1, "_linalg_svd", X, False, False)  # some results are empty
calls(1, "_linalg_eigh", DEFINITE, "L", False)
calls(1, "linalg_qr", X, "r")
calls(1, "lu_unpack", LU, PIVOTS)
calls(1, "linalg_householder_product", X, MATRIX)
calls(2, "cholesky_solve triangular_solve", Y, DEFINITE)
calls(3, "_cdist_forward", X, Y, 2.0, None)
calls(3, "_euclidean_dist", X, Y)
for left in (True, False):
    calls(2, "linalg_solve_triangular", DEFINITE, Y, upper=False, left=left)
    calls(3, "linalg_solve_triangular", DEFINITE, IMAGES, upper=True, left=left)
    calls(2, "linalg_lu_solve", LU, PIVOTS, Y, left=left)
    calls(2, "_linalg_solve_ex", DEFINITE, Y, left=left)
    calls(2, "_linalg_solve_ex", DEFINITE[0], Y, left=left)
calls(1, "_linalg_solve_ex", DEFINITE, MATRIX)  # a vector for each matrix
calls(1, "_linalg_solve_ex", DEFINITE, VECTOR)
calls(0, "_linalg_solve_ex", DEFINITE, MATRIX[:, :3])  # in a shard it could pass for vectors

# Along a dimension.
for dim in (0, 1, -1):
    calls(2, "prod.dim_int max.dim min.dim argmax argmin median.dim count_nonzero cumsum cumprod cummax cummin", X, dim)
    calls(2, "logcumsumexp sort glu _safe_softmax unbind.int mode nanmedian.dim", X, dim)
    calls(2, "amax amin var.correction std.correction var_mean.correction std_mean.correction logsumexp flip", X, [dim])
    calls(2, "any.dim all.dim", MASK, dim, True)
    calls(2, "aminmax", X, dim=dim)
    calls(2, "linalg_vector_norm norm.ScalarOpt_dim", X, 2, [dim])
    calls(2, "_softmax _log_softmax", X, dim, False)
    calls(2, "_softmax_backward_data _log_softmax_backward_data", X, Y, dim, X.dtype)
    calls(2, "topk kthvalue split.Tensor unsafe_split.Tensor", X, 2, dim)
    calls(2, "split_with_sizes unsafe_split_with_sizes", X, [1, 3], dim)
    calls(2, "roll", X, [1], [dim])
    calls(2, "cat", [X, torch.empty(0), Y], dim)
    calls(3, "stack", [X, Y], dim)
    calls(3, "unsqueeze", X, dim)
    calls(2, "slice.Tensor select.int", X, dim, 1)
    calls(2, "slice_scatter", X, Y.narrow(dim, 1, 3), dim, 1)
    calls(2, "select_scatter", X, MATRIX, dim, 1)
    calls(2, "slice_backward", X.narrow(dim, 1, 3), SHAPE, dim, 1, N, 1)
    calls(2, "select_backward", MATRIX, SHAPE, dim, 1)
    calls(2, "scatter.src scatter_add", X, dim, Y.argsort(dim), Y)
    calls(2, "scatter_reduce.two", X, dim, ORDER, Y, "amax")
    calls(3, "gather", X, dim, ORDER)
    calls(3, "index_select", X, dim, ids(N))
    calls(2, "index_add index_copy", X, dim, ORDER[0, :, 0], Y)
    calls(2, "index_reduce", X, dim, ids(N), Y, "mean")
    calls(2, "index_fill.int_Scalar", X, dim, ids(2), 0.5)
    calls(2, "index_fill.int_Tensor", X, dim, ids(2), VECTOR[0])
    calls(2, "_fft_r2c", X, [dim % 3], 0, True)
    calls(2, "_fft_c2c", COMPLEX, [dim % 3], 0, True)
    calls(2, "_fft_c2r", COMPLEX, [dim % 3], 0, 6)
calls(0, "max prod argmax var.correction median", X)
calls(0, "roll", X, [1])
calls(1, "scatter_add", X, 1, ORDER[:1], Y)  # only the first entry is written to
calls(2, "linalg_cross", X[:, :3], Y[:1, :3], dim=1)

# Lookups.
calls(2, "embedding", MATRIX, ids(N, N))
calls(0, "embedding", MATRIX, ids(N, N), -1, True)
calls(4, "index.Tensor _unsafe_index.Tensor", X, [None, ids(N, N)])
calls(3, "index.Tensor", X, [ids(N, 1), ids(N)])
calls(3, "index.Tensor", IMAGES, [None, ids(N), None, ids(N)])  # not adjacent, so the indices' dimension leads
calls(1, "index.Tensor", X, [MASK[0]])
calls(1, "index.Tensor", X, [None, MASK[0]])
calls(2, "index_put _unsafe_index_put", X, [None, ORDER[0, :, 0]], Y)
calls(2, "index_put", IMAGES, [None, ids(N), None, ids(N)], X, True)
calls(3, "index_put", X, [MASK[0]], VECTOR)
calls(1, "index_put", X, [MASK[0]], Y[MASK[0]])
calls(3, "bucketize.Tensor", X, VECTOR.sort().values)
calls(3, "isin.Tensor_Tensor", ORDER, ids(N))
calls(0, "isin.Scalar_Tensor", 1, ORDER)
calls(3, "searchsorted.Tensor", VECTOR, X, sorter=VECTOR.argsort())
calls(2, "searchsorted.Tensor", Y, X, sorter=Y.argsort())
calls(1, "multinomial", MATRIX, 2)
calls(2, "_sample_dirichlet", X)

# Layers.
calls(2, "native_layer_norm", X, [N], VECTOR, cube(1), 1e-5)
calls(1, "native_layer_norm", X, [N, N], None, None, 1e-5)
calls(2, "_fused_rms_norm", X, [N], VECTOR, 1e-5)
calls(1, "_native_batch_norm_legit.no_stats", X, VECTOR, cube(1), True, 0.1, 1e-5)
calls(1, "_native_batch_norm_legit_functional", X, VECTOR, None, cube(1), cube(1), True, 0.1, 1e-5)
calls(1, "_native_batch_norm_legit_no_training", X, VECTOR, None, cube(1), cube(1), 0.1, 1e-5)
calls(1, "native_group_norm", X, VECTOR, None, N, N, N, 2, 1e-5)
calls(2, "_scaled_dot_product_flash_attention_for_cpu", IMAGES, cube(4), cube(4), attn_mask=cube(4)[:, :1])
calls(1, "_scaled_dot_product_flash_attention_for_cpu", IMAGES, cube(4)[:, :2], cube(4)[:, :2])  # grouped queries
calls(1, "convolution", X, Y, VECTOR, [1], [1], [1], False, [0], 1)
calls(1, "upsample_nearest1d _upsample_nearest_exact1d", X, [2])
calls(1, "upsample_linear1d", X, [2], False)
calls(2, "reflection_pad1d replication_pad1d", X, [1, 1])
calls(1, "max_pool2d_with_indices avg_pool2d _adaptive_avg_pool2d adaptive_max_pool2d", IMAGES, [2, 2])
calls(1, "upsample_nearest2d _upsample_nearest_exact2d", IMAGES, [2, 2])
calls(1, "upsample_bilinear2d upsample_bicubic2d _upsample_bilinear2d_aa _upsample_bicubic2d_aa", IMAGES, [3, 3], False)
calls(2, "reflection_pad2d replication_pad2d", IMAGES, [1] * 4)
calls(1, "max_pool3d_with_indices avg_pool3d _adaptive_avg_pool3d adaptive_max_pool3d", VOLUMES, [2, 2, 2])
calls(1, "upsample_nearest3d _upsample_nearest_exact3d", VOLUMES, [2, 2, 2])
calls(1, "upsample_trilinear3d", VOLUMES, [2, 2, 2], False)
calls(2, "reflection_pad3d replication_pad3d", VOLUMES, [1] * 6)
calls(1, "im2col", IMAGES, [2, 2], [1, 1], [0, 0], [1, 1])
calls(1, "col2im", X, [3, 3], [2, 2], [1, 1], [0, 0], [1, 1])
calls(1, "pixel_shuffle pixel_unshuffle channel_shuffle", IMAGES, 2)
calls(0, "pixel_shuffle", X, 2)  # one image, whose first dimension holds the channels
calls(4, "grid_sampler_2d", IMAGES, cube(4)[..., :2], 0, 0, False)
calls(5, "grid_sampler_3d", VOLUMES, cube(5)[..., :3], 0, 0, False)
calls(1, "max_unpool2d", *aten.max_pool2d_with_indices(IMAGES, [2, 2]), [N, N])
calls(1, "max_unpool3d", *aten.max_pool3d_with_indices(VOLUMES, [2, 2, 2]), SHAPE, [2, 2, 2], [0, 0, 0])
calls(1, "fractional_max_pool2d", IMAGES, [2, 2], [2, 2], P[..., :2])
calls(1, "fractional_max_pool3d", VOLUMES, [2, 2, 2], [2, 2, 2], P[..., :3])
for reduction in range(3):
    calls(1, "multi_margin_loss", MATRIX, ids(N), 1, 1, VECTOR, reduction)
calls(1, "nll_loss_forward", MATRIX, ids(N), VECTOR, 0, -100)
calls(0, "nll_loss_forward", MATRIX, ids(N), VECTOR, 1, -100)
calls(3, "nll_loss2d_forward", IMAGES, ids(N, N, N), VECTOR, 0, -100)

MIXED_ADDMM = torch.ops.pipecompile.addmm_.default
CALLS.append(pytest.param(3, MIXED_ADDMM, (X[0].float(), MATRIX.float(), cube(2).float()), {}, id="pipecompile.addmm_"))
CALLS.append(pytest.param(1, LOGIT_STATISTICS, (MATRIX, 3, X.flatten(1)[:, :6]), {}, id="pipecompile.logit_statistics"))

ONLY_ON_CUDA = {
    "_scaled_dot_product_flash_attention": (),
    "_scaled_dot_product_efficient_attention": (meta(3, 1, 5, 5), True),
    "_scaled_dot_product_cudnn_attention": (meta(3, 1, 5, 5), True),
}
"""With their arguments after the values. They share the CPU kernel's rule, and only their shapes are checked."""


def results_of(operator, args, kwargs):
    args, kwargs = tree_map_only(torch.Tensor, torch.clone, (args, kwargs))
    results = operator(*args, **kwargs)
    return [args[0]] if results is None else [result for result in tree_leaves(results) if result is not None]


def run_shard(node, strategy, args, kwargs, entries):
    """Call the operator on one shard of each operand."""
    placements = iter(strategy.operands[source] for source in body(node.graph)[:-1])

    def placed(tensor):
        placement = next(placements)
        if isinstance(placement, Shard):
            assert tensor.shape[placement.dim] == N
            return tensor.narrow(placement.dim, entries.start, len(entries))
        return tensor / len(SHARDS) if placement == PARTIAL else tensor

    args, kwargs = tree_map_only(torch.Tensor, placed, (list(args), kwargs))
    names, result = list(arguments(node)), strategy.results[0]
    if (name := rule_for(node).shape_argument) is not None:
        shape = args[names.index(name)] = list(args[names.index(name)])
        shape[result.dim] = len(entries)
    if op_name(node) == "native_group_norm":
        args[names.index("N")] = len(entries)
    return results_of(node.target, args, kwargs)


def assembled(placement, shards):
    if isinstance(placement, Shard):
        return torch.cat(shards, placement.dim)
    if placement == Partial("avg"):
        return sum(shard * len(entries) / N for shard, entries in zip(shards, SHARDS, strict=True))
    if placement == REPLICATE:
        torch.testing.assert_close(*shards)
    return shards[0] if placement == REPLICATE else sum(shards)


@pytest.mark.filterwarnings("ignore:index_reduce", "ignore:torch.triangular_solve")
@pytest.mark.parametrize(("axes", "operator", "args", "kwargs"), CALLS)
def test_the_shards_make_up_the_whole(axes, operator, args, kwargs):
    whole = results_of(operator, args, kwargs)
    node = node_of(operator, *args, result=whole[0] if len(whole) == 1 else whole, **kwargs)
    strategies = list(shard_strategies(node))
    assert len(strategies) == axes
    for strategy in strategies:
        shards = zip(*(run_shard(node, strategy, args, kwargs, entries) for entries in SHARDS), strict=True)
        for expected, placement, results in zip(whole, strategy.results, shards, strict=True):
            found = assembled(placement, results)
            assert found.shape == expected.shape
            if not is_random(node) and "empty" not in op_name(node):
                torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("name", ONLY_ON_CUDA)
def test_cudas_attention_shards_every_result_that_has_the_batch_or_the_heads(name):
    node = node_of(getattr(aten, name).default, *[meta(3, 7, 5, 8)] * 3, *ONLY_ON_CUDA[name])
    shapes = [result.shape for result in result_types(node)]
    expected = [tuple(Shard(dim) if shape[:2] == (3, 7) else REPLICATE for shape in shapes) for dim in (0, 1)]
    assert [strategy.results for strategy in shard_strategies(node)] == expected
    assert not any(3 in shape[1:] for shape in shapes)


def test_every_rule_is_checked():
    checked = {op_name(new_graph().call_function(call.values[1])) for call in CALLS}
    by_documents = {"pipecompile::token_attention"}  # it divides only between them; see tests/ops and passes/tokens
    assert RULES.keys() - checked == ONLY_ON_CUDA.keys() | by_documents
    for namespace, _, name in (name.rpartition("::") for name in (*LINEAR, *ADDITIVE)):
        assert hasattr(getattr(torch.ops, namespace or "aten"), name), name


def test_an_operator_without_a_rule_offers_no_axis():
    assert list(shard_strategies(node_of(aten.renorm.default, X, 2, 0, 0.5))) == []


@pytest.mark.parametrize(("operator", "expected"), [(aten.mul.Tensor, [0, 1, 2]), (aten.bmm.default, [0])])
def test_a_tensor_that_is_passed_twice_has_one_placement(operator, expected):
    node = node_of(operator, X, Y)
    node.update_arg(1, node.args[0])
    assert [strategy.results for strategy in shard_strategies(node)] == [(Shard(dim),) for dim in expected]
