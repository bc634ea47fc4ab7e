"""Set plans that recompute and offload beside the papers' figures. Everything here is simulated.

    python -m benchmarks.memory [PART ...]

Every plan from a table is checked by tests/support/plan_validator.py.
The exit status is 1 if a target is missed.
"""

import resource
import time
from dataclasses import replace

import torch

import pipecompile
from benchmarks.parts import run_parts
from pipecompile import Hardware, PlanError, plan_layers
from tests.support.plan_validator import validate
from tests.support.published_plans import PIPEOFFLOAD, offload_case
from tests.support.transformer import Transformer

GIB = 2**30


def plan(**arguments):
    result = plan_layers(**arguments)
    validate(result, **arguments)
    return result


def gis():
    equal = []
    for case in PIPEOFFLOAD:
        if name := {"GIS": "gis", "GIS-H": "gis_half"}.get(case["schedule"]):
            found = plan(**offload_case(case), schedule=name, stages_per_gpu=case["v"])
            equal.append((found.step_time, max(found.peak_memory)) == (case["makespan"], case["peak_no_offload"]))
    print(f"{sum(equal)} of {len(equal)} makespans and peaks are reproduced exactly")
    return all(equal)


def offload():
    """The PO cases at k = 0.5, and at k = 1 where only some chunks are offloaded."""
    ratios = []
    print(f"{'d':>3}{'v':>4}{'k':>5}{'peak':>6}{'published':>11}{'auto':>9}{'ratio':>8}{'seconds':>9}")
    for case in (case for case in PIPEOFFLOAD if case["schedule"] == "PO"):
        for listed in case["offload"]:
            k, peak = listed["k"], listed["peak"]
            if k == 0.5 or (k == 1 and listed["offloaded_stages"] < case["v"]):
                start = time.perf_counter()
                found = plan(**offload_case(case, k), offload="auto", memory_limit=peak).step_time
                ratios.append(found / case["makespan"])
                row = (case["d"], case["v"], k, peak, case["makespan"], found, ratios[-1], time.perf_counter() - start)
                print("{:3}{:4}{:5}{:6}{:11.1f}{:9.1f}{:8.3f}{:9.0f}".format(*row), flush=True)
    print(f"{len(ratios)} cases, from {min(ratios):.3f} to {max(ratios):.3f} (target: at most 1.05)")
    return max(ratios) <= 1.05


def largest(fits):
    low, high = 0, 1
    while fits(high):
        low, high = high, 2 * high
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if fits(middle) else (low, middle)
    return low


def gpipe_table():
    """GPipe's Table 1: 16 GB per device, 12 bytes per parameter, 32 rows of 1024 tokens, a row per micro-batch."""
    with torch.device("meta"):
        model = Transformer(3, 2048, 32, 32_000, fused=False)
    tokens = torch.zeros(32, 1024, dtype=torch.long)
    hardware = replace(Hardware.preset("v100"), memory=16e9, context_memory=0, connection_memory=0)
    options = {"microbatches": 32, "schedule": "1f1b", "hardware": replace(hardware, memory=float("inf"))}
    units = pipecompile.compile(model, 1, example_inputs=(tokens, tokens + 1), optimizer_bytes=4, **options).plan.layers
    per_block = (len(units) - 2) // 3
    block = pipecompile.LayerCost(**_merged(units[1 + per_block : 1 + 2 * per_block]))

    def fitting(gpus, **options):
        def fits(count):
            layers = [units[0], *[block] * count, units[-1]]
            try:
                return len(layers) < gpus or bool(plan_layers(layers, gpus, 32, hardware=hardware, **options))
            except PlanError:
                return False

        return largest(fits)

    print(f"{'devices':>7}{'GPipe':>8}{'gpipe':>8}{'+ recompute':>13}{'+ offload':>11}{'weights alone':>15}")
    enough = []
    for gpus, published in ((1, 13), (8, 103), (128, 1663)):
        savings = ({}, {"recompute": True}, {"recompute": True, "offload": True})
        found = [fitting(gpus, schedule="gpipe", **each) for each in savings]
        bound = (gpus * hardware.memory - units[0].parameter_bytes - units[-1].parameter_bytes) // block.parameter_bytes
        print("{:7}{:8}{:8}{:13}{:11}{:15.0f}".format(gpus, published, *found, bound), flush=True)
        enough.append(found[1] >= published)
    print("Without re-materialization GPipe fits 3 layers on one device.")
    return all(enough)


def _merged(units):
    totals = {name: sum(getattr(unit, name) for unit in units) for name in vars(units[0])}
    return totals | {"output_bytes": units[-1].output_bytes, "working_bytes": max(unit.working_bytes for unit in units)}


def llama():
    """Run it alone: the memory is the whole process's peak."""
    start = time.perf_counter()
    from transformers import AutoModelForCausalLM, LlamaConfig

    config = LlamaConfig(
        **{"vocab_size": 128_256, "hidden_size": 8192, "intermediate_size": 28_672, "num_hidden_layers": 80},
        **{"num_attention_heads": 64, "num_key_value_heads": 8, "max_position_embeddings": 8192},
    )
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    tokens = torch.zeros(64, 4096, dtype=torch.long)
    pipe = pipecompile.compile(model, 16, example_inputs={"input_ids": tokens, "labels": tokens}, hardware="h100")
    seconds, memory = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / GIB
    found = pipe.plan
    print(
        f"{sum(p.numel() for p in model.parameters()) / 1e9:.1f}B parameters: {len(found.stages)} stages, "
        f"{found.microbatches} micro-batches, {found.step_time:.2f} s per step, {max(found.peak_memory) / GIB:.1f} GiB "
        f"on the fullest rank; {sum(map(bool, found.recomputed))} of {len(found.layers)} units recompute and "
        f"{len(found.offloaded_stages)} stages offload.\n"
        f"Planned in {seconds:.0f} s and {memory:.2f} GiB, both measured (targets: 90 s and 3 GiB)."
    )
    return seconds < 90 and memory < 3


if __name__ == "__main__":
    run_parts(__doc__, [llama, gis, offload, gpipe_table], "(simulated)")
