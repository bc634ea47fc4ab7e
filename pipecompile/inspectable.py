"""The half of a Pipeline that shows and exports the compiler's work. It needs no rank."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from pipecompile.capture.batch import Batch
from pipecompile.capture.tracer import ModelAndLoss
from pipecompile.compiler.compiler import Compiler
from pipecompile.compiler.executable import Executable
from pipecompile.compiler.layouts import advice_for
from pipecompile.compiler.options import Options
from pipecompile.driver.compilation import SessionCompiler
from pipecompile.driver.session import Session
from pipecompile.driver.watching import unwatched
from pipecompile.errors import PipeCompileError
from pipecompile.export import sources, weight_values
from pipecompile.export.guessing.guesser import CompiledGuess, Guesser, check_count
from pipecompile.export.report.page import fragment, page
from pipecompile.export.report.summary import Summary, summarize
from pipecompile.export.report.terminal import Report
from pipecompile.export.views import RankProgram, Stage
from pipecompile.ir.perfetto import trace_json
from pipecompile.ir.plan import Plan
from pipecompile.ir.profile import Profile
from pipecompile.utils.files import PathLike, checked_path, on_first_rank, write_text


class Inspectable:
    """It shows the latest step. Before any step it shows the example, and without an example, guessed inputs."""

    def __init__(
        self,
        model_and_loss: ModelAndLoss,
        options: Options,
        session: Session,
        compiler: SessionCompiler,
        has_weight_files: bool,
    ) -> None:
        self._model_and_loss, self._options = model_and_loss, options
        self._session, self._compiler = session, compiler
        self._has_weight_files = has_weight_files
        self._guess: CompiledGuess | None = None
        self._stages: tuple[Executable, tuple[Stage, ...]] | None = None
        """The latest result of `stages`, with what it shows."""
        self._measured: tuple[Executable, Profile] | None = None
        """The latest result of `profile`, with what it measured."""
        self._advice: tuple[Executable, tuple[str, ...]] | None = None

    # Looking

    @property
    def plan(self) -> Plan:
        """The cuts, the placement and the simulated timeline, in seconds."""
        return self._inspected().plan

    @property
    def stages(self) -> tuple[Stage, ...]:
        executable = self._inspected()
        if self._stages is None or self._stages[0] is not executable:
            self._stages = executable, tuple(Stage(executable, stage.index) for stage in executable.staged.stages)
        return self._stages[1]

    @property
    def ranks(self) -> tuple[RankProgram, ...]:
        return tuple(RankProgram(program.rank, program.code) for program in self._inspected().programs)

    def report(self) -> str:
        """The plan in words and tables. A notebook shows the result as HTML, with charts."""
        summary = self._summary()
        return Report(summary, partial(fragment, summary, self.plan, self._profile()))

    def report_data(self) -> dict[str, Any]:
        """The report's facts as a dictionary that `json` can write, in seconds and bytes."""
        return self._summary().as_json()

    @unwatched()
    def guess_inputs(self, rows: int | None = None, length: int | None = None) -> None:
        """Plan for guessed inputs of this size, in place of the size that inspection would choose."""
        check_count("rows", rows)
        check_count("length", length)
        if self._session.latest is not None:
            raise PipeCompileError("this pipeline has seen a batch, so nothing is left to guess; compile a new one")
        # A compiler of its own, so that the first real batch is planned anew.
        find_links = self._compiler.links.for_planning
        compiler = Compiler(self._model_and_loss, self._options, self._session.cluster, find_links=find_links)
        guesser = Guesser(
            self._model_and_loss,
            self._options,
            lambda batch, training: compiler.executable(batch, training, partial(self._compiler.read, batch)),
            partial(self._compiler.capture, self._model_and_loss, False),
            rows,
            length,
        )
        self._guess = guesser.guess()

    # Exporting. Under torchrun every rank makes the call, and the first one writes.

    def export_code(self, folder: PathLike) -> None:
        """Write each stage's and each rank's source, and plan.json. From then on the running code bears these paths."""
        path = checked_path(folder, "folder")
        sources.export_code(path, self._inspected(), self._once)
        self._session.runner.code_folders.append(str(path.resolve()))

    @unwatched()
    def export_ir(self, folder: PathLike) -> None:
        """Trace again, and write the graphs as text: as captured, and after each pass."""
        path, executable = checked_path(folder, "folder"), self._inspected()
        dtype = executable.staged.trace.autocast
        with torch.autocast(self._model_and_loss.device.type, dtype, enabled=dtype is not None):
            batch = executable.staged.trace.as_traced(self._traced_batch())
            trace = self._compiler.capture(self._compiler.model_and_loss, executable.staged.training, batch)
        sources.export_ir(path, trace, executable, self._once)

    @unwatched()
    def export_onnx(self, folder: PathLike, *, weights: bool | None = None) -> None:
        """Write the eval-mode forward pass as stage_0.onnx, stage_1.onnx, ... and manifest.json.

        The files hold the pipeline's present weights. Without `weights` they hold the structure alone, which is the
        default for a model on the meta device that has neither run nor been given values.
        """
        from pipecompile.export.onnx.export import export
        from pipecompile.export.onnx.tracing import eval_trace

        if not isinstance(weights, bool | None):
            raise TypeError(f"weights must be True, False or None, not {weights!r}")
        path, executable = checked_path(folder, "folder"), self._inspected()
        model, batch = (
            self._model_and_loss.model,
            replace(self._traced_batch(unlabelled=True), outputs=(), request=None),
        )
        on_cpu = replace(self._model_and_loss, device=torch.device("cpu"), rewrites_attention=False, imitates_gpu=False)
        traced = partial(eval_trace, model, batch, partial(self._compiler.capture, on_cpu, False))
        if weights is None:
            weights = self._has_weight_files or weight_values.have_values(self._session, model)
        read_weights = weight_values.weight_reader(self._session, model) if weights else None
        export(path, executable, self._summary(), traced, read_weights, self._once)

    def export_report(self, path: PathLike) -> None:
        """Write the report, its charts and the code as one HTML file that needs no network."""
        file, executable, summary = checked_path(path, "file"), self._inspected(), self._summary()
        self._once(lambda: write_text(file, page(summary, self.plan, self._profile(), sources.by_file(executable))))

    def export_trace(self, path: PathLike) -> None:
        """Write the predicted timeline, and the measured one if `profile` has run, as JSON that Perfetto opens."""
        file, timelines = checked_path(path, "file"), {"predicted": self.plan.timeline}
        if (profile := self._profile()) is not None:
            timelines["measured"] = profile.timeline
        self._once(lambda: write_text(file, trace_json(timelines)))

    def _once(self, action: Callable[[], Any]) -> Any:
        if weight_values.is_open(self._session):
            return self._session.cluster.from_first(action)
        return on_first_rank(action)

    # What is shown

    def _inspected(self) -> Executable:
        if self._session.latest is not None:
            self._guess = None
            return self._session.latest
        if self._guess is None:
            self.guess_inputs()
        assert self._guess is not None
        return self._guess.executable

    def _traced_batch(self, unlabelled: bool = False) -> Batch:
        """The batch that is shown, with its rows on the axes that compiling chose. Guessed labels may be left out."""
        trace = self._inspected().staged.trace
        batch = self._compiler.latest_batch
        if self._guess is not None:
            batch = self._guess.unlabelled if unlabelled else self._guess.batch
        assert batch is not None
        if trace.ragged is not None and trace.ragged.lengths:
            return batch.with_axes(trace.axes)
        return batch.read_as({name: trace.shapes[name] for name in batch.tensors}) or batch

    def _profile(self) -> Profile | None:
        """The latest profile, if it followed the plan that is shown."""
        return self._measured[1] if self._measured and self._measured[0].plan == self.plan else None

    def _summary(self) -> Summary:
        executable, name = self._inspected(), type(self._model_and_loss.model).__name__
        guess = self._guess.description if self._guess else None
        if self._advice is None or self._advice[0] is not executable:
            self._advice = executable, advice_for(executable, self._options, self._session.cluster.device)
        return summarize(executable, name, guess, self._profile(), self._compiler.latest_savings, self._advice[1])
