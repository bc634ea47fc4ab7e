"""Run an executable on the ranks, and put their outputs together as the model would have returned them."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from pipecompile.capture.batch import Batch
from pipecompile.driver.executable import Executable
from pipecompile.driver.gradients import Gradients
from pipecompile.driver.profiling import profile_of
from pipecompile.driver.weights import Weights
from pipecompile.errors import PipeCompileError, RankError
from pipecompile.ir.graph import Merge
from pipecompile.ir.profile import Profile
from pipecompile.ir.sizes import Sizes, concrete
from pipecompile.runtime.cluster import Arguments, Cluster
from pipecompile.runtime.rank import Rank

MAX_LOADED = 32
"""Programs per rank. The oldest makes room for a new one."""


class Runner:
    def __init__(self, weights: Weights, gradients: Gradients, cluster: Cluster) -> None:
        self._weights, self._gradients, self._cluster = weights, gradients, cluster
        self.code_folders: list[str | None] = [None]
        """Where code has been exported. After each export the ranks load it anew, under the latest paths."""
        self._loaded: dict[tuple[Executable, int], int] = {}
        self._keys = itertools.count()
        self._connected: set[tuple[int, int]] = set()

    def run(self, executable: Executable, batch: Batch) -> Any:
        seed = int(torch.randint(2**62, (), device="cpu")) if executable.programs[0].random else 0
        training, arguments = executable.staged.training, self._arguments(executable, batch)
        try:
            replies = self._cluster.call(Rank.run, lambda rank: (*arguments(rank), seed))
        except RankError:
            with suppress(PipeCompileError):  # after a fatal error there are no ranks left to tell
                self._cluster.call(Rank.undo, lambda rank: (training,))
            if training:
                self._gradients.forget()
            raise
        self._gradients.added_by(executable)
        self._weights.changed_on({name: ranks[0] for name, ranks in executable.ranks_using("update").items()})

        trace = executable.staged.trace
        leaves = {index: concrete(size, batch.sizes) for index, size in trace.output_sizes.items()}
        for reply in replies:
            for index, parts in reply.items():
                leaves[index] = parts[0] if len(parts) == 1 else _merge(parts, trace.joint.merges[index], batch.sizes)
        return trace.outputs.fill([leaves[index] for index in range(len(leaves))])

    def profile(self, executable: Executable, batch: Batch) -> Profile:
        arguments, trainers = self._arguments(executable, batch), executable.ranks_using("grad", "accumulate")
        measured = self._cluster.call(
            Rank.profile, lambda rank: (*arguments(rank), [name for name in trainers if rank in trainers[name]])
        )
        return profile_of(executable.plan, measured)

    def _arguments(self, executable: Executable, batch: Batch) -> Arguments:
        """The program's key, the inputs that a rank reads, and the sizes."""
        version = executable, len(self.code_folders)
        key = self._loaded[version] if version in self._loaded else self._load(executable)
        readers = executable.ranks_using("input")
        sizes = {symbol.name: size for symbol, size in batch.sizes.items()}
        return lambda rank: (key, {name: batch.tensors[name] for name in readers if rank in readers[name]}, sizes)

    def _load(self, executable: Executable) -> int:
        programs = [replace(program, folder=self.code_folders[-1]) for program in executable.programs]
        source = "".join((*executable.staged.code, *(program.code for program in programs)))
        self._cluster.agree(lambda: {"compiled programs": hashlib.sha256(source.encode()).hexdigest()[:12]})
        self._weights.place(executable)

        readers, all_constants = executable.ranks_using("constant"), executable.staged.trace.constants
        constants = self._cluster.from_first(lambda: {name: all_constants[name] for name in readers})
        drop = [self._loaded.pop(old) for old in list(self._loaded)[: max(0, len(self._loaded) + 1 - MAX_LOADED)]]
        key = next(self._keys)
        self._cluster.call(
            Rank.load,
            lambda rank: (key, programs[rank], {n: constants[n] for n in readers if rank in readers[n]}, drop),
        )

        placement = executable.plan.placement
        ends = [(placement[each.source.stage], placement[each.target.stage]) for each in executable.staged.channels]
        if pairs := sorted({(min(pair), max(pair)) for pair in ends if pair[0] != pair[1]} - self._connected):
            self._cluster.call(Rank.connect, lambda rank: (pairs,))
            self._connected.update(pairs)
        self._loaded[executable, len(self.code_folders)] = key
        return key


def _merge(parts: Sequence[Tensor], merge: Merge, sizes: Sizes) -> Tensor:
    if merge.how == "first":
        return parts[0]
    if merge.how == "sum":
        return torch.stack(list(parts)).sum(0, dtype=parts[0].dtype)
    groups = concrete(merge.groups, sizes)
    grouped = [part.unflatten(merge.axis, (groups, part.shape[merge.axis] // groups)) for part in parts]
    return torch.cat(grouped, merge.axis + 1).flatten(merge.axis, merge.axis + 1)
