"""transformers' trainers, pipelined, against their plain runs."""

import bitsandbytes
import peft
import pytest
import torch
import transformers
from torch.nn import functional as F
from transformers import Seq2SeqTrainer, Trainer

import pipecompile
from pipecompile.inplace.handles import Handle
from tests.support.in_place import OPTIONS, Classifier, assert_as_eager, count_commands, train
from tests.support.strict import count_reductions
from tests.support.trainers import (
    EVALUATING,
    WORDS,
    arguments,
    assert_as_plain,
    assert_same_files,
    assert_same_logs,
    collator,
    llama,
    logs_of,
    tokens,
)

Pipelined = pipecompile.pipelined(Trainer, **OPTIONS)


def accuracy(results):
    return {"accuracy": (results.predictions.argmax(-1)[:, :-1] == results.label_ids[:, 1:]).mean()}


def builder(model=llama, extra=None, **changes):
    def build(trainer_class, folder):
        data = {"train_dataset": tokens(), "eval_dataset": tokens(6), "data_collator": collator()}
        return trainer_class(model(), arguments(folder, **changes), **data | (extra or {}))

    return build


def test_it_trains_evaluates_predicts_saves_and_resumes(tmp_path):
    class Watching(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, model, **others):
            state.log_history.append({"seen": model.lm_head.weight.grad.abs().sum().item()})

    def script(trainer):
        trainer.train()
        return trainer.predict(tokens(6)).predictions, trainer.model.state_dict()

    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    build = builder(extra={"compute_metrics": accuracy, "callbacks": [Watching]}, **EVALUATING, **best)
    trainer = assert_as_plain(Trainer, build, tmp_path, script)
    assert trainer.state.best_global_step == 2
    assert all(isinstance(weight, Handle) for weight in trainer.model.parameters())

    plain = build(Trainer, tmp_path / "plain again")
    plain.train(str(tmp_path / "pipelined" / "checkpoint-2"))
    resumed = build(Pipelined, tmp_path / "resumed")
    resumed.train(str(tmp_path / "plain" / "checkpoint-2"))
    assert_same_logs(logs_of(resumed), logs_of(plain))
    assert_same_files(tmp_path / "resumed" / "checkpoint-4", tmp_path / "plain" / "checkpoint-4")


@pytest.mark.parametrize("bf16", [False, True])
def test_the_models_own_loss_takes_one_step_a_batch(bf16, tmp_path, monkeypatch):
    steps, stretches = count_commands(monkeypatch, "run"), count_commands(monkeypatch, "resume")
    trainer = assert_as_plain(Trainer, builder(bf16=bf16), tmp_path, tolerance=0.03 if bf16 else 1e-3)
    assert (len(steps), len(stretches)) == (2 * 8, 2 * 8)  # no step pauses
    assert ("bf16" in trainer.pipeline.stages[1].code) == bf16


def test_a_subclass_with_its_own_loss_and_a_teacher(tmp_path):
    class Distilling(Trainer):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.teacher = llama(seed=1).to(self.args.device).eval()

        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            outputs = model(**inputs)
            with torch.no_grad():
                wanted = self.teacher(**inputs).logits.softmax(-1)
            return outputs.loss + F.kl_div(outputs.logits.log_softmax(-1), wanted, reduction="batchmean")

    trainer = assert_as_plain(Distilling, builder(max_steps=2), tmp_path)
    assert isinstance(trainer.teacher.lm_head.weight, Handle)


@pytest.fixture
def overrides(monkeypatch):
    """bitsandbytes would keep them for the rest of the process."""
    monkeypatch.setattr(bitsandbytes.optim.GlobalOptimManager, "_instance", None)
    return bitsandbytes.optim.GlobalOptimManager.get_instance()


def test_an_8_bit_optimizer_keeps_only_the_embeddings_state_in_32_bits(overrides, tmp_path):
    def formats(trainer_class):
        overrides.initialize()
        trainer = builder(lambda: llama(hidden_size=128), optim="adamw_8bit", max_steps=1)(trainer_class, tmp_path)
        trainer.train()
        return {name: trainer.optimizer.state[each]["state1"].dtype for name, each in trainer.model.named_parameters()}

    expected = formats(Trainer)
    assert (expected["model.embed_tokens.weight"], expected["lm_head.weight"]) == (torch.float32, torch.uint8)
    assert formats(Pipelined) == expected


def test_an_override_that_every_step_reads_is_followed_in_place_and_else_refused(overrides):
    def script(model):
        overrides.initialize()
        overrides.register_module_override(model.head, "weight", {"lr": 0.0})
        before = model.head.weight.detach().clone()
        train(model, bitsandbytes.optim.AdamW8bit(model.parameters(), lr=0.1))
        assert torch.equal(model.head.weight, before)

    assert_as_eager(script)
    overrides.register_module_override((model := Classifier()).head, "weight", {"lr": 0.0})
    with pytest.raises(ValueError, match="overrides lr"):
        pipecompile.compile(model, gpus=2).optimizer(bitsandbytes.optim.AdamW8bit(model.parameters()))


@pytest.mark.slow
def test_training_again_also_after_closing_and_with_model_init(tmp_path):
    def thrice(trainer):
        trainer.train()
        trainer.train()
        if hasattr(trainer, "pipeline"):
            trainer.pipeline.close()
        trainer.train()

    def with_model_init(trainer_class, folder):
        args = arguments(folder, max_steps=2)
        return trainer_class(None, args, collator(), tokens(), model_init=lambda: llama(seed=3))

    assert_as_plain(Trainer, builder(max_steps=2), tmp_path / "given", thrice)
    assert_as_plain(Trainer, with_model_init, tmp_path / "made", thrice)


def test_a_search_drops_the_model_after_a_trial_and_is_refused_under_torchrun(tmp_path, monkeypatch):
    def build(trainer_class, folder):
        return trainer_class(None, arguments(folder, max_steps=1), collator(), tokens(), model_init=lambda: llama())

    def trial(trainer):
        trainer.model = trainer.model_wrapped = None  # as optuna's backend does
        trainer.train()

    trainer = assert_as_plain(Trainer, build, tmp_path, trial)
    monkeypatch.setattr("pipecompile.integrations.trainer.launched_ranks", lambda: 2)
    with pytest.raises(pipecompile.PipeCompileError, match="hyperparameter_search under torchrun"):
        trainer.hyperparameter_search()


@pytest.mark.slow
def test_lora_with_checkpointing_label_smoothing_and_the_best_model(tmp_path):
    def lora():
        return peft.get_peft_model(llama(), peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM"))

    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    build = builder(lora, gradient_checkpointing=True, label_smoothing_factor=0.1, **EVALUATING, **best)
    assert_as_plain(Trainer, build, tmp_path, lambda trainer: trainer.train() and trainer.model.state_dict())
    build(Pipelined, tmp_path / "resumed").train(str(tmp_path / "plain" / "checkpoint-2"))
    assert_same_files(tmp_path / "resumed" / "checkpoint-4", tmp_path / "plain" / "checkpoint-4")


@pytest.mark.slow
def test_a_resumed_run_has_the_same_noise_and_master_weights(tmp_path):
    trainer_class = pipecompile.pipelined(Trainer, master_weights=True, **OPTIONS)
    build = builder(lambda: llama(attention_dropout=0.2).bfloat16(), neftune_noise_alpha=5.0)
    build(trainer_class, tmp_path / "whole").train()
    build(trainer_class, tmp_path / "resumed").train(str(tmp_path / "whole" / "checkpoint-2"))
    assert_same_files(tmp_path / "resumed" / "checkpoint-4", tmp_path / "whole" / "checkpoint-4", tolerance=0)


@pytest.mark.slow
def test_seq2seq_predicts_with_generate(tmp_path):
    def build(trainer_class, folder):
        torch.manual_seed(0)
        sizes = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2, "vocab_size": len(WORDS)}
        config = transformers.T5Config(**sizes, dropout_rate=0.0, decoder_start_token_id=0)
        generating = {"predict_with_generate": True, "generation_max_length": 4, "max_steps": 2}
        args = arguments(folder, transformers.Seq2SeqTrainingArguments, **generating)
        return trainer_class(transformers.T5ForConditionalGeneration(config), args, collator(), tokens())

    assert_as_plain(Seq2SeqTrainer, build, tmp_path, lambda each: each.train() and each.predict(tokens(4)).predictions)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("deepspeed", "config.json"),
        ("fsdp", True),
        ("parallelism_config", object()),
        ("torch_compile", True),
        ("use_liger_kernel", True),
        ("use_vllm", True),
        ("auto_find_batch_size", True),
        ("bf16_full_eval", True),
        ("optim", "adalomo"),
        ("optim", "galore_adamw_layerwise"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused_by_name(name, value, tmp_path):
    args = arguments(tmp_path)
    setattr(args, name, value)
    with pytest.raises(pipecompile.PipeCompileError, match=f"cannot honour {name}"):
        Pipelined(None, args)


def test_wrong_classes_and_options_are_refused(tmp_path, monkeypatch):
    with pytest.raises(TypeError, match="subclass"):
        pipecompile.pipelined(dict, gpus=2)
    with pytest.raises(TypeError, match="microbatchs= is none"):
        pipecompile.pipelined(Trainer, gpus=2, microbatchs=2)
    with pytest.raises(TypeError, match="bf16=True"):
        pipecompile.pipelined(Trainer, gpus=2, autocast=torch.bfloat16)
    args = arguments(tmp_path)
    monkeypatch.setenv("ACCELERATE_USE_FSDP", "true")
    with pytest.raises(pipecompile.PipeCompileError, match="ACCELERATE_USE_FSDP"):
        Pipelined(None, args)


def test_replicas_reduce_only_in_the_last_step_before_an_update(tmp_path, monkeypatch):
    reductions = count_reductions(monkeypatch)
    assert_as_plain(Trainer, builder(max_steps=1, gradient_accumulation_steps=3), tmp_path, gpus=4, replicas=2)
    assert reductions in (["run"] * 4, ["resume"] * 4)  # one bucket on each rank
