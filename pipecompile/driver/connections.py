"""Which ranks exchange anything: in a step, or between steps."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from pipecompile.compiler.executable import Executable
from pipecompile.driver.gradients import Gradients
from pipecompile.driver.records import ShardRecord
from pipecompile.driver.weights import Weights
from pipecompile.ir.ctx import Op
from pipecompile.launch.cluster import Cluster
from pipecompile.runtime.connections import open_connections
from pipecompile.runtime.exchange import in_rounds

Pair = tuple[int, int]


class Connections:
    """Each takes device memory, so ranks that only hold the same frozen weight or constant buffer get none."""

    def __init__(self, weights: Weights, gradients: Gradients, cluster: Cluster) -> None:
        self._weights, self._gradients, self._cluster = weights, gradients, cluster
        self._open: set[Pair] = set()
        self._open_groups: set[range] = set()

    def open_for(self, executables: Sequence[Executable]) -> None:
        """Once their weights are placed. Earlier ones count too, since a new one may add copies of their weights."""
        shards = self._weights.shards
        trained = set(self._gradients.shards())
        pairs: list[Pair] = []
        sources: list[tuple[ShardRecord, int]] = []
        for executable in executables:  # some tensors of an earlier one may have been renamed since
            pairs += _between_stages(executable)
            for key, updaters in executable.ranks_using(Op.UPDATE).items():
                if key in shards:
                    sources.append((shards[key], updaters[0]))
            trained.update(shards[key] for key in executable.ranks_using(Op.GRAD, Op.ACCUMULATE) if key in shards)
        sources += [(shard, shard.owner) for shard in trained]
        self._open_new([*pairs, *self._between_shards(trained)], sources)

    def open_to_copies(self, shards: Iterable[ShardRecord]) -> None:
        """For weights that turn out to change although no program trains them."""
        self._open_new([], [(shard, shard.owner) for shard in shards])

    def _open_new(self, pairs: list[Pair], sources: Iterable[tuple[ShardRecord, int]]) -> None:
        """Also the way from each shard's source to its copies, by which their gradients come back too."""
        replicas, groups = self._weights.replicas, set()
        for shard, source in sources:
            for position in {rank % replicas.depth for rank in shard.ranks}:
                pairs.append((source, replicas.beside(source, position)))
                if replicas.count > 1:
                    groups.add(replicas.group(position))
        new = {(min(pair), max(pair)) for pair in pairs if pair[0] != pair[1]} - self._open
        new_groups = sorted(groups - self._open_groups, key=lambda group: group.start)
        if new or new_groups:
            ordered = _in_rounds(new)
            self._cluster.call(open_connections, lambda rank: (ordered, new_groups))
            self._open |= new
            self._open_groups |= groups

    def _between_shards(self, trained: set[ShardRecord]) -> Iterator[Pair]:
        """An optimizer that is not elementwise gathers a sharded weight on the owner of its first shard."""
        replicas = self._weights.replicas
        for record in self._weights.records():
            if not trained.isdisjoint(record.shards):
                first, *others = record.shards
                for shard in others:
                    yield first.owner, replicas.beside(first.owner, shard.owner % replicas.depth)


def _between_stages(executable: Executable) -> Iterator[Pair]:
    placement, replicas = executable.plan.placement, executable.replicas
    for channel in executable.staged.channels:
        sources = replicas.ranks([placement[channel.source.stage]])
        targets = replicas.ranks([placement[channel.target.stage]])
        yield from zip(sources, targets, strict=True)


def _in_rounds(pairs: Iterable[Pair]) -> list[Pair]:
    """Connecting blocks both ends, so pairs that share no rank should do it at the same time."""
    return [(transfer.source, transfer.target) for transfer in in_rounds(("", *pair) for pair in pairs)]
