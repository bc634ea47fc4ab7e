"""A model around `flex_attention`, and a way to run PyTorch's own on any device."""

import warnings
from contextlib import contextmanager
from unittest import mock

import torch
from torch import nn
from torch.nn.attention import flex_attention as flex

HEADS, FEATURES = 4, 8
WIDTH = HEADS * FEATURES


class FlexNet(nn.Module):
    """Two layers, each of which calls `attend(self, q, k, v, **inputs)`."""

    def __init__(self, attend, key_heads=HEADS):
        super().__init__()
        self.attend, self.heads = attend, [HEADS, key_heads, key_heads]
        self.projections = nn.ModuleList(nn.Linear(WIDTH, sum(self.heads) * FEATURES, bias=False) for _ in range(2))
        self.outputs = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(2))
        self.bias = nn.Parameter(torch.randn(HEADS, 64))

    def forward(self, x, **inputs):
        for projection, output in zip(self.projections, self.outputs, strict=True):
            q, k, v = projection(x).unflatten(2, (-1, FEATURES)).transpose(1, 2).split(self.heads, 1)
            x = x + output(self.attend(self, q, k, v, **inputs).transpose(1, 2).view(x.shape))
        return x.square().mean()


def documents(rows=6, length=12):
    return (torch.rand(rows, length) < 0.3).cumsum(1)


def within(document):
    return lambda b, h, q, k: (q >= k) & (document[b, q] == document[b, k])


def causal(b, h, q, k):
    return q >= k


@contextmanager
def unfused_flex():
    """PyTorch's forward formula for uncompiled calls, under autograd. That is quick, and has a backward on the CPU."""
    from torch._higher_order_ops.flex_attention import sdpa_dense

    with (
        mock.patch.multiple(
            flex,
            flex_attention_hop=sdpa_dense,
            _validate_device=lambda *operands: None,
            _FLEX_ATTENTION_DISABLE_COMPILE_DEBUG=True,
        ),
        torch.compiler.set_stance("force_eager"),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore", DeprecationWarning)
        yield
