"""Sum the nodes' costs into the table of layers that the planner reads."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence

from torch.fx import Node

from pipecompile.costs.footprint import allocated
from pipecompile.costs.head import workspace
from pipecompile.costs.overrides import Override
from pipecompile.ir.costs import LayerCost, Tie
from pipecompile.ir.ctx import SOURCES, Op
from pipecompile.ir.graph import Phase, TensorType, ctx_key, ctx_op, info, operands, tensor_type
from pipecompile.ir.operators import is_getitem, storage_of
from pipecompile.ir.sizes import Sizes, concrete

_TIMES = [phase.value for phase in (Phase.F, Phase.B, Phase.W)]
"""LayerCost's fields are named after the phases."""
_HELD = {"saved_bytes": (Phase.B, Phase.W), "kept_bytes": (Phase.W,)}
"""The fields that count memory held between tasks, each with the phases that read it."""


def layer_costs(
    seconds: Mapping[Node, float],
    unit_of: Callable[[Node], int],
    output_bytes: Sequence[int],
    sizes: Sizes,
    trained: Mapping[str, tuple[float, float]],
    stored: Mapping[str, float],
    overrides: Sequence[Override],
    remade: Mapping[Node, Sequence[Node]],
    update_seconds: Callable[[float, float, float], float],
) -> tuple[tuple[LayerCost, ...], tuple[Tie, ...]]:
    """One LayerCost for each unit, and the weights that several units train.

    `seconds` has the nodes that belong to a unit, and `output_bytes` what crosses the end of each unit. `remade` has
    the saved values that are cheap to make again, each with the nodes that do so. By shard key, `stored` has each
    parameter's bytes per element, and `trained` those of its gradient and of its optimizer's state.
    """
    table = _CostTable(seconds, unit_of, output_bytes, sizes)
    for override in overrides:
        table.add_override(override)
    table.add_times()
    table.add_activations(remade)
    if not any(info(node).phase.is_backward for node in seconds):
        table.guess_backward()
    ties = table.add_parameters(trained, stored)
    table.add_updates(trained, update_seconds)
    return tuple(LayerCost(**row) for row in table.rows), tuple(ties)


class _CostTable:
    """LayerCost's fields for each unit, while they are added up."""

    def __init__(
        self, seconds: Mapping[Node, float], unit_of: Callable[[Node], int], output_bytes: Sequence[int], sizes: Sizes
    ) -> None:
        self._seconds, self._unit_of, self._sizes = seconds, unit_of, sizes
        self.rows: list[dict[str, float]] = [defaultdict(float, forward=0.0, output_bytes=n) for n in output_bytes]
        self._given: dict[str, set[Node]] = defaultdict(set)
        """By field, the nodes for which the user has given it."""

    def add_override(self, override: Override) -> None:
        """It replaces its nodes' times, and the sizes that it gives as more than 0. Units share it by their time."""
        all_seconds = sum(self._seconds[node] for node in override.nodes)
        shares = {  # on a GPU, views alone may take no time
            node: self._seconds[node] / all_seconds if all_seconds else 1 / len(override.nodes)
            for node in override.nodes
        }
        for field in (*_TIMES, *_HELD, "parameter_bytes", "working_bytes", "cheap_bytes", "cheap_time"):
            by_call = [getattr(cost, field) for cost in override.costs]
            if field in _TIMES or any(by_call):
                self._given[field].update(override.nodes)
                total = max(by_call) if field in ("parameter_bytes", "working_bytes") else sum(by_call)
                for node in override.nodes:
                    self._row(node)[field] += total * shares[node]
        if override.costs[-1].output_bytes:
            self.rows[max(map(self._unit_of, override.nodes))]["output_bytes"] = override.costs[-1].output_bytes

    def add_times(self) -> None:
        for node in self._not_given("forward"):
            self._row(node)[info(node).phase.value] += self._seconds[node]

    def add_activations(self, remade: Mapping[Node, Sequence[Node]]) -> None:
        saved = held_for(self._not_given("saved_bytes"), _HELD["saved_bytes"])
        for value, reader in saved.items():
            # Recomputing a unit drops what it makes, whichever unit's backward pass reads that.
            is_estimated = value in self._seconds and value not in self._given["saved_bytes"]
            row, size = self._row(value if is_estimated else reader), allocated(value, self._sizes)
            row["saved_bytes"] += size
            if value in remade and reader not in self._given["cheap_bytes"]:
                row["cheap_bytes"] += size
                row["cheap_time"] += sum(self._seconds.get(node, 0.0) for node in remade[value])
        for row in self.rows:
            row["cheap_bytes"] = min(row["cheap_bytes"], row["saved_bytes"])

        kept = held_for(self._not_given("kept_bytes"), _HELD["kept_bytes"])
        for value, reader in kept.items():
            self._row(reader)["kept_bytes"] += allocated(value, self._sizes)

        for node, size in _temporaries(self._not_given("working_bytes"), {*saved, *kept}, self._sizes):
            row = self._row(node)
            row["working_bytes"] = max(row["working_bytes"], size)

    def guess_backward(self) -> None:
        """A plan for a forward pass may have to train later. Take B and W to last as long as F, and F to save all."""
        for node in self._not_given("forward"):
            row = self._row(node)
            row["backward_input"] += self._seconds[node]
            row["backward_weight"] += self._seconds[node]
            if not is_getitem(node):
                row["saved_bytes"] += allocated(node, self._sizes)

    def add_parameters(self, trained: Mapping[str, tuple[float, float]], stored: Mapping[str, float]) -> list[Tie]:
        """A trained weight counts for the first unit that uses it, and any other tensor for each."""
        ties = []
        for name, sources in _users(self._not_given("parameter_bytes"), self._unit_of).items():
            for source, readers in sources.items():
                if source.kwargs:  # a copy in another dtype
                    self.rows[min(readers)]["parameter_bytes"] += tensor_type(source).nbytes(self._sizes)

            units = sorted(set().union(*sources.values()))
            tensor = tensor_type(next(iter(sources)))
            elements = concrete(tensor.numel, self._sizes)
            size = elements * stored.get(name, tensor.dtype.itemsize)
            if name not in trained:
                for unit in units:
                    self.rows[unit]["parameter_bytes"] += size
                continue
            gradient, state = (elements * per_element for per_element in trained[name])
            self.rows[units[0]]["parameter_bytes"] += size + gradient + state
            self.rows[units[0]]["state_bytes"] += state
            if len(units) > 1:
                ties.append(Tie(tuple(units), int(size + gradient) // 2))
        return ties

    def add_updates(
        self, trained: Mapping[str, tuple[float, float]], seconds: Callable[[float, float, float], float]
    ) -> None:
        """What each trained weight costs once per iteration, for the first unit that uses it."""
        for name, sources in _users(self._seconds, self._unit_of).items():
            if name in trained:
                tensor = tensor_type(min(sources, key=lambda source: bool(source.kwargs)))
                elements = concrete(tensor.numel, self._sizes)
                weight, gradient, state = (elements * size for size in (tensor.dtype.itemsize, *trained[name]))
                row = self.rows[min(map(min, sources.values()))]
                row["trained_bytes"] += weight
                row["gradient_bytes"] += gradient
                row["update_time"] += seconds(weight, gradient, state)

    def _row(self, node: Node) -> dict[str, float]:
        return self.rows[self._unit_of(node)]

    def _not_given(self, field: str) -> list[Node]:
        given = self._given[field]
        return [node for node in self._seconds if node not in given]


def _sources(node: Node) -> list[Node]:
    return [source for source in map(storage_of, operands(node)) if ctx_op(source) in SOURCES]


def held_for(nodes: Iterable[Node], phases: tuple[Phase, ...]) -> dict[Node, Node]:
    """The memory that these phases read and an earlier one wrote, each with its last reader."""
    last_readers = {}
    for node in nodes:
        if info(node).phase in phases:
            for value in map(storage_of, operands(node)):
                if info(value).phase not in phases and ctx_op(value) not in SOURCES:
                    last_readers[value] = node
    return last_readers


def _temporaries(nodes: Sequence[Node], held: Container[Node], sizes: Sizes) -> Iterator[tuple[Node, int]]:
    """Each node with the bytes that are live after it and that no later phase reads."""
    for phase in (Phase.F, Phase.B, Phase.W):
        run = [node for node in nodes if info(node).phase is phase]
        last_reader = {storage_of(operand): node for node in run for operand in operands(node)}
        live: dict[Node, int] = {}
        for node in run:
            if node not in held and isinstance(info(node).type, TensorType):
                live[node] = allocated(node, sizes)
            yield node, sum(live.values()) + workspace(node, sizes)
            for value in (node, *map(storage_of, operands(node))):
                if last_reader.get(value, node) is node:
                    live.pop(value, None)


def _users(nodes: Iterable[Node], unit_of: Callable[[Node], int]) -> dict[str, dict[Node, set[int]]]:
    """For each parameter, buffer and constant, by key: its source nodes, one for each dtype, and their readers."""
    users: dict[str, dict[Node, set[int]]] = defaultdict(lambda: defaultdict(set))
    for node in nodes:
        for source in _sources(node):
            if ctx_op(source) in (Op.WEIGHT, Op.BUFFER, Op.CONSTANT):
                users[ctx_key(source)][source].add(unit_of(node))
    return users
