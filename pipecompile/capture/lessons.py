"""What failed attempts at tracing have taught, and the errors that teach it."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NamedTuple

from pipecompile.errors import CaptureError

Site = tuple[CodeType, int]
"""An instruction of the model's code."""


class UntraceableError(CaptureError):
    """It would go away if the innermost of `modules` ran eagerly."""

    def __init__(
        self, cause: str, way_out: str, modules: tuple[str, ...], site: Site | None = None, is_suspect: bool = False
    ) -> None:
        super().__init__(f"{cause}. {way_out}.")
        self.cause, self.way_out, self.modules = cause, way_out, modules
        self.site = site
        """Where Python asked whether a tensor is true, if that is what happened."""
        self.is_suspect = is_suspect
        """Whether Python asked for a summary of activations, which a micro-batch has otherwise than the batch."""

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return CaptureError, (str(self),)


class UnfitError(Exception):
    """A module cannot run eagerly by itself, though the one around it might."""

    def __init__(self, modules: tuple[str, ...], reason: str) -> None:
        super().__init__(reason)
        self.modules = modules


class Survived(BaseException):
    """The branch that a trial took has not raised. The model's own handlers must not catch this."""


class Assertion(NamedTuple):
    """A branch whose other side only raises."""

    value: bool
    message: str


@dataclass
class Lessons:
    eager: dict[str, UntraceableError] = field(default_factory=dict)
    """By a module's name, why it runs eagerly."""
    assertions: dict[Site, Assertion] = field(default_factory=dict)
    findings: dict[Hashable, Any] = field(default_factory=dict)
    """What trying those modules has shown."""
    trial: tuple[Site, bool] | None = None
    """An answer that is being tried, to see whether the model then raises."""
