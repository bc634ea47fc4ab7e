"""The named schedules. A new entry of SCHEDULES is tested here with no change to this file."""

import random

import pytest

from pipecompile import Plan, PlanError
from pipecompile.ir.plan import Task
from pipecompile.planner.problem import FUSED, SPLIT
from pipecompile.planner.schedules import SCHEDULES, Schedule
from tests.support.layer_tables import UNIT, plan, random_hardware, random_layers
from tests.support.published_plans import ZERO_BUBBLE, equal_layers
from tests.support.sweeps import sweep


@pytest.mark.parametrize(
    "setting", sweep(ZERO_BUBBLE, quick=lambda setting: setting["p"] == 4), ids=lambda setting: setting["name"]
)
def test_published_schedules(setting):
    """1F1B always, and the others at equal costs, are reproduced. The V schedules adapt to unequal costs."""
    names = {"1F1B": "1f1b", "ZB-H1": "zero_bubble", "1F1B-I": "interleaved", "ZB-V": "zbv", "V-Half": "v_half"}
    for name, published in setting["schedules"].items():
        is_exact = name == "1F1B" or setting["name"].startswith("unit")
        if is_exact or name in ("ZB-V", "V-Half"):
            chunks = published["stages_per_device"]
            found = plan(**equal_layers(setting, chunks), schedule=names[name], stages_per_gpu=chunks)
            assert max(found.peak_memory) == published["peak_memory"] * setting["mem_after_F"]
            assert found.step_time == published["makespan"] if is_exact else found.step_time <= published["makespan"]


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("gpus", sweep((1, 3, 4, 2, 5), quick=3))
def test_named_schedules_take_any_numbers_of_ranks_and_microbatches(schedule, gpus):
    generator = random.Random(gpus)
    for microbatches in (1, 2, 3, 5, 7, 11):
        layers, hardware = random_layers(generator, 3 * gpus), random_hardware(generator, gpus)
        assert plan(layers, gpus, microbatches, schedule=schedule, hardware=hardware).schedule == schedule


def test_gpipe_idles_as_published_and_only_its_memory_grows():
    assert plan([UNIT] * 4, 4, 32, schedule="gpipe").step_time == 3 * (32 + 4 - 1)
    assert plan([UNIT] * 4, 4, 32, schedule="gpipe").peak_memory == (64,) * 4
    for microbatches in (4, 32):
        assert plan([UNIT] * 4, 4, microbatches, schedule="1f1b").peak_memory == (8, 6, 4, 2)


def in_pairs(rank, ranks, chunks, microbatches):
    """Two forwards, then their two backwards."""
    for first in range(0, microbatches, 2):
        for kind in ("F", "BW"):
            yield Task(kind, rank, first)
            yield Task(kind, rank, first + 1)


def test_a_new_schedule_needs_only_a_function_and_an_entry(monkeypatch, tmp_path):
    monkeypatch.setitem(SCHEDULES, "pairs", Schedule(in_pairs, FUSED))
    found = plan([UNIT] * 4, 2, 3, schedule="pairs")
    assert " ".join(map(str, found.orders()[1])) == "F1.0 F1.1 BW1.0 BW1.1 F1.2 BW1.2"
    found.save(tmp_path / "plan.json")
    assert Plan.load(tmp_path / "plan.json") == found
    with pytest.raises(ValueError, match="'pairs'"):
        plan([UNIT] * 4, 2, 3, schedule="unknown")


def test_a_schedule_that_leaves_out_a_task_is_named(monkeypatch):
    monkeypatch.setitem(SCHEDULES, "pairs", Schedule(in_pairs, SPLIT))
    with pytest.raises(PlanError, match=r"in_pairs.* never runs B0\.0"):
        plan([UNIT] * 4, 2, 3, schedule="pairs")


def test_a_schedule_that_would_deadlock_is_named(monkeypatch):
    def backwards_first(rank, ranks, chunks, microbatches):
        return (Task(kind, rank, microbatch) for microbatch in range(microbatches) for kind in ("BW", "F"))

    monkeypatch.setitem(SCHEDULES, "backwards", Schedule(backwards_first, FUSED))
    with pytest.raises(PlanError, match="'backwards' would deadlock"):
        plan([UNIT] * 4, 2, 3, schedule="backwards")
