"""What torch.optim and its schedulers keep on an optimizer, under private names."""

from __future__ import annotations

from functools import cache
from typing import Any

from torch.optim import Optimizer

_SET_BY_SCHEDULERS = ("step", "_opt_called")


def has_scheduler(optimizer: Optimizer) -> bool:
    return hasattr(optimizer.step, "_wrapped_by_lr_sched")


def has_hooks(optimizer: Optimizer) -> bool:
    """On its step or its state dict. Global hooks do not count."""
    return any(vars(optimizer).get(name) for name in _base_attributes() if name.endswith("hooks"))


def own_attributes(optimizer: Optimizer) -> dict[str, Any]:
    """Those that neither the base class nor a scheduler has set."""
    foreign = {*_base_attributes(), *_SET_BY_SCHEDULERS}
    return {name: value for name, value in vars(optimizer).items() if name not in foreign}


def copy_of(optimizer: Optimizer, groups: list[dict[str, Any]], state: Any) -> Optimizer:
    """One of the same class with other groups and another state, and without hooks. Its constructor is not run."""
    made = object.__new__(type(optimizer))
    Optimizer.__init__(made, [{"params": []}], optimizer.defaults)
    vars(made).update(own_attributes(optimizer), param_groups=groups, state=state)
    return made


@cache
def _base_attributes() -> list[str]:
    return list(vars(Optimizer([{"params": []}], {})))
