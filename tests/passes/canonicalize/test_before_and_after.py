"""What each pass of canonicalize/ does to a small graph."""

import torch
import torch.nn.functional as F

from pipecompile.passes import count_labels, separate_gradients, simplify, split_convolutions
from tests.support.passes import Function, assert_rewrites, graph_before


def test_simplify_drops_what_does_nothing():
    model = Function(lambda m, x: x.view(-1, 2, 2).view(-1).detach().sum() + torch.zeros_like(x).sum())
    joint = graph_before(simplify, model, torch.randn(3, 4), training=False)
    assert_rewrites(
        simplify,
        joint,
        before="""
            F: v0 = detach(view(view(input(x), [-1, 2, 2]), [-1]))
            F: output(0, add(sum(v0), sum(zeros_like(input(x)))))
        """,
        after="""
            F: v0 = add(sum(reshape(input(x), [-1])), sum(full([b, s], 0, dtype=float32)))
            F: output(0, v0)
        """,
    )


def test_count_labels_spells_out_the_mean():
    model = Function(lambda m, x, y: F.nll_loss(x * m.w, y), w=[4])
    joint = graph_before(count_labels, model, torch.randn(3, 4), torch.tensor([0, 1, 2]))
    assert_rewrites(
        count_labels,
        joint,
        phases="F",
        before="""
            F: v0 = mul(input(x), weight(w))
            F: v1 = nll_loss_forward(v0, input(y), None, 1, -100)
            F: v2 = v1[1]
            F: output(0, v1[0])
        """,
        after="""
            F: v0 = mul(input(x), weight(w))
            F: v1 = sum(ne(input(y), -100), dtype=float32)
            F: v2 = nll_loss_forward(v0, input(y), None, 0, -100)
            F: output(0, div(sum(v2[0], dtype=float32), v1))
        """,
    )


def test_separate_gradients_accumulates_each_use_of_a_weight():
    model = Function(lambda m, x: (x @ m.w @ m.w).sum(), w=[4, 4])
    joint = graph_before(separate_gradients, model, torch.randn(3, 4))
    assert_rewrites(
        separate_gradients,
        joint,
        phases="B W",
        before="""
            B: v1 = expand(_to_copy(input(loss.grad), dtype=float32), [b, 4])
            B: v2 = add(mm(t(v0), v1), mm(t(input(x)), mm(v1, t(weight(w)))))
            B: accumulate(w, v2)
        """,
        after="""
            B: v1 = expand(_to_copy(input(loss.grad), dtype=float32), [b, 4])
            B: accumulate(w, mm(t(v0), v1))
            B: accumulate(w, mm(t(input(x)), mm(v1, t(weight(w)))))
        """,
    )


def test_split_convolutions_gives_the_input_and_the_weight_a_call_each():
    model = Function(lambda m, x: F.conv1d(x * m.v, m.w).sum(), v=[], w=[2, 2, 1])
    joint = graph_before(split_convolutions, model, torch.randn(3, 2, 5))
    assert_rewrites(
        split_convolutions,
        joint,
        phases="B W",
        before="""
            B: v2 = expand(_to_copy(input(loss.grad), dtype=float32), [b, 2, 5])
            B: v3 = convolution_backward(v2, v0, weight(w), [0], [1], [0], [1], False, [0], 1, [True, True, False])
            B: accumulate(w, v3[1])
            B: accumulate(v, sum(mul(v3[0], input(x))))
        """,
        after="""
            B: v2 = expand(_to_copy(input(loss.grad), dtype=float32), [b, 2, 5])
            B: v3 = convolution_backward(v2, v0, weight(w), [0], [1], [0], [1], False, [0], 1, [True, False, False])
            B: v4 = convolution_backward(v2, v0, weight(w), [0], [1], [0], [1], False, [0], 1, [False, True, False])
            B: accumulate(w, v4[1])
            B: accumulate(v, sum(mul(v3[0], input(x))))
        """,
    )
