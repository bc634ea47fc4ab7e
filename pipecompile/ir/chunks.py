"""An axis that a loop of the model goes through in chunks, and the ways in which capture can trace such a loop."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field

import sympy
from torch.fx import Node

from pipecompile.errors import CaptureError

Line = tuple[str, int]
"""A file of the model, and a line in it."""


@dataclass(eq=False)
class Chunking:
    """The graph has `count` chunks of the axis. All have `size` entries but the last, which has the rest."""

    size: sympy.Symbol
    length: sympy.Expr
    count: int
    is_in_order: bool = True
    """False if the chunks have the entries in another order than the model's. Their results may only be summed."""
    lines: set[Line] = field(default_factory=set)
    """Where its loops begin."""
    repeated: set[Node] = field(default_factory=set)
    """The nodes of a round that stands for any number of rounds. None of them may remain."""

    def bounds(self, index: int) -> tuple[sympy.Expr, sympy.Expr]:
        return index * self.size, self.length if index == self.count - 1 else (index + 1) * self.size


class LoopMode(enum.IntEnum):
    ANY_COUNT = 0
    """Three rounds on symbolic chunks stand for any number."""
    COUNTED = 1
    """The real number of rounds, on symbolic chunks."""
    PLAIN = 2
    """As Python would run it."""


class LoopError(CaptureError):
    """The loops that begin on these lines must be traced in a plainer mode. The compiler does so; no user sees this."""

    def __init__(self, reason: str, lines: set[Line], mode: LoopMode = LoopMode.PLAIN) -> None:
        super().__init__(reason)
        self.lines, self.mode = lines, mode
