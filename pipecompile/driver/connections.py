"""Which ranks exchange anything: in a step, or between steps."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from pipecompile.compiler.executable import Executable
from pipecompile.driver.gradients import Gradients
from pipecompile.driver.weights import Weights
from pipecompile.ir.ctx import Op
from pipecompile.launch.cluster import Cluster
from pipecompile.runtime.connections import open_connections
from pipecompile.runtime.moves import in_rounds

Pair = tuple[int, int]


class Connections:
    """Each takes device memory, so ranks that only hold the same frozen weight or constant buffer get none."""

    def __init__(self, weights: Weights, gradients: Gradients, cluster: Cluster) -> None:
        self._weights, self._gradients, self._cluster = weights, gradients, cluster
        self._open: set[Pair] = set()

    def open_for(self, executables: Sequence[Executable]) -> None:
        """Once their weights are placed. Earlier ones count too, since a new one may add holders to their weights."""
        trained = set(self._gradients.holders)
        pairs: list[Pair] = []
        for executable in executables:
            pairs += _between_stages(executable)
            for label, updaters in executable.ranks_using(Op.UPDATE).items():
                pairs += self._with_holders(label, updaters[0])
            trained.update(executable.ranks_using(Op.GRAD, Op.ACCUMULATE))
        trained &= self._weights.holders.keys()  # some may have left the model
        for label in trained:
            pairs += self._with_holders(label, self._weights.owner(label))
        pairs += self._between_shards(trained)

        new = {(min(pair), max(pair)) for pair in pairs if pair[0] != pair[1]} - self._open
        if new:
            ordered = _in_rounds(new)
            self._cluster.call(open_connections, lambda rank: (ordered,))
            self._open |= new

    def _with_holders(self, label: str, source: int) -> list[Pair]:
        """A tied weight's or a replica's copy gets its new values from the source, and gives it its gradient."""
        return [(source, holder) for holder in self._weights.holders.get(label, ())]

    def _between_shards(self, trained: set[str]) -> Iterator[Pair]:
        """An optimizer that is not elementwise joins a split weight on the rank that owns its first piece."""
        weights = self._weights
        for name in weights.in_model:
            labels = weights.labels([name])
            if not trained.isdisjoint(labels):
                for label in labels[1:]:
                    yield weights.owner(labels[0]), weights.owner(label)


def _between_stages(executable: Executable) -> Iterator[Pair]:
    placement, replicas = executable.plan.placement, executable.replicas
    for channel in executable.staged.channels:
        sources = replicas.ranks([placement[channel.source.stage]])
        targets = replicas.ranks([placement[channel.target.stage]])
        yield from zip(sources, targets, strict=True)


def _in_rounds(pairs: Iterable[Pair]) -> list[Pair]:
    """Connecting blocks both ends, so pairs that share no rank should do it at the same time."""
    return [(move.source, move.target) for move in in_rounds(("", *pair) for pair in pairs)]
