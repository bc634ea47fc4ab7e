"""Put the micro-batches' outputs together as the model would have returned them, and run the epilogue."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any, TypeVar

import torch
from torch import Tensor

from pipecompile.capture.batch import Batch
from pipecompile.capture.trace import Trace
from pipecompile.ir.ctx import Op
from pipecompile.ir.graph import Merge, OutputShard, body
from pipecompile.ir.interpreter import interpret
from pipecompile.ir.replicas import split_rows
from pipecompile.ir.sizes import concrete
from pipecompile.runtime.context import OutputKey

Key = TypeVar("Key")


def merged_outputs(
    trace: Trace, batch: Batch, replies: Sequence[Mapping[OutputKey, list[Tensor]]], depth: int
) -> tuple[dict[int, Any], dict[str, Tensor]]:
    """The output's leaves by their indices, and the buffers' values that the epilogue gives."""
    joint = trace.joint
    values = {index: concrete(size, batch.sizes) for index, size in trace.output_sizes.items()}
    values |= joined_outputs(replies, joint.merges, batch, depth)
    updates: dict[str, Tensor] = {}

    def call(op: Op, key: Any, value: Any = None) -> Any:
        if op is Op.INPUT:
            return values.pop(key)
        if op is Op.OUTPUT:
            values[key] = value
        else:
            updates[key] = value
        return None

    if joint.epilogue is not None:
        interpret(body(joint.epilogue), call, batch.sizes)
    return values, updates


def joined_outputs(
    replies: Sequence[Mapping[OutputKey, list[Tensor]]], merges: Mapping[int, Merge], batch: Batch, depth: int
) -> dict[int, Any]:
    """Join the micro-batches' parts of each output, and then its shards if it has any."""
    keys = {
        key: merges[key if isinstance(key, int) else OutputShard(*key).output] for reply in replies for key in reply
    }
    merged = merged_values(replies, keys, batch, depth)
    values = {key: value for key, value in merged.items() if isinstance(key, int)}
    shards = sorted(OutputShard(*key) for key in merged if not isinstance(key, int))
    for (index, dim), parts in groupby(shards, key=lambda shard: (shard.output, shard.dim)):
        values[index] = torch.cat([merged.pop(part) for part in parts], dim)
    return values


def merged_values(
    replies: Sequence[Mapping[Key, list[Tensor]]], merges: Mapping[Key, Merge], batch: Batch, depth: int
) -> dict[Key, Any]:
    """Each rank's reply has the values of its replica's micro-batches."""
    parts: dict[Key, list[Tensor]] = defaultdict(list)
    for first in range(0, len(replies), depth):
        of_replica: dict[Key, list[Tensor]] = {}
        for reply in replies[first : first + depth]:
            of_replica.update(reply)
        for key, microbatches in of_replica.items():
            parts[key] += microbatches
    return {key: _merge(microbatches, merges[key], batch) for key, microbatches in parts.items()}


def _merge(parts: list[Tensor], merge: Merge, batch: Batch) -> Any:
    rows = [len(part) for part in split_rows(batch.rows, len(parts))]
    if merge.how == "spread":
        return torch.stack(parts).repeat_interleave(torch.tensor(rows, device="cpu"), 0)
    if merge.how == "first" or len(parts) == 1:
        return parts[0]
    if merge.how == "list":
        return parts
    if merge.how == "mean":
        parts = [part * (count / batch.rows) for part, count in zip(parts, rows, strict=True)]
    if merge.how != "concatenate":
        return torch.stack(parts).sum(0, dtype=parts[0].dtype)
    groups = concrete(merge.groups, batch.sizes)
    grouped = [part.unflatten(merge.axis, (groups, part.shape[merge.axis] // groups)) for part in parts]
    return torch.cat(grouped, merge.axis + 1).flatten(merge.axis, merge.axis + 1)
