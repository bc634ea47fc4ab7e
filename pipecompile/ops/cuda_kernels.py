"""CPU kernels for the operators that PyTorch has only for CUDA, and that a trace for a GPU holds on any machine.

Such a trace is mostly made to be planned. With these it also runs, though attention then holds all its scores at once.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from pipecompile.compat.dispatcher import has_cpu_kernel

LOGSUMEXP_STEP = 32
"""The efficient kernel pads its log-sum-exp to a multiple of this many queries."""


def _rms_norm_backward(
    gradient: Tensor, x: Tensor, shape: Sequence[int], rstd: Tensor, weight: Tensor | None, wanted: Sequence[bool]
) -> tuple[Tensor | None, Tensor | None]:
    gradient, normalized = _widened(gradient).contiguous(), x.contiguous() * rstd
    scaled = gradient if weight is None else gradient * weight
    along = (scaled * normalized).mean(list(range(-len(shape), 0)), keepdim=True)
    of_x = ((scaled - normalized * along) * rstd).to(x.dtype) if wanted[0] else None
    of_weight = (gradient * normalized).reshape(-1, *shape).sum(0).to(x.dtype) if wanted[1] else None
    return of_x, of_weight


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    needs_logsumexp: bool,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    scores = _scores(query, key, bias, is_causal, scale)
    logsumexp = scores.logsumexp(-1)
    logsumexp.masked_fill_(logsumexp.isneginf(), 0)  # a query that sees no key gives zeros
    seed = torch.randint(2**62, (), device="cpu") if dropout_p else query.new_zeros((), dtype=torch.long)
    out = (_probabilities(scores) * _kept(scores, dropout_p, seed)) @ _widened(value)
    padded = F.pad(logsumexp, (0, -query.shape[2] % LOGSUMEXP_STEP)) if needs_logsumexp else logsumexp[..., :0]
    return _heads_inside(out, query.dtype), padded, seed, torch.zeros_like(seed)


def _attention_backward(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    out: Tensor,
    logsumexp: Tensor,
    seed: Tensor,
    offset: Tensor,
    dropout_p: float,
    wanted: Sequence[bool],
    is_causal: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Tensor | None, ...]:
    probabilities = _probabilities(_scores(query, key, bias, is_causal, scale))
    gradient, kept = _widened(gradient), _kept(probabilities, dropout_p, seed)
    weighted = gradient @ _widened(value).mT * kept * probabilities
    of_scores = weighted - probabilities * weighted.sum(-1, keepdim=True)
    of_products = of_scores * _scale(query, scale)
    gradients = of_products @ _widened(key), of_products.mT @ _widened(query), (probabilities * kept).mT @ gradient

    of_bias, keys = None, key.shape[2]
    if bias is not None and wanted[3]:  # the kernel pads its rows too
        of_bias = F.pad(of_scores.to(bias.dtype), (0, -keys % 16))[..., :keys]
    return *(_heads_inside(part, query.dtype) for part in gradients), of_bias


def _scores(query: Tensor, key: Tensor, bias: Tensor | None, is_causal: bool, scale: float | None) -> Tensor:
    scores = _widened(query) @ _widened(key).mT * _scale(query, scale)
    if bias is not None:
        scores += bias
    if is_causal:
        scores.masked_fill_(scores.new_ones(scores.shape[-2:], dtype=torch.bool).triu(1), -math.inf)
    return scores


def _probabilities(scores: Tensor) -> Tensor:
    return scores.softmax(-1).masked_fill(scores.isneginf().all(-1, keepdim=True), 0)


def _scale(query: Tensor, scale: float | None) -> float:
    return query.shape[-1] ** -0.5 if scale is None else scale


def _kept(scores: Tensor, dropout_p: float, seed: Tensor) -> Tensor | float:
    if not dropout_p:
        return 1.0
    generator = torch.Generator().manual_seed(int(seed))
    return (torch.rand(scores.shape, generator=generator, device="cpu") >= dropout_p) / (1 - dropout_p)


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _heads_inside(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """[rows, heads, tokens, features], laid out with each token's heads together."""
    return torch.empty_permuted(tensor.shape, (0, 2, 1, 3), dtype=dtype, device="cpu").copy_(tensor)


_library = torch.library.Library("aten", "IMPL")
for _name, _kernel in (
    ("_fused_rms_norm_backward", _rms_norm_backward),
    ("_scaled_dot_product_efficient_attention", _attention),
    ("_scaled_dot_product_efficient_attention_backward", _attention_backward),
):
    if not has_cpu_kernel(f"aten::{_name}"):
        _library.impl(_name, _kernel, "CPU")
