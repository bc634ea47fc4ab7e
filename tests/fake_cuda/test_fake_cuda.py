"""What the fake GPU claims about CUDA. The same tests run on a real one, which checks the claims."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests.support.eager import assert_same_tensors

pytestmark = pytest.mark.cuda_trace


def attend(operands, **options):
    query, key, value = (each.clone().requires_grad_() for each in operands)
    result = F.scaled_dot_product_attention(query, key, value, **options)
    result.square().sum().backward()
    tensors = {"result": result, "query": query.grad, "key": key.grad, "value": value.grad}
    return {name: tensor.detach().float().cpu() for name, tensor in tensors.items()}


@pytest.mark.parametrize(
    ("backend", "key_heads"),
    [(SDPBackend.FLASH_ATTENTION, 2), (SDPBackend.CUDNN_ATTENTION, 2), (SDPBackend.EFFICIENT_ATTENTION, 4)],
)
def test_a_fused_attention_kernel_follows_the_formula(backend, key_heads):
    operands = [torch.randn(2, heads, 64, 16).bfloat16() for heads in (4, key_heads, key_heads)]
    options = {"is_causal": True, "enable_gqa": key_heads < 4}
    with sdpa_kernel(backend):
        found = attend([each.cuda() for each in operands], **options)
    assert_same_tensors(found, attend([each.float() for each in operands], **options), 2e-2)


def test_the_efficient_kernel_refuses_a_bias_that_is_not_aligned():
    x, bias = torch.randn(2, 2, 5, 8, device="cuda"), torch.randn(2, 2, 5, 5, device="cuda")
    with pytest.raises(RuntimeError, match="attn_bias is not correctly aligned"):
        torch.ops.aten._scaled_dot_product_efficient_attention(x, x, x, bias, False)


def test_of_cpu_tensors_an_operator_takes_only_scalars():
    x = torch.ones(3, device="cuda")
    assert (x + torch.tensor(2.0)).tolist() == [3, 3, 3]
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.ones(3)


def test_random_numbers_come_from_the_generator_of_the_device():
    state, draws = torch.get_rng_state(), []
    for _ in range(2):
        torch.cuda.manual_seed(1)
        draws += [torch.rand(4, device="cuda").tolist() for _ in range(2)]
    assert draws[0] == draws[2] != draws[1] == draws[3]
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("wait", [torch.Tensor.cpu, torch.nonzero, lambda x: x[x > 0], lambda x: x.sum().item()])
def test_waiting_for_the_device_is_noticed(wait):
    x = torch.ones(3, device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        with pytest.raises(RuntimeError, match="synchronizing"):
            wait(x)
    finally:
        torch.cuda.set_sync_debug_mode("default")
