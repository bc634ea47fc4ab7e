"""The optimizer that `Pipeline.optimizer` returns: its settings live here, its state and its steps on the ranks."""

from __future__ import annotations

import copy
import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Container, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from pipecompile.compat.optimizers import has_hooks, has_scheduler, own_attributes
from pipecompile.compiler.precision import Precision
from pipecompile.driver import agreement
from pipecompile.driver.optimizer_memory import check_state_fits
from pipecompile.driver.optimizer_spec import spec_for
from pipecompile.driver.optimizer_state import OptimizerState
from pipecompile.driver.records import ShardRecord, TensorRecord
from pipecompile.driver.session import Session
from pipecompile.driver.watching import unwatched
from pipecompile.errors import PipeCompileError, RankError, add_to_message, warn
from pipecompile.ir.shards import WeightShard
from pipecompile.launch import wire
from pipecompile.launch.interrupts import uninterrupted
from pipecompile.launch.link import Message
from pipecompile.runtime import operations
from pipecompile.runtime.checkpoint_files import SavedTensor, value_of
from pipecompile.runtime.checkpoints import optimizer_common
from pipecompile.runtime.deferred import leaves
from pipecompile.runtime.exchange import GatheredWeight
from pipecompile.runtime.optimizer import Common, Group, common_state, settings_of
from pipecompile.runtime.rank import Rank

MASTER_WEIGHT = "master_weight"
"""The entry of a parameter's state in which a state dict has its master weight."""
_STATE_IS_GONE = (
    "The optimizer's state was on its ranks. Take opt.state_dict() before closing, and load that into a new optimizer."
)
_SHARED = ("state", "param_groups")
T = TypeVar("T")


class PipelineOptimizer(Optimizer):
    """It shares its groups and its state with the optimizer that it was made from, so a script may hold either."""

    def __init__(self, original: Optimizer, session: Session) -> None:
        self._session = session
        self._spec = replace(spec_for(original), master_weights=session.precision.master_weights)
        super().__init__(original.param_groups, original.defaults)
        del self.state, self.param_groups
        self.original = original
        """It keeps those, and the attributes that its class defines."""
        # What a constructor makes for a meta parameter has no values, so the first step has to make it again.
        self._show(
            OptimizerState({key: state for key, state in original.state.items() if not _has_meta_tensors(state)})
        )
        self._sent_attributes: dict[str, Message] = {}
        self._done: tuple[int, frozenset[str]] = 0, frozenset()
        """After an update has failed: `Gradients.additions`, and the keys of what has had those gradients applied."""
        self.key = session.new_optimizer_key(self)
        self._sent: list[dict[str, Any]] | None = None
        """Each group's settings as the ranks have them. None while the state is here and not there."""
        self._attributes: dict[str, Any] = {}
        """From a checkpoint, in place of the optimizer spec's."""
        self._loaded_rates: list[Any] | None = None
        """From a checkpoint, if it had a scheduler and this has none yet."""
        self._check_memory()

    def __getattr__(self, name: str) -> Any:
        if self._is_originals(name):
            return getattr(self.original, name)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        object.__setattr__(self.original if self._is_originals(name) else self, name, value)

    def _is_originals(self, name: str) -> bool:
        return "original" in vars(self) and name not in vars(self) and name in (*_SHARED, *self._spec.attributes)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """For `load_state_dict`."""
        super().__setstate__(state)
        vars(self.original).update({name: vars(self).pop(name) for name in _SHARED})

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is a plain optimizer."""
        return operator.getitem, ([self.original], 0)

    @property
    def kind(self) -> str:
        return self._spec.kind.__name__

    @property
    def is_on_ranks(self) -> bool:
        """If not, its state waits in `state` for the next step. What a checkpoint gave it has not been read yet."""
        if self._sent is not None and (self.state is not self._state or self._state.is_edited):
            self.take_back()
        return self._sent is not None

    def take_back(self) -> None:
        """Let the state in this process count, together with what the optimizer has written on the ranks."""
        common, entries = self.common(), dict(self.state)
        for index, settings in common.settings.items():
            self.param_groups[index].update(settings)
        if self.state is not self._state:
            self._show(OptimizerState(entries))
        self._state.detach()
        self._sent, self._attributes = None, common.attributes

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
        if has_hooks(self.original):
            raise PipeCompileError(
                f"the {self.kind} that pipe.optimizer() was given has hooks, which would never run; register them on "
                "the optimizer that it returned"
            )
        loss = None if closure is None else closure()
        with uninterrupted(), unwatched():
            self._session.begin()
            self._session.optimizer_guard.check_gradients_in_model(self)
            self.update()
        return loss

    def update(self) -> None:
        """A step, without its closure and its hooks."""
        session = self._session
        shards = [shard for shard in self._shards() if shard.gradient_ranks]
        optimized = (record for optimizer in session.optimizers for record in optimizer._records())
        # An optimizer that we do not know may change weights without any gradient.
        has_work = bool(shards) or (not self._spec.is_elementwise and any(shard.ranks for shard in self._shards()))
        is_due = has_work and session.gradients.may_apply(optimized)
        if not is_due or not self.is_on_ranks:  # otherwise the update's own round trip carries these facts
            session.commands.agree(lambda: {"call": "the optimizer's step", **self._facts()})
        if is_due:
            if not self.is_on_ranks:
                self._start()
            self._update(shards)

    @unwatched()
    def zero_grad(self, set_to_none: bool = True) -> None:
        self._session.begin(insist=False)
        self._session.weights.zero_gradients(self._shards(), set_to_none)
        super().zero_grad(set_to_none)  # any that the model has of its own

    @unwatched()
    def state_dict(self) -> dict[str, Any]:
        """As the unsplit optimizer's, on the CPU."""
        session = self._session
        if self.is_on_ranks:
            session.begin(insist=False)
            found = self._state_on_ranks()
        else:
            waiting = self.waiting_state().items()
            found = {name: {key: value_of(value) for key, value in state.items()} for name, state in waiting}
        common, own = self.common(), (self.state, self.param_groups)
        found = self._with_masters(found, (name for group in self.names() for name in group))
        state = {session.weights.in_model[name]: entries for name, entries in found.items()}
        self.state = defaultdict(dict, state | common.state)
        self.param_groups = [group | common.settings[index] for index, group in enumerate(self.param_groups)]
        try:
            return super().state_dict()
        finally:
            self.state, self.param_groups = own

    @unwatched()
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        shared = self.param_groups
        super().load_state_dict(state_dict := copy.deepcopy(state_dict))
        undo_rounding(self, state_dict, self._session.precision)
        self._show(OptimizerState(self.state))
        for group, loaded in zip(shared, self.param_groups, strict=True):
            group.clear()
            group.update(loaded)
        self.param_groups = shared
        self._sent = None

    def _show(self, state: OptimizerState) -> None:
        self._state = state
        self.state: Any = state

    def _state_on_ranks(self) -> dict[str, dict[Any, Any]]:
        """By name. Under torchrun one process may ask alone."""
        self._follow_assignments()
        return self.whole_state(self._ask(Rank.optimizer_state))

    def _fetch_state(self, parameters: Collection[Tensor] | None) -> dict[Any, Any]:
        """For `state`."""
        try:
            self._session.check_open()
        except PipeCompileError as error:
            add_to_message(error, _STATE_IS_GONE)
            raise
        weights, wanted = self._session.weights, set(map(id, parameters or ()))
        records = [record for record in self._records() if parameters is None or id(record.tensor) in wanted]
        names, keys = [each.name for each in records], {key for each in records for key in (each.name, *each.keys)}
        found = self._with_masters(self.whole_state(self._ask(operations.optimizer_state, keys)), names)
        entries = {weights.in_model[name]: found.get(name, {}) for name in names}
        return entries | (self.common().state if parameters is None else {})

    def _ask(self, command: Callable[..., T], *arguments: Any) -> list[T]:
        """The ranks that have any of its parameters."""
        self._session.check_open()
        ranks = sorted({rank for shard in self._shards() for rank in shard.ranks})
        return list(self._session.commands.read(command, dict.fromkeys(ranks, (self.key, *arguments))).values())

    def _with_masters(self, state: dict[str, dict[Any, Any]], among: Iterable[str]) -> dict[str, dict[Any, Any]]:
        """An optimizer without state, such as plain SGD, has master weights too."""
        names = [name for name in among if name in state or self._has_master(name)]
        masters = self._session.weights.read_masters(names if self._spec.master_weights else [])
        return state | {name: {MASTER_WEIGHT: master} | state.get(name, {}) for name, master in masters.items()}

    def _has_master(self, name: str) -> bool:
        """A parameter that has always been frozen has none."""
        record = self._session.weights[name]
        is_trained = record.tensor.requires_grad or record.is_trained
        return is_trained and self._session.precision.has_master(record.tensor)

    def resume(self, common: Common, state: Mapping[str, dict[Any, Any]]) -> None:
        """Take what a checkpoint holds, with the state by the parameters' names."""
        parameters, groups = self._session.weights.in_model, list(common.settings.values())
        for group, saved in zip(self.param_groups, groups, strict=True):
            group.update(saved)
        self._show(OptimizerState({parameters[name]: entries for name, entries in state.items()} | common.state))
        self._sent, self._attributes = None, common.attributes
        lacks_scheduler = not has_scheduler(self) and any("initial_lr" in saved for saved in groups)
        self._loaded_rates = copy.deepcopy([saved.get("lr") for saved in groups]) if lacks_scheduler else None

    def common(self) -> Common:
        """With what the optimizer itself has written on the ranks."""
        settings = dict(enumerate(map(settings_of, self.param_groups)))
        if self._sent is None:
            return Common(settings, common_state(self), self._attributes)
        replies = list(filter(None, self._ask(optimizer_common)))
        for (index, here), sent in zip(settings.items(), self._sent, strict=False):
            there = next((reply.settings[index] for reply in replies if index in reply.settings), sent)
            here.update(_changes(there, sent) | _changes(here, sent))
        first = replies[0] if replies else Common({}, {}, {})
        return Common(settings, first.state, self._attributes | first.attributes)

    def waiting_state(self) -> dict[str, dict[Any, Any]]:
        """By name, while it is not on the ranks."""
        self._follow_assignments()
        tensors, own = self._session.weights.in_model, {name for group in self.names() for name in group}
        return {name: self.state[tensor] for name, tensor in tensors.items() if name in own and tensor in self.state}

    def whole_state(self, replies: Sequence[Mapping[str, dict[Any, Any]]]) -> dict[str, dict[Any, Any]]:
        """By name, from what each rank has by shard key."""
        found = {key: state for reply in replies for key, state in reply.items()}
        whole = {}
        for record in self._session.weights.records():
            parts = [found[shard.key] for shard, _ in self._owners(record) if shard.key in found]
            if parts:
                whole[record.name] = _state_of_whole(parts)
        return whole

    def _owners(self, record: TensorRecord) -> list[tuple[WeightShard, int]]:
        """In which shards this optimizer sees a parameter, and the rank that steps each. Nothing until it is placed."""
        if not record.is_placed:
            return []
        if self._spec.is_elementwise:
            return [(shard.shard, shard.owner) for shard in record.shards]
        return [(WeightShard(record.name), record.shards[0].owner)]

    def _gathered(self) -> list[GatheredWeight]:
        """An optimizer that looks at a whole matrix gets it, on the owner of its first shard."""
        if self._spec.is_elementwise:
            return []
        gathered, replicas = [], self._session.weights.replicas
        for record in sorted(self._records(), key=lambda record: record.name):  # the same order in every process
            if record.is_placed and record.is_sharded:
                owners = [(shard.shard, shard.owner) for shard in record.shards]
                gathered.append(GatheredWeight(record.shards[0].owner, owners, self._has_master(record.name), replicas))
        return gathered

    def _check_memory(self) -> None:
        session = self._session
        if session.latest is not None:
            check_state_fits(self, self._spec, session.weights.in_model, session.latest, session.precision)

    def _check_rates(self) -> None:
        """As in plain PyTorch, a scheduler's constructor sets the rate, and its `load_state_dict` does not."""
        loaded, self._loaded_rates = self._loaded_rates, None
        rates = [group.get("lr") for group in self.param_groups][: len(loaded or ())]
        if loaded is not None and has_scheduler(self) and not _same(rates, loaded):
            warn(
                f"a scheduler was made after load(), and the learning rates are now {rates}, not the checkpoint's "
                f"{loaded}. To continue the saved schedule, make the scheduler before you call load()."
            )

    def _start(self) -> None:
        session = self._session
        session.commands.flush()  # a rank that cannot unpickle its state would be missing from a deferred reduction
        self._check_memory()
        self._check_rates()
        state = {name: dict(entries) for name, entries in self.waiting_state().items()}
        masters = {name: entries.pop(MASTER_WEIGHT) for name, entries in state.items() if MASTER_WEIGHT in entries}
        if self._spec.master_weights:
            same = (name for name, master in masters.items() if master.dtype == session.weights.in_model[name].dtype)
            if any(map(self._has_master, same)):
                raise PipeCompileError(
                    "load_state_dict() has rounded the optimizer's master weights to 16 bits. Load the state again, "
                    "into the optimizer that pipe.optimizer() returns."
                )
            session.weights.restore_masters({name: value_of(master) for name, master in masters.items()})
        vars(self.original).update(copy.deepcopy(self._attributes))
        self._sent_attributes = {}
        spec = replace(self._spec, attributes=self._changed_attributes(), state=common_state(self))
        settings = self._settings()
        groups, gathered = self._groups(settings), self._gathered()

        def arguments(rank: int) -> tuple[Any, ...]:
            own_state = {}
            for record in session.weights.records(state):
                for shard, owner in self._owners(record):
                    if owner == rank:
                        own_state[shard.key] = _state_of_shard(state[record.name], shard)
            return self.key, spec, groups(rank), own_state, gathered

        session.start_optimizer(arguments)  # should this fail, the state is still here
        self._sent = settings
        if self.state is not self._state:
            self._show(OptimizerState(self.state))
        self._state.attach([*(session.weights.in_model[name] for name in state), *spec.state], self._fetch_state)

    def _changed_attributes(self) -> dict[str, Any]:
        """Those that the ranks do not have as they are here."""
        before, attributes = self._sent_attributes, own_attributes(self.original) if self._spec.attributes else {}
        self._sent_attributes = {name: Message(map(bytes, wire.dumps(value))) for name, value in attributes.items()}
        return {name: wire.loads(data) for name, data in self._sent_attributes.items() if data != before.get(name)}

    def follow_ranks(self) -> None:
        """Show what an optimizer that we do not know has written to its own attributes and groups."""
        if self._sent is not None and not self._spec.is_elementwise:
            common = self.common()
            vars(self.original).update(common.attributes)
            self._changed_attributes()
            for index, settings in common.settings.items():
                self.param_groups[index].update(_changes(settings, self.param_groups[index]))
            self._sent = self._settings()

    def _update(self, shards: Sequence[ShardRecord]) -> None:
        """In one round trip the owners update these shards and broadcast them."""
        assert self._sent is not None
        settings = self._settings()
        changes, unchanged = [], []
        for index, group in enumerate(settings):
            changed = _changes(group, self._sent[index] if index < len(self._sent) else {})
            changes.append(changed)
            unchanged.append({key: value for key, value in group.items() if key not in changed})
        additions, done = self._done
        done = done if additions == self._session.gradients.additions else frozenset()
        groups, gathered = self._groups(changes, done), self._gathered()
        broadcast = self._session.weights.broadcast_from({shard: shard.owner for shard in shards})

        rest = gathered, broadcast, self._changed_attributes()

        self._state.forget()
        self._sent = unchanged  # a call that fails may or may not have delivered the rest
        try:
            replies = self._session.commands.call(
                Rank.step_optimizer, lambda rank: (self.key, groups(rank), *rest), self._facts
            )
        except RankError as error:  # the other ranks have updated theirs
            self._mark_trained(shards)
            with suppress(PipeCompileError):  # after a fatal error there are no ranks left to tell
                add_to_message(error, self._note_progress(shards, done))
                if not self._spec.is_elementwise:
                    self._spread([shard for shard in self._shards() if shard.ranks and not shard.gradient_ranks])
            raise
        self._sent, self._done = settings, (0, frozenset())
        self._mark_trained(shards)
        self._state.is_blank = not any(has_state for _, has_state in replies)
        if written := {key for keys, _ in replies for key in keys}:
            others = [shard for shard in self._shards() if not shard.gradient_ranks]
            self._spread([shard for shard in others if {shard.key, shard.shard.name} & written])
        for shard in shards:
            shard.is_gradient_applied = True
        if self._spec.attributes:
            self.follow_ranks()
        self._state.refresh()

    def _note_progress(self, shards: Sequence[ShardRecord], done: frozenset[str]) -> str:
        """After a failed update. Returns words for the state that it leaves."""
        replies = self._session.commands.call(Rank.optimizer_progress, lambda rank: (self.key,))
        updated = done.union(*(reply.updated for reply in replies))
        uncertain = sorted(key for reply in replies for key in reply.uncertain)
        self._done = self._session.gradients.additions, updated.union(uncertain)
        if not updated and not uncertain:
            return "No parameter was updated."
        text = f"{len(updated)} of {len(shards)} parameters were updated"
        if uncertain:
            text += f", and {len(uncertain)} perhaps in part, such as {uncertain[0]}"
        return f"{text}. Another step() on the same gradients updates only the rest."

    def _spread(self, shards: Sequence[ShardRecord]) -> None:
        """Broadcast shards that an optimizer has changed although they have no gradient, as in a moving average."""
        self._mark_trained(shards)
        self._session.spread(shards)

    def _mark_trained(self, shards: Sequence[ShardRecord]) -> None:
        for shard in shards:
            self._session.weights[shard.shard.name].mark_trained()
        self._session.keeper.after_change()

    def _settings(self) -> list[dict[str, Any]]:
        return copy.deepcopy([settings_of(group) for group in self.param_groups])

    def _groups(self, settings: list[dict[str, Any]], done: Container[str] = ()) -> Callable[[int], list[Group]]:
        """For a rank: each group's parameters that it owns and that are not `done`, with these settings."""
        settings = copy.deepcopy(settings)  # under torchrun nothing else copies them, and an optimizer may write there
        owners = []
        for names in self.names():
            owners.append([pair for record in self._session.weights.records(names) for pair in self._owners(record)])

        def of_rank(rank: int) -> list[Group]:
            keys = [
                [shard.key for shard, owner in group if owner == rank and shard.key not in done] for group in owners
            ]
            return [Group(*fields) for fields in zip(keys, settings, strict=True)]

        return of_rank

    def _facts(self) -> dict[str, object]:
        return agreement.of_optimizer(self._spec, self.param_groups, self.names())

    def _follow_assignments(self) -> None:
        """A meta parameter can get values only by being replaced, as `load_state_dict(assign=True)` does."""
        successor = self._session.weights.successor
        for parameters in (group["params"] for group in self.param_groups):
            for index, old in enumerate(parameters):
                parameters[index] = new = successor(old)
                if new is not old and self._sent is None and old in self.state:
                    self.state[new] = self.state.pop(old)

    def _records(self) -> list[TensorRecord]:
        return self._session.weights.records(name for group in self.names() for name in group)

    def _shards(self) -> list[ShardRecord]:
        return [shard for record in self._records() for shard in record.shards]

    def names(self) -> list[list[str]]:
        """A parameter that has left the model gets no gradient, so it is left out."""
        self._follow_assignments()
        names = {id(tensor): name for name, tensor in self._session.weights.in_model.items()}
        return [[names[id(p)] for p in group["params"] if id(p) in names] for group in self.param_groups]


def undo_rounding(optimizer: Optimizer, loaded: Mapping[str, Any], precision: Precision) -> None:
    """`Optimizer.load_state_dict` casts state to its parameter's dtype, where it needs the master weight's."""
    for group, saved in zip(optimizer.param_groups, loaded["param_groups"], strict=False):
        for parameter, index in zip(group["params"], saved["params"], strict=False):
            if precision.has_master(parameter) and index in loaded["state"]:
                optimizer.state[parameter] = loaded["state"][index]


def own_optimizers(optimizers: list[Any], session: Session) -> list[PipelineOptimizer]:
    """Check the `opt` of `save` and `load`."""
    for optimizer in optimizers:
        kind = type(optimizer).__name__
        if not isinstance(optimizer, Optimizer):
            raise TypeError(
                f"opt must be an optimizer or a list of them, not a {kind}. Other state, such as "
                "scheduler.state_dict(), goes in extra=."
            )
        if optimizer not in session.optimizers:
            raise ValueError(f"this {kind} is not the pipeline's; pass what pipe.optimizer() returned")
    if len(set(optimizers)) < len(optimizers):
        raise ValueError("opt lists an optimizer twice; pass each once")
    return optimizers


def _state_of_shard(state: dict[str, Any], shard: WeightShard) -> dict[str, Any]:
    """An elementwise optimizer keeps scalars, and tensors of the parameter's shape."""
    return {key: shard.of(value) if _has_rows(value) else copy.deepcopy(value) for key, value in state.items()}


def _state_of_whole(states: list[dict[str, Any]]) -> dict[str, Any]:
    if len(states) == 1:
        return states[0]
    whole = dict(states[0])
    for key, value in states[0].items():
        if _has_rows(value):
            whole[key] = _cat([state[key] for state in states])
    return whole


def _has_meta_tensors(state: Any) -> bool:
    return any(tensor.is_meta for tensor in leaves(state, Tensor))


def _cat(parts: list[Any]) -> Any:
    return SavedTensor.cat(parts) if isinstance(parts[0], SavedTensor) else torch.cat(parts)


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
