"""What the compiler and the ranks agree on about mixed precision."""

from __future__ import annotations

import torch
from torch import Tensor

MASTER_DTYPE = torch.float32
"""Of a master weight: the copy of a 16-bit weight that an optimizer steps, so that small updates are not lost."""


def is_half(dtype: torch.dtype) -> bool:
    return dtype in (torch.bfloat16, torch.float16)


def restored_master(weight: Tensor, master: Tensor) -> Tensor | None:
    """An earlier master where it rounds to the weight; elsewhere the weight, which has been given a newer value."""
    if not is_half(weight.dtype) or master.shape != weight.shape:
        return None
    master, restored = master.to(weight.device, MASTER_DTYPE), torch.empty_like(weight, dtype=MASTER_DTYPE)
    return torch.where(master.to(weight.dtype) == weight, master, weight, out=restored)
