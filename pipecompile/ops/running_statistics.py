"""Batch norm's running averages after a step, computed from the statistics of its micro-batches.

`means` and `invstds` have one entry for each row of the batch: the statistics of the micro-batch that held the row.
"""

from __future__ import annotations

from torch import Tensor
from torch.fx import Node


def pooled_mean(running: Tensor, means: Tensor, momentum: float) -> Tensor:
    return running.double().lerp(means.double().mean(0), momentum).to(running.dtype)


def pooled_variance(running: Tensor, means: Tensor, invstds: Tensor, momentum: float, eps: float, count: int) -> Tensor:
    """The batch's variance is the mean of the micro-batches' variances plus the variance of their means."""
    within = (invstds.double() ** -2 - eps).clamp(min=0).mean(0)
    variance = (within + means.double().var(0, correction=0)) * count / (count - 1)
    return running.double().lerp(variance, momentum).to(running.dtype)


def is_pooled(node: Node) -> bool:
    return node.target in (pooled_mean, pooled_variance)
