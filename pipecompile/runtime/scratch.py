"""Where the gradients of a dropped layer's weights go, so that the real ones stay as they are."""

from __future__ import annotations

import torch
from torch import Tensor


class Scratch:
    """One piece of memory for all of a step's discarded gradients, as large as the largest. Nothing reads it."""

    def __init__(self) -> None:
        self._memory: Tensor | None = None

    def gradient_of(self, weight: Tensor, dtype: torch.dtype | None) -> Tensor:
        dtype = dtype or weight.dtype
        size = weight.numel() * dtype.itemsize
        if self._memory is None or len(self._memory) < size:
            self._memory = torch.zeros(size, dtype=torch.uint8, device=weight.device)
        strides = torch.empty_like(weight, device="meta").stride()
        return self._memory[:size].view(dtype).as_strided(weight.shape, strides)
