"""Timing on synthetic operands. No timed call may raise: on a GPU that is an assertion, which ends the CUDA context."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import pipecompile
from pipecompile.compat.cublas import free_cublas_workspaces
from pipecompile.compiler import cost_model
from pipecompile.costs import shrinking, timing
from pipecompile.costs.benchmark import SyntheticCall
from pipecompile.costs.devices import NOMINAL
from pipecompile.costs.equal_calls import find_equal_calls
from pipecompile.costs.estimates import estimate
from pipecompile.costs.formulas import is_guessed
from pipecompile.ir.operators import op_name
from tests.support.architectures import DenseNet, Recurrent, Translator, UNet
from tests.support.gpu import needs_gpu
from tests.support.models import WIDTH, Net, TiedLM, around, rows, text
from tests.support.single_calls import meta, node_of
from tests.support.versions import HAS_GROUPED_BACKWARD
from tests.support.zoo import GQA, IMAGE, IMAGE_TOKEN, PATCH, TEXT, VISION, ZOO, causal_inputs

aten = torch.ops.aten
CPU = torch.device("cpu")
SHALLOW = {
    "deepseek_v3": {"num_hidden_layers": 2},
    "nemotron_h": {"layers_block_type": ["moe", "attention", "mamba"]},
    "t5": {"num_layers": 1},
    "whisper": {"encoder_layers": 1, "decoder_layers": 1},
    "convnext": {},
    "resnet": {},
    "clip": {"text_config": TEXT | {"num_hidden_layers": 1}, "vision_config": VISION | {"num_hidden_layers": 1}},
}


class Sweep:
    """Compiles a model so that each call that may be timed runs once, and its error is not caught."""

    def __init__(self, monkeypatch, cache):
        self.timed, self.untimed, self.guessed = set(), set(), set()
        monkeypatch.setenv("XDG_CACHE_HOME", str(cache))
        monkeypatch.setattr(timing, "LONG_CALL", float("inf"))
        monkeypatch.setattr(timing, "_time_calls", lambda calls, *limits: {key: calls[key].run() for key in calls})
        monkeypatch.setattr(cost_model, "time_nodes", self._time_nodes)

    def __call__(self, model, inputs, gpus=1, **options):
        pipecompile.compile(model, gpus, example_inputs=inputs, microbatches=1, schedule="1f1b", **options)
        assert self.timed

    def _time_nodes(self, nodes, *others):
        timings = timing.time_nodes(nodes, *others)
        self.timed |= {op_name(node) for node in timings.timed}
        self.untimed |= {op_name(node) for node in nodes if node not in timings.timed}
        self.guessed |= {op_name(node) for node in nodes if is_guessed(node)}
        return timings


@pytest.fixture
def sweep(monkeypatch, tmp_path):
    return Sweep(monkeypatch, tmp_path)


def llava():
    shallow = {"num_hidden_layers": 1}
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(**VISION | shallow),
        text_config=transformers.LlamaConfig(**GQA | shallow, use_cache=False),
        image_token_index=IMAGE_TOKEN,
        vision_feature_layer=-1,
    )
    inputs = causal_inputs(2, 48)
    inputs["input_ids"][:, : (IMAGE // PATCH) ** 2] = IMAGE_TOKEN
    return transformers.LlavaForConditionalGeneration(config), inputs | {
        "pixel_values": torch.randn(2, 3, IMAGE, IMAGE)
    }


@pytest.mark.slow
@pytest.mark.models
@pytest.mark.parametrize("name", ZOO)
def test_stock_models_have_no_call_that_raises_and_no_guess(name, sweep):
    sweep(*ZOO[name](batch=2, seq=8, **SHALLOW.get(name, {"num_hidden_layers": 1})))
    assert not sweep.guessed
    assert not [name for name in sweep.untimed if "grouped_mm" in name or "attention" in name]


@pytest.mark.slow
@pytest.mark.models
@pytest.mark.parametrize("kind", [DenseNet, UNet, Translator, Recurrent])
@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
def test_plain_architectures_have_none_either(kind, sweep):
    sweep(kind(), kind.batch(4, 8))
    assert not sweep.guessed


@pytest.mark.slow
@pytest.mark.models
def test_a_llavas_placeholders_are_priced_by_formula_since_no_made_up_mask_fits(sweep):
    sweep(*llava())
    assert "pipecompile::fill_placeholders" in sweep.untimed - sweep.timed and not sweep.guessed


@pytest.mark.models
def test_mixed_precision_with_a_split_head(sweep):
    sweep(TiedLM(vocab=512).bfloat16(), text(vocab=512), gpus=2, master_weights=True, split_layers={"head": 2})
    assert {"pipecompile::addmm_", "pipecompile::softmax_gradient"} <= sweep.timed - sweep.untimed


@torch.library.custom_op("tests::permuted", mutates_args=())
def permuted(x: torch.Tensor, order: torch.Tensor) -> torch.Tensor:
    assert sorted(order.tolist()) == list(range(x.shape[1])), "not a permutation"
    return x[:, order].contiguous()


permuted.register_fake(lambda x, order: torch.empty_like(x))
permuted.register_autograd(
    lambda ctx, gradient: (permuted(gradient, ctx.saved_tensors[0].argsort()), None),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[1]),
)


def order_of(h):
    return h.detach().argsort(1)


def with_mask(h):
    """A mask that followed from the inputs alone would make it `fill_placeholders`."""
    mask = (torch.arange(WIDTH, device=h.device) < 2) & h.isfinite()
    return h.masked_scatter(mask, h[:, :2].exp())


def bags(net, h):
    offsets = torch.arange(h.shape[0], device=h.device) * WIDTH
    return h + F.embedding_bag(order_of(h).flatten(), net.a.weight, offsets)


def positive_definite(net):
    return net.a.weight @ net.a.weight.T + torch.eye(WIDTH, device=net.a.weight.device)


DEMANDING = {
    "masked_scatter": lambda net, h: with_mask(h),
    "floor_divide": lambda net, h: h * (order_of(h) // (order_of(-h) + 1)),
    "remainder": lambda net, h: h * (order_of(h) % (order_of(-h) + 1)),
    "gather": lambda net, h: h + h[:, :1].gather(1, order_of(h) * 0),
    "index": lambda net, h: h + net.a.weight[:2][order_of(h).clamp(max=1), order_of(h)],
    "nll_loss_forward": lambda net, h: h + F.nll_loss(h[:, :1], order_of(h)[:, 0] * 0, reduction="none")[:, None],
    "multinomial": lambda net, h: h * torch.multinomial(h.softmax(1), WIDTH),
    "binary_cross_entropy": lambda net, h: F.binary_cross_entropy(h.sigmoid(), h.detach().sigmoid(), reduction="none"),
    "linalg_cholesky_ex": lambda net, h: h @ torch.linalg.cholesky(positive_definite(net)),
    "max_pool2d_with_indices_backward": lambda net, h: F.max_pool2d(h[:, None, None], (1, 3), 1, (0, 1))[:, 0, 0],
}
NO_RULE = {
    "tests::permuted": lambda net, h: permuted(h, order_of(net.a.weight)[0]),
    "_embedding_bag": bags,
    "repeat_interleave": lambda net, h: h.repeat_interleave(order_of(net.a.weight)[0], 1, output_size=28)[:, :WIDTH],
}


@pytest.mark.models
@pytest.mark.parametrize("name", [*DEMANDING, *NO_RULE])
def test_an_operator_that_checks_its_operands_gets_valid_ones_or_is_not_called(name, sweep):
    sweep(around((DEMANDING | NO_RULE)[name]), rows())
    assert name in (sweep.timed if name in DEMANDING else sweep.untimed - sweep.timed)


def integers(*shape):
    return meta(*shape, dtype=torch.int64)


def test_calls_that_no_operands_are_sure_to_suit():
    mask = meta(4, dtype=torch.bool)
    for node in (
        node_of(aten.index_select.default, meta(0, 8), 0, integers(3), result=meta(3, 8)),
        node_of(aten.amax.default, meta(0, 8), [0], result=meta(8)),
        node_of(aten.index_put.default, meta(4, 8), [mask], meta(2, 8), result=meta(4, 8)),
        node_of(aten.linalg_lu_solve.default, meta(4, 4), meta(4, dtype=torch.int32), meta(4, 4)),
        node_of(aten._assert_async.msg, meta(), "fails", result=()),
    ):
        assert SyntheticCall.of(node, {}) is None, op_name(node)


def test_an_expanded_gradient_is_added_into_a_whole_one(sweep):
    sweep(Net(lambda net, x: net.a(x).mean() + net.b.weight.sum()), rows())
    assert "ctx.accumulate" in sweep.timed


@pytest.mark.parametrize(
    ("left", "right", "expected"),
    [
        (meta(42, 8), meta(4, 8, 8), [10, 21, 31, 42]),
        (meta(42, 8).T, meta(42, 8), [10, 21, 31, 42]),
        (meta(8, 44), meta(44, 8), [8, 20, 32, 44]),  # a group of the innermost axis must be a multiple of 16 bytes
        (meta(4, 8, 8), meta(8, 44), [8, 20, 32, 44]),
    ],
)
def test_groups_are_even_and_not_empty(left, right, expected):
    node = node_of(aten._grouped_mm.default, left, right, meta(4, dtype=torch.int32), result=meta(1))
    call = SyntheticCall.of(node, {}).with_tensors()
    assert call.args[2].tolist() == expected
    call.run()


@pytest.fixture
def faster_device(monkeypatch, tmp_path):
    """On which every product takes a fifth of its formula's time, and all else half. Lists what was timed."""
    timed = []

    def measure(calls, *others):
        timed.extend(calls)
        return {call.key: call.estimate / (5 if op_name(call.node) == "mm" else 2) for call in calls}

    monkeypatch.setattr(timing, "_measure", measure)
    return timed


def test_a_large_head_gets_its_time_from_smaller_calls(faster_device):
    tokens, width, vocabulary = 8192, 4096, 128257
    heads = meta(1, 32, 2**17, 128)
    nodes = [
        node_of(aten.mm.default, meta(tokens, width), meta(vocabulary, width).T),
        node_of(aten._log_softmax.default, meta(tokens, vocabulary), 1, False),
        node_of(aten._scaled_dot_product_flash_attention_for_cpu.default, heads, heads, heads),
    ]
    timings = timing.time_nodes(find_equal_calls(nodes), {}, CPU, 1, 1, (), 1.0)
    assert [estimate(node, {}, NOMINAL["cpu"]) / timings.seconds[node] for node in nodes] == pytest.approx([5, 2, 5])
    product, softmax = (call.call for call in faster_device)
    assert all(call.nbytes <= timing.MAX_BYTES / 4 for call in faster_device)
    assert product.args[1].strides[0] == 1 and softmax.args[0].shape[1] % 64 == vocabulary % 64


@pytest.mark.models
def test_smaller_calls_do_not_raise_either(sweep, monkeypatch):
    monkeypatch.setattr(shrinking, "TILE", 8)
    monkeypatch.setattr(timing, "MAX_BYTES", 2**15)
    sweep(*ZOO["mixtral"](num_hidden_layers=1, vocab_size=301))
    assert {"mm", "_log_softmax", "embedding"} <= sweep.timed - sweep.untimed
    assert any("grouped_mm" in name for name in sweep.timed) == HAS_GROUPED_BACKWARD


@needs_gpu
def test_timing_a_large_head_leaves_no_memory_on_the_gpu(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    free_cublas_workspaces()
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    with torch.device("meta"):
        head = nn.Linear(4096, 128256, bias=False, dtype=torch.bfloat16)
    model = nn.Sequential(head)
    inputs = {"example_inputs": torch.zeros(4096, 4096).bfloat16(), "example_target": torch.zeros(4096).long()}
    pipe = pipecompile.compile(model, 1, loss_fn=F.cross_entropy, microbatches=1, device="cuda", **inputs)
    assert pipe.report_data()["cost_sources"]["timed here"] > 0.9
    workspaces = 2**27 if before else 0  # cuBLAS keeps them in a process that uses the GPU itself
    assert torch.cuda.memory_allocated() <= before + workspaces
    assert torch.cuda.max_memory_allocated() - before < 3 * timing.MAX_BYTES
