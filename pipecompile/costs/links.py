"""What is known of this job's links, and the figures that a plan takes from it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from pipecompile.costs.devices import NOMINAL
from pipecompile.ir.costs import Hardware

LINK, NETWORK, HOST = "link", "network", "host"
"""Between ranks of a machine, between machines, and to the host. They begin the names of `Hardware`'s fields."""


@dataclass(frozen=True)
class KnownLinks:
    kinds: tuple[str, ...] = ()
    """Those that the job has. Empty if its hardware or its plan was given."""
    figures: Mapping[str, float] = field(default_factory=dict)
    """By the names of `Hardware`'s fields. What is not here is assumed."""
    is_cached: bool = False
    spare_connections: int = 0
    """The most that any rank has opened only to measure. NCCL keeps their memory."""

    def source(self, kind: str) -> str:
        if f"{kind}_bandwidth" not in self.figures:
            return "assumed"
        return "cached" if self.is_cached else "measured"

    def applied_to(self, hardware: Hardware) -> Hardware:
        figures: dict[str, Any] = dict(self.figures)
        if hardware.link_load:  # CPU ranks, whose own cores move the messages
            cpu = NOMINAL["cpu"]
            for name in figures.keys() & {"link_latency", "network_latency"}:
                figures[name] = max(figures[name], cpu.link_latency)  # unlike idle ranks, busy ones wait for a core
            slowest = min(figures.get(f"{kind}_bandwidth", cpu.link_bandwidth) for kind in (LINK, NETWORK))
            figures["link_load"] = min(slowest / cpu.link_bandwidth, 1)  # on a slow link the cores mostly wait
        return replace(hardware, **figures, context_memory=hardware.reserved(self.spare_connections))
