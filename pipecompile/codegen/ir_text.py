"""Print graphs node by node, with all that the passes know. Unlike generated code, it hides nothing."""

from __future__ import annotations

from torch.fx import Graph, Node

from pipecompile.codegen.text import call_arguments, citation, literal, type_name
from pipecompile.ir.graph import Joint, body, info, result_types
from pipecompile.ir.operators import is_getitem, op_name
from pipecompile.ir.stage import StageGraphs


def ir_text(graphs: Joint | StageGraphs) -> str:
    if isinstance(graphs, Joint):
        coupled = "" if graphs.coupled is None else "\n" + _graph_text("coupled part", graphs.coupled.graph)
        return _graph_text("joint graph", graphs.graph) + coupled
    texts = [_graph_text(f"stage {graphs.index}, {phase.value}", graph) for phase, graph in graphs.graphs.items()]
    return "\n".join(texts)


def _graph_text(title: str, graph: Graph) -> str:
    """Each line has a node's phase and position, the node, its type and its origin."""
    lines = [f"{title}:"]
    for node in body(graph):
        facts = info(node)
        arguments = [literal(value, _name) for value in call_arguments(node)]
        arguments += [f"{name}={literal(value, _name)}" for name, value in node.kwargs.items()]
        callee = op_name(node) if node.op == "call_method" or is_getitem(node) else node.target
        types = ", ".join(map(type_name, result_types(node)))
        notes = f"{types}  {citation(facts.origin)}" if types else citation(facts.origin)
        target = f"{node.name} = " if node.users else ""
        lines.append(f"  {facts.phase.name:7} {facts.position:5}  {target}{callee}({', '.join(arguments)})  # {notes}")
    return "\n".join(lines) + "\n"


def _name(node: Node) -> str:
    return node.name
