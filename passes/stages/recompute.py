"""Compute saved values again before the backward pass, instead of holding them."""

from __future__ import annotations

from collections.abc import Collection, Container, Iterable, Sequence
from dataclasses import replace

from torch.fx import Graph, Node

from pipecompile.costs.formulas import is_cheap
from pipecompile.ir.ctx import SOURCES, Op
from pipecompile.ir.graph import Phase, ancestors, body, call_ctx, context, ctx_op, info, new_graph, operands
from pipecompile.ir.operators import is_random, remove_dead_nodes, storage_of
from pipecompile.ir.plan import RECOMPUTE_ALL, RECOMPUTE_CHEAP
from pipecompile.ir.sizes import Sizes
from pipecompile.ir.stage import StageGraphs, StagePlan
from pipecompile.passes.optimize.share_masks import masks_of

_ALWAYS_THERE = (*SOURCES, Op.PREPARED)


def recompute(stage: StageGraphs) -> StageGraphs:
    """Give a stage an R graph, which makes the values of the chosen nodes again from checkpoints.

    F: x = recv("x"); h = relu(mm(x, w)); save("h", h)
    becomes   F: x = recv("x"); checkpoint("x", x); h = relu(mm(x, w))
              R: x = load("x"); h = relu(mm(x, w)); save("h", h)

    R repeats no output, message or buffer update. `seed_random` makes it draw the numbers that F drew.
    """
    if Phase.B not in stage.graphs or not stage.plan.recomputes:
        return stage
    forward = stage.graphs[Phase.F]
    saves = {operands(node)[0]: node for node in body(forward) if ctx_op(node) is Op.SAVE}
    again = _nodes_to_repeat(body(forward), set(map(storage_of, saves)), stage.plan)

    def is_checkpoint(node: Node) -> bool:
        return storage_of(node) not in again and ctx_op(storage_of(node)) not in _ALWAYS_THERE

    dropped = {value for value in saves if storage_of(value) in again}
    needed = set(ancestors(dropped, skip=is_checkpoint))
    checkpoints = {operand for node in needed for operand in operands(node) if is_checkpoint(operand)}
    graph = _graph_of([node for node in body(forward) if node in needed], checkpoints, saves)

    for value in dropped | (checkpoints & saves.keys()):
        forward.erase_node(saves[value])
    for value in [node for node in body(forward) if node in checkpoints]:
        _keep(value, Op.CHECKPOINT)
    remove_dead_nodes(forward)
    graphs = {**stage.graphs, Phase.R: graph}
    return replace(stage, graphs={phase: graphs[phase] for phase in Phase if phase in graphs})


def _nodes_to_repeat(forward: Sequence[Node], saved: Container[Node], plan: StagePlan) -> set[Node]:
    """All operators of the layers that are recomputed whole, and the cheap ones of those recomputed selectively."""
    cheap = [node for node in cheap_to_remake(forward, saved, plan.sizes) if plan.level_of(node) == RECOMPUTE_CHEAP]
    again = {node for node in forward if not ctx_op(node) and plan.level_of(node) == RECOMPUTE_ALL}
    again.update(node for node in remaking(cheap, saved) if not ctx_op(node))
    again.update(_making_masks(again, forward, plan.sizes))
    return again


def cheap_to_remake(forward: Iterable[Node], saved: Container[Node], sizes: Sizes) -> list[Node]:
    """The saved values that cheap operators make from other saved values: norms, activations and dropout masks."""
    within_reach: set[Node] = set()
    found = []
    for node in forward:
        is_made = not ctx_op(node) and within_reach.issuperset(operands(node)) and is_cheap(node, sizes)
        if is_made or node in saved or ctx_op(node) in _ALWAYS_THERE:
            within_reach.add(node)
        if is_made and node in saved:
            found.append(node)
    return found


def remaking(values: Iterable[Node], saved: Container[Node]) -> list[Node]:
    """The nodes that make these values from other saved ones."""
    return ancestors(values, skip=lambda operand: operand in saved)


def _making_masks(readers: Iterable[Node], forward: Iterable[Node], sizes: Sizes) -> list[Node]:
    """The nodes that make these readers' attention masks from the inputs. A mask is too large for a checkpoint."""
    from_inputs: set[Node] = set()
    for node in forward:
        is_made = not ctx_op(node) and from_inputs.issuperset(operands(node)) and not is_random(node)
        if (is_made and is_cheap(node, sizes)) or ctx_op(node) in (Op.INPUT, Op.BUFFER, Op.CONSTANT, Op.PREPARED):
            from_inputs.add(node)
    masks = [mask for reader in readers for mask in masks_of(reader, from_inputs)]
    return [node for node in ancestors(masks) if not ctx_op(node)]


def _graph_of(nodes: Iterable[Node], checkpoints: Container[Node], saves: Collection[Node]) -> Graph:
    graph = new_graph()
    copies: dict[Node, Node] = {}

    def copy_of(node: Node) -> Node:
        if node.op == "placeholder":
            return context(graph)
        if node not in copies:
            if node in checkpoints:
                copies[node] = call_ctx(graph, Op.LOAD, node.name)
            else:
                copies[node] = graph.node_copy(node, copy_of)
            copies[node].name, copies[node].meta["info"] = node.name, replace(info(node), phase=Phase.R)
            if node in saves:
                _keep(copies[node], Op.SAVE)
        return copies[node]

    for node in nodes:
        copy_of(node)
    return graph


def _keep(value: Node, op: Op) -> None:
    with value.graph.inserting_after(value):
        made = call_ctx(value.graph, op, value.name, value)
    made.meta["info"] = replace(info(value), type=None)
