"""Operators of our own, for those of PyTorch's whose saved tensors have shapes that depend on values."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten


@torch.library.custom_op("pipecompile::ctc_loss", mutates_args=())
def ctc_loss(
    log_probs: Tensor, targets: Tensor, lengths: Tensor, target_lengths: Tensor, blank: int, zero_infinity: bool
) -> tuple[Tensor, Tensor]:
    """Each row's loss, and its gradient."""
    given = (log_probs, targets.long(), lengths.tolist(), target_lengths.tolist())
    losses, paths = aten._ctc_loss(*given, blank, zero_infinity)
    gradient = aten._ctc_loss_backward(torch.ones_like(losses), *given, losses, paths, blank, zero_infinity)
    return losses.masked_fill(losses.isposinf() & zero_infinity, 0), gradient.contiguous()


@ctc_loss.register_fake
def _shapes(log_probs: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    return log_probs.new_empty(log_probs.shape[1]), log_probs.new_empty(log_probs.shape)


def _save(ctx: Any, inputs: Any, output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(output[1])


def _backward(ctx: Any, gradient: Tensor, unused: Tensor) -> tuple[Tensor | None, ...]:
    return ctx.saved_tensors[0] * gradient[:, None], *[None] * 5


ctc_loss.register_autograd(_backward, setup_context=_save)
