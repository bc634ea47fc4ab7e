"""Capture a model: trace it, and when that fails, find a way around the failure and trace it again.

the model fails with symbolic sizes           fewer sizes stay symbolic
it branches on a value, and one side raises   the branch becomes an assertion
anything else that a graph cannot hold        the innermost module runs eagerly, or else the one around it
"""

from __future__ import annotations

import traceback
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from itertools import chain

import sympy
import torch

from pipecompile.capture import checks
from pipecompile.capture.argument_changes import about_writes
from pipecompile.capture.batch import Batch
from pipecompile.capture.bytecode import line_testing_identity
from pipecompile.capture.caught import CaughtErrors
from pipecompile.capture.conditions import Condition, Reader
from pipecompile.capture.leftovers import Leftover, Leftovers, detach_from_arrays, leftovers_in
from pipecompile.capture.lookups import watch_constants, watch_lookups
from pipecompile.capture.origins import model_line, was_raised_under
from pipecompile.capture.places import Place
from pipecompile.capture.python_state import Snapshot, global_random_state
from pipecompile.capture.request import OutputType
from pipecompile.capture.retry_state import (
    Assertion,
    BranchSurvived,
    CannotRunEagerlyError,
    DrawAnotherWay,
    ForcedBranch,
    ProbeError,
    RetryState,
    Site,
    UntraceableError,
)
from pipecompile.capture.side_effects import SideEffects, unfollowed
from pipecompile.capture.trace import Trace
from pipecompile.capture.tracer import ModelAndLoss, Tracer, UnknownFieldError
from pipecompile.capture.values import KEEP_SHAPES_FIXED
from pipecompile.compat import surroundings, tracing
from pipecompile.compat.failures import names_a_size, speaks_of_internals
from pipecompile.compat.logs import quiet_logs
from pipecompile.errors import CaptureError
from pipecompile.ir.chunks import Line, LoopMode
from pipecompile.ir.ctx import Op
from pipecompile.ir.graph import OUTPUT_GRADIENT, Joint, Origin, Phase, body, ctx_key, ctx_op, info, is_eager
from pipecompile.ir.operators import remove_dead_nodes
from pipecompile.ir.sizes import ROWS, for_whole_batch, has_rows, lengths, row_symbols

_FAILURES = (CaptureError, CannotRunEagerlyError, ProbeError)
_NO_VARIABLE_ROWS = "the model cannot be traced with a variable number of rows"


class RunFailedError(UntraceableError):
    """The model's code raised. It may still run with fewer symbolic sizes, or on real tensors."""

    def __init__(
        self,
        error: Exception,
        modules: tuple[str, ...],
        on: str = "",
        operation: str | None = None,
        differentiated: Origin | None = None,
    ) -> None:
        """`operation` is given if only tracing raises this error. It is the function's name, if that is known.

        `differentiated` is the line whose backward pass was running, for an error that passes no line of the model's.
        """
        raised_at = _place_of(error)
        place = f"the gradient of {differentiated}" if differentiated and not raised_at.file else raised_at
        self.is_eagers = operation is None and not speaks_of_internals(error)
        """Whether the model may well fail so without pipecompile."""
        first_line = str(error).strip().partition("\n")[0].rstrip(".")
        if self.is_eagers:
            self.summary = f"{type(error).__name__} at {place}: {first_line}"
            cause = f"the model failed{on} with {self.summary}"
            way_out = "Check that it runs on this batch without pipecompile. If it does, rewrite that line"
        else:
            what = f"{operation}()" if operation else "the code"
            need = "it needs a size as a plain number" if names_a_size(error) else "it needs real tensors"
            why = need if speaks_of_internals(error) else f"{type(error).__name__}, {first_line}"
            self.summary = cause = f"{what} at {place} cannot be traced: {why}"
            way_out = "Rewrite that line"
        super().__init__(cause, f"{way_out} with other PyTorch operators", modules)


def capture(
    model_and_loss: ModelAndLoss,
    batch: Batch,
    training: bool,
    read: Reader,
    eager: Iterable[Origin] = (),
    loops: Mapping[Line, LoopMode] | None = None,
) -> Trace:
    """Trace as much of the model as can be, with as many symbolic sizes as it can take. It is left as it was.

    The modules in which the places in `eager` lie run eagerly in any case. `loops` is as in `RetryState`.
    """
    checks.check_tensors(model_and_loss.model, batch, training)
    retry = RetryState(keeps_rows=loops is not None, loops=loops)
    return _Capture(model_and_loss, batch, training, read, retry).run(eager)


def trace_plainly(
    model_and_loss: ModelAndLoss, batch: Batch, training: bool, read: Reader, may_retry: bool
) -> Trace | None:
    """As `capture`, for a batch whose axes are a guess that is probably wrong. None if it fails.

    Unless it `may_retry`, there is one trace, with all sizes symbolic.
    """
    with suppress(CaptureError):
        if may_retry:
            return capture(model_and_loss, batch, training, read)
        return _Capture(model_and_loss, batch, training, read).trace(batch.symbols)
    return None


def _final(error: UntraceableError) -> CaptureError:
    """The error for the user. Code outside any submodule has one more way out."""
    if error.modules or (isinstance(error, RunFailedError) and error.is_eagers):
        return error
    return CaptureError(
        f"{error.cause}. {error.way_out}; or move that code into a small submodule, which can run eagerly."
    )


@dataclass
class _Capture:
    """The traces of one capture, and the retry state that they share."""

    model_and_loss: ModelAndLoss
    batch: Batch
    training: bool
    read: Reader
    retry: RetryState = field(default_factory=RetryState)
    _symbols: Collection[sympy.Symbol] = ()
    """Those that stayed symbolic in the latest trace."""
    _why_rows_are_fixed: str = _NO_VARIABLE_ROWS

    def run(self, eager: Iterable[Origin]) -> Trace:
        """Each failure adds an assertion or an eager module to the retry state, or else is final."""
        for place in eager:
            self._run_eagerly(place.module, UntraceableError(f"its code fixes the number of rows, at {place}", "", ()))
        while True:
            try:
                return self._trace_with_most_symbols()
            except UntraceableError as error:
                if error.site is not None and (assertion := self._assertion_at(error.site)):
                    self.retry.assertions[error.site] = assertion
                elif error.modules and self._might_run_eagerly(error):
                    self._run_eagerly(error.modules[-1], error)
                else:
                    raise _final(error) from error.__cause__
            except CannotRunEagerlyError as reason:
                *outer, name = reason.modules
                first = self.retry.eager[name]
                if not outer or outer[-1] in self.retry.eager:
                    message = f"{first.cause}. {name} cannot run eagerly, as {reason}. {first.way_out}."
                    raise CaptureError(message) from None
                if name in first.modules[-1:]:
                    cause = f"{first.cause}, and {name} cannot run eagerly by itself, as {reason}"
                    first = UntraceableError(cause, first.way_out, ())
                self._run_eagerly(outer[-1], first)
            except ProbeError as failure:
                assert isinstance(failure.__cause__, Exception)
                raise RunFailedError(failure.__cause__, (), " on a few rows of the batch") from failure.__cause__

    def _trace_with_most_symbols(self) -> Trace:
        """Keep all sizes symbolic; if the model fails so, only the rows; and at last none."""
        symbols = self.batch.symbols
        *choices, last = dict.fromkeys(
            (symbols, symbols.difference(lengths(self.batch.sizes)), frozenset[sympy.Symbol]())
        )
        for choice in choices:
            try:
                trace = self.trace(choice)
            except RunFailedError as error:
                self._why_rows_are_fixed = f"{_NO_VARIABLE_ROWS} ({error.summary})"
                continue
            calls_len = any("len" in code.co_names for code in trace.row_readers)
            if (trace.joint.unsplittable or calls_len) and not self.retry.keeps_rows:
                with suppress(*_FAILURES):
                    return replace(self, retry=replace(self.retry, keeps_rows=True)).trace(choice)
            return trace
        return self.trace(last)

    def _might_run_eagerly(self, error: UntraceableError) -> bool:
        """Whether running the innermost module eagerly could avoid this error."""
        name = error.modules[-1]
        if name in self.retry.eager:
            return False
        # PyTorch's own simple layers fail on fake tensors only if they would on real ones.
        module = self.model_and_loss.model.get_submodule(name)
        is_simple = _is_pytorchs(module) and not isinstance(module, torch.nn.RNNBase)
        return not (is_simple and isinstance(error, RunFailedError))

    def _run_eagerly(self, name: str, cause: UntraceableError) -> None:
        """Mark a module to run eagerly, and the others of its class, which would fail too, one trace after another."""
        model = self.model_and_loss.model
        module = model.get_submodule(name)
        self.retry.eager[name] = cause
        if not _is_pytorchs(module):
            for other_name, other in model.named_modules():
                if other_name and type(other) is type(module):
                    self.retry.eager[other_name] = cause

    def _assertion_at(self, site: Site) -> Assertion | None:
        """Force each side of a branch. If one makes the same function raise at once, the other can be asserted."""
        for value in (True, False):
            forcing = replace(self, retry=replace(self.retry, forced_branch=ForcedBranch(site, value)))
            try:
                forcing.trace(self._symbols)
            except RunFailedError as failure:
                error = failure.__cause__
                if error is not None and was_raised_under(error, site):
                    return Assertion(not value, f"{type(error).__name__} at {_place_of(error)}: {error}".rstrip(": "))
            except (BranchSurvived, *_FAILURES):
                pass
        return None

    def trace(self, symbols: Collection[sympy.Symbol]) -> Trace:
        """Trace with these symbols, and again for each random draw that has to be made in another way."""
        while True:
            with suppress(DrawAnotherWay):
                return self._trace_once(symbols)

    def _trace_once(self, symbols: Collection[sympy.Symbol]) -> Trace:
        """Also undo what the model did to Python's state."""
        model_and_loss, self._symbols = self.model_and_loss, symbols
        roots = {
            "model": model_and_loss.model,
            "loss_fn": model_and_loss.loss_fn,
            "batch": self.batch.structure.references,
            "global hooks": surroundings.global_module_hooks(),
        }
        snapshot, generators = Snapshot(roots), Snapshot(global_random_state())
        tracer = Tracer(model_and_loss, self.batch, self.training, symbols, self.read, snapshot, self.retry)

        def snapshot_now() -> Snapshot:
            now = Snapshot(roots | global_random_state())
            for function in tracer.observer.functions:
                if function.package != "torch":
                    now.extend(*function)
            return now

        def leftovers_now() -> dict[Place, Leftover]:
            return leftovers_in(snapshot.changed_places(), tracer.recorder, model_and_loss.model, tracer.codes)

        leftovers = Leftovers()
        try:
            with _explained(tracer), quiet_logs():
                forward = tracer.trace()
                if path := snapshot.change() or generators.change():
                    leftovers = checks.check_repeatable(tracer, forward, path, snapshot_now, leftovers_now)
                    detach_from_arrays(tracer.recorder.constants, leftovers, snapshot)
        except BaseException as error:
            for raised in filter(None, (error, error.__cause__, error.__context__)):
                traceback.clear_frames(raised.__traceback__)  # until then torch 2.11's checkpoint keeps its hooks on
            raise
        finally:
            snapshot.restore()
            generators.restore()
        self._check_caught(tracer.caught, symbols)
        return self._finished(tracer, snapshot, leftovers)

    def _check_caught(self, caught: CaughtErrors, symbols: Collection[sympy.Symbol]) -> None:
        """An exception about numbers is the model's to handle if a trace with plain sizes raises it too."""
        retry = self.retry
        if not symbols:
            retry.raised_with_plain_sizes.update(caught.by_line)
        for line, (error, modules) in caught.by_line.items():
            if not speaks_of_internals(error) and line not in retry.raised_with_plain_sizes:
                with suppress(BranchSurvived, *_FAILURES):
                    replace(self).trace(())
            if speaks_of_internals(error) or line not in retry.raised_with_plain_sizes:
                raise RunFailedError(error, modules, operation="") from error

    def _finished(self, tracer: Tracer, snapshot: Snapshot, leftovers: Leftovers) -> Trace:
        recorder, values, shapes, batch = tracer.recorder, tracer.values, tracer.shapes, self.batch
        recorder.update_types()
        remove_dead_nodes(recorder.graph)
        nodes = body(recorder.graph)
        checks.check_shared_memory(self.model_and_loss.model, recorder.constants, nodes)
        watch_lookups(snapshot, tracer.observer, self.model_and_loss.model)
        watch_constants(snapshot, recorder.constants.values())

        unsplittable = self._why_unsplittable(tracer)
        eager = {ctx_key(node): tracer.eager.calls[ctx_key(node)] for node in nodes if is_eager(node)}
        sizes, axes = values.batch.planning_sizes, values.batch.split_axes
        joint = Joint(recorder.graph, sizes, axes, unsplittable, tracer.call_shapes(), eager=eager)
        joint = replace(joint, imitates_gpu=self.model_and_loss.imitates_gpu)
        output_types = tracer.output_types()
        if (request := batch.request) is not None:
            joint = replace(
                joint,
                split_inputs=axes | _gradient_axes(request.seeds, output_types, values.batch),
                differentiated=frozenset(request.seeds),
                input_gradients=tracer.input_gradients,
                awaits_gradients=request.awaits_gradients,
            )
        never_symbolic = [symbol for symbol in batch.sizes if symbol in {ROWS, *batch.symbols} - {*self._symbols}]
        fixed = [sympy.Eq(symbol, batch.sizes[symbol]) for symbol in never_symbolic]
        output_sizes = {index: for_whole_batch(shapes.expression(size)) for index, size in tracer.output_sizes.items()}
        device = self.model_and_loss.device.type
        assert tracer.outputs is not None
        return Trace(
            joint=replace(joint, chunkings=tracer.loops.chunkings),
            shapes=batch.shapes,
            outputs=tracer.outputs,
            output_sizes=output_sizes,
            output_types=output_types,
            cache_outputs=tracer.cache_outputs,
            unchanged_outputs=tracer.unchanged_outputs,
            constants=recorder.constants,
            constant_versions=tuple(map(tracing.version, recorder.constants.values())),
            guards=tuple(dict.fromkeys((*fixed, *shapes.guards(), *tracer.draws.guards()))),
            conditions=tuple(values.conditions),
            masks=values.masks,
            host_calls=values.host_calls,
            ragged=batch.ragged,
            selects_too_few=values.selects_too_few,
            snapshot=snapshot,
            effects=self._side_effects(tracer, snapshot, leftovers),
            prologue=tracer.draws.prologue(),
            rows_fixed_at=recorder.fixed_at,
            row_readers=frozenset(recorder.row_readers),
            autocast=torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None,
        )

    def _side_effects(self, tracer: Tracer, snapshot: Snapshot, leftovers: Leftovers) -> SideEffects:
        nodes = body(tracer.recorder.graph)
        graphs = [condition.graph for condition in tracer.values.conditions if isinstance(condition, Condition)]
        sources = [node for node in (*nodes, *chain(*map(body, graphs))) if ctx_op(node) is Op.INPUT]
        eager = {
            call.module: self.model_and_loss.model.get_submodule(call.module) for call in tracer.eager.calls.values()
        }
        users = (function.code for function in tracer.observer.functions if function.is_users)
        warnings = unfollowed(snapshot, tracer.observer, eager, tracer.gradient_reader)
        return SideEffects(
            leftovers=leftovers,
            written_inputs=tracer.written_inputs,
            read_inputs=frozenset(map(ctx_key, sources)).intersection(self.batch.tensors),
            updated_buffers=checks.updated_buffers(nodes),
            updated_in_backward=checks.updated_buffers(node for node in nodes if info(node).phase is Phase.B),
            tests_identity=line_testing_identity(users),
            warnings=(*warnings, *tracer.flex_warnings, *about_writes(tracer.argument_changes)),
            argument_changes=tracer.argument_changes,
        )

    def _why_unsplittable(self, tracer: Tracer) -> str | None:
        """Why the traced graph cannot run on some of the rows, if it cannot."""
        if self.batch.rows > 1 and ROWS not in self._symbols:
            return self._why_rows_are_fixed
        if self.batch.rows > 1 and tracer.size(ROWS) != ROWS:
            return f"the model's code fixes the number of rows, at or just before {tracer.recorder.fixed_at}"
        if any(isinstance(guard, sympy.Eq) and len(row_symbols(guard)) > 1 for guard in tracer.shapes.guards()):
            return "the model pairs up what a mask selects with elements of other rows"
        return None


def _gradient_axes(seeds: Iterable[int], types: Mapping[int, OutputType], batch: Batch) -> dict[str, int]:
    """For the outputs' gradients that can be shared out among the rows, the axis."""
    found = {}
    for index in seeds:
        axes = [axis for axis, size in enumerate(types[index].shape) if has_rows(size)]
        if len(axes) == 1 and batch.by_row(types[index].shape[axes[0]]) is not None:
            found[f"{OUTPUT_GRADIENT}{index}"] = axes[0]
    return found


def _is_pytorchs(module: torch.nn.Module) -> bool:
    return type(module).__module__.startswith("torch.")


@contextmanager
def _explained(tracer: Tracer) -> Iterator[None]:
    """Turn what the model raises into an error that says where, and in which modules."""
    try:
        yield
    except (*_FAILURES, UnknownFieldError):
        raise
    except tracing.DEPENDS_ON_VALUES as error:
        operation = _operation(tracer, error) or error.func.overloadpacket.__name__
        raise UntraceableError(
            f"the shape that {operation}() gives depends on a tensor's values, at {_place_of(error)}",
            KEEP_SHAPES_FIXED,
            tracer.failed_in,
        ) from error
    except Exception as error:
        operation, origin = _operation(tracer, error), tracer.recorder.differentiated
        raise RunFailedError(error, tracer.failed_in, operation=operation, differentiated=origin) from error


def _operation(tracer: Tracer, error: Exception) -> str | None:
    failure = tracer.boundary.failure
    return failure.operation if failure is not None and failure.error is error else None


def _place_of(error: BaseException) -> Origin:
    return Origin((), *model_line(reversed(list(traceback.walk_tb(error.__traceback__)))))
