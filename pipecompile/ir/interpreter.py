"""Run a small graph in the driver, usually on the CPU. The ranks run generated source instead."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate

from pipecompile.ir.ctx import Op
from pipecompile.ir.graph import context, new_graph, operands
from pipecompile.ir.sizes import Sizes, concrete

_CPU = torch.device("cpu")


def interpret(
    nodes: Iterable[Node],
    call: Callable[..., Any],
    sizes: Sizes,
    keep: Iterable[Node] = (),
    device_of: Callable[[Node], torch.device] | None = None,
    given: Mapping[Node, Any] | None = None,
) -> list[Any]:
    """Returns the values of the nodes to `keep`. `call(op, key, *arguments)` stands for `ctx`.

    With `device_of`, which places what `ctx` gives, the graph runs where it was traced: some kernels exist only there.
    Operands that are not among the nodes are `given`.
    """
    nodes, keep = list(nodes), list(keep)
    last_reader = {operand: node for node in nodes for operand in operands(node)} | dict.fromkeys(keep)
    values: dict[Node, Any] = dict(given or {})

    def real(argument: Any) -> Any:
        if isinstance(argument, Node):
            return values.get(argument)
        return _CPU if isinstance(argument, torch.device) and device_of is None else concrete(argument, sizes)

    with torch.no_grad(), torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
        for node in nodes:
            args, kwargs = map_aggregate((node.args, node.kwargs), real)
            if callable(node.target):
                values[node] = node.target(*args, **kwargs)
            else:
                value = call(Op(node.target), *args[1:], **kwargs)
                if isinstance(value, torch.Tensor):
                    value = value.to(_CPU if device_of is None else device_of(node))
                values[node] = value
            for operand in operands(node):
                if last_reader[operand] is node:
                    del values[operand]
    return [values[node] for node in keep]


def copied(nodes: Iterable[Node], source_for: Callable[[Graph, Node], Node] | None = None) -> Graph:
    """The nodes in a graph of their own. `source_for` adds to it a node in place of an operand that is not listed."""
    graph = new_graph()
    copies: dict[Node, Node] = {}

    def copy_of(operand: Node) -> Node:
        if operand.op == "placeholder":
            return context(graph)
        if operand not in copies:
            assert source_for is not None
            copies[operand] = source_for(graph, operand)
        return copies[operand]

    for node in nodes:
        copies[node] = graph.node_copy(node, copy_of)
    return graph
