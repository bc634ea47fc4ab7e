"""Seeded random models whose blocks hold Python state, for random_edits.py to change between steps."""

from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import nn

from tests.support.custom_gradients import experts
from tests.support.models import WIDTH, Net
from tests.support.random_models import COUPLED_LOSSES, FEATURES, LOSSES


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


BLOCK_FEATURES = [
    lambda net, h, other, tokens: h * 2 if net.training else h + other,
    lambda net, h, other, tokens: h.cos() if net.calls > 1 else h,
    lambda net, h, other, tokens: h * 2 if net.linear.weight.requires_grad else h,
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
"""Those that need a `Block`, or that a pipeline may refuse."""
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
        self.table = 1 + torch.rand(WIDTH)
        self.register_buffer("shift", torch.rand(WIDTH))
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, h, other, tokens):
        """It reads all of its state, so that every edit shows."""
        gain = self.closure(self.scale * self.options["gains"][1] * self.config.temperature * self.GAIN)
        h = self.linear(h) if self.adapter is None else self.linear(h) + self.adapter(h)
        h = self.activation(torch.addcmul(self.shift + SETTINGS["offset"], h, self.table * gain))
        return self.feature(self, h.sin() if self.options["wave"] else h, other, tokens)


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
        features = generator.sample(FEATURES + BLOCK_FEATURES, 3)
        self.blocks = nn.ModuleList(kind(feature, shared) for kind, feature in zip(kinds, features, strict=True))
        self.skips = [generator.randint(0, index) for index in range(3)]
        self.losses = [generator.choice(LOSSES), *generator.sample(COUPLED_LOSSES, generator.random() < 0.25)]

    def forward(self, tokens, labels, weights=None, temperature=1.0):
        seen = [self.embed(tokens)]
        for block, skip in zip(self.blocks, self.skips, strict=False):
            seen.append(block(seen[-1], seen[skip], tokens))
        y = self.head(seen[-1] if weights is None else seen[-1] * weights[..., None]) / temperature
        return sum(loss(y, labels) for loss in self.losses)
