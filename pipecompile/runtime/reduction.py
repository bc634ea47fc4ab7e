"""Reduce a rank's gradients with those of its counterparts in the other replicas, a bucket at a time."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from pipecompile.runtime.buckets import Bucket, Part
from pipecompile.runtime.state import State
from pipecompile.runtime.transport import Transport, Wait


class GroupTransfer(NamedTuple):
    """The collectives of the ranks that are at one place in their pipelines. All of them post these, in this order."""

    group: range
    buckets: Sequence[Bucket]
    may_lack_terms: bool = False
    """Whether a gradient may exist in no replica, as when a module that runs eagerly has not used a weight."""


class Reduction:
    """A bucket is posted once all its gradients are ready and the one before it has been.

    A replica that lacks a gradient takes part with zeros. Afterwards only the root has one, so that a further step
    does not count a term twice.
    """

    def __init__(self, transfer: GroupTransfer, rank: int, state: State, transport: Transport) -> None:
        self._transfer, self._state, self._transport = transfer, state, transport
        self._replica = transfer.group.index(rank)
        self._ready: set[str] = set()
        self._lacking: set[str] = set()
        self._waits: list[Wait] = []
        """One for each bucket that has been posted."""

    def mark_ready(self, keys: Iterable[str]) -> None:
        """Nothing more is added to these gradients. If memory runs out here, a later call makes up for it."""
        self._ready.update(keys)
        buckets = self._transfer.buckets
        while len(self._waits) < len(buckets):
            bucket = buckets[len(self._waits)]
            if not all(entry.key in self._ready for entry in reversed(bucket)):
                return
            self._lacking.update(entry.key for entry in bucket if self._state.tensors[entry.key].grad is None)
            parts = [Part(self._state.grad(entry.key, entry.dtype), entry.root) for entry in bucket]
            self._waits.append(self._transport.reduce(parts, self._transfer.group))

    def finish(self) -> None:
        """Post the remaining buckets, and wait for all."""
        keys_by_root: dict[int, list[str]] = defaultdict(list)
        for bucket in self._transfer.buckets:
            for entry in bucket:
                keys_by_root[entry.root].append(entry.key)
        self.mark_ready(key for keys in keys_by_root.values() for key in keys)
        while self._waits:
            self._waits.pop(0)()

        unwanted = self._lacking_everywhere(keys_by_root) if self._transfer.may_lack_terms else []
        for root, keys in keys_by_root.items():
            if root != self._replica:
                unwanted += keys
        for key in unwanted:
            self._state.tensors[key].grad = None

    def _lacking_everywhere(self, keys_by_root: dict[int, list[str]]) -> list[str]:
        """Of this replica's own. An optimizer would decay a weight whose gradient is zero."""
        terms = {}
        for root, keys in keys_by_root.items():
            terms[root] = torch.tensor([int(key not in self._lacking) for key in keys], device=self._state.device)
        self._transport.reduce([Part(counts, root) for root, counts in terms.items()], self._transfer.group)()
        if self._replica not in terms:
            return []
        counted = zip(keys_by_root[self._replica], terms[self._replica].tolist(), strict=True)
        return [key for key, count in counted if count == 0]
