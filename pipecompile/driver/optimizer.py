"""The optimizer that `Pipeline.optimizer` returns: its settings live here, its state and its steps on the ranks."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from pipecompile.driver import agreement
from pipecompile.driver.optimizer_memory import check_state_fits
from pipecompile.driver.optimizer_spec import spec_for
from pipecompile.driver.session import Session
from pipecompile.errors import warn
from pipecompile.ir.shards import WeightShard
from pipecompile.runtime.checkpoints import optimizer_common
from pipecompile.runtime.deferred import leaves
from pipecompile.runtime.moves import Mover, Whole
from pipecompile.runtime.optimizer import Common, Group, common_state, settings_of
from pipecompile.runtime.rank import Rank
from pipecompile.runtime.saved import SavedTensor, value_of

MASTER_WEIGHT = "master_weight"
"""The entry of a parameter's state in which a state dict has its master weight."""


class PipelineOptimizer(Optimizer):
    """It shares its groups with the optimizer that it was made from, so a scheduler may hold either."""

    def __init__(self, original: Optimizer, session: Session) -> None:
        self._session = session
        self._spec = replace(spec_for(original), master_weights=session.precision.master_weights)
        super().__init__(original.param_groups, original.defaults)
        # What a constructor makes for a meta parameter has no values, so the first step has to make it again.
        self.state.update({key: state for key, state in original.state.items() if not _is_hollow(state)})
        self.key = session.new_optimizer_key(self)
        self._sent: list[dict[str, Any]] | None = None
        """Each group's settings as the ranks have them. None while the state is here and not there."""
        self._attributes: dict[str, Any] = {}
        """From a checkpoint, in place of the recipe's."""
        self._loaded_rates: list[Any] | None = None
        """From a checkpoint, if it had a scheduler and this has none yet."""
        self._check_memory()

    @property
    def kind(self) -> str:
        return self._spec.kind.__name__

    @property
    def is_on_ranks(self) -> bool:
        """If not, its state waits in `state` for the next step. What a checkpoint gave it has not been read yet."""
        return self._sent is not None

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
        session.cluster.agree(lambda: agreement.of_optimizer(self._spec, self.param_groups, self.names()))
        weights, gradients = session.weights, session.gradients
        labels = [label for label in self._labels() if label in gradients.holders]
        if not labels or not gradients.may_apply({label for each in session.optimizers for label in each._labels()}):
            return loss
        if not self.is_on_ranks:
            self._start()
        groups = self._groups()
        with self._joined():
            session.cluster.call(Rank.step_optimizer, lambda rank: (self.key, groups(rank)))
        weights.changed_on({label: weights.owner(label) for label in labels})
        gradients.applied.update(labels)
        session.model_guard.arm()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._session.begin(insist=False)
        self._session.gradients.zero(self._labels(), set_to_none)

    def state_dict(self) -> dict[str, Any]:
        """As the unsplit optimizer's, on the CPU."""
        session = self._session
        if self.is_on_ranks:
            session.begin(insist=False)
            self._follow_assignments()
            found = self.whole_state(session.cluster.call(Rank.optimizer_state, lambda rank: (self.key,)))
        else:
            waiting = self.waiting_state().items()
            found = {name: {key: value_of(value) for key, value in state.items()} for name, state in waiting}
        common, own = self.common(), (self.state, self.param_groups)
        state = {session.weights.in_model[name]: entries for name, entries in self._with_masters(found).items()}
        self.state = defaultdict(dict, state | common.state)
        self.param_groups = [group | common.settings[index] for index, group in enumerate(self.param_groups)]
        try:
            return super().state_dict()
        finally:
            self.state, self.param_groups = own

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        shared = self.param_groups
        super().load_state_dict(state_dict := copy.deepcopy(state_dict))
        self._undo_rounding(state_dict)
        for group, loaded in zip(shared, self.param_groups, strict=True):
            group.clear()
            group.update(loaded)
        self.param_groups = shared
        self._sent = None

    def _with_masters(self, state: dict[str, dict[Any, Any]]) -> dict[str, dict[Any, Any]]:
        """An optimizer without state, such as plain SGD, has master weights too."""
        names = [name for group in self.names() for name in group if name in state or self._has_master(name)]
        masters = self._session.weights.read_masters(names if self._spec.master_weights else [])
        return state | {name: {MASTER_WEIGHT: master} | state.get(name, {}) for name, master in masters.items()}

    def _has_master(self, name: str) -> bool:
        """A parameter that has always been frozen has none."""
        weights = self._session.weights
        is_trained = weights.in_model[name].requires_grad or not weights.stepped.isdisjoint(weights.labels([name]))
        return is_trained and self._session.precision.has_master(weights.in_model[name])

    def _undo_rounding(self, loaded: dict[str, Any]) -> None:
        """`Optimizer.load_state_dict` casts state to its parameter's dtype, where it needs the master weight's."""
        for group, saved in zip(self.param_groups, loaded["param_groups"], strict=False):
            for parameter, index in zip(group["params"], saved["params"], strict=False):
                if self._session.precision.has_master(parameter) and index in loaded["state"]:
                    self.state[parameter] = loaded["state"][index]

    def resume(self, common: Common, state: Mapping[str, dict[Any, Any]]) -> None:
        """Take what a checkpoint holds, with the state by the parameters' names."""
        parameters, groups = self._session.weights.in_model, list(common.settings.values())
        for group, saved in zip(self.param_groups, groups, strict=True):
            group.update(saved)
        self.state.clear()
        self.state.update({parameters[name]: entries for name, entries in state.items()} | common.state)
        self._sent, self._attributes = None, common.attributes
        lacks_scheduler = not self._has_scheduler() and any("initial_lr" in saved for saved in groups)
        self._loaded_rates = copy.deepcopy([saved.get("lr") for saved in groups]) if lacks_scheduler else None

    def common(self) -> Common:
        """With what the optimizer itself has written on the ranks."""
        settings = dict(enumerate(map(settings_of, self.param_groups)))
        if self._sent is None:
            return Common(settings, common_state(self), self._attributes)
        replies = list(filter(None, self._session.cluster.call(optimizer_common, lambda rank: (self.key,))))
        for (index, here), sent in zip(settings.items(), self._sent, strict=False):
            there = next((reply.settings[index] for reply in replies if index in reply.settings), sent)
            here.update(_changes(there, sent) | _changes(here, sent))
        first = replies[0] if replies else Common({}, {}, {})
        return Common(settings, first.state, self._attributes | first.attributes)

    def waiting_state(self) -> dict[str, dict[Any, Any]]:
        """By name, while it is not on the ranks."""
        self._follow_assignments()
        return {name: self.state[each] for name, each in self._session.weights.in_model.items() if each in self.state}

    def whole_state(self, replies: Sequence[Mapping[str, dict[Any, Any]]]) -> dict[str, dict[Any, Any]]:
        """By name, from what each rank has by label."""
        found = {label: state for reply in replies for label, state in reply.items()}
        homes = {name: [piece.label for piece, _ in self.homes(name)] for name in self._session.weights.in_model}
        states = {name: [found[label] for label in labels if label in found] for name, labels in homes.items()}
        return {name: _state_of_whole(parts) for name, parts in states.items() if parts}

    def homes(self, name: str) -> list[tuple[WeightShard, int]]:
        """In which pieces this optimizer sees a parameter, and the rank that steps each. Nothing until it is placed."""
        weights = self._session.weights
        owners = [(piece, weights.owner(piece.label)) for piece in weights.pieces(name) if weights.is_placed(name)]
        return owners if self._spec.is_elementwise or not owners else [(WeightShard(name), owners[0][1])]

    @contextmanager
    def _joined(self) -> Iterator[None]:
        """An optimizer that looks at a whole matrix gets it, on the rank that owns its first piece."""
        weights, cluster = self._session.weights, self._session.cluster
        names = [] if self._spec.is_elementwise else [name for group in self.names() for name in group]
        wholes = [
            Whole(
                home=self.homes(name)[0][1],
                owners=[(piece, weights.owner(piece.label)) for piece in weights.pieces(name)],
                has_master=self._has_master(name),
            )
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
            check_state_fits(self, self._spec, session.weights.in_model, session.latest, session.precision)

    def _has_scheduler(self) -> bool:
        return hasattr(self.step, "_wrapped_by_lr_sched")

    def _check_rates(self) -> None:
        """As in plain PyTorch, a scheduler's constructor sets the rate, and its `load_state_dict` does not."""
        loaded, self._loaded_rates = self._loaded_rates, None
        rates = [group.get("lr") for group in self.param_groups][: len(loaded or ())]
        if loaded is not None and self._has_scheduler() and not _same(rates, loaded):
            warn(
                f"a scheduler was made after load(), and the learning rates are now {rates}, not the checkpoint's "
                f"{loaded}. To continue the saved schedule, make the scheduler before you call load()."
            )

    def _start(self) -> None:
        self._check_memory()
        self._check_rates()
        session = self._session
        groups, state = self._groups(), {name: dict(entries) for name, entries in self.waiting_state().items()}
        masters = {name: entries.pop(MASTER_WEIGHT) for name, entries in state.items() if MASTER_WEIGHT in entries}
        if self._spec.master_weights:
            session.weights.restore_masters({name: value_of(master) for name, master in masters.items()})
        attributes = {**self._spec.attributes, **copy.deepcopy(self._attributes)}
        spec = replace(self._spec, attributes=attributes, state=common_state(self))

        def arguments(rank: int) -> tuple[Any, ...]:
            pieces = (piece for name in state for piece, owner in self.homes(name) if owner == rank)
            mine = {piece.label: _state_of_shard(state[piece.name], piece) for piece in pieces}
            return self.key, spec, groups(rank), mine

        sent, self._sent = self._sent, None  # should this fail, the state is still here
        with self._joined():
            session.start_optimizer(arguments)
        self._sent = sent
        self.state.clear()

    def _groups(self) -> Callable[[int], list[Group]]:
        """For a rank: each group's parameters that it owns, with the settings that it has not been told."""
        sent = self._sent or []
        settings = [settings_of(group) for group in self.param_groups]
        news = [_changes(new, sent[index] if index < len(sent) else {}) for index, new in enumerate(settings)]
        self._sent, news = copy.deepcopy(settings), copy.deepcopy(news)  # under torchrun nothing else copies them
        homes = [[home for name in group for home in self.homes(name)] for group in self.names()]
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
        return self._session.weights.labels(name for group in self.names() for name in group)

    def names(self) -> list[list[str]]:
        """A parameter that has left the model gets no gradient, so it is left out."""
        self._follow_assignments()
        names = {id(tensor): name for name, tensor in self._session.weights.in_model.items()}
        return [[names[id(p)] for p in group["params"] if id(p) in names] for group in self.param_groups]


def own_optimizers(given: Any, session: Session) -> list[PipelineOptimizer]:
    """Check the `opt` of `save` and `load`."""
    optimizers = [] if given is None else list(given) if isinstance(given, (list, tuple)) else [given]
    for each in optimizers:
        if not isinstance(each, Optimizer):
            raise TypeError(
                f"opt must be an optimizer or a list of them, not a {type(each).__name__}. Other state, such as "
                "scheduler.state_dict(), goes in extra=."
            )
        if each not in session.optimizers:
            raise ValueError(f"this {type(each).__name__} is not the pipeline's; pass what pipe.optimizer() returned")
    if len(set(optimizers)) < len(optimizers):
        raise ValueError("opt lists an optimizer twice; pass each once")
    return optimizers


def _state_of_shard(state: dict[str, Any], piece: WeightShard) -> dict[str, Any]:
    """An elementwise optimizer keeps scalars, and tensors of the parameter's shape."""
    return {key: piece.of(value) if _has_rows(value) else copy.deepcopy(value) for key, value in state.items()}


def _state_of_whole(states: list[dict[str, Any]]) -> dict[str, Any]:
    if len(states) == 1:
        return states[0]
    return {
        key: _cat([each[key] for each in states]) if _has_rows(value) else value for key, value in states[0].items()
    }


def _is_hollow(state: Any) -> bool:
    return any(tensor.is_meta for tensor in leaves(state, Tensor))


def _cat(pieces: list[Any]) -> Any:
    return SavedTensor.cat(pieces) if isinstance(pieces[0], SavedTensor) else torch.cat(pieces)


def _has_rows(value: Any) -> bool:
    return isinstance(value, (Tensor, SavedTensor)) and len(value.shape) > 0


def _changes(new: dict[str, Any], old: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in new.items() if key not in old or not _same(value, old[key])}


def _same(new: Any, old: Any) -> bool:
    if isinstance(new, Tensor) and isinstance(old, Tensor):
        return torch.equal(new.cpu(), old.cpu())
    if isinstance(new, (tuple, list)) and type(new) is type(old):
        return len(new) == len(old) and all(map(_same, new, old))
    return not isinstance(new, Tensor) and not isinstance(old, Tensor) and bool(new == old)
