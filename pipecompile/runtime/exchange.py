"""Transfers between steps: gradient reduction, parameter broadcast, and gathering a sharded weight for an optimizer.

Within a replica they are point-to-point, and between replicas collectives. Every rank is given the same order.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

import torch
from torch import Tensor

from pipecompile.ir.dtypes import MASTER_DTYPE, is_half
from pipecompile.ir.replicas import Replicas
from pipecompile.ir.shards import WeightShard
from pipecompile.runtime.buckets import BUCKET_BYTES, Part
from pipecompile.runtime.reduction import GroupTransfer, Reduction
from pipecompile.runtime.state import State
from pipecompile.runtime.transport import Transport

_DTYPES = {value for value in vars(torch).values() if isinstance(value, torch.dtype)}
_GRADIENT_DTYPES = (None, *sorted(_DTYPES, key=str))
"""A dtype travels as its index here. None stands for a gradient that does not exist."""


class ShardTransfer(NamedTuple):
    """The shards whose values or gradients one rank sends to another."""

    source: int
    target: int
    keys: Sequence[str]


class Route(NamedTuple):
    """The way of values from their sources to all copies, or of gradients back. `driver/routes.py` shows it."""

    transfers: Sequence[ShardTransfer]
    groups: Sequence[GroupTransfer]


class GatheredWeight(NamedTuple):
    """A sharded weight that an optimizer needs whole, on one rank."""

    rank: int
    owners: Sequence[tuple[WeightShard, int]]
    has_master: bool
    """If so, it is put together from the shards' master weights."""
    replicas: Replicas

    @property
    def name(self) -> str:
        return self.owners[0][0].name


def in_rounds(wanted: Iterable[tuple[str, int, int]]) -> list[ShardTransfer]:
    """Order (key, source, target) so that no rank takes part twice in a round, whose transfers then run at once."""
    keys_of_pair: dict[tuple[int, int], list[str]] = defaultdict(list)
    for key, source, target in wanted:
        if source != target:
            keys_of_pair[source, target].append(key)

    busy_rounds: dict[int, set[int]] = defaultdict(set)
    round_of_pair = {}
    # Pairs with the same XOR share no rank, so this order fills each round.
    for source, target in sorted(keys_of_pair, key=lambda pair: (pair[0] ^ pair[1], pair)):
        turn = 0
        while turn in busy_rounds[source] or turn in busy_rounds[target]:
            turn += 1
        round_of_pair[source, target] = turn
        busy_rounds[source].add(turn)
        busy_rounds[target].add(turn)
    ordered = sorted(round_of_pair, key=round_of_pair.__getitem__)
    return [ShardTransfer(source, target, sorted(keys_of_pair[source, target])) for source, target in ordered]


class Exchange:
    """One rank's part in these transfers."""

    def __init__(self, index: int, state: State, transport: Transport) -> None:
        self._index, self._state, self._transport = index, state, transport

    def broadcast(self, route: Route) -> None:
        for source, target, keys in self._mine(route.transfers):
            for key in keys:
                tensor = self._state.tensors[key]
                self._copy(tensor, source, tensor, target)
                if self._index == target:
                    self._state.written(key)
        for group, buckets, _ in self._my_groups(route):
            for bucket in buckets:
                self._transport.broadcast([Part(self._state.tensors[key], root) for key, root, *_ in bucket], group)()
                for entry in bucket:
                    if group[entry.root] != self._index:
                        self._state.written(entry.key)

    def reduce_gradients(self, route: Route) -> None:
        """The source gives its gradient up, so that a further step does not count it twice."""
        for transfer in self._my_groups(route):
            Reduction(transfer, self._index, self._state, self._transport).finish()
        tensors = self._state.tensors
        for source, target, keys in self._mine(route.transfers):
            # Only the source knows their dtypes, and a module that runs eagerly may not have used a parameter.
            dtypes = [getattr(tensors[key].grad, "dtype", None) for key in keys]
            codes = torch.tensor([_GRADIENT_DTYPES.index(dtype) for dtype in dtypes], device=self._state.device)
            self._copy(codes, source, codes, target)
            for key, code in zip(keys, codes.tolist(), strict=True):
                dtype = _GRADIENT_DTYPES[code]
                if dtype is None:
                    continue
                if self._index == source:
                    self._copy(tensors[key].grad, source, None, target)
                    tensors[key].grad = None
                else:
                    part = torch.empty_like(tensors[key], dtype=dtype, memory_format=torch.contiguous_format)
                    self._copy(None, source, part, target)
                    self._state.accumulate(key, part, dtype)
                    del part

    def gather(self, weights: Sequence[GatheredWeight]) -> None:
        """Put each weight and its gradient together, under the weight's own name, until `scatter`."""
        for weight in weights:
            with self._updating(weight):
                self._gather(weight)

    def scatter(self, weights: Sequence[GatheredWeight]) -> None:
        """Give the shards their new values. The whole parameter stays, without data, since an optimizer knows it."""
        tensors = self._state.tensors
        for weight in weights:
            whole = tensors[weight.name] if self._index == weight.rank else None
            with self._updating(weight):
                for shard, owner in weight.owners:
                    way, like = _way(weight, owner), self._as_updated(weight, shard)
                    self._move(_rows(whole, shard), weight.rank, tensors.get(shard.key), owner, way, like)
            if whole is not None:
                whole.grad, whole.data = None, whole.new_empty(0)

    def _gather(self, weight: GatheredWeight) -> None:
        whole = self._allocate(weight) if self._index == weight.rank else None
        whole_gradient = None if whole is None else whole.grad
        have_gradients = torch.zeros(len(weight.owners), dtype=torch.bool, device=self._state.device)
        for (shard, owner), flag in zip(weight.owners, have_gradients.split(1), strict=True):
            value, gradient, has_gradient = None, None, False
            if self._index == owner:
                value = self._state.tensors[shard.key]
                has_gradient = value.grad is not None
                gradient = value.grad if has_gradient else torch.zeros_like(value)
            way, like = _way(weight, owner), self._as_updated(weight, shard)
            self._move(flag.new_full([1], has_gradient), owner, flag, weight.rank, way, flag)
            self._move(value, owner, _rows(whole, shard), weight.rank, way, like)
            self._move(gradient, owner, _rows(whole_gradient, shard), weight.rank, way, like)
        if whole is not None and not have_gradients.any():
            whole.grad = None

    def _updating(self, weight: GatheredWeight) -> AbstractContextManager[None]:
        own = [shard.key for shard, owner in weight.owners if owner == self._index]
        return self._state.updating(own, weight.has_master)

    def _allocate(self, weight: GatheredWeight) -> Tensor:
        first_shard, last_rows = self._state.tensors[weight.owners[0][0].key], weight.owners[-1][0].rows
        assert last_rows is not None
        if weight.name not in self._state.tensors:
            self._state.store(weight.name, first_shard.new_empty(0), is_parameter=True)
        whole = self._state.tensors[weight.name]
        whole.data = first_shard.new_empty([last_rows.stop, *first_shard.shape[1:]])
        whole.grad = torch.empty_like(whole)
        return whole

    def _as_updated(self, weight: GatheredWeight, shard: WeightShard) -> Tensor | None:
        """A meta tensor like the shard while an optimizer sees it, if this rank has a copy."""
        if (copy := self._state.tensors.get(shard.key)) is None:
            return None
        dtype = MASTER_DTYPE if weight.has_master and is_half(copy.dtype) else copy.dtype
        return torch.empty(copy.shape, dtype=dtype, device="meta")

    def _move(
        self, tensor: Tensor | None, source: int, into: Tensor | None, target: int, group: range, like: Tensor | None
    ) -> None:
        """As `_copy`, also between replicas. Those have no connection but a `group`, which passes it on in slices.

        The ranks of the group need `like`.
        """
        sender, receiver = group[source // group.step], group[target // group.step]
        if sender == receiver:
            self._copy(tensor, source, into, target)
            return
        if self._index in (source, target):
            like = tensor if self._index == source else into
        elif self._index not in group:
            return
        assert like is not None
        rows = max(BUCKET_BYTES // max(like[:1].nbytes, 1), 1)
        for start in range(0, len(like), rows):
            span = slice(start, start + rows)
            buffer = None
            if self._index in group:
                buffer = torch.empty(like[span].shape, dtype=like.dtype, device=self._state.device)
            self._copy(None if tensor is None else tensor[span], source, buffer, sender)
            if buffer is not None:
                self._transport.broadcast([Part(buffer, group.index(sender))], group)()
            self._copy(buffer, receiver, None if into is None else into[span], target)

    def _my_groups(self, route: Route) -> Iterator[GroupTransfer]:
        return (transfer for transfer in route.groups if self._index in transfer.group)

    def _mine(self, transfers: Sequence[ShardTransfer]) -> Iterator[ShardTransfer]:
        return (transfer for transfer in transfers if self._index in (transfer.source, transfer.target))

    def _copy(self, tensor: Tensor | None, source: int, into: Tensor | None, target: int) -> None:
        """Only the source needs `tensor`, and only the target `into`."""
        if self._index == source:
            assert tensor is not None
            if source != target:
                self._transport.send(tensor.contiguous(), target)()
            elif into is not None:
                into.copy_(tensor)
        elif self._index == target:
            assert into is not None
            buffer = into if into.is_contiguous() else torch.empty_like(into, memory_format=torch.contiguous_format)
            self._transport.recv(buffer, source)()
            if buffer is not into:
                into.copy_(buffer)


def _way(weight: GatheredWeight, owner: int) -> range:
    """The group through which a shard reaches another replica: the owner's, all of whose ranks have a copy."""
    return weight.replicas.group(owner % weight.replicas.depth)


def _rows(whole: Tensor | None, shard: WeightShard) -> Tensor | None:
    return None if whole is None else shard.of(whole)
