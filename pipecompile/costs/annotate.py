"""Sum the nodes' costs into the table of layers that the planner reads."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from torch.fx import Node

from pipecompile.ir.graph import SOURCES, Phase, info, label, method, operands, result_types, tensor_type
from pipecompile.ir.operators import storage_of
from pipecompile.ir.plan import LayerCost
from pipecompile.ir.sizes import Sizes

OPTIMIZER_BYTES = 8
"""Per trainable parameter, as Adam needs."""


def layer_costs(
    seconds: Mapping[Node, float], unit_of: Callable[[Node], int], output_bytes: Sequence[int], sizes: Sizes
) -> tuple[LayerCost, ...]:
    """`seconds` holds the nodes that belong to a unit, and `output_bytes` what crosses the end of each unit."""
    units: list[list[Node]] = [[] for _ in output_bytes]
    for node in seconds:
        units[unit_of(node)].append(node)
    saved: set[Node] = set()
    kept: set[Node] = set()
    costs = []
    for nodes, crossing in zip(units, output_bytes, strict=True):
        times = dict.fromkeys(Phase, 0.0)
        for node in nodes:
            times[info(node).phase] += seconds[node]
        costs.append(
            LayerCost(
                forward=times[Phase.F],
                backward_input=times[Phase.B],
                backward_weight=times[Phase.W],
                saved_bytes=_bytes_read(nodes, (Phase.B, Phase.W), saved, sizes),
                kept_bytes=_bytes_read(nodes, (Phase.W,), kept, sizes),
                output_bytes=crossing,
                parameter_bytes=_parameter_bytes(nodes, sizes),
            )
        )
    return tuple(costs)


def _bytes_read(nodes: Sequence[Node], phases: tuple[Phase, ...], counted: set[Node], sizes: Sizes) -> int:
    """The memory that these phases read and an earlier one wrote, unless it is `counted` for another unit."""
    read = {storage_of(operand) for node in nodes if info(node).phase in phases for operand in operands(node)}
    held = {value for value in read - counted if info(value).phase not in phases and method(value) not in SOURCES}
    counted |= held
    return sum(result.nbytes(sizes) for value in held for result in result_types(value))


def _parameter_bytes(nodes: Sequence[Node], sizes: Sizes) -> int:
    sources = {storage_of(operand) for node in nodes for operand in operands(node)}
    trained = {label(node) for node in (*nodes, *sources) if method(node) in ("grad", "accumulate")}
    total = 0
    for source in sources:
        if method(source) in ("weight", "buffer"):
            size = tensor_type(source).nbytes(sizes)
            total += size
            if label(source) in trained:
                total += size + OPTIMIZER_BYTES * size // tensor_type(source).dtype.itemsize
    return total
