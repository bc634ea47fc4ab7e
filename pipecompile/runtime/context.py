"""The `ctx` that generated stage code calls."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pipecompile.errors import CaptureError
from pipecompile.ir.eager import EagerCall, Seeds
from pipecompile.ir.replicas import entries_of
from pipecompile.ops import eager
from pipecompile.runtime.eager_log import EagerLog
from pipecompile.runtime.host_memory import HostMemory, OffloadedBuffer
from pipecompile.runtime.reduction import Reduction
from pipecompile.runtime.scratch import Scratch
from pipecompile.runtime.state import State

Handed = Mapping[tuple[str, str], Mapping[int, Tensor]]
"""What the driver sends in a pause: by the operation that reads it and its name, and then by its first row."""

OutputKey = int | tuple[int, int, int]
"""An output's index, or the fields of an `OutputShard`."""


class BatchRows(NamedTuple):
    """A tensor that holds some of the batch's rows, on `axis`; or without one, the same for all of them."""

    tensor: Tensor
    axis: int | None
    held: range
    by_row: Sequence[int] | None = None
    """If it is ragged, how many entries each row of the batch has."""

    def part(self, rows: range) -> Tensor:
        if self.axis is None:
            return self.tensor
        if self.by_row is None:
            per_row = self.tensor.shape[self.axis] // len(self.held)
            start, length = (rows.start - self.held.start) * per_row, len(rows) * per_row
        else:
            start, length = entries_of(rows, self.by_row, self.held.start)
        part = self.tensor.narrow(self.axis, start, length)
        return part.contiguous() if self.tensor.is_contiguous() else part


class KeptRows(NamedTuple):
    """A tensor that an earlier step has left here, in the parts that its micro-batches made along the first axis."""

    parts: Sequence[Tensor]
    has_rows: bool
    """Otherwise every micro-batch reads all of it."""
    first_row: int
    order: Sequence[int] | None
    """For each row of this step, that of the earlier one, if they differ."""

    def part(self, rows: range) -> Tensor:
        if self.order is not None:
            whole = self.parts[0] if len(self.parts) == 1 else torch.cat(list(self.parts))
            order = self.order[rows.start : rows.stop] if self.has_rows else self.order
            return whole.index_select(0, torch.tensor([row - self.first_row for row in order], device=whole.device))
        if not self.has_rows:
            return self.parts[0].contiguous()
        pieces, start = [], self.first_row
        for part in self.parts:
            if rows.start < start + len(part) and start < rows.stop:
                pieces.append(part[max(rows.start - start, 0) : rows.stop - start])
            start += len(part)
        return (pieces[0] if len(pieces) == 1 else torch.cat(pieces)).contiguous()


@dataclass
class StepData:
    """What all the micro-batches of one step share on a rank."""

    state: State
    host: HostMemory
    constants: Mapping[str, Tensor]
    inputs: dict[str, BatchRows | KeptRows]
    rows: int
    seeds: Seeds
    eager: Mapping[str, EagerCall] = field(default_factory=dict)
    gradient_dtypes: Mapping[str, torch.dtype] = field(default_factory=dict)
    eager_log: EagerLog = field(default_factory=EagerLog)
    skipped: frozenset[str] = frozenset()
    """The weights whose gradients go to `scratch`."""
    reduction: Reduction | None = None
    """Of the gradients among the replicas, if this step overlaps with one."""
    final_gradients: Container[str] = ()
    """The weights to whose gradients no task adds after the running one."""
    kept: frozenset[int] = frozenset()
    """The outputs that stay on the rank."""
    scratch: Scratch = field(default_factory=Scratch)
    counts: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """By symbol, what each row adds to it."""
    prepared: dict[str, BatchRows] = field(default_factory=dict)
    caches: dict[str, Tensor] = field(default_factory=dict)
    shared: dict[str, list[Tensor]] = field(default_factory=dict)
    outputs: dict[OutputKey, dict[int, Tensor]] = field(default_factory=dict)
    """For each, by the micro-batches' first rows."""
    updates: dict[str, Tensor] = field(default_factory=dict)
    for_driver: dict[str, list[Tensor]] = field(default_factory=dict)
    """What it fetches at the next pause."""
    from_driver: dict[tuple[str, str], Mapping[int, Tensor]] = field(default_factory=dict)


class Context:
    """One stage's view of one micro-batch. A value that is handed over is dropped when it is taken."""

    def __init__(self, step: StepData, rows: range) -> None:
        self._step, self._rows = step, rows
        self._saved: dict[str, Any] = {}
        self._movable: Sequence[str] = ()
        self._gaps: dict[str, tuple[list[Any], int]] = {}
        """For each offloaded tensor of a saved list: the list, and its place there."""
        self.offloaded: OffloadedBuffer | None = None
        self.device = step.state.device
        self.inbox: dict[str, Tensor] = {}
        self.outbox: dict[tuple[str, int], Tensor] = {}

    def input(self, name: str) -> Tensor:
        return self._step.inputs[name].part(self._rows)

    def weight(self, name: str, dtype: torch.dtype | None = None) -> Tensor:
        state = self._step.state
        return state.tensors[name] if dtype is None else state.cast(name, dtype)

    buffer = weight

    def constant(self, name: str) -> Tensor:
        return self._step.constants[name]

    def grad(self, name: str) -> Tensor:
        step, dtype = self._step, self._step.gradient_dtypes.get(name)
        if name in step.skipped:
            return step.scratch.gradient_of(step.state.tensors[name], dtype)
        return step.state.grad(name, dtype)

    def cache(self, name: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        if name not in self._step.caches:
            self._step.caches[name] = torch.zeros(shape, dtype=dtype, device=self.device)
        return self._step.caches[name]

    def weights(self, prefix: str, names: Sequence[str | tuple[str, torch.dtype]]) -> list[Tensor]:
        """A layer's, for a block. A name may come with the dtype to which the weight is cast."""
        state = self._step.state
        return [
            state.tensors[prefix + name] if isinstance(name, str) else state.cast(prefix + name[0], name[1])
            for name in names
        ]

    buffers = weights

    def grads(self, prefix: str, names: Sequence[str]) -> list[Tensor]:
        return [self.grad(prefix + name) for name in names]

    def accumulate(self, name: str, gradient: Tensor | None) -> None:
        if gradient is not None and name not in self._step.skipped:
            self._step.state.accumulate(name, gradient, self._step.gradient_dtypes.get(name))

    def mark_ready(self, prefix: str, names: Sequence[str]) -> None:
        """This task has done with these weights' gradients. If it is their last, the replicas reduce them now."""
        step = self._step
        if step.reduction is not None and step.final_gradients:
            step.reduction.mark_ready(prefix + name for name in names if prefix + name in step.final_gradients)

    def output(self, key: OutputKey, value: Tensor) -> None:
        self._step.outputs.setdefault(key, {})[self._rows.start] = value

    def update(self, name: str, value: Tensor) -> None:
        """A buffer takes its new value when the step has ended."""
        self._step.updates[name] = value

    def gather(self, name: str, value: Tensor, once: bool = False) -> None:
        """Hand a value to the coupled part. One that is the same in all micro-batches is needed only `once`."""
        parts = self._step.for_driver.setdefault(name, [])
        if not (once and parts):
            parts.append(value)

    def gathered(self, name: str) -> Tensor:
        return self._step.from_driver["gathered", name][0]

    def scatter(self, name: str, value: Tensor) -> None:
        """Hand a value of the coupled part's to the micro-batches, each of which gets its own rows."""
        self._step.for_driver[name] = [value]

    def scattered(self, name: str) -> Tensor:
        return self._step.from_driver["scattered", name][self._rows.start]

    def send(self, name: str, value: Tensor, to_stage: int) -> None:
        """The rank's program posts the transfer once the task has ended."""
        self.outbox[name, to_stage] = value

    def recv(self, name: str, from_stage: int) -> Tensor:
        return self.inbox.pop(name)

    def save(self, name: str, value: Any) -> None:
        """A tensor, or the list of those that one block keeps for another."""
        self._saved[name] = value

    checkpoint = save

    def load(self, name: str) -> Any:
        return self._saved.pop(name)

    def offload(self, names: Sequence[str]) -> None:
        """The rank's program may now move these saved values to the host."""
        self._movable = names

    def take_movable(self) -> dict[str, Tensor]:
        taken = {}
        for name in self._movable:
            value = self._saved[name]
            if isinstance(value, list):
                for index, tensor in enumerate(value):
                    if self._is_on_device(tensor):
                        key = f"{name}[{index}]"
                        taken[key], value[index], self._gaps[key] = tensor, None, (value, index)
            elif self._is_on_device(value):
                taken[name] = self._saved.pop(name)
        return taken

    def _is_on_device(self, tensor: Tensor) -> bool:
        return tensor.device.type == self.device.type and tensor.numel() > 0

    def reload(self) -> None:
        if self.offloaded is None:
            return
        for key, tensor in self._step.host.unpack(self.offloaded).items():
            if key in self._gaps:
                bundle, index = self._gaps.pop(key)
                bundle[index] = tensor
            else:
                self._saved[key] = tensor

    def seed(self, draw: int, has_rows: bool) -> None:
        """Numbers that are not drawn for each row are the whole batch's, and so the same in every micro-batch."""
        eager.seed_torch(self._step.seeds.torch, self.device, draw, self._rows.start if has_rows else 0)

    def eager(self, name: str, operands: Sequence[Any], shapes: Sequence[Sequence[int]]) -> list[Tensor]:
        call = self._step.eager[name]
        with self._seeded_for(name):
            results = self._step.eager_log.forward(name, call, self._rows.start, operands, shapes)
        shared = [results[index] for index in call.shared] if len(self._rows) < self._step.rows else []
        if not self._step.eager_log.errors:
            check_shared(call, shared, self._step.shared.setdefault(name, shared))
        return results

    def eager_backward(
        self, name: str, operands: Sequence[Any], gradients: Sequence[Tensor | None], optional: Sequence[int] = ()
    ) -> list[Tensor | None]:
        call = self._step.eager[name]
        with self._seeded_for(name):
            return self._step.eager_log.backward(name, call, self._rows.start, operands, gradients, optional)

    def _seeded_for(self, name: str) -> AbstractContextManager[None]:
        call = self._step.eager[name]
        return eager.seeded(self._step.seeds, self.device, call.draw, 0 if call.draws_for_batch else self._rows.start)

    def publish(self, name: str, value: Tensor, axis: int | None, counted_by: str | None = None) -> None:
        """Offer a value of the whole batch to every micro-batch.

        `axis` holds its rows, if it has any. If that is ragged, its size is a multiple of the symbol `counted_by`.
        """
        by_row = None
        if axis is not None and counted_by is not None:
            counts = self._step.counts[counted_by]
            by_row = [count * value.shape[axis] // sum(counts) for count in counts]
        self._step.prepared[name] = BatchRows(value, axis, self._rows, by_row)

    def prepared(self, name: str) -> Tensor:
        return self._step.prepared[name].part(self._rows)


def check_shared(call: EagerCall, results: Sequence[Tensor], others: Sequence[Tensor]) -> None:
    if not all(map(eager.is_about, results, others)):
        raise CaptureError(
            f"{call.module}, which runs eagerly, gave a result or a buffer without rows that differs between "
            "micro-batches, which it did not when it was tried. Pass microbatches=1, and use one replica."
        )
