"""Turn the graph of the whole batch into the graph of a micro-batch."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

from torch.fx import Node
from torch.fx.node import map_aggregate

from pipecompile.ir.ctx import Op
from pipecompile.ir.eager import EagerCall
from pipecompile.ir.graph import (
    CrossSample,
    Joint,
    Merge,
    Phase,
    amend,
    ancestors,
    body,
    ctx_key,
    ctx_op,
    is_eager,
    operands,
)
from pipecompile.ir.operators import remove_dead_nodes, set_argument
from pipecompile.ir.sizes import for_whole_batch
from pipecompile.passes.analysis.batch_axis import (
    BatchPlacement,
    BatchPlacements,
    CrossSampleError,
    OnlyIn,
    merge_of,
    rows_as_numbers,
)
from pipecompile.passes.analysis.coupling import Coupling, LocalCoupling, WholeBatchCoupling
from pipecompile.passes.analysis.placements import REPLICATE, Shard
from pipecompile.passes.microbatch.coupled_graph import move_to_coupled_graph
from pipecompile.passes.microbatch.epilogue import move_to_epilogue, pooled_and_after
from pipecompile.passes.microbatch.local_terms import keep_terms_local
from pipecompile.passes.microbatch.shares import take_shares

MOST_COUPLED_WEIGHTS, MOST_COUPLED_SHARE = 10**7, 0.02
"""The coupled part runs on one rank, and its weights pass through the driver. It may have the larger of these."""


def split_batch(joint: Joint) -> Joint:
    """Make the micro-batches' losses and gradients add up to exactly those of the whole batch.

    count = sum(mask); loss = sum(errors * mask) / count + mean(x) + penalty(w)
    becomes   prepare: count = sum(whole mask)
              forward: loss = sum(errors * mask) / count + mean(x) * b/batch + penalty(w) * b/batch

    What mixes rows goes to `joint.coupled`, or stays within each micro-batch if `joint.coupled_losses` says so. Where
    neither can be done, the result's `cross_sample` or `unsplittable` says why.
    """
    if joint.unsplittable is not None:
        return _unsplit(joint)
    try:
        found = _placements(joint)
    except CrossSampleError as error:
        return _unsplit(replace(joint, cross_sample=CrossSample(str(error), "step")))

    coupled = found.coupled if isinstance(found, Coupling) else set()
    if isinstance(found, WholeBatchCoupling) and coupled:
        joint = move_to_coupled_graph(joint, found)
    elif isinstance(found, LocalCoupling) and coupled:
        joint = keep_terms_local(joint, found)
    placements = {node: found.of[node] for node in body(joint.graph) if node in found.of}
    own = {node: placement for node, placement in placements.items() if node not in coupled}

    _hoist([node for node in found.hoisted if node in own], placements)
    shared_out = [node for node, placement in own.items() if placement not in (OnlyIn.MICROBATCH, OnlyIn.EPILOGUE)]
    for node in shared_out:
        for name, value in rows_as_numbers(node, isinstance(own[node], Shard)).items():
            set_argument(node, name, map_aggregate(value, for_whole_batch))
    for node in shared_out if joint.split_inputs else ():
        take_shares(node, placements, may_average=node not in found.weight_free)

    late = {node for node, placement in own.items() if placement is OnlyIn.EPILOGUE}
    outputs = [node for node in own if ctx_op(node) is Op.OUTPUT and node not in late]
    merges = {ctx_key(node): merge_of(placements[operands(node)[0]]) for node in outputs}
    eager = _with_replicated_results(joint, own)
    joint = replace(joint, merges={**joint.merges, **merges}, cross_sample=found.cross_sample, eager=eager)
    joint = move_to_epilogue(joint, late, lambda value: merge_of(placements[value]))
    remove_dead_nodes(joint.graph)
    return joint


def _placements(joint: Joint) -> BatchPlacements:
    """Those of the first way that works. Terms that cannot be kept local are exact instead."""
    if joint.coupled_losses is None:
        return BatchPlacements(joint)
    if joint.coupled_losses == "per_microbatch" and joint.trains:
        with suppress(CrossSampleError):
            return LocalCoupling(joint)
    if any(call.mixes_rows for call in joint.eager.values()):
        with suppress(CrossSampleError):
            return _with_few_weights(joint, WholeBatchCoupling(joint, couples_modules=True))
    return _with_few_weights(joint, WholeBatchCoupling(joint, couples_modules=False))


def _with_few_weights(joint: Joint, found: WholeBatchCoupling) -> WholeBatchCoupling:
    if found.weights > max(MOST_COUPLED_WEIGHTS, MOST_COUPLED_SHARE * joint.weights):
        raise CrossSampleError(f"{found.reason}, and layers with {found.weights:,} parameters come after it")
    return found


def _unsplit(joint: Joint) -> Joint:
    """The graph stays that of the whole batch, and so serves one micro-batch only."""
    late = pooled_and_after(joint.graph)
    outputs = [node for node in body(joint.graph) if ctx_op(node) is Op.OUTPUT and node not in late]
    merges = {ctx_key(node): Merge("first") for node in outputs}
    return move_to_epilogue(replace(joint, merges=merges), late, lambda node: Merge("first"))


def _with_replicated_results(joint: Joint, placements: dict[Node, BatchPlacement]) -> dict[str, EagerCall]:
    """Mark the results of eager modules that probing found equal for all micro-batches. The ranks check them."""
    calls = dict(joint.eager)
    for node in placements:
        if is_eager(node) and Op(node.target) is Op.EAGER:
            replicated = tuple(int(str(result.args[1])) for result in node.users if placements.get(result) == REPLICATE)
            calls[ctx_key(node)] = replace(calls[ctx_key(node)], shared=replicated)
    return calls


def _hoist(nodes: list[Node], placements: dict[Node, BatchPlacement]) -> None:
    """Replace nodes by copies that run, with all that they read, in `prepare`."""
    copies: dict[Node, Node] = {}
    for node in ancestors(nodes):
        with node.graph.inserting_before(node):
            copy = copies[node] = node.graph.node_copy(node, lambda operand: copies.get(operand, operand))
        copy.args, copy.kwargs = map_aggregate((copy.args, copy.kwargs), for_whole_batch)
        amend(copy, phase=Phase.PREPARE)
    for node in nodes:
        node.replace_all_uses_with(copies[node])
        placements[copies[node]] = placements[node]
