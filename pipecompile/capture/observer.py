"""See which of the model's Python runs during a trace, and what it reads from outside the process's objects.

The observer is a profile function, so Python tells it of every call. It is paused inside PyTorch's operators, where a
trace spends nearly all of its time.
"""

from __future__ import annotations

import io
import os
import random
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, NamedTuple

from pipecompile.capture.bytecode import handles_exceptions
from pipecompile.capture.caught import CaughtErrors
from pipecompile.ir.graph import Origin
from pipecompile.utils.frames import running_offset
from pipecompile.utils.libraries import is_installed

_NOT_THE_MODELS = frozenset({"pipecompile", "torch", "sympy", "mpmath", "numpy", *sys.stdlib_module_names})
_CLOCKS = frozenset(
    {"time", "time_ns", "monotonic", "monotonic_ns", "perf_counter", "perf_counter_ns", "process_time", "localtime"}
    | {"datetime.now", "datetime.utcnow", "datetime.today", "date.today"}
)
_SEEDING = frozenset({"urandom", "Generator.seed"})
_CACHE = type(cache(id))
_FILES = (io.TextIOWrapper, io.BufferedReader, io.FileIO)

_READS_VARIABLE = type(os.environ).__getitem__.__code__
_SEEDS_GENERATOR = random.Random.seed.__code__
_TESTS_FILE = {os.path.exists.__code__: "path", os.path.isfile.__code__: "path", Path.exists.__code__: "self"}
"""Each with the name of its argument."""


class Function(NamedTuple):
    """A function that has run."""

    code: CodeType
    scope: dict[str, Any]
    """Its globals."""

    @property
    def package(self) -> str:
        return _package(self.scope)

    @property
    def is_users(self) -> bool:
        return self.package not in _NOT_THE_MODELS and not is_installed(self.code.co_filename)


class CallObserver:
    def __init__(self, before_first_call: Callable[[Function], None], caught: CaughtErrors) -> None:
        self._before_first_call, self._caught = before_first_call, caught
        self._handling: set[int] = set()
        """The ids of the model's functions that handle exceptions."""
        self._seen: dict[int, CodeType] = {}
        self._hook: Callable[..., None] | None = None
        self._import: FrameType | None = None
        """The frame of an import in progress. What a module does as it loads is not the model's doing."""
        self.caches: list[Any] = []
        """The `lru_cache` around each function that has one."""
        self.is_observing = False
        self.functions: list[Function] = []
        """Those of the user, of libraries and of torch.nn, in the order of their first calls."""
        self.variables: set[str] = set()
        """The environment variables that were read."""
        self.files: set[str] = set()
        self.warnings: dict[str, None] = {}
        """About what was read and cannot be followed."""

    @contextmanager
    def observing(self, is_needed: bool) -> Iterator[None]:
        """Unless it `is_needed`, this only keeps track of the pauses."""
        self._hook = self._see if is_needed else None
        earlier: Any = sys.getprofile()
        self._switch(True)
        try:
            yield
        finally:
            self._switch(False)
            if callable(earlier):
                sys.setprofile(earlier)
            elif hasattr(earlier, "enable"):  # cProfile, before Python 3.12
                earlier.enable()

    def unobserved(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Call a function with the observer paused."""
        self._switch(False)
        try:
            return function(*args, **kwargs)
        finally:
            self._switch(True)

    def _switch(self, on: bool) -> None:
        self.is_observing = on
        sys.setprofile(self._hook if on else None)
        self._caught.switch(on)

    def _see(self, frame: FrameType, event: str, argument: Any) -> None:
        if self._import is not None:
            if event == "return" and frame is self._import:
                self._import = None
        elif event == "call":
            if id(frame.f_code) not in self._seen:
                self._see_call(frame)
            if id(frame.f_code) in self._handling:
                self._caught.enter(frame)
        elif event == "c_call":
            self._see_builtin(frame, argument)

    def _see_call(self, frame: FrameType) -> None:
        code = frame.f_code
        if code.co_name == "_find_and_load":
            self._import = frame
        elif code is _READS_VARIABLE:
            self.variables.add(os.fsdecode(frame.f_locals["key"]))
        elif code is _SEEDS_GENERATOR:
            if frame.f_locals["a"] is None:
                self._see_entropy(frame)
        elif code in _TESTS_FILE:
            self._see_file(frame.f_locals[_TESTS_FILE[code]])
        else:
            self._seen[id(code)] = code
            function = Function(code, frame.f_globals)
            if function.package not in _NOT_THE_MODELS or _module(frame.f_globals).startswith("torch.nn."):
                self.functions.append(function)
                if function.package != "torch" and handles_exceptions(code):
                    self._handling.add(id(code))
                if (wrapper := _cache_around(function)) is not None:
                    self.caches.append(wrapper)
                self._before_first_call(function)

    def _see_builtin(self, frame: FrameType, builtin: Any) -> None:
        name, owner = getattr(builtin, "__qualname__", ""), getattr(builtin, "__self__", None)
        if name in _CLOCKS and Function(frame.f_code, frame.f_globals).is_users:
            self.warnings[
                f"the model reads the clock at {_place(frame)}. Its Python runs only while it is traced, so every step "
                "uses that one reading. Pass the time as a tensor argument, or measure it outside the forward pass."
            ] = None
        elif name in _SEEDING:
            self._see_entropy(frame)
        elif type(owner) in _FILES:
            file: Any = owner
            if not file.closed and file.readable():
                self._see_file(getattr(file, "name", None))

    def _see_file(self, path: object) -> None:
        if isinstance(path, (str, Path)):
            self.files.add(os.path.abspath(path))

    def _see_entropy(self, frame: FrameType) -> None:
        """The operating system is asked for random bits, as it is for a generator without a seed."""
        while _package(frame.f_globals) in ("random", "secrets", "numpy") and frame.f_back is not None:
            frame = frame.f_back
        if _package(frame.f_globals) in _NOT_THE_MODELS or _is_seeding_numpy(frame):
            return
        self.warnings[
            f"the model makes a random generator without a seed at {_place(frame)}. Its Python runs only while it is "
            "traced, so every step uses the same numbers. Draw them with torch.rand and its like."
        ] = None


def _cache_around(function: Function) -> Any:
    """The `functools.lru_cache` that decorates a function of a module or of a class, if one does."""
    found: Any = None
    scope: Mapping[str, Any] = function.scope
    for name in function.code.co_qualname.split("."):
        found = scope.get(name)
        scope = vars(found) if isinstance(found, type) else {}
    found = found.__func__ if isinstance(found, (staticmethod, classmethod)) else found
    return found if isinstance(found, _CACHE) else None


def _is_seeding_numpy(frame: FrameType) -> bool:
    """`RandomState(seed)` takes random bits too, and then overwrites them."""
    arguments = frame.f_code.co_code[running_offset(frame) + 1]
    return "RandomState" in frame.f_code.co_names and arguments > 0


def _module(scope: dict[str, Any]) -> str:
    return scope.get("__name__") or ""


def _package(scope: dict[str, Any]) -> str:
    return _module(scope).partition(".")[0]


def _place(frame: FrameType) -> Origin:
    return Origin((), frame.f_code.co_filename, frame.f_lineno)
