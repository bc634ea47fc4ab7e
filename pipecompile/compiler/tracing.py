"""Capture a call in the way that lets its batch be split, if there is one."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

from torch import nn

from pipecompile.capture.batch import Batch
from pipecompile.capture.conditions import Reader
from pipecompile.capture.retry import RunFailedError, capture, trace_plainly
from pipecompile.capture.trace import Trace, with_even_masks
from pipecompile.capture.tracer import ModelAndLoss
from pipecompile.compiler.loops import cuts_rows, may_loop_over_rows, with_loops_rolled
from pipecompile.compiler.options import Options
from pipecompile.errors import CaptureError
from pipecompile.ir.graph import Joint, Origin
from pipecompile.ir.sizes import ROWS

SMALL_MODULE = 10**7
"""A module with fewer parameters may run eagerly however unevenly that loads the ranks."""
MOST_FIXING_PLACES = 3
LAYERS_SHARE = 0.01
"""A coupled loss that reads less of the parameters, such as a temperature, holds no layer of the model."""


def best_trace(
    model_and_loss: ModelAndLoss,
    options: Options,
    batch: Batch,
    training: bool,
    read: Reader,
    rewrite: Callable[[Joint], Joint],
) -> Trace:
    """Capture the call and `rewrite` its graph. If that finds samples that depend on each other, try other ways."""

    def rewritten(trace: Trace) -> Trace:
        _check_eager_modules(trace.joint, model_and_loss.model, 1 if options.chooses_replicas else options.ranks)
        return replace(trace, joint=rewrite(trace.joint))

    try:
        trace = rewritten(capture(model_and_loss, batch, training, read))
    except RunFailedError as error:
        if suspicion := batch.disagreement(insist=True):
            raise ValueError(f"the model fails with {error.summary}. Perhaps because {suspicion}") from error.__cause__
        raise

    if options.may_split and (may_loop_over_rows(trace) or (_couples_samples(trace.joint) and cuts_rows(trace.joint))):
        rolled = with_loops_rolled(partial(capture, model_and_loss, batch, training, read, ()), rewritten)
        trace = trace if rolled is None or rolled.joint.unsplittable else rolled

    disagreement = batch.disagreement()
    may_be_split = options.may_split and not trace.selects_too_few
    is_poor = bool(disagreement) or _couples_samples(trace.joint)
    may_be_misread = trace.joint.has_coupled_loss and batch.has_ambiguous_rows
    if disagreement or (may_be_split and (is_poor or may_be_misread)):
        for other in _alternatives(trace, model_and_loss, batch, training, read):
            with suppress(CaptureError):
                joint = (other := rewritten(other)).joint
                # Local terms differ with the axis. That the rows cannot be split does not show that they are elsewhere.
                is_guess = joint.local_terms and trace.joint.unsplittable and other.axes != trace.axes
                is_better = (is_poor and (bool(disagreement) or not is_guess)) or not joint.has_coupled_loss
                if is_better and joint.cross_sample is None and not _couples_samples(joint):
                    return other
    if disagreement:
        raise disagreement
    return trace


def _couples_samples(joint: Joint) -> bool:
    """Batch norm does not count, nor does a coupled loss that holds no layer: no other trace would be rid of those."""
    is_inexact = joint.cross_sample is not None and joint.cross_sample.scope != "statistics"
    return bool(joint.unsplittable) or is_inexact or joint.coupled_weights > LAYERS_SHARE * joint.weights


def _alternatives(
    trace: Trace, model_and_loss: ModelAndLoss, batch: Batch, training: bool, read: Reader
) -> Iterator[Trace]:
    """The rows may be on another axis; or only a submodule may need their number, and so had better run eagerly."""
    for reading in () if batch.disagreement() else _closer_readings(trace, batch):
        if other := trace_plainly(model_and_loss, reading, training, read, may_retry=True):
            yield replace(other, has_even_masks=ROWS in reading.counts)
    for reading in batch.other_readings():
        if reading.disagreement():
            continue
        if other := trace_plainly(model_and_loss, reading, training, read, bool(trace.joint.eager)):
            yield other
    places: list[Origin] = []
    while training and trace.rows_fixed_at and trace.rows_fixed_at.module and len(places) < MOST_FIXING_PLACES:
        if batch.disagreement() or trace.rows_fixed_at in places:
            return
        places.append(trace.rows_fixed_at)
        try:
            trace = capture(model_and_loss, batch, training, read, places)
        except CaptureError:
            return
        yield trace


def _closer_readings(trace: Trace, batch: Batch) -> Iterator[Batch]:
    """The same rows, and more sizes that are multiples of their number."""
    counts = trace.bind(batch).counts if trace.masks and not batch.counts else {}
    if any(len(set(by_row)) == 1 for by_row in counts.values()):
        yield with_even_masks(batch)  # for x[mask].view(rows, -1, width)
    later = list(batch.axes.items())[1:]
    squares = {name: (ROWS, ROWS) for name, _ in later if batch.tensors[name].shape == (batch.rows, batch.rows)}
    if squares and trace.joint.unsplittable and (reading := batch.read_as({**batch.shapes, **squares})):
        yield reading  # for a matrix of targets, with a row and a column for each sample


def _check_eager_modules(joint: Joint, model: nn.Module, ranks: int) -> None:
    """A module that runs eagerly cannot be cut, so it must not be most of the model."""
    total = sum(parameter.numel() for parameter in model.parameters())
    for call in joint.eager.values():
        held = sum(parameter.numel() for parameter in model.get_submodule(call.module).parameters())
        if held > max(SMALL_MODULE, total / 2, 1.5 * total / ranks):
            raise CaptureError(
                f"{call.cause}. So {call.module} would have to run eagerly, on one rank, and it holds "
                f"{held / total:.0%} of the parameters. Turn that feature off, or move that "
                "code into a small submodule."
            )
