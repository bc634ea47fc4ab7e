"""The parameters and buffers that one rank holds, with their gradients and their copies in other dtypes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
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


class State:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.tensors: dict[str, Tensor] = {}
        self._masters: dict[str, Tensor] = {}
        """Only a weight's owner has its master, which always rounds to the weight."""
        self._casts: dict[str, dict[torch.dtype, Tensor]] = {}

    def read(self, kind: Kind) -> dict[str, Tensor]:
        """Among the "masters", a tensor that has none stands for itself."""
        if kind == "gradients":
            return self.gradients()
        return self.tensors | self._masters if kind == "masters" else self.tensors

    def held(self) -> list[Tensor]:
        casts = (cast for by_dtype in self._casts.values() for cast in by_dtype.values())
        return [*self.tensors.values(), *self.gradients().values(), *self._masters.values(), *casts]

    # Values

    def store(self, name: str, value: Tensor, is_parameter: bool, is_shared: bool = True) -> None:
        """A parameter stays the same object, since an optimizer may know it."""
        self.written(name)
        copy = value.detach().to(self.device, copy=is_shared)
        old = self.tensors.get(name)
        if not is_parameter:
            self.tensors[name] = copy
        elif old is None:
            self.tensors[name] = nn.Parameter(copy, requires_grad=copy.is_floating_point() or copy.is_complex())
            self.tensors[name].grad_dtype = None  # allows any
        else:
            if old.shape != copy.shape:
                old.grad = None
            old.data = copy

    def written(self, name: str) -> None:
        """Forget what was derived from a tensor's old value."""
        self._casts.pop(name, None)
        self._masters.pop(name, None)

    def drop(self, name: str) -> None:
        self.written(name)
        self.tensors.pop(name, None)

    def rename(self, names: Mapping[str, str]) -> None:
        for name in set(names.values()).difference(names):
            self.written(name)
        self.tensors, self._masters = renamed(self.tensors, names), renamed(self._masters, names)
        self._casts = renamed(self._casts, names)

    def cast(self, name: str, dtype: torch.dtype) -> Tensor:
        """A copy of a weight, made at its first use after each change."""
        casts = self._casts.setdefault(name, {})
        if dtype not in casts:
            casts[dtype] = self.tensors[name].detach().to(dtype)
        return casts[dtype]

    # Master weights

    def master(self, name: str) -> Tensor | None:
        return self._masters.get(name)

    def restore_master(self, name: str, master: Tensor) -> None:
        if (restored := restored_master(self.tensors[name].detach(), master)) is not None:
            self._masters[name] = restored

    @contextmanager
    def updating(self, names: Iterable[str], master_weights: bool) -> Iterator[None]:
        """Show these parameters as an optimizer should see them, and let it write to them.

        Each has a gradient of its own dtype. With `master_weights` a 16-bit one holds its master for the while.
        """
        weights: dict[str, Tensor] = {}
        gradients: dict[str, Tensor] = {}
        try:
            for name in names:
                parameter, master = self.tensors[name], self.master(name)
                if master_weights and is_half(parameter.dtype):
                    master = parameter.data.to(MASTER_DTYPE) if master is None else master
                    weights[name], parameter.data = parameter.data, master
                self.written(name)
                if (gradient := parameter.grad) is not None and gradient.dtype != parameter.dtype:
                    parameter.grad = gradient.to(parameter.dtype)
                    if gradient.itemsize < parameter.itemsize:  # whichever is smaller stays afterwards
                        gradients[name] = gradient
            yield
        finally:
            for name, weight in weights.items():
                parameter = self.tensors[name]
                self._masters[name] = parameter.data
                parameter.data = weight.copy_(parameter.data)
            for name, gradient in gradients.items():
                self.tensors[name].grad = gradient

    # Gradients. Without a `dtype` they have their parameter's.

    def grad(self, name: str, dtype: torch.dtype | None = None) -> Tensor:
        parameter = self.tensors[name]
        if (gradient := parameter.grad) is None:
            gradient = parameter.grad = torch.zeros_like(parameter, dtype=dtype)
        elif gradient.dtype != (dtype or parameter.dtype):
            gradient = parameter.grad = gradient.to(dtype or parameter.dtype)
        return gradient

    def accumulate(self, name: str, gradient: Tensor, dtype: torch.dtype | None = None) -> None:
        parameter = self.tensors[name]
        if parameter.grad is None:
            parameter.grad = torch.empty_like(parameter, dtype=dtype).copy_(gradient)
        else:
            self.grad(name, dtype).add_(gradient)

    @contextmanager
    def other_gradients(self, dtypes: Mapping[str, torch.dtype | None]) -> Iterator[None]:
        """Give these parameters zero gradients for a while. The real ones wait on the host."""
        real = {name: gradient.cpu() for name, gradient in self.gradients().items()}
        try:
            for name in real:
                self.tensors[name].grad = None
            for name, dtype in dtypes.items():
                self.grad(name, dtype)
            yield
        finally:
            for name, tensor in self.tensors.items():
                tensor.grad = real[name].to(self.device) if name in real else None

    def gradients(self) -> dict[str, Tensor]:
        return {name: gradient for name, tensor in self.tensors.items() if (gradient := tensor.grad) is not None}
