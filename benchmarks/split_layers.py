"""What splitting the output head gains: python -m benchmarks.split_layers"""

from __future__ import annotations

import argparse
import statistics
import time

import torch
import transformers

import pipecompile
from benchmarks.workloads import WORKLOADS

LEAST_SPEEDUP = 2.0
LARGEST_ERROR = 1e-4


def simulated(rows: int, length: int) -> bool:
    """A Gemma-like model on the meta device, with the costs of eight H100s."""
    config = transformers.Gemma2Config(
        vocab_size=256_000,
        hidden_size=1536,
        intermediate_size=6144,
        num_hidden_layers=16,
        num_attention_heads=6,
        num_key_value_heads=2,
        head_dim=256,
        use_cache=False,
    )
    with torch.device("meta"):
        model = transformers.Gemma2ForCausalLM(config).to(torch.bfloat16)
    tokens = torch.zeros(rows, length, dtype=torch.long)
    print(f"Gemma-like, 8 H100 ranks, {rows} rows of {length} tokens (simulated)")
    times = {}
    for wish in (False, "auto"):
        start = time.perf_counter()
        batch = {"input_ids": tokens, "labels": tokens}
        plan = pipecompile.compile(model, 8, example_inputs=batch, hardware="h100", split_layers=wish).plan
        times[wish] = plan.step_time
        print(
            f"  split_layers={wish!s:5}  step {plan.step_time * 1e3:6.1f} ms, tied weights' exchange "
            f"{plan.reduction_time * 1e3:4.1f} ms, peak {max(plan.peak_memory) / 2**30:4.1f} GiB, {_pieces(plan)}, "
            f"{plan.microbatches} micro-batches; compiled in {time.perf_counter() - start:.0f} s"
        )
    print(f"  speed-up {times[False] / times['auto']:.2f}x")
    return times[False] >= LEAST_SPEEDUP * times["auto"]


def measured(name: str, steps: int) -> bool:
    """Two ranks on this machine. The two pipelines take turns."""
    workload = WORKLOADS[name]
    batch, reference = workload.batch(), workload.model()
    reference(*batch).backward()
    options = {"example_inputs": batch, "microbatches": workload.microbatches}
    pipes = {wish: pipecompile.compile(workload.model(), 2, split_layers=wish, **options) for wish in (False, "auto")}
    errors, times, peaks = {}, {wish: [] for wish in pipes}, {}
    for wish, pipe in pipes.items():
        pipe.step(*batch)
        gradients = pipe.gradients()
        errors[wish] = max(
            float((gradients[key] - each.grad).norm() / each.grad.norm()) for key, each in reference.named_parameters()
        )
    for _ in range(steps):
        for wish, pipe in pipes.items():
            start = time.perf_counter()
            pipe.step(*batch)
            times[wish].append(time.perf_counter() - start)
    print(f"{name}, 2 ranks (measured; median of {steps} steps)")
    for wish, pipe in pipes.items():
        peaks[wish] = pipe.profile(*batch).peak_memory
        print(
            f"  split_layers={wish!s:5}  step {statistics.median(times[wish]):.3f} s (simulated "
            f"{pipe.plan.step_time:.3f}), peaks {' and '.join(f'{peak / 2**20:.0f}' for peak in peaks[wish])} MiB, "
            f"{_pieces(pipe.plan)}, gradients within {errors[wish]:.0e} of eager's"
        )
        pipe.close()
    return max(peaks["auto"]) < max(peaks[False]) and max(errors.values()) < LARGEST_ERROR


def _pieces(plan: pipecompile.Plan) -> str:
    counts = [len(bounds) - 1 for _, bounds in plan.binding.splits]
    return f"{max(counts)} pieces" if counts else "nothing split"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["simulated", "measured"])
    parser.add_argument("--rows", type=int, default=32)
    parser.add_argument("--length", type=int, default=2048)
    parser.add_argument("--workload", choices=list(WORKLOADS), default="big_vocab")
    parser.add_argument("--steps", type=int, default=7)
    given = parser.parse_args()
    results = []
    if given.only != "measured":
        results.append(simulated(given.rows, given.length))
    if given.only != "simulated":
        results.append(measured(given.workload, given.steps))
    if not all(results):
        raise SystemExit("a target was missed")


if __name__ == "__main__":
    main()
