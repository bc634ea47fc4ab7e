"""Find symbolic shapes for a module's results from runs at several sizes.

[7, 15] for b=7, s=5;   [1, 15] for b=1, s=5;   [7, 12] for b=7, s=4      gives   [b, 3 * s]
"""

from __future__ import annotations

from collections.abc import Sequence

import sympy

from pipecompile.capture.probing.sample import Observation, Sample, Shape
from pipecompile.capture.retry_state import CannotRunEagerlyError
from pipecompile.compat import tracing
from pipecompile.ir.sizes import ROWS, Sizes, concrete, has_rows, lengths

_Evidence = Sequence[tuple[Sizes, int | None]]
"""For each run, the symbols' values and the size of one axis of one result. None where it lacked that axis."""


def result_shapes(sample: Sample, by_rows: Sequence[Observation], shorter: Observation | None) -> tuple[Shape, ...]:
    """`by_rows` has the whole sample and then its parts. `shorter` is a run in which each length is one less."""
    whole = by_rows[0].run
    if any(seen.run.results != sample.call.results for seen in by_rows):
        kept = f", or keeps as {next(iter(whole.attributes))[1]}," if whole.attributes else ""
        raise CannotRunEagerlyError(f"what it returns{kept} depends on the batch in more than tensors")
    by_length = [shorter] if shorter is not None and shorter.run.results == sample.call.results else []

    def evidence(observations: Sequence[Observation], result: int, axis: int) -> _Evidence:
        shapes = [(seen.sizes, sample.results_of(seen.run)[result].shape) for seen in observations]
        return [(sizes, shape[axis] if axis < len(shape) else None) for sizes, shape in shapes]

    factors, found = _factors(sample), []
    for index, result in enumerate(sample.results_of(whole)):
        shape = []
        for axis, size in enumerate(result.shape):
            candidates = [sympy.Integer(size), *(factor * (size // sample.size(factor)) for factor in factors)]
            shape.append(_choose(sample, candidates, evidence(by_rows, index, axis), evidence(by_length, index, axis)))
        found.append(tuple(shape))
    return tuple(found)


def _factors(sample: Sample) -> list[sympy.Expr]:
    """What a result's size may be a multiple of: a symbolic size that the module sees, or rows times a length."""
    known = set(sample.dimensions)
    if ROWS in sample.row_symbols:
        known.add(ROWS)
    symbolic = sorted((size for size in known if size.free_symbols), key=str)
    with_rows = [size for size in symbolic if has_rows(size)]
    others = [size for size in symbolic if not has_rows(size)]
    products = [rows * other for rows in with_rows for other in others]
    return [factor for factor in symbolic + products if sample.size(factor)]


def _choose(sample: Sample, candidates: list[sympy.Expr], by_rows: _Evidence, by_length: _Evidence) -> sympy.Expr:
    """The one candidate that fits every run.

    If several do, the simplest is taken, and the symbols that only the others have are fixed. If the run with other
    lengths fits none, the lengths are fixed.
    """
    fit_rows = {candidate for candidate in candidates if _fits(candidate, by_rows)}
    fit_all = {candidate for candidate in fit_rows if _fits(candidate, by_length)}
    if len(fit_all) == 1:
        return fit_all.pop()
    if fit_all:
        return tracing.Fixed(_simplest(fit_all), *fit_all)
    if fit_rows:
        return tracing.Fixed(_simplest(fit_rows), *fit_rows, *lengths(sample.sizes))
    raise CannotRunEagerlyError("the shape of its result depends on values")


def _fits(candidate: sympy.Expr, evidence: _Evidence) -> bool:
    return all(concrete(candidate, sizes) == size for sizes, size in evidence)


def _simplest(candidates: set[sympy.Expr]) -> sympy.Expr:
    return min(candidates, key=lambda candidate: len(candidate.free_symbols))
