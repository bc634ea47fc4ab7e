"""TRL's trainers, pipelined, against their plain runs."""

import peft
import pytest
import torch
import transformers
import trl

import pipecompile
from pipecompile.driver.step import Step
from pipecompile.inplace.handles import Handle
from tests.support.in_place import OPTIONS, count_commands
from tests.support.trainers import (
    EVALUATING,
    WORDS,
    arguments,
    assert_as_plain,
    assert_same_files,
    saved_llama,
    texts,
)

PAIRS = ("prompt", "chosen", "rejected")


def builder(model, config, columns, extra=dict, **changes):
    def build(trainer_class, folder):
        data = {"train_dataset": texts(*columns), "eval_dataset": texts(*columns, rows=6)}
        return trainer_class(model, args=arguments(folder, config, **changes), **data, **extra())

    return build


def lora():
    return {"peft_config": peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM")}


def test_sft_runs_each_forward_pass_once_and_no_logits_leave_the_ranks(tmp_path, monkeypatch):
    started, stretches = count_commands(monkeypatch, "run"), count_commands(monkeypatch, "resume")
    shapes, join = [], Step._joined

    def note(values):
        shapes.extend(value.shape for value in values.values())
        return values

    monkeypatch.setattr(Step, "_joined", lambda step, replies: note(join(step, replies)))
    monkeypatch.setattr(Step, "forward", lambda *args, run=Step.forward, **kwargs: note(run(*args, **kwargs)))
    build = builder(saved_llama(tmp_path), trl.SFTConfig, ["prompt", "completion"], pad_to_multiple_of=None)
    trainer = assert_as_plain(trl.SFTTrainer, build, tmp_path)
    assert (len(started), len(stretches)) == (2 * 8, 2 * 8 * 2)  # each step pauses once
    assert shapes and not any(len(WORDS) in shape for shape in shapes)
    assert trainer.pipeline._compiler.traces <= 3


def test_dpo_has_its_reference_on_the_same_ranks(tmp_path, monkeypatch):
    started = count_commands(monkeypatch, "run")
    build = builder(saved_llama(tmp_path), trl.DPOConfig, PAIRS, max_steps=2)
    trainer = assert_as_plain(trl.DPOTrainer, build, tmp_path)
    assert isinstance(trainer.ref_model.lm_head.weight, Handle)
    assert len(started) == 2 * 4 * 2
    assert trainer.pipeline._compiler.traces <= 3


CASES = {
    "sft packing": (trl.SFTTrainer, trl.SFTConfig, ["text"], dict, {"packing": True, "max_length": 16} | EVALUATING),
    "sft padding_free": (trl.SFTTrainer, trl.SFTConfig, ["text"], lora, {"padding_free": True, "max_length": None}),
    "dpo lora": (trl.DPOTrainer, trl.DPOConfig, PAIRS, lora, EVALUATING),
    "dpo precomputed": (trl.DPOTrainer, trl.DPOConfig, PAIRS, dict, {"precompute_ref_log_probs": True}),
    "dpo synced": (trl.DPOTrainer, trl.DPOConfig, PAIRS, dict, {"sync_ref_model": True, "ref_model_sync_steps": 1}),
    "kto": (trl.KTOTrainer, trl.KTOConfig, PAIRS, dict, {}),
    "reward": (trl.RewardTrainer, trl.RewardConfig, PAIRS, dict, EVALUATING),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_other_trainers_and_settings(case, tmp_path):
    trainer_class, config, columns, extra, changes = CASES[case]
    build = builder(saved_llama(tmp_path), config, columns, extra, max_steps=2, **changes)
    assert_as_plain(trainer_class, build, tmp_path)


@pytest.mark.slow
def test_grpo_samples_the_plain_runs_completions(tmp_path):
    def reward(completions, **others):
        return [float(sum(map(ord, text)) % 7) for text in completions]

    sampling = {"num_generations": 2, "max_completion_length": 4, "beta": 0.1, "gradient_accumulation_steps": 1}
    extra = {"reward_funcs": reward}
    build = builder(saved_llama(tmp_path), trl.GRPOConfig, ["prompt"], extra.copy, max_steps=3, **sampling)
    assert_as_plain(trl.GRPOTrainer, build, tmp_path)


@pytest.mark.slow
def test_qlora_resumes(tmp_path):
    def quantized():
        return lora() | {"quantization_config": transformers.BitsAndBytesConfig(load_in_4bit=True)}

    name = saved_llama(tmp_path, hidden_size=64, intermediate_size=64)
    build = builder(name, trl.SFTConfig, ["text"], quantized, gradient_accumulation_steps=1)
    assert_as_plain(trl.SFTTrainer, build, tmp_path)
    resumed = build(pipecompile.pipelined(trl.SFTTrainer, **OPTIONS), tmp_path / "resumed")
    resumed.train(str(tmp_path / "plain" / "checkpoint-2"))
    assert_same_files(tmp_path / "resumed" / "checkpoint-4", tmp_path / "plain" / "checkpoint-4")


@pytest.mark.cuda_trace
@pytest.mark.parametrize(("name", "precision"), [("SFT", None), ("SFT", "fp16"), ("DPO", None), ("DPO", "bf16")])
def test_on_a_gpu_only_the_ranks_have_the_models(name, precision, tmp_path):
    """The plain run is on the CPU in float32, since TRL's own kernels need a real GPU."""
    trainer_class, config = getattr(trl, f"{name}Trainer"), getattr(trl, f"{name}Config")
    folder, columns = saved_llama(tmp_path), PAIRS if name == "DPO" else ["text"]

    def build(kind, output):
        changes = {} if kind is trainer_class else {"use_cpu": False} | ({precision: True} if precision else {})
        trainer = builder(folder, config, columns, max_steps=2, pad_to_multiple_of=8, **changes)(kind, output)
        if trainer.accelerator.scaler:
            trainer.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=8.0)  # so that no step is skipped
        return trainer

    trainer = assert_as_plain(trainer_class, build, tmp_path, tolerance=0.1 if precision else 1e-3)
    models = [trainer.model, getattr(trainer, "ref_model", trainer.model)]
    assert {(type(each), each.device.type) for model in models for each in model.parameters()} == {(Handle, "cpu")}
    assert trainer.pipeline._session.cluster.device.type == "cuda"
    assert (trainer.accelerator.scaler is not None) == (precision == "fp16")


def test_a_trainer_that_bypasses_forward_is_refused():
    with pytest.raises(pipecompile.PipeCompileError, match="DistillationTrainer cannot be pipelined"):
        pipecompile.pipelined(trl.DistillationTrainer, gpus=2)
