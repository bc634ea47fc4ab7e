"""`compile(..., weights=...)`: finding the files, matching their keys, and refusing what does not fit."""

import copy
import json
import os
import sys

import huggingface_hub
import peft
import pytest
import torch
from safetensors.torch import load_file, save_file, save_model
from torch import nn

import pipecompile
from pipecompile import CheckpointError
from pipecompile.runtime.deferred import Stored
from tests.support.eager import assert_step_matches
from tests.support.meta_models import QUICK, all_tensors, assert_identical, on_meta
from tests.support.models import WIDTH, TiedLM, around, mlp, rows, text
from tests.support.sweeps import cases
from tests.support.zoo import ZOO


@pytest.fixture
def saved(tmp_path):
    """A TiedLM, and the file that holds it, with the tied weight once."""
    model = TiedLM()
    save_model(model, tmp_path / "model.safetensors")
    return model, tmp_path / "model.safetensors"


def rewrite(path, change):
    tensors = {key: value.clone() for key, value in load_file(path).items()}
    change(tensors)
    save_file(tensors, path)


def shard(path):
    tensors = {key: value.clone() for key, value in load_file(path).items()}
    shard_of = {key: f"part{index % 2}.safetensors" for index, key in enumerate(tensors)}
    for name in set(shard_of.values()):
        save_file({key: tensors[key] for key in tensors if shard_of[key] == name}, path.parent / name)
    path.unlink()
    path.with_suffix(".safetensors.index.json").write_text(json.dumps({"weight_map": shard_of}))


def test_each_rank_reads_its_own_tensors_and_compiling_reads_none(saved, monkeypatch):
    reference, path = saved
    read, reads = Stored.__call__, []
    monkeypatch.setattr(Stored, "__call__", lambda stored: reads.append(stored.key) or read(stored))
    model, generator = on_meta(TiedLM), torch.get_rng_state()
    pipe = pipecompile.compile(model, 3, weights=path, **QUICK)
    assert torch.get_rng_state().equal(generator)
    assert not reads
    assert_step_matches(pipe, reference, **text())
    held = [list(rank.state.tensors) for rank in pipe._session.cluster.ranks]
    assert [set(names) for names in held] == [set(stage.parameter_names) for stage in pipe.stages]
    assert len(reads) == sum(map(len, held))
    assert all(parameter.is_meta for parameter in model.parameters())


@pytest.mark.parametrize("is_sharded", [False, True])
@pytest.mark.parametrize("form", ["file", "folder", "relative", "hub"])
def test_the_forms_of_weights(saved, form, is_sharded, monkeypatch):
    reference, path = saved
    folder = path.parent
    if is_sharded:
        shard(path)

    def download(name, file):
        if name != "someone/tiny" or not (folder / file).exists():
            raise huggingface_hub.errors.EntryNotFoundError(file)
        return str(folder / file)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.chdir(folder.parent)
    forms = {
        "file": str(next(folder.glob("model.*"))),
        "folder": folder,
        "relative": folder.name,
        "hub": "someone/tiny",
    }
    pipe = pipecompile.compile(on_meta(TiedLM), 2, weights=forms[form])
    monkeypatch.chdir(folder)
    assert_identical(pipe.state_dict(), reference.state_dict())
    with pytest.raises(CheckpointError, match="no file or folder 'someone/else', and the hub"):
        pipecompile.compile(on_meta(TiedLM), 2, weights="someone/else")


def lose_a_shard(path):
    shard(path)
    (path.parent / "part1.safetensors").unlink()


def empty_a_shard(path):
    shard(path)
    save_file({}, path.parent / "part1.safetensors")


def break_the_index(path):
    shard(path)
    path.with_suffix(".safetensors.index.json").write_text("[]")


def lose_the_index(path):
    shard(path)
    path.with_suffix(".safetensors.index.json").unlink()


def with_bias(value):
    return lambda path: rewrite(path, lambda tensors: tensors.update({"blocks.2.0.bias": value}))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: rewrite(path, lambda tensors: tensors.pop("blocks.2.0.bias")), r"lack blocks\.2\.0\.bias\."),
        (with_bias(torch.ones(1)), r"blocks\.2\.0\.bias has the shape \[8\] in the model, but \[1\]"),
        (with_bias(torch.ones(WIDTH, dtype=torch.int8)), r"blocks\.2\.0\.bias is torch.int8"),
        (with_bias(torch.ones(WIDTH).to(torch.float8_e4m3fn)), r"blocks\.2\.0\.bias is torch.float8"),
        (lambda path: path.write_bytes(path.read_bytes()[:-1]), r"model\.safetensors is cut short"),
        (lambda path: path.write_bytes(b""), r"model\.safetensors is cut short"),
        (lambda path: torch.save({}, path), "not a safetensors file"),
        (lambda path: path.unlink(), "holds no safetensors file"),
        (lose_a_shard, r"part1\.safetensors cannot be read"),
        (empty_a_shard, r"lists \S+ in part1\.safetensors, which lacks it"),
        (break_the_index, "is not an index"),
        (lose_the_index, "no model.safetensors.index.json that joins them"),
    ],
)
def test_bad_files_are_refused_when_compiling(saved, damage, message):
    damage(saved[1])
    with pytest.raises(CheckpointError, match=message):
        pipecompile.compile(on_meta(TiedLM), 2, weights=saved[1].parent)


def test_bad_values_of_the_argument(tmp_path, monkeypatch):
    with pytest.raises(TypeError, match=r"pipe\.load_state_dict"):
        pipecompile.compile(mlp(), 2, weights=mlp().state_dict())
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    for absent in (tmp_path / "absent", "./absent", "absent.safetensors"):
        with pytest.raises(CheckpointError, match="does not exist"):
            pipecompile.compile(mlp(), 2, weights=absent)
    with pytest.raises(CheckpointError, match="pip install huggingface_hub"):
        pipecompile.compile(mlp(), 2, weights="someone/tiny")


def test_a_file_that_changes_after_compiling_is_not_read(saved):
    reference, path = saved
    pipe = pipecompile.compile(on_meta(TiedLM), 2, weights=path, **QUICK)
    os.utime(path, (0, 0))
    with pytest.raises(pipecompile.RankError, match="has changed or gone"):
        pipe.step(**text())
    pipe.load_state_dict(reference.state_dict())
    assert_step_matches(pipe, reference, **text())


def test_a_tied_weight_that_is_saved_twice_must_be_equal(saved):
    reference, path = saved
    save_file({key: value.clone() for key, value in reference.state_dict().items()}, path)
    assert_identical(pipecompile.compile(on_meta(TiedLM), 2, weights=path).state_dict(), reference.state_dict())
    rewrite(path, lambda tensors: tensors["head.weight"].add_(1))
    with pytest.raises(pipecompile.RankError, match=r"different values for embed\.weight and head\.weight"):
        pipecompile.compile(on_meta(TiedLM), 2, weights=path, **QUICK).step(**text())


def test_the_models_dtype_wins_and_unused_keys_are_logged(saved, caplog):
    reference, path = saved
    rewrite(path, lambda tensors: tensors.update({k: v.bfloat16() for k, v in tensors.items()}, spare=torch.ones(1)))
    pipe = pipecompile.compile(on_meta(TiedLM).double(), 2, weights=path)
    assert_identical(pipe.state_dict(), reference.bfloat16().double().state_dict())
    assert "no place for spare" in caplog.text


def test_a_model_with_values_gets_the_files_and_keeps_its_own(saved):
    reference, path = saved
    model = TiedLM()
    before = copy.deepcopy(model.state_dict())
    pipe = pipecompile.compile(model, 2, weights=path, **QUICK)
    with pytest.warns(pipecompile.PipeCompileWarning, match="behind"):
        assert_identical(model.state_dict(), before)
    assert_step_matches(pipe, reference, **text())
    rewrite(path, lambda tensors: tensors.pop("blocks.0.0.bias"))
    with pytest.raises(CheckpointError, match=r"lack blocks\.0\.0\.bias"):
        pipecompile.compile(TiedLM(), 2, weights=path)


def test_real_buffers_beside_meta_parameters(tmp_path):
    """As accelerate's init_empty_weights() leaves a model."""

    def build():
        model = around(lambda net, h: net.norm(h) * net.scale, norm=nn.BatchNorm1d(WIDTH))
        model.register_buffer("scale", torch.arange(WIDTH, device="cpu") / 3, persistent=False)
        return model

    reference, model = build(), on_meta(build)
    reference(rows())
    save_model(reference, path := tmp_path / "trained.safetensors")
    model.norm.running_mean = torch.zeros(WIDTH)
    assert_step_matches(pipecompile.compile(model.eval(), 2, weights=path, **QUICK), reference.eval(), rows())
    rewrite(path, lambda tensors: tensors.pop("norm.running_mean"))
    with pytest.raises(CheckpointError, match=r"lack norm\.running_mean"):
        pipecompile.compile(model, 2, weights=path)


def test_an_unsaved_buffer_that_nothing_sets_is_refused(saved):
    model = on_meta(TiedLM)
    model.register_buffer("table", torch.arange(3, device="meta"), persistent=False)
    with pytest.raises(CheckpointError, match=r"table is on the meta device.*reset_parameters"):
        pipecompile.compile(model, 2, weights=saved[1])


@pytest.mark.parametrize("name", cases(ZOO, ["llama", "mixtral", "bert"]))
def test_what_save_pretrained_writes_loads_as_with_from_pretrained(name, tmp_path, caplog):
    original = ZOO[name]()[0]
    for tensor in original.state_dict().values():
        tensor.copy_(torch.rand(tensor.shape) * 9)
    original.save_pretrained(tmp_path, max_shard_size="100KB")
    model = on_meta(ZOO[name])[0]
    pipecompile.compile(model, 2, weights=tmp_path).copy_to_model()
    assert "no place" not in caplog.text
    assert_identical(all_tensors(model), all_tensors(type(model).from_pretrained(tmp_path)))


def test_a_missing_expert_is_named_by_the_tensor_that_it_belongs_to(tmp_path):
    ZOO["mixtral"](num_hidden_layers=1)[0].save_pretrained(tmp_path)
    rewrite(tmp_path / "model.safetensors", lambda t: t.pop("model.layers.0.block_sparse_moe.experts.2.w1.weight"))
    with pytest.raises(CheckpointError, match=r"model\.layers\.0\.mlp\.experts\.gate_up_proj cannot be put together"):
        pipecompile.compile(on_meta(ZOO["mixtral"], num_hidden_layers=1)[0], 2, weights=tmp_path)


def test_prefixes_legacy_names_and_a_new_head(tmp_path):
    original = ZOO["bert"]()[0]
    state = {
        key.replace("LayerNorm.weight", "LayerNorm.gamma"): value + 1 for key, value in original.state_dict().items()
    }
    save_file(state, tmp_path / "model.safetensors")
    encoder = on_meta(type(original.bert), config=original.config, add_pooling_layer=False)
    expected = {key: value + 1 for key, value in original.bert.state_dict().items()}
    assert_identical(pipecompile.compile(encoder, 2, weights=tmp_path).state_dict(), expected)

    wrapper = nn.ModuleDict({"encoder": encoder, "head": nn.Linear(2, 2, device="meta")})
    with pytest.raises(CheckpointError, match=r"lack head\.weight, head\.bias.*build it on the CPU"):
        pipecompile.compile(wrapper, 2, weights=tmp_path)
    wrapper["head"] = nn.Linear(2, 2)
    expected = {f"encoder.{key}": value for key, value in expected.items()} | wrapper.head.state_dict(prefix="head.")
    assert_identical(pipecompile.compile(wrapper, 2, weights=tmp_path).state_dict(), expected)


def test_lora_on_a_meta_base(tmp_path):
    base, inputs = ZOO["llama"](num_hidden_layers=2)
    base.save_pretrained(tmp_path)

    def adapted(model, **options):
        return peft.get_peft_model(model, peft.LoraConfig(r=2, modules_to_save=["lm_head"], **options))

    pipe = pipecompile.compile(adapted(on_meta(ZOO["llama"], num_hidden_layers=2)[0]), 2, weights=tmp_path, **QUICK)
    state = pipe.state_dict()
    assert {key.split(".")[-3]: bool(state[key].any()) for key in state if "lora" in key} == {
        "lora_A": True,
        "lora_B": False,
    }
    reference = adapted(base)
    reference.load_state_dict({key: value for key, value in state.items() if "lora_A" in key}, strict=False)
    assert_step_matches(pipe, reference, **inputs)

    with pytest.raises(CheckpointError, match=r"lora_A\S+ is on the meta device.*PEFT computes"):
        pipecompile.compile(
            adapted(on_meta(ZOO["llama"], num_hidden_layers=2)[0], init_lora_weights="orthogonal"), 2, weights=tmp_path
        )
