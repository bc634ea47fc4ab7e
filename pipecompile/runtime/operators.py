"""Operators of our own: where PyTorch's save tensors whose shapes depend on values, or would copy a large one."""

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


@torch.library.custom_op("pipecompile::softmax_gradient", mutates_args=())
def _softmax_gradient(
    exponentials: Tensor, scale: Tensor, dim: int, labels: list[Tensor], gradients: list[Tensor]
) -> Tensor:
    """`exponentials * scale`, with each token's `gradients` added at its `labels`, in one pass."""
    result = torch.mul(exponentials, scale, out=scale.new_empty(exponentials.shape))
    for index, gradient in zip(labels, gradients, strict=True):
        result.scatter_add_(dim, index, gradient)
    return result


@_softmax_gradient.register_fake
def _gradient_shape(exponentials: Tensor, scale: Tensor, *others: Any) -> Tensor:
    return scale.new_empty(exponentials.shape)


SOFTMAX_GRADIENT = torch.ops.pipecompile.softmax_gradient.default
