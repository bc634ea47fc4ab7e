"""The commands that carry values to the ranks' copies of a tensor and back. `Weights` decides when."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial

from torch import Tensor

from pipecompile.driver.records import ShardRecord, TensorRecord
from pipecompile.ir.shards import WeightShard
from pipecompile.launch.cluster import Cluster
from pipecompile.runtime.deferred import DeferredTensor
from pipecompile.runtime.rank import Rank
from pipecompile.runtime.state import Kind

CHUNK_BYTES = 2**27
"""Tensors travel in groups of about this size, so that no process needs a second copy of the model."""

Targets = Mapping[ShardRecord, Sequence[int]]
"""The ranks that a shard goes to."""


def chunks(records: Iterable[TensorRecord]) -> Iterator[list[TensorRecord]]:
    chunk: list[TensorRecord] = []
    size = 0
    for record in records:
        chunk.append(record)
        size += record.tensor.nbytes
        if size >= CHUNK_BYTES:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def every_copy(records: Iterable[TensorRecord]) -> Targets:
    return {shard: shard.ranks for record in records for shard in record.shards}


def fetch(cluster: Cluster, records: Iterable[TensorRecord], kind: Kind) -> dict[str, Tensor]:
    """Whole tensors by name, from their owners. A gradient that does not exist is left out."""

    def arguments(chunk: list[TensorRecord], rank: int) -> tuple[list[str], Kind]:
        return [shard.key for record in chunk for shard in _owned(record, rank)], kind

    values: dict[str, Tensor] = {}
    for chunk in chunks(records):
        parts: dict[str, Tensor] = {}
        for reply in cluster.call(Rank.fetch, partial(arguments, chunk)):
            parts |= reply
        for record in chunk:
            found = [shard for shard in record.shards if shard.key in parts]
            if found and record.is_sharded:
                whole = values[record.name] = parts[found[0].key].new_zeros(record.tensor.shape)
                for shard in found:
                    shard.shard.of(whole).copy_(parts.pop(shard.key))
            elif found:
                values[record.name] = parts[record.name]
    return values


def peek(
    cluster: Cluster, record: TensorRecord, kind: Kind, ranks_of: Callable[[ShardRecord], Iterable[int]]
) -> Tensor:
    """The sum of what these ranks have of a tensor. It is a one-sided read, so it overtakes deferred commands."""
    keys: dict[int, list[str]] = defaultdict(list)
    for shard in record.shards:
        for rank in sorted(ranks_of(shard)):
            keys[rank].append(shard.key)
    replies = cluster.read(Rank.fetch, {rank: (own, kind) for rank, own in keys.items()})
    parts = [(shard, reply[shard.key]) for shard in record.shards for reply in replies.values() if shard.key in reply]
    if len(parts) == 1 and not record.is_sharded:
        return parts[0][1]
    whole = parts[0][1].new_zeros(record.tensor.shape)
    for shard, part in parts:
        shard.shard.of(whole).add_(part)
    return whole


def store(
    cluster: Cluster,
    records: Sequence[TensorRecord],
    values: Mapping[str, Tensor],
    targets: Targets,
    keeps_masters: bool = False,
) -> None:
    def arguments(rank: int) -> tuple[object, ...]:
        parts = {}
        for record in records:
            for shard in _going_to(record, rank, targets):
                parts[shard.key] = shard.of(values[record.name])
        return parts, parameters, keeps_masters

    parameters = _parameter_keys(records)
    cluster.call(Rank.store, arguments)


def build(cluster: Cluster, deferred_tensors: Mapping[TensorRecord, DeferredTensor], targets: Targets) -> None:
    """Each rank reads or initializes its tensors for itself."""

    def arguments(rank: int) -> tuple[object, ...]:
        work = [(deferred, _going_to(record, rank, targets)) for record, deferred in deferred_tensors.items()]
        return [(deferred, shards) for deferred, shards in work if shards], parameters

    parameters = _parameter_keys(deferred_tensors)
    cluster.call(Rank.build, arguments)


def build_masters(cluster: Cluster, masters: Mapping[TensorRecord, DeferredTensor]) -> None:
    def arguments(rank: int) -> tuple[object, ...]:
        work = [(deferred, _owned(record, rank)) for record, deferred in masters.items()]
        return ([(deferred, shards) for deferred, shards in work if shards],)

    cluster.call(Rank.build_masters, arguments)


def restore_masters(cluster: Cluster, masters: Mapping[TensorRecord, Tensor]) -> None:
    def arguments(chunk: list[TensorRecord], rank: int) -> tuple[dict[str, Tensor]]:
        return ({shard.key: shard.of(masters[record]) for record in chunk for shard in _owned(record, rank)},)

    for chunk in chunks(masters):
        cluster.call(Rank.restore_masters, partial(arguments, chunk))


def _owned(record: TensorRecord, rank: int) -> list[WeightShard]:
    return [shard.shard for shard in record.shards if shard.owner == rank]


def _going_to(record: TensorRecord, rank: int, targets: Targets) -> list[WeightShard]:
    return [shard.shard for shard in record.shards if rank in targets.get(shard, ())]


def _parameter_keys(records: Iterable[TensorRecord]) -> frozenset[str]:
    return frozenset(key for record in records if record.is_parameter for key in record.keys)
