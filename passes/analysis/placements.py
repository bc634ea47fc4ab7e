"""How the shards of a computation hold a value, in DTensor's words: `Shard`, `Replicate` or `Partial`.

A shard is a micro-batch if the batch axis is divided, and a run of a weight's rows if a layer is.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal

import sympy
from torch.fx import Node

from pipecompile.ir.graph import TensorType
from pipecompile.ir.sizes import row_symbols

Shape = tuple[sympy.Expr, ...]
ReduceOp = Literal["sum", "avg"]


@dataclass(frozen=True)
class Shard:
    """Each shard holds its own part of the tensor's dimension `dim`."""

    dim: int
    outer: sympy.Expr = sympy.S.One
    """The dimension is laid out as [outer, the axis, the rest]. Flattening [s, b] gives `outer` = s for the axis b."""

    # What `index_rules.py` knows besides.
    index_range: sympy.Expr | None = None
    """Set if the tensor holds local indices, as from `arange(b)`: how many there are. Each shard counts from 0, so
    they are right only as an index into a tensor of the same shard.
    """
    sorted_by: Node | None = None
    """The sort that has rearranged the dimension within each shard; or a derivative that may have, in any way."""
    target_sorted_by: Node | None = None
    """The sort that has rearranged the dimension into which the local indices point."""


@dataclass(frozen=True)
class Replicate:
    """Each shard holds the whole value."""


@dataclass(frozen=True)
class Partial:
    """The value is the sum of the shards' values, or with "avg" their mean, weighted by the shards' lengths."""

    reduce_op: ReduceOp = "sum"


Placement = Shard | Replicate | Partial
REPLICATE, PARTIAL = Replicate(), Partial()


@dataclass(frozen=True)
class SymbolicAxis:
    """An axis whose length is a symbol, so that a tensor's shape shows which of its dimensions holds it."""

    symbols_in: Callable[[Any], frozenset[sympy.Symbol]]
    """The symbols of a size that count along this axis: its length, and the elements that a mask selects from it."""

    def dims(self, tensor: TensorType) -> list[int]:
        """The dimensions whose sizes depend on the axis."""
        return [dim for dim, size in enumerate(tensor.shape) if self.symbols_in(size)]

    def dim(self, tensor: TensorType) -> int | None:
        """The one dimension whose size is a multiple of the axis. None if the shape depends on it otherwise, or not."""
        dims = self.dims(tensor)
        if len(dims) != 1:
            return None
        size = tensor.shape[dims[0]]
        factor = quotient(size, self.length_in(size))
        return None if factor is None or self.symbols_in(factor) else dims[0]

    def length_in(self, size: sympy.Expr) -> sympy.Symbol:
        """The symbol of which a size is a multiple."""
        return min(self.symbols_in(size), key=str)


BATCH_AXIS = SymbolicAxis(row_symbols)


@lru_cache(maxsize=8192)
def quotient(size: sympy.Expr, divisor: sympy.Expr | int) -> sympy.Expr | None:
    """None unless it is an integer for all values of the symbols."""
    result = size / divisor
    if result.is_Mul and result.has(sympy.Add):
        result = sympy.cancel(result)
    return result if result.is_integer else None
