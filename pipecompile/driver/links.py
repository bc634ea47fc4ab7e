"""Have the ranks measure their links, once for each set of machines, so that plans need not assume them.

    the plan is made                   its figures
    at a call, or under torchrun       cached, or else measured just before
    before any rank has started        cached, or else assumed

In the last case the ranks measure when they start. That serves the next plan: the script may have read or saved this
one, so it stays.
"""

from __future__ import annotations

import logging
import os
import platform
import tempfile
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import torch

from pipecompile.compiler.options import Options
from pipecompile.costs.cache import TimingCache
from pipecompile.costs.devices import NOMINAL
from pipecompile.costs.links import HOST, LINK, NETWORK, KnownLinks
from pipecompile.driver.commands import CommandQueue
from pipecompile.ir.costs import Hardware
from pipecompile.ir.plan import Plan
from pipecompile.launch.cluster import Cluster
from pipecompile.launch.torchrun import Torchrun
from pipecompile.launch.workers import Workers
from pipecompile.planner.replay import simulated, unlimited
from pipecompile.runtime.link_timing import RankTimings, time_links
from pipecompile.utils.quantities import format_seconds

logger = logging.getLogger("pipecompile")

NOTABLE_FACTOR, NOTABLE_SECONDS = 1.25, 0.02
"""Measured links that change a plan's time by both of these, either way, are worth a message."""
_SETTINGS = ("NCCL_", "GLOO_", "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "MASTER_ADDR", "GROUP_RANK")
"""The beginnings of the environment's variables that choose a message's route."""


def has_real_links(cluster: Cluster) -> bool:
    """Not a companion's view of the ranks, and not ranks that could not run."""
    return isinstance(cluster, Workers) or (isinstance(cluster, Torchrun) and cluster.refusal is None)


class LinkMeter:
    """Under torchrun every process makes the same calls, and gets the same figures."""

    def __init__(self, options: Options, cluster: Cluster, commands: CommandQueue) -> None:
        self._cluster, self._commands = cluster, commands
        self._machines = options.nodes if len(options.nodes) == options.gpus else ("",) * options.gpus
        self._depth = 1 if options.chooses_replicas else options.ranks
        """That which the pipelines are sure to have."""
        self._is_needed = options.hardware is None and options.plan is None
        self._measured: KnownLinks | None = None
        self._is_settled = False
        self.may_start_ranks = cluster.index is not None
        """Set it before a call that will run. Under torchrun the processes exist anyway."""

    def for_planning(self) -> KnownLinks:
        if not self._is_needed:
            return KnownLinks()
        return self._known(self._pairs(self._depth), may_measure=self.may_start_ranks)

    def before_running(self, plan: Plan, assumed: KnownLinks) -> None:
        """Measure what the plan has had to assume, and say so if that matters."""
        if self._is_settled or not self._is_needed:
            return
        self._is_settled = True
        if self._measured is not None or assumed.is_cached:
            return
        has_room = all(
            peak + 2 * device.connection_memory <= device.memory
            for peak, device in zip(plan.peak_memory, plan.hardware, strict=True)
        )
        pairs = self._pairs(plan.ranks) if has_room else list(range(plan.ranks - 1))
        if (known := self._known(pairs, may_measure=True)).figures:
            _tell_of_difference(plan, known.applied_to(NOMINAL[self._cluster.device.type]))

    def _known(self, pairs: Sequence[int], may_measure: bool) -> KnownLinks:
        kinds = (*sorted(set(map(self._kind, pairs))), HOST)
        if self._measured is not None or not has_real_links(self._cluster):
            return self._measured or KnownLinks(kinds)
        cache = TimingCache("\n".join(self._commands.gather(_describe(self._cluster, len(self._machines)))))
        names = [f"{kind}_bandwidth" for kind in kinds] + [f"{kind}_latency" for kind in kinds if kind != HOST]
        stored = self._commands.from_first(cache.read)
        if all(name in stored for name in names):
            return KnownLinks(kinds, {name: stored[name] for name in names}, is_cached=True)
        if not may_measure:
            return KnownLinks(kinds)

        in_two_rounds = sorted(pairs, key=lambda first: first % 2)
        figures = self._slowest(self._commands.call(time_links, lambda rank: (in_two_rounds,)))
        if not self._cluster.index:
            cache.add(figures)
        spare = Counter(rank for first in pairs if (first + 1) % self._depth == 0 for rank in (first, first + 1))
        self._measured = KnownLinks(kinds, figures, spare_connections=max(spare.values(), default=0))
        return self._measured

    def _pairs(self, depth: int) -> list[int]:
        """The first rank of each pair of neighbours to measure.

        A connection takes memory, so these are the pairs of the first pipeline, which it needs anyway, and one more of
        each kind that it lacks.
        """
        pairs = list(range(depth - 1))
        for first in range(depth - 1, len(self._machines) - 1):
            if self._kind(first) not in map(self._kind, pairs):
                pairs.append(first)
        return pairs

    def _kind(self, first: int) -> str:
        return LINK if self._machines[first] == self._machines[first + 1] else NETWORK

    def _slowest(self, timings: Sequence[RankTimings]) -> dict[str, float]:
        """The worst figures of each kind."""
        samples: list[tuple[str, float | None]] = []
        for rank, (host_bandwidth, to_next) in enumerate(timings):
            samples.append((f"{HOST}_bandwidth", host_bandwidth))
            if to_next is not None and to_next.bandwidth is not None:
                kind = self._kind(rank)
                samples += [(f"{kind}_bandwidth", to_next.bandwidth), (f"{kind}_latency", to_next.latency)]
        figures: dict[str, float] = {}
        for name, value in samples:
            if value is not None:
                worse = max if name.endswith("latency") else min
                figures[name] = worse(figures.get(name, value), value)
        return figures


def _describe(cluster: Cluster, gpus: int) -> str:
    """All that this process's figures depend on."""
    device, folder = cluster.device, ""
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else f"{cluster.threads} threads"
    if device.type == "cpu":
        with suppress(OSError):
            folder = tempfile.gettempdir()
    settings = sorted(item for item in os.environ.items() if item[0].startswith(_SETTINGS))
    return f"links of {gpus} ranks: {platform.node()} {device} {name} {folder} {torch.__version__} {settings}"


def _tell_of_difference(plan: Plan, measured: Hardware) -> None:
    """In the log and not as a warning, which a script may have made an error."""
    names = ("link_latency", "link_bandwidth", "link_load", "host_bandwidth")  # such a plan is for one machine
    figures = {name: getattr(measured, name) for name in names}
    hardware = unlimited([replace(device, **figures) for device in plan.hardware])
    planned, real = plan.iteration_time, simulated(replace(plan, hardware=hardware)).plan().iteration_time
    if max(planned, real) > NOTABLE_FACTOR * min(planned, real) and abs(real - planned) > NOTABLE_SECONDS:
        logger.warning(
            "pipecompile: the plan was made before the ranks had started, with assumed links. With the measured ones "
            "its iteration takes %s, not %s (simulated). It runs as it is; compile again for a plan that uses them.",
            format_seconds(real),
            format_seconds(planned),
        )
