"""Put the micro-batches' outputs together as the model would have returned them, and run the epilogue."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from pipecompile.capture.batch import Batch
from pipecompile.capture.trace import Trace
from pipecompile.ir.ctx import Op
from pipecompile.ir.graph import Merge, body
from pipecompile.ir.interpreter import interpret
from pipecompile.ir.replicas import split_rows
from pipecompile.ir.sizes import concrete

Key = TypeVar("Key")


def merged_outputs(
    trace: Trace, batch: Batch, replies: Sequence[Mapping[int, list[Tensor]]], depth: int
) -> tuple[list[Any], dict[str, Tensor]]:
    """The output's leaves, and the buffers' values that the epilogue gives."""
    joint = trace.joint
    values = {index: concrete(size, batch.sizes) for index, size in trace.output_sizes.items()}
    values |= merged_values(replies, joint.merges, batch, depth)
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
    return [values[index] for index in range(len(values))], updates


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
