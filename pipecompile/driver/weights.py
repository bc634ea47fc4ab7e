"""Keep the ranks' copies of the parameters and buffers, and the user's model, in step."""

from __future__ import annotations

from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from pipecompile.compat import tracing
from pipecompile.compiler.executable import Executable
from pipecompile.driver.homes import Homes
from pipecompile.errors import PipeCompileError, warn
from pipecompile.ir.dtypes import restored_master
from pipecompile.ir.shards import WeightShard
from pipecompile.launch.cluster import Cluster
from pipecompile.runtime.deferred import DeferredTensor
from pipecompile.runtime.moves import Mover, in_rounds
from pipecompile.runtime.rank import Rank
from pipecompile.runtime.state import Kind, renamed

T = TypeVar("T")
CHUNK_BYTES = 2**27
"""Tensors travel in groups of about this size, so that no process needs a second copy of the model."""


class _Stamp(NamedTuple):
    identity: int
    address: int
    version: int
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> _Stamp:
        return cls(id(tensor), tensor.data_ptr(), tracing.version(tensor), tensor.dtype)


class Weights:
    """The model's whole tensors go by name. What a rank holds goes by label, which differs for a piece."""

    def __init__(
        self, model: nn.Module, cluster: Cluster, deferred_tensors: Mapping[str, DeferredTensor | str]
    ) -> None:
        self._model, self._cluster = model, cluster
        self.on_restructure: Callable[[list[str], dict[str, str]], None] = lambda gone, moved: None
        """Is told the labels of tensors that have left the model, and the new labels of others."""
        self.in_model = _named_tensors(model)
        """The model's own tensors, as of the last `follow_model`. While it is traced it holds stand-ins."""
        self._homes = Homes()
        self.pieces, self.labels, self.is_placed = self._homes.pieces, self._homes.labels, self._homes.is_placed
        self.stepped: set[str] = set()
        """The labels that a step or an optimizer has ever written."""
        self._stamps: dict[str, tuple[Tensor, _Stamp]] = {}
        self._loaded: dict[str, Tensor] = {}
        """Values given to `load` that no rank holds yet."""
        self._deferred_tensors = dict(deferred_tensors)
        """For tensors that no rank holds yet and whose values are not the model's: how to make them, or an error."""
        self._masters: dict[str, DeferredTensor] = {}
        """From a checkpoint, for weights that no rank holds yet. They outlast a copy back to the model."""
        self._first = _without(deferred_tensors, dict(model.named_parameters()))
        """Those of buffers that `compile` was given."""
        self._ahead = {name for name in deferred_tensors if not self.in_model[name].is_meta}
        """The names whose values here are newer than the model's."""
        self._successors: dict[int, tuple[Tensor, Tensor]] = {}
        self._stamp(deferred_tensors)

    @property
    def holders(self) -> dict[str, list[int]]:
        return self._homes.holders

    def owner(self, label: str) -> int:
        return self.holders[label][0]

    def successor(self, tensor: Tensor) -> Tensor:
        """The tensor with values that has taken this meta tensor's place in the model; or else itself."""
        return self._successors.get(id(tensor), (tensor, tensor))[1]

    def model_is_behind(self) -> bool:
        present = _named_tensors(self._model)
        stamped = ((name, self._stamps[name][0]) for name in self._ahead & self.in_model.keys())
        return any(
            present.get(name, old).is_meta if old.is_meta else not self._was_written(name, old) for name, old in stamped
        )

    def place(self, executable: Executable) -> None:
        """Give the ranks what an executable needs."""
        missing = self._homes.missing(executable, self.in_model)
        wanted = [name for name in self.in_model if any(label in missing for label in self.labels([name]))]
        if deferred_tensors := self._deferred_tensors_of(wanted):
            self._build(deferred_tensors, missing)
            self._now_held(deferred_tensors, missing)
        for names in self._chunks(name for name in wanted if name not in deferred_tensors):
            self._store(self.read(names), missing)
            self._now_held(names, missing)
        self._build_masters()

    def read(self, names: Iterable[str]) -> dict[str, Tensor]:
        """The present values. Those that no rank holds yet are not copies."""
        names = list(names)
        values = self.fetch(list(filter(self.is_placed, names)), "values")
        values |= {name: deferred.build(name) for name, deferred in self._deferred_tensors_of(names).items()}
        local = self.in_model | self._loaded
        for chunk in self._chunks([name for name in names if name not in values]):
            values |= self._from_first({name: local[name].detach() for name in chunk})
        return {name: values[name] for name in names}

    def read_masters(self, names: Sequence[str]) -> dict[str, Tensor]:
        """The master weights, of those that have any."""
        masters = self.fetch(list(filter(self.is_placed, names)), "masters")
        for name in filter(self.awaits_master, names):
            master = restored_master(self.read([name])[name], self._masters[name].build(name))
            masters |= {} if master is None else {name: master}
        return {name: master for name, master in masters.items() if master.dtype != self.in_model[name].dtype}

    def awaits_master(self, name: str) -> bool:
        return name in self._masters

    def latest_stamp(self, name: str) -> object:
        """A new object after each value that is loaded or taken over from the model."""
        return self._stamps.get(name)

    def is_deferred(self, name: str) -> bool:
        return name in self._deferred_tensors

    def has_value(self, name: str) -> bool:
        if name in self._deferred_tensors:
            return isinstance(self._deferred_tensors[name], DeferredTensor)
        return self.is_placed(name) or name in self._loaded or not self.in_model[name].is_meta

    def fetch(self, names: Sequence[str], kind: Kind) -> dict[str, Tensor]:
        """Whole tensors, from their owners. A gradient that does not exist is left out."""

        def request(labels: list[str], rank: int) -> tuple[list[str], Kind]:
            return [label for label in labels if self.owner(label) == rank], kind

        values: dict[str, Tensor] = {}
        for chunk in self._chunks(names):
            replies = self._cluster.call(Rank.fetch, partial(request, self.labels(chunk)))
            parts = {label: value for reply in replies for label, value in reply.items()}
            for name in chunk:
                if name in parts:
                    values[name] = parts[name]
                elif found := [piece for piece in self.pieces(name) if piece.label in parts]:
                    whole = values[name] = parts[found[0].label].new_zeros(self.in_model[name].shape)
                    for piece in found:
                        piece.of(whole).copy_(parts.pop(piece.label))
        return values

    def load(self, values: Mapping[str, Tensor]) -> None:
        self._loaded |= {name: value for name, value in values.items() if not self.is_placed(name)}
        self._upload({name: value for name, value in values.items() if self.is_placed(name)})
        self._stamp(values)
        self._deferred_tensors, self._masters = (
            _without(self._deferred_tensors, values),
            _without(self._masters, values),
        )
        self._ahead -= values.keys()
        self._ahead |= {name for name, value in values.items() if not _equal(value, self.in_model[name])}

    def load_deferred(
        self, deferred_tensors: Mapping[str, DeferredTensor], masters: Mapping[str, DeferredTensor]
    ) -> None:
        """New values that the ranks make for themselves: at once, or when the tensors are first placed."""
        if placed := {name: deferred for name, deferred in deferred_tensors.items() if self.is_placed(name)}:
            self._build(placed, self.holders)
        self._deferred_tensors |= _without(deferred_tensors, placed)
        self._loaded = _without(self._loaded, deferred_tensors)
        self._stamp(deferred_tensors)
        self._ahead |= deferred_tensors.keys()
        self._masters = {**_without(self._masters, deferred_tensors), **masters}
        self._build_masters()

    def restore_masters(self, masters: Mapping[str, Tensor]) -> None:
        """For weights that the ranks hold. Each takes effect only where it rounds to the weight."""

        def arguments(names: list[str], rank: int) -> tuple[dict[str, Tensor]]:
            return ({piece.label: piece.of(masters[name]) for name in names for piece in self._owned(name, rank)},)

        for names in self._chunks(filter(self.is_placed, masters)):
            self._cluster.call(Rank.restore_masters, partial(arguments, names))

    def revert(self, names: Sequence[str]) -> None:
        """Undo what steps did to these buffers: they get the model's values, or on the meta device their first ones."""
        model, first = self.in_model, self._first
        self.load({name: model[name].detach() for name in names if not model[name].is_meta})
        hollow = (name for name in names if model[name].is_meta)
        self.load_deferred({name: each for name in hollow if isinstance(each := first.get(name), DeferredTensor)}, {})
        self.stepped.difference_update(names)

    def assign(self, values: Mapping[str, Tensor]) -> None:
        """New values of buffers that the ranks hold, from a step's epilogue."""
        laid_out = {name: torch.empty_like(self.in_model[name], device="cpu") for name in values}
        self._upload({name: laid_out[name].copy_(value) for name, value in values.items()})
        self._ahead |= values.keys()
        self.stepped |= values.keys()

    def model_caught_up(self) -> None:
        self._loaded, self._deferred_tensors, self._ahead = {}, {}, set()
        self._stamp(self.in_model)

    def changed_on(self, sources: Mapping[str, int]) -> None:
        """These ranks have changed these tensors or pieces. Bring the other holders' copies up to date."""
        if not sources:
            return
        self._ahead.update(name for name in self.in_model if not sources.keys().isdisjoint(self.labels([name])))
        self.stepped |= sources.keys()
        if moves := in_rounds((label, at, rank) for label, at in sources.items() for rank in self.holders[label]):
            self._cluster.call(Rank.move, lambda rank: (Mover.copy_weights, moves))

    def follow_model(self, insist: bool = True) -> None:
        """Take over what the user has written into the model's tensors, unless that would undo training.

        Then this raises; or, without `insist`, leaves those tensors as they are.
        """
        before, model = self.in_model, _named_tensors(self._model)
        self.in_model = model
        if before.keys() != model.keys() or any(before[name] is not model[name] for name in model):
            self._follow_structure(before)
        written = [name for name, tensor in model.items() if name in self._stamps and self._was_written(name, tensor)]
        self._check_meta_writes([name for name in written if model[name].is_meta], insist)
        written = [name for name in written if not model[name].is_meta]
        taken = {name: model[name] for name in written if self.is_placed(name) and name not in self._ahead}
        self._upload(taken, keeps_masters=True)  # the model may only have been moved, or given the same values again
        conflicts = [
            name
            for names in self._chunks(name for name in written if name in self._ahead)
            for name, value in self.read(names).items()
            if not _equal(value, model[name])
        ]
        settled = set(written).difference(conflicts)
        self._ahead -= settled
        self._loaded = _without(self._loaded, settled)
        self._deferred_tensors = _without(self._deferred_tensors, settled)
        self._stamp(settled)
        if conflicts and insist:
            raise PipeCompileError(
                f"{conflicts[0]} was changed in the model while the pipeline held a newer value. Keep the model's "
                "with pipe.load_state_dict(model.state_dict()), or the pipeline's with "
                "model.load_state_dict(pipe.state_dict())."
            )

    def _check_meta_writes(self, names: Iterable[str], insist: bool) -> None:
        """These have no values to take over."""
        in_place = []
        for name in names:
            tensor, (old, stamp) = self.in_model[name], self._stamps[name]
            if tensor is old and tensor.dtype == stamp.dtype:
                in_place.append(name)
            elif insist:
                raise PipeCompileError(
                    f"{name} was replaced or cast on the meta device after compile(), so it has no value. Change the "
                    "model before compiling it, or give the value with pipe.load_state_dict()."
                )
        self._stamp(in_place)
        if in_place:
            warn(
                f"{in_place[0]} is on the meta device, so writing to it had no effect. Set the pipeline's weights with "
                "pipe.load_state_dict(), or the model's with pipe.copy_to_model()."
            )

    def _deferred_tensors_of(self, names: Iterable[str]) -> dict[str, DeferredTensor]:
        """For those whose values are nowhere yet."""
        found = {}
        for name in names:
            if name in self._deferred_tensors:
                if isinstance(deferred := self._deferred_tensors[name], str):
                    raise PipeCompileError(deferred)
                found[name] = deferred
            elif self.in_model[name].is_meta and name not in self._loaded and not self.is_placed(name):
                raise PipeCompileError(
                    f"{name} joined the model on the meta device after compile(), so it has no value. Add it before "
                    "compiling, or build it on the CPU."
                )
        return found

    def _now_held(self, names: Collection[str], ranks: Mapping[str, list[int]]) -> None:
        self._homes.add(names, ranks)
        self._loaded, self._deferred_tensors = _without(self._loaded, names), _without(self._deferred_tensors, names)
        self._stamp(name for name in names if name not in self._stamps)

    def _follow_structure(self, before: Mapping[str, Tensor]) -> None:
        """A tensor keeps its value and its gradient under a new name, as when its module is wrapped."""
        known = {id(tensor): name for name, (tensor, _) in self._stamps.items()}
        moved = {known[id(t)]: name for name, t in self.in_model.items() if known.get(id(t), name) != name}
        gone = [name for name, tensor in before.items() if name not in moved and self.in_model.get(name) is not tensor]
        filled = {name for name in gone if before[name].is_meta and not self.in_model.get(name, before[name]).is_meta}
        self._successors |= {id(before[name]): (before[name], self.in_model[name]) for name in filled}
        gone = [name for name in gone if name not in filled]
        labels = self._homes.relabelling(moved)
        self.on_restructure(self.labels(gone), labels)
        if self.holders and moved:
            self._cluster.call(Rank.rename, lambda rank: (labels,))
        self._homes.rename(moved)
        self._stamps, self.stepped = renamed(self._stamps, moved), {labels.get(each, each) for each in self.stepped}
        self._loaded, self._deferred_tensors = renamed(self._loaded, moved), renamed(self._deferred_tensors, moved)
        self._first, self._masters = renamed(self._first, moved), renamed(_without(self._masters, gone), moved)
        self._ahead = set(renamed(dict.fromkeys(self._ahead), moved))

        lost = [name for name in gone if name in self._ahead and name not in self.in_model]
        if lost and (new := [name for name in self.in_model if name not in self._stamps]):
            warn(
                f"{lost[0]} has left the model and {new[0]} has joined it. If one was made from the other, it lacks "
                "the training so far: call model.load_state_dict(pipe.state_dict()) before changing the model."
            )

    def _was_written(self, name: str, tensor: Tensor) -> bool:
        return _Stamp.of(tensor) != self._stamps[name][1]

    def _stamp(self, names: Iterable[str]) -> None:
        self._stamps |= {name: (self.in_model[name], _Stamp.of(self.in_model[name])) for name in names}

    def _upload(self, values: Mapping[str, Tensor], keeps_masters: bool = False) -> None:
        if resized := [name for name, value in values.items() if not self._homes.fits(name, value)]:
            labels = self.labels(resized)
            self._cluster.call(Rank.drop, lambda rank: (labels,))
            self._homes.forget(resized)
        for names in self._chunks(name for name in values if name not in resized):
            self._store(self._from_first({name: values[name] for name in names}), self.holders, keeps_masters)

    def _from_first(self, values: dict[str, Tensor]) -> dict[str, Tensor]:
        return self._cluster.from_first(lambda: values)

    def _store(self, values: Mapping[str, Tensor], ranks: Mapping[str, list[int]], keeps_masters: bool = False) -> None:
        parts = {piece.label: piece.of(value) for name, value in values.items() for piece in self.pieces(name)}
        parameters = self._parameters(values)

        def arguments(rank: int) -> tuple[object, ...]:
            return {label: parts[label] for label in parts if rank in ranks.get(label, ())}, parameters, keeps_masters

        self._cluster.call(Rank.store, arguments)

    def _build(self, deferred_tensors: Mapping[str, DeferredTensor], ranks: Mapping[str, list[int]]) -> None:
        def arguments(rank: int) -> tuple[object, ...]:
            mine = {
                name: [each for each in self.pieces(name) if rank in ranks.get(each.label, ())]
                for name in deferred_tensors
            }
            return [(deferred_tensors[name], pieces) for name, pieces in mine.items() if pieces], parameters

        parameters = self._parameters(deferred_tensors)
        self._cluster.call(Rank.build, arguments)

    def _build_masters(self) -> None:
        """Those whose weights are on the ranks by now."""

        def arguments(rank: int) -> tuple[object, ...]:
            return ([(each, pieces) for name, each in due.items() if (pieces := self._owned(name, rank))],)

        if due := {name: each for name, each in self._masters.items() if self.is_placed(name)}:
            self._cluster.call(Rank.build_masters, arguments)
            self._masters = _without(self._masters, due)

    def _owned(self, name: str, rank: int) -> list[WeightShard]:
        return [piece for piece in self.pieces(name) if self.owner(piece.label) == rank]

    def _parameters(self, names: Iterable[str]) -> frozenset[str]:
        return frozenset(self.labels(name for name in names if isinstance(self.in_model[name], nn.Parameter)))

    def _chunks(self, names: Iterable[str]) -> Iterator[list[str]]:
        chunk: list[str] = []
        size = 0
        for name in names:
            chunk.append(name)
            size += self.in_model[name].nbytes
            if size >= CHUNK_BYTES:
                yield chunk
                chunk, size = [], 0
        if chunk:
            yield chunk


def _named_tensors(model: nn.Module) -> dict[str, Tensor]:
    return {**dict(model.named_parameters()), **dict(model.named_buffers())}


def _without(table: Mapping[str, T], names: Container[str]) -> dict[str, T]:
    return {name: value for name, value in table.items() if name not in names}


def _equal(value: Tensor, in_model: Tensor) -> bool:
    if in_model.is_meta or (value.shape, value.dtype) != (in_model.shape, in_model.dtype):
        return False
    return torch.allclose(value.cpu(), in_model.detach().cpu(), rtol=0, atol=0, equal_nan=True)
