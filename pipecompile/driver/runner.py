"""Load executables on the ranks, draw each call's random numbers, and make its `Step`."""

from __future__ import annotations

import itertools
import random
import weakref
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pipecompile.capture.answers import Query
from pipecompile.capture.batch import Batch
from pipecompile.capture.draws.prologue import keeping_generators
from pipecompile.capture.trace import Trace
from pipecompile.compiler.executable import Executable
from pipecompile.driver import agreement
from pipecompile.driver.commands import CommandQueue
from pipecompile.driver.connections import Connections
from pipecompile.driver.coupled import CoupledStep
from pipecompile.driver.eager_modules import EagerChecks
from pipecompile.driver.gradients import Gradients
from pipecompile.driver.indices import IndexCheck
from pipecompile.driver.precompile import Precompiler
from pipecompile.driver.profiling import profile_of
from pipecompile.driver.shares import share_of
from pipecompile.driver.step import Step
from pipecompile.driver.weights import Weights
from pipecompile.errors import RankError
from pipecompile.ir.ctx import Op
from pipecompile.ir.eager import Seeds
from pipecompile.ir.graph import LOSS_GRADIENT
from pipecompile.ir.profile import Profile
from pipecompile.launch.interrupts import uninterrupted
from pipecompile.runtime.context import Handed
from pipecompile.runtime.foreign_operators import ForeignOperator
from pipecompile.runtime.rank import Rank, Retained, Share

MAX_LOADED = 32
"""Programs per rank. The oldest makes room for a new one."""


class Drawn(NamedTuple):
    """A call's random numbers. With the same ones it can be run again."""

    seeds: Seeds
    inputs: Mapping[str, Tensor]


class Runner:
    def __init__(self, weights: Weights, gradients: Gradients, cluster: CommandQueue) -> None:
        self._weights, self._gradients, self._cluster = weights, gradients, cluster
        self.code_folders: list[str | None] = [None]
        """Where code has been exported. After each export the ranks load it anew, under the latest paths."""
        self._loaded: dict[tuple[Executable, int], int] = {}
        self._keys = itertools.count()
        self.steps = 0
        """Calls so far, which seed the generators that the model has not been seen to use."""
        self.retained = Retained()
        """What the next step leaves on the ranks of earlier ones."""
        self.holding: weakref.WeakSet[Step] = weakref.WeakSet()
        """Further steps whose kept outputs stay, for as long as they live."""
        self._precompiler = Precompiler(cluster)
        self._eager_checks = EagerChecks(cluster)
        self._index_checks: dict[int, IndexCheck] = {}
        self.connections = Connections(weights, gradients, cluster)

    def run(self, executable: Executable, batch: Batch, scale: float = 1.0) -> Any:
        """A whole step, or a forward pass. Returns what was traced."""
        trace = executable.staged.trace
        step = self.step(executable, batch, self.draw(trace, batch), scales_loss=trace.autocast is torch.float16)
        values = step.run(scale)
        return trace.outputs.fill([values[index] for index in range(len(values))])

    def draw(self, trace: Trace, batch: Batch) -> Drawn:
        """Advance the generators as a call of the model does. Under torchrun the first process's inputs count."""
        inputs = self._drawn_inputs(trace, batch)
        return Drawn(self._seeds(trace.generators), inputs)

    def step(self, executable: Executable, batch: Batch, drawn: Drawn, scales_loss: bool = False) -> Step:
        """Make the ranks ready for one."""
        padded, batch = executable.staged.padded_trace.bind(batch), self._bound(executable, batch, drawn.inputs)
        program = self._prepare(executable, batch)
        self._check_indices(executable, program, padded, batch)
        return Step(
            executable,
            batch,
            drawn.seeds,
            next(self._keys),
            program,
            self._all_retained(),
            self._cluster,
            self._weights,
            self._gradients,
            self._eager_checks,
            scales_loss,
        )

    @uninterrupted()
    def profile(self, executable: Executable, batch: Batch) -> Profile:
        trace = executable.staged.trace
        with keeping_generators():
            batch = self._bound(executable, batch, self._drawn_inputs(trace, batch))
        scale = {LOSS_GRADIENT: torch.ones((), dtype=torch.float64, device="cpu")}
        share = partial(share_of, executable, self._prepare(executable, batch), batch, scale)
        trainers, depth = executable.ranks_using(Op.GRAD, Op.ACCUMULATE), executable.plan.ranks
        handed = None
        if trace.joint.coupled is not None:  # a rehearsal, which ends before any gradient is touched
            step = next(self._keys)
            outcomes = self._cluster.call(
                Rank.run, lambda rank: (share(rank)._replace(retained=self._all_retained()), Seeds(), step)
            )
            handed = CoupledStep(self._cluster, executable, batch, step).rehearse(outcomes)

        def arguments(rank: int) -> tuple[Share, list[str], Handed]:
            trained = [name for name in trainers if rank % depth in trainers[name]]
            return share(rank)._replace(retained=self._all_retained()), trained, handed(rank) if handed else {}

        return profile_of(executable.plan, self._cluster.call(Rank.profile, arguments))

    def _all_retained(self) -> Retained:
        return self.retained._replace(outputs=self.retained.outputs.union(step.number for step in self.holding))

    def _check_indices(self, executable: Executable, key: int, padded: Batch, batch: Batch) -> None:
        """A bad index ends a GPU's process. Anywhere it would cost the gradients that have been added up."""
        staged = executable.staged
        is_costly = self._cluster.device.type == "cuda" or (staged.training and self._gradients.exist)
        if staged.tokens is None:
            if is_costly:
                self._index_check(executable, key)(batch)
            return
        try:
            self._index_check(executable, key)(padded)
        except RankError:
            if is_costly or IndexCheck(executable, staged.trace).passes(batch):  # no rank meets one in the padding
                raise

    def _index_check(self, executable: Executable, key: int) -> IndexCheck:
        if key not in self._index_checks:
            for dropped in self._index_checks.keys() - self._loaded.values():
                del self._index_checks[dropped]
            self._index_checks[key] = IndexCheck(executable, executable.staged.padded_trace)
        return self._index_checks[key]

    def _read(self, kind: Query, name: str) -> Tensor:
        return self._weights.read([name])[name]

    def _bound(self, executable: Executable, batch: Batch, drawn: Mapping[str, Tensor]) -> Batch:
        bound, prologue = executable.bind(batch, self._read), executable.staged.trace.prologue
        return bound if prologue is None else bound.with_tensors(drawn, prologue.shapes)

    def _drawn_inputs(self, trace: Trace, batch: Batch) -> Mapping[str, Tensor]:
        if trace.prologue is None:
            return {}
        own = trace.draw(trace.bind(batch), self._read)
        return self._cluster.from_first(lambda: own)

    def _seeds(self, draws: frozenset[str]) -> Seeds:
        """A generator that the model has not been seen to use is left alone, but its seed still changes."""
        spare = hash((torch.initial_seed(), self.steps))
        self.steps += 1
        return Seeds(
            int(torch.randint(2**62, (), device="cpu")) if "torch" in draws else spare,
            random.getrandbits(62) if "python" in draws else spare,
            int(np.random.randint(2**31)) if "numpy" in draws else spare,
        )

    def _prepare(self, executable: Executable, batch: Batch) -> int:
        """Give the ranks the code and the weights. Returns the key of their programs."""
        version = executable, len(self.code_folders)
        key = self._loaded[version] if version in self._loaded else self._load(executable)
        self._eager_checks.adopt(executable)
        self._precompiler.prepare(executable, key, batch)
        return key

    @uninterrupted()
    def _load(self, executable: Executable) -> int:
        programs = [replace(program, folder=self.code_folders[-1]) for program in executable.programs]
        self._cluster.agree(lambda: agreement.of_code(executable))
        targets = {node.target: None for stage in executable.staged.stages for node in stage.nodes()}
        foreign = [ForeignOperator.of(target) for target in targets if getattr(target, "namespace", "aten") != "aten"]
        if foreign:
            self._cluster.call(Rank.register, lambda rank: (foreign,))
        self._weights.place(executable)

        readers, all_constants = executable.ranks_using(Op.CONSTANT), executable.staged.trace.constants
        constants = self._cluster.from_first(lambda: {name: all_constants[name] for name in readers})
        drop = []
        while len(self._loaded) >= MAX_LOADED:
            oldest = next(iter(self._loaded))
            drop.append(self._loaded.pop(oldest))
        key, depth = next(self._keys), executable.plan.ranks
        self._cluster.call(
            Rank.load,
            lambda rank: (
                key,
                programs[rank % depth],
                {name: constants[name] for name in readers if rank % depth in readers[name]},
                drop,
            ),
        )
        self.connections.open_for([executable, *(loaded for loaded, _ in self._loaded)])
        self._loaded[executable, len(self.code_folders)] = key
        return key
