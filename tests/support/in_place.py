"""Run one script on a plain model and on a model in place, and compare all that it returns or leaves."""

import copy

import torch
from torch import nn
from torch.nn import functional as F

import pipecompile
from pipecompile.runtime.rank import Rank

OPTIONS = {"gpus": 2, "microbatches": 2, "schedule": "1f1b", "hardware": "a100"}


class Classifier(nn.Module):
    def __init__(self, middle=None):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 8), middle or nn.Tanh(), nn.Linear(8, 8))
        self.head = nn.Linear(8, 3)

    def forward(self, x, y=None):
        features = self.body(x)
        output = {"logits": self.head(features), "features": features}
        return output if y is None else {"loss": F.cross_entropy(output["logits"], y), **output}


def batch(seed=0, rows=6):
    generator = torch.Generator().manual_seed(seed)
    return 3 * torch.randn(rows, 4, generator=generator), torch.randint(3, (rows,), generator=generator)


def loss_of(model, seed=0):
    return model(*batch(seed))["loss"]


def train(model, optimizer=None, steps=2, before=lambda: None, after=lambda: None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1)
    for seed in range(steps):
        loss_of(model, seed).backward()
        before()
        optimizer.step()
        optimizer.zero_grad()
        after()
    return optimizer


def in_place(model, **options):
    return pipecompile.compile(model, inplace=True, **OPTIONS | options)


def everything_of(model):
    gradients = {f"{name}.grad": weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
    return copy.deepcopy({**model.state_dict(), **gradients})


def assert_as_eager(script, build=Classifier, **options):
    """Also what `close` hands back. Returns the closed pipeline."""
    model = build()
    reference = copy.deepcopy(model)
    torch.manual_seed(1)
    expected = script(reference)
    with in_place(model, **options) as pipe:
        torch.manual_seed(1)
        torch.testing.assert_close(script(model), expected, rtol=1e-4, atol=1e-5)
        torch.testing.assert_close(everything_of(model), everything_of(reference), rtol=1e-4, atol=1e-5)
    assert {type(weight) for weight in model.parameters()} == {nn.Parameter}
    torch.testing.assert_close(everything_of(model), everything_of(reference), rtol=1e-4, atol=1e-5)
    return pipe


def count_commands(monkeypatch, name):
    """A list that gets the arguments of each such command on any rank."""
    calls, command = [], getattr(Rank, name)

    def noting(rank, *arguments, **keywords):
        calls.append(arguments)
        return command(rank, *arguments, **keywords)

    noting.__name__ = name
    monkeypatch.setattr(Rank, name, noting)
    return calls
