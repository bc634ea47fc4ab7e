"""Replace a loop over chunks of an axis by one pass over the whole axis, where that is provably the same."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch.fx import Graph, Node

from pipecompile.ir.chunks import Chunking, LoopError, LoopMode
from pipecompile.ir.graph import Joint, body, info, insert, tensor_type
from pipecompile.ir.operators import arguments, op_name, remove_dead_nodes
from pipecompile.passes.canonicalize.count_labels import NONE, spell_out_reduction
from pipecompile.passes.loops.chunk_parts import ChunkParts
from pipecompile.passes.loops.forward_writes import forward_writes

aten = torch.ops.aten


def roll_loops(joint: Joint) -> Joint:
    """Run once on the whole axis what runs on each chunk of it, so that the axis can be followed through.

    loss = sum(f(x[:c])) + sum(f(x[c : 2*c])) + sum(f(x[2*c :]))
    becomes   loss = sum(f(x))

    Raises LoopError if anything of a single chunk is still needed then, as it is for a mean of the chunks' means.
    """
    if not joint.chunkings:
        return joint
    forward_writes(joint.graph)
    calls = joint.calls
    for chunking in joint.chunkings:
        _spell_out_sums(joint.graph, chunking)
        parts = ChunkParts(joint.graph, chunking)
        remove_dead_nodes(joint.graph)
        if left := [node for node in body(joint.graph) if node in parts.of]:
            obstacle = next((node for node in left if parts.of[node] is None), left[-1])
            raise LoopError(f"{op_name(obstacle)} at {info(obstacle).origin} needs a single chunk", chunking.lines)
        calls = {name: parts.wholes.calls(shapes) for name, shapes in calls.items()}
    for chunking in joint.chunkings:
        if not chunking.repeated.isdisjoint(joint.graph.nodes):
            raise LoopError("each round adds something other than its chunk's part", chunking.lines, LoopMode.COUNTED)
    return replace(joint, calls=calls, chunkings=())


def _spell_out_sums(graph: Graph, chunking: Chunking) -> None:
    """Two operators hide a sum over the chunk: a reduced loss, and a product that is added to a running sum."""
    for node in body(graph):
        given = arguments(node)
        if op_name(node) in ("nll_loss_forward", "nll_loss2d_forward"):
            if given["reduction"] != NONE and tensor_type(given["target"]).numel.has(chunking.size):
                spell_out_reduction(node)
        elif op_name(node) == "addmm" and tensor_type(given["mat2"]).shape[0].has(chunking.size):
            _add_after_product(node)


def _add_after_product(node: Node) -> None:
    given = arguments(node)
    if node.target is aten.addmm.default and given["alpha"] == given["beta"] == 1:
        product = insert(node, aten.mm.default, (given["mat1"], given["mat2"]), tensor_type(node))
        node.target, node.args, node.kwargs = aten.add.Tensor, (given["self"], product), {}
