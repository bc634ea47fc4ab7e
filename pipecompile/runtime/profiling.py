"""Measure a step on a rank: when its tasks run, and how much memory its tensors take."""

from __future__ import annotations

import threading
import time
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from pipecompile.compat.dispatcher import TorchDispatchMode
from pipecompile.ir.program import Compute

Span = tuple[Compute, float, float]
"""A task with its start and end, in seconds on the machine's clock."""


class Stopwatch:
    """Times a rank's tasks. On CUDA it reads events afterwards, so that the host still runs ahead of the device."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._marks: list[tuple[Compute, Any, Any]] = []
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        self._began, self._first = time.time(), self._mark()

    @contextmanager
    def timing(self, task: Compute) -> Iterator[None]:
        start = self._mark()
        yield
        self._marks.append((task, start, self._mark()))

    def spans(self) -> list[Span]:
        """Call this once the device has finished."""
        return [(task, self._read(start), self._read(end)) for task, start, end in self._marks]

    def _mark(self) -> Any:
        if self._device.type == "cuda":
            return torch.cuda.current_stream(self._device).record_event(torch.cuda.Event(enable_timing=True))
        return time.perf_counter()

    def _read(self, mark: Any) -> float:
        if self._device.type == "cuda":
            return self._began + self._first.elapsed_time(mark) / 1e3
        return self._began + (mark - self._first)


class MemoryGauge(TorchDispatchMode):
    """Measures the most bytes that live tensors take: those given, and those that operators return.

    It misses what a kernel allocates and frees within one call. CUDA's allocator knows that too, so it is asked there.
    """

    def __init__(self, device: torch.device, held: Iterable[Tensor]) -> None:
        super().__init__()
        self._device, self._lock = device, threading.RLock()
        self._sizes: dict[int, int] = {}
        self._now = self._peak = 0
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(device)
        self._count(held)

    @property
    def peak(self) -> int:
        return torch.cuda.max_memory_allocated(self._device) if self._device.type == "cuda" else self._peak

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self._count(result if isinstance(result, (tuple, list)) else [result])
        return result

    def _count(self, values: Iterable[Any]) -> None:
        for storage in (value.untyped_storage() for value in values if isinstance(value, Tensor)):
            with self._lock:
                if id(storage) not in self._sizes:
                    self._sizes[id(storage)] = storage.nbytes()
                    self._now += storage.nbytes()
                    self._peak = max(self._peak, self._now)
                    weakref.finalize(storage, self._forget, id(storage)).atexit = False

    def _forget(self, key: int) -> None:
        with self._lock:  # the offload thread and the transport's may be the last to hold a tensor
            self._now -= self._sizes.pop(key)
