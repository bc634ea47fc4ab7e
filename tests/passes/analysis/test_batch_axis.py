"""Operators that keep rows apart are split, those that mix them are not, and either way the gradients are eager's.

The batch has as many rows as each of its other axes has elements, so that no shape can hide a wrong axis.
"""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support.eager import assert_mixing_step_matches, check, compile_with_reference
from tests.support.models import WIDTH, Net, around, rows
from tests.support.sweeps import sweep

INDEX = torch.tensor([3, 1, 4, 1, 5, 2, 6, 0])


def assign(h, index, value):
    h = h.clone()
    h[index] = value
    return h


def numbers(h):
    return torch.arange(h.shape[0])


def best(h):
    return h[:, :, 0].argmax(1)


def image(h):
    return h.reshape(-1, 4, 4, 4)


ALONG = {
    "softmax": lambda h, dim: h.softmax(dim),
    "cumsum": lambda h, dim: h.cumsum(dim),
    "sort": lambda h, dim: h.sort(dim).values,
    "flip": lambda h, dim: h.flip(dim),
    "roll": lambda h, dim: h.roll(1, dim),
    "centre": lambda h, dim: h - h.mean(dim, keepdim=True),
    "largest": lambda h, dim: h - h.max(dim, keepdim=True).values,
    "normalize": lambda h, dim: F.normalize(h, dim=dim),
    "select": lambda h, dim: h * h.select(dim, 1).unsqueeze(dim),
    "index_select": lambda h, dim: h.index_select(dim, INDEX),
    "gather": lambda h, dim: h.gather(dim, h.detach().argsort(2)),
    "scatter_add": lambda h, dim: h.scatter_add(dim, h.detach().argsort(2), h),
    "rotate halves": lambda h, dim: torch.cat(h.chunk(2, dim)[::-1], dim),
    "fft": lambda h, dim: torch.fft.fft(h, dim=dim).real,
    "layer_norm": lambda h, dim: F.layer_norm(h.transpose(dim, 2), [WIDTH]).transpose(dim, 2),
    "tril": lambda h, dim: h.transpose(dim, 1).tril().transpose(dim, 1),
    "shift": lambda h, dim: F.pad(h.transpose(dim, 2), (1, -1)).transpose(dim, 2),
    "attention": lambda h, dim: F.scaled_dot_product_attention(*[h.transpose(dim, 1)[None]] * 3)[0].transpose(dim, 1),
    "convolve": lambda h, dim: F.conv1d(h.transpose(dim, 2), torch.ones(8, 8, 3) / 9, padding=1).transpose(dim, 2),
    "products": lambda h, dim: ((g := h.transpose(dim, 1)) @ g.mT @ g).transpose(dim, 1) / 9,
}

APART = {
    "tokens in another order, each by itself": lambda h: h.reshape(8, -1, 8).transpose(0, 1),
    **{name: lambda h, operator=operator: operator(h, 1) for name, operator in ALONG.items()},
    "merged with the length": lambda h: h.flatten(0, 1).softmax(1).view_as(h),
    "merged after the length": lambda h: (
        h.transpose(0, 1).flatten(0, 1).softmax(1).view(h.shape[1], -1, 8).transpose(0, 1)
    ),
    "stacked in front": lambda h: torch.stack([h, h.sin()]).prod(0),
    "own row's position": lambda h: h * h[numbers(h), best(h)][:, None],
    "assigned at own row's position": lambda h: assign(h, (numbers(h), best(h)), 0.5),
    "assigned by a mask": lambda h: assign(h, h > 0.2, 0.0),
    "columns": lambda h: h[:, INDEX],
    "a table": lambda h: h * torch.linspace(0, 1, 8)[h.argsort(1)],
    "squeeze": lambda h: h * h.mean(1, keepdim=True).squeeze()[:, None],
    "the batch size as a number": lambda h: h.roll(h.shape[0] - 1, 1) / h.shape[0],
    "the row's number as a weight": lambda h: h * (numbers(h)[:, None, None] + 1.0),
    "a table per row": lambda h: h + torch.linspace(0, 1, 20)[: h.shape[0], None, None],
    "a table in another order": lambda h: (
        h.flatten(0, 1) * (numbers(h) + torch.arange(h.shape[1])[:, None] / 9).reshape(-1, 1)
    ).view_as(h),
    "pooling": lambda h: F.interpolate(F.max_pool2d(image(h), 2), scale_factor=2).view_as(h),
    "bilinear": lambda h: F.avg_pool2d(F.interpolate(image(h), scale_factor=2, mode="bilinear"), 2).view_as(h),
    "restrided": lambda h: h * h.sum(1).as_strided((h.shape[0], 2, 4), (8, 1, 2)).reshape(-1, 1, 8),
    "group_norm": lambda h: F.group_norm(image(h), 2).view_as(h),
    "instance_norm": lambda h: F.instance_norm(image(h), weight=torch.arange(4.0)).view_as(h),
    "complex": lambda h: torch.view_as_real(torch.view_as_complex(h.unflatten(2, (4, 2))) * 1j).flatten(2),
}

MIXED = {
    **{name: lambda h, operator=operator: operator(h, 0) for name, operator in ALONG.items()},
    "reshaped across rows": lambda h: h.reshape(8, -1, 8).transpose(0, 1).cumsum(1),
    "reshaped across rows and added": lambda h: h + h.reshape(8, -1, 8).transpose(0, 1),
    "reshaped across rows and weighted": lambda h: h.reshape(8, -1, 8).transpose(0, 1) * torch.arange(8.0)[:, None],
    "transposed and added": lambda h: h + h.transpose(0, 1),
    "two orders added": lambda h: (h.flatten(0, 1) + h.transpose(0, 1).flatten(0, 1)).view_as(h),
    "flat roll": lambda h: h.roll(3),
    "another row": lambda h: h[best(h)],
    "the next row": lambda h: h[(numbers(h) + 1) % h.shape[0]],
    "assigned to other rows": lambda h: assign(h, best(h), 0.5),
    "the first rows": lambda h: assign(h, slice(0, 3), 0.5),
    "the last row": lambda h: h + h[-1],
    "pairs of rows": lambda h: h.view(-1, 2, 8, 8).flip(1).view_as(h),
    "tiled": lambda h: h.repeat(2, 1, 1).view(-1, 2, 8, 8).sum(1),
    "batch_norm": lambda h: F.batch_norm(h, None, None, training=True),
    "a loop over rows": lambda h: torch.stack([row * index for index, row in enumerate(h)]),
    "an unlisted operator": lambda h: h.renorm(2, 1, 0.5),
}

# test_axis_rules.py checks each operator's rule. These need more than that table.
QUICK_APART = [
    "attention",
    "merged after the length",
    "assigned at own row's position",
    "the batch size as a number",
    "the row's number as a weight",
    "a table in another order",
    "instance_norm",
]
QUICK_MIXED = ["softmax", "reshaped across rows", "two orders added", "the next row", "tiled", "an unlisted operator"]


@pytest.mark.parametrize("name", sweep(APART, lambda name: name in QUICK_APART))
def test_rows_apart(name):
    check(around(lambda net, h: APART[name](h)), rows(8, 8), microbatches=5)


@pytest.mark.parametrize("name", sweep(MIXED, lambda name: name in QUICK_MIXED))
def test_rows_mixed(name):
    pipe, reference = compile_with_reference(around(lambda net, h: MIXED[name](h)), 3, batch_axes={"inputs": 0})
    assert_mixing_step_matches(pipe, reference, rows(8, 8))


def hooked_when_flat(h, hook):
    """The gradient that the hook gets has the length outermost, and comes from an operator without a rule."""
    flat = h.transpose(0, 1).flatten(0, 1).sin()
    flat.register_hook(hook)
    return F.layer_norm(flat, [WIDTH]).view(h.shape[1], -1, WIDTH).transpose(0, 1)


def test_a_hook_that_takes_the_length_for_the_rows_mixes_them():
    model = around(
        lambda net, h: hooked_when_flat(h, lambda gradient: gradient.view(-1, h.shape[1], WIDTH).flip(1).flatten(0, 1))
    )
    assert_mixing_step_matches(*compile_with_reference(model, 2), rows(6, 5), match="reshape at")


def test_a_hook_that_leaves_the_flat_dimension_alone_is_split():
    check(around(lambda net, h: hooked_when_flat(h, lambda gradient: gradient.flip(1))), rows(6, 5))


class Custom(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, forward, backward):
        ctx.derivative = backward
        ctx.save_for_backward(x)
        return forward(x)

    @staticmethod
    def backward(ctx, gradient):
        return ctx.derivative(gradient, *ctx.saved_tensors), None, None


def by_rows(h):
    return h.detach().flatten(0, 1)


def by_length(h):
    return h.detach().transpose(0, 1).flatten(0, 1)


def reordered(flat, h):
    return flat.view(h.shape[1], -1, WIDTH).transpose(0, 1).flatten(0, 1)


def hooked_before_a_mean(h, hook):
    """The gradient that the hook gets is the same for all rows."""
    flat = h.transpose(0, 1).flatten(0, 1).sin()
    flat.register_hook(hook)
    return flat.mean()


def hooked_when_sorted(h, hook):
    flat = h.flatten(0, 1)
    order = flat[:, 0].detach().sort().indices
    tokens = flat[order]
    tokens.register_hook(hook)
    return torch.zeros_like(flat).index_add(0, order, tokens * 2).view_as(h).square().mean()


def custom_when_flat(h, forward, backward):
    flat = Custom.apply(h.transpose(0, 1).flatten(0, 1), forward, backward)
    return F.layer_norm(flat, [WIDTH]).view(h.shape[1], -1, WIDTH).transpose(0, 1)


def custom_beside_the_other_order(h):
    other = h.transpose(0, 1).flatten(0, 1).sin().view(h.shape[1], -1, WIDTH).transpose(0, 1)
    flat = Custom.apply(other.flatten(0, 1), torch.sin, lambda gradient, x: gradient * x.cos())
    return flat.mean() + F.layer_norm(Custom.apply(flat, torch.exp, lambda g, x: g * x.exp()), [WIDTH])[:, 0].mean()


def weighed(h):
    return (h * torch.arange(float(WIDTH))).sin().mean()


BACKWARD_MIXES = {
    "times the other order": lambda h: weighed(hooked_when_flat(h, lambda g: g * by_rows(h))),
    "a custom backward": lambda h: weighed(custom_when_flat(h, torch.sin, lambda g, x: g * by_rows(h))),
    "returns the other order": lambda h: weighed(hooked_when_flat(h, lambda g: by_rows(h) / h.shape[1])),
    "a mean's gradient": lambda h: hooked_before_a_mean(h, lambda g: g * by_rows(h)),
    "straight through a reordering": lambda h: weighed(
        Custom.apply(h.transpose(0, 1).flatten(0, 1), lambda x: reordered(x, h), lambda g, x: g).view_as(h)
    ),
    "sorted tokens": lambda h: hooked_when_sorted(h, lambda g: g * by_rows(h)),
    "returns unsorted tokens": lambda h: hooked_when_sorted(h, lambda g: by_rows(h) * 2),
}

BACKWARD_KEEPS_APART = {
    "times the same order": lambda h: weighed(hooked_when_flat(h, lambda g: g * by_length(h))),
    "a custom backward": lambda h: weighed(custom_when_flat(h, torch.sin, lambda g, x: g * x.cos())),
    "beside zeros": lambda h: weighed(hooked_when_flat(h, lambda g: g.where(g > 0, torch.zeros_like(g)))),
    "a mean's gradient": lambda h: hooked_before_a_mean(h, lambda g: g * by_length(h)),
    "beside the other order": custom_beside_the_other_order,
    "sorted tokens": lambda h: hooked_when_sorted(h, lambda g: g * g.sigmoid()),
    "a flat mean": lambda h: h.transpose(0, 1).flatten().sin().view(-1, WIDTH).flatten().mean(),
}


def ending_in(loss):
    return Net(lambda net, x: loss(net.chain(x)))


@pytest.mark.parametrize("name", BACKWARD_MIXES)
def test_backward_code_that_pairs_two_orders_of_the_rows_mixes_them(name):
    assert_mixing_step_matches(*compile_with_reference(ending_in(BACKWARD_MIXES[name]), 2), rows(6, 5))


@pytest.mark.parametrize("name", BACKWARD_KEEPS_APART)
def test_backward_code_that_keeps_the_order_of_the_rows_is_split(name):
    check(ending_in(BACKWARD_KEEPS_APART[name]), rows(6, 5), gpus=2)


def counting(order):
    return torch.arange(order.shape[0])


INVERSES = {
    "index_put": lambda order: torch.empty_like(order).index_put_((order,), counting(order)),
    "index_copy": lambda order: torch.empty_like(order).index_copy_(0, order, counting(order)),
    "scatter": lambda order: torch.zeros_like(order).scatter_(0, order, counting(order)),
    "argsort": torch.argsort,
}
NOT_INVERSES = {
    "the order itself": lambda order: order,
    "descending": lambda order: order.argsort(descending=True),
    "the sorted order": lambda order: order.sort().values,
    "counting down": lambda order: torch.empty_like(order).index_put_((order,), counting(order).flip(0)),
    "other values": lambda order: torch.empty_like(order).index_put_((counting(order),), order),
    "of another order": lambda order: order.float().sin().argsort().argsort(),
    "of tokens that repeat": lambda order: torch.zeros_like(order).index_put_((order // 5,), counting(order)),
}


def sorted_and_put_back(invert, finish=lambda tokens, places: tokens[places]):
    def loss(h):
        flat = h.flatten(0, 1)
        order = flat[:, 0].detach().sort().indices
        return (finish(flat[order].sin(), invert(order)) * flat).square().mean()

    return ending_in(loss)


@pytest.mark.parametrize("name", INVERSES)
def test_sorted_tokens_may_be_put_back_by_the_inverse_order(name):
    pipe = check(sorted_and_put_back(INVERSES[name]), rows(6, 5), gpus=2)
    assert not pipe.report_data()["coupled"]


@pytest.mark.parametrize("name", NOT_INVERSES)
def test_sorted_tokens_that_are_put_back_by_anything_else_mix(name):
    assert_mixing_step_matches(*compile_with_reference(sorted_and_put_back(NOT_INVERSES[name]), 2), rows(6, 5))


@pytest.mark.parametrize("name", ["index_put", "argsort"])
def test_the_inverse_order_is_no_number(name):
    model = sorted_and_put_back(INVERSES[name], lambda tokens, places: tokens[places] * places[:, None])
    assert_mixing_step_matches(*compile_with_reference(model, 2), rows(6, 5))


class Untraceable(nn.Module):
    def forward(self, x):
        return x.sin() * torch.from_numpy(x.detach().numpy())


def test_a_module_that_runs_eagerly_gets_no_gradient_in_another_order():
    def loss(net, x):
        h = net.chain(x)
        flat = net.eager(h.flatten(0, 1))
        flat.register_hook(lambda gradient: by_length(h) * 2)
        return flat.mean()

    assert_mixing_step_matches(*compile_with_reference(Net(loss, eager=Untraceable()), 2), rows(6, 5))


def test_a_learned_table_per_row_is_not_split():
    model = around(lambda net, h: h + net.table[: h.shape[0]], table=nn.Parameter(torch.randn(20, WIDTH)))
    assert_mixing_step_matches(*compile_with_reference(model, 2), rows(), match="slice at")


def test_a_vector_that_happens_to_be_as_long_as_the_batch():
    model = Net(lambda net, x, scale: (net.chain(x) * scale[:, None]).square().mean())
    check(model, rows(5, 5), torch.randn(5))


def test_inputs_without_rows_reach_every_microbatch():
    model = Net(lambda net, x, mask, scale: (mask @ net.chain(x)).square().mean() * scale)
    check(model, rows(7, 5), torch.ones(5, 5).tril(), torch.tensor(3.0))
