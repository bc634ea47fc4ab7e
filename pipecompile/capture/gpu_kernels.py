"""What a trace on the CPU calls where it stands for one on a GPU, so that a plan prices and saves what the GPU would.

The CPU spells attention out if it has dropout, a learned mask, or values of another size than the keys, and then saves
every score. `ops/cuda_kernels.py` lets the fused call run. Its autocast also widens fewer operators; that changes
results, so it is imitated only in graphs that are planned and never run.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

import pipecompile.ops.cuda_kernels  # noqa: F401
from pipecompile.compat.dispatcher import tree_map_only
from pipecompile.ir.dtypes import is_half

EFFICIENT_KERNEL = "_scaled_dot_product_efficient_attention"
"""Of CUDA's fused kernels it takes the most calls. All save the same, and are priced alike."""
FEATURE_STEP = 8


def _in_float32(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """As under CUDA's autocast."""
    has_dtype = any(isinstance(argument, torch.dtype) for argument in (*args, *kwargs.values()))
    if not torch.is_autocast_enabled("cpu") or has_dtype or kwargs.get("out") is not None:
        return NotImplemented
    args, kwargs = tree_map_only(Tensor, lambda x: x.float() if is_half(x.dtype) else x, (args, kwargs))
    return function(*args, **kwargs)


_ARITHMETIC = ("pow", "square", "exp", "log", "rsqrt", "sum", "cumsum")
_WIDENED = (
    *(getattr(owner, name) for owner in (torch, Tensor) for name in _ARITHMETIC),
    *(getattr(owner, name) for owner in (torch, Tensor, F) for name in ("softmax", "log_softmax")),
    *(Tensor.__pow__, F.softplus, F.layer_norm, F.group_norm),
)
"""Of the functions that only CUDA's autocast runs in float32, those that models apply to activations."""
CUDA_AUTOCAST: dict[Callable[..., Any], Callable[..., Any]] = {
    function: partial(_in_float32, function) for function in _WIDENED
}
"""As in `substitutes.py`."""


def has_efficient_kernel(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> bool:
    """Whether CUDA would fuse this call of `scaled_dot_product_attention`."""
    if not torch.backends.cuda.mem_efficient_sdp_enabled() or not 0 <= dropout_p < 1:
        return False
    dtypes = {_dtype(operand) for operand in (query, key, value)}
    if len(dtypes) > 1 or not dtypes <= {torch.float16, torch.bfloat16, torch.float32}:
        return False
    if attn_mask is not None and (is_causal or _dtype(attn_mask) not in (torch.bool, *dtypes)):
        return False
    if any(operand.stride(-1) != 1 for operand in (query, key, value, attn_mask) if operand is not None):
        return False
    has_heads = key.shape[1] == query.shape[1] or (enable_gqa and query.shape[1] % key.shape[1] == 0)
    is_aligned = query.shape[3] % FEATURE_STEP == 0 and value.shape[3] % FEATURE_STEP == 0
    is_matched = key.shape[:3] == value.shape[:3] and (key.shape[0], key.shape[3]) == (query.shape[0], query.shape[3])
    return bool(has_heads and is_aligned and is_matched)


def efficient_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> Tensor:
    query, key, value = (operand.to(_dtype(operand)) for operand in (query, key, value))
    if (groups := query.shape[1] // key.shape[1]) > 1:
        key, value = (operand.unsqueeze(2).expand(-1, -1, groups, -1, -1).flatten(1, 2) for operand in (key, value))
    bias = attn_mask
    if bias is not None:
        if bias.dtype is torch.bool:
            bias = torch.where(bias, query.new_zeros(()), -math.inf)
        bias = bias.to(query.dtype).expand(*query.shape[:3], key.shape[2])
    kernel = getattr(torch.ops.aten, EFFICIENT_KERNEL)
    return kernel(query, key, value, bias, True, dropout_p, is_causal, scale=scale)[0]


def _dtype(operand: Tensor) -> torch.dtype:
    """After autocast."""
    is_cast = torch.is_autocast_enabled("cpu") and operand.is_floating_point() and operand.dtype is not torch.float64
    return torch.get_autocast_dtype("cpu") if is_cast else operand.dtype
