"""A weight that is too large to balance is held in pieces: runs of its first axis, which may be on different ranks."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import pairwise
from typing import NamedTuple

from torch import Tensor

MAX_SHARDS = 256

Splits = Mapping[str, tuple[int, ...]]
"""For each parameter that is split, where its pieces begin and end: from 0 to its number of rows."""


class WeightShard(NamedTuple):
    name: str
    """The model's name for the whole tensor."""
    rows: range | None = None
    """None for a tensor that is not split."""

    @property
    def label(self) -> str:
        """What graphs and ranks call it."""
        return self.name if self.rows is None else f"{self.name}[{self.rows.start}:{self.rows.stop}]"

    def of(self, whole: Tensor) -> Tensor:
        return whole if self.rows is None else whole[self.rows.start : self.rows.stop]


def shards_of(name: str, splits: Splits) -> list[WeightShard]:
    return (
        [WeightShard(name, range(*ends)) for ends in pairwise(splits[name])] if name in splits else [WeightShard(name)]
    )


def shard_called(label: str, splits: Splits) -> WeightShard:
    """The inverse of `WeightShard.label`."""
    return next(
        (shard for shard in shards_of(label.rpartition("[")[0], splits) if shard.label == label), WeightShard(label)
    )
