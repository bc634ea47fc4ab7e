"""Find or make the executable for a call. Traces are cached, and all of them are cut at the same places."""

from __future__ import annotations

import gc
import math
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace

import torch

from pipecompile.capture.batch import Batch
from pipecompile.capture.conditions import Reader
from pipecompile.capture.masks import ANOTHER_PATTERN
from pipecompile.capture.trace import Trace
from pipecompile.capture.tracer import ModelAndLoss
from pipecompile.compat.settings import operator_settings
from pipecompile.compiler.cost_model import microbatch_sizes
from pipecompile.compiler.executable import Executable, Staged, build_programs, cut_into_stages
from pipecompile.compiler.microbatches import fixed_microbatches
from pipecompile.compiler.options import Options
from pipecompile.compiler.strategy import Strategy, choose_strategy, usual_microbatches
from pipecompile.compiler.tracing import best_trace
from pipecompile.errors import warn
from pipecompile.ir.replicas import Replicas, sizes_for_replica
from pipecompile.ir.sizes import BATCH, ROWS, Sizes, has_rows, lengths
from pipecompile.launch.cluster import Cluster
from pipecompile.planner.planning import DoesNotFitError
from pipecompile.planner.replay import adapted

MAX_TRACES = 16
"""The least recently used trace makes room for a new one."""
TRACES_BEFORE_WARNING = 8


@dataclass(eq=False)
class _Entry:
    key: Hashable
    trace: Trace
    staged: Staged | None = None
    executables: dict[tuple[int, Replicas], Executable] = field(default_factory=dict)


class Compiler:
    def __init__(self, model_and_loss: ModelAndLoss, options: Options, cluster: Cluster) -> None:
        self._model_and_loss, self._options, self._cluster = model_and_loss, options, cluster
        self._given = options
        """`_options` differs from these if the gradients have had to become narrower."""
        self._entries: list[_Entry] = []
        self._strategy: Strategy | None = None
        self._is_planned_unsplit = False
        self._axes: dict[Hashable, Mapping[str, int]] = {}
        """By a batch's key: where its rows have proved to be, if not where they were first guessed."""
        self._warned: set[str] = set()
        self._planned_masks = 0
        """How many attention masks the graph that was planned keeps."""
        self.traces = self._avoidable_traces = 0

    def executable(self, batch: Batch, training: bool, read: Reader) -> Executable:
        try:
            return self._executable(batch, training, read)
        except DoesNotFitError:
            if (narrower := self._options.precision.narrower(self._model_and_loss.model)) is None:
                raise
        self.start_over()
        self._options = replace(self._given, precision=narrower)
        try:
            executable = self._executable(batch, training, read)
        except BaseException:
            self.start_over()
            raise
        self._warn_once(
            "float32 gradients do not fit in memory, so those of 16-bit weights add up in 16 bits, which loses "
            "precision with every micro-batch. Raise gpus or memory_limit, or accept it by passing that grad_dtype."
        )
        return executable

    def _executable(self, batch: Batch, training: bool, read: Reader) -> Executable:
        dtype = self._options.autocast
        with nullcontext() if dtype is None else torch.autocast(self._model_and_loss.device.type, dtype):
            entry = self._entry(batch, training, read)
        batch, options, cluster = entry.trace.bind(batch), self._options, self._cluster
        total = fixed_microbatches(entry.trace, batch, training, options, read, self._warn_once)
        replicas = Replicas(options.ranks, options.replicas, min(options.replicas, total or batch.rows))
        count = total and total // replicas.working
        if self._strategy is None:
            joint = entry.trace.joint
            share = replace(joint, sizes=sizes_for_replica(joint.sizes, replicas.working))
            with _without_collector():
                self._strategy = cluster.from_first(  # timings differ between processes, so one of them decides
                    lambda: choose_strategy(
                        share, count, self._model_and_loss.model, options, cluster.device, cluster.threads
                    )
                )
            self._is_planned_unsplit = count is not None
            self._planned_masks = len(entry.trace.kept_masks)
        count = count or self._chosen_microbatches(self._strategy, batch.rows // replicas.working)
        sizes = microbatch_sizes(batch.planning_sizes, count * replicas.working)
        if training:
            self._check_size(sizes, self._strategy.sizes)
            self._check_masks(entry.trace)
        if entry.staged is None:
            with _without_collector():
                entry.staged = cut_into_stages(entry.trace, training, self._strategy, sizes, self._options.backend)
        if (count, replicas) not in entry.executables:
            plan = adapted(self._strategy.plan, count, training)
            entry.executables[count, replicas] = build_programs(entry.staged, plan, replicas, options.backend)
        return entry.executables[count, replicas]

    def start_over(self) -> None:
        """Let the next call choose the cuts anew. Only while no rank holds weights."""
        self._entries.clear()
        self._strategy, self._options = None, self._given

    def _entry(self, batch: Batch, training: bool, read: Reader) -> _Entry:
        key = (batch.key, training, _ambient_modes(self._model_and_loss.device))
        reasons = []
        for entry in self._entries:
            if entry.key == key:
                if (reason := entry.trace.mismatch(batch, read)) is None:
                    self._entries.sort(key=lambda other: other is not entry)
                    return entry
                reasons.append(reason)
        reading = batch.with_axes(self._axes[batch.key]) if batch.key in self._axes else batch
        with _without_collector():
            reading = reading if reading.read_as(reading.shapes) else batch
            trace = best_trace(self._model_and_loss, self._options, reading, training, read)
        # A process's first attention on CUDA may itself reorder the kernels' priority, so the modes are read again.
        entry = _Entry((batch.key, training, _ambient_modes(self._model_and_loss.device)), trace)
        if entry.trace.joint.split_inputs != reading.axes:
            self._axes[batch.key] = entry.trace.joint.split_inputs
        self._entries = [entry, *self._entries[: MAX_TRACES - 1]]
        self.traces += 1
        if ANOTHER_PATTERN in reasons:  # a mask has few patterns, and the user can do nothing about them
            return entry
        self._avoidable_traces += 1
        if self._avoidable_traces == TRACES_BEFORE_WARNING:
            reason = reasons[0] if reasons else "the batch has another shape, structure or non-tensor argument"
            warn(
                f"the model has been traced {self.traces} times, which is slow; this time because {reason}. Pad "
                "batches to a few shapes, and hold a number that changes in a tensor argument or a buffer."
            )
        return entry

    def _check_size(self, sizes: Sizes, planned: Sizes) -> None:
        now, before = (each[ROWS] * math.prod(lengths(each).values()) for each in (sizes, planned))
        selects_more = any(
            has_rows(symbol) and symbol != ROWS and size > planned.get(symbol, size) for symbol, size in sizes.items()
        )
        if (now > before or selects_more) and self._options.memory_limit is not None:
            self._warn_once(
                "this batch has larger micro-batches than the plan was made for, so it may break memory_limit. "
                "Plan with your largest batch as example_inputs."
            )

    def _check_masks(self, trace: Trace) -> None:
        if len(trace.kept_masks) > self._planned_masks and self._options.memory_limit is not None:
            self._warn_once(
                "this batch needs an attention mask and the plan was made without it, so it may break memory_limit. "
                "Plan with a padded batch as example_inputs."
            )

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warn(message)

    def _chosen_microbatches(self, strategy: Strategy, rows: int) -> int:
        """The plan's count; or the usual one, if the planned batch allowed no more than the plan has."""
        planned = strategy.plan.microbatches
        if self._is_planned_unsplit or (planned == strategy.sizes[BATCH] and rows > planned):
            planned = max(planned, usual_microbatches(rows, self._options.ranks))
        return min(planned, rows)


@contextmanager
def _without_collector() -> Iterator[None]:
    """Graphs are millions of objects, and walking them again and again would take a sixth of the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _ambient_modes(device: torch.device) -> Hashable:
    """The settings outside the model that choose which operators it calls."""
    return torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type), operator_settings()
