"""Set the planner beside published plans, lower bounds and true optima. All step times are simulated.

    python -m benchmarks.planner [PART ...]

Every plan is checked by tests/support/plan_validator.py. The exit status is 1 if a target is missed. All parts take
about 20 minutes.
"""

import math
import random
import statistics
import time
from contextlib import suppress
from itertools import pairwise, product

import numpy as np

from benchmarks.parts import run_parts
from pipecompile import Hardware, LayerCost, PlanError, plan_layers
from pipecompile.ir.costs import CUDA_CONTEXT_BYTES, NCCL_PEER_BYTES
from pipecompile.planner.constraints import Constraints
from pipecompile.planner.planning import best_plan, microbatch_counts, rough_plan
from pipecompile.planner.problem import Problem
from tests.support.optimum import optimum
from tests.support.plan_validator import validate
from tests.support.published_plans import ADAPTIS, ZERO_BUBBLE, equal_layers, lower_bound, nine_models, worked_case

seconds = []


def plan(**arguments):
    start = time.perf_counter()
    result = plan_layers(**arguments)
    seconds.append(time.perf_counter() - start)
    validate(result, **arguments)
    return result


def one_f_one_b():
    equal = [
        plan(**equal_layers(setting, 1), schedule="1f1b").step_time == setting["schedules"]["1F1B"]["makespan"]
        for setting in ZERO_BUBBLE
    ]
    print(f"{sum(equal)} of {len(equal)} makespans are reproduced exactly")
    return all(equal)


def v_schedules():
    ratios = []
    for setting in ZERO_BUBBLE:
        for name in ("ZB-V", "V-Half"):
            if published := setting["schedules"].get(name):
                limit = published["peak_memory"] * setting["mem_after_F"]
                ratios.append(plan(**equal_layers(setting, 2), memory_limit=limit).step_time / published["makespan"])
                print(f"{setting['name']:28} auto / {name:6} at its peak: {ratios[-1]:.4f}", flush=True)
    print(f"{len(ratios)} settings, from {min(ratios):.4f} to {max(ratios):.4f} (target: at most 1.005)")
    return max(ratios) <= 1.005


def worked():
    case, found = ADAPTIS["worked_case"], plan(**worked_case()).step_time
    print(f"auto {found:.0f}, authors {case['makespan_authors']}, work alone {case['work_per_rank']} (target: 88970)")
    return found <= 88970


def equal_counts(arguments, schedule, chunks):
    """A named schedule on stages of equally many layers, with the head added to the last."""
    layers, count = arguments["layers"], chunks * arguments["gpus"]
    bounds = [round(index * (len(layers) - 1) / count) for index in range(count)] + [len(layers)]
    rows = [list(vars(layer).values()) for layer in layers]
    stages = [LayerCost(*np.sum(rows[start:stop], axis=0).tolist()) for start, stop in pairwise(bounds)]
    return plan(**arguments | {"layers": stages}, schedule=schedule, stages_per_gpu=chunks)


def adaptis_models():
    print(f"{'':24}{'unlimited memory':>31}{'at the peak of 1F1B':>32}")
    print(f"{'model':14}{'/ bound':>9}" + f"{'1F1B':>10}{'interleaved':>13}{'ZB':>9}" * 2)
    table = []
    for name, arguments in nine_models():
        rivals = [equal_counts(arguments, *each) for each in (("1f1b", 1), ("interleaved", 2), ("zero_bubble", 1))]
        free, limited = plan(**arguments), plan(**arguments, memory_limit=max(rivals[0].peak_memory))
        speed_ups = [rival.step_time / ours.step_time for ours in (free, limited) for rival in rivals]
        table.append([free.step_time / lower_bound(**arguments), *speed_ups])
        print_row(name, table[-1])
    means = [statistics.geometric_mean(column) for column in zip(*table, strict=True)]
    print_row("geometric mean", means)
    print("The target is at most 1.06 of the bound. The paper measured 1.34, 1.42 and 1.34 on GPUs.")
    return means[0] <= 1.06


def print_row(name, row):
    print(f"{name:14}{row[0]:9.3f}" + "{:10.2f}{:13.2f}{:9.2f}{:10.2f}{:13.2f}{:9.2f}".format(*row[1:]), flush=True)


def tiny():
    generator, gaps = random.Random(0), []
    for gpus, count, microbatches in [(2, 3, 3), (2, 4, 2), (3, 4, 2), (3, 3, 3)] * 10:
        layers = [LayerCost(*(generator.randint(1, 9) for _ in range(3))) for _ in range(count)]
        latency = generator.choice([0, 1])
        found = plan(layers=layers, gpus=gpus, microbatches=microbatches, hardware=Hardware(link_latency=latency))
        gaps.append(found.step_time / optimum(layers, gpus, microbatches, latency) - 1)
    optimal = sum(math.isclose(gap, 0, abs_tol=1e-9) for gap in gaps)
    print(f"optimal in {optimal} of {len(gaps)}; mean gap {statistics.mean(gaps):.2%}, largest {max(gaps):.2%}")
    return min(gaps) > -1e-9


def large():
    generator = random.Random(0)
    body = [LayerCost(*(generator.uniform(0.5, 1.5) for _ in range(3)), 2, 1, 0.1, 4) for _ in range(499)]
    arguments = {"layers": [*body, LayerCost(6, 6, 6, 8, 4, 0, 16)], "gpus": 64, "microbatches": 256}
    arguments["hardware"] = Hardware(link_latency=0.05, link_bandwidth=10)
    rival, times = plan(**arguments, schedule="1f1b"), []
    for limit in (None, max(rival.peak_memory)):
        found = plan(**arguments, memory_limit=limit)
        times.append(seconds.pop())
        where = "unlimited memory" if limit is None else "at 1F1B's peak"
        speed_up = rival.step_time / found.step_time
        print(f"64 ranks, 256 micro-batches, 500 layers, {where}: {times[-1]:.0f} s, {speed_up:.2f}x balanced 1F1B")
    return max(times) < 100


def llama(layers, width, hidden, tokens, flops, bytes_per_parameter):
    """A table shaped like Llama 3's in bfloat16, with four units a layer and the head in chunks of tokens."""

    def unit(parameters, reads, cheap, writes, attention=0.0):
        """Sizes are in values per token. `cheap` of them are a norm's or an activation function's result."""
        product, size = 2 * parameters * tokens / flops, 2 * tokens
        times = product + attention, product + 2.5 * attention, product
        sizes = (reads + cheap) * size, (cheap + writes) * size, (writes + width * (writes != width)) * size
        cheaply = {"cheap_bytes": cheap * size, "cheap_time": 3 * cheap * size / 2.8e12}
        return LayerCost(*times, *sizes, parameters * bytes_per_parameter, writes * size, **cheaply)

    attention, heads, vocabulary = 2 * tokens**2 * width / flops, width + 2048, 128256 * width
    block = [unit(width * heads, width, width, heads), unit(width**2, heads, width, width, attention)]
    block += [unit(2 * width * hidden, width, width, 2 * hidden), unit(width * hidden, 2 * hidden, hidden, width)]
    embedding = LayerCost(1e-4, 0, 4e-4, 0, 0, 2 * tokens * width, vocabulary * bytes_per_parameter)
    return [embedding, *block * layers, unit(vocabulary, width, width, width)]


def llamas():
    """A name, the ranks, the rows, the hardware, and the table for micro-batches of so many rows."""
    small = {"memory": 23 * 2**30, "host_bandwidth": 12e9, "host_memory": 32 * 2**30, "link_bandwidth": 10e9}
    yield "8B", 8, 64, small, lambda rows: llama(32, 4096, 14336, 2048 * rows, 140e12, 18)
    large = {"memory": 78 * 2**30, "host_bandwidth": 50e9, "host_memory": 200 * 2**30, "link_bandwidth": 300e9}
    large |= {"ranks_per_node": 8, "network_bandwidth": 40e9}
    for ranks in (16, 32, 64):
        state = 6 + 12 * ranks / 64  # the replicas on 64 GPUs share out the optimizer's part
        yield "70B", ranks, 8 * ranks, large, lambda rows, state=state: llama(80, 8192, 28672, 8192 * rows, 6e14, state)


def short_of_memory():
    """`auto` and the rough plan beside the best plain recipe that fits, at the two largest micro-batch counts."""
    print(f"{'':16}{'auto / work':>12}{'seconds':>9}{'rough / auto':>14}{'seconds':>9}{'recipe / auto':>15}")
    is_met, free = True, Constraints(recompute="auto", offload="auto")
    for name, ranks, rows, figures, table in llamas():
        hardware = (Hardware(context_memory=CUDA_CONTEXT_BYTES, connection_memory=NCCL_PEER_BYTES, **figures),) * ranks
        problems = [Problem(tuple(table(rows // count)), hardware, count) for count in microbatch_counts(rows, ranks)]
        start = time.process_time()
        auto, middle = best_plan(problems, free, in_seconds=True), time.process_time()
        rough, end = rough_plan(problems, free), time.process_time()
        validate(auto, auto.layers, ranks, auto.microbatches, hardware)

        recipes = {}
        for schedule, (problem, recompute, offload) in product(
            ("1f1b", "zero_bubble", "zbv", "interleaved"),
            [(-1, True, False), (-1, "auto", False), (-1, "auto", "auto"), (-2, "auto", "auto")],
        ):
            constraints = Constraints(schedule, recompute=recompute, offload=offload)
            with suppress(PlanError):
                recipes[best_plan([problems[problem]], constraints, in_seconds=True).step_time] = schedule
        work = auto.microbatches * sum(layer.time for layer in auto.layers) / ranks
        print(
            f"{name:>3} on {ranks:2} ranks {auto.step_time / work:12.3f}{middle - start:9.1f}"
            f"{rough.step_time / auto.step_time:14.3f}{end - middle:9.1f}"
            f"{min(recipes) / auto.step_time:15.3f} {recipes[min(recipes)]}",
            flush=True,
        )
        is_met &= auto.step_time <= min(recipes) * (1 + 1e-9) and rough.step_time <= 1.1 * auto.step_time
        is_met &= ranks > 32 or middle - start < 30
    print("The targets: no recipe beats auto, the rough plan is within 10%, and auto takes under 30 s on 32 ranks.")
    return is_met


def planning_time():
    print(f"The slowest plan of the parts above, but for `large`, took {max(seconds, default=0):.1f} s (target: 30 s).")
    return max(seconds, default=0) < 30


if __name__ == "__main__":
    parts = [one_f_one_b, v_schedules, worked, adaptis_models, tiny, large, short_of_memory, planning_time]
    run_parts(__doc__, parts, "(simulated)")
