"""The parameters and buffers that one rank holds."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import TypeVar

import torch
from torch import Tensor, nn

T = TypeVar("T")


def renamed(table: Mapping[str, T], names: Mapping[str, str]) -> dict[str, T]:
    """Give entries their new names. An entry whose name is taken by another is dropped."""
    taken = set(names.values())
    return {names.get(name, name): value for name, value in table.items() if name in names or name not in taken}


class State:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.tensors: dict[str, Tensor] = {}

    def store(self, name: str, value: Tensor, is_parameter: bool, is_shared: bool = True) -> None:
        """A parameter stays the same object, since an optimizer may know it."""
        copy = value.detach().to(self.device, copy=is_shared)
        old = self.tensors.get(name)
        if not is_parameter:
            self.tensors[name] = copy
        elif old is None:
            self.tensors[name] = nn.Parameter(copy, requires_grad=copy.is_floating_point() or copy.is_complex())
        else:
            gradient, old.grad = old.grad, None
            old.data = copy
            if gradient is not None and gradient.shape == copy.shape:
                old.grad = gradient.to(copy.dtype)

    def grad(self, name: str) -> Tensor:
        parameter = self.tensors[name]
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        return parameter.grad

    def accumulate(self, name: str, gradient: Tensor) -> None:
        parameter = self.tensors[name]
        if parameter.grad is None:
            parameter.grad = torch.empty_like(parameter).copy_(gradient)
        else:
            parameter.grad.add_(gradient)

    @contextmanager
    def other_gradients(self, names: Iterable[str]) -> Iterator[None]:
        """Give these parameters zero gradients for a while. The real ones wait on the host."""
        real = {name: gradient.cpu() for name, gradient in self.gradients().items()}
        try:
            for name in real:
                self.tensors[name].grad = None
            for name in names:
                self.grad(name)
            yield
        finally:
            for name, tensor in self.tensors.items():
                tensor.grad = real[name].to(self.device) if name in real else None

    def gradients(self) -> dict[str, Tensor]:
        return {name: tensor.grad for name, tensor in self.tensors.items() if tensor.grad is not None}
