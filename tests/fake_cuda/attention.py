"""The three fused attention kernels: what each demands of its operands, and the layout of its results.

As on a GPU, the backward kernels trust the result, the log-sum-exp and the seed that the forward kernels left.
"""

import math

import torch
import torch.nn.functional as F

from tests.fake_cuda.stand_ins import OnHost, require

aten = torch.ops.aten
ALIGNMENT = 16
"""In bytes."""


class Attention:
    """The plain formula, in float32. `diagonal` is that of the causal mask, if there is one."""

    def __init__(self, query, key, value, bias, diagonal, scale):
        self.groups = query.shape[1] // key.shape[1]
        self.query = query.float()
        self.key, self.value = (each.float().repeat_interleave(self.groups, 1) for each in (key, value))
        self.scale = query.shape[-1] ** -0.5 if scale is None else scale
        self.scores = self.query @ self.key.mT * self.scale
        if bias is not None:
            self.scores += bias
        if diagonal is not None:
            visible = torch.ones(self.scores.shape[-2:], dtype=torch.bool).tril(diagonal)
            self.scores.masked_fill_(~visible, -math.inf)

    def forward(self, dropout, seed=None):
        """Returns the result, the log-sum-exp and the seed. A query that sees no key gives zeros."""
        if seed is None:
            seed = torch.randint(2**62, ()) if dropout else torch.tensor(0)
        sees_nothing = self.scores.isneginf().all(-1)
        weights = self.scores.softmax(-1).masked_fill(sees_nothing[..., None], 0)
        logsumexp = self.scores.logsumexp(-1).masked_fill(sees_nothing, 0)
        return (weights * self.kept(dropout, seed)) @ self.value, logsumexp, seed

    def backward(self, gradient, result, logsumexp, dropout, seed):
        """Returns the gradients of the query, the key, the value and the bias."""
        gradient, kept = gradient.float(), self.kept(dropout, seed)
        weights = (self.scores - logsumexp[..., None]).exp()
        of_scores = weights * (gradient @ self.value.mT * kept - (gradient * result).sum(-1, keepdim=True))
        of_key, of_value = of_scores.mT @ self.query * self.scale, (weights * kept).mT @ gradient
        of_key, of_value = (each.unflatten(1, (-1, self.groups)).sum(2) for each in (of_key, of_value))
        return of_scores @ self.key * self.scale, of_key, of_value, of_scores

    def kept(self, dropout, seed):
        if not dropout:
            return 1.0
        generator = torch.Generator().manual_seed(int(seed))
        return (torch.rand(self.scores.shape, generator=generator) >= dropout) / (1 - dropout)


def check_aligned(name, tensor):
    require(tensor.stride(-1) == 1 or tensor.shape[-1] == 1, f"{name}: last dimension must be contiguous")
    require(tensor.data_ptr() % ALIGNMENT == 0, f"{name}: misaligned address")
    for size, stride in zip(tensor.shape[:-1], tensor.stride(), strict=False):
        is_aligned = size == 1 or stride * tensor.itemsize % ALIGNMENT == 0
        require(is_aligned, f"{name} is not correctly aligned: its strides are {tensor.stride()}")


def check_operands(query, key, value):
    require(query.ndim == key.ndim == value.ndim == 4, "query, key and value must have four dimensions")
    require(query.dtype == key.dtype == value.dtype, "query, key and value must have the same dtype")
    require(query.shape[0] == key.shape[0] == value.shape[0], "query, key and value must have the same batch size")
    require(query.shape[1] % key.shape[1] == 0, "the key's heads must divide the query's")
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        check_aligned(name, tensor)


def laid_out_like(tensor, values):
    """With the axes in the same order in memory."""
    order = sorted(range(3), key=lambda axis: -tensor.stride(axis) or -math.inf)
    return torch.empty_permuted(values.shape, (*order, 3), dtype=tensor.dtype).copy_(values)


def heads_inside(values, dtype):
    """Laid out as [batch, length, heads, features]."""
    return torch.empty_permuted(values.shape, (0, 2, 1, 3), dtype=dtype).copy_(values)


def efficient_attention(query, key, value, bias, is_causal, scale):
    check_operands(query, key, value)
    takes_groups = torch.__version__ >= "2.14"
    require(takes_groups or query.shape[1] == key.shape[1], "query and key must have the same number of heads")
    if bias is not None:
        require(bias.dtype == query.dtype, "invalid dtype for bias - should match query's dtype")
        require(bias.shape == (*query.shape[:3], key.shape[2]), f"attn_bias: wrong shape {list(bias.shape)}")
        check_aligned("attn_bias", bias)
    return Attention(query, key, value, bias, 0 if is_causal else None, scale)


def efficient(query, key, value, bias, needs_logsumexp, dropout=0.0, is_causal=False, *, scale=None):
    result, logsumexp, seed = efficient_attention(query, key, value, bias, is_causal, scale).forward(dropout)
    logsumexp = F.pad(logsumexp, (0, -query.shape[2] % 32)) if needs_logsumexp else logsumexp[..., :0]
    return heads_inside(result, query.dtype), logsumexp, OnHost(seed), OnHost(torch.tensor(0))


def efficient_backward(
    gradient, query, key, value, bias, result, logsumexp, seed, offset, dropout, wanted, is_causal=False, *, scale=None
):
    attention = efficient_attention(query, key, value, bias, is_causal, scale)
    require(result.transpose(1, 2).is_contiguous(), "the kernel reads its result in the layout that it gave it")
    check_aligned("logsumexp", logsumexp)
    *gradients, of_bias = attention.backward(gradient, result, logsumexp[..., : query.shape[2]], dropout, seed)
    keys = key.shape[2]
    of_bias = F.pad(of_bias.to(query.dtype), (0, -keys % 16))[..., :keys] if wanted[3] else None
    return *(heads_inside(each, query.dtype) for each in gradients), of_bias


def flash_attention(query, key, value, is_causal, scale):
    """Its causal mask ends in the lower right corner, where the others' begins in the upper left."""
    check_operands(query, key, value)
    require(query.itemsize == 2, "FlashAttention only supports fp16 and bf16")
    require(query.shape[3] == key.shape[3] == value.shape[3] <= 256, "heads must have one size, of at most 256")
    require(query.shape[3] % 8 == 0, "the size of a head must be a multiple of 8")
    return Attention(query, key, value, None, key.shape[2] - query.shape[2] if is_causal else None, scale)


def flash(query, key, value, dropout=0.0, is_causal=False, return_debug_mask=False, *, scale=None):
    result, logsumexp, seed = flash_attention(query, key, value, is_causal, scale).forward(dropout)
    state, unused = seed.repeat(2).view(torch.uint64), torch.zeros((), dtype=torch.uint64)
    lengths = query.shape[2], key.shape[2]
    return laid_out_like(query, result), logsumexp, None, None, *lengths, state, unused, query.new_empty(0)


def flash_backward(gradient, query, key, value, result, logsumexp, *rest, scale=None):
    _, _, queries, keys, dropout, is_causal, state, _ = rest
    require((queries, keys) == (query.shape[2], key.shape[2]), "max_q and max_k are not the lengths")
    check_aligned("out", result)
    attention = flash_attention(query, key, value, is_causal, scale)
    gradients = attention.backward(gradient, result, logsumexp, dropout, state.view(torch.int64)[0])
    return tuple(map(laid_out_like, (query, key, value), gradients))


def cudnn_attention(query, key, value, bias, is_causal, scale):
    check_operands(query, key, value)
    require(query.itemsize == 2, "cuDNN's attention only supports fp16 and bf16")
    require(bias is None or bias.is_floating_point(), "cuDNN's attention takes no boolean mask")
    return Attention(query, key, value, bias, 0 if is_causal else None, scale)


def cudnn(query, key, value, bias, needs_logsumexp, dropout=0.0, is_causal=False, debug=False, *, scale=None):
    result, logsumexp, seed = cudnn_attention(query, key, value, bias, is_causal, scale).forward(dropout)
    logsumexp = logsumexp[..., None] if needs_logsumexp else None
    lengths = query.shape[2], key.shape[2]
    return laid_out_like(query, result), logsumexp, None, None, *lengths, seed, torch.tensor(0), None


def cudnn_backward(gradient, query, key, value, result, logsumexp, seed, offset, bias, *rest, scale=None):
    _, _, queries, keys, dropout, is_causal = rest
    require((queries, keys) == (query.shape[2], key.shape[2]), "max_q and max_k are not the lengths")
    check_aligned("out", result)
    attention = cudnn_attention(query, key, value, bias, is_causal, scale)
    gradients = attention.backward(gradient, result, logsumexp[..., 0], dropout, seed)
    return tuple(map(laid_out_like, (query, key, value), gradients))


KERNELS = {
    aten._scaled_dot_product_efficient_attention.default: efficient,
    aten._scaled_dot_product_efficient_attention_backward.default: efficient_backward,
    aten._scaled_dot_product_flash_attention.default: flash,
    aten._scaled_dot_product_flash_attention_backward.default: flash_backward,
    aten._scaled_dot_product_cudnn_attention.default: cudnn,
    aten._scaled_dot_product_cudnn_attention_backward.default: cudnn_backward,
}
