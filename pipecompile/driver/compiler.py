"""Find or make the executable for a call. Traces are cached, and all of them are cut at the same places."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass, field, replace

import torch

from pipecompile.capture.batch import Batch
from pipecompile.capture.conditions import Reader
from pipecompile.capture.trace import Trace, capture
from pipecompile.capture.tracer import Subject
from pipecompile.driver.executable import Executable, Staged, build_programs, cut_into_stages
from pipecompile.driver.layout import Layout, choose_layout
from pipecompile.driver.options import Options
from pipecompile.errors import PlanError, warn
from pipecompile.ir.sizes import ROWS
from pipecompile.passes import prepare_graph
from pipecompile.planner import best_plan, default_microbatches, forward_plan
from pipecompile.runtime.cluster import Cluster

MAX_TRACES = 16
"""The least recently used trace makes room for a new one."""
TRACES_BEFORE_WARNING = 8


@dataclass(eq=False)
class _Entry:
    key: Hashable
    trace: Trace
    staged: Staged | None = None
    executables: dict[int, Executable] = field(default_factory=dict)


class Compiler:
    def __init__(self, subject: Subject, options: Options, cluster: Cluster) -> None:
        self._subject, self._options, self._cluster = subject, options, cluster
        self._entries: list[_Entry] = []
        self._layout: Layout | None = None
        self._warned: set[str] = set()
        self.traces = 0

    def executable(self, batch: Batch, training: bool, read: Reader) -> Executable:
        entry = self._entry(batch, training, read)
        count = self._microbatches(entry.trace, batch.rows, training)
        if entry.staged is None:
            sizes = {**batch.sizes, ROWS: math.ceil(batch.rows / count)}
            if self._layout is None:
                cluster, joint, model = self._cluster, entry.trace.joint, self._subject.model
                self._layout = cluster.from_first(  # timings differ between processes, so one of them decides
                    lambda: choose_layout(joint, sizes, model, self._options, cluster.device, cluster.threads)
                )
            entry.staged = cut_into_stages(entry.trace, training, self._layout, sizes)
        if count not in entry.executables:
            layout = entry.staged.layout
            if training:
                plan = best_plan(layout.layers, layout.stages, count, self._options.schedule, layout.hardware)
            else:
                plan = forward_plan(layout.layers, layout.stages, count, layout.hardware)
            entry.executables[count] = build_programs(entry.staged, plan)
        return entry.executables[count]

    def start_over(self) -> None:
        """Let the next call choose the cuts anew. Only while no rank holds weights."""
        self._entries.clear()
        self._layout = None

    def _entry(self, batch: Batch, training: bool, read: Reader) -> _Entry:
        key = (batch.key, training, _ambient_modes(self._subject.device))
        reasons = []
        for entry in self._entries:
            if entry.key == key:
                if (reason := entry.trace.mismatch(batch, read)) is None:
                    self._entries.sort(key=lambda other: other is not entry)
                    return entry
                reasons.append(reason)
        trace = capture(self._subject, batch, training, read)
        entry = _Entry(key, replace(trace, joint=prepare_graph(trace.joint)))
        self._entries = [entry, *self._entries[: MAX_TRACES - 1]]
        self.traces += 1
        if self.traces == TRACES_BEFORE_WARNING:
            reason = reasons[0] if reasons else "the batch has another shape, structure or non-tensor argument"
            warn(
                f"the model has been traced {self.traces} times, which is slow; this time because {reason}. Pad "
                "batches to a few shapes, and hold a number that changes in a tensor argument or a buffer."
            )
        return entry

    def _microbatches(self, trace: Trace, rows: int, training: bool) -> int:
        asked, reason = self._options.microbatches, trace.joint.unsplittable
        count = min(asked, rows) if asked else default_microbatches(rows, self._options.ranks)
        if reason is None or count == 1:
            return count
        if training and asked:
            raise PlanError(
                f"microbatches={asked} would not give the whole batch's gradients: {reason}. Pass microbatches=1, or "
                "call step() on each part of the batch if you want the rows to interact only within a part."
            )
        if training and reason not in self._warned:
            self._warned.add(reason)
            warn(
                f"{reason}, so the batch runs as one micro-batch: exact, but the ranks take turns. "
                "Pass microbatches=1 to accept that."
            )
        return 1


def _ambient_modes(device: torch.device) -> Hashable:
    """The settings outside the model that choose which operators it calls."""
    cuda = torch.backends.cuda
    return (
        torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type),
        torch.get_default_dtype(),
        (cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.cudnn_sdp_enabled(), cuda.math_sdp_enabled()),
    )
