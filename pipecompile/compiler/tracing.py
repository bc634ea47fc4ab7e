"""Capture a call in the way that lets its batch be split, if there is one."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from pipecompile.capture.attempts import RunFailedError, capture, trace_plainly
from pipecompile.capture.batch import Batch
from pipecompile.capture.conditions import Reader
from pipecompile.capture.trace import Trace
from pipecompile.capture.tracer import ModelAndLoss
from pipecompile.compiler.options import Options
from pipecompile.errors import CaptureError
from pipecompile.ir.graph import Origin
from pipecompile.passes import prepare_graph

SMALL_MODULE = 10**7
"""A module with fewer parameters may run eagerly however unevenly that loads the ranks."""
MOST_FIXING_PLACES = 3


def best_trace(model_and_loss: ModelAndLoss, options: Options, batch: Batch, training: bool, read: Reader) -> Trace:
    """With the passes applied that do not depend on the cuts."""
    try:
        trace = _prepared(capture(model_and_loss, batch, training, read), model_and_loss, options)
    except RunFailedError as error:
        if suspicion := batch.disagreement(insist=True):
            raise ValueError(f"{suspicion} As it is, the model fails with {error.summary}") from error.__cause__
        raise
    joint, disagreement = trace.joint, batch.disagreement()
    is_mixed = joint.unsplittable or (joint.cross_sample and joint.cross_sample.scope != "statistics")
    if disagreement or (is_mixed and (options.microbatches, options.replicas) != (1, 1) and not trace.selects_too_few):
        for other in _alternatives(trace, model_and_loss, batch, training, read):
            with suppress(CaptureError):
                other = _prepared(other, model_and_loss, options)
                if other.joint.unsplittable is None and other.joint.cross_sample is None:
                    return other
    if disagreement:
        raise disagreement
    return trace


def _alternatives(
    trace: Trace, model_and_loss: ModelAndLoss, batch: Batch, training: bool, read: Reader
) -> Iterator[Trace]:
    """The rows may be on another axis; or only a submodule may need their number, and so had better run eagerly."""
    for reading in batch.other_readings():
        if not reading.disagreement() and (
            other := trace_plainly(model_and_loss, reading, training, read, bool(trace.joint.eager))
        ):
            yield other
    places: list[Origin] = []
    while training and trace.rows_fixed_at and trace.rows_fixed_at.module and len(places) < MOST_FIXING_PLACES:
        if batch.disagreement() or trace.rows_fixed_at in places:
            return
        places.append(trace.rows_fixed_at)
        try:
            yield (trace := capture(model_and_loss, batch, training, read, places))
        except CaptureError:
            return


def _prepared(trace: Trace, model_and_loss: ModelAndLoss, options: Options) -> Trace:
    model = model_and_loss.model
    total = sum(parameter.numel() for parameter in model.parameters())
    for call in trace.joint.eager.values():
        held = sum(parameter.numel() for parameter in model.get_submodule(call.module).parameters())
        if held > max(SMALL_MODULE, total / 2, 1.5 * total / options.ranks):
            raise CaptureError(
                f"{call.cause}. So {call.module} would have to run eagerly, on one rank, and it holds "
                f"{held / total:.0%} of the parameters. Turn that feature off, as layer drop can be, or move that "
                "code into a small submodule."
            )
    joint = replace(trace.joint, gradient_dtypes=options.precision.gradient_dtypes(model))
    return replace(trace, joint=prepare_graph(joint))
