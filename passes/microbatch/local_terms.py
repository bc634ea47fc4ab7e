"""Compute the coupled terms of a loss within each micro-batch, as `coupled_losses="per_microbatch"` asks."""

from __future__ import annotations

from dataclasses import replace

from torch.fx import Node

from pipecompile.ir.ctx import Op
from pipecompile.ir.graph import Joint, Merge, body, ctx_key, ctx_op, info, operands, tensor_type
from pipecompile.passes.analysis.batch_axis import OnlyIn, is_gradient
from pipecompile.passes.analysis.coupling import LocalCoupling
from pipecompile.passes.analysis.placements import BATCH_AXIS, REPLICATE
from pipecompile.passes.microbatch.shares import scaled


def keep_terms_local(joint: Joint, found: LocalCoupling) -> Joint:
    """Give the coupled terms their own copies of what they share with the exact ones, and weight their gradients.

    count = sum(mask); loss = errors / count + (shares / count)**2
    becomes   count = sum(mask); own = sum(mask); loss = errors / count + (shares / own)**2

    `split_batch` leaves these nodes as they are, and weights a term by b/batch where it meets an exact one.
    """
    copies: dict[Node, Node] = {}
    merges, weights = dict(joint.merges), found.weights
    for node in body(joint.graph):
        if node in found.repeated:
            with joint.graph.inserting_before(node):
                copies[node] = joint.graph.node_copy(node, lambda operand: copies.get(operand, operand))
            found.of[copies[node]] = OnlyIn.MICROBATCH
        elif node in found.coupled:
            for operand in operands(node):
                is_weighted = operand not in found.coupled and found.of[operand] == REPLICATE
                if operand in copies:
                    node.replace_input_with(operand, copies[operand])
                elif is_weighted and info(operand).phase.is_backward and is_gradient(operand):
                    node.replace_input_with(operand, scaled(operand, node))
            if ctx_op(node) is Op.OUTPUT:
                merges[ctx_key(node)] = _merge_of(operands(node)[0])
    return replace(joint, merges=merges, local_terms=found.reason, coupled_weights=weights)


def _merge_of(value: Node) -> Merge:
    """With no placements to go by, an output's shape and dtype decide."""
    result = tensor_type(value)
    if (dim := BATCH_AXIS.dim(result)) is not None:
        return Merge("concatenate", dim)
    return Merge("mean" if result.dtype.is_floating_point and not BATCH_AXIS.dims(result) else "list")
