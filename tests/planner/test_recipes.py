"""Plans for a model that is short of memory: the rough plan, and the search beside plain recipes."""

from contextlib import suppress
from dataclasses import replace

import pytest

from pipecompile import Hardware, LayerCost, PlanError
from pipecompile.planner import engine, planning
from pipecompile.planner.constraints import Constraints
from pipecompile.planner.planning import best_plan, microbatch_counts, rough_plan
from pipecompile.planner.problem import Problem
from tests.support.plan_validator import validate

FREE = Constraints(recompute="auto", offload="auto")


def problems(ranks, rows, memory):
    """The embedding and the head take most of a rank's memory and little time, so equal stages cannot fit."""
    hardware = (Hardware(memory=memory, host_bandwidth=3, host_memory=60, link_bandwidth=20),) * ranks
    for count in microbatch_counts(rows, ranks):
        size = rows / count
        times = (size,) * 3
        body = LayerCost(*times, 4 * size, 2 * size, size / 4, 16, cheap_bytes=2 * size, cheap_time=size / 10)
        end = LayerCost(size / 10, size / 10, size / 10, output_bytes=size / 4, parameter_bytes=80)
        yield Problem((end, *[body] * (8 * ranks), end), hardware, count)


def test_no_plain_recipe_beats_the_search_and_the_rough_plan_is_near(monkeypatch):
    for effort in ("RECUT_SECONDS", "RETUNE_SECONDS"):
        monkeypatch.setattr(planning, effort, 0.0)
    monkeypatch.setattr(engine, "INTERPRETED_TASKS", 0)
    every = list(problems(4, 16, memory=210))
    auto, rough = best_plan(every, FREE), rough_plan(every, FREE)
    for found in (auto, rough):
        validate(found, found.layers, 4, found.microbatches, found.hardware)
    assert auto.step_time <= rough.step_time <= 1.1 * auto.step_time
    assert auto.step_time < 1.35 * 16 * 24  # the work alone

    recipes = []
    for schedule in ("1f1b", "zero_bubble", "zbv", "interleaved"):
        for recompute, offload in ((True, False), ("auto", False), ("auto", "auto")):
            with suppress(PlanError):
                recipes.append(best_plan(every[-1:], Constraints(schedule, recompute=recompute, offload=offload)))
    assert len(recipes) >= 6 and auto.step_time <= min(recipe.step_time for recipe in recipes)


def test_there_is_no_rough_plan_without_the_memory_or_the_layers():
    assert rough_plan(problems(2, 2, memory=200), FREE) is None  # for the weights
    assert rough_plan(problems(2, 2, memory=209), FREE) is None  # for the activations
    (problem,) = problems(2, 2, memory=1000)
    assert rough_plan([replace(problem, layers=problem.layers[:1])], FREE) is None


@pytest.mark.parametrize(
    ("ranks", "constraints", "barrier"),
    [
        (1, FREE, False),
        (2, FREE, True),
        (2, Constraints("gpipe", recompute=True), False),
        (2, Constraints(stages_per_rank=3, offload=True), False),
        (2, Constraints(forced=(3, 14), recompute="auto"), False),
    ],
)
def test_a_rough_plan_keeps_the_constraints(ranks, constraints, barrier, monkeypatch):
    monkeypatch.setattr(planning, "ROUGH_SECONDS", 0.1)
    found = rough_plan((replace(problem, barrier=barrier) for problem in problems(ranks, 4, 330)), constraints)
    validate(found, found.layers, ranks, found.microbatches, found.hardware, barrier=barrier)
    assert constraints.stage_count(ranks) in (None, len(found.stages))
    assert constraints.schedule in ("auto", found.schedule)
    assert set(constraints.forced) <= {stage.start for stage in found.stages}


def test_on_many_ranks_the_estimate_chooses_the_microbatches(monkeypatch):
    monkeypatch.setattr(planning, "MANY_RANKS", 2)
    assert best_plan(problems(2, 32, memory=1000), Constraints("1f1b")).microbatches == 32


def test_a_rough_plan_counts_only_a_replicas_share_of_the_optimizer_state():
    layers, hardware = (LayerCost(1, 1, 1, parameter_bytes=18, state_bytes=12),) * 4, (Hardware(memory=20),) * 2
    assert rough_plan([Problem(layers, hardware, 4)], Constraints()) is None
    assert rough_plan([Problem(layers, hardware, 4, replicas=4)], Constraints()).peak_memory == (18, 18)
