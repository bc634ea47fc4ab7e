"""The tensors of a cache. Each stays on the rank that computed it, where the next call reads it.

The script holds a stand-in. Selecting its rows, as beam search does, is left to the rank. Anything else fetches it, and
from then on the script's copy counts, since that may be written to.
"""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from pipecompile.capture.batch import Batch
from pipecompile.compat import dispatcher, subclasses
from pipecompile.compiler.executable import Executable
from pipecompile.driver.stand_ins import StandIn, from_shape, needs_only_shape
from pipecompile.driver.step import Step
from pipecompile.ir.ctx import Op
from pipecompile.ir.graph import Merge
from pipecompile.ir.replicas import Replicas
from pipecompile.runtime.rank import KeptInput, Rank

_BY_ROWS = Merge("concatenate", axis=0)


class KeptOutput:
    """The ranks hold it for as long as this object lives."""

    def __init__(self, step: Step, index: int) -> None:
        self.step, self.index = step, index
        self._saved: Tensor | None = None

    def fetch(self) -> Tensor:
        return self.step.fetch(self.index) if self._saved is None else self._saved

    def save(self) -> None:
        """Before the ranks end."""
        self._saved = self.fetch()

    def __del__(self) -> None:
        self.step.commands.defer_alone(Rank.forget_outputs, (self.step.number, self.index))


class KeptTensor(StandIn):
    _output: KeptOutput
    _order: Sequence[int] | None
    """The output's rows that it consists of, if that is not all of them."""
    _value: Tensor | None = None

    @classmethod
    def of(cls, output: KeptOutput, layout: Tensor, device: torch.device, order: Sequence[int] | None) -> KeptTensor:
        kept = cls.like(layout, device)
        kept._output, kept._order = output, order
        return kept

    def borrowed(self) -> Tensor:
        """The same tensor for one call. Whatever goes on holding it, as a tracer may, holds no memory on the ranks."""
        if self._value is not None:
            return self._value
        return self.of(weakref.proxy(self._output), self, self.device, self._order)

    def plain(self) -> Tensor:
        if self._value is None:
            with subclasses.as_at_top_level():
                whole = self._output.fetch()
                rows = whole if self._order is None else whole[list(self._order)]
                self._value = rows.to(self.device, copy=True, memory_format=torch.contiguous_format)
        return self._value.view(self.shape)

    def take_memory(self) -> None:
        subclasses.set_layout(self, self.plain())

    def as_input(self, name: str, executable: Executable, batch: Batch) -> dict[int, KeptInput] | None:
        """For each rank that reads this input, where it has its rows. None unless all of them do have those."""
        step, index = self._output.step, self._output.index
        earlier, readers = step.executable, executable.ranks_using(Op.INPUT).get(name, [])
        if not readers:
            return {}
        holders: Mapping[Any, list[int]] = earlier.ranks_using(Op.OUTPUT)
        if readers != holders.get(index) or earlier.replicas.depth != executable.replicas.depth:
            return None
        axis = executable.staged.trace.joint.split_inputs.get(name)
        is_whole = earlier.plan.microbatches == earlier.replicas.working == 1
        has_parts = axis == 0 and earlier.staged.trace.joint.merges[index] == _BY_ROWS
        is_prepared = any((name, reader) in executable.prepared_inputs for reader in readers)
        if not (is_whole or has_parts) or axis not in (0, None) or is_prepared:
            return None

        found = {}
        for rank in executable.replicas.ranks(readers, working=True):
            held = _rows_on(rank, earlier.replicas, step.batch.rows, earlier.plan.microbatches)
            wanted = _rows_on(rank, executable.replicas, batch.rows, executable.plan.microbatches)
            sources = wanted if self._order is None else self._order[wanted.start : wanted.stop]
            if not held or (not is_whole and not all(row in held for row in sources)):
                return None
            found[rank] = KeptInput(step.number, index, axis is not None, held.start, self._order)
        return found

    @classmethod
    def dispatch(cls, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if needs_only_shape(operator):
            return from_shape(operator, args, kwargs)
        selects = operator is torch.ops.aten.index_select.default and isinstance(args[0], KeptTensor)
        if selects and (selected := args[0]._with_rows(*args[1:])) is not None:
            return selected
        if torch.Tag.inplace_view in operator.tags:
            args[0]._value = operator(args[0].plain(), *args[1:], **kwargs)
            subclasses.set_layout(args[0], cls.like(args[0]._value, args[0].device))
            return args[0]
        values = {id(it): (it, it.plain()) for it in subclasses.leaves_of((args, kwargs)) if isinstance(it, KeptTensor)}
        args, kwargs = dispatcher.tree_map_only(KeptTensor, lambda kept: values[id(kept)][1], (args, kwargs))
        result = operator(*args, **kwargs)
        return next((kept for kept, value in values.values() if value is result), result)

    def _with_rows(self, dim: int, index: Tensor) -> KeptTensor | None:
        if self._value is not None or dim != 0 or index.ndim != 1 or index.dtype not in (torch.int32, torch.int64):
            return None
        rows = index.tolist()
        if not rows or min(rows) < 0 or max(rows) >= len(self):
            return None
        layout = torch.empty(len(rows), *self.shape[1:], dtype=self.dtype, device="meta")
        order = rows if self._order is None else [self._order[row] for row in rows]
        return self.of(self._output, layout, self.device, order)


@lru_cache(maxsize=256)
def _rows_on(rank: int, replicas: Replicas, rows: int, microbatches: int) -> range:
    parts = replicas.rows(rank, rows, microbatches)
    return range(parts[0].start, parts[-1].stop) if parts else range(0)
