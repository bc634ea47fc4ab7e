"""Planning from tables of costs. Every plan is checked by an independent validator."""

import math
import random
from dataclasses import replace

import numpy as np
import pytest

from pipecompile import Hardware, LayerCost, PlanError, plan_layers
from pipecompile.ir.costs import Tie
from pipecompile.planner import engine, planning
from pipecompile.planner.candidate import PRIORITY_RULES, Candidate, FitPolicy, FixedOrder
from pipecompile.planner.constraints import Constraints
from pipecompile.planner.evaluation import Simulation
from pipecompile.planner.fitting import MemoryFitter
from pipecompile.planner.problem import Partition, Problem
from pipecompile.planner.schedules import SCHEDULES
from tests.support.layer_tables import UNIT, plan, random_hardware, random_layers
from tests.support.optimum import optimum
from tests.support.plan_validator import validate
from tests.support.sweeps import sweep


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.slow
def test_auto_is_never_worse_than_a_named_schedule_at_its_memory(seed):
    generator = random.Random(seed)
    gpus = generator.randint(1, 4)
    problem = (random_layers(generator, generator.randint(2 * gpus, 14)), gpus, generator.randint(1, 9))
    hardware = random_hardware(generator, gpus)
    named = [plan(*problem, schedule=name, hardware=hardware) for name in SCHEDULES]
    assert plan(*problem, hardware=hardware).step_time <= min(each.step_time for each in named) * (1 + 1e-8)
    rival = generator.choice(named)
    options = {"memory_limit": [peak + 1e-6 for peak in rival.peak_memory]}
    options["offload"] = "auto" if rival.host_steps else False
    assert plan(*problem, hardware=hardware, **options).step_time <= rival.step_time * (1 + 1e-8)


def test_the_same_inputs_give_the_same_plan():
    layers = random_layers(random.Random(1), 12)
    first = plan(layers, 3, 6)
    random.seed(5)
    assert first == plan(layers, 3, 6) and first.schedule == "auto"


def test_both_engines_agree():
    generator = random.Random(2)
    hardware = tuple(replace(each, memory=90) for each in random_hardware(generator, 3))
    problem = Problem(tuple(random_layers(generator, 9)), hardware, 7)
    for rule in PRIORITY_RULES:
        candidate = Candidate(Partition((0, 2, 3, 5, 8, 9), (0, 1, 2, 0, 1)), rule)
        slow, fast = (Simulation(problem, candidate, each) for each in (engine.INTERPRETED, engine.compiled()))
        assert not slow.stuck and np.array_equal(slow.times.ends, fast.times.ends) and slow.peak == fast.peak


def test_both_engines_offload_alike():
    generator = random.Random(3)
    host = {"host_bandwidth": 4, "ranks_per_switch": 2, "memory": 60}
    hardware = tuple(replace(device, **host) for device in random_hardware(generator, 2))
    problem = Problem(tuple(random_layers(generator, 8)), hardware, 9)
    order = FixedOrder("gpipe", SCHEDULES["gpipe"].keys(2, 1, 9))
    candidate = Candidate(Partition((0, 4, 8), (0, 1)), order, fit_policy=FitPolicy(recompute=0.0, offload=True))
    fitter = MemoryFitter(problem)
    slow, fast = (fitter.fit(fitter.simulate(candidate, one)).plan() for one in (engine.INTERPRETED, engine.compiled()))
    assert slow.host_steps and slow == fast


@pytest.mark.parametrize("seed", sweep(range(4), quick=1))
def test_tiny_problems_against_exhaustive_search(seed):
    generator = random.Random(seed)
    layers = [LayerCost(*(generator.randint(1, 9) for _ in range(3))) for _ in range(3)]
    assert 1 <= plan(layers, 2, 2).step_time / optimum(layers, 2, 2) <= 1.05


def test_a_heavy_head_gets_a_rank_of_its_own():
    found = plan([UNIT] * 9 + [LayerCost(3, 3, 3)], 4, 16)
    assert found.stages[-1] == range(9, 10) and found.placement.count(found.placement[-1]) == 1


def test_a_faster_rank_gets_more_and_a_smaller_one_holds_less():
    def layers_on(rank, found):
        return sum(len(stage) for stage, at in zip(found.stages, found.placement, strict=True) if at == rank)

    assert layers_on(1, plan([UNIT] * 12, 2, 16, hardware=[Hardware(), Hardware(speed=2)])) == 8
    heavy = [replace(UNIT, parameter_bytes=100)] * 12
    for schedule in ("auto", "1f1b"):
        assert layers_on(0, plan(heavy, 2, 8, schedule=schedule, hardware=[Hardware(memory=399), Hardware()])) == 3


def test_among_equally_fast_plans_the_leanest_wins():
    alone = plan([UNIT] * 6, 1, 8)
    assert (alone.stages, alone.peak_memory, alone.step_time) == ((range(6),), (12,), 144)
    assert len(plan([LayerCost(1, 1, 0)] * 6, 2, 1).stages) == 2


def test_a_costly_tie_is_kept_on_one_rank():
    def best(size):
        problem = Problem((UNIT,) * 6, (Hardware(link_bandwidth=1),) * 2, 4, (Tie((0, 5), size),))
        return planning.best_plan([problem], Constraints("1f1b")), planning.best_plan([problem], Constraints())

    named, auto = best(100)
    assert named.reduction_time == 200 and named.peak_memory[1] == 6 + 200
    assert auto.reduction_time == 0 and auto.placement[0] == auto.placement[-1]


def test_stages_per_gpu():
    for schedule in ("auto", "interleaved"):
        assert sorted(plan([UNIT] * 13, 2, 5, schedule=schedule, stages_per_gpu=3).placement) == [0, 0, 0, 1, 1, 1]


def test_the_least_memory_that_an_error_gives_is_enough():
    layers = [replace(UNIT, parameter_bytes=size) for size in (30, 30, 10, 10)]
    with pytest.raises(PlanError, match=r"no plan fits 43 B per rank; the least found is 44 B .* state take 40 B"):
        plan_layers(layers, 2, 4, memory_limit=43)
    assert plan(layers, 2, 4, memory_limit=44).peak_memory == (44, 44)
    with pytest.raises(PlanError, match=r"no gpipe plan fits 60 B.*schedule='auto'"):
        plan_layers(layers, 2, 8, memory_limit=60, schedule="gpipe")


@pytest.mark.parametrize("schedule", sweep(["zbv", "interleaved"], quick=1))
def test_a_looping_schedule_finds_cuts_around_one_large_layer(schedule, monkeypatch):
    monkeypatch.setattr(planning, "RECUT_SECONDS", 1.0)
    layers = [LayerCost(1, 1, 1, parameter_bytes=size) for size in (6, *[1] * 11)]
    assert plan(layers, 2, 4, schedule=schedule, memory_limit=9).schedule == schedule


@pytest.mark.parametrize("scale", [1e-25, 10**25])
def test_any_unit_will_do(scale):
    found = plan([LayerCost(scale, scale, scale, saved_bytes=scale)] * 4, 2, 2, schedule="1f1b")
    assert found.stages == (range(2), range(2, 4)) and found.step_time / scale == pytest.approx(18)


def test_a_long_search_shows_progress(monkeypatch, capsys):
    plan([UNIT] * 4, 2, 2, schedule="1f1b")
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(planning, "PROGRESS_DELAY_SECONDS", 0)
    plan([UNIT] * 4, 2, 2)
    assert "planning" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "size"),
    [("40GiB", 40 * 2**30), ("40 gb", 40e9), (" 1.5 MiB ", 1.5 * 2**20), ("2e3kb", 2e6), ("512", 512), (1e3, 1e3)],
)
def test_memory_limit_as_people_write_it(text, size):
    assert plan_layers([UNIT], 1, 1, memory_limit=text).hardware[0].memory == size


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"layers": []}, ValueError, "empty"),
        ({"layers": [(1, 1, 1)]}, TypeError, "LayerCosts"),
        ({"gpus": 5}, PlanError, "only 4 layers to make 5 stages.*gpus=4"),
        ({"gpus": 3, "schedule": "zbv"}, PlanError, "6 stages"),
        ({"stages_per_gpu": 2, "schedule": "1f1b"}, ValueError, "stages_per_gpu=1"),
        ({"microbatches": None}, TypeError, "whole number"),
        ({"memory_limit": "40G"}, ValueError, "40GiB"),
        ({"memory_limit": "1,5 GB"}, ValueError, "not a size"),
        ({"memory_limit": math.nan}, ValueError, "above 0"),
        ({"hardware": "h1000"}, ValueError, "h100"),
        ({"hardware": ["h100"] * 3}, ValueError, "3 entries for 2 ranks"),
        ({"offload": "yes"}, ValueError, "offload must be True, False or 'auto'"),
        ({"recompute": 1}, ValueError, "recompute must be"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        plan_layers(**{"layers": [UNIT] * 4, "gpus": 2, "microbatches": 2} | options)


@pytest.mark.parametrize(
    "make",
    [
        lambda: LayerCost(-1),
        lambda: LayerCost(1e160),
        lambda: LayerCost(1, math.nan),
        lambda: LayerCost(1, saved_bytes=math.inf),
        lambda: Hardware(link_bandwidth=0),
        lambda: Hardware(speed=0),
    ],
)
def test_impossible_numbers(make):
    with pytest.raises(ValueError, match="must be"):
        make()


@pytest.mark.parametrize(
    ("rows", "ranks", "counts"), [(16, 2, [2, 4, 8, 16]), (10, 2, [2, 4, 5, 10]), (3, 4, [3]), (1, 1, [1])]
)
def test_counts_of_microbatches_to_try(rows, ranks, counts):
    assert list(planning.microbatch_counts(rows, ranks)) == counts


def test_the_validator_rejects_broken_timelines():
    arguments = {"layers": [UNIT] * 2, "gpus": 2, "microbatches": 2, "hardware": Hardware(link_latency=1)}
    good = plan(**arguments, schedule="1f1b")
    index, event = next((at, event) for at, event in enumerate(good.timeline) if event.stage == 1)
    early = event._replace(start=event.start - 0.5, end=event.end - 0.5)
    for broken in (
        replace(good, timeline=(*good.timeline[:index], early, *good.timeline[index + 1 :])),
        replace(good, timeline=good.timeline[:-1]),
        replace(good, peak_memory=(2, 2)),
    ):
        with pytest.raises(AssertionError):
            validate(broken, **arguments)
