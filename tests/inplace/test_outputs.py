"""The outputs of a model in place behave as eager's tensors do, or say why they cannot."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from torch.nn import functional as F

from pipecompile import PipeCompileError
from pipecompile.inplace import lazy
from tests.support.in_place import Classifier, assert_as_eager, batch, in_place, loss_of, train


class Generous(Classifier):
    def forward(self, x, y):
        output = super().forward(x, y)
        return output | {"x": x, "weight": self.head.weight, "again": output["logits"], "t": output["features"].t()}


def losses_in_a_list(model):
    losses = [loss_of(model, seed) for seed in range(2)]
    sum(losses).backward()
    return torch.tensor([each.detach() for each in losses]), pickle.loads(pickle.dumps(losses[0])).item()


def running_total(model):
    total = loss_of(model)
    for _ in range(10 * lazy.MOST_WAITING):
        total = total + 1
    total.backward()
    return total.item()


def edits(model):
    output = model(*batch())
    output["loss"].data = torch.tensor(7.0)
    logits = output["logits"]
    logits[:, 0] = -5
    logits.t().mul_(3)
    F.cross_entropy(logits.unsqueeze_(0)[0], batch()[1]).backward()
    return output["again"].detach(), output["loss"].item()


def all_kinds(model):
    output = model(*batch())
    output["t"].register_hook(lambda gradient: 2 * gradient)
    (output["loss"] + output["weight"].sum() + output["again"].sum() + output["t"][0].sum()).backward()
    return {name: tensor.detach() for name, tensor in output.items()}


def gradient_of_logits(model):
    logits = model(*batch())["logits"]
    logits.retain_grad()
    logits.square().sum().backward(retain_graph=True)
    return logits.grad, torch.autograd.grad(logits.exp().sum(), logits)


@pytest.mark.parametrize("script", [losses_in_a_list, running_total, edits, all_kinds, gradient_of_logits])
def test_a_script_gives_eagers_results(script):
    assert_as_eager(script, Generous)


@pytest.mark.parametrize(
    "ask",
    [
        lambda loss, features: (features.retain_grad(), loss.backward()),
        lambda loss, features: (features.register_hook(lambda gradient: 2 * gradient), loss.backward()),
        lambda loss, features: torch.autograd.grad(loss, features, allow_unused=True),
    ],
    ids=["retain_grad", "hook", "grad"],
)
def test_a_gradient_that_exists_only_on_the_ranks_is_refused(ask):
    with in_place(model := Classifier()), pytest.raises(PipeCompileError, match="exists only on the ranks"):
        output = model(*batch())
        ask(output["loss"], output["features"])


def test_a_loss_that_is_kept_does_not_keep_its_call():
    with in_place(model := Classifier()) as pipe:
        train(model, steps=1)
        gc.disable()
        try:
            loss = loss_of(model)
            (call,) = map(weakref.ref, pipe._in_place.calls._live.values())
            loss.backward()
            assert call() is None
        finally:
            gc.enable()
        with pytest.raises(RuntimeError, match="a second time"):
            loss.backward()


def test_an_activation_that_a_hook_stores_raises_and_is_never_stale():
    model, seen = Classifier(), {"first": torch.zeros(6, 8)}
    model.body[0].register_forward_hook(lambda module, inputs, output: seen.update(first=output))
    with in_place(model) as pipe:
        train(model)
        traces = pipe._compiler.traces
        train(model)
        assert pipe._compiler.traces == traces
        assert copy.deepcopy(seen)["first"].shape == (6, 8)
        with pytest.raises(PipeCompileError, match=r"seen\.first was computed within a call"):
            seen["first"].sum()
