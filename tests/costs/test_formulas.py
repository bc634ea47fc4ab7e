"""Operators' FLOPs and traffic against counts by hand, and what the report says of those that have no formula."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import pipecompile
from pipecompile.costs.formulas import flops, is_cheap, is_guessed, traffic
from tests.support.models import WIDTH, Net, around, rows
from tests.support.single_calls import meta, node_of
from tests.support.versions import HAS_GROUPED_BACKWARD
from tests.support.zoo import ZOO

aten = torch.ops.aten
M, K, N, GROUPS = 256, 64, 128, 4
PRODUCT = 2 * M * K * N


def half(*shape):
    return meta(*shape, dtype=torch.bfloat16)


def ends():
    return meta(GROUPS, dtype=torch.int32)


def total_flops(pipe, **sizes):
    total = sum(stage.flops for stage in pipe.stages)
    return int(total.subs({symbol: sizes[symbol.name] for symbol in total.free_symbols}))


def eights(*shape):
    return meta(*shape, dtype=torch.float8_e4m3fn)


def bytes_of(*shape):
    return meta(*shape, dtype=torch.int8)


fallback = torch.ops.transformers.grouped_mm_fallback.default
PRODUCTS = {
    "rows in groups": (aten._grouped_mm.default, (half(M, K), half(GROUPS, K, N), ends()), PRODUCT),
    "columns in groups": (aten._grouped_mm.default, (half(GROUPS, M, K), half(K, N), ends()), PRODUCT),
    "the inner axis in groups": (aten._grouped_mm.default, (half(M, K), half(K, N), ends()), PRODUCT),
    "equal groups": (aten._grouped_mm.default, (half(GROUPS, M, K), half(GROUPS, K, N)), GROUPS * PRODUCT),
    "fallback": (fallback, (meta(M, K), meta(GROUPS, K, N), ends()), PRODUCT),
    "float8": (aten._scaled_mm.default, (eights(M, K), eights(N, K).T, meta(), meta()), PRODUCT),
    "int8": (aten._int_mm.default, (bytes_of(M, K), bytes_of(K, N)), PRODUCT),
    "int8 weights": (aten._weight_int8pack_mm.default, (half(M, K), bytes_of(N, K), half(N)), PRODUCT),
    "addbmm": (aten.addbmm.default, (meta(M, N), meta(3, M, K), meta(3, K, N)), 3 * PRODUCT),
    "bilinear": (
        aten._trilinear.default,
        (meta(M, K), meta(5, K, N), meta(M, N), [1, 3], [0], [1, 2], [2, 3]),
        5 * PRODUCT,
    ),
    "cdist": (aten._cdist_forward.default, (meta(M, K), meta(N, K), 1.0, None), 3 * M * N * K),
    "its gradient": (
        aten._cdist_backward.default,
        (meta(M, N), meta(M, K), meta(N, K), 1.0, meta(M, N)),
        4 * M * N * K,
    ),
    "fft": (aten._fft_c2c.default, (meta(M, 1024, dtype=torch.complex64), [1], 0, True), 5 * M * 1024 * 10),
}
if HAS_GROUPED_BACKWARD:
    PRODUCTS["the fallback's derivative"] = (
        torch.ops.transformers.grouped_mm_fallback_backward.default,
        (meta(M, K), meta(GROUPS, K, N), ends(), meta(M, N)),
        2 * PRODUCT,
    )


@pytest.mark.parametrize("name", PRODUCTS)
def test_products_are_counted_and_are_not_cheap(name):
    operator, args, expected = PRODUCTS[name]
    node = node_of(operator, *args)
    assert flops(node) == expected
    assert not is_cheap(node, {}) and not is_guessed(node)


def test_recurrent_kernels():
    steps, batch, gates = 10, 32, 4 * N
    weights = [meta(gates, K), meta(gates, N), meta(gates), meta(gates)]
    x, state, result = meta(steps, batch, K), meta(1, batch, N), meta(steps, batch, N)
    cpu = node_of(aten.mkldnn_rnn_layer.default, x, *weights, state, state, False, [], 2, N, 1, result=result)
    cuda = node_of(aten._cudnn_rnn.default, x, weights, 4, None, state, state, 2, N, 0, 1, result=result)
    assert flops(cpu) == flops(cuda) == 2 * steps * batch * gates * (K + N)


KERNELS = ["flash_attention_for_cpu", "flash_attention", "efficient_attention", "cudnn_attention"]


@pytest.mark.parametrize("kernel", [*KERNELS, "fused_attention_overrideable"])
@pytest.mark.parametrize(("queries", "keys"), [(16, 16), (5, 16), (16, 5)])
def test_causal_attention_counts_only_the_scores_that_it_keeps(kernel, queries, keys):
    batch, heads, width, value_width = 3, 8, 32, 16
    query, key, value = (
        half(batch, heads, queries, width),
        half(batch, 2, keys, width),
        half(batch, 2, keys, value_width),
    )
    kept = int(torch.ones(queries, keys).tril(keys - queries if kernel == "flash_attention" else 0).sum())
    for suffix, per_score in (("", width + value_width), ("_backward", 3 * width + 2 * value_width)):
        operator = getattr(aten, f"_scaled_dot_product_{kernel}{suffix}").default
        for is_causal, scores in ((False, queries * keys), (True, kept)):
            node = node_of(operator, query=query, key=key, value=value, is_causal=is_causal, result=query)
            assert flops(node) == 2 * batch * heads * scores * per_score


def test_attention_kernels_that_take_the_length_before_the_heads():
    query, key = half(3, 5, 8, 32), half(3, 16, 8, 32)
    given = {"query": query, "key": key, "value": key, "result": query}
    for mask_type, scores in enumerate((5 * 16, 15, 15 + 5 * 11)):
        node = node_of(aten._efficient_attention_forward.default, custom_mask_type=mask_type, **given)
        assert flops(node) == 2 * 3 * 8 * scores * 64
    assert is_guessed(node_of(aten._efficient_attention_forward.default, cu_seqlens_q=ends(), **given))


@pytest.mark.models
def test_is_causal_halves_a_stages_flops():
    def count(is_causal):
        def body(net, x):
            heads = net.a(x)[:, None]
            return F.scaled_dot_product_attention(heads, heads, heads, is_causal=is_causal).mean()

        return total_flops(pipecompile.compile(Net(body), 1, example_inputs=rows(4, 16)), b=2, s=8192)

    assert count(True) / count(False) == pytest.approx(0.5, abs=0.005)


@pytest.mark.models
@pytest.mark.parametrize("dtype", [pytest.param(torch.float32, marks=pytest.mark.slow), torch.bfloat16])
def test_a_mixtrals_flops_are_within_five_percent_of_a_count_by_hand(dtype):
    if dtype is torch.float32 and not HAS_GROUPED_BACKWARD:
        pytest.skip("needs a newer transformers")
    hidden, inner, experts, chosen, heads, groups, vocabulary, batch, length = 4096, 14336, 8, 2, 32, 8, 32000, 2, 512
    with torch.device("meta"):
        sizes = {"hidden_size": hidden, "intermediate_size": inner, "num_local_experts": experts}
        sizes |= {"num_attention_heads": heads, "num_key_value_heads": groups, "vocab_size": vocabulary}
        model, inputs = ZOO["mixtral"](num_hidden_layers=2, **sizes)
    options = {"hardware": "h200", "microbatches": 2, "schedule": "1f1b", "split_at": ["model.layers.1"]}
    pipe = pipecompile.compile(model.to(dtype), 2, example_inputs=inputs, **options)

    weights = 2 * hidden * hidden * (heads + groups) // heads + hidden * experts + chosen * 3 * hidden * inner
    layer = 6 * batch * length * (weights + length * hidden)
    head = 6 * batch * length * hidden * vocabulary
    for stage, expected in zip(pipe.stages, (layer, layer + head), strict=True):
        counted = stage.flops.subs(
            {symbol: {"b": batch, "s": length}[symbol.name] for symbol in stage.flops.free_symbols}
        )
        assert float(counted) == pytest.approx(expected, rel=0.05)
    assert pipe.report_data()["uncosted"] == ()


def test_traffic_counts_only_the_memory_that_is_touched():
    whole = 4 * M * N
    assert traffic(node_of(aten.mul.Tensor, meta(M, N), meta(M, N))) == 3 * whole
    assert traffic(node_of(aten.mul.Tensor, meta(M, N), meta(N).expand(M, N))) == 2 * whole + 4 * N
    assert traffic(node_of(aten.zeros_like.default, meta(M, N))) == whole


def test_every_report_names_an_aten_operator_that_is_guessed(tmp_path):
    def compiled(**options):
        model = around(lambda net, h: h @ torch.linalg.inv(net.matrix), matrix=nn.Parameter(torch.eye(WIDTH)))
        return pipecompile.compile(model, 2, example_inputs=rows(), microbatches=1, **options)

    pipe = compiled(hardware="h100")
    pipe.export_report(tmp_path / "report.html")
    assert list(pipe.report_data()["uncosted"]) == ["linalg_inv_ex"]
    for text in (pipe.report(), (tmp_path / "report.html").read_text()):
        assert "No cost is known for linalg_inv_ex" in text
    given = {aten.linalg_inv_ex: pipecompile.LayerCost(1e-3)}
    assert not compiled(hardware="h100", costs=given).report_data()["uncosted"]
    assert not compiled().report_data()["uncosted"]  # it was timed


def test_a_guess_is_never_cheap_to_recompute():
    assert not is_cheap(node_of(aten.linalg_inv_ex.default, meta(N, N)), {})
