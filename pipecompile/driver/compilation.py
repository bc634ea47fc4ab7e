"""Compile a pipeline's calls. This joins the compiler, which knows no rank, to the values that the ranks hold."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from pipecompile.capture.answers import REVISION, Query
from pipecompile.capture.batch import Batch
from pipecompile.capture.leftovers import Leftovers
from pipecompile.capture.retry import capture
from pipecompile.capture.trace import Trace
from pipecompile.capture.tracer import ModelAndLoss, NoLossError
from pipecompile.compiler.compiler import Compiler
from pipecompile.compiler.executable import Executable
from pipecompile.compiler.options import Options
from pipecompile.compiler.strategy import Strategy
from pipecompile.driver import agreement
from pipecompile.driver.carried_state import CarriedState
from pipecompile.driver.input_memory import InputWrites, check_aliases
from pipecompile.driver.links import LinkMeter
from pipecompile.driver.revisions import Revisions
from pipecompile.driver.session import Session
from pipecompile.driver.watching import report_reads, unwatched
from pipecompile.errors import OnceWarner
from pipecompile.ir.ctx import Op
from pipecompile.ir.tokens import Savings
from pipecompile.launch.interrupts import uninterrupted

T = TypeVar("T")


class SessionCompiler:
    """It also keeps `session.latest`: what the latest step ran, which is what inspection shows."""

    def __init__(self, model_and_loss: ModelAndLoss, options: Options, session: Session) -> None:
        self._model_and_loss, self._session = model_and_loss, session
        self._revisions = Revisions(session.weights)
        free_gradients = partial(session.commands.flush, lambda: {"call": agreement.COMPILING})
        self.links = LinkMeter(options, session.cluster, session.commands)
        self._compiler = Compiler(model_and_loss, options, session.cluster, free_gradients, self.links.for_planning)
        self._carried = CarriedState(model_and_loss, marks_activations=options.inplace)
        self._leftovers = Leftovers()
        """What the call that was compiled last leaves in Python's state."""
        self._input_writes = InputWrites()
        self._warn_once = OnceWarner()
        self.latest_batch: Batch | None = None
        """The batch of `session.latest`, for exports that trace again."""
        self.latest_savings: Savings | None = None
        self.is_provisional = False
        """Whether generation has placed the weights by a plan that was not made for training."""

    @property
    def traces(self) -> int:
        return self._compiler.traces

    @property
    def options(self) -> Options:
        return self._compiler.options

    @property
    def model_and_loss(self) -> ModelAndLoss:
        """As they are traced at present."""
        return self._compiler.model_and_loss

    def fix_replicas(self, replicas: int) -> None:
        self._compiler.fix_replicas(replicas)

    def adopt(self, strategy: Strategy) -> None:
        self._compiler.adopt(strategy)

    def compile_example(self, example: Batch) -> None:
        """For training if the example has a loss, and otherwise for a forward pass."""
        try:
            self._compile(example, training=self._model_and_loss.loss_fn is None or example.has_target)
        except NoLossError:
            self._compile(example, training=False)

    @unwatched()
    def compile_call(self, batch: Batch, training: bool) -> Executable:
        self._forget_example(training)
        return self._following_state(batch, training, partial(self._compile_to_run, batch, training), _trace_of)

    @unwatched()
    def outline(self, batch: Batch) -> Trace:
        """For a call of a model in place: the trace of its forward pass, which shows what it will return."""
        self._compiler.prepare_to_run()
        read = partial(self.read, batch)
        return self._following_state(
            batch, False, lambda: self._compiler.trace(batch, False, read).trace, lambda it: it
        )

    @unwatched()
    def compile_request(self, batch: Batch, surroundings: AbstractContextManager[None]) -> Executable:
        """For such a call, once it is known what has to run. `surroundings` puts all back as the outline found it."""
        assert batch.request is not None
        self._forget_example(training := bool(batch.request.seeds))
        with self._carried.hidden(), surroundings:
            return self._compile_to_run(batch, training)

    def plan_provisionally(self) -> bool:
        """Before generating, so that the first step will still make its own plan. True if there is none so far."""
        session = self._session
        if not session.weights.shards and (session.latest is None or not session.latest.staged.training):
            self.is_provisional = True
        return session.latest is None

    def _forget_example(self, training: bool) -> None:
        """If it had no loss, and no rank holds a weight yet."""
        session = self._session
        ignored_backward = session.latest is not None and not session.latest.staged.training
        if training and ignored_backward and not session.weights.shards and not self.is_provisional:
            self._compiler.start_over()

    def _following_state(
        self, batch: Batch, training: bool, make: Callable[[], T], trace_of: Callable[[T], Trace]
    ) -> T:
        """Make it again for as long as what earlier calls have left in Python's state makes a difference."""
        read = partial(self.read, batch)
        with self._carried.hidden():
            while True:
                made = make()
                if (leftovers := self._carried.leftovers(trace_of(made), batch, training, read)) is not None:
                    self._leftovers = leftovers
                    return made
                self._carried.commit(read)
                self._session.begin()  # the state may include new buffers

    @contextmanager
    def side_effects(self, trace: Trace, batch: Batch) -> Iterator[None]:
        """Run the call that was compiled last in here. If it succeeds, it has the effects that eager's would have."""
        check_aliases(trace, batch, self._session.weights)
        report_reads([*trace.constants.values(), *batch.tensors.values()])  # they may be another pipeline's weights
        for message in (*trace.effects.warnings, *self._input_writes.warnings(trace, batch)):
            self._warn_once(message)
        if self._leftovers.values or trace.effects.written_inputs:
            batch = trace.bind(batch)
        values = self._input_writes.new_values(trace, batch, partial(self.read, batch))
        yield
        self._input_writes.apply(trace, batch, values)
        self._carried.keep(self._leftovers, batch.sizes)

    def capture(self, model_and_loss: ModelAndLoss, training: bool, batch: Batch) -> Trace:
        """A fresh trace, before any pass."""
        return capture(model_and_loss, batch, training, partial(self.read, batch))

    def read(self, batch: Batch, kind: Query, name: str) -> Tensor:
        """A value that the model's Python code looks at: an input, or a weight or buffer as the ranks have it."""
        if kind == REVISION:
            return torch.tensor(self._revisions.of(name), device="cpu")
        return batch.tensors[name] if kind is Op.INPUT else self._session.weights.read([name])[name]

    def _compile_to_run(self, batch: Batch, training: bool) -> Executable:
        self.links.may_start_ranks = True
        self._compiler.prepare_to_run()
        session = self._session
        if training and self.is_provisional and not (session.has_started_optimizer or session.gradients.exist):
            executable = self._replace_plan(batch)
        else:
            executable = self._compile(batch, training)
        self.links.before_running(executable.plan, executable.staged.strategy.links)
        return executable

    def _replace_plan(self, batch: Batch) -> Executable:
        """The weights move at once. Before the first step runs, gradients or an optimizer may come to their owners."""
        with self._compiler.planning_anew():
            executable = self._compile(batch, training=True)
        with uninterrupted():
            self._session.weights.move(executable)
        return executable

    def _compile(self, batch: Batch, training: bool) -> Executable:
        executable = self._compiler.executable(batch, training, partial(self.read, batch))
        if training or self._session.latest is None:
            self.latest_savings = self._compiler.savings
        if executable is not self._session.latest and (training or self._session.latest is None):
            self._session.latest, self.latest_batch = executable, batch
        self.is_provisional &= not training
        return executable


def _trace_of(executable: Executable) -> Trace:
    return executable.staged.trace
