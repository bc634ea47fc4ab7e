"""Pieces of models whose gradients, or whose control flow, no graph of the forward pass shows."""

import torch


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -2 * gradient


class Round(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return (4 * x).round() / 4

    @staticmethod
    def backward(ctx, gradient):
        return gradient * (ctx.saved_tensors[0].abs() < 0.5)


def hooked(h, hook):
    h.register_hook(hook)
    return h


def experts(net, h):
    chosen, result = net.a(h).argmax(-1) % 3, torch.zeros_like(h)
    for index, layer in enumerate((net.b, net.c, net.d)):
        if (mine := chosen == index).any():
            result[mine] = layer(h[mine])
    return result
