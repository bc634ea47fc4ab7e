"""Notice Python state that an eager module changes on a rank, in a branch that its probe did not take.

Such a change is never eager's. One to the module is lost with the copy that ran, and one to a global stays in the
rank's process, where it is made several times for each micro-batch.
"""

from __future__ import annotations

import logging
import pickle
import random
from collections import deque
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pipecompile.compat.dispatcher import version
from pipecompile.compat.modules import DERIVED_ATTRIBUTES
from pipecompile.ir.eager import EagerCall
from pipecompile.ops.bindings import bindings

MAX_DEPTH, MAX_ITEMS = 3, 1000
"""Of a larger container only the length is watched."""
_PLAIN = (bool, int, float, str, bytes, type(None))
_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)
_OF_EVERY_MODULE = frozenset(vars(nn.Module())).union(DERIVED_ATTRIBUTES)


class StateWatch:
    """Watches one call."""

    def __init__(self, call: EagerCall) -> None:
        reached = bindings(call.call.references, call.users_modules.__contains__)
        self._outside = [binding for binding in reached if binding.is_users]
        self._attributes: dict[str, Any] = {}
        self._before: dict[str, Any] = {}

    def start(self, module: nn.Module) -> None:
        """With the copy that is about to run. Attributes that it assigns are results, so only objects are watched."""
        for path, owner in module.named_modules():
            for name, value in vars(owner).items():
                if name not in _OF_EVERY_MODULE and not isinstance(value, _PLAIN):
                    self._attributes[f"{path}.{name}".lstrip(".")] = value
        self._before = self._state()

    def change(self) -> str | None:
        """The name of something that the call has changed."""
        return next((name for name, now in self._state().items() if _differs(self._before[name], now)), None)

    def _state(self) -> dict[str, Any]:
        """The module's own generators and tensors are meant to change."""
        state = {name: _contents(value, MAX_DEPTH, is_own=True) for name, value in self._attributes.items()}
        return state | {binding.path: _contents(binding.read(), MAX_DEPTH, is_own=False) for binding in self._outside}


def _contents(value: Any, depth: int, is_own: bool) -> Any:
    """A string for a plain value, a dictionary for whatever holds other values, and a tuple for the rest."""
    if isinstance(value, _PLAIN):
        return repr(value)
    if isinstance(value, Tensor):
        return id(value), is_own or version(value)
    if isinstance(value, torch.Generator):
        return (is_own or value.get_state().tolist(),)
    if isinstance(value, _GENERATORS):
        return (is_own or pickle.dumps(value),)
    if isinstance(value, np.ndarray):
        return (value.size > MAX_ITEMS or value.tobytes(),)
    if depth == 0 or callable(value) or isinstance(value, (ModuleType, logging.Logger)):
        return (id(value),)
    items: dict[Any, Any]
    if isinstance(value, (list, tuple, set, deque)):
        items = dict(enumerate(value)) if len(value) <= MAX_ITEMS else {}
        items["length"] = len(value)
    else:
        items = value if isinstance(value, dict) else getattr(value, "__dict__", {})
    if len(items) > MAX_ITEMS + 1:
        return (len(items),)
    return {key: _contents(item, depth - 1, is_own) for key, item in items.items()}


def _differs(before: Any, now: Any) -> bool:
    """A new entry that holds a tensor or an object is taken to fill a cache."""
    if not isinstance(before, dict) or not isinstance(now, dict):
        return bool(before != now)
    if any(isinstance(now[key], str) for key in now.keys() - before.keys()):
        return True
    return any(key not in now or _differs(item, now[key]) for key, item in before.items())
