"""The optimizer that `Pipeline.optimizer` returns: its settings live here, its state and its steps on the ranks."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from pipecompile.driver.optimizer_memory import check_state_fits
from pipecompile.driver.recipe import recipe_for, settings_of
from pipecompile.driver.session import Session
from pipecompile.ir.pieces import Piece
from pipecompile.runtime.moves import Mover, Whole
from pipecompile.runtime.optimizer import Group
from pipecompile.runtime.rank import Rank


class PipelineOptimizer(Optimizer):
    """It shares its groups with the optimizer that it was made from, so a scheduler may hold either."""

    def __init__(self, original: Optimizer, session: Session) -> None:
        self._session = session
        self._recipe = recipe_for(original)
        super().__init__(original.param_groups, original.defaults)
        self.state.update(original.state)
        self._key = session.new_optimizer_key(self)
        self._sent: list[dict[str, Any]] | None = None
        """Each group's settings as the ranks have them. None while the state is here and not there."""
        self._check_memory()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        known = set(map(id, self._session.model.parameters()))
        if strangers := [parameter for parameter in param_group["params"] if id(parameter) not in known]:
            self.param_groups.pop()
            raise ValueError(
                f"the optimizer holds a tensor of shape {list(strangers[0].shape)} that is not a parameter of the "
                "compiled model; build the optimizer from that model's parameters()"
            )

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None if closure is None else closure()
        session = self._session
        session.begin()
        weights, gradients = session.weights, session.gradients
        labels = [label for label in self._labels() if label in gradients.holders]
        if not labels or not gradients.may_apply({label for each in session.optimizers for label in each._labels()}):
            return loss
        if self._sent is None:
            self._start()
        groups = self._groups()
        with self._joined():
            session.cluster.call(Rank.step_optimizer, lambda rank: (self._key, groups(rank)))
        weights.changed_on({label: weights.owner(label) for label in labels})
        gradients.applied.update(labels)
        session.model_guard.arm()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._session.begin(insist=False)
        self._session.gradients.zero(self._labels(), set_to_none)

    def state_dict(self) -> dict[str, Any]:
        """As the unsplit optimizer's, on the CPU."""
        if self._sent is None:
            return super().state_dict()
        self._session.begin(insist=False)
        self._follow_assignments()
        parameters = self._session.weights.in_model
        try:
            replies = self._session.cluster.call(Rank.optimizer_state, lambda rank: (self._key,))
            found = {label: state for reply in replies for label, state in reply.items()}
            for name, parameter in parameters.items():
                if states := [found[piece.label] for piece, _ in self.homes(name) if piece.label in found]:
                    self.state[parameter] = _state_of_whole(states)
            return super().state_dict()
        finally:
            self.state.clear()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        shared = self.param_groups
        super().load_state_dict(copy.deepcopy(state_dict))
        for group, loaded in zip(shared, self.param_groups, strict=True):
            group.clear()
            group.update(loaded)
        self.param_groups = shared
        self._sent = None

    def homes(self, name: str) -> list[tuple[Piece, int]]:
        """In which pieces this optimizer sees a parameter, and the rank that steps each. Nothing until it is placed."""
        weights = self._session.weights
        owners = [(piece, weights.owner(piece.label)) for piece in weights.pieces(name) if weights.is_placed(name)]
        return owners if self._recipe.is_elementwise or not owners else [(Piece(name), owners[0][1])]

    @contextmanager
    def _joined(self) -> Iterator[None]:
        """An optimizer that looks at a whole matrix gets it, on the rank that owns its first piece."""
        weights, cluster = self._session.weights, self._session.cluster
        names = [] if self._recipe.is_elementwise else [name for group in self._names() for name in group]
        wholes = [
            Whole(self.homes(name)[0][1], [(piece, weights.owner(piece.label)) for piece in weights.pieces(name)])
            for name in names
            if weights.is_placed(name) and weights.pieces(name)[0].rows is not None
        ]
        if wholes:
            cluster.call(Rank.move, lambda rank: (Mover.join, wholes))
        yield
        if wholes:
            cluster.call(Rank.move, lambda rank: (Mover.part, wholes))

    def _check_memory(self) -> None:
        session = self._session
        if session.latest is not None:
            check_state_fits(self, self._recipe, session.weights.in_model, session.latest)

    def _start(self) -> None:
        self._check_memory()
        session = self._session
        groups = self._groups()
        parameters = session.weights.in_model
        state = {name: self.state[tensor] for name, tensor in parameters.items() if tensor in self.state}

        def arguments(rank: int) -> tuple[Any, ...]:
            pieces = (piece for name in state for piece, owner in self.homes(name) if owner == rank)
            mine = {piece.label: _state_of_piece(state[piece.name], piece) for piece in pieces}
            return self._key, self._recipe, groups(rank), mine

        with self._joined():
            session.start_optimizer(arguments)
        self.state.clear()

    def _groups(self) -> Callable[[int], list[Group]]:
        """For a rank: each group's parameters that it owns, with the settings that it has not been told."""
        sent = self._sent or []
        settings = [settings_of(group) for group in self.param_groups]
        news = [_changes(new, sent[index] if index < len(sent) else {}) for index, new in enumerate(settings)]
        self._sent = copy.deepcopy(settings)
        homes = [[home for name in group for home in self.homes(name)] for group in self._names()]
        return lambda rank: [
            Group([piece.label for piece, owner in group if owner == rank], changed)
            for group, changed in zip(homes, news, strict=True)
        ]

    def _follow_assignments(self) -> None:
        """A meta parameter can get values only by being replaced, as `load_state_dict(assign=True)` does."""
        successor = self._session.weights.successor
        for parameters in (group["params"] for group in self.param_groups):
            for index, old in enumerate(parameters):
                parameters[index] = new = successor(old)
                if new is not old and old in self.state:
                    self.state[new] = self.state.pop(old)

    def _labels(self) -> list[str]:
        return self._session.weights.labels(name for group in self._names() for name in group)

    def _names(self) -> list[list[str]]:
        """A parameter that has left the model gets no gradient, so it is left out."""
        self._follow_assignments()
        names = {id(tensor): name for name, tensor in self._session.weights.in_model.items()}
        return [[names[id(p)] for p in group["params"] if id(p) in names] for group in self.param_groups]


def _state_of_piece(state: dict[str, Any], piece: Piece) -> dict[str, Any]:
    """An elementwise optimizer keeps scalars, and tensors of the parameter's shape."""
    return {key: piece.of(value) if _has_rows(value) else copy.deepcopy(value) for key, value in state.items()}


def _state_of_whole(states: list[dict[str, Any]]) -> dict[str, Any]:
    if len(states) == 1:
        return states[0]
    return {
        key: torch.cat([each[key] for each in states]) if _has_rows(value) else value
        for key, value in states[0].items()
    }


def _has_rows(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim > 0


def _changes(new: dict[str, Any], old: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in new.items() if key not in old or _holds_tensor(value) or value != old[key]}


def _holds_tensor(value: Any) -> bool:
    return isinstance(value, Tensor) or (isinstance(value, (tuple, list)) and any(map(_holds_tensor, value)))
