"""A block: a run of a stage's operators that generated code writes as a pure function."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import sympy
from torch.fx import Graph, Node

from pipecompile.ir.stage import StageGraphs


class Bundle(NamedTuple):
    """Tensors that are passed as one list, such as a layer's weights or what it saves for a later phase."""

    name: str
    nodes: tuple[Node, ...]


class BlockCall(NamedTuple):
    module: str
    """The layer that it computes, or "" between layers."""
    nodes: tuple[Node, ...]
    """What each node of the block's graph but the output stands for. These bear the names of the flat graph's nodes."""


@dataclass(frozen=True, eq=False)
class Block:
    """Its function is `name(*symbols, device, *parameters)`, without `device` unless `needs_device`.

    The function returns its one result as it is, several as a tuple, and None if it has none. A result may be a
    parameter or a view of one. It draws no random numbers, and writes only to the weights' gradients that it is given.
    """

    name: str
    graph: Graph
    """It has no `ctx`. Its placeholders are the tensors of `parameters`, and it outputs those of `results`."""
    symbols: tuple[sympy.Symbol, ...]
    needs_device: bool
    parameters: tuple[Node | Bundle, ...]
    results: tuple[Node | Bundle, ...]
    layer: str
    """If several calls share it, the layer of the first, whose origins the nodes of `graph` have."""
    calls: tuple[BlockCall, ...] = ()
    """Those in the stage that lists it."""


@dataclass(frozen=True)
class OutlinedStage(StageGraphs):
    """A stage whose graphs call blocks, as `operator.call(block, module, *arguments)`.

    A bundle of weights, buffers or gradients is a tuple of nodes there, and one of saved tensors a single `ctx.load`.
    """

    blocks: tuple[Block, ...]


def unbundled(values: Iterable[Node | Bundle]) -> list[Node]:
    nodes: list[Node] = []
    for value in values:
        nodes += value.nodes if isinstance(value, Bundle) else [value]
    return nodes
