"""What training scripts do with their model beside the step. Each runs on a pipeline and on `EagerPipeline`."""

import copy
import io
import pickle

import torch
from torch import nn

from tests.support.in_place import Classifier, batch

X, Y = batch()


class EagerPipeline:
    """The members of Pipeline that the scripts use, in plain PyTorch."""

    def __init__(self, model):
        self.model = model

    def __call__(self, *args, **kwargs):
        with torch.no_grad():
            return self.model(*args, **kwargs)

    def step(self, *args, **kwargs):
        (loss := self.model(*args, **kwargs)["loss"]).backward()
        return loss.detach()

    def optimizer(self, optimizer):
        return optimizer

    def state_dict(self):
        return copy.deepcopy(self.model.state_dict())

    def copy_to_model(self):
        pass

    def close(self):
        pass


class Counting(nn.Module):
    """It has a buffer that each step changes, and one that stays."""

    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))
        self.register_buffer("gain", torch.ones(8))

    def forward(self, x):
        self.calls.add_(1)
        return x.tanh() * self.gain


class Script:
    """A model with a frozen layer, and its pipeline and optimizers."""

    def __init__(self, compile, kind=torch.optim.SGD):
        self.compile, self.model = compile, Classifier(Counting())
        self.model.body[0].requires_grad_(False)
        self.weight = self.model.head.weight
        self.pipe = compile(self.model)
        self.original = kind([p for p in self.model.parameters() if p.requires_grad], lr=0.1)
        self.optimizer = self.pipe.optimizer(self.original)

    def step(self):
        return self.pipe.step(X, Y)

    def update(self):
        self.optimizer.step()
        self.optimizer.zero_grad()

    def train(self):
        self.step()
        self.update()
        return self


def saved(value):
    torch.save(value, stream := io.BytesIO())
    return torch.load(io.BytesIO(stream.getvalue()), weights_only=False)


def moving_average(s):
    average = torch.zeros(3, 8)
    with torch.no_grad():
        torch._foreach_lerp_([average], [s.weight], 0.5)
    return average


def data_assigned(s):
    other = torch.zeros(3, 8)
    other.data = s.weight.data
    return other.clone()


def held_since_before(take):
    def read(s):
        s.pipe.copy_to_model()
        held = take(s)
        s.train()
        return held.clone()

    return read


def compiled_again(closes):
    def read(s):
        if closes:
            s.pipe.close()
        return s.compile(s.model).step(X, Y)

    return read


def read_after_close(s):
    s.pipe.close()
    return s.weight.clone()


WEIGHT_READS = {
    "an operator": lambda s: s.weight.norm(),
    "a list of operands": lambda s: torch.cat([torch.ones(1, 8), s.weight]),
    "a keyword": lambda s: torch.add(torch.ones(8), other=s.weight),
    "indexing": lambda s: s.weight[0, 0].item(),
    "a cast": lambda s: s.weight.double(),
    "a copy into another": lambda s: torch.zeros(3, 8).copy_(s.weight),
    "data": lambda s: s.weight.data.clone(),
    "data, assigned": data_assigned,
    "numpy": lambda s: s.weight.data.numpy().copy(),
    "a list": lambda s: s.weight.tolist(),
    "a new parameter": lambda s: nn.Parameter(s.weight).clone(),
    "a buffer": lambda s: float(s.model.body[1].calls),
    "a call": lambda s: s.model(X)["logits"].clone(),
    "forward": lambda s: s.model.forward(X)["logits"],
    "a submodule's call": lambda s: s.model.head(torch.ones(8)),
    "a submodule's state dict": lambda s: copy.deepcopy(s.model.head.state_dict()),
    "deepcopy": lambda s: copy.deepcopy(s.model.head).weight,
    "pickle": lambda s: pickle.loads(pickle.dumps(s.model.head)).weight,
    "torch.save": lambda s: saved(s.model).head.weight,
    "an average": moving_average,
    "AveragedModel": lambda s: torch.optim.swa_utils.AveragedModel(s.model).module.head.weight,
    "a view that was held": held_since_before(lambda s: s.weight.data[0]),
    "a state dict that was held": held_since_before(lambda s: s.model.state_dict()["head.weight"]),
    "after close": read_after_close,
    "compiled again": compiled_again(closes=False),
    "compiled again after close": compiled_again(closes=True),
}
"""Each follows an update, and returns what it has read."""


def unscale(s):
    scaler = torch.amp.GradScaler("cpu", init_scale=4.0)
    scaler.scale(torch.ones(()))
    scaler.unscale_(s.optimizer)


GRADIENT_USES = {
    "dividing": lambda s: [p.grad.div_(8) for p in s.model.parameters() if p.grad is not None],
    "dropping": lambda s: setattr(s.weight, "grad", None),
    "setting": lambda s: setattr(s.weight, "grad", torch.ones(3, 8)),
    "clipping the norm": lambda s: nn.utils.clip_grad_norm_(s.model.parameters(), 0.01),
    "clipping the values": lambda s: nn.utils.clip_grad_value_(s.model.parameters(), 0.01),
    "the model's zero_grad": lambda s: s.model.zero_grad(),
    "the original optimizer's zero_grad": lambda s: s.original.zero_grad(),
    "GradScaler": unscale,
    "a backward pass of its own": lambda s: s.weight.square().sum().backward(),
}
"""Each comes between a step and an update."""
