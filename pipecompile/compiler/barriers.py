"""Reorder the plan for a trace that needs a barrier where the planned one needed none, or the reverse."""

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
from pipecompile.passes import with_shards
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
    if not joint.trains or has_barrier == strategy.has_barrier:
        return strategy
    plan = adapted(strategy.plan, strategy.plan.microbatches, training=True)
    if has_barrier and plan.has_barrier:
        return strategy

    sizes = microbatch_sizes(joint.sizes, plan.microbatches)
    planned_sizes = tuple((symbol.name, strategy.sizes.get(symbol, size)) for symbol, size in sizes.items())
    binding, sharded = replace(strategy.binding, sizes=planned_sizes), with_shards(joint, strategy.splits)

    def measure(reordered: Plan) -> list[float]:
        return peak_memory(sharded, replace(reordered, binding=binding), model, options, device)

    plan = refitted(plan, has_barrier, options.constraints, measure if strategy.is_memory_counted else None)
    if excess := over_limit(plan.peak_memory, plan.hardware):
        if not has_barrier:
            return strategy
        way_out = (
            'compile with such a batch as example_inputs and without plan=, or pass coupled_losses="per_microbatch"'
            if joint.coupled
            else "read outputs after backward(), or pass fewer rows in each call"
        )
        warn(
            f"{joint.barrier}, so a step holds the activations of all micro-batches at once. The plan was made "
            f"without that, and now {excess}. It runs as it is; for one that fits, {way_out}."
        )
    return replace(strategy, plan=plan, has_barrier=has_barrier)
