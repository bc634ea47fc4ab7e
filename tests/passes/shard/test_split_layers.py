"""The pass that shards layers, on the graph interpreter against eager."""

import copy
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from pipecompile.capture.batch import read_batch
from pipecompile.capture.retry import capture
from pipecompile.capture.tracer import ModelAndLoss
from pipecompile.ir.ctx import Op
from pipecompile.ir.graph import LOSS_GRADIENT, body, ctx_key, ctx_op, info, operands, result_types
from pipecompile.ir.interpreter import interpret
from pipecompile.ir.operators import is_view, op_name
from pipecompile.ir.shards import shard_with_key
from pipecompile.ir.sizes import concrete
from pipecompile.passes import rewrite_graph, with_shards
from pipecompile.passes.analysis.units import floating_nodes
from tests.support.eager import assert_same_tensors, eager_step, gradients_of
from tests.support.sweeps import sweep

VOCAB, WIDTH = 37, 6
BOUNDS = (0, 8, 9, 24, VOCAB)
HEAD = {"head.weight": BOUNDS, "head.bias": BOUNDS}


class Net(nn.Module):
    def __init__(self, loss, tied=False, **embedding):
        super().__init__()
        self.embed, self.mix = nn.Embedding(VOCAB, WIDTH, **embedding), nn.Linear(WIDTH, WIDTH)
        self.head, self.loss = nn.Linear(WIDTH, VOCAB), loss
        self.scale, self.extra = nn.Parameter(torch.tensor(0.3)), nn.Parameter(torch.randn(VOCAB, WIDTH))
        self.register_buffer("classes", torch.rand(VOCAB))
        self.register_buffer("barred", torch.arange(VOCAB) < 9)
        if tied:
            self.head.weight = self.embed.weight

    def forward(self, ids, labels):
        return self.loss(self, self.mix(self.embed(ids)).tanh(), labels)


def batch(rows=3):
    ids, labels = torch.randint(VOCAB, (rows, 13)), torch.randint(9, VOCAB, (rows, 13))
    ids[0, :6] = torch.tensor([0, 7, 8, 9, 24, VOCAB - 1])
    labels[0, :4] = torch.tensor([9, 23, 24, VOCAB - 1])
    labels[-1, 5:] = -100
    return ids, labels


def sharded_joint(model, inputs, splits, autocast=None):
    read = read_batch(model, inputs, {})
    with torch.autocast("cpu", autocast, enabled=autocast is not None):
        trace = capture(
            ModelAndLoss(model, None, torch.device("cpu")), read, True, lambda kind, name: read.tensors[name]
        )
    joint = with_shards(rewrite_graph(trace.joint), splits)
    return replace(joint, sizes=trace.bind(read).sizes)


def run(joint, model, inputs, splits):
    """The loss and the gradients. Each node must have the shape and the dtype that it declares."""
    tensors = {**dict(model.named_parameters()), **dict(model.named_buffers())}
    given = {"ids": inputs[0], "labels": inputs[1], LOSS_GRADIENT: torch.tensor(1.0, dtype=torch.float64)}
    gradients, outputs = {}, {}

    def call(kind, name, value=None, dtype=None):
        if kind in (Op.INPUT, Op.OUTPUT):
            return given[name] if kind is Op.INPUT else outputs.setdefault(name, value)
        assert name not in splits
        shard = shard_with_key(name, splits)
        if kind in (Op.WEIGHT, Op.BUFFER):
            return shard.of(tensors[shard.name].detach()).to(dtype)
        total = shard.of(gradients.setdefault(shard.name, torch.zeros_like(tensors[shard.name])))
        return total if kind is Op.GRAD else total.add_(value)

    nodes = body(joint.graph)
    for node, value in zip(nodes, interpret(nodes, call, joint.sizes, keep=nodes), strict=True):
        for declared in result_types(node) if isinstance(value, torch.Tensor) else ():
            shape = tuple(concrete(size, joint.sizes) for size in declared.shape)
            assert (value.shape, value.dtype) == (shape, declared.dtype), node.format_node()
    return outputs[0], {name: gradients[name] for name in tensors if name in gradients}


def check(model, splits, inputs=None, tolerance=2e-5, autocast=None):
    inputs, reference = inputs or batch(), copy.deepcopy(model)
    joint = sharded_joint(model, inputs, splits, autocast=autocast)
    loss, gradients = run(joint, model, inputs, splits)
    with torch.autocast("cpu", autocast, enabled=autocast is not None):
        expected = eager_step(reference, *inputs)
    torch.testing.assert_close(loss, expected, rtol=tolerance, atol=0)
    assert_same_tensors(gradients, gradients_of(reference), tolerance)
    return joint


def whole_values(joint):
    """The operators that make a tensor with all of the vocabulary and another axis."""
    made = (node for node in body(joint.graph) if not ctx_op(node) and not is_view(node))
    return [op_name(node) for node in made for it in result_types(node) if VOCAB in it.shape and it.numel != VOCAB]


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


def entropy(logits, labels, **options):
    return F.cross_entropy(logits.reshape(-1, VOCAB), labels.reshape(-1), **options)


def picked(logits, labels):
    return logits.log_softmax(-1).gather(-1, labels.clamp(min=0)[..., None])[..., 0]


LOSSES = {
    "mean": lambda m, h, y: entropy(m.head(h), y),
    "sum": lambda m, h, y: entropy(m.head(h), y, reduction="sum"),
    "by hand": lambda m, h, y: (entropy(m.head(h), y, reduction="none") * (y.flatten() % 3)).sum() / (y > 0).sum(),
    "another ignored": lambda m, h, y: entropy(m.head(h), y.clamp(min=0), ignore_index=24),
    "class weights": lambda m, h, y: entropy(m.head(h), y, weight=m.classes),
    "smoothing": lambda m, h, y: entropy(m.head(h), y, label_smoothing=0.2),
    "weighted smoothing": lambda m, h, y: entropy(m.head(h), y, weight=m.classes, label_smoothing=0.2),
    "soft cap": lambda m, h, y: entropy((m.head(h) / 0.5).tanh() * 0.5, y),
    "learned scale": lambda m, h, y: entropy(m.head(h) / m.scale.exp(), y),
    "shifted": lambda m, h, y: entropy(m.head(h)[:, :-1].contiguous(), y[:, 1:]),
    "last token": lambda m, h, y: entropy(m.head(h)[:, -1], y[:, -1]),
    "classes second": lambda m, h, y: F.cross_entropy(m.head(h).transpose(1, 2), y, label_smoothing=0.1),
    "selected": lambda m, h, y: F.cross_entropy(m.head(h)[y >= 0], y[y >= 0]),
    "whole shards barred": lambda m, h, y: entropy(m.head(h).masked_fill(m.barred, -torch.inf), y),
    "far from zero": lambda m, h, y: entropy(m.head(h) - 200, y),
    "gathered": lambda m, h, y: -F.logsigmoid(picked(m.head(h), y).sum(1) + 40).mean(),
    "in double": lambda m, h, y: entropy(m.head(h).double(), y),
    "two batches joined": lambda m, h, y: entropy(torch.cat([m.head(h), m.head(h.sin())], 1), y.repeat(1, 2)),
    "pooled over tokens": lambda m, h, y: entropy(m.head(h).mean(1), y[:, 0]),
    "summed along tokens": lambda m, h, y: entropy(m.head(h).cumsum(1) / 9, y),
    "einsum": lambda m, h, y: entropy(torch.einsum("bsh,vh->bsv", h, m.head.weight) + m.head.bias, y),
}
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


def _hooked(m, h, y):
    logits = m.head(h)
    logits.register_hook(lambda gradient: gradient - gradient.roll(1, -1) / 2)
    return entropy(logits.tanh(), y)


def _written_in_place(m, h, y):
    logits = m.head(h).transpose(0, 1)
    logits[0] *= 2
    return entropy(logits, y.T)


OTHER_USES = {
    "z-loss after": lambda m, h, y: entropy(z := m.head(h), y) + z.logsumexp(-1).square().mean(),
    "z-loss before": lambda m, h, y: (z := m.head(h)).logsumexp(-1).square().mean() + entropy(z, y),
    "soft labels": lambda m, h, y: F.cross_entropy(m.head(h).flatten(0, 1), m.extra.softmax(0).T[y.flatten() % 5]),
    "two losses": lambda m, h, y: entropy(z := m.head(h), y) + entropy(z * 2, y.flip(1)),
    "twice": lambda m, h, y: entropy(m.head(h), y) + entropy(m.head(h.sin()), y),
    "part of the vocabulary": lambda m, h, y: F.cross_entropy(m.head(h)[..., :30].flatten(0, 1), y.flatten() % 30),
    "normalized": lambda m, h, y: entropy(F.linear(h, F.normalize(m.head.weight, dim=0), m.head.bias), y),
    "penalty": lambda m, h, y: entropy(m.head(h), y) + m.head.weight.square().sum() + m.head.bias[3],
    "stored [in, out]": lambda m, h, y: torch.addmm(m.mix.bias, m.head(h).flatten(0, 1), m.head.weight).square().mean(),
    "two projections": lambda m, h, y: entropy(m.head(h) + h.sin() @ m.extra.T, y),
    "hook": _hooked,
    "written in place": _written_in_place,
    "restrided": lambda m, h, y: entropy(m.head(h).as_strided((len(h), 13, VOCAB), (13 * VOCAB, 1, 13)), y),
    "checkpoint": lambda m, h, y: torch.utils.checkpoint.checkpoint(LOSSES["mean"], m, h, y, use_reentrant=False),
}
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
