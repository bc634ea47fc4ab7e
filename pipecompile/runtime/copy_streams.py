"""Copies between a rank's device and host memory. They run one at a time, in order, while the rank computes.

A rank on the CPU has a temporary file as its host memory.
"""

from __future__ import annotations

import os
import tempfile
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from pipecompile.errors import PipeCompileError
from pipecompile.runtime.transport import Wait

BLOCK_BYTES = 2**26
"""PyTorch rounds pinned memory up to a power of two, so it is taken in blocks of one, which are packed."""
Spans = list[tuple[int, Tensor]]
"""Flat tensors of bytes, each with its address in host memory."""


class CopyStream(Protocol):
    """The caller must hold the tensors until it has waited. Only then may it read them, or let their memory go."""

    def write(self, spans: Spans) -> Wait: ...

    def read(self, spans: Spans) -> Wait: ...

    def discard(self) -> None:
        """Give back the room that a failed step took, where others may need it."""


def open_copy_stream(device: torch.device) -> CopyStream:
    return PinnedCopyStream(device) if device.type == "cuda" else FileCopyStream()


class PinnedCopyStream:
    """Pinned host memory and a side stream. Waiting orders the streams by events, and never blocks the host."""

    def __init__(self, device: torch.device, cuda: Any = torch.cuda) -> None:
        self._device, self._cuda = device, cuda
        self._side = cuda.Stream(device)
        self._blocks: list[Tensor] = []

    def write(self, spans: Spans) -> Wait:
        return self._copy(list(self._in_blocks(spans)))

    def read(self, spans: Spans) -> Wait:
        return self._copy([(on_device, pinned) for pinned, on_device in self._in_blocks(spans)])

    def discard(self) -> None:
        pass

    def _copy(self, pairs: list[tuple[Tensor, Tensor]]) -> Wait:
        # Going out, the data must have been computed. Coming back, the memory's last user must have finished.
        compute = self._cuda.current_stream(self._device)
        self._side.wait_event(compute.record_event())
        with self._cuda.stream(self._side):
            for target, source in pairs:
                target.copy_(source, non_blocking=True)
        return partial(compute.wait_event, self._side.record_event())

    def _in_blocks(self, spans: Spans) -> Iterator[tuple[Tensor, Tensor]]:
        for address, data in spans:
            while len(data):
                block, start = divmod(address, BLOCK_BYTES)
                while len(self._blocks) <= block:
                    self._blocks.append(self._new_block())
                pinned = self._blocks[block][start : start + len(data)]
                yield pinned, data[: len(pinned)]
                address, data = address + len(pinned), data[len(pinned) :]

    def _new_block(self) -> Tensor:
        return torch.empty(BLOCK_BYTES, dtype=torch.uint8, device="cpu", pin_memory=self._device.type == "cuda")


class FileCopyStream:
    """A temporary file and a thread. The file has no name, so even a killed rank leaves nothing behind."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "pipecompile offload")
        self._descriptor: int | None = None

    def write(self, spans: Spans) -> Wait:
        return self._submit(os.pwritev, spans)

    def read(self, spans: Spans) -> Wait:
        return self._submit(os.preadv, spans)

    def discard(self) -> None:
        if self._descriptor is not None:
            os.ftruncate(self._descriptor, 0)

    def _submit(self, call: Callable[..., int], spans: Spans) -> Wait:
        return self._thread.submit(self._transfer, call, spans[::-1]).result

    def _transfer(self, call: Callable[..., int], pending: Spans) -> None:
        """Empties the list, so that the thread holds no tensor once it has been waited for."""
        try:
            descriptor = self._open()
            while pending:
                address, data = pending.pop()
                done = call(descriptor, [data.numpy()], address)
                if done == 0 and len(data) > 0:
                    raise OSError(0, "the file ended early")
                if done < len(data):
                    pending.append((address + done, data[done:]))
        except OSError as error:
            raise PipeCompileError(
                f"activations cannot be offloaded to {tempfile.gettempdir()}: {error.strerror}. Free some space, set "
                "TMPDIR to a larger disk, or compile with offload=False."
            ) from None

    def _open(self) -> int:
        if self._descriptor is None:
            with tempfile.TemporaryFile(prefix="pipecompile-") as file:
                self._descriptor = os.dup(file.fileno())
            weakref.finalize(self, os.close, self._descriptor)
        return self._descriptor
