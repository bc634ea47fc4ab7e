"""Cuts, schedules and the simulator, on tables of numbers."""

import itertools
import json
import random
from pathlib import Path

import pytest

from pipecompile import PlanError
from pipecompile.ir.plan import Hardware, LayerCost, Task
from pipecompile.planner import SCHEDULES, balanced_stages, best_plan, default_microbatches
from pipecompile.planner.simulator import simulate

REFERENCE = json.loads((Path(__file__).parent / "reference" / "zero_bubble.json").read_text())["settings"]


def random_layers(generator, count):
    times = [[generator.expovariate(1) for _ in range(3)] for _ in range(count)]
    return [LayerCost(*each, saved_bytes=2, kept_bytes=1, output_bytes=generator.randrange(9)) for each in times]


def plan_of(layers, microbatches, schedule, hardware=Hardware()):  # noqa: B008
    return best_plan(
        layers, [range(index, index + 1) for index in range(len(layers))], microbatches, schedule, hardware
    )


@pytest.mark.parametrize("seed", range(40))
def test_the_cut_is_the_best_of_all_cuts(seed):
    generator = random.Random(seed)
    layers = random_layers(generator, generator.randint(1, 10))
    count = generator.randint(1, len(layers))
    forced = generator.sample(range(1, len(layers)), generator.randint(0, (count - 1) // 2))
    hardware = Hardware(link_latency=0.1, link_bandwidth=5.0)

    def slowest(cuts):
        crossing = {cut: 2 * (0.1 + layers[cut - 1].output_bytes / 5.0) for cut in cuts}
        return max(
            sum(layer.time for layer in layers[start:stop]) + crossing.get(start, 0) + crossing.get(stop, 0)
            for start, stop in itertools.pairwise([0, *cuts, len(layers)])
        )

    stages = balanced_stages(layers, count, hardware, forced)
    cuts = [stage.start for stage in stages[1:]]
    assert [layer for stage in stages for layer in stage] == list(range(len(layers)))
    assert len(stages) == count and all(stages) and set(forced) <= set(cuts)
    allowed = [each for each in itertools.combinations(range(1, len(layers)), count - 1) if set(forced) <= set(each)]
    assert slowest(cuts) == pytest.approx(min(map(slowest, allowed)))


def test_stages_beside_the_slowest_are_even_too():
    layers = [LayerCost(time, 0, 0) for time in (1, 1, 1, 1, 1, 1, 10)]
    assert balanced_stages(layers, 3, Hardware()) == (range(3), range(3, 6), range(6, 7))


@pytest.mark.parametrize("setting", REFERENCE, ids=lambda setting: setting["name"])
def test_published_makespans_and_peaks(setting):
    times = (setting[key] for key in ("T_F", "T_B", "T_W"))
    layers = [LayerCost(*times, setting["mem_after_F"], setting["mem_after_B"])] * setting["p"]
    names = {"1f1b": "1F1B", "zero_bubble": "ZB-H1"} if setting["name"].startswith("unit") else {"1f1b": "1F1B"}
    for ours, theirs in names.items():
        plan = plan_of(layers, setting["m"], ours, Hardware(link_latency=setting["T_comm"]))
        assert plan.step_time == pytest.approx(setting["schedules"][theirs]["makespan"], rel=1e-9)
        assert max(plan.peak_memory) / setting["mem_after_F"] == setting["schedules"][theirs]["peak_memory"]


def test_gpipe_idles_as_published_and_only_its_memory_grows():
    layers = [LayerCost(1, 1, 1, saved_bytes=2, kept_bytes=1)] * 4
    assert plan_of(layers, 32, "gpipe").step_time == 3 * (32 + 4 - 1)
    assert plan_of(layers, 32, "gpipe").peak_memory == (64,) * 4
    assert plan_of(layers, 32, "1f1b").peak_memory == plan_of(layers, 4, "1f1b").peak_memory == (8, 6, 4, 2)


@pytest.mark.parametrize("seed", range(10))
def test_auto_is_the_fastest_and_timelines_respect_dependencies(seed):
    generator = random.Random(seed)
    layers, microbatches = random_layers(generator, generator.randint(1, 5)), generator.randint(1, 9)
    plans = [plan_of(layers, microbatches, name, Hardware(0.25)) for name in SCHEDULES]
    assert plan_of(layers, microbatches, "auto", Hardware(0.25)).step_time == pytest.approx(
        min(plan.step_time for plan in plans)
    )
    for plan in plans:
        at = {(letter, event.stage, event.microbatch): event for event in plan.timeline for letter in event.kind}
        assert len(at) == 3 * len(layers) * microbatches
        for microbatch in range(microbatches):
            forward = [at["F", stage, microbatch] for stage in range(len(layers))]
            backward = [at["B", stage, microbatch] for stage in reversed(range(len(layers)))]
            for first, second in itertools.pairwise(forward + backward):
                assert second.start >= first.end + 0.25 * (first.rank != second.rank)
            assert all(at["W", event.stage, microbatch].end >= event.end for event in backward)
        for rank in range(len(layers)):
            events = [event for event in plan.timeline if event.rank == rank]
            assert all(first.end <= second.start for first, second in itertools.pairwise(events))


def test_an_order_that_cannot_run():
    with pytest.raises(PlanError, match="rank 0 at Task"):
        simulate([LayerCost(1, 1, 1)], [0], [[Task("B", 0, 0), Task("F", 0, 0)]], Hardware())


@pytest.mark.parametrize(("rows", "ranks", "count"), [(64, 1, 1), (64, 2, 8), (10, 2, 5), (3, 4, 3), (1, 4, 1)])
def test_default_microbatches(rows, ranks, count):
    assert default_microbatches(rows, ranks) == count
