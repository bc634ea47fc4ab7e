"""The performance model: from layers, hardware and a partition to the arrays that the simulator runs on."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple, TypeVar

import numpy as np

from pipecompile.ir.costs import Hardware, LayerCost, Tie, nodes_of
from pipecompile.ir.plan import KEEP, RECOMPUTE_ALL, RECOMPUTE_CHEAP, Plan
from pipecompile.planner.simulator import B, F, Floats, Ints, Stages, W, sum_by_rank

FORWARD_ONLY, FUSED, SPLIT = 1, 2, 3
"""How many kinds of task a plan has: F; F and BW; or F, B and W."""
KIND_NAMES = {FORWARD_ONLY: ("F",), FUSED: ("F", "BW"), SPLIT: ("F", "B", "W")}
SAVED, KEPT, PARAMETERS = 3, 4, 5
"""The rows of `Problem.totals` after F, B and W."""
REMEMBERED_PARTITIONS = 64
"""The search simulates one partition under many orders, so the latest ones' arrays are kept."""

_Index = TypeVar("_Index", int, Ints)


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


class MessageCosts(NamedTuple):
    """Of one message across a cut. Within a rank it costs nothing."""

    work: Floats
    """How long it keeps the rank from computing."""
    wire: Floats
    """How long it occupies the link."""
    latency: Floats

    @property
    def delay(self) -> Floats:
        return self.wire + self.latency


class _Placed(NamedTuple):
    """What follows from a partition, whatever the order of its tasks."""

    stages: Stages
    fixed: Floats
    reduction_time: float


@dataclass(frozen=True)
class Problem:
    """All that the planner is told about a model and a machine."""

    layers: tuple[LayerCost, ...]
    hardware: tuple[Hardware, ...]
    """Per rank. Its `memory` is the rank's limit."""
    microbatches: int
    ties: tuple[Tie, ...] = ()
    correction: tuple[float, ...] = ()
    """As in `Plan`."""
    barrier: bool = False
    """Whether every F must end before any B starts, because the loss needs all micro-batches at once."""
    reverses_backward: bool = False
    """Whether the backward tasks take the last micro-batch first, because rows are sliced. It needs the barrier."""
    is_barrier_for_outputs: bool = False
    """Whether the script asks for the barrier, by reading outputs before backward(). Only errors tell that apart."""
    replicas: int = 1
    """As in `Plan`."""

    @classmethod
    def of(cls, plan: Plan) -> Problem:
        """The one that a plan solves, but without any barrier."""
        return cls(plan.layers, plan.hardware, plan.microbatches, plan.ties, plan.correction, replicas=plan.replicas)

    def __post_init__(self) -> None:
        assert self.barrier or not self.reverses_backward

    @property
    def ranks(self) -> int:
        return len(self.hardware)

    def turn(self, kind: str, microbatch: _Index) -> _Index:
        """The simulator's index for a task or host step of this micro-batch; and, from that index, the micro-batch.

        All but F go by their micro-batch's place in the backward pass. Behind a barrier no B depends on its own F
        more than on any other, so the simulator need not know that the pass is reversed.
        """
        return self.microbatches - 1 - microbatch if self.reverses_backward and kind != "F" else microbatch

    @cached_property
    def totals(self) -> Floats:
        """[F, B, W, SAVED, KEPT or PARAMETERS, i]: the sum over the layers before layer i."""
        names = ("forward", "backward_input", "backward_weight", "saved_bytes", "kept_bytes")
        rows = [*map(self.per_layer, names), self.held_bytes]
        return np.cumsum([np.append(0.0, row) for row in rows], axis=1)

    @cached_property
    def held_bytes(self) -> Floats:
        """What one replica holds of each layer throughout."""
        return self.per_layer("parameter_bytes") - self.per_layer("state_bytes") * (1 - 1 / self.replicas)

    @cached_property
    def total_time(self) -> Floats:
        """[i]: the time of F, B and W of the layers before layer i."""
        return self.totals[: W + 1].sum(axis=0)

    @cached_property
    def cut_bytes(self) -> Floats:
        """[i]: what crosses a cut before layer i. Nothing crosses the model's two ends."""
        return np.concatenate([[0.0], self.per_layer("output_bytes")[:-1], [0.0]])

    @cached_property
    def input_bytes(self) -> Floats:
        return self.cut_bytes[:-1]

    def per_layer(self, field: str) -> Floats:
        return self._column(self.layers, field)

    def per_rank(self, field: str) -> Floats:
        return self._column(self.hardware, field)

    def _column(self, records: Sequence[LayerCost | Hardware], field: str) -> Floats:
        if field not in self._columns:
            self._columns[field] = np.array([getattr(record, field) for record in records], float)
        return self._columns[field]

    @cached_property
    def _columns(self) -> dict[str, Floats]:
        return {}

    @cached_property
    def _switch(self) -> Ints:
        return np.array([rank - rank % device.ranks_per_switch for rank, device in enumerate(self.hardware)])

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
    def _delays(self) -> Floats:
        """The time by which a message between each pair of ranks is planned to be late: latency and jitter."""
        jitter = self.per_rank("jitter") * self.total_time[-1] / self.per_rank("speed").sum()
        return self._links[0] + np.maximum.outer(jitter, jitter)

    @cached_property
    def _remembered(self) -> dict[tuple[Partition, int], _Placed]:
        return {}

    def message_costs(self, cuts: Ints, rank: Ints | int, peer: Ints | int) -> MessageCosts:
        """For the rank at one side of each cut. The simulator, and all that choose cuts, price messages by this."""
        is_remote = np.not_equal(rank, peer)
        wire = self.cut_bytes[cuts] * is_remote / self._links[1][rank, peer]
        work = is_remote * self.per_rank("message_overhead")[rank] + wire * self.per_rank("link_load")[rank]
        return MessageCosts(work, wire, self._delays[rank, peer] * is_remote)

    def stage_time(self, starts: Ints, stops: Ints, rank: Ints | int, before: Ints | int, after: Ints | int) -> Floats:
        """The sum of the simulator's F, B and W, for stages of these layers whose neighbours are on these ranks."""
        layers = (self.total_time[stops] - self.total_time[starts]) / self.per_rank("speed")[rank]
        messages = self.message_costs(starts, rank, before).work + self.message_costs(stops, rank, after).work
        return layers + 2 * messages + SPLIT * self.per_rank("task_overhead")[rank]

    def least_time(self, partition: Partition, kinds: int) -> float:
        """No order is faster: each rank waits for its first F, and then does all its work."""
        stages, _ = self.stages(partition, kinds)
        arrival = np.append(0.0, (stages.duration[F, :-1] + stages.wire + stages.latency).cumsum())
        work = self.microbatches * sum_by_rank(stages, stages.duration.sum(axis=0))
        return float((arrival[stages.by_rank[stages.first[:-1]]] + work).max())

    def stages(self, partition: Partition, kinds: int, recomputed: Ints | None = None) -> tuple[Stages, Floats]:
        """The simulator's view of a partition, and what each rank holds throughout. Callers must not write to them."""
        stages, fixed, _ = self._placed(partition, kinds)
        if recomputed is not None:
            stages = self._with_recomputation(stages, np.array(partition.bounds[:-1]), recomputed)
        return stages, fixed

    def budget(self, partition: Partition, in_flight: int) -> Floats:
        """Per rank, the activations of so many micro-batches. With a barrier, no order can do with less than all."""
        stages, _ = self.stages(partition, SPLIT)
        if self.barrier:
            return self.microbatches * sum_by_rank(stages, np.maximum(stages.saved, stages.kept))
        return in_flight * sum_by_rank(stages, stages.saved)

    def reduction_time(self, partition: Partition, kinds: int) -> float:
        """What tied weights add to an update: each copy sends its gradient to the owner, and gets the weight back."""
        return self._placed(partition, kinds).reduction_time

    def _placed(self, partition: Partition, kinds: int) -> _Placed:
        placed = self._remembered.get((partition, kinds))
        if placed is None:
            if len(self._remembered) == REMEMBERED_PARTITIONS:
                self._remembered.clear()
            placed = self._remembered[partition, kinds] = self._place(partition, kinds)
        return placed

    def _place(self, partition: Partition, kinds: int) -> _Placed:
        bounds, rank = np.array(partition.bounds), np.array(partition.placement)
        at_bounds = self.totals.take(bounds, axis=1)
        sums = at_bounds[:, 1:] - at_bounds[:, :-1]
        if kinds == FUSED:
            sums[B] += sums[W]
        if kinds == FORWARD_ONLY:
            sums[SAVED] = sums[KEPT] = 0.0

        cuts, here, there = bounds[1:-1], rank[:-1], rank[1:]
        earlier, later = self.message_costs(cuts, here, there), self.message_costs(cuts, there, here)

        # F and B each handle one message at either end of their stage.
        duration = sums[:kinds] / self.per_rank("speed")[rank] + self.per_rank("task_overhead")[rank]
        duration[F : B + 1, :-1] += earlier.work
        duration[F : B + 1, 1:] += later.work

        copy, copy_load = self._copy_times(sums[SAVED], rank)
        first = np.zeros(self.ranks + 1, np.int64)
        np.bincount(rank, minlength=self.ranks).cumsum(out=first[1:])
        stages = Stages(
            rank=rank,
            duration=duration,
            saved=sums[SAVED],
            kept=sums[KEPT],
            working=np.maximum.reduceat(self.per_layer("working_bytes"), bounds[:-1]),
            stored=sums[SAVED],
            recompute=np.full(len(rank), -1.0),
            copy=copy,
            copy_load=copy_load,
            message=self.cut_bytes[cuts] * (here != there),
            wire=earlier.wire,
            latency=earlier.latency,
            by_rank=rank.argsort(kind="stable"),
            first=first,
            switch=self._switch,
            barrier=self.barrier,
        )
        fixed = sum_by_rank(stages, sums[PARAMETERS]) + (self.correction or 0.0)
        copies, reduction_time = self._tied_copies(partition), 0.0
        for size, owner, holder in copies:
            fixed[holder] += 2 * size  # a weight and its gradient, but no optimizer state
            reduction_time += 2 * self.transfer_time(size, owner, holder)
        return _Placed(stages, fixed + self._reserved_memory(partition, copies), reduction_time)

    def _with_recomputation(self, stages: Stages, first_layers: Ints, recomputed: Ints) -> Stages:
        """A run of wholly recomputed layers within a stage stores only its input."""
        is_whole, is_cheap = recomputed == RECOMPUTE_ALL, recomputed == RECOMPUTE_CHEAP
        begins_run = is_whole & ~np.append(False, is_whole[:-1])
        begins_run[first_layers] = is_whole[first_layers]
        by_layer = self.per_layer("saved_bytes") - is_cheap * self.per_layer("cheap_bytes")
        by_layer = np.where(is_whole, begins_run * self.input_bytes, by_layer)
        stored = np.add.reduceat(by_layer, first_layers)

        work = is_whole * self.per_layer("forward") + is_cheap * self.per_layer("cheap_time")
        time = np.add.reduceat(work, first_layers) / self.per_rank("speed")[stages.rank]
        time += self.per_rank("task_overhead")[stages.rank]
        recompute = np.where(np.maximum.reduceat(recomputed, first_layers) > KEEP, time, -1.0)
        copy, copy_load = self._copy_times(stored, stages.rank)
        return stages._replace(stored=stored, recompute=recompute, copy=copy, copy_load=copy_load)

    def _copy_times(self, stored: Floats, rank: Ints) -> tuple[Floats, Floats]:
        """`Stages.copy` and `Stages.copy_load`."""
        copy = stored / self.per_rank("host_bandwidth")[rank]
        return copy, copy * self.per_rank("host_load")[rank] + self.per_rank("message_overhead")[rank]

    def reserved_memory(self, partition: Partition) -> Floats:
        """What each rank takes beside its tensors. It talks to its stages' neighbours, and about tied weights."""
        return self._reserved_memory(partition, self._tied_copies(partition))

    def _reserved_memory(self, partition: Partition, tied_copies: list[tuple[float, int, int]]) -> Floats:
        links = set(pairwise(partition.placement))
        links.update((owner, holder) for _, owner, holder in tied_copies)
        peers: list[set[int]] = [set() for _ in self.hardware]
        for one, other in links:
            if one != other:
                peers[one].add(other)
                peers[other].add(one)
        return np.array(list(map(Hardware.reserved, self.hardware, map(len, peers))), float)

    def transfer_time(self, size: float, sender: int, receiver: int) -> float:
        """From the sender's first work on a message to the receiver's last."""
        latency, bandwidth = self._links
        overhead = self.hardware[sender].message_overhead + self.hardware[receiver].message_overhead
        return float(latency[sender, receiver] + size / bandwidth[sender, receiver]) + overhead

    def _tied_copies(self, partition: Partition) -> list[tuple[float, int, int]]:
        """The size, the owner and the holder of every copy of a tied weight."""
        bounds, placement = partition
        copies = []
        for tie in self.ties:
            users: list[int] = []
            for layer in tie.layers:
                rank = placement[bisect_right(bounds, layer) - 1]
                if rank not in users:
                    users.append(rank)
            for holder in users[1:]:
                copies.append((tie.size, users[0], holder))
        return copies
