"""A small training run, for the tests of checkpoints."""

import random

import numpy as np
import torch
from torch import nn

import pipecompile
from tests.support.models import WIDTH, TiedLM, text

QUICK = {"hardware": pipecompile.Hardware(), "schedule": "1f1b", "microbatches": 2}


def adamw(model):
    matrices = [parameter for parameter in model.parameters() if parameter.ndim > 1]
    rest = [parameter for parameter in model.parameters() if parameter.ndim <= 1]
    return [torch.optim.AdamW([{"params": matrices}, {"params": rest, "weight_decay": 0.0}], lr=0.05)]


class Run:
    """Batches come from the global generator, so two runs see the same ones only if that was restored."""

    def __init__(
        self, ranks, build=TiedLM, optimizers=adamw, batch=text, device="cpu", runs_on="cpu", seed=0, **options
    ):
        torch.manual_seed(seed), random.seed(seed), np.random.seed(seed)
        with torch.device(device):
            self.model = build()
        self.pipe, self.batch = pipecompile.compile(self.model, ranks, device=runs_on, **QUICK | options), batch
        self.optimizers = [self.pipe.optimizer(each) for each in optimizers(self.model)]
        self.schedulers = [torch.optim.lr_scheduler.CosineAnnealingLR(each, 8) for each in self.optimizers]

    def train(self, steps):
        losses = []
        for _ in range(steps):
            losses.append(self.pipe.step(**self.batch()).item())
            for optimizer, scheduler in zip(self.optimizers, self.schedulers, strict=True):
                optimizer.step()
                optimizer.zero_grad()
                scheduler.step()
        return losses

    def save(self, path):
        self.pipe.save(path, self.optimizers, [each.state_dict() for each in self.schedulers])

    def load(self, path):
        for scheduler, state in zip(self.schedulers, self.pipe.load(path, self.optimizers), strict=True):
            scheduler.load_state_dict(state)
        return self

    def state(self):
        """All that a checkpoint restores."""
        optimizers = [each.state_dict() for each in self.optimizers]
        rates = [float(group["lr"]) for each in optimizers for group in each["param_groups"]]
        moments = [each["state"] for each in optimizers]
        return dict(self.pipe.state_dict()), moments, rates, torch.get_rng_state(), self.pipe.loss_scale


class Stateful(nn.Linear):
    def __init__(self, gain=1.0):
        super().__init__(WIDTH, WIDTH)
        self.gain = gain

    def get_extra_state(self):
        return {"gain": self.gain, "more": {"table": torch.arange(3)}}

    def set_extra_state(self, state):
        self.gain = state["gain"]
        if self.gain < 0:
            raise ValueError("negative")


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
