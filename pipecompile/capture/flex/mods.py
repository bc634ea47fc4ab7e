"""Apply a `mask_mod` or a `score_mod`, which is written for one element, to all rows, heads, queries and keys."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pipecompile.capture.fake_tensors import FakeTensors
from pipecompile.compat import dispatcher, tracing
from pipecompile.compat.flex import Mod, outside_vmap, vmap_unexpanded

_FILLS: dict[Any, Callable[..., Tensor]] = {
    Tensor.new_ones: torch.ones,
    Tensor.new_zeros: torch.zeros,
    Tensor.new_full: torch.full,
}


def apply_mod(mod: Mod, indices: Sequence[Tensor], fakes: FakeTensors, scores: Tensor | None = None) -> Tensor:
    """The result as [rows, heads, queries, keys], with size 1 for each of the four `indices` that it does not read.

    lambda b, h, q, k: document[b, q] == document[b, k]   gives   [rows, 1, queries, keys]

    If the mod returns its score as it is, this returns `scores` itself.
    """
    is_identity = False

    def over(chosen: tuple[Tensor, ...], *score: Tensor) -> Tensor:
        nonlocal is_identity
        if len(chosen) < len(indices):
            return vmap_unexpanded(lambda index, *part: over((*chosen, index), *part), indices[len(chosen)], *score)
        result = mod(*score, *chosen)
        if not isinstance(result, Tensor) or result.ndim:
            raise ValueError("a mask_mod or score_mod must return a tensor without axes")
        is_identity = any(result is given for given in score)
        return _traced(result, fakes)

    with _Elements(fakes):
        result = over(()) if scores is None else over((), scores)
    return scores if scores is not None and is_identity else result


class _Elements(TorchFunctionMode):
    """Takes the place of the trace's other function modes, which do not know `vmap`'s tensors."""

    def __init__(self, fakes: FakeTensors) -> None:
        super().__init__()
        self._fakes = fakes

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with tracing.without_function_modes():
            args, kwargs = dispatcher.tree_map_only(Tensor, partial(_traced, fakes=self._fakes), (args, kwargs or {}))
            if func is Tensor.__getitem__:
                return _look_up(*args)
            if func in _FILLS:  # `and_masks` begins with `b.new_ones(())`, which would give each row a mask of its own
                like, *rest = args
                return _FILLS[func](*rest, **{"dtype": like.dtype, "device": like.device} | kwargs)
            return func(*args, **kwargs)


def _traced(tensor: Tensor, fakes: FakeTensors) -> Tensor:
    """A mod may capture a real tensor."""
    if tracing.is_vmapped(tensor) or tracing.is_wrapped(tensor):
        return tensor
    with tracing.without_function_modes(), outside_vmap():
        return fakes.swap(tensor)


def _look_up(table: Tensor, index: Any) -> Tensor:
    """`table[index]`, which would read a tensor without axes as a Python number."""
    entries = tuple(index) if isinstance(index, (tuple, list)) else (index,)
    has_tensors = any(isinstance(entry, Tensor) for entry in entries)
    if not has_tensors or any(entry is None or entry is Ellipsis for entry in entries):
        return table[index]
    if not all(isinstance(entry, Tensor) for entry in entries):
        table = table[tuple(slice(None) if isinstance(entry, Tensor) else entry for entry in entries)]
    remaining = [entry for entry in entries if isinstance(entry, (Tensor, slice))]
    return torch.ops.aten.index.Tensor(table, [entry if isinstance(entry, Tensor) else None for entry in remaining])
