"""Read enough of a tensor's memory to notice most writes, in a few microseconds."""

from __future__ import annotations

import ctypes

import numpy as np
import torch
from torch import Tensor

WHOLE_BYTES, SAMPLED_BYTES = 2**14, 2**9


def sampled_bytes(tensor: Tensor) -> bytes:
    """All of a small tensor's bytes, and evenly spaced ones of a larger one. Empty unless it is on the CPU."""
    if not tensor.is_cpu or tensor.layout != torch.strided or not tensor.data_ptr():
        return b""
    available = tensor.untyped_storage().nbytes() - int(tensor.storage_offset()) * tensor.itemsize
    size = max(min(tensor.nbytes, available), 0)
    if size <= WHOLE_BYTES:
        return ctypes.string_at(tensor.data_ptr(), size)
    memory = np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(tensor.data_ptr()))
    return memory[:: size // SAMPLED_BYTES | 1].tobytes()  # an odd step meets every byte of an element
