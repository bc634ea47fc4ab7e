"""Tensors that have a shape and no memory, and the private names that it takes to make them behave."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils import _foreach_utils
from torch.utils._pytree import tree_leaves as leaves_of

__all__ = ["leaves_of"]

_DATA, _GRAD = (vars(torch._C.TensorBase)[name] for name in ("data", "grad"))
_CALL = "_compiled_call_impl"
"""`Module.__call__` calls this attribute if it is set. Copies and pickles of a module leave it out."""
outside_torch_compile = torch._disable_dynamo
"""As `torch.compiler.disable`, which would import the compiler at once."""


class RemoteTensor(Tensor):
    """A tensor whose elements are elsewhere. Autograd treats it like any other, and its operators go to `dispatch`."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    own_grad_dtype: torch.dtype | None = None

    @classmethod
    def like(cls, layout: Tensor, device: torch.device) -> Self:
        """With the dtype, the shape and the strides of `layout`."""
        with torch.inference_mode(False):
            return Tensor._make_wrapper_subclass(
                cls, layout.shape, layout.stride(), layout.storage_offset(), dtype=layout.dtype, device=device
            )

    @classmethod
    @outside_torch_compile
    def __torch_dispatch__(cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if func._can_decompose() and (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result  # in inference mode nothing has decomposed it yet
        return cls.dispatch(func, tuple(args), kwargs)

    @classmethod
    def dispatch(cls, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def local(self) -> Tensor | None:
        """The tensor in this process that has the elements, if there is one."""
        return None

    def take_memory(self) -> None:
        """Get real memory through `set_layout`, which a plain tensor is about to share."""
        raise NotImplementedError


def _before_assigning_data(tensor: Tensor, data: Tensor) -> bool:
    """`tensor.data = data` copies a pointer to the memory, and this check is the only operator that it calls."""
    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(torch._C.DispatchKey.PythonTLSSnapshot)):
        is_compatible = torch._has_compatible_shallow_copy_type(tensor, data)
    if isinstance(data, RemoteTensor) and not isinstance(tensor, RemoteTensor):
        data.take_memory()
    return is_compatible


@cache
def guard_data_assignment() -> torch.library.Library:
    """From now on. Only calls with a tensor of a subclass, or under a mode, have this dispatch key."""
    library = torch.library.Library("aten", "IMPL")
    library.impl("_has_compatible_shallow_copy_type", _before_assigning_data, "PythonTLSSnapshot")
    return library


def local_tensor(tensor: Tensor) -> Tensor | None:
    """A tensor's elements, if they are in this process's memory."""
    if isinstance(tensor, RemoteTensor):
        return tensor.local()
    return None if tensor.is_meta else tensor


def take_place_of(tensor: Tensor, other: Tensor) -> None:
    """Turn a leaf into a tensor of another class. It stays the same object, with its hooks and attributes."""
    hooks, accumulation_hooks = tensor._backward_hooks, tensor._post_accumulate_grad_hooks
    requires_grad, gradient = tensor.requires_grad, local_grad(tensor)
    is_parameter = isinstance(tensor, nn.Parameter)
    torch._C._swap_tensor_impl(tensor, other)
    tensor.__class__, other.__class__ = type(other), type(tensor)
    vars(tensor).pop("_is_param", None)
    if is_parameter and type(tensor) is Tensor:
        tensor.__class__ = nn.Parameter
    elif is_parameter:
        vars(tensor)["_is_param"] = True
    tensor.requires_grad_(requires_grad)
    if gradient is not None and (gradient.dtype, gradient.device) == (tensor.dtype, tensor.device):
        set_local_grad(tensor, gradient)
    if hooks is not None:
        tensor._backward_hooks = hooks
    if accumulation_hooks is not None:
        tensor._post_accumulate_grad_hooks = accumulation_hooks


def plain_data(tensor: Tensor) -> Tensor:
    """`tensor.data`, whatever a subclass has made of that property."""
    return _DATA.__get__(tensor)


def set_layout(tensor: RemoteTensor, like: Tensor) -> None:
    _DATA.__set__(tensor, like)


def local_grad(tensor: Tensor) -> Tensor | None:
    """The gradient that autograd has left in this process."""
    return _GRAD.__get__(tensor)


def set_local_grad(tensor: Tensor, gradient: Tensor | None) -> None:
    _GRAD.__set__(tensor, gradient)


def allow_foreach(kind: type[Tensor]) -> None:
    """Let PyTorch's clipping pass whole lists of such tensors to one operator."""
    _foreach_utils._foreach_supported_types.append(kind)


def foreach_name(operator: Any) -> str | None:
    """ "mul_" for the operator that does so to each tensor of a list. None for any other operator."""
    name = operator.overloadpacket.__name__
    return name.removeprefix("_foreach_") if name.startswith("_foreach_") else None


UNSCALE = torch.ops.aten._amp_foreach_non_finite_check_and_unscale_.default
"""What `GradScaler` calls."""
FOREACH_MULTIPLY = torch.ops.aten._foreach_mul_.Tensor
FOREACH_NORM = torch.ops.aten._foreach_norm.Scalar


def intercept_calls(module: nn.Module, call: Callable[..., Any] | None) -> None:
    """Have `module(...)` call this instead, before any hook. None undoes it."""
    if call is None:
        vars(module).pop(_CALL, None)
    else:
        vars(module)[_CALL] = call


def interceptor_of(module: nn.Module) -> Any:
    return vars(module).get(_CALL)


def call_eagerly(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return module._call_impl(*args, **kwargs)


def is_transformed() -> bool:
    """Whether this runs under a transform of `torch.func`, or under forward-mode differentiation."""
    return torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0


def keeps_graph() -> bool:
    """The `retain_graph` of the running backward pass."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def will_get_gradient(node: Any) -> bool:
    """Whether the running backward pass is to give this node a gradient. With `inputs=`, only some get one."""
    try:
        return torch._C._will_engine_execute_node(node)
    except RuntimeError:  # only for a leaf that `torch.autograd.grad` was asked for
        return True


def running_backward() -> int:
    """A number for the running backward pass."""
    return torch._C._current_graph_task_id()


@contextmanager
def as_at_top_level() -> Iterator[None]:
    """Within `dispatch`, autograd and much else is switched off. This switches it on, and autocast and modes off."""
    with torch._C._ForceDispatchKeyGuard(*_default_keys()), torch.inference_mode(False), torch.no_grad():
        yield


@cache
def _default_keys() -> tuple[Any, Any]:
    """Those of a new thread."""

    def keys() -> tuple[Any, Any]:
        return torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(keys).result()
