"""Fine-tune a pretrained T5 to rewrite dates, or on pairs of your own. Needs the `transformers` extra.

python examples/seq2seq.py [PAIRS_FILE]

It shows an encoder-decoder model with dropout, on batches whose lengths vary.
"""

import argparse
import datetime
import os
import random
from pathlib import Path

import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

import pipecompile

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("pairs", nargs="?", type=Path, help="UTF-8 lines, each a source, a tab and a target")
parser.add_argument("--model", default="google-t5/t5-small", help="a hub name or a folder")
parser.add_argument("--gpus", type=int, default=int(os.environ.get("WORLD_SIZE", 2)))
parser.add_argument("--steps", type=int, default=30)
args = parser.parse_args()

if args.pairs:
    try:
        lines = args.pairs.read_text(encoding="utf-8-sig").splitlines()
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read {args.pairs} as UTF-8 text: {error}")
    pairs = [line.split("\t") for line in lines if line.strip()]
    if not pairs or any(len(pair) != 2 for pair in pairs):
        parser.error(f"every line of {args.pairs} must be a source, one tab and a target")
else:
    days = (datetime.date(1950, 1, 1) + datetime.timedelta(count) for count in range(0, 30_000, 11))
    pairs = [(f"date: {day:%A, %d %B %Y}", f"{day:%B} {day.day} of {day.year}") for day in days]

tokenizer = AutoTokenizer.from_pretrained(args.model)
model = AutoModelForSeq2SeqLM.from_pretrained(args.model).train()
torch.manual_seed(0)
generator = random.Random(0)  # the same batches on every rank

with pipecompile.compile(model, gpus=args.gpus) as pipe:
    opt = pipe.optimizer(torch.optim.AdamW(model.parameters(), lr=5e-4))
    for step in range(args.steps):
        chosen = generator.choices(pairs, k=16)
        sources = [source for source, _ in chosen]
        targets = [target for _, target in chosen]
        batch = tokenizer(sources, text_target=targets, padding=True, truncation=True, return_tensors="pt")
        batch["labels"][batch["labels"] == tokenizer.pad_token_id] = -100  # the loss ignores padding
        loss = pipe.step(**batch)
        pipe.clip_grad_norm_(1.0)
        opt.step()
        opt.zero_grad()
        print(f"step {step:3}  loss {loss:.4f}")
    pipe.copy_to_model()  # the trained weights are on the ranks, which end with this block

source = generator.choice(pairs)[0]
answer = model.eval().generate(**tokenizer(source, return_tensors="pt"), max_new_tokens=32)
print(f"{source} -> {tokenizer.decode(answer[0], skip_special_tokens=True)}")
