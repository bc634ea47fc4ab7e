"""Where offloaded values wait. Memory that several of them share is stored once, and they share it again later."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from pipecompile.errors import PipeCompileError
from pipecompile.runtime.lanes import Lane, Spans, open_lane
from pipecompile.runtime.transport import Wait

ALIGNMENT = 256
"""A value comes back at the same distance from such a boundary, so that the same kernels are chosen for it."""


class _View(NamedTuple):
    span: int
    dtype: torch.dtype
    shape: torch.Size
    strides: tuple[int, ...]
    offset: int


@dataclass(eq=False)
class Parcel:
    """What one task offloads."""

    views: dict[str, _View]
    sizes: list[int]
    address: int
    spans: Spans
    """On the device, while a copy may be under way."""
    wait: Wait


class HostStore:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._parcels: set[Parcel] = set()
        self._free: dict[int, list[int]] = defaultdict(list)
        self._end = 0

    @cached_property
    def _lane(self) -> Lane:
        return open_lane(self._device)

    def offload(self, values: Mapping[str, Tensor]) -> Parcel:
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
        if free := self._free[sum(sizes)]:
            address = free.pop()
        else:
            address, self._end = self._end, self._end + sum(sizes)
        spans = list(zip(accumulate(sizes, initial=address), parts, strict=False))
        self._parcels.add(parcel := Parcel(views, sizes, address, spans, self._lane.write(spans)))
        return parcel

    def release(self, parcel: Parcel) -> None:
        parcel.wait()
        parcel.spans = []

    def reload(self, parcel: Parcel) -> None:
        parts = map(self._empty, parcel.sizes)
        parcel.spans = list(zip(accumulate(parcel.sizes, initial=parcel.address), parts, strict=False))
        parcel.wait = self._lane.read(parcel.spans)
        self._free[sum(parcel.sizes)].append(parcel.address)  # the lane writes there only after this read

    def unpack(self, parcel: Parcel) -> dict[str, Tensor]:
        storages = [part.untyped_storage() for _, part in parcel.spans]
        self.release(parcel)
        self._parcels.remove(parcel)
        return {
            name: self._empty(0, view.dtype).set_(storages[view.span], view.offset, view.shape, view.strides)
            for name, view in parcel.views.items()
        }

    def clear(self) -> None:
        """After each step. One that failed may have left copies under way."""
        for parcel in self._parcels:
            with suppress(PipeCompileError):
                self.release(parcel)
        if self._parcels:
            self._lane.discard()
        self._parcels, self._free, self._end = set(), defaultdict(list), 0

    def _empty(self, size: int, dtype: torch.dtype = torch.uint8) -> Tensor:
        return torch.empty(size, dtype=dtype, device=self._device)


def _end_of(value: Tensor) -> int:
    reach = 1 + sum((size - 1) * stride for size, stride in zip(value.shape, value.stride(), strict=True))
    return int(value.storage_offset() + reach) * value.itemsize
