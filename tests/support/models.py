"""Small models for the tests."""

import torch
from torch import nn

WIDTH = 8


class Net(nn.Module):
    """Four linear layers `a` to `d`, and whatever else is given, with `body(self, *inputs)` as the forward pass."""

    def __init__(self, body, **extras):
        super().__init__()
        self.a, self.b, self.c, self.d = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.body = body
        for name, extra in extras.items():
            if isinstance(extra, torch.Tensor) and not isinstance(extra, nn.Parameter):
                self.register_buffer(name, extra)
            else:
                setattr(self, name, extra)

    def forward(self, *inputs, **keywords):
        return self.body(self, *inputs, **keywords)

    def chain(self, x):
        return self.d(self.c(self.b(self.a(x).tanh()).tanh()).tanh())


def mlp(**extras):
    return Net(lambda net, x: net.chain(x).square().mean(), **extras)


def around(middle, **extras):
    """`middle(net, h)` sits between two pairs of layers."""
    return Net(lambda net, x: net.d(net.c(middle(net, net.b(net.a(x).tanh()))).tanh()).square().mean(), **extras)


def rows(count=7, *middle):
    return torch.randn(count, *middle, WIDTH)


class TiedLM(nn.Module):
    def __init__(self, vocab=11, dropout=0.0):
        super().__init__()
        self.embed = nn.Embedding(vocab, WIDTH, padding_idx=0)
        self.blocks = nn.Sequential(
            *(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Dropout(dropout)) for _ in range(4))
        )
        self.head = nn.Linear(WIDTH, vocab, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens, labels=None):
        logits = self.head(self.blocks(self.embed(tokens)))
        if labels is None:
            return {"logits": logits}
        return {"loss": nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten()), "logits": logits}


def text(count=6, length=5, vocab=11):
    """Row i has about i fewer counted labels."""
    tokens, labels = torch.randint(vocab, (2, count, length))
    return {"tokens": tokens, "labels": labels.masked_fill(torch.arange(length) < torch.arange(count)[:, None], -100)}


class Tangle(nn.Module):
    """Ten units, with skips, a tied head, a reused layer, a frozen one and an input that is read late."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(11, WIDTH)
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(7))
        self.layers[2].requires_grad_(False)

    def forward(self, tokens, labels):
        seen = [self.embed(tokens)]
        for index, layer in enumerate([*self.layers, self.layers[1]]):
            seen.append(layer(seen[-1]).tanh() + seen[index // 2] * (tokens > index)[..., None])
        return nn.functional.cross_entropy((seen[-1] @ self.embed.weight.T).flatten(0, 1), labels.flatten())


def tangled_batch(count):
    tokens, labels = torch.randint(11, (2, count, 3))
    return tokens, labels.masked_fill(labels < 3, -100).index_fill(1, torch.tensor([0]), 5)


@torch.library.custom_op("tests::halve", mutates_args=())
def halve(x: torch.Tensor) -> torch.Tensor:
    return x / 2


halve.register_fake(torch.empty_like)
halve.register_autograd(lambda ctx, gradient: gradient / 2)
