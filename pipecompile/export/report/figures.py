"""The figures by which people compare plans and clusters. All are simulated, and are for all replicas together."""

from __future__ import annotations

import math
from dataclasses import dataclass

from pipecompile.compiler.executable import Executable


@dataclass(frozen=True)
class Figures:
    gpus: int
    depth: int
    """The ranks of one replica."""
    iteration_time: float
    """The step and the next two."""
    exposed_reduction_time: float
    """Of the replicas' gradients as far as the step does not hide it, and of tied weights."""
    update_time: float
    rows_per_second_per_gpu: float
    tokens_per_second_per_gpu: float | None
    counts_padding: bool
    """Whether padding is computed, and so is among the tokens and the FLOPs."""
    model_flops: float
    """Of one iteration."""
    mfu: float | None
    fullest_rank: int
    """The one with the least headroom. The next two are its."""
    peak_memory: float
    memory_headroom: float | None
    host_memory: float
    """The most that any rank needs for offload."""


def figures_of(executable: Executable) -> Figures:
    replicas, work, training = executable.replicas, executable.staged.strategy.work, executable.staged.training
    assert work is not None
    plan = executable.plan
    reduction = update = 0.0
    if training:
        reduction, update = plan.after_step
        reduction += plan.reduction_time
    time = plan.step_time + reduction + update

    gpus, microbatches = replicas.count * plan.ranks, replicas.working * plan.microbatches
    rate = microbatches / time / gpus if time else 0.0
    flops = work.forward_flops + (work.backward_flops if training else 0.0)
    peaks = [device.peak_flops for device in plan.hardware if device.peak_flops is not None]

    headroom = [device.memory - peak for device, peak in zip(plan.hardware, plan.peak_memory, strict=True)]
    fullest = min(range(plan.ranks), key=lambda rank: (headroom[rank], -plan.peak_memory[rank]))
    return Figures(
        gpus=gpus,
        depth=plan.ranks,
        iteration_time=time,
        exposed_reduction_time=reduction,
        update_time=update,
        rows_per_second_per_gpu=work.rows * rate,
        tokens_per_second_per_gpu=work.tokens and work.tokens * rate,
        counts_padding=work.counts_padding,
        model_flops=flops * microbatches,
        mfu=flops * rate / (sum(peaks) / plan.ranks) if len(peaks) == plan.ranks else None,
        fullest_rank=fullest,
        peak_memory=plan.peak_memory[fullest],
        memory_headroom=headroom[fullest] if math.isfinite(headroom[fullest]) else None,
        host_memory=max(plan.host_memory, default=0),
    )
