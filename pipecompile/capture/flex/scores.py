"""Compute the scores again in the backward pass, as `flex_attention` does, instead of holding them until then."""

from __future__ import annotations

from collections.abc import Sequence

from torch.fx import Node

from pipecompile.ir.graph import Phase, amend, ancestors, info, operands


def recompute_scores(calls: Sequence[Sequence[Node]], nodes: Sequence[Node]) -> None:
    """Give each call's derivative its own copy of what it reads of that call. `calls` has the forward nodes of each.

    F: p = softmax(mod(q @ kT)); y = p @ v      B: dv = pT @ dy
    becomes   F: the same                       B: p2 = softmax(mod(q @ kT)); dv = p2T @ dy
    """
    call_at = {info(node).position: index for index, call in enumerate(calls) for node in call}
    members = [set(call) for call in calls]
    copies: dict[Node, Node] = {}
    for reader in nodes:
        index = call_at.get(info(reader).position)
        if index is None or not info(reader).phase.is_backward:
            continue
        for operand in operands(reader):
            if operand in members[index]:
                if operand not in copies:
                    _copy_before(reader, operand, members[index], copies)
                reader.replace_input_with(operand, copies[operand])


def _copy_before(reader: Node, value: Node, members: set[Node], copies: dict[Node, Node]) -> None:
    graph = reader.graph
    for node in ancestors([value], skip=lambda operand: operand not in members or operand in copies):
        with graph.inserting_before(reader):
            copies[node] = graph.node_copy(node, lambda operand: copies[operand] if operand in members else operand)
        amend(copies[node], phase=Phase.B, position=info(reader).position)
