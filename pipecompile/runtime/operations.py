"""Single operators on a rank's weights and gradients, for a script that handles those of a model in place."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pipecompile.runtime.rank import Rank, norms_of


class Held:
    """An operand that the rank holds. It is no tuple, so that it counts as a leaf among arguments."""

    def __init__(self, key: str, is_gradient: bool) -> None:
        self.key, self.is_gradient = key, is_gradient

    def __repr__(self) -> str:
        return f"{self.key}.grad" if self.is_gradient else self.key


class Operation(NamedTuple):
    operator: str
    """As in "aten.mul_.Tensor"."""
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    written: Sequence[str]
    """The keys of the weights that it writes to."""


def norms(rank: Rank, tensors: Sequence[Held], order: float) -> Tensor:
    """In float32 at least."""
    found = norms_of({str(index): _tensor_of(rank, held) for index, held in enumerate(tensors)}, order)
    return torch.stack([found[str(index)] for index in range(len(tensors))])


def write(rank: Rank, operations: Sequence[Operation]) -> None:
    """Operations in place. A weight that has a master is written as an optimizer would write it."""
    state = rank.state
    for operation in operations:
        with_masters = [key for key in operation.written if state.master(key) is not None]
        for key in set(operation.written).difference(with_masters):
            state.written(key)
        with state.updating(with_masters, master_weights=True):
            _apply(rank, operation)


def add_gradients(rank: Rank, gradients: Mapping[str, Tensor], dtypes: Mapping[str, torch.dtype]) -> None:
    for key, gradient in gradients.items():
        rank.state.accumulate(key, gradient.to(rank.state.device), dtypes[key])


def optimizer_state(rank: Rank, optimizer: int, keys: Container[str]) -> dict[str, Any]:
    return {key: entry for key, entry in rank.optimizer_state(optimizer).items() if key in keys}


def _tensor_of(rank: Rank, held: Held) -> Any:
    tensor = rank.state.tensors[held.key]
    return tensor.grad if held.is_gradient else tensor


def _apply(rank: Rank, operation: Operation) -> None:
    def operand(argument: Any) -> Any:
        if isinstance(argument, list):
            return list(map(operand, argument))
        if isinstance(argument, Tensor):
            return argument.to(rank.state.device)
        return _tensor_of(rank, argument) if isinstance(argument, Held) else argument

    operator: Any = reduce(getattr, operation.operator.split("."), torch.ops)
    operator(*map(operand, operation.args), **{name: operand(value) for name, value in operation.kwargs.items()})
