"""Which ranks hold each parameter and buffer, or each of its pieces. This is bookkeeping; `Weights` moves the data."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping

from torch import Tensor, nn

from pipecompile.compiler.executable import Executable
from pipecompile.errors import PipeCompileError
from pipecompile.ir.ctx import Op
from pipecompile.ir.shards import WeightShard, shards_of
from pipecompile.runtime.state import renamed


class Homes:
    """A first holder is the owner. Only its gradient counts, and only it takes optimizer steps.

    The replicas share out the ownership, so each has only a part of the optimizer's state and of its work.
    """

    def __init__(self) -> None:
        self.holders: dict[str, list[int]] = {}
        """By label."""
        self._splits: dict[str, tuple[int, ...]] = {}
        self._owned: Counter[int] = Counter()
        """Bytes of parameters, by rank."""

    def pieces(self, name: str) -> list[WeightShard]:
        return shards_of(name, self._splits)

    def labels(self, names: Iterable[str]) -> list[str]:
        splits = self._splits
        return [
            label
            for name in names
            for label in ([each.label for each in self.pieces(name)] if name in splits else [name])
        ]

    def is_placed(self, name: str) -> bool:
        return self.pieces(name)[0].label in self.holders

    def fits(self, name: str, value: Tensor) -> bool:
        return name not in self._splits or value.shape[:1] == self._splits[name][-1:]

    def missing(self, executable: Executable, tensors: Mapping[str, Tensor]) -> dict[str, list[int]]:
        """By label, the ranks that need a tensor and lack it. One that is not used goes with the one before it."""
        used = executable.ranks_using(Op.WEIGHT, Op.GRAD, Op.ACCUMULATE, Op.BUFFER, Op.UPDATE)
        self._adopt(executable.staged.strategy.splits, used, tensors)
        replicas, missing, neighbour = executable.replicas, {}, 0
        for name, tensor in tensors.items():
            for piece in self.pieces(name):
                held = self.holders.get(piece.label, [])
                positions = used.get(piece.label, [rank % replicas.depth for rank in held[:1]] or [neighbour])
                if ranks := [rank for rank in replicas.ranks(positions) if rank not in held]:
                    if not held and isinstance(tensor, nn.Parameter):
                        owner = min(replicas.ranks(positions[:1]), key=self._owned.__getitem__)
                        self._owned[owner] += piece.of(tensor.detach()).nbytes
                        ranks.insert(0, ranks.pop(ranks.index(owner)))
                    missing[piece.label] = ranks
                neighbour = (held or ranks)[0] % replicas.depth
        return missing

    def add(self, names: Iterable[str], ranks: Mapping[str, list[int]]) -> None:
        for label in self.labels(names):
            self.holders.setdefault(label, []).extend(ranks.get(label, ()))

    def forget(self, names: Iterable[str]) -> None:
        for name in names:
            for label in self.labels([name]):
                self.holders.pop(label, None)
            self._splits.pop(name, None)

    def relabelling(self, moved: Mapping[str, str]) -> dict[str, str]:
        """From new names to new labels. The names stay in it, since an optimizer may know a split weight whole."""
        pieces = ((piece, piece._replace(name=new)) for old, new in moved.items() for piece in self.pieces(old))
        return {**moved, **{old.label: new.label for old, new in pieces}}

    def rename(self, moved: Mapping[str, str]) -> None:
        self.holders, self._splits = renamed(self.holders, self.relabelling(moved)), renamed(self._splits, moved)

    def _adopt(
        self, splits: Mapping[str, tuple[int, ...]], used: Mapping[str, object], tensors: Mapping[str, Tensor]
    ) -> None:
        for name in tensors:
            is_split = name in splits and name not in used and tensors[name].shape[:1] == splits[name][-1:]
            wanted = shards_of(name, splits if is_split else {})
            if not self.is_placed(name):
                self._splits.pop(name, None)
                self._splits |= {name: splits[name]} if is_split else {}
            elif wanted != self.pieces(name) and any(piece.label in used for piece in wanted):
                raise PipeCompileError(
                    f"{name} belongs to a layer that is split over ranks, and has been renamed or replaced since. Call "
                    "pipe.copy_to_model() and compile again, or compile with split_layers=False."
                )
