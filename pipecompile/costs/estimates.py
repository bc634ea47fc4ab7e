"""An operator's time from its formulas alone."""

from __future__ import annotations

from collections.abc import Iterable

from torch.fx import Node

from pipecompile.costs.devices import NOMINAL
from pipecompile.costs.formulas import flops, is_free, traffic
from pipecompile.ir.costs import Hardware
from pipecompile.ir.graph import operands, result_types
from pipecompile.ir.sizes import Sizes, concrete

CALL_SECONDS = 5e-6
"""To call an operator from Python. A view takes half of it."""


def estimate(node: Node, sizes: Sizes, hardware: Hardware) -> float:
    """Arithmetic and memory traffic overlap, so the slower counts. A rate that is not given is a typical GPU's."""
    if is_free(node):
        return CALL_SECONDS / 2
    typical = NOMINAL["cuda"]
    dtypes = (result.dtype for operand in operands(node) for result in result_types(operand))
    is_narrow = any(dtype.is_floating_point and dtype.itemsize <= 2 for dtype in dtypes)
    rates = (hardware.flops, hardware.float32_flops) if is_narrow else (hardware.float32_flops, hardware.flops)
    flop_rate = next(filter(None, (*rates, typical.flops if is_narrow else typical.float32_flops)))
    byte_rate = next(filter(None, (hardware.memory_bandwidth, typical.memory_bandwidth)))
    return CALL_SECONDS + max(concrete(flops(node), sizes) / flop_rate, concrete(traffic(node), sizes) / byte_rate)


def estimate_all(nodes: Iterable[Node], sizes: Sizes, hardware: Hardware) -> dict[Node, float]:
    return {node: estimate(node, sizes, hardware) for node in nodes}
