"""Recomputation and offload in plans from tables, each checked by the validator."""

import json
import math
import random
from dataclasses import replace

import pytest

from pipecompile import Hardware, LayerCost, Plan, PlanError
from tests.support.layer_tables import plan, random_hardware
from tests.support.published_plans import PIPEOFFLOAD, offload_case
from tests.support.sweeps import sweep

SMALL = [case for case in PIPEOFFLOAD if case["d"] * case["v"] <= 16]
LAYER = LayerCost(1, 1, 1, saved_bytes=10, kept_bytes=2, output_bytes=1)


def kinds(result):
    return {event.kind for event in result.timeline}


@pytest.mark.parametrize("case", [case for case in SMALL if case["schedule"] != "PO"])
def test_gis_matches_the_paper(case):
    name = {"GIS": "gis", "GIS-H": "gis_half"}[case["schedule"]]
    result = plan(**offload_case(case), schedule=name, stages_per_gpu=case["v"])
    assert (result.step_time, max(result.peak_memory)) == (case["makespan"], case["peak_no_offload"])


@pytest.mark.parametrize("case", sweep([case for case in SMALL if case["schedule"] == "PO"], quick=1))
def test_offload_reaches_the_papers_peaks_for_free(case):
    for listed in (each for each in case["offload"] if each["k"] == 0.5):
        name = "po_full" if listed["offloaded_stages"] == case["v"] else "po_half"
        named = plan(**offload_case(case, 0.5), schedule=name, stages_per_gpu=case["v"])
        assert named.step_time == case["makespan"] and max(named.peak_memory) <= listed["peak"]
    searched = plan(**offload_case(case, 0.5), offload="auto", memory_limit=listed["peak"])
    assert searched.step_time <= 1.05 * case["makespan"]


@pytest.mark.parametrize("size", sweep([(8, 5), (4, 7), (3, 6), (4, 11), (4, 18)], quick=2))
def test_auto_matches_pipe_offload_at_its_peak_with_any_number_of_stages(size):
    ranks, chunks = size
    arguments = offload_case({"d": ranks, "v": chunks, "m": 4 * ranks}, 0.5)
    named = plan(**arguments, schedule="po_full", stages_per_gpu=chunks)
    assert size != (8, 5) or (named.step_time, max(named.peak_memory)) == (536, 3)
    assert plan(**arguments, offload="auto", memory_limit=max(named.peak_memory)).step_time <= named.step_time


def test_a_recomputation_runs_before_its_gradient_arrives():
    result = plan([LAYER] * 4, 4, 4, schedule="gpipe", recompute=True)
    first = {event.kind: event for event in reversed(result.timeline) if event.stage == 0}
    assert first["R"].end < first["BW"].start


def test_each_way_is_used_only_where_it_is_needed_and_cheaper():
    def fitted(limit, bandwidth):
        options = {"recompute": "auto", "offload": "auto", "hardware": Hardware(host_bandwidth=bandwidth)}
        return kinds(plan([LAYER] * 8, 2, 8, schedule="gpipe", memory_limit=limit, **options)) - {"F", "BW"}

    assert fitted(400, 100) == set()
    assert fitted(200, 100) == {"offload", "reload"}
    assert fitted(200, 0.01) == {"R"}


def test_what_the_host_has_no_room_for_is_recomputed(monkeypatch):
    for effort in ("RECUT_SECONDS", "RETUNE_SECONDS"):
        monkeypatch.setattr(f"pipecompile.planner.planning.{effort}", 0.02)

    def fitted(host_memory, **options):
        hardware = Hardware(host_bandwidth=100, host_memory=host_memory)
        return plan([LAYER] * 8, 2, 16, schedule="gpipe", hardware=hardware, **{"memory_limit": 200} | options)

    roomy, tight = (fitted(size, recompute="auto", offload="auto") for size in (1000, 300))
    assert min(roomy.host_memory) > 400 and not roomy.recomputed
    assert min(tight.host_memory) > 0 and tight.recomputed
    assert fitted(300, recompute="auto").host_memory == (0, 0)
    assert 200 < min(fitted(300, offload=True, memory_limit=None).host_memory) <= 300
    with pytest.raises(PlanError, match=r"host's memory is the cause: rank . would offload .*host_memory is 300"):
        fitted(300, offload="auto")


def test_a_single_stage_is_fitted_again_when_the_host_is_full():
    options = {"schedule": "gpipe", "stages_per_gpu": 1, "offload": "auto", "memory_limit": 40}
    with pytest.raises(PlanError, match="host's memory is the cause"):
        plan([LAYER], 1, 8, hardware=Hardware(host_memory=20), **options)


def test_the_cheapest_time_per_byte_is_recomputed_first():
    layers = [LayerCost(time, 1, 1, saved_bytes=10) for time in (5, 1, 4, 2)]
    assert plan(layers, 1, 4, schedule="gpipe", recompute="auto", memory_limit=100).recomputed == (0, 2, 0, 2)


def test_the_longest_lived_are_offloaded_first():
    options = {"schedule": "gis", "stages_per_gpu": 4, "offload": "auto", "memory_limit": 14}
    result = plan(**offload_case({"d": 4, "v": 4, "m": 16}, 0.5), **options)
    assert result.offloaded_stages and max(result.offloaded_stages) < 4


@pytest.mark.parametrize("seed", sweep(range(10), quick=3))
def test_random_problems_keep_the_rules(seed, tmp_path):
    generator = random.Random(seed)
    gpus = generator.randint(1, 4)
    sizes = {"working_bytes": 2, "cheap_bytes": 2, "cheap_time": 0.1}
    layers = [LayerCost(generator.random(), 1, 1, generator.randint(4, 12), 2, 1, 3, **sizes) for _ in range(3 * gpus)]
    host = {"host_bandwidth": generator.choice([2, 20]), "host_load": generator.choice([0, 0.5]), "ranks_per_switch": 2}
    host["host_memory"] = (math.inf, 30, 60)[seed % 3]
    hardware = [Hardware(**vars(each) | host) for each in random_hardware(generator, gpus)]
    options = {"hardware": hardware, "schedule": generator.choice(["auto", "gpipe", "1f1b", "gis", "po_half"])}
    limit = 0.8 * max(plan(layers, gpus, 8, **options | {"schedule": "gpipe"}).peak_memory) / 2
    result = plan(layers, gpus, 8, recompute="auto", offload="auto", memory_limit=limit, **options)
    result.save(tmp_path / "plan.json")
    assert Plan.load(tmp_path / "plan.json") == result


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda d: d["orders"].__setitem__(0, d["orders"][0].replace(" release0.0", "")), r"reload0\.0 out of turn"),
        (lambda d: d["orders"].__setitem__(0, d["orders"][0].replace(" reload0.0", "")), r"before reload0\.0"),
        (lambda d: d["orders"].__setitem__(1, d["orders"][1] + " offload0.0"), "its stage is on rank 0"),
        (lambda d: d["recomputed"]["all"].append(9), "recomputed"),
        (lambda d: d["recomputed"]["cheap"].append(0), "layer 0 twice"),
    ],
)
def test_bad_edits_are_named(edit, message, tmp_path):
    layers, path = [LayerCost(1, 1, 1, 10, 2, 5)] * 4, tmp_path / "plan.json"
    result = plan(layers, 2, 6, schedule="gpipe", offload=True)
    result.save(path)
    document = json.loads(path.read_text()) | {"recomputed": {"all": [0], "cheap": []}}
    edit(document)
    path.write_text(json.dumps(document))
    with pytest.raises(PlanError, match=message):
        Plan.load(path)


def test_a_file_that_offloads_more_than_its_host_has_is_refused(tmp_path):
    result, path = plan([LAYER] * 4, 2, 6, schedule="gpipe", offload=True), tmp_path / "plan.json"
    replace(result, hardware=(Hardware(host_memory=max(result.host_memory) - 1),) * 2).save(path)
    with pytest.raises(PlanError, match=r"would offload .* of host memory"):
        Plan.load(path)
