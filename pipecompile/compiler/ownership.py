"""Which replica owns each parameter: it gets the reduced gradient, holds the optimizer's state and does the update.

The plan's memory and the driver's placement both follow this, so what was counted is what the ranks hold.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from torch import Tensor

from pipecompile.ir.shards import ShardBounds, shards_of


def owning_replicas(
    parameters: Iterable[tuple[str, Tensor]], splits: ShardBounds, holders: Mapping[str, Sequence[int]], replicas: int
) -> dict[str, int]:
    """By shard key. `holders` has the ranks of a pipeline that use each shard, of which the first one owns it.

    A parameter goes whole to one replica, so that any optimizer works. Giving the largest out first keeps the shares
    even. Frozen parameters are shared out by themselves, since they may train later.
    """
    groups: dict[tuple[int | None, bool], dict[str, int]] = defaultdict(dict)
    for name, parameter in parameters:
        for shard in shards_of(name, {} if name in holders else splits):
            position = holders[shard.key][0] if shard.key in holders else None
            groups[position, parameter.requires_grad][shard.key] = shard.elements(parameter)

    owners = {}
    for sizes in groups.values():
        owned = [0] * replicas
        for key in sorted(sizes, key=sizes.__getitem__, reverse=True):
            owners[key] = owned.index(min(owned))
            owned[owners[key]] += sizes[key]
    return owners
