"""Capture a model as a Trace: its joint graph, and the test of whether that graph is right for another call."""

from __future__ import annotations

import builtins
import traceback
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import sympy
from torch import Tensor

from pipecompile.capture import checks, private
from pipecompile.capture.batch import Batch
from pipecompile.capture.conditions import Condition, Reader
from pipecompile.capture.origins import model_line
from pipecompile.capture.python_state import Snapshot, global_random_state
from pipecompile.capture.structure import Structure
from pipecompile.capture.tracer import Subject, Tracer
from pipecompile.errors import CaptureError
from pipecompile.ir.graph import Joint, Origin, body
from pipecompile.ir.operators import remove_dead_nodes
from pipecompile.ir.sizes import BATCH, ROWS, concrete, for_whole_batch


@dataclass(frozen=True)
class Trace:
    joint: Joint
    outputs: Structure
    output_sizes: Mapping[int, sympy.Basic]
    constants: Mapping[str, Tensor]
    constant_versions: tuple[int, ...]
    guards: tuple[sympy.Basic, ...]
    conditions: tuple[Condition, ...]
    snapshot: Snapshot

    def mismatch(self, batch: Batch, read: Reader) -> str | None:
        """Why the graph is not right for this batch, which has the key of the traced one; None if it is."""
        if broken := [guard for guard in self.guards if not concrete(guard, batch.sizes)]:
            return f"the model's code depends on the size condition {broken[0]}"
        if path := self.snapshot.change():
            return f"{path} changed"
        if self.constant_versions != tuple(map(private.version, self.constants.values())):
            return "a tensor that is neither a parameter nor a buffer changed"

        def read_any(kind: str, name: str) -> Tensor:
            return self.constants[name] if kind == "constant" else read(kind, name)

        for condition in self.conditions:
            if not condition.holds(read_any, batch.sizes):
                return f"a value that Python reads at {condition.place} changed"
        return None


def capture(subject: Subject, batch: Batch, training: bool, read: Reader) -> Trace:
    """Trace with as many symbolic sizes as the model can take. The model is left as it was."""
    checks.check_tensors(subject.model, batch, training)
    symbols = {axis for shape in batch.shapes.values() for axis in shape if isinstance(axis, sympy.Symbol)}
    *attempts, last = dict.fromkeys(map(frozenset, (symbols, symbols & {ROWS}, ())))
    failure = "the model cannot be traced with a variable number of rows"
    for attempt in attempts:
        try:
            trace = _trace(subject, batch, training, read, attempt, failure)
        except _RunFailedError as error:
            failure = f"the model cannot be traced with a variable number of rows ({error.summary})"
            continue
        if trace.joint.unsplittable:
            try:
                return _trace(subject, batch, training, read, attempt, failure, symbolic_len=True)
            except CaptureError:
                pass
        return trace
    return _trace(subject, batch, training, read, last, failure)


class _RunFailedError(CaptureError):
    """The model's code raised. It may still run with fewer symbolic sizes."""

    def __init__(self, error: Exception) -> None:
        frames = list(traceback.walk_tb(error.__traceback__))
        first_line = str(error).strip().partition("\n")[0]
        self.summary = f"{type(error).__name__} at {Origin((), *model_line(reversed(frames)))}: {first_line}"
        super().__init__(
            f"the model failed on stand-in tensors with {self.summary}\nCheck that it runs on this batch without "
            "pipecompile. If it does, rewrite that line with PyTorch operators."
        )


def _trace(
    subject: Subject,
    batch: Batch,
    training: bool,
    read: Reader,
    symbols: Collection[sympy.Symbol],
    failure: str,
    symbolic_len: bool = False,
) -> Trace:
    roots = {"model": subject.model, "loss_fn": subject.loss_fn, "batch": batch.structure.references}
    snapshot, generators = Snapshot(roots), Snapshot(global_random_state())
    tracer = Tracer(subject, batch, training, symbols, read, snapshot.meta_constants)
    try:
        with _explained(), _symbolic_len() if symbolic_len else nullcontext():
            forward = tracer.trace()
            if path := snapshot.change() or generators.change():
                checks.check_repeatable(tracer, forward, batch.sizes, path, Snapshot(roots | global_random_state()))
    finally:
        snapshot.restore()
        generators.restore()

    recorder, shapes = tracer.recorder, tracer.shapes
    recorder.finish()
    remove_dead_nodes(recorder.graph)
    checks.check_backward(body(recorder.graph))
    checks.check_shared_memory(subject.model, recorder.constants, body(recorder.graph))
    fixed = [sympy.Eq(symbol, size) for symbol, size in batch.sizes.items() if symbol not in (*symbols, BATCH)]
    unsplittable = None
    if ROWS not in symbols and batch.rows > 1:
        unsplittable = failure
    elif batch.rows > 1 and tracer.size(ROWS) != ROWS:
        unsplittable = f"the model's code fixes the number of rows, at or just before {recorder.fixed_at}"
    split = frozenset(name for name, shape in batch.shapes.items() if shape[:1] == (ROWS,))
    calls = {
        name: [[tuple(map(shapes.expression, shape)) for shape in call] for call in module_calls]
        for name, module_calls in tracer.calls.items()
    }
    assert tracer.outputs is not None
    return Trace(
        Joint(recorder.graph, batch.sizes, split, unsplittable, calls),
        tracer.outputs,
        {index: for_whole_batch(shapes.expression(size)) for index, size in tracer.output_sizes.items()},
        recorder.constants,
        tuple(map(private.version, recorder.constants.values())),
        (*fixed, *shapes.guards()),
        tuple(recorder.conditions),
        snapshot,
    )


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except CaptureError:
        raise
    except private.DEPENDS_ON_VALUES as error:
        place = Origin((), *model_line(reversed(list(traceback.walk_tb(error.__traceback__)))))
        raise CaptureError(
            f"the shape that {error.func} gives depends on a tensor's values, at {place}. Keep shapes fixed: "
            "multiply by a mask or use torch.where instead of selecting elements."
        ) from error
    except Exception as error:
        raise _RunFailedError(error) from error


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
