"""Measure what recomputation, offload, a limit and the meta device do to the processes' resident memory. Linux only.

    python -m benchmarks.resident [PART ...]

The exit status is 1 if a target is missed. The part `pretrained` downloads SmolLM2-135M-Instruct.
"""

import json
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import torch

import pipecompile
from benchmarks.parts import run_parts
from tests.support.transformer import Transformer

MIB = 2**20
PRETRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"


def workers():
    return [int(pid) for file in Path("/proc/self/task").glob("*/children") for pid in file.read_text().split()]


def resident(pid, field="VmRSS"):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(field))


@contextmanager
def growth(pids):
    """Yields a list that ends up with each process's peak, above where it began."""
    before, grown, done = [resident(pid) for pid in pids], [0] * len(pids), threading.Event()

    def watch():
        while not done.wait(0.002):
            grown[:] = [max(most, resident(pid) - start) for most, pid, start in zip(grown, pids, before, strict=True)]

    thread = threading.Thread(target=watch)
    thread.start()
    try:
        yield grown
    finally:
        done.set()
        thread.join()


def activations():
    """12 blocks on two ranks, under gpipe with 8 micro-batches."""
    torch.manual_seed(0)
    model, batch = Transformer(12, 128, 4, 256), torch.randint(256, (2, 64, 192))
    state = sum(parameter.nbytes for parameter in model.parameters())  # half of the weights, and their gradients

    def measure(name, **options):
        options = {"recompute": False, "offload": False, "optimizer_bytes": 0, "microbatches": 8} | options
        with pipecompile.compile(
            model, 2, example_inputs=tuple(batch), schedule="gpipe", device="cpu", **options
        ) as pipe:
            planned = pipe.plan.peak_memory
            pipe.step(*batch[:, :8, :2])  # starts the workers, which then hold their weights and gradients
            with growth(workers()) as grown:
                for _ in range(2):
                    pipe.step(*batch)
            profile = pipe.profile(*batch)
        errors = [plan / real - 1 for plan, real in zip(planned, profile.peak_memory, strict=True)]
        figures = (max(grown) / MIB, max(profile.peak_memory) / MIB, max(planned) / MIB, profile.step_time)
        print(f"{name:12}" + "{:12.1f}{:12.1f}{:12.1f}{:10.2f}".format(*figures), *(f"{e:+9.1%}" for e in errors))
        return max(grown), max(planned), all(-0.03 <= error <= 0.1 for error in errors)

    print(f"{'MiB':12}{'resident':>12}{'tensors':>12}{'planned':>12}{'seconds':>10}   planned / tensors, by rank")
    plain, peak, is_close = measure("plain")
    results = [
        measure("recompute", recompute=True),
        measure("offload", offload=True),
        measure("limit at 1/8", recompute="auto", offload="auto", memory_limit=peak / 8),
    ]
    shares = [grown / plain for grown, _, _ in results]
    print("Resident growth: {:.1%} (target 25%), {:.1%} (50%) and {:.1%} of the plain one.".format(*shares))
    is_kept = results[-1][0] + state <= peak / 8
    return shares[0] < 0.25 and shares[1] < 0.5 and is_kept and is_close and all(each for *_, each in results)


def pretrained():
    """Each way of loading runs in a process of its own."""
    found = {}
    for way in ("whole", "meta"):
        command = [sys.executable, "-c", f"from benchmarks.resident import load_and_train; load_and_train({way!r})"]
        found[way] = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
        figures = ", ".join(f"{size / MIB:.0f}" for size in found[way]["grown"])
        print(f"{way:6} losses {found[way]['losses']}; peak MiB beyond an idle process's, script and ranks: {figures}")
    print(f"The weights take {found['meta']['weights'] / MIB:.0f} MiB.")
    return (
        found["whole"]["losses"] == found["meta"]["losses"] and max(found["meta"]["grown"]) < found["meta"]["weights"]
    )


def load_and_train(way):
    """Memory is read after a forward call, when the ranks hold their weights and nothing else."""
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    text = AutoTokenizer.from_pretrained(PRETRAINED)([__doc__] * 2, return_tensors="pt", max_length=32, truncation=True)
    batch = {**text, "labels": text["input_ids"]}
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(PRETRAINED), dtype=torch.float32)
    with pipecompile.compile(Transformer(1, 8, 1, 8), 1, device="cpu") as idle:
        idle.step(*torch.zeros(2, 2, 2, dtype=torch.long))
        floors = [resident("self"), *[resident(pid) for pid in workers()] * 2]
    if way == "whole":
        model = AutoModelForCausalLM.from_pretrained(PRETRAINED, dtype=torch.float32)
    options = {"hardware": pipecompile.Hardware(), "schedule": "1f1b", "microbatches": 2, "device": "cpu"}
    with pipecompile.compile(model, 2, weights=PRETRAINED if way == "meta" else None, **options) as pipe:
        pipe(**batch, use_cache=False)
        grown = [resident(pid, "VmHWM") - floor for pid, floor in zip(["self", *workers()], floors, strict=True)]
        optimizer, losses = pipe.optimizer(torch.optim.AdamW(model.parameters(), lr=1e-4)), []
        for _ in range(3):
            losses.append(pipe.step(**batch).item())
            optimizer.step()
            optimizer.zero_grad()
    print(json.dumps({"losses": losses, "grown": grown, "weights": sum(p.nbytes for p in model.parameters())}))


if __name__ == "__main__":
    run_parts(__doc__, [activations, pretrained])
