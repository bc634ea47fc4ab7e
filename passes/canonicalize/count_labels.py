"""Spell out the mean inside cross-entropy, so that the next pass can see its sum and its count."""

from __future__ import annotations

import operator

import sympy
import torch
from torch.fx import Node

from pipecompile.ir.graph import Joint, body, insert, result_types, tensor_type
from pipecompile.ir.operators import arguments, op_name, remove_dead_nodes
from pipecompile.ir.sizes import has_rows

aten = torch.ops.aten
NONE, MEAN, SUM = 0, 1, 2
"""The values of a loss operator's `reduction` argument."""


def count_labels(joint: Joint, along: sympy.Symbol | None = None) -> Joint:
    """Write a reduced negative log-likelihood as the sum of each label's loss over the count of labels.

    loss, count = nll_loss_forward(x, labels, reduction=mean)
    becomes   count = sum(labels != ignore_index); loss = sum(nll_loss_forward(x, labels, reduction=none)) / count

    The backward operator takes the count as an operand, so it needs no change. This is done for labels that have rows,
    or the length `along`.
    """
    for node in body(joint.graph):
        if op_name(node) in ("nll_loss_forward", "nll_loss2d_forward"):
            given = arguments(node)
            labels = tensor_type(given["target"]).numel
            if given["reduction"] != NONE and (has_rows(labels) or along in labels.free_symbols):
                spell_out_reduction(node)
    remove_dead_nodes(joint.graph)
    return joint


def spell_out_reduction(node: Node) -> None:
    results = _loss_and_count(node)
    for user in list(node.users):
        assert isinstance(user.args[1], int)
        user.replace_all_uses_with(results[user.args[1]])
        node.graph.erase_node(user)
    node.graph.erase_node(node)


def _loss_and_count(node: Node) -> tuple[Node, Node]:
    given = arguments(node)
    labels, class_weights, ignored = given["target"], given["weight"], given["ignore_index"]
    scalar = result_types(node)[0]
    wide = scalar.dense(dtype=torch.promote_types(scalar.dtype, torch.float32))  # a sum overflows half precision
    each = scalar.dense(tensor_type(labels).shape)

    counted = insert(node, aten.ne.Scalar, (labels, ignored), each.dense(dtype=torch.bool))
    if class_weights is not None:
        classes = insert(node, aten.mul.Tensor, (labels, counted), tensor_type(labels).dense())
        weights = insert(node, aten.index.Tensor, (class_weights, [classes]), each)
        counted = insert(node, aten.mul.Tensor, (weights, counted), each)
    count = insert(node, aten.sum.default, (counted,), wide, dtype=wide.dtype)

    assert callable(node.target)
    pair = insert(node, node.target, (given["self"], labels, class_weights, NONE, ignored), (each, scalar))
    losses = insert(node, operator.getitem, (pair, 0), each)
    loss = insert(node, aten.sum.default, (losses,), wide, dtype=wide.dtype)
    if given["reduction"] == MEAN:
        loss = insert(node, aten.div.Tensor, (loss, count), wide)
    if wide != scalar:
        loss, count = (insert(node, aten._to_copy.default, (x,), scalar, dtype=scalar.dtype) for x in (loss, count))
    return loss, count
