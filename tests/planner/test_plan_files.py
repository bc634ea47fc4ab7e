"""Saved plans: they open whole, edits take effect, and damage is named."""

import json
import random
import tracemalloc
from dataclasses import replace
from pathlib import Path

import pytest

import pipecompile
from pipecompile import Hardware, LayerCost, Plan, PlanError, plan_layers
from tests.support.eager import assert_step_matches, compile_with_reference
from tests.support.models import TiedLM, text
from tests.support.random_plans import random_plan

VERSION_1 = Path(__file__).parents[1] / "fixtures" / "plan_version_1.json"


def test_a_plan_of_version_1_still_opens_and_runs():
    plan = Plan.load(VERSION_1)
    assert (plan.schedule, plan.placement, plan.microbatches) == ("zbv", (0, 1, 1, 0), 3)
    assert [" ".join(map(str, order)) for order in plan.orders()] == json.loads(VERSION_1.read_text())["orders"]
    pipe, reference = compile_with_reference(TiedLM(), 2, plan=VERSION_1)
    assert_step_matches(pipe, reference, **text())
    assert [stage.parameter_names[0] for stage in pipe.stages[1:3]] == ["blocks.1.0.weight", "blocks.2.0.weight"]


def test_a_plan_of_version_2_still_opens_and_runs():
    plan = Plan.load(VERSION_1.with_name("plan_version_2.json"))
    assert plan.reserved_memory == (2**30 + 2**28,) * 2
    assert_step_matches(*compile_with_reference(TiedLM(), 2, plan=plan), **text())


def test_a_plan_of_version_3_still_opens_and_runs():
    plan = Plan.load(VERSION_1.with_name("plan_version_3.json"))
    assert plan.replicas == 2 and plan.hardware[0].collective_bandwidth and plan.layers[1].gradient_bytes
    assert plan.iteration_time > plan.step_time + plan.reduction_time
    assert_step_matches(*compile_with_reference(TiedLM(), 4, replicas=2, plan=plan), **text())


@pytest.mark.parametrize("seed", range(5))
def test_round_trip(seed, tmp_path):
    plan = random_plan(random.Random(seed), layers=7, ranks=3, microbatches=4)
    plan.save(tmp_path / "new folder" / "plan.json")
    assert Plan.load(str(tmp_path / "new folder" / "plan.json")) == plan
    assert [file.name for file in (tmp_path / "new folder").iterdir()] == ["plan.json"]


def test_a_searched_plan_comes_back_equal(tmp_path):
    layers = [LayerCost(0.1 * index, 0.2, 0.3, 5, 3, 1, 7) for index in range(5)]
    plan = plan_layers(layers, 2, 5, memory_limit=60, hardware=[Hardware(link_bandwidth=9), Hardware(speed=1.5)])
    plan.save(tmp_path / "plan.json")
    assert Plan.load(tmp_path / "plan.json") == plan


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_by_other_editors(encoding, tmp_path):
    (tmp_path / "plan.json").write_text(VERSION_1.read_text(), encoding=encoding, newline="\r\n")
    assert Plan.load(tmp_path / "plan.json") == Plan.load(VERSION_1)


def edited(tmp_path, edit):
    document = json.loads(VERSION_1.read_text())
    edit(document)
    (tmp_path / "plan.json").write_text(json.dumps(document))
    return tmp_path / "plan.json"


def test_a_moved_cut_is_simulated_again_and_runs(tmp_path):
    def move_cut(document):
        document["stages"][0]["stop"] = document["stages"][1]["start"] = 1

    path = edited(tmp_path, move_cut)
    assert Plan.load(path).timeline != Plan.load(VERSION_1).timeline
    pipe, reference = compile_with_reference(TiedLM(), 2, plan=path)
    assert_step_matches(pipe, reference, **text())
    assert pipe.stages[0].parameter_names == ("embed.weight",)


def in_order(rank, old, new):
    def edit(document):
        assert old in document["orders"][rank]
        document["orders"][rank] = document["orders"][rank].replace(old, new)

    return edit


def weight_first(document):
    document["orders"][0] = "W0.0 " + document["orders"][0].replace("W0.0", "")


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda d: d.update(version=4), "version 4, and needs a newer pipecompile"),
        (lambda d: d.pop("format"), "does not say"),
        (lambda d: d.pop("orders"), "lacks 'orders'"),
        (lambda d: d.update(micro_batches=3), "unknown key 'micro_batches'"),
        (lambda d: d.update(microbatches=4), "lacks F0.3"),
        (lambda d: d.update(microbatches=2), r"there is no F0\.2"),
        (lambda d: d.update(microbatches="3"), "microbatches must be a whole number"),
        (lambda d: d.update(microbatches=10**9), "from 1 to 4096"),
        (lambda d: d.update(replicas=10**9), "replicas must be a whole number from 1 to"),
        (lambda d: d.update(correction=[0]), "correction must be a list of 2"),
        (lambda d: d.update(correction=[0, "1"]), r"correction\[1\] must be a number"),
        (lambda d: d.update(hardware=[{}] * 10**4), "hardware must be a list of 1 to"),
        (
            lambda d: d["hardware"][1].update(memroy=1),
            r"hardware\[1\] has the unknown key 'memroy'; did you mean 'memory'",
        ),
        (lambda d: d["layers"][2].update(forward="1"), r"layers\[2\]\.forward must be a number, not '1'"),
        (lambda d: d["layers"][2].pop("forward"), r"layers\[2\] lacks 'forward'"),
        (lambda d: d["ties"][0].update(layers=[0, 6]), r"ties\[0\]\.layers must be a whole number from 0 to 5"),
        (lambda d: d["model"]["sizes"].update(s=0), r"model\.sizes\.s must be a whole number from 1"),
        (lambda d: d["model"]["parameters"][1][1].append(-1), r"model\.parameters\[1\]\[1\]\[2\] must be a whole"),
        (lambda d: d["model"]["cuts"][0].update(after=3), r"model\.cuts\[0\]\.after must be text"),
        (in_order(0, "F0.1", "F0.1 " * 1000), "orders holds 1,035 tasks"),
        (lambda d: d["stages"][1].update(start=1), r"stages\[1\] starts at layer 1"),
        (lambda d: d["stages"].pop(), "the stages end at layer"),
        (lambda d: d["stages"][1].update(rank=2), r"stages\[1\]\.rank must be a whole number from 0 to 1"),
        (lambda d: d["stages"][1].update(rank=0), "F1.0 is in the order of rank 1, but its stage is on rank 0"),
        (lambda d: [stage.update(rank=0) for stage in d["stages"]], "rank 1 has no stage"),
        (lambda d: d["layers"][2].update(forward=-1), r"in layers\[2\], LayerCost.forward"),
        (lambda d: d["layers"][2].update(forward=float("nan")), "at least 0"),
        (lambda d: d["hardware"][1].update(memory=10), "rank 1 would need"),
        (lambda d: d["model"]["cuts"].pop(), "model.cuts must be a list of 5"),
        (in_order(0, "W0.2", ""), "lacks W0.2"),
        (in_order(0, "F0.1", "F0.0"), "F0.0 twice"),
        (in_order(0, "F0.1", "F0.2"), "F0.2 where F0.1 is due"),
        (in_order(0, "F0.1", "__import__('os')"), "not a task"),
        (in_order(1, "B1.0", "BW1.0"), "mix BW"),
        (weight_first, "deadlock, with rank 0 at W0.0, rank 1 at F1.0"),
    ],
)
def test_edits_that_could_not_run(edit, message, tmp_path):
    with pytest.raises(PlanError, match=message):
        Plan.load(edited(tmp_path, edit))


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


def test_no_damage_gives_anything_but_a_plan_or_a_plan_error(tmp_path):
    generator, refused = random.Random(0), 0

    def damage(document):
        owner, key = generator.choice(list(places(document)))
        owner[key] = generator.choice([None, -1, 0, 1.5, 1e308, 10**400, True, "", "x", [], [[]], {}, {"a": 1}])

    for _ in range(400):
        try:
            assert Plan.load(edited(tmp_path, damage)).step_time < float("inf")
        except PlanError:
            refused += 1
    assert refused > 200


NO_PLANS = {
    "is empty": b"",
    r"not valid JSON.* at line \d+": VERSION_1.read_bytes()[:500],
    "not text": b"\x80\x04\xff",
    "not a JSON object": b"[]",
    "nested too deeply": b"[" * 10**5,
    "the key 'format' appears twice": b'{"format": 1, "format": 2}',
    "the key 'rank' appears twice": VERSION_1.read_bytes().replace(b'"rank": 1', b'"rank": 1, "rank": 1'),
}


@pytest.mark.parametrize("message", NO_PLANS)
def test_files_that_are_no_plan(message, tmp_path):
    (tmp_path / "plan.json").write_bytes(NO_PLANS[message])
    with pytest.raises(PlanError, match=rf"plan\.json cannot be used: .*{message}"):
        Plan.load(tmp_path / "plan.json")


@pytest.mark.parametrize(
    ("old", "new", "junk"),
    [(None, "[JUNK[]]", "[],"), ('"ties": [', '"ties": [JUNK', "{},"), ('"F0.0 ', '"JUNK', "F0.0 ")],
    ids=["at the top", "under a key", "in an order"],
)
def test_junk_is_refused_before_it_is_built(old, new, junk, tmp_path, monkeypatch):
    """Parsed, each would take over ten times the file's size."""
    path, filled = tmp_path / "plan.json", new.replace("JUNK", junk * 2**21)
    path.write_text(filled if old is None else VERSION_1.read_text().replace(old, filled))
    monkeypatch.setattr("pipecompile.utils.data_files.CHUNK_BYTES", 2**20)
    tracemalloc.start()
    try:
        with pytest.raises(PlanError, match=r"more than 2,097,152 values|orders holds|does not say"):
            Plan.load(path)
        assert tracemalloc.get_traced_memory()[1] < 3 * path.stat().st_size
    finally:
        tracemalloc.stop()


def test_a_huge_file_and_an_endless_one(tmp_path):
    with open(tmp_path / "model.safetensors", "wb") as file:
        file.truncate(2**30)
    with pytest.raises(PlanError, match=r"larger than 256\.0 MiB"):
        Plan.load(tmp_path / "model.safetensors")
    with pytest.raises(PlanError, match='it does not say "pipecompile plan"'):
        Plan.load("/dev/zero")


def test_a_plan_of_several_chunks_loads(monkeypatch):
    whole = Plan.load(VERSION_1)
    monkeypatch.setattr("pipecompile.utils.data_files.CHUNK_BYTES", 100)
    assert Plan.load(VERSION_1) == whole


def test_a_missing_file_and_an_edited_object(tmp_path):
    with pytest.raises(PlanError, match="No such file"):
        pipecompile.compile(TiedLM(), 2, plan=tmp_path / "missing.json")
    with pytest.raises(PlanError, match="its stage is on rank"):
        pipecompile.compile(TiedLM(), 2, plan=replace(Plan.load(VERSION_1), placement=(0, 1, 0, 1)))
