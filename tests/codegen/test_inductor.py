"""backend="inductor". A C++ kernel takes seconds, so most tests run the graphs that Inductor would be given.

`python -m benchmarks.inductor` really compiles every schedule and the whole zoo.
"""

import copy
import re
from weakref import WeakValueDictionary

import pytest
import torch
from torch import nn
from torch._inductor import compile_fx, config

import pipecompile
from pipecompile.runtime import executor, inductor, regions
from pipecompile.runtime.regions import Layout, region
from tests.support.eager import assert_same_tensors, assert_step_matches, compile_with_reference
from tests.support.gpu import needs_gpu
from tests.support.models import WIDTH, Tangle, around, rows, tangled_batch, text
from tests.support.zoo import ZOO

CPU = torch.device("cpu")
BLOCKS = {"split_at": ["blocks.1", "blocks.2"], "backend": "inductor"}


class Gated(nn.Module):
    def __init__(self, depth=3, dropout=0.0):
        super().__init__()
        self.embed, self.head = nn.Embedding(11, WIDTH), nn.Linear(WIDTH, 11, bias=False)
        self.blocks = nn.ModuleList(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(depth))
        self.dropout = nn.Dropout(dropout)

    def forward(self, tokens, labels):
        x = self.embed(tokens)
        for block in self.blocks:
            x = self.dropout(block(x).tanh() * 3)
        return nn.functional.cross_entropy(self.head(x).flatten(0, 1), labels.flatten())


@pytest.fixture
def graphs(monkeypatch):
    """Those given to Inductor, which hands them back as they are."""
    given = []
    monkeypatch.setattr(regions, "_LOADED", WeakValueDictionary())
    monkeypatch.setattr(compile_fx, "compile_fx", lambda graph, examples: given.append(graph) or graph)
    return given


def regions_of(pipe):
    return "".join(stage.code.partition("@region")[2] for stage in pipe.stages)


def test_compiled_kernels_give_eagers_gradients_and_errors(monkeypatch):
    monkeypatch.setitem(inductor._OPTIONS, "cpp.vec_isa_ok", False)  # trying the instruction sets takes ten seconds
    settings = config.get_config_copy()
    pipe, reference = compile_with_reference(Gated(), 3, microbatches=3, schedule="gpipe", offload=True, **BLOCKS)
    for batch in (text(7, 5), text(9, 4)):
        state = torch.get_rng_state()
        assert_step_matches(pipe, reference, **batch)
        assert torch.equal(state, torch.get_rng_state())
    assert config.get_config_copy() == settings and torch.is_grad_enabled()
    assert pipe.profile(**batch).peak_memory[1] > 0

    for name, value in (("tokens", 11), ("labels", 11), ("labels", -1)):
        with pytest.raises(pipecompile.RankError, match=r"out of (range|bounds)"):
            pipe.step(**batch | {name: batch[name].index_fill(1, torch.tensor([2]), value)})
    reference.zero_grad()
    assert_step_matches(pipe, reference, **batch)

    def function(b, x):
        """It keeps NaN, and its result is laid out as asked."""
        return [((x * 3 + 256) - 256 + x * 0).float()]

    takes, gives = lambda b: [Layout(torch.bfloat16, [b, 4])], lambda b: [Layout(torch.float32, [b, 4], [1, b])]
    x = torch.tensor([[0.1, 0.7, 5.3, torch.inf]] * 3, dtype=torch.bfloat16)
    (result,) = region(takes, gives)(function)(3, x)
    rounded, unrounded = (function(3, each)[0].nan_to_num(-1) for each in (x, x.float()))
    is_as_eager = torch.equal(result.nan_to_num(-1), rounded)
    assert is_as_eager or (torch.__version__ < "2.13" and torch.allclose(result.nan_to_num(-1), unrounded, 1e-2))
    assert result.stride() == (1, 3)


def test_a_missing_compiler_is_named_with_the_way_out(monkeypatch):
    monkeypatch.setitem(inductor._OPTIONS, "cpp.cxx", (None, "no-such-compiler"))
    pipe = pipecompile.compile(around(lambda net, h: h.sin() * 7), 1, backend="inductor")
    for _ in range(2):
        with pytest.raises(pipecompile.RankError, match=r'needs a C\+\+ compiler.* pass backend="eager"'):
            pipe.step(rows())


@pytest.mark.parametrize("schedule", ["1f1b", "interleaved", "zbv"])
def test_regions_under_schedules_with_skips_and_ties(graphs, schedule):
    pipe, reference = compile_with_reference(Tangle(), 2, microbatches=4, schedule=schedule, backend="inductor")
    assert_step_matches(pipe, reference, *tangled_batch(8))
    assert graphs


def test_regions_in_the_pieces_of_a_head(graphs):
    pipe, reference = compile_with_reference(Gated(), 2, microbatches=2, split_layers=True, backend="inductor")
    assert_step_matches(pipe, reference, **text())
    assert "aten.exp(" in regions_of(pipe)


def test_regions_of_a_stock_model(graphs):
    model, _ = ZOO["llama"](num_hidden_layers=2)
    pipe, reference = compile_with_reference(model, 2, microbatches=2, recompute=True, backend="inductor")
    assert_step_matches(pipe, reference, **ZOO["llama"](batch=4)[1])
    for phase in ("forward", "recompute", "backward_input", "backward_weight"):
        assert "= fused_" in pipe.stages[1].code.partition(f"def {phase}(")[2].partition("\ndef ")[0]
    assert not re.search(r"aten\.\w*(mm|attention|embedding|index|nll_loss_forward)", regions_of(pipe))


def test_sizes_and_depth_do_not_multiply_the_kernels(graphs, monkeypatch):
    def run(*arguments, run=executor.Executor.run):
        before = len(graphs)
        run(*arguments)
        assert len(graphs) == before, "compiled in the middle of a step"

    monkeypatch.setattr(executor.Executor, "run", run)
    pipe, reference = compile_with_reference(Gated(9), 3, microbatches=3, **BLOCKS)
    assert_step_matches(pipe, reference, **text(6, 5))
    first = len(graphs)
    assert 0 < first < 7  # a block has two
    for count, length in [(7, 6), (9, 3), (4, 7), (12, 9), (5, 4), (6, 5), (20, 30)]:
        assert_step_matches(pipe, reference, **text(count, length))
    assert len(graphs) == 3 * first  # for the first sizes, for any, and for one row


def test_a_region_that_needs_too_many_kernels_warns_and_runs_uncompiled(graphs, monkeypatch):
    monkeypatch.setattr(regions, "MAX_KERNELS", 1)
    pipe, reference = compile_with_reference(Gated(), 3, microbatches=3, **BLOCKS)
    assert_step_matches(pipe, reference, **text(6, 5))
    with pytest.warns(pipecompile.PipeCompileWarning, match="uncompiled") as caught:
        for length in (6, 7):
            assert_step_matches(pipe, reference, **text(6, length))
    assert len(caught) == 1


def test_a_kernel_serves_only_the_sizes_that_it_assumed(graphs):
    def layouts(s):
        return [Layout(torch.float32, [s])]

    compiled = region(layouts, layouts)(lambda s, x: [x + 1 if s % 2 else x - 1])
    assert compiled.prepare(CPU, [{"s": 3}, {"s": 5}])
    assert [compiled(s, torch.zeros(s))[0].sum() for s in (3, 4, 7, 6, 1, 0)] == [3, -4, 7, -6, 1, 0]
    assert len(graphs) == 4


def test_an_operand_is_brought_into_the_layout_that_was_compiled(monkeypatch):
    seen = []
    monkeypatch.setattr(compile_fx, "compile_fx", lambda graph, examples: lambda x: seen.append(x) or graph(x))

    def gapped():
        return [Layout(torch.float32, [2, 3], [6, 1])]

    compiled, x = region(gapped, gapped)(lambda x: [x * 5]), torch.randn(2, 3)
    assert torch.equal(compiled(x)[0], x * 5) and seen[0].stride() == (6, 1)
    with pytest.raises(RuntimeError, match="float64"):
        compiled(x.double())


@pytest.mark.parametrize("options", [{"recompute": True}, {"autocast": torch.bfloat16}])
def test_dropout_draws_what_the_eager_backend_draws(graphs, options):
    model, batch, gradients = Gated(dropout=0.5), text(), []
    for backend in ("eager", "inductor"):
        pipe = pipecompile.compile(model, 3, microbatches=3, **BLOCKS | {"backend": backend}, **options)
        torch.manual_seed(1)
        pipe.step(**batch)
        gradients.append(pipe.gradients())
    assert_same_tensors(*gradients)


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


@pytest.mark.parametrize(
    ("middle", "options"),
    [
        (lambda net, h: h + (h.erf() / 3).round() * 2, {}),
        (lambda net, h: h * (h.erf() * 9).long(), {}),
        (lambda net, h: h.erf().half().float() * h, {}),
        (lambda net, h: h * (torch.arange(8.0).erf() / 3 > 0.3), {}),
        (lambda net, h: h * (h.erf() * 2).amax(1, keepdim=True), {"recompute": True}),
    ],
    ids=["rounded", "truncated", "narrowed", "table", "compared again"],
)
def test_values_whose_last_bit_decides_something_are_not_compiled(middle, options):
    pipe = pipecompile.compile(around(middle), 1, example_inputs=rows(), backend="inductor", **options)
    assert "aten.erf(" in pipe.stages[0].code and "aten.erf(" not in regions_of(pipe) != ""


@needs_gpu
@pytest.mark.parametrize("options", [{}, {"recompute": True, "offload": True}, {"autocast": torch.bfloat16}])
def test_triton_kernels_give_eagers_gradients(options):
    model, _ = ZOO["llama"](num_hidden_layers=2)
    pipe = pipecompile.compile(model, 2, microbatches=2, device="cuda", backend="inductor", **options)
    reference = copy.deepcopy(model).cuda()
    for size in [(4, 16), (5, 12)][: 1 if options else 2]:
        batch = {name: value.cuda() for name, value in ZOO["llama"](*size)[1].items()}
        with torch.autocast("cuda", torch.bfloat16, enabled="autocast" in options):
            assert_step_matches(pipe, reference, **batch, tolerance=5e-2 if "autocast" in options else 1e-4)
    assert "fused_" in pipe.stages[0].code


@needs_gpu
def test_dropout_on_a_gpu_draws_what_the_eager_backend_draws():
    model, batch, gradients = Gated(dropout=0.5), text(), []
    for options in ({"backend": "eager"}, {}, {"recompute": True}):
        pipe = pipecompile.compile(model, 3, microbatches=3, device="cuda", **BLOCKS | options)
        torch.manual_seed(1)
        pipe.step(**batch)
        gradients.append(pipe.gradients())
    for others in gradients[1:]:
        assert_same_tensors(others, gradients[0])
