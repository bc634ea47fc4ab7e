"""What follows a step in a whole iteration: the replicas' gradient reduction, the update, and the all-gather.

compute   ... B W B W W |        | update |
network         reduce-scatter   |        | all-gather
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from pipecompile.ir.costs import Hardware, LayerCost


class LastGradients(NamedTuple):
    """The last task that adds to a stage's gradients. They become final one after another while it runs."""

    rank: int
    layers: Sequence[LayerCost]
    start: float
    end: float


class AfterStep(NamedTuple):
    reduction: float
    """The part of the replicas' reduction that the step does not hide."""
    update: float
    """The optimizer's step and the all-gather of the new weights, on the rank where they take longest."""


def after_step(
    stages: Sequence[LastGradients], step_time: float, hardware: Sequence[Hardware], replicas: int
) -> AfterStep:
    """Each rank reduces one stage at a time. The update waits for all of them, since clipping needs every norm."""
    depth = len(hardware)
    reduced, updated = [0.0] * depth, [0.0] * depth
    for rank, layers, start, end in sorted(stages, key=lambda stage: stage.end):
        device = hardware[rank]
        reducing = collective_time(sum(layer.gradient_bytes for layer in layers), device, depth, replicas)
        reduced[rank] = max(max(reduced[rank], start) + reducing, end)
        updated[rank] += sum(layer.update_time for layer in layers) / replicas / device.speed
        updated[rank] += collective_time(sum(layer.trained_bytes for layer in layers), device, depth, replicas)
    return AfterStep(max(max(reduced) - step_time, 0.0), max(updated))


def collective_time(size: float, device: Hardware, depth: int, replicas: int) -> float:
    """Of a reduce-scatter or an all-gather round a ring of one rank from each replica.

    A pipeline takes neighbouring ranks, so the deeper it is, the fewer of the ring's ranks share a machine. Between
    machines the ring can use the network link of each of those. A rank has at most one link to each other rank.
    """
    if replicas == 1 or not size:
        return 0.0
    on_machine = replicas if device.ranks_per_node is None else min(max(device.ranks_per_node // depth, 1), replicas)
    latency, bandwidth = device.link_latency, math.inf
    if on_machine > 1:
        bandwidth = min(device.collective_bandwidth or device.link_bandwidth, (replicas - 1) * device.link_bandwidth)
    if on_machine < replicas:
        bandwidth = min(bandwidth, on_machine * (device.network_bandwidth or device.link_bandwidth))
        latency = latency if device.network_latency is None else device.network_latency
    return (replicas - 1) * (latency + size / replicas / bandwidth)
