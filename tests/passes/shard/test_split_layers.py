"""The pass that shards layers, on the graph interpreter against eager."""

import copy

import pytest
import torch
import torch.nn.functional as F

from pipecompile.ir.ctx import Op
from pipecompile.ir.graph import body, ctx_key, ctx_op, info, operands
from pipecompile.ir.operators import is_view
from pipecompile.ir.shards import shard_with_key
from pipecompile.passes.analysis.units import floating_nodes
from tests.support.eager import eager_step, gradients_of
from tests.support.head_graphs import (
    LOSSES,
    OTHER_USES,
    VOCAB,
    Net,
    batch,
    check,
    entropy,
    run,
    sharded_joint,
    whole_values,
)
from tests.support.sweeps import sweep

BOUNDS = (0, 8, 9, 24, VOCAB)
HEAD = {"head.weight": BOUNDS, "head.bias": BOUNDS}


def assert_shards_are_apart(joint, splits):
    """All of a shard's work has one position, which is no other shard's."""
    floating, found = floating_nodes(joint), {}
    for node in body(joint.graph):
        for name in _stored(node) if node not in floating else ():
            if (shard := shard_with_key(name, splits)).rows is not None:
                found.setdefault(info(node).position, set()).add(shard.rows)
    assert all(len(rows) == 1 for rows in found.values())
    assert len(found) % (len(BOUNDS) - 1) == 0 and found


def _stored(node):
    if ctx_op(node) is Op.ACCUMULATE:
        yield ctx_key(node)
    for operand in operands(node):
        while is_view(operand):
            operand = operands(operand)[0]
        if ctx_op(operand) in (Op.WEIGHT, Op.GRAD):
            yield ctx_key(operand)


QUICK_LOSSES = [
    "weighted smoothing",
    "classes second",
    "selected",
    "whole shards barred",
    "gathered",
    "two batches joined",
]


@pytest.mark.parametrize("name", sweep(LOSSES, lambda name: name in QUICK_LOSSES))
def test_the_logits_never_exist_whole(name):
    joint = check(Net(LOSSES[name]), HEAD)
    assert whole_values(joint) == []
    assert_shards_are_apart(joint, HEAD)


QUICK_USES = ["z-loss before", "penalty", "stored [in, out]", "hook", "written in place"]


@pytest.mark.parametrize("name", sweep(OTHER_USES, lambda name: name in QUICK_USES))
def test_any_other_use_is_still_right(name):
    check(Net(OTHER_USES[name]), HEAD)


def test_shards_that_do_not_line_up():
    check(
        Net(OTHER_USES["two projections"]), {"head.weight": BOUNDS, "head.bias": (0, 5, VOCAB), "extra": (0, 2, VOCAB)}
    )


@pytest.mark.parametrize(
    ("padding", "autocast"),
    [
        (8, None),
        (None, torch.bfloat16),
        pytest.param(None, None, marks=pytest.mark.slow),
        pytest.param(8, torch.bfloat16, marks=pytest.mark.slow),
    ],
)
def test_a_tied_embedding_is_sharded_at_the_same_rows(padding, autocast):
    splits = {"embed.weight": BOUNDS, "head.bias": BOUNDS}
    model = Net(LOSSES["soft cap"], tied=True, padding_idx=padding)
    joint = check(model, splits, tolerance=2e-2 if autocast else 2e-5, autocast=autocast)
    assert whole_values(joint) == []
    assert_shards_are_apart(joint, splits)


def test_half_precision_is_no_further_from_the_truth_than_eager():
    splits, inputs = {"embed.weight": BOUNDS, "head.bias": BOUNDS}, batch(16)
    model = Net(LOSSES["mean"], tied=True, padding_idx=24).bfloat16()
    exact, eager = copy.deepcopy(model).double(), copy.deepcopy(model)
    joint = sharded_joint(model, inputs, splits)
    _, gradients = run(joint, model, inputs, splits)
    for each in (exact, eager):
        eager_step(each, *inputs)
    for name, truth in gradients_of(exact).items():
        assert (gradients[name] - truth).norm() <= 1.5 * (gradients_of(eager)[name] - truth).norm(), name
    assert whole_values(joint) == []


def test_a_frozen_head_and_a_single_row():
    model = Net(lambda m, h, y: entropy(m.head(h[:, :-1]), y[:, 1:]))
    model.head.requires_grad_(False)
    for rows in (1, 3):
        assert whole_values(check(model, HEAD, batch(rows))) == []


def test_an_embedding_that_scales_by_frequency_reads_its_shards_joined():
    check(Net(LOSSES["mean"], tied=True, scale_grad_by_freq=True), {"embed.weight": BOUNDS})


class _LookUpByFrequency(torch.autograd.Function):
    @staticmethod
    def forward(ctx, table, ids):
        ctx.save_for_backward(ids)
        return F.embedding(ids, table)

    @staticmethod
    def backward(ctx, gradient):
        return torch.ops.aten.embedding_dense_backward(gradient, *ctx.saved_tensors, VOCAB, -1, True), None


def test_a_custom_backward_that_scales_by_frequency_still_does():
    model = Net(lambda m, h, y: entropy(m.head(h + _LookUpByFrequency.apply(m.head.weight, y.clamp(min=0))), y))
    check(model, HEAD)


def test_with_no_counted_label_the_gradients_are_zero():
    model, (ids, labels) = Net(LOSSES["mean"]), batch()
    loss, gradients = run(sharded_joint(model, (ids, labels), HEAD), model, (ids, labels.fill_(-100)), HEAD)
    assert loss.isnan() and not any(gradient.any() for gradient in gradients.values())


@pytest.mark.parametrize("wrong", [-1, VOCAB])
def test_an_index_out_of_range_raises(wrong):
    splits, model, (ids, labels) = {"embed.weight": BOUNDS}, Net(LOSSES["mean"], tied=True), batch()
    joint, last = sharded_joint(model, (ids, labels), splits), torch.tensor([12])
    with pytest.raises(IndexError, match="out of range"):
        run(joint, model, (ids.index_fill(1, last, wrong), labels), splits)
    with pytest.raises(RuntimeError, match="out of bounds: a label must be from 0 to 36, or ignore_index"):
        run(joint, model, (ids, labels.index_fill(1, last, wrong)), splits)
