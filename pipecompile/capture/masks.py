"""Find out whether an attention mask is plain causal, or hides nothing, for the batch at hand."""

from __future__ import annotations

import enum
from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
import sympy
import torch
from torch import Tensor
from torch.fx import Graph, Node

from pipecompile.capture.answers import AnswerCache, Reader
from pipecompile.capture.conditions import signature, unknown_source
from pipecompile.capture.mask_regions import mask_regions
from pipecompile.capture.mask_tables import MaskShape
from pipecompile.ir.graph import context, new_graph, operands, tensor_type
from pipecompile.ir.operators import fill_value
from pipecompile.ir.sizes import Sizes, concrete

VANISHING_SCORE = -1e8
ANOTHER_PATTERN = "an attention mask has another pattern"


class Pattern(enum.Enum):
    CAUSAL = enum.auto()
    """Query i sees the keys up to i."""
    FULL = enum.auto()
    """Each query sees all keys."""
    OTHER = enum.auto()
    """Anything else, or not known."""


class Effect(enum.IntEnum):
    """What an element of a mask does to its key."""

    SHOWS = 0
    REMOVES = 1
    """It adds -inf. A query that has only such keys gets a result of 0."""
    HIDES = 2
    """It adds a finite number, which hides the key only from a query that is shown another."""
    OTHER = 3


class Mask(NamedTuple):
    """A tensor that says which keys each query sees."""

    node: Node
    form: Literal["shows", "hides", "adds"]
    """Whether True shows a key or hides it, or the mask is added to the scores."""
    limit: float = 0.0
    """A number that is added hides a key if it is at most this."""

    def effects(self, values: Tensor) -> Tensor:
        """The Effect of each of the mask's values."""
        if self.form != "adds":
            return (~values if self.form == "shows" else values).to(torch.int8)
        effects = torch.full(values.shape, Effect.OTHER, dtype=torch.int8)
        effects.masked_fill_(values.to(torch.promote_types(values.dtype, torch.float32)) <= self.limit, Effect.HIDES)
        effects.masked_fill_(values == -torch.inf, Effect.REMOVES)
        return effects.masked_fill_(values == 0, Effect.SHOWS)


def hiding_limit(dtype: torch.dtype) -> float:
    """A score that is this far below the others gets a probability of exactly 0."""
    return max(torch.finfo(dtype).min, VANISHING_SCORE)


class MaskCheck:
    """Gives the pattern of a mask, which is in a graph of its own, for any batch."""

    def __init__(self, mask: Mask, queries: sympy.Expr, keys: sympy.Expr) -> None:
        self.mask, self.queries, self.keys = mask, queries, keys
        self._answers = AnswerCache(mask.node.graph)

    @cached_property
    def signature(self) -> Hashable:
        """Equal for the masks of layers that each make the same one."""
        return signature(self.mask.node.graph), self.mask.form, self.mask.limit, self.queries, self.keys

    def pattern(self, read: Reader, sizes: Sizes) -> Pattern:
        return self._answers.find(self._find, read, sizes)

    def _find(self, read: Reader, sizes: Sizes) -> Pattern:
        queries, keys = concrete(self.queries, sizes), concrete(self.keys, sizes)
        rows = concrete((1, 1, 1, 1, *tensor_type(self.mask.node).shape)[-4], sizes)
        extent, stored = MaskShape(rows, queries, keys), self._answers.about_buffers
        regions = mask_regions(self.mask.node, extent, self.mask.effects, read, sizes, stored)
        if regions is None or regions.has(Effect.OTHER):
            return Pattern.OTHER
        if not regions.has(Effect.REMOVES, Effect.HIDES):
            return Pattern.FULL
        if self.queries != self.keys:  # the fastest kernels then refuse `is_causal`
            return Pattern.OTHER
        future = np.arange(1, queries + 1)[None]
        if any(region.where(future, True).counts().any() for region in regions.of(Effect.REMOVES, Effect.HIDES)):
            return Pattern.OTHER
        if any(region.where(future, False).counts().any() for region in regions.of(Effect.SHOWS)):
            return Pattern.OTHER
        return Pattern.CAUSAL


@dataclass(frozen=True)
class MaskCondition:
    """A trace serves the batches whose mask has the traced pattern."""

    check: MaskCheck
    pattern: Pattern
    place: str

    @property
    def is_kept(self) -> bool:
        """Whether the graph builds the mask. It is then right for any pattern, though another may be faster."""
        return self.pattern is Pattern.OTHER

    @property
    def complaint(self) -> str:
        return ANOTHER_PATTERN

    def holds(self, read: Reader, sizes: Sizes) -> bool:
        return self.check.pattern(read, sizes) is self.pattern


def standalone(node: Node) -> Node | None:
    """A copy of a value in a graph of its own; or None if it needs weights or random numbers.

    tril(new_ones(hidden, [s, s]))   becomes   tril(full([s, s], 1)), which does not need `hidden`
    """
    graph = new_graph()
    copies = {context(node.graph): context(graph)}
    pending = [node]
    while pending:
        present = pending[-1]
        if present in copies:
            pending.pop()
        elif unknown_source(present):
            return None
        elif fill_value(present) is not None:
            copies[present] = _as_full(present, graph)
        elif missing := [operand for operand in operands(present) if operand not in copies]:
            pending.extend(missing)
        else:
            copies[present] = graph.node_copy(present, copies.__getitem__)
    return copies[node]


def _as_full(fill: Node, graph: Graph) -> Node:
    result = tensor_type(fill)
    full = graph.call_function(torch.ops.aten.full.default, (result.shape, fill_value(fill)), {"dtype": result.dtype})
    full.meta["info"] = fill.meta["info"]
    return full
