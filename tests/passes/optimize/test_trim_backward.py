"""The backward pass is trimmed where that spares passes over memory, and its gradients stay eager's."""

import pytest
import torch
from torch import nn

from tests.support.eager import assert_step_matches, check, compile_with_reference
from tests.support.models import WIDTH, around, rows


def backward_code(pipe):
    return "".join(stage.code.partition("def backward_input")[2] for stage in pipe.stages)


@pytest.mark.parametrize(
    "norm", [lambda net, h: net.norm(h), lambda net, h: h * (h.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt()]
)
def test_a_norms_derivative_is_not_expanded(norm):
    pipe = check(around(lambda net, h: h + norm(net, h), norm=nn.RMSNorm(WIDTH)), rows(7, 3))
    assert "addcmul" in backward_code(pipe) or "_fused_rms_norm_backward" in backward_code(pipe)  # CUDA's own kernel
    assert ", 1.0)" not in backward_code(pipe)


@pytest.mark.parametrize("order", [(2, 0, 3, 1), (2, 3, 1, 0), (2, 0, 1, 3)])
def test_the_parts_of_a_fused_projection_are_stacked_once(order):
    def middle(net, h):
        first, second = h.unflatten(-1, (2, -1)).permute(order).unbind(0)
        return torch.stack([first * second, first.sin()]).permute(*torch.tensor(order).argsort().tolist()).flatten(2)

    code = backward_code(check(around(middle), rows(7, 3)))
    assert "aten.stack" in code
    assert "clone(d_stack" not in code


def test_a_cut_may_fall_at_every_operator_of_a_norm():
    model = around(lambda net, h: h + h * (h.pow(2).mean(-1, keepdim=True) + 1).rsqrt())
    check(model, rows(7, 3), gpus=14, microbatches=2, schedule="gpipe")


def test_half_precision_is_rounded_as_in_eager(device):
    model = around(lambda net, h: h + h * (h.pow(2).mean(-1, keepdim=True) + 1).rsqrt()).bfloat16()
    pipe, reference = compile_with_reference(model, 2, microbatches=1)
    assert_step_matches(pipe, reference.to(device), rows().to(device, torch.bfloat16), tolerance=0)
    assert "addcmul" not in backward_code(pipe)


@pytest.mark.parametrize(
    ("first", "second", "is_joined"),
    [(slice(3, None), slice(3), True), (slice(4), slice(4, 8), True), (slice(5), slice(2, 5), False)],
)
def test_the_gradients_of_two_slices_that_cover_an_axis_are_joined(first, second, is_joined):
    model = around(lambda net, h: torch.cat([-h[..., first], h[..., second].sin()], -1))
    pipe, reference = compile_with_reference(model, 2, microbatches=2)
    assert_step_matches(pipe, reference, rows(6, 3))
    assert any("slice_backward" in stage.code for stage in pipe.stages) != is_joined
