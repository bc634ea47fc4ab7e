"""Let a stage's saved values wait in the host's memory."""

from __future__ import annotations

from torch.fx import Node

from pipecompile.ir.ctx import Op
from pipecompile.ir.graph import Info, Origin, Phase, body, call_ctx, context, ctx_key, ctx_op, operands
from pipecompile.ir.operators import storage_of
from pipecompile.ir.stage import StageGraphs


def offload(stage: StageGraphs) -> StageGraphs:
    """Name what may leave the device after F, and wait for it before it is read.

    F: save("h", h)      B: h = load("h")
    becomes   F: save("h", h); offload(["h"])      B: reload(); h = load("h")

    The rank's program says when the copies start, and skips a micro-batch that has no time for them.
    """
    if Phase.B not in stage.graphs or not stage.plan.is_offloaded:
        return stage
    forward = stage.graphs[Phase.F]
    reader = Phase.R if Phase.R in stage.graphs else Phase.B
    names = [ctx_key(node) for node in body(forward) if ctx_op(node) in (Op.SAVE, Op.CHECKPOINT) and _is_own(node)]
    call_ctx(forward, Op.OFFLOAD, names).meta["info"] = Info(None, Origin(), Phase.F, 0)
    graph = stage.graphs[reader]
    with graph.inserting_after(context(graph)):
        call_ctx(graph, Op.RELOAD).meta["info"] = Info(None, Origin(), reader, 0)
    return stage


def _is_own(save: Node) -> bool:
    """A part of something that the whole step holds would free nothing."""
    return ctx_op(storage_of(operands(save)[0])) in (None, Op.RECV)
