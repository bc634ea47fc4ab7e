"""PyTorch's dispatcher: its modes, its operators' schemas, and where those operators were registered.

Workers import this, so it leaves the slow imports to `tracing.py`.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._library.custom_ops import OPDEFS
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

__all__ = ["TorchDispatchMode", "tree_map_only"]

BACKWARD_FUNCTION = "_engine_run_backward"
"""The last Python function on the stack before autograd's engine takes over."""
DISPATCHER_MODULES = (
    *("torch._compile", "torch._dynamo", "torch._ops", "torch._decomp", "torch._refs", "torch._prims"),
    *("torch._subclasses", "torch.utils._"),
)
"""How the names begin of the modules whose code may run between a call of an operator from C++ and a mode."""


def version(tensor: Tensor) -> int:
    """A counter of in-place writes. Inference tensors have none."""
    return 0 if tensor.is_inference() else tensor._version


def schema(target: Any) -> Any:
    """An operator's `FunctionSchema`. None for any other callable."""
    return getattr(target, "_schema", None)


@cache
def returns_tensors(operator: Any) -> bool:
    return any("Tensor" in str(result.type) for result in operator._schema.returns)


def returns_nothing(operator: Any) -> bool:
    return not operator._schema.returns


def is_mutable(operator: Any) -> bool:
    """Whether it writes to an argument."""
    return operator._schema.is_mutable


def has_cpu_kernel(name: str) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(name, "CPU")


def written_arguments(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """The arguments that a call writes to."""
    written = []
    for position, formal in enumerate(operator._schema.arguments):
        if formal.alias_info is not None and formal.alias_info.is_write:
            written.append(args[position] if position < len(args) else kwargs.get(formal.name))
    return written


class Registration(NamedTuple):
    """How an operator came into this process."""

    name: str
    """As in "torchvision::nms"."""
    signature: str
    """As in "(Tensor x) -> Tensor"."""
    files: set[str]
    """The source files that registered it or its kernels."""
    function: Callable[..., Any] | None
    """The function that `torch.library.custom_op` decorated, if the operator was made so."""
    has_several_kernels: bool
    """Whether that function is not its kernel on every device."""


def registration(operator: Any) -> Registration:
    name = operator._schema.name
    signature = "(" + str(operator._schema).partition("(")[2]
    files = set(re.findall(r"registered at (.+?):\d+", torch._C._dispatch_dump(operator.name())))
    definition = OPDEFS.get(name)
    if definition is None:
        return Registration(name, signature, files, None, False)
    return Registration(name, signature, files, definition._init_fn, len(definition._backend_fns) > 1)
