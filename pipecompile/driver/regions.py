"""Have the ranks compile before a step what its sizes need, so that no transfer waits for a compiler."""

from __future__ import annotations

from pipecompile.compiler.executable import Executable
from pipecompile.errors import warn
from pipecompile.launch.cluster import Cluster
from pipecompile.runtime.executor import StepSizes
from pipecompile.runtime.rank import Rank
from pipecompile.runtime.regions import MAX_KERNELS


class RegionCompiler:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._latest: tuple[int, StepSizes] | None = None
        self._has_warned = False

    def prepare(self, executable: Executable, key: int, sizes: StepSizes) -> None:
        """`key` is that under which the ranks have loaded the executable."""
        if executable.programs[0].backend == "eager" or (key, sizes) == self._latest:
            return
        batch, count = sizes["batch"], executable.plan.microbatches
        assert isinstance(batch, int)
        progress = ["unfinished"]
        while "unfinished" in progress:
            progress = self._cluster.call(
                Rank.compile_more, lambda rank: (key, sizes, executable.replicas.rows(rank, batch, count))
            )
        self._latest = key, sizes
        if "given up" in progress and not self._has_warned:
            self._has_warned = True
            warn(
                f"Inductor has compiled a part of the model {MAX_KERNELS} times, for different sizes, so further "
                "sizes run that part uncompiled. Pad batches to a few shapes."
            )
