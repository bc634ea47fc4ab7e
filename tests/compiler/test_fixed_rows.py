"""Code that reads the number of rows leaves the layers pipelined, and never makes a micro-batch wrong."""

import math

import pytest
import torch
import torch.nn.functional as F

from tests.support.eager import assert_step_matches, compile_with_reference
from tests.support.models import WIDTH, Net, rows
from tests.support.sweeps import sweep

pytestmark = pytest.mark.models


def count(h):
    return int(h.shape[0])


def ranked(h):
    scores = h.square().sum(1)
    return sum(F.softplus(scores[i] - scores[j]) for i in range(len(h)) for j in range(i))


def written_by_row(h):
    result = torch.zeros(count(h), device=h.device)
    for i in range(count(h)):
        result[i] = h[i].sin().sum() * i
    return result.square().sum()


class Halved(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h):
        return h.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * (torch.arange(count(gradient), device=gradient.device) < 3)[:, None]


EXACT_BY_ROW = {
    "a number": lambda h: h.square().sum() / math.sqrt(h.shape[0]),
    "a reshape": lambda h: h.view(count(h), 2, -1).amax(2).square().mean(),
    "a flattening": lambda h: h.view(-1, 2, WIDTH // 2).view(count(h), -1).cumsum(1).square().mean(),
}
COUPLED = {
    "eye": lambda h: (h @ h.T - torch.eye(h.shape[0], device=h.device)).square().mean(),
    "weights by row": lambda h: (h * torch.arange(count(h), device=h.device)[:, None]).square().mean(),
    "a list of weights": lambda h: h.sum(1).square() @ torch.tensor([0.5**i for i in range(len(h))], device=h.device),
    "a whole slice": lambda h: h[: count(h)].square().mean(),
    "a slice": lambda h: h[: count(h) // 2].square().mean() + h.sum(),
    "a reshape across rows": lambda h: h.view(2, count(h) // 2, -1).prod(0).sum(),
    "an expansion": lambda h: (h.expand(count(h), -1) * h.roll(1, 0)).sum(),
    "own entries": lambda h: h[torch.arange(count(h)), torch.arange(count(h))].square().sum(),
    "pairs of rows": ranked,
    "a loop": lambda h: torch.stack([row.norm() * i for i, row in enumerate(h)]).logsumexp(0),
    "written by row": written_by_row,
    "a custom gradient": lambda h: Halved.apply(h).square().mean(),
}
QUICK = ("a flattening", "eye", "a loop")


@pytest.mark.parametrize("name", sweep(EXACT_BY_ROW | COUPLED, lambda name: name in QUICK))
def test_the_layers_stay_pipelined(name):
    loss = (EXACT_BY_ROW | COUPLED)[name]
    pipe, reference = compile_with_reference(Net(lambda net, x: loss(net.chain(x))), 2, microbatches=4, hardware="a100")
    for size in (6, 4):
        assert_step_matches(pipe, reference, rows(size))
        joint = pipe._inspected().staged.trace.joint
        assert joint.coupled_weights == 0
        assert (joint.coupled is None) == (name in EXACT_BY_ROW)
    assert pipe.plan.microbatches == 4
