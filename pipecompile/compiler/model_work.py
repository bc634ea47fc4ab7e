"""The useful work that a plan's times are for: rows, tokens and the model's FLOPs, for throughput and MFU."""

from __future__ import annotations

from typing import NamedTuple

from torch.fx import Node

from pipecompile.compiler.cost_model import microbatch_sizes
from pipecompile.costs.arithmetic import counted_flops
from pipecompile.ir.ctx import Op
from pipecompile.ir.graph import Joint, body, ctx_op, info, is_eager, is_seed, operands, tensor_type
from pipecompile.ir.operators import arguments, op_name
from pipecompile.ir.sizes import ROWS, Sizes, concrete, for_whole_batch, has_rows, lengths
from pipecompile.ir.tokens import PADDED_ROWS, counts_tokens, translated


class ModelWork(NamedTuple):
    """Of the mean micro-batch."""

    rows: float
    tokens: float | None
    """None if the model looks up no sequence in an embedding."""
    counts_padding: bool
    forward_flops: float
    backward_flops: float
    """Without anything that is computed a second time."""


def planned_work(joint: Joint, planned: Sizes, microbatches: int) -> ModelWork:
    """For the whole batch's graph, and so many micro-batches over all replicas, of at most the `planned` sizes."""
    sizes, own = joint.typical_sizes, microbatch_sizes(joint.sizes, microbatches)
    if any(planned[symbol] != own[symbol] for symbol in (ROWS, *lengths(own))):  # a plan for another batch was given
        sizes = _whole_batch(planned, microbatches)

    forward, backward = _model_flops(joint, sizes)
    tokens = _tokens(joint, sizes)
    return ModelWork(
        rows=sizes.get(PADDED_ROWS, sizes[ROWS]) / microbatches,
        tokens=tokens and tokens / microbatches,
        counts_padding=not counts_tokens(sizes),
        forward_flops=forward / microbatches,
        backward_flops=(backward if joint.trains else 2 * forward) / microbatches,
    )


def _whole_batch(microbatch: Sizes, count: int) -> Sizes:
    sizes = dict(microbatch)
    for symbol in filter(has_rows, microbatch):
        sizes[symbol] = sizes[for_whole_batch(symbol)] = microbatch[symbol] * count
    if counts_tokens(microbatch):
        sizes[PADDED_ROWS] = translated(sizes, like={})[ROWS]
    return sizes


def _tokens(joint: Joint, sizes: Sizes) -> int | None:
    """Of the longest sequence that is embedded."""
    if counts_tokens(sizes):
        return sizes[ROWS]
    most = 0
    for node in body(joint.graph):
        if op_name(node) == "embedding" and (indices := tensor_type(arguments(node)["indices"]).numel).has(ROWS):
            most = max(most, concrete(indices, sizes))
    return most if most > sizes[ROWS] else None


def _model_flops(joint: Joint, sizes: Sizes) -> tuple[float, float]:
    """Forward and backward. What the backward pass computes without a gradient is the model's own recomputation."""
    forward = backward = 0.0
    from_gradients: set[Node] = set()
    for node in (*body(joint.graph), *(body(joint.coupled.graph) if joint.coupled else ())):
        if is_seed(node) or ctx_op(node) is Op.SCATTERED or not from_gradients.isdisjoint(operands(node)):
            from_gradients.add(node)
            backward += _flops(node, sizes) * _share_without_recomputation(node)
        elif not info(node).phase.is_backward:
            forward += _flops(node, sizes)
    return forward, backward


def _flops(node: Node, sizes: Sizes) -> float:
    """As is usual for MFU, operators that do a few operations for each element count nothing."""
    flops = info(node).flops if is_eager(node) else counted_flops(node)
    return 0 if flops is None else concrete(flops, sizes)


def _share_without_recomputation(node: Node) -> float:
    """Some derivatives repeat a part of the forward pass inside one operator, and their formulas count that."""
    name = op_name(node)
    if node.target == Op.EAGER_BACKWARD.value:
        return 2 / 3
    if name.endswith("segment_attention_backward"):
        return 4 / 7
    return 4 / 5 if "attention" in name and name.endswith("backward") else 1
