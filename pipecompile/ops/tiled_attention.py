"""Token attention with one call for each tile: of the CPU's flash kernel, or of CUDA's memory-efficient kernel."""

from __future__ import annotations

import math
from functools import cache, lru_cache
from itertools import pairwise

import torch
from torch import Tensor

from pipecompile.ops.attention_blocks import KeyRanges, Tile
from pipecompile.ops.attention_operands import (
    AttentionOperands,
    KeyGradients,
    new_gradients,
    new_results,
    tokens_of,
    upload,
)

aten = torch.ops.aten

CPU_HEIGHT, CUDA_HEIGHT = 64, 512
"""The most queries of a tile that has a mask."""
CPU_KEY_BLOCK = 512
"""The CPU's kernel scores this many keys at once, even those that causality hides."""
MASK_ALIGNMENT, LOGSUMEXP_ALIGNMENT = 16, 32
"""CUDA's kernel needs rows that are padded to a multiple of this many elements."""
_NO_MASK, _BOTTOM_RIGHT = 0, 2
"""As its `custom_mask_type`."""


def forward(operands: AttentionOperands) -> tuple[Tensor, Tensor]:
    out, logsumexp = new_results(operands)
    kernel = _cuda_forward if out.is_cuda else _cpu_forward
    for tile in _tiles(operands.ranges, out.is_cuda):
        tile_out, tile_logsumexp = kernel(operands, tile)
        own_out, own_logsumexp = tokens_of(out, tile.queries), tokens_of(logsumexp, tile.queries)
        if tile.continues:
            share = (tile_logsumexp - own_logsumexp).sigmoid_().unsqueeze(3)
            own_out.lerp_(tile_out, share.to(out.dtype))
            own_logsumexp.copy_(own_logsumexp.logaddexp(tile_logsumexp))
        else:
            own_out.copy_(tile_out)
            own_logsumexp.copy_(tile_logsumexp)
    return out, logsumexp


def backward(
    operands: AttentionOperands, gradient: Tensor, out: Tensor, logsumexp: Tensor, totals: KeyGradients | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Given the merged result and log-sum-exp, each tile yields its exact part of the gradients."""
    of_query, of_key, of_value = new_gradients(operands, totals)
    kernel = _cuda_backward if out.is_cuda else _cpu_backward
    first_key = operands.ranges.keys.start
    for tile in _tiles(operands.ranges, out.is_cuda):
        parts = kernel(operands, tile, *(tokens_of(tensor, tile.queries) for tensor in (gradient, out, logsumexp)))
        if tile.continues:
            tokens_of(of_query, tile.queries).add_(parts[0])
        else:
            tokens_of(of_query, tile.queries).copy_(parts[0])
        tokens_of(of_key, tile.keys, first_key).add_(parts[1])
        tokens_of(of_value, tile.keys, first_key).add_(parts[2])
    return of_query, of_key, of_value


@lru_cache(maxsize=128)
def _tiles(ranges: KeyRanges, is_cuda: bool) -> list[Tile]:
    if is_cuda:
        return ranges.tiles(CUDA_HEIGHT)
    return [part for tile in ranges.tiles(CPU_HEIGHT) for part in (_staircase(tile) if tile.is_causal else [tile])]


def _staircase(tile: Tile) -> list[Tile]:
    """Cover a causal tile with full ones, and with low causal ones along its diagonal, which waste little work."""
    queries, keys = tile.queries, tile.keys
    past = len(keys) - len(queries)
    if len(keys) <= CPU_KEY_BLOCK:
        steps = max(1, round(len(queries) / CPU_HEIGHT))
        ends = [len(queries) * step // steps for step in range(steps + 1)]
        return [tile._replace(queries=queries[start:stop], keys=keys[: past + stop]) for start, stop in pairwise(ends)]
    if past:
        triangle = Tile(queries, keys[past:], is_causal=True, continues=True)
        return [Tile(queries, keys[:past], continues=tile.continues), *_staircase(triangle)]
    half = len(queries) // 2
    upper, lower = tile._replace(queries=queries[:half], keys=keys[:half]), tile._replace(queries=queries[half:])
    return _staircase(upper) + _staircase(lower)


def _inputs(operands: AttentionOperands, tile: Tile) -> tuple[Tensor, Tensor, Tensor]:
    first_key = operands.ranges.keys.start
    key, value = tokens_of(operands.key, tile.keys, first_key), tokens_of(operands.value, tile.keys, first_key)
    return tokens_of(operands.query, tile.queries), key, value


def _mask(tile: Tile, query: Tensor) -> Tensor | None:
    if tile.limits is None:
        return None
    limits = upload(torch.frombuffer(bytearray(tile.limits), dtype=torch.int64), query.device).view(-1, 2)
    keys = len(tile.keys)
    positions = torch.arange(keys + -keys % MASK_ALIGNMENT, device=query.device)
    hidden = (positions < limits[:, :1]) | (positions >= limits[:, 1:])
    return query.new_zeros(hidden.shape).masked_fill_(hidden, -math.inf)[:, :keys]


# The CPU.


@cache
def _causal_mask(dtype: torch.dtype) -> Tensor:
    return torch.full((CPU_KEY_BLOCK, CPU_KEY_BLOCK), -math.inf, dtype=dtype, device="cpu").triu_(1)


def _cpu_masking(tile: Tile, query: Tensor) -> tuple[bool, Tensor | None]:
    """The kernel's own causal mask begins in the upper left corner, so it serves only a square."""
    queries, keys = len(tile.queries), len(tile.keys)
    if tile.is_causal and queries < keys:
        return False, _causal_mask(query.dtype)[keys - queries : keys, :keys]
    return tile.is_causal, _mask(tile, query)


def _cpu_forward(operands: AttentionOperands, tile: Tile) -> tuple[Tensor, Tensor]:
    is_causal, mask = _cpu_masking(tile, operands.query)
    return aten._scaled_dot_product_flash_attention_for_cpu.default(
        *_inputs(operands, tile), 0.0, is_causal, attn_mask=mask, scale=operands.scale
    )


def _cpu_backward(
    operands: AttentionOperands, tile: Tile, gradient: Tensor, out: Tensor, logsumexp: Tensor
) -> tuple[Tensor, ...]:
    is_causal, mask = _cpu_masking(tile, operands.query)
    return aten._scaled_dot_product_flash_attention_for_cpu_backward.default(
        gradient, *_inputs(operands, tile), out, logsumexp, 0.0, is_causal, attn_mask=mask, scale=operands.scale
    )


# CUDA.


def _cuda_inputs(operands: AttentionOperands, tile: Tile) -> tuple[Tensor | None, ...]:
    """The query, key, value and bias. The kernel takes the tokens before the heads, and no grouped heads."""
    query, key, value = (tensor.transpose(1, 2) for tensor in _inputs(operands, tile))
    heads, groups = query.shape[2], query.shape[2] // key.shape[2]
    if groups > 1:
        key, value = (
            own.unsqueeze(3).expand(-1, -1, -1, groups, -1).contiguous().flatten(2, 3) for own in (key, value)
        )
    mask = _mask(tile, query)
    return query, key, value, None if mask is None else mask.expand(1, heads, -1, -1)


def _scores(operands: AttentionOperands, tile: Tile) -> int:
    return operands.query.shape[1] * len(tile.queries) * len(tile.keys)


def _cuda_forward(operands: AttentionOperands, tile: Tile) -> tuple[Tensor, Tensor]:
    out, logsumexp, *_ = aten._efficient_attention_forward.default(
        *_cuda_inputs(operands, tile),
        cu_seqlens_q=None,
        cu_seqlens_k=None,
        max_seqlen_q=None,
        max_seqlen_k=None,
        dropout_p=operands.dropout.probability,
        custom_mask_type=_BOTTOM_RIGHT if tile.is_causal else _NO_MASK,
        compute_log_sumexp=True,
        scale=operands.scale,
    )
    operands.dropout.consume(_scores(operands, tile), out.device)
    return out.transpose(1, 2), logsumexp[:, :, : len(tile.queries)]


def _cuda_backward(
    operands: AttentionOperands, tile: Tile, gradient: Tensor, out: Tensor, logsumexp: Tensor
) -> tuple[Tensor, ...]:
    seed, offset = operands.dropout.state()
    operands.dropout.skip(_scores(operands, tile))
    queries = len(tile.queries)
    padded = logsumexp.new_full((*logsumexp.shape[:2], queries + -queries % LOGSUMEXP_ALIGNMENT), math.inf)
    padded[:, :, :queries] = logsumexp  # as the forward kernel leaves it
    of_query, of_key, of_value, _ = aten._efficient_attention_backward.default(
        gradient.transpose(1, 2),
        *_cuda_inputs(operands, tile),
        out.transpose(1, 2),
        cu_seqlens_q=None,
        cu_seqlens_k=None,
        max_seqlen_q=queries,
        max_seqlen_k=len(tile.keys),
        logsumexp=padded,
        dropout_p=operands.dropout.probability,
        philox_seed=seed,
        philox_offset=offset,
        custom_mask_type=_BOTTOM_RIGHT if tile.is_causal else _NO_MASK,
        bias_requires_grad=False,
        scale=operands.scale,
    )
    key_heads = operands.key.shape[1]
    if key_heads < of_key.shape[2]:
        of_key, of_value = (own.unflatten(2, (key_heads, -1)).sum(3) for own in (of_key, of_value))
    return of_query.transpose(1, 2), of_key.transpose(1, 2), of_value.transpose(1, 2)
