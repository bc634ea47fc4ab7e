"""Many ways to spell a head and its loss, and a check of their graphs on the interpreter against eager."""

import copy
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import nn

from pipecompile.capture.batch import read_batch
from pipecompile.capture.retry import capture
from pipecompile.capture.tracer import ModelAndLoss
from pipecompile.ir.ctx import Op
from pipecompile.ir.graph import LOSS_GRADIENT, body, ctx_op, result_types
from pipecompile.ir.interpreter import interpret
from pipecompile.ir.operators import is_view, op_name
from pipecompile.ir.shards import shard_with_key
from pipecompile.ir.sizes import concrete
from pipecompile.passes import rewrite_graph, with_large_layers
from tests.support.eager import assert_same_tensors, eager_step, gradients_of

VOCAB, WIDTH = 37, 6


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
    joint = with_large_layers(rewrite_graph(trace.joint), splits)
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
    "shifted and gathered": lambda m, h, y: picked(m.head(h)[:, :-1], y[:, 1:]).sum(),
    "in double": lambda m, h, y: entropy(m.head(h).double(), y),
    "two batches joined": lambda m, h, y: entropy(torch.cat([m.head(h), m.head(h.sin())], 1), y.repeat(1, 2)),
    "pooled over tokens": lambda m, h, y: entropy(m.head(h).mean(1), y[:, 0]),
    "summed along tokens": lambda m, h, y: entropy(m.head(h).cumsum(1) / 9, y),
    "einsum": lambda m, h, y: entropy(torch.einsum("bsh,vh->bsv", h, m.head.weight) + m.head.bias, y),
}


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
