"""Find which module and which line of the model is running."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any

from torch import Size, Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from pipecompile.compat.dispatcher import BACKWARD_FUNCTION, DISPATCHER_MODULES
from pipecompile.ir.graph import Origin

_DISPATCHER = (*DISPATCHER_MODULES, "pipecompile.capture.dispatch")


class ModuleStack:
    """The names of the submodules being called, outermost first."""

    def __init__(self, model: nn.Module) -> None:
        self._names = {id(module): name for name, module in model.named_modules()}
        self._thread = threading.get_ident()
        self.current: tuple[str, ...] = ()
        self.failed: tuple[str, ...] | None = None
        """Those that were being called when the latest exception was raised."""
        self.on_turn: Callable[[], object] = lambda: None
        """Is called just before `current` changes."""
        self.calls: dict[str, list[list[Size]]] = {}

    @contextmanager
    def following(self) -> Iterator[None]:
        with (
            register_module_forward_pre_hook(self._enter),
            register_module_forward_hook(self._leave, with_kwargs=True, always_call=True),
        ):
            yield

    def _enter(self, module: nn.Module, args: Any) -> None:
        if self._names.get(id(module)) and threading.get_ident() == self._thread:
            self.on_turn()
            self.failed = None
            self.current = (*self.current, self._names[id(module)])

    def _leave(self, module: nn.Module, args: Any, *keywords_and_output: Any) -> None:
        """After an exception PyTorch passes no keywords."""
        name = self._names.get(id(module))
        if name is not None and threading.get_ident() == self._thread:
            if len(keywords_and_output) > 1:
                self.on_turn()
                self.failed = None
            elif self.failed is None:
                self.failed = self.current
            self.current = self.current[:-1]
            given = (*args, *(keywords_and_output[0].values() if len(keywords_and_output) > 1 else ()))
            self.calls.setdefault(name, []).append([each.shape for each in given if isinstance(each, Tensor)])

    def origin(self) -> Origin:
        """The present module, and the innermost line that is neither PyTorch's nor ours."""
        return Origin(self.current, *model_line(_frames_within("_record_call", "pipecompile")))


def model_site() -> tuple[CodeType, int] | None:
    """The running instruction of the innermost code that is neither PyTorch's nor ours."""
    frames = (frame for frame, _ in _frames_within("_record_call", "pipecompile"))
    return next(
        ((each.f_code, each.f_lasti) for each in frames if _package(each) not in ("torch", "pipecompile")), None
    )


def in_models_backward() -> bool:
    """Whether the running backward operator comes from a hook, a custom function or a checkpoint's recomputation.

    Autograd's own formulas are C++, so the first Python that they enter is that of the dispatcher.
    """
    *_, (entered, _) = _frames_within(BACKWARD_FUNCTION, "torch")
    return not entered.f_globals.get("__name__", "").startswith(_DISPATCHER)


def model_line(frames: Iterable[tuple[FrameType, int]]) -> tuple[str, int]:
    """The first line outside PyTorch among frames that are listed innermost first; or else the first in torch.nn."""
    fallback = ("", 0)
    for frame, line in frames:
        if _package(frame) not in ("torch", "pipecompile", "contextlib"):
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
