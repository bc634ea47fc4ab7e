"""Attention over ranges of keys gives what dense attention gives under the same mask."""

import itertools
import math
import random
from functools import partial

import pytest
import torch
from torch._subclasses import FakeTensorMode

from pipecompile.ops.attention_blocks import KeyRanges
from pipecompile.ops.token_attention import TOKEN_ATTENTION, TOKEN_ATTENTION_BACKWARD

pytestmark = pytest.mark.models

TOLERANCES = {torch.float64: 1e-10, torch.float32: 1e-4, torch.bfloat16: 3e-2}
WINDOWS = {"causal": (999, 0), "bidirectional": (999, 999), "sliding": (20, 0), "two-sided": (9, 9)}
SHAPES = [*WINDOWS, "odd"]


def draw_ranges(rng, shape, lengths=(1, 1, 2, 7, 19, 33, 70, 150)):
    """Documents, some with queries behind them that nobody sees, and some with queries before them that see nothing."""
    if shape == "odd":
        tokens = rng.choice((1, 5, 40, 90, 90, 90))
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
    query, key, value = leaves = [operand.cpu().double().detach().requires_grad_() for operand in (query, key, value)]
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


@pytest.fixture(params=TOLERANCES, ids=str)
def dtype(request, device):
    if request.param is torch.float64 and device == "cuda":
        pytest.skip("CUDA has no fused attention in float64")
    return request.param


@pytest.mark.parametrize("shape", SHAPES)
def test_a_whole_microbatch_matches_dense_attention(shape, dtype, device):
    for rng in cases(6):
        ranges, scale = draw_ranges(rng, shape), rng.choice((None, 0.2))
        operands = draw_operands(rng, len(ranges), dtype, device)
        results = whole(*operands, ranges, scale)
        assert all(result.transpose(1, 2).is_contiguous() for result in results)
        assert_close(results, dense(*operands, ranges, scale), dtype)


@pytest.mark.parametrize("shape", SHAPES)
def test_slices_match_dense_attention(shape, dtype, device):
    for rng in cases(6):
        ranges = draw_ranges(rng, shape)
        slices, operands = draw_slices(rng, ranges), draw_operands(rng, len(ranges), dtype, device)
        assert_close(sliced(*operands, ranges, None, slices), dense(*operands, ranges, None), dtype)


@pytest.mark.parametrize("shape", ["causal", "sliding"])
def test_a_long_document_matches_dense_attention(shape, dtype, device):
    own = torch.arange(1100)
    ranges = torch.stack([own, (own - 200).clamp(min=0) * (shape == "sliding"), own + 1], 1)
    operands = [operand[:, :1] for operand in draw_operands(next(cases(1)), len(own), dtype, device)]
    expected = dense(*operands, ranges, None)
    assert_close(whole(*operands, ranges, None), expected, dtype)
    assert_close(sliced(*operands, ranges, None, [slice(0, 300), slice(300, 1099), slice(1099, 1100)]), expected, dtype)


@pytest.mark.parametrize(("features", "value_features"), [(10, 10), (64, 64), (256, 256), (264, 264), (24, 16)])
def test_heads_may_have_any_size(features, value_features, dtype, device):
    if features != value_features and device == "cpu":
        pytest.skip("the CPU's kernel takes heads of one size")
    rng = next(cases(1))
    ranges = draw_ranges(rng, "causal", lengths=(20, 45))
    slices = draw_slices(rng, ranges)
    operands = draw_operands(rng, len(ranges), dtype, device, features, value_features)
    expected = dense(*operands, ranges, None)
    assert_close(whole(*operands, ranges, None), expected, dtype)
    if features == value_features:
        assert_close(sliced(*operands, ranges, None, slices), expected, dtype)


@pytest.mark.cuda_trace
@pytest.mark.parametrize("is_sliced", [False, True])
@pytest.mark.parametrize("shape", SHAPES)
def test_the_backward_pass_repeats_the_dropout(shape, is_sliced, dtype, device):
    """With the unit matrix for values, the result shows which weights were kept."""
    kept_weights = all_weights = 0
    for seed, rng in enumerate(cases(4)):
        ranges = draw_ranges(rng, shape, lengths=(5, 19, 30))[:128]
        ranges[:, 1:].clamp_(max=len(ranges))
        run = partial(sliced, slices=draw_slices(rng, ranges)) if is_sliced else whole
        query, key, value, gradient = draw_operands(rng, len(ranges), dtype, device, 128, 128)
        unit = torch.eye(len(ranges), 128).to(value).expand_as(value)

        torch.manual_seed(-seed)
        kept, again = (run(query, key, unit, gradient, ranges, None, dropout=0.25)[0].cpu() != 0 for _ in range(2))
        torch.manual_seed(-seed)
        results = run(query, key, value, gradient, ranges, None, dropout=0.25)
        assert_close(results, dense(query, key, value, gradient, ranges, None, kept[..., : len(ranges)] / 0.75), dtype)
        weights = 4 * (ranges[:, 2] - ranges[:, 1]).sum().item()
        assert weights < 100 or not torch.equal(kept, again)
        kept_weights, all_weights = kept_weights + kept.sum().item(), all_weights + weights
    assert kept_weights / all_weights == pytest.approx(0.75, abs=2 / all_weights**0.5)


@pytest.mark.cuda_trace
@pytest.mark.parametrize("shape", SHAPES)
def test_the_host_never_waits_for_the_device(shape, dtype, device):
    for rng in cases(3):
        ranges = draw_ranges(rng, shape, lengths=(3, 21))
        slices, operands = draw_slices(rng, ranges), draw_operands(rng, len(ranges), dtype, device)
        torch.cuda.set_sync_debug_mode("error")
        try:
            whole(*operands, ranges, None, dropout=0.1)
            sliced(*operands, ranges, None, slices, dropout=0.1)
        finally:
            torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("window", WINDOWS.values(), ids=WINDOWS)
def test_documents_need_one_call_of_flash_attention(window):
    limits = []
    for length in (1, 1, 40, 2, 15, 1, 10, 11, 90):
        start, stop = len(limits), len(limits) + length
        limits += [(own, max(start, own - window[0]), min(stop, own + window[1] + 1)) for own in range(start, stop)]
    (batch,) = KeyRanges.of(torch.tensor(limits)).batches
    assert len(batch.bands) == 9


@pytest.mark.parametrize("limits", [[[4, 3, 5], [5, 4, 6]], [[4, 4, 5], [5, 4, 7]]])
def test_keys_that_are_not_at_hand_are_refused(limits, device):
    with pytest.raises(ValueError, match="not all at hand"):
        whole(*draw_operands(random.Random(0), 2, torch.float32, device), torch.tensor(limits), None)


@pytest.mark.parametrize("has_cache", [False, True])
def test_fake_results_are_like_the_real_ones(has_cache, dtype, device):
    ranges = torch.tensor([[own, 0, own + 1] for own in range(5)])
    query, key, value, gradient = draw_operands(random.Random(0), 5, dtype, device)
    cache = key.new_zeros(2, 9, key.shape[1], 16) if has_cache else None
    totals = cache.double() if has_cache else None

    def layouts(gradient, query, key, value, ranges, cache, totals):
        saved = TOKEN_ATTENTION(query, key, value, ranges, cache, 3, 0.0, None)
        own = (None, None) if has_cache else (key, value)
        results = *saved, *TOKEN_ATTENTION_BACKWARD(gradient, query, *own, *saved, ranges, cache, totals, 3, 0.0, None)
        return [(result.shape, result.dtype, result.device, result.squeeze().stride()) for result in results]

    given = gradient, query, key, value, ranges, cache, totals
    expected = layouts(*given)
    with FakeTensorMode() as mode:
        assert layouts(*(None if tensor is None else mode.from_tensor(tensor) for tensor in given)) == expected
