"""A model in place whose tensors, or whose inputs, are on the ranks' kind of device."""

import pytest
import torch
from torch import nn

from tests.support.in_place import Classifier, assert_as_eager, batch

pytestmark = pytest.mark.models


def loop(model, device, scaler=None):
    """On a GPU, autograd runs the backward pass in a thread of its own."""
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9), []
    scaler = scaler or torch.amp.GradScaler(device, enabled=False)
    for seed in range(3):
        output = model(*(each.to(device) for each in batch(seed)))
        loss = output["loss"] if seed else output["logits"].square().mean()
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        losses += [loss.detach(), nn.utils.clip_grad_norm_(model.parameters(), 0.5)]
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    return losses


def test_a_model_that_is_on_the_device(device):
    assert_as_eager(lambda model: loop(model, device, torch.amp.GradScaler(device)), lambda: Classifier().to(device))


def test_a_model_that_is_moved_there(device):
    def script(model):
        model(*batch())["loss"].backward()
        losses = loop(model.to(device), device)
        return losses, model.cpu()(*batch())["loss"].item()

    assert_as_eager(script)
