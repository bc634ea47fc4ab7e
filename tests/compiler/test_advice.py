"""What is said of a plan that other options would make much faster."""

import re
from dataclasses import replace

import pytest
import torch
from torch import nn

import pipecompile
from pipecompile import Hardware, LayerCost, PipeCompileWarning
from pipecompile.compiler.advice import Adviser
from pipecompile.compiler.arguments import planning_options
from pipecompile.ir.plan import Task
from pipecompile.planner.problem import Partition, Problem
from pipecompile.planner.replay import replay
from tests.support.models import Net

LAYER = LayerCost(1, 1, 1, saved_bytes=10, output_bytes=10, parameter_bytes=18)
HEAVY = replace(LAYER, parameter_bytes=180, state_bytes=120, gradient_bytes=40, trained_bytes=20)


@pytest.fixture(autouse=True)
def short_searches(monkeypatch):
    monkeypatch.setattr("pipecompile.planner.planning.SHORT_SEARCH_SECONDS", 0.02)


def adviser(memory, layer=LAYER, replicas=1, limit=None, recompute="auto"):
    """For a plan of 16 such layers on 8 GPUs that runs one micro-batch at a time."""
    hardware = Hardware(memory=memory, host_memory=1)
    options = planning_options(8, 16, "auto", None, limit, hardware, recompute, False, replicas)
    problem = Problem((layer,) * 16, options.limited(options.hardware), 16, replicas=replicas)
    partition = Partition(tuple(range(0, 17, 2 * replicas)), tuple(range(options.ranks)))
    orders = [[Task(kind, rank, index) for index in range(16) for kind in "FBW"] for rank in partition.placement]
    return Adviser(replay(problem, partition, orders, "auto"), False, options, options.hardware)


@pytest.mark.parametrize(
    ("options", "can_split_further", "way_out"),
    [
        ({"memory": 60, "layer": replace(LAYER, output_bytes=0), "recompute": False}, True, 'recompute="auto"'),
        ({"memory": 100}, True, "microbatches=32"),
        ({"memory": 560, "layer": HEAVY, "replicas": 2}, False, "replicas=1"),
        ({"memory": 1000, "limit": 100}, False, "to leave memory_limit out"),
        ({"memory": 460, "layer": HEAVY, "recompute": True}, False, "grad_dtype=torch.bfloat16"),
        ({"memory": 100}, False, "gpus=16"),
    ],
)
def test_the_cheapest_way_out_of_a_very_slow_plan(options, can_split_further, way_out):
    assert f"The cheapest way out is {way_out}" in adviser(**options).on_memory(can_split_further)


def test_a_slow_plan_with_room_to_spare_is_not_blamed_on_memory():
    assert adviser(memory=10**6).on_memory(True) is None


def test_a_deeper_pipeline_is_rated_with_enough_microbatches_to_fill_it():
    hardware, layer = Hardware(link_bandwidth=10), LayerCost(1, 1, 1, gradient_bytes=30, trained_bytes=10)
    options = planning_options(2, None, "auto", None, None, hardware, False, False, 2)
    problem = Problem((layer,) * 4, options.hardware, 1, replicas=2)
    plan = replay(problem, Partition((0, 4), (0,)), [[Task(kind, 0, 0) for kind in "FBW"]], "auto")
    two_replicas = Adviser(plan, False, options, options.hardware)
    assert two_replicas.on_replicas(2, rows=1).startswith("With replicas=1 an iteration would take about 13.")
    assert two_replicas.on_replicas(2, rows=8).startswith("With replicas=1 an iteration would take about 12.")


def planned(gpus, hardware, rows=16, **options):
    with torch.device("meta"):
        layers = [nn.Embedding(4, 64), *(nn.Sequential(nn.Linear(64, 64), nn.Tanh()) for _ in range(12))]
        model = Net(lambda net, tokens: net.layers(tokens).mean(), layers=nn.Sequential(*layers))
    tokens = torch.zeros(rows, 256, dtype=torch.long)
    options |= {"example_inputs": tokens, "schedule_tokens": False, "offload": False}
    return pipecompile.compile(model, gpus, hardware=replace(hardware, float32_flops=1e11), **options)


def test_a_plan_that_memory_makes_very_slow_says_so_first():
    with pytest.warns(PipeCompileWarning, match="Memory makes this plan .* way out"):
        pipe = planned(4, Hardware(memory=850_000), recompute=False)
    assert pipe.report().startswith("Memory makes this plan")


def test_weights_that_do_not_fit_need_fewer_replicas_and_not_smaller_microbatches():
    with pytest.raises(pipecompile.PlanError, match=r'or use fewer replicas, as replicas="auto" would\.$'):
        planned(2, Hardware(memory=500_000), rows=2, replicas=2)


def test_too_few_layers_are_counted_for_each_replica():
    with pytest.raises(pipecompile.PlanError, match=r"only (\d+) layers") as error:
        planned(128, Hardware(), replicas=2)
    layers, gpus = re.search(r"only (\d+) layers.*gpus=(\d+) or fewer, or more replicas", str(error.value)).groups()
    assert int(gpus) == 2 * int(layers)


def test_a_plan_for_replicas_names_their_number():
    with pytest.raises(pipecompile.PlanError, match="Pass replicas=2,"):
        planned(2, Hardware(), plan=planned(2, Hardware(), replicas=2, schedule="1f1b").plan)


def test_the_report_says_when_another_count_of_replicas_is_much_faster():
    assert planned(4, Hardware(), rows=4, schedule="1f1b").report().startswith("With replicas=4 an iteration")
    assert not planned(4, Hardware(), rows=4, replicas=4, schedule="1f1b").report_data()["advice"]
