"""Set the planner beside published plans, lower bounds and true optima. All step times are simulated.

    python -m benchmarks.planner [PART ...]

Every plan is checked by tests/support/plan_validator.py. The exit status is 1 if a target is missed. All parts take
about 15 minutes.
"""

import math
import random
import statistics
import time
from itertools import pairwise

import numpy as np

from benchmarks.parts import run_parts
from pipecompile import Hardware, LayerCost, plan_layers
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


def planning_time():
    print(f"The slowest plan of the parts above, but for `large`, took {max(seconds, default=0):.1f} s (target: 30 s).")
    return max(seconds, default=0) < 30


if __name__ == "__main__":
    run_parts(__doc__, [one_f_one_b, v_schedules, worked, adaptis_models, tiny, large, planning_time], "(simulated)")
