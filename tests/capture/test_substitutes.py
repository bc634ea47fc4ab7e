"""Each substitute gives its function's results and gradients, and lets the batch be split."""

import random

import pytest
import torch
import torch.nn.functional as F

from pipecompile.capture.substitutes import SUBSTITUTES

IDS = torch.tensor([[1, 1, 1], [0, 1, 3], [2, 2, 4], [4, 0, 1]])


def assert_substitutes(function, call, *tensors):
    """`call(function, *tensors)` must reach the substitute."""
    found = []
    for candidate in (SUBSTITUTES[function], function):
        leaves = [tensor.clone().requires_grad_() for tensor in tensors]
        result = call(candidate, *leaves)
        found.append((result, torch.autograd.grad(result.sin().sum(), leaves)))
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("padding_idx", [None, 1, -1])
@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_embedding_bag(mode, padding_idx):
    options = {"mode": mode, "padding_idx": padding_idx}
    assert_substitutes(F.embedding_bag, lambda bag, weight: bag(IDS, weight, **options), torch.randn(5, 3))


def test_embedding_bag_with_weights():
    def call(bag, weight, scales):
        return bag(IDS, weight, mode="sum", per_sample_weights=scales, padding_idx=1)

    assert_substitutes(F.embedding_bag, call, torch.randn(5, 3), torch.randn(4, 3))


@pytest.mark.parametrize(("shape", "indices"), [((4, 5), IDS), ((1, 5), IDS), ((4, 5), IDS[:1])])
def test_take_along_dim(shape, indices):
    assert_substitutes(torch.take_along_dim, lambda take, x: take(x, indices, -1), torch.randn(shape))


@pytest.mark.parametrize(("mask", "shape"), [(IDS > 1, [2]), (IDS > 9, [2]), (IDS[:, 0] > 0, [3, 1]), (IDS > 1, [])])
def test_assigning_a_learned_value_by_a_mask(mask, shape):
    def call(assign, x, value):
        x = x.clone()
        assert assign(x, mask, value) is None
        return x

    assert_substitutes(torch.Tensor.__setitem__, call, torch.randn(4, 3, 2), torch.randn(shape))


@pytest.mark.parametrize("values", [IDS, IDS[0], IDS[0, 0], IDS[:0]])
def test_unique_consecutive(values):
    torch.testing.assert_close(SUBSTITUTES[torch.unique_consecutive](values), values.unique_consecutive())


def test_as_strided_with_random_strides():
    generator, substituted = random.Random(0), 0
    for _ in range(400):
        order = generator.sample(range(3), 3)
        x = torch.randn([(3, 6, 8)[dim] for dim in order]).movedim((0, 1, 2), order)
        size = [3, *generator.choices([1, 2, 3], k=3)]
        stride = [x.stride(0), *generator.choices([0, 1, 2, 3, x.stride(1), x.stride(2), 2 * x.stride(1)], k=3)]
        if SUBSTITUTES[torch.as_strided](x, size, stride) is not NotImplemented:
            substituted += 1
            assert_substitutes(torch.as_strided, lambda view, x, size=size, stride=stride: view(x, size, stride), x)
    assert substituted > 100
