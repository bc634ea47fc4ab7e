"""Seeded random models, made of the features that break pipelines."""

from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.support.custom_gradients import Reverse, Round, experts, hooked
from tests.support.models import WIDTH, Net


def count(net, h, other, tokens):
    net.calls += 1
    return h * (1 + 1 / net.calls)


def taught(net, h, other, tokens):
    with torch.no_grad():
        teacher = net.shared(other)
    return h * teacher.sigmoid()


def assigned(net, h, other, tokens):
    h = h.clone()
    h[..., :3] += other[..., 3:6]
    return h


FEATURES = [
    lambda net, h, other, tokens: h + other,
    lambda net, h, other, tokens: net.shared(h),
    lambda net, h, other, tokens: (h + 0.1).relu_(),
    lambda net, h, other, tokens: Reverse.apply(h) + Round.apply(other),
    lambda net, h, other, tokens: hooked(h * 1, lambda gradient: gradient * 3),
    lambda net, h, other, tokens: checkpoint(lambda x: net.shared(x).sin(), h, use_reentrant=False),
    lambda net, h, other, tokens: (h @ other.mT).masked_fill(tokens[:, None] == 0, -9).softmax(-1) @ h,
    lambda net, h, other, tokens: h.transpose(0, 1).cumsum(0).transpose(0, 1) / h.shape[1],
    lambda net, h, other, tokens: h.sin() if (tokens == 7).sum() % 2 else h.cos(),
    lambda net, h, other, tokens: h + net.experts(h),
    lambda net, h, other, tokens: h * other.detach().tanh(),
    count,
    taught,
    assigned,
]
LOSSES = [
    lambda y, labels: F.cross_entropy(y.flatten(0, 1), labels.flatten()),
    lambda y, labels: (
        F.cross_entropy(y.flatten(0, 1), labels.flatten(), torch.arange(1, 12).to(y), reduction="sum") / 9
    ),
    lambda y, labels: (y.square().sum(-1) * (labels > 4)).sum() / ((labels > 4).sum() + 1),
    lambda y, labels: y[labels >= 0].abs().mean(),
]
COUPLED_LOSSES = [
    lambda h, labels: (h.mean(1) @ h[:, 0].T).logsumexp(1).mean(),
    lambda h, labels: h.softmax(-1).mean((0, 1)).square().sum(),
    lambda h, labels: h.transpose(0, 1).flatten(0, 1).cumsum(0).sin().mean(),
    lambda h, labels: h[labels >= 0].var(0).sum(),
    lambda h, labels: (h.flip(0) * h).mean(),
    lambda h, labels: (h.sum((1, 2)).softmax(0).detach()[:, None, None] * h).square().sum(),
]
"""Each may read any layer's result."""


def average(net, h, other, tokens):
    if net.training:
        net.shift.lerp_(h.detach().mean((0, 1)), 0.25)
    return h


def remembered(net, h, other, tokens):
    if net.training:
        net.shift = 0.5 * net.shift + other.detach().amax((0, 1))
    return h


def written_twice(net, h, other, tokens):
    h = h * 1
    view = h[..., ::2]
    view.mul_(2)
    return h.masked_fill_((tokens == 3)[..., None], 0.5) + view.sum(-1, keepdim=True)


def with_capacity(net, h, other, tokens):
    flat = h.flatten(0, 1)
    kept = (tokens.flatten() == 5).nonzero()[:4, 0]
    return flat.index_add(0, kept, net.shared(flat[kept])).view_as(h)


def padded_attention(net, h, other, tokens):
    mask = (tokens != 0)[:, None, None] | torch.eye(h.shape[1], dtype=torch.bool)
    return F.scaled_dot_product_attention(h[:, None], other[:, None], h[:, None], mask)[:, 0]


STATEFUL_FEATURES = [
    lambda net, h, other, tokens: h * net.scale,
    lambda net, h, other, tokens: h.sin() if net.options["wave"] else h * net.options["gains"][1],
    lambda net, h, other, tokens: h * net.config.temperature,
    lambda net, h, other, tokens: net.closure(h),
    lambda net, h, other, tokens: h * net.GAIN + SETTINGS["offset"],
    lambda net, h, other, tokens: h + net.shift,
    lambda net, h, other, tokens: h * net.table,
    lambda net, h, other, tokens: h * 2 if net.training else h + other,
    lambda net, h, other, tokens: h.cos() if net.calls > 1 else h,
    lambda net, h, other, tokens: h * 2 if net.linear.weight.requires_grad else h,
    lambda net, h, other, tokens: h if net.adapter is None else h + net.adapter(h),
    lambda net, h, other, tokens: h * 2 if h.shape[1] > 4 else h / h.shape[0],
    lambda net, h, other, tokens: h - other.mean(0),
    lambda net, h, other, tokens: h.masked_scatter((tokens == 2)[..., None], other[tokens == 2].exp()),
    lambda net, h, other, tokens: torch.stack([row.cumsum(0) for row in h]) / 4,
    lambda net, h, other, tokens: net.recurrent(h)[0],
    average,
    remembered,
    written_twice,
    with_capacity,
    padded_attention,
]
"""For a `Block`, whose state the edits of random_edits.py change between steps."""
COUPLED_LOSSES = [
    lambda y, labels: F.cross_entropy(y.mean(1) @ y[:, 0].T, torch.arange(len(y))),
    lambda y, labels: y.softmax(-1).mean((0, 1)).square().sum(),
    lambda y, labels: y.sum(1).var(0, correction=0).mean(),
    lambda y, labels: F.softplus(y.mean((1, 2)) - y.mean((1, 2)).flip(0)).mean(),
]
SETTINGS = {"offset": 0.0}


def multiplier(factor):
    return lambda h: h * factor


class Block(nn.Module):
    GAIN = 1.0

    def __init__(self, feature, shared):
        super().__init__()
        self.feature, self.shared, self.adapter = feature, shared, None
        self.linear, self.activation = nn.Linear(WIDTH, WIDTH), nn.Tanh()
        self.experts, self.recurrent = Net(experts), nn.GRU(WIDTH, WIDTH, batch_first=True)
        self.scale, self.options = 1.5, {"wave": False, "gains": [1.0, 0.5]}
        self.config, self.closure = SimpleNamespace(temperature=0.7), multiplier(0.9)
        self.table = torch.rand(WIDTH)
        self.register_buffer("shift", torch.rand(WIDTH))
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, h, other, tokens):
        return self.feature(self, self.activation(self.linear(h)), other, tokens)


class UntraceableBlock(Block):
    def forward(self, h, other, tokens):
        return super().forward(h + self.experts.a.bias[0].item(), other, tokens)


class RandomBlocks(nn.Module):
    """As `RandomModel`, but each feature has a module of its own with Python state, and some of those run eagerly."""

    def __init__(self, generator):
        super().__init__()
        self.embed, self.head = nn.Embedding(11, WIDTH), nn.Linear(WIDTH, 11, bias=False)
        if generator.random() < 0.5:
            self.head.weight = self.embed.weight
        shared = nn.Linear(WIDTH, WIDTH)
        kinds = generator.choices([Block, UntraceableBlock], [3, 1], k=3)
        features = generator.sample(FEATURES + 2 * STATEFUL_FEATURES, 3)
        self.blocks = nn.ModuleList(kind(feature, shared) for kind, feature in zip(kinds, features, strict=True))
        self.skips = [generator.randint(0, index) for index in range(3)]
        self.losses = [generator.choice(LOSSES), *generator.sample(COUPLED_LOSSES, generator.random() < 0.25)]

    def forward(self, tokens, labels, weights=None, temperature=1.0):
        seen = [self.embed(tokens)]
        for block, skip in zip(self.blocks, self.skips, strict=False):
            seen.append(block(seen[-1], seen[skip], tokens))
        y = self.head(seen[-1] if weights is None else seen[-1] * weights[..., None]) / temperature
        return sum(loss(y, labels) for loss in self.losses)


class RandomModel(nn.Module):
    def __init__(self, generator, coupled_terms=0):
        super().__init__()
        self.embed, self.shared, self.unused = nn.Embedding(11, WIDTH), nn.Linear(WIDTH, WIDTH), nn.Linear(2, 2)
        self.experts = Net(experts)
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH).requires_grad_(generator.random() > 0.2) for _ in range(5))
        self.steps = [(generator.choice(FEATURES), generator.randint(0, index)) for index in range(5)]
        self.losses = generator.sample(LOSSES, generator.randint(1, 2))
        self.terms = [(generator.choice(COUPLED_LOSSES), generator.randint(0, 5)) for _ in range(coupled_terms)]
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, tokens, labels):
        seen = [self.embed(tokens)]
        for layer, (feature, earlier) in zip(self.layers, self.steps, strict=True):
            seen.append(feature(self, layer(seen[-1]).tanh(), seen[earlier], tokens))
        exact = sum(loss(seen[-1] @ self.embed.weight.T, labels) for loss in self.losses)
        return sum((term(seen[layer], labels) for term, layer in self.terms), exact)


def random_batch(count, length):
    tokens, labels = torch.randint(11, (2, count, length))
    return tokens, labels.masked_fill(torch.arange(length) < torch.arange(count)[:, None], -100)
