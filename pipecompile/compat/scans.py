"""PyTorch's `associative_scan`, which Mamba's mixers call only while they are compiled."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from pipecompile.utils.attributes import patched


@contextmanager
def refusing_scans(error: Callable[[str, str], Exception]) -> Iterator[None]:
    """Raise `error(cause, way_out)` as soon as a scan begins.

    Its recursion takes seconds to trace for each layer, and then fixes the number of rows.
    """
    module = importlib.import_module("torch._higher_order_ops.associative_scan")

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise error("associative_scan cannot be traced", "Write the scan with cumsum or cumprod, or as a loop")

    with patched(module, {"generic_associative_scan": refuse}):
        yield


@contextmanager
def doubling_scans() -> Iterator[None]:
    """Trace a scan instead, where the module around it cannot run eagerly. One trace serves a factor of 2 in length."""
    module = importlib.import_module("torch._higher_order_ops.associative_scan")
    with patched(module, {"associative_scan": _doubling_scan}):
        yield


def _doubling_scan(
    combine_fn: Callable[[Any, Any], Any], xs: Any, dim: int, reverse: bool = False, combine_mode: str = "pointwise"
) -> Any:
    """Hillis and Steele's: in round k each element takes in the one 2**k before it. All sizes stay the same."""

    def turned(value: Tensor) -> Tensor:
        return value.flip(0) if reverse else value

    def after(offset: int, values: Any) -> Any:
        positions = torch.arange(length, device=first.device)
        earlier = tree_map(lambda value: value.index_select(0, (positions - offset).clamp(min=0)), values)
        return tree_map(
            lambda new, old: torch.where((positions >= offset).view(-1, *[1] * (old.ndim - 1)), new, old),
            combine(earlier, values),
            values,
        )

    first = tree_leaves(xs)[0]
    combine = combine_fn if combine_mode == "pointwise" else torch.vmap(combine_fn)
    values, length, offset = tree_map(lambda value: turned(value.movedim(dim, 0)), xs), first.shape[dim], 1
    while offset < length:
        values, offset = after(offset, values), 2 * offset
    return tree_map(lambda value: turned(value).movedim(0, dim), values)
