"""The part of the user's optimizer that covers the parameters which one rank owns."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, optim
from torch.optim import Optimizer

from pipecompile.runtime.saved import value_of

_ELEMENTWISE = (
    optim.SGD,
    optim.Adam,
    optim.AdamW,
    optim.Adamax,
    optim.NAdam,
    optim.RAdam,
    optim.RMSprop,
    optim.Adagrad,
    optim.Adadelta,
    optim.ASGD,
    optim.Rprop,
)


@dataclass(frozen=True)
class Recipe:
    """An optimizer without its parameters. Its constructor is not run again, since its arguments are unknown."""

    kind: type[Optimizer]
    defaults: Mapping[str, Any]
    attributes: Mapping[str, Any]

    @property
    def is_elementwise(self) -> bool:
        """Whether it is known to update each element by itself, so that it can step a weight's pieces apart."""
        return self.kind in _ELEMENTWISE

    def build(self) -> Optimizer:
        optimizer = self.kind.__new__(self.kind)
        Optimizer.__init__(optimizer, [{"params": []}], dict(self.defaults))
        optimizer.param_groups.clear()
        vars(optimizer).update(self.attributes)
        return optimizer


@dataclass(frozen=True)
class Group:
    names: Sequence[str]
    settings: Mapping[str, Any]
    """Only those that have changed, so that what an optimizer itself keeps in its groups survives."""


class OptimizerShard:
    def __init__(self, recipe: Recipe) -> None:
        self.optimizer = recipe.build()
        self._parameters: dict[str, Tensor] = {}

    def set_groups(self, groups: Sequence[Group], tensors: Mapping[str, Tensor]) -> None:
        mine = self.optimizer.param_groups
        mine[:] = [*mine[: len(groups)], *({} for _ in groups[len(mine) :])]
        for target, group in zip(mine, groups, strict=True):
            target.update(group.settings, params=[tensors[name] for name in group.names])
        self._parameters = {name: tensors[name] for group in groups for name in group.names}

    def state(self, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
        return {
            name: self.optimizer.state[tensor] for name, tensor in tensors.items() if tensor in self.optimizer.state
        }

    def load_state(self, state: Mapping[str, Any]) -> None:
        """Through `load_state_dict`, which knows the device and the dtype of each entry."""
        packed = self.optimizer.state_dict()
        packed["state"] = {
            index: {key: value_of(value) for key, value in state[name].items()}
            for index, name in enumerate(self._parameters)
            if name in state
        }
        self.optimizer.load_state_dict(packed)
