"""`replicas="auto"`."""

import copy
from dataclasses import replace

import pytest
import torch
from torch import nn

import pipecompile
from pipecompile import Hardware, PipeCompileWarning, PlanError
from pipecompile.compiler.first_plan import FirstCall
from tests.support.eager import assert_step_matches, compile_with_reference
from tests.support.generation import OPTIONS, prompts, tiny
from tests.support.meta_models import on_meta
from tests.support.models import Net, TiedLM, around, mlp, rows, text
from tests.support.token_batches import long_rows, padded
from tests.support.token_models import decoder, stock

WIDTH, LAYERS, MIB = 1024, 8, 2**20
WEIGHTS = 4 * LAYERS * WIDTH**2
FAST = Hardware(flops=1e12, float32_flops=1e12, memory_bandwidth=1e12)


@pytest.fixture(autouse=True)
def short_searches(monkeypatch):
    monkeypatch.setattr("pipecompile.planner.planning.SHORT_SEARCH_SECONDS", 0.02)
    monkeypatch.setattr("pipecompile.planner.planning.RECUT_SECONDS", 0.05)
    monkeypatch.setattr("pipecompile.planner.planning.WORTH_STEPS", 0.1)
    monkeypatch.setattr("pipecompile.planner.planning.ROUGH_SECONDS", 0.02)


def planned(count=64, length=16, gpus=4, hardware=FAST, dtype=torch.float32, **options):
    def build():
        layers = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(LAYERS)))
        model = Net(lambda net, x: net.layers(x).float().square().mean(), layers=layers)
        del model.a, model.b, model.c, model.d
        return model.to(dtype)

    batch = torch.zeros(count, length, WIDTH, dtype=dtype)
    options = {"split_layers": False, "schedule_tokens": False, "offload": False} | options
    return pipecompile.compile(on_meta(build), gpus, example_inputs=batch, hardware=hardware, **options)


@pytest.mark.parametrize(
    ("options", "replicas"),
    [
        ({}, 4),
        ({"memory_limit": 2.4 * WEIGHTS}, 2),  # one rank would hold 2.5 times the weights, and two 1.5 times
        ({"memory_limit": 1.4 * WEIGHTS}, 1),
        ({"hardware": replace(FAST, link_bandwidth=1e9)}, 1),
        ({"hardware": replace(FAST, ranks_per_node=4, network_bandwidth=1e9), "gpus": 8}, 1),
    ],
)
def test_auto_takes_the_shallowest_pipeline_that_memory_and_links_allow(options, replicas):
    plan = planned(replicas="auto", **options).plan
    assert (plan.replicas, plan.ranks) == (replicas, options.get("gpus", 4) // replicas)


@pytest.mark.slow
def test_no_fixed_count_is_faster():
    hardware = replace(FAST, link_bandwidth=1e10)
    times = [planned(replicas=replicas, hardware=hardware).plan.iteration_time for replicas in ("auto", 1, 2, 4)]
    assert times[0] == min(times[1:])


def test_a_layout_whose_rough_plan_is_poor_is_still_searched(monkeypatch):
    best = planned(replicas=2, gpus=2).plan.iteration_time
    rough = {2: (1.1 * best, 0.7 * best), 1: (1.05 * best, 0.7 * best)}
    monkeypatch.setattr(FirstCall, "rough_times", lambda call, options: rough[options.replicas])
    assert planned(replicas="auto", gpus=2).plan.iteration_time == best


@pytest.mark.slow
def test_where_no_layout_fits_the_error_is_that_of_the_deepest():
    with pytest.raises(PlanError, match=r"no plan fits .* optimizer state take 32.0 MiB"):
        planned(replicas="auto", memory_limit=WEIGHTS // 2)


def test_a_pipeline_is_never_deeper_than_the_model_allows():
    pipe, reference = compile_with_reference(mlp(), 13 * 2, replicas="auto", hardware=FAST)
    assert_step_matches(pipe, reference, rows(26))
    assert pipe.plan.ranks <= 2


def test_the_first_step_chooses_and_later_batches_keep_the_layout(tmp_path):
    pipe, reference = compile_with_reference(TiedLM(), 4, replicas="auto", hardware=FAST)
    assert pipe.data_shard == (0, 1)
    assert_step_matches(pipe, reference, **text(8))
    replicas = pipe.plan.replicas
    assert_step_matches(pipe, reference, **text(3))
    assert pipe.plan.replicas == replicas > 1

    pipe.plan.save(tmp_path / "plan.json")
    again = pipecompile.compile(TiedLM(), 8, replicas="auto", plan=tmp_path / "plan.json", example_inputs=text(16))
    assert (again.plan.ranks, again.plan.replicas) == (pipe.plan.ranks, 2 * replicas)


def test_padded_rows_go_to_replicas_and_one_long_row_into_slices():
    pipe, reference = compile_with_reference(decoder("plain"), 2, replicas="auto", hardware=Hardware(flops=1e7))
    assert_step_matches(pipe, reference, **padded([12, 3, 7, 5, 9, 4, 6, 2]))
    assert pipe.plan.replicas == 2 and pipe.report_data()["tokens"]["computed"] == 40

    slow = Hardware(flops=1e7, float32_flops=1e7)
    pipe, reference = compile_with_reference(stock(), 2, replicas="auto", hardware=slow, microbatches=4)
    assert_step_matches(pipe, reference, **long_rows(24))
    assert (pipe.plan.ranks, pipe.plan.microbatches) == (2, 4)


def test_one_micro_batch_keeps_batch_norm_whole():
    model = around(lambda net, h: net.norm(h), norm=nn.BatchNorm1d(8))
    pipe, reference = compile_with_reference(model, 2, replicas="auto", microbatches=1, hardware=FAST)
    assert_step_matches(pipe, reference, rows(32))


@pytest.mark.parametrize(
    ("options", "message"),
    [({"replicas": "best"}, 'whole number or "auto"'), ({"memory_limit": [MIB] * 4}, "one value for all ranks")],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        pipecompile.compile(mlp(), 4, **{"replicas": "auto"} | options)


def test_a_stored_plan_has_the_memory_and_time_of_the_replicas_that_run_it():
    hardware = replace(FAST, link_bandwidth=1e9)
    one = planned(gpus=2, hardware=hardware, schedule="1f1b").plan
    two = planned(128, gpus=4, replicas=2, hardware=hardware, plan=one).plan
    assert two.timeline == one.timeline and two.iteration_time > one.iteration_time
    assert two.peak_memory[0] == pytest.approx(one.peak_memory[0] - WEIGHTS / 2, rel=0.1)


def test_one_micro_batch_keeps_batch_norm_whole_after_an_evaluation_has_chosen():
    model = around(lambda net, h: net.norm(h), norm=nn.BatchNorm1d(8))
    slow = Hardware(flops=1e6, float32_flops=1e6)
    pipe, reference = compile_with_reference(model, 2, replicas="auto", microbatches=1, hardware=slow)
    pipe.eval()(rows(32))
    assert pipe.plan.replicas == 2
    with pytest.warns(PipeCompileWarning, match="runs as one micro-batch"):
        assert_step_matches(pipe.train(), reference, rows(32))


def layouts_in_turn(monkeypatch, *counts):
    remaining = list(counts)
    monkeypatch.setattr("pipecompile.compiler.layouts._allowed_counts", lambda call, options: [remaining.pop(0)])


@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
def test_what_comes_between_generating_and_the_first_step_outlasts_a_new_layout(monkeypatch):
    """The companion's call makes the plan for training. A cache is older than that, and an optimizer's state newer."""

    def script(model, companion):
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        first = model.generate(tokens, max_new_tokens=1, return_dict_in_generate=True)
        with torch.no_grad():
            targets = companion(tokens).logits
        further = model.generate(first.sequences, past_key_values=first.past_key_values, max_new_tokens=1)
        model.lm_head.weight.square().sum().backward()
        optimizer.step()
        (model(tokens).logits - targets).square().mean().backward()
        optimizer.step()
        return further, copy.deepcopy(model.state_dict())

    layouts_in_turn(monkeypatch, 1, 2)
    model, tokens = tiny(num_hidden_layers=1), prompts(4, padded=False)["input_ids"]
    expected, companion = script(copy.deepcopy(model), copy.deepcopy(model)), copy.deepcopy(model)
    with pipecompile.compile(model, replicas="auto", inplace=True, companions=[companion], **OPTIONS):
        torch.testing.assert_close(script(model, companion), expected, rtol=1e-3, atol=1e-4)


def test_a_first_step_that_cannot_be_planned_leaves_the_provisional_layout(monkeypatch):
    layouts_in_turn(monkeypatch, 2)
    pipe, reference = compile_with_reference(TiedLM(), 2, replicas="auto", hardware=FAST)
    pipe._compiler.plan_provisionally()
    pipe(**text())
    with pytest.raises(IndexError):  # no layout is left
        pipe.step(**text())
    torch.testing.assert_close(pipe(**(batch := text(3))), reference(**batch))
