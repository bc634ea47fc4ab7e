"""Turn slices by the variable of a `range` into chunks.

In round j the variable is `step * j`, with a symbol for j. These have a meaning, and any other use of j has none:

    x[k*j : k*j + k]    x[k*j : min(k*j + k, len(x))]    x.narrow(0, k*j, min(k, len(x) - k*j))    the chunk
    min(k*j + k, len(x)) - k*j                                                                     its length
    x[j]                                                                                           the row
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import sympy
import torch
from torch import SymInt, Tensor

from pipecompile.capture.loops.chunker import Chunker, Loop
from pipecompile.compat import tracing
from pipecompile.ir.chunks import Chunking
from pipecompile.ir.sizes import size_symbol


class _Round(NamedTuple):
    loop: Loop
    number: int


class Slices:
    def __init__(self, shapes: tracing.SymbolicShapes, chunker: Chunker) -> None:
        self._shapes, self._chunker = shapes, chunker
        self.positions: dict[sympy.Symbol, _Round] = {}
        self._covered: dict[tuple[Loop, sympy.Expr], Any] = {}
        """How many entries a loop goes through in chunks of a size."""

    def position(self, step: Any, loop: Loop, index: int) -> Any:
        """The variable of a `range` in one round."""
        symbol = size_symbol(f"round{len(self.positions)}")
        self.positions[symbol] = _Round(loop, index)
        return step * self._shapes.temporary(symbol, 2)

    def has_position(self, value: Any) -> bool:
        return bool(self.positions and self._positions_in(value))

    def check_unobserved(self, observed: set[sympy.Symbol]) -> None:
        assumed = observed.union(*(guard.free_symbols for guard in self._shapes.temporary_guards()))
        for symbol in assumed & self.positions.keys():
            raise self.positions[symbol].loop.error("what is computed depends on the number of the round")

    def call(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """Call a torch function whose arguments have a position."""
        if func in (torch.narrow, Tensor.narrow) and len(args) == 4 and self.has_position(args[2]):
            tensor, dim, start, length = args
            return self._chunk(tensor, dim % tensor.ndim, start, start + length)
        if func in (Tensor.__getitem__, Tensor.__setitem__):
            args = *self._indexed(args[0], args[1] if isinstance(args[1], tuple) else (args[1],)), *args[2:]
        return func(*self._with_lengths(args), **{name: self._with_lengths(value) for name, value in kwargs.items()})

    def _indexed(self, tensor: Tensor, index: tuple[Any, ...]) -> tuple[Tensor, tuple[Any, ...]]:
        """A chunk, and the index that then remains."""
        for at, item in enumerate(index):
            before, after = index[:at], index[at + 1 :]
            if isinstance(item, slice) and self.has_position(item.start) and item.step is None:
                counts_back = len(before) == 1 and before[0] is ...
                dim = tensor.ndim - 1 - len(after) if counts_back else at
                if not _are_slices(after if counts_back else before):
                    break
                return self._chunk(tensor, dim, item.start, item.stop), (*before, slice(None), *after)
            if at == 0 and isinstance(item, SymInt) and self._shapes.expression(item) in self.positions:
                loop, number = self._round_of(item)
                return self._chunker.row(loop, number, tensor), after
            if at == 0 and isinstance(item, slice) and item.start is None and self.has_position(item.stop):
                return self._chunker.buffer(tensor, self._measured_by(item.stop).length), index
        return tensor, index

    def _chunk(self, tensor: Tensor, dim: int, start: Any, stop: Any) -> Tensor:
        loop, number = self._round_of(start)
        (position,) = self._positions_in(start)
        begin, end, length = self._shapes.expression(start), self._shapes.expression(stop), tensor.shape[dim]
        step = sympy.expand(begin / position)
        ends = tracing.alternatives_of_minimum(end)
        limits = ends - {sympy.expand(begin + step)}
        if step.has(position) or limits == ends or not all(self._reaches(limit, length) for limit in limits):
            raise loop.error("the slices are not chunks of one size")
        if (loop, step) not in self._covered:
            self._covered[loop, step] = loop.rounds * self._shapes.size(step)
        covered = self._covered[loop, step]
        is_whole = not isinstance(covered, Tensor) and covered >= length
        return self._chunker.chunk(loop, number, tensor, dim, step, None if is_whole else covered)

    def _reaches(self, limit: sympy.Expr, length: Any) -> bool:
        return limit.free_symbols.isdisjoint(self.positions) and bool(self._shapes.size(limit) >= length)

    def _measured_by(self, size: Any) -> Chunking:
        """The chunks whose length a size is: the least of `k` and `length - k*j`."""
        loop, (position,) = self._round_of(size).loop, self._positions_in(size)
        choices = tracing.alternatives_of_minimum(self._shapes.expression(size))
        for step in choices if len(choices) == 2 else ():
            (rest,) = choices - {step}
            length = sympy.expand(rest + step * position)
            if not step.has(position) and not length.has(position):
                return self._chunker.measured(loop, length, step)
        raise loop.error("the loop's variable is used for more than taking a chunk")

    def _with_lengths(self, value: Any) -> Any:
        if not self.has_position(value):
            return value
        if isinstance(value, slice):
            return slice(*self._with_lengths((value.start, value.stop, value.step)))
        if isinstance(value, (tuple, list)):
            return (list if isinstance(value, list) else tuple)(map(self._with_lengths, value))
        start, stop = self._measured_by(value).bounds(self._round_of(value).number)
        return self._shapes.size(stop - start)

    def _round_of(self, value: Any) -> _Round:
        return self.positions[next(iter(self._positions_in(value)))]

    def _positions_in(self, value: Any) -> set[sympy.Symbol]:
        if isinstance(value, tracing.SYMBOLIC):
            return self._shapes.expression(value).free_symbols & self.positions.keys()
        parts = (value.start, value.stop, value.step) if isinstance(value, slice) else value
        return set().union(*map(self._positions_in, parts)) if isinstance(parts, (tuple, list)) else set()


def _are_slices(items: tuple[Any, ...]) -> bool:
    return all(isinstance(item, slice) for item in items)
