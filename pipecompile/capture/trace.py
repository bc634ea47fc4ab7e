"""A model's joint graph, and the test of whether that graph is right for another call."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from types import CodeType

import sympy
import torch
from torch import Tensor
from torch.fx import Graph, Node

from pipecompile.capture.answers import Query
from pipecompile.capture.batch import Batch, RaggedReading, Shapes
from pipecompile.capture.conditions import Condition, Reader, count_by_row
from pipecompile.capture.draws.prologue import Prologue
from pipecompile.capture.host import HostCall
from pipecompile.capture.masks import MaskCondition
from pipecompile.capture.python_state import Snapshot
from pipecompile.capture.request import OutputType
from pipecompile.capture.side_effects import SideEffects
from pipecompile.compat import tracing
from pipecompile.ir.ctx import Op
from pipecompile.ir.graph import Joint, Origin, body, ctx_key, ctx_op, tensor_type
from pipecompile.ir.operators import is_random
from pipecompile.ir.sizes import ROWS, concrete, has_rows, row_symbols, selection_symbols
from pipecompile.ir.structure import Structure


@dataclass(frozen=True)
class Trace:
    """A joint graph, and all that it assumes about the batch and the model."""

    joint: Joint
    shapes: Shapes
    """Of the inputs."""
    outputs: Structure
    """For a step that has a loss, of that and a dictionary of other fields."""
    output_sizes: Mapping[int, sympy.Basic]
    """The leaves of `outputs` that are symbolic sizes, not tensors."""
    output_types: Mapping[int, OutputType]
    """Of the other leaves."""
    constants: Mapping[str, Tensor]
    """The real tensors that the graph reads and that are neither inputs, parameters nor buffers."""
    constant_versions: tuple[int, ...]
    guards: tuple[sympy.Basic, ...]
    """What it assumes of the sizes."""
    conditions: tuple[Condition | MaskCondition, ...]
    """What it assumes of the values."""
    masks: Sequence[tuple[sympy.Expr, Graph]]
    """How the inputs give each mask, and the count of what it selects. Masks that share a symbol must agree."""
    host_calls: Sequence[HostCall]
    """The Python that gives the graph further inputs."""
    ragged: RaggedReading | None
    selects_too_few: bool
    """Whether a mask selected under two elements, which made their number a constant."""
    snapshot: Snapshot
    effects: SideEffects
    prologue: Prologue | None
    """The random numbers that the model's Python code uses, which the driver draws before each call."""
    autocast: torch.dtype | None
    rows_fixed_at: Origin | None
    """Where the model turned the symbol for its rows into a number, if it did."""
    row_readers: frozenset[CodeType]
    """The model's functions that turned a size with rows into a number."""
    has_even_masks: bool = False
    """Whether it is of a batch `with_even_masks`."""
    cache_outputs: Sequence[int] = ()
    """For a call with caches, the leaves of `outputs` that it computes for them."""
    unchanged_outputs: Mapping[int, str] = field(default_factory=dict)
    """For such a call, the leaves that are inputs, with their names. The graph does not give them."""

    @property
    def axes(self) -> dict[str, int]:
        """As `Batch.axes`."""
        return {name: shape.index(ROWS) for name, shape in self.shapes.items() if ROWS in shape}

    @cached_property
    def nodes(self) -> list[Node]:
        """All that the ranks run."""
        return [*body(self.joint.graph), *(body(self.joint.coupled.graph) if self.joint.coupled else ())]

    @cached_property
    def generators(self) -> frozenset[str]:
        """The fields of `Seeds` that the ranks use."""
        found = {generator for call in self.joint.eager.values() for generator in call.draws}
        return frozenset(found | {"torch"} if any(map(is_random, self.nodes)) else found)

    @cached_property
    def state(self) -> tuple[str, ...]:
        """The parameters and buffers that it reads."""
        return tuple(dict.fromkeys(ctx_key(node) for node in self.nodes if ctx_op(node) in (Op.WEIGHT, Op.BUFFER)))

    @property
    def repeated_inputs(self) -> list[str]:
        """The inputs with several images or the like, all of which every micro-batch encodes."""
        settled = () if self.ragged is None or not self.axes else sorted(self.ragged.settled)
        return [name for name in settled if isinstance(length := self.shapes[name][0], int) and length > 1]

    def bind(self, batch: Batch) -> Batch:
        """Give a batch that the graph is right for the values of all the graph's symbols, and all of its inputs."""
        return batch.remembered(self, lambda: self._bound(batch))

    def _bound(self, batch: Batch) -> Batch:
        bound = replace(batch, counts={}).read_as(self.shapes)
        assert bound is not None
        for call in self.host_calls:
            bound = bound.with_tensors(call.run(self.reader(bound, None), bound.sizes), call.shapes)
        for size, mask in sorted(self.masks, key=lambda counted: ROWS not in row_symbols(_length(counted[1]))):
            entries = bound.by_row(_length(mask))
            if entries is None:
                raise IndexError("a mask runs along images that no other mask shares out among the rows")
            bound = _with_mask(bound, size, count_by_row(mask, self.reader(bound, None), bound.sizes, entries))
        for symbol in filter(selection_symbols, bound.symbols - bound.counts.keys()):  # no mask ties them to rows
            bound = bound.with_counts({symbol: [bound.sizes[symbol], *[0] * (bound.rows - 1)]})
        for call in self.host_calls:
            call.check(bound)
        return bound

    def as_traced(self, batch: Batch) -> Batch:
        """A batch that the graph is right for, read so that a new trace of it gives the same graph."""
        bound = self.bind(batch)
        counts = {symbol: by_row for symbol, by_row in bound.counts.items() if symbol in bound.symbols}
        plain = replace(batch, counts=counts, ragged=self.ragged).read_as(self.shapes)
        assert plain is not None
        return with_even_masks(plain) if self.has_even_masks else plain

    def draw(self, batch: Batch, read: Reader) -> dict[str, Tensor]:
        """The graph's drawn inputs, for a bound batch. This advances the generators, as calling the model would."""
        return {} if self.prologue is None else self.prologue.run(self.reader(batch, read), batch.sizes)

    def mismatch(self, batch: Batch, read: Reader) -> str | None:
        """Why the graph is not right for this batch, which has the key of the traced one; None if it is."""
        if (plain := batch.read_as(self.shapes)) is None:
            return "the batch has another shape"
        if reason := self._broken_guard(plain):
            return reason
        if path := self.snapshot.change() if self.effects.leftovers.values else self.snapshot.change_for_reader():
            return f"{path} changed"
        if self.constant_versions != tuple(map(tracing.version, self.constants.values())):
            return "a tensor that is neither a parameter nor a buffer changed"
        try:
            batch = self.bind(batch)
        except (RuntimeError, IndexError):
            return "a mask selects otherwise than it did, or the images do not fit the rows as they did"
        if (self.masks or self.host_calls) and (reason := self._broken_guard(batch)):
            return reason
        return self._broken_condition(self.conditions, batch, read)

    def mismatch_of_part(self, part: Batch, read: Reader) -> str | None:
        """Likewise for some rows of a bound batch. The graph also serves a single row, or no selected element."""
        sizes = {symbol: max(size, 2) if has_rows(symbol) else size for symbol, size in part.sizes.items()}
        needed = [condition for condition in self.conditions if condition not in self.kept_masks]
        return self._broken_guard(replace(part, sizes=sizes)) or self._broken_condition(needed, part, read)

    @property
    def kept_masks(self) -> list[MaskCondition]:
        """The attention masks that this graph builds, and that the graph for another batch may do without."""
        return [mask for mask in self.conditions if isinstance(mask, MaskCondition) and mask.is_kept]

    def _broken_guard(self, batch: Batch) -> str | None:
        """Guards on a symbol that the batch has no value for yet are passed over."""
        for guard in self.guards:
            if guard.free_symbols <= batch.sizes.keys() and not concrete(guard, batch.sizes):
                return f"the model's code depends on the size condition {guard}"
        return None

    def _broken_condition(
        self, conditions: Sequence[Condition | MaskCondition], batch: Batch, read: Reader
    ) -> str | None:
        for condition in conditions:
            if not condition.holds(self.reader(batch, read), batch.sizes):
                return condition.complaint
        return None

    def reader(self, batch: Batch, read: Reader | None) -> Reader:
        def read_any(kind: Query, name: str) -> Tensor:
            if kind is Op.INPUT:
                return batch.tensors[name]
            if kind is Op.CONSTANT:
                return self.constants[name]
            assert read is not None
            return read(kind, name)

        return read_any


def with_even_masks(batch: Batch) -> Batch:
    """A mask that selects k elements in every row then gives k*b of them, and needs no symbol of its own."""
    return replace(batch, counts={ROWS: [1] * batch.rows, **batch.counts})


def _length(mask: Graph) -> sympy.Expr:
    """The size of its first axis."""
    return tensor_type(body(mask)[-1]).shape[0]


def _with_mask(batch: Batch, size: sympy.Expr, selected: list[int]) -> Batch:
    """The first mask with a symbol says what each row adds to it. The others, and the ragged inputs, must agree."""
    (symbol,) = row_symbols(size)
    factor = concrete(size / symbol, batch.sizes)
    counts = [1] * batch.rows if symbol == ROWS else batch.counts.get(symbol, [count // factor for count in selected])
    if selected != [factor * count for count in counts] or batch.sizes.get(symbol, sum(counts)) != sum(counts):
        raise IndexError(f"a mask does not select {size} elements")
    return batch if symbol == ROWS else batch.with_counts({symbol: counts})
