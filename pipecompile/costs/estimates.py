"""From work to seconds, by a device's rates. docs/costs.md explains the model."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence

from torch.fx import Node

from pipecompile.costs.devices import NOMINAL
from pipecompile.costs.equal_calls import EqualCalls
from pipecompile.costs.work import AttentionShape, Work, work_of
from pipecompile.ir.costs import Hardware
from pipecompile.ir.graph import info
from pipecompile.ir.sizes import Sizes

CALL_SECONDS = 5e-6
"""To call an operator from Python. A view takes half of it."""

HEAD_FEATURES, HEAD_STEP, SOFTMAX_FEATURES = 128, 32, 16
"""`attention_flops` is for heads of the first size. Kernels round a head up to a multiple of the second, and the
softmax costs as much as the third. So heads of 64 reach 90% of the rate, as FlashAttention-2's benchmarks show."""
BACKWARD_SLOWDOWN = 1.1
"""Of attention, per FLOP, since the queries' gradient is added up in the device's memory."""


def device_seconds(work: Work, hardware: Hardware) -> float:
    """Arithmetic and memory traffic overlap, so mostly the slower counts. A rate not given is a typical GPU's."""
    bandwidth = byte_rate(hardware)
    shorter, longer = sorted((work.flops / _flop_rate(work, hardware), work.traffic / bandwidth))
    overlapped = longer + hardware.exposed_share * shorter
    return work.launches * hardware.kernel_latency + overlapped + work.serial_traffic / bandwidth


def host_seconds(work: Work, hardware: Hardware) -> float:
    if not work.launches:
        return CALL_SECONDS / 2
    if hardware.launch_time is None:
        return min(work.launches, 1) * CALL_SECONDS
    return work.launches * hardware.launch_time


def seconds_in_turn(calls: Sequence[Work], hardware: Hardware) -> list[float]:
    """Of calls that follow each other. A GPU runs behind the host, which delays it only if it is the slower in all."""
    on_device = [device_seconds(work, hardware) for work in calls]
    on_host = [host_seconds(work, hardware) for work in calls]
    waiting = max(1 - sum(on_device) / sum(on_host), 0.0) if hardware.is_gpu else 1.0
    return [device + waiting * host for device, host in zip(on_device, on_host, strict=True)]


def estimate_layers(work: Mapping[Node, Work], layers: Mapping[Node, str], hardware: Hardware) -> dict[Node, float]:
    """The host's lead is counted within each layer and pass, because a task may be no more than that."""
    passes: dict[Hashable, list[Node]] = defaultdict(list)
    for node in work:
        passes[layers[node], info(node).phase.is_backward].append(node)
    seconds = dict.fromkeys(work, 0.0)
    known: dict[tuple[Work, ...], list[float]] = {}
    for nodes in passes.values():
        calls = tuple(work[node] for node in nodes)
        if calls not in known:
            known[calls] = seconds_in_turn(calls, hardware)
        seconds.update(zip(nodes, known[calls], strict=True))
    return seconds


def estimate(node: Node, sizes: Sizes, hardware: Hardware) -> float:
    """Of one call by itself."""
    return seconds_in_turn([work_of(node, sizes)], hardware)[0]


def estimate_all(calls: EqualCalls, sizes: Sizes, hardware: Hardware) -> dict[Node, float]:
    seconds = {first: estimate(first, sizes, hardware) for first in set(calls.values())}
    return {node: seconds[first] for node, first in calls.items()}


def byte_rate(hardware: Hardware) -> float:
    rate = hardware.memory_bandwidth or NOMINAL["cuda"].memory_bandwidth
    assert rate is not None
    return rate


def _flop_rate(work: Work, hardware: Hardware) -> float:
    typical = NOMINAL["cuda"]
    if not work.is_half:
        rate = hardware.float32_flops or hardware.flops or typical.float32_flops
    elif work.attention and hardware.attention_flops:
        rate = hardware.attention_flops * _attention_efficiency(work.attention, hardware)
    else:
        rate = hardware.flops or hardware.float32_flops or typical.flops
    assert rate is not None
    return rate


def _attention_efficiency(attention: AttentionShape, hardware: Hardware) -> float:
    padded = HEAD_STEP * math.ceil(attention.features / HEAD_STEP)
    by_head = attention.features / (padded + SOFTMAX_FEATURES) * (1 + SOFTMAX_FEATURES / HEAD_FEATURES)
    by_length = attention.keys / (attention.keys + hardware.attention_ramp)
    return min(by_head, 1.0) * by_length / (BACKWARD_SLOWDOWN if attention.is_backward else 1.0)
