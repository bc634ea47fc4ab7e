"""Let an input of the graph say whether a layer counts. The layer always runs, and a closed gate discards its work.

    forward    y = layer(x)      becomes   y = where(runs, layer(x), x)
    backward   dx = layer'(dy)   becomes   dx = where(runs, layer'(dy), dy)

Every other gradient that leaves the layer becomes `where(runs, gradient, 0)`. That selects, and multiplies nothing by
zero, so a skipped layer's NaNs stay inside. The gradients of the layer's own weights need no gate, which would keep
them from being added in place: the ranks discard them (`Prologue.skipped_weights`).
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from pipecompile.capture.draws.prologue import GradientPaths
from pipecompile.capture.draws.skips import Skip
from pipecompile.capture.draws.trials import NotSkippableError
from pipecompile.capture.recorder import Recorder
from pipecompile.compat import tracing
from pipecompile.ir.ctx import Op
from pipecompile.ir.graph import amend, body, ctx_key, ctx_op, info, last_node, operands, tensor_type

GradientEdge = tuple[Any, int]
"""Where a tensor's gradient goes: an autograd node and the index of its result, or a leaf's id and 0."""
_LOSES_GRADIENT = "the gradient of what it hands on does not pass through the skipped operators"


def edge_of(tensor: Tensor) -> GradientEdge | None:
    if not tensor.requires_grad:
        return None
    return (id(tensor), 0) if tensor.grad_fn is None else (tensor.grad_fn, tensor.output_nr)


def _edges_from(function: Any) -> list[GradientEdge | None]:
    edges: list[GradientEdge | None] = []
    for following, index in getattr(function, "next_functions", ()):
        if hasattr(following, "variable"):
            edges.append((id(following.variable), 0))
        else:
            edges.append(None if following is None else (following, index))
    return edges


class Gates:
    """Is made between the forward and the backward pass, and finished after both."""

    def __init__(self, recorder: Recorder, skips: Sequence[Skip], edges: Mapping[Node, GradientEdge | None]) -> None:
        """`edges` has the values that the model has been seen to hold."""
        self._recorder, self._skips, self._edges = recorder, skips, edges
        self.paths: GradientPaths | None = None
        self._choices: dict[Node, Node] = {}
        self._arrived: dict[GradientEdge, Tensor | None] = {}
        """The gradients of the layers' results."""
        for skip in skips:
            gate = self._tensor(skip.branch.gate)
            for result, earlier in skip.handed_on.items():
                choose = partial(_choose, gate, self._tensor(result), self._tensor(earlier))
                self._choices[result] = self._record_after(result, choose)
            for assertion in skip.assertions:
                holds = operands(assertion)[0]
                relax = partial(_holds_or_is_skipped, gate, self._tensor(holds))
                assertion.replace_input_with(holds, self._record_after(assertion.prev, relax))

    def gate_gradients(self, roots: Sequence[Tensor], weights: Mapping[int, str]) -> None:
        """`weights` names the leaves by their ids."""
        detours: dict[GradientEdge, tuple[Skip, GradientEdge | None]] = {}
        for skip in self._skips:
            for result, earlier in skip.handed_on.items():
                edge, detour = self._edge(skip, result), self._edge(skip, earlier)
                if edge is not None:
                    detours[edge] = skip, detour
                elif detour is not None:
                    raise NotSkippableError(skip.branch, _LOSES_GRADIENT)
        graph = _AutogradGraph(roots, detours, weights)
        self.paths = graph.paths

        everything = graph.paths.reached(())
        regions = [(skip, everything - graph.paths.reached([ctx_key(skip.branch.gate)])) for skip in self._skips]
        for skip, region in sorted(regions, key=lambda pair: len(pair[1])):  # an outer gate has the last word
            own = {edge: detour for edge, (owner, detour) in detours.items() if owner is skip and graph.has(edge)}
            if any(graph.vertices[edge] not in everything for edge in own):
                raise NotSkippableError(skip.branch, _LOSES_GRADIENT)
            self._gate_region(skip, graph, region, own)

    def finish(self) -> None:
        """Make both passes read the chosen values."""
        for result, choice in self._choices.items():
            result.replace_all_uses_with(choice, partial(_is_not, choice))
        for node in body(self._recorder.graph):
            if ctx_op(node) is Op.UPDATE and info(operands(node)[0]).phase.is_backward:
                self._gate_backward_write(node)
        if self.paths is not None:
            trained = [ctx_key(node) for node in body(self._recorder.graph) if ctx_op(node) is Op.ACCUMULATE]
            if len(set(trained)) < len(trained) or not set(trained) <= set(self.paths.weights.values()):
                reason = "a backward pass runs inside another, as under a checkpoint with use_reentrant=True"
                raise NotSkippableError(self._skips[0].branch, reason)

    def _gate_backward_write(self, update: Node) -> None:
        """Batch norm under a checkpoint moves its averages again, if its layer runs."""
        value = operands(update)[0]
        for skip in self._skips:
            end = max(info(result).position for result in skip.handed_on)
            if info(skip.branch.gate).position < info(value).position <= end:
                buffers = [node for node in skip.handed_on.values() if ctx_op(node) is Op.BUFFER]
                old = next((buffer for buffer in buffers if ctx_key(buffer) == ctx_key(update)), None)
                if old is None:
                    raise NotSkippableError(skip.branch, f"only one side's backward pass writes {ctx_key(update)}")
                choose = partial(_choose, *map(self._tensor, (skip.branch.gate, value, old)))
                update.replace_input_with(value, self._record_after(value, choose))

    def _gate_region(
        self, skip: Skip, graph: _AutogradGraph, region: set[int], detours: Mapping[GradientEdge, GradientEdge | None]
    ) -> None:
        """The region is what no gradient reaches while the gate is closed. One edge out of it takes each detour."""
        exits, keep = graph.exits(region), self._recorder.hooks.enter_context
        carried: dict[tuple[Any, int], list[GradientEdge]] = {}
        for edge, detour in detours.items():
            function = edge[0]
            if graph.vertices[function] not in region:
                raise NotSkippableError(skip.branch, "some results of a skipped operator are still used")
            if detour is not None:
                behind = graph.behind(function, region)
                ways = [way for way, target in exits.items() if target == detour and graph.vertices[way[0]] in behind]
                if not ways:
                    raise NotSkippableError(skip.branch, _LOSES_GRADIENT)
                carried.setdefault(ways[0], []).append(edge)
                keep(function.register_prehook(partial(self._note_gradient, edge)))
        for function, index in exits:
            keep(function.register_hook(partial(self._gate_gradient, skip, index, carried.get((function, index), []))))

    def _note_gradient(self, edge: GradientEdge, gradients: Sequence[Tensor | None]) -> None:
        self._arrived[edge] = gradients[edge[1]]

    def _gate_gradient(
        self, skip: Skip, index: int, carried: Sequence[GradientEdge], gradients: Sequence[Tensor | None], _: Any
    ) -> tuple[Tensor | None, ...] | None:
        gradient = gradients[index]
        terms = [term for edge in carried if (term := self._arrived[edge]) is not None]
        if gradient is None:
            if terms:
                raise NotSkippableError(skip.branch, _LOSES_GRADIENT)
            return None

        def gated() -> Tensor:
            otherwise = sum(terms[1:], terms[0]) if terms else gradient.new_zeros(())
            return _choose(self._tensor(skip.branch.gate), gradient, otherwise)

        result, nodes = self._record(gated)
        for node in nodes:
            amend(node, by_autograd=True)
        return *gradients[:index], result, *gradients[index + 1 :]

    def _edge(self, skip: Skip, value: Node) -> GradientEdge | None:
        dtype = tensor_type(value).dtype
        if value in self._edges or ctx_op(value) is Op.BUFFER or not (dtype.is_floating_point or dtype.is_complex):
            return self._edges.get(value)
        if any(ctx_op(user) is Op.UPDATE for user in value.users):  # batch norm writes these without showing them
            return None
        raise NotSkippableError(skip.branch, _LOSES_GRADIENT)

    def _tensor(self, node: Node) -> Tensor:
        fake = self._recorder.fake_of(node)
        assert fake is not None
        return tracing.wrap(fake)

    def _record(self, compute: Callable[[], Tensor]) -> tuple[Tensor, list[Node]]:
        """Returns the result and the new nodes, the last one first."""
        nodes = self._recorder.graph.nodes
        last = last_node(self._recorder.graph)
        result = compute()
        return result, list(takewhile(partial(_is_not, last), reversed(nodes)))

    def _record_after(self, anchor: Node, compute: Callable[[], Tensor]) -> Node:
        _, nodes = self._record(compute)
        for node in nodes:
            anchor.append(node)
            amend(node, origin=info(anchor).origin, position=info(anchor).position)
        return nodes[0]


class _AutogradGraph:
    """Numbers autograd's nodes and the leaves, with one more vertex on each edge that has a detour."""

    def __init__(
        self,
        roots: Sequence[Tensor],
        detours: Mapping[GradientEdge, tuple[Skip, GradientEdge | None]],
        weights: Mapping[int, str],
    ) -> None:
        self._detours = detours
        self.vertices: dict[Any, int] = {}
        self._items: list[Any] = []
        self._number(self)  # stands for the loss, which may be outside the model
        successors, forks = [], {}
        for vertex, item in enumerate(self._items):  # grows as it goes
            if item is self:
                successors.append([self._vertex(edge_of(root)) for root in roots])
            elif isinstance(item, tuple):
                skip, detour = detours[item]
                successors.append([self._number(item[0])])
                forks[vertex] = ctx_key(skip.branch.gate), [] if detour is None else [self._vertex(detour)]
            else:
                successors.append([self._vertex(edge) for edge in _edges_from(item) if edge is not None])
        names = {self.vertices[leaf]: name for leaf, name in weights.items() if leaf in self.vertices}
        self.paths = GradientPaths(successors, forks, names)

    def has(self, edge: GradientEdge) -> bool:
        return edge in self.vertices

    def exits(self, region: set[int]) -> dict[tuple[Any, int], GradientEdge]:
        """The edges that leave it, by the autograd node that they come from and their index there."""
        exits = {}
        for vertex in sorted(region):
            function = self._items[vertex]
            for index, edge in enumerate(_edges_from(function)):
                if edge is not None and self._vertex(edge) not in region:
                    exits[function, index] = edge
        return exits

    def behind(self, function: Any, region: set[int]) -> set[int]:
        """The vertices of the region that a gradient reaches from this one."""
        found, pending = set(), [self.vertices[function]]
        while pending:
            if (vertex := pending.pop()) in region and vertex not in found:
                found.add(vertex)
                pending += self.paths.successors[vertex]
        return found

    def _vertex(self, edge: GradientEdge | None) -> int:
        assert edge is not None
        return self._number(edge if edge in self._detours else edge[0])

    def _number(self, item: Any) -> int:
        if item not in self.vertices:
            self.vertices[item] = len(self._items)
            self._items.append(item)
        return self.vertices[item]


def _choose(gate: Tensor, if_open: Tensor, if_closed: Tensor) -> Tensor:
    return torch.where(gate.to(if_open.device), if_open, if_closed)


def _holds_or_is_skipped(gate: Tensor, holds: Tensor) -> Tensor:
    return torch.logical_or(holds, gate.to(holds.device).logical_not())


def _is_not(one: Node, other: Node) -> bool:
    return one is not other
