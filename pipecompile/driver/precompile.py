"""Have the ranks compile before a step what its sizes need, so that no transfer waits for a compiler."""

from __future__ import annotations

from pipecompile.capture.batch import Batch
from pipecompile.compiler.executable import Executable
from pipecompile.driver.shares import step_sizes
from pipecompile.errors import warn
from pipecompile.launch.cluster import Cluster
from pipecompile.runtime.executor import StepSizes
from pipecompile.runtime.rank import Rank


class Precompiler:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._latest: tuple[int, StepSizes] | None = None
        self._warned: set[str] = set()

    def prepare(self, executable: Executable, key: int, batch: Batch) -> None:
        """`key` is that under which the ranks have loaded the executable."""
        if not any(program.blocks for program in executable.programs):
            return
        if (key, sizes := step_sizes(batch)) == self._latest:
            return
        while True:
            reports = self._cluster.call(Rank.compile_more, lambda rank: (key, sizes, executable.rows(rank, batch)))
            if all(report.is_finished for report in reports):
                break
        self._latest = key, sizes
        for message in sorted({message for report in reports for message in report.warnings} - self._warned):
            self._warned.add(message)
            warn(message)
