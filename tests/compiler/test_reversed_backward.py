"""Steps whose backward pass is reversed. Any order is right for whole rows, so ordinary graphs are marked as sliced."""

from dataclasses import replace

import pytest
import torch

import pipecompile
from pipecompile import Hardware, PipeCompileWarning, PlanError
from pipecompile.compiler import compiler
from tests.support.eager import assert_step_matches, compile_with_reference
from tests.support.models import Net, Tangle, tangled_batch
from tests.support.sweeps import sweep

FIXED = {"hardware": Hardware(flops=1e9, memory_bandwidth=1e9, host_bandwidth=1e9), "optimizer_bytes": 0}
OPTIONS = [
    {"schedule": "gis", "stages_per_gpu": 2, "recompute": True, "offload": True},
    {"schedule": "zero_bubble"},
    {"schedule": "1f1b", "offload": True},
    {"schedule": "interleaved", "recompute": True},
    {"schedule": "zbv"},
    {},
]


@pytest.fixture(autouse=True)
def sliced(monkeypatch):
    """While `sliced.is_on`, new traces are marked."""

    def marking(joint):
        return replace(rewrite(joint), is_sliced=marking.is_on)

    rewrite, marking.is_on = compiler.rewrite_graph, True
    monkeypatch.setattr(compiler, "rewrite_graph", marking)
    monkeypatch.setattr("pipecompile.planner.planning.RECUT_SECONDS", 0.05)
    return marking


def layers(net, x, scale=False):
    for layer in (net.a, net.b, net.c, net.d):
        x = layer(x).tanh().sin().cos()
    return 2 * x.mean() if scale else x.mean()


@pytest.fixture(scope="module")
def batch():
    return torch.randn(8, 256, 8, generator=torch.Generator().manual_seed(0))


def assert_runs_in_reverse(pipe, *args):
    profile, rising = pipe.profile(*args), list(range(pipe.plan.microbatches))
    for kind, stage in {(event.kind, event.stage) for event in profile.timeline}:
        taken = [event.microbatch for event in profile.timeline if (event.kind, event.stage) == (kind, stage)]
        assert taken == (rising if kind == "F" else rising[::-1])
    assert pipe.plan.reverses_backward and pipe.plan.has_barrier
    return profile


@pytest.mark.parametrize("options", sweep(OPTIONS, quick=1))
def test_a_step_has_eagers_gradients_and_the_planned_memory(options, batch):
    pipe, reference = compile_with_reference(Net(layers), 2, microbatches=8, **FIXED, **options)
    assert_step_matches(pipe, reference, batch)
    assert bool(pipe.plan.host_steps) == ("offload" in options)
    measured = assert_runs_in_reverse(pipe, batch).peak_memory
    assert pipe.plan.peak_memory == pytest.approx(measured, rel=0.05)
    assert pipe.report()

    assert_step_matches(pipe, reference, batch[:5])
    assert_runs_in_reverse(pipe, batch[:5])


@pytest.mark.parametrize("options", sweep(OPTIONS, quick=0))
def test_values_that_skip_stages_reach_their_own_microbatch(options):
    pipe, reference = compile_with_reference(Tangle(), 2, microbatches=5, **options)
    assert_step_matches(pipe, reference, *tangled_batch(7))
    assert_runs_in_reverse(pipe, *tangled_batch(7))


@pytest.mark.slow
def test_a_coupled_loss_may_be_sliced_too(batch):
    model = Net(lambda net, x: net.b(net.a(x).tanh()).mean((1, 2)).logsumexp(0))
    pipe, reference = compile_with_reference(model, 2, microbatches=4)
    assert_step_matches(pipe, reference, batch)
    assert_runs_in_reverse(pipe, batch)


@pytest.fixture
def tight(batch):
    """Enough memory for 1F1B, or for all micro-batches with recomputation."""
    options = {"microbatches": 8, "schedule": "1f1b", "offload": False, **FIXED}
    pipe = pipecompile.compile(Net(layers), 2, example_inputs=batch, **options)
    return options | {"memory_limit": 0.75 * max(pipe.plan.peak_memory)}


@pytest.mark.parametrize("first", sweep([False, True], quick=1))
def test_only_the_sliced_trace_is_reversed_whichever_came_first(first, batch, tight, sliced):
    pipe, reference = compile_with_reference(Net(layers), 2, **tight)
    for sliced.is_on in (first, not first, first):
        assert_step_matches(pipe, reference, batch, sliced.is_on)
        assert pipe.plan.reverses_backward == bool(pipe.plan.recomputed) == sliced.is_on
        assert max(pipe.plan.peak_memory) <= tight["memory_limit"]


@pytest.mark.slow
def test_a_stored_plan_with_a_barrier_is_reversed_and_then_serves_any_step(batch, sliced, tmp_path):
    sliced.is_on = False
    options = {"microbatches": 8, "schedule": "gpipe", "offload": True, **FIXED}
    rising = pipecompile.compile(Net(layers), 2, example_inputs=batch, **options).plan
    assert rising.has_barrier and not rising.reverses_backward

    sliced.is_on = True
    pipe, reference = compile_with_reference(Net(layers), 2, plan=rising)
    assert_step_matches(pipe, reference, batch)
    assert_runs_in_reverse(pipe, batch)

    pipe.plan.save(tmp_path / "plan.json")
    again, reference = compile_with_reference(Net(layers), 2, plan=tmp_path / "plan.json")
    for sliced.is_on in (False, True):
        assert_step_matches(again, reference, batch, sliced.is_on)
        assert again.plan.orders() == pipe.plan.orders()


@pytest.mark.slow
def test_the_error_and_the_warning_name_the_slices(batch, tight, sliced):
    with pytest.raises(PlanError, match=r"Slicing long rows .* shorter rows"):
        pipecompile.compile(Net(layers), 2, example_inputs=batch, recompute=False, **tight)

    sliced.is_on = False
    pipe, reference = compile_with_reference(Net(layers), 2, example_inputs=batch, recompute=False, **tight)
    sliced.is_on = True
    with pytest.warns(PipeCompileWarning, match=r"long rows are sliced .* now needs .* shorter rows"):
        assert_step_matches(pipe, reference, batch, True)
