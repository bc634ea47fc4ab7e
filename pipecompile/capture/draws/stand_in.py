"""What the model gets in place of a random number or array whose value the driver will draw."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, NoReturn

import numpy as np
import sympy
from torch.fx import Node

_UNFOLLOWED = """add sub mul truediv floordiv mod pow and or xor matmul divmod radd rsub rmul rtruediv rfloordiv rmod
    rpow rand ror rxor rmatmul neg pos abs invert float int index complex round trunc floor ceil hash repr str format
    reduce_ex setitem contains"""


@dataclass(frozen=True)
class Draw:
    """A value in the prologue."""

    node: Node
    shape: tuple[sympy.Expr, ...] | None
    """None for a number."""
    example: Any
    is_uniform: bool
    """Whether it lies between 0 and 1."""
    decide: Callable[[Node], bool]
    """Answers a branch on a truth value in the prologue."""
    give_up: Callable[[], NoReturn]
    """Starts the trace again, in which this draw is then made another way."""


class DrawnStandIn:
    """It can be compared with a number, or be made a tensor. It has no value, so none can end up in the graph."""

    __slots__ = ("draw",)

    def __init__(self, draw: Draw) -> None:
        self.draw = draw

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For `isinstance`."""
        return type(self.draw.example)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and not name.startswith("__array"):  # libraries look for their protocols
            raise AttributeError(name)
        self.draw.give_up()

    def __bool__(self) -> bool:
        return self._decide(bool)

    def __len__(self) -> int:
        shape = self.draw.shape
        if shape is None or len(shape) != 1 or not shape[0].is_Integer:
            self.draw.give_up()
        return int(shape[0])

    def __getitem__(self, index: Any) -> Any:
        if type(index) is not int or not -len(self) <= index < len(self):
            self.draw.give_up()
        return self._number(operator.getitem, index)

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def item(self) -> Any:
        if len(self) != 1:
            self.draw.give_up()
        return self._number(np.ndarray.item)

    def _number(self, function: Callable[..., Any], *arguments: Any) -> Any:
        draw = self.draw
        node = draw.node.graph.call_function(function, (draw.node, *arguments))
        return stand_in_for(replace(draw, node=node, shape=None, example=function(draw.example, *arguments)))

    def _decide(self, function: Callable[..., Any], *numbers: Any) -> bool:
        draw = self.draw
        are_numbers = all(type(number) is not DrawnStandIn and isinstance(number, Real) for number in numbers)
        if draw.shape not in (None, (1,)) or not are_numbers:
            draw.give_up()
        if draw.is_uniform and numbers and not 0 < numbers[0] < 1:
            return bool(function(0.5, *numbers))
        return draw.decide(draw.node.graph.call_function(function, (draw.node, *numbers)))


def stand_in_for(draw: Draw) -> Any:
    """A truth value is decided at once, since nothing can stand in for it in `value is True`."""
    return draw.decide(draw.node) if isinstance(draw.example, (bool, np.bool_)) else DrawnStandIn(draw)


def _comparison(name: str) -> Callable[[DrawnStandIn, Any], bool]:
    return lambda self, other: self._decide(getattr(operator, name), other)


for _name in ("lt", "le", "gt", "ge", "eq", "ne"):
    setattr(DrawnStandIn, f"__{_name}__", _comparison(_name))
for _name in _UNFOLLOWED.split():
    setattr(DrawnStandIn, f"__{_name}__", lambda self, *arguments: self.draw.give_up())
