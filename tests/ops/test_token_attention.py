"""Attention over ranges of keys gives what dense attention gives under the same mask."""

import itertools
import math
import random

import pytest
import torch

from pipecompile.ops.token_attention import TOKEN_ATTENTION, TOKEN_ATTENTION_BACKWARD

pytestmark = pytest.mark.models

TOLERANCES = {torch.float64: 1e-10, torch.float32: 1e-4, torch.bfloat16: 3e-2}
WINDOWS = {"causal": (999, 0), "bidirectional": (999, 999), "sliding": (20, 0), "two-sided": (9, 9)}
SHAPES = [*WINDOWS, "odd"]


def draw_ranges(rng, shape, lengths=(1, 1, 2, 7, 19, 33, 70, 150)):
    """Documents, some with queries behind them that nobody sees, and some with queries before them that see nothing."""
    if shape == "odd":
        tokens = rng.choice((1, 5, 90))
        limits = [sorted(rng.choices(range(tokens + 1), k=2))]
        while len(limits) < tokens:
            moved = [min(limit + rng.randint(0, 1), tokens) for limit in limits[-1]]
            limits.append(sorted(moved if rng.random() < 0.9 else rng.choices(range(tokens + 1), k=2)))
    else:
        (left, right), limits, is_padded = WINDOWS[shape], [], rng.random() < 0.5
        for length in rng.choices(lengths, k=rng.randint(1, 4)):
            limits += [(0, 0)] * (is_padded * rng.choice((0, 0, 2)))
            start, stop = len(limits), len(limits) + length
            for own in range(start, stop + is_padded * rng.choice((0, 1, 25))):
                limits.append((min(max(start, own - left), stop), min(stop, own + right + 1)))
    return torch.tensor([(own, *limit) for own, limit in enumerate(limits)])


def draw_operands(rng, tokens, dtype, device, features=16, value_features=16):
    """The query, the key, the value and the result's gradient, in various layouts."""
    key_heads = rng.choice((1, 2, 4))
    operands = []
    for heads, width in ((4, features), (key_heads, features), (key_heads, value_features), (4, value_features)):
        step = rng.choice((1, 3))
        if rng.random() < 0.5:
            operands.append(torch.randn(1, tokens, heads * step, width).to(device, dtype)[:, :, :heads].transpose(1, 2))
        else:
            operands.append(torch.randn(1, heads, tokens, width * step).to(device, dtype)[..., :width])
    return operands


def dense(query, key, value, gradient, ranges, scale, kept=1.0):
    query, key, value = leaves = [operand.cpu().double().requires_grad_() for operand in (query, key, value)]
    key, value = (operand.repeat_interleave(query.shape[1] // key.shape[1], 1) for operand in (key, value))
    visible = (ranges[:, 1:2] <= ranges[:, 0]) & (ranges[:, 0] < ranges[:, 2:])
    scores = query @ key.mT * (scale or query.shape[3] ** -0.5)
    out = (scores.masked_fill(~visible, -1e30).softmax(-1) * visible * kept) @ value
    return out.detach(), *torch.autograd.grad(out, leaves, gradient.cpu().double())


def whole(query, key, value, gradient, ranges, scale, dropout=0.0):
    ranges = ranges + 1000
    out, *saved = TOKEN_ATTENTION(query, key, value, ranges, None, 1, dropout, scale)
    assert saved[0].is_contiguous() and saved[0].shape == query.shape[:3]
    return out, *TOKEN_ATTENTION_BACKWARD(
        gradient, query, key, value, out, *saved, ranges, None, None, 1, dropout, scale
    )


def draw_slices(rng, ranges):
    """Cuts them short where they would reach into a later slice."""
    cuts = sorted({0, len(ranges), *rng.choices(range(len(ranges)), k=3)})
    slices = [slice(*ends) for ends in itertools.pairwise(cuts)]
    for own in slices:
        ranges[own, 1:].clamp_(max=own.stop)
    return slices


def sliced(query, key, value, gradient, ranges, scale, slices, dropout=0.0):
    cache = key.new_full((2, len(ranges), key.shape[1], key.shape[3]), math.nan)
    totals = torch.zeros_like(cache, dtype=torch.promote_types(key.dtype, torch.float32))
    saved, results = [], []
    for own in slices:
        operands = query[:, :, own], key[:, :, own], value[:, :, own]
        saved.append(TOKEN_ATTENTION(*operands, ranges[own], cache, 1, dropout, scale))
    for own, kept in zip(reversed(slices), reversed(saved), strict=True):
        operands = gradient[:, :, own], query[:, :, own], None, None, *kept, ranges[own], cache, totals
        results.insert(0, (kept[0], *TOKEN_ATTENTION_BACKWARD(*operands, 1, dropout, scale)))
        assert all(result.transpose(1, 2).is_contiguous() for result in results[0])
    return [torch.cat(parts, 2) for parts in zip(*results, strict=True)]


def assert_close(results, expected, dtype):
    for name, result, wanted in zip(("out", "query", "key", "value"), results, expected, strict=True):
        assert result.dtype == dtype and result.shape == wanted.shape
        error = (result.cpu().double() - wanted).abs().max().item()
        assert error <= TOLERANCES[dtype] * max(1, wanted.abs().max().item()), name


def cases(count):
    for seed in range(count):
        torch.manual_seed(seed)
        yield random.Random(seed)


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("shape", SHAPES)
def test_a_whole_microbatch_matches_dense_attention(shape, dtype, device):
    for rng in cases(6):
        ranges, scale = draw_ranges(rng, shape), rng.choice((None, 0.2))
        operands = draw_operands(rng, len(ranges), dtype, device)
        results = whole(*operands, ranges, scale)
        assert all(result.transpose(1, 2).is_contiguous() for result in results)
        assert_close(results, dense(*operands, ranges, scale), dtype)


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("shape", SHAPES)
def test_slices_match_dense_attention(shape, dtype, device):
    for rng in cases(6):
        ranges = draw_ranges(rng, shape)
        slices, operands = draw_slices(rng, ranges), draw_operands(rng, len(ranges), dtype, device)
        assert_close(sliced(*operands, ranges, None, slices), dense(*operands, ranges, None), dtype)
