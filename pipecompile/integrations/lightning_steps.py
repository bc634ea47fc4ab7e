"""What surrounds `training_step` and its siblings, which run in the script's process and call the model from there."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from pipecompile.capture.places import Unwatched
from pipecompile.compat import lightning as compat
from pipecompile.compat.subclasses import interceptor_of
from pipecompile.errors import CaptureError, warn
from pipecompile.inplace.model import PIPELINED_SHARE, InPlaceModel

_AUTOCAST = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}


class LightningSteps:
    def __init__(self, in_place: InPlaceModel) -> None:
        self._in_place = in_place
        self._module: Any = in_place.session.model
        self._has_warned = False

    @contextmanager
    def running(self, step: str) -> Iterator[None]:
        trainer = self._module.trainer
        self._in_place.used_here.clear()
        with ExitStack() as stack:
            # Lightning enables autocast for one kind of device. The ranks may have another than the step's own code.
            if (dtype := _AUTOCAST.get(trainer.precision)) is not None:
                for kind in {"cpu", self._in_place.session.cluster.device.type}:
                    stack.enter_context(torch.autocast(kind, dtype, cache_enabled=False))
            stack.enter_context(compat.before_logging(trainer, _check_not_traced))
            for module in self._module.modules():
                if interceptor_of(module) and "forward" not in vars(module) and not compat.has_call_hooks(module):
                    vars(module)["forward"] = _Forward(module)
                    stack.callback(vars(module).pop, "forward")
            yield
        self._warn_of_work_here(step)

    def _warn_of_work_here(self, step: str) -> None:
        used = [record for record in self._in_place.used_here if record.is_parameter]
        if self._has_warned or not used:
            return
        share = sum(record.tensor.numel() for record in used) / sum(each.numel() for each in self._module.parameters())
        if share > PIPELINED_SHARE:
            self._has_warned = True
            largest = max(used, key=lambda record: (record.tensor.numel(), record.name))
            warn(
                f"{step} computes with {share:.0%} of the parameters in this process, such as {largest.name}. That is "
                "exact, but slow and not pipelined. Move those layers' calls into forward(), and call self(...)."
            )


class _Forward(Unwatched):
    """Makes `module.forward(x)` a call of the module, so that it runs on the ranks too."""

    def __init__(self, module: nn.Module) -> None:
        self._module, self.__wrapped__ = module, module.forward
        self._is_running = False

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._is_running or torch.compiler.is_compiling() or compat.has_call_hooks(self._module):
            return self.__wrapped__(*args, **kwargs)
        self._is_running = True
        try:
            return self._module(*args, **kwargs)
        finally:
            self._is_running = False

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the module gets its class's method."""
        return getattr, (self._module, "forward")


def _check_not_traced(name: str) -> None:
    if torch.compiler.is_compiling():
        raise CaptureError(
            f"self.log({name!r}) is called within forward(), which runs on the ranks. Return the value, and log it in "
            "the step."
        )
