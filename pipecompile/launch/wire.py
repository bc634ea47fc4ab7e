"""Serialize commands and replies between the processes of one job. Tensors arrive on the CPU, detached."""

from __future__ import annotations

import io
import marshal
import pickle
from types import CodeType
from typing import Any

import cloudpickle
import torch
from torch import Tensor

from pipecompile.compat.step_hooks import unhooked_step
from pipecompile.runtime.transport import as_bytes


class _WirePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Writes a tensor as its bare elements. PyTorch's own way is slow, and takes the whole storage behind a view."""

    def reducer_override(self, value: Any) -> Any:
        if value is _rebuild:
            return NotImplemented  # by name, without cloudpickle's search for its module
        if (step := unhooked_step(value)) is not None:
            return _same, (step,)  # the wrapper would bring this process's global hooks along
        if isinstance(value, CodeType):  # cloudpickle drops the file's name, and errors would not name the user's line
            return marshal.loads, (marshal.dumps(value),)
        if not isinstance(value, Tensor):
            return super().reducer_override(value)
        tensor = value.detach().resolve_conj().resolve_neg()
        if tensor.device.type != "cpu" or not tensor.is_contiguous():
            tensor = tensor.to("cpu", copy=True)  # without gaps, and in the same order
        data = pickle.PickleBuffer(as_bytes(tensor).numpy().data)
        return _rebuild, (data, tuple(tensor.shape), tensor.stride(), tensor.dtype)


def _same(value: Any) -> Any:
    return value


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
