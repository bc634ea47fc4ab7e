"""Token attention with CUDA's flash kernel for sequences of variable length. Usually one call serves a micro-batch.

Its tensors are [tokens, heads, features], and its log-sum-exp is [heads, tokens]. The sequences of a call must lie end
to end, so where a batch of bands has gaps, its tokens are gathered.
"""

from __future__ import annotations

import math
from functools import cache, lru_cache
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pipecompile.ops.attention_blocks import BandBatch, KeyRanges
from pipecompile.ops.attention_operands import AttentionOperands, KeyGradients, new_gradients, new_results, upload

aten = torch.ops.aten

NUMBERS_PER_HEAD = 32
"""By how much dropout advances the generator, for each head of each sequence."""


class _Tokens(NamedTuple):
    """The queries or the keys of a call."""

    span: range
    indices: Tensor | None
    """On the device. None if they are all of `span`."""
    boundaries: Tensor
    """Where each sequence begins among them, and where the last ends."""

    @classmethod
    def of(cls, sequences: list[range], first: int, device: torch.device) -> _Tokens:
        boundaries = [0, *accumulate(map(len, sequences))]
        span, indices = range(sequences[0].start - first, sequences[-1].stop - first), None
        if boundaries[-1] < len(span):
            numbers = np.concatenate([np.arange(tokens.start, tokens.stop, dtype=np.int64) for tokens in sequences])
            indices = upload(torch.from_numpy(numbers - first), device)
        return cls(span, indices, upload(torch.tensor(boundaries, dtype=torch.int32, device="cpu"), device))

    def are_all(self, count: int) -> bool:
        return self.indices is None and len(self.span) == count

    def read(self, tensor: Tensor, dim: int = 0) -> Tensor:
        if self.indices is not None:
            return tensor.index_select(dim, self.indices)
        return tensor if self.are_all(tensor.shape[dim]) else tensor.narrow(dim, self.span.start, len(self.span))

    def write(self, tensor: Tensor, values: Tensor, dim: int = 0) -> None:
        if self.indices is None:
            self.read(tensor, dim).copy_(values)
        else:
            tensor.index_copy_(dim, self.indices, values)

    def add(self, tensor: Tensor, values: Tensor) -> None:
        if self.indices is None:
            self.read(tensor).add_(values)
        else:
            tensor.index_add_(0, self.indices, values.to(tensor.dtype))


class _Call(NamedTuple):
    queries: _Tokens
    keys: _Tokens
    sequences: int
    max_queries: int
    max_keys: int
    is_causal: bool
    window: dict[str, int]

    @classmethod
    def of(cls, batch: BandBatch, first_key: int, device: torch.device) -> _Call:
        queries, keys = [band.queries for band in batch.bands], [band.keys for band in batch.bands]
        # Both are only bounds. With single queries the kernel would rearrange its log-sum-exp, and it takes a window
        # of `max_keys` for no window at all, although a sequence with more queries than keys may need a wider one.
        max_queries = max(2, *map(len, queries))
        max_keys = max(max_queries, *map(len, keys))
        sides = {"window_size_left": batch.left, "window_size_right": batch.right}
        window = {name: least for name, (least, most) in sides.items() if most < math.inf}
        is_causal = window == {"window_size_right": 0}
        tokens = _Tokens.of(queries, 0, device), _Tokens.of(keys, first_key, device)
        return cls(*tokens, len(queries), max_queries, max_keys, is_causal, {} if is_causal else window)

    def inputs(self, operands: AttentionOperands) -> tuple[Tensor, Tensor, Tensor]:
        query, key, value = map(_packed, operands[:3])
        return self.queries.read(query), self.keys.read(key), self.keys.read(value)

    def settings(self, operands: AttentionOperands) -> tuple[Any, ...]:
        """The arguments that both passes take in this order."""
        lengths = self.queries.boundaries, self.keys.boundaries, self.max_queries, self.max_keys
        return *lengths, operands.dropout.probability, self.is_causal

    def random_numbers(self, operands: AttentionOperands) -> int:
        return self.sequences * operands.query.shape[1] * NUMBERS_PER_HEAD


def accepts(operands: AttentionOperands) -> bool:
    query = operands.query
    if not query.is_cuda or query.itemsize != 2 or query.shape[3] != operands.value.shape[3]:
        return False
    return query.shape[3] <= _largest_head(query.device) and operands.ranges.batches is not None


@cache
def _largest_head(device: torch.device) -> int:
    """The backward kernel for the largest heads needs the shared memory of an A100 or an H100."""
    capability = torch.cuda.get_device_capability(device)
    if torch.version.hip or capability < (8, 0) or not torch.backends.cuda.is_flash_attention_available():
        return 0
    return 256 if capability in ((8, 0), (9, 0)) else 192


def forward(operands: AttentionOperands) -> tuple[Tensor, Tensor]:
    calls = _calls(operands.ranges, operands.query.device)
    if len(calls) == 1 and not operands.ranges.has_blind_queries:
        out, logsumexp = _forward(calls[0], operands)
        return _unpacked(out), logsumexp.unsqueeze(0)
    out, logsumexp = new_results(operands)
    for call in calls:
        own_out, own_logsumexp = _forward(call, operands)
        call.queries.write(_packed(out), own_out)
        call.queries.write(logsumexp[0], own_logsumexp, dim=1)
    return out, logsumexp


def backward(
    operands: AttentionOperands, gradient: Tensor, out: Tensor, logsumexp: Tensor, totals: KeyGradients | None
) -> tuple[Tensor, Tensor, Tensor]:
    calls = _calls(operands.ranges, operands.query.device)
    saved = _packed(gradient), _packed(out), logsumexp[0]
    if len(calls) == 1 and not operands.ranges.has_blind_queries and calls[0].keys.are_all(operands.key.shape[2]):
        of_query, of_key, of_value = map(_unpacked, _backward(calls[0], operands, *saved))
        if totals is None:
            return of_query, of_key, of_value
        return of_query, totals[0].add_(of_key), totals[1].add_(of_value)
    of_query, of_key, of_value = new_gradients(operands, totals)
    for call in calls:
        parts = _backward(call, operands, *saved)
        call.queries.write(_packed(of_query), parts[0])
        call.keys.add(_packed(of_key), parts[1])
        call.keys.add(_packed(of_value), parts[2])
    return of_query, of_key, of_value


@lru_cache(maxsize=128)
def _calls(ranges: KeyRanges, device: torch.device) -> list[_Call]:
    assert ranges.batches is not None
    return [_Call.of(batch, ranges.keys.start, device) for batch in ranges.batches]


def _packed(tensor: Tensor) -> Tensor:
    return tensor[0].transpose(0, 1)


def _unpacked(tensor: Tensor) -> Tensor:
    return tensor.unsqueeze(0).transpose(1, 2)


def _forward(call: _Call, operands: AttentionOperands) -> tuple[Tensor, Tensor]:
    out, logsumexp, *_ = aten._flash_attention_forward.default(
        *call.inputs(operands), *call.settings(operands), return_debug_mask=False, scale=operands.scale, **call.window
    )
    operands.dropout.consume(call.random_numbers(operands), out.device)
    return out, logsumexp


def _backward(
    call: _Call, operands: AttentionOperands, gradient: Tensor, out: Tensor, logsumexp: Tensor
) -> tuple[Tensor, ...]:
    if operands.dropout.probability:
        state = upload(operands.dropout.state(), out.device).view(torch.uint64)
        operands.dropout.skip(call.random_numbers(operands))
    else:
        state = out.new_empty(2, dtype=torch.uint64)
    return aten._flash_attention_backward.default(
        call.queries.read(gradient),
        *call.inputs(operands),
        call.queries.read(out),
        call.queries.read(logsumexp, dim=1).contiguous(),  # the kernel ignores its strides
        *call.settings(operands),
        rng_state=state,
        unused=state,
        scale=operands.scale,
        **call.window,
    )
