"""The largest inputs that are made up. They are real tensors, so an absurd size must be refused before it is tried."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from pipecompile.utils.quantities import format_bytes

MAX_INPUT_BYTES = 2**32


def check_input_size(shape: Sequence[int], dtype: torch.dtype) -> None:
    size = math.prod(shape) * dtype.itemsize
    if size > MAX_INPUT_BYTES:
        raise ValueError(
            f"an input of shape {list(shape)} would take {format_bytes(size)}, and the limit for a made-up one is "
            f"{format_bytes(MAX_INPUT_BYTES)}; plan for fewer or smaller rows"
        )
