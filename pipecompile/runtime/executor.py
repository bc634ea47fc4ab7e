"""The one executor: the `rank` that a generated program calls, for the length of one step."""

from __future__ import annotations

import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pipecompile.ir.program import Compute, Payload
from pipecompile.ir.tokens import KEY_RANGES
from pipecompile.runtime import abandoning
from pipecompile.runtime.context import BatchRows, Context, Handed, StepData
from pipecompile.runtime.loader import LoadedProgram
from pipecompile.runtime.places import instruction_at
from pipecompile.runtime.profiling import Stopwatch
from pipecompile.runtime.transport import Transport, TransportError, Wait

StepSizes = Mapping[str, int | Sequence[int]]
"""By symbol: its value, or what each row adds to it."""
_END = object()
_CPU = torch.device("cpu")


class TaskError(Exception):
    """Stage code raised its `__cause__`. The step's transfers are complete, so the ranks can go on."""

    def __init__(self, task: Compute) -> None:
        super().__init__(task)
        self.task = task


class Executor:
    """After a task fails, the rest of the program only transfers, and sends zeros: no peer is left waiting.

    It also posts its collectives, each between the same two transfers as in the other replicas.
    """

    def __init__(
        self,
        loaded: LoadedProgram,
        data: StepData,
        transport: Transport,
        rank: int,
        rows: Sequence[range],
        sizes: StepSizes,
        stopwatch: Stopwatch | None,
    ) -> None:
        self._stopwatch = stopwatch
        self._loaded, self.program = loaded, loaded.program
        self.data, self._transport = data, transport
        self._ranks = [rank - self.program.rank + position for position in self.program.placement]
        """Of each stage, in this replica."""
        self._rows: dict[int | None, range] = dict(enumerate(rows))
        self._rows[None] = range(data.rows)
        self._sizes = {microbatch: sizes_for(rows, sizes) for microbatch, rows in self._rows.items()}
        self._contexts: dict[tuple[int, int | None], Context] = {}
        self._posted: dict[tuple[str, int], list[tuple[Tensor, Wait]]] = {}
        self._failure: TaskError | None = None
        self._held_back: TaskError | None = None
        """An eager module's error, after which the tasks go on. See `EagerLog`."""
        self._thread = threading.get_ident()
        self._parts: Iterator[None] | None = None
        """The rest of a program that has paused."""

    @property
    def instruction(self) -> str | None:
        """The line of the rank's program that is running, read off the stack so that a step pays nothing for it."""
        frame = sys._current_frames().get(self._thread)
        while frame is not None and frame.f_globals is not self._loaded.step.__globals__:
            frame = frame.f_back
        return None if frame is None else instruction_at(frame)

    def advance(self, inputs: Mapping[str, BatchRows], handed: Handed) -> bool:
        """Take in what the driver has sent, and run the program until it ends or pauses. True if it has ended.

        Copying counts as a task, for it may run out of memory.
        """
        self._attempt(
            Compute("copying the inputs", min(self._loaded.stages), None), lambda ctx: self._take(inputs, handed)
        )
        self._thread, has_ended = threading.get_ident(), True
        try:
            self._parts = self._parts or self._loaded.step(self)  # one without pauses runs to its end here
            has_ended = self._parts is None or next(self._parts, _END) is _END
            if has_ended and self.data.reduction is not None:
                self.data.reduction.finish()
        finally:
            failure = self._held_back or self._failure
            if has_ended or failure is not None:
                self.abandon()
        if failure is not None:
            raise failure
        return has_ended

    def abandon(self) -> None:
        """Free what a paused step holds. The program's frame and this object keep each other alive."""
        self._parts = None
        self._contexts.clear()
        self.data.caches.clear()
        self.data.host.clear()

    def _take(self, inputs: Mapping[str, BatchRows], handed: Handed) -> None:
        device = self.data.state.device
        for name, rows in inputs.items():
            self.data.inputs[name] = rows._replace(
                tensor=_on_device(rows.tensor, _CPU if name.startswith(KEY_RANGES) else device)
            )
        for (op, name), parts in handed.items():
            payload, copies = self.program.exchanged[name], {}
            for part in parts.values():  # the micro-batches may all have the same
                if id(part) not in copies:
                    packed = _on_device(_permuted(part, payload.order), _CPU if payload.on_cpu else device)
                    copies[id(part)] = _unpacked(packed, payload)
            self.data.from_driver[op, name] = {row: copies[id(part)] for row, part in parts.items()}

    def prepare(self, stage: int) -> None:
        self._compute(Compute("prepare", stage, None))

    def coupled(self, stage: int) -> None:
        self._compute(Compute("coupled", stage, None))

    def forward(self, stage: int, microbatch: int) -> None:
        self._compute(Compute("forward", stage, microbatch))

    def recompute(self, stage: int, microbatch: int) -> None:
        self._compute(Compute("recompute", stage, microbatch))

    def backward_input(self, stage: int, microbatch: int) -> None:
        self._compute(Compute("backward_input", stage, microbatch))

    def backward_weight(self, stage: int, microbatch: int) -> None:
        self._compute(Compute("backward_weight", stage, microbatch))

    def post_offload(self, stage: int, microbatch: int) -> None:
        def start(context: Context) -> None:
            context.offloaded = self.data.host.offload(context.take_movable())

        self._attempt(Compute("the offload", stage, microbatch), start)

    def wait_offload(self, stage: int, microbatch: int) -> None:
        self._attempt(Compute("the offload", stage, microbatch), lambda ctx: self.data.host.release(ctx.offloaded))

    def post_reload(self, stage: int, microbatch: int) -> None:
        self._attempt(Compute("the reload", stage, microbatch), lambda ctx: self.data.host.reload(ctx.offloaded))

    def hand_over(self, name: str, microbatch: int) -> None:
        if self._failure is None:
            channel = self.program.channels[name]
            source, target = (self._context(end.stage, microbatch) for end in (channel.source, channel.target))
            for payload in channel.payloads:
                target.inbox[payload.name] = source.outbox.pop((payload.name, channel.target.stage))

    def post_send(self, name: str, microbatch: int) -> None:
        channel = self.program.channels[name]
        outbox = self._context(channel.source.stage, microbatch).outbox
        posted = self._posted[name, microbatch] = []
        for payload in channel.payloads:
            try:
                if self._failure is None:
                    tensor = self._pack(outbox.pop((payload.name, channel.target.stage)), payload, microbatch)
            except torch.OutOfMemoryError as error:
                self._fail(Compute("a transfer", channel.source.stage, microbatch), error)
            if self._failure is not None:
                tensor = self._buffer(payload, microbatch).zero_()
            posted.append((tensor, self._transport.send(tensor, self._ranks[channel.target.stage])))

    def wait_send(self, name: str, microbatch: int) -> None:
        for _, wait in self._posted.pop((name, microbatch)):
            wait()

    def post_recv(self, name: str, microbatch: int) -> None:
        channel = self.program.channels[name]
        peer = self._ranks[channel.source.stage]
        try:
            buffers = [self._buffer(payload, microbatch) for payload in channel.payloads]
        except torch.OutOfMemoryError as error:  # failing frees the activations, which makes room to drain
            self._fail(Compute("a transfer", channel.target.stage, microbatch), error)
            buffers = [self._buffer(payload, microbatch) for payload in channel.payloads]
        self._posted[name, microbatch] = [(buffer, self._transport.recv(buffer, peer)) for buffer in buffers]

    def wait_recv(self, name: str, microbatch: int) -> None:
        channel = self.program.channels[name]
        inbox = self._context(channel.target.stage, microbatch).inbox
        for payload, (buffer, wait) in zip(channel.payloads, self._posted.pop((name, microbatch)), strict=True):
            wait()
            if self._failure is None:
                value = _unpacked(buffer, payload)
                inbox[payload.name] = value.cpu() if payload.on_cpu else value

    def _compute(self, task: Compute) -> None:
        function = self._loaded.stages[task.stage][task.function]
        final = self.program.final_gradients.get(task, ())
        self.data.final_gradients = frozenset(final)
        with nullcontext() if self._stopwatch is None else self._stopwatch.timing(task):
            self._attempt(task, partial(function, **self._sizes[task.microbatch]))
        if final and self.data.reduction is not None:
            self.data.reduction.mark_ready(final)

    def _attempt(self, task: Compute, action: Callable[[Any], None]) -> None:
        if self._failure is not None:
            return
        try:
            abandoning.check()
            action(self._context(task.stage, task.microbatch))
        except TransportError:
            raise
        except Exception as error:
            self._fail(task, error)
        if self._held_back is None and (errors := self.data.eager_log.errors):
            self._held_back = TaskError(task)
            self._held_back.__cause__ = next(iter(errors.values()))

    def _fail(self, task: Compute, error: Exception) -> None:
        if self._failure is None:
            self._failure = TaskError(task)
            self._failure.__cause__ = error
        traceback.clear_frames(error.__traceback__)  # they hold activations, and draining needs memory
        self._contexts.clear()

    def _context(self, stage: int, microbatch: int | None) -> Context:
        if (stage, microbatch) not in self._contexts:
            self._contexts[stage, microbatch] = Context(self.data, self._rows[microbatch])
        return self._contexts[stage, microbatch]

    def _buffer(self, payload: Payload, microbatch: int) -> Tensor:
        shape = self._loaded.shape(payload, self._sizes[microbatch])
        return torch.empty([shape[axis] for axis in payload.order], dtype=payload.dtype, device=self.data.state.device)

    def _pack(self, value: Tensor, payload: Payload, microbatch: int) -> Tensor:
        """A message of the wrong size would abort the receiver, or be accepted in silence."""
        shape = self._loaded.shape(payload, self._sizes[microbatch])
        if list(value.shape) != shape or value.dtype != payload.dtype:
            raise RuntimeError(f"{payload.name} is {value.dtype}{list(value.shape)}, not {payload.dtype}{shape}")
        return _permuted(value, payload.order).contiguous().to(self.data.state.device)


def _permuted(tensor: Tensor, order: Sequence[int]) -> Tensor:
    return tensor if list(order) == sorted(order) else tensor.permute(list(order))


def _unpacked(buffer: Tensor, payload: Payload) -> Tensor:
    """The tensor whose axes the buffer has in the payload's order."""
    return _permuted(buffer, [payload.order.index(axis) for axis in range(buffer.ndim)])


def _on_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Through pinned memory, since a copy from any other would make the host wait for the last update."""
    tensor = tensor.detach().contiguous()
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def sizes_for(rows: range, sizes: StepSizes) -> dict[str, int]:
    own = {name: size if isinstance(size, int) else sum(size[rows.start : rows.stop]) for name, size in sizes.items()}
    return own | {"b": len(rows)}
