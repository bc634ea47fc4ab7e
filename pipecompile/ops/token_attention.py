"""Attention among tokens that are laid end to end, where each query sees one range of keys.

The query is [1, heads, b, features]. The key and the value may have fewer heads. `ranges` is an int64 tensor [b, 3] on
the CPU, with each token's index in the step, and the start and the stop of the keys that it sees:

    two causal documents   [[0, 0, 1], [1, 0, 2], [2, 2, 3], [3, 2, 4], [4, 2, 5]]

A query that sees no key gives zeros. The result and the gradients have their heads inside their tokens in memory.
`seed` is on the CPU, and lets the backward pass repeat the dropout, which only CUDA has. `span` is the mean length of a
range, which only the costs read.

Without a cache, all ranges lie within the micro-batch. With one, they may begin in earlier micro-batches. `cache` is
[2, the step's tokens, key heads, features], and the forward pass writes its keys and values there. The backward pass
reads them from there, adds their gradients to `cache_gradient`, which begins the step as zeros, and returns the totals
of its own tokens. So it must run for the later micro-batches first.

The schemas declare no mutation, on purpose. The cache and its gradient are the operators' private workspace: nothing
else reads them, and a forward call that is repeated writes the same values again. They must never be copied or shared
between layers.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from pipecompile.ops import tiled_attention, varlen_attention
from pipecompile.ops.attention_blocks import KeyRanges
from pipecompile.ops.attention_operands import AttentionOperands, Dropout, new_heads, tokens_of, widened

ALIGNMENT = 16
"""CUDA's kernels need each head to begin at a multiple of this many bytes, and to be as long as one."""


def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    ranges: Tensor,
    cache: Tensor | None,
    span: int,
    dropout_p: float,
    scale: float | None,
) -> tuple[Tensor, Tensor, Tensor]:
    seen = _checked(ranges, query, cache)
    if cache is not None:
        own_key, own_value = _halves(cache, seen.tokens)
        own_key.copy_(key)
        own_value.copy_(value)
        key, value = _halves(cache, seen.keys)
    dropout = Dropout.draw(dropout_p, query.device)
    seed = dropout.state()
    operands = _operands(query, key, value, seen, dropout, scale)
    kernels = varlen_attention if varlen_attention.accepts(operands) else tiled_attention
    out, logsumexp = kernels.forward(operands)
    return _as_result(out, value), logsumexp, seed


def _backward(
    gradient: Tensor,
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    out: Tensor,
    logsumexp: Tensor,
    seed: Tensor,
    ranges: Tensor,
    cache: Tensor | None,
    cache_gradient: Tensor | None,
    span: int,
    dropout_p: float,
    scale: float | None,
) -> tuple[Tensor, Tensor, Tensor]:
    seen, totals = _checked(ranges, query, cache), None
    if cache is not None:
        assert cache_gradient is not None
        key, value = _halves(cache, seen.keys)
        totals = _halves(cache_gradient, seen.keys)
    assert key is not None and value is not None
    operands = _operands(query, key, value, seen, Dropout(dropout_p, *seed.tolist()), scale)
    kernels = varlen_attention if varlen_attention.accepts(operands) else tiled_attention
    adds_in_place = operands.key.shape == key.shape  # not if the heads were padded
    saved = _aligned(gradient), _aligned(_in_layout(out)), logsumexp
    of_query, of_key, of_value = kernels.backward(operands, *saved, totals if adds_in_place else None)
    if totals is None:
        return _as_result(of_query, query), _as_result(of_key, key), _as_result(of_value, value)
    if not adds_in_place:
        totals[0].add_(of_key[..., : key.shape[3]])
        totals[1].add_(of_value[..., : value.shape[3]])
    of_key, of_value = (_copy(tokens_of(total, seen.tokens, seen.keys.start), query.dtype) for total in totals)
    return _as_result(of_query, query), of_key, of_value


def _checked(ranges: Tensor, query: Tensor, cache: Tensor | None) -> KeyRanges:
    """CUDA's kernels would read out of bounds."""
    if ranges.dtype is not torch.int64 or ranges.shape != (query.shape[2], 3):
        raise ValueError(f"ranges must be int64[{query.shape[2]}, 3], not {ranges.dtype}{list(ranges.shape)}")
    seen = KeyRanges.of(ranges)
    first = seen.tokens.start if cache is None else 0
    if seen.keys.start < first or seen.keys.stop > seen.tokens.stop:
        raise ValueError(f"the tokens in {seen.tokens} see keys in {seen.keys}, which are not all at hand")
    return seen


def _halves(cache: Tensor, tokens: range) -> tuple[Tensor, Tensor]:
    """The keys and the values of these tokens, as [1, heads, tokens, features]."""
    both = tokens_of(cache.transpose(1, 2), tokens)
    return both[:1], both[1:]


def _operands(
    query: Tensor, key: Tensor, value: Tensor, ranges: KeyRanges, dropout: Dropout, scale: float | None
) -> AttentionOperands:
    scale = query.shape[3] ** -0.5 if scale is None else scale
    return AttentionOperands(_aligned(query), _aligned(key), _aligned(value), ranges, dropout, scale)


def _aligned(tensor: Tensor) -> Tensor:
    """As the kernels take it. Features of zero change no score."""
    step = ALIGNMENT // tensor.itemsize if tensor.is_cuda else 1
    _, _, tokens, features = tensor.shape
    *strides, last_stride = tensor.stride()
    if last_stride == 1 and math.gcd(step, features, tensor.storage_offset(), *strides) == step:
        return tensor
    padded = new_heads(tensor, tokens, features + -features % step).zero_()
    padded[..., :features] = tensor
    return padded


def _copy(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return new_heads(tensor, tensor.shape[2], tensor.shape[3], dtype).copy_(tensor)


def _in_layout(tensor: Tensor) -> Tensor:
    return tensor if tensor.transpose(1, 2).is_contiguous() else _copy(tensor, tensor.dtype)


def _as_result(tensor: Tensor, like: Tensor) -> Tensor:
    """In the promised layout, with the dtype and the features of `like`."""
    if tensor.shape[3] == like.shape[3] and tensor.dtype is like.dtype:
        return _in_layout(tensor)
    return _copy(tensor[..., : like.shape[3]], like.dtype)


def _forward_shapes(query: Tensor, key: Tensor, value: Tensor, *others: Any) -> tuple[Tensor, Tensor, Tensor]:
    logsumexp = query.new_empty(query.shape[:3], dtype=widened(query.dtype))
    return new_heads(query, query.shape[2], value.shape[3]), logsumexp, torch.empty(2, dtype=torch.int64, device="cpu")


def _backward_shapes(
    gradient: Tensor,
    query: Tensor,
    key: Any,
    value: Any,
    out: Tensor,
    logsumexp: Tensor,
    seed: Tensor,
    ranges: Tensor,
    cache: Tensor | None,
    *others: Any,
) -> tuple[Tensor, ...]:
    if cache is not None:
        key = value = cache.transpose(1, 2)
    return tuple(new_heads(like, query.shape[2], like.shape[3], query.dtype) for like in (query, key, value))


_library = torch.library.Library("pipecompile", "FRAGMENT")
_library.define(
    "token_attention(Tensor query, Tensor key, Tensor value, Tensor ranges, Tensor? cache, SymInt span, "
    "float dropout_p, float? scale) -> (Tensor out, Tensor logsumexp, Tensor seed)",
    tags=(torch.Tag.nondeterministic_seeded,),
)
_library.define(
    "token_attention_backward(Tensor gradient, Tensor query, Tensor? key, Tensor? value, Tensor out, Tensor logsumexp, "
    "Tensor seed, Tensor ranges, Tensor? cache, Tensor? cache_gradient, SymInt span, float dropout_p, float? scale) "
    "-> (Tensor, Tensor, Tensor)"
)
_library.impl("token_attention", _forward, "CompositeExplicitAutograd")
_library.impl("token_attention_backward", _backward, "CompositeExplicitAutograd")
torch.library.register_fake("pipecompile::token_attention", _forward_shapes, lib=_library)
torch.library.register_fake("pipecompile::token_attention_backward", _backward_shapes, lib=_library)

TOKEN_ATTENTION = torch.ops.pipecompile.token_attention.default
TOKEN_ATTENTION_BACKWARD = torch.ops.pipecompile.token_attention_backward.default
