"""Compile a pipeline's calls. This joins the compiler, which knows no rank, to the values that the ranks hold."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from pipecompile.capture.answers import REVISION, Query
from pipecompile.capture.batch import Batch
from pipecompile.capture.retry import capture
from pipecompile.capture.trace import Trace
from pipecompile.capture.tracer import ModelAndLoss, NoLossError
from pipecompile.compiler.compiler import Compiler
from pipecompile.compiler.executable import Executable
from pipecompile.compiler.options import Options
from pipecompile.driver import agreement
from pipecompile.driver.revisions import Revisions
from pipecompile.driver.session import Session
from pipecompile.ir.ctx import Op


class SessionCompiler:
    """It also keeps `session.latest`: what the latest step ran, which is what inspection shows."""

    def __init__(self, model_and_loss: ModelAndLoss, options: Options, session: Session) -> None:
        self._model_and_loss, self._session = model_and_loss, session
        self._revisions = Revisions(session.weights)
        free_gradients = partial(session.commands.flush, lambda: {"call": agreement.COMPILING})
        self._compiler = Compiler(model_and_loss, options, session.cluster, before_tracing=free_gradients)
        self.latest_batch: Batch | None = None
        """The batch of `session.latest`, for exports that trace again."""

    @property
    def traces(self) -> int:
        return self._compiler.traces

    def compile_example(self, example: Batch) -> None:
        """For training if the example has a loss, and otherwise for a forward pass."""
        try:
            self._compile(example, training=self._model_and_loss.loss_fn is None or example.has_target)
        except NoLossError:
            self._compile(example, training=False)

    def compile_call(self, batch: Batch, training: bool) -> Executable:
        latest = self._session.latest
        ignored_backward = latest is not None and not latest.staged.training
        if training and ignored_backward and not self._session.weights.shards:
            self._compiler.start_over()  # the example had no loss, and no rank holds a weight yet
        return self._compile(batch, training)

    def capture(self, model_and_loss: ModelAndLoss, training: bool, batch: Batch) -> Trace:
        """A fresh trace, before any pass."""
        return capture(model_and_loss, batch, training, partial(self.read, batch))

    def read(self, batch: Batch, kind: Query, name: str) -> Tensor:
        """A value that the model's Python code looks at: an input, or a weight or buffer as the ranks have it."""
        if kind == REVISION:
            return torch.tensor(self._revisions.of(name), device="cpu")
        return batch.tensors[name] if kind is Op.INPUT else self._session.weights.read([name])[name]

    def _compile(self, batch: Batch, training: bool) -> Executable:
        executable = self._compiler.executable(batch, training, partial(self.read, batch))
        if executable is not self._session.latest and (training or self._session.latest is None):
            self._session.latest, self.latest_batch = executable, batch
        return executable
