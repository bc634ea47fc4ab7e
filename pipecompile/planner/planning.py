"""Turn stages and a schedule's name into a Plan."""

from __future__ import annotations

import math
from collections.abc import Sequence

from pipecompile.ir.plan import Hardware, LayerCost, Plan
from pipecompile.planner.schedules import SCHEDULES, Schedule, forward_only
from pipecompile.planner.simulator import peak_memory, simulate

MICROBATCHES_PER_RANK = 4


def default_microbatches(rows: int, ranks: int) -> int:
    """The count that cuts `rows` most evenly into at most four micro-batches per rank. One rank needs only one."""
    if ranks == 1:
        return 1
    return math.ceil(rows / math.ceil(rows / (MICROBATCHES_PER_RANK * ranks)))


def best_plan(
    layers: Sequence[LayerCost], stages: Sequence[range], microbatches: int, schedule: str, hardware: Hardware
) -> Plan:
    """Simulate the named schedule, or all of them for "auto", and keep the fastest; among equals, the smallest."""
    names = list(SCHEDULES) if schedule == "auto" else [schedule]
    plans = [_plan(layers, stages, microbatches, name, SCHEDULES[name], hardware) for name in names]
    fastest = min(plan.step_time for plan in plans)
    equals = [plan for plan in plans if math.isclose(plan.step_time, fastest)]
    return min(equals, key=lambda plan: max(plan.peak_memory))


def forward_plan(layers: Sequence[LayerCost], stages: Sequence[range], microbatches: int, hardware: Hardware) -> Plan:
    """The plan of a call with no backward pass, which saves nothing."""
    layers = [
        LayerCost(layer.forward, 0.0, 0.0, output_bytes=layer.output_bytes, parameter_bytes=layer.parameter_bytes)
        for layer in layers
    ]
    return _plan(layers, stages, microbatches, "forward only", forward_only, hardware)


def stage_cost(layers: Sequence[LayerCost], stage: range) -> LayerCost:
    run = layers[stage.start : stage.stop]
    return LayerCost(
        forward=sum(layer.forward for layer in run),
        backward_input=sum(layer.backward_input for layer in run),
        backward_weight=sum(layer.backward_weight for layer in run),
        saved_bytes=sum(layer.saved_bytes for layer in run),
        kept_bytes=sum(layer.kept_bytes for layer in run),
        output_bytes=run[-1].output_bytes,
        parameter_bytes=sum(layer.parameter_bytes for layer in run),
    )


def _plan(
    layers: Sequence[LayerCost],
    stages: Sequence[range],
    microbatches: int,
    name: str,
    schedule: Schedule,
    hardware: Hardware,
) -> Plan:
    costs = [stage_cost(layers, stage) for stage in stages]
    placement = tuple(range(len(stages)))
    timeline = simulate(costs, placement, [schedule(rank, len(stages), microbatches) for rank in placement], hardware)
    return Plan(name, tuple(stages), placement, microbatches, timeline, peak_memory(costs, placement, timeline))
