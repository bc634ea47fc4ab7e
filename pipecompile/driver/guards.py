"""Catch the two easy mistakes: using the model's old weights, and stepping an optimizer that reaches no rank."""

from __future__ import annotations

import functools
import logging
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from pipecompile.capture.places import Unwatched
from pipecompile.compat import tracing
from pipecompile.driver.gradients import Gradients
from pipecompile.driver.weights import Weights
from pipecompile.errors import PipeCompileError, warn


class StaleModelGuard(Unwatched):
    """A hook on the model that warns, once, when it is called or saved while the ranks have newer weights."""

    def __init__(self, model: nn.Module, weights: Weights) -> None:
        self._model, self._weights = model, weights
        self._handles: list[Any] = []
        self._quiet = False
        self._closed = False

    def before_use(self, insist: bool) -> None:
        self._weights.follow_model(insist)

    def after_change(self) -> None:
        if not self._handles and self._weights.model_is_stale():
            self._handles = [
                self._model.register_forward_pre_hook(self),
                self._model.register_state_dict_pre_hook(self),
            ]

    def close(self) -> None:
        self._closed = True
        if self._quiet or not self._weights.model_is_stale():
            for handle in self._handles:
                handle.remove()

    @contextmanager
    def paused(self) -> Iterator[None]:
        quiet, self._quiet = self._quiet, True
        try:
            yield
        finally:
            self._quiet = quiet

    def __call__(self, *hook_arguments: Any) -> None:
        if not self._quiet and not torch.compiler.is_compiling() and self._weights.model_is_stale():
            self._quiet = True
            when = ", before closing the pipeline" if self._closed else ""
            warn(f"the model's weights are behind the pipeline's. Copy them back with {_way_back(self._model)}{when}.")

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickling the model saves it too. The copy gets an idle hook that needs only the standard library."""
        self()
        return functools.partial, (logging.getLogger("pipecompile").log, logging.NOTSET, "")


class OptimizerGuard:
    """Stepping a plain optimizer over the model's parameters would do nothing, so it raises."""

    def __init__(self, model: nn.Module, gradients: Gradients) -> None:
        self._model, self._gradients = model, gradients
        self.originals: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        # PyTorch's table of hooks must not keep the model alive, nor change while a step walks through it.
        # So the hook is weak, and only an explicit `close` removes it.
        check = weakref.WeakMethod(self._check)
        self._handle = register_optimizer_step_pre_hook(lambda optimizer, *_: (check() or _ignore)(optimizer))

    def close(self) -> None:
        self._handle.remove()

    def _check(self, optimizer: Optimizer) -> None:
        if _is_wrapper(optimizer):
            return
        if optimizer in self.originals or (self._gradients.exist and self._is_stranded(optimizer)):
            raise PipeCompileError(
                "this optimizer cannot reach the weights and gradients on the ranks. Step the one that "
                "pipe.optimizer() returns: opt = pipe.optimizer(opt)."
            )

    def _is_stranded(self, optimizer: Optimizer) -> bool:
        held = {id(parameter): parameter for group in optimizer.param_groups for parameter in group["params"]}
        if all(parameter.grad is not None for parameter in held.values()):
            return False  # as for each chunk that a rank steps, which must not walk the model
        ours = [parameter for parameter in self._model.parameters() if id(parameter) in held]
        return bool(ours) and all(parameter.grad is None for parameter in ours)


def _way_back(model: nn.Module) -> str:
    if not any(tensor.is_meta for tensor in (*model.parameters(), *model.buffers())):
        return "model.load_state_dict(pipe.state_dict())"
    assign = "model.load_state_dict(pipe.state_dict(), assign=True)"
    if any(buffer.is_meta for buffer in tracing.unsaved_buffers(model)):
        return f"pipe.copy_to_model(), since {assign} would leave some buffers on the meta device"
    return assign


def _ignore(optimizer: Optimizer) -> None:
    pass


def _is_wrapper(optimizer: Optimizer) -> bool:
    return type(optimizer).__module__.startswith("pipecompile.")
