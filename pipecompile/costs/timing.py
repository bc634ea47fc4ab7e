"""Time each distinct operator call on the target device, under the conditions of a step."""

from __future__ import annotations

import os
import platform
import threading
import time
from collections import Counter
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import torch
from torch.fx import Node

from pipecompile.compat.settings import kernel_settings
from pipecompile.costs.cache import TimingCache
from pipecompile.costs.corrections import Corrections
from pipecompile.costs.devices import NOMINAL
from pipecompile.costs.estimates import estimate
from pipecompile.costs.formulas import is_free
from pipecompile.costs.rehearsal import Call, Rehearsal, bytes_needed
from pipecompile.costs.shrinking import shrunk
from pipecompile.ir.costs import Hardware
from pipecompile.ir.graph import is_eager, operands, result_types
from pipecompile.ir.operators import op_name
from pipecompile.ir.sizes import Sizes
from pipecompile.utils.heap import heap_for_step, release_heap

MAX_SECONDS = 1.0
MAX_BYTES = 2**30
"""A call that is expected to take more time or memory is not timed at its own size."""
SHRUNK_SECONDS, SHRUNK_SHARE = 0.01, 0.25
"""A smaller call takes its place, of at most this time and this share of the memory."""
BUDGET_SECONDS = {"cpu": 4.0, "cuda": 10.0}
"""A call that is met after this is not timed."""
HELD_BYTES = 2**28
"""Of operands that are kept between rounds. A larger one does not fit in a cache anyway."""
LEAST_ROUNDS, ENOUGH_SECONDS = 4, 0.02
"""Every call is timed once in each round, so a machine's drift touches them all alike. When the span is over, only
calls that have had fewer rounds and less time than this go on."""
LONG_CALL = 0.1
"""A call that would take more than this share of the span is not timed, if a shorter call of its operator is."""
SPAN_PASSES = 4
"""The span is no longer than this many micro-batches would take."""
ANCHORS, LEAST_ANCHORED = 3, 0.1
"""This many known calls are timed again with new ones, to tell how the machine's speed has changed since. They tell
nothing unless they are this share of the model: a scalar's sum, which any two models have in common, is all noise."""


@dataclass(frozen=True)
class Timings:
    seconds: dict[Node, float]
    timed: set[Node]
    """The nodes whose time does not come from a formula alone."""


@dataclass(frozen=True)
class _Trial:
    """What is timed for a node: its own call, or a smaller one."""

    node: Node
    call: Call
    key: str
    estimate: float
    nbytes: int


def time_nodes(
    nodes: Sequence[Node],
    sizes: Sizes,
    device: torch.device,
    threads: int,
    ranks: int,
    skip: Container[Node],
    span: float,
) -> Timings:
    """A call that is not timed gets its formula, scaled by how far the formula was off for similar calls."""
    nominal, most_bytes = NOMINAL[device.type], _most_bytes(device)
    working = [node for node in nodes if not (is_free(node) or is_eager(node) or node in skip)]
    estimates: dict[Node, float] = {}
    trials: dict[Node, _Trial] = {}
    by_call: dict[str, tuple[float, _Trial | None]] = {}
    for node in working:
        if (call := Call.of(node, sizes)) is None:
            continue
        if (key := repr(call)) not in by_call:
            by_call[key] = estimate(node, sizes, nominal), _trial(node, call, sizes, nominal, most_bytes)
        estimates[node], trial = by_call[key]
        if trial is not None:
            trials[node] = trial

    measured = _measure(list(trials.values()), device, threads, ranks, span)
    corrections = Corrections()
    for trial in {trial.key: trial for trial in trials.values() if trial.key in measured}.values():
        corrections.add(trial.node, measured[trial.key], trial.estimate)

    seconds = {node: estimates.get(node) or estimate(node, sizes, nominal) for node in nodes}
    timed = {node for node, trial in trials.items() if trial.key in measured}
    for node in working:
        if node in timed:
            seconds[node] = measured[trials[node].key] * (seconds[node] / trials[node].estimate)
        else:
            seconds[node] *= corrections.factor(node)
    return Timings(seconds, timed)


def _trial(node: Node, call: Call, sizes: Sizes, nominal: Hardware, most_bytes: int) -> _Trial | None:
    """The call itself, or else a smaller one."""
    seconds, size = estimate(node, sizes, nominal), bytes_needed(node, call, sizes)
    if seconds <= MAX_SECONDS and size <= most_bytes:
        return _Trial(node, call, repr(call), seconds, size)

    def fits(smaller: Node) -> bool:
        held = sum(value.nbytes(sizes) for source in (*operands(smaller), smaller) for value in result_types(source))
        return held <= SHRUNK_SHARE * most_bytes and estimate(smaller, sizes, nominal) <= SHRUNK_SECONDS

    smaller = shrunk(node, sizes, fits)
    if smaller is None or smaller is node or (small_call := Call.of(smaller, sizes)) is None:
        return None
    seconds, size = estimate(smaller, sizes, nominal), bytes_needed(smaller, small_call, sizes)
    return _Trial(smaller, small_call, repr(small_call), seconds, size)


def _most_bytes(device: torch.device) -> int:
    """Kernels need workspace too, and other processes may have taken most of a GPU."""
    return min(MAX_BYTES, torch.cuda.mem_get_info(device)[0] // 4) if device.type == "cuda" else MAX_BYTES


def _measure(trials: Sequence[_Trial], device: torch.device, threads: int, ranks: int, span: float) -> dict[str, float]:
    """Each call's seconds by its key, from the cache or timed now. `trials` has a call as often as the model does."""
    busy = min(ranks, _cores() // threads) if device.type == "cpu" else 1
    cache = TimingCache(_describe_machine(device, threads, busy))
    known = cache.read()
    wanted = _worth_timing(trials, span)
    if wanted.keys() <= known.keys():
        return known

    repeats = Counter(trial.key for trial in trials)
    weights = {key: repeats[key] * trial.estimate for key, trial in wanted.items()}
    anchors = sorted(wanted.keys() & known.keys(), key=lambda key: -weights[key])[:ANCHORS]
    if sum(weights[key] for key in anchors) < LEAST_ANCHORED * sum(weights.values()):
        anchors = []
    rehearsals, held = {}, 0
    for key, trial in wanted.items():
        if key not in known or key in anchors:
            held += trial.nbytes
            rehearsals[key] = Rehearsal(trial.call, device, may_hold=held <= HELD_BYTES)
    span = min(span, SPAN_PASSES * sum(weights[key] for key in rehearsals))
    with _as_on_a_rank(device, threads), _neighbours((busy - 1) * (span > 10 * ENOUGH_SECONDS), threads):
        fresh = _time_calls(rehearsals, span, BUDGET_SECONDS[device.type])

    anchors = [key for key in anchors if key in fresh]
    drift = sum(fresh[key] for key in anchors) / sum(known[key] for key in anchors) if anchors else 1.0
    fresh = {key: seconds / drift for key, seconds in fresh.items() if key not in known}
    cache.add(fresh)
    return known | fresh


def _worth_timing(trials: Sequence[_Trial], span: float) -> dict[str, _Trial]:
    """The distinct ones, shortest first."""
    wanted, seen = {}, set()
    for trial in sorted(trials, key=lambda trial: trial.estimate):
        if trial.estimate <= LONG_CALL * span or op_name(trial.node) not in seen:
            wanted[trial.key] = trial
        seen.add(op_name(trial.node))
    return wanted


def _time_calls(rehearsals: Mapping[str, Rehearsal], span: float, budget: float) -> dict[str, float]:
    samples: dict[str, list[float]] = {key: [] for key in rehearsals}
    pending, began = dict(rehearsals), time.monotonic()
    while pending:
        for key, rehearsal in list(pending.items()):
            times, spent = samples[key], time.monotonic() - began
            is_enough = len(times) >= LEAST_ROUNDS or sum(times[1:]) > ENOUGH_SECONDS
            if spent > budget or (spent > span and is_enough):
                del pending[key]
                continue
            try:
                times.append(rehearsal.run())
            except Exception:  # out of memory, or a custom operator's own check: then its formula stands
                del pending[key]
    return {key: _typical(times[1:] or times) for key, times in samples.items() if times}  # the first one sets up


def _typical(times: Sequence[float]) -> float:
    """The lower quartile. What disturbs a machine during these seconds says little about later steps."""
    return sorted(times)[len(times) // 4]


@contextmanager
def _as_on_a_rank(device: torch.device, threads: int) -> Iterator[None]:
    before, gpus = torch.get_num_threads(), [device] if device.type == "cuda" else []
    torch.set_num_threads(threads)
    try:
        with (
            torch.no_grad(),
            torch.autocast(device.type, enabled=False),
            torch.random.fork_rng(gpus),
            heap_for_step(is_frugal=False),
            _giving_back(device) if gpus else nullcontext(),
        ):
            yield
    finally:
        torch.set_num_threads(before)
        release_heap()


@contextmanager
def _giving_back(gpu: torch.device) -> Iterator[None]:
    """A worker is about to need that GPU's memory."""
    # The script's own CUDA graphs, on any GPU, would point into cuBLAS's workspaces.
    was_unused = not any(torch.cuda.memory_allocated(index) for index in range(torch.cuda.device_count()))
    try:
        with torch.cuda.device(gpu):
            yield
    finally:
        if was_unused:
            torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()


@contextmanager
def _neighbours(count: int, threads: int) -> Iterator[None]:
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


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _describe_machine(device: torch.device, threads: int, busy: int) -> str:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else torch.backends.cpu.get_cpu_capability()
    return f"{platform.node()} {name} {threads}x{busy} {torch.__version__} {kernel_settings()}"
