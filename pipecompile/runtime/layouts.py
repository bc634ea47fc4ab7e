"""How a tensor lies in memory. Generated kernels take that for granted, so it is checked where tensors enter them."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from pipecompile.compat.inductor import Size
from pipecompile.ir.fusion import TensorLayout


class SizedLayout(NamedTuple):
    """A `TensorLayout` for given sizes, on a rank's device."""

    dtype: torch.dtype
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    device: torch.device

    @classmethod
    def of(cls, layout: TensorLayout, sizes: Mapping[str, Size], device: torch.device) -> SizedLayout:
        shape, strides = eval(f"{layout.shape}, {layout.strides}", {"math": math, "torch": torch}, sizes)
        return cls(layout.dtype, tuple(shape), tuple(strides), torch.device("cpu") if layout.on_cpu else device)

    def empty(self) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)

    def has_type_of(self, tensor: Tensor) -> bool:
        return tensor.dtype is self.dtype and tensor.shape == self.shape

    def has_strides_of(self, tensor: Tensor) -> bool:
        """Those of axes with one element do not matter."""
        if tensor.stride() == self.strides:
            return True
        axes = zip(self.shape, self.strides, tensor.stride(), strict=True)
        return 0 in self.shape or all(size == 1 or wanted == given for size, wanted, given in axes)

    @property
    def is_expanded(self) -> bool:
        return any(size > 1 and stride == 0 for size, stride in zip(self.shape, self.strides, strict=True))

    def copy_of(self, tensor: Tensor) -> Tensor:
        return self.empty().copy_(tensor)
