"""Capture a model: try to trace it, and when that fails, learn from the failure and try again."""

from __future__ import annotations

import builtins
import dis
import traceback
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import sympy
import torch
from torch import Tensor

from pipecompile.capture import checks
from pipecompile.capture.batch import Batch
from pipecompile.capture.conditions import Reader
from pipecompile.capture.lessons import Assertion, Lessons, Site, Survived, UnfitError, UntraceableError
from pipecompile.capture.origins import model_line
from pipecompile.capture.python_state import Snapshot, global_random_state
from pipecompile.capture.trace import Trace
from pipecompile.capture.tracer import ModelAndLoss, Tracer, UnknownFieldError
from pipecompile.capture.trials import ProbeError
from pipecompile.compat import tracing
from pipecompile.errors import CaptureError
from pipecompile.ir.graph import Joint, Origin, body, ctx_key, is_eager
from pipecompile.ir.operators import remove_dead_nodes
from pipecompile.ir.sizes import BATCH, ROWS, for_whole_batch, row_symbols


class RunFailedError(UntraceableError):
    """The model's code raised. It may still run with fewer symbolic sizes, or on real tensors."""

    def __init__(self, error: Exception, modules: tuple[str, ...], on: str = "stand-in tensors") -> None:
        first_line = str(error).strip().partition("\n")[0]
        self.summary = f"{type(error).__name__} at {_place_of(error)}: {first_line}"
        way_out = (
            "Check that it runs on this batch without pipecompile. If it does, rewrite that line with PyTorch operators"
        )
        super().__init__(f"the model failed on {on} with {self.summary.rstrip('.')}", way_out, modules)


def capture(
    model_and_loss: ModelAndLoss, batch: Batch, training: bool, read: Reader, eager: Iterable[Origin] = ()
) -> Trace:
    """Trace as much of the model as can be, with as many symbolic sizes as it can take. It is left as it was.

    The modules in which the places in `eager` lie run eagerly in any case.
    """
    checks.check_tensors(model_and_loss.model, batch, training)
    attempts = _Attempts(model_and_loss, batch, training, read)
    lessons = attempts.lessons
    for place in eager:
        attempts.run_eagerly(place.module, UntraceableError(f"its code fixes the number of rows, at {place}", "", ()))
    while True:
        try:
            return attempts.with_most_symbols()
        except UntraceableError as error:
            if error.site is not None and (assertion := attempts.assertion_at(error.site)):
                lessons.assertions[error.site] = assertion
            elif error.modules and attempts.is_worth_running(error):
                attempts.run_eagerly(error.modules[-1], error)
            else:
                raise _final(error) from error.__cause__
        except UnfitError as unfit:
            *outer, name = unfit.modules
            cause = lessons.eager[name]
            if not outer or outer[-1] in lessons.eager:
                raise CaptureError(f"{cause.cause}. {name} cannot run eagerly, as {unfit}. {cause.way_out}.") from None
            attempts.run_eagerly(outer[-1], cause)
        except ProbeError as failure:
            assert isinstance(failure.__cause__, Exception)
            raise RunFailedError(failure.__cause__, (), "a few rows of the batch") from failure.__cause__


def trace_plainly(
    model_and_loss: ModelAndLoss, batch: Batch, training: bool, read: Reader, is_learning: bool
) -> Trace | None:
    """For a guess that is probably wrong. Unless it `is_learning` there is one attempt, with all sizes symbolic."""
    with suppress(CaptureError):
        if is_learning:
            return capture(model_and_loss, batch, training, read)
        return _Attempts(model_and_loss, batch, training, read).trace(_symbols(batch))
    return None


def _final(error: UntraceableError) -> CaptureError:
    if isinstance(error, RunFailedError) or error.modules:
        return error
    return CaptureError(
        f"{error.cause}. {error.way_out}; or move that code into a small submodule, which can run eagerly."
    )


def _symbols(batch: Batch) -> frozenset[sympy.Symbol]:
    return frozenset(axis for shape in batch.shapes.values() for axis in shape if isinstance(axis, sympy.Symbol))


@dataclass
class _Attempts:
    model_and_loss: ModelAndLoss
    batch: Batch
    training: bool
    read: Reader
    lessons: Lessons = field(default_factory=Lessons)
    _symbols: Collection[sympy.Symbol] = ()
    _failure: str = "the model cannot be traced with a variable number of rows"

    def with_most_symbols(self) -> Trace:
        symbols = _symbols(self.batch)
        *attempts, last = dict.fromkeys((symbols, symbols & {ROWS}, frozenset[sympy.Symbol]()))
        for attempt in attempts:
            try:
                trace = self.trace(attempt)
            except RunFailedError as error:
                self._failure = f"the model cannot be traced with a variable number of rows ({error.summary})"
                continue
            if trace.joint.unsplittable:
                with suppress(CaptureError, UnfitError, ProbeError), _symbolic_len():
                    return self.trace(attempt)
            return trace
        return self.trace(last)

    def is_worth_running(self, error: UntraceableError) -> bool:
        """PyTorch's own simple layers fail on stand-ins only if they would on real tensors."""
        module = self.model_and_loss.model.get_submodule(error.modules[-1])
        is_simple = type(module).__module__.startswith("torch.") and not isinstance(module, torch.nn.RNNBase)
        return error.modules[-1] not in self.lessons.eager and not (is_simple and isinstance(error, RunFailedError))

    def run_eagerly(self, name: str, cause: UntraceableError) -> None:
        """The other modules of its class would fail too, one trace after another."""
        kind = type(self.model_and_loss.model.get_submodule(name))
        is_own = not kind.__module__.startswith("torch.")
        alike = [
            other
            for other, module in self.model_and_loss.model.named_modules()
            if other and type(module) is kind and is_own
        ]
        self.lessons.eager |= dict.fromkeys([name, *alike], cause)

    def assertion_at(self, site: Site) -> Assertion | None:
        """Try both answers. If one makes the same function raise at once, the other can be assumed, and checked."""
        for answer in (True, False):
            try:
                replace(self, lessons=replace(self.lessons, trial=(site, answer))).trace(self._symbols)
            except RunFailedError as failure:
                error = failure.__cause__
                if error is not None and _was_raised_under(error, site):
                    return Assertion(not answer, f"{type(error).__name__} at {_place_of(error)}: {error}".rstrip(": "))
            except (Survived, CaptureError, UnfitError, ProbeError):
                pass
        return None

    def trace(self, symbols: Collection[sympy.Symbol]) -> Trace:
        model_and_loss, self._symbols = self.model_and_loss, symbols
        roots = {
            "model": model_and_loss.model,
            "loss_fn": model_and_loss.loss_fn,
            "batch": self.batch.structure.references,
        }
        snapshot, generators = Snapshot(roots), Snapshot(global_random_state())
        tracer = Tracer(
            model_and_loss, self.batch, self.training, symbols, self.read, snapshot.meta_constants, self.lessons
        )
        try:
            with _explained(tracer):
                forward = tracer.trace()
                if path := snapshot.change() or generators.change():
                    first_call = set(tracer.recorder.graph.nodes)
                    after = Snapshot(roots | global_random_state())
                    checks.check_repeatable(tracer, forward, tracer.values.batch.sizes, path, after)
                    for node in reversed([each for each in tracer.recorder.graph.nodes if each not in first_call]):
                        node.graph.erase_node(node)
        except BaseException as error:
            for each in filter(None, (error, error.__cause__, error.__context__)):
                traceback.clear_frames(each.__traceback__)  # until then torch 2.11's checkpoint keeps its hooks on
            raise
        finally:
            snapshot.restore()
            generators.restore()
        return self._finished(tracer, snapshot)

    def _finished(self, tracer: Tracer, snapshot: Snapshot) -> Trace:
        recorder, shapes, batch, device = tracer.recorder, tracer.shapes, self.batch, self.model_and_loss.device.type
        recorder.finish()
        remove_dead_nodes(recorder.graph)
        nodes = body(recorder.graph)
        checks.check_shared_memory(self.model_and_loss.model, recorder.constants, nodes)
        fixed = [
            sympy.Eq(symbol, size) for symbol, size in batch.sizes.items() if symbol not in (*self._symbols, BATCH)
        ]
        unsplittable = None
        if ROWS not in self._symbols and batch.rows > 1:
            unsplittable = self._failure
        elif batch.rows > 1 and tracer.size(ROWS) != ROWS:
            unsplittable = f"the model's code fixes the number of rows, at or just before {recorder.fixed_at}"
        elif any(isinstance(each, sympy.Eq) and len(row_symbols(each)) > 1 for each in shapes.guards()):
            unsplittable = "the model pairs up what a mask selects with elements of other rows"
        calls = {
            name: [[tuple(map(shapes.expression, shape)) for shape in call] for call in module_calls]
            for name, module_calls in tracer.calls.items()
        }
        eager = {ctx_key(node): tracer.eager.calls[ctx_key(node)] for node in nodes if is_eager(node)}
        assert tracer.outputs is not None
        return Trace(
            joint=Joint(
                recorder.graph, tracer.values.batch.planning_sizes, batch.axes, unsplittable, calls, eager=eager
            ),
            shapes=batch.shapes,
            outputs=tracer.outputs,
            output_sizes={
                index: for_whole_batch(shapes.expression(size)) for index, size in tracer.output_sizes.items()
            },
            constants=recorder.constants,
            constant_versions=tuple(map(tracing.version, recorder.constants.values())),
            guards=(*fixed, *shapes.guards()),
            conditions=tuple(tracer.values.conditions),
            masks=tracer.values.masks,
            selects_too_few=tracer.values.selects_too_few,
            snapshot=snapshot,
            rows_fixed_at=recorder.fixed_at if unsplittable else None,
            autocast=torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None,
        )


@contextmanager
def _explained(tracer: Tracer) -> Iterator[None]:
    try:
        yield
    except (CaptureError, UnfitError, ProbeError, UnknownFieldError):
        raise
    except tracing.DEPENDS_ON_VALUES as error:
        raise UntraceableError(
            f"the shape that {error.func} gives depends on a tensor's values, at {_place_of(error)}",
            "Keep shapes fixed: multiply by a mask or use torch.where instead of selecting elements",
            tracer.failed_in,
        ) from error
    except Exception as error:
        raise RunFailedError(error, tracer.failed_in) from error


def _place_of(error: BaseException) -> Origin:
    return Origin((), *model_line(reversed(list(traceback.walk_tb(error.__traceback__)))))


def _was_raised_under(error: BaseException, site: Site) -> bool:
    """By a `raise` or an `assert` of the model's, before the function that holds the site has returned."""
    step, codes = error.__traceback__, []
    while step is not None and step.tb_next is not None:
        codes.append(step.tb_frame.f_code)
        step = step.tb_next
    assert step is not None
    code = step.tb_frame.f_code
    is_models = not step.tb_frame.f_globals.get("__name__", "").startswith(("torch.", "pipecompile."))
    return is_models and site[0] in (*codes, code) and dis.opname[code.co_code[step.tb_lasti]] == "RAISE_VARARGS"


@contextmanager
def _symbolic_len() -> Iterator[None]:
    """Let `len(tensor)` stay symbolic. Python forces it to an int, which fixes the number of rows."""
    plain_len = builtins.len

    def symbolic_len(value: Any, /) -> Any:
        return value.__len__() if isinstance(value, Tensor) else plain_len(value)

    builtins.len = symbolic_len
    try:
        yield
    finally:
        builtins.len = plain_len
