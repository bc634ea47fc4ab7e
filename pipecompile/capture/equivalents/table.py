"""Replace the functions of libraries by their equivalents, for as long as a model is traced."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any, NamedTuple

import torch

from pipecompile.capture.equivalents import bitsandbytes, trl
from pipecompile.compat.bitsandbytes import LAYERS
from pipecompile.compat.trl import CHOOSES_TRITON
from pipecompile.utils.attributes import patched

Function = Callable[..., Any]


class Equivalent(NamedTuple):
    """A function that computes what a library's function, or its `autograd.Function`, does."""

    module: str
    """Nothing is replaced unless it has been imported."""
    name: str
    """Within the module, as in "Class.method"."""
    function: Function
    """Its parameters must be those of the original."""
    agrees: Callable[[Function], bool] | None = None
    """Compares it with the original on a small example, since a release may change the meaning and keep the names."""


EQUIVALENTS = (
    Equivalent("trl.kernels.chunked_logprob", "ChunkedLogProbFunction.apply", trl.log_probs, trl.agrees),
    Equivalent("trl.trainer.utils", CHOOSES_TRITON, trl.never_selects_tokens),
    Equivalent(LAYERS, "Linear4bit.forward", bitsandbytes.linear_4bit, bitsandbytes.agrees),
    Equivalent("peft.tuners.lora.dora", "dequantize_module_weight", bitsandbytes.weight_of),
    Equivalent("peft.tuners.lora.variants", "dequantize_module_weight", bitsandbytes.weight_of),
)


@contextmanager
def using_equivalents() -> Iterator[None]:
    """A function that is not as we know it stays. Tracing it gives the library's own results, or a clear error."""
    with ExitStack() as stack:
        for equivalent in EQUIVALENTS:
            *path, attribute = equivalent.name.split(".")
            owner: Any = sys.modules.get(equivalent.module)
            for name in path:
                owner = getattr(owner, name, None)
            original = getattr(owner, attribute, None)
            if original is not None and _is_equivalent(equivalent, original):
                stack.enter_context(patched(owner, {attribute: equivalent.function}))
        yield


@cache
def _is_equivalent(equivalent: Equivalent, original: Function) -> bool:
    if _parameters(original) != _parameters(equivalent.function):
        return False
    if equivalent.agrees is None:
        return True
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
        torch.device("cpu"),
        torch.random.fork_rng([]),
    ):
        try:
            return equivalent.agrees(original)
        except (RuntimeError, TypeError, ValueError):
            return False


def _parameters(function: Function) -> list[tuple[str, Any]]:
    """Their names and defaults. Those of an `autograd.Function` are its forward's, after the context."""
    owner = getattr(function, "__self__", None)
    if isinstance(owner, type) and issubclass(owner, torch.autograd.Function):
        return _parameters(owner.forward)[1:]
    return [(parameter.name, parameter.default) for parameter in inspect.signature(function).parameters.values()]
