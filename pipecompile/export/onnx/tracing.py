"""Trace the eval-mode forward pass of a whole batch, with axes that are dynamic only where that is right."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

import sympy
from torch import nn
from torch.fx.node import map_arg

from pipecompile.capture.batch import Batch
from pipecompile.capture.trace import Trace
from pipecompile.compat.logs import quiet_logs
from pipecompile.compat.onnx import exporting
from pipecompile.errors import CaptureError
from pipecompile.export.guessing.resizing import resized
from pipecompile.ir.graph import body, info, is_drawn, result_types
from pipecompile.ir.sizes import BATCH, ROWS, concrete
from pipecompile.passes.canonicalize.simplify import simplify

LARGEST = 2**16
"""Guards beyond it are about the range of integers."""


def eval_trace(model: nn.Module, batch: Batch, capture: Callable[[Batch], Trace]) -> tuple[Trace, Batch]:
    """An ONNX file cannot trace again when a guard fails. So an axis on which the model's code branches is fixed."""

    def trace_of(example: Batch) -> Trace:
        trace = capture(example)
        if drawn := next(filter(is_drawn, body(trace.joint.graph)), None):
            raise CaptureError(
                f"in eval mode the model's Python code uses a random number, at {info(drawn).origin}, which an ONNX "
                "file cannot draw. Draw it only while training."
            )
        return replace(trace, joint=simplify(trace.joint))

    with _evaluating(model), exporting(), quiet_logs():
        trace = None
        if batch.rows == 1:  # a size of 1 has no symbol
            taller = resized(batch, {ROWS: 2})
            with suppress(CaptureError):
                trace, batch = trace_of(taller), taller
        trace = trace or trace_of(batch)
        for symbol in batch.sizes:
            if symbol != BATCH and _branches_on(symbol, trace, batch, trace_of):
                batch = _fixed(batch, symbol)
                trace = trace_of(batch)
    return trace, batch


def _branches_on(symbol: sympy.Symbol, trace: Trace, batch: Batch, trace_of: Callable[[Batch], Trace]) -> bool:
    """A guard is harmless if beyond it the graph is the same, or the model fails, as past its last position."""
    for size in _sizes_beyond_guards(symbol, trace, batch.sizes[symbol]):
        with suppress(CaptureError):
            if _steps(trace_of(resized(batch, {symbol: size}))) != _steps(trace):
                return True
    return False


def _sizes_beyond_guards(symbol: sympy.Symbol, trace: Trace, present: int) -> list[int]:
    """One value of the symbol for each set of guards that can fail together. It is sought near the guards' numbers."""
    shapes = (result.shape for node in body(trace.joint.graph) for result in result_types(node))
    axes = [axis for axis in {axis for shape in shapes for axis in shape} if symbol in axis.free_symbols]
    guards = [guard for guard in trace.guards if symbol in guard.free_symbols]
    numbers = {present, *(abs(int(number)) for guard in guards for number in guard.atoms(sympy.Integer))}
    nearby = {2 * present, *(number + step for number in numbers for step in (-1, 0, 1))}

    size_breaking: dict[frozenset[sympy.Basic], int] = {}
    for size in sorted(nearby):
        sizes = {**trace.joint.sizes, symbol: size}
        with suppress(ZeroDivisionError):
            # An axis of 1 always traces to another graph, since it broadcasts, and the general one serves it too.
            if axes and 1 < size <= LARGEST and all(concrete(axis, sizes) > 1 for axis in axes):
                broken = frozenset(guard for guard in guards if not concrete(guard, sizes))
                if broken:
                    size_breaking.setdefault(broken, size)
    return list(size_breaking.values())


def _steps(trace: Trace) -> list[object]:
    """A graph in a form that can be compared."""
    place = {node: at for at, node in enumerate(trace.joint.graph.nodes)}
    return [(node.target, map_arg((node.args, node.kwargs), place.__getitem__)) for node in body(trace.joint.graph)]


def _fixed(batch: Batch, symbol: sympy.Symbol) -> Batch:
    size = batch.sizes[symbol]
    shapes = {name: tuple(size if axis == symbol else axis for axis in shape) for name, shape in batch.shapes.items()}
    return replace(batch, shapes=shapes)


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    """Afterwards each submodule is in the mode that it had, which need not be the model's."""
    modes = [(module, module.training) for module in model.modules()]
    try:
        model.eval()
        yield
    finally:
        model.train(modes[0][1])  # it may be overridden, to undo what `eval` did
        for module, mode in modes:
            module.training = mode
