"""Twins of the kernels that refuse, or mishandle, a batch of no samples. A micro-batch without images is one."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from pipecompile.compat.dispatcher import schema, tree_map_only

_ATTENTION = ("flash_attention_for_cpu", "flash_attention", "efficient_attention", "cudnn_attention")
_NAMES = (
    *(f"_scaled_dot_product_{kernel}{suffix}" for kernel in _ATTENTION for suffix in ("", "_backward")),
    *("native_group_norm", "native_group_norm_backward"),
    *("_native_batch_norm_legit_no_training", "_native_batch_norm_legit.no_stats", "native_batch_norm_backward"),
    *("pixel_shuffle", "pixel_unshuffle", "_fft_r2c", "_fft_c2c", "_fft_c2r"),
)
_EXTREMES = ("max", "min", "amax", "amin")
_library = torch.library.Library("pipecompile", "FRAGMENT")


def _run(operator: Any, first: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Without samples a result is empty, or else a sum over them."""
    if first.numel():
        return operator(first, *args, **kwargs)
    args, kwargs = tree_map_only(Tensor, lambda tensor: tensor.to("meta"), ((first, *args), kwargs))
    results = _SHAPES.get(operator, operator)(*args, **kwargs)
    return tree_map_only(Tensor, partial(torch.zeros_like, device=first.device), results)


def _batch_norm_gradients(gradient: Tensor, given: Tensor, weight: Tensor | None, *others: Any) -> Any:
    by_channel = given.new_empty(given.shape[1]) if weight is None else weight
    results = zip((given, by_channel, by_channel), others[-1], strict=True)
    return tuple(result if is_wanted else None for result, is_wanted in results)


def _extreme(given: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    return given.sum(dim, keepdim, dtype=given.dtype)


_SHAPES: dict[Any, Any] = {
    torch.ops.aten.native_batch_norm_backward.default: _batch_norm_gradients,
    **{getattr(torch.ops.aten, name).default: _extreme for name in _EXTREMES},
}
"""In place of the meta kernels that need a sample too."""


def _twin_of(operator: Any) -> Any:
    qualified, _, signature = str(schema(operator)).partition("(")
    name = "unless_empty_" + qualified.removeprefix("aten::").lstrip("_").replace(".", "_")
    tags = [tag for tag in operator.tags if tag == torch.Tag.nondeterministic_seeded]
    _library.define(f"{name}({signature}", tags=tags)
    _library.impl(name, partial(_run, operator), "CompositeExplicitAutograd")
    return getattr(torch.ops.pipecompile, name).default


def _operator(name: str) -> Any:
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet), overload or "default")


UNLESS_EMPTY = {operator: _twin_of(operator) for operator in map(_operator, _NAMES)}
EXTREME_OR_ZERO = {operator: _twin_of(operator) for operator in map(_operator, _EXTREMES)}
"""Nothing has no extreme, so these serve only where the result is then ignored."""
