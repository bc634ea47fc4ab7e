"""Leave for the end of the step what needs the whole batch and leads to no gradient, such as running statistics."""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection
from dataclasses import replace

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
from pipecompile.passes.analysis.placements import BATCH_AXIS

aten = torch.ops.aten

_MEAN, _INVSTD, _RUNNING_MEAN, _RUNNING_VAR = 1, 2, 3, 4
"""The indices of batch norm's results."""


def pool_statistics(joint: Joint) -> Joint:
    """Let batch norm's running averages move once per step, by the statistics of the whole batch, as in GPipe.

    y, mean, invstd, running_mean, running_var = batch_norm(x, running_mean, running_var)
    becomes   y, mean, invstd = batch_norm(x); running_mean = pooled_mean(running_mean, mean); ...

    `split_batch` then moves the pooling to the epilogue.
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
    averages = [result for result in norm.users if result.args[1] in (_RUNNING_MEAN, _RUNNING_VAR) and result.users]
    is_instance_norm = BATCH_AXIS.dim(x) == 1
    if is_instance_norm or row_symbols(x.numel) != {ROWS} or not all(map(_is_only_kept, averages)):
        return
    assert isinstance(types, tuple)
    norm.target, norm.kwargs = aten._native_batch_norm_legit.no_stats, {}
    norm.args = tuple(given[name] for name in ("input", "weight", "bias", "training", "momentum", "eps"))
    amend(norm, type=types[:_RUNNING_MEAN])
    for average in averages:
        mean = insert(average, operator.getitem, (norm, _MEAN), types[_MEAN])
        invstd = insert(average, operator.getitem, (norm, _INVSTD), types[_INVSTD])
        if average.args[1] == _RUNNING_MEAN:
            average.target, average.args = pooled_mean, (given["running_mean"], mean, given["momentum"])
        else:
            count = x.numel / x.shape[1]
            average.target = pooled_variance
            average.args = (given["running_var"], mean, invstd, given["momentum"], given["eps"], count)


def _is_only_kept(average: Node) -> bool:
    """Whether a running average is read by nothing but its buffer, and the layer's next call."""
    for user in average.users:
        hands_it_on = is_pooled(user) or op_name(user) in ("copy", "_to_copy", "where")
        if ctx_op(user) is not Op.UPDATE and not (hands_it_on and _is_only_kept(user)):
            return False
    return True


def pooled_and_after(graph: Graph) -> set[Node]:
    """The pooled averages, and all that reads them."""
    found: set[Node] = set()
    for node in body(graph):
        if is_pooled(node) or not found.isdisjoint(operands(node)):
            found.add(node)
    return found


def move_to_epilogue(joint: Joint, late: Collection[Node], merge_of: Callable[[Node], Merge]) -> Joint:
    """Move the `late` nodes to a graph that the driver runs after the step. What they read becomes outputs.

    update(peak, amax(h))
    becomes   output(-1, h)       epilogue: update(peak, amax(input(-1)))
    """
    if not late:
        return joint
    merges = dict(joint.merges)

    def handed_over(epilogue: Graph, value: Node) -> Node:
        index = min([0, *merges]) - 1
        merges[index] = Merge("spread") if _is_microbatch_statistic(value) else merge_of(value)
        neighbour = value
        if ctx_op(value) or info(value).phase is Phase.PREPARE:  # it belongs to no stage of its own
            neighbour = next(user for user in value.users if user in late)
        output = insert(value.next, Op.OUTPUT, (index, value), None)
        output.meta["info"] = replace(info(neighbour), type=None)
        return call_ctx(epilogue, Op.INPUT, index)

    nodes = ancestors([node for node in body(joint.graph) if node in late], skip=lambda operand: operand not in late)
    epilogue = copied(nodes, handed_over)
    for node in reversed(nodes):
        joint.graph.erase_node(node)
    return replace(joint, merges=merges, epilogue=epilogue)


def _is_microbatch_statistic(value: Node) -> bool:
    return is_getitem(value) and any(is_pooled(user) and user.args[0] is not value for user in value.users)
