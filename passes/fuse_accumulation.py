"""Add weight gradients into place, without first computing them whole."""

from __future__ import annotations

import sympy
import torch
from torch.fx import Node

from pipecompile.ir.graph import Joint, TensorType, body, insert, label, method, operands, tensor_type
from pipecompile.ir.operators import arguments, op_name, remove_dead_nodes

aten = torch.ops.aten


def fuse_accumulation(joint: Joint) -> Joint:
    """Spare a weight-sized temporary, and a pass over it, for every micro-batch.

    accumulate(w, mm(dy.T, x))                           becomes   addmm_(grad(w), dy.T, x)
    accumulate(w, embedding_dense_backward(dy, ids))     becomes   index_add_(grad(w), 0, ids, dy)

    Under autocast a cast sits between the product and the parameter's dtype, and nothing is fused.
    """
    for sink in body(joint.graph):
        if method(sink) == "accumulate" and _fuse(sink):
            joint.graph.erase_node(sink)
    remove_dead_nodes(joint.graph)
    for node in body(joint.graph):
        if op_name(node) == "ctx.eager_backward":  # a parameter that the module does not use must get no gradient
            parts = [part for part in node.users if all(method(user) == "accumulate" for user in part.users)]
            node.update_kwarg("optional", [part.args[1] for part in parts])
    return joint


def _fuse(sink: Node) -> bool:
    gradient = operands(sink)[0]
    transposed = op_name(gradient) == "t"
    source = operands(gradient)[0] if transposed else gradient
    is_lookup = op_name(source) == "embedding_dense_backward" and not transposed and _adds_rows(source)
    if len(gradient.users) > 1 or len(source.users) > 1 or not (is_lookup or op_name(source) == "mm"):
        return False
    total = insert(sink, "grad", (label(sink),), tensor_type(gradient).dense())
    if transposed:
        total = insert(sink, aten.t.default, (total,), _transposed(tensor_type(total)))
    if is_lookup:
        _add_rows(sink, total, source)
    else:
        insert(sink, aten.addmm_.default, (total, *source.args), None)
    return True


def _adds_rows(lookup: Node) -> bool:
    """In half precision, adding row by row would round more often than eager does."""
    return not arguments(lookup)["scale_grad_by_freq"] and tensor_type(lookup).dtype.itemsize >= 4


def _add_rows(sink: Node, total: Node, lookup: Node) -> None:
    given = arguments(lookup)
    indices, width = tensor_type(given["indices"]), tensor_type(total).shape[1]
    flat_indices, flat_rows = indices.dense([indices.numel]), tensor_type(total).dense([indices.numel, width])
    ids = insert(sink, aten.reshape.default, (given["indices"], [-1]), flat_indices)
    rows = insert(sink, aten.reshape.default, (given["grad_output"], [-1, int(width)]), flat_rows)
    if given["padding_idx"] >= 0:
        is_padding = insert(sink, aten.eq.Scalar, (ids, given["padding_idx"]), flat_indices.dense(dtype=torch.bool))
        column = insert(
            sink, aten.unsqueeze.default, (is_padding, 1), indices.dense([indices.numel, sympy.S.One], torch.bool)
        )
        rows = insert(sink, aten.masked_fill.Scalar, (rows, column, 0), flat_rows)
    insert(sink, aten.index_add_.default, (total, 0, ids, rows), None)


def _transposed(matrix: TensorType) -> TensorType:
    return TensorType(matrix.shape[::-1], matrix.strides[::-1], matrix.dtype, matrix.device)
