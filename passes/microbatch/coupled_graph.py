"""Move the coupled part of a step into a graph of its own, which runs once, on the whole batch."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

import torch
from torch.fx import Graph, Node

from pipecompile.ir.ctx import SOURCES, Op
from pipecompile.ir.graph import (
    Coupled,
    Exchanged,
    Joint,
    Merge,
    Phase,
    amend,
    ancestors,
    body,
    call_ctx,
    ctx_key,
    ctx_op,
    info,
    insert,
    tensor_type,
)
from pipecompile.ir.interpreter import copied
from pipecompile.ir.operators import has_effect, storage_of
from pipecompile.passes.analysis.batch_axis import merge_of
from pipecompile.passes.analysis.coupling import WholeBatchCoupling
from pipecompile.passes.analysis.placements import REPLICATE
from pipecompile.passes.analysis.value_names import value_names


def move_to_coupled_graph(joint: Joint, found: WholeBatchCoupling) -> Joint:
    """The driver gathers what the coupled part reads, and scatters what the backward pass reads of it.

    h = mm(x, w); loss = var(h); dh = var_backward(h); dw = mm(x.T, dh)
    becomes   F: h = mm(x, w); gather("h", h)      B: dw = mm(x.T, scattered("dh"))
              coupled: h = gathered("h"); loss = var(h); scatter("dh", var_backward(h))

    `found.of` gets the placements of the body's new nodes.
    """
    nodes, weights = body(joint.graph), found.weights
    names = value_names(nodes)
    sinks = [node for node in nodes if has_effect(node) and node not in found.coupled]
    remaining = set(ancestors(sinks, skip=found.coupled.__contains__))
    results = [node for node in nodes if node in found.coupled and not remaining.isdisjoint(node.users)]
    scattered = {names[node]: Exchanged(tensor_type(node), merge_of(found.of[node])) for node in results}

    inside = found.coupled | found.repeated
    inside.update(insert(node.next, Op.SCATTER, (names[node], node), None) for node in results)
    gathered: dict[str, Exchanged] = {}

    def gather(graph: Graph, value: Node) -> Node:
        reader = next(user for user in value.users if user in inside)
        gathered[names[value]] = Exchanged(tensor_type(value), merge_of(found.of[value]))
        _add_gather(value, names[value], reader, found)
        source = call_ctx(graph, Op.GATHERED, names[value])
        source.meta["info"] = info(value)
        return source

    graph = copied([node for node in body(joint.graph) if node in inside], gather)
    for node in body(graph):
        amend(node, phase=Phase.COUPLED)

    for node in results:
        source = insert(node, Op.SCATTERED, (names[node],), tensor_type(node))
        found.of[source] = found.of[node]
        node.replace_all_uses_with(source)
    _erase_unneeded(joint.graph, inside - found.repeated)
    merges = {ctx_key(node): Merge("first") for node in body(graph) if ctx_op(node) is Op.OUTPUT}
    coupled = Coupled(graph, found.reason, gathered, scattered)
    return replace(joint, coupled=coupled, coupled_weights=weights, merges={**joint.merges, **merges})


def _add_gather(value: Node, name: str, reader: Node, found: WholeBatchCoupling) -> None:
    """A parameter belongs to no stage until an operator reads it. So it is copied at the place of its reader."""
    if ctx_op(storage_of(value)) in SOURCES:
        value = insert(value.next, torch.ops.aten.clone.default, (value,), tensor_type(value))
        value.meta["info"] = replace(info(reader), type=tensor_type(value), phase=Phase.F, by_autograd=False, draw=None)
        found.of[value] = REPLICATE
    is_shared = found.of[value] == REPLICATE
    sink = insert(value.next, Op.GATHER, (name, value), None, **({"once": True} if is_shared else {}))
    sink.meta["info"] = replace(info(value), type=None)
    found.of[sink] = found.of[value]


def _erase_unneeded(graph: Graph, moved: Iterable[Node]) -> None:
    sinks = {node for node in body(graph) if has_effect(node)}.difference(moved)
    needed = set(ancestors(sinks))
    for node in reversed(body(graph)):
        if node not in needed:
            graph.erase_node(node)
