"""Add weight gradients into place, without first computing them whole."""

from __future__ import annotations

import sympy
import torch
from torch.fx import Node

from pipecompile.ir.ctx import Op
from pipecompile.ir.graph import Joint, TensorType, body, ctx_key, ctx_op, insert, operands, tensor_type
from pipecompile.ir.operators import arguments, cast_source, op_name, remove_dead_nodes
from pipecompile.ops.operators import MIXED_ADDMM

aten = torch.ops.aten


def fuse_accumulation(joint: Joint) -> Joint:
    """Spare a weight-sized temporary, and a pass over it, for every micro-batch.

    accumulate(w, mm(dy.T, x))                           becomes   addmm_(grad(w), dy.T, x)
    accumulate(w, embedding_dense_backward(dy, ids))     becomes   index_add_(grad(w), 0, ids, dy)

    In mixed precision the factors have 16 bits and the gradient 32, and the first becomes pipecompile.addmm_.
    """
    nodes = body(joint.graph)
    dtypes = {ctx_key(node): tensor_type(node).dtype for node in nodes if ctx_op(node) is Op.WEIGHT}
    dtypes.update(joint.gradient_dtypes)
    for sink in nodes:
        if ctx_op(sink) is Op.ACCUMULATE and ctx_key(sink) in dtypes and _fuse(sink, dtypes[ctx_key(sink)]):
            joint.graph.erase_node(sink)
    remove_dead_nodes(joint.graph)
    for node in body(joint.graph):
        if node.target == Op.EAGER_BACKWARD.value:  # a parameter that the module does not use must get no gradient
            parts = [part for part in node.users if all(ctx_op(user) is Op.ACCUMULATE for user in part.users)]
            node.update_kwarg("optional", [part.args[1] for part in parts])
    return joint


def _fuse(sink: Node, dtype: torch.dtype) -> bool:
    """`dtype` is that in which the gradient adds up."""
    source, is_transposed = _source_of(operands(sink)[0])
    given = tensor_type(source).dtype
    is_mixed = given.itemsize == 2 and dtype is torch.float32
    is_lookup = op_name(source) == "embedding_dense_backward" and not is_transposed and _adds_rows(source, dtype)
    if len(source.users) > 1 or not (given is dtype or is_mixed) or not (is_lookup or op_name(source) == "mm"):
        return False
    total = insert(sink, Op.GRAD, (ctx_key(sink),), tensor_type(operands(sink)[0]).dense(dtype=dtype))
    if is_transposed:
        total = insert(sink, aten.t.default, (total,), _transposed(tensor_type(total)))
    if is_lookup:
        _add_rows(sink, total, source)
    else:
        insert(sink, MIXED_ADDMM if is_mixed else aten.addmm_.default, (total, *source.args), None)
    return True


def _source_of(gradient: Node) -> tuple[Node, bool]:
    """What a gradient is made from by transposing and widening, and whether it is the transpose of that."""
    is_transposed = False
    while len(gradient.users) == 1:
        if _is_transpose(gradient):
            is_transposed = not is_transposed
        elif cast_source(gradient, widening=True) is None:
            break
        gradient = operands(gradient)[0]
    return gradient, is_transposed


def _is_transpose(node: Node) -> bool:
    name, given = op_name(node), arguments(node)
    if name not in ("t", "transpose", "permute") or len(tensor_type(node).shape) != 2:
        return False
    if name == "permute":
        return bool(given["dims"][0] % 2 == 1)
    return name == "t" or bool((given["dim0"] - given["dim1"]) % 2 == 1)


def _adds_rows(lookup: Node, dtype: torch.dtype) -> bool:
    """In half precision, adding row by row would round more often than eager does."""
    return not arguments(lookup)["scale_grad_by_freq"] and dtype.itemsize >= 4


def _add_rows(sink: Node, total: Node, lookup: Node) -> None:
    given = arguments(lookup)
    indices, width, dtype = tensor_type(given["indices"]), tensor_type(total).shape[1], tensor_type(total).dtype
    flat_indices, flat_rows = indices.dense([indices.numel]), tensor_type(lookup).dense([indices.numel, width])
    ids = insert(sink, aten.reshape.default, (given["indices"], [-1]), flat_indices)
    rows = insert(sink, aten.reshape.default, (given["grad_output"], [-1, int(width)]), flat_rows)
    if given["padding_idx"] >= 0:
        is_padding = insert(sink, aten.eq.Scalar, (ids, given["padding_idx"]), flat_indices.dense(dtype=torch.bool))
        column = insert(
            sink, aten.unsqueeze.default, (is_padding, 1), indices.dense([indices.numel, sympy.S.One], torch.bool)
        )
        rows = insert(sink, aten.masked_fill.Scalar, (rows, column, 0), flat_rows)
    if flat_rows.dtype is not dtype:
        rows = insert(sink, aten._to_copy.default, (rows,), flat_rows.dense(dtype=dtype), dtype=dtype)
    insert(sink, aten.index_add_.default, (total, 0, ids, rows), None)


def _transposed(matrix: TensorType) -> TensorType:
    return TensorType(matrix.shape[::-1], matrix.strides[::-1], matrix.dtype, matrix.device)
