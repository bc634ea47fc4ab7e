"""The entries to flash and memory-efficient attention that take the tokens before the heads.

As on a GPU, their dropout follows from the generator's seed and offset alone.
"""

import itertools
import math

import torch
import torch.nn.functional as F

from tests.fake_cuda.attention import Attention, check_aligned, efficient_attention, flash_attention
from tests.fake_cuda.stand_ins import OnHost, require

aten = torch.ops.aten


def draw_state(dropout, numbers):
    generator = torch.cuda.default_generators[0]
    state = torch.tensor([generator.initial_seed(), generator.get_offset()], dtype=torch.uint64).view(torch.int64)
    if dropout:
        generator.set_offset(generator.get_offset() + numbers + -numbers % 4)
    return state


def seed_of(*numbers):
    return hash(tuple(map(int, numbers))) % 2**62


def heads_first(tensor):
    return tensor.transpose(0, 1)[None]


def tokens_first(parts, like):
    return torch.empty_like(like).copy_(torch.cat(parts, 2)[0].transpose(0, 1))


def sequences(query, key, value, query_ends, key_ends, max_queries, max_keys, is_causal, scale=None, **window):
    """Yields each sequence's queries, and its attention."""
    require(query_ends is not None and query.ndim == 3, "the stand-in takes only sequences of variable length")
    require(query_ends.dtype == key_ends.dtype == torch.int32, "cu_seqlens must have dtype int32")
    require(len(query_ends) == len(key_ends) > 1, "batch size must be positive")
    require((query_ends[-1], key_ends[-1]) == (len(query), len(key)), "results would be left unwritten")
    require(max_queries > 1 or query.shape[1] == key.shape[1], "the log-sum-exp would have another layout")
    left, right = window.get("window_size_left"), 0 if is_causal else window.get("window_size_right")
    left, right = (size if size is not None and 0 <= size < max_keys else None for size in (left, right))
    if (left, right) != (None, None):
        left, right = (max_keys if size is None else size for size in (left, right))
    for ends in zip(itertools.pairwise(query_ends.tolist()), itertools.pairwise(key_ends.tolist()), strict=True):
        queries, keys = slice(*ends[0]), slice(*ends[1])
        attention = flash_attention(*map(heads_first, (query[queries], key[keys], value[keys])), False, scale)
        rows, columns = attention.scores.shape[2:]
        require(rows <= max_queries and columns <= max_keys, "a sequence is longer than max_q or max_k")
        if left is not None:
            visible = torch.ones(rows, columns, dtype=torch.bool).tril(columns - rows + right)
            attention.scores.masked_fill_(~visible.triu(columns - rows - left), -math.inf)
        yield queries, attention


def flash(query, key, value, query_ends, key_ends, max_queries, max_keys, dropout, is_causal, debug, **options):
    found = list(sequences(query, key, value, query_ends, key_ends, max_queries, max_keys, is_causal, **options))
    state = draw_state(dropout, len(found) * query.shape[1] * 32)
    parts = [attention.forward(dropout, seed_of(*state, queries.start)) for queries, attention in found]
    results, sums, _ = zip(*parts, strict=True)
    unused = torch.zeros((), dtype=torch.uint64)
    return tokens_first(results, query), torch.cat(sums, 2)[0], state.view(torch.uint64), unused, query.new_empty(0)


def flash_backward(gradient, query, key, value, result, logsumexp, *rest, **options):
    *lengths, dropout, is_causal, state, _ = rest
    require(state.dtype == torch.uint64 and state.ndim == 1, "rng_state must be uint64[2], on the device")
    require(logsumexp.is_contiguous(), "the kernel reads the log-sum-exp as if it were contiguous")
    require(logsumexp.shape == (query.shape[1], len(query)), "the log-sum-exp must be [heads, tokens]")
    parts = []
    for queries, attention in sequences(query, key, value, *lengths, is_causal, **options):
        saved = heads_first(gradient[queries]), heads_first(result[queries]), logsumexp[None, :, queries]
        parts.append(attention.backward(*saved, dropout, seed_of(*state.view(torch.int64), queries.start)))
    return tuple(map(tokens_first, zip(*parts, strict=True), (query, key, value)))


def masked_attention(query, key, value, bias, query_ends, mask_type, scale):
    """Mask type 1 is causal from the upper left corner, and 2 from the lower right."""
    require(query_ends is None, "the stand-in takes no sequences of variable length")
    require(query.dtype != torch.float64, "cutlassF: no kernel found to launch!")
    operands = [tensor.transpose(1, 2) for tensor in (query, key, value)]
    efficient_attention(*operands, bias, False, scale)  # for its checks
    return Attention(*operands, bias, (None, 0, key.shape[1] - query.shape[1])[mask_type], scale)


def efficient(query, key, value, bias, query_ends, key_ends, max_queries, max_keys, *rest, scale=None):
    dropout, mask_type, *needs_logsumexp = rest
    attention = masked_attention(query, key, value, bias, query_ends, mask_type, scale)
    state = draw_state(dropout, attention.scores.numel())
    result, logsumexp, _ = attention.forward(dropout, seed_of(*state))
    logsumexp = F.pad(logsumexp, (0, -query.shape[1] % 32), value=math.inf)
    logsumexp = logsumexp if any(needs_logsumexp) else logsumexp[..., :0]
    result = result.transpose(1, 2).to(query.dtype).contiguous()
    return result, logsumexp, *map(OnHost, state), query.shape[1], key.shape[1]


def efficient_backward(gradient, query, key, value, bias, result, query_ends, *rest, scale=None):
    *_, logsumexp, dropout, seed, offset, mask_type, bias_needs_gradient = rest
    require(not bias_needs_gradient, "the stand-in gives the bias no gradient")
    require(result.is_contiguous(), "the kernel reads its result in the layout that it gave it")
    require(logsumexp.shape[2] % 32 == 0, "the kernel reads the log-sum-exp with its padding")
    check_aligned("logsumexp", logsumexp)
    attention = masked_attention(query, key, value, bias, query_ends, mask_type, scale)
    saved = gradient.transpose(1, 2), result.transpose(1, 2), logsumexp[..., : query.shape[1]]
    *gradients, _ = attention.backward(*saved, dropout, seed_of(seed, offset))
    return *(tensor.transpose(1, 2).to(query.dtype).contiguous() for tensor in gradients), None


KERNELS = {
    aten._flash_attention_forward.default: flash,
    aten._flash_attention_backward.default: flash_backward,
    aten._efficient_attention_forward.default: efficient,
    aten._efficient_attention_backward.default: efficient_backward,
}
