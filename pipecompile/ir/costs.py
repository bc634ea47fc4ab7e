"""What the planner is told: the cost of each layer, and the machine. Times are in any one unit."""

from __future__ import annotations

import math
import numbers
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from itertools import groupby
from typing import Any

from pipecompile.ir.gpu_presets import ALIASES, LAUNCH_SECONDS, PRESETS

MAX_NUMBER = 1e30
CUDA_CONTEXT_BYTES, NCCL_PEER_BYTES = 800 * 2**20, 448 * 2**20
"""docs/memory.md has their sources."""


@dataclass(frozen=True)
class LayerCost:
    """What one layer, or a run of them, costs per micro-batch."""

    forward: float
    backward_input: float = 0.0
    backward_weight: float = 0.0
    saved_bytes: float = 0
    """Held from F to B."""
    kept_bytes: float = 0
    """Held from B to W."""
    output_bytes: float = 0
    """What crosses a cut after this layer, each way."""
    parameter_bytes: float = 0
    """All that the layer holds throughout: weights, gradients and optimizer state."""
    working_bytes: float = 0
    """Temporaries, held only while the layer runs."""
    cheap_bytes: float = 0
    """The part of `saved_bytes` that cheap operators can make again from the rest, such as a norm's result."""
    cheap_time: float = 0.0
    """What that takes."""
    state_bytes: float = 0
    """The part of `parameter_bytes` that the replicas share out: optimizer state and master weights."""
    gradient_bytes: float = 0
    """What the replicas reduce once per iteration."""
    trained_bytes: float = 0
    """The weights that they gather after the update."""
    update_time: float = 0.0
    """The optimizer's, once per iteration. The replicas share it out."""

    def __post_init__(self) -> None:
        for field in fields(self):
            _check_number(self, field.name)
        if self.cheap_bytes > self.saved_bytes:
            raise ValueError("LayerCost.cheap_bytes is a part of saved_bytes, so it cannot be more")
        if self.state_bytes > self.parameter_bytes:
            raise ValueError("LayerCost.state_bytes is a part of parameter_bytes, so it cannot be more")

    @property
    def time(self) -> float:
        return self.forward + self.backward_input + self.backward_weight

    @property
    def has_sizes(self) -> bool:
        return any(getattr(self, field.name) for field in fields(self) if field.name.endswith("_bytes"))


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """One rank's device and links. By default nothing costs anything and nothing is limited."""

    link_latency: float = 0.0
    """Delays a message without occupying the link. Between two ranks the worse of their figures counts."""
    link_bandwidth: float = math.inf
    """Bytes per unit of time, in each direction between each pair of ranks."""
    link_load: float = 0.0
    """The share of a message's time on the link for which each end cannot compute."""
    jitter: float = 0.0
    """How far the rank may fall behind, as a share of its work on one micro-batch. Its messages are planned so late."""
    ranks_per_node: int | None = None
    """This many neighbours share a machine. By default all do."""
    network_latency: float | None = None
    """This and the next take the place of the link's figures between machines. By default they are the same."""
    network_bandwidth: float | None = None
    collective_bandwidth: float | None = None
    """The bus bandwidth of a collective within a machine. By default the link's."""
    host_bandwidth: float = math.inf
    """Between the device and the host's memory, one transfer at a time."""
    host_load: float = 0.0
    """The share of such a transfer's time for which the rank cannot compute."""
    host_memory: float = math.inf
    """This rank's part of the host's memory, which offloaded activations may fill."""
    ranks_per_switch: int = 1
    """This many neighbours share a path to the host, which carries one transfer each way."""
    memory: float = math.inf
    context_memory: float = 0
    """The part of `memory` that the process takes without any tensor: the CUDA context and the libraries' kernels."""
    connection_memory: float = 0
    """What it takes for each rank that this one talks to: NCCL's buffers."""
    speed: float = 1.0
    """Layers' times are divided by it."""
    task_overhead: float = 0.0
    """Added to every task."""
    message_overhead: float = 0.0
    """Added to a task for each message that it sends to another rank or receives from one."""
    flops: float | None = None
    """Per second, on 16-bit floats. This and the next two turn an operator's formulas into a time."""
    float32_flops: float | None = None
    memory_bandwidth: float | None = None
    peak_flops: float | None = None
    """The data sheet's dense 16-bit rate. Only the report's MFU uses it."""
    attention_flops: float | None = None
    """Of fused attention on 16-bit floats, forward, for endless rows and heads of 128. By default `flops`, for all."""
    attention_ramp: float = 0
    """With it: the number of keys for each query at which attention reaches half of that rate."""
    exposed_share: float = 0.0
    """Of the shorter of a kernel's arithmetic and its memory traffic, the part that the longer does not hide."""
    kernel_latency: float = 0.0
    """What every kernel takes on the device beside those two, while it fills and drains."""
    launch_time: float | None = None
    """The host's time to launch a kernel, during which the device works on. By default the two take turns."""

    def __post_init__(self) -> None:
        for name in ("link_latency", "task_overhead", "message_overhead", "host_load", "link_load", "jitter"):
            _check_number(self, name)
        for name in ("context_memory", "connection_memory", "attention_ramp", "exposed_share", "kernel_latency"):
            _check_number(self, name)
        for name in ("link_bandwidth", "host_bandwidth", "host_memory", "memory"):
            _check_number(self, name, positive=True, finite=False)
        _check_number(self, "speed", positive=True)
        _check_count(self, "ranks_per_switch")

        # The rest may be None.
        if self.ranks_per_node is not None:
            _check_count(self, "ranks_per_node")
        if self.network_latency is not None:
            _check_number(self, "network_latency")
        rates = ("flops", "float32_flops", "peak_flops", "attention_flops")
        for name in (*rates, "memory_bandwidth", "network_bandwidth", "collective_bandwidth", "launch_time"):
            if getattr(self, name) is not None:
                _check_number(self, name, positive=True)

    @property
    def is_gpu(self) -> bool:
        """Whether it is known to be one, because the host launches its kernels."""
        return self.launch_time is not None

    def reserved(self, peers: int) -> float:
        """The memory that is not left for tensors."""
        return self.context_memory + peers * self.connection_memory

    @classmethod
    def preset(cls, name: str) -> Hardware:
        """A GPU in a machine of eight, in seconds and bytes. `gpu_presets.py` lists them."""
        key = ALIASES.get(name.lower(), name.lower()) if isinstance(name, str) else None
        if key not in PRESETS:
            raise ValueError(f"hardware={name!r} is not a preset; use one of {', '.join(PRESETS)}, or a Hardware")
        gpu = PRESETS[key]
        return cls(
            link_latency=1e-5,
            link_bandwidth=gpu.link * 1e9,
            ranks_per_node=8,
            network_latency=3e-5,
            network_bandwidth=gpu.network * 1e9,
            collective_bandwidth=gpu.collective * 1e9,
            host_bandwidth=gpu.host * 1e9,
            host_memory=gpu.host_gibibytes * 2**30,
            ranks_per_switch=gpu.gpus_per_switch,
            memory=int(gpu.gibibytes * 2**30),
            context_memory=CUDA_CONTEXT_BYTES,
            connection_memory=NCCL_PEER_BYTES,
            task_overhead=5e-5,
            message_overhead=3e-5,
            flops=gpu.products * 1e12,
            float32_flops=gpu.float32 * 1e12,
            memory_bandwidth=gpu.memory * 1e9,
            peak_flops=gpu.peak * 1e12,
            attention_flops=gpu.attention * 1e12,
            attention_ramp=gpu.ramp,
            exposed_share=gpu.exposed,
            kernel_latency=gpu.latency / 1e6,
            launch_time=LAUNCH_SECONDS,
        )


@dataclass(frozen=True)
class Tie:
    """A weight that several layers use. It is part of the first one's `parameter_bytes`."""

    layers: tuple[int, ...]
    size: float
    """The mean of the weight's bytes and its gradient's. Each further rank that uses it holds both."""


def nodes_of(hardware: Sequence[Hardware]) -> list[int]:
    """For each rank, the first of those on its machine. That one's figure says how many there are."""
    firsts: list[int] = []
    while len(firsts) < len(hardware):
        first, left = len(firsts), len(hardware) - len(firsts)
        firsts += [first] * min(hardware[first].ranks_per_node or left, left)
    return firsts


def on_nodes(hardware: Sequence[Hardware], nodes: Sequence[object]) -> tuple[Hardware, ...]:
    """The hardware with the real machines' `ranks_per_node`.

    `nodes` names the machine of each rank of each replica. A link counts as far if it is so in any replica.
    """
    ranks = len(hardware)
    machines_by_rank = [nodes[rank::ranks] for rank in range(ranks)]
    smallest = max(min(Counter(nodes).values()), ranks)  # if a pipeline fits, its replicas may still cross machines
    counts: list[int] = []
    for _, neighbours in groupby(machines_by_rank):
        count = len(list(neighbours))
        counts += [smallest if count == ranks else count] * count
    return tuple(replace(device, ranks_per_node=count) for device, count in zip(hardware, counts, strict=True))


def _check_count(hardware: Hardware, name: str) -> None:
    _check_number(hardware, name, positive=True)
    if not isinstance(getattr(hardware, name), int):
        raise TypeError(f"Hardware.{name} must be a whole number, not {getattr(hardware, name)!r}")


def _check_number(owner: Any, name: str, positive: bool = False, finite: bool = True) -> None:
    """Raise unless the field is a number in range, and make it a plain int or float."""
    value, place = getattr(owner, name), f"{type(owner).__name__}.{name}"
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{place} must be a number, not {value!r}")
    number = float(value)
    least, most = 1 / MAX_NUMBER if positive else 0, MAX_NUMBER if finite else math.inf
    if not least <= number <= most:
        low = "above 0" if positive else "at least 0"
        high = f" and at most {MAX_NUMBER:g}" if finite else ""
        raise ValueError(f"{place} must be {low}{high}, not {value}")
    object.__setattr__(owner, name, int(value) if isinstance(value, numbers.Integral) else number)
