"""Run an executable on the ranks, and put their outputs together as the model would have returned them."""

from __future__ import annotations

import itertools
import random
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from pipecompile.capture.batch import Batch
from pipecompile.capture.draws.prologue import keeping_generators
from pipecompile.capture.trace import Trace
from pipecompile.compiler.executable import Executable
from pipecompile.driver import agreement
from pipecompile.driver.connections import Connections
from pipecompile.driver.coupled import CoupledStep
from pipecompile.driver.eager_modules import EagerChecks
from pipecompile.driver.gradients import Gradients
from pipecompile.driver.indices import IndexCheck
from pipecompile.driver.outputs import merged_outputs
from pipecompile.driver.precompile import Precompiler
from pipecompile.driver.profiling import profile_of
from pipecompile.driver.weights import Weights
from pipecompile.errors import CaptureError, PipeCompileError, PipeCompileWarning, RankError
from pipecompile.ir.ctx import Op
from pipecompile.ir.eager import Seeds
from pipecompile.ir.graph import LOSS_GRADIENT
from pipecompile.ir.profile import Profile
from pipecompile.launch.cluster import Cluster
from pipecompile.runtime.context import Handed, check_shared
from pipecompile.runtime.executor import StepSizes
from pipecompile.runtime.foreign_operators import ForeignOperator
from pipecompile.runtime.rank import Rank, Share

MAX_LOADED = 32
"""Programs per rank. The oldest makes room for a new one."""


class Runner:
    def __init__(self, weights: Weights, gradients: Gradients, cluster: Cluster) -> None:
        self._weights, self._gradients, self._cluster = weights, gradients, cluster
        self.code_folders: list[str | None] = [None]
        """Where code has been exported. After each export the ranks load it anew, under the latest paths."""
        self._loaded: dict[tuple[Executable, int], int] = {}
        self._keys = itertools.count()
        self.steps = 0
        """Calls so far, which seed the generators that the model has not been seen to use."""
        self._precompiler = Precompiler(cluster)
        self._eager_checks = EagerChecks(cluster)
        self._index_checks: dict[int, IndexCheck] = {}
        self.connections = Connections(weights, gradients, cluster)

    def run(self, executable: Executable, batch: Batch, scale: float = 1.0) -> Any:
        trace, training = executable.staged.trace, executable.staged.training
        batch = self._with_draws(trace, trace.bind(batch))
        seeds = self._seeds(executable.programs[0].draws)
        if training:
            scale *= self._gradients.before_step(is_scaled=trace.autocast is torch.float16)
        share, depth = self._shares(executable, batch, scale), executable.plan.ranks
        program = self._loaded[executable, len(self.code_folders)]
        step, skipped = next(self._keys), self._skipped_shards(trace, batch)
        facts = {"model's modes or other arguments (compiled version)": program, "scale": scale}
        try:
            if self._cluster.device.type == "cuda":
                self._index_check(executable, program)(batch)
            outcomes = self._cluster.call(
                Rank.run, lambda rank: (share(rank)._replace(skipped=skipped), seeds, step), lambda: facts
            )
            if trace.joint.coupled is not None:
                outcomes = CoupledStep(self._cluster, executable, batch, _step_sizes(batch)).finish(outcomes)
            for rank, outcome in enumerate(outcomes):
                for name, results in outcome.shared.items():
                    check_shared(trace.joint.eager[name], results, outcomes[rank % depth].shared[name])
            self._eager_checks.check(executable, batch.sizes, seeds)
        except (RankError, CaptureError, PipeCompileWarning) as error:
            with suppress(PipeCompileError):  # after a fatal error there are no ranks left to tell
                self._cluster.call(Rank.undo, lambda rank: (step, training))
            if training:
                self._gradients.forget()
            if isinstance(error, RankError):
                self._eager_checks.explain(error, executable, batch.sizes, seeds)
            raise
        self._gradients.added_by(executable, skipped)
        self._weights.changed_on({name: ranks[0] for name, ranks in executable.ranks_using(Op.UPDATE).items()})

        leaves, updates = merged_outputs(trace, batch, [outcome.outputs for outcome in outcomes], depth)
        self._weights.assign(updates)
        return trace.outputs.fill(leaves)

    def profile(self, executable: Executable, batch: Batch) -> Profile:
        trace = executable.staged.trace
        with keeping_generators():
            batch = self._with_draws(trace, trace.bind(batch))
        share = self._shares(executable, batch, 1.0)
        trainers, depth = executable.ranks_using(Op.GRAD, Op.ACCUMULATE), executable.plan.ranks
        handed = None
        if executable.staged.trace.joint.coupled is not None:  # a rehearsal, which ends before any gradient is touched
            step = next(self._keys)
            outcomes = self._cluster.call(Rank.run, lambda rank: (share(rank), Seeds(), step))
            handed = CoupledStep(self._cluster, executable, batch, _step_sizes(batch)).exchange(outcomes)

        def arguments(rank: int) -> tuple[Share, list[str], Handed]:
            values = {**handed(rank, Op.GATHERED), **handed(rank, Op.SCATTERED)} if handed else {}
            return share(rank), [name for name in trainers if rank % depth in trainers[name]], values

        return profile_of(executable.plan, self._cluster.call(Rank.profile, arguments))

    def _index_check(self, executable: Executable, key: int) -> IndexCheck:
        if key not in self._index_checks:
            for dropped in self._index_checks.keys() - self._loaded.values():
                del self._index_checks[dropped]
            self._index_checks[key] = IndexCheck(executable)
        return self._index_checks[key]

    def _with_draws(self, trace: Trace, batch: Batch) -> Batch:
        """Add the drawn inputs. Under torchrun every process draws, and the first one's numbers count."""
        if trace.prologue is None:
            return batch
        own = trace.draw(batch, lambda kind, name: self._weights.read([name])[name])
        drawn = self._cluster.from_first(lambda: own)
        return batch.with_tensors(drawn, trace.prologue.shapes)

    def _skipped_shards(self, trace: Trace, batch: Batch) -> frozenset[str]:
        """Those of the weights that only the layers use which this step drops."""
        names = trace.prologue.skipped_weights(batch.tensors) if trace.prologue else []
        return frozenset(key for name in names for key in self._weights[name].keys)

    def _seeds(self, draws: frozenset[str]) -> Seeds:
        """A generator that the model has not been seen to use is left alone, but its seed still changes."""
        spare = hash((torch.initial_seed(), self.steps))
        self.steps += 1
        return Seeds(
            int(torch.randint(2**62, (), device="cpu")) if "torch" in draws else spare,
            random.getrandbits(62) if "python" in draws else spare,
            int(np.random.randint(2**31)) if "numpy" in draws else spare,
        )

    def _shares(self, executable: Executable, batch: Batch, scale: float) -> Callable[[int], Share]:
        """A rank gets the inputs that it reads, and of those only its replica's rows, unless `prepare` needs all."""
        depth = executable.plan.ranks
        version = executable, len(self.code_folders)
        key = self._loaded[version] if version in self._loaded else self._load(executable)
        self._eager_checks.adopt(executable)
        readers = executable.ranks_using(Op.INPUT)
        sizes = _step_sizes(batch)
        self._precompiler.prepare(executable, key, sizes)
        inputs = {**batch.tensors, LOSS_GRADIENT: torch.tensor(scale, dtype=torch.float64, device="cpu")}
        axes, prepared = executable.staged.trace.joint.split_inputs, executable.prepared_inputs

        def share(rank: int) -> Share:
            rows = executable.replicas.rows(rank, batch.rows, executable.plan.microbatches)
            mine = {name: inputs[name] for name in readers if rows and rank % depth in readers[name]}
            trimmed = frozenset(name for name in mine if name in axes and (name, rank % depth) not in prepared)
            if trimmed:
                own = batch.part(range(rows[0].start, rows[-1].stop)).tensors
                mine |= {name: own[name] for name in trimmed}
            return Share(key, mine, sizes, rows, trimmed, batch.ragged_counts)

        return share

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


def _step_sizes(batch: Batch) -> StepSizes:
    sizes: dict[Any, Any] = {**batch.sizes, **batch.counts}
    return {symbol.name: size for symbol, size in sizes.items()}
