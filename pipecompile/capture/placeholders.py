"""Find which rows own which images, from the way in which their features replace placeholder tokens.

    tokens         [. X X . .] [. . . . .] [X X . X X]
    pixel_values   [ image 0 ]             [image 1] [image 2]      h.masked_scatter(tokens == X, tower(pixel_values))

The first trace stops at such a write, and asks for another in which the inputs behind the features are *ragged*: their
first axis is a multiple of a symbol `n`, and the mask says what each row adds to `n`. If the features then come out as
a multiple of `n` too, the write becomes `fill_placeholders`. The axis rules prove that the tower keeps images apart.

Features that have no such axis are the same in every micro-batch. Each placeholder then looks up its own among them, by
its number in the whole batch.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Node
from torch.overrides import TorchFunctionMode

from pipecompile.capture import conditions
from pipecompile.capture.batch import Axis, Batch
from pipecompile.capture.masked_writes import MaskedWrite, MaskedWrites
from pipecompile.capture.recorder import Recorder
from pipecompile.capture.rereading import OtherReadings, WrongReading
from pipecompile.capture.values import Values
from pipecompile.capture.vision_towers import VisionTowers
from pipecompile.compat import dispatcher, tracing
from pipecompile.ir.graph import ancestors, body, info, result_types
from pipecompile.ir.sizes import ROWS, concrete, has_rows, new_entries_symbol, selection_symbol, selection_symbols
from pipecompile.ops.ragged import fill_placeholders

_NEW_TENSORS = (Tensor.new_zeros, Tensor.new_empty)


@contextmanager
def following_placeholders(model: nn.Module, batch: Batch, recorder: Recorder, values: Values) -> Iterator[None]:
    """Around a traced call, forward and backward."""
    if batch.ragged is None or any(tensor.is_meta for tensor in batch.tensors.values()):
        yield
        return
    mode = _Placeholders(batch, recorder, values)
    with VisionTowers(recorder, values, batch.ragged.declined).applied_to(model), mode:
        yield
    mode.check_symbols()


class _Placeholders(TorchFunctionMode):
    def __init__(self, batch: Batch, recorder: Recorder, values: Values) -> None:
        super().__init__()
        assert batch.ragged is not None
        self._batch, self._reading, self._recorder, self._values = batch, batch.ragged, recorder, values
        self._writes = MaskedWrites()

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _NEW_TENSORS and self._batch.counts:  # such as room for the features of images and videos together
            args = (args[0], *dispatcher.tree_map_only(Tensor, self._values.count_as_size, args[1:]))
        write = self._writes.recognized(func, args, kwargs)
        if write is not None and (result := self._filled(write)) is not None:
            return write.returned(result)
        result = func(*args, **kwargs)
        self._writes.note(func, args, result)
        return result

    def check_symbols(self) -> None:
        """Raise if the model has fixed the length of a ragged input. That is no matter if the rows are fixed too."""
        shapes = self._recorder.shapes
        if ROWS not in self._batch.symbols or self._recorder.fixed_at is not None:
            return
        if any(map(shapes.is_fixed, self._batch.counts)):
            raise _fixed_after(body(self._recorder.graph))

    def _check_whole(self, features: Tensor) -> None:
        """Features without a ragged axis must not come from a ragged input."""
        node = self._recorder.node_of(features)
        if not conditions.inputs_of([node]).isdisjoint(self._batch.ragged_counts):
            raise _fixed_after(ancestors([node]))

    def _filled(self, write: MaskedWrite) -> Tensor | None:
        """The target after the write. None leaves it to PyTorch's operator, which needs the whole batch."""
        expression = self._recorder.shapes.expression
        if not conditions.follows_from_inputs(self._recorder.node_of(write.mask)):
            return None
        if write.features.shape[0] == 1 and not write.may_leave_some:  # it is broadcast to every place
            return torch.where(write.wide_mask, write.features[0], write.target)
        self.check_symbols()
        self._reread(write)
        if not any(has_rows(expression(size)) for size in write.mask.shape):
            return None
        if not has_rows(expression(write.features.numel())):
            self._check_whole(write.features)
            return _looked_up(write)
        if self._values.link(write.mask, expression(write.features.shape[0])):
            return fill_placeholders(write.target, write.mask, write.features)
        return None

    def _reread(self, write: MaskedWrite) -> None:
        """Ask for another trace, if the features come from inputs of their own that no trace has yet seen here."""
        batch, node_of = self._batch, self._recorder.node_of
        behind_features = conditions.inputs_of([node_of(write.features)])
        behind_tokens = conditions.inputs_of([node_of(write.mask), node_of(write.target)])
        apart = behind_features - behind_tokens
        own = [name for name, tensor in batch.tensors.items() if name in apart and tensor.ndim]
        if not own or not self._reading.settled.isdisjoint(own):
            return
        largest = max(own, key=lambda name: batch.tensors[name].numel())
        entries = len(batch.tensors[largest])
        if batch.given_axes.get(largest) is not None:
            return
        if not (by_row := self._count_by_row(write.mask)):
            self._find_rows(write, entries)
            return
        if selection_symbols(self._recorder.shapes.expression(write.features.shape[0])):
            return  # the model has selected them by a mask of its own
        names = [name for name in own if len(batch.tensors[name]) == entries and batch.given_axes.get(name) is None]
        tables = self._read_on_host(behind_features) - behind_tokens - set(names)
        raise OtherReadings(list(self._readings(names, sorted(tables), entries, by_row)))

    def _count_by_row(self, mask: Tensor) -> list[int]:
        """By the inputs' axes and not by the mask's symbols: a loop over as many images as rows has fixed those."""
        batch, node = self._values.batch, self._recorder.node_of(mask)
        axes = {batch.axes[name] for name in conditions.inputs_of([node]) if name in batch.axes}
        length = self._recorder.shapes.expression(mask.shape[0])
        per_row, rest = divmod(concrete(length, batch.sizes), batch.rows)
        if axes != {0} or rest or selection_symbols(length):
            return []
        graph, entries = conditions.extract(node), [per_row] * batch.rows
        return tracing.for_real(lambda: conditions.count_by_row(graph, self._recorder.read, batch.sizes, entries))

    def _readings(self, names: list[str], tables: list[str], entries: int, by_row: list[int]) -> Iterator[Batch]:
        """Ragged, and then whole. Inputs with as many entries as there are rows may also simply have rows."""
        batch = self._batch
        units = math.gcd(entries, sum(by_row)) if entries and sum(by_row) else 0
        if units > 1 and all(count * units % sum(by_row) == 0 for count in by_row):
            symbol = selection_symbol(len(batch.counts))
            counts = {symbol: [count * units // sum(by_row) for count in by_row]}
            yield self._read_with(dict.fromkeys(names, entries // units * symbol), tables).with_counts(counts)
        others = [self._read_with(dict.fromkeys(names, entries), tables)]
        if all(name in batch.axes for name in names):
            with_rows = replace(batch, ragged=replace(self._reading, settled=self._reading.settled.union(names)))
            others.insert(0 if len(set(by_row)) == 1 else 1, with_rows)
        yield from others

    def _read_with(self, lengths: dict[str, Axis], tables: list[str]) -> Batch:
        """The `tables` describe the images, and go whole to whatever reads them. Their length may vary too."""
        batch, settled = self._batch, self._reading.settled.union(lengths)
        lengths = {**self._reading.lengths, **lengths}
        for name in tables:
            length = len(batch.tensors[name])
            lengths[name] = new_entries_symbol(list(lengths.values())) if length > 1 else length
        return replace(batch, ragged=replace(self._reading, lengths=lengths, settled=settled)).with_axes(batch.axes)

    def _read_on_host(self, results: Collection[str]) -> set[str]:
        """The batch's own inputs from which any of these are computed on the host."""
        calls = [call for call in self._values.host_calls if not call.shapes.keys().isdisjoint(results)]
        read = conditions.inputs_of(node for call in calls for graph in call.graphs for node in body(graph))
        return {name for name in read if name in self._batch.tensors and self._batch.tensors[name].ndim}

    def _find_rows(self, write: MaskedWrite, entries: int) -> None:
        """If the images are the first argument, they were taken for the rows. The tokens have the true ones."""
        batch = self._batch
        if entries != batch.rows or any(axis is not None for axis in batch.given_axes.values()):
            return
        for name in sorted(conditions.inputs_of([self._recorder.node_of(write.mask)]) & batch.tensors.keys()):
            tokens = batch.tensors[name]
            if tokens.ndim > 1 and name not in (*batch.axes, *batch.given_axes) and len(tokens) not in (1, entries):
                raise OtherReadings([batch.with_rows_of(name)])


def _fixed_after(nodes: Sequence[Node]) -> WrongReading:
    """It names the last of these nodes that was recorded with a ragged size."""
    ragged = [node for node in nodes if any(selection_symbols(result.numel) for result in result_types(node))]
    place = f", at or just after {info(ragged[-1]).origin}" if ragged else ""
    return WrongReading(f"the model's code fixes their number{place}")


def _looked_up(write: MaskedWrite) -> Tensor | None:
    """The count along the whole batch needs no weight, so it runs before the step. None if eager would raise."""
    target, mask, features = write.target, write.mask, write.features
    count, available = mask.sum(), features.shape[0]
    if not (count <= available if write.may_leave_some else count == available):
        return None
    if available == 0:
        return target + features.sum()
    places = (mask.flatten().cumsum(0) - 1).clamp(min=0).reshape(mask.shape)
    return torch.where(write.wide_mask, features[places], target)
