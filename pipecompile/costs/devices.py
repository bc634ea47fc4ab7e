"""Round figures for each kind of device. Timing corrects the rates; the links are assumed."""

from __future__ import annotations

from dataclasses import dataclass

from pipecompile.ir.plan import Hardware


@dataclass(frozen=True)
class Nominal:
    flops_per_second: float
    bytes_per_second: float
    seconds_per_operator: float
    link: Hardware


NOMINAL = {
    "cpu": Nominal(5e10, 1e10, 5e-6, Hardware(link_latency=1e-4, link_bandwidth=2e9)),
    "cuda": Nominal(5e13, 1e12, 1e-5, Hardware(link_latency=2e-5, link_bandwidth=2e10)),
}
