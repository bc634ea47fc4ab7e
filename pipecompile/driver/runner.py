"""Run an executable on the ranks, and put their outputs together as the model would have returned them."""

from __future__ import annotations

import hashlib
import itertools
import random
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from pipecompile.capture.batch import Batch
from pipecompile.driver.executable import Executable
from pipecompile.driver.gradients import Gradients
from pipecompile.driver.outputs import merged_outputs
from pipecompile.driver.profiling import profile_of
from pipecompile.driver.weights import Weights
from pipecompile.errors import PipeCompileError, RankError
from pipecompile.ir.eager import Seeds
from pipecompile.ir.graph import LOSS_GRADIENT, is_eager, label
from pipecompile.ir.profile import Profile
from pipecompile.runtime.cluster import Arguments, Cluster
from pipecompile.runtime.foreign_operators import ForeignOperator
from pipecompile.runtime.rank import Rank

MAX_LOADED = 32
"""Programs per rank. The oldest makes room for a new one."""


class Runner:
    def __init__(self, weights: Weights, gradients: Gradients, cluster: Cluster) -> None:
        self._weights, self._gradients, self._cluster = weights, gradients, cluster
        self.code_folders: list[str | None] = [None]
        """Where code has been exported. After each export the ranks load it anew, under the latest paths."""
        self._loaded: dict[tuple[Executable, int], int] = {}
        self._keys, self._steps = itertools.count(), itertools.count()
        self._adopted: Executable | None = None
        self._connected: set[tuple[int, int]] = set()

    def run(self, executable: Executable, batch: Batch, scale: float = 1.0) -> Any:
        trace, training = executable.staged.trace, executable.staged.training
        batch, seeds = trace.bind(batch), self._seeds(executable.programs[0].draws)
        if training:
            scale *= self._gradients.before_step(is_scaled=trace.autocast is torch.float16)
        arguments = self._arguments(executable, batch, scale)
        try:
            replies = self._cluster.call(Rank.run, lambda rank: (*arguments(rank), seeds))
        except RankError:
            with suppress(PipeCompileError):  # after a fatal error there are no ranks left to tell
                self._cluster.call(Rank.undo, lambda rank: (training,))
            if training:
                self._gradients.forget()
            raise
        self._gradients.added_by(executable)
        self._weights.changed_on({name: ranks[0] for name, ranks in executable.ranks_using("update").items()})

        leaves, updates = merged_outputs(trace, batch, replies)
        self._weights.assign(updates)
        return trace.outputs.fill(leaves)

    def profile(self, executable: Executable, batch: Batch) -> Profile:
        arguments = self._arguments(executable, executable.staged.trace.bind(batch), 1.0)
        trainers = executable.ranks_using("grad", "accumulate")
        measured = self._cluster.call(
            Rank.profile, lambda rank: (*arguments(rank), [name for name in trainers if rank in trainers[name]])
        )
        return profile_of(executable.plan, measured)

    def _seeds(self, draws: frozenset[str]) -> Seeds:
        """A generator that the model has not been seen to use is left alone, but its seed still changes."""
        spare = hash((torch.initial_seed(), next(self._steps)))
        return Seeds(
            int(torch.randint(2**62, (), device="cpu")) if "torch" in draws else spare,
            random.getrandbits(62) if "python" in draws else spare,
            int(np.random.randint(2**31)) if "numpy" in draws else spare,
        )

    def _arguments(self, executable: Executable, batch: Batch, scale: float) -> Arguments:
        """The program's key, the inputs that a rank reads, and the sizes."""
        version = executable, len(self.code_folders)
        key = self._loaded[version] if version in self._loaded else self._load(executable)
        if (calls := executable.staged.trace.joint.eager) and executable is not self._adopted:
            stages = list(zip(executable.staged.stages, executable.plan.placement, strict=True))
            homes = {(label(node), rank) for stage, rank in stages for node in stage.nodes() if is_eager(node)}
            self._cluster.call(
                Rank.adopt_modules, lambda rank: ({name: calls[name] for name, at in homes if at == rank},)
            )
            self._adopted = executable
        readers = executable.ranks_using("input")
        sizes = {symbol.name: size for symbol, size in (*batch.sizes.items(), *batch.counts.items())}
        inputs = {**batch.tensors, LOSS_GRADIENT: torch.tensor(scale, dtype=torch.float64, device="cpu")}
        return lambda rank: (key, {name: inputs[name] for name in readers if rank in readers[name]}, sizes)

    def _load(self, executable: Executable) -> int:
        programs = [replace(program, folder=self.code_folders[-1]) for program in executable.programs]
        source = "".join((*executable.staged.code, *(program.code for program in programs)))
        self._cluster.agree(lambda: {"compiled programs": hashlib.sha256(source.encode()).hexdigest()[:12]})
        targets = {node.target: None for stage in executable.staged.stages for node in stage.nodes()}
        if foreign := [ForeignOperator.of(each) for each in targets if getattr(each, "namespace", "aten") != "aten"]:
            self._cluster.call(Rank.register, lambda rank: (foreign,))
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
