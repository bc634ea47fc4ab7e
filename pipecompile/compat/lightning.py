"""The private names of Lightning and torchmetrics. Nothing here imports them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

PACKAGES = ("lightning.pytorch", "pytorch_lightning")
"""The same code under two names. Neither accepts the other's objects."""
_MODEL_LIBRARIES = ("torch", "torchvision", "transformers", "peft", "diffusers", "timm")
"""Their `outputs` or `loss` is never that of a LightningModule which holds one of their models."""
METRIC_CACHE = "_computed"
"""An attribute that each update of a metric, and each computation, names."""
DEVICE = "_device"
"""What a LightningModule's `device` returns."""
LOOP_ATTRIBUTES = {DEVICE, "_trainer", "_current_fx_name", "_metric_attributes", "_param_requires_grad_state"}
"""What Lightning's loops keep in a LightningModule."""
MODULE_ATTRIBUTES = (*vars(nn.Module()), "forward")
"""The mode, the hooks, the tables, and a `forward` of the instance's own. A trace replaces some while it runs."""


def package_of(cls: type) -> str | None:
    """The one of `PACKAGES` that a class, or a base of it, comes from."""
    homes = [str(base.__module__) for base in cls.__mro__]
    return next((name for home in homes for name in PACKAGES if home.startswith(name + ".")), None)


def may_use_objects(module: str) -> bool:
    """Whether the code of a Python module may read the attributes of a LightningModule."""
    return module.partition(".")[0] not in _MODEL_LIBRARIES


def keeps_books(cls: type) -> bool:
    """Whether it is a Trainer, a LightningModule or the like, and not also a model library's layer."""
    bases = (base for base in cls.__mro__ if base is not nn.Module)
    return package_of(cls) is not None and all(may_use_objects(base.__module__) for base in bases)


def only_accumulates(trainer: Any) -> bool:
    """Whether no optimizer's step follows the present batch."""
    return bool(trainer.training and trainer.fit_loop._should_accumulate())


def is_metric(cls: type) -> bool:
    return any(base.__module__ in ("torchmetrics.metric", "torchmetrics.collections") for base in cls.__mro__)


def is_a(value: object, name: str) -> bool:
    """Whether it is an instance of Lightning's class of that name, in either package."""
    return any(base.__name__ == name and package_of(base) for base in type(value).__mro__)


@contextmanager
def reporting_device(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Have `self.device` of each LightningModule in the model be this one, as that of its traced weights is."""
    found = [vars(each) for each in model.modules() if DEVICE in vars(each) and package_of(type(each))]
    before = [attributes[DEVICE] for attributes in found]
    try:
        for attributes in found:
            attributes[DEVICE] = device
        yield
    finally:
        for attributes, own in zip(found, before, strict=True):
            attributes[DEVICE] = own


def has_call_hooks(module: nn.Module) -> bool:
    """Whether `module(x)` does more than `module.forward(x)`."""
    tables = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
    return any(getattr(module, table) or getattr(nn.modules.module, f"_global{table}") for table in tables)


def detects_anomalies(trainer: Any) -> bool:
    return trainer._detect_anomaly


def syncs_batch_norm(trainer: Any) -> bool:
    return trainer._accelerator_connector._layer_sync is not None


def chosen_devices(trainer: Any) -> list[Any]:
    return trainer._accelerator_connector._parallel_devices


def nodes(trainer: Any) -> int:
    return trainer._accelerator_connector._num_nodes_flag


def is_compiled(module: Any) -> bool:
    """Whether the Trainer was given `torch.compile(module)`."""
    return module._compiler_ctx is not None


@contextmanager
def before_logging(trainer: Any, check: Callable[[str], None]) -> Iterator[None]:
    """Call `check` with the name of each value that `self.log` is about to store."""
    results = trainer._results
    if results is None:
        yield
        return

    def log(hook: str, name: str, *args: Any, **kwargs: Any) -> None:
        check(name)
        type(results).log(results, hook, name, *args, **kwargs)

    results.log = log
    try:
        yield
    finally:
        del results.log


def summarize_without_calling(trainer: Any) -> None:
    """Keep the ModelSummary callback from calling the model on its `example_input_array`."""
    for callback in trainer.callbacks:
        if is_a(callback, "ModelSummary"):
            callback._summary = partial(_summary, callback)


def _summary(callback: Any, trainer: Any, module: Any) -> Any:
    example, module.example_input_array = module.example_input_array, None
    try:
        return type(callback)._summary(callback, trainer, module)
    finally:
        module.example_input_array = example
