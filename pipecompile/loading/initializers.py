"""Record how a meta model would have been initialized on the CPU, by running its initializers on fake tensors."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.nn.utils import parametrize

from pipecompile.capture.python_state import Snapshot
from pipecompile.compat import hugging_face, tracing
from pipecompile.compat.modules import OWN_INITIALIZERS, WEIGHT_INITIALIZER
from pipecompile.loading.recording import DeferredRecorder
from pipecompile.runtime.deferred import DeferredTensor

Initializer = tuple[nn.Module, Callable[[], object]]
"""A module, and a call that may write its tensors and those of its submodules."""


def initialize(model: nn.Module, wanted: Mapping[str, Tensor], seed: int) -> dict[str, DeferredTensor | str]:
    """For each wanted tensor, how to make it, or the reason why that is not known. The model is left as it was."""
    ids = set(map(id, wanted.values()))
    wanted_in = {module: ids.intersection(map(id, _tensors(module))) for module in model.modules()}
    initializers = [*_own(model), *_applied(model, None), *hugging_face.adapter_initializers(model)]
    adapters = hugging_face.adapter_tensors(model)
    reasons = {key: "PEFT computes its first value" for key, is_covered in adapters.items() if not is_covered}
    snapshot, recorder, originals = Snapshot({"model": model}), DeferredRecorder(seed), list(_tensors(model))
    try:
        with recorder.recording():
            blanks = {id(tensor): _blank(recorder, tensor) for tensor in originals}
            with tracing.swapped(model, blanks) as contents:
                for module, initializer in initializers:
                    if wanted_in[module] and (failure := _failure_of(initializer)):
                        reasons |= dict.fromkeys(wanted_in[module], f"initializing {type(module).__name__} {failure}")
                final = contents()
            outcomes: dict[str, DeferredTensor | str] = {}
            for name, tensor in wanted.items():
                key = id(tensor)
                outcomes[name] = reasons.get(key) or _outcome(recorder, tensor, blanks[key], final[key][0])
            return outcomes
    finally:
        snapshot.restore()


def _outcome(recorder: DeferredRecorder, original: Tensor, blank: Tensor, final: Any) -> DeferredTensor | str:
    """How to make a tensor, or why not. `final` is what has its place in the end, as an initializer may assign one."""
    if not isinstance(final, Tensor) or final.shape != original.shape:
        return "its initializer gives it another shape"
    if recorder.deferred(final) is None:
        return "no reset_parameters() or _init_weights() sets it"
    # A meta tensor has no values, but it counts the writes that it has taken.
    if final is blank and tracing.version(original) > tracing.version(blank) > 0:
        return "code other than reset_parameters() or _init_weights() has written to it, which cannot be repeated"
    if (final.dtype, final.stride()) != (original.dtype, original.stride()):
        final = recorder.blank(original).copy_(final)
    return recorder.deferred(final) or "it has no value"


def _own(model: nn.Module) -> Iterator[Initializer]:
    """The calls by which each module's constructor sets its own tensors."""
    for module in _inside_out(model):
        if hugging_face.is_pretrained(module):
            continue
        for name in OWN_INITIALIZERS:
            if _takes(module, name):
                # Each class that defines the method has a constructor that calls it.
                for _ in range(sum(name in vars(base) for base in type(module).__mro__)):
                    yield module, partial(_with_parametrizations, module, getattr(module, name))


def _applied(module: Any, init_weights: Callable[[nn.Module], object] | None) -> Iterator[Initializer]:
    """`_init_weights(module)` runs for each module, taken from the nearest one around it that has that method."""
    if _takes(module, WEIGHT_INITIALIZER, module):
        init_weights = getattr(module, WEIGHT_INITIALIZER)
    for child in reversed(list(module.children())):
        yield from _applied(child, init_weights)
    if init_weights is not None:
        yield module, partial(init_weights, module)


def _inside_out(module: nn.Module) -> Iterator[nn.Module]:
    """Later siblings come first, so that of the modules which share a tensor the first has the last word."""
    for child in reversed(list(module.children())):
        yield from _inside_out(child)
    yield module


def _with_parametrizations(module: Any, initializer: Callable[[], object]) -> None:
    """Under weight norm the initializer writes a computed tensor. Assigning that sets the parameters behind it."""
    with parametrize.cached():
        initializer()
        computed = {name: getattr(module, name) for name in getattr(module, "parametrizations", ())}
    for name, value in computed.items():
        setattr(module, name, value)


def _failure_of(initializer: Callable[[], object]) -> str | None:
    try:
        initializer()
    except Exception as error:
        return f"without values failed with {type(error).__name__}: {error}".partition("\n")[0].rstrip(".")
    return None


def _takes(module: nn.Module, method: str, *arguments: object) -> bool:
    """Whether the module's class has the method, and these are the arguments that it needs."""
    if not callable(getattr(type(module), method, None)):
        return False
    parameters = inspect.signature(getattr(module, method)).parameters.values()
    named = [formal for formal in parameters if formal.kind not in (formal.VAR_POSITIONAL, formal.VAR_KEYWORD)]
    required = [formal for formal in named if formal.default is formal.empty]
    return len(required) == len(arguments)


def _blank(recorder: DeferredRecorder, like: Tensor) -> Tensor:
    blank = recorder.blank(like)
    if isinstance(like, nn.Parameter):
        tracing.mark_as_parameter(blank)
    return blank


def _tensors(module: nn.Module) -> Iterator[Tensor]:
    return (tensor for tensor in (*module.parameters(), *module.buffers()) if not nn.parameter.is_lazy(tensor))
