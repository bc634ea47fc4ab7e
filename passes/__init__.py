"""The graph passes, one to a file, in the order in which they run. This folder installs as `pipecompile.passes`.

simplify ... hoist_casts         the same for any cuts: `prepare_graph` below
split_layers                     layers that are too large to balance become pieces, if the planner wants that
units                            where a cut may fall; the planner then chooses among those places
split_backward                   B and W; from here to seed_random the passes follow a plan: `stage_graphs` below
partition                        a graph per stage and phase, with send, recv, save and load
recompute, offload               what the plan does not hold on the device
seed_random                      the same random numbers under any plan
lower                            a plan becomes each rank's instructions
verify                           which cannot deadlock
"""

from bisect import bisect_right
from collections.abc import Callable

from torch.fx import Node

from pipecompile.ir.graph import Joint, Phase, info
from pipecompile.ir.plan import KEEP, Plan
from pipecompile.ir.program import Channel
from pipecompile.ir.sizes import Sizes
from pipecompile.ir.stage import StageGraphs
from pipecompile.passes.analysis.units import CutPoints
from pipecompile.passes.canonicalize.count_labels import count_labels
from pipecompile.passes.canonicalize.separate_gradients import separate_gradients
from pipecompile.passes.canonicalize.simplify import simplify
from pipecompile.passes.canonicalize.split_convolutions import split_convolutions
from pipecompile.passes.microbatch.epilogue import pool_statistics
from pipecompile.passes.microbatch.split_batch import split_batch
from pipecompile.passes.optimize.fuse_accumulation import fuse_accumulation
from pipecompile.passes.optimize.fuse_rms_norm import fuse_rms_norm
from pipecompile.passes.optimize.hoist_casts import hoist_casts
from pipecompile.passes.optimize.keep_alignment import keep_alignment
from pipecompile.passes.optimize.share_masks import share_masks
from pipecompile.passes.optimize.trim_backward import trim_backward
from pipecompile.passes.stages.offload import offload
from pipecompile.passes.stages.partition import partition
from pipecompile.passes.stages.recompute import recompute
from pipecompile.passes.stages.seed_random import seed_random
from pipecompile.passes.stages.split_backward import split_backward

GRAPH_PASSES = (
    simplify,
    count_labels,
    separate_gradients,
    split_convolutions,
    pool_statistics,
    split_batch,
    fuse_rms_norm,
    share_masks,
    trim_backward,
    keep_alignment,
    fuse_accumulation,
    hoist_casts,
)

Observer = Callable[[str, Joint | StageGraphs], object]
"""Is shown each pass's name and result, before the next pass edits it."""


def prepare_graph(joint: Joint, observe: Observer = lambda name, result: None) -> Joint:
    for graph_pass in GRAPH_PASSES:
        joint = graph_pass(joint)
        joint.graph.lint()
        observe(graph_pass.__name__, joint)
    return joint


def stage_graphs(
    joint: Joint, plan: Plan, sizes: Sizes, observe: Observer = lambda name, result: None
) -> tuple[tuple[StageGraphs, ...], tuple[Channel, ...]]:
    """The plan may have been made for another trace of the model."""
    assert plan.binding is not None
    levels = plan.recomputed or (KEEP,) * len(plan.layers)
    changes = (layer for layer in range(1, len(levels)) if levels[layer] != levels[layer - 1])
    firsts = sorted({*changes, *(span.start for span in plan.stages)})
    cut_points = CutPoints(joint, sizes)
    positions = [0, *cut_points.locate([plan.binding.cuts[layer - 1] for layer in firsts[1:]])]
    cuts = [positions[firsts.index(span.start)] for span in plan.stages[1:]]
    stages, channels = partition(split_backward(joint, cut_points.units(len(plan.stages), forced=cuts)), cuts)
    observe("split_backward", joint)

    def finished(stage: StageGraphs, span: range) -> StageGraphs:
        def level_of(node: Node) -> int:  # a mask or a table may come from before the stage
            return levels[max(span.start, firsts[bisect_right(positions, info(node).position) - 1])]

        observe("partition", stage)
        if Phase.B in stage.graphs and any(levels[span.start : span.stop]):
            stage = recompute(stage, level_of, sizes)
        observe("recompute", stage)
        if Phase.B in stage.graphs and stage.index in offloaded:
            stage = offload(stage)
        observe("offload", stage)
        observe("seed_random", stage := seed_random(stage))
        return stage

    offloaded = plan.offloaded_stages
    return tuple(map(finished, stages, plan.stages)), channels
