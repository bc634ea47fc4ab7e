"""Find which module and which line of the model is running."""

from __future__ import annotations

import dis
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any

from torch import Size, Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from pipecompile.compat.dispatcher import BACKWARD_FUNCTION, DISPATCHER_MODULES
from pipecompile.compat.surroundings import after_every_module
from pipecompile.ir.graph import Origin
from pipecompile.utils.frames import running_offset

_TRACING_FUNCTION = "_record_call"
"""The method of `Tracer` that calls the model."""
NOT_THE_MODEL = frozenset({"torch", "pipecompile", "numpy", "sympy", *sys.stdlib_module_names})
"""The packages whose code may run between the model's line and an operator."""


class ModuleStack:
    """The names of the submodules being called, outermost first."""

    def __init__(self, model: nn.Module) -> None:
        self._names = {id(module): name for name, module in model.named_modules()}
        self._thread = threading.get_ident()
        self.current: tuple[str, ...] = ()
        self.failed: tuple[str, ...] | None = None
        """The modules that were being called when the latest exception was raised."""
        self.before_change: Callable[[], object] = lambda: None
        """Is called just before `current` changes."""
        self.calls: dict[str, list[list[Size]]] = {}
        """For each module, for each of its calls, the shapes of its tensor arguments."""

    @contextmanager
    def following(self) -> Iterator[None]:
        with (
            register_module_forward_pre_hook(self._enter),
            after_every_module(self._leave),
        ):
            yield

    def _enter(self, module: nn.Module, args: Any) -> None:
        if self._names.get(id(module)) and threading.get_ident() == self._thread:
            self.before_change()
            self.failed = None
            self.current = (*self.current, self._names[id(module)])

    def _leave(self, module: nn.Module, args: Any, *keywords_and_output: Any) -> None:
        name = self._names.get(id(module))
        if name is None or threading.get_ident() != self._thread:
            return
        has_raised = len(keywords_and_output) == 1  # PyTorch then passes no keywords
        given = list(args)
        if not has_raised:
            self.before_change()
            self.failed = None
            given += keywords_and_output[0].values()
        elif self.failed is None:
            self.failed = self.current
        self.current = self.current[:-1]
        self.calls.setdefault(name, []).append([value.shape for value in given if isinstance(value, Tensor)])

    def origin(self) -> Origin:
        """The present module, and the innermost line that is neither PyTorch's nor ours."""
        return Origin(self.current, *model_line(_frames_within(_TRACING_FUNCTION, "pipecompile")))


def model_origin() -> Origin:
    return Origin((), *model_line(_frames_within(_TRACING_FUNCTION, "pipecompile")))


def model_site() -> tuple[CodeType, int] | None:
    """The running instruction of the innermost code that is neither PyTorch's nor ours."""
    frame = model_frame()
    return None if frame is None else (frame.f_code, running_offset(frame))


def model_frame() -> FrameType | None:
    return next(model_frames(), None)


def model_frames() -> Iterator[FrameType]:
    """The running functions that are neither PyTorch's nor ours, innermost first."""
    for frame, _ in _frames_within(_TRACING_FUNCTION, "pipecompile"):
        if _package(frame) not in ("torch", "pipecompile"):
            yield frame


def was_raised_under(error: BaseException, site: tuple[CodeType, int]) -> bool:
    """Whether a `raise` or an `assert` of the model's raised it, before the function that holds the site returned."""
    step, codes = error.__traceback__, []
    while step is not None and step.tb_next is not None:
        codes.append(step.tb_frame.f_code)
        step = step.tb_next
    assert step is not None
    code = step.tb_frame.f_code
    is_models = not step.tb_frame.f_globals.get("__name__", "").startswith(("torch.", "pipecompile."))
    is_statement = dis.opname[code.co_code[step.tb_lasti]] == "RAISE_VARARGS"
    return is_models and is_statement and site[0] in (*codes, code)


def is_called_by_model(*through: str) -> bool:
    """Whether the running torch function was called by other code than PyTorch's, or by a function of these names."""
    for frame, _ in _frames_within(_TRACING_FUNCTION, "pipecompile"):
        if _package(frame) != "pipecompile":
            return _package(frame) != "torch" or frame.f_code.co_name in through
    return False


def in_models_backward() -> bool:
    """Whether the running backward operator comes from a hook, a custom function or a checkpoint's recomputation.

    Autograd's own formulas are C++, so the first Python that they enter is that of the dispatcher.
    """
    *_, (entered, _) = _frames_within(BACKWARD_FUNCTION, "torch")
    is_dispatch_mode = entered.f_code.co_name == "__torch_dispatch__"
    return not is_dispatch_mode and not entered.f_globals.get("__name__", "").startswith(DISPATCHER_MODULES)


def model_line(frames: Iterable[tuple[FrameType, int]]) -> tuple[str, int]:
    """The first line outside PyTorch among frames that are listed innermost first; or else the first in torch.nn."""
    fallback = ("", 0)
    for frame, line in frames:
        if _package(frame) not in NOT_THE_MODEL:
            return frame.f_code.co_filename, line
        if not fallback[0] and frame.f_code.co_name == "forward":
            fallback = frame.f_code.co_filename, line
    return fallback


def _package(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "").partition(".")[0]


def _frames_within(function: str, package: str) -> Iterator[tuple[FrameType, int]]:
    """The stack, innermost first, as far as this function."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and not (frame.f_code.co_name == function and _package(frame) == package):
        yield frame, frame.f_lineno
        frame = frame.f_back
