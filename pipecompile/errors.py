"""The errors and the warning that pipecompile raises."""

import sys
import warnings
from types import FrameType

_LIBRARIES = ("pipecompile", "torch", "contextlib")


class PipeCompileError(Exception):
    """The base of every error of this library. A bad argument raises ValueError or TypeError instead."""


class CaptureError(PipeCompileError):
    """The model cannot be turned into a graph that is sure to compute what eager does."""


class PlanError(PipeCompileError):
    """The graph cannot be cut or scheduled as asked."""


class CheckpointError(PipeCompileError):
    """Saved tensors cannot be found or read, or do not fit the model."""


class RankError(PipeCompileError):
    """A rank failed. The message holds its traceback."""

    def __init__(self, rank: int, message: str) -> None:
        super().__init__(rank, message)
        self.rank = rank

    def __str__(self) -> str:
        return f"rank {self.rank} {self.args[1]}"


class PipeCompileWarning(UserWarning):
    """The result is right, but probably not obtained in the way that the caller intended."""


def add_to_message(error: Exception, sentence: str) -> None:
    """Say what a failure has left behind. It comes before a rank's traceback, which few people read to the end."""
    *others, message = error.args
    summary, gap, traceback = str(message).partition("\n\nTraceback")
    error.args = (*others, f"{summary}\n{sentence}{gap}{traceback}")


def warn(message: str) -> None:
    """Warn at the line of the caller's code that entered the library."""
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame is not None and frame.f_globals.get("__name__", "").split(".")[0] in _LIBRARIES:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, PipeCompileWarning, stacklevel=level)


class OnceWarner:
    """Gives each warning once. One that is turned into an error is raised every time, so no step gets past it."""

    def __init__(self) -> None:
        self._given: set[str] = set()

    def __call__(self, message: str) -> None:
        if message not in self._given:
            warn(message)
            self._given.add(message)
