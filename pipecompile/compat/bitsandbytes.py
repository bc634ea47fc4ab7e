"""The conventions of bitsandbytes. It is not imported unless the model or the optimizer has come from it."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

LAYERS = "bitsandbytes.nn.modules"
OPTIMIZERS = "bitsandbytes.optim.optimizer"
_STATE_FORMAT = {"optim_bits", "min_8bit_size"}
"""The settings that an optimizer reads only when it makes a parameter's state."""


def _is_a(value: object, name: str) -> bool:
    return LAYERS in sys.modules and isinstance(value, getattr(sys.modules[LAYERS], name))


def is_4bit(tensor: Tensor) -> bool:
    return _is_a(tensor, "Params4bit")


def is_4bit_linear(module: nn.Module) -> bool:
    return _is_a(module, "Linear4bit")


def is_8bit(tensor: Tensor) -> bool:
    return _is_a(tensor, "Int8Params")


def quantization_of(weight: Tensor | None) -> Any:
    """A 4-bit weight's `QuantState`: its shape, its scales and so on. None until it is quantized."""
    return getattr(weight, "quant_state", None)


def share_quantization(weight: Tensor, stand_in: Any) -> None:
    stand_in.quant_state = quantization_of(weight)


def is_repacked(weight: Tensor) -> bool:
    """In eval mode on a CPU with AVX512-BF16, a layer rewrites its weight for a kernel that has no derivative."""
    return getattr(quantization_of(weight), "packing_format_for_cpu", False)


def settings_of(weight: Tensor) -> dict[str, Any]:
    """All that says what a 4-bit weight's bytes mean."""
    state = quantization_of(weight)
    settings = dict(getattr(state, "__dict__", {}))
    nested = getattr(settings.get("state2"), "__dict__", {})
    return settings | {f"state2.{name}": value for name, value in nested.items()}


def quantization_keys(model: nn.Module) -> Iterator[str]:
    """The keys that the model's state dict has for those settings."""
    for name, weight in model.named_parameters(remove_duplicate=False):
        if is_4bit(weight) and (state := quantization_of(weight)) is not None:
            yield from (f"{name}.{key}" for key in state.as_dict(packed=True))


def settle_overrides(optimizer: Any) -> None:
    """Make the state of each parameter for which `GlobalOptimManager` has another format, and part from that manager.

    It knows a parameter by its id and its place in its group, and both are others on a rank. It also holds whole
    modules, which would be sent along. Raises ValueError if it overrides a setting that every step reads.
    """
    if OPTIMIZERS not in sys.modules or not isinstance(optimizer, sys.modules[OPTIMIZERS].Optimizer8bit):
        return
    if not optimizer.initialized:
        optimizer.check_overrides()
    manager, overridden = optimizer.mng, []
    for group_index, group in enumerate(optimizer.param_groups):
        for index, parameter in enumerate(group["params"]):
            names = {*manager.index2config.get((group_index, index), ()), *manager.pid2config.get(id(parameter), ())}
            if others := names - _STATE_FORMAT:
                raise ValueError(
                    f"bitsandbytes' GlobalOptimManager overrides {', '.join(sorted(others))} for a parameter, which "
                    "the ranks cannot follow. Put that parameter in a group of its own."
                )
            if names and not optimizer.state.get(parameter):
                overridden.append((group, parameter, group_index, index))
    for place in overridden:
        optimizer.init_state(*place)
    optimizer.mng = object.__new__(type(manager))
    optimizer.mng.initialize()
