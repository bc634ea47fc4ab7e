"""Operators of our own, where PyTorch's would save tensors whose shapes depend on values, or make a large temporary."""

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

BLOCK_ELEMENTS, LEAST_BLOCK_ROWS = 2**21, 256
"""Where no kernel adds a product into a wider total, it is made in blocks of this size."""


def _addmm_in_blocks(total: Tensor, left: Tensor, right: Tensor) -> None:
    rows = max(LEAST_BLOCK_ROWS, BLOCK_ELEMENTS // max(total.shape[1], 1))
    for block, factor in zip(total.split(rows), left.split(rows), strict=True):
        block.add_(torch.mm(factor, right))


def _addmm_with_cublas(total: Tensor, left: Tensor, right: Tensor) -> None:
    adds_in_half = left.dtype is torch.float16 and torch.backends.cuda.matmul.allow_fp16_accumulation
    if torch.version.hip or adds_in_half:  # PyTorch has no float32 output for these
        _addmm_in_blocks(total, left, right)
    else:
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)


# `custom_op` would add more to each call than a small product takes.
_library = torch.library.Library("pipecompile", "FRAGMENT")
_library.define("addmm_(Tensor(a!) self, Tensor mat1, Tensor mat2) -> ()")
_library.impl("addmm_", _addmm_in_blocks, "CompositeExplicitAutograd")
_library.impl("addmm_", _addmm_with_cublas, "CUDA")
MIXED_ADDMM = torch.ops.pipecompile.addmm_.default
"""`self += mat1 @ mat2`, for 16-bit factors and a float32 total."""
