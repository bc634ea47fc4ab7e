"""The pass that runs heads in chunks, on the graph interpreter against eager. tests/compiler has whole pipelines."""

# ruff: noqa: E501  (the printed graphs)

import sys

import pytest
import torch
import torch.nn.functional as F

from pipecompile.costs.formulas import flops
from pipecompile.ir.graph import body, info
from pipecompile.ir.operators import op_name
from pipecompile.ir.sizes import BATCH, concrete
from pipecompile.ops.head import HEADS
from pipecompile.passes import chunk_heads
from tests.support.head_graphs import (
    LOSSES,
    OTHER_USES,
    VOCAB,
    WIDTH,
    Net,
    batch,
    check,
    entropy,
    run,
    whole_values,
)
from tests.support.heads import small_chunks  # noqa: F401
from tests.support.passes import Function, assert_rewrites, graph_before
from tests.support.sweeps import sweep

pytestmark = pytest.mark.usefixtures("small_chunks")
ONCE, TWICE = ["B head_loss_backward"], ["F head_loss", "B head_loss_backward"]


def tiny(loss):
    model = Function(lambda m, x, y: loss(F.linear(x * m.s, m.w), y), s=[], w=[5, 4])
    return graph_before(chunk_heads, model, torch.randn(3, 4), torch.tensor([0, 4, 2]))


def test_losses_that_are_only_reported_wait_for_the_backward_pass():
    assert_rewrites(
        chunk_heads,
        tiny(lambda logits, y: F.cross_entropy(logits, y, reduction="sum")),
        before="""
            F: v0 = mul(input(x), weight(s))
            F: v1 = _log_softmax(mm(v0, t(weight(w))), 1, False)
            PREPARE: v2 = sum(ne(input(y), -100), dtype=float32)
            F: v3 = nll_loss_forward(v1, input(y), None, 0, -100)
            F: output(0, sum(v3[0], dtype=float32))
            B: v4 = nll_loss_backward(_to_copy(input(loss.grad), dtype=float32), v1, input(y), None, 2, -100, v2)
            B: v5 = _log_softmax_backward_data(v4, v1, 1, float32)
            B: addmm_(grad(w), t(v5), v0)
            B: accumulate(s, sum(mul(mm(v5, weight(w)), input(x))))
        """,
        after="""
            F: v0 = alias(mul(input(x), weight(s)))
            B: v1 = pipecompile::head_loss_backward(grad(w), _to_copy(input(loss.grad), dtype=float32), [True, False], v0, weight(w), None, input(y), -100, "", False)
            B: accumulate(s, sum(mul(v1[2], input(x))))
            B: output(0, sum(v1[0], dtype=float32))
        """,
    )


def test_the_logits_are_made_again_if_their_gradient_depends_on_the_losses():
    assert_rewrites(
        chunk_heads,
        tiny(lambda logits, y: F.cross_entropy(logits.tanh(), y, reduction="none").exp().sum()),
        before="""
            F: v0 = mul(input(x), weight(s))
            F: v1 = tanh(mm(v0, t(weight(w))))
            F: v2 = _log_softmax(v1, 1, False)
            F: v3 = nll_loss_forward(v2, input(y), None, 0, -100)
            F: v4 = v3[1]
            F: v5 = exp(v3[0])
            F: output(0, sum(v5))
            B: v6 = expand(_to_copy(input(loss.grad), dtype=float32), [b])
            B: v7 = nll_loss_backward(mul(v6, v5), v2, input(y), None, 0, -100, v4)
            B: v8 = _log_softmax_backward_data(v7, v2, 1, float32)
            B: v9 = tanh_backward(v8, v1)
            B: addmm_(grad(w), t(v9), v0)
            B: accumulate(s, sum(mul(mm(v9, weight(w)), input(x))))
        """,
        after="""
            F: v0 = mul(input(x), weight(s))
            F: v1 = pipecompile::head_loss(v0, weight(w), None, input(y), -100, "tanh", False)
            F: v2 = exp(v1[0])
            F: output(0, sum(v2))
            B: v3 = expand(_to_copy(input(loss.grad), dtype=float32), [b])
            B: v4 = pipecompile::head_loss_backward(grad(w), mul(v3, v2), [True, False], v0, weight(w), None, input(y), -100, "tanh", False)
            B: accumulate(s, sum(mul(v4[2], input(x))))
        """,
    )


def heads_of(joint):
    nodes = [node for node in body(joint.graph) if op_name(node) in HEADS]
    return [f"{info(node).phase.name} {op_name(node).removeprefix('pipecompile::')}" for node in nodes]


def hooked(m, h, y):
    logits = m.head(h) * 2
    logits.register_hook(lambda gradient: gradient * 3)
    return entropy(logits, y)


def straight_through(m, h, y):
    logits = m.head(h)
    return entropy(logits + (logits.tanh() - logits).detach(), y)


CHUNKED = {
    **{name: (LOSSES[name], ONCE) for name in ("mean", "sum", "by hand", "another ignored", "in double")},
    **{name: (LOSSES[name], ONCE) for name in ("soft cap", "shifted", "shifted and gathered")},
    "gathered": (LOSSES["gathered"], TWICE),
    "bias apart": (lambda m, h, y: entropy((F.linear(h, m.head.weight) + m.head.bias) * 2, y), ONCE),
    "stored [in, out]": (lambda m, h, y: entropy(h @ m.flipped, y), ONCE),
    "another term": (lambda m, h, y: entropy(m.head(h), y) + h.square().mean(), ONCE),
    "learned weight": (lambda m, h, y: entropy(m.head(h), y) * m.scale, TWICE),
    "two heads": (lambda m, h, y: entropy(m.head(h), y) + entropy(m.mix(h) @ m.extra.T, y), ["F head_loss", *ONCE * 2]),
    "nothing before": (lambda m, h, y: entropy(m.head(h.detach()), y), ONCE),
    "not trained": (lambda m, h, y: entropy(m.head(h), y).detach() + h.sum(), ["F head_loss"]),
}
QUICK = ("soft cap", "shifted", "gathered", "bias apart", "stored [in, out]", "two heads")


@pytest.mark.parametrize("name", sweep(CHUNKED, lambda name: name in QUICK))
def test_the_logits_never_exist_whole(name):
    loss, expected = CHUNKED[name]
    model = Net(loss)
    model.flipped = torch.nn.Parameter(torch.randn(WIDTH, VOCAB))
    joint = check(model, {})
    assert (heads_of(joint), whole_values(joint)) == (expected, [])


OTHERS = {name: loss for name, loss in (LOSSES | OTHER_USES).items() if name not in CHUNKED}
OTHERS |= {"scaling hook": hooked, "straight through": straight_through}


@pytest.mark.parametrize("name", sweep(OTHERS, lambda name: name in ("scaling hook", "z-loss after", "class weights")))
def test_any_other_head_is_still_right(name):
    check(Net(OTHERS[name]), {})


def test_a_frozen_head_and_a_single_row():
    model = Net(LOSSES["shifted"])
    model.head.requires_grad_(False)
    assert whole_values(check(model, {}, inputs=batch(1))) == []


@pytest.mark.parametrize("widens", [True, False])
def test_half_precision_rounds_as_eager_does(widens):
    """Only the head's own gradients add up in another order. All that lies before it gets the same bits."""

    def loss(m, h, y):
        logits = (m.head(h) / 0.7).tanh() * 3.3
        return entropy(logits.float() if widens else logits, y, reduction="sum")

    model, inputs = Net(loss).bfloat16(), batch()
    joint = check(model, {}, inputs=inputs, tolerance=2e-2)
    _, gradients = run(joint, model, inputs, {})
    model(*inputs).backward()
    assert heads_of(joint) == ONCE
    assert torch.equal(gradients["mix.weight"], model.mix.weight.grad)


def test_a_small_head_is_left_alone_unless_the_plan_was_made_for_a_large_one(monkeypatch):
    monkeypatch.setattr(sys.modules[chunk_heads.__module__], "LEAST_LOGITS", 100)
    joint = tiny(F.cross_entropy)
    assert chunk_heads(joint) is joint
    assert heads_of(chunk_heads(joint, {BATCH: 20})) == ONCE


def test_the_flops_stay_symbolic_and_count_three_products():
    model = Function(lambda m, x, y: entropy(F.linear(x * m.s, m.w), y), s=[], w=[VOCAB, 512])
    joint = graph_before(chunk_heads, model, torch.randn(3, 512), batch()[1][:, 0])
    before, after = (sum(map(flops, body(each.graph))) for each in (joint, chunk_heads(joint)))
    sizes = dict.fromkeys(joint.sizes, 1000)
    assert concrete(after, sizes) == pytest.approx(concrete(before, sizes), rel=1e-3)
