"""The parameters and buffers that one rank holds, with their gradients and their copies in other dtypes.

Each goes by its shard key, which is the model's name for it unless the weight is sharded.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal, TypeVar

import torch
from torch import Tensor, nn

from pipecompile.ir.dtypes import MASTER_DTYPE, is_half, restored_master

T = TypeVar("T")
Kind = Literal["values", "gradients", "masters"]


def renamed(table: Mapping[str, T], names: Mapping[str, str]) -> dict[str, T]:
    """Give entries their new names. An entry whose name is taken by another is dropped."""
    taken = set(names.values())
    return {names.get(name, name): value for name, value in table.items() if name in names or name not in taken}


@dataclass(eq=False, slots=True)
class HeldTensor:
    """All that a rank has of one parameter, buffer or shard."""

    value: Tensor
    """The gradient is its `.grad`."""
    master: Tensor | None = None
    """Only a weight's owner has its master, which always rounds to the weight."""
    casts: dict[torch.dtype, Tensor] = field(default_factory=dict)


class _HeldValues(Mapping[str, Tensor]):
    """A read-only view of the records' values."""

    def __init__(self, records: Mapping[str, HeldTensor]) -> None:
        self._records = records

    def __getitem__(self, key: str) -> Tensor:
        return self._records[key].value

    def __iter__(self) -> Iterator[str]:
        return iter(self._records)

    def __len__(self) -> int:
        return len(self._records)


class State:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._records: dict[str, HeldTensor] = {}
        self.tensors: Mapping[str, Tensor] = _HeldValues(self._records)

    def read(self, kind: Kind) -> Mapping[str, Tensor]:
        """Among the "masters", a tensor that has none stands for itself."""
        if kind == "gradients":
            return self.gradients()
        if kind == "masters":
            return {key: held.value if held.master is None else held.master for key, held in self._records.items()}
        return self.tensors

    def held(self) -> list[Tensor]:
        """Every tensor that takes memory here."""
        found: list[Tensor | None] = []
        for held in self._records.values():
            found += [held.value, held.value.grad, held.master, *held.casts.values()]
        return [tensor for tensor in found if tensor is not None]

    # Values

    def store(self, key: str, value: Tensor, is_parameter: bool, is_shared: bool = True) -> None:
        """A parameter stays the same object, since an optimizer may know it."""
        old = self.tensors.get(key)
        if old is not None:
            self.written(key)
        copy = value.detach().to(self.device, copy=is_shared)
        if not is_parameter:
            self.replace(key, copy)
        elif old is None:
            parameter = nn.Parameter(copy, requires_grad=copy.is_floating_point() or copy.is_complex())
            parameter.grad_dtype = None  # allows any
            self.replace(key, parameter)
        else:
            if old.shape != copy.shape:
                old.grad = None
            old.data = copy

    def replace(self, key: str, value: Tensor) -> None:
        """Hold this very object from now on."""
        self._records[key] = HeldTensor(value)

    def written(self, key: str) -> None:
        """Forget what was derived from a tensor's old value."""
        held = self._records[key]
        held.master = None
        held.casts.clear()

    def drop(self, key: str) -> None:
        self._records.pop(key, None)

    def rename(self, keys: Mapping[str, str]) -> None:
        records = renamed(self._records, keys)
        self._records.clear()
        self._records.update(records)

    def cast(self, key: str, dtype: torch.dtype) -> Tensor:
        """A copy of a weight, made at its first use after each change."""
        held = self._records[key]
        if dtype not in held.casts:
            held.casts[dtype] = held.value.detach().to(dtype)
        return held.casts[dtype]

    # Master weights

    def master(self, key: str) -> Tensor | None:
        return self._records[key].master if key in self._records else None

    def restore_master(self, key: str, master: Tensor) -> None:
        held = self._records[key]
        restored = restored_master(held.value.detach(), master)
        if restored is not None:
            held.master = restored

    @contextmanager
    def updating(self, keys: Iterable[str], master_weights: bool) -> Iterator[None]:
        """Show these parameters as an optimizer should see them, and let it write to them.

        Each has a gradient of its own dtype. With `master_weights` a 16-bit one holds its master for the while.
        """
        narrow_weights: dict[HeldTensor, Tensor] = {}
        narrow_gradients: dict[HeldTensor, Tensor] = {}
        try:
            for key in keys:
                held = self._records[key]
                parameter = held.value
                if master_weights and is_half(parameter.dtype):
                    master = parameter.data.to(MASTER_DTYPE) if held.master is None else held.master
                    narrow_weights[held], parameter.data = parameter.data, master
                self.written(key)
                gradient = parameter.grad
                if gradient is not None and gradient.dtype != parameter.dtype:
                    parameter.grad = gradient.to(parameter.dtype)
                    if gradient.itemsize < parameter.itemsize:  # whichever is smaller stays afterwards
                        narrow_gradients[held] = gradient
            yield
        finally:
            for held, weight in narrow_weights.items():
                held.master = held.value.data
                held.value.data = weight.copy_(held.master)
            for held, gradient in narrow_gradients.items():
                held.value.grad = gradient

    # Gradients. Without a `dtype` they have their parameter's.

    def grad(self, key: str, dtype: torch.dtype | None = None) -> Tensor:
        parameter = self._records[key].value
        gradient = parameter.grad
        if gradient is None:
            gradient = parameter.grad = torch.zeros_like(parameter, dtype=dtype)
        elif gradient.dtype != (dtype or parameter.dtype):
            gradient = parameter.grad = gradient.to(dtype or parameter.dtype)
        return gradient

    def accumulate(self, key: str, gradient: Tensor, dtype: torch.dtype | None = None) -> None:
        parameter = self._records[key].value
        if parameter.grad is None:
            parameter.grad = torch.empty_like(parameter, dtype=dtype).copy_(gradient)
        else:
            self.grad(key, dtype).add_(gradient)

    @contextmanager
    def other_gradients(self, dtypes: Mapping[str, torch.dtype | None]) -> Iterator[None]:
        """Give these parameters zero gradients for a while. The real ones wait on the host."""
        real = {key: gradient.cpu() for key, gradient in self.gradients().items()}
        try:
            for key in real:
                self.tensors[key].grad = None
            for key, dtype in dtypes.items():
                self.grad(key, dtype)
            yield
        finally:
            for key, tensor in self.tensors.items():
                tensor.grad = real[key].to(self.device) if key in real else None

    def gradients(self) -> dict[str, Tensor]:
        return {key: held.value.grad for key, held in self._records.items() if held.value.grad is not None}
