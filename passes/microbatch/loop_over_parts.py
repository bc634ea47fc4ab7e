"""Where rows interact, treat each micro-batch as a batch of its own."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch.fx import Node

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
from pipecompile.passes.analysis.row_rules import SHARE, row_axes, row_axis
from pipecompile.passes.microbatch.epilogue import move_to_epilogue, pooled_and_after


def loop_over_parts(joint: Joint, reason: str) -> Joint:
    """The step of an eager loop, with each loss weighted by its share of the rows. With one micro-batch that is exact.

    loss = contrast(x); backward(loss, 1)   becomes   loss = contrast(x); backward(loss, b/batch)

    A loop would update a buffer once for each micro-batch, so a graph that does so from its rows is not split at all.
    """
    late = pooled_and_after(joint.graph)
    nodes = [node for node in body(joint.graph) if node not in late]
    merges = {ctx_key(node): _merge_of(operands(node)[0]) for node in nodes if ctx_op(node) is Op.OUTPUT}
    joint = move_to_epilogue(replace(joint, merges=merges), late, lambda node: Merge("first"))
    if not joint.trains or joint.unsplittable is not None:
        return replace(joint, unsplittable=joint.unsplittable or reason)
    for update in (node for node in nodes if ctx_op(node) is Op.UPDATE):
        if any(
            is_random(each) or (ctx_op(each) is Op.INPUT and ctx_key(each) in joint.split_inputs)
            for each in ancestors([update])
        ):
            return replace(joint, unsplittable=f"{reason}, and the buffer {ctx_key(update)} follows them")

    for seed in (node for node in nodes if ctx_op(node) is Op.INPUT and ctx_key(node) == LOSS_GRADIENT):
        share = insert(seed.next, torch.ops.aten.mul.Tensor, (seed, SHARE), tensor_type(seed))
        share.meta["info"] = info(seed)
        seed.replace_all_uses_with(share, delete_user_cb=lambda user, share=share: user is not share)  # type: ignore[misc]
    return replace(joint, cross_sample=CrossSample(reason, "step"))


def _merge_of(value: Node) -> Merge:
    result = tensor_type(value)
    if (axis := row_axis(result)) is not None:
        return Merge("concatenate", axis)
    return Merge("mean" if result.dtype.is_floating_point and not row_axes(result) else "list")
