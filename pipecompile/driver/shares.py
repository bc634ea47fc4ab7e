"""What each rank is given of a step: the inputs that it reads, and of those only its replica's rows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from pipecompile.capture.batch import Batch
from pipecompile.compiler.executable import Executable
from pipecompile.ir.ctx import Op
from pipecompile.ir.graph import OUTPUT_GRADIENT
from pipecompile.runtime.context import BatchRows
from pipecompile.runtime.executor import StepSizes
from pipecompile.runtime.rank import Share


def share_of(executable: Executable, program: int, batch: Batch, seeds: Mapping[str, Tensor], rank: int) -> Share:
    """`seeds` are the gradients with which the backward pass begins, as far as they are known."""
    inputs = _inputs(executable, batch, batch.tensors, batch.ragged_counts, rank)
    inputs |= gradient_shares(executable, batch, seeds, rank)
    return Share(program, inputs, step_sizes(batch), executable.rows(rank, batch))


def gradient_shares(
    executable: Executable, batch: Batch, seeds: Mapping[str, Tensor], rank: int
) -> dict[str, BatchRows]:
    trace, by_row = executable.staged.trace, {}
    for index, output in trace.output_types.items():
        name = f"{OUTPUT_GRADIENT}{index}"
        if name in seeds and name in trace.joint.split_inputs:
            by_row[name] = batch.by_row(output.shape[trace.joint.split_inputs[name]])
    return _inputs(executable, batch, seeds, by_row, rank)


def step_sizes(batch: Batch) -> StepSizes:
    sizes: dict[Any, Any] = {**batch.sizes, **batch.counts}
    return {symbol.name: size for symbol, size in sizes.items()}


def _inputs(
    executable: Executable,
    batch: Batch,
    tensors: Mapping[str, Tensor],
    by_row: Mapping[str, Sequence[int] | None],
    rank: int,
) -> dict[str, BatchRows]:
    """One that is also read on the whole batch goes whole."""
    rows, position = executable.rows(rank, batch), rank % executable.plan.ranks
    readers, axes = executable.ranks_using(Op.INPUT), executable.staged.trace.joint.split_inputs
    found = {}
    for name, tensor in tensors.items():
        if rows and position in readers.get(name, ()):
            found[name] = whole = BatchRows(tensor, axes.get(name), range(batch.rows), by_row.get(name))
            if (name, position) not in executable.prepared_inputs:
                own = range(rows[0].start, rows[-1].stop)
                found[name] = whole._replace(tensor=whole.part(own), held=own)
    return found
