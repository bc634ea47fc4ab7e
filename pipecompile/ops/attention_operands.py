"""What the kernels of token attention share. Their tensors are [1, heads, tokens, features]."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from pipecompile.ops.attention_blocks import KeyRanges


class Dropout:
    """Gives each call of a CUDA kernel its own stretch of the generator's numbers, and the same one in both passes.

    So one seed serves any number of calls. It stays on the host, where the memory-efficient kernel reads it.
    """

    def __init__(self, probability: float, seed: int = 0, offset: int = 0) -> None:
        self.probability, self._seed, self._offset = probability, seed, offset

    @classmethod
    def draw(cls, probability: float, device: torch.device) -> Dropout:
        if not probability:
            return cls(probability)
        if device.type != "cuda":
            raise NotImplementedError(f"token attention has dropout only on CUDA, not on {device}")
        generator = torch.cuda.default_generators[device.index]
        signed_seed = (generator.initial_seed() + 2**63) % 2**64 - 2**63
        return cls(probability, signed_seed, generator.get_offset())

    def state(self) -> Tensor:
        """The seed and the offset at which the next call begins."""
        return torch.tensor([self._seed, self._offset], dtype=torch.int64, device="cpu")

    def skip(self, numbers: int) -> None:
        self._offset += numbers + -numbers % 4  # the generator takes only multiples of four

    def consume(self, numbers: int, device: torch.device) -> None:
        """After a forward kernel: put the generator where the backward pass will assume that the next one began."""
        if self.probability:
            self.skip(numbers)
            torch.cuda.default_generators[device.index].set_offset(self._offset)


class AttentionOperands(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    """The key and the value hold the tokens of `ranges.keys`."""
    ranges: KeyRanges
    dropout: Dropout
    scale: float


KeyGradients = tuple[Tensor, Tensor]
"""Of the key and of the value."""


def tokens_of(tensor: Tensor, tokens: range, first: int = 0) -> Tensor:
    """`first` is the number of the tensor's own first token."""
    return tensor.narrow(2, tokens.start - first, len(tokens))


def widened(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def new_heads(like: Tensor, tokens: int, features: int, dtype: torch.dtype | None = None) -> Tensor:
    """An empty tensor with as many heads as `like`, in the results' layout: the heads lie inside the tokens."""
    heads = like.shape[1]
    strides = (tokens * heads * features, features, heads * features, 1)
    return like.new_empty_strided((1, heads, tokens, features), strides, dtype=dtype)


def new_results(operands: AttentionOperands) -> tuple[Tensor, Tensor]:
    """The result and the log-sum-exp, for kernels to fill in. They are zero where no kernel will."""
    query = operands.query
    out = new_heads(query, query.shape[2], operands.value.shape[3])
    logsumexp = query.new_empty(query.shape[:3], dtype=widened(query.dtype))
    return (out.zero_(), logsumexp.zero_()) if operands.ranges.has_blind_queries else (out, logsumexp)


def new_gradients(operands: AttentionOperands, totals: KeyGradients | None) -> tuple[Tensor, Tensor, Tensor]:
    """The query's gradient, for kernels to fill in, and the totals to which they add the other two."""
    query, key, value = operands[:3]
    of_query = new_heads(query, query.shape[2], query.shape[3])
    if operands.ranges.has_blind_queries:
        of_query.zero_()
    if totals is not None:
        return of_query, *totals
    of_key, of_value = (new_heads(own, own.shape[2], own.shape[3], widened(own.dtype)) for own in (key, value))
    return of_query, of_key.zero_(), of_value.zero_()


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy from the host without waiting for the device."""
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor
