"""Optimizers, clipping, and the weights on the ranks."""

import copy
import io
import warnings

import pytest
import torch
from torch import nn, optim
from torch.nn.utils import prune

import pipecompile
from pipecompile.driver.watching import unwatched
from tests.support.eager import (
    assert_same_tensors,
    assert_step_matches,
    compile_with_reference,
    eager_step,
    gradients_of,
    left_in_model,
)
from tests.support.models import WIDTH, Net, TiedLM, around, mlp, rows, text
from tests.support.resuming import QUICK
from tests.support.sweeps import sweep


def two_groups(model):
    parameters = list(model.parameters())
    return [{"params": parameters[:3], "lr": 0.05}, {"params": parameters[3:], "weight_decay": 0.1}]


class CountingSGD(optim.Optimizer):
    """Keeps an attribute of its own, and a counter in its groups."""

    def __init__(self, parameters, decay):
        super().__init__(parameters, {"lr": 0.1, "steps": 0})
        self.decay = decay

    def step(self, closure=None):
        for group in self.param_groups:
            group["steps"] += 1
            for parameter in group["params"]:
                parameter.data -= group["lr"] * self.decay ** group["steps"] * parameter.grad


class NormalizedSGD(optim.SGD):
    def step(self, closure=None):
        nn.utils.clip_grad_norm_([p for group in self.param_groups for p in group["params"]], 1.0)
        super().step()


OPTIMIZERS = {
    "AdamW": lambda model: optim.AdamW(two_groups(model), lr=0.01),
    "named": lambda model: optim.Adam(model.named_parameters(), lr=torch.tensor(0.01)),
    "momentum": lambda model: optim.SGD(model.parameters(), lr=0.1, momentum=0.9),
    "Adagrad": lambda model: optim.Adagrad(model.parameters(), initial_accumulator_value=0.5),
    "one rank's parameters": lambda model: optim.RMSprop(model.blocks[3].parameters()),
    "Muon": lambda model: optim.Muon([p for p in model.parameters() if p.ndim == 2], ns_steps=1),
    "custom": lambda model: CountingSGD(model.parameters(), decay=0.5),
}


def train_both(pipe, reference, ours, theirs, steps=3):
    schedulers = [optim.lr_scheduler.StepLR(optimizer, 1, 0.5) for optimizer in (ours, theirs)]
    for _ in range(steps):
        for length in (5, 3):
            assert_step_matches(pipe, reference, **text(length=length), tolerance=1e-3)
        norm = nn.utils.clip_grad_norm_(reference.parameters(), 0.5)
        torch.testing.assert_close(pipe.clip_grad_norm_(0.5), norm, rtol=1e-3, atol=0)
        for stepped in (ours, theirs, *schedulers):
            stepped.step()
        ours.zero_grad()
        theirs.zero_grad()
    assert_same_tensors(pipe.state_dict(), reference.state_dict())


@pytest.mark.parametrize("name", sweep(OPTIMIZERS, quick=lambda name: name in ("AdamW", "custom")))
def test_training_follows_eager_with_tied_weights(name):
    pipe, reference = compile_with_reference(model := TiedLM(), 3)
    before = copy.deepcopy(model.state_dict())
    train_both(pipe, reference, pipe.optimizer(OPTIMIZERS[name](model)), OPTIMIZERS[name](reference))
    assert all(torch.equal(left_in_model(parameter), before[key]) for key, parameter in model.named_parameters())
    with unwatched():  # the ranks still have the gradients that no optimizer clears, so a look would warn
        assert gradients_of(model) == {}


def test_optimizer_state_moves_between_eager_and_any_number_of_ranks():
    pipe, reference = compile_with_reference(model := TiedLM(), 3)
    ours, theirs = pipe.optimizer(OPTIMIZERS["AdamW"](model)), OPTIMIZERS["AdamW"](reference)
    train_both(pipe, reference, ours, theirs)
    assert ours.state_dict()["param_groups"] == theirs.state_dict()["param_groups"]
    torch.testing.assert_close(ours.state_dict()["state"], theirs.state_dict()["state"])

    resumed = pipecompile.compile(fresh := TiedLM(), 2)
    optimizer = resumed.optimizer(optim.AdamW(two_groups(fresh), lr=1.0))
    resumed.load_state_dict(pipe.state_dict())
    optimizer.load_state_dict(ours.state_dict())
    train_both(resumed, reference, optimizer, theirs)


class Decay(optim.Optimizer):
    """Shrinks every parameter, whether or not it has a gradient."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    def step(self, closure=None):
        for parameter in self.param_groups[0]["params"]:
            parameter.data.mul_(0.5)


@pytest.mark.parametrize("holds_all", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_an_optimizers_write_to_a_frozen_tied_weight_reaches_every_copy(holds_all):
    model = TiedLM()
    model.embed.requires_grad_(False)
    pipe, reference = compile_with_reference(model, 2, **QUICK)
    ours, theirs = (Decay((net if holds_all else net.embed).parameters()) for net in (model, reference))
    ours = pipe.optimizer(ours)
    for _ in range(2):
        assert_step_matches(pipe, reference, **text())
        for optimizer in (ours, theirs):
            optimizer.step()
        pipe.zero_grad()
        reference.zero_grad()
    pipe.copy_to_model()
    assert_same_tensors(model.state_dict(), reference.state_dict())


def test_a_group_added_later_and_two_optimizers():
    pipe, reference = compile_with_reference(model := mlp(), 3)
    ours = [pipe.optimizer(optim.Adam(layer.parameters())) for layer in (model.a, model.b)]
    theirs = [optim.Adam(layer.parameters()) for layer in (reference.a, reference.b)]
    for step in range(3):
        assert_step_matches(pipe, reference, rows())
        for optimizers, owner in ((ours, model), (theirs, reference)):
            if step == 1:
                optimizers[0].add_param_group({"params": owner.d.parameters(), "lr": 0.1})
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad(set_to_none=step != 1)
    assert_same_tensors(pipe.state_dict(), reference.state_dict())


def swap(model):
    model.b, model.c = model.c, model.b


@pytest.mark.parametrize(
    "change",
    sweep(
        [
            swap,
            lambda model: setattr(model, "c", nn.Sequential(model.c)),
            lambda model: prune.identity(model.c, "weight"),
        ],
        quick=1,
    ),
    ids=["swapped", "wrapped", "pruned"],
)
def test_a_renamed_parameter_keeps_its_value_its_gradient_and_its_optimizer_state(change):
    pipe, reference = compile_with_reference(model := mlp(), 3)
    optimizers = [pipe.optimizer(optim.Adam(model.parameters(), 0.1)), optim.Adam(reference.parameters(), 0.1)]
    for step in range(3):
        assert_step_matches(pipe, reference, rows())
        if step == 1:
            with unwatched():  # pruning reads the stale weight, for a product that the next call computes again
                change(model)
            change(reference)
            assert_step_matches(pipe, reference, rows())
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_same_tensors(pipe.state_dict(), reference.state_dict())
    torch.testing.assert_close(*(optimizer.state_dict()["state"] for optimizer in optimizers))


def test_parameters_made_from_stale_ones_warn():
    pipe, _ = trained(model := mlp())
    with pytest.warns(pipecompile.PipeCompileWarning, match="behind"):
        nn.utils.parametrizations.weight_norm(model.c)
    with pytest.warns(pipecompile.PipeCompileWarning, match=r"c\.weight has left the model"):
        pipe.step(rows())


@pytest.mark.slow
def test_reading_gradients_between_steps_counts_nothing_twice():
    pipe, reference = compile_with_reference(TiedLM(), 3)
    for _ in range(3):
        assert_step_matches(pipe, reference, **text())
        pipe.clip_grad_norm_(1e9)
    pipe.zero_grad()
    assert pipe.gradients() == {}
    assert pipe.clip_grad_norm_(1.0) == 0


def test_stage_norms_3_and_4_give_5():
    model = Net(lambda net, x: ((x * net.p).sin() * 0 + 3 * net.p + 4 * net.q * x).mean())
    model.p, model.q = nn.Parameter(torch.ones(())), nn.Parameter(torch.ones(()))
    pipe = pipecompile.compile(model, 3)
    pipe.step(torch.ones(4))
    assert pipe.clip_grad_norm_(100, norm_type=float("inf")) == 4
    assert pipe.clip_grad_norm_(1.0) == 5
    torch.testing.assert_close(pipe.gradients(), {"p": torch.tensor(0.6), "q": torch.tensor(0.8)})


def wrapper(model):
    optimizer = optim.SGD(model.parameters())
    optimizer.inner = optim.SGD(model.parameters())
    return optimizer


def with_hook(model):
    optimizer = optim.SGD(model.parameters())
    optimizer.register_step_post_hook(lambda *args: None)
    return optimizer


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda model: optim.SGD, TypeError, "pass an optimizer"),
        (lambda model: optim.SGD(mlp().parameters()), ValueError, "not a parameter of the compiled model"),
        (lambda model: optim.LBFGS(model.parameters()), ValueError, "evaluates the loss again"),
        (lambda model: NormalizedSGD(model.parameters()), ValueError, "depends on the others"),
        (wrapper, ValueError, "outside its groups"),
        (with_hook, ValueError, "has hooks"),
    ],
)
def test_optimizers_that_cannot_be_split(make, error, message):
    pipe = pipecompile.compile(model := mlp(), 2)
    with pytest.raises(error, match=message):
        pipe.optimizer(make(model))


@pytest.mark.parametrize("wrapped", [True, False])
def test_stepping_a_plain_optimizer_raises(wrapped):
    pipe = pipecompile.compile(model := mlp(), 2)
    plain = optim.SGD(model.parameters())
    if wrapped:
        pipe.optimizer(plain)
    pipe.step(rows())
    with pytest.raises(pipecompile.PipeCompileError, match=r"opt = pipe\.optimizer\(opt\)"):
        plain.step()
    pipe.close()
    plain.step()


def trained(model):
    pipe = pipecompile.compile(model, 2, **QUICK)
    optimizer = pipe.optimizer(optim.SGD(model.parameters(), lr=0.1))
    pipe.step(rows())
    optimizer.step()
    optimizer.zero_grad()
    return pipe, optimizer


def test_zeroing_the_models_gradients_instead_warns():
    pipe, optimizer = trained(model := mlp())
    pipe.step(rows())
    optimizer.step()
    model.zero_grad()
    with pytest.warns(pipecompile.PipeCompileWarning, match=r"opt\.zero_grad"):
        pipe.step(rows())


@pytest.mark.parametrize("use", sweep([lambda model: model(rows()), nn.Module.state_dict, copy.deepcopy], quick=1))
def test_using_the_stale_model_warns_once(use):
    pipe, _ = trained(model := mlp())
    pipe.step(rows(1))
    pipe.state_dict()
    with pytest.warns(
        pipecompile.PipeCompileWarning, match=r"model\.load_state_dict\(pipe\.state_dict\(\)\)"
    ) as caught:
        use(model)
        use(model)
    assert len(caught) == 1
    assert pipe._compiler.traces == 2


def test_weights_copied_back_are_quiet_and_training_goes_on():
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 1))
    pipe = pipecompile.compile(model, 2, loss_fn=lambda y, target: y.square().mean())
    optimizer, x = pipe.optimizer(optim.SGD(model.parameters(), lr=0.1)), rows()
    for _ in range(2):
        pipe.step(x, target=None)
        optimizer.step()
        optimizer.zero_grad()
        model.load_state_dict(pipe.state_dict())
        torch.testing.assert_close(model(x), pipe(x))
    torch.save(model, stream := io.BytesIO())
    torch.testing.assert_close(torch.load(io.BytesIO(stream.getvalue()), weights_only=False)(x), model(x))
    pipe.close()
    assert not model._forward_pre_hooks


@pytest.mark.parametrize("width", [8, pytest.param(4096, marks=pytest.mark.slow)])
def test_a_write_through_data_is_followed(width):
    model = nn.Sequential(nn.Linear(WIDTH, width), nn.Linear(width, WIDTH))
    pipe, reference = compile_with_reference(model, 1, **QUICK)
    for _ in range(2):
        torch.testing.assert_close(pipe(x := rows()), reference(x))
        for net in (model, reference):
            net[0].weight.data.clamp_(-0.1, 0.1)


def test_writing_to_the_stale_model_raises_until_one_side_is_chosen():
    pipe, _ = trained(model := mlp())
    nn.init.zeros_(model.a.weight)
    with pytest.raises(pipecompile.PipeCompileError, match=r"a\.weight was changed in the model"):
        pipe.step(rows())
    assert pipe.state_dict()["a.weight"].any()
    with warnings.catch_warnings(action="ignore"):
        pipe.load_state_dict(model.state_dict())
    assert_step_matches(pipe, copy.deepcopy(model), rows())


def test_state_dict_has_the_models_keys_and_is_a_copy():
    model = TiedLM()
    model.register_buffer("kept", torch.ones(2))
    model.register_buffer("hidden", torch.ones(2), persistent=False)
    pipe = pipecompile.compile(model, 3)
    for _ in range(2):  # before the ranks have weights, and after
        state = pipe.state_dict()
        assert list(state) == list(model.state_dict())
        state["embed.weight"].zero_()
        torch.testing.assert_close(pipe.state_dict(), model.state_dict(), rtol=0, atol=0)
        assert model.embed.weight.any()
        pipe.step(**text())


@pytest.mark.parametrize("started", sweep([True, False], quick=1))
def test_load_state_dict_is_all_or_nothing(started):
    pipe, other = pipecompile.compile(model := TiedLM(), 3), TiedLM()
    if started:
        pipe(**text())
    for damage in ({"blocks.3.0.bias": torch.ones(2)}, {"unknown": torch.ones(2)}):
        with pytest.raises(ValueError, match=f"(?s)nothing was loaded.*{next(iter(damage))}"):
            pipe.load_state_dict(other.state_dict() | damage)
    torch.testing.assert_close(pipe.state_dict(), model.state_dict(), rtol=0, atol=0)
    pipe.load_state_dict(other.state_dict())
    nn.init.ones_(other.blocks[0][0].bias)
    assert pipe.load_state_dict({"blocks.0.0.bias": torch.ones(WIDTH)}, strict=False).missing_keys
    assert_step_matches(pipe, other, **text())


def test_a_failed_step_names_its_place_and_the_next_one_works():
    model = around(lambda net, h: h * net.calls.add_(1).clone(), calls=torch.zeros(()))
    model.table = nn.Embedding(3, 1)
    model.body = lambda net, x, ids, body=model.body: body(net, x) + net.table(ids).mean()
    pipe, reference = compile_with_reference(model, 3, microbatches=4)
    pipe.step(rows(4), torch.tensor([0, 1, 2, 0]))
    eager_step(reference, rows(4), torch.tensor([0, 1, 2, 0]))
    reference.zero_grad()
    pipe.zero_grad()  # or the indices would be checked before the step
    with pytest.raises(pipecompile.RankError, match=r"(?s)micro-batch 2.*stage_\d\.py.*aten\.embedding.*IndexError"):
        pipe.step(rows(4), torch.tensor([0, 1, 7, 0]))
    assert pipe.gradients() == {}
    assert_step_matches(pipe, reference, rows(4), torch.tensor([0, 1, 2, 0]))
