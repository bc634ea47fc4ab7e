"""A stage's graph as a standard GraphModule, for tools that work on torch.fx."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import sympy
from torch import nn
from torch.fx import Graph, GraphModule, Node, Proxy
from torch.fx.node import map_aggregate
from torch.fx.proxy import GraphAppendingTracer

from pipecompile.compat.tracing import trace_expression
from pipecompile.ir.graph import body, context, info, new_graph


def graph_module(source: Graph, symbols: Sequence[sympy.Symbol], name: str) -> GraphModule:
    """It takes the same arguments as the generated function. Size expressions become nodes."""
    graph = new_graph()
    tracer = GraphAppendingTracer(graph)
    proxies = {symbol: Proxy(graph.placeholder(symbol.name), tracer) for symbol in symbols}
    copies: dict[Any, Any] = {context(source): context(graph)}

    def convert(argument: Any) -> Any:
        if isinstance(argument, sympy.Basic) and argument not in copies:
            size = trace_expression(argument, proxies)
            copies[argument] = size.node if isinstance(size, Proxy) else size
        return copies[argument] if isinstance(argument, (Node, sympy.Basic)) else argument

    for node in body(source):
        args, kwargs = map_aggregate((node.args, node.kwargs), convert)
        copies[node] = graph.create_node(node.op, node.target, args, kwargs, name=node.name)
        copies[node].meta["info"] = info(node)
    graph.output(None)
    return GraphModule(nn.Module(), graph, class_name=name)
