"""Stand between the model's Python and PyTorch, and sort the exceptions that cross.

    try:
        loss = loss + z[z > 0].mean()     # raises only because z has no values
    except Exception:
        pass                              # eager never gets here

An exception that eager would raise too is the model's to handle. Any other ends the trace, even if the model catches
it. To tell them apart, the call that failed is repeated on real tensors.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from pipecompile.capture.dispatch import RecordingMode
from pipecompile.capture.observer import CallObserver
from pipecompile.capture.origins import model_frames
from pipecompile.capture.python_sizes.source import only_reports
from pipecompile.capture.recorder import Recorder
from pipecompile.capture.values import Values
from pipecompile.compat import dispatcher, tracing
from pipecompile.compat.failures import CONTROL_FLOW, is_about_symbols, speaks_of_internals
from pipecompile.ir.graph import Origin

LARGEST_REPLAY = 2**28
"""A call whose operands have more bytes is not repeated, and is judged by its message."""
_RUN_AUTOGRAD = (torch.autograd.grad, torch.autograd.backward, Tensor.backward)


class FailedCall(NamedTuple):
    """An exception that only tracing raises."""

    error: BaseException
    operation: str
    modules: tuple[str, ...]


class Boundary(TorchFunctionMode):
    """The outermost function mode. It also pauses the observer for the length of each call."""

    def __init__(self, recorder: Recorder, observer: CallObserver) -> None:
        super().__init__()
        self._recorder, self._observer = recorder, observer
        self.failure: FailedCall | None = None
        """The first."""
        self.has_seen_hooks = False
        self._sorted: list[BaseException] = []

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.has_seen_hooks |= func is Tensor.register_hook
        return self.cross(func, args, kwargs or {}, is_repeatable=func not in _RUN_AUTOGRAD)

    @contextmanager
    def guarding(self, observes: bool = True) -> Iterator[None]:
        """Run the model's code in here. A failure is raised at the end, even if the model has swallowed it."""
        try:
            with self, self._observer.observing(observes):
                yield
        except Exception:
            if self.failure is None:
                raise
        if self.failure is not None:
            raise self.failure.error

    def has_explained(self, error: Exception) -> bool:
        """Whether an exception in the model's code has come through here, or can only cost a log."""
        return self.failure is not None or any(error is known for known in self._sorted) or self._loses_only_a_log()

    def _loses_only_a_log(self) -> bool:
        """Whether the model goes on as it would have. A log handler reports a message that it cannot format."""
        frames = list(model_frames())
        if any(frame.f_globals.get("__name__") == "logging" for frame in frames):
            return True
        for frame in filter(only_reports, frames):
            self._observer.warnings[
                f"nothing is logged at {Origin((), frame.f_code.co_filename, frame.f_lineno)}. That code fails "
                "while the model is traced, as it needs real values, and the model catches the exception. Return the "
                "value, and log it after pipe.step_with()."
            ] = None
            return True
        return False

    def surround(self, modules: Iterable[nn.Module]) -> None:
        """Take in the `forward` that stands in for each of these eager modules' own."""
        for module in modules:
            vars(module)["forward"] = partial(self._call_eagerly, module.forward)

    def _call_eagerly(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return self.cross(forward, args, kwargs, is_repeatable=False)

    def cross(self, func: Callable[..., Any], args: Sequence[Any], kwargs: Any, is_repeatable: bool) -> Any:
        if not self._observer.is_observing:  # a call within a call
            return func(*args, **kwargs)
        try:
            return self._observer.unobserved(func, args, kwargs)
        except CONTROL_FLOW:
            raise
        except BaseException as error:
            if not isinstance(error, Exception):  # a bare `except` would catch even these
                if _is_ours(error):
                    self.failure = self.failure or FailedCall(error, "", self._recorder.modules)
                raise
            eagers = self._observer.unobserved(_eagers_error, (error, func, args, kwargs, is_repeatable), {})
            if (
                eagers is None
                and self.failure is None
                and not self._observer.unobserved(self._loses_only_a_log, (), {})
            ):
                self.failure = FailedCall(error, _name(func), self._recorder.modules)
            self._sorted.append(eagers or error)
            if eagers is None or eagers is error:
                raise
            raise eagers from None


class BoundedRecordingMode(RecordingMode):
    """The operators of the backward pass come from C++, and so reach the dispatcher past any function mode."""

    def __init__(self, recorder: Recorder, values: Values, boundary: Boundary) -> None:
        super().__init__(recorder, values)
        self._boundary = boundary

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        return self._boundary.cross(super().__torch_dispatch__, (func, types, args, kwargs), {}, is_repeatable=False)


def _eagers_error(
    error: Exception, func: Callable[..., Any], args: Sequence[Any], kwargs: Any, is_repeatable: bool
) -> Exception | None:
    """What the call would raise on real tensors; None if it would succeed."""
    operands: list[Any] = []
    dispatcher.tree_map_only(object, operands.append, (args, kwargs))
    if isinstance(error, tracing.DEPENDS_ON_VALUES) or any(map(_is_ours, (error, *operands))):
        return None
    tensors = [operand for operand in operands if isinstance(operand, Tensor)]
    with tracing.without_function_modes():
        devices = sorted({str(tensor.device) for tensor in tensors})
        if len(devices) > 1 and "device" in str(error):
            return RuntimeError(f"Expected all tensors to be on the same device, but found {' and '.join(devices)}")
        is_internal = speaks_of_internals(error)
        if not is_repeatable or sum(map(_bytes, tensors)) > LARGEST_REPLAY:
            return None if is_internal else error
        if is_internal and not is_about_symbols(error):
            return None
        layouts = {id(tensor): _Layout.of(tensor) for tensor in tensors}
    # An error that comes from the made-up values, such as a length of zero, does not come from both.
    first, second = (tracing.for_real(partial(_replay, func, (args, kwargs), layouts, fill)) for fill in (0, 1))
    return first if repr(first) == repr(second) else None


class _Layout(NamedTuple):
    shape: list[int]
    strides: list[int]
    dtype: torch.dtype
    requires_grad: bool
    is_leaf: bool

    @classmethod
    def of(cls, tensor: Tensor) -> _Layout:
        shape, strides = (list(map(tracing.example_value, sizes)) for sizes in (tensor.shape, tensor.stride()))
        return cls(shape, strides, tensor.dtype, tensor.requires_grad, tensor.is_leaf)

    def filled(self, value: int) -> Tensor:
        span = 1 + sum(max(size - 1, 0) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        memory = torch.full([span], value, dtype=self.dtype, device="cpu")
        with torch.enable_grad():
            if self.is_leaf:
                return memory.as_strided(self.shape, self.strides).requires_grad_(self.requires_grad)
            return memory.requires_grad_().clone().as_strided(self.shape, self.strides)


def _replay(func: Callable[..., Any], arguments: Any, layouts: dict[int, _Layout], fill: int) -> Exception | None:
    arguments = dispatcher.tree_map_only(tracing.SYMBOLIC, tracing.example_value, arguments)
    args, kwargs = dispatcher.tree_map_only(Tensor, lambda tensor: layouts[id(tensor)].filled(fill), arguments)
    no_checkpoint = torch.autograd.graph.saved_tensors_hooks(lambda saved: saved.detach(), lambda saved: saved)
    try:
        with torch.random.fork_rng([]), no_checkpoint:
            func(*args, **kwargs)
    except Exception as error:
        return None if speaks_of_internals(error) else error.with_traceback(None)
    return None


def _is_ours(value: object) -> bool:
    """Whether it is one of capture's own signals, or stands in for a value that the model would have had."""
    return type(value).__module__.startswith("pipecompile.") and not isinstance(value, tracing.SYMBOLIC)


def _bytes(tensor: Tensor) -> int:
    return tracing.example_value(tensor.numel()) * tensor.itemsize


def _name(func: Callable[..., Any]) -> str:
    """Empty where the function is not one that the model has called."""
    name = getattr(func, "__name__", "")
    if name == "__get__":
        return getattr(func, "__self__", func).__name__
    return "" if name == "__torch_dispatch__" else name.strip("_")
