"""Time backend="inductor", and check it against the unsplit eager model, with real kernels on worker processes.

    python -m benchmarks.inductor speed [--device cuda] [--ranks 2] [--layers 30] [--rows 8] [--length 256]
    python -m benchmarks.inductor schedules
    python -m benchmarks.inductor zoo [NAME ...]

speed      A stock transformers Llama with the sizes of SmolLM2-135M, under both backends with one plan. They take
           turns. The exit status is 1 if their gradients differ, or if Inductor gains less than 5%.
schedules  A small Llama under every schedule, and with recomputation, offload and autocast.
zoo        The models of tests/support/zoo.py. Their micro-batches are uneven, and the second batch has another length.

A check fails if a loss or a gradient is off by more than 1e-4, or under autocast by more than 5e-2.
"""

import argparse
import statistics
import time
import warnings

import torch
import transformers

import pipecompile
from pipecompile.planner.schedules import SCHEDULES
from tests.support.eager import (
    TOLERANCE,
    assert_loop_matches,
    assert_same_tensors,
    assert_step_matches,
    compile_with_reference,
)
from tests.support.zoo import ZOO

TARGET = 1.05
MEMORY_AND_PRECISION = [{"recompute": True}, {"offload": True}, {"autocast": torch.bfloat16}]
SMOLLM2_135M = {
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "tie_word_embeddings": True,
    "use_cache": False,
}


def speed(args):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(num_hidden_layers=args.layers, vocab_size=args.vocab, **SMOLLM2_135M)
    model = transformers.LlamaForCausalLM(config)
    tokens = torch.randint(args.vocab, (args.rows, args.length))
    batch = {"input_ids": tokens, "labels": tokens}
    options = {"example_inputs": batch, "device": args.device, "autocast": args.autocast and torch.bfloat16}

    def timed_step(pipe):
        pipe.zero_grad()
        start = time.perf_counter()
        pipe.step(**batch)
        return time.perf_counter() - start

    with (
        pipecompile.compile(model, args.ranks, microbatches=args.microbatches, **options) as default,
        pipecompile.compile(model, args.ranks, plan=default.plan, backend="inductor", **options) as compiled,
    ):
        print(f"first step: default {timed_step(default):.0f} s, inductor {timed_step(compiled):.0f} s", flush=True)
        assert_same_tensors(compiled.gradients(), default.gradients(), 5e-2 if args.autocast else TOLERANCE)
        seconds = {default: [], compiled: []}
        for turn in range(args.steps):
            for pipe in (default, compiled) if turn % 2 else (compiled, default):
                seconds[pipe].append(timed_step(pipe))

    ratios = [before / after for before, after in zip(seconds[default], seconds[compiled], strict=True)]
    ratio = statistics.median(ratios)
    print(f"medians of {args.steps} steps: default {statistics.median(seconds[default]):.3f} s,", end=" ")
    print(f"inductor {statistics.median(seconds[compiled]):.3f} s")
    print(f"speed of inductor: {ratio:.3f}x (turns from {min(ratios):.2f} to {max(ratios):.2f}; target {TARGET})")
    raise SystemExit(ratio < TARGET)


def check(name, **options):
    model, inputs = ZOO[name](batch=9)
    start, is_half = time.perf_counter(), "autocast" in options
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", pipecompile.PipeCompileWarning)
        pipe, reference = compile_with_reference(
            model, 2, microbatches=4, example_inputs=inputs, device="cpu", backend="inductor", **options
        )
        has_cross_sample_dependency = any(each.category is pipecompile.PipeCompileWarning for each in caught)
        compare = assert_loop_matches if has_cross_sample_dependency else assert_step_matches
        warnings.filterwarnings("error", "Inductor")
        with pipe, torch.autocast("cpu", torch.bfloat16, enabled=is_half):
            for batch in (inputs, ZOO[name](batch=13, seq=12)[1]):
                compare(pipe, reference, **batch, tolerance=5e-2 if is_half else TOLERANCE)
    print(f"{name:12} {time.perf_counter() - start:4.0f} s  {options or ''}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["speed", "schedules", "zoo"])
    parser.add_argument("names", nargs="*", metavar="NAME")
    timing = parser.add_argument_group("for speed")
    timing.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    timing.add_argument("--autocast", choices=["bfloat16"])
    defaults = {"ranks": 2, "layers": 30, "vocab": 49152, "rows": 8, "length": 256, "microbatches": 8, "steps": 7}
    for name, default in defaults.items():
        timing.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    args = parser.parse_args()
    if unknown := set(args.names) - ZOO.keys():
        parser.error(f"{unknown.pop()} is not one of {', '.join(ZOO)}")
    if args.part == "speed":
        speed(args)
    elif args.part == "zoo":
        for name in args.names or ZOO:
            check(name)
    else:
        for options in [*({"schedule": name} for name in ("auto", *SCHEDULES)), *MEMORY_AND_PRECISION]:
            check("llama", **options)


if __name__ == "__main__":
    main()
