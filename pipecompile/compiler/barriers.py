"""Reorder the plan for a trace that has a coupled loss where the planned one had none, or the reverse."""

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
    is_coupled = joint.coupled is not None
    if not joint.trains or is_coupled == strategy.is_coupled:
        return strategy
    plan = adapted(strategy.plan, strategy.plan.microbatches, training=True)
    if is_coupled and plan.has_barrier:
        return strategy

    sizes = microbatch_sizes(joint.sizes, plan.microbatches)
    planned_sizes = tuple((symbol.name, strategy.sizes.get(symbol, size)) for symbol, size in sizes.items())
    binding, sharded = replace(strategy.binding, sizes=planned_sizes), with_shards(joint, strategy.splits)

    def measure(reordered: Plan) -> list[float]:
        return peak_memory(sharded, replace(reordered, binding=binding), model, options, device)

    plan = refitted(plan, is_coupled, options.constraints, measure if strategy.is_memory_counted else None)
    if excess := over_limit(plan.peak_memory, plan.hardware):
        if joint.coupled is None:
            return strategy
        warn(
            f"{joint.coupled.reason}, so a step holds the activations of all micro-batches at once. The plan was made "
            f"without that, and now {excess}. It runs as it is; for one that fits, compile with such a batch as "
            'example_inputs and without plan=, or pass coupled_losses="per_microbatch".'
        )
    return replace(strategy, plan=plan, is_coupled=is_coupled)
