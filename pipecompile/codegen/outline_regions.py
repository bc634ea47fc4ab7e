"""Move the operators that Inductor can fuse into functions of their own."""

from __future__ import annotations

import operator
from collections.abc import Container, Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import sympy
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate

from pipecompile.codegen.region_rules import fusible
from pipecompile.ir.ctx import SOURCES, Op
from pipecompile.ir.graph import ancestors, body, context, ctx_op, info, new_graph, operands, result_types
from pipecompile.ir.operators import is_getitem, is_view, op_name, remove_dead_nodes
from pipecompile.ir.region import Region
from pipecompile.ir.stage import StageGraphs
from pipecompile.passes.analysis.value_names import operator_word

MAX_OPERATORS = 48
"""A region holds all its operands until it ends, so a longer one would stray further from the planned memory."""
LOOK_AHEAD = 24
"""Nodes past a run's end that may still join it."""

_FETCHES = (*SOURCES, Op.LOAD, Op.PREPARED, Op.RECV)
_HANDOVERS = (Op.SAVE, Op.CHECKPOINT, Op.SEND, Op.OUTPUT, Op.UPDATE)
_PLAIN_VIEWS = frozenset(
    {"reshape", "t", "transpose", "permute", "expand", "unsqueeze", "select", "slice"}
    | {"split", "split_with_sizes", "unbind"}
)


def outline_regions(stage: StageGraphs) -> StageGraphs:
    """Make each run of fusible operators a call of a region. Equal runs call the same one, so depth costs nothing.

    g = mm(x, w); a = silu(g); save("a", a); h = mul(a, u); y = mm(h, v)
    becomes   g = mm(x, w); a, h = silu_mul(g, u); save("a", a); y = mm(h, v)

    A region reads and returns whole tensors. Views are made where they are read, inside it or outside.
    """
    chosen = fusible(stage)
    known: dict[Hashable, Region] = {}
    return replace(stage, graphs={phase: _outlined(graph, chosen, known) for phase, graph in stage.graphs.items()})


def _outlined(source: Graph, chosen: Container[Node], known: dict[Hashable, Region]) -> Graph:
    graph = new_graph()
    copies = {context(source): context(graph)}
    runs = {run[0]: run for run in _runs(body(source), chosen) if sum(not is_getitem(node) for node in run) > 1}
    inside = {node for run in runs.values() for node in run}

    def copy_of(node: Node) -> Node:
        if node not in copies:
            copies[node] = graph.node_copy(node, copy_of)
            copies[node].name = node.name
        return copies[node]

    for node in body(source):
        if node in runs:
            region, takes, gives = _region(runs[node], known)
            args: tuple[Any, ...] = (region, *region.symbols, *map(copy_of, takes))
            call = graph.call_function(operator.call, args)
            call.meta["info"] = replace(info(node), type=tuple(result_types(each)[0] for each in gives))
            for index, value in enumerate(gives):
                copies[value] = graph.call_function(operator.getitem, (call, index))
                copies[value].name, copies[value].meta["info"] = value.name, info(value)
        elif node not in inside and _is_read_outside(node, inside):
            copy_of(node)
    remove_dead_nodes(graph)
    return graph


def _runs(nodes: Sequence[Node], chosen: Container[Node]) -> Iterator[list[Node]]:
    """Each can run where its first node stands, since only views and `ctx`'s bookkeeping come between its nodes."""
    done: set[Node] = set()
    run: list[Node] = []
    for at, node in enumerate(nodes):
        if node in done or _is_plain_view(node) or ctx_op(node) in (*_FETCHES, *_HANDOVERS):
            continue
        if is_getitem(node):
            done.add(node)
            continue
        if run and (node not in chosen or len(run) >= MAX_OPERATORS):
            for later in nodes[at : at + LOOK_AHEAD] if len(run) < MAX_OPERATORS else ():
                if later in chosen and later not in done and _follows(later, run, done):
                    run += _with_parts(later)
                    done.update(run)
            yield run
            run = []
        run += _with_parts(node) if node in chosen else []
        done.update(_with_parts(node))
    if run:
        yield run


def _with_parts(node: Node) -> list[Node]:
    return [node, *filter(is_getitem, node.users)]


def _follows(node: Node, run: Container[Node], done: Container[Node]) -> bool:
    """Whether it reads the run, and nothing that is still to be computed."""
    bases = list(map(_base, operands(node)))
    return any(base in run for base in bases) and all(base in done or ctx_op(base) in _FETCHES for base in bases)


def _is_plain_view(node: Node) -> bool:
    return is_view(node) and op_name(operands(node)[0] if is_getitem(node) else node) in _PLAIN_VIEWS


def _base(node: Node) -> Node:
    while _is_plain_view(node):
        node = operands(node)[0]
    return node


def _is_read_outside(node: Node, inside: Container[Node]) -> bool:
    """A view is, only if something other than views and the nodes inside reads it."""
    return not _is_plain_view(node) or _has_reader_outside(node, inside)


def _has_reader_outside(node: Node, inside: Container[Node]) -> bool:
    return any(user not in inside and _is_read_outside(user, inside) for user in node.users)


def _region(run: Sequence[Node], known: dict[Hashable, Region]) -> tuple[Region, list[Node], list[Node]]:
    """The region, with the values that it takes and gives."""
    members = set(run)
    nodes = ancestors(run, skip=lambda node: node not in members and not _is_plain_view(node))
    takes = list(dict.fromkeys(each for node in nodes for each in operands(node) if each not in nodes))
    gives = [node for node in run if _has_reader_outside(node, members)]

    places = {node: at for at, node in enumerate([*takes, *nodes])}
    steps = [(node.target, *map_aggregate((node.args, node.kwargs), lambda x: _by_place(places, x))) for node in nodes]
    key = repr(steps), tuple(info(node).type for node in (*takes, *gives)), tuple(places[node] for node in gives)
    if key not in known:
        words = dict.fromkeys(operator_word(node) for node in run if not is_getitem(node))
        name = "_".join([*list(words)[:3], str(len(known))])
        known[key] = Region(f"fused_{name}", _graph_of(nodes, takes, gives), _symbols(nodes, [*takes, *gives]))
    return known[key], takes, gives


def _by_place(places: dict[Node, int], argument: Any) -> Any:
    return f"%{places[argument]}" if isinstance(argument, Node) else argument


def _graph_of(nodes: Sequence[Node], takes: Sequence[Node], gives: Sequence[Node]) -> Graph:
    graph = new_graph()
    copies = {node: graph.placeholder(node.name) for node in takes}
    for node in nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
        copies[node].kwargs = {name: value for name, value in copies[node].kwargs.items() if name != "device"}
    for node, copy in copies.items():
        copy.name, copy.meta["info"] = node.name, info(node)
    graph.output([copies[node] for node in gives]).meta["info"] = replace(info(nodes[-1]), type=None)
    return graph


def _symbols(nodes: Sequence[Node], values: Sequence[Node]) -> tuple[sympy.Symbol, ...]:
    sizes = [size for node in values for each in result_types(node) for size in (*each.shape, *each.strides)]
    for node in nodes:
        map_aggregate((node.args, node.kwargs), sizes.append)
    return tuple(
        sorted({each for size in sizes if isinstance(size, sympy.Basic) for each in size.free_symbols}, key=str)
    )
