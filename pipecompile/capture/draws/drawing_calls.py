"""A call of a Python function that needs no parameter and draws random numbers. The driver repeats it."""

from __future__ import annotations

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import sympy
import torch
from torch import Tensor, nn
from torch.fx import Node

from pipecompile.capture import conditions
from pipecompile.capture.batch import Batch
from pipecompile.capture.draws.prologue import keeping_generators
from pipecompile.capture.recorder import Recorder
from pipecompile.compat import tracing
from pipecompile.errors import CaptureError
from pipecompile.ir.ctx import Op
from pipecompile.ir.sizes import ROWS, concrete, has_rows
from pipecompile.ir.structure import Structure, take_apart

_GENERATORS = (torch.Generator, random.Random, np.random.RandomState, np.random.Generator)


class CannotRepeatError(Exception):
    """The driver cannot make this call by itself."""


@dataclass(frozen=True)
class DrawingCall:
    function: Callable[..., Any]
    arguments: Structure
    """Of (args, kwargs)."""
    kind: str
    """Of the result, as `_kind_of` words it."""
    place: str


class DescribedCall(NamedTuple):
    call: DrawingCall
    leaves: list[Any]
    """The arguments' tensors and sizes, as nodes of the joint graph and expressions."""
    shape: tuple[sympy.Expr, ...] | None
    example: Any


def repeat_call(call: DrawingCall, leaves: Sequence[Any], shape: Sequence[int] | None) -> Any:
    """The prologue's operator."""
    args, kwargs = call.arguments.fill(leaves)
    result = call.function(*args, **kwargs)
    found, expected = _kind_of(result), call.kind
    if found == expected and shape is not None:
        found, expected = f"{found} of shape {list(result.shape)}", f"{expected} of shape {list(shape)}"
    if found != expected:
        raise CaptureError(
            f"{call.function.__name__}, called at {call.place}, returned {found} where the trace expects {expected}. "
            "Let its arguments' sizes fix the result's shape, or call it before the step and pass the result in."
        )
    return result


def describe_call(
    function: Callable[..., Any], args: Any, kwargs: Any, place: str, recorder: Recorder, batch: Batch
) -> DescribedCall:
    """Try the call on the real batch, and leave the generators as they were."""
    try:
        structure, fakes = take_apart((args, kwargs), _without_generators)
    except Exception as error:
        raise CannotRepeatError from error
    leaves = list(recorder.arguments(fakes))
    reads_model = any(isinstance(reference, nn.Module) for reference in structure.references)
    if reads_model or any(conditions.depends_on(leaf) for leaf in leaves if isinstance(leaf, Node)):
        raise CannotRepeatError

    def example_for(part: Batch) -> Any:
        with tracing.compiling(False), keeping_generators():
            return _try_call(function, structure, [_real(leaf, recorder, part) for leaf in leaves])

    example = tracing.for_real(lambda: example_for(batch))
    call = DrawingCall(function, structure, _kind_of(example), place)
    if not isinstance(example, np.ndarray):
        return DescribedCall(call, leaves, None, example)

    sizes = [size for fake in fakes for size in (fake.shape if isinstance(fake, Tensor) else [fake])]
    symbolic = {recorder.shapes.expression(size): size for size in sizes if isinstance(size, torch.SymInt)}
    seen = [(batch, example)]
    if any(map(has_rows, symbolic)):  # another size may happen to equal the number of rows
        fewer = tracing.for_real(lambda: batch.part(range(batch.rows - 1)))
        seen.append((fewer, tracing.for_real(lambda: example_for(fewer))))
    shape = _shape_of(seen, list(symbolic))
    if any(size.is_Integer for size in shape):  # it may follow from a length in a way that is not known
        for expression, size in symbolic.items():
            if not has_rows(expression):
                int(size)  # reading a size fixes it
    return DescribedCall(call, leaves, shape, example)


def _without_generators(item: Any) -> Any:
    """A generator's copy would give the same numbers at every step."""
    if isinstance(item, _GENERATORS):
        raise CannotRepeatError
    return NotImplemented


def _real(leaf: Any, recorder: Recorder, batch: Batch) -> Any:
    if not isinstance(leaf, Node):
        return concrete(leaf, batch.sizes)

    def read(kind: Any, name: str) -> Tensor:
        return batch.tensors[name] if kind is Op.INPUT else recorder.read(kind, name)

    return conditions.evaluate(conditions.extract(leaf), read, batch.sizes).clone()


def _try_call(function: Callable[..., Any], structure: Structure, leaves: list[Any]) -> Any:
    """It must leave its arguments as they are, and return a number or an array of numbers."""
    args, kwargs = structure.fill(leaves)

    def contents() -> Any:
        now, tensors = take_apart((args, kwargs))
        return now, list(map(tracing.version, tensors))

    try:
        before = contents()
        result = function(*args, **kwargs)
    except Exception as error:
        raise CannotRepeatError from error
    is_numeric = isinstance(result, (np.ndarray, np.generic)) and result.dtype.kind in "bif"
    if contents() != before or not (is_numeric or type(result) in (bool, int, float)):
        raise CannotRepeatError
    return result


def _kind_of(result: Any) -> str:
    if isinstance(result, np.ndarray):
        return f"an array of {result.dtype} with {result.ndim} axes"
    if isinstance(result, (bool, np.bool_)):
        return "a truth value"
    return "a number" if isinstance(result, (int, float, np.number)) else f"a {type(result).__name__}"


def _shape_of(seen: Sequence[tuple[Batch, Any]], given: Sequence[sympy.Expr]) -> tuple[sympy.Expr, ...]:
    """Each axis is one of the arguments' sizes, or a constant. At most one has the rows."""
    example = seen[0][1]
    if any(_kind_of(result) != _kind_of(example) for _, result in seen):
        raise CannotRepeatError
    shape = []
    for axis, length in enumerate(example.shape):
        for size in (*given, sympy.Integer(length)):
            if all(concrete(size, batch.sizes) == result.shape[axis] for batch, result in seen):
                shape.append(size)
                break
        else:
            raise CannotRepeatError
    if [size for size in shape if has_rows(size)] not in ([], [ROWS]):
        raise CannotRepeatError
    return tuple(shape)
