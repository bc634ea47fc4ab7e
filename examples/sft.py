"""Teach SmolLM2 to rewrite dates, with TRL's SFTTrainer and one more line. Needs the `trl` extra.

python examples/sft.py
torchrun --nproc-per-node 2 examples/sft.py
"""

import argparse
import datetime
import os

import torch
import trl
from datasets import Dataset

import pipecompile

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
parser.add_argument("--gpus", type=int, default=int(os.environ.get("WORLD_SIZE", 2)))
parser.add_argument("--steps", type=int, default=10)
parser.add_argument("--out", default="sft-model", help="the folder for the trained model")
args = parser.parse_args()

days = [datetime.date(1950, 1, 1) + datetime.timedelta(count) for count in range(0, 30_000, 97)]
data = Dataset.from_list([{"prompt": f"{day:%d %B %Y} is", "completion": f" {day:%Y-%m-%d}"} for day in days])
config = trl.SFTConfig(
    args.out,
    max_steps=args.steps,
    per_device_train_batch_size=8,  # the whole batch, which the pipeline splits into micro-batches
    pad_to_multiple_of=None,
    learning_rate=1e-4,
    bf16=torch.cuda.is_available(),
    logging_steps=1,
    save_strategy="no",
)

SFTTrainer = pipecompile.pipelined(trl.SFTTrainer, gpus=args.gpus)  # the only new line
trainer = SFTTrainer(args.model, args=config, train_dataset=data)
trainer.train()
trainer.save_model()
if trainer.is_world_process_zero():
    print(trainer.pipeline.report())
