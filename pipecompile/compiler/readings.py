"""Trace a call with each proposed reading of its ragged inputs, until one gives each row its own images."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from pipecompile.capture.batch import Batch, RaggedReading
from pipecompile.capture.rereading import ConventionBroken, OtherReadings, WrongReading
from pipecompile.capture.trace import Trace
from pipecompile.compiler.options import Options
from pipecompile.errors import CaptureError
from pipecompile.ir.graph import body
from pipecompile.passes.analysis.index_rules import hands_out_features

Tracing = Callable[[Batch], Trace]


class _Choice(NamedTuple):
    trace: Trace
    obstacle: str = "their number is not in proportion to each row's placeholders"
    """Why the readings that would have been better were given up."""


def best_reading(batch: Batch, trace_with: Tracing, options: Options, warn: Callable[[str], None]) -> Trace:
    """Most models fill no placeholders, and so are traced once."""
    trace, obstacle = _choose(replace(batch, ragged=RaggedReading()), trace_with)
    is_encoded = batch.request is not None and batch.request.caches  # `generate` encodes the images beforehand
    if options.may_split and trace.repeated_inputs and _obstacle(trace) is None and not is_encoded:
        warn(
            f"the entries of {trace.repeated_inputs[0]!r} cannot be shared out among the rows: {obstacle}. So every "
            "micro-batch encodes them all, which is exact but repeats that work. Pass microbatches=1 to do it once."
        )
    return trace


def _choose(batch: Batch, trace_with: Tracing) -> _Choice:
    assert batch.ragged is not None
    try:
        return _Choice(trace_with(batch))
    except ConventionBroken as signal:
        readings = [replace(batch, ragged=replace(batch.ragged, declined=batch.ragged.declined.union(signal.args)))]
    except OtherReadings as signal:
        readings = list(signal.readings)
    return _first_that_pipelines(readings, trace_with)


def _first_that_pipelines(readings: Sequence[Batch], trace_with: Tracing) -> _Choice:
    """Or else the first that can be split, or traced at all. The last assumes least, so its error is shown."""
    choices: list[_Choice] = []
    obstacles: list[str] = []
    for reading in readings:
        try:
            choice = _choose(reading, trace_with)
            choice.trace.bind(reading)
        except (WrongReading, CaptureError, ValueError, IndexError) as error:
            if reading is readings[-1] and not choices:
                raise
            obstacles.append(str(error).rstrip("."))
            continue
        if (obstacle := _obstacle(choice.trace)) is None:
            return choice._replace(obstacle=obstacles[0]) if obstacles else choice
        choices.append(choice)
        obstacles.append(obstacle)
    return min(choices, key=lambda choice: choice.trace.joint.unsplittable is not None)


def _obstacle(trace: Trace) -> str | None:
    """Why the features are not put in place micro-batch by micro-batch, if they are not."""
    joint = trace.joint
    if joint.unsplittable is not None:
        return joint.unsplittable
    if joint.cross_sample is not None and joint.cross_sample.scope != "statistics":
        return joint.cross_sample.reason
    if joint.coupled is not None and any(map(hands_out_features, body(joint.coupled.graph))):
        return joint.coupled.reason
    return None
