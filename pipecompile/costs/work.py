"""What a call does, in numbers that hold on any device. `estimates.py` turns them into seconds."""

from __future__ import annotations

from typing import NamedTuple

from torch.fx import Node

from pipecompile.costs.arithmetic import attention_shape
from pipecompile.costs.formulas import flops, is_free, traffic
from pipecompile.costs.head import chunk_traffic, head_launches, logit_traffic
from pipecompile.ir.graph import operands, result_types
from pipecompile.ir.operators import op_name
from pipecompile.ir.sizes import Sizes, concrete
from pipecompile.ops.head import HEADS


class AttentionShape(NamedTuple):
    keys: float
    """How many a query sees, on average."""
    features: int
    """Of a head."""
    is_backward: bool


class Work(NamedTuple):
    flops: float = 0
    traffic: float = 0
    """Bytes that move while the arithmetic runs."""
    serial_traffic: float = 0
    """Bytes that kernels with little arithmetic move."""
    launches: float = 0
    """A view has none, and the operators of a fused kernel share one."""
    is_half: bool = False
    """Whether the arithmetic is on floats of 16 bits or fewer."""
    attention: AttentionShape | None = None


def work_of(node: Node, sizes: Sizes) -> Work:
    if is_free(node):
        return Work()
    dtypes = (result.dtype for operand in operands(node) for result in result_types(operand))
    work = Work(
        flops=concrete(flops(node), sizes),
        traffic=concrete(traffic(node), sizes),
        launches=1,
        is_half=any(dtype.is_floating_point and dtype.itemsize <= 2 for dtype in dtypes),
    )
    if op_name(node) in HEADS:
        return work._replace(
            traffic=work.traffic + chunk_traffic(node, sizes),
            serial_traffic=concrete(logit_traffic(node), sizes),
            launches=head_launches(node, sizes),
        )
    if work.flops and (shape := attention_shape(node)) is not None:
        keys, features = (concrete(size, sizes) for size in shape)
        return work._replace(attention=AttentionShape(keys, features, op_name(node).endswith("backward")))
    return work
