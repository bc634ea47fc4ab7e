"""Run a trainer plainly and pipelined, on tiny models and data, and compare what it logs and writes."""

import json
import os
import random

import datasets
import pytest
import safetensors.torch
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

import pipecompile
from tests.support.in_place import OPTIONS

os.environ["CI"] = os.environ.get("CI") or "1"  # TRL then sends no telemetry
datasets.disable_progress_bars()
transformers.logging.disable_progress_bar()

WORDS = [f"w{index}" for index in range(32)]
ARGUMENTS = {
    "per_device_train_batch_size": 4,
    "per_device_eval_batch_size": 4,
    "gradient_accumulation_steps": 2,
    "max_steps": 4,
    "learning_rate": 1e-2,
    "adam_epsilon": 1e-4,  # so that rounding in a gradient near zero does not decide a whole update
    "max_grad_norm": 0.5,
    "logging_steps": 1,
    "save_steps": 2,
    "bf16": False,
    "report_to": "none",
    "disable_tqdm": True,
}
EVALUATING = {"eval_strategy": "steps", "eval_steps": 2}
ACCURACY, ONE_TOKEN = "mean_token_accuracy", 0.02
"""In 16 bits rounding may decide a token: one label's logit is 0.008 below the best, which is bfloat16's step there."""


def tokenizer():
    words = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, unk_token="w1"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    names = ["input_ids", "attention_mask"]
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, eos_token="w2", pad_token="w0", model_input_names=names
    )


def llama(kind=transformers.LlamaForCausalLM, seed=0, **changes):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
    tokens = {"vocab_size": len(WORDS), "pad_token_id": 0, "bos_token_id": None, "eos_token_id": 2}
    return kind(transformers.LlamaConfig(**sizes | tokens | {"initializer_range": 0.2} | changes))


def saved_llama(folder, **changes):
    """Its name, for a trainer that loads the model and the tokenizer itself."""
    llama(**changes).save_pretrained(folder / "model")
    tokenizer().save_pretrained(folder / "model")
    return str(folder / "model")


def texts(*columns, rows=24):
    generator = random.Random(0)

    def text():
        return " ".join(generator.choices(WORDS[3:], k=generator.randint(3, 7))) + " "

    return datasets.Dataset.from_list([{column: text() for column in columns} for _ in range(rows)])


def tokens(rows=24):
    encode = tokenizer()
    return [{**(row := encode(each["text"])), "labels": row["input_ids"]} for each in texts("text", rows=rows)]


def collator():
    return transformers.DataCollatorForSeq2Seq(tokenizer())


def arguments(folder, kind=transformers.TrainingArguments, **changes):
    """On the CPU, unless the test asks for a GPU."""
    return kind(str(folder), **ARGUMENTS | {"use_cpu": True} | changes)


def logs_of(trainer):
    """Without the times."""
    timed = ("runtime", "second", "_time")
    return [{key: log[key] for key in log if not key.endswith(timed)} for log in trainer.state.log_history]


def assert_same_logs(found, expected, tolerance=1e-3):
    assert len(found) == len(expected) > 0
    for log, wanted in zip(found, expected, strict=True):
        if "rewards/accuracies" in wanted and abs(wanted["rewards/margins"]) < 1e-6:  # a tie, which rounding decides
            log = log | {"rewards/accuracies": wanted["rewards/accuracies"]}
        if tolerance > 1e-3 and abs(log.get(ACCURACY, 1) - wanted.get(ACCURACY, -1)) < ONE_TOKEN:
            log = log | {ACCURACY: wanted[ACCURACY]}
        assert log == pytest.approx(wanted, rel=tolerance, abs=tolerance / 10), f"{log} is not {wanted}"


def assert_same_files(found, expected, tolerance=1e-3):
    names = sorted(path.relative_to(expected) for path in expected.rglob("*"))
    assert sorted(path.relative_to(found) for path in found.rglob("*")) == names
    for name in names:
        torch.testing.assert_close(_read(found / name), _read(expected / name), rtol=tolerance, atol=tolerance / 10)


def _read(path):
    if path.suffix == ".safetensors":
        return safetensors.torch.load_file(path)
    if path.name == "optimizer.pt":
        return torch.load(path, "cpu", weights_only=True)["state"]
    if path.name == "trainer_state.json":
        return json.loads(path.read_text())["global_step"]
    return None


def assert_as_plain(trainer_class, build, folder, script=lambda trainer: trainer.train() and None, **options):
    """`build(trainer_class, output_dir)` makes a trainer. Returns the pipelined one."""
    tolerance = options.pop("tolerance", 1e-3)
    plain = build(trainer_class, folder / "plain")
    expected = script(plain)
    trainer = build(pipecompile.pipelined(trainer_class, **OPTIONS | options), folder / "pipelined")
    torch.testing.assert_close(script(trainer), expected, rtol=tolerance, atol=tolerance / 10)
    assert len(trainer.pipeline.stages) > 1
    assert_same_logs(logs_of(trainer), logs_of(plain), tolerance)
    if tolerance <= 1e-3:
        assert_same_files(folder / "pipelined", folder / "plain")
    return trainer
