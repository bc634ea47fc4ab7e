"""Transfers of weights and gradients between steps: for tied weights, replicas and weights that are in pieces."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from itertools import count
from typing import NamedTuple

import torch
from torch import Tensor, nn

from pipecompile.ir.shards import WeightShard
from pipecompile.runtime.state import State
from pipecompile.runtime.transport import Transport

_GRADIENT_DTYPES = (None, *sorted({each for each in vars(torch).values() if isinstance(each, torch.dtype)}, key=str))


class Move(NamedTuple):
    """Every rank is given the same list of moves, which makes it their global order."""

    source: int
    target: int
    labels: Sequence[str]


class Whole(NamedTuple):
    """A weight in pieces that an optimizer needs in one place."""

    home: int
    owners: Sequence[tuple[WeightShard, int]]
    has_master: bool
    """If so, it is put together from the pieces' master weights."""

    @property
    def name(self) -> str:
        return self.owners[0][0].name


def in_rounds(wanted: Iterable[tuple[str, int, int]]) -> list[Move]:
    """Order (label, source, target) so that no rank takes part twice in a round, whose moves then run at once."""
    links: dict[tuple[int, int], list[str]] = defaultdict(list)
    for label, source, target in wanted:
        if source != target:
            links[source, target].append(label)
    busy: dict[int, set[int]] = defaultdict(set)
    rounds = {}
    for link in sorted(links, key=lambda link: (link[0] ^ link[1], link)):
        rounds[link] = next(turn for turn in count() if not any(turn in busy[rank] for rank in link))
        for rank in link:
            busy[rank].add(rounds[link])
    return [Move(*link, links[link]) for link in sorted(rounds, key=rounds.__getitem__)]


class Mover:
    """One rank's part in them."""

    def __init__(self, index: int, state: State, transport: Transport) -> None:
        self._index, self._state, self._transport = index, state, transport

    def copy_weights(self, moves: Sequence[Move]) -> None:
        for source, target, labels in self._mine(moves):
            for label in labels:
                tensor = self._state.tensors[label]
                self._copy(tensor, source, tensor, target)
                if self._index == target:
                    self._state.written(label)

    def collect_gradients(self, moves: Sequence[Move]) -> None:
        """The source gives its gradient up, so that a further step does not count it twice."""
        tensors = self._state.tensors
        for source, target, labels in self._mine(moves):
            # Only the source knows their dtypes, and a module that runs eagerly may not have used a parameter.
            dtypes = [getattr(tensors[label].grad, "dtype", None) for label in labels]
            codes = torch.tensor(list(map(_GRADIENT_DTYPES.index, dtypes)), device=self._state.device)
            self._copy(codes, source, codes, target)
            for label, code in zip(labels, codes.tolist(), strict=True):
                if (dtype := _GRADIENT_DTYPES[code]) is None:
                    continue
                if self._index == source:
                    self._copy(tensors[label].grad, source, None, target)
                    tensors[label].grad = None
                else:
                    part = torch.empty_like(tensors[label], dtype=dtype, memory_format=torch.contiguous_format)
                    self._copy(None, source, part, target)
                    self._state.accumulate(label, part, dtype)
                    del part

    def join(self, wholes: Sequence[Whole]) -> None:
        """Put each weight and its gradient together, under the weight's own name, until `part`."""
        for each in wholes:
            with self._updating(each):
                self._join(each)

    def _join(self, each: Whole) -> None:
        whole = self._blank(each) if self._index == each.home else None
        used = torch.zeros(len(each.owners), dtype=torch.bool, device=self._state.device)
        for (piece, owner), flag in zip(each.owners, used.split(1), strict=True):
            mine = self._state.tensors[piece.label] if self._index == owner else None
            gradient = None if mine is None else torch.zeros_like(mine) if mine.grad is None else mine.grad
            self._copy(flag.new_full([1], mine is not None and mine.grad is not None), owner, flag, each.home)
            for source, target in ((mine, whole), (gradient, None if whole is None else whole.grad)):
                self._copy(source, owner, None if target is None else piece.of(target), each.home)
        if whole is not None and not used.any():
            whole.grad = None

    def part(self, wholes: Sequence[Whole]) -> None:
        """Give the pieces their new values. The parameter stays, without its data, since an optimizer knows it."""
        tensors = self._state.tensors
        for each in wholes:
            whole = tensors[each.name] if self._index == each.home else None
            with self._updating(each):
                for piece, owner in each.owners:
                    self._copy(None if whole is None else piece.of(whole), each.home, tensors.get(piece.label), owner)
            if whole is not None:
                whole.grad, whole.data = None, whole.new_empty(0)

    def _updating(self, each: Whole) -> AbstractContextManager[None]:
        own = [piece.label for piece, owner in each.owners if owner == self._index]
        return self._state.updating(own, each.has_master)

    def _blank(self, each: Whole) -> Tensor:
        first, last = self._state.tensors[each.owners[0][0].label], each.owners[-1][0].rows
        assert last is not None
        whole = self._state.tensors.setdefault(each.name, nn.Parameter(first.new_empty(0)))
        whole.data = first.new_empty([last.stop, *first.shape[1:]])
        whole.grad = torch.empty_like(whole)
        return whole

    def _mine(self, moves: Sequence[Move]) -> Iterator[Move]:
        return (move for move in moves if self._index in (move.source, move.target))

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
