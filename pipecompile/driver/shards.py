"""Put together a batch of which each replica has loaded only its own rows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from pipecompile.capture.batch import Axes

Padding = Mapping[str | int, float]


def joined(parts: Sequence[Any], axes: Axes, padding: Padding, name: Any = "the batch") -> Any:
    """Tensors are concatenated, within any dictionaries, tuples and lists. All else must be equal."""
    first = parts[0]
    if isinstance(first, Mapping) and all(isinstance(part, Mapping) and part.keys() == first.keys() for part in parts):
        return {key: joined([part[key] for part in parts], axes, padding, key) for key in first}
    if isinstance(first, (tuple, list)) and all(
        type(part) is type(first) and len(part) == len(first) for part in parts
    ):
        items = [joined(each, axes, padding, index) for index, each in enumerate(zip(*parts, strict=True))]
        return type(first)(*items) if hasattr(first, "_fields") else type(first)(items)
    if all(isinstance(part, Tensor) for part in parts):
        if (axis := axes.get(name, 0)) is not None and first.ndim:
            return _concatenated(parts, axis % first.ndim, padding.get(name), name)
        if all(torch.equal(part, first) for part in parts):
            return first
    elif not any(isinstance(part, (Tensor, Mapping, tuple, list)) for part in parts) and all(
        part == first for part in parts
    ):
        return first
    raise ValueError(
        f"{name!r} differs between the replicas, and is not a tensor with rows. Leave it out, and add the whole "
        "batch's value after join_batch()."
    )


def _concatenated(parts: Sequence[Tensor], axis: int, fill: float | None, name: Any) -> Tensor:
    others = {(part.dtype, *(size for at, size in enumerate(part.shape) if at != axis)) for part in parts}
    if len(others) == 1:
        return torch.cat(list(parts), axis)
    if fill is None or len({(part.dtype, part.ndim) for part in parts}) > 1:
        found = " and ".join(dict.fromkeys(f"{part.dtype}{list(part.shape)}" for part in parts))
        raise ValueError(
            f"the replicas' {name!r} are {found}, which do not fit together. Pad them to one length, or give the "
            f"value to pad with on the right: join_batch(batch, padding={{{name!r}: 0}})."
        )
    shape = [
        (sum if at == axis else max)(sizes)
        for at, sizes in enumerate(zip(*(part.shape for part in parts), strict=True))
    ]
    whole = parts[0].new_full(shape, fill)
    for part, room in zip(parts, whole.split([part.shape[axis] for part in parts], axis), strict=True):
        room[tuple(map(slice, part.shape))] = part
    return whole
