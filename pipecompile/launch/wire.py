"""Serialize commands and replies between the processes of one job. Tensors arrive on the CPU, detached."""

from __future__ import annotations

import io
import marshal
import pickle
import sys
from contextlib import suppress
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle
import torch
from torch import Tensor

from pipecompile.compat.step_hooks import unhooked_step
from pipecompile.runtime.transport import as_bytes
from pipecompile.utils.libraries import is_installed

_FUNCTION_ATTRIBUTES = ("__name__", "__qualname__", "__defaults__", "__kwdefaults__", "__dict__")


class _WirePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Writes a tensor as its bare elements. PyTorch's own way is slow, and takes the whole storage behind a view."""

    def reducer_override(self, value: Any) -> Any:
        if value is _rebuild:
            return NotImplemented  # by name, without cloudpickle's search for its module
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
        data = pickle.PickleBuffer(as_bytes(tensor).numpy().data)
        return _rebuild, (data, tuple(tensor.shape), tensor.stride(), tensor.dtype)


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


def _rebuild(data: bytearray, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    tensor = torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
    as_bytes(tensor).numpy().data[:] = data
    return tensor


def dumps(value: Any) -> bytes:
    if value is None:  # the result of most commands
        return pickle.dumps(None)
    stream = io.BytesIO()
    _WirePickler(stream, protocol=5).dump(value)
    return stream.getvalue()


loads = pickle.loads
