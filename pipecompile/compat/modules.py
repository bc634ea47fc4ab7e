"""The private attributes and methods of `nn.Module` and of its subclasses."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

SUBMODULES = "_modules"
TABLES = (SUBMODULES, "_parameters", "_buffers")
"""The attributes in which a module keeps what it has registered."""
OPERATOR_TYPES = (torch._ops.OpOverload, torch._ops.OpOverloadPacket)
"""They fill caches of their own when they are called."""
DERIVED_ATTRIBUTES = frozenset({"_flat_weights", "_flat_weight_refs"})
"""Recurrent layers make these lists anew from their parameters."""

WEIGHT_INITIALIZER = "_init_weights"
"""The method of a transformers model that initializes any one of its modules, which it takes as its argument."""
OWN_INITIALIZERS = ("reset_parameters", "_reset_parameters", WEIGHT_INITIALIZER, "init_weights")
"""The methods, without arguments, by which a module sets its own tensors."""


def registered_tensors(model: nn.Module) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """What `named_parameters` and `named_buffers` give, in a fraction of their time. Every call of a model asks."""
    kind = type(model)
    if kind.named_parameters is not nn.Module.named_parameters or kind.named_buffers is not nn.Module.named_buffers:
        return dict(model.named_parameters()), dict(model.named_buffers())
    parameters: dict[int, tuple[str, Tensor]] = {}
    buffers: dict[int, tuple[str, Tensor]] = {}
    pending, seen = [("", model)], set()
    while pending:
        prefix, module = pending.pop()
        if id(module) in seen:
            continue
        seen.add(id(module))
        for name, parameter in module._parameters.items():
            if parameter is not None:
                parameters.setdefault(id(parameter), (prefix + name, parameter))
        for name, buffer in module._buffers.items():
            if buffer is not None:
                buffers.setdefault(id(buffer), (prefix + name, buffer))
        if children := module._modules:
            pending += [(f"{prefix}{name}.", child) for name, child in children.items() if child is not None][::-1]
    return dict(parameters.values()), dict(buffers.values())


def reduce_parametrized(module: nn.Module, state: dict[str, Any]) -> tuple[Any, ...]:
    """What `__reduce__` would return for a parametrized module with this state, if PyTorch let it be pickled.

    Such a module has a class of its own, which refers to the module. So the copy gets a new one.
    """
    return object.__new__, (type(module).__base__,), state, None, None, _parametrize_again


def _parametrize_again(module: nn.Module, state: dict[str, Any]) -> None:
    vars(module).update(state)
    parametrize._inject_new_class(module)
    for name in state[SUBMODULES]["parametrizations"]:
        parametrize._inject_property(module, name)
