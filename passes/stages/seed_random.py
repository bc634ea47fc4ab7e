"""Make random numbers depend on nothing that the planner decides."""

from __future__ import annotations

from pipecompile.ir.ctx import Op
from pipecompile.ir.graph import info, insert, result_types
from pipecompile.ir.operators import is_random
from pipecompile.ir.stage import StageGraphs
from pipecompile.passes.analysis.placements import BATCH_AXIS


def seed_random(stage: StageGraphs) -> StageGraphs:
    """Seed each random operator by the step, the micro-batch and its draw.

    mask = bernoulli(x, 0.9)   becomes   ctx.seed(41, has_rows=True); mask = bernoulli(x, 0.9)

    So a dropout mask is the same for any cuts, and when it is recomputed.
    """
    for node in filter(is_random, stage.nodes()):
        insert(node, Op.SEED, (info(node).draw,), None, has_rows=any(map(BATCH_AXIS.dims, result_types(node))))
    return stage
