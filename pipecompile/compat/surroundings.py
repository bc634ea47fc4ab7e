"""The Python that a script can add to any model: global module hooks, saved-tensor hooks, modes and functions."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn.modules import module
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack


def global_module_hooks() -> tuple[Callable[..., Any], ...]:
    """Those of `register_module_forward_hook` and its like, but for those by which PyTorch's tools track modules."""
    hooks = (
        *module._global_forward_pre_hooks.values(),
        *module._global_forward_hooks.values(),
        *module._global_backward_pre_hooks.values(),
        *module._global_backward_hooks.values(),
    )
    return tuple(hook for hook in hooks if not (getattr(hook, "__module__", None) or "").startswith("torch.utils."))


@contextmanager
def after_every_module(hook: Callable[..., Any]) -> Iterator[None]:
    """A global forward hook that gets the keywords, and also runs after an error.

    PyTorch's handle leaves an entry behind, for which every later `torch.compile(module)` would warn of global hooks.
    """
    with module.register_module_forward_hook(hook, with_kwargs=True, always_call=True) as handle:
        try:
            yield
        finally:
            module._global_forward_hooks_with_kwargs.pop(handle.id, None)


def saved_tensors_hooks() -> tuple[Callable[..., Any], ...]:
    """The innermost pair, which alone is in force; or nothing."""
    return tuple(torch._C._autograd._top_saved_tensors_default_hooks(True) or ())


@contextmanager
def only_saved_tensors_hooks(hooks: tuple[Callable[..., Any], ...]) -> Iterator[None]:
    """Put this pair in force, or none."""
    engine, outer = torch._C._autograd, []
    while pair := saved_tensors_hooks():
        outer.append(pair)
        engine._pop_saved_tensors_default_hooks()
    if hooks:
        engine._push_saved_tensors_default_hooks(*hooks)
    try:
        yield
    finally:
        if hooks:
            engine._pop_saved_tensors_default_hooks()
        for pair in reversed(outer):
            engine._push_saved_tensors_default_hooks(*pair)


def function_modes() -> tuple[Any, ...]:
    """All but the one behind `torch.set_default_device`."""
    return tuple(mode for mode in _get_current_function_mode_stack() if not isinstance(mode, DeviceContext))


def dispatch_modes() -> tuple[Any, ...]:
    return tuple(_get_current_dispatch_mode_stack())


def custom_function(autograd_node: Any) -> type | None:
    """The subclass of `torch.autograd.Function` that has made a node, if one has."""
    return getattr(type(autograd_node), "_forward_cls", None)
