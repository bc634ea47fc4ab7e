"""Sum the nodes' costs into the table of layers that the planner reads."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence

import torch
from torch.fx import Node

from pipecompile.costs.footprint import allocated
from pipecompile.costs.overrides import Override
from pipecompile.ir.costs import LayerCost, Tie
from pipecompile.ir.ctx import SOURCES, Op
from pipecompile.ir.graph import Phase, TensorType, ctx_key, ctx_op, info, operands, tensor_type
from pipecompile.ir.operators import is_getitem, storage_of
from pipecompile.ir.sizes import Sizes, concrete

_TIMES = [phase.value for phase in (Phase.F, Phase.B, Phase.W)]
"""LayerCost's fields are named after the phases."""
_HELD = {"saved_bytes": (Phase.B, Phase.W), "kept_bytes": (Phase.W,)}


def layer_costs(
    seconds: Mapping[Node, float],
    unit_of: Callable[[Node], int],
    output_bytes: Sequence[int],
    sizes: Sizes,
    trained: Mapping[str, tuple[float, float]],
    stored: Mapping[str, torch.dtype],
    overrides: Sequence[Override],
    remade: Mapping[Node, Sequence[Node]],
) -> tuple[tuple[LayerCost, ...], tuple[Tie, ...]]:
    """`seconds` holds the nodes that belong to a unit, and `output_bytes` what crosses the end of each unit.

    An override replaces its nodes' times, and those of their sizes that it gives as more than 0. `remade` has the
    saved values that are cheap to make again, each with the nodes that do so. By label, `stored` has each
    parameter's dtype, and `trained` the bytes per element of its gradient and of its optimizer's state.
    """
    fields: list[dict[str, float]] = [defaultdict(float, forward=0.0, output_bytes=size) for size in output_bytes]
    replaced: dict[str, set[Node]] = defaultdict(set)
    for override in overrides:
        whole = sum(seconds[node] for node in override.nodes)
        for field in (*_TIMES, *_HELD, "parameter_bytes", "working_bytes", "cheap_bytes", "cheap_time"):
            given = [getattr(cost, field) for cost in override.costs]
            if field in _TIMES or any(given):
                replaced[field].update(override.nodes)
                total = max(given) if field in ("parameter_bytes", "working_bytes") else sum(given)
                for node in override.nodes:
                    fields[unit_of(node)][field] += total * seconds[node] / whole
        if override.costs[-1].output_bytes:
            fields[max(map(unit_of, override.nodes))]["output_bytes"] = override.costs[-1].output_bytes

    def estimated(field: str) -> list[Node]:
        return [node for node in seconds if node not in replaced[field]]

    for node in estimated("forward"):
        fields[unit_of(node)][info(node).phase.value] += seconds[node]
    held: set[Node] = set()
    for field, phases in _HELD.items():
        for value, reader in held_for(estimated(field), phases).items():
            # Recomputing a unit drops what it makes, whichever unit's backward pass reads that.
            is_made_here = field == "saved_bytes" and value in seconds and value not in replaced[field]
            own = fields[unit_of(value if is_made_here else reader)]
            own[field] += allocated(value, sizes)
            held.add(value)
            if field == "saved_bytes" and value in remade and reader not in replaced["cheap_bytes"]:
                own["cheap_bytes"] += allocated(value, sizes)
                own["cheap_time"] += sum(seconds.get(node, 0.0) for node in remade[value])
    for node, size in _temporaries(estimated("working_bytes"), held, sizes):
        fields[unit_of(node)]["working_bytes"] = max(fields[unit_of(node)]["working_bytes"], size)
    for own in fields:
        own["cheap_bytes"] = min(own["cheap_bytes"], own["saved_bytes"])

    if not any(info(node).phase.is_backward for node in seconds):
        # The same plan may have to train later. Take B and W to last as long as F, and F to save all that it makes.
        for node in estimated("forward"):
            own = fields[unit_of(node)]
            own["backward_input"] += seconds[node]
            own["backward_weight"] += seconds[node]
            own["saved_bytes"] += 0 if is_getitem(node) else allocated(node, sizes)

    ties = []
    for name, sources in _users(estimated("parameter_bytes"), unit_of).items():
        users = sorted(set().union(*sources.values()))
        tensor = tensor_type(next(iter(sources)))
        elements = concrete(tensor.numel, sizes)
        size = elements * stored.get(name, tensor.dtype).itemsize
        for cast in (source for source in sources if source.kwargs):
            fields[min(sources[cast])]["parameter_bytes"] += tensor_type(cast).nbytes(sizes)
        if name in trained:
            gradient, state = (elements * each for each in trained[name])
            fields[users[0]]["parameter_bytes"] += size + gradient + state
            if len(users) > 1:
                ties.append(Tie(tuple(users), int(size + gradient) // 2))
        else:
            for unit in users:
                fields[unit]["parameter_bytes"] += size
    return tuple(LayerCost(**unit) for unit in fields), tuple(ties)


def _sources(node: Node) -> list[Node]:
    return [source for source in map(storage_of, operands(node)) if ctx_op(source) in SOURCES]


def held_for(nodes: Iterable[Node], phases: tuple[Phase, ...]) -> dict[Node, Node]:
    """The memory that these phases read and an earlier one wrote, each with its last reader."""
    return {
        value: node
        for node in nodes
        if info(node).phase in phases
        for value in map(storage_of, operands(node))
        if info(value).phase not in phases and ctx_op(value) not in SOURCES
    }


def _temporaries(nodes: Sequence[Node], held: Container[Node], sizes: Sizes) -> Iterator[tuple[Node, int]]:
    """Each node with the bytes that are live after it and that no later phase reads."""
    for phase in (Phase.F, Phase.B, Phase.W):
        run = [node for node in nodes if info(node).phase is phase]
        last_reader = {storage_of(operand): node for node in run for operand in operands(node)}
        live: dict[Node, int] = {}
        for node in run:
            if node not in held and isinstance(info(node).type, TensorType):
                live[node] = allocated(node, sizes)
            yield node, sum(live.values())
            for value in (node, *map(storage_of, operands(node))):
                if last_reader.get(value, node) is node:
                    live.pop(value, None)


def _users(nodes: Iterable[Node], unit_of: Callable[[Node], int]) -> dict[str, dict[Node, set[int]]]:
    """By the label of each parameter and buffer: its source nodes, one for each dtype, and the units that read them."""
    users: dict[str, dict[Node, set[int]]] = defaultdict(lambda: defaultdict(set))
    for node in nodes:
        for source in _sources(node):
            if ctx_op(source) in (Op.WEIGHT, Op.BUFFER):
                users[ctx_key(source)][source].add(unit_of(node))
    return users
