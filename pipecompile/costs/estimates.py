"""An operator's time from its formulas alone."""

from __future__ import annotations

from torch.fx import Node

from pipecompile.costs.devices import NOMINAL
from pipecompile.costs.equal_calls import EqualCalls
from pipecompile.costs.formulas import flops, is_free, traffic
from pipecompile.costs.head import logit_traffic
from pipecompile.ir.costs import Hardware
from pipecompile.ir.graph import operands, result_types
from pipecompile.ir.sizes import Sizes, concrete

CALL_SECONDS = 5e-6
"""To call an operator from Python. A view takes half of it."""


def estimate(node: Node, sizes: Sizes, hardware: Hardware) -> float:
    """Arithmetic and memory traffic overlap, so the slower counts. A rate that is not given is a typical GPU's."""
    if is_free(node):
        return CALL_SECONDS / 2
    dtypes = (result.dtype for operand in operands(node) for result in result_types(operand))
    typical = NOMINAL["cuda"]
    if any(dtype.is_floating_point and dtype.itemsize <= 2 for dtype in dtypes):
        flop_rate = hardware.flops or hardware.float32_flops or typical.flops
    else:
        flop_rate = hardware.float32_flops or hardware.flops or typical.float32_flops
    byte_rate = hardware.memory_bandwidth or typical.memory_bandwidth
    overlapped = max(concrete(flops(node), sizes) / flop_rate, concrete(traffic(node), sizes) / byte_rate)
    return CALL_SECONDS + overlapped + concrete(logit_traffic(node), sizes) / byte_rate


def estimate_all(calls: EqualCalls, sizes: Sizes, hardware: Hardware) -> dict[Node, float]:
    seconds = {first: estimate(first, sizes, hardware) for first in set(calls.values())}
    return {node: seconds[first] for node, first in calls.items()}
