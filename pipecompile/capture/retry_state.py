"""The state that one attempt at tracing hands to the next, and the exceptions that end an attempt."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NamedTuple

from pipecompile.errors import CaptureError
from pipecompile.ir.chunks import Line, LoopMode

Site = tuple[CodeType, int]
"""An instruction of the model's code."""


class UntraceableError(CaptureError):
    """The model did something that no graph can hold. Running the innermost of `modules` eagerly would avoid it."""

    def __init__(self, cause: str, way_out: str, modules: tuple[str, ...]) -> None:
        super().__init__(f"{cause}. {way_out}.")
        self.cause, self.way_out, self.modules = cause, way_out, modules
        self.site: Site | None = None
        """Where Python asked whether a tensor is true, if that is what happened."""
        self.reads_batch_summary = False
        """Whether Python read a summary of activations, such as their maximum, which differs between micro-batches."""

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return CaptureError, (str(self),)


class CannotRunEagerlyError(Exception):
    """The innermost of `modules` cannot run eagerly by itself, though the one around it might."""

    def __init__(self, reason: str, modules: tuple[str, ...] = ()) -> None:
        super().__init__(reason)
        self.modules = modules


class ProbeError(Exception):
    """A module that was to run eagerly fails on real tensors too. Its own error is the cause."""


class BranchSurvived(BaseException):
    """A forced branch has not raised. This is no `Exception`, so that the model's own handlers do not catch it."""


class DrawAnotherWay(BaseException):
    """A random draw could not be followed, and the retry state now says what to do instead."""


class GlobalName(NamedTuple):
    """Where Python finds a function: a module's globals, and a name there."""

    scope: dict[str, Any]
    name: str

    def is_same(self, other: GlobalName) -> bool:
        return self.scope is other.scope and self.name == other.name


class Assertion(NamedTuple):
    """A branch whose other side only raises: the truth value to assume, and the message for when it is wrong."""

    value: bool
    message: str


class ForcedBranch(NamedTuple):
    """A truth value to give the model at one place, to see whether it then raises."""

    site: Site
    value: bool


@dataclass
class RetryState:
    """The ways around the failures so far."""

    eager: dict[str, UntraceableError] = field(default_factory=dict)
    """The modules that run eagerly, by name, each with the reason."""
    assertions: dict[Site, Assertion] = field(default_factory=dict)
    probe_results: dict[Hashable, Any] = field(default_factory=dict)
    """The `ProbeResult` of each kind of call to those modules, so that no later attempt probes it again."""
    forced_branch: ForcedBranch | None = None
    host_functions: list[GlobalName] = field(default_factory=list)
    """The model's functions that draw random numbers in Python, and that the driver calls for each batch."""
    unfollowed_draws: set[Site] = field(default_factory=set)
    """Where the model uses a random number in a way that the driver cannot take over."""
    raised_with_plain_sizes: set[tuple[CodeType, int]] = field(default_factory=set)
    """The lines at which the model has caught an exception in a trace without symbols."""
    keeps_rows: bool = False
    """Whether tensors keep the symbol for their rows after Python has read its value, and `len` gives that symbol."""
    loops: Mapping[Line, LoopMode] | None = None
    """If set, loops over the rows are traced on symbolic chunks, as far as this allows."""
