"""Find out whether a module keeps the rows of the batch apart, by comparing the whole sample with its two parts."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pipecompile.capture.probing.sample import Sample, Shape, is_close, row_axes
from pipecompile.ir.sizes import ROWS
from pipecompile.ops.eager import ModuleRun

_Axes = Sequence[int | None]
"""For each result, the axis that holds its rows, if any does."""


class RowBehavior(NamedTuple):
    """Fields of `EagerCall`. The defaults are those of a module that sees no rows."""

    mixes_rows: bool = False
    shares_results: bool = True
    draws_for_batch: bool = True


def row_behavior(sample: Sample, shapes: Sequence[Shape], whole: ModuleRun, parts: Sequence[ModuleRun]) -> RowBehavior:
    """`shapes` are those of the results. There are no `parts` if the module cannot run on some of the rows."""
    if not parts or any(len(row_axes(shape)) > 1 for shape in shapes):
        return RowBehavior(mixes_rows=True, shares_results=False, draws_for_batch=False)
    axes = [_row_axis(shape) for shape in shapes]
    runs = [whole, *parts]
    parts_make_whole = shares_results = True
    for axis, expected, *found in zip(axes, *map(sample.results_of, runs), strict=True):
        if axis is None:
            shares_results = shares_results and all(is_close(part, expected) for part in found)
        else:
            parts_make_whole = parts_make_whole and is_close(torch.cat(found, axis), expected)

    if parts_make_whole:
        is_apart = not sample.is_thorough or _gradients_add_up(sample, runs, axes)
    else:  # numbers that are drawn for each row make the parts differ too, so another test decides
        is_apart = bool(sample.call.draws) and _ignores_other_rows(sample, whole, axes)
    return RowBehavior(mixes_rows=not is_apart, shares_results=shares_results, draws_for_batch=parts_make_whole)


def _row_axis(shape: Shape) -> int | None:
    return next(iter(row_axes(shape)), None)


def _gradients_add_up(sample: Sample, runs: Sequence[ModuleRun], axes: _Axes) -> bool:
    """Whether the parts' gradients make up the whole's. A hook, or a gate that starts at zero, mixes only those."""
    with suppress(Exception), sample.seeded(), torch.enable_grad():
        terms = []
        for axis, whole, *parts in zip(axes, *map(sample.results_of, runs), strict=True):
            if axis is not None and whole.requires_grad:
                weights = torch.from_numpy(np.random.standard_normal(whole.shape)).to(whole)  # torch's may be held
                terms += [(whole * weights).sum(), (torch.cat(parts, axis) * weights).sum()]
        torch.autograd.backward(terms)

        for shape, whole, *parts in zip(sample.shapes, *(run.operands for run in runs), strict=True):
            if not isinstance(whole, Tensor) or whole.grad is None:
                continue
            gradients = [torch.zeros_like(part) if part.grad is None else part.grad for part in parts]
            axis = _row_axis(shape)
            total = gradients[0] + gradients[1] if axis is None else torch.cat(gradients, axis)
            if not is_close(total, whole.grad, 1e-3) and (total - whole.grad).abs().max() > 1e-4:
                return False
        return True
    return False


def _ignores_other_rows(sample: Sample, whole: ModuleRun, axes: _Axes) -> bool:
    """With the same random numbers, new values in every second row must leave the rows between as they were."""
    rows = sample.sizes[ROWS]
    for changed, kept in ((0, 1), (1, 0)):
        values = list(sample.values)
        for index, shape in enumerate(sample.shapes):
            for row_axis in row_axes(shape):
                values[index] = _with_other_rows(values[index], row_axis, rows, changed)
        run = sample.try_run(values)
        if run is None:
            return False
        for axis, before, after in zip(axes, sample.results_of(whole), sample.results_of(run), strict=True):
            if axis is None:
                continue
            if not is_close(_every_second_row(after, axis, rows, kept), _every_second_row(before, axis, rows, kept)):
                return False
    return True


def _with_other_rows(tensor: Tensor, axis: int, rows: int, first: int) -> Tensor:
    """A copy in which every second row has its neighbor's values, halved if they are floats."""
    neighbors = tensor.roll(tensor.shape[axis] // rows, axis)
    if neighbors.is_floating_point():
        neighbors = neighbors / 2
    result = tensor.clone()
    _every_second_row(result, axis, rows, first).copy_(_every_second_row(neighbors, axis, rows, first))
    return result


def _every_second_row(tensor: Tensor, axis: int, rows: int, first: int) -> Tensor:
    return tensor.unflatten(axis, (rows, -1)).movedim(axis, 0)[first::2]
