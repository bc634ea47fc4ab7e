"""A gradient has its tensor's symbolic shape, whatever sizes the derivatives after it have."""

import pytest
import torch

from pipecompile.ir.graph import body, operands, tensor_type
from pipecompile.ir.operators import op_name
from pipecompile.ir.sizes import ROWS
from tests.support.passes import Function, captured

LOSSES = {
    "halves": lambda h: torch.sub(*h.chunk(2)).square().mean(),
    "halves and the whole": lambda h: torch.sub(*h.chunk(2)).square().mean() + h.sum(),
    "pairs": lambda h: h.view(-1, 2, 3).amax(1).sum(),
}


@pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)
def test_the_gradient_that_reaches_the_layers_has_their_rows(loss):
    joint = captured(Function(lambda m, x: loss((x @ m.w).tanh()), w=(4, 3)), torch.randn(8, 4))
    (derivative,) = [node for node in body(joint.graph) if op_name(node) == "tanh_backward"]
    assert [tensor_type(node).shape for node in (derivative, *operands(derivative))] == [(ROWS, 3)] * 3
