"""What each pass of microbatch/ does to a small graph."""

from dataclasses import replace

import torch
import torch.nn.functional as F

from pipecompile.ir.graph import Merge, body
from pipecompile.ir.operators import op_name
from pipecompile.passes import pool_statistics, split_batch
from tests.support.passes import Function, assert_rewrites, graph_before

X = torch.ones(3, 4)


def with_buffers(model, **buffers):
    for name, buffer in buffers.items():
        model.register_buffer(name, buffer)
    return model


def normalizing():
    model = Function(lambda m, x: F.batch_norm(x, m.mean, m.var, m.w, training=True).sum(), w=[4])
    return with_buffers(model, mean=torch.zeros(4), var=torch.ones(4))


def test_pool_statistics_takes_the_running_averages_out_of_batch_norm():
    assert_rewrites(
        pool_statistics,
        graph_before(pool_statistics, normalizing(), X),
        phases="F",
        before="""
            F: v0 = _native_batch_norm_legit_functional(input(x), weight(w), None, buffer(mean), buffer(var), True, 0.1, 1e-05)
            F: v1 = v0[1]
            F: v2 = v0[2]
            F: v3 = v0[3]
            F: v4 = v0[4]
            F: output(0, sum(v0[0]))
            F: update(mean, v3)
            F: update(var, v4)
        """,  # noqa: E501
        after="""
            F: v0 = _native_batch_norm_legit(input(x), weight(w), None, True, 0.1, 1e-05)
            F: v1 = v0[1]
            F: v2 = v0[2]
            F: v3 = pooled_variance(buffer(var), v0[1], v0[2], 0.1, 1e-05, b)
            F: output(0, sum(v0[0]))
            F: update(mean, pooled_mean(buffer(mean), v0[1], 0.1))
            F: update(var, v3)
        """,
    )


def test_split_batch_counts_on_the_whole_batch():
    model = Function(lambda m, x, mask: (x @ m.w * mask).sum() / mask.sum(), w=[4])
    joint = assert_rewrites(
        split_batch,
        graph_before(split_batch, model, X, torch.ones(3)),
        phases="PREPARE F",
        before="""
            F: v0 = sum(input(y))
            F: v1 = div(sum(mul(mv(input(x), weight(w)), input(y))), v0)
            F: output(0, v1)
        """,
        after="""
            PREPARE: v0 = sum(input(y))
            F: v1 = div(sum(mul(mv(input(x), weight(w)), input(y))), v0)
            F: output(0, v1)
        """,
    )
    assert joint.merges == {0: Merge("sum")} and joint.cross_sample is None


def test_split_batch_takes_shares_of_means_and_of_replicated_terms():
    model = Function(lambda m, x: (x @ m.w).mean() + m.v.sum(), w=[4], v=[2])
    assert_rewrites(
        split_batch,
        graph_before(split_batch, model, X),
        before="""
            F: v0 = add(mean(mv(input(x), weight(w))), sum(weight(v)))
            F: output(0, v0)
            B: v1 = _to_copy(input(loss.grad), dtype=float32)
            B: accumulate(v, expand(v1, [2]))
            B: accumulate(w, mv(t(input(x)), div(expand(v1, [b]), b)))
        """,
        after="""
            F: v0 = mul(mean(mv(input(x), weight(w))), b / batch)
            F: output(0, add(v0, mul(sum(weight(v)), b / batch)))
            B: v1 = _to_copy(input(loss.grad), dtype=float32)
            B: accumulate(v, mul(expand(v1, [2]), b / batch))
            B: accumulate(w, mv(t(input(x)), div(expand(v1, [b]), batch)))
        """,
    )


def test_split_batch_leaves_a_running_maximum_to_the_epilogue():
    def track(m, x):
        h = x @ m.w
        m.peak.copy_(h.detach().amax())
        return h.sum()

    joint = assert_rewrites(
        split_batch,
        graph_before(split_batch, with_buffers(Function(track, w=[4]), peak=torch.zeros(())), X),
        phases="F",
        before="""
            F: v0 = mv(input(x), weight(w))
            F: output(0, sum(v0))
            F: update(peak, copy(buffer(peak), amax(v0)))
        """,
        after="""
            F: output(-2, buffer(peak))
            F: v0 = mv(input(x), weight(w))
            F: output(-1, v0)
            F: output(0, sum(v0))
        """,
    )
    assert joint.merges[-1] == Merge("concatenate", 0)
    assert [op_name(node) for node in body(joint.epilogue) if node.op == "call_function"] == ["amax", "copy"]


def test_split_batch_hands_batch_norms_statistics_to_the_epilogue():
    joint = assert_rewrites(
        split_batch,
        graph_before(split_batch, normalizing(), X),
        phases="F",
        before="""
            F: v0 = _native_batch_norm_legit(input(x), weight(w), None, True, 0.1, 1e-05)
            F: v1 = v0[1]
            F: v2 = v0[2]
            F: v3 = pooled_variance(buffer(var), v0[1], v0[2], 0.1, 1e-05, b)
            F: output(0, sum(v0[0]))
            F: update(mean, pooled_mean(buffer(mean), v0[1], 0.1))
            F: update(var, v3)
        """,
        after="""
            F: output(-1, buffer(mean))
            F: output(-3, buffer(var))
            F: v0 = _native_batch_norm_legit(input(x), weight(w), None, True, 0.1, 1e-05)
            F: v1 = v0[1]
            F: v2 = v0[2]
            F: output(-2, v0[1])
            F: output(-4, v0[1])
            F: output(-5, v0[2])
            F: output(0, sum(v0[0]))
        """,
    )
    assert joint.cross_sample.scope == "statistics"


def root_of_sum(coupled_losses):
    joint = graph_before(split_batch, Function(lambda m, x: (x @ m.w).sum().exp(), w=[4]), X)
    return replace(joint, coupled_losses=coupled_losses)


COUPLED = """
    F: v0 = exp(sum(mv(input(x), weight(w))))
    F: output(0, v0)
    B: v1 = mul(_to_copy(input(loss.grad), dtype=float32), v0)
    B: accumulate(w, mv(t(input(x)), expand(v1, [b])))
"""


def test_split_batch_moves_what_mixes_rows_to_the_coupled_graph():
    joint = assert_rewrites(
        split_batch,
        root_of_sum("exact"),
        before=COUPLED,
        after="""
            F: gather(sum, sum(mv(input(x), weight(w))))
            B: v0 = mv(t(input(x)), expand(scattered(d_mul), [b]))
            B: accumulate(w, v0)
        """,
    )
    operators = [op_name(node) for node in body(joint.coupled.graph) if node.op == "call_function"]
    assert operators == ["exp", "_to_copy", "mul"] and joint.coupled.gathered["sum"].merge == Merge("sum")


def test_split_batch_weights_a_local_terms_gradient_by_the_rows():
    joint = assert_rewrites(
        split_batch,
        root_of_sum("per_microbatch"),
        before=COUPLED,
        after="""
            F: v0 = exp(sum(mv(input(x), weight(w))))
            F: output(0, v0)
            B: v1 = mul(_to_copy(input(loss.grad), dtype=float32), b / batch)
            B: accumulate(w, mv(t(input(x)), expand(mul(v1, v0), [b])))
        """,
    )
    assert joint.merges == {0: Merge("mean")} and joint.coupled is None
