"""Single operators on a rank's weights and gradients, for a script that handles those of a model in place."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pipecompile.compat.dispatcher import tree_map_only
from pipecompile.runtime.rank import Rank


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
    written: str | None = None
    """The key of the weight that it writes to."""


def compute(rank: Rank, operations: Sequence[Operation]) -> list[Any]:
    """Operations that change nothing."""
    return [_apply(rank, operation) for operation in operations]


def write(rank: Rank, operations: Sequence[Operation]) -> None:
    """Operations in place. A weight that has a master is written as an optimizer would write it."""
    state = rank.state
    for operation in operations:
        keys = [] if operation.written is None else [operation.written]
        with state.updating(keys, master_weights=any(state.master(key) is not None for key in keys)):
            _apply(rank, operation)


def add_gradients(rank: Rank, gradients: Mapping[str, Tensor], dtypes: Mapping[str, torch.dtype]) -> None:
    for key, gradient in gradients.items():
        rank.state.accumulate(key, gradient.to(rank.state.device), dtypes[key])


def _apply(rank: Rank, operation: Operation) -> Any:
    def tensor_of(held: Held) -> Any:
        tensor = rank.state.tensors[held.key]
        return tensor.grad if held.is_gradient else tensor

    arguments = tree_map_only(Tensor, lambda tensor: tensor.to(rank.state.device), (operation.args, operation.kwargs))
    args, kwargs = tree_map_only(Held, tensor_of, arguments)
    operator: Any = reduce(getattr, operation.operator.split("."), torch.ops)
    return operator(*args, **kwargs)
