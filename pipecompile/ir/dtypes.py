"""What the compiler and the ranks agree on about mixed precision."""

from __future__ import annotations

import torch

MASTER_DTYPE = torch.float32
"""Of a master weight: the copy of a 16-bit weight that an optimizer steps, so that small updates are not lost."""


def is_half(dtype: torch.dtype) -> bool:
    return dtype in (torch.bfloat16, torch.float16)
