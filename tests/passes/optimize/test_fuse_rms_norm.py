"""On CUDA an RMS norm that is spelled out becomes one kernel, if its derivative is the usual one."""

import copy

import pytest
import torch

import pipecompile
from tests.support.eager import assert_same_tensors, assert_step_matches
from tests.support.models import around, rows
from tests.support.zoo import ZOO

pytestmark = pytest.mark.cuda_trace


def norm(x, hook=None, rstd_of=lambda rstd: rstd, dim=-1):
    variance = x.pow(2).mean(dim, keepdim=True)
    if hook is not None:
        variance.register_hook(hook)
    return x * rstd_of(torch.rsqrt(variance + 1e-6))


def hook_on_rstd(rstd):
    rstd.register_hook(lambda gradient: 3 * gradient)
    return rstd


def with_its_rstd(x):
    rstd = torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)
    return x * rstd + rstd


def kernels(pipe):
    code = "".join(stage.code for stage in pipe.stages)
    return code.count("_fused_rms_norm("), code.count("_fused_rms_norm_backward(")


@pytest.mark.parametrize(
    ("middle", "expected"),
    [
        (lambda h: norm(h), (1, 1)),
        (lambda h: h + norm(h) * h, (1, 1)),
        (lambda h: norm(norm(h) + h), (2, 2)),
        (lambda h: h + norm(h.detach()), (1, 0)),
        (lambda h: norm(h, rstd_of=torch.detach), (0, 0)),
        (lambda h: norm(h, hook=lambda gradient: 3 * gradient), (0, 0)),
        (lambda h: norm(h, rstd_of=hook_on_rstd), (0, 0)),
        (lambda h: norm(h, dim=1), (0, 0)),
        (lambda h: h.detach() * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6), (0, 0)),
        (lambda h: h * torch.rsqrt(h.detach().pow(2).mean(-1, keepdim=True) + 1e-6), (0, 0)),
        (with_its_rstd, (0, 0)),
    ],
)
def test_gradients_are_eagers_whether_or_not_it_is_fused(middle, expected):
    model = around(lambda net, h: middle(h))
    pipe = pipecompile.compile(model, 3, microbatches=2, schedule="zero_bubble")
    assert_step_matches(pipe, copy.deepcopy(model), rows(6, 3))
    assert kernels(pipe) == expected


@pytest.mark.parametrize("name", ["llama", "deepseek_v3", "gemma2"])
def test_a_bfloat16_decoder_is_as_exact_as_in_eager(name):
    model, inputs = ZOO[name](num_hidden_layers=1)
    model, exact = model.bfloat16(), {}
    for dtype in (torch.float32, torch.bfloat16):
        reference = copy.deepcopy(model).to(dtype)
        reference(**inputs).loss.backward()
        exact[dtype] = torch.cat([each.grad.float().flatten() for each in reference.parameters()])
    pipe = pipecompile.compile(model, 2, microbatches=2)
    pipe.step(**inputs)
    ours = torch.cat([each.float().flatten() for each in pipe.gradients().values()])
    eagers = (exact[torch.bfloat16] - exact[torch.float32]).norm() / exact[torch.float32].norm()
    assert_same_tensors({"all": ours}, {"all": exact[torch.float32]}, 2 * eagers)
    norms = sum("RMSNorm" in type(module).__name__ for module in model.modules())
    assert kernels(pipe) == (norms, norms)
