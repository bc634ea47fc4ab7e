"""Number the values of several forward passes, so that two have the same number if they are computed alike."""

from __future__ import annotations

from bisect import bisect_right
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate, map_arg

from pipecompile.capture.answers import LARGEST_INPUT
from pipecompile.capture.places import PLAIN
from pipecompile.capture.python_state import Snapshot
from pipecompile.capture.retry_state import Site
from pipecompile.compat import tracing
from pipecompile.ir.ctx import SOURCES, Op
from pipecompile.ir.eager import EagerCall
from pipecompile.ir.graph import Origin, body, ctx_key, ctx_op, info, is_eager, tensor_type
from pipecompile.ir.operators import is_random, op_name
from pipecompile.ir.sizes import Sizes, concrete


@dataclass(frozen=True, eq=False)
class Branch:
    """One time that the model branched on a random number."""

    site: Site
    origin: Origin
    question: Node
    """The truth value, in the prologue."""
    answer: bool
    """What the model was told."""
    gate: Node
    """An input of the joint graph, which is true in the steps that give this answer."""


@dataclass(frozen=True, eq=False)
class ForwardPass:
    """What is compared of a pass. A branch's *segment* is the nodes from there to the next branch."""

    nodes: Sequence[Node]
    branches: Sequence[Branch]
    arrays: Sequence[Node]
    """The prologue's nodes that give the graph's other drawn inputs."""
    outputs: Hashable
    """All but their tensors."""
    state: Mapping[str, str]
    """What `numbers_changed` gave at its end."""
    assumptions: Sequence[Graph]
    """How the values that Python read are computed."""
    hooks: Sequence[tuple[object, Node]]
    held: frozenset[Node]
    """The values that the model's own tensors have had, from the first branch on."""
    without_grad: frozenset[Node]
    constants: Mapping[str, Tensor]
    eager: Mapping[str, EagerCall]
    sizes: Sizes
    guards: Sequence[sympy.Basic]
    _signatures: dict[Node, Hashable] = field(default_factory=dict)

    @cached_property
    def segments(self) -> dict[Node, int]:
        """For each node the index of the latest branch, or -1."""
        starts = [info(branch.gate).position for branch in self.branches]
        return {node: bisect_right(starts, info(node).position) - 1 for node in self.nodes}

    @cached_property
    def addresses(self) -> dict[Node, Hashable]:
        """The two sides of a branch end alike. So an operator is known by how many like it follow in its segment."""
        following: Counter[Hashable] = Counter()
        addresses: dict[Node, Hashable] = {}
        for node in reversed(self.nodes):
            if ctx_op(node) not in SOURCES:
                kind = self.segments[node], self.signature(node)
                addresses[node] = kind, following[kind]
                following[kind] += 1
        return addresses

    def signature(self, node: Node) -> Hashable:
        """What a node does, apart from its operands."""
        if node not in self._signatures:
            self._signatures[node] = self._describe(node)
        return self._signatures[node]

    def _describe(self, node: Node) -> Hashable:
        if ctx_op(node) is Op.CONSTANT:
            return _contents(self.constants[ctx_key(node)])

        def plain(argument: Any) -> Any:
            return None if isinstance(argument, Node) else concrete(argument, self.sizes)

        args, detail = node.args, None
        if is_eager(node):  # each call has a name of its own
            call = self.eager[ctx_key(node)]
            args, detail = args[2:], (call.module, call.call, call.has_grad_mode, call.autocast)
        described = node.target, repr(map_aggregate((args, node.kwargs), plain)), detail, node in self.without_grad
        return (described, info(node).origin) if is_random(node) else described


class Numbering:
    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}

    def number(self, signature: Hashable, operands: Iterable[int]) -> int:
        return self._numbers.setdefault((signature, *operands), len(self._numbers))

    def of(self, forward: ForwardPass, nodes: Iterable[Node], replaced: Mapping[Node, Node]) -> dict[Node, int]:
        """The numbers of nodes that follow their operands, if some values are `replaced` by earlier ones."""
        numbers: dict[Node, int] = {}
        for node in nodes:
            if node in replaced:
                numbers[node] = numbers[replaced[node]]
            elif op_name(node) == "slice" and tensor_type(node).shape == tensor_type(reads(node)[0]).shape:
                numbers[node] = numbers[reads(node)[0]]  # `x[:]` calls no operator once a layer has fixed that size
            else:
                numbers[node] = self.number(forward.signature(node), (numbers[read] for read in reads(node)))
        return numbers

    def of_results(self, forward: ForwardPass, graphs: Iterable[Graph]) -> set[int]:
        """Those of the graphs' last nodes."""
        return {self.of(forward, body(graph), {})[body(graph)[-1]] for graph in graphs}


def numbers_changed(before: Snapshot) -> dict[str, str]:
    """The flags and numbers that a pass has left in Python's state, by their paths.

    One that was stored together with a tensor is taken for a cache's key, which any later step may as well fill.
    """
    values = {place: place.get() for place in before.changed_places()}
    caches = {place.owner for place, value in values.items() if isinstance(value, Tensor)}
    return {
        place.path: repr(value)
        for place, value in values.items()
        if isinstance(value, (*PLAIN, *tracing.SYMBOLIC)) and (place.owner not in caches or isinstance(value, bool))
    }


def reads(node: Node) -> list[Node]:
    """Its operands, each as often as it is read."""
    found: list[Node] = []
    map_arg((node.args, node.kwargs), found.append)
    return [operand for operand in found if operand.op != "placeholder"]


def _contents(constant: Tensor) -> Hashable:
    """`torch.tensor(...)` makes a new constant in each pass."""
    if constant.is_meta or constant.numel() > LARGEST_INPUT:
        return id(constant)
    flat = constant.detach().cpu().flatten().clone(memory_format=torch.contiguous_format)
    return constant.dtype, constant.shape, flat.view(torch.uint8).numpy().tobytes()
