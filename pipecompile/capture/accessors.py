"""Read each kind of mutable Python object as a dictionary of its contents, and write such contents back."""

from __future__ import annotations

import random
import types
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pipecompile.compat import bitsandbytes
from pipecompile.compat.tracing import gradient_hooks, has_accumulation_hooks, is_wrapped, own_grad_dtype, version
from pipecompile.utils.sampling import sampled_bytes

Contents = dict[Any, Any]


def state_traits(tensor: Tensor) -> Contents:
    return {
        "requires_grad": tensor.requires_grad,
        "dtype": tensor.dtype,
        "grad_dtype": own_grad_dtype(tensor) if tensor.requires_grad and tensor.is_leaf else None,
        "shape": tuple(tensor.shape) if is_wrapped(tensor) else _interned(tuple(tensor.shape)),
        "hooks": tuple(gradient_hooks(tensor)),
        "accumulation hooks": has_accumulation_hooks(tensor),
        **bitsandbytes.settings_of(tensor),
    }


@lru_cache(maxsize=1024)
def _interned(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Objects that are identical are compared much faster than equal ones. A symbolic size has no hash."""
    return shape


def constant_traits(tensor: Tensor) -> Contents:
    is_real = not is_wrapped(tensor) and type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    memory = is_real and (tensor.data_ptr(), sampled_bytes(tensor))
    return {"requires_grad": tensor.requires_grad, "values": (version(tensor), memory)}


def read_slots(value: Any, slots: list[str]) -> Contents:
    return {name: getattr(value, name) for name in slots if hasattr(value, name)}


def write_slots(value: Any, saved: Contents) -> None:
    for name, item in saved.items():
        object.__setattr__(value, name, item)


@dataclass(frozen=True)
class GeneratorState:
    state: Any


def generator_state(generator: Any) -> GeneratorState:
    if isinstance(generator, np.random.Generator):
        return GeneratorState(generator.bit_generator.state)
    return GeneratorState(generator.getstate() if isinstance(generator, random.Random) else generator.get_state())


def reseed(generator: Any, saved: Contents) -> None:
    state = saved["state"].state
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def stored_in(container: Any) -> Contents:
    """A subclass of `dict` may make a new object for each look-up, as a registry of classes does."""
    if type(container) is dict:
        return container
    if isinstance(container, dict):
        return {key: dict.__getitem__(container, key) for key in container if dict.__contains__(container, key)}
    return dict(enumerate(container))


def refill(container: Any, saved: Contents) -> None:
    container.clear()
    if isinstance(container, dict):
        for key, item in saved.items():
            container[key] = item
    elif isinstance(container, set):
        container.update(saved.values())
    else:
        container.extend(saved.values())


def write_array(value: np.ndarray, saved: Contents) -> None:
    if value.tobytes() != saved["values"]:
        value[...] = np.frombuffer(saved["values"], value.dtype).reshape(value.shape)


def read_cell(name: str, cell: types.CellType) -> Contents:
    try:
        return {name: cell.cell_contents}
    except ValueError:  # the variable is not bound
        return {}


def write_cell(name: str, cell: types.CellType, saved: Contents) -> None:
    if name in saved:
        cell.cell_contents = saved[name]


def class_attributes(cls: type) -> Contents:
    return {name: item for name, item in vars(cls).items() if name == "__call__" or not name.startswith(("__", "_abc"))}


def write_class(cls: type, saved: Contents) -> None:
    now = class_attributes(cls)
    for name in now.keys() - saved.keys():
        delattr(cls, name)
    for name, item in saved.items():
        if name not in now or now[name] is not item:
            setattr(cls, name, item)
