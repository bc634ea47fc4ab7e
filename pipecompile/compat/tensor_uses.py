"""What PyTorch's functions do with a tensor's elements, and which of PyTorch's own functions is asking."""

from __future__ import annotations

import dis
from functools import lru_cache
from itertools import pairwise
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor, nn

from pipecompile.utils.frames import running_offset

without_overrides = torch._C.DisableTorchFunctionSubclass
"""In this context no subclass's `__torch_function__` is called."""

NEW_PARAMETER = nn.Parameter.__new__.__code__
"""It insists that `detach` keeps the class."""
CONVERT_MODULE = nn.Module._apply.__code__
"""Behind `model.to`. It looks at each gradient, to convert that too."""
ZERO_MODULE = nn.Module.zero_grad.__code__


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


METADATA = _names("""
    shape size dim ndim ndimension numel nelement __len__ stride storage_offset dim_order names has_names data_ptr
    dtype device get_device layout element_size itemsize nbytes result_type __dir__
    is_cpu is_cuda is_meta is_mps is_xpu is_xla is_mtia is_ipu is_maia is_vulkan is_mkldnn is_nested is_quantized
    is_sparse is_sparse_csr is_floating_point is_complex is_signed is_conj is_neg is_contiguous is_pinned is_shared
    is_inference is_leaf is_same_size is_set_to _is_view _base _version _cdata _has_compatible_shallow_copy_type
    requires_grad requires_grad_ grad_fn grad_dtype retain_grad retains_grad output_nr share_memory_
    register_hook register_post_accumulate_grad_hook _backward_hooks _post_accumulate_grad_hooks
    _is_functional_tensor _is_zerotensor _has_symbolic_sizes_strides grad _grad
""")
"""These neither read nor write any element."""
OVERWRITING = _names("""
    copy_ _foreach_copy_ set_ zero_ _foreach_zero_ fill_ normal_ uniform_ random_ constant_ kaiming_uniform_
""")
"""These write all of their first argument, and do not read it."""
CONVERTING = _names("to type cpu cuda float double half bfloat16 contiguous")
"""These return the tensor itself if there is nothing to do."""
EXPOSING = _names("numpy __array__")
"""These return an array that may share the tensor's memory."""
_LIKE_FIRST = _names("""
    empty_like zeros_like ones_like full_like rand_like randn_like randint_like
    new new_empty new_empty_strided new_zeros new_ones new_full new_tensor
""")
_LIKE_SECOND = _names("to type_as view_as reshape_as expand_as")


def name_of(function: Any) -> str:
    """For a property's getter or setter, the property's."""
    name = getattr(function, "__name__", "")
    if name in ("__get__", "__set__"):
        owner = function.__self__
        return getattr(owner, "fget", owner).__name__
    return name


def read_arguments(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """Those whose elements the function reads."""
    if name in _LIKE_SECOND:
        return list(args[:1])
    skips_first = name in OVERWRITING or name in _LIKE_FIRST or (name == "__setitem__" and _is_everything(args[1]))
    unread = ("out", "tensor", "input") if skips_first else ("out",)
    return [*args[skips_first:], *(value for key, value in kwargs.items() if key not in unread)]


def _is_everything(index: Any) -> bool:
    return index is Ellipsis or (isinstance(index, slice) and index == slice(None))


def shares_memory(tensor: Tensor, other: Tensor) -> bool:
    try:
        return torch._C._is_alias_of(tensor, other)  # type: ignore[attr-defined]
    except RuntimeError:  # a sparse tensor, or one within `torch.func`, has no storage
        return False


def allow_in_compiled_graphs(kind: type[Tensor]) -> None:
    """The first run of a `torch.compile` graph refuses classes that it does not know, even those that only watch."""
    from torch._functorch._aot_autograd import runtime_wrappers

    if kind not in (known := getattr(runtime_wrappers, "HANDLED_TYPES", (kind,))):
        vars(runtime_wrappers)["HANDLED_TYPES"] = (*known, kind)


# Dynamo calls it as it traces. `torch.compiler.assume_constant_result` sets the same mark, but imports Dynamo.
vars(allow_in_compiled_graphs)["_dynamo_marked_constant"] = True


def takes_attribute_next(frame: FrameType) -> bool:
    """Whether the value that this frame is waiting for is followed by a dot, as `p.data` is in `p.data.copy_(x)`."""
    return running_offset(frame) in _before_attributes(frame.f_code)


@lru_cache(maxsize=256)
def _before_attributes(code: CodeType) -> frozenset[int]:
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    pairs = pairwise(steps)
    return frozenset(step.offset for step, after in pairs if after.opname in ("LOAD_ATTR", "LOAD_METHOD"))
