"""A part of a stage's graph that Inductor compiles."""

from __future__ import annotations

from dataclasses import dataclass

import sympy
from torch.fx import Graph, Node


@dataclass(frozen=True, eq=False)
class Region:
    """It is called as `operator.call(region, *symbols, *tensors)`, with a tensor for each placeholder after `ctx`.

    Its graph calls no `ctx` method, has no effect, and returns a list of new tensors.
    """

    name: str
    graph: Graph
    symbols: tuple[sympy.Symbol, ...]

    @property
    def takes(self) -> list[Node]:
        return self.graph.find_nodes(op="placeholder")[1:]

    @property
    def gives(self) -> list[Node]:
        return self.graph.output_node().all_input_nodes
