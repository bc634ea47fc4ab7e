"""Fine-tune a pretrained language model on a text file. Needs the `transformers` extra.

python examples/finetune.py [TEXT_FILE] [--out FOLDER]
torchrun --nproc-per-node 2 examples/finetune.py

The model is in bfloat16, and the optimizer steps float32 master weights. On a CPU without bfloat16 instructions
`--dtype float32` is faster.

`train` is the part to copy. `--unsplit` runs `train_unsplit` instead, the same training without pipecompile, which
prints the same losses up to rounding. With `--meta` no process loads the whole model, until `--out` saves it.
"""

import argparse
import os
from pathlib import Path
from pydoc_data.topics import topics

import torch
from tqdm import tqdm
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, get_cosine_schedule_with_warmup

import pipecompile


def positive(text):
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("text", nargs="?", type=Path, help="a UTF-8 text file (default: Python's own help topics)")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
parser.add_argument("--gpus", type=positive, default=int(os.environ.get("WORLD_SIZE", 2)))
parser.add_argument("--device", choices=["cpu", "cuda"])
parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16", help="of the weights")
parser.add_argument("--steps", type=positive, default=10)
parser.add_argument("--batch", type=positive, default=8, help="paragraphs per step")
parser.add_argument("--length", type=positive, default=96, help="the most tokens in a row")
parser.add_argument("--lr", type=float, default=1e-4)
parser.add_argument("--out", type=Path, help="where to save the fine-tuned model")
mode = parser.add_mutually_exclusive_group()
mode.add_argument("--unsplit", action="store_true", help="train on one device, in eager mode")
mode.add_argument("--meta", action="store_true", help="build on the meta device; each rank reads its own weights")
args = parser.parse_args()
is_first = os.environ.get("RANK", "0") == "0"  # only for printing and saving: every rank makes the same calls


def train(model, batches):
    weights = args.model if args.meta else None
    pipe = pipecompile.compile(model, gpus=args.gpus, device=args.device, master_weights=True, weights=weights)
    opt = pipe.optimizer(make_optimizer(list(model.parameters())))
    scheduler = make_scheduler(opt)
    for step, batch in enumerate(batches):
        loss = pipe.step(**batch)
        norm = pipe.clip_grad_norm_(1.0)
        opt.step()
        scheduler.step()
        opt.zero_grad()
        log(step, loss, norm)
    if is_first:
        print(pipe.report())
    if args.out:
        pipe.copy_to_model()


def train_unsplit(model, batches):
    """Plain PyTorch on one device, which has to keep the float32 master weights itself."""
    model.to(args.device or "cpu")
    masters = [weight.detach().to(torch.float32, copy=True) for weight in model.parameters()]
    opt = make_optimizer(masters)
    scheduler = make_scheduler(opt)
    for step, batch in enumerate(batches):
        loss = model(**{name: tensor.to(model.device) for name, tensor in batch.items()}).loss
        loss.backward()
        for weight, master in zip(model.parameters(), masters, strict=True):
            master.grad = weight.grad.float()
        norm = torch.nn.utils.clip_grad_norm_(masters, 1.0)
        opt.step()
        scheduler.step()
        for weight, master in zip(model.parameters(), masters, strict=True):
            weight.detach().copy_(master)
        model.zero_grad()
        log(step, loss, norm)


def make_optimizer(parameters):
    """AdamW, with weight decay only on the matrices."""
    matrices = [parameter for parameter in parameters if parameter.ndim > 1]
    others = [parameter for parameter in parameters if parameter.ndim <= 1]
    return torch.optim.AdamW([{"params": matrices}, {"params": others, "weight_decay": 0.0}], lr=args.lr)


def make_scheduler(opt):
    return get_cosine_schedule_with_warmup(opt, num_warmup_steps=args.steps // 10, num_training_steps=args.steps)


def log(step, loss, norm):
    if is_first:
        tqdm.write(f"step {step:3}  loss {loss.item():.6f}  gradient norm {norm:.4f}")


def read_rows(tokenizer):
    """The text as lists of token ids: one row per paragraph, or several for a long one."""
    try:
        text = args.text.read_text(encoding="utf-8-sig") if args.text else "\n\n".join(topics.values())
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read {args.text} as UTF-8 text: {error}")
    paragraphs = [" ".join(paragraph.split()) for paragraph in text.split("\n\n")]
    rows = []
    for ids in tokenizer(paragraphs, verbose=False)["input_ids"]:
        for start in range(0, len(ids), args.length):
            rows.append(ids[start : start + args.length])
    rows = [row for row in rows if len(row) > 1]
    if not rows:
        parser.error(f"{args.text} holds no paragraph of two tokens or more")
    long_rows = [row for row in rows if len(row) >= args.length // 3]  # short ones would be mostly padding
    return long_rows or rows


def make_batches(tokenizer, rows):
    generator = torch.Generator().manual_seed(0)  # the same batches on every rank
    for _ in tqdm(range(args.steps), unit="step", disable=not is_first):
        chosen = torch.randint(len(rows), (args.batch,), generator=generator).tolist()
        batch = tokenizer.pad({"input_ids": [rows[i] for i in chosen]}, padding_side="right", return_tensors="pt")
        labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
        # A causal model never looks at padding on the right. So it needs no mask, and gets a faster kernel without.
        yield {"input_ids": batch.input_ids, "labels": labels}


def load_model():
    dtype = getattr(torch, args.dtype)
    if args.meta:
        with torch.device("meta"):
            return AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(args.model), dtype=dtype)
    return AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype).train()


tokenizer = AutoTokenizer.from_pretrained(args.model)
tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
batches = make_batches(tokenizer, read_rows(tokenizer))
model = load_model()
if args.unsplit:
    train_unsplit(model, batches)
else:
    train(model, batches)
if args.out and is_first:
    model.save_pretrained(args.out)
    tokenizer.save_pretrained(args.out)
