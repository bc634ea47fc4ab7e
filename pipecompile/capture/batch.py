"""One call's arguments: the tensors by name, and which of their axes may vary."""

from __future__ import annotations

import inspect
import pickle
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, is_dataclass
from typing import Any, TypeAlias

import sympy
import torch
from torch import Tensor, nn

from pipecompile.capture.structure import Structure, take_apart
from pipecompile.errors import CaptureError
from pipecompile.ir.sizes import BATCH, ROWS, Sizes, length_symbol

NO_TARGET = Ellipsis
Axis: TypeAlias = int | sympy.Symbol


@dataclass(frozen=True)
class Batch:
    structure: Structure
    """Of (args, kwargs, target)."""
    tensors: Mapping[str, Tensor]
    shapes: Mapping[str, tuple[Axis, ...]]
    """Each tensor's shape with symbols for its rows and its length."""
    sizes: Sizes
    """The symbols' values for the whole batch."""
    has_target: bool

    @property
    def rows(self) -> int:
        return self.sizes[BATCH]

    @property
    def key(self) -> Hashable:
        """Batches with equal keys differ only in their tensors' values and in the values of the symbols."""
        return self.structure, tuple((self.shapes[name], tensor.dtype) for name, tensor in self.tensors.items())


def read_batch(model: nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any], target: Any = NO_TARGET) -> Batch:
    """The batch's rows are the first axis of its first tensor. Every tensor with as many is split along that axis."""
    names = _leaf_names(model, args, kwargs, target)
    try:
        structure, leaves = take_apart((args, dict(kwargs), target))
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise TypeError(f"the batch holds an object that cannot be copied ({error}); leave it out") from error

    tensors: dict[str, Tensor] = {}
    for index, leaf in enumerate(leaves):
        name = names.get(id(leaf), f"input_{index}")
        _check_input(name, leaf)
        tensors[name + f"_{index}" * (name in tensors)] = leaf
    if not tensors:
        raise ValueError("the batch holds no tensor; pass the arguments that you would pass to the model")

    rows = next((len(tensor) for tensor in tensors.values() if tensor.ndim), 1)
    if rows == 0:
        raise ValueError("the batch is empty; pass at least one row")
    lengths: dict[int, sympy.Symbol] = {}
    shapes = {name: _symbolic_shape(tensor, rows, lengths) for name, tensor in tensors.items()}
    sizes = {ROWS: rows, **{symbol: length for length, symbol in lengths.items()}, BATCH: rows}
    return Batch(structure, tensors, shapes, sizes, target is not NO_TARGET)


def _symbolic_shape(tensor: Tensor, rows: int, lengths: dict[int, sympy.Symbol]) -> tuple[Axis, ...]:
    """Sizes of 0 and 1 stay numbers, since they broadcast; so do an image's, which make slow expressions."""
    shape: list[Axis] = list(tensor.shape)
    if shape and shape[0] == rows:
        if rows > 1:
            shape[0] = ROWS
        if tensor.ndim in (2, 3) and shape[1] > 1:
            shape[1] = lengths.setdefault(shape[1], length_symbol(len(lengths)))
    return tuple(shape)


def _check_input(name: str, tensor: Tensor) -> None:
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        raise CaptureError(f"input {name!r} is sparse, nested or quantized; pass it as a dense tensor")


def _leaf_names(model: nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any], target: Any) -> dict[int, str]:
    """Name tensors, by id, after the arguments of `forward` and the keys that lead to them."""
    signature = inspect.signature(model.forward)
    try:
        bound = signature.bind(*args, **kwargs).arguments
    except TypeError as error:
        raise TypeError(
            f"the batch does not fit {type(model).__name__}.forward({', '.join(signature.parameters)}): {error}"
        ) from None
    pending: list[tuple[str, Any]] = []
    for name, value in bound.items():
        is_keywords = signature.parameters[name].kind is inspect.Parameter.VAR_KEYWORD
        pending.extend(value.items() if is_keywords else [(name, value)])
    pending.append(("target", target))

    names: dict[int, str] = {}
    for prefix, value in pending:  # grows as containers are opened
        if isinstance(value, Tensor):
            names.setdefault(id(value), prefix)
        elif isinstance(value, Mapping) or (is_dataclass(value) and hasattr(value, "__dict__")):
            items = value.items() if isinstance(value, Mapping) else vars(value).items()
            pending.extend((f"{prefix}.{key}", item) for key, item in items)
        elif isinstance(value, (list, tuple)):
            pending.extend((f"{prefix}.{index}", item) for index, item in enumerate(value))
    return names
