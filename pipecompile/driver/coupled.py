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
from pipecompile.driver.outputs import merged_values
from pipecompile.ir.ctx import Op
from pipecompile.ir.graph import Coupled, Exchanged
from pipecompile.ir.sizes import concrete, size_symbol
from pipecompile.launch.cluster import Cluster
from pipecompile.runtime.context import Handed
from pipecompile.runtime.executor import StepSizes, sizes_for
from pipecompile.runtime.rank import Rank, StepOutputs


class CoupledStep:
    def __init__(self, cluster: Cluster, executable: Executable, batch: Batch, sizes: StepSizes) -> None:
        coupled = executable.staged.trace.joint.coupled
        assert coupled is not None
        self._coupled: Coupled = coupled
        self._cluster, self._executable, self._batch, self._sizes = cluster, executable, batch, sizes

    def finish(self, after_forward: Sequence[StepOutputs]) -> list[StepOutputs]:
        handed = self.exchange(after_forward)
        return self._cluster.call(Rank.resume, lambda rank: (handed(rank, Op.SCATTERED),))

    def exchange(self, after_forward: Sequence[StepOutputs]) -> Callable[[int, Op], Handed]:
        """Run the coupled part. Returns a function that says what a rank reads as GATHERED or as SCATTERED."""
        plan = self._executable.plan
        merges = {name: value.merge for name, value in self._coupled.gathered.items()}
        values = merged_values([outcome.exchanged for outcome in after_forward], merges, self._batch, plan.ranks)

        def handed(rank: int, op: Op) -> Handed:
            rows = self._executable.replicas.rows(rank, self._batch.rows, plan.microbatches)
            readers = self._executable.ranks_using(op)
            names = [name for name in readers if rows and rank % plan.ranks in readers[name]]
            if op is Op.GATHERED:
                return {(op.value, name): {0: values[name]} for name in names}
            return {
                (op.value, name): self._parts(results[name][0], self._coupled.scattered[name], rows) for name in names
            }

        outcomes = self._cluster.call(Rank.resume, lambda rank: (handed(rank, Op.GATHERED),))
        results = outcomes[plan.placement[-1]].exchanged
        return handed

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
