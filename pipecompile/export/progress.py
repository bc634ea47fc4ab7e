"""Show on stderr how far an export has come."""

from __future__ import annotations

import sys
from typing import Any

from tqdm import tqdm

from pipecompile.utils.files import on_first_rank

QUIET_SECONDS = 10
"""Where stderr is no terminal, nothing is shown of work that takes less."""


def quiet_seconds() -> float:
    return 0 if sys.stderr is not None and sys.stderr.isatty() else QUIET_SECONDS


class Progress:
    """A bar with a step for each part of the work. It vanishes at the end, and only the first rank shows it."""

    def __init__(self, title: str, steps: int) -> None:
        self._bar = tqdm(
            desc=title,
            total=steps,
            bar_format="{desc}: {n}/{total} |{bar:20}| {elapsed}{postfix}",
            delay=quiet_seconds(),
            mininterval=0,
            miniters=0,
            leave=False,
            disable=not on_first_rank(lambda: True),
        )
        self._has_begun = False

    def begin(self, step: str) -> None:
        """Say what happens next. The step before is then complete."""
        self._bar.set_postfix_str(step, refresh=False)
        self._bar.update(1 if self._has_begun else 0)
        self._has_begun = True

    def __enter__(self) -> Progress:
        return self

    def __exit__(self, *error: Any) -> None:
        self._bar.close()
