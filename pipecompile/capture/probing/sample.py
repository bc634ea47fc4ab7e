"""One call of an eager module with real operands, and the ways to run it: whole, on some rows, or on shorter ones."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor, nn

from pipecompile.ir.eager import EagerCall, Seeds
from pipecompile.ir.sizes import ROWS, Sizes, concrete, has_rows, row_symbols
from pipecompile.ops import eager

Shape = tuple[sympy.Expr, ...]


class Observation(NamedTuple):
    """A run of the module, and the values that the symbols had in it."""

    sizes: Sizes
    run: eager.ModuleRun


@dataclass(frozen=True)
class Sample:
    call: EagerCall
    values: Sequence[Any]
    """The real operands: tensors, and the numbers that were symbolic sizes."""
    shapes: Sequence[Shape]
    """The operands' symbolic shapes. A number's is empty."""
    arguments: Sequence[Any]
    """The operands as the graph has them: nodes and expressions."""
    sizes: Sizes
    device: torch.device
    is_thorough: bool
    """Whether the module is small enough to copy its weights and to compare its gradients."""

    @cached_property
    def dimensions(self) -> set[sympy.Expr]:
        """Every size that the module can see."""
        of_tensors = {size for shape in self.shapes for size in shape}
        return of_tensors | {argument for argument in self.arguments if isinstance(argument, sympy.Expr)}

    @cached_property
    def row_symbols(self) -> set[sympy.Symbol]:
        """The symbols among those that count rows, or the elements that a mask selects from them."""
        return {symbol for size in self.dimensions for symbol in row_symbols(size)}

    def size(self, expression: Any) -> int:
        return int(concrete(expression, self.sizes))

    def seeded(self) -> AbstractContextManager[None]:
        """Every run gets the same random numbers."""
        return eager.seeded(Seeds(), self.device)

    def try_run(
        self, values: Sequence[Any], prepare: Callable[[nn.Module], object] | None = None
    ) -> eager.ModuleRun | None:
        """Run the module on these operands. None if it raises."""
        with suppress(Exception), self.seeded():
            return eager.run_module(self.call, values, prepare)
        return None

    def try_part(self, changed: Sizes, first_row: int = 0) -> Observation | None:
        """Run the module on operands that are cut down to smaller values of some symbols. None if it raises."""
        sizes = {**self.sizes, **changed}
        values = []
        for value, shape, argument in zip(self.values, self.shapes, self.arguments, strict=True):
            if isinstance(value, Tensor):
                values.append(_cut(value, shape, sizes, first_row))
            else:
                values.append(concrete(argument, sizes))
        run = self.try_run(values)
        return None if run is None else Observation(sizes, run)

    def results_of(self, run: eager.ModuleRun) -> list[Tensor]:
        return eager.results_of(run, self.call.written)


def row_axes(shape: Shape) -> list[int]:
    return [axis for axis, size in enumerate(shape) if has_rows(size)]


def is_close(found: Tensor, expected: Tensor, tolerance: float = 1e-5) -> bool:
    """Whether the norm of the difference is small beside that of `expected`. Integers must be equal."""
    if found.shape != expected.shape or not expected.is_floating_point():
        return torch.equal(found, expected)
    tolerance = max(tolerance, 4 * torch.finfo(expected.dtype).eps)
    found, expected = _finite(found), _finite(expected)
    return bool((found - expected).norm() <= tolerance * expected.norm())


def _finite(tensor: Tensor) -> Tensor:
    return tensor.detach().double().nan_to_num(0, 1e30, -1e30)


def _cut(tensor: Tensor, shape: Shape, sizes: Sizes, first_row: int) -> Tensor:
    for axis, size in enumerate(shape):
        start = first_row * concrete(size, {**sizes, ROWS: 1}) if has_rows(size) else 0
        length = min(concrete(size, sizes), tensor.shape[axis] - start)
        tensor = tensor.narrow(axis, start, length)
    return tensor.contiguous()
