"""Take a step through its two pauses, around the part of the loss that needs the whole batch.

    Rank.run      every micro-batch's forward pass     gives what the coupled part reads
    Rank.resume   the coupled part, on the last rank   gives its gradients
    Rank.resume   every micro-batch's backward pass    gives the step's outputs

The values are small, as a rule one vector for each sample. Passing them through the driver joins the replicas' too, and
needs no connection between ranks that are not neighbours.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from torch import Tensor

from pipecompile.capture.batch import Batch
from pipecompile.compiler.executable import Executable
from pipecompile.driver import agreement
from pipecompile.driver.outputs import merged_values
from pipecompile.driver.shares import step_sizes
from pipecompile.ir.ctx import Op
from pipecompile.ir.graph import Coupled, Exchanged
from pipecompile.ir.sizes import concrete, size_symbol
from pipecompile.launch.cluster import Cluster
from pipecompile.runtime.context import Handed
from pipecompile.runtime.executor import sizes_for
from pipecompile.runtime.rank import Rank, StepOutputs
from pipecompile.runtime.reduction import GroupTransfer


class CoupledStep:
    def __init__(self, cluster: Cluster, executable: Executable, batch: Batch, step: int) -> None:
        coupled = executable.staged.trace.joint.coupled
        assert coupled is not None
        self._coupled: Coupled = coupled
        self._cluster, self._executable, self._batch, self._step = cluster, executable, batch, step
        self._sizes = step_sizes(batch)

    def gather(self, after_forward: Sequence[StepOutputs]) -> list[StepOutputs]:
        """Run the coupled part, as far as the next pause."""
        return self._resume(self._gathered(after_forward))

    def scatter(
        self, after_coupled: Sequence[StepOutputs], reduction: Mapping[int, GroupTransfer]
    ) -> list[StepOutputs]:
        """Run the backward pass, and with it the replicas' collectives, which go by the place in a pipeline."""
        handed, depth = self._scattered(after_coupled), self._executable.plan.ranks
        return self._cluster.call(
            Rank.resume,
            lambda rank: (self._step, handed(rank), None, None, reduction.get(rank % depth)),
            lambda: agreement.of_reduction(reduction),
        )

    def rehearse(self, after_forward: Sequence[StepOutputs]) -> Callable[[int], Handed]:
        """Run the coupled part. Returns all that each rank is handed, for a run without pauses."""
        gathered = self._gathered(after_forward)
        scattered = self._scattered(self._resume(gathered))
        return lambda rank: {**gathered(rank), **scattered(rank)}

    def _resume(self, handed: Callable[[int], Handed]) -> list[StepOutputs]:
        return self._cluster.call(Rank.resume, lambda rank: (self._step, handed(rank)))

    def _gathered(self, after_forward: Sequence[StepOutputs]) -> Callable[[int], Handed]:
        merges = {name: value.merge for name, value in self._coupled.gathered.items()}
        replies = [outcome.exchanged for outcome in after_forward]
        values = merged_values(replies, merges, self._batch, self._executable.plan.ranks)
        return lambda rank: {(Op.GATHERED.value, name): {0: values[name]} for name in self._read_by(rank, Op.GATHERED)}

    def _scattered(self, after_coupled: Sequence[StepOutputs]) -> Callable[[int], Handed]:
        results, scattered = after_coupled[self._executable.plan.placement[-1]].exchanged, self._coupled.scattered
        return lambda rank: {
            (Op.SCATTERED.value, name): self._parts(results[name][0], scattered[name], self._rows(rank))
            for name in self._read_by(rank, Op.SCATTERED)
        }

    def _rows(self, rank: int) -> Sequence[range]:
        return self._executable.rows(rank, self._batch)

    def _read_by(self, rank: int, op: Op) -> list[str]:
        readers, position = self._executable.ranks_using(op), rank % self._executable.plan.ranks
        return [name for name in readers if position in readers[name]] if self._rows(rank) else []

    def _parts(self, value: Tensor, exchanged: Exchanged, microbatches: Sequence[range]) -> Mapping[int, Tensor]:
        """By each micro-batch's first row."""
        merge = exchanged.merge
        if merge.how != "concatenate":
            return {rows.start: value for rows in microbatches}
        groups = concrete(merge.groups, self._batch.sizes)

        def length(rows: range) -> int:
            sizes = {size_symbol(name): size for name, size in sizes_for(rows, self._sizes).items()}
            return concrete(exchanged.type.shape[merge.axis], sizes) // groups

        grouped = value.unflatten(merge.axis, (groups, value.shape[merge.axis] // groups))
        parts = {
            rows.start: grouped.narrow(merge.axis + 1, length(range(rows.start)), length(rows)) for rows in microbatches
        }
        return {start: part.flatten(merge.axis, merge.axis + 1) for start, part in parts.items()}
