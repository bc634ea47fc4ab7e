"""The operators of a chunked head, and the memory that they take within a call."""

import pytest
import torch
import torch.nn.functional as F

from pipecompile.costs.head import workspace
from pipecompile.ops import head
from pipecompile.ops.head import HEAD_LOSS, HEAD_LOSS_BACKWARD
from pipecompile.runtime.profiling import MemoryGauge
from tests.support.single_calls import node_of

CLASSES, WIDTH = 2048, 2


def operands(tokens, dtype=torch.float32, steps=""):
    hidden, weight = torch.randn(tokens, WIDTH, dtype=dtype), torch.randn(CLASSES, WIDTH, dtype=dtype)
    return hidden, weight, None, torch.randint(CLASSES, [tokens]), -100, steps, False


def test_no_tokens_add_nothing():
    total, (hidden, weight, _, *others) = torch.ones(CLASSES, WIDTH), operands(0)
    losses, _, of_hidden, of_bias = HEAD_LOSS_BACKWARD(
        total, torch.tensor(torch.inf), [True, True], hidden, weight, torch.ones(CLASSES), *others
    )
    assert (losses.shape, of_hidden.shape) == ((0,), (0, WIDTH))
    assert total.eq(1).all() and of_bias.eq(0).all()


@pytest.mark.parametrize(("label", "ignore_index"), [(CLASSES, -100), (-1, -100), (-100, None)])
def test_a_label_out_of_range_raises(label, ignore_index):
    hidden, weight, _, labels, *_ = operands(3)
    labels[1] = label
    with pytest.raises(IndexError, match="out of bounds"):
        HEAD_LOSS(hidden, weight, None, labels, ignore_index, "", False)


def test_chunks_and_blocks_that_do_not_come_out_even():
    hidden, weight, _, labels, *_ = given = operands(2 * head.CPU_CHUNK_TOKENS + 150)
    labels[::3] = -100
    total, gradient = torch.zeros_like(weight), torch.randn(len(hidden))
    losses, _, of_hidden, _ = HEAD_LOSS_BACKWARD(total, gradient, [True, False], *given)
    expected = F.cross_entropy(hidden.requires_grad_() @ weight.requires_grad_().T, labels, reduction="none")
    expected.backward(gradient)
    torch.testing.assert_close((losses, of_hidden, total), (expected, hidden.grad, weight.grad), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("dtype", "steps"),
    [
        (torch.float32, ""),
        (torch.bfloat16, ""),
        (torch.bfloat16, "to float32"),
        (torch.bfloat16, "div 30.0, tanh, mul 30.0, to float32"),
        (torch.bfloat16, "to float32, div 30.0, tanh, mul 30.0, mul 0.5"),
    ],
)
def test_the_planned_workspace_is_what_a_call_holds(dtype, steps):
    given = None, torch.tensor(1.0), [False, False], *operands(head.CPU_CHUNK_TOKENS + 1, dtype, steps)
    with MemoryGauge(torch.device("cpu"), []) as gauge:
        head._head_loss_backward(*given)  # the gauge does not look into an operator
    assert gauge.peak == pytest.approx(workspace(node_of(HEAD_LOSS_BACKWARD, *given), {}), rel=0.015)
