"""The signals with which a trace asks to be made again with the batch read otherwise.

They are no `Exception`, so that neither the model's handlers nor the retries of `retry.py` catch them.
`compiler/readings.py` does.
"""

from __future__ import annotations

from collections.abc import Sequence

from pipecompile.capture.batch import Batch


class OtherReadings(BaseException):
    """The trace has shown that one of these readings is better. The best comes first."""

    def __init__(self, readings: Sequence[Batch]) -> None:
        self.readings = readings


class WrongReading(BaseException):
    """An input cannot be ragged after all. The argument says why."""


class ConventionBroken(BaseException):
    """The model does not keep to the convention of `vision_towers.py` that the argument names."""
