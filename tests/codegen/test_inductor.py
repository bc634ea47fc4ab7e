"""backend="inductor". Most tests run the graphs that Inductor would be given, for a C++ kernel takes seconds to build.

`python -m benchmarks.inductor` really compiles every schedule and the whole zoo.
"""

import copy

import pytest
import torch
from torch import nn

import pipecompile
from pipecompile.compat import inductor as compat
from pipecompile.ir.fusion import BlockSpec, OperatorSpec, TensorLayout
from pipecompile.runtime import executor, inductor
from tests.support.eager import assert_same_tensors, assert_step_matches, compile_with_reference
from tests.support.gpu import needs_gpu
from tests.support.inductor import fused, graphs, hidden, real_kernels  # noqa: F401
from tests.support.models import WIDTH, Net, Tangle, around, rows, tangled_batch, text
from tests.support.zoo import ZOO

# ruff: noqa: F811

aten = torch.ops.aten
CPU = torch.device("cpu")
THREE_STAGES = {"microbatches": 3, "split_at": ["layers.1", "layers.2"], "backend": "inductor"}


class Layer(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.linear, self.dropout = nn.Linear(WIDTH, WIDTH, bias=False), nn.Dropout(dropout)

    def forward(self, x):
        return self.dropout(self.linear(x).tanh() * 3 + 1)


class Gated(nn.Module):
    def __init__(self, depth=3, dropout=0.0):
        super().__init__()
        self.embed, self.head = nn.Embedding(11, WIDTH), nn.Linear(WIDTH, 11, bias=False)
        self.layers = nn.Sequential(*(Layer(dropout) for _ in range(depth)))

    def forward(self, tokens, labels):
        x = self.layers(self.embed(tokens))
        return nn.functional.cross_entropy(self.head(x).flatten(0, 1), labels.flatten())


class Lookup(nn.Module):
    """No part of it repeats, so each phase is one block."""

    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Parameter(torch.randn(11, WIDTH)), nn.Parameter(torch.randn(11, WIDTH))

    def forward(self, tokens, labels):
        x = nn.functional.embedding(tokens, self.table).tanh() * 3
        if not x.isfinite().all():
            raise ValueError("not finite")
        return nn.functional.cross_entropy((x @ self.head.T).flatten(0, 1), labels.flatten())


@pytest.fixture(autouse=True)
def every_call_is_compiled(monkeypatch):
    """A block that is given other tensors than were traced runs uncompiled, which would pass any test."""
    declined = []

    def bring_into_layouts(*arguments, original=inductor._bring_into_layouts):
        declined.append(not original(*arguments))
        return not declined[-1]

    monkeypatch.setattr(inductor, "_bring_into_layouts", bring_into_layouts)
    yield declined
    assert not any(declined)


def compiled(function, operands, operators, symbols=(), sizes=None, gradients=()):
    """A block with one result, from a function."""
    parameters = (None,) * len(operands)
    spec = BlockSpec("", symbols, False, parameters, (None,), tuple(operands), frozenset(gradients), tuple(operators))
    kernels = inductor.BlockKernels(function, spec, CPU)
    assert kernels.compile_one([sizes or {}]) and kernels.warning is None
    return inductor.compiled_function(function, spec, kernels)


def calling(name, result=None, is_fusible=True):
    return OperatorSpec(f"aten::{name}", is_fusible, (result,) if result else (), False, name.endswith("_"))


def matrix(strides, dtype=torch.float32):
    return TensorLayout(dtype, "[3, 4]", strides, on_cpu=True)


def error_of(pipe, **batch):
    with pytest.raises(pipecompile.RankError) as caught:
        pipe.step(**batch)
    return str(caught.value).partition("Traceback")[0]


# With real kernels


def test_compiled_kernels_give_eagers_gradients_and_errors(real_kernels):
    from torch._inductor import config

    settings, model, batch = config.get_config_copy(), Lookup(), text(4)
    pipe, reference = compile_with_reference(model, 1, microbatches=2, backend="inductor")
    state = torch.get_rng_state()
    assert_step_matches(pipe, reference, **batch)
    assert torch.equal(state, torch.get_rng_state())
    assert config.get_config_copy() == settings and torch.is_grad_enabled()

    default = pipecompile.compile(model, 1, microbatches=2)
    pipe.zero_grad()  # or the indices would be checked before the step
    for name, value in (("tokens", 11), ("labels", 11), ("labels", -1)):
        bad = batch | {name: batch[name].index_fill(1, torch.tensor([2]), value)}
        message = error_of(pipe, **bad)
        assert "out of" in message and "test_inductor.py" in message and message == error_of(default, **bad)
    assert 0 < pipe.profile(**batch).peak_memory[0] <= default.profile(**batch).peak_memory[0]
    reference.zero_grad()
    assert_step_matches(pipe, reference, **batch)

    with torch.no_grad():
        model.table.fill_(torch.nan)
    assert "not finite" in error_of(pipecompile.compile(model, 1, microbatches=2, backend="inductor"), **batch)


@pytest.mark.slow
def test_compiled_kernels_with_changing_sizes_and_offload(real_kernels):
    pipe, reference = compile_with_reference(Gated(), 3, schedule="gpipe", offload=True, **THREE_STAGES)
    for batch in (text(7, 5), text(9, 4)):
        assert_step_matches(pipe, reference, **batch)
    assert pipe.profile(**batch).peak_memory[1] > 0


@pytest.mark.slow
def test_a_kernel_rounds_as_eager_keeps_nan_and_gives_the_traced_strides(real_kernels):
    def function(x):
        rounded = aten.sub(aten.add(aten.mul(x, 3), 256), 256)
        return aten._to_copy(aten.add(rounded, aten.mul(x, 0)), dtype=torch.float32)

    half = matrix("[4, 1]", torch.bfloat16)
    operators = [calling(name, half) for name in ("mul", "add", "sub", "mul", "add")]
    x = torch.tensor([[0.1, 0.7, 5.3, torch.inf]] * 3, dtype=torch.bfloat16)
    result = compiled(function, [half], [*operators, calling("_to_copy", matrix("[1, 3]"))])(x)
    rounded, unrounded = (function(given).nan_to_num(-1) for given in (x, x.float()))
    is_as_eager = torch.equal(result.nan_to_num(-1), rounded)
    assert is_as_eager or (torch.__version__ < "2.13" and torch.allclose(result.nan_to_num(-1), unrounded, 1e-2))
    assert result.stride() == (1, 3)


@pytest.mark.slow
def test_compiled_kernels_around_complex_operators_and_selections(real_kernels):
    def middle(net, h):
        pairs = torch.view_as_complex((h.sin() * 2).reshape(-1, WIDTH // 2, 2))
        return torch.view_as_real(pairs * pairs.conj().exp()).flatten(1).sin() * 2

    model = Net(lambda net, x, mask: net.b(middle(net, net.a(x))[mask]).sin().mul(3).sum())
    pipe, reference = compile_with_reference(model, 1, microbatches=3, backend="inductor")
    assert_step_matches(pipe, reference, rows(9), torch.tensor([1, 1, 0, 0, 0, 0, 1, 1, 1]).bool())


def test_a_missing_compiler_is_named_with_the_way_out(real_kernels, monkeypatch):
    monkeypatch.setitem(compat.OPTIONS, "cpp.cxx", (None, "no-such-compiler"))
    pipe = pipecompile.compile(around(lambda net, h: h.sin() * 7), 1, backend="inductor")
    for _ in range(2):
        with pytest.raises(pipecompile.RankError, match=r'needs a C\+\+ compiler.* pass backend="eager"'):
            pipe.step(rows())


# What is compiled


@pytest.mark.parametrize(
    "schedule", ["zbv", *(pytest.param(x, marks=pytest.mark.slow) for x in ("1f1b", "interleaved"))]
)
def test_schedules_with_skips_and_ties(graphs, schedule):
    pipe, reference = compile_with_reference(Tangle(), 2, microbatches=4, schedule=schedule, backend="inductor")
    assert_step_matches(pipe, reference, *tangled_batch(8))
    assert graphs


@pytest.mark.slow
def test_the_shards_of_a_head(graphs):
    pipe, reference = compile_with_reference(Gated(), 2, microbatches=2, split_layers=True, backend="inductor")
    assert_step_matches(pipe, reference, **text())
    assert "exp" in fused(graphs)


@pytest.mark.slow
def test_a_stock_model_has_the_same_source_and_compiles_in_every_phase(graphs):
    model, batch = ZOO["llama"](batch=4, num_hidden_layers=2)
    options = {"microbatches": 2, "recompute": True, "split_at": ["model.layers.1"], "schedule": "zero_bubble"}
    pipe, reference = compile_with_reference(model, 2, backend="inductor", **options)
    assert_step_matches(pipe, reference, **batch)
    assert pipe.stages[1].code == pipecompile.compile(model, 2, example_inputs=batch, **options).stages[1].code
    names = [kernels._function.__name__ for kernels in inductor._SHARED.values()]
    for phase in ("forward", "recompute", "backward_input", "backward_weight"):
        assert any(name.endswith(phase) for name in names)
    assert {"mm", "rsqrt"} <= fused(graphs)
    for name in ("attention", "addmm_", "nll_loss_forward"):
        assert name in hidden(graphs) and name not in " ".join(fused(graphs))
    assert not fused(graphs) & {"embedding", "index", "gather", "scatter", "index_add_"}


@pytest.mark.parametrize(
    ("middle", "options"),
    [
        (lambda net, h: h + (h.erf() / 3).round() * 2, {}),
        (lambda net, h: h * (h.erf() * 9).long(), {}),
        (lambda net, h: h.erf().half().float() * h, {}),
        (lambda net, h: h * (h.erf().detach().view(torch.int32) >> 20), {"microbatches": 1}),
        (lambda net, h: h * (torch.arange(8.0).erf() / 3 > 0.3), {}),
        (lambda net, h: h * (h.erf() * 2).amax(1, keepdim=True), {"recompute": True}),
    ],
    ids=["rounded", "truncated", "narrowed", "bits", "table", "compared again"],
)
def test_values_whose_last_bit_decides_something_are_not_fused(graphs, middle, options):
    pipe, reference = compile_with_reference(around(middle), 1, backend="inductor", **options)
    assert_step_matches(pipe, reference, rows(), tolerance=1e-3)
    assert graphs and "aten.erf(" in pipe.stages[0].code and "erf" not in fused(graphs)


def test_a_block_with_a_view_of_raw_memory_is_not_compiled(graphs):
    model = around(lambda net, h: h.erf().as_strided(h.shape, (WIDTH, 1)) * 2).eval()
    pipe = pipecompile.compile(model, 1, microbatches=1, backend="inductor")
    torch.testing.assert_close(pipe(x := rows()), model(x))
    assert "as_strided" in pipe.stages[0].code and "as_strided" not in fused(graphs)


@pytest.mark.parametrize(
    "options", [{"recompute": True}, pytest.param({"autocast": torch.bfloat16}, marks=pytest.mark.slow)]
)
def test_dropout_draws_what_the_eager_backend_draws(graphs, options):
    model, batch, gradients = Gated(dropout=0.5), text(), []
    for backend in ("eager", "inductor"):
        pipe = pipecompile.compile(model, 3, **THREE_STAGES | {"backend": backend}, **options)
        torch.manual_seed(1)
        pipe.step(**batch)
        gradients.append(pipe.gradients())
    assert_same_tensors(*gradients)
    assert graphs


class Branch(nn.Module):
    def forward(self, x):
        return torch.stack([row.cos() if row[0] > 0 else row for row in x])


@pytest.mark.filterwarnings("ignore:.*runs eagerly")
def test_eager_modules_assertions_and_forward_only(graphs):
    def middle(net, h):
        if not h.isfinite().all():
            raise ValueError("not finite")
        return net.branch(h.sin() * 2).sin() * 2

    pipe, reference = compile_with_reference(around(middle, branch=Branch()), 2, microbatches=2, backend="inductor")
    assert_step_matches(pipe, reference, x := rows(6))
    assert "ctx.eager(" in "".join(stage.code for stage in pipe.stages)
    torch.testing.assert_close(pipe(x), reference(x))
    with pytest.raises(pipecompile.RankError, match="not finite"):
        pipe.step(x * torch.nan)


@pytest.mark.parametrize("reduction", ["mean", *(pytest.param(x, marks=pytest.mark.slow) for x in ("sum", "none"))])
def test_the_gradient_of_a_loss_with_class_weights_and_an_ignored_class(graphs, reduction):
    def body(net, x, labels):
        weights = torch.arange(1.0, WIDTH + 1)
        return nn.functional.cross_entropy(net.a(x), labels, weights, ignore_index=2, reduction=reduction).sum()

    pipe, reference = compile_with_reference(Net(body), 1, microbatches=2, backend="inductor")
    assert_step_matches(pipe, reference, rows(6), torch.tensor([0, 2, 7, 2, 3, 1]))
    assert graphs and "nll_loss_backward" not in hidden(graphs)


# When it is compiled


def test_sizes_depth_and_stages_do_not_multiply_the_kernels(graphs, monkeypatch):
    def advance(*arguments, advance=executor.Executor.advance):
        before = len(graphs)
        has_ended = advance(*arguments)
        assert len(graphs) == before, "compiled in the middle of a step"
        return has_ended

    monkeypatch.setattr(executor.Executor, "advance", advance)
    options = THREE_STAGES | {"split_at": ["layers.3", "layers.6"], "schedule": "1f1b"}
    pipe, reference = compile_with_reference(Gated(9), 3, **options)
    assert_step_matches(pipe, reference, **text(6, 5))
    first = len(graphs)
    assert 0 < first < 7  # a layer has two
    for count, length in [(7, 6), (9, 3), (4, 7), (12, 9), (5, 4), (6, 5), (20, 30)]:
        assert_step_matches(pipe, reference, **text(count, length))
    assert len(graphs) == 3 * first  # for the first sizes, for any, and for one row


def test_a_block_that_needs_too_many_kernels_warns_and_runs_uncompiled(graphs, monkeypatch):
    monkeypatch.setattr(inductor, "MAX_KERNELS", 1)
    pipe, reference = compile_with_reference(Lookup(), 1, microbatches=2, backend="inductor")
    assert_step_matches(pipe, reference, **text(6, 5))
    with pytest.warns(pipecompile.PipeCompileWarning, match="uncompiled") as caught:
        for length in (6, 7):
            assert_step_matches(pipe, reference, **text(6, length))
    assert len(caught) == 1


def test_a_block_that_inductor_fails_on_warns_and_runs_uncompiled(graphs, monkeypatch):
    def lower(module, examples, lower=compat.lower):
        if "tanh" in fused([module]):
            raise NotImplementedError("no tanh today")
        return lower(module, examples)

    monkeypatch.setattr(compat, "lower", lower)
    pipe, reference = compile_with_reference(Lookup(), 1, microbatches=2, backend="inductor")
    with pytest.warns(pipecompile.PipeCompileWarning, match="runs uncompiled: no tanh today"):
        assert_step_matches(pipe, reference, **text(6, 5))
    assert_step_matches(pipe, reference, **text(6, 5))


# Layouts


def test_an_operand_is_brought_into_the_layout_that_was_compiled(monkeypatch):
    seen = []
    monkeypatch.setattr(compat, "lower", lambda module, _: lambda given: seen.extend(given) or module(*given))
    block = compiled(lambda x: aten.mul(x, 5), [matrix("[8, 1]")], [calling("mul", matrix("[4, 1]"))])
    x = torch.randn(3, 4)
    assert torch.equal(block(x), x * 5) and seen[0].stride() == (8, 1)


def test_operands_that_no_copy_can_fit_run_uncompiled(graphs, every_call_is_compiled):
    def function(total, x):
        product = aten.mul(x, 5)
        aten.add_(total, product)
        return product

    dense, expanded = matrix("[4, 1]"), torch.randn(4).expand(3, 4)
    operators = [calling("mul", dense), calling("add_", is_fusible=False)]
    block = compiled(function, [dense, matrix("[0, 1]")], operators, gradients=[0])
    others = torch.randn(3, 4), expanded.double(), torch._neg_view(expanded)
    cases = [(torch.zeros(3, 4), x) for x in (expanded, *others)]
    for total, x in [*cases, (torch.zeros(4, 3).T, expanded)]:
        assert torch.equal(block(total, x), x * 5) and torch.allclose(total, x.float() * 5)
    assert every_call_is_compiled == [False, True, True, True, True]
    every_call_is_compiled.clear()


@pytest.mark.parametrize("strides", ["[4, 1]", "[1, 3]"])
def test_a_fallback_gives_its_own_memory_with_the_traced_strides(graphs, strides):
    operators = [calling("_unsafe_view", matrix(strides), is_fusible=False)]
    x = torch.randn(3, 4)
    result = compiled(lambda x: aten._unsafe_view(x, [3, 4]), [matrix("[4, 1]")], operators)(x)
    assert torch.equal(result, x) and result.data_ptr() != x.data_ptr() and str(list(result.stride())) == strides


# On a GPU


@needs_gpu
@pytest.mark.parametrize("options", [{}, {"recompute": True, "offload": True}, {"autocast": torch.bfloat16}])
def test_triton_kernels_give_eagers_gradients(options, every_call_is_compiled):
    model, _ = ZOO["llama"](num_hidden_layers=2)
    pipe = pipecompile.compile(model, 2, microbatches=2, device="cuda", backend="inductor", **options)
    reference = copy.deepcopy(model).cuda()
    for size in [(4, 16), (5, 12)][: 1 if options else 2]:
        batch = {name: value.cuda() for name, value in ZOO["llama"](*size)[1].items()}
        with torch.autocast("cuda", torch.bfloat16, enabled="autocast" in options):
            assert_step_matches(pipe, reference, **batch, tolerance=5e-2 if "autocast" in options else 1e-4)
    assert every_call_is_compiled


@needs_gpu
def test_dropout_on_a_gpu_draws_what_the_eager_backend_draws():
    model, batch, gradients = Gated(dropout=0.5), text(), []
    for options in ({"backend": "eager"}, {}, {"recompute": True}):
        pipe = pipecompile.compile(model, 3, device="cuda", **THREE_STAGES | options)
        torch.manual_seed(1)
        pipe.step(**batch)
        gradients.append(pipe.gradients())
    for others in gradients[1:]:
        assert_same_tensors(others, gradients[0])


@pytest.mark.cuda_trace
def test_the_graphs_of_a_stock_model_on_cuda(graphs):
    model, batch = ZOO["llama"](batch=4, num_hidden_layers=2, hidden_size=64)
    pipe, reference = compile_with_reference(model, 2, microbatches=2, autocast=torch.bfloat16, backend="inductor")
    with torch.autocast("cuda", torch.bfloat16):
        batch = {name: value.cuda() for name, value in batch.items()}
        assert_step_matches(pipe, reference.cuda(), **batch, tolerance=5e-2)
    assert "rsqrt" in fused(graphs) and "attention" in hidden(graphs) and "pipecompile.addmm_" in hidden(graphs)
