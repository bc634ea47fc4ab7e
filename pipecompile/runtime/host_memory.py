"""Host memory, where offloaded values wait. What several of them share is stored once, and shared again later."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from pipecompile.errors import PipeCompileError
from pipecompile.runtime.copy_streams import CopyStream, Spans, open_copy_stream
from pipecompile.runtime.transport import Wait

ALIGNMENT = 256
"""A value comes back at the same distance from such a boundary, so that the same kernels are chosen for it."""
EVERY_ADDRESS = range(2**62)


class _View(NamedTuple):
    span: int
    dtype: torch.dtype
    shape: torch.Size
    strides: tuple[int, ...]
    offset: int


@dataclass(eq=False)
class OffloadedBuffer:
    """What one task offloads."""

    views: dict[str, _View]
    sizes: list[int]
    places: list[range]
    """The host's addresses that hold its bytes, one run after another."""
    parts: list[Tensor]
    """On the device, while a copy may be under way."""
    wait: Wait


class HostMemory:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._buffers: set[OffloadedBuffer] = set()
        self._free = [EVERY_ADDRESS]
        """Sorted. A buffer may take several gaps, so the host holds no more than the plan's `host_memory`."""

    @cached_property
    def _stream(self) -> CopyStream:
        return open_copy_stream(self._device)

    def offload(self, values: Mapping[str, Tensor]) -> OffloadedBuffer:
        sharing: dict[int, dict[str, Tensor]] = defaultdict(dict)
        for name, value in values.items():
            sharing[value.untyped_storage().data_ptr()][name] = value
        views: dict[str, _View] = {}
        parts: list[Tensor] = []
        for group in sharing.values():
            start = min(value.storage_offset() * value.itemsize for value in group.values()) // ALIGNMENT * ALIGNMENT
            stop = max(map(_end_of, group.values()))
            for name, value in group.items():
                offset = int(value.storage_offset()) - start // value.itemsize
                views[name] = _View(len(parts), value.dtype, value.shape, value.stride(), offset)
            parts.append(self._empty(0).set_(value.untyped_storage(), start, [stop - start], [1]))

        sizes = [len(part) for part in parts]
        places = _take(self._free, sum(sizes))
        buffer = OffloadedBuffer(views, sizes, places, parts, self._stream.write(_spans(parts, places)))
        self._buffers.add(buffer)
        return buffer

    def release(self, buffer: OffloadedBuffer) -> None:
        buffer.wait()
        buffer.parts = []

    def reload(self, buffer: OffloadedBuffer) -> None:
        buffer.parts = list(map(self._empty, buffer.sizes))
        buffer.wait = self._stream.read(_spans(buffer.parts, buffer.places))
        self._free = _joined(self._free + buffer.places)  # the copy stream writes there only after this read

    def unpack(self, buffer: OffloadedBuffer) -> dict[str, Tensor]:
        storages = [part.untyped_storage() for part in buffer.parts]
        self.release(buffer)
        self._buffers.remove(buffer)
        return {
            name: self._empty(0, view.dtype).set_(storages[view.span], view.offset, view.shape, view.strides)
            for name, view in buffer.views.items()
        }

    def clear(self) -> None:
        """After each step. One that failed may have left copies under way."""
        for buffer in self._buffers:
            with suppress(PipeCompileError):
                self.release(buffer)
        if self._buffers:
            self._stream.discard()
        self._buffers, self._free = set(), [EVERY_ADDRESS]

    def _empty(self, size: int, dtype: torch.dtype = torch.uint8) -> Tensor:
        return torch.empty(size, dtype=dtype, device=self._device)


def _take(runs: list[range], size: int) -> list[range]:
    """Remove the first `size` addresses from the runs, and return them."""
    taken: list[range] = []
    while size:
        run = runs.pop(0)
        taken.append(run[:size])
        if len(run) > size:
            runs.insert(0, run[size:])
        size -= len(taken[-1])
    return taken


def _joined(runs: list[range]) -> list[range]:
    joined: list[range] = []
    for run in sorted(runs, key=lambda run: run.start):
        start = joined.pop().start if joined and joined[-1].stop == run.start else run.start
        joined.append(range(start, run.stop))
    return joined


def _spans(parts: list[Tensor], places: list[range]) -> Spans:
    spans, left = [], places.copy()
    for part in parts:
        done = 0
        for run in _take(left, len(part)):
            spans.append((run.start, part[done : done + len(run)]))
            done += len(run)
    return spans


def _end_of(value: Tensor) -> int:
    reach = 1 + sum((size - 1) * stride for size, stride in zip(value.shape, value.stride(), strict=True))
    return int(value.storage_offset() + reach) * value.itemsize
