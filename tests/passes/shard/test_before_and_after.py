"""What sharding does to a small graph."""

from functools import partial

import torch
import torch.nn.functional as F

from pipecompile.passes import split_layers
from tests.support.passes import Function, assert_rewrites, graph_before

IN_TWO = partial(split_layers, splits={"w": (0, 2, 5)})
X, IDS = torch.ones(3, 4), torch.tensor([0, 1, 4])


def test_a_projection_is_joined_for_a_reader_that_needs_it_whole():
    model = Function(lambda m, x: F.linear(x * m.v, m.w).cumsum(1).sum(), w=[5, 4], v=[4])
    assert_rewrites(
        IN_TWO,
        graph_before(split_layers, model, X),
        before="""
            F: v0 = mul(input(x), weight(v))
            F: output(0, sum(cumsum(mm(v0, t(weight(w))), 1)))
            B: v1 = expand(_to_copy(input(loss.grad), dtype=float32), [b, 5])
            B: v2 = flip(cumsum(flip(v1, [1]), 1), [1])
            B: addmm_(grad(w), t(v2), v0)
            B: v3 = sum(mul(mm(v2, weight(w)), input(x)), [0], True)
            B: accumulate(v, reshape(v3, [4]))
        """,
        after="""
            F: v0 = mul(input(x), weight(v))
            F: v1 = cat([mm(v0, t(weight(w[0:2]))), mm(v0, t(weight(w[2:5])))], 1)
            F: output(0, sum(cumsum(v1, 1)))
            B: v2 = expand(_to_copy(input(loss.grad), dtype=float32), [b, 5])
            B: v3 = flip(cumsum(flip(v2, [1]), 1), [1])
            B: v4 = slice(v3, 1, 2, 5)
            B: v5 = slice(v3, 1, 0, 2)
            B: addmm_(grad(w[2:5]), t(v4), v0)
            B: v6 = add(mm(v4, weight(w[2:5])), mm(v5, weight(w[0:2])))
            B: addmm_(grad(w[0:2]), t(v5), v0)
            B: v7 = reshape(sum(mul(v6, input(x)), [0], True), [4])
            B: accumulate(v, v7)
        """,
    )


def test_a_lookup_takes_each_id_from_its_shard():
    model = Function(lambda m, ids: F.embedding(ids, m.w).sum(), w=[5, 4])
    assert_rewrites(
        IN_TWO,
        graph_before(split_layers, model, IDS),
        phases="F",
        before="""
            F: output(0, sum(embedding(weight(w), input(x))))
        """,
        after="""
            F: v0 = embedding(weight(w[0:2]), clamp_max(input(x), 1))
            F: v1 = embedding(weight(w[2:5]), clamp_min(sub(input(x), 2), 0))
            F: v2 = where(unsqueeze(ge(input(x), 2), -1), v1, v0)
            F: output(0, sum(v2))
        """,
    )


def test_a_cross_entropy_runs_shard_by_shard():
    model = Function(lambda m, x, y: F.linear(x, m.w).log_softmax(1).gather(1, y[:, None]).sum(), w=[5, 4])
    assert_rewrites(
        IN_TWO,
        graph_before(split_layers, model, X, IDS),
        before="""
            F: v0 = _log_softmax(mm(input(x), t(weight(w))), 1, False)
            F: v1 = unsqueeze(input(y), 1)
            F: output(0, sum(gather(v0, 1, v1)))
            B: v2 = expand(_to_copy(input(loss.grad), dtype=float32), [b, 1])
            B: v3 = scatter_add(full([b, 5], 0, dtype=float32), 1, v1, v2)
            B: v4 = _log_softmax_backward_data(v3, v0, 1, float32)
            B: addmm_(grad(w), t(v4), input(x))
        """,
        after="""
            F: v0 = unsqueeze(input(y), 1)
            F: v1 = mm(input(x), t(weight(w[0:2])))
            F: v2 = clamp_min(amax(v1, [1], True), -3.4028234663852886e+38)
            F: v3 = exp(sub(v1, v2))
            F: v4 = mm(input(x), t(weight(w[2:5])))
            F: v5 = sub(v0, 2)
            F: v6 = clamp(v5, 0, 2)
            F: v7 = where(ne(v6, v5), gather(v1, 1, clamp(v0, 0, 1)), gather(v4, 1, v6))
            F: v8 = maximum(v2, amax(v4, [1], True))
            F: v9 = exp(sub(v4, v8))
            F: v10 = exp(sub(v2, v8))
            F: v11 = addcmul(sum(v9, [1], True), sum(v3, [1], True), v10)
            F: _assert_async(all(logical_not(ne(clamp(v0, 0, 4), v0))), "Target is out of bounds: a label must be from 0 to 4")
            F: output(0, sum(sub(sub(v7, v8), log(v11))))
            B: v12 = expand(_to_copy(input(loss.grad), dtype=float32), [b, 1])
            B: v13 = div(neg(v12), v11)
            B: v14 = sub(v0, 2)
            B: v15 = clamp(v14, 0, 2)
            B: v16 = pipecompile::softmax_gradient(v9, v13, 1, [v15], [masked_fill(v12, ne(v15, v14), 0)])
            B: addmm_(grad(w[2:5]), t(v16), input(x))
            B: v17 = clamp(v0, 0, 1)
            B: v18 = pipecompile::softmax_gradient(v3, mul(v13, v10), 1, [v17], [masked_fill(v12, ne(v17, v0), 0)])
            B: addmm_(grad(w[0:2]), t(v18), input(x))
        """,  # noqa: E501
    )
