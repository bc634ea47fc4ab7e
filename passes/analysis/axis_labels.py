"""What a rule of `axis_rules.py` is given, and what it answers."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from torch.fx import Node

from pipecompile.passes.analysis.placements import ReduceOp, Shape

Dims = Sequence[Hashable]
"""The labels of a tensor's first dimensions. Any further dimensions are needed whole."""


class TensorArgument(NamedTuple):
    name: str
    """In the operator's schema. The tensors of a list share it."""
    node: Node
    shape: Shape


class OperatorCall(NamedTuple):
    given: dict[str, Any]
    """All the arguments, by name."""
    operands: list[TensorArgument]
    results: list[Shape]

    @property
    def rank(self) -> int:
        """That of the first operand."""
        return len(self.operands[0].shape)


class AxisLabels(NamedTuple):
    """One `Dims` for each operand and each result of a call."""

    operands: Sequence[Dims]
    results: Sequence[Dims]
    reduce_op: ReduceOp | None = None
    """What the operator does along an axis that no result has."""
    addend: str | None = None
    """The argument that is added after that reduction, such as a bias."""


def broadcast(shape: Shape, labels: Dims) -> Dims:
    """The labels of a tensor that is broadcast to one with these."""
    padded = [None] * len(shape) + list(labels)
    aligned = padded[len(labels) :]
    return [None if size == 1 else label for size, label in zip(shape, aligned, strict=True)]
