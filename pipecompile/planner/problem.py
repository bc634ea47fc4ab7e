"""The performance model: from layers, hardware and a partition to the arrays that the simulator runs on."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from pipecompile.ir.costs import Hardware, LayerCost, Tie, nodes_of
from pipecompile.ir.plan import KEEP, REDO_ALL, REDO_CHEAP
from pipecompile.planner.simulator import B, F, Floats, Ints, Stages, W, sum_by_rank

FORWARD_ONLY, FUSED, SPLIT = 1, 2, 3
"""How many kinds of task a plan has: F; F and BW; or F, B and W."""
KIND_NAMES = {FORWARD_ONLY: ("F",), FUSED: ("F", "BW"), SPLIT: ("F", "B", "W")}
SAVED, KEPT, PARAMETERS = 3, 4, 5


class Partition(NamedTuple):
    """Stage i holds layers bounds[i] to bounds[i + 1] - 1, on rank placement[i]."""

    bounds: tuple[int, ...]
    placement: tuple[int, ...]

    @classmethod
    def of(cls, stages: Sequence[range], placement: Sequence[int]) -> Partition:
        return cls((0, *(stage.stop for stage in stages)), tuple(placement))

    @property
    def ranges(self) -> tuple[range, ...]:
        return tuple(range(start, stop) for start, stop in pairwise(self.bounds))


@dataclass(frozen=True)
class Problem:
    layers: tuple[LayerCost, ...]
    hardware: tuple[Hardware, ...]
    """Per rank. Its `memory` is the rank's limit."""
    microbatches: int
    ties: tuple[Tie, ...] = ()
    correction: tuple[float, ...] = ()

    @property
    def ranks(self) -> int:
        return len(self.hardware)

    @cached_property
    def totals(self) -> Floats:
        """[F, B, W, SAVED, KEPT or PARAMETERS, i]: the sum over the layers before layer i."""
        names = ("forward", "backward_input", "backward_weight", "saved_bytes", "kept_bytes", "parameter_bytes")
        return np.cumsum([np.append(0.0, self.per_layer(name)) for name in names], axis=1)

    @cached_property
    def total_time(self) -> Floats:
        return self.totals[: W + 1].sum(axis=0)

    @cached_property
    def input_bytes(self) -> Floats:
        return np.append(0.0, self.per_layer("output_bytes")[:-1])

    def per_layer(self, field: str) -> Floats:
        return self._column(self.layers, field)

    def per_rank(self, field: str) -> Floats:
        return self._column(self.hardware, field)

    def _column(self, records: Sequence[LayerCost | Hardware], field: str) -> Floats:
        if field not in self._columns:
            self._columns[field] = np.array([getattr(each, field) for each in records], float)
        return self._columns[field]

    @cached_property
    def _columns(self) -> dict[str, Floats]:
        return {}

    @cached_property
    def _switch(self) -> Ints:
        return np.array([rank - rank % each.ranks_per_switch for rank, each in enumerate(self.hardware)])

    @cached_property
    def _links(self) -> tuple[Floats, Floats]:
        """The latency and the bandwidth between each pair of ranks: the worse of the two ends' figures."""
        node = np.array(nodes_of(self.hardware))
        is_near = node[:, None] == node

        def table(figure: str, worse: np.ufunc) -> Floats:
            near, far = self.per_rank(f"link_{figure}"), self.per_rank(f"network_{figure}")
            far = np.where(np.isnan(far), near, far)
            return np.where(is_near, worse.outer(near, near), worse.outer(far, far))

        return table("latency", np.maximum), table("bandwidth", np.minimum)

    @cached_property
    def _lateness(self) -> Floats:
        return self.per_rank("jitter") * self.total_time[-1] / self.per_rank("speed").sum()

    def stages(self, partition: Partition, kinds: int, recomputed: Ints | None = None) -> tuple[Stages, Floats]:
        """The simulator's view of a partition, and what each rank holds throughout."""
        bounds, rank = np.array(partition.bounds), np.array(partition.placement)
        at_bounds = self.totals[:, bounds]
        sums = at_bounds[:, 1:] - at_bounds[:, :-1]
        here, there = rank[:-1], rank[1:]
        remote = here != there
        latency, bandwidth = self._links
        message = self.input_bytes[bounds[1:-1]] * remote

        if kinds == FUSED:
            sums[B] += sums[W]
        if kinds == FORWARD_ONLY:
            sums[SAVED] = sums[KEPT] = 0.0
        wire = message / bandwidth[here, there]
        messages, on_wire = np.zeros((2, len(rank)))
        for end in (slice(1, None), slice(-1)):
            messages[end] += remote
            on_wire[end] += wire
        duration = sums[:kinds] / self.per_rank("speed")[rank] + self.per_rank("task_overhead")[rank]
        duration[F : B + 1] += messages * self.per_rank("message_overhead")[rank]
        duration[F : B + 1] += on_wire * self.per_rank("link_load")[rank]

        stored, redo = sums[SAVED].copy(), np.full(len(rank), -1.0)
        if recomputed is not None:
            stored, time = self._recomputing(bounds[:-1], recomputed)
            time = time / self.per_rank("speed")[rank] + self.per_rank("task_overhead")[rank]
            redo = np.where(np.maximum.reduceat(recomputed, bounds[:-1]) > KEEP, time, redo)
        copy = stored / self.per_rank("host_bandwidth")[rank]

        first = np.zeros(self.ranks + 1, np.int64)
        np.cumsum(np.bincount(rank, minlength=self.ranks), out=first[1:])
        stages = Stages(
            rank=rank,
            duration=np.ascontiguousarray(duration),
            saved=sums[SAVED].copy(),
            kept=sums[KEPT].copy(),
            working=np.maximum.reduceat(self.per_layer("working_bytes"), bounds[:-1]),
            stored=stored,
            redo=redo,
            copy=copy,
            copy_load=copy * self.per_rank("host_load")[rank] + self.per_rank("message_overhead")[rank],
            message=message,
            wire=wire,
            latency=(latency[here, there] + np.maximum(self._lateness[here], self._lateness[there])) * remote,
            by_rank=rank.argsort(kind="stable"),
            first=first,
            switch=self._switch,
        )
        fixed = sum_by_rank(stages, sums[PARAMETERS]) + (self.correction or 0.0)
        for size, _, holder in self._copies(partition):
            fixed[holder] += 2 * size  # a weight and its gradient, but no optimizer state
        return stages, fixed + self.reserved_memory(partition)

    def reserved_memory(self, partition: Partition) -> Floats:
        """What each rank takes beside its tensors. It talks to its stages' neighbours, and about tied weights."""
        peers = np.zeros(self.ranks)
        if self.per_rank("connection_memory").any():
            links = [*pairwise(partition.placement), *(ends for _, *ends in self._copies(partition))]
            pairs = {frozenset(link) for link in links}
            ends = [rank for pair in pairs if len(pair) == 2 for rank in pair]
            peers += np.bincount(ends, minlength=self.ranks) if ends else 0
        return self.per_rank("context_memory") + peers * self.per_rank("connection_memory")

    def _recomputing(self, firsts: Ints, recomputed: Ints) -> tuple[Floats, Floats]:
        """What each stage stores, and the work of its R. A run of wholly recomputed layers stores only its input."""
        whole, cheap = recomputed == REDO_ALL, recomputed == REDO_CHEAP
        begins_run = whole & ~np.append(False, whole[:-1])
        begins_run[firsts] = whole[firsts]
        stored = self.per_layer("saved_bytes") - cheap * self.per_layer("cheap_bytes")
        stored = np.where(whole, begins_run * self.input_bytes, stored)
        time = whole * self.per_layer("forward") + cheap * self.per_layer("cheap_time")
        return np.add.reduceat(stored, firsts), np.add.reduceat(time, firsts)

    def reduction_time(self, partition: Partition) -> float:
        """Each copy of a tied weight sends its gradient to the owner, and gets the new weight back."""
        return sum((2 * self.transfer_time(size, *ends) for size, *ends in self._copies(partition)), 0.0)

    def transfer_time(self, size: float, *ranks: int) -> float:
        """Between these ranks, from the sender's first work to the receiver's last."""
        latency, bandwidth = (table[ranks[0], ranks[-1]] for table in self._links)
        return float(latency + size / bandwidth) + sum(self.hardware[rank].message_overhead for rank in ranks)

    def _copies(self, partition: Partition) -> list[tuple[float, int, int]]:
        """The size, the owner and the holder of every copy of a tied weight."""
        copies = []
        for tie in self.ties:
            users = (partition.placement[bisect_right(partition.bounds, layer) - 1] for layer in tie.layers)
            owner, *others = dict.fromkeys(users)
            copies += [(tie.size, owner, holder) for holder in others]
        return copies
