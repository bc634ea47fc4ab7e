"""The half of a Pipeline that compiles and shows its work. It needs no rank."""

from __future__ import annotations

from collections.abc import Mapping

from torch import Tensor

from pipecompile.capture.batch import Batch
from pipecompile.capture.tracer import NoLossError, Subject
from pipecompile.driver.compiler import Compiler
from pipecompile.driver.executable import Executable
from pipecompile.driver.options import Options
from pipecompile.driver.report import report
from pipecompile.driver.session import Session
from pipecompile.errors import PipeCompileError
from pipecompile.inspection import RankProgram, Stage
from pipecompile.ir.plan import Plan
from pipecompile.ir.profile import Profile
from pipecompile.runtime.blueprint import Blueprint
from pipecompile.runtime.cluster import Cluster


class Inspectable:
    """All that it shows is of the latest step, or of the example before any."""

    def __init__(
        self,
        subject: Subject,
        options: Options,
        cluster: Cluster,
        example: Batch | None,
        blueprints: Mapping[str, Blueprint | str],
    ) -> None:
        self._subject, self._options = subject, options
        self._compiler = Compiler(subject, options, cluster)
        self._session = Session(subject.model, cluster, blueprints)
        self._stages: tuple[Stage, ...] | None = None
        self._measured: tuple[Executable, Profile] | None = None
        """The latest result of `profile`, with what it measured."""
        if example is not None:
            try:
                self._compile(example, training=subject.loss_fn is None or example.has_target)
            except NoLossError:
                self._compile(example, training=False)

    @property
    def plan(self) -> Plan:
        """The cuts, the placement and the simulated timeline, in seconds."""
        return self._inspected().plan

    @property
    def stages(self) -> tuple[Stage, ...]:
        executable = self._inspected()
        if self._stages is None:
            self._stages = tuple(Stage(executable, stage.index) for stage in executable.staged.stages)
        return self._stages

    @property
    def ranks(self) -> tuple[RankProgram, ...]:
        return tuple(RankProgram(program.rank, program.code) for program in self._inspected().programs)

    def report(self) -> str:
        """The plan in words and tables."""
        return report(self._inspected(), type(self._subject.model).__name__)

    def _compile_for_run(self, batch: Batch, training: bool) -> Executable:
        session = self._session
        if (
            training
            and session.latest is not None
            and not session.latest.staged.training
            and not session.weights.holders
        ):
            self._compiler.start_over()  # the example had no loss, so its cuts ignored the backward pass
        return self._compile(batch, training)

    def _compile(self, batch: Batch, training: bool) -> Executable:
        def read(kind: str, name: str) -> Tensor:
            return batch.tensors[name] if kind == "input" else self._session.weights.read([name])[name]

        executable = self._compiler.executable(batch, training, read)
        if executable is not self._session.latest and (training or self._session.latest is None):
            self._session.latest, self._stages = executable, None
        return executable

    def _inspected(self) -> Executable:
        if self._session.latest is None:
            raise PipeCompileError(
                "there is nothing to inspect before the model has seen a batch. Run a step first, or compile with "
                f"one: pipecompile.compile(model, gpus={self._options.ranks}, example_inputs=batch)"
            )
        return self._session.latest
