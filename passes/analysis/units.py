"""Divide the joint graph into units, the pieces between which a cut may fall.

A unit is a run of forward nodes with their backward nodes. Units come from the graph, not from module names: there
is one for each operator that reads a parameter, and it begins where the fewest bytes are live since the last one.
"""

from __future__ import annotations

from bisect import bisect_right
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

from torch.fx import Node

from pipecompile.costs.formulas import is_cheap
from pipecompile.ir.ctx import SOURCES, Op
from pipecompile.ir.graph import Joint, Phase, body, ctx_key, ctx_op, info, operands, result_types, tensor_type
from pipecompile.ir.operators import is_getitem, is_view, op_name, storage_of, weight_free
from pipecompile.ir.plan import Cut
from pipecompile.ir.sizes import Sizes
from pipecompile.ops.head import HEADS

MESSAGE_BYTES = 4096
"""What one more tensor across a cut costs, beyond its size."""


Place = tuple[str, str, int]
"""The first three fields of a Cut."""


@dataclass(frozen=True)
class Units:
    starts: tuple[int, ...]
    """The position at which each unit but the first begins."""

    def __len__(self) -> int:
        return len(self.starts) + 1

    def of(self, node: Node) -> int:
        return bisect_right(self.starts, info(node).position)


def floating_nodes(joint: Joint) -> set[Node]:
    """The nodes that belong to no unit, because each stage that reads one gets or computes it for itself.

    These are sources, views of parameters, `prepare`, and cheap values that need no parameter, such as masks.
    """
    free = weight_free(joint.graph)
    found: set[Node] = set()
    for node in body(joint.graph):
        if (
            ctx_op(node) in SOURCES
            or info(node).phase is Phase.PREPARE
            or (
                all(operand in found for operand in operands(node))
                and (is_view(node) or (node in free and is_cheap(node, joint.sizes)))
            )
        ):
            found.add(node)
    return found


class CutPoints:
    """The places along the forward pass where a cut could fall, and what each would cost."""

    def __init__(self, joint: Joint, sizes: Sizes) -> None:
        floating = floating_nodes(joint)
        placed = [node for node in body(joint.graph) if node not in floating]
        self._operators: dict[int, Node] = {}
        self._weights: dict[int, list[Node]] = {}
        for node in placed:
            is_head = op_name(node) in HEADS  # all its work may be in the backward pass
            if is_head or (info(node).phase is Phase.F and not ctx_op(node)):
                if _only_prepares(self._operators.setdefault(info(node).position, node)) and not _only_prepares(node):
                    self._operators[info(node).position] = node  # a piece has one name with autocast and without
                if weights := [source for source in map(storage_of, operands(node)) if ctx_op(source) is Op.WEIGHT]:
                    self._weights.setdefault(info(node).position, []).extend(weights)
        self._positions = sorted(self._operators)
        self._previous = {after: before for before, after in pairwise(self._positions)}

        self._price = _live_bytes(placed, sizes, _length(placed), overhead=MESSAGE_BYTES)

    def units(self, at_least: int = 1, forced: Collection[int] = ()) -> Units:
        """With too few layers for `at_least` units, any operator may begin one."""
        anchors = self._layers()
        if len(anchors) < at_least:
            anchors = [position for position in self._positions if not is_view(self._operators[position])]
        starts = set(forced)
        for earlier, later in pairwise(anchors):
            if not any(earlier < position <= later for position in forced):
                starts.add(self._narrowest(earlier, later))
        return Units(tuple(sorted(starts)))

    def first_position_in(self, modules: Collection[str]) -> int | None:
        """Where the first call of any of these modules begins: 0 if nothing runs before it, None if none is called."""
        for position in self._positions:
            if any(name in modules for name in info(self._operators[position]).origin.modules):
                return position if position in self._previous else 0
        return None

    def name(self, positions: Iterable[int]) -> tuple[Cut, ...]:
        places = {position: place for place, position in self._places().items()}
        reads = self._first_reads()
        return tuple(
            Cut(
                *places[position],
                after=next((name for name, at in reversed(reads.items()) if at < position), None),
                before=next((name for name, at in reads.items() if at >= position), None),
            )
            for position in positions
        )

    def unknown(self, cuts: Iterable[Cut]) -> Cut | None:
        """A cut of which this trace has neither the place nor a parameter beside it."""
        places, reads = self._places(), self._first_reads()
        return next((cut for cut in cuts if cut[:3] not in places and not {cut.after, cut.before} & reads.keys()), None)

    def anchored(self, cuts: Sequence[Cut]) -> list[Cut]:
        """All of a plan's cuts, each beside the nearest parameters that this trace reads.

        It may be of an encoder alone, or skip a layer whose result is cached. The others still stay in their stages.
        """
        reads = self._first_reads()
        names = [name for cut in cuts for name in (cut.after, cut.before)]

        def latest_read(known: str | None, name: str | None) -> str | None:
            return name if name in reads else known

        earlier, later = list(accumulate(names, latest_read)), list(accumulate(names[::-1], latest_read))[::-1]
        return [
            cut._replace(after=cut.after and earlier[2 * index], before=cut.before and later[2 * index + 1])
            for index, cut in enumerate(cuts)
        ]

    def locate(self, cuts: Sequence[Cut]) -> tuple[int, ...]:
        """The positions of cuts that were named in this or another trace. Equal positions leave a stage empty."""
        places, reads = self._places(), self._first_reads()
        found = [0]
        for cut in cuts:
            after, before = reads.get(cut.after or "", -1), reads.get(cut.before or "", len(self._price) - 1)
            if after == before:  # one operator reads both, as it does a weight and a bias that were cast apart
                after -= 1
            low = max(found[-1] - 1, after)
            high = max(low + 1, before)
            position = places.get(cut[:3], -1)
            found.append(position if low < position <= high else self._narrowest(low, high))
        return tuple(found[1:])

    def _layers(self) -> list[int]:
        """The operators that read a parameter. One that only adds its module's bias belongs to the one before."""
        anchors: list[int] = []
        for position, weights in sorted(self._weights.items()):
            same_module = anchors and self._modules(anchors[-1]) == self._modules(position) != ()
            if not (same_module and all(len(tensor_type(weight).shape) <= 1 for weight in weights)):
                anchors.append(position)
        return anchors

    def _narrowest(self, after: int, until: int) -> int:
        """The cheapest cut in a range; among equals, the one that breaks up the fewest modules."""
        options = self._positions[bisect_right(self._positions, after) : bisect_right(self._positions, until)]
        return min(options, key=lambda at: (self._price[at], self._modules_broken(at)), default=until)

    def _modules_broken(self, position: int) -> int:
        earlier = self._modules(self._previous.get(position, position))
        return len(set(earlier) & set(self._modules(position)))

    def _modules(self, position: int) -> tuple[str, ...]:
        return info(self._operators[position]).origin.modules

    def _places(self) -> dict[Place, int]:
        seen: Counter[tuple[str, str]] = Counter()
        places = {}
        for position in self._positions:
            node = self._operators[position]
            key = info(node).origin.module, op_name(node)
            places[*key, seen[key]] = position
            seen[key] += 1
        return places

    def _first_reads(self) -> dict[str, int]:
        reads: dict[str, int] = {}
        for position, weights in sorted(self._weights.items()):
            for weight in weights:
                reads.setdefault(ctx_key(weight), position)
        return reads


def _only_prepares(node: Node) -> bool:
    return is_view(node) or op_name(node) == "_to_copy"


def forward_bytes(placed: Sequence[Node], sizes: Sizes) -> list[int]:
    """By position: the bytes of activations that would cross a cut there. `placed` has the nodes that do not float."""
    return _live_bytes([node for node in placed if info(node).phase is Phase.F], sizes, _length(placed), overhead=0)


def _length(placed: Sequence[Node]) -> int:
    return max((info(node).position for node in placed), default=0) + 1


def _live_bytes(nodes: Iterable[Node], sizes: Sizes, length: int, overhead: int) -> list[int]:
    """For each position, the bytes of these values that are made on one side of it and read on the other."""
    changes = [0] * (length + 1)
    for node in nodes:
        readers = [user for user in node.users if not is_getitem(user)]
        positions = [info(each).position for each in (node, *readers)]
        if min(positions) < max(positions):
            size = overhead + sum(result.nbytes(sizes) for result in result_types(node))
            changes[min(positions) + 1] += size
            changes[max(positions) + 1] -= size
    return list(accumulate(changes))
