"""The examples and the tutorial, run as the docs say."""

import re

import pytest
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from tests.support.launching import PYTHON, ROOT, run, torchrun
from tests.support.zoo import VOCAB, ZOO

WORDS = [f"w{index}" for index in range(VOCAB)]


def save_tiny_llama(folder):
    """Write a model and a tokenizer that take the place of a download."""
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, unk_token="w1"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="w2", pad_token="w2")
    wrapped.save_pretrained(folder)
    model = ZOO["llama"](tie_word_embeddings=True, num_hidden_layers=2)[0]
    model.save_pretrained(folder)
    return model


def losses(output):
    return [float(loss) for loss in re.findall(r"loss (\d+\.\d+)", output)]


def test_quickstart_prints_its_plan_and_learns():
    output = run(*PYTHON, "examples/quickstart.py")
    assert "TinyLM on 2" in output
    assert losses(output)[-1] < losses(output)[0] / 10


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 0.02), ("float32", 1e-3)])
def test_finetune_follows_the_unsplit_run_and_saves(dtype, tolerance, tmp_path):
    model = save_tiny_llama(tmp_path / "in")
    (tmp_path / "text").write_text("\n\n".join(" ".join(WORDS[3 : 10 + count]) for count in range(20)))

    command = [*PYTHON, "examples/finetune.py", tmp_path / "text", "--model", tmp_path / "in", "--device=cpu"]
    command += ["--length=20", "--lr=0.01", f"--dtype={dtype}"]
    split = losses(run(*command, "--out", tmp_path / "out"))
    assert len(split) == 10 and split[-1] < split[0] - 1
    assert split == pytest.approx(losses(run(*command, "--unsplit")), abs=tolerance)
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert not saved.lm_head.weight.equal(model.lm_head.weight.to(saved.dtype))


@pytest.mark.slow
def test_the_lightning_module_learns():
    output = run(*PYTHON, "examples/lightning_module.py")
    assert "Counting on 2" in output
    assert losses(output)[-1] < losses(output)[0] / 10


@pytest.mark.slow
def test_the_tutorial_learns_and_saves(tmp_path):
    model = save_tiny_llama(tmp_path / "in")
    tutorial = (ROOT / "docs" / "tutorial.md").read_text(encoding="utf-8")
    script = "\n".join(re.findall(r"```python\n(.*?)```", tutorial, flags=re.DOTALL))
    script = script.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(tmp_path / "in"))
    script = script.replace("dates-model", str(tmp_path / "out"))

    first, *_, last = losses(run(*PYTHON, "-c", script))
    assert last < first
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert not saved.lm_head.weight.equal(model.lm_head.weight)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "launch"), [("sft", torchrun(2)), ("dpo", PYTHON)], ids=["sft", "dpo"])
def test_the_trl_examples_train_and_save(name, launch, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    model = save_tiny_llama(tmp_path / "in")
    output = run(*launch, f"examples/{name}.py", "--model", tmp_path / "in", "--steps=2", "--out", tmp_path / "out")
    assert output.count("'grad_norm'") == 2 and "LlamaForCausalLM on 2" in output
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert not saved.lm_head.weight.equal(model.lm_head.weight)
