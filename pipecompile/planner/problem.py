"""The performance model: from layers, hardware and a partition to the arrays that the simulator runs on."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from pipecompile.ir.costs import Hardware, LayerCost, Tie
from pipecompile.planner.simulator import B, F, Floats, Stages, W, sum_by_rank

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

    @property
    def ranks(self) -> int:
        return len(self.hardware)

    @cached_property
    def totals(self) -> Floats:
        """[F, B, W, SAVED, KEPT or PARAMETERS, i]: the sum over the layers before layer i."""
        rows = [
            (c.forward, c.backward_input, c.backward_weight, c.saved_bytes, c.kept_bytes, c.parameter_bytes)
            for c in self.layers
        ]
        return np.ascontiguousarray(np.cumsum([(0.0,) * 6, *rows], axis=0, dtype=float).T)

    @cached_property
    def total_time(self) -> Floats:
        return self.totals[: W + 1].sum(axis=0)

    @cached_property
    def output_bytes(self) -> Floats:
        return np.array([layer.output_bytes for layer in self.layers], float)

    def per_rank(self, field: str) -> Floats:
        return self._per_rank[field]

    @cached_property
    def _per_rank(self) -> dict[str, Floats]:
        names = ("link_latency", "link_bandwidth", "memory", "speed", "task_overhead", "message_overhead")
        return {name: np.array([getattr(each, name) for each in self.hardware], float) for name in names}

    def stages(self, partition: Partition, kinds: int) -> tuple[Stages, Floats]:
        """The simulator's view of a partition, and what each rank holds throughout."""
        bounds, rank = np.array(partition.bounds), np.array(partition.placement)
        at_bounds = self.totals[:, bounds]
        sums = at_bounds[:, 1:] - at_bounds[:, :-1]
        here, there = rank[:-1], rank[1:]
        remote = here != there
        latency, bandwidth = self.per_rank("link_latency"), self.per_rank("link_bandwidth")
        message = self.output_bytes[bounds[1:-1] - 1] * remote

        if kinds == FUSED:
            sums[B] += sums[W]
        if kinds == FORWARD_ONLY:
            sums[SAVED] = sums[KEPT] = 0.0
        messages = np.zeros(len(rank))
        messages[1:] += remote
        messages[:-1] += remote
        duration = sums[:kinds] / self.per_rank("speed")[rank] + self.per_rank("task_overhead")[rank]
        duration[F : B + 1] += messages * self.per_rank("message_overhead")[rank]

        first = np.zeros(self.ranks + 1, np.int64)
        np.cumsum(np.bincount(rank, minlength=self.ranks), out=first[1:])
        stages = Stages(
            rank=rank,
            duration=np.ascontiguousarray(duration),
            saved=sums[SAVED].copy(),
            kept=sums[KEPT].copy(),
            message=message,
            wire=message / np.minimum(bandwidth[here], bandwidth[there]),
            latency=np.maximum(latency[here], latency[there]) * remote,
            by_rank=rank.argsort(kind="stable"),
            first=first,
        )
        fixed = sum_by_rank(stages, sums[PARAMETERS])
        for size, _, holder in self._copies(partition):
            fixed[holder] += 2 * size  # a weight and its gradient, but no optimizer state
        return stages, fixed

    def reduction_time(self, partition: Partition) -> float:
        """Each copy of a tied weight sends its gradient to the owner, and gets the new weight back."""
        return sum((2 * self.transfer_time(size, *ends) for size, *ends in self._copies(partition)), 0.0)

    def transfer_time(self, size: float, *ranks: int) -> float:
        """Between these ranks, from the sender's first work to the receiver's last."""
        ends = [self.hardware[rank] for rank in ranks]
        delay = max(end.link_latency for end in ends) + size / min(end.link_bandwidth for end in ends)
        return delay + sum(end.message_overhead for end in ends)

    def _copies(self, partition: Partition) -> list[tuple[float, int, int]]:
        """The size, the owner and the holder of every copy of a tied weight."""
        copies = []
        for tie in self.ties:
            users = (partition.placement[bisect_right(partition.bounds, layer) - 1] for layer in tie.layers)
            owner, *others = dict.fromkeys(users)
            copies += [(tie.size, owner, holder) for holder in others]
        return copies
