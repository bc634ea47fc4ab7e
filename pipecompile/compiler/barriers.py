"""Reorder the plan for a trace that differs from the planned one in needing a barrier, or a reversed backward pass."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import nn

from pipecompile.compiler.cost_model import microbatch_sizes
from pipecompile.compiler.memory import peak_memory
from pipecompile.compiler.options import Options
from pipecompile.compiler.strategy import Strategy, over_limit
from pipecompile.ir.graph import Joint
from pipecompile.ir.plan import Plan
from pipecompile.planner.refitting import refitted
from pipecompile.planner.replay import adapted


def strategy_for(
    joint: Joint,
    strategy: Strategy,
    model: nn.Module,
    options: Options,
    device: torch.device,
    warn: Callable[[str], None],
) -> Strategy:
    """The strategy by which one replica's graph is cut. It has the same stages, but may recompute other layers.

    A plan that was given runs as it is wherever it can, even with a barrier that the graph does not need.
    """
    has_barrier = joint.barrier is not None
    if not joint.trains or not (has_barrier or strategy.has_barrier):
        return strategy
    plan = adapted(strategy.plan, strategy.plan.microbatches, training=True)
    if has_barrier and plan.has_order_for(has_barrier, joint.is_sliced):
        return strategy

    sizes = microbatch_sizes(joint.sizes, plan.microbatches)
    planned_sizes = tuple((symbol.name, size) for symbol, size in strategy.sizes_like(sizes).items())
    binding, sharded = replace(strategy.binding, sizes=planned_sizes), strategy.with_large_layers(joint)

    def measure(reordered: Plan) -> list[float]:
        return peak_memory(sharded, replace(reordered, binding=binding), model, options, device)

    counted = measure if strategy.is_memory_counted else None
    plan = refitted(plan, has_barrier, options.constraints, counted, reverses_backward=joint.is_sliced)
    if excess := over_limit(plan.peak_memory, plan.hardware):
        if not has_barrier:
            return strategy
        warn(
            f"{joint.barrier}, so a step holds the activations of all micro-batches at once. The plan was made "
            f"without that, and now {excess}. It runs as it is; for one that fits, {_way_out(joint)}."
        )
    return replace(strategy, plan=plan, has_barrier=has_barrier)


def _way_out(joint: Joint) -> str:
    plan_anew = "compile with such a batch as example_inputs and without plan="
    if joint.is_sliced:
        return f"{plan_anew}, or use fewer or shorter rows in each step"
    if joint.coupled:
        return f'{plan_anew}, or pass coupled_losses="per_microbatch"'
    return "read outputs after backward(), or pass fewer rows in each call"
