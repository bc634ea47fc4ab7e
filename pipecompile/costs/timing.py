"""Time each distinct operator call on the target device."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch.fx import Node

from pipecompile.costs.benchmark import OperatorBenchmark, SyntheticCall, bytes_needed
from pipecompile.costs.cache import TimingCache
from pipecompile.costs.conditions import as_on_a_rank, busy_neighbours, describe_machine, ranks_at_once
from pipecompile.costs.corrections import Corrections
from pipecompile.costs.devices import NOMINAL
from pipecompile.costs.equal_calls import EqualCalls
from pipecompile.costs.estimates import estimate, estimate_all
from pipecompile.costs.formulas import is_free
from pipecompile.costs.head import workspace
from pipecompile.costs.shrinking import shrunk
from pipecompile.ir.costs import Hardware
from pipecompile.ir.graph import is_eager, operands, result_types
from pipecompile.ir.operators import op_name
from pipecompile.ir.sizes import Sizes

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
REFERENCE_CALLS, LEAST_REFERENCE_SHARE = 3, 0.1
"""This many cached calls are timed again with new ones, to tell how the machine's speed has changed. They tell
nothing unless they are this share of the model: a scalar's sum, which any two models have in common, is all noise."""


@dataclass(frozen=True)
class Timings:
    seconds: dict[Node, float]
    timed: set[Node]
    """The nodes whose time does not come from a formula alone."""


@dataclass(frozen=True)
class _TimedCall:
    """What is timed for a node: its own call, or a smaller one."""

    node: Node
    call: SyntheticCall
    key: str
    """Its name in the cache."""
    estimate: float
    nbytes: int


def time_nodes(
    calls: EqualCalls,
    sizes: Sizes,
    device: torch.device,
    threads: int,
    ranks: int,
    skip: Container[Node],
    span: float,
) -> Timings:
    """Each node's seconds, from about `span` seconds of timing.

    A call that is not timed gets its formula, scaled by how far the formula was off for similar calls.
    """
    nominal, most_bytes = NOMINAL[device.type], _most_bytes(device)
    working = {node: first for node, first in calls.items() if not (is_free(first) or is_eager(node) or node in skip)}
    to_time: dict[Node, _TimedCall] = {}
    for first in dict.fromkeys(working.values()):
        if (call := _call_to_time(first, sizes, nominal, most_bytes)) is not None:
            to_time[first] = call
    measured = _measure(
        [to_time[first] for first in working.values() if first in to_time], device, threads, ranks, span
    )

    timed = {first: call for first, call in to_time.items() if call.key in measured}
    corrections = Corrections()
    for call in {call.key: call for call in timed.values()}.values():
        corrections.add(call.node, measured[call.key], call.estimate)
    factors = {first: corrections.factor(first) for first in set(working.values()) - timed.keys()}

    seconds = estimate_all(calls, sizes, nominal)
    for node, first in working.items():
        if first in timed:
            seconds[node] = measured[timed[first].key] * (seconds[node] / timed[first].estimate)
        else:
            seconds[node] *= factors[first]
    return Timings(seconds, {node for node, first in working.items() if first in timed})


def _call_to_time(node: Node, sizes: Sizes, nominal: Hardware, most_bytes: int) -> _TimedCall | None:
    """The node's own call; or a smaller one, if that is too large. None if neither can be made."""

    def described(node: Node) -> _TimedCall | None:
        call = SyntheticCall.of(node, sizes)
        if call is None:
            return None
        return _TimedCall(node, call, repr(call), estimate(node, sizes, nominal), bytes_needed(node, call, sizes))

    def is_small(smaller: Node) -> bool:
        held = sum(value.nbytes(sizes) for source in (*operands(smaller), smaller) for value in result_types(source))
        held += workspace(smaller, sizes)
        return held <= SHRUNK_SHARE * most_bytes and estimate(smaller, sizes, nominal) <= SHRUNK_SECONDS

    own = described(node)
    if own is None or (own.estimate <= MAX_SECONDS and own.nbytes <= most_bytes):
        return own
    smaller = shrunk(node, sizes, is_small)
    return None if smaller is None or smaller is node else described(smaller)


def _most_bytes(device: torch.device) -> int:
    """Kernels need workspace too, and other processes may have taken most of a GPU."""
    return min(MAX_BYTES, torch.cuda.mem_get_info(device)[0] // 4) if device.type == "cuda" else MAX_BYTES


def _measure(
    calls: Sequence[_TimedCall], device: torch.device, threads: int, ranks: int, span: float
) -> dict[str, float]:
    """Each call's seconds by its key, from the cache or timed now. `calls` has one as often as the model does."""
    busy_ranks = ranks_at_once(device, threads, ranks)
    cache = TimingCache(describe_machine(device, threads, busy_ranks))
    known = cache.read()
    wanted = _worth_timing(calls, span)
    if wanted.keys() <= known.keys():
        return known

    repeats = Counter(call.key for call in calls)
    weights = {key: repeats[key] * call.estimate for key, call in wanted.items()}
    references = sorted(wanted.keys() & known.keys(), key=lambda key: -weights[key])[:REFERENCE_CALLS]
    if sum(weights[key] for key in references) < LEAST_REFERENCE_SHARE * sum(weights.values()):
        references = []

    benchmarks, held = {}, 0
    for key, call in wanted.items():
        if key not in known or key in references:
            held += call.nbytes
            benchmarks[key] = OperatorBenchmark(call.call, device, may_hold=held <= HELD_BYTES)
    span = min(span, SPAN_PASSES * sum(weights[key] for key in benchmarks))
    neighbours = busy_ranks - 1 if span > 10 * ENOUGH_SECONDS else 0
    with as_on_a_rank(device, threads), busy_neighbours(neighbours, threads):
        fresh = _time_calls(benchmarks, span, BUDGET_SECONDS[device.type])

    references = [key for key in references if key in fresh]
    drift = sum(fresh[key] for key in references) / sum(known[key] for key in references) if references else 1.0
    fresh = {key: seconds / drift for key, seconds in fresh.items() if key not in known}
    cache.add(fresh)
    return known | fresh


def _worth_timing(calls: Sequence[_TimedCall], span: float) -> dict[str, _TimedCall]:
    """The distinct calls, shortest first, without the long ones whose operator has a shorter one."""
    wanted, seen = {}, set()
    for call in sorted(calls, key=lambda call: call.estimate):
        if call.estimate <= LONG_CALL * span or op_name(call.node) not in seen:
            wanted[call.key] = call
        seen.add(op_name(call.node))
    return wanted


def _time_calls(benchmarks: Mapping[str, OperatorBenchmark], span: float, budget: float) -> dict[str, float]:
    """Run the benchmarks in rounds for `span` seconds, and longer for those that need it, but at most `budget`."""
    samples: dict[str, list[float]] = {key: [] for key in benchmarks}
    pending, began = dict(benchmarks), time.monotonic()
    while pending:
        for key, benchmark in list(pending.items()):
            times, spent = samples[key], time.monotonic() - began
            is_enough = len(times) >= LEAST_ROUNDS or sum(times[1:]) > ENOUGH_SECONDS
            if spent > budget or (spent > span and is_enough):
                del pending[key]
                continue
            try:
                times.append(benchmark.run())
            except Exception:  # out of memory, or a custom operator's own check: then its formula stands
                del pending[key]
    return {key: _typical(times[1:] or times) for key, times in samples.items() if times}  # the first one sets up


def _typical(times: Sequence[float]) -> float:
    """The lower quartile. What disturbs a machine during these seconds says little about later steps."""
    return sorted(times)[len(times) // 4]
