"""How gradients reach a weight's owner, and values the other copies.

Replicas meet only in collectives among counterparts, and the copies of a tied weight only within the owner's replica:

    replica 0    rank 0 (owner) <---- transfer ---- rank 1
                   ^ collective                       ^ collective
    replica 1    rank 2                             rank 3

That is the way of a gradient. A value takes it backwards.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import torch

from pipecompile.driver.records import ShardRecord
from pipecompile.ir.replicas import Replicas
from pipecompile.runtime.buckets import Entry, in_buckets
from pipecompile.runtime.exchange import Route, in_rounds
from pipecompile.runtime.reduction import GroupTransfer


def entry_of(shard: ShardRecord, whole: torch.Tensor, root: int, dtype: torch.dtype | None = None) -> Entry:
    """`whole` is the model's tensor, whose dtype is the default."""
    dtype = dtype or whole.dtype
    return Entry(shard.key, root, dtype, shard.shard.elements(whole) * dtype.itemsize, whole.is_contiguous())


def to_owners(shards: Mapping[ShardRecord, torch.Tensor], replicas: Replicas, may_lack_terms: bool) -> Route | None:
    """For the terms of these shards' gradients. None if the owners have them all."""
    entries: dict[int, list[Entry]] = defaultdict(list)
    pairs = []
    for shard, whole in shards.items():
        root = replicas.replica_of(shard.owner)
        elsewhere = [rank for rank in shard.gradient_ranks if replicas.replica_of(rank) != root]
        for position in _positions(elsewhere, replicas):
            entries[position].append(entry_of(shard, whole, root, shard.gradient_dtype))
        for position in _positions(shard.gradient_ranks, replicas):
            pairs.append((shard.key, replicas.beside(shard.owner, position), shard.owner))
    return _route(pairs, entries, replicas, may_lack_terms)


def to_copies(sources: Mapping[ShardRecord, tuple[int, torch.Tensor]], replicas: Replicas) -> Route | None:
    """For these shards' values, each given with the rank that has it. None if there are no other copies."""
    entries: dict[int, list[Entry]] = defaultdict(list)
    pairs = []
    for shard, (source, whole) in sources.items():
        for position in _positions(shard.ranks, replicas):
            pairs.append((shard.key, source, replicas.beside(source, position)))
            if replicas.count > 1:
                entries[position].append(entry_of(shard, whole, replicas.replica_of(source)))
    return _route(pairs, entries, replicas)


def _positions(ranks: Iterable[int], replicas: Replicas) -> set[int]:
    return {rank % replicas.depth for rank in ranks}


def _route(
    pairs: Sequence[tuple[str, int, int]],
    entries: Mapping[int, list[Entry]],
    replicas: Replicas,
    may_lack_terms: bool = False,
) -> Route | None:
    groups = []
    for position in sorted(entries):
        ordered = sorted(entries[position], key=lambda entry: entry.key)  # the same in every process
        groups.append(GroupTransfer(replicas.group(position), in_buckets(ordered, replicas.count), may_lack_terms))
    transfers = in_rounds(pairs)
    return Route(transfers, groups) if transfers or groups else None
