"""Calls of a model in place, with every kind of loss, give eager's values and gradients."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from pipecompile import PipeCompileError, RankError
from pipecompile.inplace import calls, room
from tests.support.in_place import (
    Classifier,
    assert_as_eager,
    batch,
    count_commands,
    everything_of,
    in_place,
    loss_of,
    train,
)
from tests.support.models import Net, TiedLM, around, rows, text


def scaled_loss(model):
    loss = loss_of(model)
    loss *= 3
    (loss.mean() / 2).backward()
    return loss.item(), f"{loss:.3f}"[:4] == f"{loss.item():.3f}"[:4]


def loss_read_first(model):
    loss = loss_of(model)
    value = loss.item()
    loss.backward()
    return value


def squared_loss(model):
    (loss_of(model) ** 2).backward()


def loss_outside(model):
    x, y = batch()
    for _ in range(2):
        F.cross_entropy(model(x)["logits"], y, label_smoothing=0.1).backward()


def loss_of_several_outputs(model):
    for _ in range(2):
        output = model(*batch())
        (output["loss"] + output["features"].var() + output["logits"][0, 1]).backward()


def metric_before_the_loss(model):
    output = model(*batch())
    guesses = output["logits"].argmax(1)
    output["loss"].backward()
    return guesses


def outputs_after_the_update(model):
    output = model(*batch())
    output["loss"].backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    return output


def two_calls_in_one_loss(model):
    for _ in range(2):
        first, second = (model(batch(seed)[0])["features"] for seed in range(2))
        F.cross_entropy(first @ second.T, torch.arange(6)).backward()


def sum_of_losses(model):
    total = sum(loss_of(model, seed) for seed in range(3))
    total.backward()
    return total.detach()


def call_without_backward(model):
    unused = model(*batch(5))
    train(model)
    return unused


def chained_calls(model):
    x, y = batch()
    model(model(x)["features"][:, :4], y)["loss"].backward()


def input_gradient(model):
    x, y = batch()
    scale = torch.ones(4, requires_grad=True)
    model(x.requires_grad_() * scale, y)["loss"].backward()
    return x.grad, scale.grad


def gradient_of_input_alone(model):
    x, y = batch()
    loss_of(model, 1).backward()
    return torch.autograd.grad(model(x.requires_grad_(), y)["loss"], x)


def gradient_of_frozen_model(model):
    x = batch()[0].requires_grad_()
    model.requires_grad_(False)(x)["logits"].square().sum().backward()
    return x.grad


def gradients_of_some_weights(model):
    loss_of(model, 1).backward()
    found = torch.autograd.grad(loss_of(model), [model.head.weight, model.body[0].bias])
    loss_of(model, 2).backward(inputs=[model.head.bias])
    return found


def two_backward_passes(model):
    output = model(*batch())
    output["loss"].backward(retain_graph=True)
    output["features"].backward(torch.arange(48.0).view(6, 8))


def penalty_on_the_weights(model):
    for _ in range(2):
        (loss_of(model) + 0.1 * sum(weight.square().sum() for weight in model.parameters())).backward()


def evaluation_first(model):
    with torch.no_grad():
        before = model.eval()(*batch())
    train(model.train())
    with torch.inference_mode():
        return before, model(*batch()), model.head(torch.ones(8))


def submodules(model):
    x, y = batch()
    loss_of(model).backward()
    F.cross_entropy(model.head(model.body(x)), y).backward()
    model.forward(x, y)["loss"].backward()


def input_reused_before_backward(model):
    x, y = batch()
    loss = model(x.clone().add_(0), y)["loss"]
    copied = y.clone()
    other = model(x, copied)["loss"].detach()
    copied.zero_()
    loss.backward()
    return other


def frozen_during_the_call(model):
    model.head.requires_grad_(False)
    loss = loss_of(model)
    model.head.requires_grad_(True)
    loss.backward()


def hook_on_a_weight(model):
    model.head.weight.register_hook(lambda gradient: 2 * gradient)
    loss_of(model).backward()


def under_autocast(model):
    with torch.autocast("cpu", torch.bfloat16):
        output = model(*batch())
    assert output["logits"].dtype == torch.bfloat16
    return output["logits"]


SCRIPTS = [
    scaled_loss,
    loss_read_first,
    squared_loss,
    loss_outside,
    loss_of_several_outputs,
    metric_before_the_loss,
    outputs_after_the_update,
    two_calls_in_one_loss,
    sum_of_losses,
    call_without_backward,
    chained_calls,
    input_gradient,
    gradient_of_input_alone,
    gradient_of_frozen_model,
    gradients_of_some_weights,
    two_backward_passes,
    penalty_on_the_weights,
    evaluation_first,
    submodules,
    input_reused_before_backward,
    frozen_during_the_call,
    hook_on_a_weight,
    under_autocast,
]


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_script_gives_eagers_results(script):
    assert_as_eager(script)


@pytest.mark.parametrize("script", [loss_of_several_outputs, outputs_after_the_update, input_gradient])
def test_outputs_wait_on_the_ranks_of_several_replicas(script, monkeypatch):
    monkeypatch.setattr(calls, "LARGE_OUTPUT", 8)
    assert_as_eager(script, gpus=4, replicas=2)


class Contrastive(Classifier):
    def forward(self, x, y):
        features = self.body(x)
        scores = features @ features.T
        return {"loss": F.cross_entropy(scores, torch.arange(len(x))), "logits": scores, "features": features}


@pytest.mark.parametrize("script", [loss_read_first, loss_of_several_outputs, metric_before_the_loss, input_gradient])
def test_a_model_that_couples_its_rows(script):
    assert_as_eager(script, Contrastive)


class TimeFirst(Classifier):
    def forward(self, x, y):
        features = torch.stack([self.body(x), self.body(-x)]).flatten(0, 1)
        return {"loss": features.mean(), "logits": self.head(features), "features": features}


def test_an_output_whose_rows_are_interleaved():
    assert_as_eager(loss_of_several_outputs, TimeFirst)


@pytest.mark.parametrize("script", [two_calls_in_one_loss, sum_of_losses, call_without_backward, two_backward_passes])
def test_buffers_change_once_for_each_call_and_in_their_order(script):
    def build():
        model = Classifier(nn.BatchNorm1d(8))
        nn.utils.parametrizations.spectral_norm(model.body[2], n_power_iterations=1)
        return model

    assert_as_eager(script, build, microbatches=1)


def test_a_call_whose_output_is_dropped_still_updates_buffers():
    def script(model):
        model(*batch())
        return model.body[1].running_mean.clone()

    assert_as_eager(script, lambda: Classifier(nn.BatchNorm1d(8)), microbatches=1)


def test_a_replay_has_the_same_random_numbers_and_mode():
    with in_place(model := Classifier(nn.Dropout(0.5))):
        torch.manual_seed(3)
        model(*batch())["loss"].backward()
        expected = everything_of(model)
        model.zero_grad()
        torch.manual_seed(3)
        output = model(*batch())
        torch.rand(5)
        model.eval()
        output["features"].sum().item()
        output["loss"].backward()
        torch.testing.assert_close(everything_of(model), expected)


@pytest.mark.parametrize(
    ("script", "passes"),
    [(scaled_loss, 1), (loss_read_first, 1), (loss_outside, 2), (two_calls_in_one_loss, 4), (sum_of_losses, 3)],
)
def test_each_call_runs_forward_once(script, passes, monkeypatch):
    runs = count_commands(monkeypatch, "run")
    with in_place(model := Classifier()):
        script(model)
    assert len(runs) == 2 * passes


def test_a_wrong_guess_of_the_loss_costs_one_replay(monkeypatch):
    runs = count_commands(monkeypatch, "run")
    with in_place(model := Classifier()):
        for _ in range(3):
            metric_before_the_loss(model)
    assert len(runs) == 2 * (3 + 1)


def test_the_models_own_loss_needs_no_barrier():
    assert not assert_as_eager(scaled_loss, microbatches=6).plan.has_barrier
    assert assert_as_eager(loss_read_first, microbatches=6).plan.has_barrier


def test_activations_are_dropped_where_two_calls_do_not_fit(monkeypatch):
    runs = count_commands(monkeypatch, "run")
    monkeypatch.setattr(room.Room, "fits_beside", lambda self, executable, paused: not paused)
    assert_as_eager(two_calls_in_one_loss)
    assert len(runs) == 2 * (4 + 4)


def test_logits_leave_the_ranks_only_when_they_are_read(monkeypatch):
    monkeypatch.setattr(calls, "LARGE_OUTPUT", 8)
    fetched = count_commands(monkeypatch, "kept_output")

    def script(model):
        output = model(**text_batch)
        output["loss"].backward()
        assert not fetched
        return output["logits"]

    text_batch = text()
    assert_as_eager(script, TiedLM, split_layers={"head": 2})
    assert len(fetched) == 2


def test_an_output_without_room_is_computed_late_or_refused(monkeypatch):
    monkeypatch.setattr(calls, "LARGE_OUTPUT", 8)
    monkeypatch.setattr(room, "OUTPUTS_SHARE", 0)

    def read_after_backward(model):
        output = model(*batch())
        output["loss"].backward()
        return output["logits"].clone()

    assert_as_eager(read_after_backward)
    with in_place(model := Classifier()), pytest.raises(PipeCompileError, match="Read it before the optimizer's step"):
        outputs_after_the_update(model)["logits"].sum()


def test_backward_after_an_update_is_refused():
    with in_place(model := Classifier()):
        loss = loss_of(model)
        train(model)
        with pytest.raises(PipeCompileError, match="has been modified since the model was called"):
            loss.backward()


def test_second_derivatives_are_refused():
    x, y = batch()
    with in_place(model := Classifier()), pytest.raises(PipeCompileError, match="create_graph"):
        torch.autograd.grad(model(x.requires_grad_(), y)["loss"], x, create_graph=True)


def test_a_hook_that_would_see_a_part_of_the_gradient_is_refused():
    with in_place(model := Classifier()), pytest.raises(PipeCompileError, match="not their sum"):
        model.head.bias.register_hook(torch.neg)
        sum_of_losses(model)


def test_a_bad_batch_leaves_the_earlier_gradients():
    def script(model):
        x, y = batch()
        loss_of(model).backward()
        with pytest.raises((IndexError, RankError)):
            loss = model(x, y + 9)["loss"]
            loss.backward()
        train(model)

    assert_as_eager(script)


def test_a_weight_that_an_eager_module_leaves_unused_has_no_gradient():
    def build():
        return around(lambda net, h: net.inner(h), inner=Net(lambda net, h: h * net.a.bias[0].item()))

    def script(model):
        (loss := model(rows())).item()
        (loss + model(rows())).backward()

    assert_as_eager(script, build)


def test_an_inner_outputs_gradient_is_never_handed_out_in_part():
    def weights_alone(model):
        output = model(*batch())
        return torch.autograd.grad(output["loss"] + output["logits"].square().sum(), model.head.weight)

    assert_as_eager(weights_alone)
    with in_place(model := Classifier()), pytest.raises(PipeCompileError, match="exists only on the ranks"):
        output = model(*batch())
        total = output["loss"] + output["logits"].square().sum()
        torch.autograd.grad(total, [output["logits"], model.head.weight])[0].norm()
