"""Print each result and append it to a file at once, so that a later crash loses nothing."""

import json
import traceback
from contextlib import contextmanager

PRINTED_LINES = 6
"""Of an error. The file gets all of it."""


class Results:
    def __init__(self, part, path):
        self.part, self.path = part, path
        self.has_failed = False

    def figures(self, name, **figures):
        """A measurement without a target."""
        self._write(name, "measured", figures)

    def check(self, name, holds, error, **figures):
        if holds:
            self.passed(name, **figures)
        else:
            self.failed(name, error, **figures)

    def passed(self, name, quietly=False, **figures):
        self._write(name, "passed", figures, quietly=quietly)

    def failed(self, name, error, details=None, **figures):
        """`details`, such as a traceback, go only to the file."""
        self.has_failed = True
        self._write(name, "FAILED", figures, error=error, details=details)

    def skipped(self, name, reason, quietly=False):
        self._write(name, "skipped", {"reason": reason}, quietly=quietly)

    @contextmanager
    def attempt(self, name):
        """An exception is a failure, after which the part goes on."""
        try:
            yield
        except Exception as error:
            self.failed(name, f"{type(error).__name__}: {error}", traceback.format_exc())

    def _write(self, name, outcome, figures, quietly=False, error=None, details=None):
        record = {"part": self.part, "name": name, "outcome": outcome, **figures}
        if error is not None:
            record |= {"error": error, "details": details}
        with open(self.path, "a") as file:
            file.write(json.dumps(record) + "\n")
        if quietly:
            return
        shown = ", ".join(f"{key}={_short(value)}" for key, value in figures.items())
        print(f"{outcome:9}{self.part}: {name}" + (f": {shown}" if shown else ""), flush=True)
        for line in (error or "").strip().splitlines()[:PRINTED_LINES]:
            print(f"{'':11}{line[:200]}", flush=True)


def _short(value):
    if isinstance(value, list):
        return f"[{' '.join(map(_short, value))}]"
    return f"{value:.4g}" if isinstance(value, float) else str(value)
