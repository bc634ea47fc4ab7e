"""What a rank must know of a block, beside its source, to compile it with Inductor before it has seen any tensor."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import torch


class TensorLayout(NamedTuple):
    """A tensor's type as it was traced. `shape` and `strides` are Python expressions in the block's sizes."""

    dtype: torch.dtype
    shape: str
    strides: str
    on_cpu: bool


class OperatorSpec(NamedTuple):
    """One of a block's operators, other than a view."""

    name: str
    """As in "aten::mm"."""
    is_fusible: bool
    """Whether Inductor may generate code for it. Otherwise it runs the same kernel as under the eager backend."""
    results: tuple[TensorLayout | None, ...]
    """None for one that nothing reads."""
    returns_tuple: bool
    writes: bool
    """Whether it adds into its first operand, which is a weight's gradient."""


@dataclass(frozen=True)
class BlockSpec:
    key: str
    """Blocks with equal keys compute the same, and so share their kernels."""
    symbols: tuple[str, ...]
    needs_device: bool
    parameters: tuple[int | None, ...]
    """For each, the length of its list, or None if it is a single tensor."""
    results: tuple[int | None, ...]
    """Likewise."""
    operands: tuple[TensorLayout, ...]
    """The tensors of all parameters."""
    gradients: frozenset[int]
    """The operands that it writes to."""
    operators: tuple[OperatorSpec, ...]
    """In the order in which the function calls them."""
