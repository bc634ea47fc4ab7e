"""The operator that unpacks a 4-bit weight with the kernels of bitsandbytes."""

from __future__ import annotations

import importlib

import torch
from torch import Tensor

NESTED_BLOCK = 256
"""With double quantization, this many of a weight's scales share a scale of their own."""


@torch.library.custom_op("pipecompile::dequantize_4bit", mutates_args=())
def dequantize_4bit(
    packed: Tensor, scales: list[Tensor], shape: list[int], block: int, kind: str, dtype: torch.dtype
) -> Tensor:
    """`kind` is "nf4" or "fp4". `scales` is one tensor, with an entry for each `block` of weights.

    With double quantization it is four: those entries in 8 bits, their own scales, their code book and their offset.
    """
    importlib.import_module("bitsandbytes")  # which registers its kernels, on a worker too
    kernels, (absmax, *nested) = torch.ops.bitsandbytes, scales
    if nested:
        outer, code, offset = nested
        absmax = kernels.dequantize_blockwise.default(absmax, outer, code, NESTED_BLOCK, torch.float32) + offset
    return kernels.dequantize_4bit.default(packed.view(-1, 1), absmax, block, kind, shape, dtype)


@dequantize_4bit.register_fake
def _shape(packed: Tensor, scales: list[Tensor], shape: list[int], block: int, kind: str, dtype: torch.dtype) -> Tensor:
    return packed.new_empty(shape, dtype=dtype)
