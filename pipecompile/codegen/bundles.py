"""Group the values that one block saves for another, so that they are saved and loaded as one list."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass

from torch.fx import Graph, Node

from pipecompile.codegen.layers import Run
from pipecompile.codegen.variables import unused
from pipecompile.ir.ctx import Op
from pipecompile.ir.graph import Phase, body, ctx_key, ctx_op, operands

MIN_BUNDLE = 3
"""Fewer tensors are passed one by one."""
MAX_BUNDLES = 8
"""For one block to load. See `outline.MAX_SINGLES`."""
SAVES = (Op.SAVE, Op.CHECKPOINT)


@dataclass(frozen=True, eq=False)
class SavedBundle:
    """What one phase of a layer keeps for a later phase of the same layer."""

    key: str
    maker: Run
    reader: Run
    saved_in: Phase
    loaded_in: Phase
    saves: tuple[Node, ...]
    loads: tuple[Node, ...]


def saved_bundles(graphs: Mapping[Phase, Graph], run_of: Mapping[Node, Run]) -> list[SavedBundle]:
    """`run_of` has the nodes that go into blocks. A value that a block loads and saves again passes through it."""
    unmovable = _unmovable(body(graphs[Phase.F]))
    pairs: dict[tuple[Run, Run, Phase, Phase, Op | None], list[tuple[Node, Node]]] = defaultdict(list)
    waiting: dict[str, tuple[Node, Phase]] = {}
    order: dict[Node, int] = {}
    for phase, graph in graphs.items():
        for at, node in enumerate(body(graph)):
            if ctx_op(node) in SAVES:
                waiting[ctx_key(node)], order[node] = (node, phase), at
            elif ctx_op(node) is Op.LOAD:
                save, saved_in = waiting.pop(ctx_key(node))
                value = operands(save)[0]
                maker = _only_reader(value, run_of) if ctx_op(value) is Op.LOAD else run_of.get(value)
                reader = _only_reader(node, run_of)
                if maker and reader and maker.module == reader.module and save not in unmovable:
                    pairs[maker, reader, saved_in, phase, ctx_op(save)].append((save, node))

    bundles: dict[str, SavedBundle] = {}
    loaded: Counter[Run] = Counter()
    for (maker, reader, saved_in, loaded_in, _), members in pairs.items():
        if len(members) >= MIN_BUNDLE and loaded[reader] < MAX_BUNDLES:
            loaded[reader] += 1
            saves, loads = zip(*sorted(members, key=lambda pair: order[pair[0]]), strict=True)
            key = unused(f"{maker.module} {saved_in.name}>{loaded_in.name}".lstrip(), bundles)
            bundles[key] = SavedBundle(key, maker, reader, saved_in, loaded_in, saves, loads)
    return list(bundles.values())


def _only_reader(load: Node, run_of: Mapping[Node, Run]) -> Run | None:
    readers = {run_of.get(user) for user in load.users if ctx_op(user) not in SAVES}
    return readers.pop() if len(readers) == 1 else None


def _unmovable(forward: Iterable[Node]) -> Container[Node]:
    """The saves that an offload leaves on the device. A bundle moves as a whole, so they join none."""
    saves = []
    for node in forward:
        if ctx_op(node) in SAVES:
            saves.append(node)
        elif ctx_op(node) is Op.OFFLOAD:
            movable = set(ctx_key(node))
            return {save for save in saves if ctx_key(save) not in movable}
    return ()
