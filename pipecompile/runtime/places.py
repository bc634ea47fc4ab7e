"""Say where in the user's code a rank has failed or stands."""

from __future__ import annotations

import linecache
import re
import sys
from collections.abc import Sequence
from itertools import pairwise
from pathlib import PurePath
from types import FrameType

Stack = Sequence[tuple[FrameType, int]]
"""Frames with their lines, outermost first."""

_STAGE_FILE = re.compile(r"(stage_\d+|blocks)\.py")
_RANK_FILE = re.compile(r"rank_\d+\.py$")
_COUNTER = re.compile(r"\b[a-z]\b")
_CITATION, _SOURCE = "    # ", "    #   "
_LAYER = "<layer>"
"""In a block that several layers share, it stands for the module that is named above the call."""


def model_line(stack: Stack) -> str | None:
    """The module, file and line that the running stage code comes from, and on a further line its source."""
    stages = [at for at, (frame, _) in enumerate(stack) if _is_stage_code(frame)]
    if not stages:  # the traceback of an eager module's error that was held back starts below the stage
        return user_line(stack) if stack and _file(stack[0][0]) == "eager_log.py" else None
    frame, number = stack[stages[-1]]
    lines = linecache.getlines(frame.f_code.co_filename)
    if "ctx.eager" in "".join(lines[number - 1 : number]):  # the module's own code runs
        return user_line(stack[stages[-1] + 1 :])
    citation = _citation_above(frame, number)
    if citation is None:
        return None
    source = _source_for(citation, lines)
    if citation.startswith(_LAYER) and len(stages) > 1:
        citation = citation.replace(_LAYER, _citation_above(*stack[stages[-2]]) or _LAYER, 1)
    return citation + source


def _is_stage_code(frame: FrameType) -> bool:
    """The user may have a blocks.py too, but generated code belongs to no module."""
    return _STAGE_FILE.fullmatch(_file(frame)) is not None and not package(frame)


def _citation_above(frame: FrameType, number: int) -> str | None:
    lines = linecache.getlines(frame.f_code.co_filename)
    for line in reversed(lines[frame.f_code.co_firstlineno : number]):
        if line.startswith(_CITATION) and not line.startswith(_SOURCE):
            return line.removeprefix(_CITATION).rstrip()
    return None


def user_line(stack: Stack) -> str | None:
    """The innermost line that is neither Python's, PyTorch's nor ours, and on a further line its source."""
    for frame, number in reversed(stack):
        if package(frame) not in ("", "pipecompile", "torch", *sys.stdlib_module_names):
            source = linecache.getline(frame.f_code.co_filename, number).strip()
            return f"{_file(frame)}:{number}" + (f"\n    {source}" if source else "")
    return None


def present_instruction() -> str | None:
    """The line of a rank's program that this thread is running."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and not (frame.f_code.co_name == "step" and _RANK_FILE.search(frame.f_code.co_filename)):
        frame = frame.f_back
    return None if frame is None else instruction_at(frame)


def instruction_at(frame: FrameType) -> str:
    """A line within loops comes with their counters."""
    line = linecache.getline(frame.f_code.co_filename, frame.f_lineno).strip()
    counters = [f"{name}={frame.f_locals.get(name)}" for name in dict.fromkeys(_COUNTER.findall(line))]
    return f"{line} with {', '.join(counters)}" if counters else line


def package(frame: FrameType) -> str:
    spec = frame.f_globals.get("__spec__")  # a worker's program is called __main__
    return str(getattr(spec, "name", None) or frame.f_globals.get("__name__", "")).partition(".")[0]


def _source_for(citation: str, lines: Sequence[str]) -> str:
    """Stage code quotes a line of the model only where the forward pass first comes to it."""
    for above, line in pairwise(lines):
        if line.startswith(_SOURCE) and _place(above) == _place(citation):
            return f"\n    {line.removeprefix(_SOURCE).rstrip()}"
    return ""


def _place(citation: str) -> str:
    return citation.split()[-1].strip("()")


def _file(frame: FrameType) -> str:
    return PurePath(frame.f_code.co_filename).name
