"""Trace `as_strided` as views that name their dimensions, so that the rows can be followed through it.

Sliding-window attention, as Longformer's, takes overlapping windows of each row by their strides:

    x.as_strided([b, 3, 4], [8, 2, 1])   becomes   x.unfold(1, 4, 2)

PyTorch's derivative of overlapping windows would fix the number of rows. And if the rows are not outermost, the
strides hold that number, which is another in a micro-batch.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

_OUTER, _INNER = "outer", "inner"


class _Walk(NamedTuple):
    """A dimension of the result, which takes `size` steps along one axis of a row's memory."""

    dim: int
    size: Any
    step: Any


def as_strided(input: Tensor, size: Sequence[Any], stride: Sequence[Any], storage_offset: Any = None) -> Any:
    """NotImplemented unless the first dimension stays as it is, and each of its entries reads only its own elements."""
    if storage_offset is not None or not input.ndim or not size or len(size) != len(stride):
        return NotImplemented
    size, stride = ([int(item) if isinstance(item, Tensor) else item for item in items] for items in (size, stride))
    rows, inner = input.shape[0], input.stride(0)
    if not (statically_known_true(size[0] == rows) and statically_known_true(stride[0] == inner)) or 0 in (
        *size,
        inner,
    ):
        return NotImplemented
    in_memory = input.permute(sorted(range(input.ndim), key=input.stride, reverse=True))
    walks = _walks(size, stride, inner, rows * inner)
    if walks is None or not in_memory.is_contiguous():
        return NotImplemented
    outer = input.numel() // (rows * inner)
    if _reach(walks[_OUTER]) > outer or _reach(walks[_INNER]) > inner:
        return NotImplemented
    if outer == 1 and not _overlap(walks[_INNER]):
        return NotImplemented  # the operator itself has a rule for this

    view, dims = _windows(in_memory.view(outer, rows, inner).transpose(0, 1), walks)
    view = view.permute(sorted(range(len(dims)), key=dims.__getitem__))
    return view[tuple(slice(None) if dim in dims else None for dim in range(len(size)))].expand(size)


def _walks(size: Sequence[Any], stride: Sequence[Any], inner: Any, block: Any) -> dict[str, list[_Walk]] | None:
    """Memory is [outer, rows, inner]. Those along each axis, longest step first; or None if one crosses the rows."""
    walks: dict[str, list[_Walk]] = {_OUTER: [], _INNER: []}
    moving = [dim for dim in range(1, len(size)) if size[dim] != 1 and stride[dim] != 0]
    for dim in sorted(moving, key=stride.__getitem__, reverse=True):
        if 0 < stride[dim] < inner:
            walks[_INNER].append(_Walk(dim, size[dim], stride[dim]))
        elif stride[dim] > 0 and stride[dim] % block == 0:
            walks[_OUTER].append(_Walk(dim, size[dim], stride[dim] // block))
        else:
            return None
    return walks


def _reach(walks: Sequence[_Walk]) -> Any:
    """How many elements lie from the first that is read to the last."""
    return 1 + sum((walk.size - 1) * walk.step for walk in walks)


def _overlap(walks: Sequence[_Walk]) -> bool:
    return any(walk.step < _reach(walks[index + 1 :]) for index, walk in enumerate(walks))


def _windows(view: Tensor, walks: dict[str, list[_Walk]]) -> tuple[Tensor, list[int]]:
    """Unfold [rows, outer, inner] once for each walk. Also returns which dimension of the result each one is."""
    dims: list[Any] = [0, _OUTER, _INNER]
    for axis, along in walks.items():
        for index, walk in enumerate(along):
            place, window = dims.index(axis), _reach(along[index + 1 :])
            view = view.narrow(place, 0, _reach(along[index:]))
            if window == walk.step:
                view = view.unflatten(place, (walk.size, window)).movedim(place + 1, -1)
            else:
                view = view.unfold(place, int(window), int(walk.step))
            dims[place] = walk.dim
            dims.append(axis)
        view = view.select(dims.index(axis), 0)
        dims.remove(axis)
    return view, dims
