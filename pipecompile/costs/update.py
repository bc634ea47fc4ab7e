"""What the optimizer's update costs. It does little arithmetic, so its time is that of the bytes that it moves."""

from __future__ import annotations

from pipecompile.costs.estimates import byte_rate
from pipecompile.ir.costs import Hardware

GRADIENT_PASSES = 5
"""A gradient is cleared, read for its norm, read and written by the clipping, and read by the optimizer."""
STATE_PASSES = 6
"""PyTorch's AdamW runs one kernel after another, which make some 18 passes over the two moments and what it steps."""


def update_seconds(weight: float, gradient: float, state: float, hardware: Hardware) -> float:
    """For so many bytes of each. The weight is read and written once."""
    moved = GRADIENT_PASSES * gradient + 2 * weight + STATE_PASSES * state
    return moved / byte_rate(hardware)
