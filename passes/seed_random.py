"""Make random numbers depend on nothing that the planner decides."""

from __future__ import annotations

from pipecompile.ir.graph import info, insert
from pipecompile.ir.operators import is_random
from pipecompile.ir.stage import StageGraphs


def seed_random(stage: StageGraphs) -> StageGraphs:
    """Seed each random operator by the step, the micro-batch and its place in the model.

    mask = bernoulli(x, 0.9)   becomes   ctx.seed(41); mask = bernoulli(x, 0.9)

    So a dropout mask is the same for any cuts, and when it is recomputed.
    """
    for node in filter(is_random, stage.nodes()):
        insert(node, "seed", (info(node).position,), None)
    return stage
