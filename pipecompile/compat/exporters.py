"""PyTorch's own tracers and TorchScript's writer, as they meet a model in place."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import cache, wraps
from typing import Any

import torch
from torch import Tensor
from torch.fx import _symbolic_trace

from pipecompile.compat.subclasses import RemoteTensor

_WRITERS = ("save", "save_to_buffer", "_save_for_lite_interpreter", "_save_to_buffer_for_lite_interpreter")


def is_recording() -> bool:
    """Whether this runs under `torch.jit.trace`, `torch.export` or `torch.fx.symbolic_trace`."""
    return torch.jit.is_tracing() or torch.compiler.is_exporting() or _symbolic_trace.is_fx_symbolic_tracing()


@cache
def guard_saving() -> None:
    """From now on. The writer reads a tensor's memory without asking its class, and crashes on one that has none."""
    for kind in (torch.jit.ScriptModule, torch.jit.RecursiveScriptModule):
        for name in vars(kind).keys() & _WRITERS:
            setattr(kind, name, _with_memory(vars(kind)[name]))
    vars(torch.jit)["_unique_state_dict"] = _results_with_memory(torch.jit._unique_state_dict)


def _with_memory(write: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(write)
    def guarded(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        _give_memory(_tensors_of(module))
        return write(module, *args, **kwargs)

    return guarded


def _results_with_memory(read: Callable[..., dict[str, Tensor]]) -> Callable[..., dict[str, Tensor]]:
    """`torch.onnx.export(dynamo=False)` writes these."""

    @wraps(read)
    def guarded(module: Any, keep_vars: bool = False) -> dict[str, Tensor]:
        state = read(module, keep_vars)
        if not keep_vars:
            _give_memory(state.values())
        return state

    return guarded


def _give_memory(tensors: Iterable[Tensor]) -> None:
    for tensor in tensors:
        if isinstance(tensor, RemoteTensor):
            tensor.take_memory()


def _tensors_of(root: Any) -> Iterator[Tensor]:
    """Freezing turns weights into constants of the graphs."""
    yield from (*root.parameters(), *root.buffers())
    for module in root.modules():
        for name in module._c._method_names():
            for node in module._c._get_method(name).graph.findAllNodes("prim::Constant"):
                if node.hasAttribute("value") and node.kindOf("value") == "t":
                    yield node.t("value")
