"""The operators of inputs that are ragged against the batch.

Capture writes them only together with a check, for each batch, that they stay within rows. That is what lets the axis
rules divide them, where they could not divide the PyTorch operators that do the same.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import groupby, pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from pipecompile.compat.execution import with_autograd


@torch.library.custom_op("pipecompile::fill_placeholders", mutates_args=())
def fill_placeholders(target: Tensor, mask: Tensor, features: Tensor) -> Tensor:
    """`target[mask] = features`, in a copy. The count is known, so the host need not wait for the device to find it."""
    result = target.clone(memory_format=torch.contiguous_format)
    if len(features):
        places = torch.nonzero_static(mask.flatten(), size=len(features)).flatten()
        result.flatten(0, mask.ndim - 1).index_copy_(0, places, features)
    return result


@fill_placeholders.register_fake
def _filled_shape(target: Tensor, mask: Tensor, features: Tensor) -> Tensor:
    return target.new_empty(target.shape)


def _save_mask(ctx: Any, inputs: Any, output: Tensor) -> None:
    ctx.save_for_backward(inputs[1])


def _fill_backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    (mask,) = ctx.saved_tensors
    of_target, _, of_features = ctx.needs_input_grad
    wide_mask = mask.reshape(*mask.shape, *[1] * (gradient.ndim - mask.ndim))
    return gradient.masked_fill(wide_mask, 0) if of_target else None, None, gradient[mask] if of_features else None


fill_placeholders.register_autograd(_fill_backward, setup_context=_save_mask)


@torch.library.custom_op("pipecompile::local_order", mutates_args=())
def local_order(shifts: Tensor) -> Tensor:
    """Indices, from how far each points from its own place. Unlike indices, shifts mean the same in any micro-batch."""
    return shifts + torch.arange(len(shifts), device=shifts.device)


@local_order.register_fake
def _order_shape(shifts: Tensor) -> Tensor:
    return shifts.new_empty(shifts.shape)


@torch.library.custom_op("pipecompile::segment_attention", mutates_args=())
def segment_attention(
    query: Tensor, key: Tensor, value: Tensor, starts: Tensor, scale: float | None, usual_length: int
) -> Tensor:
    """Attention within each segment of [tokens, heads, features]. `starts` is true at each segment's first token.

    `usual_length` is only for the cost model: how many keys the average query of the traced batch sees.
    """
    result = value.new_empty(value.shape)
    for run, length in _runs(starts):
        result[run] = _attend(query[run], key[run], value[run], length, scale)
    return result


@torch.library.custom_op("pipecompile::segment_attention_backward", mutates_args=())
def segment_attention_backward(
    gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, starts: Tensor, scale: float | None, usual_length: int
) -> tuple[Tensor, Tensor, Tensor]:
    """It runs the forward again, since what that would save depends on the kernel that PyTorch chooses."""
    results = _gradient_shapes(gradient, query, key, value)
    for run, length in _runs(starts):
        with with_autograd():
            q, k, v = (operand[run].detach().requires_grad_() for operand in (query, key, value))
            parts = torch.autograd.grad(_attend(q, k, v, length, scale), (q, k, v), gradient[run].contiguous())
        for result, part in zip(results, parts, strict=True):
            result[run] = part
    return results


def _runs(starts: Tensor) -> Iterator[tuple[slice, int]]:
    """The tokens of each run of equally long segments, which one call serves, and that length."""
    bounds = [*starts.cpu().nonzero().flatten().tolist(), len(starts)]
    first = 0
    for length, segments in groupby(stop - start for start, stop in pairwise(bounds)):
        last = first + length * len(list(segments))
        yield slice(first, last), length
        first = last


def _attend(query: Tensor, key: Tensor, value: Tensor, length: int, scale: float | None) -> Tensor:
    q, k, v = (operand.contiguous().unflatten(0, (-1, length)).transpose(1, 2) for operand in (query, key, value))
    return F.scaled_dot_product_attention(q, k, v, scale=scale).transpose(1, 2).flatten(0, 1)


@segment_attention.register_fake
def _attended_shape(query: Tensor, key: Tensor, value: Tensor, *others: Any) -> Tensor:
    return value.new_empty(value.shape)


def _gradient_shapes(
    gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, *others: Any
) -> tuple[Tensor, Tensor, Tensor]:
    return query.new_empty(query.shape), key.new_empty(key.shape), value.new_empty(value.shape)


def _save_operands(ctx: Any, inputs: Any, output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:4])
    ctx.options = inputs[4:]


def _attention_backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    return *segment_attention_backward(gradient, *ctx.saved_tensors, *ctx.options), None, None, None


segment_attention_backward.register_fake(_gradient_shapes)
segment_attention.register_autograd(_attention_backward, setup_context=_save_operands)
