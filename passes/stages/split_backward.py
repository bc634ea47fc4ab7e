"""Divide the backward pass into B, which the previous stage waits for, and W, which nothing waits for."""

from __future__ import annotations

from torch.fx import Node

from pipecompile.ir.ctx import Op
from pipecompile.ir.graph import Joint, Phase, amend, body, ctx_op, info, is_eager, operands
from pipecompile.ir.operators import is_getitem
from pipecompile.passes.analysis.units import Units, floating_nodes


def split_backward(joint: Joint, units: Units) -> Joint:
    """Move the weight gradients out of the backward pass, so that they can fill idle time.

    backward: dx = dy @ w; w.grad += dy.T @ x
    becomes   B: dx = dy @ w      W: w.grad += dy.T @ x

    B is all that an earlier unit needs. That does not depend on the cuts, so the costs of units add up to stages'.
    """
    floating = floating_nodes(joint)
    backward = [node for node in body(joint.graph) if info(node).phase.is_backward and node not in floating]
    needed: set[Node] = set()
    for node in reversed(backward):
        if any(user in needed or units.of(user) < units.of(node) for user in node.users):
            needed.add(node)
    for node in backward:
        maker = operands(node)[0] if is_getitem(node) else node
        if ctx_op(node) is Op.ACCUMULATE and is_getitem(part := operands(node)[0]) and is_eager(operands(part)[0]):
            maker = operands(part)[0]  # or the weight's whole gradient would be held until W
        amend(node, phase=Phase.B if maker in needed else Phase.W)
    return joint
