"""Put together a batch of which each replica has loaded only its own rows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pipecompile.capture.batch import Axes

Padding = Mapping[str | int, float]
_Path = tuple[Any, ...]
"""The keys and indices that lead to a value."""


def joined(parts: Sequence[Any], axes: Axes, padding: Padding) -> Any:
    """Tensors are concatenated, within any dictionaries, tuples and lists. All else must be equal."""
    paths: list[_Path] = []

    def join(parts: Sequence[Any], path: _Path) -> Any:
        first, name = parts[0], path[-1] if path else "the batch"
        if all(isinstance(part, Mapping) and part.keys() == first.keys() for part in parts):
            return {key: join([part[key] for part in parts], (*path, key)) for key in first}
        is_sequence = isinstance(first, (tuple, list))
        if is_sequence and all(type(part) is type(first) and len(part) == len(first) for part in parts):
            items = [join(column, (*path, index)) for index, column in enumerate(zip(*parts, strict=True))]
            return type(first)(*items) if hasattr(first, "_fields") else type(first)(items)
        if all(isinstance(part, Tensor) for part in parts):
            paths.append(path)
            axis = _entry(axes, path, 0)
            if axis is not None and first.ndim:
                return _concatenated(parts, axis % first.ndim, _entry(padding, path, None), name)
        if all(_is_same(part, first) for part in parts):
            return first
        raise ValueError(
            f"{name!r} differs between the replicas, and is not a tensor with rows. Leave it out, and add the whole "
            "batch's value after join_batch()."
        )

    whole = join(parts, ())
    known_names = {name for path in paths for name in _names(path)}
    unmatched = [key for key, axis in axes.items() if axis != 0 and key not in known_names]
    unnamed = [path for path in paths if not any(isinstance(key, str) for key in path)]
    if unmatched and unnamed:
        raise ValueError(
            f"batch_axes names {unmatched[0]!r}, and join_batch() cannot tell which tensor that is. Pass it a "
            "dictionary with the names of the model's arguments as keys."
        )
    return whole


def _names(path: _Path) -> list[Any]:
    """As in `batch_axes`, a container's name covers what it holds, and "a.b" goes inside. The closest comes first."""
    names = []
    for start in range(len(path)):
        for stop in range(len(path), start, -1):
            keys = path[start:stop]
            names.append(keys[0] if len(keys) == 1 else ".".join(map(str, keys)))
    return names


def _entry(table: Mapping[Any, Any], path: _Path, default: Any) -> Any:
    return next((table[name] for name in _names(path) if name in table), default)


def _is_same(part: Any, first: Any) -> bool:
    if isinstance(part, Tensor) and isinstance(first, Tensor):
        return torch.equal(part, first)
    if isinstance(part, np.ndarray) or isinstance(first, np.ndarray):
        return np.array_equal(part, first)
    containers = (Tensor, Mapping, tuple, list)
    if isinstance(part, containers) or isinstance(first, containers):
        return False
    return bool(part == first)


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
    shape = [max(part.shape[at] for part in parts) for at in range(parts[0].ndim)]
    shape[axis] = sum(part.shape[axis] for part in parts)
    whole = parts[0].new_full(shape, fill)
    for part, room in zip(parts, whole.split([part.shape[axis] for part in parts], axis), strict=True):
        room[tuple(map(slice, part.shape))] = part
    return whole
