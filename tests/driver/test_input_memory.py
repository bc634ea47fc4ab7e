"""Inputs that the model writes to, or that share memory."""

import copy

import pytest
import torch

import pipecompile
from pipecompile.driver.input_memory import overlap
from tests.support.eager import eager_step
from tests.support.models import WIDTH, Net, rows


def doubling(net, x, y):
    y.mul_(2)
    return (net.chain(x) - y).square().mean()


def test_overlap_is_exact():
    table = torch.zeros(4, 6)
    assert overlap(table[:, :-1], table[:, 1:])
    assert overlap(table[1], table.t()[2])
    assert overlap(table, torch.from_numpy(table.numpy()[1:]))
    assert not overlap(table[:, :3], table[:, 3:])
    assert not overlap(table, table.clone())


def test_a_write_reaches_the_caller_and_a_later_overlap_is_refused():
    model, table = Net(doubling), torch.randn(7, 2 * WIDTH)
    pipe, reference, theirs = pipecompile.compile(model, 2), copy.deepcopy(model), table.clone()
    for _ in range(2):
        with torch.no_grad():
            expected = reference(*theirs.split(WIDTH, 1))
        torch.testing.assert_close(pipe.step(*table.split(WIDTH, 1)), expected)
        torch.testing.assert_close(table, theirs)
    message = r"writes to input 'inputs.1' at .*test_input_memory.py:\d+, and that shares memory with input 'inputs.0'"
    with pytest.raises(pipecompile.CaptureError, match=message):
        pipe.step(table[:, :WIDTH], table[:, 1 : WIDTH + 1])


@pytest.mark.slow
def test_one_tensor_given_twice_sees_its_own_write():
    model, x = Net(doubling), rows()
    theirs = x.clone()
    expected = eager_step(copy.deepcopy(model), theirs, theirs)
    torch.testing.assert_close((pipecompile.compile(model, 2).step(x, x), x), (expected, theirs))


def test_a_write_that_needs_the_weights_warns_when_the_tensor_returns():
    pipe, x = pipecompile.compile(Net(lambda net, x: net.chain(x.add_(net.a.bias.detach())).mean()), 1), rows()
    pipe.step(x)
    pipe.step(rows())
    with pytest.warns(pipecompile.PipeCompileWarning, match=r"did not reach your tensor"):
        pipe.step(x)


SHARED = {
    "a written input": (doubling, "shares memory with kept, which would not see the write"),
    "a written buffer": (
        lambda net, x, y: (net.chain(x) * net.kept.add_(1).mean() - y).mean(),
        "shares memory with kept, which changes on the ranks",
    ),
    "is": (lambda net, x, y: net.chain(x).mean() * (1 + (y is net.kept)), r"`is` at .*test_input_memory.py:\d+"),
}


@pytest.mark.parametrize("name", SHARED)
def test_an_input_that_is_a_buffer(name):
    body, message = SHARED[name]
    model = Net(body, kept=rows())
    with pytest.raises(pipecompile.CaptureError, match=message):
        pipecompile.compile(model, 1).step(rows(), model.kept)
