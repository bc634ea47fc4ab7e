"""The fake tensors that take the place of real ones while the model is traced."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from pipecompile.capture.gpu_kernels import CUDA_AUTOCAST
from pipecompile.capture.origins import is_called_by_model, model_origin
from pipecompile.capture.python_state import Snapshot
from pipecompile.capture.recorder import Recorder
from pipecompile.capture.shared_arrays import TAKE_ARRAYS, SharedArrays
from pipecompile.capture.substitutes import SUBSTITUTES
from pipecompile.capture.values import Values
from pipecompile.compat import bitsandbytes, dispatcher, tracing
from pipecompile.compat.failures import tracks_gradient
from pipecompile.compat.older_operators import OLDER_SUBSTITUTES
from pipecompile.ir.ctx import Op
from pipecompile.ir.graph import Origin

FOREIGN_GRADIENT = "the loss uses a tensor that requires a gradient but is not one of the model's parameters"
FOREIGN_GRADIENT_WAY_OUT = "Make it an nn.Parameter of the model and read it from there, or detach it"
_READ_IN_PYTHON = (Tensor.tolist, Tensor.numpy, Tensor.__array__)
_READ_MEMORY = (Tensor.apply_, Tensor.map_, Tensor.map2_, Tensor.__dlpack__)
"""They would follow a fake tensor's null pointer."""
_ADDRESSES = (Tensor.data_ptr, Tensor.untyped_storage, Tensor.storage)
_GRAD = vars(Tensor.__base__)["grad"].__get__
_ADOPTS_DATA = torch.ops.aten.lift_fresh.default
"""`torch.from_numpy` and `torch.Tensor([...])` hand it the real tensor that they have made."""
_WITHOUT_TENSORS = (int, float, str, type(None), torch.Size, torch.dtype, torch.device, *tracing.SYMBOLIC)


@dataclass(frozen=True)
class FakeSource:
    """An input, a parameter, a buffer or a constant of the graph, with the fake tensor that takes its place."""

    kind: Op
    name: str
    real: Tensor
    fake: Tensor
    """Its value before the model ran."""
    tensor: Tensor
    """What the model is given: `fake`, in a wrapper that follows writes."""

    @property
    def was_written(self) -> bool:
        return tracing.unwrap(self.tensor) is not self.fake


class FakeTensors(TorchFunctionMode):
    """Makes the fake tensors of one call.

    As a function mode, it swaps any real tensor that the model reaches other than through a module, as by a closure.
    It also applies the substitutes, and answers `tolist()` and `numpy()`, which call no operator.
    """

    def __init__(
        self, recorder: Recorder, values: Values, device: torch.device, snapshot: Snapshot, imitates_autocast: bool
    ) -> None:
        super().__init__()
        self._substitutes = OLDER_SUBSTITUTES | SUBSTITUTES | (CUDA_AUTOCAST if imitates_autocast else {})
        self._recorder, self._values, self._shapes, self._device = recorder, values, recorder.shapes, device
        self._meta_constants = snapshot.meta_constants
        self.by_id: dict[int, FakeSource] = {}
        """By the id of the real tensor."""
        self.inputs: list[FakeSource] = []
        self.gradient_reader: Origin | None = None
        """Where the model looks at a parameter's `grad`, which is always None here."""
        self.arrays = SharedArrays(recorder, values, snapshot)

    def add(self, kind: Op, name: str, real: Tensor, shape: Sequence[Any] | None = None) -> FakeSource:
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
        if kind is Op.WEIGHT:
            tensor.requires_grad_(real.requires_grad)
        if bitsandbytes.is_4bit(real):
            bitsandbytes.share_quantization(real, tensor)
        source = FakeSource(kind, name, real, fake, tensor)
        if kind is Op.INPUT:  # the model may hold this very tensor too, and will still hold it for the next batch
            self.inputs.append(source)
        else:
            self.by_id[id(real)] = source
        return source

    def of_kind(self, *kinds: Op) -> list[FakeSource]:
        return [source for source in self.by_id.values() if source.kind in kinds]

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is _ADOPTS_DATA:
            self.arrays.adopt(args[0], fake := func(*args))
            return fake
        if not (_is_swapped(args) and _is_swapped(tuple(kwargs.values()))):
            args, kwargs = dispatcher.tree_map_only(Tensor, self.swap, (args, kwargs))
        self.arrays.before_call(args, kwargs)
        result = self._call(func, args, kwargs)
        self.arrays.after_call()
        return result

    def _call(self, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if func in _READ_IN_PYTHON:
            return self._read_in_python(func, *args, **kwargs)
        if func == _GRAD and isinstance(args[0], nn.Parameter) and is_called_by_model("zero_grad"):
            self.gradient_reader = self.gradient_reader or model_origin()
        if func is Tensor.__repr__:
            return f"tensor(..., size={tuple(map(tracing.example_value, args[0].shape))})"
        if func is Tensor.__deepcopy__ and not args[0].requires_grad:
            return args[0].clone()
        if func in _READ_MEMORY or (func in _ADDRESSES and is_called_by_model()):
            raise self._recorder.untraceable(f"{func.__name__}() needs a tensor's memory", "Use PyTorch operators")
        substitute = self._substitutes.get(func)
        if substitute is not None and (result := substitute(*args, **kwargs)) is not NotImplemented:
            return result
        return self.arrays.convert(func, args, kwargs) if func in TAKE_ARRAYS else func(*args, **kwargs)

    def _read_in_python(self, func: Callable[..., Any], tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        dtype, requires_grad = tensor.dtype, tensor.requires_grad
        # First raise what eager would, as for `numpy()` of a tensor that requires a gradient.
        tracing.for_real(
            lambda: func(torch.empty(0, dtype=dtype, device="cpu", requires_grad=requires_grad), *args, **kwargs)
        )
        value = self._values.read(torch.clone, tensor)
        result = tracing.for_real(lambda: func(value.clone(), *args, **kwargs))
        if func is Tensor.numpy:
            self.arrays.lend(tensor, result)
        return result

    def swap(self, tensor: Tensor) -> Tensor:
        """The tensor to trace with in place of this one. A real tensor that is new becomes a constant."""
        if _is_swapped(tensor):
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


def _is_swapped(value: Any) -> bool:
    """Whether a value surely holds no real tensor. Most arguments are so, and this is quicker than mapping them."""
    if isinstance(value, Tensor):
        is_fake = tracing.is_wrapped(value) or isinstance(value, tracing.FakeTensor)
        return is_fake or tracing.is_vmapped(value) or tracks_gradient(value)
    if type(value) in (tuple, list):
        return all(map(_is_swapped, value))
    return isinstance(value, _WITHOUT_TENSORS)
