"""Buffers that the backward pass writes to end a step as eager's do. Other writes there are refused."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import pipecompile
from pipecompile import PipeCompileWarning
from tests.support.eager import assert_loop_matches, assert_step_matches, compile_with_reference, eager_step
from tests.support.models import WIDTH, Net, around, rows
from tests.support.sweeps import cases

pytestmark = pytest.mark.models


class Layer(nn.Module):
    """`write(self, h)` comes before an operator that saves a tensor, so that a checkpoint runs it again."""

    def __init__(self, write):
        super().__init__()
        self.write, self.linear = write, nn.Linear(WIDTH, WIDTH)
        self.register_buffer("kept", torch.rand(WIDTH))

    def forward(self, h):
        self.write(self, h.detach())
        return self.linear(h).tanh()


class Codebook(nn.Module):
    """A vector quantizer whose codes are moving averages. Its second run finds the codes that the first has moved."""

    def __init__(self):
        super().__init__()
        self.register_buffer("codes", torch.randn(4, WIDTH))

    def forward(self, h):
        with torch.no_grad():
            chosen = F.one_hot((h @ self.codes.T).argmax(1), 4).float()
            quantized = chosen @ self.codes
            self.codes.lerp_(chosen.T @ h / (chosen.sum(0)[:, None] + 1), 0.3)
        return (h + (quantized - h).detach()).tanh()


def checkpointed(layer, reentrant):
    return around(lambda net, h: checkpoint(net.layer, h, use_reentrant=reentrant), layer=layer)


def assert_steps_match(model, microbatches, **options):
    pipe, reference = compile_with_reference(model, 3, microbatches=microbatches, **options)
    for _ in range(2):
        assert_step_matches(pipe, reference, rows(9), tolerance=1e-3)
    torch.testing.assert_close(pipe.state_dict(), reference.state_dict())


LAYERS = {
    "a counter": lambda: Layer(lambda layer, h: layer.kept.add_(1)),
    "a moving average": lambda: Layer(lambda layer, h: layer.kept.lerp_(h.mean(0), 0.1)),
    "a replaced buffer": lambda: Layer(lambda layer, h: setattr(layer, "kept", layer.kept * 0.9 + h.amax(0))),
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(WIDTH, WIDTH)),
}


@pytest.mark.parametrize(("name", "reentrant"), list(zip(LAYERS, [False, True, False, True], strict=True)))
def test_a_checkpoint_writes_twice(name, reentrant):
    assert_steps_match(checkpointed(LAYERS[name](), reentrant), microbatches=3)


@pytest.mark.parametrize("reentrant", cases([False, True], [False]))
def test_the_second_run_reads_what_the_first_wrote(reentrant):
    assert_steps_match(checkpointed(Codebook(), reentrant), microbatches=3)


@pytest.mark.slow
def test_a_write_after_the_last_saved_tensor_is_not_repeated():
    def region(net, h):
        h = net.layer(h)
        net.calls.add_(1)
        return h

    layer, calls = nn.Linear(WIDTH, WIDTH), torch.zeros(())
    model = around(lambda net, h: checkpoint(region, net, h, use_reentrant=False), layer=layer, calls=calls)
    assert_steps_match(model, microbatches=3)


@pytest.mark.slow
def test_a_layer_that_several_stages_call():
    def body(net, x):
        h = checkpoint(net.layer, net.a(x), use_reentrant=False)
        h = checkpoint(net.layer, net.c(net.b(h).tanh()), use_reentrant=True)
        return net.layer(net.d(h)).square().mean()

    for name in ("a moving average", "spectral norm"):
        assert_steps_match(Net(body, layer=LAYERS[name]()), microbatches=3, split_at=["b", "d"])


@pytest.mark.parametrize("reentrant", cases([False, True], [False]))
def test_batch_norm(reentrant):
    def body(net, h):  # without tanh the bias before the norm has only rounding for a gradient
        return checkpoint(net.layer, h.tanh(), use_reentrant=reentrant)

    model = around(body, layer=nn.BatchNorm1d(WIDTH, momentum=0.3))
    assert_steps_match(copy.deepcopy(model), microbatches=1)

    pipe, reference = compile_with_reference(model, 3, microbatches=3)
    whole, x = copy.deepcopy(model), rows(14)
    with pytest.warns(PipeCompileWarning, match="own statistics"):
        assert_loop_matches(pipe, reference, x, tolerance=2e-3)
    eager_step(whole, x)
    assert whole.layer.num_batches_tracked == 2
    torch.testing.assert_close(pipe.state_dict(), whole.state_dict())


def count_if_finite(layer, h):
    layer.kept.add_(1 if h.abs().max().item() < 1e9 else 0)


def test_a_module_that_runs_eagerly_is_run_again_on_what_the_second_run_gives_it():
    def region(net, h):
        h = net.layer(h)
        net.calls.add_(1)
        return net.last(h)

    last = Layer(lambda layer, h: h.max().item())
    model = around(
        lambda net, h: checkpoint(region, net, h, use_reentrant=False),
        layer=Codebook(),
        last=last,
        calls=torch.ones(()),
    )
    assert_steps_match(model, microbatches=1)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"use_reentrant": True}, {"use_reentrant": False, "early_stop": False}])
def test_a_module_that_runs_eagerly_writes_twice(options):
    model = around(lambda net, h: checkpoint(net.layer, h, **options), layer=Layer(count_if_finite))
    assert_steps_match(model, microbatches=1)


def test_a_second_run_that_stops_inside_such_a_module_is_refused():
    with pytest.raises(pipecompile.CaptureError, match=r"test_backward_writes.py:\d+.*layer.kept.*early_stop=False"):
        pipecompile.compile(checkpointed(Layer(count_if_finite), reentrant=False), 2, example_inputs=rows())


def count_if_large(layer, h):
    if h.abs().max().item() > layer.limit:
        layer.kept.add_(1)


@pytest.mark.parametrize("early_stop", cases([True, False], [True]))
def test_a_write_on_a_branch_that_only_a_later_step_takes(early_stop):
    layer = Layer(count_if_large)
    layer.register_buffer("limit", torch.tensor(1e9))
    model = around(lambda net, h: checkpoint(net.layer, h, use_reentrant=False, early_stop=early_stop), layer=layer)
    pipe, reference = compile_with_reference(model, 2, microbatches=1)
    assert_step_matches(pipe, reference, rows())
    reference.layer.limit.zero_()
    pipe.load_state_dict(reference.state_dict())
    if early_stop:
        with pytest.raises(Exception, match=r"layer runs eagerly.*one of its buffers.*early_stop=False"):
            pipe.step(rows())
    else:
        assert_step_matches(pipe, reference, rows())
        torch.testing.assert_close(pipe.state_dict(), reference.state_dict())


def hooked(hook, **extras):
    def middle(net, h):
        h.register_hook(lambda gradient: (hook(net, gradient), None)[1])
        return h

    return around(middle, **extras)


def test_a_hook_keeps_statistics_of_gradients():
    def hook(net, gradient):
        net.kept[:4].lerp_(gradient.abs().amax(0)[:4] * 100, 0.5)

    assert_steps_match(hooked(hook, kept=torch.zeros(WIDTH)), microbatches=3)


REFUSED = {
    "changes the parameter a.bias": lambda net, gradient: net.a.bias.data[:2].zero_(),
    "neither a parameter nor a buffer": lambda net, gradient: net.plain[0].add_(1),
    "replaces the buffer kept by": lambda net, gradient: setattr(net, "kept", gradient * 2),
}


@pytest.mark.parametrize("message", REFUSED)
def test_other_writes_are_refused_with_their_line(message):
    model = hooked(REFUSED[message], kept=torch.zeros(WIDTH), plain=[torch.zeros(1)])
    line = REFUSED[message].__code__.co_firstlineno
    with pytest.raises(pipecompile.CaptureError, match=rf"backward pass .*{message}.*test_backward_writes.py:{line}\b"):
        pipecompile.compile(model, 2, example_inputs=rows())
