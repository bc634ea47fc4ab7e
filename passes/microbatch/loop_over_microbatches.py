"""Where the loss has a cross-sample dependency, treat each micro-batch as a batch of its own."""

from __future__ import annotations

from dataclasses import replace

import sympy
import torch
from torch.fx import Node

from pipecompile.compat.tracing import IntTrueDiv
from pipecompile.ir.ctx import Op
from pipecompile.ir.graph import (
    LOSS_GRADIENT,
    CrossSample,
    Joint,
    Merge,
    ancestors,
    body,
    ctx_key,
    ctx_op,
    info,
    insert,
    operands,
    tensor_type,
)
from pipecompile.ir.operators import is_random
from pipecompile.ir.sizes import ROWS, for_whole_batch
from pipecompile.passes.analysis.placements import BATCH_AXIS
from pipecompile.passes.microbatch.epilogue import move_to_epilogue, pooled_and_after


def loop_over_microbatches(joint: Joint, reason: str) -> Joint:
    """The step of an eager loop, with each loss weighted by its share of the rows. With one micro-batch that is exact.

    loss = contrast(x); backward(loss, 1)
    becomes   loss = contrast(x); backward(loss, b/batch)

    A loop would update a buffer once for each micro-batch, so a graph that does so from its rows is not split at all.
    """
    late = pooled_and_after(joint.graph)
    nodes = [node for node in body(joint.graph) if node not in late]
    merges = {ctx_key(node): _merge_of(operands(node)[0]) for node in nodes if ctx_op(node) is Op.OUTPUT}
    joint = move_to_epilogue(replace(joint, merges=merges), late, lambda node: Merge("first"))
    if not joint.trains or joint.unsplittable is not None:
        return replace(joint, unsplittable=joint.unsplittable or reason)
    for node in nodes:
        if ctx_op(node) is Op.UPDATE and _differs_between_microbatches(node, joint):
            return replace(joint, unsplittable=f"{reason}, and the buffer {ctx_key(node)} follows them")

    for node in nodes:
        if ctx_op(node) is Op.INPUT and ctx_key(node) == LOSS_GRADIENT:
            _scale_by_share(node)
    return replace(joint, cross_sample=CrossSample(reason, "step"))


def share_of(length: sympy.Symbol) -> sympy.Expr:
    """b/batch for the rows, and likewise for the elements that a mask selects."""
    return IntTrueDiv(length, for_whole_batch(length))


def _differs_between_microbatches(value: Node, joint: Joint) -> bool:
    for node in ancestors([value]):
        if is_random(node) or (ctx_op(node) is Op.INPUT and ctx_key(node) in joint.split_inputs):
            return True
    return False


def _scale_by_share(value: Node) -> None:
    users = list(value.users)
    scaled = insert(value.next, torch.ops.aten.mul.Tensor, (value, share_of(ROWS)), tensor_type(value))
    scaled.meta["info"] = info(value)
    for user in users:
        user.replace_input_with(value, scaled)


def _merge_of(value: Node) -> Merge:
    """With no placements to go by, an output's shape and dtype decide."""
    result = tensor_type(value)
    if (dim := BATCH_AXIS.dim(result)) is not None:
        return Merge("concatenate", dim)
    return Merge("mean" if result.dtype.is_floating_point and not BATCH_AXIS.dims(result) else "list")
