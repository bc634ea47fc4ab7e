"""Attention among tokens that are laid end to end, where each query sees one range of keys."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from pipecompile.ops import tiled_attention
from pipecompile.ops.attention_blocks import KeyRanges
from pipecompile.ops.tiled_attention import new_heads, part, wide


def _halves(cache: Tensor, tokens: range) -> tuple[Tensor, ...]:
    """The keys and the values of these tokens, as [1, heads, tokens, features]."""
    return part(cache.transpose(1, 2), tokens).split(1)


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
    seen = KeyRanges.of(ranges)
    if cache is not None:
        for half, own in zip(_halves(cache, seen.tokens), (key, value), strict=True):
            half.copy_(own)
        key, value = _halves(cache, seen.keys)
    return *tiled_attention.forward(query, key, value, seen, scale), torch.zeros(2, dtype=torch.int64)


def _backward(
    gradient: Tensor,
    query: Tensor,
    key: Any,
    value: Any,
    out: Tensor,
    logsumexp: Tensor,
    seed: Tensor,
    ranges: Tensor,
    cache: Tensor | None,
    cache_gradient: Any,
    span: int,
    dropout_p: float,
    scale: float | None,
) -> tuple[Tensor, Tensor, Tensor]:
    seen = KeyRanges.of(ranges)
    if cache is None:
        totals = tuple(new_heads(own, *own.shape[2:], wide(own.dtype)).zero_() for own in (key, value))
    else:
        key, value = _halves(cache, seen.keys)
        totals = _halves(cache_gradient, seen.keys)
    of_query = tiled_attention.backward(gradient, query, key, value, out, logsumexp, seen, *totals, scale)
    if cache is None:
        return of_query, totals[0].to(query.dtype), totals[1].to(query.dtype)
    of_key, of_value = (
        new_heads(own, *own.shape[2:], query.dtype).copy_(own) for own in _halves(cache_gradient, seen.tokens)
    )
    return of_query, of_key, of_value


def _forward_shapes(query: Tensor, key: Tensor, value: Tensor, *others: Any) -> tuple[Tensor, Tensor, Tensor]:
    logsumexp = query.new_empty(query.shape[:3], dtype=wide(query.dtype))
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
