"""A plan is reordered, and fitted into memory again, for a trace whose loss is coupled in another way."""

import pytest
import torch

import pipecompile
from pipecompile import Hardware, PipeCompileWarning, PlanError
from tests.support.eager import assert_step_matches, compile_with_reference
from tests.support.models import Net, rows

OPTIONS = {"microbatches": 8, "schedule": "1f1b", "hardware": Hardware(), "offload": False}


def sometimes_coupled(net, x, couples):
    for layer in (net.a, net.b, net.c, net.d):
        x = layer(x).tanh().sin().cos()
    scores = x.mean((1, 2))
    return scores.logsumexp(0) if couples else scores.mean()


@pytest.fixture(scope="module")
def batch():
    return torch.randn(8, 256, 8, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def limit(batch):
    """Enough for 1F1B, or for all micro-batches with recomputation."""
    pipe = pipecompile.compile(Net(sometimes_coupled), 2, example_inputs=(batch, True), **OPTIONS)
    return 0.75 * max(pipe.plan.peak_memory)


@pytest.mark.parametrize("first", [False, True])
def test_only_the_coupled_trace_recomputes_whichever_came_first(first, batch, limit):
    pipe, reference = compile_with_reference(Net(sometimes_coupled), 2, memory_limit=limit, **OPTIONS)
    stages = set()
    for couples in (first, not first, first):
        assert_step_matches(pipe, reference, batch, couples)
        assert pipe.plan.has_barrier == bool(pipe.plan.recomputed) == couples
        assert max(pipe.plan.peak_memory) <= limit
        stages.add(pipe.plan.stages)
    assert len(stages) == 1


def test_a_stored_plan_gains_a_barrier_and_never_loses_one(batch, limit, tmp_path):
    model = Net(sometimes_coupled)
    plain = pipecompile.compile(model, 2, example_inputs=(batch, False), memory_limit=limit, **OPTIONS).plan
    pipe, reference = compile_with_reference(model, 2, plan=plain, offload=False)
    assert_step_matches(pipe, reference, batch, True)
    assert pipe.plan.stages == plain.stages and pipe.plan.recomputed and max(pipe.plan.peak_memory) <= limit

    pipe.plan.save(tmp_path / "plan.json")
    again, reference = compile_with_reference(model, 2, plan=tmp_path / "plan.json")
    for couples in (False, True):
        assert_step_matches(again, reference, batch, couples)
        assert again.plan.orders() == pipe.plan.orders()


def test_without_recomputation_a_first_trace_is_refused_and_a_later_one_warned_of(batch, limit, monkeypatch):
    monkeypatch.setattr("pipecompile.planner.planning.RECUT_SECONDS", 0.05)
    options = OPTIONS | {"memory_limit": limit, "recompute": False}
    with pytest.raises(PlanError, match=r"A coupled loss holds .*per_microbatch"):
        pipecompile.compile(Net(sometimes_coupled), 2, example_inputs=(batch, True), **options)

    pipe, reference = compile_with_reference(Net(sometimes_coupled), 2, example_inputs=(batch, False), **options)
    with pytest.warns(PipeCompileWarning, match=r"test_barriers\.py:\d+.* all micro-batches at once.* now needs"):
        assert_step_matches(pipe, reference, batch, True)


def test_more_microbatches_than_planned_are_a_risk_only_with_a_coupled_loss():
    pipe, reference = compile_with_reference(Net(sometimes_coupled), 2, memory_limit="1GiB", **OPTIONS)
    assert_step_matches(pipe, reference, rows(4, 3), True)
    assert_step_matches(pipe, reference, rows(8, 3), False)
    with pytest.warns(PipeCompileWarning, match="the step holds all of its activations"):
        assert_step_matches(pipe, reference, rows(8, 3), True)
