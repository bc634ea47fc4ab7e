"""What a call of a model in place asks of a trace. Its loss is not known, so it speaks of the leaves of the output."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import sympy
import torch


@dataclass(frozen=True)
class Request:
    """Leaves go by their indices in `Trace.outputs`."""

    with_grad: bool
    """Whether grad mode is on."""
    results: tuple[int, ...] | None = None
    """The leaves to compute. None is all of them."""
    seeds: tuple[int, ...] = ()
    """The leaves at which the backward pass begins. Their gradients are inputs of the graph."""
    awaits_gradients: bool = False
    """Whether those inputs come only after the caller has seen the results."""
    caches: tuple[str, ...] = ()
    """The arguments that the call updates. With any, its result is a dictionary of them and then the output."""

    @property
    def is_outline(self) -> bool:
        """Whether it only asks what the output looks like."""
        return self.results is None and not self.seeds


class OutputType(NamedTuple):
    shape: tuple[sympy.Basic, ...]
    dtype: torch.dtype
    requires_grad: bool
    same_as: int | None = None
    """An earlier leaf that is this very tensor."""
    made_from: tuple[int, ...] = ()
    """The nearest other leaves through which its gradient flows."""
