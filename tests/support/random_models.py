"""Seeded random models, made of the features that break pipelines."""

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
