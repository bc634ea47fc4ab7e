"""The part of the user's optimizer that covers the parameters which one rank owns."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

from torch import Tensor, optim
from torch.optim import Optimizer

from pipecompile.compat.dispatcher import version
from pipecompile.runtime.checkpoint_files import value_of
from pipecompile.runtime.state import State
from pipecompile.runtime.writes import WriteWatch

CHUNK_ELEMENTS = {"cuda": 2**25, "cpu": 2**20}
"""Parameters are stepped this many elements at a time, since a foreach step has a temporary for each of them."""
SAMPLED_ELEMENTS = 4096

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
class OptimizerSpec:
    """An optimizer without its parameters. Its constructor is not run again, since its arguments are unknown."""

    kind: type[Optimizer]
    defaults: Mapping[str, Any]
    attributes: Mapping[str, Any]
    state: Mapping[Any, Any] = field(default_factory=dict)
    """The entries of its `state` that belong to no parameter."""
    master_weights: bool = False

    @property
    def is_elementwise(self) -> bool:
        """Whether it is known to update each element by itself, so that it can step a weight's shards apart."""
        return self.kind in _ELEMENTWISE

    def build(self) -> Optimizer:
        optimizer = self.kind.__new__(self.kind)
        Optimizer.__init__(optimizer, [{"params": []}], dict(self.defaults))
        optimizer.param_groups.clear()
        vars(optimizer).update(self.attributes)
        optimizer.state.update(copy.deepcopy(self.state))
        return optimizer


@dataclass(frozen=True)
class Group:
    """One of an optimizer's parameter groups, as a rank is told it."""

    keys: Sequence[str]
    """Of the shards that the rank owns."""
    settings: Mapping[str, Any]
    """Only those that have changed, so that what an optimizer itself keeps in its groups survives."""


class Common(NamedTuple):
    """What an optimizer holds that belongs to no one parameter, such as a count of its steps."""

    settings: dict[int, dict[str, Any]]
    """By the group's index."""
    state: dict[Any, Any]
    attributes: dict[str, Any]
    """The numbers among them that steps have changed."""


class UpdateProgress(NamedTuple):
    """How far a rank got with a step, by shard keys."""

    updated: list[str]
    uncertain: list[str]
    """Those that were being updated when the optimizer raised."""


class OptimizerShard:
    def __init__(self, spec: OptimizerSpec, held: State) -> None:
        self.optimizer = spec.build()
        self._spec, self._held = spec, held
        self._first_numbers = copy.deepcopy(_numbers(self.optimizer))
        self._parameters: dict[str, Tensor] = {}
        self.progress = UpdateProgress([], [])
        """Of the latest step."""

    def set_groups(self, groups: Sequence[Group]) -> None:
        mine, tensors = self.optimizer.param_groups, self._held.tensors
        del mine[len(groups) :]
        while len(mine) < len(groups):
            mine.append({})
        for target, group in zip(mine, groups, strict=True):
            target.update(group.settings, params=[tensors[key] for key in group.keys])
        self._parameters = {key: tensors[key] for group in groups for key in group.keys}

    def set_attributes(self, attributes: Mapping[str, Any]) -> None:
        vars(self.optimizer).update(attributes)

    def step(self) -> list[str]:
        """Returns the keys of the parameters that it has written to although they have no gradient."""
        keys = [key for key, parameter in self._parameters.items() if parameter.grad is not None]
        if self._spec.is_elementwise:
            self._step_in_chunks(keys)
        elif self._parameters:
            return self._step_at_once(keys)
        return []

    @contextmanager
    def _noting_progress(self, keys: Sequence[str]) -> Iterator[None]:
        before = self._fingerprints(keys)
        try:
            yield
        except Exception:
            after = self._fingerprints(keys)
            self.progress.uncertain.extend(key for key in keys if not before[key].equals(after[key]))
            raise
        self.progress.updated.extend(keys)

    def _fingerprints(self, keys: Sequence[str]) -> dict[str, _Fingerprint]:
        """PyTorch's own optimizers never write behind the version counters, so they need no sample."""
        found = {}
        for key in keys:
            parameter = self._parameters[key]
            values = [parameter, *self.optimizer.state.get(parameter, {}).values()]
            counts = [version(value) if isinstance(value, Tensor) else repr(value) for value in values]
            found[key] = _Fingerprint(counts, None if self._spec.is_elementwise else _sample(parameter))
        return found

    def _step_at_once(self, keys: Sequence[str]) -> list[str]:
        """An optimizer that we do not know may count its steps, or write to a parameter that has no gradient."""
        held, others = self._held, self._parameters.keys() - keys
        with_masters = {key for key in others if held.master(key) is not None}
        for key in others - with_masters:
            held.written(key)
        with held.updating([*keys, *with_masters], self._spec.master_weights):
            watch = WriteWatch({key: self._parameters[key] for key in others})
            with self._noting_progress(keys), watch if others else nullcontext():
                self.optimizer.step()
            return watch.written()

    def _step_in_chunks(self, keys: Sequence[str]) -> None:
        groups = self.optimizer.param_groups
        members = [group["params"] for group in groups]
        group_of = {id(parameter): index for index, parameters in enumerate(members) for parameter in parameters}
        try:
            for chunk in self._chunks(keys):
                for group in groups:
                    group["params"] = []
                for parameter in map(self._parameters.__getitem__, chunk):
                    groups[group_of[id(parameter)]]["params"].append(parameter)
                with self._held.updating(chunk, self._spec.master_weights), self._noting_progress(chunk):
                    self.optimizer.step()
        finally:
            for group, parameters in zip(groups, members, strict=True):
                group["params"] = parameters

    def _chunks(self, keys: Sequence[str]) -> Iterator[list[str]]:
        chunk: list[str] = []
        elements = 0
        for key in keys:
            size = self._parameters[key].numel()
            if chunk and elements + size > CHUNK_ELEMENTS[self._held.device.type]:
                yield chunk
                chunk, elements = [], 0
            chunk.append(key)
            elements += size
        if chunk:
            yield chunk

    def state(self) -> dict[str, Any]:
        state = self.optimizer.state
        return {key: state[tensor] for key, tensor in self._held.tensors.items() if tensor in state}

    def common(self) -> Common | None:
        """Groups of which this rank has no parameter are left out. With no parameter at all it never steps."""
        groups, first = self.optimizer.param_groups, self._first_numbers
        settings = {index: settings_of(group) for index, group in enumerate(groups) if group["params"]}
        changed = {key: value for key, value in _numbers(self.optimizer).items() if value != first.get(key)}
        return Common(settings, common_state(self.optimizer), changed) if settings else None

    def load_state(self, state: Mapping[str, Any]) -> None:
        """Through `load_state_dict`, which knows the device and the dtype of each entry."""
        packed = self.optimizer.state_dict()
        for index, key in enumerate(self._parameters):
            if key in state:
                packed["state"][index] = {entry: value_of(value) for entry, value in state[key].items()}
        with self._held.updating(state.keys() & self._parameters.keys(), self._spec.master_weights):
            self.optimizer.load_state_dict(packed)


class _Fingerprint(NamedTuple):
    """Enough of a parameter and its state to tell whether an update has begun."""

    counts: list[Any]
    sample: Tensor | None

    def equals(self, other: _Fingerprint) -> bool:
        return self.counts == other.counts and (self.sample is None or self.sample.equal(cast(Tensor, other.sample)))


def _sample(parameter: Tensor) -> Tensor:
    count = min(parameter.numel(), SAMPLED_ELEMENTS)
    return parameter.detach().as_strided([count], [parameter.numel() // max(count, 1)]).clone()


def settings_of(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


def common_state(optimizer: Optimizer) -> dict[Any, Any]:
    return {key: value for key, value in optimizer.state.items() if not isinstance(key, Tensor)}


def _numbers(optimizer: Optimizer) -> dict[str, Any]:
    return {
        key: value
        for key, value in vars(optimizer).items()
        if isinstance(value, (int, float)) or (isinstance(value, Tensor) and value.numel() == 1)
    }
