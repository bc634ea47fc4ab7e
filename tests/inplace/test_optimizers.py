"""A plain optimizer steps a model in place as it would in eager."""

import copy

import pytest
import torch
from torch import nn, optim

from pipecompile import PipeCompileError, PipeCompileWarning
from tests.support.in_place import Classifier, assert_as_eager, batch, count_commands, in_place, loss_of, train


class Counting(optim.Optimizer):
    """It keeps numbers in an attribute and in its groups, and expects every gradient to exist."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1, "turns": 0})
        self.gain = 1.0

    @torch.no_grad()
    def step(self, closure=None):
        self.gain *= 0.5
        for group in self.param_groups:
            group["turns"] += 1
            for weight in group["params"]:
                weight -= group["lr"] * self.gain * group["turns"] * weight.grad


def state_of(optimizer):
    return copy.deepcopy(optimizer.state_dict()["state"])


@pytest.mark.parametrize(
    "make",
    [
        lambda weights: optim.AdamW(weights, lr=0.01, fused=True),
        lambda weights: optim.SGD(weights, lr=0.1, momentum=0.9, foreach=True),
        optim.Adagrad,
        optim.Adafactor,
        lambda weights: optim.Muon([weight for weight in weights if weight.ndim == 2], ns_steps=1),
        Counting,
    ],
)
def test_it_steps_on_the_ranks(make, monkeypatch):
    stored = count_commands(monkeypatch, "store")

    def script(model):
        optimizer = make(model.parameters())
        schedule = optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        return state_of(train(model, optimizer, steps=3, after=schedule.step))

    assert_as_eager(script)
    assert len(stored) == 2  # each rank's first values


def resetting_state(model):
    optimizer = train(model, optim.Adam(model.parameters(), lr=0.01))
    optimizer.state[model.head.weight]["exp_avg"].data.zero_()
    del optimizer.state[model.head.bias]
    train(model, optimizer)
    seen = optimizer.state[model.head.bias]["step"].item()
    optimizer.state.clear()
    return seen, state_of(train(model, optimizer))


def resuming(model):
    optimizer = train(model, optim.Adam(model.parameters(), lr=0.01))
    saved = copy.deepcopy(optimizer.state_dict())
    train(model, optimizer).load_state_dict(saved)
    other = optim.Adam(model.parameters())
    other.load_state_dict(copy.deepcopy(train(model, optimizer).state_dict()))
    return state_of(train(model, other))


def setting_attributes(model):
    optimizer = train(model, Counting(model.parameters()))
    seen = optimizer.gain, optimizer.param_groups[0]["turns"]
    optimizer.gain = 1.0
    return seen, train(model, optimizer).gain


def with_a_parameter_outside(model):
    temperature = nn.Parameter(torch.ones(()))
    optimizer = optim.Adam([temperature, *model.body.parameters()], lr=0.01)
    for seed in range(3):
        (loss_of(model, seed) / temperature).backward()
        optimizer.step()
        optimizer.zero_grad()
        if seed == 0:
            optimizer.add_param_group({"params": model.head.parameters(), "lr": 0.1})
    return temperature, state_of(optimizer)


def with_closures(model):
    def closure():
        model.zero_grad()
        (loss := loss_of(model)).backward()
        return loss

    optimizers = optim.SGD(model.parameters(), lr=0.1), optim.LBFGS(model.parameters(), lr=0.1, max_iter=2)
    return [optimizer.step(closure).item() for optimizer in optimizers for _ in range(2)]


def with_hooks(model):
    optimizer, seen = train(model), []
    optimizer.register_step_pre_hook(lambda *_: model.head.bias.grad.fill_(1) is None or None)
    optimizer.register_step_post_hook(lambda *_: seen.append(model.head.bias.detach().clone()))
    train(model, optimizer)
    return seen


def with_a_gradient_scaler(model):
    scaler, optimizer = torch.amp.GradScaler("cpu", init_scale=4.0), optim.SGD(model.parameters(), lr=0.1)
    for factor in (1, float("inf"), 1):
        scaler.scale(loss_of(model) * factor).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    return scaler.get_scale()


def before_any_call(model):
    optimizer = optim.Adam(model.parameters(), lr=0.01)
    model.head(torch.ones(8)).sum().backward()
    optimizer.step()
    return state_of(train(model, optimizer))


def two_optimizers_in_turn(model):
    """As in a GAN: the head is updated between the body's call and its backward pass."""
    body, head = (optim.SGD(part.parameters(), lr=0.1) for part in (model.body, model.head))
    loss_of(model).item()
    features = model.body(batch()[0])
    model.head(features.detach()).square().mean().backward()
    head.step()
    model.head(features).mean().backward()
    body.step()


@pytest.mark.parametrize(
    "script",
    [
        resetting_state,
        resuming,
        setting_attributes,
        with_a_parameter_outside,
        with_closures,
        with_hooks,
        with_a_gradient_scaler,
        before_any_call,
        two_optimizers_in_turn,
    ],
)
def test_a_script_gives_eagers_results(script):
    assert_as_eager(script)


def test_one_that_was_made_earlier_goes_on_after_close():
    reference = copy.deepcopy(model := Classifier())
    ours, theirs = (train(each, optim.Adam(each.parameters(), lr=0.01)) for each in (model, reference))
    with in_place(model):
        train(model, ours)
    train(model, ours)
    train(reference, train(reference, theirs))
    torch.testing.assert_close(model.state_dict(), reference.state_dict())


def test_the_pipelines_own_members_work_too(tmp_path):
    reference = copy.deepcopy(model := Classifier())
    with in_place(model) as pipe:
        optimizer = pipe.optimizer(optim.Adam(model.parameters(), lr=0.01))
        pipe.step(*batch())
        norm = pipe.clip_grad_norm_(0.1)
        optimizer.step()
        pipe.zero_grad()
        pipe.save(tmp_path / "checkpoint", optimizer)
        train(model, optimizer)
        pipe.load(tmp_path / "checkpoint", optimizer)
        train(model, optimizer)
        state = pipe.state_dict()
    theirs = optim.Adam(reference.parameters(), lr=0.01)
    norms = []
    train(reference, theirs, 1, before=lambda: norms.append(nn.utils.clip_grad_norm_(reference.parameters(), 0.1)))
    train(reference, theirs)
    torch.testing.assert_close((norm, state), (norms[0], reference.state_dict()))


def test_master_weights_survive_a_state_dict():
    def step(optimizer):
        x, y = batch()
        model(x.bfloat16(), y)["loss"].backward()
        optimizer.step()
        optimizer.zero_grad()
        return optimizer

    with in_place(model := Classifier().bfloat16(), master_weights=True) as pipe:
        first = step(optim.Adam(model.parameters(), lr=1e-4))
        weights, saved = copy.deepcopy((model.state_dict(), first.state_dict()))
        expected = state_of(step(first))
        assert expected[0]["master_weight"].dtype == torch.float32

        model.load_state_dict(weights)
        unknown, known = optim.Adam(model.parameters()), pipe.optimizer(optim.Adam(model.parameters()))
        unknown.load_state_dict(saved)
        known.load_state_dict(saved)
        torch.testing.assert_close(state_of(step(known)), expected, rtol=0, atol=0)
        with pytest.raises(PipeCompileError, match="rounded"):
            step(unknown)


def test_state_that_the_script_holds_follows_the_steps():
    def script(model):
        optimizer = train(model, optim.Adam(model.parameters()))
        entry, average = optimizer.state[model.head.weight], optimizer.state[model.head.bias]["exp_avg"]
        train(model, optimizer)
        seen = copy.deepcopy((entry, average))
        average.zero_()
        train(model, optimizer)
        return seen, entry, average, state_of(optimizer)

    assert_as_eager(script)


def test_state_that_the_script_has_dropped_is_not_fetched_again(monkeypatch):
    with in_place(model := Classifier()):
        optimizer = train(model, optim.Adam(model.parameters()))
        optimizer.state_dict()
        reads = count_commands(monkeypatch, "optimizer_state")
        train(model, optimizer)
        assert not reads


class Climbing(optim.Optimizer):
    """As in sharpness-aware minimization, it takes the gradient at another point."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self, closure=None):
        weights = self.param_groups[0]["params"]
        climbs = [0.5 * weight.grad for weight in weights]
        if closure is not None:
            torch._foreach_add_(weights, climbs)
            torch.enable_grad()(closure)()
            torch._foreach_sub_(weights, climbs)
        for weight in weights:
            weight.sub_(weight.grad, alpha=0.1)


def test_one_that_calls_its_closure_with_other_weights():
    def script(model):
        optimizer = train(model, Climbing(model.parameters()), steps=1)
        loss_of(model).backward()
        optimizer.step(lambda: loss_of(model).backward())
        train(model, optimizer, steps=1)

    assert_as_eager(script)


def test_a_large_state_that_the_script_keeps_is_worth_a_warning(monkeypatch):
    monkeypatch.setattr("pipecompile.driver.optimizer_state.MUCH_TO_REFRESH", 100)
    with in_place(model := Classifier()):
        optimizer = train(model, optim.Adam(model.parameters()))
        saved = optimizer.state_dict()
        with pytest.warns(PipeCompileWarning, match="Delete it once it is saved"):
            train(model, optimizer, steps=1)
        assert saved["state"][0]["step"] == 3
