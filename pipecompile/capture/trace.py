"""A model's joint graph, and the test of whether that graph is right for another call."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import sympy
import torch
from torch import Tensor
from torch.fx import Graph

from pipecompile.capture import private
from pipecompile.capture.batch import Batch, Shapes
from pipecompile.capture.conditions import Condition, Reader, count_by_row
from pipecompile.capture.python_state import Snapshot
from pipecompile.ir.graph import Joint, Origin
from pipecompile.ir.sizes import concrete, has_rows
from pipecompile.ir.structure import Structure


@dataclass(frozen=True)
class Trace:
    joint: Joint
    shapes: Shapes
    """Of the inputs."""
    outputs: Structure
    """When training, of the loss and a dictionary of other fields."""
    output_sizes: Mapping[int, sympy.Basic]
    constants: Mapping[str, Tensor]
    constant_versions: tuple[int, ...]
    guards: tuple[sympy.Basic, ...]
    conditions: tuple[Condition, ...]
    masks: Sequence[tuple[sympy.Symbol, Graph]]
    """How the inputs give each mask, and the symbol that counts what it selects. Masks that share one must agree."""
    selects_too_few: bool
    snapshot: Snapshot
    autocast: torch.dtype | None
    rows_fixed_at: Origin | None

    def bind(self, batch: Batch) -> Batch:
        """A batch that the graph is right for, with the values of all the graph's symbols."""
        bound = batch.read_as(self.shapes)
        assert bound is not None
        for symbol, mask in self.masks:
            counts = count_by_row(mask, self._reader(batch, None), bound.sizes)
            if bound.counts.get(symbol, counts) != counts:
                raise IndexError(f"the masks that {symbol} counts differ")
            bound = bound.with_counts({symbol: counts})
        return bound

    def mismatch(self, batch: Batch, read: Reader) -> str | None:
        """Why the graph is not right for this batch, which has the key of the traced one; None if it is."""
        if (plain := batch.read_as(self.shapes)) is None:
            return "the batch has another shape"
        if reason := self._broken_guard(plain):
            return reason
        if path := self.snapshot.change():
            return f"{path} changed"
        if self.constant_versions != tuple(map(private.version, self.constants.values())):
            return "a tensor that is neither a parameter nor a buffer changed"
        try:
            batch = self.bind(batch)
        except (RuntimeError, IndexError):
            return "a mask selects otherwise than it did"
        return (self._broken_guard(batch) if self.masks else None) or self._broken_condition(batch, read)

    def mismatch_of_part(self, part: Batch, read: Reader) -> str | None:
        """Likewise for some rows of a bound batch. The graph also serves a single row, or no selected element."""
        sizes = {symbol: max(size, 2) if has_rows(symbol) else size for symbol, size in part.sizes.items()}
        return self._broken_guard(replace(part, sizes=sizes)) or self._broken_condition(part, read)

    def _broken_guard(self, batch: Batch) -> str | None:
        known = (guard for guard in self.guards if guard.free_symbols <= batch.sizes.keys())
        broken = next((guard for guard in known if not concrete(guard, batch.sizes)), None)
        return None if broken is None else f"the model's code depends on the size condition {broken}"

    def _broken_condition(self, batch: Batch, read: Reader) -> str | None:
        broken = next(
            (each for each in self.conditions if not each.holds(self._reader(batch, read), batch.sizes)), None
        )
        return None if broken is None else f"a value that Python reads at {broken.place} changed"

    def _reader(self, batch: Batch, read: Reader | None) -> Reader:
        def read_any(kind: str, name: str) -> Tensor:
            if kind in ("input", "constant"):
                return (batch.tensors if kind == "input" else self.constants)[name]
            assert read is not None
            return read(kind, name)

        return read_any
