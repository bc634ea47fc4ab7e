"""Which ranks hold each parameter and buffer, and keeping the copies and the user's model in step."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from pipecompile.capture import private
from pipecompile.driver.executable import Executable
from pipecompile.errors import PipeCompileError, warn
from pipecompile.runtime.cluster import Cluster
from pipecompile.runtime.rank import Move, Rank
from pipecompile.runtime.state import renamed

CHUNK_BYTES = 2**27
"""Tensors travel in groups of about this size, so that no process needs a second copy of the model."""


class _Stamp(NamedTuple):
    identity: int
    address: int
    version: int

    @classmethod
    def of(cls, tensor: Tensor) -> _Stamp:
        return cls(id(tensor), tensor.data_ptr(), private.version(tensor))


class Weights:
    """A tensor's first holder is its owner. Only the owner's gradient counts, and only it takes optimizer steps."""

    def __init__(self, model: nn.Module, cluster: Cluster) -> None:
        self._model, self._cluster = model, cluster
        self.on_restructure: Callable[[list[str], dict[str, str]], None] = lambda gone, moved: None
        """Is told the names whose tensors have left the model, and the new names of others."""
        self.in_model = _named_tensors(model)
        """The model's own tensors, as of the last `follow_model`. While it is traced it holds stand-ins."""
        self.holders: dict[str, list[int]] = {}
        self._stamps: dict[str, tuple[Tensor, _Stamp]] = {}
        self._loaded: dict[str, Tensor] = {}
        """Values given to `load` that no rank holds yet."""
        self._ahead: set[str] = set()
        """The names whose values here are newer than the model's."""

    def owner(self, name: str) -> int:
        return self.holders[name][0]

    def model_is_behind(self) -> bool:
        return any(not self._was_written(name, self._stamps[name][0]) for name in self._ahead & self.in_model.keys())

    def place(self, executable: Executable) -> None:
        """Give the ranks what an executable needs. A tensor that it does not use goes with the one before it."""
        used = executable.ranks_using("weight", "grad", "accumulate", "buffer", "update")
        missing: dict[str, list[int]] = {}
        neighbour = 0
        for name, tensor in self.in_model.items():
            if tensor.is_meta and name not in self._loaded and name not in self.holders:
                raise PipeCompileError(
                    f"{name} is on the meta device, so there is nothing to run with. Build the model on the CPU."
                )
            held = self.holders.get(name, [])
            if ranks := [rank for rank in used.get(name, held or [neighbour]) if rank not in held]:
                missing[name] = ranks
            neighbour = (held or ranks)[0]
        for names in self._chunks(missing):
            self._store(self.read(names), missing)
            for name in names:
                self.holders.setdefault(name, []).extend(missing[name])
                self._loaded.pop(name, None)
        self._stamp(missing.keys() - self._stamps.keys())

    def read(self, names: Iterable[str]) -> dict[str, Tensor]:
        """The present values. Those that no rank holds yet are not copies."""
        names = list(names)
        values = self.fetch([name for name in names if name in self.holders])
        local = self.in_model | self._loaded
        for chunk in self._chunks(name for name in names if name not in self.holders):
            values |= self._from_first({name: local[name].detach() for name in chunk})
        return {name: values[name] for name in names}

    def fetch(self, names: Sequence[str], gradients: bool = False) -> dict[str, Tensor]:
        def request(chunk: list[str], rank: int) -> tuple[list[str], bool]:
            return [name for name in chunk if self.owner(name) == rank], gradients

        values: dict[str, Tensor] = {}
        for chunk in self._chunks(names):
            for part in self._cluster.call(Rank.fetch, partial(request, chunk)):
                values |= part
        return {name: values[name] for name in names if name in values}

    def load(self, values: Mapping[str, Tensor]) -> None:
        self._loaded |= {name: value for name, value in values.items() if name not in self.holders}
        self._upload({name: value for name, value in values.items() if name in self.holders})
        self._stamp(values)
        self._ahead -= values.keys()
        self._ahead |= {name for name, value in values.items() if not _equal(value, self.in_model[name])}

    def changed_on(self, sources: Mapping[str, int]) -> None:
        """These ranks have changed these tensors. Bring the other holders' copies up to date."""
        self._ahead |= sources.keys()
        moves = [Move(name, at, rank) for name, at in sources.items() for rank in self.holders[name] if rank != at]
        if moves:
            self._cluster.call(Rank.copy_weights, lambda rank: (moves,))

    def follow_model(self, insist: bool = True) -> None:
        """Take over what the user has written into the model's tensors, unless that would undo training.

        Then this raises; or, without `insist`, leaves those tensors as they are.
        """
        before, model = self.in_model, _named_tensors(self._model)
        self.in_model = model
        if before.keys() != model.keys() or any(before[name] is not model[name] for name in model):
            self._follow_structure(before)
        written = [name for name, tensor in model.items() if name in self._stamps and self._was_written(name, tensor)]
        self._upload({name: model[name] for name in written if name in self.holders and name not in self._ahead})
        conflicts = [
            name
            for names in self._chunks(name for name in written if name in self._ahead)
            for name, value in self.read(names).items()
            if not _equal(value, model[name])
        ]
        settled = set(written).difference(conflicts)
        self._ahead -= settled
        self._loaded = {name: value for name, value in self._loaded.items() if name not in settled}
        self._stamp(settled)
        if conflicts and insist:
            raise PipeCompileError(
                f"{conflicts[0]} was changed in the model while the pipeline held a newer value. Keep the model's "
                "with pipe.load_state_dict(model.state_dict()), or the pipeline's with "
                "model.load_state_dict(pipe.state_dict())."
            )

    def _follow_structure(self, before: Mapping[str, Tensor]) -> None:
        """A tensor keeps its value and its gradient under a new name, as when its module is wrapped."""
        known = {id(tensor): name for name, (tensor, _) in self._stamps.items()}
        moved = {known[id(t)]: name for name, t in self.in_model.items() if known.get(id(t), name) != name}
        gone = [name for name, tensor in before.items() if name not in moved and self.in_model.get(name) is not tensor]
        self.on_restructure(gone, moved)
        if self.holders and moved:
            self._cluster.call(Rank.rename, lambda rank: (moved,))
        self.holders, self._stamps = renamed(self.holders, moved), renamed(self._stamps, moved)
        self._loaded = renamed(self._loaded, moved)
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

    def _upload(self, values: Mapping[str, Tensor]) -> None:
        for names in self._chunks(values):
            self._store(self._from_first({name: values[name] for name in names}), self.holders)

    def _from_first(self, values: dict[str, Tensor]) -> dict[str, Tensor]:
        return self._cluster.from_first(lambda: values)

    def _store(self, values: Mapping[str, Tensor], ranks: Mapping[str, list[int]]) -> None:
        parameters = frozenset(name for name in values if isinstance(self.in_model[name], nn.Parameter))
        self._cluster.call(
            Rank.store, lambda rank: ({name: values[name] for name in values if rank in ranks[name]}, parameters)
        )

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


def _equal(value: Tensor, in_model: Tensor) -> bool:
    if in_model.is_meta or (value.shape, value.dtype) != (in_model.shape, in_model.dtype):
        return False
    return torch.allclose(value.cpu(), in_model.detach().cpu(), rtol=0, atol=0, equal_nan=True)
