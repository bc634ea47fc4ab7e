"""A weight that is too large to balance is held in shards: runs of its rows, which may be on different ranks."""

from __future__ import annotations

import math
from collections.abc import Mapping
from itertools import pairwise
from typing import NamedTuple

from torch import Tensor

MAX_SHARDS = 256

ShardBounds = Mapping[str, tuple[int, ...]]
"""For each parameter that is sharded, where its shards begin and end: from 0 to its number of rows."""


class WeightShard(NamedTuple):
    name: str
    """The model's name for the whole tensor."""
    rows: range | None = None
    """None for a tensor that is not sharded."""

    @property
    def key(self) -> str:
        """The shard key, such as `head.weight[0:3072]`, by which graphs and ranks know it."""
        return self.name if self.rows is None else f"{self.name}[{self.rows.start}:{self.rows.stop}]"

    def of(self, whole: Tensor) -> Tensor:
        return whole if self.rows is None else whole[self.rows.start : self.rows.stop]

    def elements(self, whole: Tensor) -> int:
        return whole.numel() if self.rows is None else len(self.rows) * math.prod(whole.shape[1:])


def shards_of(name: str, splits: ShardBounds) -> list[WeightShard]:
    """A tensor that is not sharded is its own only shard."""
    if name not in splits:
        return [WeightShard(name)]
    return [WeightShard(name, range(start, stop)) for start, stop in pairwise(splits[name])]


def shard_with_key(key: str, splits: ShardBounds) -> WeightShard:
    """The shard that has this key."""
    name = key.rpartition("[")[0]
    for shard in shards_of(name, splits):
        if shard.key == key:
            return shard
    return WeightShard(key)
