"""Say on stderr what the command is doing."""

from __future__ import annotations

import logging
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from pipecompile.export.progress import quiet_seconds

steps = logging.getLogger("pipecompile.progress")
"""The compiler and the command log each long step here before they take it."""


class _StatusLines(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._start = time.monotonic()

    def emit(self, record: logging.LogRecord) -> None:
        elapsed = time.monotonic() - self._start
        if elapsed >= quiet_seconds():
            print(f"pipecompile: [{elapsed:3.0f} s] {record.getMessage()}", file=sys.stderr, flush=True)


@contextmanager
def showing_steps() -> Iterator[None]:
    handler, level, propagates = _StatusLines(), steps.level, steps.propagate
    steps.addHandler(handler)
    steps.setLevel(logging.INFO)
    steps.propagate = False
    try:
        yield
    finally:
        steps.removeHandler(handler)
        steps.setLevel(level)
        steps.propagate = propagates
