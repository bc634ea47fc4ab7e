"""Check backend="inductor" against the unsplit eager model, with real kernels on worker processes.

    python -m benchmarks.inductor schedules
    python -m benchmarks.inductor zoo [NAME ...]

schedules  A small Llama under every schedule, and with recomputation, offload and autocast.
zoo        The models of tests/support/zoo.py. Their micro-batches are uneven, and the second batch has another length.

The exit status is 1 if a loss or a gradient is off by more than 1e-4, or under autocast by more than 5e-2.
"""

import argparse
import time
import warnings

import torch

import pipecompile
from pipecompile.planner.schedules import SCHEDULES
from tests.support.eager import TOLERANCE, assert_loop_matches, assert_step_matches, compile_with_reference
from tests.support.zoo import ZOO

SAVINGS = [{"recompute": True}, {"offload": True}, {"autocast": torch.bfloat16}]


def check(name, **options):
    model, inputs = ZOO[name](batch=9)
    start, is_half = time.perf_counter(), "autocast" in options
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", pipecompile.PipeCompileWarning)
        pipe, reference = compile_with_reference(
            model, 2, microbatches=4, example_inputs=inputs, device="cpu", backend="inductor", **options
        )
        interacts = any(each.category is pipecompile.PipeCompileWarning for each in caught)
        compare = assert_loop_matches if interacts else assert_step_matches
        warnings.filterwarnings("error", "Inductor has compiled")
        with pipe, torch.autocast("cpu", torch.bfloat16, enabled=is_half):
            for batch in (inputs, ZOO[name](batch=13, seq=12)[1]):
                compare(pipe, reference, **batch, tolerance=5e-2 if is_half else TOLERANCE)
    regions = sum(stage.code.count("@region") for stage in pipe.stages)
    print(f"{name:12} {regions:3} regions, {time.perf_counter() - start:4.0f} s  {options or ''}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["schedules", "zoo"])
    parser.add_argument("names", nargs="*", metavar="NAME")
    args = parser.parse_args()
    if unknown := set(args.names) - ZOO.keys():
        parser.error(f"{unknown.pop()} is not one of {', '.join(ZOO)}")
    if args.part == "zoo":
        for name in args.names or ZOO:
            check(name)
    else:
        for options in [*({"schedule": name} for name in ("auto", *SCHEDULES)), *SAVINGS]:
            check("llama", **options)


if __name__ == "__main__":
    main()
