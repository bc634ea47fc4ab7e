"""Time a model in place, alone and under trainers, against a loop of `pipe.step`.

    python -m benchmarks.in_place [loop] [outside] [trainer] [sft] [--steps 5]

SmolLM2-135M trains in float32 on two workers, with clipping and AdamW and without gradient checkpointing. Each
contender takes turns with the `pipe.step` loop, an iteration at a time. Its figure is the median ratio of neighbours.

    loop      outputs = model(**batch); outputs.loss.backward()
    outside   a cross-entropy of the logits, computed by the script
    trainer   transformers' Trainer
    sft       TRL's SFTTrainer, which also logs the entropy and the accuracy

It also counts each iteration's forward passes and the bytes that leave the ranks, and compares a worker's peak of
resident memory with the plan's.
"""

import gc
import re
import statistics
import tempfile
import time
from pathlib import Path

import datasets
import torch
import transformers
import trl
from torch.nn import functional as F

import pipecompile
from benchmarks.contenders import WARM_UP_STEPS, positive
from benchmarks.parts import parser_for
from pipecompile.launch.link import Link

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TARGETS = {"loop": 0.95, "outside": 0.7, "trainer": 0.95, "sft": 0.85}
MIB = 2**20


def load():
    return transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).train()


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)


class Turns(transformers.TrainerCallback):
    """Whenever a contender has ended an iteration, the baseline runs one."""

    def __init__(self, baseline):
        self.baseline, self.ratios, self.seconds, self.received = baseline, [], [], []
        self.start, self.bytes, self.receive = time.perf_counter(), 0, Link.receive

        def counting(link):
            message = self.receive(link)
            self.bytes += message.nbytes if message else 0
            return message

        Link.receive = counting

    def on_step_end(self, *arguments, **keywords):
        middle = time.perf_counter()
        self.received.append(self.bytes)
        self.baseline()
        end = time.perf_counter()
        self.ratios.append((end - middle) / (middle - self.start))
        self.seconds.append(middle - self.start)
        self.start, self.bytes = end, 0

    def close(self):
        Link.receive = self.receive


def step_loop(tokens, options):
    pipe = pipecompile.compile(model := load(), **options)
    optimizer = pipe.optimizer(adamw(model))

    def iterate():
        pipe.step(input_ids=tokens, labels=tokens).item()
        pipe.clip_grad_norm_(1.0)
        optimizer.step()
        optimizer.zero_grad()

    return iterate


def own_loop(name, tokens, options, steps, turns):
    pipe = pipecompile.compile(model := load(), inplace=True, **options)
    optimizer = adamw(model)
    for _ in range(steps):
        if name == "loop":
            outputs = model(input_ids=tokens, labels=tokens)
            loss = outputs.loss
        else:
            labels = F.pad(tokens[:, 1:], (0, 1), value=-100)
            loss = F.cross_entropy(model(input_ids=tokens).logits.flatten(0, 1), labels.flatten())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        model.zero_grad()
        loss.item()
        turns.on_step_end()
    return pipe


def under_trainer(name, tokens, options, steps, turns):
    rows = tokens.tolist() * steps
    kind, config = (
        (trl.SFTTrainer, trl.SFTConfig) if name == "sft" else (transformers.Trainer, transformers.TrainingArguments)
    )
    with tempfile.TemporaryDirectory() as folder:
        arguments = config(
            folder,
            per_device_train_batch_size=len(tokens),
            max_steps=steps,
            learning_rate=1e-5,
            bf16=False,
            gradient_checkpointing=False,
            save_strategy="no",
            disable_tqdm=True,
            dataloader_pin_memory=False,
        )
        data = datasets.Dataset.from_dict({"input_ids": rows, "labels": rows})
        trainer = pipecompile.pipelined(kind, **options)(load(), arguments, train_dataset=data, callbacks=[turns])
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    return trainer.pipeline


def resident_peaks(pipe):
    """Of each worker, with the interpreter and its libraries."""
    texts = [Path(f"/proc/{worker.pid}/status").read_text() for worker in pipe._session.cluster._processes]
    return [1024 * int(re.search(r"VmHWM:\s*(\d+)", text)[1]) for text in texts]


def mebibytes(sizes):
    return " and ".join(f"{size / MIB:.0f}" for size in sizes)


def main():
    parser = parser_for(__doc__, TARGETS)
    parser.add_argument("--steps", type=positive, default=5)
    parser.add_argument("--rows", type=positive, default=8)
    parser.add_argument("--length", type=positive, default=128)
    args = parser.parse_args()
    torch.set_num_threads(2)
    tokens = torch.randint(49152, (args.rows, args.length), generator=torch.Generator().manual_seed(0))
    options = {"gpus": 2, "microbatches": args.rows, "device": "cpu"}
    baseline, steps, missed = step_loop(tokens, options), WARM_UP_STEPS + args.steps, []
    for name in args.parts:
        turns = Turns(baseline)
        pipe = (own_loop if name in ("loop", "outside") else under_trainer)(name, tokens, options, steps, turns)
        turns.close()
        ratios = turns.ratios[WARM_UP_STEPS:]
        runs = next(pipe._session.runner._keys) - len(pipe._session.runner._loaded)
        print(
            f"{name}: {statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})\n"
            f"    an iteration: {statistics.median(turns.seconds[WARM_UP_STEPS:]):.2f} s, {runs / steps:.2f} forward "
            f"passes, {turns.received[-1] / MIB:.2f} MiB from the ranks; the first takes {turns.seconds[0]:.0f} s\n"
            f"    planned peaks {mebibytes(pipe.plan.peak_memory)} MiB, resident {mebibytes(resident_peaks(pipe))}",
            flush=True,
        )
        missed += [name] if statistics.median(ratios) < TARGETS[name] else []
        pipe.close()
        del pipe
        gc.collect()
    raise SystemExit(f"Missed: {', '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    main()
