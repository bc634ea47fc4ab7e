"""Branches on random numbers: one trace for all outcomes, with eager's results for each."""

import random
from itertools import permutations
from random import random as imported_random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import pipecompile
from pipecompile.capture.draws.trials import skip_patterns
from tests.support.draws import assert_seeded_step_matches, assert_seeded_steps_match, seed_all
from tests.support.eager import compile_with_reference
from tests.support.inductor import run_graphs_uncompiled
from tests.support.models import WIDTH, Net, around, rows
from tests.support.sweeps import cases


def layer():
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh())


def stack(middle, make=layer, depth=3, **extras):
    return around(middle, layers=nn.ModuleList(make() for _ in range(depth)), **extras)


def dropping(drops, run=lambda layer, h: h + layer(h)):
    def middle(net, h):
        for layer in net.layers:
            if not drops():
                h = run(layer, h)
        return h

    return middle


def coin():
    return torch.rand([]) < 0.5


def pipeline(model, gpus=2, **options):
    return compile_with_reference(
        model, gpus, **{"microbatches": 3, "schedule": "zero_bubble", "hardware": "a100", **options}
    )


def assert_gated(model, x=None, steps=6, **options):
    pipe, reference = pipeline(model, **options)
    trained = assert_seeded_steps_match(pipe, reference, rows() if x is None else x, steps=steps)
    assert pipe._compiler.traces == 1 and not pipe._session.latest.staged.trace.joint.eager
    torch.testing.assert_close(dict(reference.named_buffers()), buffers_of(pipe, reference))
    return trained


def buffers_of(pipe, model):
    state = pipe.state_dict()
    return {name: state[name] for name, _ in model.named_buffers()}


SPELLINGS = {
    "a tensor": coin,
    "the other way round": lambda: not torch.rand(1) > 0.5,
    "item": lambda: torch.rand(1).item() < 0.5,
    "a truth value's item": lambda: coin().item() is True,
    "bernoulli": lambda: torch.bernoulli(torch.tensor(0.5)).item() == 1,
    "a distribution": lambda: torch.equal(torch.distributions.Bernoulli(0.5).sample(), torch.ones(())),
    "in place": lambda: torch.empty(1).uniform_() < 0.5,
    "uniform": lambda: random.uniform(0, 1) <= 0.5,
    "imported": lambda: 0.5 > imported_random(),  # noqa: SIM300
    "numpy": lambda: np.random.random() > 0.5,
    "a numpy array": lambda: np.random.rand(1)[0] < 0.5,
    "binomial": lambda: np.random.binomial(1, 0.5),
    "choice": lambda: random.choice([True, False]),
    "beside one that is off": lambda: torch.rand([]) < 0.0 or random.random() < 0 or coin(),
}


@pytest.mark.models
@pytest.mark.parametrize("name", cases(SPELLINGS, ["a tensor", "item", "imported", "numpy"]))
def test_each_spelling_gives_eagers_decisions(name):
    assert len(assert_gated(stack(dropping(SPELLINGS[name])))) > 2


def drawn_together(net, h):
    for layer, number in zip(net.layers, torch.rand(len(net.layers)), strict=True):
        h = layer(h) if number > 0.5 else h
    return h


def asked_twice(net, h):
    for layer in net.layers:
        skip = coin()
        if not skip:
            h = layer(h)
        if skip:
            continue
    return h


def with_shortcut(net, h):
    for layer in net.layers:
        shortcut = net.a(h)
        h = shortcut.relu() if coin() else (shortcut + layer(h) / 0.5).relu()
    return h


def two_streams(net, h):
    extra = h.new_zeros(h.shape)
    for layer in net.layers:
        if coin():
            h = layer(h)
            extra = extra + h.square()
    return h + extra


def decoder(net, h):
    """If no layer runs, no gradient reaches the two that made `h`."""
    out = net.start.expand(h.shape)
    for layer in net.layers:
        if coin():
            out = layer(out) * h
    return out


def in_place(layer, h):
    h += layer(h.sin().detach())
    return h


def scheduled(net, h):
    for layer in net.layers:
        h = h if torch.rand([]) < net.rate else layer(h)
    return h


def counting(layer, h):
    layer.calls += 1
    layer.average.lerp_(h.detach().mean(0), 0.1)
    return layer(h)


def caching(layer, h):
    if getattr(layer, "width", None) != h.shape[1]:
        layer.width, layer.table = h.shape[1], torch.arange(h.shape[1], device=h.device).sin()
    return layer(h + layer.table.to(h.device))


def with_buffers():
    made = layer()
    made.register_buffer("calls", torch.zeros((), dtype=torch.long))
    made.register_buffer("average", torch.zeros(WIDTH))
    return made


def shared(made):
    return lambda: made


FORMS = {
    "drawn together": lambda: stack(drawn_together),
    "asked twice": lambda: stack(asked_twice),
    "a shortcut": lambda: stack(with_shortcut),
    "two streams": lambda: stack(two_streams),
    "one layer many times": lambda: stack(dropping(coin), shared(layer())),
    "a decoder": lambda: stack(decoder, depth=2, start=nn.Parameter(torch.ones(WIDTH))),
    "a decoder of one layer": lambda: stack(decoder, depth=1, start=nn.Parameter(torch.ones(WIDTH))),
    "in place": lambda: stack(lambda net, h: dropping(coin, in_place)(net, h.clone())),
    "a rate in a buffer": lambda: stack(scheduled, rate=torch.tensor(0.5)),
    "buffers": lambda: stack(dropping(coin, counting), with_buffers),
    "shared buffers": lambda: stack(dropping(coin, counting), shared(with_buffers())),
    "checkpoints": lambda: stack(dropping(coin, lambda layer, h: checkpoint(layer, h, use_reentrant=False))),
    "a cache in each layer": lambda: stack(dropping(coin, caching)),
    "a cache that the first layer fills": lambda: stack(dropping(coin, caching), shared(layer())),
    "no parameters": lambda: stack(dropping(coin, lambda layer, h: -h), depth=1),
}


@pytest.mark.models
@pytest.mark.parametrize("name", cases(FORMS, ["two streams", "one layer many times", "a decoder", "buffers"]))
def test_each_form_gives_eagers_results(name):
    assert_gated(FORMS[name](), steps=8)


@pytest.mark.parametrize("checkpoints", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_batch_norm_in_a_dropped_layer_keeps_its_statistics(checkpoints):
    def run(layer, h):
        return h + (checkpoint(layer, h, use_reentrant=False) if checkpoints else layer(h))

    model = stack(dropping(coin, run), lambda: nn.BatchNorm1d(WIDTH))
    with pytest.warns(pipecompile.PipeCompileWarning, match="its own statistics"):
        assert_gated(model, rows(4).repeat(2, 1), microbatches=2, steps=4)


def test_frozen_layers_before_the_first_that_may_be_dropped():
    model = stack(dropping(coin))
    model.a.requires_grad_(False)
    model.b.requires_grad_(False)
    assert_gated(model)


def seed_that_drops(*wanted):
    for seed in range(1000):
        torch.manual_seed(seed)
        if [bool(coin()) for _ in wanted] == list(wanted):
            return seed
    raise AssertionError


@pytest.mark.models
def test_nothing_leaks_from_a_dropped_layer():
    def run(layer, h):
        out = net_of_all.b(layer(h) * h)
        assert out.isfinite().all()
        return h + out

    model = net_of_all = stack(dropping(coin, run))
    reference = stack(dropping(coin, lambda layer, h: h + reference.b(layer(h) * h)))
    nn.init.constant_(model.layers[1][0].weight, torch.nan)
    reference.load_state_dict(model.state_dict())
    pipe = pipecompile.compile(model, 3, microbatches=3)
    assert_seeded_step_matches(pipe, reference, seed_that_drops(False, True, False), rows())
    torch.manual_seed(seed_that_drops(True, False, True))
    with pytest.raises(pipecompile.RankError, match="AssertionError"):
        pipe.step(rows())


@pytest.mark.parametrize("replicas", [1, 2])
def test_accumulated_gradients_and_adam_follow_eager(replicas):
    pipe, reference = pipeline(stack(dropping(coin), depth=4), 2 * replicas, replicas=replicas, microbatches=2)
    optimizers = [
        pipe.optimizer(torch.optim.AdamW(pipe._model_and_loss.model.parameters(), 0.01, weight_decay=0.5)),
        torch.optim.AdamW(reference.parameters(), 0.01, weight_decay=0.5),
    ]
    for seed in range(8):
        assert_seeded_step_matches(pipe, reference, seed, rows(), tolerance=1e-3)
        if seed % 2:
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad(set_to_none=seed != 5)
    torch.testing.assert_close(pipe.state_dict(), reference.state_dict(), rtol=1e-3, atol=1e-4)


def test_a_forward_call_drops_layers_too_and_profiling_draws_nothing():
    model = Net(lambda net, x: dropping(coin)(net, net.chain(x)).sum(), layers=nn.ModuleList([layer(), layer()]))
    pipe, x = pipecompile.compile(model, 2, microbatches=2), rows()
    for seed in range(3):
        seed_all(seed)
        pipe.profile(x)
        found = pipe(x)
        seed_all(seed)
        torch.testing.assert_close(found, model(x))


@pytest.mark.slow
def test_a_rate_that_follows_earlier_batches():
    def middle(net, h):
        net.longest = max(net.longest, h.shape[1])
        return dropping(lambda: torch.rand([]) < (0.9 if net.longest > 6 else 0.1))(net, h)

    pipe, reference = pipeline(stack(middle, depth=1, longest=0))
    for seed, length in enumerate([5, 7, 5, 5]):
        assert_seeded_step_matches(pipe, reference, seed, rows(4, length))


def never_twice(net, h):
    dropped = False
    for layer in net.layers:
        dropped = bool(coin()) and not dropped
        h = h if dropped else layer(h)
    return h


def divided_by_the_count(net, h):
    ran = 1
    for layer in net.layers:
        if coin():
            h, ran = layer(h), ran + 1
    return h / ran


def rate_follows_the_last_draw(net, h):
    rate = 0.5
    for layer in net.layers:
        h, rate = (h, 0.1) if random.random() < rate else (layer(h), 0.5)
    return h


def looks_two_back(net, h):
    ran = []
    for layer in net.layers:
        ran.append(bool(coin()))
        h = layer(h) if ran[-1] else h
    return h * 2 if ran[2] and not ran[0] else h


def sometimes_frozen(net, h):
    with torch.set_grad_enabled(bool(coin())):
        out = net.layers[0](h)
    return h + out


def hooks_its_input(layer, h):
    h.register_hook(torch.neg)
    return layer(h)


def rewinds(net, h):
    for layer in net.layers:
        with torch.random.fork_rng([]):
            h = layer(h) if coin() else h
    return h


def remembers_a_drop(net, h):
    if coin():
        net.has_dropped = True
        return h
    return net.layers[0](h) * (2 if hasattr(net, "has_dropped") else 1)


NOT_A_SKIP = {
    "Python state": (remembers_a_drop, "model.has_dropped depends on it"),
    "a rewound generator": (rewinds, "reads a value"),
    "two sides": (lambda net, h: net.layers[0](h) if coin() else net.layers[1](h), "does more than skip"),
    "two sides in Python": (lambda net, h: h.sin() if random.random() < 0.5 else h.cos(), "does more than skip"),
    "another shape": (lambda net, h: h if coin() else h.repeat(2, 1), "same shape"),
    "never twice": (never_twice, "does more than skip"),
    "a count": (divided_by_the_count, "does more than skip"),
    "a changing rate": (rate_follows_the_last_draw, "does more than skip"),
    "two back": (looks_two_back, "does more than skip"),
    "grad mode": (sometimes_frozen, "does more than skip"),
    "a hook": (dropping(coin, hooks_its_input), "does more than skip"),
    "nested": (dropping(coin, lambda layer, h: layer(h) if coin() else h.sin()), "another such branch"),
    "detached": (dropping(coin, lambda layer, h: layer(h.detach())), "does not pass through"),
    "reentrant": (dropping(coin, lambda layer, h: checkpoint(layer, h, use_reentrant=True)), "use_reentrant"),
    "the number is used too": (lambda net, h: h if (r := torch.rand([])) < 0.5 else h * r, "reads a value"),
}


@pytest.mark.parametrize("name", cases(NOT_A_SKIP, ["two sides", "a count", "two back", "the number is used too"]))
def test_any_other_branch_is_refused_with_its_line(name):
    middle, reason = NOT_A_SKIP[name]
    with pytest.raises(pipecompile.CaptureError, match=r"random number, at .*test_layer_drop.py:\d+") as error:
        pipecompile.compile(stack(middle), 2, example_inputs=rows())
    assert reason in str(error.value)


def test_such_a_branch_in_a_submodule_runs_eagerly_while_the_layers_are_gated():
    inner = Net(lambda net, h: net.a(h).sin() if random.random() < 0.5 else net.a(h).cos())
    pipe = pipecompile.compile(stack(lambda net, h: dropping(coin)(net, net.inner(h)), inner=inner), 2, microbatches=2)
    torch.manual_seed(seed_that_drops(False, True, False))
    pipe.step(torch.ones(4, WIDTH))
    assert list(pipe._session.latest.staged.trace.joint.eager) == ["inner"]
    assert [f"layers.{index}.0.bias" in pipe.gradients() for index in range(3)] == [True, False, True]


def test_an_assertion_on_a_random_number_stays_one():
    def middle(net, h):
        noise = torch.rand(())
        assert noise < 0.9999999
        return h * noise

    pipecompile.compile(around(middle), 2, microbatches=2).step(rows())


@pytest.mark.parametrize("branches", [1, 2, 3, 7, 24, 140])
def test_the_trials_show_every_two_branches_in_all_combinations(branches):
    patterns = [set(), *skip_patterns(branches)]
    assert len(patterns) <= 12
    for first, second in permutations(range(branches), 2):
        assert len({(first in pattern, second in pattern) for pattern in patterns}) == 4


@pytest.mark.slow
def test_a_deep_model_is_traced_once():
    assert len(assert_gated(stack(dropping(lambda: torch.rand([]) < 0.2), depth=24), steps=10, gpus=4)) == 10


OPTIONS = {
    "recomputation": {"recompute": True, "offload": True},
    "shards": {"split_layers": {"layers.1.0": 2}},
}


@pytest.mark.parametrize("name", cases(OPTIONS, []))
def test_with_other_options(name):
    assert_gated(stack(dropping(coin)), **OPTIONS[name])


@pytest.mark.slow
def test_with_fused_blocks(monkeypatch):
    run_graphs_uncompiled(monkeypatch)
    assert_gated(stack(dropping(coin), depth=4), backend="inductor")


def test_with_a_coupled_loss():
    def body(net, x):
        h = dropping(coin)(net, net.a(x))
        return (h @ h.T).logsumexp(1).mean()

    assert_gated(Net(body, layers=nn.ModuleList([layer(), layer()])))


def test_autocast_shares_one_cast_among_layers_that_are_dropped_apart():
    model = stack(dropping(coin), shared(layer()))
    pipe, reference = pipeline(model, autocast=torch.bfloat16)
    for seed in range(4):
        with torch.autocast("cpu", torch.bfloat16):
            assert_seeded_step_matches(pipe, reference, seed, rows(), tolerance=0.05)


def test_dropout_leaves_the_decisions_as_they_are():
    pipe, _ = pipeline(stack(dropping(coin), lambda: nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Dropout())))
    torch.manual_seed(seed_that_drops(True, False, True))
    pipe.step(torch.ones(6, WIDTH))
    assert [f"layers.{index}.0.bias" in pipe.gradients() for index in range(3)] == [False, True, False]


def test_outputs_that_depend_on_the_decisions_are_refused():
    def body(net, x):
        return [layer(x) for layer in net.layers if coin()]

    with pytest.raises(pipecompile.CaptureError, match="which outputs the model returns"):
        pipecompile.compile(Net(body, layers=nn.ModuleList([layer(), layer()])), 2)(rows())


def test_onnx_cannot_draw(tmp_path):
    model = Net(lambda net, x: dropping(coin)(net, net.chain(x)), layers=nn.ModuleList([layer()]))
    with pytest.raises(pipecompile.CaptureError, match=r"test_layer_drop.py:\d+, which an ONNX file cannot draw"):
        pipecompile.compile(model, 2, example_inputs=rows()).export_onnx(tmp_path)


@pytest.mark.slow
@pytest.mark.processes
def test_on_real_workers():
    pipe, reference = pipeline(stack(dropping(coin)))
    with pipe:
        assert_seeded_steps_match(pipe, reference, rows())


def test_a_size_that_only_the_layers_fix():
    def middle(net, h):
        return dropping(coin, lambda layer, h: layer(h) * int(h.shape[1]))(net, h)[:, :, :WIDTH]

    assert_gated(stack(middle, depth=2), rows(7, 3), steps=2)


def test_only_the_layers_that_may_be_dropped_are_trained():
    model = stack(dropping(coin), depth=2).requires_grad_(False)
    model.layers.requires_grad_()
    assert_gated(model, steps=1)
