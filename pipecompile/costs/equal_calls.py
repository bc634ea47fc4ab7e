"""Find the nodes that make equal calls. A model repeats its layers, so most nodes need no cost of their own."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import sympy
from torch.fx import Node

from pipecompile.costs.benchmark import is_cold, is_saved
from pipecompile.costs.formulas import is_free
from pipecompile.costs.operand_rules import is_forward_state
from pipecompile.ir.ctx import Op
from pipecompile.ir.graph import ctx_op, info, is_eager, operands

EqualCalls = Mapping[Node, Node]
"""For each node, in the graph's order, the first one that has the same formulas and the same benchmark."""


def find_equal_calls(nodes: Iterable[Node]) -> EqualCalls:
    firsts: dict[object, Node] = {}
    return {node: firsts.setdefault(_key(node), node) for node in nodes}


def _key(node: Node) -> object:
    """All that a node's cost depends on, as a hashable value."""
    if is_free(node):
        return None
    if is_eager(node):
        return node
    inputs = operands(node)

    def describe(argument: Any) -> object:
        if isinstance(argument, Node):
            source = None
            if is_forward_state(argument, node):
                source = _key(operands(argument)[0]), argument.args[1]
            return inputs.index(argument), info(argument).type, is_cold(argument, node), source
        if isinstance(argument, (tuple, list)):
            return tuple(map(describe, argument))
        return argument if isinstance(argument, sympy.Basic) else repr(argument)

    args = inputs if ctx_op(node) is Op.ACCUMULATE else node.args  # the weight's name does not matter
    return node.target, describe(args), describe(list(node.kwargs.items())), info(node).type, is_saved(node)
