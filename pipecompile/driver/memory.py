"""The memory that a plan's programs will need on each rank."""

from __future__ import annotations

from collections.abc import Sequence

from torch import nn

from pipecompile.costs.footprint import Footprint
from pipecompile.ir.graph import Joint, label, method, tensor_type
from pipecompile.ir.pieces import pieces_of
from pipecompile.ir.plan import Binding, Plan
from pipecompile.ir.sizes import size_symbol
from pipecompile.ir.stage import StageGraphs, ranks_using
from pipecompile.passes import stage_graphs
from pipecompile.passes.lower import lower


def peak_memory(joint: Joint, plan: Plan, model: nn.Module) -> list[float]:
    assert plan.binding is not None
    sizes = {size_symbol(name): size for name, size in plan.binding.sizes}
    stages, channels = stage_graphs(joint, plan, sizes)
    footprint, by_name = Footprint(stages, plan.placement, sizes, joint.sizes), {each.name: each for each in channels}
    needs = _model_state(stages, plan, model, plan.binding)
    given = {
        (rank, method(node), label(node)): tensor_type(node).nbytes(joint.sizes)
        for stage, rank in zip(stages, plan.placement, strict=True)
        for node in stage.nodes()
        if method(node) in ("input", "constant")
    }
    for (rank, *_), size in given.items():
        needs[rank] += size
    for rank, program in enumerate(lower(plan, stages, channels)):
        needs[rank] += footprint.peak(rank, program, by_name)
    return needs


def _model_state(stages: Sequence[StageGraphs], plan: Plan, model: nn.Module, binding: Binding) -> list[float]:
    """Weights, buffers, gradients and optimizer state. A tensor that is not used goes with the one before it."""
    holders = ranks_using(stages, plan.placement, "weight", "grad", "accumulate", "buffer", "update")
    trainers = ranks_using(stages, plan.placement, "grad", "accumulate")
    needs, ranks = [0.0] * plan.ranks, [0]
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        for piece in pieces_of(name, dict(binding.splits)):
            ranks, part = holders.get(piece.label, ranks[:1]), piece.of(tensor)
            for rank in (*ranks, *trainers.get(piece.label, ())):
                needs[rank] += part.nbytes
            needs[ranks[0]] += binding.optimizer_bytes * part.numel() * (piece.label in trainers)
    return needs
