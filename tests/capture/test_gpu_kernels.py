"""A trace on the CPU that is planned for a GPU has the GPU's kernels, and still gives eager's results."""

import copy
import re

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import pipecompile
from tests.support.eager import assert_step_matches
from tests.support.models import Net, around, rows

aten = torch.ops.aten
OPTIONS = {"hardware": "h100", "device": "cpu", "microbatches": 2, "schedule": "1f1b"}


class Attending(nn.Module):
    """Four heads share two of keys, whose values are wider. The CPU has no fused kernel for that."""

    def __init__(self, attend):
        super().__init__()
        self.query, self.key, self.value = nn.Linear(8, 32), nn.Linear(8, 16, bias=False), nn.Linear(8, 32)
        self.bias, self.attend = nn.Parameter(torch.randn(4, 5, 5)), attend

    def forward(self, x):
        parts = (self.query, 4), (self.key, 2), (self.value, 2)
        query, key, value = (layer(x).unflatten(2, (heads, -1)).transpose(1, 2) for layer, heads in parts)

        def attention(**options):
            return F.scaled_dot_product_attention(query, key, value, enable_gqa=True, **options)

        return self.attend(attention, self.bias, x).square().mean()


def code_of(pipe):
    return "".join(stage.code for stage in pipe.stages)


@pytest.mark.parametrize(
    "attend",
    [
        lambda attention, bias, x: attention(is_causal=True, scale=0.3),
        lambda attention, bias, x: attention(attn_mask=bias),
        lambda attention, bias, x: attention(attn_mask=x[:, None, :, :5] > 1),  # some queries see no key
    ],
)
def test_attention_is_fused_where_only_cuda_would_do_so(attend):
    model, x = Attending(attend), torch.randn(4, 5, 8)
    pipe = pipecompile.compile(model, 2, **OPTIONS)
    assert_step_matches(pipe, copy.deepcopy(model), x)
    assert "efficient_attention_backward(" in code_of(pipe) and "softmax" not in code_of(pipe)


def test_the_backward_kernel_drops_what_the_forward_kernel_dropped():
    def attention(*operands):
        torch.manual_seed(0)
        return aten._scaled_dot_product_efficient_attention(*operands, True, 0.4, True)[0]

    operands = [torch.randn(1, 2, 4, 4, dtype=torch.float64, requires_grad=True) for _ in range(4)]
    assert torch.autograd.gradcheck(attention, operands, fast_mode=True, check_undefined_grad=False)


def test_an_rms_norm_is_one_kernel():
    model = around(lambda net, h: h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6))
    pipe = pipecompile.compile(model, 2, **OPTIONS)
    assert_step_matches(pipe, copy.deepcopy(model), rows(6))
    assert "_fused_rms_norm_backward(" in code_of(pipe)


def test_autocast_widens_as_on_cuda_only_for_hardware_that_is_known_to_be_a_gpu():
    model = around(lambda net, h: F.dropout(h, 0.1).pow(3))
    options = OPTIONS | {"example_inputs": rows(6), "autocast": torch.bfloat16}
    for hardware, dtype in (("h100", "f32"), (pipecompile.Hardware(flops=1e14), "bf16")):
        code = code_of(pipecompile.compile(model, 1, **options | {"hardware": hardware}))
        assert re.search(r"aten\.pow.*# (\w+)", code)[1] == dtype
        assert "native_dropout(" in code


@pytest.mark.parametrize("inplace", [False, True])
def test_what_runs_on_the_cpu_has_the_cpus_autocast(inplace):
    model, x = Net(lambda net, x: net.chain(x).pow(2).sum()), rows(6)
    with torch.autocast("cpu", torch.bfloat16):
        expected = model(x)
        pipe = pipecompile.compile(model, 2, example_inputs=x, inplace=inplace, **OPTIONS)
        planned = pipe.plan
        loss = model(x) if inplace else pipe.step(x)
    assert loss.dtype == expected.dtype == torch.bfloat16
    assert pipe.plan == planned


@pytest.mark.cuda_trace
@pytest.mark.parametrize("autocast", [None, torch.bfloat16])
def test_the_costs_are_those_of_a_trace_on_cuda(autocast):
    def middle(net, h):
        heads = h.unflatten(2, (2, -1)).transpose(1, 2).repeat(1, 1, 1, 8)
        mixed = F.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.1, is_causal=True)
        return F.dropout(h.pow(3), 0.1) * mixed.mean((1, 3))[..., None]

    options = OPTIONS | {"example_inputs": rows(4, 256), "autocast": autocast}
    plans = [pipecompile.compile(around(middle), 1, **options | {"device": kind}).plan for kind in ("cpu", "cuda")]
    on_cpu, on_cuda = (sum(layer.saved_bytes for layer in plan.layers) for plan in plans)
    assert on_cpu == pytest.approx(on_cuda, rel=0.02)
    assert plans[0].step_time == pytest.approx(plans[1].step_time, rel=0.1)
