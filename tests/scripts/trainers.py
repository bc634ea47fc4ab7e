"""Train and resume with Trainer and DPOTrainer. Under torchrun they are pipelined, and otherwise plain."""

import json
import os
import sys
from pathlib import Path

import datasets
import transformers
import trl

import pipecompile
from tests.support.trainers import EVALUATING, arguments, llama, logs_of, texts, tokenizer, tokens

folder, processes = Path(sys.argv[1]), int(os.environ.get("WORLD_SIZE", 0))


def chosen(trainer_class, replicas):
    options = {"gpus": processes, "replicas": replicas, "microbatches": 2, "schedule": "gpipe", "hardware": "a100"}
    return pipecompile.pipelined(trainer_class, timeout=200, **options) if processes else trainer_class


def masked_language_model(name):
    """Its batches are random, and come from a worker and from a stream."""
    best = {"load_best_model_at_end": True, "greater_is_better": True, "save_total_limit": 2}
    args = arguments(folder / name, dataloader_num_workers=1, metric_for_best_model="loss", **EVALUATING, **best)
    words = tokenizer()
    words.mask_token = "w1"
    rows = [{"input_ids": row["input_ids"]} for row in tokens()]
    stream = datasets.Dataset.from_list(rows[:6]).to_iterable_dataset()
    collator = transformers.DataCollatorForLanguageModeling(words, mlm_probability=0.5)
    return chosen(transformers.Trainer, 1)(llama(), args, collator, rows, stream)


logs = {}
trainer = masked_language_model("whole")
trainer.train()
logs["whole"] = [*logs_of(trainer), {"best": trainer.evaluate()["eval_loss"]}]
if trainer.is_world_process_zero():
    trainer.save_model(str(folder / "best"))

trainer = masked_language_model("resumed")
trainer.train(str(folder / "whole" / "checkpoint-2"))
logs["resumed"] = logs_of(trainer)

args = arguments(folder / "dpo", trl.DPOConfig, max_steps=2, precompute_ref_log_probs=True)
data = {"train_dataset": texts("prompt", "chosen", "rejected"), "processing_class": tokenizer()}
trainer = chosen(trl.DPOTrainer, 2)(llama(), llama(seed=1), args, **data)
trainer.train()
logs["dpo"] = logs_of(trainer)

Path(f"{folder}.{os.environ.get('RANK', 0)}.json").write_text(json.dumps(logs))
