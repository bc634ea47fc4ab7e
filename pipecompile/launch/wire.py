"""Serialize commands and replies between the processes of one job. Tensors arrive on the CPU, detached.

A large tensor is a frame of its own, which a link sends from the tensor's memory and receives into the new tensor's.
"""

from __future__ import annotations

import io
import marshal
import pickle
import sys
import zlib
from contextlib import suppress
from functools import partial, reduce
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle
import numpy as np
import torch
from torch import Tensor

from pipecompile.compat.step_hooks import unhooked_step
from pipecompile.launch.link import SMALL, Message
from pipecompile.runtime.transport import as_bytes
from pipecompile.utils.libraries import is_installed

_FUNCTION_ATTRIBUTES = ("__name__", "__qualname__", "__defaults__", "__kwdefaults__", "__dict__")


class _WirePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Writes a tensor as its bare elements. PyTorch's own way is slow, and takes the whole storage behind a view."""

    def __init__(self, stream: io.BytesIO) -> None:
        self.frames: list[pickle.PickleBuffer] = []
        self._large: set[pickle.PickleBuffer] = set()
        super().__init__(stream, protocol=5, buffer_callback=partial(_is_in_stream, self._large, self.frames))

    def _buffer(self, memory: Any) -> pickle.PickleBuffer:
        buffer = pickle.PickleBuffer(memory)
        if buffer.raw().nbytes > SMALL:
            self._large.add(buffer)
        return buffer

    def reducer_override(self, value: Any) -> Any:
        if value is _rebuild or value is Message:
            return NotImplemented  # by name, without cloudpickle's search for its module
        if isinstance(value, Message):
            return Message, (list(map(self._buffer, value)),)
        if (step := unhooked_step(value)) is not None:
            return _same, (step,)  # the wrapper would bring this process's global hooks along
        if isinstance(value, CodeType):  # cloudpickle drops the file's name, and errors would not name the user's line
            return marshal.loads, (marshal.dumps(value),)
        if isinstance(value, FunctionType) and _is_nested_in_library(value):
            home, cells = sys.modules[value.__globals__["__name__"]], value.__closure__ or ()
            state = cells, {name: getattr(value, name) for name in _FUNCTION_ATTRIBUTES}
            return _empty_function, (value.__code__, home), state, None, None, _fill_function
        if not isinstance(value, Tensor):
            return super().reducer_override(value)
        tensor = value.detach().resolve_conj().resolve_neg()
        if tensor.device.type != "cpu" or not tensor.is_contiguous():
            tensor = tensor.to("cpu", copy=True)  # without gaps, and in the same order
        return _rebuild, (self._buffer(as_bytes(tensor).numpy()), tuple(tensor.shape), tensor.stride(), tensor.dtype)


def _is_in_stream(
    large: set[pickle.PickleBuffer], frames: list[pickle.PickleBuffer], buffer: pickle.PickleBuffer
) -> bool:
    """A NumPy array stays there too, or a message that never leaves its process would give the same memory back."""
    if buffer in large:
        frames.append(buffer)
    return buffer not in large


def _same(value: Any) -> Any:
    return value


def _is_nested_in_library(function: FunctionType) -> bool:
    """Such a function must share its globals with the worker's import of the library. cloudpickle would copy them."""
    code, scope = function.__code__, function.__globals__
    if "<locals>" not in function.__qualname__ or not is_installed(code.co_filename):
        return False
    return getattr(sys.modules.get(scope.get("__name__", "")), "__dict__", None) is scope


def _empty_function(code: CodeType, home: ModuleType) -> FunctionType:
    return FunctionType(code, vars(home), closure=tuple(CellType() for _ in code.co_freevars))


def _fill_function(function: FunctionType, state: tuple[tuple[CellType, ...], dict[str, Any]]) -> None:
    """A second step, since a closure may lead back to its function."""
    cells, attributes = state
    for cell, source in zip(function.__closure__ or (), cells, strict=True):
        with suppress(ValueError):  # the variable is not bound
            cell.cell_contents = source.cell_contents
    for name, value in attributes.items():
        setattr(function, name, value)


def _rebuild(data: Any, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    if isinstance(data, np.ndarray):  # a link has received it, so it is nobody else's
        return torch.empty(0, dtype=dtype, device="cpu").set_(
            torch.from_numpy(data).untyped_storage(), 0, shape, strides
        )
    tensor = torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
    as_bytes(tensor).numpy().data[:] = data
    return tensor


def dumps(value: Any) -> Message:
    """The message may share memory with the value's tensors, which must not change until it is sent or loaded."""
    if value is None:  # the result of most commands
        return Message([pickle.dumps(None)])
    pickler = _WirePickler(stream := io.BytesIO())
    pickler.dump(value)
    return Message([stream.getvalue(), *pickler.frames])


def loads(message: Message) -> Any:
    return pickle.loads(message[0], buffers=message[1:])


def fingerprint(value: Any) -> int:
    """It changes when the value does, also by a write through `.data`, which a version counter would miss."""
    return reduce(lambda checksum, frame: zlib.crc32(frame, checksum), dumps(value), 0)
