"""Recomputation and offload on real models: the same gradients, and the memory that was planned."""

import copy
import random
import re

import pytest
import torch
from torch import nn

import pipecompile
from pipecompile import Hardware, PlanError
from pipecompile.utils.quantities import parse_bytes
from tests.support.eager import assert_same_tensors, assert_step_matches, compile_with_reference
from tests.support.models import WIDTH, Net, Tangle, TiedLM, around, rows, tangled_batch, text
from tests.support.random_plans import random_plan
from tests.support.sweeps import sweep
from tests.support.transformer import Block, Transformer
from tests.support.zoo import ZOO

MEMORY_OPTIONS = [{"recompute": True}, {"offload": True}, {"recompute": True, "offload": True}]
FIXED = {"hardware": Hardware(flops=1e9, memory_bandwidth=1e9, host_bandwidth=1e9), "optimizer_bytes": 0}


@pytest.fixture(autouse=True)
def brief_recuts(monkeypatch):
    monkeypatch.setattr("pipecompile.planner.planning.RECUT_SECONDS", 0.3)


def kinds(pipe):
    return {event.kind for event in pipe.plan.timeline}


def assert_uses(pipe, recompute=False, offload=False):
    code = "".join(stage.code for stage in pipe.stages)
    assert ("R" in kinds(pipe), "def recompute(" in code) == (recompute, recompute)
    assert ("reload" in kinds(pipe), "ctx.offload(" in code, "ctx.reload()" in code) == (offload,) * 3


@pytest.mark.parametrize("schedule", sweep(["gpipe", "zbv", "auto"], quick=1))
def test_dropout_gives_the_same_gradients_however_memory_is_saved(schedule):
    model, batch, results = TiedLM(dropout=0.4), text(12), []
    for options in ({}, *MEMORY_OPTIONS):
        pipe = pipecompile.compile(model, 2, schedule=schedule, microbatches=6, **options)
        torch.manual_seed(1)
        results.append({"loss": pipe.step(**batch), **pipe.gradients()})
        if schedule == "gpipe":
            assert_uses(pipe, **options)
    for result in results[1:]:
        assert_same_tensors(result, results[0], 1e-6)


def test_without_a_count_of_microbatches_dropout_is_the_same_too():
    model, batch, results = TiedLM(dropout=0.4), text(12), []
    for options in ({}, MEMORY_OPTIONS[-1]):
        torch.manual_seed(1)
        results.append(pipecompile.compile(model, 2, **options).step(**batch))
    torch.testing.assert_close(*results)


@pytest.mark.slow
def test_a_stock_model_with_both():
    model, inputs = ZOO["t5"](batch=8, num_layers=1, num_decoder_layers=2)
    pipe, reference = compile_with_reference(model, 3, schedule="gpipe", microbatches=8, **FIXED, **MEMORY_OPTIONS[-1])
    assert_step_matches(pipe, reference, **inputs)
    assert_uses(pipe, True, True)
    assert_step_matches(pipe, reference, **ZOO["t5"](batch=5, seq=12)[1])
    torch.testing.assert_close(pipe(**inputs).logits, reference(**inputs).logits)


def test_a_recomputed_stage_moves_its_buffers_once():
    def count(net, h):
        net.calls += 1
        return h * net.calls

    pipe, reference = compile_with_reference(around(count, calls=torch.ones(())), 2, microbatches=3, recompute=True)
    for _ in range(2):
        assert_step_matches(pipe, reference, rows())
    assert pipe.state_dict()["calls"] == 3


def test_views_of_one_tensor_survive_offload():
    def views(net, h):
        h = h.tanh()
        return (h @ h.mT) @ h[..., :1].expand_as(h) + h[..., 1:3].sin().sum(-1, keepdim=True) * (h > 0)

    pipe, reference = compile_with_reference(around(views), 2, schedule="gpipe", microbatches=6, offload=True)
    assert_step_matches(pipe, reference, rows(13, 3))
    assert_uses(pipe, offload=True)


@pytest.mark.parametrize("seed", sweep(range(12), quick=3))
def test_random_plans_that_recompute_and_offload(seed):
    generator = random.Random(seed)
    plan = random_plan(generator, 10, generator.randint(1, 4), generator.randint(2, 6), saves_memory=True)
    pipe, reference = compile_with_reference(Tangle(), plan.ranks, plan=plan)
    for count in (7, 2):
        assert_step_matches(pipe, reference, *tangled_batch(count))


@pytest.fixture(scope="module")
def deep():
    torch.manual_seed(0)
    return Transformer(4, 16, 2, 32), tuple(torch.randint(32, (2, 32, 64)))


def planned(deep, **options):
    options = {"schedule": "gpipe", "microbatches": 8, **FIXED, **options}
    return pipecompile.compile(deep[0], 2, example_inputs=deep[1], **options)


PEAKS = [{}, *MEMORY_OPTIONS[::-1], {"schedule": "zbv"}, {"schedule": "po_half", "stages_per_gpu": 2}]


@pytest.mark.parametrize("options", sweep(PEAKS, quick=2))
def test_the_planned_peak_is_the_measured_one(deep, options):
    pipe = planned(deep, **options)
    for plan, measured in zip(pipe.plan.peak_memory, pipe.profile(*deep[1]).peak_memory, strict=True):
        assert 0.97 <= plan / measured <= 1.1


@pytest.mark.slow
def test_a_limit_is_kept_with_no_more_recomputation_or_offload_than_it_needs(deep):
    plain = planned(deep)
    peak, times = max(plain.plan.peak_memory), [plain.plan.step_time]
    assert planned(deep, memory_limit=peak).plan.timeline == plain.plan.timeline
    assert_uses(plain)
    for share in (0.8, 0.4, 1 / 8):
        pipe = planned(deep, memory_limit=share * peak)
        times.append(pipe.plan.step_time)
        assert max(pipe.profile(*deep[1]).peak_memory) <= share * peak
    assert times[1] < 1.05 * times[0] and max(times) < 1.4 * times[0]  # recomputing all would add a third
    assert_step_matches(pipe, copy.deepcopy(deep[0]), *deep[1])


def test_the_cheapest_values_are_recomputed_first(deep):
    limit = 0.85 * max(planned(deep).plan.peak_memory)
    pipe = planned(deep, memory_limit=limit, offload=False)
    again = {str(node.target) for stage in pipe.stages for node in stage.graphs["recompute"].graph.nodes}
    assert "aten.gelu.default" in again and "aten.addmm.default" not in again


@pytest.mark.parametrize("options", [{"recompute": False, "offload": False}, {"schedule": "auto", "microbatches": 4}])
@pytest.mark.slow
def test_the_least_memory_that_an_error_gives_is_enough(deep, options):
    with pytest.raises(PlanError, match=r"weights, gradients and optimizer state take .* and activations") as caught:
        planned(deep, memory_limit="100KiB", **options)
    least = re.search(r"least found is (\S+ \S+)", str(caught.value))[1]
    assert max(planned(deep, memory_limit=least, **options).plan.peak_memory) <= parse_bytes(least, "")


def test_under_1f1b_the_peak_stays_level_from_4_to_32_microbatches():
    model, peaks = Net(lambda net, x: net.chain(x.float()[..., None].expand(-1, -1, WIDTH)).mean()), []
    for count in (4, 32):
        pipe = pipecompile.compile(model, 2, schedule="1f1b", microbatches=count, split_at=["c"])
        peaks.append(max(pipe.profile(torch.ones(count, 512, dtype=torch.uint8)).peak_memory) - count * 512)
    assert peaks[1] == pytest.approx(peaks[0], rel=0.01)


def test_k_of_a_traced_layer_is_the_papers():
    """k = 10 / (3(6h + s)) x FLOP rate / host bandwidth, with norms, GeLU and dropout recomputed."""
    width, length, rate, bandwidth = 8192, 4096, 220e12, 15e9
    with torch.device("meta"):
        blocks = nn.Sequential(*(Block(width, 64) for _ in range(3))).bfloat16()
        x = torch.empty(2, length, width, dtype=torch.bfloat16)
    options = {"hardware": Hardware(flops=rate, memory_bandwidth=1e18), "microbatches": 2, "schedule": "1f1b"}
    pipe = pipecompile.compile(blocks, 1, example_inputs=x, loss_fn=lambda y, _: y.sum(), example_target=x, **options)
    middle = pipe.plan.layers[6:12]
    stored = sum(layer.saved_bytes - layer.cheap_bytes for layer in middle)
    assert stored == pytest.approx(20 * length * width, rel=0.01)
    k = 2 * stored / bandwidth / sum(layer.time for layer in middle)
    assert k == pytest.approx(10 / (3 * (6 * width + length)) * rate / bandwidth, rel=0.03)


def test_profile_changes_nothing():
    model = around(lambda net, h: nn.functional.dropout(h) * net.calls.add_(1), calls=torch.ones(()))
    pipe, x = pipecompile.compile(model, 2, microbatches=3, schedule="1f1b"), rows()
    first = pipe.profile(x)
    assert pipe.gradients() == {}
    pipe.step(x)
    before = pipe.gradients(), pipe.state_dict(), torch.get_rng_state()
    profile = pipe.profile(x)
    torch.testing.assert_close((pipe.gradients(), pipe.state_dict(), torch.get_rng_state()), before, rtol=0, atol=0)
    assert sorted(event[:4] for event in profile.timeline) == sorted(event[:4] for event in pipe.plan.timeline)
    assert profile.step_time == max(event.end for event in profile.timeline) > 0
    assert profile.peak_memory == first.peak_memory
