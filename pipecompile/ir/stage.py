"""The model after it has been cut."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from torch.fx import Graph, Node

from pipecompile.ir.ctx import Op
from pipecompile.ir.graph import Phase, body, ctx_key, ctx_op, info, operands
from pipecompile.ir.operators import storage_of
from pipecompile.ir.plan import KEEP
from pipecompile.ir.sizes import Sizes


@dataclass(frozen=True)
class StagePlan:
    """What the plan has decided for one stage. The passes on a stage carry it out."""

    sizes: Sizes = field(default_factory=dict)
    """Of a micro-batch."""
    levels: tuple[tuple[int, int], ...] = ((0, KEEP),)
    """The positions at which a level of recomputation begins, each with that level."""
    is_offloaded: bool = False

    @property
    def recomputes(self) -> bool:
        return any(level != KEEP for _, level in self.levels)

    def level_of(self, node: Node) -> int:
        """A mask or a table that comes from before the stage has the first level."""
        begun = [level for position, level in self.levels if position <= info(node).position]
        return begun[-1] if begun else self.levels[0][1]


@dataclass(frozen=True)
class StageGraphs:
    """One stage, with a graph for each phase."""

    index: int
    graphs: Mapping[Phase, Graph]
    plan: StagePlan = field(default_factory=StagePlan, kw_only=True)

    def nodes(self) -> list[Node]:
        return [node for graph in self.graphs.values() for node in body(graph)]

    def keys(self, *ops: Op) -> tuple[str, ...]:
        """The names that the stage passes to these operations, in order of first use."""
        return tuple(dict.fromkeys(ctx_key(node) for node in self.nodes() if ctx_op(node) in ops))

    @property
    def parameter_names(self) -> tuple[str, ...]:
        """In the model's order, which is that in which capture made their nodes."""
        read = sorted((info(node).position, ctx_key(node)) for node in self.nodes() if ctx_op(node) is Op.WEIGHT)
        return tuple(dict.fromkeys([*(name for _, name in read), *self.keys(Op.GRAD, Op.ACCUMULATE)]))


def last_additions(graph: Graph) -> dict[str, Node]:
    """For each weight, the last node that adds to its gradient. They are in the order of those nodes."""
    found: dict[str, Node] = {}
    if not any(ctx_op(node) in (Op.GRAD, Op.ACCUMULATE) for node in body(graph)):
        return found
    for node in body(graph):
        for total in (node, *map(storage_of, operands(node))):
            if ctx_op(total) in (Op.GRAD, Op.ACCUMULATE):
                found.pop(ctx_key(total), None)
                found[ctx_key(total)] = node
    return found


def ranks_using(stages: Sequence[StageGraphs], placement: Sequence[int], *ops: Op) -> dict[str, list[int]]:
    """For each name that is passed to these operations, the ranks that do so, in the order of their stages."""
    found: dict[str, dict[int, None]] = {}
    for stage, rank in zip(stages, placement, strict=True):
        for name in stage.keys(*ops):
            found.setdefault(name, {})[rank] = None
    return {name: list(ranks) for name, ranks in found.items()}
