"""The memory that a plan's programs will need on each rank."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

import torch
from torch import nn

from pipecompile.compiler.options import Options
from pipecompile.compiler.ownership import owning_replicas
from pipecompile.compiler.token_batch import slice_scales
from pipecompile.costs.footprint import Footprint
from pipecompile.ir.ctx import HOLDING, Op
from pipecompile.ir.graph import Joint, ctx_key, ctx_op, tensor_type
from pipecompile.ir.plan import Plan
from pipecompile.ir.program import Channel
from pipecompile.ir.shards import shards_of
from pipecompile.ir.sizes import size_symbol
from pipecompile.ir.stage import StageGraphs, ranks_using
from pipecompile.passes import stage_graphs
from pipecompile.passes.tasks.lower import lower
from pipecompile.runtime.buckets import staging_bytes
from pipecompile.runtime.optimizer import CHUNK_ELEMENTS


def peak_memory(joint: Joint, plan: Plan, model: nn.Module, options: Options, device: torch.device) -> list[float]:
    """By rank: what it holds throughout, and on top of that a step's tensors or the update's, whichever are more."""
    assert plan.binding is not None
    sizes = {size_symbol(name): size for name, size in plan.binding.sizes}
    stages, channels = stage_graphs(joint, plan, sizes)
    footprint = Footprint(stages, plan.placement, sizes, joint.sizes)
    by_name = {channel.name: channel for channel in channels}
    device = torch.device("cuda") if joint.imitates_gpu else device
    lasting, updating = _model_state(stages, plan, model, options, device)
    peers = _peers(stages, channels, plan)
    needs, scales = [], slice_scales(joint, plan.microbatches)
    for rank, program in enumerate(lower(plan, stages, channels, joint.awaits_gradients)):
        own = [stage for stage in stages if plan.placement[stage.index] == rank]
        casts, inputs = _source_bytes(own, joint)
        stepping = inputs + footprint.peak(rank, program, by_name, scales)
        reserved = plan.hardware[rank].reserved(peers[rank])
        needs.append(reserved + lasting[rank] + casts + max(stepping, updating[rank]))
    return needs


def _source_bytes(stages: Sequence[StageGraphs], joint: Joint) -> tuple[int, int]:
    """The bytes of the weights' copies in other dtypes; and those of constants, caches and what the driver sends."""
    casts, inputs = {}, {}
    for node in (node for stage in stages for node in stage.nodes()):
        if ctx_op(node) is Op.WEIGHT and node.kwargs:
            casts[ctx_key(node), tensor_type(node).dtype] = tensor_type(node).nbytes(joint.sizes)
        elif ctx_op(node) in (Op.INPUT, Op.CONSTANT, Op.CACHE, Op.GATHERED, Op.SCATTERED):
            inputs[ctx_op(node), ctx_key(node)] = tensor_type(node).nbytes(joint.sizes)
    return sum(casts.values()), sum(inputs.values())


def _model_state(
    stages: Sequence[StageGraphs], plan: Plan, model: nn.Module, options: Options, device: torch.device
) -> tuple[list[float], list[float]]:
    """By rank: weights, buffers, gradients, masters, optimizer state and a bucket; and the update's temporaries.

    A tensor that is not used goes with the one before it. The replica that owns the most state counts.
    """
    assert plan.binding is not None
    holders = ranks_using(stages, plan.placement, *HOLDING)
    trainers = ranks_using(stages, plan.placement, Op.GRAD, Op.ACCUMULATE)
    lasting, largest, in_chunk = ([0.0] * plan.ranks for _ in range(3))
    splits = dict(plan.binding.splits)
    owners = owning_replicas(model.named_parameters(), splits, holders, options.replicas)
    state = [[0.0] * options.replicas for _ in range(plan.ranks)]
    reduced: list[list[tuple[float, bool]]] = [[] for _ in range(plan.ranks)]
    room = [CHUNK_ELEMENTS[device.type]] * plan.ranks
    ranks, beside = [0], options.companion_bytes(model)
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        for shard in shards_of(name, splits):
            ranks = holders.get(shard.key, ranks[:1])
            elements = shard.elements(tensor)
            for rank in ranks:
                lasting[rank] += elements * (tensor.itemsize + (beside if isinstance(tensor, nn.Parameter) else 0))
            if shard.key not in trainers:
                continue
            owner = ranks[0]
            per_element = options.precision.training_bytes(tensor, plan.binding.optimizer_bytes)
            for rank in trainers[shard.key]:
                lasting[rank] += elements * per_element.gradient
                if options.replicas > 1:
                    reduced[rank].append((elements * per_element.gradient, tensor.is_contiguous()))
            state[owner][owners.get(shard.key, 0)] += elements * per_element.state

            # The optimizer steps a chunk of parameters at a time, or one that is larger than a chunk.
            in_chunk[owner] += min(elements, room[owner]) * (per_element.scratch + per_element.widened_gradient)
            room[owner] = max(room[owner] - elements, 0)
            scratch_copies = 2 if device.type == "cpu" else 1  # the CPU has no foreach kernels
            alone = scratch_copies * per_element.scratch + per_element.widened_gradient
            received = per_element.gradient if len(ranks) > 1 else 0  # from a tied copy
            largest[owner] = max(largest[owner], elements * max(alone, received))
    for rank in range(plan.ranks):
        lasting[rank] += max(state[rank]) + staging_bytes(reduced[rank], device)
    return lasting, list(map(max, largest, in_chunk))


def _peers(stages: Sequence[StageGraphs], channels: Sequence[Channel], plan: Plan) -> Counter[int]:
    """How many ranks of its own pipeline each one talks to. Other replicas it meets only in its counterparts' ring."""
    assert plan.binding is not None
    links = {frozenset(plan.placement[end.stage] for end in (channel.source, channel.target)) for channel in channels}
    holders, splits = ranks_using(stages, plan.placement, Op.GRAD, Op.ACCUMULATE, Op.UPDATE), dict(plan.binding.splits)
    groups = list(holders.values())
    for name in splits:  # an optimizer may need the shards in one place
        groups.append([holders[shard.key][0] for shard in shards_of(name, splits) if shard.key in holders])
    for group in groups:
        links.update(frozenset((group[0], other)) for other in group[1:])
    return Counter(rank for ends in links if len(ends) == 2 for rank in ends)
