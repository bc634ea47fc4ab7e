"""Build models on the meta device, and compare what they are given with a real model's tensors."""

import torch

import pipecompile

QUICK = {"hardware": pipecompile.Hardware(), "schedule": "1f1b"}


def on_meta(build, **arguments):
    with torch.device("meta"):
        return build(**arguments)


def assert_identical(actual, expected):
    torch.testing.assert_close(dict(actual), dict(expected), rtol=0, atol=0)


def all_tensors(model):
    return {**dict(model.named_parameters()), **dict(model.named_buffers())}
