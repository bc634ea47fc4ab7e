"""Time each distinct operator call on the target device, under the conditions of a step."""

from __future__ import annotations

import os
import platform
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch.fx import Node

from pipecompile.costs.cache import TimingCache
from pipecompile.costs.devices import NOMINAL
from pipecompile.costs.estimates import estimate_all
from pipecompile.costs.formulas import is_free, traffic
from pipecompile.costs.rehearsal import Call, Rehearsal
from pipecompile.ir.graph import is_eager, operands, tensor_type
from pipecompile.ir.operators import op_name
from pipecompile.ir.sizes import Sizes, concrete
from pipecompile.runtime.heap import heap_for_step, release_heap

MAX_SECONDS = 1.0
MAX_BYTES = 2**30
BUDGET_SECONDS = {"cpu": 4.0, "cuda": 10.0}
"""An operator expected to take more time or memory than the first two, or met after the budget, is not timed."""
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


def time_nodes(
    nodes: Sequence[Node],
    sizes: Sizes,
    device: torch.device,
    threads: int,
    ranks: int,
    skip: Container[Node],
    span: float,
) -> Timings:
    """An operator that cannot be timed gets its formula, scaled by how far the formula was off for its kind."""
    calls = {node: Call.of(node, sizes) for node in nodes if not (is_free(node) or is_eager(node) or node in skip)}
    keys = {node: repr(call) for node, call in calls.items()}
    distinct = {key: node for node, key in keys.items()}
    seconds = estimate_all(
        [*distinct.values(), *(node for node in nodes if node not in calls)], sizes, NOMINAL[device.type]
    )
    estimates = {key: seconds[node] for key, node in distinct.items()}

    busy = min(ranks, _cores() // threads) if device.type == "cpu" else 1
    cache = TimingCache(_describe_machine(device, threads, busy))
    known = cache.read()
    needs = {key: _operand_bytes(distinct[key], sizes) for key in sorted(distinct, key=estimates.__getitem__)}
    # An operator without a result is an assertion, which made-up operands may fail.
    needs = {key: size for key, size in needs.items() if calls[distinct[key]].target._schema.returns}
    needs = {key: size for key, size in needs.items() if estimates[key] <= MAX_SECONDS and size <= MAX_BYTES}
    quickest = {op_name(distinct[key]): key for key in reversed(needs)}.values()
    needs = {key: size for key, size in needs.items() if estimates[key] <= LONG_CALL * span or key in quickest}
    if needs.keys() - known.keys():
        repeats = Counter(keys.values())
        weights = {key: repeats[key] * estimates[key] for key in needs}
        anchors = sorted(needs.keys() & known.keys(), key=lambda key: -weights[key])[:ANCHORS]
        if sum(map(weights.__getitem__, anchors)) < LEAST_ANCHORED * sum(weights.values()):
            anchors = []
        needs = {key: size for key, size in needs.items() if key not in known or key in anchors}
        rehearsals = {
            key: Rehearsal(calls[distinct[key]], device, may_hold=total <= HELD_BYTES)
            for key, total in zip(needs, accumulate(needs.values()), strict=True)
        }
        span = min(span, SPAN_PASSES * sum(map(weights.__getitem__, needs)))
        with _as_on_a_rank(device, threads), _neighbours((busy - 1) * (span > 10 * ENOUGH_SECONDS), threads):
            fresh = _time_calls(rehearsals, span, BUDGET_SECONDS[device.type])
        anchors = [key for key in anchors if key in fresh]
        drift = sum(map(fresh.__getitem__, anchors)) / sum(map(known.__getitem__, anchors)) if anchors else 1.0
        cache.add(fresh := {key: each / drift for key, each in fresh.items() if key not in known})
        known |= fresh

    by_name: dict[str, list[str]] = defaultdict(list)
    for key in distinct.keys() & known.keys():
        by_name[op_name(distinct[key])].append(key)
    error = {
        name: sum(map(known.__getitem__, ks)) / sum(map(estimates.__getitem__, ks)) for name, ks in by_name.items()
    }
    for node, key in keys.items():
        seconds[node] = known.get(key) or estimates[key] * error.get(op_name(node), 1.0)
    return Timings({node: seconds[node] for node in nodes}, {node for node, key in keys.items() if key in known})


def _operand_bytes(node: Node, sizes: Sizes) -> int:
    return max(concrete(traffic(node), sizes), sum(tensor_type(operand).nbytes(sizes) for operand in operands(node)))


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
            except (RuntimeError, IndexError, ValueError):  # then its formula stands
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
        ):
            yield
    finally:
        torch.set_num_threads(before)
        release_heap()
        if gpus:
            torch.cuda.empty_cache()  # a worker is about to need that GPU's memory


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
    return f"{platform.node()} {name} {threads}x{busy} {torch.__version__} {torch.get_float32_matmul_precision()}"
