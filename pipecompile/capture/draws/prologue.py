"""What the driver does before each call of a model that draws random numbers in Python."""

from __future__ import annotations

from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph

from pipecompile.capture.answers import Reader
from pipecompile.capture.batch import Shapes
from pipecompile.capture.python_state import Snapshot, global_random_state
from pipecompile.ir.ctx import Op
from pipecompile.ir.graph import body
from pipecompile.ir.interpreter import interpret
from pipecompile.ir.sizes import Sizes


@dataclass(frozen=True)
class GradientPaths:
    """Autograd's graph, with numbers for its vertices. The loss is vertex 0."""

    successors: Sequence[Sequence[int]]
    detours: Mapping[int, tuple[str, Sequence[int]]]
    """For the result of a layer that may be skipped: its gate, and its successors while that is closed."""
    weights: Mapping[int, str]

    def reached(self, closed_gates: Container[str]) -> set[int]:
        reached, pending = {0}, [0]
        while pending:
            vertex = pending.pop()
            successors = self.successors[vertex]
            if vertex in self.detours and self.detours[vertex][0] in closed_gates:
                successors = self.detours[vertex][1]
            pending += [successor for successor in successors if successor not in reached]
            reached.update(successors)
        return reached


@dataclass(frozen=True)
class Prologue:
    """Makes the model's draws in the model's order, and from the generators that it uses."""

    graph: Graph
    """Its outputs are inputs of the joint graph, under the same names."""
    shapes: Shapes
    """Of the arrays among them."""
    paths: GradientPaths | None

    def run(self, read: Reader, sizes: Sizes) -> dict[str, Tensor]:
        drawn: dict[str, Tensor] = {}

        def call(op: Op, name: str, value: Any = None) -> Tensor | None:
            if op is not Op.OUTPUT:
                return read(op, name)
            drawn[name] = torch.tensor(value, device="cpu")
            return None

        interpret(body(self.graph), call, sizes)
        return drawn

    def skipped_weights(self, drawn: Mapping[str, Tensor]) -> list[str]:
        """The parameters that the graph has a gradient for, and that eager would give none after these draws."""
        if self.paths is None:
            return []
        reached = self.paths.reached({gate for gate, _ in self.paths.detours.values() if not drawn[gate]})
        return [name for vertex, name in self.paths.weights.items() if vertex not in reached]


@contextmanager
def keeping_generators() -> Iterator[None]:
    """Afterwards the global generators are as they were."""
    generators = Snapshot(global_random_state())
    try:
        with torch.random.fork_rng([]):
            yield
    finally:
        generators.restore()
