"""A pipeline and an eager model that are given the same calls, in whatever order."""

import copy
import random

import pytest
import torch
from torch import nn

import pipecompile
from pipecompile import RankError
from tests.support.eager import assert_same_tensors, eager_step, gradients_of
from tests.support.models import WIDTH, TiedLM, text
from tests.support.resuming import QUICK


class Twins:
    """A pipeline and its eager twin, with tied weights. Each method acts on both, and compares what it can see."""

    def __init__(self, gpus=4, replicas=2, kind=torch.optim.SGD, **options):
        self.model, self.reference = self.build()
        self.pipe = pipecompile.compile(self.model, gpus, replicas=replicas, device="cpu", **QUICK | options)
        self.use_optimizer(kind)
        self.pipe._warned_of_old_gradients = True  # these tests add to applied gradients on purpose

    def build(self):
        model = TiedLM()
        return model, copy.deepcopy(model)

    def batch(self):
        return text()

    def use_optimizer(self, kind):
        self.ours = self.pipe.optimizer(kind(self.model.parameters(), lr=0.1))
        self.theirs = kind(self.reference.parameters(), lr=0.1)

    def step(self):
        batch = self.batch()
        torch.testing.assert_close(self.pipe.step(**batch), eager_step(self.reference, **batch))

    def accumulate(self):
        with self.pipe.no_sync():
            self.step()

    def forward(self):
        batch = self.batch()
        torch.testing.assert_close(self.pipe(**batch), self.reference(**batch))

    def clip(self, limit=0.05):
        norm = nn.utils.clip_grad_norm_(self.reference.parameters(), limit)
        torch.testing.assert_close(self.pipe.clip_grad_norm_(limit), norm)

    def clip_harder(self):
        self.clip(0.01)

    def update(self):
        self.ours.step()
        self.theirs.step()

    def zero(self):
        self.ours.zero_grad()
        self.theirs.zero_grad()

    def fill_with_zeros(self):
        self.pipe.zero_grad(set_to_none=False)
        self.reference.zero_grad(set_to_none=False)

    def check_gradients(self):
        torch.testing.assert_close(self.pipe.gradients(), gradients_of(self.reference))

    def check_weights(self):
        assert_same_tensors(self.pipe.state_dict(), self.reference.state_dict())

    def iterate(self):
        self.step()
        self.clip()
        self.update()
        self.zero()

    def run_at_random(self, count):
        actions = [self.step, self.clip, self.update] * 2
        actions += [self.accumulate, self.forward, self.clip_harder, self.zero, self.fill_with_zeros]
        actions += [self.check_gradients, self.check_weights]
        for action in random.Random(0).choices(actions, k=count):
            action()
        self.check_gradients()
        self.check_weights()


class Picky(torch.optim.SGD):
    """It refuses the embedding, on its owner alone, after it has updated all else."""

    def step(self, closure=None):
        (group,) = self.param_groups
        refused = [weight for weight in group["params"] if group.get("refuses") and weight.shape == (11, WIDTH)]
        for weight in group["params"]:
            if weight.grad is not None and all(weight is not other for other in refused):
                weight.data -= group["lr"] * weight.grad
        if refused:
            raise ArithmeticError("not this one")


def assert_survives_an_optimizer_that_raises(twins):
    twins.step()
    twins.clip()
    for optimizer in (twins.ours, twins.theirs):
        optimizer.param_groups[0]["refuses"] = True
    with pytest.raises(ArithmeticError):
        twins.theirs.step()
    with pytest.raises(RankError, match="not this one") as caught:
        twins.ours.step()
    assert "stopped" not in str(caught.value)
    twins.check_gradients()  # scaled once
    twins.check_weights()
    twins.forward()  # on every copy
    for optimizer in (twins.ours, twins.theirs):
        optimizer.param_groups[0]["refuses"] = False
    twins.iterate()
    twins.check_weights()
