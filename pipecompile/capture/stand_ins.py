"""The fake tensors that take the place of real ones while the model is traced."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from pipecompile.capture.recorder import Recorder
from pipecompile.capture.substitutes import SUBSTITUTES
from pipecompile.capture.values import Values
from pipecompile.compat import dispatcher, tracing
from pipecompile.ir.ctx import Op

_READ_IN_PYTHON = (Tensor.tolist, Tensor.numpy, Tensor.__array__)


@dataclass(frozen=True)
class StandIn:
    kind: Op
    name: str
    real: Tensor
    fake: Tensor
    """Its value before the model ran."""
    tensor: Tensor
    """What the model is given."""

    @property
    def was_written(self) -> bool:
        return tracing.unwrap(self.tensor) is not self.fake


class StandIns(TorchFunctionMode):
    """Also a mode that swaps real tensors which the model reaches by another way than its parameters and buffers."""

    def __init__(
        self,
        recorder: Recorder,
        values: Values,
        device: torch.device,
        meta_constants: Mapping[int, str],
    ) -> None:
        super().__init__()
        self._recorder, self._values, self._shapes, self._device = recorder, values, recorder.shapes, device
        self._meta_constants = meta_constants
        self.by_id: dict[int, StandIn] = {}

    def add(self, kind: Op, name: str, real: Tensor, shape: Sequence[Any] | None = None) -> StandIn:
        """Inputs come with a symbolic `shape` and are contiguous; the others keep their layout."""
        if shape is None:
            strides = tracing.for_real(lambda: torch.empty_like(real, device="meta").stride())
            fake = self._shapes.empty(real.shape, strides, real.dtype, self._device)
        else:
            fake = self._shapes.empty(shape, None, real.dtype, self._device)
        if kind is Op.CONSTANT:
            self._recorder.constant(real, fake)
        else:
            self._recorder.source(kind, name, fake)
        tensor = tracing.wrap(fake)
        if isinstance(real, nn.Parameter):
            tracing.mark_as_parameter(tensor)
        tensor.requires_grad_(kind is Op.WEIGHT and real.requires_grad)
        stand_in = StandIn(kind, name, real, fake, tensor)
        if kind is not Op.INPUT:  # the model may hold this very tensor too, and will still hold it for the next batch
            self.by_id[id(real)] = stand_in
        return stand_in

    def of_kind(self, *kinds: Op) -> list[StandIn]:
        return [stand_in for stand_in in self.by_id.values() if stand_in.kind in kinds]

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = dispatcher.tree_map_only(Tensor, self.swap, (args, kwargs or {}))
        if func in _READ_IN_PYTHON:
            value = self._values.read(torch.clone, args[0])
            return tracing.for_real(lambda: func(value.clone(), *args[1:], **kwargs))
        if func in SUBSTITUTES and (result := SUBSTITUTES[func](*args, **kwargs)) is not NotImplemented:
            return result
        return func(*args, **kwargs)

    def swap(self, tensor: Tensor) -> Tensor:
        if tracing.is_wrapped(tensor) or isinstance(tensor, tracing.FakeTensor):
            return tensor
        if id(tensor) not in self.by_id:
            if id(tensor) in self._meta_constants:
                raise self._recorder.error(
                    f"{self._meta_constants[id(tensor)]} is on the meta device and is neither a parameter nor a "
                    "buffer, so nothing can give it a value",
                    'Create it with device="cpu", or make it a buffer that its module\'s reset_parameters() sets',
                )
            if tensor.is_meta:  # functionalization makes these for its own use
                return tensor
            if tensor.requires_grad:
                raise self._recorder.error(FOREIGN_GRADIENT, FOREIGN_GRADIENT_WAY_OUT)
            self.add(Op.CONSTANT, "", tensor)
        return self.by_id[id(tensor)].tensor


FOREIGN_GRADIENT = "the loss uses a tensor that requires a gradient but is not one of the model's parameters"
FOREIGN_GRADIENT_WAY_OUT = "Make it an nn.Parameter of the model and read it from there, or detach it"
