"""Timings of operators and links, on disk. The cache only saves time, so one that cannot be used is ignored."""

from __future__ import annotations

import contextlib
import hashlib
import json
import math
import os
import tempfile
from pathlib import Path


class TimingCache:
    def __init__(self, machine: str) -> None:
        """`machine` describes all that the timings depend on, beside their own names."""
        home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        self._path = Path(home, "pipecompile", f"timings-{hashlib.sha256(machine.encode()).hexdigest()[:16]}.json")

    def read(self) -> dict[str, float]:
        try:
            stored = json.loads(self._path.read_text())
            return {call: time for call, time in stored.items() if isinstance(time, float) and 0 < time < math.inf}
        except (OSError, ValueError, AttributeError):
            return {}

    def add(self, timings: dict[str, float]) -> None:
        with contextlib.suppress(OSError):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self._path.parent) as folder:
                draft = Path(folder, "draft")
                draft.write_text(json.dumps(self.read() | timings))
                draft.replace(self._path)
