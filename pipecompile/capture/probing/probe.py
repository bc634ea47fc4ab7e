"""The runs that make up one probe, in order, and what they show."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from itertools import repeat
from typing import Any

from torch import Tensor

from pipecompile.capture.probing.effects import Effects, observe_effects
from pipecompile.capture.probing.gpu import without_tf32
from pipecompile.capture.probing.rows import RowBehavior, row_behavior
from pipecompile.capture.probing.sample import Observation, Sample, Shape, is_close
from pipecompile.capture.probing.shapes import result_shapes
from pipecompile.capture.retry_state import CannotRunEagerlyError
from pipecompile.ir.dtypes import is_half
from pipecompile.ir.eager import EagerCall
from pipecompile.ir.sizes import ROWS, lengths
from pipecompile.ops.constant_draws import ConstantDraws
from pipecompile.ops.eager import ModuleRun

REPEATS_WITHIN = 1e-4
"""Kernels that add with atomics differ from run to run in their last bits."""


@dataclass(frozen=True)
class ProbeResult:
    effects: Effects
    shapes: tuple[Shape, ...] = ()
    """Of the module's results."""
    rows: RowBehavior = field(default_factory=RowBehavior)

    def applied_to(self, call: EagerCall) -> EagerCall:
        return replace(
            call,
            results=self.effects.results,
            dtypes=self.effects.dtypes,
            differentiable=self.effects.differentiable,
            written=self.effects.written,
            draws=self.effects.draws,
            mixes_rows=self.rows.mixes_rows,
            shares_results=self.rows.shares_results,
            draws_for_batch=self.rows.draws_for_batch,
        )


def probe(sample: Sample, lacks_attributes: bool, rechecks_rounding: bool = True) -> ProbeResult:
    """Run the module on the whole sample, on its first row and on the other rows, and with shorter lengths.

    If the module sets attributes, this stops after the first run. The caller then strips it of those, and probes
    again with `lacks_attributes`.
    """
    originals = sample.values
    if sample.is_thorough:  # they may be the model's own weights
        sample = replace(sample, values=[value.clone() if isinstance(value, Tensor) else value for value in originals])
    whole, effects = observe_effects(sample, originals, lacks_attributes)
    if effects.attributes and not lacks_attributes:
        return ProbeResult(effects)
    sample = replace(sample, call=ProbeResult(effects).applied_to(sample.call))

    has_several_rows = ROWS in sample.row_symbols and sample.sizes[ROWS] > 1
    parts = _parts(sample) if has_several_rows else []
    shorter = sample.try_part({symbol: size - 1 for symbol, size in lengths(sample.sizes).items() if size > 2})
    shapes = result_shapes(sample, [Observation(sample.sizes, whole), *parts], shorter)
    if not has_several_rows:
        _check_repeats(sample, whole)
        return ProbeResult(effects, shapes)

    rows = row_behavior(sample, shapes, whole, [part.run for part in parts])
    if not rows.draws_for_batch:  # otherwise the parts have repeated the whole
        _check_repeats(sample, whole)
    if parts and "torch" in effects.draws:
        rows = _with_constant_draws(sample, shapes, rows)
    parts_differ = bool(parts) and (rows.mixes_rows or not rows.shares_results)
    may_round = sample.call.autocast is not None or sample.device.type == "cuda"
    if parts_differ and may_round and rechecks_rounding:
        rows = _rows_in_float32(sample) or rows
    return ProbeResult(effects, shapes, rows)


def _check_repeats(sample: Sample, first: ModuleRun) -> None:
    """The backward pass runs the module again, and must find what the forward pass did."""
    second = sample.try_run(sample.values)
    if second is None or not all(map(is_close, second.leaves, first.leaves, repeat(REPEATS_WITHIN))):
        raise CannotRunEagerlyError(
            "it gives other results when it is run again with the same seeds, as with an unseeded generator"
        )


def _parts(sample: Sample) -> list[Observation]:
    """Runs on the first row and on the others. None if either fails, or if a mask has selected from the rows."""
    if sample.row_symbols != {ROWS}:
        return []
    first = sample.try_part({ROWS: 1})
    others = sample.try_part({ROWS: sample.sizes[ROWS] - 1}, first_row=1)
    return [] if first is None or others is None else [first, others]


def _with_constant_draws(sample: Sample, shapes: tuple[Shape, ...], rows: RowBehavior) -> RowBehavior:
    """Dropout looks like mixing inside a loop over experts, and like no draw at all before a layer that is zero."""
    with ConstantDraws() as for_whole:
        whole = sample.try_run(sample.values)
    with ConstantDraws() as for_one_row:
        sample.try_part({ROWS: 1})
    if whole is None or for_whole.held == for_one_row.held:
        return rows
    if not rows.mixes_rows:
        return rows._replace(draws_for_batch=False)
    with ConstantDraws():
        constant = row_behavior(sample, shapes, whole, [part.run for part in _parts(sample)])
    return rows._replace(mixes_rows=constant.mixes_rows, draws_for_batch=False)


def _rows_in_float32(sample: Sample) -> RowBehavior | None:
    """With autocast or TF32, the parts differ from the whole by rounding. A wider tolerance would hide mixing."""
    exact = replace(sample, call=replace(sample.call, autocast=None), values=list(map(_widened, sample.values)))
    try:
        with without_tf32():
            return probe(exact, lacks_attributes=True, rechecks_rounding=False).rows
    except CannotRunEagerlyError:  # its kernels may take half precision only
        return None


def _widened(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and is_half(value.dtype) else value
