"""Hold a plan that the user has given against the model, and make a strategy of it."""

from __future__ import annotations

import math
from dataclasses import replace
from itertools import zip_longest

import torch
from torch import nn

from pipecompile.compiler.cost_model import microbatch_sizes
from pipecompile.compiler.memory import peak_memory
from pipecompile.compiler.options import Options
from pipecompile.compiler.strategy import (
    Strategy,
    bound_to_model,
    machine_of,
    over_limit,
    parameter_shapes,
    usual_microbatches,
)
from pipecompile.errors import PlanError, warn
from pipecompile.ir.graph import Joint
from pipecompile.ir.plan import Plan
from pipecompile.passes import with_large_layers
from pipecompile.passes.analysis.units import CutPoints, Units
from pipecompile.planner.planning import (
    DoesNotFitError,
)
from pipecompile.planner.replay import adapted


def following(
    plan: Plan, joint: Joint, count: int | None, model: nn.Module, options: Options, device: torch.device
) -> Strategy:
    joint = Strategy(plan, device.type).with_large_layers(joint) if plan.binding else with_large_layers(joint, {})
    usual = count or usual_microbatches(joint.most_microbatches, options.ranks)
    cut_points = CutPoints(joint, microbatch_sizes(joint.sizes, usual))
    is_from_table = plan.binding is None  # its memory may be in any unit
    if is_from_table:
        plan = bound_to_model(plan, joint, cut_points.name(_units_for(plan, cut_points).starts), model, options, {})
    strategy = Strategy(plan, device.type, is_memory_counted=not is_from_table)
    if missing := cut_points.unknown(strategy.cuts):
        raise PlanError(
            f"the plan cuts at {missing.operator} in {missing.module or 'the model'}, a place that this model "
            "does not have. Compile without plan=, and save pipe.plan."
        )
    if not is_from_table and joint.trains and (excess := _excess(strategy, joint, model, options, device)):
        if options.precision.narrower(model):
            raise DoesNotFitError(excess)
        warn(f"{excess}. It runs as it is; compile without plan= for one that fits.")
    return strategy


def _excess(strategy: Strategy, joint: Joint, model: nn.Module, options: Options, device: torch.device) -> str | None:
    """A given plan may have been made with other options, or by a release that counted less."""
    if all(each.memory == math.inf for each in strategy.plan.hardware):
        return None
    plan, binding = adapted(strategy.plan, strategy.plan.microbatches, training=True), strategy.binding
    if not plan.has_order_for(bool(joint.barrier), joint.is_sliced):  # `barriers.py` reorders it, and counts it then
        return None
    if device.type == "cuda" and not any(each.context_memory for each in plan.hardware):
        limits = tuple(each.memory for each in plan.hardware)
        present = machine_of(options, device)
        plan = replace(plan, hardware=replace(options, memory_limit=limits).limited(present))
    own = microbatch_sizes(joint.sizes, plan.microbatches)
    sizes = {symbol.name: min(size, own[symbol]) for symbol, size in strategy.sizes_like(own).items()}
    plan = replace(plan, binding=replace(binding, sizes=tuple(sizes.items())))
    excess = over_limit(peak_memory(joint, plan, model, options, device), plan.hardware)
    return excess and f"the given plan {excess}"


def check_parameters(plan: Plan, model: nn.Module) -> None:
    """Raise unless the plan was made for a model with these parameters, or for no model."""
    if plan.binding is not None:
        for theirs, ours in zip_longest(plan.binding.parameters, parameter_shapes(model)):
            if theirs != ours:
                expected, found = (f"{each[0]} {list(each[1])}" if each else "nothing more" for each in (theirs, ours))
                raise PlanError(
                    f"the plan was made for another model: it expects {expected} where this one has {found}. "
                    "Compile without plan=, and save pipe.plan."
                )


def _units_for(plan: Plan, cut_points: CutPoints) -> Units:
    """A plan from a table of costs fits a model that has as many units as the table has layers."""
    units = cut_points.units(at_least=len(plan.layers))
    if len(units) != len(plan.layers):
        raise PlanError(
            f"the plan has {len(plan.layers)} layers, but the model has {len(cut_points.units(at_least=plan.ranks))} "
            "units. Plan from a table with one layer per unit, such as pipe.plan.layers, or compile without plan=."
        )
    return units
