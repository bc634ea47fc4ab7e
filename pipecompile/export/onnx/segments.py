"""Divide the stages into segments, so that equal ones are translated only once.

A segment is what one module does between the calls of its submodules: a projection, a norm, the core of an attention.
That is finer than a layer, because a stage often begins or ends inside a layer, and its part of that layer then
consists of the same segments as the whole layers do.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

import sympy
from torch.fx import Node

from pipecompile.codegen.layers import Run, find_layers, split_into_runs
from pipecompile.export.onnx.stages import OnnxStage, symbols_of
from pipecompile.ir.graph import TensorType, info, operands, tensor_type
from pipecompile.ir.operators import is_getitem
from pipecompile.ir.sizes import ROWS, row_symbols


@dataclass(frozen=True, eq=False)
class Segment:
    run: Run
    outputs: Sequence[Node]
    sizes: Sequence[sympy.Expr]
    """The dynamic sizes that it reads off the axes of earlier values. Nearly always they are plain symbols."""

    @cached_property
    def key(self) -> Hashable:
        """Segments with equal keys have the same translation."""
        return self.run.key, tuple(self.run.places[node] for node in self.outputs), tuple(self.sizes)


@dataclass(frozen=True)
class SegmentedStage:
    stage: OnnxStage
    segments: Sequence[Segment]
    axes: dict[sympy.Expr, tuple[Node | str, int]]
    """For each size, an axis that has it: of an input, by its name, or of a segment's output."""


def segment_stages(stages: Sequence[OnnxStage]) -> list[SegmentedStage]:
    runs = [_runs_by_module(stage.steps) for stage in stages]
    counts = Counter(run.key for stage_runs in runs for run in stage_runs)
    return [_segmented(stage, _join_unique(own, counts)) for stage, own in zip(stages, runs, strict=True)]


def lone_segment(step: Node, dynamic: Collection[sympy.Expr]) -> Segment:
    """One operator by itself, to find out whether the exporter can translate it."""
    run = Run("", [step])
    return Segment(run, [step], _sizes_read(run, dynamic))


def selections_in(size: sympy.Basic) -> frozenset[sympy.Symbol]:
    """The symbols that count what a mask selects. Unlike the rows and the lengths, no input of the model shows them."""
    return row_symbols(size) - {ROWS}


def _runs_by_module(steps: Sequence[Node]) -> list[Run]:
    def module_of(node: Node) -> str:
        return info(operands(node)[0] if is_getitem(node) else node).origin.module

    runs = []
    for layer in split_into_runs(steps, find_layers(steps)):
        runs += [Run(module, list(nodes)) for module, nodes in groupby(layer.nodes, module_of)]
    return runs


def _join_unique(runs: Sequence[Run], counts: Counter[Hashable]) -> list[Run]:
    """Join neighbours that occur only once, since the exporter optimizes within a segment alone."""
    joined = []
    for is_unique, neighbours in groupby(runs, lambda run: counts[run.key] == 1):
        if is_unique:
            joined.append(Run("", [node for run in neighbours for node in run.nodes]))
        else:
            joined += neighbours
    return joined


def _segmented(stage: OnnxStage, runs: Sequence[Run]) -> SegmentedStage:
    axes: dict[sympy.Expr, tuple[Node | str, int]] = {}
    for name, tensor in stage.inputs.items():
        for axis, size in enumerate(tensor.shape):
            axes.setdefault(size, (name, axis))

    sizes = []
    for run in runs:
        sizes.append(_sizes_read(run, axes))
        for node, axis, size in _axes_of(run.nodes):
            if selections_in(size):
                axes.setdefault(size, (node, axis))

    needed: set[Node | str] = set(stage.outputs.values())
    for run, read in zip(runs, sizes, strict=True):
        needed.update(run.inputs, (axes[size][0] for size in read))
    segments = []
    for run, read in zip(runs, sizes, strict=True):
        segments.append(Segment(run, [node for node in run.nodes if node in needed], read))
    return SegmentedStage(stage, segments, axes)


def _sizes_read(run: Run, known: Collection[sympy.Expr]) -> list[sympy.Expr]:
    """The known symbols that a run uses. If an input has the axis 2*n and n is not known, then also 2*n itself."""
    symbols = {symbol for node in run.nodes for symbol in symbols_of(node)}
    sizes = set()
    for _, _, size in _axes_of(run.inputs):
        symbols |= size.free_symbols
        if any(symbol not in known for symbol in selections_in(size)):
            sizes.add(size)
    return sorted(sizes | {symbol for symbol in symbols if symbol in known}, key=str)


def _axes_of(nodes: Iterable[Node]) -> Iterable[tuple[Node, int, sympy.Expr]]:
    for node in nodes:
        if isinstance(info(node).type, TensorType):
            for axis, size in enumerate(tensor_type(node).shape):
                yield node, axis, size
