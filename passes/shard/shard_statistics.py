"""Take a token's entropy and prediction from logits that come in shards, without joining them."""

from __future__ import annotations

from torch.fx import Node

from pipecompile.ir.graph import info, operands, tensor_type
from pipecompile.passes.shard.shard_graph import NodeWriter, ShardGraph


def shard_statistics(graph: ShardGraph, node: Node) -> None:
    """Let each shard of the logits hand its statistics to the next.

    s = logit_statistics(cat(z0, z1), 0, None)
    becomes   s0 = logit_statistics(z0, 0, None) | s = logit_statistics(z1, len(z0), s0)
    """
    logits = graph.values.get(operands(node)[0])
    if logits is None or logits.dim != 1 or logits.is_stored:
        return
    running = None
    for shard, first_class in zip(logits.shards, logits.bounds[:-1], strict=True):
        write = NodeWriter(graph, info(node), graph.slot(shard))
        running = write.call(node.target, (shard, first_class, running), tensor_type(node))
    assert running is not None
    node.replace_all_uses_with(running)
