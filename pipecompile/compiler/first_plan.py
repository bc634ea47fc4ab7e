"""Plan for a pipeline's first call, with a given number of replicas."""

from __future__ import annotations

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

from torch import nn

from pipecompile.capture.batch import Batch
from pipecompile.capture.conditions import Reader
from pipecompile.compiler.microbatches import share_out
from pipecompile.compiler.options import Options
from pipecompile.compiler.strategy import Strategy
from pipecompile.compiler.token_scheduling import Choice
from pipecompile.compiler.trace_cache import CachedTrace
from pipecompile.compiler.variants import choose_strategy, rough_iteration_time
from pipecompile.errors import PlanError
from pipecompile.ir.graph import Joint
from pipecompile.ir.replicas import for_replica
from pipecompile.ir.sizes import BATCH
from pipecompile.launch.cluster import Cluster
from pipecompile.planner.planning import DoesNotFitError
from pipecompile.utils.collector import without_gc

_progress = logging.getLogger("pipecompile.progress")


@dataclass(frozen=True)
class FirstCall:
    """Timings differ between processes, so under torchrun the first one plans for all."""

    model: nn.Module
    cluster: Cluster
    cached: CachedTrace
    batch: Batch
    """Bound to the trace."""
    training: bool
    read: Reader

    @without_gc()
    def strategy(self, options: Options, warn: Callable[[str], None], must_fit: bool = False) -> Strategy:
        """If the first choice does not fit in memory, slices may where whole documents do not, or the reverse.

        To count a plan's memory, this already cuts the graph and lowers the plan.
        """
        cluster = self.cluster

        def plan(choice: Choice) -> Strategy:
            _progress.info("planning")
            joint, count = self._for_one_replica(choice, options, warn)
            strategy = cluster.from_first(
                lambda: choose_strategy(joint, count, self.model, options, cluster.device, cluster.threads, must_fit)
            )
            masks = 0 if choice.graph else len(self.cached.trace.kept_masks)
            return replace(strategy, was_count_fixed=count is not None, masks=masks)

        first = self._choice(options, None)
        try:
            return plan(first)
        except DoesNotFitError:
            other = self._choice(options, not first.is_sliced)
            if other.is_sliced != first.is_sliced and options.plan is None:
                with suppress(PlanError):
                    return replace(plan(other), slices=other.is_sliced)
            raise

    @without_gc()
    def rough_times(self, options: Options) -> tuple[float, float]:
        """An iteration's time without a search; and that of the work alone, were it spread evenly over all GPUs."""
        cluster, choice = self.cluster, self._choice(options, None)
        joint, count = self._for_one_replica(choice, options, lambda message: None)
        time, work = cluster.from_first(
            lambda: rough_iteration_time(joint, count, self.model, options, cluster.device, cluster.threads)
        )
        return time, work * self._joint(choice).sizes[BATCH] / (joint.sizes[BATCH] * options.replicas)

    def _joint(self, choice: Choice) -> Joint:
        return (choice.graph.trace if choice.graph else self.cached.trace).joint

    def _choice(self, options: Options, slices: bool | None) -> Choice:
        scheduler = self.cached.scheduler_for(options, self.cluster.device)
        return scheduler.choose(self.batch, self.read, options.plan, slices)

    def _for_one_replica(
        self, choice: Choice, options: Options, warn: Callable[[str], None]
    ) -> tuple[Joint, int | None]:
        """Its graph, and its number of micro-batches if that is dictated."""
        replicas, count, _ = share_out(self.cached.trace, self.batch, self.training, choice, options, warn)
        return for_replica(self._joint(choice), replicas.working), count
