"""Token attention is priced by the mean length of its ranges, whatever the size of the step's cache."""

import pytest
import torch

from pipecompile.costs.benchmark import SyntheticCall
from pipecompile.costs.formulas import flops, traffic
from pipecompile.ops.token_attention import TOKEN_ATTENTION, TOKEN_ATTENTION_BACKWARD
from tests.support.single_calls import meta, node_of

TOKENS, HEADS, KEY_HEADS, FEATURES = 90, 4, 2, 8


def both_passes(span, step_tokens=None):
    query, key = meta(1, HEADS, TOKENS, FEATURES), meta(1, KEY_HEADS, TOKENS, FEATURES)
    cache = None if step_tokens is None else meta(2, step_tokens, KEY_HEADS, FEATURES)
    ranges, own = meta(TOKENS, 3, dtype=torch.int64), key if cache is None else None
    given = query, key, key, ranges, cache, span, 0.0, None
    saved = TOKEN_ATTENTION(*given)
    backward = node_of(TOKEN_ATTENTION_BACKWARD, query, query, own, own, *saved, ranges, cache, cache, span, 0.0, None)
    return node_of(TOKEN_ATTENTION, *given), backward


def test_flops_follow_the_span():
    product = 2 * HEADS * TOKENS * 7 * FEATURES
    assert [flops(node) for node in both_passes(7)] == [2 * product, 5 * product]


def test_traffic_counts_only_the_part_of_the_cache_that_is_touched():
    for plain, small, large in zip(both_passes(7), both_passes(7, 100), both_passes(7, 10**6), strict=True):
        assert traffic(plain) < traffic(small) == traffic(large) < 3 * traffic(plain)


@pytest.mark.parametrize(
    ("span", "step_tokens", "mean"),
    [(0, None, 1), (8, None, 8), (500, None, 45.5), (8, 900, 8), (300, 900, 300.5), (300, 100, 55.5)],
)
def test_timing_makes_up_ranges_of_about_that_span(span, step_tokens, mean):
    for node, position in zip(both_passes(span, step_tokens), (3, 7), strict=True):
        call = SyntheticCall.of(node, {}).with_tensors()
        _, starts, stops = call.args[position].T
        assert (stops - starts).double().mean() == mean
        assert call.run()[0].isfinite().all()


def test_a_cache_that_is_too_small_is_not_timed():
    assert [SyntheticCall.of(node, {}) for node in both_passes(7, TOKENS - 1)] == [None, None]
