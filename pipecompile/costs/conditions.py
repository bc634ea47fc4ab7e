"""The conditions under which a rank runs its operators, recreated for timing them."""

from __future__ import annotations

import os
import platform
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch

from pipecompile.compat.cublas import free_cublas_workspaces
from pipecompile.compat.settings import kernel_settings
from pipecompile.utils.heap import heap_for_step, release_heap


@contextmanager
def as_on_a_rank(device: torch.device, threads: int) -> Iterator[None]:
    """Use a rank's threads and allocator, and leave the script's random numbers and memory as they were."""
    before, gpus = torch.get_num_threads(), [device] if device.type == "cuda" else []
    torch.set_num_threads(threads)
    try:
        with (
            torch.no_grad(),
            torch.autocast(device.type, enabled=False),
            torch.random.fork_rng(gpus),
            heap_for_step(is_frugal=False),
            _freeing_memory_after(device) if gpus else nullcontext(),
        ):
            yield
    finally:
        torch.set_num_threads(before)
        release_heap()


@contextmanager
def _freeing_memory_after(gpu: torch.device) -> Iterator[None]:
    """A worker is about to need that GPU's memory."""
    # The script's own CUDA graphs, on any GPU, would point into cuBLAS's workspaces.
    was_unused = not any(torch.cuda.memory_allocated(index) for index in range(torch.cuda.device_count()))
    try:
        with torch.cuda.device(gpu):
            yield
    finally:
        if was_unused:
            free_cublas_workspaces()
        torch.cuda.empty_cache()


@contextmanager
def busy_neighbours(count: int, threads: int) -> Iterator[None]:
    """Keep the other CPU ranks' cores busy, since they share the caches, the memory and the power."""
    done = threading.Event()

    def work() -> None:
        torch.set_num_threads(threads)
        weights, rows = torch.ones(8, 1024, 1024), torch.ones(256, 1024)
        while not done.is_set():
            torch.matmul(rows, weights)

    workers = [threading.Thread(target=work, daemon=True) for _ in range(count)]
    for worker in workers:
        worker.start()
    try:
        yield
    finally:
        done.set()
        for worker in workers:
            worker.join()


def ranks_at_once(device: torch.device, threads: int, ranks: int) -> int:
    """How many ranks compute side by side on this device."""
    return min(ranks, usable_cores() // threads) if device.type == "cpu" else 1


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def describe_machine(device: torch.device, threads: int, busy_ranks: int) -> str:
    """All that a timing depends on, beside the call."""
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else torch.backends.cpu.get_cpu_capability()
    return f"{platform.node()} {name} {threads}x{busy_ranks} {torch.__version__} {kernel_settings()}"
