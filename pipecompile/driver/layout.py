"""Decide, once for a pipeline, where the model is cut and which rank runs each stage."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import zip_longest

import torch
from torch import nn

from pipecompile.costs.devices import this_machine
from pipecompile.driver.cost_model import CostModel, microbatch_sizes
from pipecompile.driver.memory import peak_memory
from pipecompile.driver.options import Options
from pipecompile.errors import PlanError, warn
from pipecompile.ir.costs import Hardware
from pipecompile.ir.graph import Joint, body
from pipecompile.ir.operators import is_random
from pipecompile.ir.plan import Binding, Cut, Plan
from pipecompile.ir.sizes import BATCH, Sizes, size_symbol
from pipecompile.passes.split_backward import split_backward
from pipecompile.passes.units import Terrain, Units
from pipecompile.planner.planning import DoesNotFitError, best_plan, even_count, microbatch_counts
from pipecompile.planner.replay import unlimited

USUAL_MICROBATCHES_PER_RANK = 4


@dataclass(frozen=True)
class Layout:
    """Every later trace is cut here too, and scheduled by these costs, so no weight ever has to move."""

    plan: Plan
    device: str
    sources: Mapping[str, float] = field(default_factory=dict)
    """Empty for a plan that was given."""
    uncosted: tuple[str, ...] = ()

    @property
    def binding(self) -> Binding:
        assert self.plan.binding is not None
        return self.plan.binding

    @property
    def sizes(self) -> Sizes:
        """Of the micro-batch that the plan was made for."""
        return {size_symbol(name): size for name, size in self.binding.sizes}

    @property
    def cuts(self) -> list[Cut]:
        return [self.binding.cuts[stage.start - 1] for stage in self.plan.stages[1:]]


def usual_microbatches(rows: int, ranks: int) -> int:
    return even_count(rows, USUAL_MICROBATCHES_PER_RANK * ranks if ranks > 1 else 1)


def choose_layout(
    joint: Joint, count: int | None, model: nn.Module, options: Options, device: torch.device, threads: int
) -> Layout:
    """Without a `count` of micro-batches, that is chosen too."""
    rows = joint.sizes[BATCH]
    usual = count or usual_microbatches(rows, options.ranks)
    terrain = Terrain(joint, microbatch_sizes(joint.sizes, usual))

    def bound(plan: Plan, units: Units) -> Plan:
        sizes = tuple((symbol.name, size) for symbol, size in microbatch_sizes(joint.sizes, plan.microbatches).items())
        return replace(
            plan, binding=Binding(_parameters(model), terrain.name(units.starts), sizes, options.optimizer_bytes)
        )

    if (given := options.plan) is not None:
        if given.binding is None:
            given = bound(given, _units_for(given, terrain))
        layout = Layout(given, device.type)
        if missing := terrain.unknown(layout.cuts):
            raise PlanError(
                f"the plan cuts at {missing.operator} in {missing.module or 'the model'}, a place that this model "
                "does not have. Compile without plan=, and save pipe.plan."
            )
        return layout

    forced = _forced_cuts(terrain, model, options.split_at)
    constraints = replace(options.constraints, forced=tuple(forced))
    units = terrain.units(at_least=constraints.least_stages(options.ranks), forced=forced)
    constraints = replace(constraints, forced=tuple(units.starts.index(cut) + 1 for cut in forced))
    split_backward(joint, units)

    counts = [count] if count else list(microbatch_counts(rows, options.ranks))
    # Random numbers are drawn per micro-batch, so their count must not depend on a timing.
    if is_count_kept := any(map(is_random, body(joint.graph))) or bool(joint.eager):
        counts = [usual, *(each for each in counts if each > usual)]
    timed = sorted(counts, key=lambda each: (abs(each.bit_length() - usual.bit_length()), -each))[:2]
    costs = CostModel(joint, units, model, options, device, threads, timed)

    def measure(plan: Plan) -> list[float]:
        return peak_memory(joint, bound(plan, units), model)

    def plan_for(hardware: tuple[Hardware, ...]) -> Plan:
        problems = (costs.problem(each, hardware) for each in counts)
        return best_plan(
            problems, constraints, True, measure if joint.trains and not costs.has_given_sizes else None, is_count_kept
        )

    hardware = options.limited(options.hardware or (this_machine(device, options.gpus),) * options.ranks)
    try:
        plan = plan_for(hardware)
    except DoesNotFitError as error:
        if options.memory_limit is not None or options.hardware is not None:
            raise
        warn(f"the plan ignores this machine's memory, because by estimate {error}")
        plan = plan_for(unlimited(hardware))
    return Layout(bound(plan, units), device.type, costs.sources, costs.uncosted)


def check_parameters(plan: Plan, model: nn.Module) -> None:
    """Raise unless the plan was made for a model with these parameters, or for no model."""
    if plan.binding is not None:
        for theirs, ours in zip_longest(plan.binding.parameters, _parameters(model)):
            if theirs != ours:
                expected, found = (f"{each[0]} {list(each[1])}" if each else "nothing more" for each in (theirs, ours))
                raise PlanError(
                    f"the plan was made for another model: it expects {expected} where this one has {found}. "
                    "Compile without plan=, and save pipe.plan."
                )


def _units_for(plan: Plan, terrain: Terrain) -> Units:
    """A plan from a table of costs fits a model that has as many units as the table has layers."""
    units = terrain.units(at_least=len(plan.layers))
    if len(units) != len(plan.layers):
        raise PlanError(
            f"the plan has {len(plan.layers)} layers, but the model has {len(terrain.units(at_least=plan.ranks))} "
            "units. Plan from a table with one layer per unit, such as pipe.plan.layers, or compile without plan=."
        )
    return units


def _parameters(model: nn.Module) -> tuple[tuple[str, tuple[int, ...]], ...]:
    return tuple((name, tuple(parameter.shape)) for name, parameter in model.named_parameters())


def _forced_cuts(terrain: Terrain, model: nn.Module, split_at: tuple[str, ...]) -> list[int]:
    first_names = {id(module): name for name, module in model.named_modules()}
    cuts: dict[int, str] = {}
    for name in split_at:
        module = model.get_submodule(name)
        position = terrain.first_position_in([first_names[id(module)]])
        if position is None:  # a container, such as a ModuleList, is never called itself
            position = terrain.first_position_in({first_names[id(inner)] for inner in module.modules()})
        if position is None:
            raise PlanError(
                f"split_at names {name!r}, which does no work of its own on this batch. Name the module after it."
            )
        if position in cuts:
            raise PlanError(f"split_at names {cuts[position]!r} and {name!r}, which begin at the same place; drop one")
        cuts[position] = name
    cuts.pop(0, None)  # the first stage begins there anyway
    return sorted(cuts)
