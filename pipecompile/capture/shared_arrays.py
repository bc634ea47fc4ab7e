"""NumPy arrays and tensors that share their memory in eager, and do not in a trace.

    table = torch.from_numpy(self.counts)
    table += 1                               # eager changes self.counts too

A tensor that is made from an array becomes a constant, which is read only after the call. So the array's later
contents must not take the place of those that the model used.
"""

from __future__ import annotations

import sys
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pipecompile.capture.bytecode import locals_used_after
from pipecompile.capture.origins import model_frame
from pipecompile.capture.python_state import MAX_BYTES, Snapshot
from pipecompile.capture.recorder import Recorder
from pipecompile.capture.retry_state import UntraceableError
from pipecompile.capture.values import Values
from pipecompile.compat import dispatcher, tracing
from pipecompile.utils.frames import running_offset

TAKE_ARRAYS = (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor)
_COPY_IT = "Make the tensor with torch.tensor(), which copies, and keep state in a buffer"


@dataclass
class _Borrowed:
    """An array whose memory a tensor uses."""

    array: np.ndarray
    checksum: int
    fake: Tensor
    tensor: Tensor | None
    """The model's wrapper around `fake`. That of `torch.from_numpy` is first seen when it is used."""
    is_used_again: bool
    error: UntraceableError


@dataclass
class _Lent:
    """An array that `numpy()` has given."""

    array: np.ndarray
    contents: bytes
    tensor: Tensor
    version: int | None
    error: UntraceableError


class SharedArrays:
    """Those of one call."""

    def __init__(self, recorder: Recorder, values: Values, snapshot: Snapshot) -> None:
        self._recorder, self._values, self._snapshot = recorder, values, snapshot
        self._borrowed: list[_Borrowed] = []
        self._unused: dict[int, _Borrowed] = {}
        """Those that have no `tensor` yet, by the id of their `fake`."""
        self._lent: list[_Lent] = []
        self._copies: dict[str, Tensor] = {}
        """By name, the constants that eager would have copied from an array, as they were then."""

    def adopt(self, real: Tensor, fake: Tensor) -> None:
        """Note a tensor that PyTorch has made by itself, perhaps around an array."""
        if not tracing.for_real(lambda: real.untyped_storage().resizable()):
            self._unused[id(fake)] = self._borrow(tracing.for_real(real.numpy), fake, None)

    def convert(self, func: Callable[..., Any], args: Sequence[Any], kwargs: Any) -> Any:
        """Call one of TAKE_ARRAYS."""
        array = next((value for value in (*args, *kwargs.values()) if isinstance(value, np.ndarray)), None)
        constants, known = self._recorder.constants, len(self._recorder.constants)
        result = func(*args, **kwargs)
        if array is None:
            return result
        may_share = func in (torch.as_tensor, torch.asarray) and not kwargs.get("copy") and result.is_cpu
        if may_share and str(result.dtype) == f"torch.{array.dtype}":
            self._borrow(array, tracing.unwrap(result), result)
        else:
            self._copies |= {name: tracing.for_real(constants[name].clone) for name in list(constants)[known:]}
        return result

    def lend(self, tensor: Tensor, array: np.ndarray) -> None:
        error = self._recorder.untraceable("the model writes to a tensor through numpy()", "Write to the tensor")
        self._lent.append(_Lent(array, array.tobytes(), tensor, _version(tensor), error))

    def before_call(self, args: Any, kwargs: Any) -> None:
        if self._unused:
            dispatcher.tree_map_only(Tensor, self._see_use, (args, kwargs))

    def after_call(self) -> None:
        """Give an array that the model still holds what has just been written to its tensor."""
        for lent in self._lent:
            if _version(lent.tensor) != lent.version and sys.getrefcount(lent.array) > 2:
                if lent.array.tobytes() != lent.contents:
                    raise lent.error
                lent.array[...] = tracing.for_real(self._values.read(torch.clone, lent.tensor).numpy)
                lent.contents, lent.version = lent.array.tobytes(), _version(lent.tensor)

    def check(self) -> None:
        """Call this at the end of the forward pass."""
        for lent in self._lent:
            if lent.array.tobytes() != lent.contents:
                raise lent.error
        for borrowed in self._borrowed:
            is_written = borrowed.tensor is not None and tracing.unwrap(borrowed.tensor) is not borrowed.fake
            is_seen = is_written and (borrowed.is_used_again or self._snapshot.reaches_memory(borrowed.array))
            if is_seen or _checksum(borrowed.array) != borrowed.checksum:
                raise borrowed.error
        constants = self._recorder.constants
        for name, copy in self._copies.items():
            if not tracing.for_real(partial(torch.equal, copy, constants[name])):
                constants[name] = copy

    def _borrow(self, array: np.ndarray, fake: Tensor, tensor: Tensor | None) -> _Borrowed:
        cause = "the model writes to a NumPy array or to a tensor, after making the two share their memory"
        error = self._recorder.untraceable(cause, _COPY_IT)
        self._borrowed.append(_Borrowed(array, _checksum(array), fake, tensor, _is_used_again(array), error))
        return self._borrowed[-1]

    def _see_use(self, tensor: Tensor) -> None:
        if (borrowed := self._unused.pop(id(tracing.unwrap(tensor)), None)) is not None:
            borrowed.tensor = tensor


def _version(tensor: Tensor) -> int | None:
    with tracing.without_function_modes():
        return tracing.version(tensor)


def _checksum(array: np.ndarray) -> int:
    return zlib.crc32(array.tobytes()) if array.nbytes <= MAX_BYTES else 0


def _is_used_again(array: np.ndarray) -> bool:
    """Whether the model's running function has this memory in a variable that it uses later."""
    if (frame := model_frame()) is None:
        return False
    later = map(frame.f_locals.get, locals_used_after(frame.f_code, running_offset(frame)))
    return any(isinstance(other, np.ndarray) and np.may_share_memory(array, other) for other in later)
