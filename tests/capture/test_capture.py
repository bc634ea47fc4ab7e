"""What the model's Python code may do. Each case gives eager's gradients or a clear error."""

import functools
import itertools
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import pipecompile
from tests.support.custom_gradients import Reverse, Round, hooked
from tests.support.eager import assert_mixing_step_matches, assert_step_matches, check, compile_with_reference
from tests.support.models import WIDTH, Net, around, mlp, rows
from tests.support.sweeps import cases


def taught(net, h):
    with torch.no_grad():
        teacher = net.c(h)
    return h * teacher


CUSTOM_GRADIENTS = {
    "reversal": lambda net, h: Reverse.apply(h),
    "straight through": lambda net, h: Round.apply(h),
    "tensor hook": lambda net, h: hooked(h, lambda gradient: gradient.clamp(-1e-3, 1e-3)),
    "no_grad teacher": taught,
    "detach": lambda net, h: h * h.detach() + h.data,
    "checkpoint": lambda net, h: checkpoint(net.chain, h, use_reentrant=False),
    "reentrant checkpoint": lambda net, h: checkpoint(net.chain, h, use_reentrant=True),
    "layer drop that is off": lambda net, h: -h if torch.rand([]) < 0.0 else h,
    "distributions": lambda net, h: torch.distributions.Normal(h, 1.0).log_prob(h.sin()),
    "a literal": lambda net, h: h * torch.tensor([1.0, 2.0] * 4),
    "under torch.compile": lambda net, h: torch.compile(torch.sin)(h),
}


@pytest.mark.parametrize(
    "name",
    cases(
        CUSTOM_GRADIENTS, ["straight through", "tensor hook", "no_grad teacher", "checkpoint", "layer drop that is off"]
    ),
)
def test_custom_gradients(name):
    check(around(CUSTOM_GRADIENTS[name]), rows())


def test_module_hooks():
    model = mlp()
    model.b.register_forward_hook(lambda module, inputs, output: output * 3)
    model.c.register_full_backward_hook(lambda module, inputs, outputs: (inputs[0] / 2,))
    check(model, rows())


@pytest.mark.parametrize(
    "parametrize",
    [
        pytest.param(nn.utils.parametrizations.weight_norm, marks=pytest.mark.slow),
        nn.utils.parametrizations.spectral_norm,
    ],
)
def test_parametrized_weights(parametrize):
    model = mlp()
    parametrize(model.b)
    check(model, rows())


def test_a_linear_hook_on_a_parameter():
    pipe, reference = compile_with_reference(model := mlp(), 3, microbatches=3)
    for each in (model, reference):
        each.b.weight.register_hook(lambda gradient: gradient * torch.eye(WIDTH))
    assert_step_matches(pipe, reference, rows())


@pytest.mark.parametrize("on_parameter", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_hook_that_needs_the_whole_batchs_gradient(on_parameter):
    def normalize(gradient):
        return gradient / gradient.norm()

    model = mlp() if on_parameter else around(lambda net, h: hooked(h, normalize))
    pipe, reference = compile_with_reference(model, 3)
    for each in (model, reference) if on_parameter else ():
        each.b.weight.register_hook(normalize)
    assert_mixing_step_matches(pipe, reference, rows())


@pytest.mark.parametrize(
    "hook",
    [
        functools.partial(torch.clamp, min=-1e-3, max=1e-3),
        pytest.param(torch.sign, marks=pytest.mark.slow),
        pytest.param(nn.Hardtanh(-0.01, 0.01), marks=pytest.mark.slow),
    ],
)
def test_hooks_without_a_python_frame_of_their_own_are_checked_too(hook):
    pipe, reference = compile_with_reference(model := mlp(), 2)
    for each in (model, reference):
        each.b.weight.register_hook(hook)
    assert_mixing_step_matches(pipe, reference, rows())


@pytest.mark.parametrize("reentrant", [pytest.param(False, marks=pytest.mark.slow), True])
def test_backward_code_that_reaches_a_parameter_through_a_list_sees_it_train(reentrant):
    def build():
        torch.manual_seed(0)
        model = around(lambda net, h: checkpoint(lambda z: (z @ net.listed[0]).tanh(), h, use_reentrant=reentrant))
        model.w = nn.Parameter(torch.randn(WIDTH, WIDTH))
        model.listed = [model.w]
        model.b.weight.register_hook(lambda gradient, weight=model.b.weight: gradient + 0.1 * weight.data)
        return model

    model, reference = build(), build()
    pipe = pipecompile.compile(model, 2, microbatches=3)
    optimizers = [pipe.optimizer(torch.optim.SGD(model.parameters(), 1)), torch.optim.SGD(reference.parameters(), 1)]
    for _ in range(2):
        assert_step_matches(pipe, reference, rows())
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert model.w.grad is None


@pytest.mark.slow
def test_a_derivative_that_packs_the_gradient_with_other_values():
    model = around(lambda net, h: h @ torch.matrix_exp(net.w), w=nn.Parameter(torch.randn(WIDTH, WIDTH) / 3))
    assert_mixing_step_matches(*compile_with_reference(model, 2), rows(), match="matrix_exp")


@pytest.mark.parametrize(
    "function",
    [
        torch.linalg.inv,
        pytest.param(lambda w: torch.linalg.qr(w).Q, marks=pytest.mark.slow),
        pytest.param(lambda w: w.flip(0).softmax(1), marks=pytest.mark.slow),
    ],
)
def test_other_functions_of_a_weight_alone(function):
    check(around(lambda net, h: h @ function(net.w), w=nn.Parameter(torch.eye(WIDTH) + rows(WIDTH) / 9)), rows())


@pytest.mark.parametrize(
    "share",
    [
        lambda model: setattr(model.c.weight, "data", model.b.weight.data),
        lambda model: setattr(model.c, "weight", nn.Parameter(model.b.weight.t())),
        lambda model: setattr(model, "plain", model.a.weight.detach()[0]),
    ],
)
def test_tensors_that_share_memory_are_refused(share):
    share(model := around(lambda net, h: h * net.plain, plain=2.0))
    with pytest.raises(pipecompile.CaptureError, match="share memory"):
        pipecompile.compile(model, 2, example_inputs=rows())


@pytest.mark.slow
def test_parameters_in_one_flat_buffer_are_fine():
    model, flat = mlp(), torch.randn(2, WIDTH, WIDTH)
    model.b.weight, model.c.weight = nn.Parameter(flat[0]), nn.Parameter(flat[1])
    check(model, rows())


def test_a_tensor_that_is_both_an_input_and_part_of_the_model():
    first = rows()
    pipe, reference = compile_with_reference(around(lambda net, h: h - net.kept.mean(0), kept=first), 2)
    for x in (first, rows()):
        assert_step_matches(pipe, reference, x)


def test_a_random_value_that_is_returned_is_the_one_that_every_row_used():
    model = Net(lambda net, x: (net.chain(x) * 0 + (noise := torch.rand(WIDTH)), noise))
    output, noise = pipecompile.compile(model, 2, microbatches=3)(rows())
    assert torch.equal(output, noise.expand_as(output))


def test_a_step_without_grad_mode_raises():
    with torch.no_grad(), pytest.raises(pipecompile.PipeCompileError, match="grad mode is off"):
        pipecompile.compile(mlp(), 2).step(rows())


def test_a_branch_on_the_inputs_follows_the_whole_batch():
    def body(net, x, lengths):
        h = net.chain(x[:, : lengths.max().item()])
        return h.square().mean() if (lengths > 2).all() else h.abs().sum() / sum(lengths.tolist())

    pipe, reference = compile_with_reference(Net(body), 3, microbatches=4)
    for lengths in ([3, 4, 3, 3], [3, 3, 3, 1], [4, 3, 3, 3], [3, 3, 3, 2]):
        assert_step_matches(pipe, reference, rows(4, 5), torch.tensor(lengths))


def test_a_branch_on_a_buffer_follows_its_value_on_the_ranks():
    def middle(net, h):
        first = bool(net.calls == 0)
        net.calls += 1
        return 2 * h if first else h

    assert check(around(middle, calls=torch.tensor(0)), rows()).state_dict()["calls"] == 2


def count_calls(net, h):
    net.calls += 1
    return h * (net.calls > 100)


def carry_over(net, h):
    h = h if net.last is None else h + net.last
    net.last = h.detach()
    return h


def first_call_differs(net, h):
    scale, net.calls = (1 if net.calls else 2), 1
    return h * scale


def write_parameter(net, h):
    with torch.no_grad():
        net.c.weight.clamp_(-0.1, 0.1)
    return h


def replace_data(net, h):
    net.c.weight.data = net.c.weight.data / 2
    return h


def write_attribute(net, h):
    net.plain[0] += 1
    return h * net.plain[0]


OUTSIDE = torch.ones(WIDTH, requires_grad=True)

REFUSED = {
    "a branch on an activation": (lambda net, h: h if h.sum() > 0 else -h, r"parameter \w.\w+, at .*test_capture.py"),
    "item": (lambda net, h: h / h.max().item(), "Python code reads a value"),
    "numpy": (lambda net, h: h * h.detach().numpy().max(), "Python code reads a value"),
    "a random choice": (lambda net, h: h.sin() if torch.rand([]) < 0.1 else -h, "depends on a random number"),
    "selection": (lambda net, h: h * h[h > 0].mean(), r"shape .* depends on the parameter .*, at .*test_capture.py"),
    "python randomness": (lambda net, h: h * random.random(), "changes random"),
    "numpy randomness": (lambda net, h: h * np.random.rand(), "changes numpy.random"),
    "own randomness": (lambda net, h: h * net.generator.random(), "changes model.generator"),
    "own torch generator": (lambda net, h: h * torch.rand(8, generator=torch.Generator()), "Generator"),
    "a counter": (count_calls, "changes model.calls"),
    "a log": (lambda net, h: net.log.append(h.detach()) or h, "changes model.log"),
    "a value carried over": (carry_over, "changes model.last"),
    "a first call that differs": (first_call_differs, "changes model.calls"),
    "a written parameter": (write_parameter, "changes the parameter c.weight"),
    "replaced data": (replace_data, "changes the parameter c.weight"),
    "a written attribute": (write_attribute, "register_buffer"),
    "a counter in a hook": (lambda net, h: hooked(h, lambda g: count_calls(net, g)), "changes model.calls"),
    "randomness in a hook": (lambda net, h: hooked(h, lambda g: g * np.random.rand()), "changes numpy.random"),
    "an iterator": (lambda net, h, steps=itertools.count(): h * next(steps), "position"),  # noqa: B008
    "a fixed seed": (lambda net, h: torch.manual_seed(0) and h * torch.randn(WIDTH), "seeds the generator"),
    "a foreign gradient": (lambda net, h: h * OUTSIDE, "not one of the model's parameters"),
    "a foreign gradient in a function": (lambda net, h: h * Reverse.apply(OUTSIDE), "not one of the model's"),
    "a sparse gradient": (lambda net, h: h + F.embedding(h.argmax(1), net.a.weight, sparse=True), "sparse"),
    "a mistake in the model": (lambda net, h: h @ h, r"RuntimeError at .*test_capture.py:\d+"),
}
ALIKE = {
    "numpy",
    "a random choice",
    "numpy randomness",
    "own randomness",
    "a log",
    "replaced data",
    "randomness in a hook",
}
"""These are refused by the same check as another case."""


@pytest.mark.parametrize("name", cases(REFUSED, REFUSED.keys() - ALIKE))
def test_refused_and_the_model_is_untouched(name):
    middle, message = REFUSED[name]
    model = around(middle, calls=0, last=None, log=[], generator=np.random.default_rng(0), plain=[torch.ones(1)])
    before = {key: value.clone() for key, value in model.state_dict().items()}
    states = random.getstate(), model.generator.bit_generator.state
    with pytest.raises(pipecompile.CaptureError, match=message):
        pipecompile.compile(model, 2, example_inputs=rows())
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert (model.calls, model.last, model.log, model.plain, OUTSIDE.grad) == (0, None, [], [1.0], None)
    assert states == (random.getstate(), model.generator.bit_generator.state)


def test_a_cache_of_constants_and_kept_activations_are_harmless():
    def middle(net, h):
        if net.table is None or net.cached_length < h.shape[1]:
            net.cached_length = h.shape[1]
            net.table = torch.arange(h.shape[1]).sin()[:, None]
        net.features["middle"] = h.detach()
        return h + net.table[: h.shape[1]]

    model = around(middle, table=None, cached_length=0, features={})
    check(model, rows(7, 3))
    assert (model.table, model.cached_length, model.features) == (None, 0, {})


@pytest.mark.parametrize(
    ("model", "x", "message"),
    [
        (lambda: Net(Net.chain), rows, "returns no loss"),
        (lambda: mlp().requires_grad_(False), rows, "Unfreeze"),
        (mlp, lambda: rows().requires_grad_(), "input 'inputs.0' requires a gradient"),
        (lambda: mlp(lazy=nn.LazyLinear(3)), rows, "lazy"),
    ],
)
def test_steps_that_cannot_give_eagers_gradients(model, x, message):
    with pytest.raises(pipecompile.CaptureError, match=message):
        pipecompile.compile(model(), 2).step(x())


def test_compiling_draws_no_random_numbers():
    model, x = around(lambda net, h: F.dropout(h, 0.4)), rows()
    state = torch.get_rng_state()
    pipecompile.compile(model, 2, example_inputs=x)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("inside", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_autocast(inside):
    def body(net, x):
        with torch.autocast("cpu", torch.bfloat16, enabled=inside or torch.is_autocast_enabled("cpu")):
            return net.chain(x).float().square().mean()

    pipe, reference = compile_with_reference(Net(body), 3, microbatches=1)
    with torch.autocast("cpu", torch.bfloat16, enabled=not inside):
        assert_step_matches(pipe, reference, rows())
    assert "bf16" in pipe.stages[1].code
    assert_step_matches(pipe, reference, rows())


@pytest.mark.slow
def test_double_precision_is_exact_to_its_own_rounding():
    pipe, reference = compile_with_reference(mlp().double(), 3, microbatches=3)
    assert_step_matches(pipe, reference, rows().double(), tolerance=1e-12)
