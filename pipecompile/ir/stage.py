"""The model after it has been cut."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch.fx import Graph, Node

from pipecompile.ir.graph import Phase, body, info, label, method


@dataclass(frozen=True)
class StageGraphs:
    """One stage's graphs. Beside the joint graph's `ctx` methods they call:

    ctx.send(name, value, to_stage), ctx.recv(name, from_stage)  between stages
    ctx.save(name, value), ctx.load(name)                        from one phase of a micro-batch to a later one
    ctx.publish(name, value, axis), ctx.prepared(name)           from `prepare` to every micro-batch
    ctx.checkpoint(name, value)                                  a `save` for `recompute` to load
    ctx.offload(names), ctx.reload()                             saved values may wait on the host in between
    ctx.seed(draw, has_rows)                                     before each random operator
    """

    index: int
    graphs: Mapping[Phase, Graph]

    def nodes(self) -> list[Node]:
        return [node for graph in self.graphs.values() for node in body(graph)]

    def labels(self, *methods: str) -> tuple[str, ...]:
        """The names that the stage passes to these `ctx` methods, in order of first use."""
        return tuple(dict.fromkeys(label(node) for node in self.nodes() if method(node) in methods))

    @property
    def parameter_names(self) -> tuple[str, ...]:
        """In the model's order, which is that in which capture made their nodes."""
        read = sorted((info(node).position, label(node)) for node in self.nodes() if method(node) == "weight")
        return tuple(dict.fromkeys([*(name for _, name in read), *self.labels("grad", "accumulate")]))


def ranks_using(stages: Sequence[StageGraphs], placement: Sequence[int], *methods: str) -> dict[str, list[int]]:
    """For each name that is passed to these `ctx` methods, the ranks that do so, in the order of their stages."""
    found: dict[str, dict[int, None]] = {}
    for stage, rank in zip(stages, placement, strict=True):
        for name in stage.labels(*methods):
            found.setdefault(name, {})[rank] = None
    return {name: list(ranks) for name, ranks in found.items()}
