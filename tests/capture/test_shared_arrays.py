"""NumPy arrays and tensors that share memory in eager."""

import numpy as np
import pytest
import torch

import pipecompile
from tests.support.eager import check
from tests.support.models import WIDTH, around, rows
from tests.support.sweeps import cases


def ones():
    return np.ones(WIDTH, "float32")


def read_after_write(net, h):
    array = ones()
    return h * torch.from_numpy(array).mul_(3) * float(array.sum())


def refilled(convert):
    def middle(net, h):
        array = ones()
        for index in range(3):
            array[:] = index + 1
            h = h + convert(array)
        return h

    return middle


def written_local(net, h):
    array = ones()
    table = torch.from_numpy(array)
    table[2:] = h.detach().new_full((), 3)
    return h * table / array.shape[0]


def written_after_numpy(net, h):
    table = torch.ones(WIDTH)
    array = table.numpy()
    table[:4].mul_(3)
    return h * float(array.mean())


def written_after_dropped_numpy(net, h):
    table = torch.ones(WIDTH)
    scale = float(table.numpy().sum())
    return h * table.mul_(net.c.bias.detach()) * scale


REFUSED = {
    "from_numpy": lambda net, h: h * torch.from_numpy(net.array).add_(1),
    "as_tensor": lambda net, h: h * torch.as_tensor(net.array).add_(1),
    "asarray": lambda net, h: h * torch.asarray(net.array).add_(1),
    "a view of a view": lambda net, h: h * torch.from_numpy(net.array[2:])[:1].add_(1),
    "a local array that is read again": read_after_write,
    "an array that is refilled": refilled(torch.from_numpy),
}
FOLLOWED = {
    "a copy of an array that is refilled": refilled(torch.tensor),
    "a converted array that is refilled": refilled(lambda array: torch.as_tensor(array, dtype=torch.float16)),
    "a written copy": lambda net, h: h * torch.tensor(net.array).add_(1),
    "a local array that is not read again": written_local,
    "a write after numpy()": written_after_numpy,
    "a write after its array is dropped": written_after_dropped_numpy,
}


@pytest.mark.parametrize("name", cases(REFUSED, ["from_numpy", "a local array that is read again"]))
def test_a_write_that_only_one_side_would_see_is_refused(name):
    with pytest.raises(pipecompile.CaptureError, match=r"share their memory, at .*test_shared_arrays.py:\d+"):
        pipecompile.compile(around(REFUSED[name], array=ones()), 2, example_inputs=rows())


@pytest.mark.parametrize("name", cases(FOLLOWED, ["a copy of an array that is refilled", "a write after numpy()"]))
def test_followed(name):
    check(around(FOLLOWED[name], array=ones()), rows(), gpus=2)
