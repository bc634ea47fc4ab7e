"""Small stand-ins for a module's results and gradients, by which micro-batches are compared with the whole batch.

A digest is a fixed random projection of a tensor's last axis. It is linear, so the micro-batches' digests join or add
up as their tensors would, and every token keeps numbers of its own.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

COLUMNS = 4
SMALL_GRADIENT = 1e-2
"""One that is zero in theory holds only rounding, so none is judged against less than this share of the largest."""


def digest(tensor: Tensor, row_axis: int | None) -> Tensor:
    """A new tensor on the CPU, with the rows on its first axis. Integers are kept whole."""
    values = tensor.detach() if row_axis is None else tensor.detach().movedim(row_axis, 0)
    if values.is_complex():
        values = torch.view_as_real(values.resolve_conj())
    if values.is_floating_point():
        values = values.to(torch.promote_types(values.dtype, torch.float32))
        if values.ndim > 1 and values.shape[-1] > 2 * COLUMNS:
            generator = torch.Generator().manual_seed(0)
            projection = torch.randn(values.shape[-1], COLUMNS, generator=generator, device="cpu")
            values = values @ projection.to(values)
    return values.to("cpu", copy=True)


def results_agree(found: Sequence[Tensor], expected: Sequence[Tensor], tolerance: float) -> bool:
    return all(
        _is_within(ours, theirs, tolerance * _norm(theirs)) for ours, theirs in zip(found, expected, strict=True)
    )


def gradients_agree(found: Sequence[Tensor], expected: Sequence[Tensor], tolerance: float) -> bool:
    floor = SMALL_GRADIENT * max(map(_norm, expected), default=0)
    pairs = zip(found, expected, strict=True)
    return all(_is_within(ours, theirs, tolerance * max(_norm(theirs), floor)) for ours, theirs in pairs)


def _is_within(found: Tensor, expected: Tensor, limit: float) -> bool:
    if found.shape != expected.shape or not expected.is_floating_point():
        return torch.equal(found, expected)
    return _norm(_finite(found) - _finite(expected)) <= limit


def _norm(tensor: Tensor) -> float:
    return float(_finite(tensor).norm())


def _finite(tensor: Tensor) -> Tensor:
    return tensor.double().nan_to_num(0, 0, 0)
