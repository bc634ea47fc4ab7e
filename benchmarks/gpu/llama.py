"""Whole iterations of a stock Llama on one rank, beside the eager model and torch.compile.

An iteration is forward and backward on a new batch, clipping, AdamW and clearing the gradients. The recipes:

    bf16      The weights, and AdamW's state, are bfloat16.
    autocast  The weights are float32, under bfloat16 autocast.
    master    The weights are bfloat16, and AdamW steps a float32 copy of them.
"""

import math
import statistics
from contextlib import closing
from types import SimpleNamespace

import torch
import transformers
from torch.profiler import ProfilerActivity, profile

import pipecompile
from benchmarks.gpu.one_rank import (
    become_the_rank,
    check_peak,
    clock,
    memory_figures,
    planned_figures,
    release_memory,
    reset_peak,
)
from benchmarks.tokens.batches import documents, packed, padded

LLAMA_1B = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
"""The sizes of Llama-3.2-1B, which also ties its head to its embedding."""
MINIATURE = {
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
OPTIONS = {
    "bf16": {"optimizer_bytes": 4},
    "autocast": {"autocast": torch.bfloat16},
    "master": {"master_weights": True},
}
WARM_UP_ITERATIONS, TIMED_ITERATIONS = 2, 5
LEARNING_RATES = {"cuda": 2e-5, "cpu": 1e-2}
MAX_NORM = 1.0
TOKENS_IN_USE = 256
"""So few that the loss falls within the run, and a wrong update shows in it."""
LOSS_TOLERANCE = 0.01
KERNELS_SHOWN = 30


class Eager:
    def __init__(self, recipe, args):
        self.device, self.recipe = args.device, recipe
        self.model = make_model(recipe, args.device)
        self.weights = list(self.model.parameters())
        self.stepped = [weight.detach().float() for weight in self.weights] if recipe == "master" else self.weights
        self.optimizer = adamw(self.stepped, args)

    def iterate(self, batch):
        with torch.autocast(self.device, torch.bfloat16, enabled=self.recipe == "autocast"):
            loss = self.model(**{name: tensor.to(self.device) for name, tensor in batch.items()}).loss
        loss.backward()
        if self.recipe == "master":
            for weight, master in zip(self.weights, self.stepped, strict=True):
                master.grad, weight.grad = weight.grad.float(), None
        torch.nn.utils.clip_grad_norm_(self.stepped, MAX_NORM)
        self.optimizer.step()
        if self.recipe == "master":
            with torch.no_grad():
                torch._foreach_copy_(self.weights, self.stepped)
        self.optimizer.zero_grad()
        return loss.item()

    def more_figures(self, batch):
        return {}

    def close(self):
        self.model = self.weights = self.stepped = self.optimizer = None


class Compiled(Eager):
    def __init__(self, recipe, args):
        super().__init__(recipe, args)
        # Inductor needs a C++ compiler for the CPU, and a minute even for the miniature.
        self.model = torch.compile(self.model, backend="inductor" if args.device == "cuda" else "aot_eager")


class Ours:
    def __init__(self, recipe, args):
        self.device = args.device
        model = make_model(recipe, args.device).cpu()
        given = {name: dtype_or_itself(value) for name, value in args.options}
        self.pipe = pipecompile.compile(model, 1, device=args.device, **OPTIONS[recipe] | given)
        self.optimizer = self.pipe.optimizer(adamw(model.parameters(), args))

    def iterate(self, batch):
        loss = self.pipe.step(**batch)
        self.pipe.clip_grad_norm_(MAX_NORM)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.item()

    def more_figures(self, batch):
        """The plan is for a step that finds gradients already there. A lone micro-batch after zero_grad finds none."""
        plan = self.pipe.plan
        figures = {"microbatches": plan.microbatches, "planned_step_seconds": plan.step_time, **planned_figures(plan)}
        self.pipe.step(**batch)
        figures["tokens"] = self.pipe.report_data()["tokens"]
        self.iterate(batch)
        if self.device == "cuda":
            figures["accumulating_peak_gib"] = memory_figures(self.device)["peak_gib"]
        return figures

    def close(self):
        self.pipe.close()


CONTENDERS = {"eager": Eager, "ours": Ours, "compile": Compiled}


def run(args, results):
    become_the_rank()
    runs = [(recipe, who) for recipe in args.recipes for who in ("eager", "ours") if who in args.contenders]
    if "compile" in args.contenders and "bf16" in args.recipes:
        runs.append(("bf16", "compile"))  # last, since it is slow to compile
    batches = make_batches(args)
    found = {}
    for recipe, who in runs:
        with results.attempt(f"{recipe}, {who}"):
            release_memory(args.device)
            with closing(CONTENDERS[who](recipe, args)) as contender:
                figures = found[recipe, who] = measure(contender, batches, args.device)
                results.figures(f"{recipe}, {who}", **figures)
                judge(results, recipe, who, found, args)
                if args.kernels:
                    print_kernels(contender, batches[0], args.device)


def make_model(recipe, device):
    """The same weights each time. A GPU draws them far more quickly than the CPU would."""
    dtype = torch.float32 if recipe == "autocast" else torch.bfloat16
    sizes = LLAMA_1B if device == "cuda" else MINIATURE
    config = transformers.LlamaConfig(**sizes, tie_word_embeddings=True, use_cache=False)
    torch.manual_seed(0)
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).train()


def make_batches(args):
    """As a collator gives them: with no need of padding, or of instructions that are twice as long as GSM8K's."""
    length = args.length or (2048 if args.device == "cuda" else 32)
    if args.batch != "full":
        sizes = SimpleNamespace(rows=args.rows, stretch=2 if args.device == "cuda" else 0.1, longest=length)
        steps = (documents("gsm8k", step, sizes) for step in range(WARM_UP_ITERATIONS + TIMED_ITERATIONS))
        collate = padded if args.batch == "padded" else packed
        return [collate([tuple(map(in_use, example)) for example in examples]) for examples in steps]
    shape = WARM_UP_ITERATIONS + TIMED_ITERATIONS, args.rows, length
    tokens = torch.randint(TOKENS_IN_USE, shape, generator=torch.Generator().manual_seed(1))
    return [{"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids.clone()} for ids in tokens]


def in_use(tokens):
    return torch.where(tokens > 0, 1 + tokens % TOKENS_IN_USE, tokens)


def adamw(parameters, args):
    return torch.optim.AdamW(parameters, LEARNING_RATES[args.device], fused=args.fused or None)


def dtype_or_itself(value):
    is_dtype = isinstance(value, str) and value.startswith("torch.")
    return getattr(torch, value.removeprefix("torch.")) if is_dtype else value


def measure(contender, batches, device):
    losses, times = [], []
    for index, batch in enumerate(batches):
        if index == 1:  # the first iteration also compiles, and times operators
            release_memory(device)
            reset_peak(device)
        start = clock(device)
        losses.append(contender.iterate(batch))
        times.append(clock(device) - start)
    seconds = statistics.median(times[WARM_UP_ITERATIONS:])
    figures = {"seconds": seconds, "first_seconds": times[0], **memory_figures(device)}
    return figures | contender.more_figures(batches[0]) | {"losses": losses}


def judge(results, recipe, who, found, args):
    figures, eager = found[recipe, who], found.get((recipe, "eager"))
    if who != "eager" and eager is not None:
        pairs = zip(figures["losses"], eager["losses"], strict=True)
        agree = all(math.isclose(loss, expected, rel_tol=LOSS_TOLERANCE) for loss, expected in pairs)
        results.check(f"{recipe}, {who}, losses", agree, f"they are not within {LOSS_TOLERANCE:.0%} of eager's")
    if who == "ours" and args.device == "cuda":
        planned = figures["planned_peak_gib"]
        peak = figures["accumulating_peak_gib"]
        if args.batch == "full":
            check_peak(results, f"{recipe}, ours, accumulating", peak, planned)
        else:  # the plan has room for a batch without padding
            results.check(f"{recipe}, ours, within the plan", peak <= planned, "it needs more", ratio=peak / planned)
        ratio = figures["peak_gib"] / planned
        results.figures(f"{recipe}, ours, one step for each update, peak against the plan", ratio=ratio)
        if eager is not None:
            speed = eager["seconds"] / figures["seconds"]
            results.check(f"{recipe}, ours, speed against eager", speed >= 1, "it is slower than eager", ratio=speed)


def print_kernels(contender, batch, device):
    """Those that take the most time in one iteration."""
    activity = ProfilerActivity.CUDA if device == "cuda" else ProfilerActivity.CPU
    with profile(activities=[activity]) as profiler:
        contender.iterate(batch)
        clock(device)
    column = "self_device_time_total" if device == "cuda" else "self_cpu_time_total"
    work = [row for row in profiler.key_averages() if not row.is_user_annotation]  # which would count it twice
    rows = [(getattr(row, column) / 1e3, row.count, row.key) for row in work if getattr(row, column)]
    print(f"{'ms':>9}{'calls':>7}  kernel")
    for milliseconds, calls, name in sorted(rows, reverse=True)[:KERNELS_SHOWN]:
        name = name.removeprefix("void ").replace("at::native::", "").replace("(anonymous namespace)::", "")
        print(f"{milliseconds:9.2f}{calls:7}  {name[:150]}")
    print(f"{sum(row[0] for row in rows):9.2f}{sum(row[1] for row in rows):7}  all", flush=True)
