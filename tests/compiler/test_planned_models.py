"""The planner's options on real models, and any plan on the one executor."""

import random

import pytest
import torch
from torch import nn

import pipecompile
from pipecompile import Hardware, LayerCost, PlanError
from pipecompile.costs import timing
from pipecompile.planner.schedules import SCHEDULES
from tests.support.eager import assert_same_tensors, assert_step_matches, compile_with_reference
from tests.support.models import WIDTH, Net, Tangle, around, halve, mlp, rows, tangled_batch
from tests.support.random_plans import random_plan
from tests.support.sweeps import sweep

SIMILAR_SCHEDULES = ("gpipe", "zero_bubble", "v_half", "gis", "gis_half", "po_full")
"""To the ranks, each of these is much like one of the others."""


def train(pipe, model, reference):
    optimizers = [
        pipe.optimizer(torch.optim.SGD(model.parameters(), 0.1)),
        torch.optim.SGD(reference.parameters(), 0.1),
    ]
    for count in (7, 2):
        assert_step_matches(pipe, reference, *tangled_batch(count))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_same_tensors(pipe.state_dict(), reference.state_dict())
    inputs = tangled_batch(6)
    torch.testing.assert_close(pipe(*inputs), reference(*inputs))


@pytest.mark.parametrize("seed", sweep(range(20), quick=2))
def test_random_cuts_placements_and_orders(seed):
    generator = random.Random(seed)
    plan = random_plan(generator, layers=10, ranks=generator.randint(1, 4), microbatches=generator.randint(1, 6))
    pipe, reference = compile_with_reference(model := Tangle(), plan.ranks, plan=plan, example_inputs=tangled_batch(7))
    assert (pipe.plan.stages, pipe.plan.placement, pipe.plan.timeline) == (plan.stages, plan.placement, plan.timeline)
    train(pipe, model, reference)


@pytest.mark.parametrize("schedule", sweep(SCHEDULES, quick=lambda name: name not in SIMILAR_SCHEDULES))
def test_named_schedules_train(schedule):
    pipe, reference = compile_with_reference(model := Tangle(), 3, schedule=schedule, microbatches=5)
    train(pipe, model, reference)
    assert pipe.plan.schedule == schedule


def test_more_names_in_split_at_than_ranks_give_exactly_those_stages():
    pipe, reference = compile_with_reference(mlp(), 2, split_at=["b", "c", "d"])
    assert_step_matches(pipe, reference, rows())
    assert [stage.parameter_names[0] for stage in pipe.stages] == ["a.weight", "b.weight", "c.weight", "d.weight"]


def test_a_saved_plan_skips_the_search_and_the_timing(tmp_path, monkeypatch):
    first = pipecompile.compile(Tangle(), 2, example_inputs=tangled_batch(8), schedule="zbv", microbatches=4)
    first.plan.save(tmp_path / "plan.json")
    monkeypatch.setattr("pipecompile.compiler.variants.CostModel", None)
    pipe, reference = compile_with_reference(Tangle(), 2, plan=tmp_path / "plan.json")
    assert_step_matches(pipe, reference, *tangled_batch(12))
    assert pipe.plan == first.plan and "the plan was made with" in pipe.report()
    assert [stage.code for stage in pipe.stages] == [stage.code for stage in first.stages]


def test_a_plan_made_for_forward_only_can_train():
    plan = pipecompile.compile(Net(Net.chain), 2, example_inputs=rows(), microbatches=3).plan
    assert_step_matches(*compile_with_reference(mlp(), 2, plan=plan), rows())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gpus": 3}, "for 2 ranks"),
        ({"model": Tangle()}, r"another model: it expects a\.weight \[8, 8\] where this one has embed\.weight"),
        ({"model": mlp(extra=nn.PReLU())}, "nothing more where this one has extra.weight"),
        ({"model": Net(lambda net, x: (x * net.a.bias).mean())}, "a place that this model does not have"),
        ({"microbatches": 3}, "microbatches= does not agree"),
        ({"schedule": "gpipe"}, "schedule= does not agree"),
        ({"memory_limit": 100}, "the plan needs .* on rank 0, which has 100 B"),
        ({"plan": pipecompile.plan_layers([LayerCost(1)] * 5, 2, 2, schedule="1f1b")}, "5 layers, but the model has 4"),
    ],
)
def test_a_plan_that_does_not_fit(options, message):
    plan = pipecompile.compile(mlp(), 2, example_inputs=rows(), schedule="1f1b", microbatches=2, split_at=["c"]).plan
    with pytest.raises(PlanError, match=message):
        pipecompile.compile(**{"model": mlp(), "gpus": 2, "plan": plan, "example_inputs": rows()} | options)


def planned(model=None, gpus=2, **options):
    options = {"example_inputs": rows(8), "hardware": Hardware(), "microbatches": 2, "schedule": "1f1b"} | options
    return pipecompile.compile(model or mlp(), gpus, **options)


def test_costs_by_name_class_and_shape():
    def by_shape(shape):
        return LayerCost(shape[0], shape[1], 0.5)

    pipe = planned(costs={nn.Linear: by_shape, "a": LayerCost(100, 20, 3, saved_bytes=10**6)})
    times = [(layer.forward, layer.backward_input, layer.backward_weight) for layer in pipe.plan.layers]
    assert times == [pytest.approx(each, abs=1e-3) for each in [(100, 20, 3), *[(4, 8, 0.5)] * 3]]
    assert pipe.plan.stages == (range(1), range(1, 4))
    assert pipe.plan.peak_memory[0] > 2 * 10**6 and "given" in pipe.report()


def test_costs_of_an_operator_and_of_a_module_that_spans_units_and_is_called_twice():
    block = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH))
    model = around(lambda net, h: net.block(net.block(h)), block=block)
    costs = {"block": LayerCost(10, 0, 0), torch.ops.aten.addmm: lambda bias, x, weight: LayerCost(x[0], 1, 1)}
    forward = [layer.forward for layer in planned(model, costs=costs).plan.layers]
    assert forward == pytest.approx([4, 4, 5, 5, 5, 5, 4, 4], abs=0.5) and sum(forward) == pytest.approx(36, abs=1e-3)


@pytest.mark.parametrize(
    ("costs", "error", "message"),
    [
        ({"e": LayerCost(1)}, ValueError, "not a submodule"),
        ({nn.Conv1d: LayerCost(1)}, ValueError, "no such module"),
        ({torch.ops.aten.sin: LayerCost(1)}, PlanError, "never calls"),
        ({"unused": LayerCost(1)}, PlanError, "not called"),
        ({Net: LayerCost(1), "a": LayerCost(1)}, PlanError, "which calls it"),
        ({torch.tanh: LayerCost(1)}, TypeError, "torch.ops.aten.mm"),
        ({"a": 1.0}, TypeError, "must be a LayerCost"),
        ({"a": lambda shape: 1.0}, TypeError, "must return a LayerCost"),
    ],
)
def test_bad_costs(costs, error, message):
    with pytest.raises(error, match=message):
        planned(mlp(unused=nn.Tanh()), costs=costs)


def test_the_report_lists_what_has_no_cost():
    model = around(lambda net, h: halve(h))
    assert "No cost is known for tests::halve" in planned(model, microbatches=1).report()
    assert "No cost" not in planned(model, microbatches=1, costs={torch.ops.tests.halve: LayerCost(1)}).report()


def wide():
    with torch.device("meta"):
        layers = nn.Sequential(*(nn.Linear(4096, 4096, bias=False) for _ in range(12)))
        return Net(lambda net, x: net.layers(x).mean(), layers=layers).bfloat16(), torch.empty(32, 512, 4096).bfloat16()


@pytest.fixture
def short_search(monkeypatch):
    monkeypatch.setattr("pipecompile.planner.planning.WORTH_STEPS", 5)
    monkeypatch.setattr(timing, "_time_calls", None)  # with hardware given, nothing is timed


def test_presets_and_mixed_devices(short_search):
    model, x = wide()
    a100, h100, mixed = (
        planned(model, example_inputs=x, hardware=each).plan for each in ("a100", "H100", ["a100", "h100"])
    )
    gpu = pipecompile.Hardware.preset("a100")
    moving = 2 * (2 * 16 * 512 + 4096) * 4096 / gpu.memory_bandwidth
    expected = 2 * 16 * 512 * 4096**2 / gpu.flops + gpu.exposed_share * moving
    assert a100.layers[3].forward == pytest.approx(expected, rel=0.03)
    assert a100.step_time / h100.step_time == pytest.approx(h100.hardware[0].flops / gpu.flops, rel=0.1)
    assert list(map(len, mixed.stages)) == [3, 9]


@pytest.mark.slow
def test_the_count_of_microbatches_follows_overheads_and_memory(short_search):
    model, x = wide()

    def plan(overhead, **options):
        hardware = Hardware(task_overhead=overhead, flops=1e14)
        options |= {"microbatches": None, "schedule": "auto", "grad_dtype": torch.bfloat16}
        return planned(model, example_inputs=x, hardware=hardware, **options).plan

    roomy = plan(1.0)
    assert roomy.microbatches == 2 and plan(0.0).microbatches >= 8
    limit = 6 * 4096**2 * 12 + x.nbytes + 60 * 2**20
    with pytest.warns(pipecompile.PipeCompileWarning, match="Memory makes this plan"):
        tight = plan(1.0, memory_limit=limit, recompute=False, offload=False)
    assert tight.microbatches >= 16 and max(tight.peak_memory) <= limit < max(roomy.peak_memory)
    with pytest.raises(PlanError, match=r"no plan fits 1\.00 GiB"):
        plan(1.0, memory_limit="1GiB")


@pytest.mark.slow
def test_auto_tries_as_many_microbatches_as_a_named_schedule_needs(short_search):
    with torch.device("meta"):
        model = Net(
            lambda net, x: net.layers(x).mean(), layers=nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(8)))
        )
    options = {"example_inputs": torch.empty(128, 2048, 1024, device="meta"), "microbatches": None}
    options |= {"gpus": 4, "hardware": "h100", "memory_limit": [250e6 + options["example_inputs"].nbytes] + [250e6] * 3}
    options |= {"recompute": False, "offload": False}
    auto, named = (planned(model, schedule=schedule, **options).plan for schedule in ("auto", "1f1b"))
    assert named.microbatches > 32 and auto.step_time <= named.step_time


def test_a_plan_made_by_a_forward_call_leaves_room_for_training():
    training = planned().plan
    pipe = planned(example_inputs=None)
    pipe(rows(8))
    assert [layer.parameter_bytes for layer in pipe.plan.layers] == [layer.parameter_bytes for layer in training.layers]


def test_a_saved_plan_remembers_what_its_memory_is_for(tmp_path):
    limit = max(planned(optimizer_bytes=0).plan.peak_memory)
    planned(optimizer_bytes=0, memory_limit=limit).plan.save(tmp_path / "plan.json")
    with pytest.raises(PlanError, match="optimizer_bytes=8"):
        planned(model := mlp(), hardware=None, plan=tmp_path / "plan.json").optimizer(
            torch.optim.Adam(model.parameters())
        )
    pipe = planned(model := mlp(), plan=tmp_path / "plan.json", memory_limit="1GB")
    pipe.optimizer(torch.optim.Adam(model.parameters()))
    with pytest.warns(pipecompile.PipeCompileWarning, match="larger micro-batches"):
        pipe.step(rows(10))


def test_a_small_example_does_not_cap_later_batches():
    pipe, reference = compile_with_reference(mlp(), 2, example_inputs=rows(2))
    assert_step_matches(pipe, reference, rows(16))
    assert pipe.plan.microbatches == 8


def test_optimizer_bytes_and_an_optimizer_that_would_break_the_limit():
    with_state, without = (sum(planned(optimizer_bytes=size).plan.peak_memory) for size in (8, 0))
    assert with_state - without == 8 * sum(parameter.numel() for parameter in mlp().parameters())
    limit = max(planned(optimizer_bytes=4).plan.peak_memory)
    for example in (rows(8), None):
        pipe = planned(model := mlp(), optimizer_bytes=4, memory_limit=limit, example_inputs=example)
        pipe.optimizer(torch.optim.SGD(model.parameters(), momentum=0.9))
        with pytest.raises(PlanError, match=r"AdamW.*optimizer_bytes=8"):
            optimizer = pipe.optimizer(torch.optim.AdamW(model.parameters()))
            pipe.step(rows(8))
            optimizer.step()
