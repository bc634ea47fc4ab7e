"""Find a plan's cuts in a graph. The plan may have been made for another trace of the model."""

from __future__ import annotations

from typing import NamedTuple

from pipecompile.ir.graph import Joint
from pipecompile.ir.plan import KEEP, Plan
from pipecompile.ir.sizes import Sizes
from pipecompile.ir.stage import StagePlan
from pipecompile.passes.analysis.units import CutPoints, Units


class LocatedPlan(NamedTuple):
    cuts: list[int]
    """The position at which each stage but the first begins."""
    units: Units
    stages: list[StagePlan]


def locate_plan(joint: Joint, plan: Plan, sizes: Sizes) -> LocatedPlan:
    """Turn the plan's layers, which are named by their operators and weights, into positions in this graph."""
    assert plan.binding is not None
    levels = plan.recomputed or (KEEP,) * len(plan.layers)

    # The layers that matter are those at which a stage, or another level of recomputation, begins.
    level_changes = {layer for layer in range(1, len(levels)) if levels[layer] != levels[layer - 1]}
    layers = sorted(level_changes | {stage.start for stage in plan.stages})
    cut_points = CutPoints(joint, sizes)
    named = cut_points.anchored(plan.binding.cuts)
    positions = [0, *cut_points.locate([named[layer - 1] for layer in layers[1:]])]
    position_of = dict(zip(layers, positions, strict=True))

    offloaded = plan.offloaded_stages
    stages = []
    for index, stage in enumerate(plan.stages):
        own_levels = tuple((position_of[layer], levels[layer]) for layer in layers if layer in stage)
        stages.append(StagePlan(sizes, own_levels, is_offloaded=index in offloaded))
    cuts = [position_of[stage.start] for stage in plan.stages[1:]]
    return LocatedPlan(cuts, cut_points.units(len(plan.stages), forced=cuts), stages)
