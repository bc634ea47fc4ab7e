"""To the model's Python a size is the number that eager would give it, or else the trace assumes that number."""

import copy
import json
import logging
import math
import numbers
import operator
import pickle
from contextlib import suppress
from fractions import Fraction

import numpy as np
import pytest
import sympy
import torch

from pipecompile.capture import observer
from pipecompile.capture.python_sizes.as_numbers import SizesAsNumbers
from pipecompile.compat import tracing
from pipecompile.ir.sizes import ROWS, concrete, length_symbol
from tests.support.eager import assert_step_matches, compile_with_reference
from tests.support.passes import Function


def matched(n):
    match n:
        case int(value):
            return value
    return -1


def raised(n):
    message = f"{n} rows"
    try:
        raise ValueError(message)
    except ValueError:
        return 1


def logged(n):
    logging.getLogger(__name__).debug(f"{n:3d} rows, {n / 2:.1f} pairs and a shape of {torch.Size([n])}")
    torch._check(n > 0, f"{n} rows")
    return 1


def logged_and_used(n):
    message = f"{n} rows"
    logging.getLogger(__name__).debug(message)
    return message


def on_one_line(n):
    if str(n) == "6": return "six"  # noqa: E701  # fmt: skip


STAY_SYMBOLIC = {
    "isinstance": lambda n: (isinstance(n, int), isinstance(n, (list, float)), isinstance(n / 2, float)),
    "abstract classes": lambda n: (isinstance(n, numbers.Integral), isinstance(n / 2, numbers.Real), np.isscalar(n)),
    "type": lambda n: (type(n) is int, type(n / 2).__name__, n.__class__, type(int) is type, isinstance(int, type)),
    "truth": lambda n: ((n > 1) is True, str(n != 0), type(n < 0)),
    "match": matched,
    "arithmetic with NumPy": lambda n: np.int64(3) * n + np.prod(torch.Size([n, 2])),
    "raised": raised,
    "logged": logged,
}
ARE_ASSUMED = {
    "str": str,
    "repr": lambda n: repr([n + 1]),
    "f-string": lambda n: f"{n:03d} {n / 4:.2f} {n / 4}",
    "percent": lambda n: "%s %d" % (n, n),  # noqa: UP031
    "shape as text": lambda n: str(torch.Size([n, 4])),
    "key": lambda n: {6: "six"}.get(n),
    "shape as key": lambda n: {(6, 4): "six"}.get(torch.Size([n, 4])),
    "json": lambda n: json.dumps({"shape": torch.Size([n, 4]), "half": n / 2}, default=str),
    "pickle": lambda n: (pickle.loads(pickle.dumps(n)), copy.deepcopy(n)),
    "methods": lambda n: (n.bit_count(), n.to_bytes(2, "big"), n.real, n.denominator),
    "operators": lambda n: (divmod(n, 4), divmod(20, n), n ^ 1, ~n, round(n, -1)),
    "index": operator.index,
    "math": lambda n: (math.sqrt(n), math.log(n / 2), Fraction(n, 4)),
    "NumPy": lambda n: (np.sqrt(n), np.log(n / 2), np.maximum(n, 3)),
    "logged and used": logged_and_used,
    "on one line": on_one_line,
}


def on_a_symbol(function):
    """The result for a symbolic 6, and whether the trace would also serve 8."""
    shapes = tracing.SymbolicShapes(is_kept=ROWS.__eq__)
    size = shapes.variable(ROWS, 6)
    with SizesAsNumbers(shapes, has_symbolic_len=False).acting(
        [observer.Function(STAY_SYMBOLIC["type"].__code__, globals())]
    ):
        result = function(size)
    return result, all(concrete(guard, {ROWS: 8}) for guard in shapes.guards())


@pytest.mark.parametrize("function", STAY_SYMBOLIC.values(), ids=STAY_SYMBOLIC)
def test_what_does_not_need_the_value_leaves_it_open(function):
    assert on_a_symbol(function) == (function(6), True)


@pytest.mark.parametrize("function", ARE_ASSUMED.values(), ids=ARE_ASSUMED)
def test_what_shows_the_value_becomes_a_guard(function):
    assert on_a_symbol(function) == (function(6), False)


def test_pytorch_still_sees_a_symbol_and_nothing_stays_patched():
    before = dict(vars(torch.SymInt)), dict(vars(torch.SymFloat)), set(globals())
    result, _ = on_a_symbol(lambda n: (isinstance(n, torch.SymInt), torch.sym_max(n, 2), sympy.sympify(n)))
    assert result[0] and isinstance(result[1], torch.SymInt) and result[2].is_Symbol
    assert (dict(vars(torch.SymInt)), dict(vars(torch.SymFloat)), set(globals())) == before


def test_hashing_a_length_ends_the_trace_even_if_the_model_catches_the_error():
    shapes = tracing.SymbolicShapes()
    length = shapes.variable(length_symbol(0), 6)
    acting = SizesAsNumbers(shapes, has_symbolic_len=False).acting()
    with pytest.raises(TypeError, match="key"), acting, suppress(TypeError):
        hash(length)


def test_a_table_keyed_by_sizes_is_followed_from_batch_to_batch():
    def scaled(model, x):
        scale = {"6": 2.0}.get(str(x.size(0)), 1.0) * {(4, 4): 3.0}.get(x.shape[:2], 1.0)
        return (x @ model.v @ model.w).square().mean() * scale * (x.size(0) if type(x.size(0)) is int else 1)

    pipe, reference = compile_with_reference(Function(scaled, v=(3, 3), w=(3, 3)), 2, microbatches=2, hardware="a100")
    for rows in (4, 6, 4):
        assert_step_matches(pipe, reference, torch.randn(rows, 4, 3))
    assert pipe._compiler.traces == 2
