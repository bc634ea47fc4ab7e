"""PyTorch's layers for which CUDA has operators of its own are compiled, split by rows, and give eager's gradients."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import pipecompile
from tests.support.eager import assert_same_tensors, check, gradients_of
from tests.support.models import WIDTH, Net, rows
from tests.support.sweeps import sweep


def images(h):
    return h.reshape(-1, 4, 4, 4)


def on_images(layer, h):
    return layer(images(h))


def bent(layer, h):
    """The mean square of what an instance norm returns is a constant, whose gradient is only rounding."""
    return layer(images(h)).sin()


def two_steps(cell, h):
    state = cell(h[:, 1], cell(h[:, 0]))
    return state[0] + state[1] if isinstance(state, tuple) else state


def sequence(layer, h):
    return layer(h[:, :2])[0]


def spatial_transformer(layer, h):
    grid = F.affine_grid(h[:, :2, :3], images(h).shape, align_corners=True)
    return F.grid_sample(images(h), grid, align_corners=True)


def unpooled(layer, h):
    return F.max_unpool2d(*F.max_pool2d(images(h), 2, return_indices=True), 2)


LAYERS = {
    "GRUCell": (lambda: nn.GRUCell(WIDTH, WIDTH), two_steps),
    "LSTMCell": (lambda: nn.LSTMCell(WIDTH, WIDTH), two_steps),
    "LSTMCell without biases": (lambda: nn.LSTMCell(WIDTH, WIDTH, bias=False), two_steps),
    "GRU": (lambda: nn.GRU(WIDTH, WIDTH, batch_first=True), sequence),
    "grid_sample": (nn.Identity, spatial_transformer),
    "max_unpool": (nn.Identity, unpooled),
    "frozen BatchNorm": (lambda: nn.BatchNorm2d(4).eval(), on_images),
    "InstanceNorm": (lambda: nn.InstanceNorm2d(4, affine=True), bent),
    "RMSNorm": (lambda: nn.RMSNorm(WIDTH), nn.RMSNorm.__call__),
    "depthwise convolution": (lambda: nn.Conv2d(4, 4, 3, groups=4), on_images),
}
QUICK_LAYERS = ["LSTMCell", "frozen BatchNorm", "RMSNorm", "depthwise convolution"]


@pytest.mark.parametrize("autocast", [None, pytest.param(torch.bfloat16, marks=pytest.mark.cuda_trace)])
@pytest.mark.parametrize("name", sweep(LAYERS, lambda name: name in QUICK_LAYERS))
@pytest.mark.filterwarnings("ignore:Mismatch dtype between input and weight")
def test_a_layer_is_compiled_and_split(name, autocast, device):
    make, apply = LAYERS[name]
    model = Net(lambda net, x: (apply(net.layer, net.a(x)).float() + 0.5).square().mean(), layer=make())
    pipe = pipecompile.compile(model, 2, microbatches=2, autocast=autocast, schedule="1f1b")
    reference, x = copy.deepcopy(model).to(device), rows(6, WIDTH)
    pipe.step(x)
    with torch.autocast(device, autocast, enabled=autocast is not None):
        loss = reference(x.to(device))
    loss.backward()
    assert_same_tensors(pipe.gradients(), gradients_of(reference), 1e-4 if autocast is None else 3e-2)
    assert not any("ctx.eager" in stage.code for stage in pipe.stages)


BIASES = {
    "padded by PyTorch": lambda h: h[:, None, :, :5].sin(),
    "sliced by the model": lambda h: h[:, None, :, :5],
    "a part of a split": lambda h: h.split(5, -1)[0][:, None],
}


@pytest.mark.cuda_trace
@pytest.mark.parametrize("name", BIASES)
def test_an_attention_bias_stays_aligned_wherever_a_cut_falls(name):
    def body(net, x):
        bias = BIASES[name](net.a(x))
        h = net.b(x)[:, None]
        return net.c(F.scaled_dot_product_attention(h.sin(), h.cos(), h, attn_mask=bias)).square().mean()

    pipe = check(Net(body), rows(6, 5), gpus=8, microbatches=2, schedule="gpipe")
    assert any("efficient_attention(" in stage.code for stage in pipe.stages)
