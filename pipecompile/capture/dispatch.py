"""The dispatch mode that sees each operator of the model, and decides whether to record, answer or refuse it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from pipecompile.capture.counting import bincount
from pipecompile.capture.recorder import Recorder
from pipecompile.capture.values import SELECTING, Values
from pipecompile.compat import dispatcher, tracing

_DEVICE = torch.ops.prim.device.default


class RecordingMode(dispatcher.TorchDispatchMode):
    """Sits below autograd and functionalization, so it sees functional aten operators, forward and backward."""

    def __init__(self, recorder: Recorder, values: Values) -> None:
        super().__init__()
        self._recorder, self._values = recorder, values

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        recorder, kwargs = self._recorder, kwargs or {}
        if func is _DEVICE and isinstance(args[0], tracing.FakeTensor):  # asked several times for each operator
            return tracing.device_of(args[0])
        if func.namespace in ("prim", "profiler"):
            return func(*args, **kwargs)
        if torch.Tag.data_dependent_output in func.tags and not dispatcher.returns_tensors(func):
            return self._values.read(func, *args, **kwargs)
        if dispatcher.is_mutable(func):
            raise recorder.untraceable(
                f"{func} writes to a tensor in a way that cannot be captured",
                "Use an operator that returns a new tensor, or register the tensor as a buffer",
            )
        if kwargs.get("generator") is not None:
            raise recorder.untraceable("the model draws from a torch.Generator of its own", "Use the default generator")
        self._values.end_forced_branch()
        if func is torch.ops.aten.bincount.default and (counts := bincount(recorder, *args, **kwargs)) is not None:
            return counts
        try:
            result = recorder.fake_result(func, args, kwargs)
        except tracing.DEPENDS_ON_VALUES:
            if func not in SELECTING:
                raise
            result = self._values.select(func, args)
        recorder.record(func, args, kwargs, result)
        return result
