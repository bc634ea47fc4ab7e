"""Decide how far a batch may be split into micro-batches, and say so where that changes the result or the speed."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from pipecompile.capture.batch import Batch
from pipecompile.capture.conditions import Reader
from pipecompile.capture.trace import Trace
from pipecompile.compiler.options import Options
from pipecompile.compiler.strategy import Strategy, usual_microbatches
from pipecompile.compiler.token_scheduling import Choice
from pipecompile.compiler.tracing import LAYERS_SHARE
from pipecompile.errors import PlanError
from pipecompile.ir.graph import Joint
from pipecompile.ir.replicas import Replicas, split_rows
from pipecompile.ir.sizes import BATCH
from pipecompile.ir.tokens import PADDED_ROWS
from pipecompile.planner.planning import even_count
from pipecompile.utils.quantities import format_bytes

ROWS_FOR_STATISTICS = 8
"""By default batch norm gets at least this many rows in each micro-batch."""
_EFFECTS = {
    "statistics": "each micro-batch is normalized by its own statistics, as in GPipe",
    "module": "it sees one micro-batch at a time",
}
_OTHER_WAYS = {
    **{scope: f"; with a larger count {effect}" for scope, effect in _EFFECTS.items()},
    "step": '; with coupled_losses="per_microbatch" rows mix only within a micro-batch',
}
MUCH_TO_GATHER = 256 * 2**20
"""Bytes. They pass through the driver twice, and their gradients too."""


def share_out(
    trace: Trace, batch: Batch, training: bool, choice: Choice, options: Options, warn: Callable[[str], None]
) -> tuple[Replicas, int | None, int]:
    """The replicas that get work; each one's number of micro-batches, if the user or the model dictates it; and the
    most that it can have."""
    if choice.graph is None:
        total = fixed_microbatches(trace, batch, training, options, warn)
        working = min(options.replicas, total or batch.rows)
        count, most = total and total // working, batch.rows // working
    else:
        working, most = choice.working, choice.most_microbatches
        count = options.microbatches and min(options.microbatches, most)
    return Replicas(depth=options.ranks, count=options.replicas, working=working), count, most


def fixed_microbatches(
    trace: Trace, batch: Batch, training: bool, options: Options, warn: Callable[[str], None]
) -> int | None:
    """The count in all replicas that the user or the model dictates, if either does. It never depends on a timing."""
    joint, rows, replicas = trace.joint, batch.rows, options.replicas
    unsplit = "microbatches=1 and replicas=1" if replicas > 1 else "microbatches=1"

    def shared_out(count: int) -> int:
        return count if count < replicas else count - count % replicas

    asked = options.microbatches and shared_out(min(options.microbatches * replicas, rows))
    is_split = (asked or min(rows, replicas * usual_microbatches(rows, options.ranks))) > 1
    if is_split and not trace.selects_too_few:
        for cost in _costs_of_coupling(joint, training, unsplit):
            warn(cost)
    reason = joint.unsplittable or (joint.cross_sample and joint.cross_sample.reason)
    if reason is None:
        return asked
    if not is_split or not training or trace.selects_too_few:
        return 1

    count, cross_sample = 1 if options.keeps_mixed_rows else asked or 1, joint.cross_sample
    if cross_sample is None and count > 1:
        raise PlanError(
            f"the batch cannot run as {count} micro-batches: {reason}. "
            f"Pass {unsplit}, or call step() on each part of the batch if you want the rows to interact only "
            "within a part. If an input's rows were guessed wrongly, give batch_axes."
        )
    if not asked and cross_sample is not None and cross_sample.scope == "statistics":
        count = shared_out(even_count(rows, max(1, min(2 * options.gpus, rows // ROWS_FOR_STATISTICS))))
    if count == 1 or cross_sample is None or cross_sample.scope == "step":
        other = _OTHER_WAYS[cross_sample.scope] if cross_sample and options.coupled_losses == "exact" else ""
        warn(
            f"{reason}, so the batch runs as one micro-batch: exact, but the ranks take turns. Pass {unsplit} to "
            f"accept that{other}."
        )
        return 1
    if (count := shared_out(min(count, rows // cross_sample.least_rows))) > 1:
        warn(f"{reason}, so {_EFFECTS[cross_sample.scope]}. For the whole batch's gradients pass {unsplit}.")
    return max(count, 1)


def _costs_of_coupling(joint: Joint, training: bool, unsplit: str) -> Iterator[str]:
    """Where a coupled loss is slow, or is not what `coupled_losses` asks for."""
    if joint.local_terms and joint.coupled_weights > LAYERS_SHARE * joint.weights:
        yield (
            f"{joint.local_terms}, and that term holds layers of the model. So all of the loss that follows from them "
            'is computed within each micro-batch. For eager\'s gradients leave coupled_losses="per_microbatch" out.'
        )
    if joint.coupled is None or not training:
        return
    reason = joint.coupled.reason
    if joint.coupled_losses == "per_microbatch":
        yield (
            f"{reason}, in a term that picks rows by their place in the batch, or cannot be parted from the others, "
            "from a buffer or from inputs that compare rows. So the loss is exact."
        )
    gathered = sum(value.type.nbytes(joint.sizes) for value in joint.coupled.gathered.values())
    if 2 * joint.coupled_weights > joint.weights:
        yield (
            f"{reason}, so most of the model runs on the whole batch, on one rank: exact, but slow. With {unsplit} the "
            "ranks share that part too."
        )
    elif gathered > MUCH_TO_GATHER:
        yield (
            f"{reason}, so each step gathers {format_bytes(gathered)} on one rank: exact, but slow. Reduce the values "
            "within each row before they meet those of other rows."
        )


def planned_microbatches(strategy: Strategy, rows: int, ranks: int) -> int:
    """The plan's count; or the usual one, if the planned batch allowed no more than the plan has."""
    count = strategy.plan.microbatches
    had_too_few_rows = count == strategy.sizes.get(PADDED_ROWS, strategy.sizes[BATCH]) and rows > count
    if strategy.was_count_fixed or had_too_few_rows:
        count = max(count, usual_microbatches(rows, ranks))
    return min(count, rows)


def check_local_terms(trace: Trace, batch: Batch, count: int, read: Reader) -> None:
    """The trace has followed Python's decisions for the whole batch. A local term needs the same for each part."""
    for rows in split_rows(batch.rows, count) if trace.joint.local_terms and count > 1 else ():
        if obstacle := trace.mismatch_of_part(batch.part(rows), read):
            raise PlanError(
                f"{trace.joint.local_terms}, and that term cannot be computed within each of {count} micro-batches: "
                f'{obstacle}. Leave coupled_losses="per_microbatch" out, or pass another count as microbatches.'
            )
