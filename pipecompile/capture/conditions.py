"""Values that the model reads in Python, such as `if mask.all():`.

One that depends on the inputs alone is computed from the real batch. The trace then holds for every batch that
gives the same value, which is checked before each step.
"""

from __future__ import annotations

import operator
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from pipecompile.capture.answers import AnswerCache
from pipecompile.capture.answers import Reader as Reader
from pipecompile.ir.ctx import Op
from pipecompile.ir.graph import ancestors, body, ctx_key, ctx_op, is_drawn, is_eager, is_seed, operands
from pipecompile.ir.interpreter import copied, interpret
from pipecompile.ir.operators import is_random, op_name
from pipecompile.ir.sizes import Sizes

_COMPARISONS = {"lt": operator.lt, "le": operator.le, "gt": operator.gt, "ge": operator.ge}


@dataclass(frozen=True)
class Condition:
    """A value that Python read while the model was traced, and how to compute it for another batch."""

    graph: Graph
    """Its last node computes the value."""
    value: Any
    place: str

    @property
    def complaint(self) -> str:
        return f"a value that Python reads at {self.place} changed"

    def holds(self, read: Reader, sizes: Sizes) -> bool:
        return self._answers.find(self._gives_value, read, sizes)

    @cached_property
    def _answers(self) -> AnswerCache:
        return AnswerCache(self.graph)

    def _gives_value(self, read: Reader, sizes: Sizes) -> bool:
        value = evaluate(self.graph, read, sizes)
        if isinstance(value, Tensor):
            return value.shape == self.value.shape and torch.equal(value, self.value)
        return bool(value == self.value)


def depends_on(node: Node) -> str | None:
    """What keeps a value from being known before the step, if anything does."""
    for earlier in ancestors([node]):
        if cause := unknown_source(earlier):
            return cause
    return None


def unknown_source(node: Node) -> str | None:
    """Words for a node whose value is not known before the step, even if its operands are. None for other nodes."""
    if ctx_op(node) is Op.WEIGHT:
        return f"the parameter {ctx_key(node)}"
    if is_random(node) or is_drawn(node):
        return "a random number"
    if is_eager(node):
        return f"the result of {ctx_key(node)}"
    if is_seed(node):
        return "a gradient"
    return None


def foregone(node: Node) -> bool | None:
    """The outcome of `torch.rand(()) < p` and its like where p is 0 or 1, as in layer drop that is turned off."""
    compare = _COMPARISONS.get(op_name(node))
    if compare is None or len(operands(node)) != 1 or op_name(operands(node)[0]) != "rand":
        return None
    threshold = node.args[1]
    if not isinstance(threshold, (int, float)) or 0 < threshold < 1:
        return None
    return compare(0.5, threshold)


def extract(node: Node) -> Graph:
    """Copy a node and all that it reads into a graph of their own."""
    return copied(ancestors([node]))


def signature(graph: Graph) -> Hashable:
    """Equal for graphs that compute the same, whatever their nodes' names."""
    positions = {node: position for position, node in enumerate(graph.nodes)}
    steps = []
    for node in positions:
        arguments = map_arg((node.args, node.kwargs), lambda operand: [positions[operand]])
        steps.append((node.target, repr(arguments)))
    return tuple(steps)


def evaluate(graph: Graph, read: Reader, sizes: Sizes) -> Any:
    """A graph's last value."""
    nodes = body(graph)
    return interpret(nodes, read, sizes, nodes[-1:])[0]


def inputs_of(nodes: Iterable[Node]) -> set[str]:
    """The names of the inputs from which these values are computed."""
    return {ctx_key(node) for node in ancestors(nodes) if ctx_op(node) is Op.INPUT}


def follows_from_inputs(node: Node) -> bool:
    """Whether the batch alone gives a value, with no weight, buffer or random number."""
    return not any(unknown_source(earlier) or ctx_op(earlier) is Op.BUFFER for earlier in ancestors([node]))


def count_by_row(mask: Graph, read: Reader, sizes: Sizes, entries: Sequence[int]) -> list[int]:
    """How many elements a mask selects in each row of the batch, which has so many `entries` of its first axis."""
    value = evaluate(mask, read, sizes)
    if len(value) != sum(entries):
        raise IndexError("the mask has another length")
    totals = [0, *value.unsqueeze(-1).flatten(1).count_nonzero(1).cumsum(0).tolist()]
    return [totals[stop] - totals[start] for start, stop in pairwise(accumulate(entries, initial=0))]
