"""Take the ranks through one run of an executable, and keep the driver's records true whether it ends or fails."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from pipecompile.capture.batch import Batch
from pipecompile.compiler.executable import Executable
from pipecompile.driver import agreement
from pipecompile.driver.commands import CommandQueue
from pipecompile.driver.coupled import CoupledStep
from pipecompile.driver.eager_modules import EagerChecks
from pipecompile.driver.gradients import Gradients
from pipecompile.driver.outputs import joined_outputs, merged_outputs
from pipecompile.driver.shares import gradient_shares, share_of
from pipecompile.driver.weights import Weights
from pipecompile.errors import CaptureError, PipeCompileError, PipeCompileWarning, RankError, add_to_message
from pipecompile.ir.ctx import Op
from pipecompile.ir.eager import Seeds
from pipecompile.ir.graph import LOSS_GRADIENT, OUTPUT_GRADIENT
from pipecompile.ir.sizes import concrete, for_whole_batch
from pipecompile.launch.interrupts import StepAbandoned, uninterrupted
from pipecompile.runtime.context import check_shared
from pipecompile.runtime.rank import KeptInput, Rank, Retained, StepOutputs
from pipecompile.runtime.reduction import GroupTransfer

Values = dict[int, Any]
"""By the output's index."""
_GRADIENTS_LOST = "The gradients of earlier batches were cleared with this step's, so run those batches again."


@dataclass(eq=False)
class Step:
    """`run` does all of it. An executable that awaits its outputs' gradients has `forward` and `backward` instead."""

    executable: Executable
    batch: Batch
    """Bound to the trace, and with its drawn inputs."""
    seeds: Seeds
    number: int
    program: int
    """The key under which the ranks have loaded the executable."""
    retained: Retained
    commands: CommandQueue
    weights: Weights
    gradients: Gradients
    eager_checks: EagerChecks
    scales_loss: bool = False
    kept_inputs: Mapping[int, Mapping[str, KeptInput]] = field(default_factory=dict)
    """By rank, the inputs that it has already. They are not among the batch's tensors."""

    def __post_init__(self) -> None:
        self._trace, self._depth = self.executable.staged.trace, self.executable.plan.ranks
        self._coupled = self._trace.joint.coupled and CoupledStep(
            self.commands, self.executable, self.batch, self.number
        )

    @uninterrupted()
    def run(
        self, seeds: Mapping[int, Tensor] | float, kept: Collection[int] = (), frozen: Collection[str] = ()
    ) -> Values:
        """`seeds` are the outputs' gradients, or the loss's scale.

        The outputs in `kept` stay on the ranks, and the weights in `frozen` get no gradient.
        """
        training = self.executable.staged.training
        factor = self.gradients.before_step(self.scales_loss) if training else 1.0
        skipped = self._skipped(frozen)
        reduction = self.gradients.reduction_in(self.executable, skipped)
        with self._undone_on_failure(touches_gradients=training):
            outcomes = self._start(self._seed_inputs(seeds, factor), kept, skipped, {} if self._coupled else reduction)
            if self._coupled:
                outcomes = self._coupled.scatter(self._coupled.gather(outcomes), reduction)
            self._check_shared(outcomes)
            unused = self.eager_checks.check(self.executable, self.batch.sizes, self.seeds)
        self.gradients.added_by(self.executable, skipped | unused, is_reduced=bool(reduction))
        return self._unscaled(self._results(outcomes), factor)

    @uninterrupted()
    def forward(self, kept: Collection[int] = (), goes_on: bool = True) -> Values:
        """Run until the outputs are known. Unless it `goes_on` at once, this is when eager modules are checked."""
        with self._undone_on_failure(touches_gradients=False):
            outcomes = self._start(self._unknown_gradients(), kept, frozenset(), {})
            if self._coupled:
                self._coupled.gather(outcomes)
            outcomes = self.commands.call(Rank.deliver, lambda rank: (self.number,))
            self._check_shared(outcomes)
            if not goes_on:
                self.eager_checks.check(self.executable, self.batch.sizes, self.seeds)
        return self._results(outcomes)

    @uninterrupted()
    def backward(self, seeds: Mapping[int, Tensor], frozen: Collection[str] = ()) -> Values:
        """Finish what `forward` began. Returns the inputs' gradients among the values."""
        factor, skipped = self.gradients.before_step(self.scales_loss), self._skipped(frozen)
        inputs, reduction = self._seed_inputs(seeds, factor), self.gradients.reduction_in(self.executable, skipped)

        def arguments(rank: int) -> tuple[Any, ...]:
            own = None if self._coupled else reduction.get(rank % self._depth)
            return self.number, {}, gradient_shares(self.executable, self.batch, inputs, rank), skipped, own

        with self._undone_on_failure(touches_gradients=True):
            outcomes = self.commands.call(Rank.resume, arguments, lambda: agreement.of_reduction(reduction))
            if self._coupled:
                outcomes = self._coupled.scatter(outcomes, reduction)
            unused = self.eager_checks.check(self.executable, self.batch.sizes, self.seeds)
        self.gradients.added_by(self.executable, skipped | unused, is_reduced=bool(reduction))
        self._spread_buffers()
        return self._unscaled(self._joined([outcome.outputs for outcome in outcomes]), factor)

    def fetch(self, index: int) -> Tensor:
        """An output that has been kept. Under torchrun one process may ask alone."""
        ranks = range(self._depth * self.executable.replicas.working)
        replies = self.commands.read(Rank.kept_output, dict.fromkeys(ranks, (self.number, index)))
        return self._joined([replies[rank] for rank in ranks])[index]

    def _start(
        self,
        seeds: Mapping[str, Tensor],
        kept: Collection[int],
        skipped: frozenset[str],
        reduction: Mapping[int, GroupTransfer],
    ) -> list[StepOutputs]:
        def arguments(rank: int) -> tuple[Any, ...]:
            share = share_of(self.executable, self.program, self.batch, seeds, rank)
            share = share._replace(skipped=skipped, kept=frozenset(kept), retained=self.retained)
            kept_inputs, own = self.kept_inputs.get(rank, {}), reduction.get(rank % self._depth)
            return share._replace(kept_inputs=kept_inputs, reduction=own), self.seeds, self.number

        scale = seeds.get(LOSS_GRADIENT)
        facts = {
            "model's modes or other arguments (compiled version)": self.program,
            "scale": None if scale is None else scale.item(),
        }
        return self.commands.call(Rank.run, arguments, lambda: facts | agreement.of_reduction(reduction))

    def _seed_inputs(self, seeds: Mapping[int, Tensor] | float, factor: float) -> dict[str, Tensor]:
        if not isinstance(seeds, Mapping):
            return {LOSS_GRADIENT: torch.tensor(seeds * factor, dtype=torch.float64, device="cpu")}
        return {f"{OUTPUT_GRADIENT}{index}": seed if factor == 1 else seed * factor for index, seed in seeds.items()}

    def _unknown_gradients(self) -> dict[str, Tensor]:
        """Zeros, for those that are read on the whole batch. That work runs once before they are known."""
        early = {name for name, _ in self.executable.prepared_inputs}
        found = {}
        for index in self._trace.joint.differentiated:
            if (name := f"{OUTPUT_GRADIENT}{index}") in early:
                shape, dtype, *_ = self._trace.output_types[index]
                sizes = [concrete(for_whole_batch(size), self.batch.sizes) for size in shape]
                found[name] = torch.zeros(sizes, dtype=dtype, device="cpu")
        return found

    def _skipped(self, frozen: Collection[str]) -> frozenset[str]:
        """The shards of those weights, and of the ones that only layers use which this step drops."""
        prologue = self._trace.prologue
        names = [*frozen, *(prologue.skipped_weights(self.batch.tensors) if prologue else ())]
        return frozenset(key for name in names for key in self.weights[name].keys)

    def _check_shared(self, outcomes: Sequence[StepOutputs]) -> None:
        for rank, outcome in enumerate(outcomes):
            for name, results in outcome.shared.items():
                check_shared(self._trace.joint.eager[name], results, outcomes[rank % self._depth].shared[name])

    def _results(self, outcomes: Sequence[StepOutputs]) -> Values:
        self._spread_buffers()
        values, updates = merged_outputs(self._trace, self.batch, [each.outputs for each in outcomes], self._depth)
        self.weights.assign(updates)
        return values

    def _joined(self, replies: Sequence[Mapping[Any, list[Tensor]]]) -> Values:
        return joined_outputs(replies, self._trace.joint.merges, self.batch, self._depth)

    def _spread_buffers(self) -> None:
        self.weights.changed_on({name: ranks[0] for name, ranks in self.executable.ranks_using(Op.UPDATE).items()})

    def _unscaled(self, values: Values, factor: float) -> Values:
        gradients = self._trace.joint.input_gradients.values() if factor != 1 else ()
        return values | {index: values[index] / factor for index in gradients}

    @contextmanager
    def _undone_on_failure(self, touches_gradients: bool) -> Iterator[None]:
        try:
            yield
        except (RankError, CaptureError, PipeCompileWarning) as error:
            with suppress(PipeCompileError):  # after a fatal error there are no ranks left to tell
                self.commands.call(Rank.undo, lambda rank: (self.number, touches_gradients))
            if touches_gradients:
                if self.gradients.exist:
                    add_to_message(error, _GRADIENTS_LOST)
                    if isinstance(error, StepAbandoned):  # the KeyboardInterrupt takes over only its notes
                        error.add_note(_GRADIENTS_LOST)
                self.gradients.forget()
            if isinstance(error, RankError) and not isinstance(error, StepAbandoned):
                self.eager_checks.explain(error, self.executable, self.batch.sizes, self.seeds)
            raise
