"""Plans for sliced rows, whose backward tasks take the last micro-batch first."""

import json
import random
from dataclasses import replace

import pytest

from pipecompile import Hardware, LayerCost, Plan, PlanError
from pipecompile.passes.tasks.lower import lower
from pipecompile.passes.tasks.verify import verify
from pipecompile.planner.constraints import Constraints
from pipecompile.planner.planning import best_plan
from pipecompile.planner.problem import Problem
from pipecompile.planner.refitting import refitted
from pipecompile.planner.replay import adapted
from pipecompile.planner.schedules import SCHEDULES
from tests.support.layer_tables import UNIT, plan, random_hardware, random_layers
from tests.support.plan_validator import validate
from tests.support.sweeps import sweep

LAYER = LayerCost(1, 1, 1, saved_bytes=10, kept_bytes=8, output_bytes=1)


def checked(found):
    validate(found, found.layers, found.ranks, found.microbatches, found.hardware, barrier=True, reverses=True)
    verify(lower(found, [], []), [], found.placement, is_sliced=True)
    return found


def sliced_plan(layers, hardware, microbatches, **constraints):
    problem = Problem(tuple(layers), tuple(hardware), microbatches, barrier=True, reverses_backward=True)
    return checked(best_plan([problem], Constraints(**constraints)))


def offloaded(found):
    return {step.task.microbatch for step in found.host_steps}


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_named_schedule_takes_as_long_as_with_a_barrier_alone(schedule, tmp_path):
    generator = random.Random(0)
    for microbatches in (1, 2, 7):
        layers, hardware = tuple(random_layers(generator, 9)), tuple(random_hardware(generator, 3))
        found = sliced_plan(layers, hardware, microbatches, schedule=schedule)
        rising = best_plan([Problem(layers, hardware, microbatches, barrier=True)], Constraints(schedule))
        assert (found.schedule, found.step_time, found.peak_memory) == (schedule, rising.step_time, rising.peak_memory)
        found.save(tmp_path / "plan.json")
        assert Plan.load(tmp_path / "plan.json") == found


@pytest.mark.parametrize("seed", sweep(range(12), quick=2))
def test_random_problems_keep_the_rules_within_a_limit_at_any_count(seed, tmp_path):
    generator = random.Random(seed)
    gpus = generator.randint(1, 4)
    sizes = {"working_bytes": 2, "cheap_bytes": 2, "cheap_time": 0.1}
    layers = [LayerCost(generator.random(), 1, 1, generator.randint(4, 12), 6, 1, 3, **sizes) for _ in range(3 * gpus)]
    host = {"host_bandwidth": generator.choice([2, 20]), "memory": 110}
    hardware = [replace(device, **host) for device in random_hardware(generator, gpus)]
    schedule = generator.choice(["auto", "auto", "1f1b", "zbv", "po_half"])
    found = sliced_plan(layers, hardware, 8, schedule=schedule, recompute="auto", offload="auto")
    found.save(tmp_path / "plan.json")
    assert (found.recomputed or found.host_steps) and Plan.load(tmp_path / "plan.json") == found
    for microbatches in (1, 5):
        checked(adapted(found, microbatches, training=True, barrier=True, reverses_backward=True))


def test_the_first_microbatches_are_offloaded_and_nothing_waits_for_them():
    free = sliced_plan([LAYER] * 4, [Hardware()] * 2, 16, schedule="gpipe")
    found = sliced_plan(
        [LAYER] * 4, [Hardware(memory=200, host_bandwidth=10)] * 2, 16, schedule="gpipe", offload="auto"
    )
    assert offloaded(found) == set(range(len(offloaded(found)))) and 0 < len(offloaded(found)) < 10
    assert found.step_time == free.step_time
    assert not offloaded(checked(adapted(found, 6, training=True, barrier=True, reverses_backward=True)))


@pytest.mark.parametrize("options", [{"schedule": "gpipe"}, {}, {"recompute": True}, {"schedule": "po_full"}])
def test_an_adapted_plan_is_reversed_and_serves_a_step_that_is_not(options):
    original = plan([LAYER] * 7, 2, 6, **options)
    assert not original.reverses_backward
    with pytest.raises(PlanError, match="out of turn"):
        verify(lower(original, [], []), [], original.placement, is_sliced=True)
    for microbatches in (3, 6, 9):
        found = checked(adapted(original, microbatches, training=True, barrier=True, reverses_backward=True))
        assert (found.stages, found.placement) == (original.stages, original.placement)
        assert found.recomputed == original.recomputed and found.offloaded_stages <= original.offloaded_stages
        assert adapted(found, microbatches, training=True) is found
        assert not adapted(found, 12, training=True).reverses_backward
    forward = adapted(found, 6, training=False, barrier=True, reverses_backward=True)
    assert {event.kind for event in forward.timeline} == {"F"}


@pytest.mark.parametrize("schedule", ["auto", "1f1b"])
def test_a_refitted_plan_is_reversed_and_back(schedule):
    constraints = Constraints(schedule, recompute="auto")
    original = plan([LAYER] * 8, 2, 8, schedule=schedule, memory_limit=150)
    found = checked(refitted(original, True, constraints, reverses_backward=True))
    assert (found.stages, found.placement) == (original.stages, original.placement) and found.recomputed
    coupled, plain = refitted(found, True, constraints), refitted(found, False, constraints)
    assert coupled.has_barrier and not coupled.reverses_backward and coupled.step_time <= found.step_time
    assert not plain.has_barrier and not plain.recomputed


@pytest.mark.parametrize(
    ("order", "message"),
    [
        ("F1.0 F1.1 F1.2 BW1.0 BW1.1 BW1.2", "BW1.0 where BW1.2 is due"),
        ("F1.0 F1.1 F1.2 BW1.2 BW1.2 BW1.0", "BW1.2 twice"),
        ("F1.0 F1.1 F1.2 BW1.2 BW1.1", "lacks BW1.0"),
        ("F1.0 F1.1 BW1.2 F1.2 BW1.1 BW1.0", "BW1.2 before F1.2"),
    ],
)
def test_a_file_must_reverse_throughout(order, message, tmp_path):
    path = tmp_path / "plan.json"
    sliced_plan([UNIT] * 2, [Hardware()] * 2, 3, schedule="1f1b").save(path)
    document = json.loads(path.read_text())
    assert document["orders"][1] == "F1.0 F1.1 F1.2 BW1.2 BW1.1 BW1.0"
    document["orders"][1] = order
    path.write_text(json.dumps(document))
    with pytest.raises(PlanError, match=message):
        Plan.load(path)


def test_the_error_names_the_slices_and_the_ways_out():
    with pytest.raises(PlanError, match=r"Slicing long rows .*recompute='auto'.*shorter rows") as error:
        sliced_plan([UNIT] * 4, [Hardware(memory=20)] * 2, 8)
    assert "coupled" not in str(error.value) and "smaller" not in str(error.value)
