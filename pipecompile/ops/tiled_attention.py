"""Attention over ranges of keys, one tile a call: for the CPU's flash kernel and CUDA's memory-efficient kernel."""

from __future__ import annotations

import math
from functools import lru_cache

import torch
from torch import Tensor

from pipecompile.ops.attention_blocks import KeyRanges, Tile

aten = torch.ops.aten
HEIGHT = 64


def part(tensor: Tensor, tokens: range, first: int = 0) -> Tensor:
    return tensor.narrow(2, tokens.start - first, len(tokens))


def new_heads(like: Tensor, tokens: int, features: int, dtype: torch.dtype | None = None) -> Tensor:
    """An empty [1, heads, tokens, features], laid out with the heads inside the tokens."""
    heads = like.shape[1]
    strides = (tokens * heads * features, features, heads * features, 1)
    return like.new_empty_strided((1, heads, tokens, features), strides, dtype=dtype)


def wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


@lru_cache(maxsize=32)
def _mask(limits: bytes, keys: int, dtype: torch.dtype) -> Tensor:
    starts, stops = torch.frombuffer(bytearray(limits), dtype=torch.int64).view(-1, 2, 1).unbind(1)
    positions = torch.arange(keys)
    hidden = (positions < starts) | (positions >= stops)
    return torch.zeros(hidden.shape, dtype=dtype).masked_fill_(hidden, -math.inf)


def _mask_of(tile: Tile, query: Tensor) -> Tensor | None:
    return None if tile.limits is None else _mask(tile.limits, len(tile.keys), query.dtype)


def forward(query: Tensor, key: Tensor, value: Tensor, ranges: KeyRanges, scale: float | None) -> tuple[Tensor, Tensor]:
    out = new_heads(query, query.shape[2], value.shape[3])
    logsumexp = query.new_empty(query.shape[:3], dtype=wide(query.dtype))
    if ranges.has_blind_queries:
        out.zero_()
        logsumexp.zero_()
    first = ranges.keys.start
    for tile in ranges.tiles(HEIGHT):
        operands = part(query, tile.queries), part(key, tile.keys, first), part(value, tile.keys, first)
        result, sums = aten._scaled_dot_product_flash_attention_for_cpu.default(
            *operands, 0.0, tile.is_causal, attn_mask=_mask_of(tile, query), scale=scale
        )
        own_out, own_sums = part(out, tile.queries), part(logsumexp, tile.queries)
        if tile.continues:
            own_out.lerp_(result, (sums - own_sums).sigmoid_().unsqueeze(3).to(out.dtype))
            torch.logaddexp(own_sums, sums, out=own_sums)
        else:
            own_out.copy_(result)
            own_sums.copy_(sums)
    return out, logsumexp


def backward(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    ranges: KeyRanges,
    of_key: Tensor,
    of_value: Tensor,
    scale: float | None,
) -> Tensor:
    of_query = new_heads(query, *query.shape[2:])
    if ranges.has_blind_queries:
        of_query.zero_()
    first = ranges.keys.start
    for tile in ranges.tiles(HEIGHT):
        queries = tile.queries
        gradients = aten._scaled_dot_product_flash_attention_for_cpu_backward.default(
            part(gradient, queries),
            part(query, queries),
            part(key, tile.keys, first),
            part(value, tile.keys, first),
            part(out, queries),
            part(logsumexp, queries),
            0.0,
            tile.is_causal,
            attn_mask=_mask_of(tile, query),
            scale=scale,
        )
        if tile.continues:
            part(of_query, queries).add_(gradients[0])
        else:
            part(of_query, queries).copy_(gradients[0])
        part(of_key, tile.keys, first).add_(gradients[1])
        part(of_value, tile.keys, first).add_(gradients[2])
    return of_query
