"""Keep the ranks' copies of the parameters and buffers, and the user's model, in step."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor, nn

from pipecompile.compat.modules import registered_tensors
from pipecompile.compiler.executable import Executable
from pipecompile.driver import rank_copies, routes
from pipecompile.driver.commands import CommandQueue
from pipecompile.driver.placement import missing_copies
from pipecompile.driver.rank_copies import Targets, chunks
from pipecompile.driver.records import ShardRecord, Stamp, TensorRecord
from pipecompile.errors import PipeCompileError, warn
from pipecompile.ir.dtypes import is_half, restored_master
from pipecompile.ir.replicas import Replicas
from pipecompile.runtime.deferred import DeferredTensor
from pipecompile.runtime.exchange import Route
from pipecompile.runtime.rank import Rank
from pipecompile.runtime.state import renamed


class Weights:
    """The record of each of the model's tensors, and every way in which their values change."""

    def __init__(
        self, model: nn.Module, commands: CommandQueue, deferred_tensors: Mapping[str, DeferredTensor | str]
    ) -> None:
        self._model, self._commands = model, commands
        self.in_model = named_tensors(model)
        """The model's own tensors as of the last `follow_model`. While it is traced, the model has fake ones."""
        self._records = {name: TensorRecord.of(name, tensor) for name, tensor in self.in_model.items()}
        """Also of tensors that have left the model, since they may come back."""
        self.shards: dict[str, ShardRecord] = {}
        """An index of the records' placed shards, by the keys that graphs and ranks use."""
        self.replicas = Replicas(depth=1)
        """How the ranks that hold them form pipelines."""
        self._successors: dict[int, tuple[Tensor, Tensor]] = {}
        """By a meta tensor's id: itself, so that the id stays its own, and the tensor that has replaced it."""
        self._conflicts: list[TensorRecord] = []
        """As of the last `follow_model`: those that have changed both in the model and in the pipeline."""
        self._refused: dict[TensorRecord, Stamp] = {}
        """The model's tensors when an error last told of conflicts."""
        for name, deferred in deferred_tensors.items():
            record = self[name]
            record.pending, record.is_dirty = deferred, not record.tensor.is_meta
            if isinstance(deferred, DeferredTensor) and not record.is_parameter:
                record.initial = deferred
            record.restamp()

    def __getitem__(self, name: str) -> TensorRecord:
        return self._records[name]

    def records(self, names: Iterable[str] | None = None) -> list[TensorRecord]:
        """By default those of all tensors in the model, in its order."""
        return [self._records[name] for name in (self.in_model if names is None else names)]

    def tensor_of(self, shard: ShardRecord) -> Tensor:
        """The model's whole tensor."""
        return self._records[shard.shard.name].tensor

    def is_deferred(self, name: str) -> bool:
        return name in self._records and self[name].is_deferred

    def has_value(self, name: str) -> bool:
        return self[name].has_value

    def successor(self, tensor: Tensor) -> Tensor:
        """The tensor with values that has taken this meta tensor's place in the model; or else itself."""
        return self._successors.get(id(tensor), (tensor, tensor))[1]

    def model_is_stale(self) -> bool:
        """Whether any of its tensors is stale."""
        present = named_tensors(self._model)
        return any(record.is_stale(present.get(record.name)) for record in self.records())

    # Reading

    def read(self, names: Iterable[str]) -> dict[str, Tensor]:
        """The present values. Those that no rank holds yet are not copies."""
        records = self.records(names)
        values = rank_copies.fetch(self._commands, [record for record in records if record.is_placed], "values")
        for record, deferred in _deferred_tensors(records).items():
            values[record.name] = deferred.build(record.name)
        for chunk in chunks([record for record in records if record.name not in values]):
            values |= self._from_first({record.name: _local_value(record) for record in chunk})
        return {record.name: values[record.name] for record in records}

    def peek(self, record: TensorRecord) -> Tensor:
        """As `read`, but under torchrun one process may ask alone."""
        if record.is_placed:
            return rank_copies.peek(self._commands, record, "values", lambda shard: [shard.owner])
        deferred = _deferred_tensors([record]).get(record)
        return _local_value(record) if deferred is None else deferred.build(record.name)

    def read_masters(self, names: Sequence[str]) -> dict[str, Tensor]:
        """The master weights, of those that have any."""
        records = self.records(names)
        placed = [record for record in records if record.is_placed]
        masters = {
            record.name: rank_copies.peek(self._commands, record, "masters", lambda shard: [shard.owner])
            for record in placed
        }
        for record in records:
            if record.pending_master is not None:
                name = record.name
                master = restored_master(self.read([name])[name], record.pending_master.build(name))
                if master is not None:
                    masters[name] = master
        return {name: master for name, master in masters.items() if master.dtype != self.in_model[name].dtype}

    # Placing

    def place(self, executable: Executable) -> None:
        """Give the ranks what an executable needs."""
        self.replicas = executable.replicas
        missing = missing_copies(executable, self.records(), self.records())
        wanted = [record for record in self.records() if any(shard in missing for shard in record.shards)]
        deferred_tensors = _deferred_tensors(wanted)
        if deferred_tensors:
            rank_copies.build(self._commands, deferred_tensors, missing)
            self._mark_placed(deferred_tensors, missing)
        for chunk in chunks(record for record in wanted if record not in deferred_tensors):
            rank_copies.store(self._commands, chunk, self.read(record.name for record in chunk), missing)
            self._mark_placed(chunk, missing)
        self._build_masters()

    def move(self, executable: Executable) -> None:
        """To where another plan has them: a few at a time, through this process. Only before any gradient or state."""
        self.replicas = executable.replicas
        for chunk in chunks([record for record in self.records() if record.is_placed]):
            values = self.read(record.name for record in chunk)
            masters = self.read_masters([record.name for record in chunk if is_half(record.tensor.dtype)])
            self._unplace(chunk)
            missing = missing_copies(executable, chunk, self.records())
            rank_copies.store(self._commands, chunk, values, missing)
            self._mark_placed(chunk, missing)
            self.restore_masters(masters)

    def _mark_placed(self, records: Iterable[TensorRecord], new_ranks: Targets) -> None:
        for record in records:
            for shard in record.shards:
                shard.ranks.extend(new_ranks.get(shard, ()))
                self.shards[shard.key] = shard
            record.pending = None
            if record.stamp is None:
                record.restamp()

    def _build_masters(self) -> None:
        """Those whose weights are on the ranks by now."""
        due = {
            record: record.pending_master
            for record in self.records()
            if record.pending_master is not None and record.is_placed
        }
        if due:
            rank_copies.build_masters(self._commands, due)
        for record in due:
            record.pending_master = None

    # Writing

    def load(self, values: Mapping[str, Tensor], keeps_masters: bool = False) -> None:
        """New values for the pipeline. The model keeps its own."""
        self._upload({name: value for name, value in values.items() if self[name].is_placed}, keeps_masters)
        for name, value in values.items():
            record = self[name]
            record.pending = None if record.is_placed else value
            record.pending_master = None
            record.is_dirty = not record.is_handle and not _equal(value, record.tensor)
            record.writes += 1
            record.restamp()

    def load_deferred(
        self, deferred_tensors: Mapping[str, DeferredTensor], masters: Mapping[str, DeferredTensor]
    ) -> None:
        """New values that the ranks make for themselves: at once, or when the tensors are first placed."""
        placed = {self[name]: deferred for name, deferred in deferred_tensors.items() if self[name].is_placed}
        if placed:
            rank_copies.build(self._commands, placed, rank_copies.every_copy(placed))
        for name, deferred in deferred_tensors.items():
            record = self[name]
            record.pending = None if record.is_placed else deferred
            record.pending_master = masters.get(name)
            record.is_dirty = not record.is_handle
            record.writes += 1
            record.restamp()
        self._build_masters()

    def restore_masters(self, masters: Mapping[str, Tensor]) -> None:
        """For weights that the ranks hold. Each takes effect only where it rounds to the weight."""
        placed = {self[name]: master for name, master in masters.items() if self[name].is_placed}
        rank_copies.restore_masters(self._commands, placed)

    def revert(self, buffers: Sequence[TensorRecord]) -> None:
        """Undo what steps did to these buffers: they get the model's values, or on the meta device their first ones."""
        values, deferred_tensors = {}, {}
        for record in buffers:
            if not record.tensor.is_meta and not record.is_handle:
                values[record.name] = record.tensor.detach()
            elif record.initial is not None:
                deferred_tensors[record.name] = record.initial
        self.load(values)
        self.load_deferred(deferred_tensors, {})
        for record in buffers:
            record.is_trained = False

    def assign(self, values: Mapping[str, Tensor]) -> None:
        """New values of buffers that the ranks hold, from a step's epilogue."""
        laid_out = {name: torch.empty_like(self.in_model[name], device="cpu") for name in values}
        self._upload({name: laid_out[name].copy_(value) for name, value in values.items()})
        for record in self.records(values):
            record.mark_trained()

    def changed_on(self, sources: Mapping[str, int]) -> None:
        """A step has changed these buffers on these ranks. Bring the other copies up to date."""
        for record in self.records(sources):
            record.mark_trained()
        if route := self.broadcast_from({self.shards[name]: rank for name, rank in sources.items()}):
            self._commands.call(Rank.broadcast, lambda rank: (route,))

    def broadcast_from(self, sources: Mapping[ShardRecord, int]) -> Route | None:
        """What brings every other copy of these shards up to date. None if they have no other."""
        copied = {shard: (rank, self.tensor_of(shard)) for shard, rank in sources.items() if len(shard.ranks) > 1}
        return routes.to_copies(copied, self.replicas)

    def zero_gradients(self, shards: Iterable[ShardRecord], set_to_none: bool) -> None:
        """The ranks do it before their next command."""
        shards = [shard for shard in shards if shard.gradient_ranks]
        if shards:
            self._commands.defer(Rank.zero_grad, sorted(shard.key for shard in shards), set_to_none)
        for shard in shards:
            shard.mark_zeroed(set_to_none)

    def _upload(self, values: Mapping[str, Tensor], keeps_masters: bool = False) -> None:
        """Overwrite every copy of tensors that are placed."""
        records = self.records(values)
        resized = [record for record in records if not record.fits(values[record.name])]
        if resized:
            self._unplace(resized)
        for chunk in chunks(record for record in records if record.is_placed):
            agreed = self._from_first({record.name: values[record.name] for record in chunk})
            rank_copies.store(self._commands, chunk, agreed, rank_copies.every_copy(chunk), keeps_masters)

    def _unplace(self, records: Sequence[TensorRecord]) -> None:
        keys = [key for record in records for key in record.keys]
        self._commands.call(Rank.drop, lambda rank: (keys,))
        for record in records:
            record.reset_shards()
        self._index_shards()

    def _index_shards(self) -> None:
        placed = [record for record in self._records.values() if record.is_placed]
        self.shards = {shard.key: shard for record in placed for shard in record.shards}

    def _from_first(self, values: dict[str, Tensor]) -> dict[str, Tensor]:
        return self._commands.from_first(lambda: values)

    # Following the model

    def follow_model(self, insist: bool = True) -> None:
        """Take over what the user has written into the model's tensors, unless that would undo training.

        Then this raises; or, without `insist`, leaves those tensors as they are.
        """
        before = self.in_model
        self.in_model = now = named_tensors(self._model)
        if before.keys() != now.keys() or any(before[name] is not now[name] for name in now):
            self._follow_structure(before)
        edited = [record for record in self.records() if record.is_edited]
        _check_meta_edits([record for record in edited if record.tensor.is_meta], insist)
        edited = [record for record in edited if not record.tensor.is_meta]

        taken = {record.name: record.tensor for record in edited if record.is_placed and not record.is_dirty}
        self._upload(taken, keeps_masters=True)  # the model may only have been moved, or given the same values again
        conflicts = []
        for chunk in chunks(record for record in edited if record.is_dirty):
            values = self.read(record.name for record in chunk)
            conflicts += [record for record in chunk if not _equal(values[record.name], record.tensor)]
        for record in set(edited).difference(conflicts):
            record.mark_clean()
        self._conflicts = conflicts
        if conflicts and insist:
            self._refused = {record: Stamp.of(record.tensor) for record in conflicts}
            raise PipeCompileError(_conflict(conflicts[0], "", "model.load_state_dict(pipe.state_dict())"))

    def warn_of_conflicts(self) -> None:
        """Before the pipeline's values are handed out. Not after the error, whose advice is to do just that."""
        for record in self._conflicts:
            if record not in self._refused or not self._refused[record].matches(record.tensor):
                warn(_conflict(record, ", which is the one that you get", "pipe.copy_to_model()"))
                return

    def _follow_structure(self, before: Mapping[str, Tensor]) -> None:
        """A tensor keeps its value and its gradient under a new name, as when its module is wrapped."""
        now = self.in_model
        old_names = {id(record.stamp.tensor): name for name, record in self._records.items() if record.stamp}
        moved = {}
        for name, tensor in now.items():
            if old_names.get(id(tensor), name) != name:
                moved[old_names[id(tensor)]] = name

        gone = []
        for name, tensor in before.items():
            if name in moved or now.get(name) is tensor:
                continue
            if tensor.is_meta and name in now and not now[name].is_meta:
                self._successors[id(tensor)] = tensor, now[name]
            else:
                gone.append(self[name])
        self.zero_gradients([shard for record in gone for shard in record.shards], set_to_none=True)
        for record in gone:
            record.pending_master = None
        lost = [record.name for record in gone if record.is_dirty and record.name not in now]

        self._rename(moved)
        for name, tensor in now.items():
            self._records.setdefault(name, TensorRecord.of(name, tensor)).tensor = tensor
        for record in gone:
            if record.stamp is None and record.name not in now:  # the pipeline has nothing of it
                del self._records[record.name]

        new = [record.name for record in self.records() if record.stamp is None]
        if lost and new:
            warn(
                f"{lost[0]} has left the model and {new[0]} has joined it. If one was made from the other, it lacks "
                "the training so far: call model.load_state_dict(pipe.state_dict()) before changing the model."
            )

    def _rename(self, moved: Mapping[str, str]) -> None:
        keys = dict(moved)  # also the names of sharded weights, since an optimizer may know one whole
        for old, new in moved.items():
            old_keys = self[old].keys
            self[old].rename(new)
            keys.update(zip(old_keys, self[old].keys, strict=True))
        self._records = renamed(self._records, moved)
        if self.shards and moved:
            self._commands.defer(Rank.rename, keys)
            self._commands.flush()  # a one-sided read would overtake it
        self._index_shards()


def named_tensors(model: nn.Module) -> dict[str, Tensor]:
    parameters, buffers = registered_tensors(model)
    return parameters | buffers


def _conflict(record: TensorRecord, consequence: str, way_back: str) -> str:
    return (
        f"{record.name} was changed in the model while the pipeline held a newer value{consequence}. Keep the model's "
        f"with pipe.load_state_dict(model.state_dict()), or the pipeline's with {way_back}. With inplace=True the two "
        "are one."
    )


def _local_value(record: TensorRecord) -> Tensor:
    value = record.pending if isinstance(record.pending, Tensor) else record.tensor
    return value.detach()


def _deferred_tensors(records: Iterable[TensorRecord]) -> dict[TensorRecord, DeferredTensor]:
    """How to make the values that are nowhere yet. Raises if one cannot be made."""
    found = {}
    for record in records:
        if isinstance(record.pending, DeferredTensor):
            found[record] = record.pending
        elif isinstance(record.pending, str):
            raise PipeCompileError(record.pending)
        elif not record.has_value:
            raise PipeCompileError(
                f"{record.name} joined the model on the meta device after compile(), so it has no value. Add it before "
                "compiling, or build it on the CPU."
            )
    return found


def _check_meta_edits(records: Iterable[TensorRecord], insist: bool) -> None:
    """These have no values to take over."""
    in_place = []
    for record in records:
        assert record.stamp is not None
        if record.tensor is record.stamp.tensor and record.tensor.dtype == record.stamp.dtype:
            in_place.append(record)
        elif insist:
            raise PipeCompileError(
                f"{record.name} was replaced or cast on the meta device after compile(), so it has no value. Change "
                "the model before compiling it, or give the value with pipe.load_state_dict()."
            )
    for record in in_place:
        record.restamp()
    if in_place:
        warn(
            f"{in_place[0].name} is on the meta device, so writing to it had no effect. Set the pipeline's weights "
            "with pipe.load_state_dict(), or the model's with pipe.copy_to_model()."
        )


def _equal(value: Tensor, in_model: Tensor) -> bool:
    if in_model.is_meta or (value.shape, value.dtype) != (in_model.shape, in_model.dtype):
        return False
    return torch.allclose(value.cpu(), in_model.detach().cpu(), rtol=0, atol=0, equal_nan=True)
