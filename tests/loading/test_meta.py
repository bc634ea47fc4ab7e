"""Models on the meta device: the ranks initialize them, and the rest of the interface works as for any other."""

import copy
import math

import pytest
import torch
from torch import nn

import pipecompile
from tests.support.eager import assert_same_tensors, assert_step_matches
from tests.support.meta_models import QUICK, all_tensors, assert_identical, on_meta
from tests.support.models import WIDTH, TiedLM, around, mlp, rows, text
from tests.support.sweeps import cases
from tests.support.zoo import ZOO


class Scale(nn.Module):
    """Multiplies by a tensor that `reset(self)` is to set."""

    def __init__(self, reset, saved=True):
        super().__init__()
        self.reset = reset
        self.register_buffer("factor", torch.empty(WIDTH), persistent=saved)
        self.reset_parameters()

    def reset_parameters(self):
        self.reset(self)

    def forward(self, x):
        return x * self.factor


def scaled(reset, saved=True):
    return around(lambda net, h: net.scale(h), scale=Scale(reset, saved))


def materialized(model):
    pipecompile.compile(model, 2).copy_to_model()
    return model


def test_initial_weights_follow_the_seed_and_not_the_plan():
    def first_weights(seed, gpus, **options):
        torch.manual_seed(seed)
        pipe = pipecompile.compile(on_meta(TiedLM), gpus, **QUICK | options)
        before, reference = pipe.state_dict(), TiedLM()
        reference.load_state_dict(before)
        assert_step_matches(pipe, reference, **text())  # so the copies of the tied weight are equal too
        assert_identical(pipe.state_dict(), before)
        return before

    weights = first_weights(1, 1)
    assert_identical(first_weights(1, 3), weights)
    assert_identical(first_weights(1, 2, schedule="zbv"), weights)
    assert not first_weights(2, 2)["embed.weight"].equal(weights["embed.weight"])
    assert not weights["blocks.0.0.weight"].equal(weights["blocks.1.0.weight"])
    assert weights["embed.weight"].std() > 0.7 and not weights["embed.weight"][0].any()  # not the head's rule


def assert_same_distributions(build):
    """What does not depend on the seed is equal. The rest has the same mean and spread."""
    actual, expected = all_tensors(materialized(on_meta(build))), all_tensors(build())
    assert list(actual) == list(expected)
    for name, tensor in expected.items():
        if not actual[name].equal(tensor):
            error = 5 * max(tensor.std(), actual[name].std()).item() * math.sqrt(2 / tensor.numel())
            assert abs(actual[name].mean() - tensor.mean()) <= error, name
            assert abs(actual[name].std() - tensor.std()) <= error / math.sqrt(2), name
            assert isinstance(tensor, nn.Parameter) and tensor.std() > 0, name


def test_a_parameter_that_only_the_constructor_sets_is_named():
    with pytest.raises(pipecompile.PipeCompileError, match="logit_scale is on the meta device"):
        materialized(on_meta(ZOO["clip"])[0])


@pytest.mark.parametrize("name", cases([name for name in ZOO if name != "clip"], ["llama", "mixtral", "resnet"]))
def test_transformers_models_start_as_when_built_on_the_cpu(name):
    assert_same_distributions(lambda: ZOO[name]()[0])


class Custom(nn.Module):
    def __init__(self):
        super().__init__()
        self.wide, self.square = nn.Linear(64, 32), nn.Linear(32, 32)
        self.apply(self._init_weights)

    def _init_weights(self, module):
        if module is self.wide:
            nn.init.trunc_normal_(module.weight, mean=3.0, a=2.9, b=9.0)
            module.bias.data.fill_(2)
        elif module is self.square:
            nn.init.orthogonal_(module.weight, gain=5)


def test_plain_modules_start_as_when_built_on_the_cpu():
    def build():
        return nn.ModuleList(
            [
                nn.TransformerEncoderLayer(32, 2, 32),
                nn.LSTM(16, 16),
                nn.BatchNorm2d(4),
                nn.Conv2d(8, 32, 3).to(memory_format=torch.channels_last),
                nn.utils.parametrizations.weight_norm(nn.Linear(32, 64)),
                nn.Linear(32, 32, dtype=torch.bfloat16),
                Custom(),
            ]
        )

    assert_same_distributions(build)


def in_halves(module):
    module.factor[:3] = 2
    module.factor[3:] = torch.tensor([1.0, 2, 3, 4, 5])


@pytest.mark.parametrize(
    "reset",
    [
        in_halves,
        lambda module: setattr(module, "factor", 1 / 10 ** torch.linspace(0, 1, WIDTH)),
        lambda module: setattr(module.factor, "data", torch.arange(WIDTH * 2.0)[::2]),
        lambda module: torch.arange(WIDTH, out=module.factor).mul_(torch.arange(4, device="cpu").sum().item()),
    ],
)
def test_unsaved_buffers_come_out_right(reset):
    model, reference = on_meta(scaled, reset=reset, saved=False), scaled(reset, saved=False)
    pipe = pipecompile.compile(model, 2, **QUICK)
    assert model.scale.factor.is_meta
    pipe.load_state_dict(reference.state_dict())
    assert_step_matches(pipe, reference, rows())


@pytest.mark.parametrize(
    ("reset", "message"),
    [
        (lambda module: None, r"scale\.factor is on the meta device.*no reset_parameters"),
        (lambda module: module.factor[1:].zero_(), r"only a part of scale\.factor"),
        (lambda module: module.factor.mul_(2), r"only a part of scale\.factor"),
        (lambda module: module.factor.normal_(generator=torch.Generator()), r"scale\.factor.*one of its own"),
        (lambda module: module.factor.is_meta or 1 / 0, r"scale\.factor.*Scale.*ZeroDivisionError"),
    ],
)
def test_a_tensor_that_nothing_initializes_is_named(reset, message):
    pipe = pipecompile.compile(on_meta(scaled, reset=reset), 2, example_inputs=rows(), **QUICK)
    for call in (pipe.state_dict, lambda: pipe.step(rows())):
        with pytest.raises(pipecompile.PipeCompileError, match=message):
            call()
    reference = scaled(in_halves)
    pipe.load_state_dict(reference.state_dict())
    assert_step_matches(pipe, reference, rows())


def test_a_write_outside_the_initializers_is_not_lost_in_silence():
    model = on_meta(mlp)
    nn.init.zeros_(model.d.weight)
    with pytest.raises(pipecompile.PipeCompileError, match=r"d\.weight.*code other than reset_parameters"):
        pipecompile.compile(model, 2).state_dict()


def test_tensors_with_values_keep_them():
    model = on_meta(mlp)
    model.c = nn.Linear(WIDTH, WIDTH)
    before = model.c.weight.clone()
    assert pipecompile.compile(model, 2).state_dict()["c.weight"].equal(before) and model.c.weight.equal(before)


def test_a_plain_attribute_on_the_meta_device_is_named():
    model = on_meta(around, middle=lambda net, h: h * net.c.gain)
    model.c.gain = torch.ones((), device="meta")
    with pytest.raises(pipecompile.CaptureError, match=r'model\.c\.gain is on the meta device.*device="cpu"'):
        pipecompile.compile(model, 2, example_inputs=rows())


def test_python_may_read_a_buffer_while_tracing():
    def build():
        return around(lambda net, h: h * 3 if net.scale.factor[0] == 2 else h, scale=Scale(in_halves, saved=False))

    pipe, reference = pipecompile.compile(on_meta(build), 2, example_inputs=rows(), **QUICK), build()
    reference.load_state_dict(pipe.state_dict())
    torch.testing.assert_close(pipe(batch := rows()), reference(batch))
    assert_step_matches(pipe, reference, batch)


def test_a_partial_state_dict_leaves_the_rest_to_be_initialized():
    pipe = pipecompile.compile(on_meta(mlp), 2)
    expected = pipe.state_dict() | {"b.bias": torch.ones(WIDTH)}
    pipe.load_state_dict({"b.bias": torch.ones(WIDTH)}, strict=False)
    assert_identical(pipe.state_dict(), expected)


@pytest.mark.parametrize("way", [pytest.param("assign", marks=pytest.mark.slow), "copy_to_model"])
def test_training_goes_on_after_the_weights_are_copied_back(way):
    model, reference = on_meta(TiedLM), TiedLM()
    pipe = pipecompile.compile(model, 2, **QUICK)
    reference.load_state_dict(pipe.state_dict())
    optimizers = [pipe.optimizer(torch.optim.AdamW(model.parameters())), torch.optim.AdamW(reference.parameters())]
    for step in range(3):
        assert_step_matches(pipe, reference, **text())
        if step == 1:
            with pytest.warns(pipecompile.PipeCompileWarning, match=r"state_dict\(\), assign=True\)"):
                model.state_dict()
            model.load_state_dict(pipe.state_dict(), assign=True) if way == "assign" else pipe.copy_to_model()
            assert model.head.weight is model.embed.weight and model.head.weight.requires_grad
            torch.testing.assert_close(model(**(batch := text())), reference(**batch))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_same_tensors(pipe.state_dict(), reference.state_dict())
    torch.testing.assert_close(*(optimizer.state_dict()["state"] for optimizer in optimizers))


def test_the_advice_for_a_model_with_unsaved_buffers_makes_it_callable():
    model = on_meta(scaled, reset=in_halves, saved=False)
    pipe = pipecompile.compile(model, 2, **QUICK)
    pipe.step(batch := rows())
    pipe.optimizer(torch.optim.SGD(model.parameters(), lr=0.1)).step()
    with pytest.warns(pipecompile.PipeCompileWarning, match=r"pipe\.copy_to_model\(\)"):
        copy.deepcopy(model)
    pipe.copy_to_model()
    torch.testing.assert_close(model(batch), pipe(batch))


def test_changes_on_the_meta_device_after_compiling():
    model = on_meta(mlp)
    pipe = pipecompile.compile(model, 2, **QUICK)
    loss = pipe.step(batch := rows())
    nn.init.zeros_(model.a.weight)
    with pytest.warns(pipecompile.PipeCompileWarning, match=r"a\.weight is on the meta device, so writing"):
        assert pipe.step(batch) == loss
    model.d = nn.Linear(WIDTH, WIDTH, device="meta")
    with pytest.raises(pipecompile.PipeCompileError, match=r"d\.weight was replaced or cast"):
        pipe.step(batch)
    model.d = nn.Linear(WIDTH, WIDTH)
    model.e = nn.Linear(WIDTH, WIDTH, device="meta")
    with pytest.raises(pipecompile.PipeCompileError, match=r"e\.weight joined the model"):
        pipe.step(batch)
