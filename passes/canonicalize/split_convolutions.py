"""Separate the two halves of a convolution's backward operator."""

from __future__ import annotations

from torch.fx import Node

from pipecompile.ir.graph import Joint, body, info, insert
from pipecompile.ir.operators import op_name, remove_dead_nodes


def split_convolutions(joint: Joint) -> Joint:
    """Compute the input's gradient and the weight's with a call each, so that the second can wait for W.

    dx, dw, db = convolution_backward(..., [True, True, True])
    becomes   dx = convolution_backward(..., [True, False, False])
              dw, db = convolution_backward(..., [False, True, True])
    """
    for node in body(joint.graph):
        if op_name(node) == "convolution_backward":
            parts = list(node.users)
            _call_for(node, [part for part in parts if part.args[1] == 0])
            _call_for(node, [part for part in parts if part.args[1] != 0])
    remove_dead_nodes(joint.graph)
    return joint


def _call_for(node: Node, parts: list[Node]) -> None:
    wanted = [any(part.args[1] == index for part in parts) for index in range(3)]
    results = info(node).type
    assert callable(node.target) and isinstance(results, tuple)
    kept = tuple(result if is_wanted else None for result, is_wanted in zip(results, wanted, strict=True))
    call = insert(node, node.target, (*node.args[:-1], wanted), kept)
    for part in parts:
        part.update_arg(0, call)
