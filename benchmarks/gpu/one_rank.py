"""What the parts with one rank share: making this process that rank, and reading its clock and its memory."""

import gc
import os
import time

import torch

from tests.support.jobs import free_port

GIB = 2**30
PEAK_TOLERANCE = 0.03


def become_the_rank():
    """Set what torchrun would, so that the rank's kernels and memory are this process's own."""
    os.environ.update(RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()))


def clock(device):
    if device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def release_memory(device):
    """Whatever the last contender has left."""
    gc.collect()
    if device == "cuda":
        torch.cuda.empty_cache()


def reset_peak(device):
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()


def memory_figures(device):
    """The peaks since `reset_peak`. What is outside the allocator includes other processes' use of the GPU."""
    if device != "cuda":
        return {}
    free, total = torch.cuda.mem_get_info()
    return {
        "peak_gib": torch.cuda.max_memory_allocated() / GIB,
        "allocator_gib": torch.cuda.max_memory_reserved() / GIB,
        "outside_allocator_gib": (total - free - torch.cuda.memory_reserved()) / GIB,
    }


def planned_figures(plan):
    return {
        "planned_peak_gib": (plan.peak_memory[0] - plan.reserved_memory[0]) / GIB,
        "planned_outside_gib": plan.reserved_memory[0] / GIB,
    }


def check_peak(results, name, peak, planned):
    ratio = peak / planned
    error = f"the peak is not within {PEAK_TOLERANCE:.0%} of the plan's"
    results.check(f"{name}, peak against the plan", abs(ratio - 1) <= PEAK_TOLERANCE, error, ratio=ratio)
