"""Give each gradient the symbolic shape of its tensor.

Autograd asks only that the two are equal in the traced batch. The derivative of `scores.chunk(2)` has `2*((b + 1)//2)`
rows, and that of a loop over the rows has 8. Every gradient before it would inherit that size, in which the passes
cannot find the rows.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

import sympy
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from pipecompile.compat import tracing
from pipecompile.ir.sizes import has_rows


def keep_gradient_shapes(function: Any, shapes: tracing.SymbolicShapes) -> RemovableHandle:
    """Make an autograd node reshape such a gradient where it is computed, before it is added to any other."""
    return function.register_hook(partial(_reshaped, shapes, function.next_functions))


def _reshaped(
    shapes: tracing.SymbolicShapes, receivers: Sequence[tuple[Any, int]], gradients: Sequence[Tensor | None], _: Any
) -> tuple[Tensor | None, ...]:
    results = []
    for gradient, (receiver, index) in zip(gradients, receivers, strict=True):
        if gradient is not None and receiver is not None:
            wanted = tracing.gradient_shape(receiver, index)
            with tracing.without_function_modes():
                given = gradient.shape
            if any(map(differ_in_rows, map(shapes.expression, given), map(shapes.expression, wanted))):
                gradient = gradient.expand(wanted)  # the result of a view would keep its operand's sizes
        results.append(gradient)
    return tuple(results)


@lru_cache(maxsize=8192)
def differ_in_rows(given: sympy.Expr | int, wanted: sympy.Expr) -> bool:
    """Two multiples of the rows do not, however their factors are written."""
    return given != wanted and (has_rows(given) or has_rows(wanted)) and has_rows(sympy.cancel(given / wanted))
