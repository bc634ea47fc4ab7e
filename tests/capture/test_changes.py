"""What may change between steps: the batch's shape, modes and other Python state."""

import copy
import dataclasses
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import pipecompile
from tests.support.eager import assert_step_matches, check, compile_with_reference, left_in_model
from tests.support.models import WIDTH, Net, TiedLM, around, mlp, rows, text
from tests.support.sweeps import cases


def cuts(pipe):
    return [stage.parameter_names for stage in pipe.stages]


def test_new_shapes_keep_the_cuts_and_the_gradients_so_far():
    pipe, reference = compile_with_reference(TiedLM(), 3, microbatches=3, example_inputs=text(8, 8))
    first = cuts(pipe)
    for count, length in [(8, 8), (8, 9), (8, 4), (2, 4), (1, 4), (1, 1), (5, 1), (8, 8)]:
        assert_step_matches(pipe, reference, **text(count, length))
        assert pipe.plan.microbatches == min(count, 3)
        assert cuts(pipe) == first


def test_rows_and_lengths_that_vary_cost_no_retrace():
    pipe = pipecompile.compile(TiedLM(), 2)
    for count, length in [(8, 8), (3, 9), (6, 2)]:
        pipe.step(**text(count, length))
    assert pipe._compiler.traces == 1


def test_a_branch_on_the_size_follows_the_whole_batch():
    model = around(lambda net, h: h.sin() if h.shape[0] > 4 else h * (1 + h.shape[1] % 2))
    pipe, reference = compile_with_reference(model, 3, microbatches=3)
    for shape in [(6, 2), (3, 2), (3, 3), (5, 3)]:
        assert_step_matches(pipe, reference, rows(*shape))


def test_a_new_trace_may_use_other_weights_in_another_order():
    model = Net(lambda net, x, flip: (net.a(net.d(net.extra(x))) if flip else net.chain(x)).mean(), extra=nn.PReLU())
    pipe, reference = compile_with_reference(model, 4, microbatches=2)
    optimizers = [pipe.optimizer(torch.optim.SGD(model.parameters(), 1)), torch.optim.SGD(reference.parameters(), 1)]
    for flip in (False, True, False, True):
        assert_step_matches(pipe, reference, rows(), flip)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


SCALE = 1.0
ARGS = SimpleNamespace(scale=1.0)


def scaled(h):
    return h * SCALE * ARGS.scale


@dataclasses.dataclass(slots=True)
class Slotted:
    scale: float = 1.0


class Scaled(nn.Module):
    gain = 1.0

    def __init__(self):
        super().__init__()
        self.scale, self.config, self.plain = 1.0, {"scales": [1.0]}, torch.ones(WIDTH)
        self.slotted = Slotted()

    def forward(self, h):
        h = h * self.slotted.scale
        return scaled(h) * self.scale * self.gain * self.config["scales"][0] * self.plain * (1 + self.training)


CHANGES = {
    "unfreezing": lambda model, patch: model.a.requires_grad_(),
    "freezing": lambda model, patch: model.d.requires_grad_(False),
    "a submodule's mode": lambda model, patch: model.scaled.eval(),
    "an attribute": lambda model, patch: setattr(model.scaled, "scale", 2.0),
    "a nested value": lambda model, patch: model.scaled.config["scales"].insert(0, 2.0),
    "a plain tensor": lambda model, patch: model.scaled.plain.mul_(2),
    "a plain tensor's data": lambda model, patch: setattr(model.scaled.plain, "data", torch.arange(8.0)),
    "a slot": lambda model, patch: setattr(model.scaled.slotted, "scale", 2.0),
    "a replaced layer": lambda model, patch: setattr(model.d, "bias", nn.Parameter(torch.ones(WIDTH))),
    "a new hook": lambda model, patch: model.b.register_forward_hook(lambda module, inputs, output: -output),
    "a replaced module": lambda model, patch: setattr(model, "scaled", nn.Tanh()),
    "a new parameter": lambda model, patch: setattr(model, "scaled", nn.PReLU()),
    "a written weight": lambda model, patch: nn.init.constant_(model.b.weight, 0.1),
    "a class attribute": lambda model, patch: patch.setattr(Scaled, "gain", 2.0),
    "a global": lambda model, patch: patch.setitem(globals(), "SCALE", 2.0),
    "a global's attribute": lambda model, patch: patch.setattr(ARGS, "scale", 2.0),
}


@pytest.mark.parametrize(
    "name",
    cases(CHANGES, ["unfreezing", "an attribute", "a plain tensor", "a new hook", "a written weight", "a global"]),
)
def test_python_state_is_followed(name, monkeypatch):
    model = around(lambda net, h: net.scaled(h), scaled=Scaled())
    model.a.requires_grad_(False)
    pipe, reference = compile_with_reference(model, 3, microbatches=2)
    assert_step_matches(pipe, reference, rows())
    for each in (model, reference):
        CHANGES[name](each, monkeypatch)
    assert_step_matches(pipe, reference, rows())


@pytest.mark.slow
def test_a_loss_fns_closure_is_followed_and_many_traces_warn():
    weight = 1.0

    def loss_fn(output, target):
        return weight * F.mse_loss(output, target)

    pipe, reference = compile_with_reference(Net(Net.chain), 2, loss_fn=loss_fn)
    with pytest.warns(pipecompile.PipeCompileWarning, match="traced 8 times.*weight changed"):
        for _ in range(8):
            weight += 1
            assert_step_matches(pipe, reference, rows(), target=rows(), loss_fn=loss_fn)


def test_the_oldest_traces_and_programs_make_room(monkeypatch):
    monkeypatch.setattr("pipecompile.compiler.trace_cache.MAX_TRACES", 2)
    monkeypatch.setattr("pipecompile.driver.runner.MAX_LOADED", 1)
    pipe, reference = compile_with_reference(Net(lambda net, x, power: net.chain(x).pow(power).mean()), 2)
    for power in (1, 2, 1, 3, 2):
        assert_step_matches(pipe, reference, rows(), power)
    assert pipe._compiler.traces == 4


@dataclasses.dataclass
class Sample:
    features: dict
    weight: float = 2.0


def test_nested_inputs():
    def body(net, sample, extra=None):
        first, second = sample.features["pair"]
        return (net.chain(first) * second).mean() * sample.weight

    check(Net(body), Sample({"pair": [rows(), rows()]}), extra=None)


def test_one_tensor_given_twice_and_then_two():
    pipe, reference = compile_with_reference(TiedLM(), 2)
    tokens = text()["tokens"]
    assert_step_matches(pipe, reference, tokens, tokens)
    assert_step_matches(pipe, reference, tokens, text()["tokens"])


def test_dropout_follows_the_mode_and_the_seed():
    model = TiedLM(dropout=0.5)
    pipe, reference = compile_with_reference(model, 3, microbatches=4)
    tokens = torch.arange(1, 11).repeat(4, 1)

    def logits(seed):
        torch.manual_seed(seed)
        return pipe(tokens)["logits"]

    assert torch.equal(logits(1), logits(1))
    assert not torch.equal(logits(1), logits(2))
    assert not torch.equal(logits(1)[0], logits(1)[1])
    assert not torch.equal(logits(1), pipe(tokens)["logits"])
    assert pipe.eval() is pipe and not pipe.training
    assert_step_matches(pipe, reference.eval(), **text())
    assert not torch.allclose(pipe.train()(tokens)["logits"], reference(tokens)["logits"])


@pytest.mark.slow
def test_dropouts_backward_uses_the_forwards_mask_under_every_schedule():
    """The loss is linear in a.weight, so it equals that weight times its gradient only if the masks agree."""
    model = Net(lambda net, x: (F.dropout(F.dropout(x @ net.a.weight) @ net.b.weight) @ net.c.weight).square().sum())
    x, losses = rows(), []
    for schedule in ("gpipe", "1f1b", "zero_bubble"):
        pipe = pipecompile.compile(copy.deepcopy(model), 3, schedule=schedule)
        torch.manual_seed(1)
        losses.append(pipe.step(x))
        torch.testing.assert_close((pipe.gradients()["a.weight"] * model.a.weight).sum() / 2, losses[-1])
    assert losses[0] == losses[1] == losses[2]


def test_batch_norm_moves_once_per_step_and_not_when_compiled():
    model, x = around(lambda net, h: net.norm(h), norm=nn.BatchNorm1d(WIDTH)), rows()
    pipe, reference = compile_with_reference(model, 3, microbatches=1, example_inputs=x)
    assert pipe.state_dict()["norm.num_batches_tracked"] == 0
    for _ in range(2):
        assert_step_matches(pipe, reference, rows())
    torch.testing.assert_close(pipe.state_dict(), reference.state_dict())
    torch.testing.assert_close(pipe.eval()(x), reference.eval()(x))
    assert left_in_model(model.norm.num_batches_tracked) == 0


@pytest.mark.slow
def test_frozen_batch_norm_keeps_rows_apart():
    check(around(lambda net, h: net.norm(h), norm=nn.BatchNorm1d(WIDTH)).eval(), rows())


def test_a_buffer_that_one_stage_writes_and_another_reads():
    def body(net, x):
        h = net.a(x) * net.scale.clone()
        loss = net.d(net.c(net.b(h))).mean()
        net.scale = net.scale + net.d.bias.detach()
        return loss

    check(Net(body, scale=torch.ones(WIDTH)), rows(), gpus=4)


def test_a_model_without_a_loss_runs_forward():
    def body(net, x):
        y = net.chain(x)
        return y.transpose(0, 1).flatten(0, 1), {"mean": y.mean(), "bias": net.a.bias * 2, "rows": x.shape[0], "x": x}

    model, x = Net(body), rows(7, 3)
    pipe = pipecompile.compile(model, 3, example_inputs=x)
    assert [list(stage.graphs) for stage in pipe.stages] == [["forward"]] * len(pipe.stages)
    torch.testing.assert_close(pipe(x), model(x))


def test_forward_only_leaves_gradients_alone_and_may_mix_rows():
    pipe, reference = compile_with_reference(mlp(), 2)
    assert_step_matches(pipe, reference, rows())
    pipe(rows())
    assert_step_matches(pipe, reference, rows())
    model, x = Net(lambda net, x: net.chain(x).softmax(0)), rows()
    torch.testing.assert_close(pipecompile.compile(model, 2, microbatches=3)(x), model(x))


def test_an_example_without_labels_does_not_prevent_training():
    pipe, reference = compile_with_reference(TiedLM(), 3, example_inputs=text()["tokens"])
    assert_step_matches(pipe, reference, **text())
    assert any(event.kind != "F" and event.end > event.start for event in pipe.plan.timeline)


@pytest.mark.parametrize("size", [1, pytest.param(2**19, marks=pytest.mark.slow)])
def test_a_plain_tensor_that_python_reads_is_written_through_data(size):
    model, x = Net(lambda net, x: net.chain(x).mean() * (2 if net.flag.any() else 1)), rows()
    model.flag = torch.zeros(size)
    pipe, reference = compile_with_reference(model, 1, example_inputs=x)
    if size == 1:  # a small one is followed between steps too
        assert_step_matches(pipe, reference, x)
        assert_step_matches(pipe, reference, x)
    for each in (model, reference):
        each.flag.data.fill_(1)
    assert_step_matches(pipe, reference, x)
