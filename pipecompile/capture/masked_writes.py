"""Recognize the many spellings of writing features, one after the other, into the places that a mask selects.

h.masked_scatter(mask[..., None], features)     h[mask] = features       h[mask, :] = features
h.index_put((mask,), features)                  h[torch.where(mask)] = features
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pipecompile.compat import tracing

_SCATTERS = (torch.masked_scatter, Tensor.masked_scatter, Tensor.masked_scatter_)
_PUTS = (torch.index_put, torch.index_put_, Tensor.index_put, Tensor.index_put_)
_IN_PLACE = (Tensor.masked_scatter_, torch.index_put_, Tensor.index_put_, Tensor.__setitem__)
_FINDS_PLACES = (torch.where, torch.nonzero, Tensor.nonzero)


@dataclass(frozen=True)
class MaskedWrite:
    """`target[mask] = features`, with a feature on the first axis for each place."""

    func: Callable[..., Any]
    target: Tensor
    mask: Tensor
    features: Tensor

    @property
    def may_leave_some(self) -> bool:
        """Whether there may be more features than places."""
        return self.func in _SCATTERS

    @property
    def wide_mask(self) -> Tensor:
        """With as many axes as the target."""
        return self.mask.reshape(*self.mask.shape, *[1] * (self.target.ndim - self.mask.ndim))

    def returned(self, result: Tensor) -> Tensor | None:
        """End the call as its function would, given the target's new value."""
        if self.func not in _IN_PLACE:
            return result
        self.target.copy_(result)
        return None if self.func is Tensor.__setitem__ else self.target


class MaskedWrites:
    def __init__(self) -> None:
        self._places: list[tuple[tuple[Tensor, ...], list[Tensor], Tensor]] = []
        """Each result of `nonzero(mask, as_tuple=True)`, the values that it and the mask then had, and the mask."""

    def note(self, func: Callable[..., Any], args: Sequence[Any], result: Any) -> None:
        """Is shown every other call."""
        if func in _FINDS_PLACES and len(args) == 1 and isinstance(result, tuple):
            self._places.append((result, list(map(tracing.unwrap, (*result, args[0]))), args[0]))

    def recognized(self, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> MaskedWrite | None:
        if func in _SCATTERS:
            target, mask, source = _bound(args, kwargs, ("input", "mask", "source"))
            return _scatter(func, target, mask, source) if _are_operands(target, mask, source) else None
        if func is not Tensor.__setitem__ and func not in _PUTS:
            return None
        target, indices, values, accumulates = _bound(args, kwargs, ("input", "indices", "values", "accumulate"))
        mask = self._mask_in(indices)
        if accumulates or not _are_operands(target, mask, values):
            return None
        assert mask is not None
        if values.ndim != 1 + target.ndim - mask.ndim or values.shape[1:] != target.shape[mask.ndim :]:
            return None  # they are broadcast
        if mask.shape != target.shape[: mask.ndim]:
            return None
        return MaskedWrite(func, target, mask.clone(), values)

    def _mask_in(self, indices: Any) -> Tensor | None:
        """The mask that an index amounts to."""
        indices = list(indices) if isinstance(indices, (tuple, list)) else [indices]
        while indices and (indices[-1] is Ellipsis or _is_whole(indices[-1])):
            if indices.pop() is not Ellipsis and any(index is Ellipsis for index in indices):
                return None
        for places, values, mask in self._places:
            is_same = list(map(id, places)) == list(map(id, indices))
            if is_same and list(map(id, values)) == [id(tracing.unwrap(tensor)) for tensor in (*places, mask)]:
                return mask
        return indices[0] if len(indices) == 1 and isinstance(indices[0], Tensor) else None


def _is_whole(index: Any) -> bool:
    return isinstance(index, slice) and index.start is None and index.stop is None and index.step is None


def _bound(args: Sequence[Any], kwargs: dict[str, Any], names: Sequence[str]) -> list[Any]:
    return [*args, *(kwargs.get(name) for name in names[len(args) :])]


def _are_operands(target: Any, mask: Any, values: Any) -> bool:
    if not all(map(tracing.is_traced, (target, mask, values))):
        return False
    are_alike = target.dtype == values.dtype and target.device == mask.device == values.device
    return are_alike and mask.dtype == torch.bool and 0 < mask.ndim <= target.ndim


def _scatter(func: Callable[..., Any], target: Tensor, mask: Tensor, source: Tensor) -> MaskedWrite | None:
    """It works element by element. The last axes, along which the mask is only broadcast, make up one feature."""
    if any(size != 1 and size != full for size, full in zip(mask.shape[::-1], target.shape[::-1], strict=False)):
        return None
    mask = mask.expand(target.shape)
    while mask.ndim > 1 and mask.stride(-1) == 0 and mask.shape[-1] > 0:
        mask = mask.select(-1, 0)
    feature = target.shape[mask.ndim :]
    if source.numel() % math.prod(feature):
        return None
    return MaskedWrite(func, target, mask.clone(), source.reshape(source.numel() // math.prod(feature), *feature))
