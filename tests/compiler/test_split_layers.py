"""Pipelines whose large layers are sharded, and the planner's choice of those. tests/passes/shard has the pass."""

import copy
import json
import random
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_model
from torch import nn

import pipecompile
from pipecompile import LayerCost, Plan, PlanError, RankError
from tests.support.eager import assert_same_tensors, assert_step_matches, compile_with_reference
from tests.support.gpu import needs_gpu
from tests.support.heads import LM, QUICK, VOCAB, one_stage_per_unit, text
from tests.support.onnx_chain import check_files, largest_error
from tests.support.random_models import RandomModel, random_batch
from tests.support.random_plans import random_plan
from tests.support.sweeps import sweep
from tests.support.zoo import ZOO


def splits_of(pipe):
    return dict(pipe.plan.binding.splits)


STOCK_MODELS = {
    "llama": ({"num_hidden_layers": 1}, {"lm_head": 4, "model.embed_tokens": 2}, {"schedule": "1f1b"}),
    "gemma2": ({"num_hidden_layers": 1}, {"lm_head": 5}, {"schedule": "zbv", "autocast": torch.bfloat16}),
    "gpt2": ({"n_layer": 1}, {"lm_head": 3, "transformer.h.0.mlp.c_fc": 3}, {"recompute": True}),
    "t5": ({"num_layers": 1}, {"lm_head": 3}, {"schedule": "gpipe"}),
    "bert": ({"num_hidden_layers": 1}, {"cls.predictions.decoder": 4}, {"schedule": "gis", "offload": True}),
}
"""For each: its settings, the layers to shard, and further options."""


@pytest.mark.parametrize("name", sweep(STOCK_MODELS, lambda name: name == "gpt2"))
def test_stock_models_match_eager(name):
    settings, layers, options = STOCK_MODELS[name]
    model, inputs = ZOO[name](**settings)
    heavy = {next(iter(layers)): LayerCost(1.0, 1.0, 1.0)}
    pipe, reference = compile_with_reference(model, 3, split_layers=layers, costs=heavy, **QUICK | options)
    with torch.autocast("cpu", enabled="autocast" in options):
        assert_step_matches(pipe, reference, tolerance=3e-2 if "autocast" in options else 1e-4, **inputs)
    assert len({stage.rank for stage in pipe.stages if "softmax_gradient" in stage.code}) > 1
    assert not any("log_softmax" in stage.code for stage in pipe.stages)
    assert {each for stage in pipe.stages for each in stage.parameter_names} == dict(model.named_parameters()).keys()


@pytest.mark.parametrize("optimizer", sweep([torch.optim.Adafactor, torch.optim.AdamW, torch.optim.Muon], quick=1))
def test_training_and_resuming_show_one_whole_weight(optimizer):
    def made_for(model):
        return optimizer([each for each in model.parameters() if each.dim() == 2], lr=0.01)

    pipe, reference = one_stage_per_unit(model := LM(), 2, text(), split_layers={"head": 3, "blocks.0": 2})
    ours, theirs = pipe.optimizer(made_for(model)), made_for(reference)
    tolerance = 2e-2 if optimizer is torch.optim.Muon else 1e-4  # it works in bfloat16
    for rows in (6, 2, 5):
        assert_step_matches(pipe, reference, tolerance=tolerance, **text(rows, rows + 3))
        norm = nn.utils.clip_grad_norm_(reference.parameters(), 0.5)
        torch.testing.assert_close(pipe.clip_grad_norm_(0.5), norm, rtol=tolerance, atol=0)
        for each in (ours, theirs):
            each.step()
        pipe.zero_grad()
        reference.zero_grad()
        assert_same_tensors(pipe.state_dict(), reference.state_dict(), tolerance)
        saved, expected = ours.state_dict(), copy.deepcopy(theirs.state_dict())
        for index, state in expected["state"].items():
            assert_same_tensors({key: saved["state"][index][key] for key in state}, state, 10 * tolerance)
        ours.load_state_dict(expected)
        pipe.load_state_dict(reference.state_dict())


@pytest.mark.parametrize("seed", sweep([1, 3], quick=1))
def test_random_graphs_in_shards_under_random_plans(seed):
    generator = random.Random(seed)
    torch.manual_seed(seed)
    model, first = RandomModel(generator), random_batch(6, 4)
    layers = {name: generator.randint(2, 4) for name in ("embed", *generator.sample(["layers.1", "layers.4"], 1))}
    options = {"example_inputs": first, "hardware": "h100", "schedule": "gpipe", "split_layers": layers}
    units = pipecompile.compile(model, 1, **options).plan
    plan = random_plan(
        generator, len(units.layers), generator.randint(2, 4), generator.randint(2, 5), saves_memory=seed % 2
    )
    pipe, reference = compile_with_reference(model, plan.ranks, plan=replace(plan, binding=units.binding))
    for inputs in (first, random_batch(3, 6)):
        assert_step_matches(pipe, reference, *inputs)


def test_a_tied_head_keeps_its_cuts_when_autocast_ends():
    with torch.autocast("cpu"):
        pipe, _ = one_stage_per_unit(LM(), 2, batch := text(), split_layers={"head": 3})
    held = [stage.pieces for stage in pipe.stages]
    pipe.step(**batch)
    assert [stage.pieces for stage in pipe.stages] == held


@needs_gpu
@pytest.mark.parametrize("autocast", [None, torch.bfloat16])
def test_shards_on_one_gpu(autocast):
    pipe, reference = one_stage_per_unit(LM(), 2, text(), split_layers={"head": 4}, device="cuda", autocast=autocast)
    assert_step_matches(pipe, reference, tolerance=5e-2 if autocast else 1e-4, **text())
    assert not any("log_softmax" in stage.code for stage in pipe.stages)
    with pytest.raises(RankError, match="out of bounds"):
        pipe.step(text()["ids"], torch.full((6, 7), VOCAB))


def test_logits_that_are_asked_for_are_joined():
    pipe, reference = one_stage_per_unit(LM(), 3, batch := text(), split_layers={"head": 4})
    expected = reference(**batch)
    found = pipe.step_with((), batch, outputs=["logits"])
    torch.testing.assert_close((found.loss, found.outputs["logits"]), (expected["loss"], expected["logits"]))
    expected["loss"].backward()
    assert_step_matches(pipe, reference, **batch)
    torch.testing.assert_close(pipe.eval()(**batch), expected)
    torch.testing.assert_close(pipe(batch["ids"][:1]), reference(batch["ids"][:1]))


def test_a_label_out_of_range_fails_only_that_step():
    pipe, reference = one_stage_per_unit(LM(), 2, batch := text(), split_layers={"head": 2})
    with pytest.raises(RankError, match="out of bounds"):
        pipe.step(batch["ids"], torch.full_like(batch["ids"], VOCAB))
    assert_step_matches(pipe, reference, **batch)


def test_random_numbers_do_not_depend_on_the_split():
    model, batch, gradients = LM(dropout=0.5), text(), []
    for wish in (False, True):
        pipe = pipecompile.compile(model, 2, split_layers=wish, **QUICK)
        torch.manual_seed(1)
        pipe.step(**batch)
        gradients.append(pipe.gradients())
        assert bool(splits_of(pipe)) == wish
    assert_same_tensors(*gradients)


def test_replicas_of_a_meta_model_read_their_shards_from_a_file(tmp_path):
    save_model(reference := LM(), tmp_path / "model.safetensors")
    with torch.device("meta"):
        model = LM()
    pipe = pipecompile.compile(model, 4, replicas=2, weights=tmp_path, split_layers={"head": 3}, **QUICK)
    optimizers = [pipe.optimizer(torch.optim.AdamW(model.parameters())), torch.optim.AdamW(reference.parameters())]
    for _ in range(2):
        assert_step_matches(pipe, reference, **text(7))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_same_tensors(pipe.state_dict(), reference.state_dict())


def test_a_meta_model_gets_the_same_initial_weights_in_shards():
    states = []
    for wish in (False, {"head": 3}):
        torch.manual_seed(0)
        with torch.device("meta"):
            model = LM()
        pipe = pipecompile.compile(model, 2, split_layers=wish, **QUICK)
        pipe.step(**text())
        states.append(pipe.state_dict())
    torch.testing.assert_close(*states, rtol=0, atol=0)


@pytest.mark.slow
def test_inspection_shows_the_shards(tmp_path):
    pipe, reference = one_stage_per_unit(LM(tied=False), 2, batch := text(), split_layers={"head.weight": 3})
    assert "head.weight is split into 3 shards of about 16 rows, on ranks 0, 1." in " ".join(pipe.report().split())
    assert [piece["stop"] for piece in pipe.report_data()["split_weights"]["head.bias"]] == [17, 33, 50]
    assert pipe.stages[-1].pieces == (("head.weight", range(33, 50)), ("head.bias", range(33, 50)))
    assert pipe.stages[-1].graphs["backward_input"] and pipe.profile(**batch).step_time > 0
    pipe.export_code(tmp_path)
    pipe.export_ir(tmp_path)
    pipe.export_report(tmp_path / "report.html")
    assert "head.weight[17:33]" in next(tmp_path.glob("*_split_layers.txt")).read_text()
    pipe.export_onnx(tmp_path)
    check_files(tmp_path)
    assert largest_error(tmp_path, reference, batch) < 1e-5


@pytest.fixture
def saved(tmp_path):
    pipe = pipecompile.compile(LM(), 2, example_inputs=text(), split_layers={"head": 3}, split_at=["head"], **QUICK)
    pipe.plan.save(tmp_path / "plan.json")
    return pipe, tmp_path / "plan.json"


def test_a_saved_plan_keeps_its_splits(saved):
    first, path = saved
    assert first.stages[1].parameter_names == ("embed.weight", "head.bias")
    pipe, reference = compile_with_reference(LM(), 2, plan=path, split_layers={"head": 3})
    assert_step_matches(pipe, reference, **text())
    assert pipe.plan == first.plan and [each.code for each in pipe.stages] == [each.code for each in first.stages]
    for wish in (False, {}, {"head": 2}):
        with pytest.raises(PlanError, match="split_layers= does not agree"):
            pipecompile.compile(LM(), 2, plan=path, split_layers=wish)

    document = json.loads(path.read_text())
    for splits, message in [
        ([], "must be an object"),
        ({"head": [0, 5, 50]}, "not a parameter"),
        ({"head.bias": [0, 50]}, "list of 3"),
        ({"head.bias": [0, 5, 40]}, "must rise from 0 to 50"),
        ({"head.bias": [0, 5, 5, 50]}, "must rise"),
        ({"head.bias": [0, 5.0, 50]}, "whole number"),
    ]:
        path.write_text(json.dumps(document | {"model": document["model"] | {"splits": splits}}))
        with pytest.raises(PlanError, match=message):
            Plan.load(path)


@pytest.mark.parametrize(
    ("wish", "error", "message"),
    [
        ("yes", ValueError, "True, False, 'auto' or a dictionary"),
        (["head"], TypeError, "True, False, 'auto' or a dictionary"),
        ({"haed": 2}, ValueError, "did you mean 'head'"),
        ({"blocks": 2}, ValueError, "no matrix of its own"),
        ({"head.bias": 2}, ValueError, "no matrix of its own"),
        ({"head": 51}, ValueError, "from 1 to 50"),
        ({"head": 2.0}, TypeError, "whole number"),
        ({"head": 2, "embed": 3}, ValueError, "two numbers of shards"),
    ],
)
def test_bad_wishes(wish, error, message):
    with pytest.raises(error, match=message):
        pipecompile.compile(LM(), 2, split_layers=wish)


class Moody(nn.Linear):
    def forward(self, x):
        y = super().forward(x)
        return y if y.isfinite().all() else y.nan_to_num()


def test_what_cannot_be_split_is_named():
    model = nn.Sequential(nn.Conv1d(4, 4, 1), Moody(8, 8), nn.Linear(8, 8))
    given = {"example_inputs": torch.randn(6, 4, 8), "loss_fn": F.mse_loss, "example_target": torch.randn(6, 4, 8)}
    for name, message in (("0", "no matrix product or embedding reads"), ("1", "runs eagerly")):
        with pytest.raises(PlanError, match=message):
            pipecompile.compile(model, 2, split_layers={name: 2}, microbatches=1, **given)


def planned(model, batch, ranks, **options):
    return pipecompile.compile(model, ranks, example_inputs=batch, hardware="h100", microbatches=8, **options)


def test_the_planner_splits_a_head_only_where_that_pays():
    with torch.device("meta"):
        heavy, light = LM(32768, 1024, 8, tied=False), LM(1024, 1024, 8, tied=False)
    batch = text(16, 2048)
    whole, split = (planned(heavy, batch, 4, schedule="1f1b", split_layers=wish) for wish in (False, "auto"))
    assert list(splits_of(split)) == ["head.weight", "head.bias"] and splits_of(whole) == {}
    assert all(bound % 128 == 0 for bound in splits_of(split)["head.weight"])
    assert 2 * split.plan.step_time < whole.plan.step_time
    assert splits_of(planned(light, batch, 2, schedule="1f1b")) == {}


def test_a_layer_that_exceeds_a_rank_is_split_to_fit():
    model, limit = nn.Sequential(nn.Linear(256, 4096), nn.Tanh(), nn.Linear(4096, 4)), 8 * 2**20
    x, y = torch.randn(6, 256), torch.randn(6, 4)
    options = {"example_inputs": x, "example_target": y, "loss_fn": F.mse_loss, "memory_limit": limit, **QUICK}
    with pytest.raises(PlanError, match="no zero_bubble plan fits"):
        pipecompile.compile(model, 4, split_layers=False, **options)
    pipe, reference = compile_with_reference(model, 4, **options)
    assert_step_matches(pipe, reference, x, target=y, loss_fn=F.mse_loss)
    pipe.optimizer(torch.optim.AdamW(model.parameters())).step()
    assert max(pipe.profile(x, target=y).peak_memory) <= limit
