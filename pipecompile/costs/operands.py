"""Synthetic operands for timing an operator. They lie in memory as the real ones will."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Below:
    """Random indices from 0 to `limit` - 1. Equal ones would make atomic additions queue up."""

    limit: int


@dataclass(frozen=True)
class Exactly:
    """The elements of a vector."""

    elements: tuple[int, ...]


@dataclass(frozen=True)
class HeavyDiagonal:
    """Matrices whose diagonal outweighs the rest of its row, so that they are positive definite."""


@dataclass(frozen=True)
class CausalRanges:
    """Token attention's ranges, for causal documents of `length` tokens. The micro-batch begins at token `first`."""

    first: int
    length: int


Values = Below | Exactly | HeavyDiagonal | CausalRanges | None
"""With None, floats lie between 0 and 1, as probabilities must, and integers are 1, which any number divides by."""


@dataclass(frozen=True)
class Operand:
    """The description of a tensor that a benchmark makes."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    is_cold: bool
    """A weight, a gradient or what an earlier task has saved: it will not be in the processor's caches."""
    values: Values = None

    @property
    def storage_elements(self) -> int:
        """The elements of memory from its first to its last."""
        if 0 in self.shape:
            return 0
        return 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))

    def make(self) -> Tensor:
        if isinstance(self.values, Exactly):
            return torch.tensor(self.values.elements, dtype=self.dtype, device=self.device)
        if isinstance(self.values, CausalRanges):
            own = torch.arange(self.shape[0], dtype=self.dtype, device=self.device) + self.values.first
            return torch.stack([own, own - own % self.values.length, own + 1], 1)
        tensor = self._storage().as_strided(self.shape, self.strides)
        if isinstance(self.values, HeavyDiagonal):
            tensor.diagonal(dim1=-2, dim2=-1).fill_(max(self.shape[-2:]))
        return tensor

    def _storage(self) -> Tensor:
        if isinstance(self.values, Below) and self.values.limit > 1:
            return torch.randint(self.values.limit, [self.storage_elements], device=self.device).to(self.dtype)
        if not (self.dtype.is_floating_point or self.dtype.is_complex):
            value = 1 if self.values is None else 0
            return torch.full([self.storage_elements], value, dtype=self.dtype, device=self.device)
        storage = torch.full([self.storage_elements], 0.5, dtype=self.dtype, device=self.device)
        if self.device.type == "cuda" and self.dtype.is_floating_point and self.dtype.itemsize > 1:
            storage.uniform_(0.1, 0.9)  # equal numbers draw less power, and so run faster
        return storage
