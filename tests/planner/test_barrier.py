"""Plans for a coupled loss, in which every F ends before any B starts."""

import random
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest

from pipecompile import Hardware, LayerCost, Plan, PlanError
from pipecompile.ir.plan import RECOMPUTE_ALL
from pipecompile.planner import engine
from pipecompile.planner.candidate import BARRIER_RULES, PRIORITY_RULES, Candidate
from pipecompile.planner.constraints import Constraints
from pipecompile.planner.evaluation import Simulation
from pipecompile.planner.planning import best_plan, microbatch_counts
from pipecompile.planner.problem import Partition, Problem
from pipecompile.planner.refitting import refitted
from pipecompile.planner.replay import adapted
from pipecompile.planner.schedules import SCHEDULES
from tests.support.layer_tables import UNIT, plan, random_hardware, random_layers
from tests.support.plan_validator import validate
from tests.support.sweeps import sweep

LAYER = LayerCost(1, 1, 1, saved_bytes=10, kept_bytes=8, output_bytes=1)
FROZEN = LayerCost(1)


def checked(found, barrier=True):
    validate(found, found.layers, found.ranks, found.microbatches, found.hardware, barrier=barrier)
    return found


def coupled_plan(layers, gpus, microbatches, hardware=None, **constraints):
    hardware = hardware if isinstance(hardware, list) else [hardware or Hardware()] * gpus
    problem = Problem(tuple(layers), tuple(hardware), microbatches, barrier=True)
    return checked(best_plan([problem], Constraints(**constraints)))


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("gpus", sweep((3, 1, 2, 4), quick=1))
def test_a_named_schedule_keeps_its_placement_and_loads_to_the_same_times(schedule, gpus, tmp_path):
    generator = random.Random(gpus)
    for microbatches in (1, 2, 7):
        layers, hardware = random_layers(generator, 3 * gpus), random_hardware(generator, gpus)
        found = coupled_plan(layers, gpus, microbatches, hardware, schedule=schedule)
        assert found.schedule == schedule and found.placement == SCHEDULES[schedule].place(gpus, len(found.stages))
        found.save(tmp_path / "plan.json")
        assert Plan.load(tmp_path / "plan.json") == found


@pytest.mark.parametrize("seed", sweep(range(10), quick=2))
def test_random_problems_keep_the_rules_within_a_limit(seed, tmp_path):
    generator = random.Random(seed)
    gpus = generator.randint(1, 4)
    sizes = {"working_bytes": 2, "cheap_bytes": 2, "cheap_time": 0.1}
    layers = [LayerCost(generator.random(), 1, 1, generator.randint(4, 12), 6, 1, 3, **sizes) for _ in range(3 * gpus)]
    host = {"host_bandwidth": generator.choice([2, 20]), "memory": 110}
    hardware = [replace(device, **host) for device in random_hardware(generator, gpus)]
    schedule = generator.choice(["auto", "auto", "1f1b", "zbv", "po_half"])
    found = coupled_plan(layers, gpus, 8, hardware, schedule=schedule, recompute="auto", offload="auto")
    found.save(tmp_path / "plan.json")
    assert (found.recomputed or found.host_steps) and Plan.load(tmp_path / "plan.json") == found


def test_both_engines_hold_any_order_back_alike():
    generator = random.Random(2)
    problem = Problem(tuple(random_layers(generator, 9)), tuple(random_hardware(generator, 3)), 7, barrier=True)
    for rule in (*PRIORITY_RULES, *BARRIER_RULES):
        candidate = Candidate(Partition((0, 2, 3, 5, 8, 9), (0, 1, 2, 0, 1)), rule)
        slow, fast = (Simulation(problem, candidate, each) for each in (engine.INTERPRETED, engine.compiled()))
        assert np.array_equal(slow.times.ends, fast.times.ends) and checked(slow.plan()) == fast.plan()


def test_several_stages_per_rank_shrink_both_bubbles_and_w_fills_the_end():
    work = 8 * 4 * 3
    assert coupled_plan([UNIT] * 16, 4, 8, schedule="1f1b").step_time == work + 3 * 4 * 3
    assert coupled_plan([UNIT] * 16, 4, 8, schedule="zero_bubble").step_time == work + 3 * 4 * 2
    assert coupled_plan([UNIT] * 16, 4, 8).step_time == work + 3 * 2


def test_each_pass_is_balanced_by_itself():
    """Without a barrier, one rank would take all the frozen layers."""
    layers = [FROZEN] * 12 + [UNIT] * 4
    found = coupled_plan(layers, 2, 16, schedule="gis", stages_per_rank=2)
    assert list(map(len, found.stages)) == [6, 6, 2, 2]
    assert coupled_plan(layers, 2, 16).step_time < 1.05 * 16 * 12


def test_activations_are_kept_where_they_fit_and_otherwise_as_many_as_fit():
    def recomputed(memory):
        found = coupled_plan([LAYER] * 8, 2, 8, Hardware(memory=memory), schedule="gpipe", recompute="auto")
        return found.recomputed.count(RECOMPUTE_ALL)

    assert [recomputed(memory) for memory in (330, 280, 210, 70)] == [0, 2, 4, 8]


def test_a_rank_recomputes_while_it_waits_at_the_barrier():
    found = coupled_plan([LAYER] * 4, 4, 4, schedule="1f1b", recompute=True)
    first = next(event for event in found.timeline if event.kind == "R" and event.rank == 0)
    assert first.end <= max(event.end for event in found.timeline if event.kind == "F")


def test_weight_gradients_do_not_pile_up_where_activations_are_recomputed():
    found = coupled_plan([LAYER] * 8, 2, 16, Hardware(memory=100), recompute="auto")
    assert found.step_time <= 1.05 * 16 * 4 * 4


def test_without_a_limit_only_as_many_weight_gradients_wait_as_speed_needs():
    layers = [LayerCost(1, 2, 0.5, 10, 8), LayerCost(1, 1, 1.5, 10, 8)]
    found = coupled_plan(layers, 2, 32, recompute=True, stages_per_rank=1)
    assert max(found.peak_memory) < 32 * 8 / 2


def test_more_microbatches_are_not_tried_for_memorys_sake():
    asked = []

    def problems():
        for count in (2, 4, 8, 16, 32, 64):
            asked.append(count)
            layer = LayerCost(1 / count, 1 / count, 1 / count, saved_bytes=64 / count)
            yield Problem((layer,) * 8, (Hardware(memory=200),) * 2, count, barrier=True)

    assert checked(best_plan(problems(), Constraints("1f1b", recompute="auto"))).microbatches == asked[-1] == 16


@pytest.mark.parametrize(("barrier", "memory", "last"), [(True, 20, 16), (False, 3, 64), (True, 132, 64)])
def test_where_nothing_fits_more_microbatches_are_tried_only_while_they_might(barrier, memory, last):
    asked = []

    def problems():
        for count in microbatch_counts(65536, 2):
            asked.append(count)
            sizes = {"saved_bytes": 64 / count, "working_bytes": 100 / count, "parameter_bytes": 1 if barrier else 9}
            yield Problem((LayerCost(1 / count, **sizes),) * 4, (Hardware(memory=memory),) * 2, count, barrier=barrier)

    with nullcontext() if memory > 130 else pytest.raises(PlanError, match="no 1f1b plan fits"):
        best_plan(problems(), Constraints("1f1b"))
    assert asked[-1] == last


def test_the_error_names_outputs_that_are_read_early():
    problem = Problem((UNIT,) * 4, (Hardware(memory=20),) * 2, 8, barrier=True, is_barrier_for_outputs=True)
    with pytest.raises(PlanError, match=r"Reading the model's output .* read outputs after backward\(\)\.$"):
        best_plan([problem], Constraints("1f1b"))


@pytest.mark.parametrize("schedule", ["auto", "1f1b"])
def test_the_error_names_the_coupled_loss_and_the_ways_out(schedule):
    message = r"""A coupled loss holds .* all micro-batches.*recompute='auto'.*coupled_losses="per_microbatch\""""
    with pytest.raises(PlanError, match=message) as error:
        coupled_plan([UNIT] * 4, 2, 8, Hardware(memory=20), schedule=schedule)
    assert "the least found is 32 B" in str(error.value) and "smaller micro-batches" not in str(error.value)


@pytest.mark.parametrize("options", [{"schedule": "zbv"}, {}, {"recompute": True}, {"schedule": "po_full"}])
def test_an_adapted_plan_has_a_barrier_and_the_same_stage_code(options):
    original = plan([LAYER] * 7, 2, 6, **options)
    for microbatches in (3, 6, 9):
        found = checked(adapted(original, microbatches, training=True, barrier=True))
        assert (found.stages, found.placement) == (original.stages, original.placement)
        assert found.recomputed == original.recomputed and found.offloaded_stages <= original.offloaded_stages
        assert adapted(found, microbatches, training=True) is found
    assert {event.kind for event in adapted(original, 6, training=False, barrier=True).timeline} == {"F"}


@pytest.mark.parametrize("schedule", ["auto", "1f1b"])
def test_a_refitted_plan_recomputes_only_while_it_has_a_barrier(schedule):
    constraints = Constraints(schedule, recompute="auto")
    original = plan([LAYER] * 8, 2, 8, schedule=schedule, memory_limit=150)
    coupled = checked(refitted(original, True, constraints))
    assert (coupled.stages, coupled.placement) == (original.stages, original.placement) and coupled.recomputed
    uncoupled = checked(refitted(coupled, False, constraints), barrier=False)
    assert not uncoupled.recomputed and uncoupled.step_time < coupled.step_time


def test_refitting_heeds_the_options_and_the_measured_memory():
    original = plan([LAYER] * 8, 2, 8, schedule="1f1b", memory_limit=210)
    nearest = refitted(original, True, Constraints("1f1b"))
    assert nearest.has_barrier and not nearest.recomputed and max(nearest.peak_memory) > 210

    def measure(found):
        return np.subtract(found.peak_memory, found.correction or 0.0) + 70

    plain, measured = (refitted(original, True, Constraints(recompute="auto"), each) for each in (None, measure))
    assert sum(measured.recomputed) > sum(plain.recomputed) and max(measured.peak_memory) <= 210


def test_the_validator_rejects_a_plan_without_its_barrier():
    with pytest.raises(AssertionError):
        checked(plan([UNIT] * 2, 2, 2, schedule="1f1b"))
