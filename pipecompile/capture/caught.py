"""See the exceptions that pass through the model's own `try` statements, wherever they were raised.

    try:
        recent = deque(maxlen=x.shape[1])     # C code that takes nothing but a real int
    except TypeError:
        ...

No torch function is involved, so `boundary.py` does not see this one. Python reports exceptions only to a trace
function, which slows every call. So that is set only while a function with a handler runs.
"""

from __future__ import annotations

import re
import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, NamedTuple

from pipecompile.compat.failures import speaks_of_internals

_ABOUT_NUMBERS = re.compile(r"\bint(eger)?s?\b|\bfloat\b|number|numeric|ufunc|operand")


class Caught(NamedTuple):
    error: Exception
    modules: tuple[str, ...]


class CaughtErrors:
    """Those that a size or a tensor may have caused, by being other than in eager."""

    def __init__(self, modules: Callable[[], tuple[str, ...]], is_explained: Callable[[Exception], bool]) -> None:
        self._modules, self._is_explained = modules, is_explained
        self.by_line: dict[tuple[CodeType, int], Caught] = {}
        self._frames: list[FrameType] = []
        """The running functions that have a handler."""

    def enter(self, frame: FrameType) -> None:
        """A debugger or a coverage tool keeps its trace function."""
        if sys.gettrace() in (None, _ignore_call):
            self._frames.append(frame)
            frame.f_trace_lines, frame.f_trace = False, self._see
            self.switch(True)

    def switch(self, on: bool) -> None:
        if self._frames and sys.gettrace() in (None, _ignore_call):
            sys.settrace(_ignore_call if on else None)

    def _see(self, frame: FrameType, event: str, argument: Any) -> Any:
        if event == "return" and frame in self._frames:
            self.switch(len(self._frames) > 1)
            self._frames.remove(frame)
        elif event == "exception" and _is_suspect(error := argument[1]) and not self._is_explained(error):
            self.by_line.setdefault((frame.f_code, frame.f_lineno), Caught(error, self._modules()))
        return self._see


def _ignore_call(frame: FrameType, event: str, argument: Any) -> None:
    return None


def _is_suspect(error: BaseException) -> bool:
    if not isinstance(error, (TypeError, AttributeError, RuntimeError, ValueError)):
        return False
    return speaks_of_internals(error) or (isinstance(error, TypeError) and bool(_ABOUT_NUMBERS.search(str(error))))
