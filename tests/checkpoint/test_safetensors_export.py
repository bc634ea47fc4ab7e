"""`export_safetensors`: what `from_pretrained`, `load_model` and `weights=` find in its files."""

import json
import os

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, load_model
from torch import nn

import pipecompile
from pipecompile import CheckpointError, PipeCompileWarning
from pipecompile.runtime import checkpoints
from pipecompile.runtime.rank import Rank
from tests.support.models import TiedLM, mlp
from tests.support.resuming import QUICK, Run, Stateful, assert_identical
from tests.support.sweeps import sweep
from tests.support.zoo import ZOO


def tensors_in(folder):
    return {key: value for file in folder.glob("*.safetensors") for key, value in load_file(file).items()}


def trained(model, inputs, ranks=2):
    pipe = pipecompile.compile(model, ranks, **QUICK)
    opt = pipe.optimizer(torch.optim.SGD(model.parameters(), lr=0.5))
    pipe.step(**inputs)
    opt.step()
    return pipe


@pytest.mark.parametrize("name", sweep(["gpt2", "mixtral", "bert", "t5", "vit", "wav2vec2"], quick=1))
def test_the_files_hold_what_save_pretrained_writes(tmp_path, name):
    model = ZOO[name]()[0]
    pipecompile.compile(model, 2).export_safetensors(tmp_path / "ours")
    model.save_pretrained(tmp_path / "theirs")
    assert_identical(tensors_in(tmp_path / "ours"), tensors_in(tmp_path / "theirs"))
    for file in (tmp_path / "theirs").glob("*config.json"):
        assert (tmp_path / "ours" / file.name).read_text() == file.read_text()


def test_a_trained_model_opens_and_is_never_gathered(tmp_path, monkeypatch):
    model, inputs = ZOO["mixtral"](num_hidden_layers=1, tie_word_embeddings=True)
    pipe = trained(model, inputs)
    expected = dict(pipe.state_dict())
    with monkeypatch.context() as patch:
        patch.setattr(Rank, "fetch", None)
        pipe.export_safetensors(tmp_path, max_shard_size="20kB")
    opened, report = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values()) and opened.lm_head.weight is opened.model.embed_tokens.weight
    assert_identical(dict(opened.state_dict()), expected)
    assert len(list(tmp_path.glob("*.safetensors"))) > 2

    with torch.device("meta"):
        on_meta = type(model)(model.config)
    assert_identical(dict(pipecompile.compile(on_meta, 3, weights=tmp_path).state_dict()), expected)


def test_a_tie_that_the_config_does_not_know_is_written_twice(tmp_path):
    model = ZOO["llama"](tie_word_embeddings=False)[0]
    model.lm_head.weight = model.model.embed_tokens.weight
    wrapper = nn.ModuleDict({"inner": model})
    pipecompile.compile(wrapper, 2).export_safetensors(tmp_path)
    assert_identical(dict(type(model).from_pretrained(tmp_path).state_dict()), dict(model.state_dict()))


def test_a_peft_model_exports_its_adapters(tmp_path):
    base, inputs = ZOO["llama"](num_hidden_layers=1)
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=["lm_head"])
    pipe = trained(peft.get_peft_model(base, config), inputs)
    (tmp_path / "README.md").write_text("mine")
    pipe.export_safetensors(tmp_path)
    opened = peft.PeftModel.from_pretrained(ZOO["llama"](num_hidden_layers=1)[0], tmp_path)
    assert_identical(dict(opened.state_dict()), dict(pipe.state_dict()))
    assert (tmp_path / "README.md").read_text() == "mine"


def test_a_plain_model_and_an_export_over_an_earlier_one(tmp_path):
    (tmp_path / "tokenizer.json").write_text("mine")
    Run(3).pipe.export_safetensors(tmp_path)
    for ranks, files in [(2, 2), (1, 1)]:
        run = Run(ranks)
        run.train(1)
        run.pipe.export_safetensors(tmp_path)
        assert len(os.listdir(tmp_path)) == 1 + files + (files > 1)
        assert_identical(Run(2, device="meta", weights=tmp_path).state()[0], run.state()[0])
    assert len({file.stat().st_mode for file in tmp_path.iterdir()}) == 1
    load_model(model := TiedLM(), tmp_path / "model.safetensors")
    assert_identical(dict(model.state_dict()), run.state()[0])


def test_extra_state_is_left_out_with_a_warning(tmp_path):
    with pytest.warns(PipeCompileWarning, match="e._extra_state is no tensor"):
        pipecompile.compile(mlp(e=Stateful()), 2).export_safetensors(tmp_path)
    assert "e.weight" in tensors_in(tmp_path)


def test_a_failed_export_loses_nothing(tmp_path, monkeypatch):
    def full(*arguments):
        raise OSError("No space left on device")

    model = ZOO["llama"]()[0]
    pipe = pipecompile.compile(model, 2)
    model.save_pretrained(tmp_path / "theirs")
    (tmp_path / "other").mkdir()
    (tmp_path / "other/config.json").write_text(json.dumps({"my": "settings"}))
    pipe.export_safetensors(tmp_path / "ours")
    before = {file: file.is_file() and file.read_bytes() for file in tmp_path.rglob("*")}
    for folder in ("theirs", "other"):
        with pytest.raises(ValueError, match="was not written by pipecompile"):
            pipe.export_safetensors(tmp_path / folder)
    monkeypatch.setattr(checkpoints, "save_file", full)
    with pytest.raises(CheckpointError, match=r"nothing was exported.*No space left"):
        pipe.export_safetensors(tmp_path / "ours")
    assert {file: file.is_file() and file.read_bytes() for file in tmp_path.rglob("*")} == before
