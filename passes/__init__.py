"""The passes, in the order in which they run. This folder installs as `pipecompile.passes`.

canonicalize/   bring the captured graph into a few forms          |
loops/          roll loops over chunks of the rows into one pass   |
microbatch/     turn the whole batch's graph into a micro-batch's  | GRAPH_PASSES, the same for any plan
optimize/       make it faster or smaller                          |
tokens/         for a padded, packed or long batch, make a second graph whose rows are its tokens
shard/          cut layers that are too large into shards, if the plan says so; then `chunk_heads` of optimize/
stages/         cut the graph into stages (`stage_graphs`), then run STAGE_PASSES on each
tasks/          turn the plan's tasks into each rank's instructions, and prove that those cannot deadlock

analysis/ has no passes. It holds what they ask about a graph: where an axis goes, and where a cut may fall.

A pass takes the IR and returns it, and may edit its graphs in place. The IR is a `Joint` before the cut and a
`StageGraphs` after it. To add a pass, write a file in the folder of its kind, and list the function below. Two steps
change the kind of IR, and so have signatures of their own: `partition` below, and `tasks/`, which the compiler calls.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import TypeVar

from torch.fx import Node

from pipecompile.ir.graph import Joint, body
from pipecompile.ir.interpreter import copied
from pipecompile.ir.plan import Plan
from pipecompile.ir.program import Channel
from pipecompile.ir.shards import ShardBounds
from pipecompile.ir.sizes import Sizes
from pipecompile.ir.stage import StageGraphs
from pipecompile.ir.tokens import LENGTH
from pipecompile.ir.verifier import verify_ir
from pipecompile.passes.canonicalize.count_labels import count_labels
from pipecompile.passes.canonicalize.separate_gradients import separate_gradients
from pipecompile.passes.canonicalize.simplify import simplify
from pipecompile.passes.canonicalize.split_convolutions import split_convolutions
from pipecompile.passes.loops.roll_loops import roll_loops
from pipecompile.passes.microbatch.epilogue import pool_statistics
from pipecompile.passes.microbatch.split_batch import split_batch
from pipecompile.passes.optimize.chunk_heads import chunk_heads
from pipecompile.passes.optimize.fuse_accumulation import fuse_accumulation
from pipecompile.passes.optimize.fuse_rms_norm import fuse_rms_norm
from pipecompile.passes.optimize.hoist_casts import hoist_casts
from pipecompile.passes.optimize.keep_alignment import keep_alignment
from pipecompile.passes.optimize.reduce_early import reduce_early
from pipecompile.passes.optimize.share_masks import share_masks
from pipecompile.passes.optimize.trim_backward import trim_backward
from pipecompile.passes.shard.split_layers import split_layers
from pipecompile.passes.stages.allow_empty import allow_empty
from pipecompile.passes.stages.locate_plan import locate_plan
from pipecompile.passes.stages.offload import offload
from pipecompile.passes.stages.partition import partition
from pipecompile.passes.stages.recompute import recompute
from pipecompile.passes.stages.seed_random import seed_random
from pipecompile.passes.stages.split_backward import split_backward
from pipecompile.passes.tokens.flatten import flatten_tokens
from pipecompile.passes.tokens.slices import slice_attention
from pipecompile.passes.tokens.token_axis import TokenAxis

IR = TypeVar("IR", Joint, StageGraphs)
Pass = Callable[[IR], IR]
"""The one signature. A pass that has options, such as `split_backward`, gets them through `functools.partial`."""
Observer = Callable[[str, Joint | StageGraphs], object]
"""Is shown each pass's name and result, before the next pass edits it."""

CANONICAL_PASSES: tuple[Pass[Joint], ...] = (
    simplify,
    roll_loops,
    count_labels,
    separate_gradients,
    split_convolutions,
)
"""They come first, since the others match their forms."""

MICROBATCH_PASSES: tuple[Pass[Joint], ...] = (
    # microbatch/
    pool_statistics,
    split_batch,
    # optimize/ comes after split_batch, so that the analysis of the batch sees the operators that were traced.
    reduce_early,
    fuse_rms_norm,
    share_masks,
    trim_backward,
    keep_alignment,
    fuse_accumulation,
    hoist_casts,
)

GRAPH_PASSES = CANONICAL_PASSES + MICROBATCH_PASSES

STAGE_PASSES: tuple[Pass[StageGraphs], ...] = (
    recompute,
    offload,
    seed_random,
    allow_empty,
)


def run_passes(passes: Iterable[Pass[IR]], ir: IR, observe: Observer | None = None) -> IR:
    """Run the passes in order, and the verifier after each."""
    for a_pass in passes:
        ir = a_pass(ir)
        _check((a_pass.func if isinstance(a_pass, partial) else a_pass).__name__, ir, observe)
    return ir


def rewrite_graph(joint: Joint, observe: Observer | None = None) -> Joint:
    joint = run_passes(CANONICAL_PASSES, joint, observe)
    canonical = replace(joint, graph=copied(body(joint.graph))) if LENGTH in joint.sizes else None
    return replace(run_passes(MICROBATCH_PASSES, joint, observe), canonical=canonical)


def token_graph(
    canonical: Joint,
    axis: TokenAxis,
    masks: Mapping[Node, int],
    sizes: Sizes,
    is_sliced: bool,
    observe: Observer | None = None,
) -> Joint:
    """A new graph, whose micro-batches are runs of tokens."""
    flatten = partial(flatten_tokens, axis=axis, masks=masks, sizes=sizes)
    passes: list[Pass[Joint]] = [flatten, *MICROBATCH_PASSES]
    if is_sliced:  # before an optimization can make a checkpoint's two runs look different
        passes.insert(1, slice_attention)
    return run_passes(passes, replace(canonical, coupled_losses="exact"), observe)


def with_shards(joint: Joint, splits: ShardBounds, observe: Observer | None = None) -> Joint:
    """A new graph in which these weights are shards. Without any, the same graph."""
    return run_passes([partial(split_layers, splits=splits)], joint, observe) if splits else joint


def with_large_layers(
    joint: Joint, splits: ShardBounds, planned: Sizes | None = None, observe: Observer | None = None
) -> Joint:
    """The graph that is planned and cut: these weights are shards, and any other large head runs in chunks."""
    return run_passes([partial(chunk_heads, planned=planned)], with_shards(joint, splits, observe), observe)


def stage_graphs(
    joint: Joint, plan: Plan, sizes: Sizes, observe: Observer | None = None
) -> tuple[tuple[StageGraphs, ...], tuple[Channel, ...]]:
    """Cut the graph as the plan says. Returns the stages, and the channels between them."""
    cuts, units, stage_plans = locate_plan(joint, plan, sizes)
    joint = run_passes([partial(split_backward, units=units)], joint, observe)
    stages, channels = partition(joint, cuts)
    finished = []
    for stage, stage_plan in zip(stages, stage_plans, strict=True):
        _check("partition", stage, observe)
        finished.append(run_passes(STAGE_PASSES, replace(stage, plan=stage_plan), observe))
    return tuple(finished), channels


def _check(name: str, ir: Joint | StageGraphs, observe: Observer | None) -> None:
    verify_ir(ir, after=name)
    if observe is not None:
        observe(name, ir)
