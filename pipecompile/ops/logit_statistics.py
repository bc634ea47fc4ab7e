"""One operator for the metrics that trainers take from each token's logits, such as the entropy and the prediction.

Spelled out, they would make several temporaries as large as the logits. The operator works on a few rows at a time, and
can go on from one shard of the vocabulary to the next.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

CPU_BLOCK_ELEMENTS, GPU_BLOCK_ELEMENTS = 2**18, 2**25
"""A block stays in a core's cache, or keeps a GPU busy."""


class Statistics(NamedTuple):
    """The columns of the operator's result. With `z` for a token's logits, `shifted` is `z - top`."""

    top: Tensor
    prediction: Tensor
    """The first class that has the top logit. float32 holds it exactly, up to 16 million classes."""
    total: Tensor
    """sum(exp(shifted))"""
    weighted_total: Tensor
    """sum(exp(shifted) * shifted)"""
    square_total: Tensor
    """sum(exp(shifted) ** 2)"""
    logit_total: Tensor
    """sum(z)"""

    @classmethod
    def of(cls, logits: Tensor) -> Statistics:
        """Of float32 logits with a row for each token. They have no gradient."""
        return cls(*_logit_statistics(logits.detach(), 0, None).unbind(1))

    def entropy(self) -> Tensor:
        return self.total.log() - self.weighted_total / self.total

    def log_sum_of_squared_probabilities(self) -> Tensor:
        return self.square_total.log() - 2 * self.total.log()


@torch.library.custom_op("pipecompile::logit_statistics", mutates_args=())
def _logit_statistics(logits: Tensor, first_class: int, earlier: Tensor | None) -> Tensor:
    """`Statistics` as [tokens, 6]. If the logits are a shard, `earlier` is the result for the classes before it."""
    elements = CPU_BLOCK_ELEMENTS if logits.is_cpu else GPU_BLOCK_ELEMENTS
    blocks = logits.split(max(1, elements // logits.shape[1]))
    statistics = Statistics(*map(torch.cat, zip(*map(_of_block, blocks), strict=True)))
    statistics.prediction.add_(first_class)
    if earlier is not None:
        statistics = _merged(Statistics(*earlier.unbind(1)), statistics)
    return torch.stack(statistics, 1)


@_logit_statistics.register_fake
def _shape(logits: Tensor, first_class: int, earlier: Tensor | None) -> Tensor:
    return logits.new_empty(logits.shape[0], len(Statistics._fields))


def _of_block(logits: Tensor) -> Statistics:
    top, prediction = logits.max(1)
    top = top.clamp_min(torch.finfo(top.dtype).min)  # all of a shard's logits may be -inf
    shifted = logits - top[:, None]
    exponentials = shifted.exp()
    total, weighted_total = exponentials.sum(1), shifted.mul_(exponentials).sum(1)
    return Statistics(
        top, prediction.to(top.dtype), total, weighted_total, exponentials.square_().sum(1), logits.sum(1)
    )


def _merged(first: Statistics, second: Statistics) -> Statistics:
    top = torch.maximum(first.top, second.top)
    prediction = torch.where(second.top > first.top, second.prediction, first.prediction)
    total, weighted_total, square_total = torch.zeros(3, *top.shape, dtype=top.dtype, device=top.device)
    for part in (first, second):
        shift = part.top - top
        fade = shift.exp()
        total += fade * part.total
        weighted_total += fade * (part.weighted_total + shift * part.total)
        square_total += fade.square() * part.square_total
    return Statistics(top, prediction, total, weighted_total, square_total, first.logit_total + second.logit_total)


LOGIT_STATISTICS = torch.ops.pipecompile.logit_statistics.default
