"""Keep a model's traces, each with what has been compiled from it, and find the one that serves a call."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field

import torch

from pipecompile.capture.batch import Batch
from pipecompile.capture.conditions import Reader
from pipecompile.capture.masks import ANOTHER_PATTERN
from pipecompile.capture.trace import Trace
from pipecompile.compat.settings import operator_settings
from pipecompile.compiler.executable import Executable, Staged
from pipecompile.compiler.options import Options
from pipecompile.compiler.token_scheduling import TokenGraph, TokenScheduler
from pipecompile.errors import warn
from pipecompile.ir.replicas import Replicas
from pipecompile.launch.cluster import Cluster

MAX_TRACES = 32
"""The least recently used trace makes room for a new one."""
TRACES_BEFORE_WARNING = 8
TRACES_OF_ONE_CACHE = 8
"""So many are usual, as its sizes pass 1, a window, or the length of another input."""


@dataclass(eq=False)
class CachedTrace:
    key: Hashable
    trace: Trace
    scheduler: TokenScheduler | None = None
    staged: dict[TokenGraph | None, Staged] = field(default_factory=dict)
    """For each of its token graphs, and under None for its own."""
    executables: dict[tuple[Staged, int, Replicas], Executable] = field(default_factory=dict)
    """By the number of micro-batches and the replicas that work."""

    def scheduler_for(self, options: Options, device: torch.device) -> TokenScheduler:
        self.scheduler = (self.scheduler or TokenScheduler(self.trace, options, device.type)).for_layout(options)
        return self.scheduler


class TraceCache:
    def __init__(self, device: torch.device, cluster: Cluster | None) -> None:
        """With a `cluster`, all its processes trace again if one has to. That costs an exchange at every call."""
        self._device, self._cluster = device, cluster
        self._entries: list[CachedTrace] = []
        """The most recently used first."""
        self._batch_axes: dict[Hashable, Mapping[str, int]] = {}
        """By a batch's key: the axes that have proved to hold its rows, if those are not the first guess."""
        self._avoidable_traces = 0
        self.count = 0
        """Of all traces that were ever made."""

    def find_or_trace(
        self, batch: Batch, training: bool, read: Reader, trace_call: Callable[[Batch, bool, Reader], Trace]
    ) -> CachedTrace:
        """A trace serves a call that has its key and meets its guards."""
        found, mismatches = self._find(batch, training, read)
        is_found_by_all = self._cluster is None or all(self._cluster.gather(found is not None))
        if found is not None:
            self._entries.remove(found)
            if is_found_by_all:
                self._entries.insert(0, found)
                return found

        guess = self._with_known_axes(batch)
        trace = trace_call(guess, training, read)
        if trace.axes != guess.axes:
            self._batch_axes[batch.key] = trace.axes
        # A process's first attention on CUDA may itself reorder the kernels' priority, so the key is made again.
        entry = CachedTrace(self._key(batch, training), trace)
        self._entries = [entry, *self._entries[: MAX_TRACES - 1]]
        self.count += 1
        request = batch.request
        if request is not None and request.caches and len(mismatches) < TRACES_OF_ONE_CACHE:
            return entry
        if request is None or request.is_outline:  # the other requests of a call follow from that one
            self._warn_of_many(mismatches)
        return entry

    def _find(self, batch: Batch, training: bool, read: Reader) -> tuple[CachedTrace | None, list[str]]:
        """Also returns why the others with its key do not serve."""
        key, mismatches = self._key(batch, training), list[str]()
        for entry in self._entries:
            if entry.key == key:
                if (mismatch := entry.trace.mismatch(batch, read)) is None:
                    return entry, mismatches
                mismatches.append(mismatch)
        return None, mismatches

    def clear(self) -> None:
        self._entries.clear()

    def drop_autocast(self) -> None:
        self._entries = [entry for entry in self._entries if entry.trace.autocast is None]

    def forget_cuts(self) -> None:
        for entry in self._entries:
            entry.staged, entry.executables = {}, {}

    def _key(self, batch: Batch, training: bool) -> Hashable:
        """The batch's structure, and the settings outside the model that choose which operators it calls."""
        kind = self._device.type
        autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        return batch.key, training, autocast, operator_settings()

    def _with_known_axes(self, batch: Batch) -> Batch:
        if batch.key not in self._batch_axes:
            return batch
        known = batch.with_axes(self._batch_axes[batch.key])
        return known if known.read_as(known.shapes) else batch

    def _warn_of_many(self, mismatches: Sequence[str]) -> None:
        if ANOTHER_PATTERN in mismatches:  # a mask has few patterns, and the user can do nothing about them
            return
        self._avoidable_traces += 1
        if self._avoidable_traces == TRACES_BEFORE_WARNING:
            reason = mismatches[0] if mismatches else "the batch has another shape, structure or non-tensor argument"
            warn(
                f"the model has been traced {self.count} times, which is slow; this time because {reason}. Pad "
                "batches to a few shapes, and hold a number that changes in a tensor argument or a buffer."
            )
