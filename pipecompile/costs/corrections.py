"""Correct the formula of a call that was not timed by how far it was off for similar calls that were."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable

from torch.fx import Node

from pipecompile.costs.estimates import CALL_SECONDS
from pipecompile.costs.formulas import is_guessed
from pipecompile.costs.memory_bound import is_memory_bound
from pipecompile.ir.graph import operands, result_types
from pipecompile.ir.operators import op_name

LEAST_SECONDS = 4 * CALL_SECONDS
"""A shorter call is mostly overhead, and says nothing of the device's rates."""


class Corrections:
    def __init__(self) -> None:
        self._measured: dict[Hashable, float] = defaultdict(float)
        self._estimated: dict[Hashable, float] = defaultdict(float)

    def add(self, node: Node, measured: float, estimated: float) -> None:
        if estimated >= LEAST_SECONDS:
            for kind in _kinds(node):
                self._measured[kind] += measured
                self._estimated[kind] += estimated

    def factor(self, node: Node) -> float:
        for kind in _kinds(node):
            if kind in self._estimated:
                return self._measured[kind] / self._estimated[kind]
        return 1.0


def _kinds(node: Node) -> list[Hashable]:
    """The groups of similar calls, the closest first: the same operator, and then all that the same rate limits."""
    dtypes = [value.dtype for operand in operands(node) for value in result_types(operand)]
    floats = [dtype for dtype in dtypes if dtype.is_floating_point]
    dtype = min(floats, key=lambda dtype: dtype.itemsize, default=None)
    if is_guessed(node):
        return [(op_name(node), dtype)]
    return [(op_name(node), dtype), "memory" if is_memory_bound(node) else ("arithmetic", dtype)]
