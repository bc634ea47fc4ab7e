import math

import pytest
import torch

from pipecompile.compat.execution import foreach_norm, without_autograd


def test_without_autograd_nothing_is_recorded_and_the_results_are_ordinary_tensors():
    weight = torch.ones(2, requires_grad=True)
    with without_autograd():
        doubled = weight * 2
    assert not doubled.requires_grad and not doubled.is_inference()
    assert (weight * 2).requires_grad


@pytest.mark.parametrize("norm_type", [1.0, 2.0, math.inf])
def test_foreach_norm_widens_and_keeps_nan(norm_type):
    tensors = [torch.full([4], 6e4, dtype=torch.float16), torch.tensor([1, math.nan, 2], dtype=torch.float16)]
    expected = [torch.linalg.vector_norm(tensor.float(), norm_type) for tensor in tensors]
    torch.testing.assert_close(foreach_norm(tensors, norm_type, torch.float32), expected, equal_nan=True)
