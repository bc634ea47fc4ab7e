"""Leave for the end of the step what needs the whole batch and leads to no gradient, such as running statistics."""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Graph, Node

from pipecompile.ir.ctx import Op
from pipecompile.ir.graph import (
    Joint,
    Merge,
    Phase,
    amend,
    ancestors,
    body,
    call_ctx,
    ctx_op,
    info,
    insert,
    operands,
    tensor_type,
)
from pipecompile.ir.interpreter import copied
from pipecompile.ir.operators import arguments, is_getitem, op_name, remove_dead_nodes, set_argument
from pipecompile.ir.sizes import ROWS, row_symbols
from pipecompile.ops.running_statistics import is_pooled, pooled_mean, pooled_variance
from pipecompile.passes.analysis.row_rules import row_axis

aten = torch.ops.aten


def pool_statistics(joint: Joint) -> Joint:
    """Let batch norm's running averages move once per step, by the statistics of the whole batch, as in GPipe.

    y, mean, invstd, running_mean, running_var = batch_norm(x, running_mean, running_var)
    becomes   y, mean, invstd = batch_norm(x); running_mean = pooled_mean(running_mean, mean); ...
    """
    nodes = body(joint.graph) if joint.trains else []
    for node in nodes:
        if op_name(node) == "native_batch_norm_backward" and arguments(node)["train"]:
            set_argument(node, "running_mean", None)
            set_argument(node, "running_var", None)
    for node in reversed(nodes):
        if op_name(node) == "_native_batch_norm_legit_functional" and arguments(node)["training"]:
            _pool(node)
    remove_dead_nodes(joint.graph)
    return joint


def _pool(norm: Node) -> None:
    given, types = arguments(norm), info(norm).type
    x = tensor_type(given["input"])
    averages = [part for part in norm.users if part.args[1] in (3, 4) and part.users]
    if row_axis(x) == 1 or row_symbols(x.numel) != {ROWS} or not all(map(_is_only_kept, averages)):
        return
    assert isinstance(types, tuple)
    norm.target, norm.kwargs = aten._native_batch_norm_legit.no_stats, {}
    norm.args = tuple(given[name] for name in ("input", "weight", "bias", "training", "momentum", "eps"))
    amend(norm, type=types[:3])
    for part in averages:
        mean, invstd = (insert(part, operator.getitem, (norm, index), types[index]) for index in (1, 2))
        if part.args[1] == 3:
            part.target, part.args = pooled_mean, (given["running_mean"], mean, given["momentum"])
        else:
            count = x.numel / x.shape[1]
            part.target = pooled_variance
            part.args = (given["running_var"], mean, invstd, given["momentum"], given["eps"], count)


def _is_only_kept(node: Node) -> bool:
    """Whether a running average is read by nothing but its buffer, and the layer's next call."""
    return all(
        ctx_op(user) is Op.UPDATE or (is_pooled(user) and _is_only_kept(user)) or _is_copy(user) for user in node.users
    )


def _is_copy(node: Node) -> bool:
    return op_name(node) in ("copy", "_to_copy") and _is_only_kept(node)


def pooled_and_after(graph: Graph) -> set[Node]:
    found: set[Node] = set()
    for node in body(graph):
        if is_pooled(node) or not found.isdisjoint(operands(node)):
            found.add(node)
    return found


def move_to_epilogue(joint: Joint, late: Collection[Node], merge_of: Callable[[Node], Merge]) -> Joint:
    """What the late nodes read becomes outputs with negative indices, which are the epilogue's inputs."""
    if not late:
        return joint
    merges: dict[int, Any] = dict(joint.merges)

    def handed_over(epilogue: Graph, value: Node) -> Node:
        index = min([0, *merges]) - 1
        is_statistic = is_getitem(value) and any(is_pooled(user) and user.args[0] is not value for user in value.users)
        merges[index] = Merge("spread") if is_statistic else merge_of(value)
        place = (
            next(user for user in value.users if user in late)
            if ctx_op(value) or info(value).phase is Phase.PREPARE
            else value
        )
        insert(value.next, Op.OUTPUT, (index, value), None).meta["info"] = replace(info(place), type=None)
        return call_ctx(epilogue, Op.INPUT, index)

    nodes = ancestors([node for node in body(joint.graph) if node in late], skip=lambda operand: operand not in late)
    epilogue = copied(nodes, handed_over)
    for node in reversed(nodes):
        joint.graph.erase_node(node)
    return replace(joint, merges=merges, epilogue=epilogue)
