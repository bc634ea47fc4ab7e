"""Tell whether two traces of one batch compute the same.

The nodes that depend on the inputs or the parameters must be alike, one by one. What they take from the other nodes,
such as a table of positions, must have the same values, however it is made: one trace may compute it, and the other
slice it from a cache.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_aggregate

from pipecompile.capture import conditions
from pipecompile.capture.conditions import Reader
from pipecompile.capture.leftovers import Formula, are_close
from pipecompile.capture.trace import Trace
from pipecompile.ir.ctx import Op
from pipecompile.ir.graph import body, ctx_key, ctx_op, is_eager, operands
from pipecompile.ir.operators import is_random
from pipecompile.ir.sizes import Sizes, concrete


def compute_the_same(first: Trace, second: Trace, read: Reader, sizes: Sizes) -> bool:
    """Neither may have been through a pass."""
    numbers: dict[Hashable, int] = {}
    ours, theirs = (_Numbered(trace, sizes, numbers) for trace in (first, second))
    if ours.results != theirs.results or ours.steps != theirs.steps or _draws(first) != _draws(second):
        return False
    pairs = {(ours.numbers[a], theirs.numbers[b]): (a, b) for a, b in zip(ours.tables, theirs.tables, strict=True)}
    for (one, other), (a, b) in pairs.items():
        if one != other and not are_close(_value(a, first, read, sizes), _value(b, second, read, sizes)):
            return False
    return True


class _Numbered:
    """A graph in which nodes that compute the same in the same way have the same number."""

    def __init__(self, trace: Trace, sizes: Sizes, known: dict[Hashable, int]) -> None:
        self._sizes = sizes
        self.results = trace.outputs, {index: concrete(size, sizes) for index, size in trace.output_sizes.items()}
        self.numbers: dict[Node, int] = {}
        self.steps: list[int] = []
        """The numbers of the nodes that vary from call to call. They count all tables as alike."""
        self.tables: list[Node] = []
        """The other nodes, wherever one of the steps reads them."""
        varying: set[Node] = set()
        for node in body(trace.joint.graph):
            is_step = ctx_op(node) not in (None, Op.CONSTANT, Op.BUFFER) or is_random(node)
            tables = []
            if is_step or not varying.isdisjoint(operands(node)):
                varying.add(node)
                tables = [operand for operand in operands(node) if operand not in varying]
            if ctx_op(node) is Op.CONSTANT:
                description: Hashable = id(trace.constants[ctx_key(node)])
            else:
                module = trace.joint.eager[ctx_key(node)].call if is_eager(node) else None
                description = node.target, self._arguments(node, tables), module
            self.numbers[node] = known.setdefault(description, len(known))
            if node in varying:
                self.steps.append(self.numbers[node])
                self.tables += tables

    def _arguments(self, node: Node, tables: list[Node]) -> str:
        def plain(argument: Any) -> Any:
            if not isinstance(argument, Node):
                return concrete(argument, self._sizes)
            return f"table {tables.index(argument)}" if argument in tables else f"node {self.numbers.get(argument)}"

        return repr(map_aggregate((node.args, node.kwargs), plain))


def _draws(trace: Trace) -> list[Hashable]:
    """The steps of its prologue, which hold the probabilities."""
    steps: list[Hashable] = []
    for node in body(trace.prologue.graph) if trace.prologue else ():
        if ctx_op(node) is Op.CONSTANT:
            steps.append(repr(trace.constants[ctx_key(node)].tolist()))
        else:
            steps.append((node.target, repr((node.args, node.kwargs))))
    return steps


def _value(node: Node, trace: Trace, read: Reader, sizes: Sizes) -> Tensor:
    return Formula(conditions.extract(node), trace.constants).evaluate(read, sizes)
