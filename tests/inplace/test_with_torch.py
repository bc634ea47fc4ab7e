"""PyTorch's own tools around a model in place."""

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn import functional as F
from torch.nn.utils import parametrizations, parametrize, prune
from torch.utils.checkpoint import checkpoint

from pipecompile import PipeCompileError
from tests.support.in_place import Classifier, assert_as_eager, batch, everything_of, in_place, loss_of, train


def checkpoint_around_a_call(model):
    checkpoint(lambda x: model(x)["logits"].sin(), batch()[0], use_reentrant=False).sum().backward()


def hooks_on_saved_tensors(model):
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, torch.Tensor.detach):
        loss = loss_of(model)
    loss.backward()


def transforms(model):
    train(model, steps=1)
    x, y = batch()
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(model(forward_ad.make_dual(x, x))["logits"]).tangent
    return tangent, torch.func.grad(lambda x: model(x, y)["loss"])(x), torch.vmap(model)(torch.stack([x, 2 * x]))


def parametrized(model):
    optimizer = train(model, steps=1)
    parametrizations.spectral_norm(model.head)
    prune.l1_unstructured(model.body[0], "weight", 0.5)
    train(model, optimizer)
    parametrize.remove_parametrizations(model.head, "weight")
    prune.remove(model.body[0], "weight")


@pytest.mark.parametrize("script", [checkpoint_around_a_call, hooks_on_saved_tensors, transforms, parametrized])
def test_a_script_gives_eagers_results(script):
    assert_as_eager(script)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_torch_compile():
    def script(model):
        optimizer = train(torch.compile(model, backend="eager"))
        torch.compile(F.cross_entropy, backend="eager")(model(batch()[0])["logits"], batch()[1]).backward()
        torch.compile(optimizer.step, backend="eager")()
        model.compile(backend="eager")
        train(model)

    assert_as_eager(script)


class Checkpointed(Classifier):
    """Its backward pass moves the running statistics again."""

    def __init__(self):
        super().__init__(nn.BatchNorm1d(8))

    def forward(self, x, y):
        return {"loss": F.cross_entropy(self.head(checkpoint(self.body, x, use_reentrant=False)), y)}


def test_a_buffer_that_the_backward_pass_writes():
    def script(model):
        value = (loss := loss_of(model)).item()
        between = everything_of(model)
        loss.backward()
        train(model)
        return value, between

    assert_as_eager(script, Checkpointed, microbatches=1)
    with (
        in_place(model := Checkpointed(), microbatches=1),
        pytest.raises(PipeCompileError, match="before the next call"),
    ):
        (loss_of(model, 0) + loss_of(model, 1)).backward()
