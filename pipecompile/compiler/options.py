"""The options of one pipeline."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from pipecompile.compiler.precision import Precision
from pipecompile.costs.links import KnownLinks
from pipecompile.ir.costs import Hardware, on_nodes
from pipecompile.ir.graph import CoupledLosses
from pipecompile.ir.plan import Plan
from pipecompile.ir.replicas import ring_neighbours
from pipecompile.planner.constraints import Constraints


@dataclass(frozen=True)
class Options:
    """docs/api.md describes each."""

    ranks: int
    """Of one pipeline."""
    microbatches: int | None
    schedule: str
    stages_per_rank: int | None
    memory_limit: tuple[float, ...] | None
    hardware: tuple[Hardware, ...] | None
    recompute: bool | str
    offload: bool | str
    split_at: tuple[str, ...] = ()
    split_layers: bool | str | Mapping[str, int] = "auto"
    """A mapping has the number of shards by a parameter's name."""
    costs: Mapping[Any, Any] = field(default_factory=dict)
    optimizer_bytes: float = 8
    plan: Plan | None = None
    timeout: float = 600
    autocast: torch.dtype | None = None
    batch_axes: Mapping[str, int | None] = field(default_factory=dict)
    backend: str = "eager"
    coupled_losses: CoupledLosses = "exact"
    schedule_tokens: bool = True
    precision: Precision = field(default_factory=Precision)
    replicas: int = 1
    chooses_replicas: bool = False
    """Whether the first plan decides that. Until then all ranks count as one pipeline."""
    keeps_mixed_rows: bool = False
    """Whether rows that a model mixes stay in one replica. `microbatches=1` asks for that, with `replicas="auto"`."""
    inplace: bool = False
    companions: list[nn.Module] = field(default_factory=list)
    """The other models on the same ranks. The list grows with `Pipeline.add_companion`."""
    nodes: tuple[str, ...] = ()
    """The machine of each process that runs the script."""
    links: KnownLinks = field(default_factory=KnownLinks)
    """The compiler adds them when it plans."""

    @property
    def gpus(self) -> int:
        return self.ranks * self.replicas

    @property
    def may_split(self) -> bool:
        """Whether a batch may become several micro-batches."""
        return self.chooses_replicas or (self.microbatches, self.replicas) != (1, 1)

    @property
    def are_ranks_alike(self) -> bool:
        return all(len(set(by_rank or ())) <= 1 for by_rank in (self.hardware, self.memory_limit))

    def with_replicas(self, replicas: int) -> Options:
        """The same GPUs, which must be alike, in so many pipelines."""
        ranks = self.gpus // replicas
        hardware = self.hardware and self.hardware[:1] * ranks
        limits = self.memory_limit and self.memory_limit[:1] * ranks
        return replace(
            self, ranks=ranks, replicas=replicas, chooses_replicas=False, hardware=hardware, memory_limit=limits
        )

    @property
    def constraints(self) -> Constraints:
        return Constraints(self.schedule, self.stages_per_rank, (), self.recompute, self.offload)

    def imitates_gpu(self, device: torch.device) -> bool:
        """Whether a trace on this device stands for one on a GPU."""
        hardware = self.hardware or (self.plan.hardware if self.plan else ())
        return device.type == "cpu" and any(rank.is_gpu for rank in hardware)

    def companion_bytes(self, model: nn.Module) -> float:
        """Per element of the model's parameters, since the companions' are taken to lie beside those."""
        size = sum(parameter.nbytes for companion in self.companions for parameter in companion.parameters())
        return size and size / max(sum(parameter.numel() for parameter in model.parameters()), 1)

    def limited(self, hardware: Sequence[Hardware]) -> tuple[Hardware, ...]:
        """The hardware with `memory_limit`, if there is one, as its memory; and with the job's machines and links."""
        if self.links.figures:
            hardware = [self.links.applied_to(device) for device in hardware]
        if len(set(self.nodes)) > 1:
            hardware = on_nodes(hardware, self.nodes)
        limits = self.memory_limit or (None,) * self.ranks
        return tuple(self._with_limit(device, limit) for device, limit in zip(hardware, limits, strict=True))

    def _with_limit(self, device: Hardware, limit: float | None) -> Hardware:
        """A limit that leaves the device room for its context and all its connections is for the tensors alone."""
        device = replace(device, context_memory=device.reserved(ring_neighbours(self.replicas)))
        if limit is None:
            return device
        if limit + device.reserved(self.ranks - 1) <= device.memory:
            return replace(device, memory=limit, context_memory=0, connection_memory=0)
        return replace(device, memory=limit)


def replica_counts(gpus: int) -> list[int]:
    """Those that so many GPUs allow, from the shallowest pipeline to the deepest."""
    return [count for count in range(gpus, 0, -1) if gpus % count == 0]
