"""From an operator's shapes to seconds."""

from dataclasses import replace

import pytest
import torch

import pipecompile
from pipecompile import Hardware, LayerCost
from pipecompile.costs.estimates import CALL_SECONDS, estimate, seconds_in_turn
from pipecompile.costs.work import Work
from tests.support.models import Net, rows
from tests.support.single_calls import meta, node_of

aten = torch.ops.aten
H100 = Hardware.preset("h100")


def half(*shape):
    return meta(*shape, dtype=torch.bfloat16)


def product_rate(m, n, k):
    return 2 * m * n * k / estimate(node_of(aten.mm.default, half(m, k), half(k, n)), {}, H100)


def attention_rate(length, features, hardware=H100):
    query = half(2**17 // length, 16, length, features)
    node = node_of(aten._scaled_dot_product_flash_attention_for_cpu.default, query, query, query, 0.0, True)
    return 2 * query.numel() * (length + 1) / estimate(node, {}, hardware)


def test_with_rates_alone_a_call_takes_the_slower_of_its_arithmetic_and_its_traffic():
    own = Hardware(flops=1e14, memory_bandwidth=1e12)
    product = node_of(aten.mm.default, half(4096, 4096), half(4096, 4096))
    assert estimate(product, {}, own) == pytest.approx(CALL_SECONDS + 2 * 4096**3 / 1e14)
    assert estimate(node_of(aten.neg.default, half(10**6)), {}, own) == pytest.approx(CALL_SECONDS + 4e6 / 1e12)
    assert attention_rate(1024, 64, own) == pytest.approx(1e14, rel=0.01)


def test_only_large_products_come_near_the_rate():
    rates = [product_rate(*shape) for shape in ((256, 256, 256), (8192, 16, 4096), (1024,) * 3, (8192,) * 3)]
    assert rates == sorted(rates) and 0.95 * H100.flops < rates[-1] < H100.flops


def test_attention_is_slower_on_short_rows_and_small_or_odd_heads():
    assert 0.9 * H100.attention_flops < attention_rate(16384, 128) < H100.attention_flops
    assert attention_rate(512, 128) < 0.6 * attention_rate(16384, 128)
    assert attention_rate(16384, 64) / attention_rate(16384, 128) == pytest.approx(0.9, abs=0.01)
    assert attention_rate(16384, 80) < attention_rate(16384, 64)


def test_a_long_kernel_hides_the_launches_of_short_ones():
    gpu = Hardware(memory_bandwidth=1e12, launch_time=1e-5)
    short, long = [Work(traffic=1e6, launches=1)] * 9, Work(traffic=1e9, launches=1)
    assert sum(seconds_in_turn(short, gpu)) == pytest.approx(9e-5)
    assert sum(seconds_in_turn([long, *short], gpu)) == pytest.approx(1e-3 + 9e-6)


def passes_over_activations(function, backend):
    """Of the forward pass, on a device where each takes one second."""
    x = rows(64)
    hardware = Hardware(flops=1e30, memory_bandwidth=x.nbytes)
    options = {"hardware": hardware, "backend": backend, "microbatches": 1, "schedule": "1f1b"}

    def forward_time(middle):
        model = Net(lambda net, x: net.b(middle(net, net.a(x))).sum())
        return sum(layer.forward for layer in pipecompile.compile(model, 1, example_inputs=x, **options).plan.layers)

    return forward_time(function) - forward_time(lambda net, h: h)


@pytest.mark.parametrize(
    ("function", "eager", "fused"),
    [
        (lambda net, h: (h + 1).neg() * 2, 6, 2),
        (lambda net, h: (h + 1).sin() * 2, 6, 3),  # the sine's operand is saved
        (lambda net, h: (h + 1).flip(0) * 2, 6, 6),  # flip is not fused
    ],
)
def test_a_fused_kernel_pays_for_its_inputs_and_its_outputs(function, eager, fused):
    assert passes_over_activations(function, "eager") == pytest.approx(eager, abs=0.01)
    assert passes_over_activations(function, "inductor") == pytest.approx(fused, abs=0.01)


def test_a_module_of_views_can_be_given_a_cost_though_it_takes_no_time():
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Unflatten(1, (2, 4)), torch.nn.Linear(4, 1))
    options = {"hardware": replace(H100, kernel_latency=1e-3), "costs": {"1": LayerCost(5.0)}, "microbatches": 1}
    options |= {"loss_fn": lambda output, target: output.sum(), "example_target": torch.ones(4), "schedule": "1f1b"}
    plan = pipecompile.compile(model, 1, example_inputs=torch.ones(4, 8), **options).plan
    assert plan.step_time == pytest.approx(5, rel=0.02)
