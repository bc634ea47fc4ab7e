"""Values that the model reads in Python, such as `if mask.all():`.

One that depends on the inputs alone is computed from the real batch. The trace then holds for every batch that
gives the same value, which is checked before each step.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate

from pipecompile.ir.graph import ancestors, body, context, label, method, new_graph, operands
from pipecompile.ir.operators import is_random, op_name
from pipecompile.ir.sizes import Sizes, concrete

Reader = Callable[[str, str], Tensor]
"""From a source's `ctx` method and name to its real value."""

_COMPARISONS = {"lt": operator.lt, "le": operator.le, "gt": operator.gt, "ge": operator.ge}


@dataclass(frozen=True)
class Condition:
    graph: Graph
    """Its last node computes the value."""
    value: Any
    place: str

    def holds(self, read: Reader, sizes: Sizes) -> bool:
        value = evaluate(self.graph, read, sizes)
        if isinstance(value, Tensor):
            return value.shape == self.value.shape and torch.equal(value, self.value)
        return bool(value == self.value)


def depends_on(node: Node) -> str | None:
    """What keeps a value from being known before the step, if anything does."""
    for ancestor in ancestors([node]):
        if method(ancestor) == "weight":
            return f"the parameter {label(ancestor)}"
        if is_random(ancestor):
            return "a random number"
    return None


def foregone(node: Node) -> bool | None:
    """The outcome of `torch.rand(()) < p` and its like where p is 0 or 1, as in layer drop that is turned off."""
    compare = _COMPARISONS.get(op_name(node))
    if compare is None or len(operands(node)) != 1 or op_name(operands(node)[0]) != "rand":
        return None
    threshold = node.args[1]
    return compare(0.5, threshold) if isinstance(threshold, (int, float)) and not 0 < threshold < 1 else None


def extract(node: Node) -> Graph:
    """Copy a node and all that it reads into a graph of their own."""
    graph = new_graph()
    copies = {context(node.graph): context(graph)}
    for old in ancestors([node]):
        copies[old] = graph.node_copy(old, copies.__getitem__)
    return graph


def evaluate(graph: Graph, read: Reader, sizes: Sizes) -> Any:
    """Run a graph on the CPU and return its last value."""
    values: dict[Node, Any] = {}

    def real(argument: Any) -> Any:
        if isinstance(argument, Node):
            return values[argument]
        return torch.device("cpu") if isinstance(argument, torch.device) else concrete(argument, sizes)

    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        for node in body(graph):
            if source := method(node):
                values[node] = read(source, label(node)).cpu()
            else:
                args, kwargs = map_aggregate((node.args, node.kwargs), real)
                assert callable(node.target)
                values[node] = node.target(*args, **kwargs)
    return values[node]
