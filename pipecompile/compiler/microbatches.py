"""Decide how far a batch may be split into micro-batches, and say so where that changes the result or the speed."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable
from functools import cache

from pipecompile.capture.batch import Batch
from pipecompile.capture.conditions import Reader
from pipecompile.capture.trace import Trace
from pipecompile.compiler.options import Options
from pipecompile.compiler.strategy import Strategy, usual_microbatches
from pipecompile.errors import PlanError
from pipecompile.ir.graph import CrossSample
from pipecompile.ir.replicas import split_rows
from pipecompile.ir.sizes import BATCH
from pipecompile.planner.planning import even_count

ROWS_FOR_STATISTICS = 8
"""By default batch norm gets at least this many rows in each micro-batch."""
_EFFECTS = {
    "statistics": "each micro-batch is normalized by its own statistics, as in GPipe",
    "module": "it sees one micro-batch at a time",
    "step": "the step is an eager loop over the micro-batches, with each loss weighted by its share of the rows",
}


def fixed_microbatches(
    trace: Trace, batch: Batch, training: bool, options: Options, read: Reader, warn: Callable[[str], None]
) -> int | None:
    """The count in all replicas that the user or the model dictates, if either does. It never depends on a timing."""
    joint, rows, replicas = trace.joint, batch.rows, options.replicas
    unsplit = "microbatches=1 and replicas=1" if replicas > 1 else "microbatches=1"

    def shared_out(count: int) -> int:
        return count if count < replicas else count - count % replicas

    asked = options.microbatches and shared_out(min(options.microbatches * replicas, rows))
    is_split = (asked or min(rows, replicas * usual_microbatches(rows, options.ranks))) > 1
    reason = joint.unsplittable or (joint.cross_sample and joint.cross_sample.reason)
    if reason is None:
        if training and joint.eager and is_split:
            _note_trust(next(iter(joint.eager.values())).module, unsplit)
        return asked
    if not is_split or not training or trace.selects_too_few:
        return 1

    count = asked or 1
    if not asked and joint.cross_sample is not None and joint.cross_sample.scope == "statistics":
        count = shared_out(even_count(rows, max(1, min(2 * options.gpus, rows // ROWS_FOR_STATISTICS))))
    if count == 1:
        other = f"; with a larger count {_EFFECTS[joint.cross_sample.scope]}" if joint.cross_sample else ""
        warn(
            f"{reason}, so the batch runs as one micro-batch: exact, but the ranks take turns. Pass {unsplit} to "
            f"accept that{other}."
        )
        return 1
    if joint.cross_sample is None or (obstacle := _obstacle(trace, joint.cross_sample, batch, count, read)):
        reasons = f"{reason}, and {obstacle}" if joint.cross_sample else reason
        raise PlanError(
            f"the batch cannot run as {count} micro-batches: {reasons}. "
            f"Pass {unsplit}, or call step() on each part of the batch if you want the rows to interact only "
            "within a part. If an input's rows were guessed wrongly, give batch_axes."
        )
    if (count := shared_out(min(count, rows // joint.cross_sample.least_rows))) > 1:
        warn(f"{reason}, so {_EFFECTS[joint.cross_sample.scope]}. For the whole batch's gradients pass {unsplit}.")
    return max(count, 1)


def planned_microbatches(strategy: Strategy, rows: int, ranks: int) -> int:
    """The plan's count; or the usual one, if the planned batch allowed no more than the plan has."""
    count = strategy.plan.microbatches
    had_too_few_rows = count == strategy.sizes[BATCH] and rows > count
    if strategy.was_count_fixed or had_too_few_rows:
        count = max(count, usual_microbatches(rows, ranks))
    return min(count, rows)


@cache
def _note_trust(module: str, unsplit: str) -> None:
    if os.environ.get("RANK", "0") == "0":
        logging.getLogger("pipecompile").warning(
            "pipecompile: %s runs eagerly, on one micro-batch at a time. A probe found that it keeps the rows apart; "
            "if it ever mixes them, pass %s.",
            module,
            unsplit,
        )


def _obstacle(trace: Trace, cross_sample: CrossSample, batch: Batch, count: int, read: Reader) -> str | None:
    """The trace has followed Python's decisions for the whole batch. A loop must come to the same for each part."""
    parts = map(batch.part, split_rows(batch.rows, count)) if cross_sample.scope == "step" else ()
    return next(filter(None, (trace.mismatch_of_part(part, read) for part in parts)), None)
