"""Decide, once for a pipeline, where the model is cut."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import nn

from pipecompile.costs.annotate import layer_costs
from pipecompile.costs.devices import NOMINAL
from pipecompile.costs.timing import time_nodes
from pipecompile.driver.options import Options
from pipecompile.errors import PlanError
from pipecompile.ir.graph import Joint, body
from pipecompile.ir.plan import Hardware, LayerCost
from pipecompile.ir.sizes import Sizes
from pipecompile.passes.split_backward import split_backward
from pipecompile.passes.units import Cut, Terrain, floating_nodes
from pipecompile.planner import balanced_stages


@dataclass(frozen=True)
class Layout:
    """Every later trace is cut here too, and scheduled by these costs, so no weight ever has to move."""

    cuts: tuple[Cut, ...]
    layers: tuple[LayerCost, ...]
    stages: tuple[range, ...]
    hardware: Hardware
    sizes: Sizes
    """Of the micro-batch that the costs are for."""
    measured: float
    """The share of the costs that was timed."""
    device: str


def choose_layout(
    joint: Joint, sizes: Sizes, model: nn.Module, options: Options, device: torch.device, threads: int
) -> Layout:
    terrain = Terrain(joint, sizes)
    forced = _forced_cuts(terrain, model, options)
    units = terrain.units(at_least=options.ranks, forced=forced)
    if len(units) < options.ranks:
        raise PlanError(
            f"the model has only {len(units)} unit{'s' * (len(units) > 1)} to place on {options.ranks} ranks. "
            f"Use gpus={len(units)} or fewer."
        )
    split_backward(joint, units)

    floating = floating_nodes(joint)
    timings = time_nodes([node for node in body(joint.graph) if node not in floating], sizes, device, threads)
    output_bytes = [*(terrain.forward_bytes[start] for start in units.starts), 0]
    layers = layer_costs(timings.seconds, units.of, output_bytes, sizes)
    hardware = NOMINAL[device.type].link
    stages = balanced_stages(layers, options.ranks, hardware, [units.starts.index(cut) + 1 for cut in forced])
    cuts = terrain.name(units.starts[stage.start - 1] for stage in stages[1:])
    return Layout(cuts, layers, stages, hardware, sizes, timings.measured, device.type)


def _forced_cuts(terrain: Terrain, model: nn.Module, options: Options) -> list[int]:
    first_names = {id(module): name for name, module in model.named_modules()}
    cuts: dict[int, str] = {}
    for name in options.split_at:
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
    if len(cuts) >= options.ranks:
        raise PlanError(
            f"split_at makes {len(cuts) + 1} stages for {options.ranks} ranks, and each rank runs one. "
            f"Name at most {options.ranks - 1} modules, or raise gpus."
        )
    return sorted(cuts)
