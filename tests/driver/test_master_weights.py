"""`master_weights=True`: the optimizer steps a float32 copy of each 16-bit weight."""

import copy

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import pipecompile
from pipecompile.runtime import optimizer as rank_optimizer
from tests.support.eager import assert_same_tensors, left_in_model
from tests.support.models import TiedLM, mlp, rows, text
from tests.support.sweeps import sweep

pytestmark = pytest.mark.models
BF16 = torch.bfloat16


class Run:
    def __init__(self, kind=torch.optim.AdamW, gpus=2, lr=1e-3, dtype=BF16, master_weights=True, **options):
        torch.manual_seed(0)
        self.model = TiedLM(vocab=16).to(dtype)
        self.pipe = pipecompile.compile(self.model, gpus, master_weights=master_weights, microbatches=2, **options)
        self.optimizer = self.pipe.optimizer(kind(self.model.parameters(), lr=lr))

    def train(self, steps):
        for step in steps:
            torch.manual_seed(step)
            self.pipe.step(**text())
            self.optimizer.step()
            self.optimizer.zero_grad()
        return self

    def masters(self):
        state = self.optimizer.state_dict()["state"]
        return {name: state[index]["master_weight"] for index, (name, _) in enumerate(self.model.named_parameters())}


def fixed(**options):
    """With a plan that no timing changes, so that two runs round alike."""
    return Run(hardware="h100", schedule="1f1b", **options)


@pytest.mark.slow
def test_a_hundred_small_steps_move_bfloat16_weights_as_far_as_float32_ones():
    model, x = mlp().bfloat16(), rows().bfloat16()

    def distance(dtype, master_weights):
        own = copy.deepcopy(model).to(dtype)
        pipe = pipecompile.compile(own, 2, microbatches=1, master_weights=master_weights)
        optimizer = pipe.optimizer(torch.optim.AdamW(own.parameters(), lr=2e-5))
        for _ in range(100):
            pipe.step(x.to(dtype))
            optimizer.step()
            optimizer.zero_grad()
        trained = pipe.state_dict()
        return torch.cat([(trained[name].float() - start).flatten() for name, start in model.named_parameters()]).norm()

    wanted = distance(torch.float32, False)
    assert distance(BF16, True).item() == pytest.approx(wanted.item(), rel=0.05)
    assert distance(BF16, False) < 0.3 * wanted


REPLICAS, SHARDS = {"gpus": 4, "replicas": 2}, {"split_layers": {"head": 2}, "grad_dtype": BF16}


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (torch.optim.AdamW, REPLICAS),
        (torch.optim.Adafactor, SHARDS),
        pytest.param(torch.optim.AdamW, SHARDS, marks=pytest.mark.slow),
        pytest.param(torch.optim.Adafactor, REPLICAS, marks=pytest.mark.slow),
        pytest.param(torch.optim.SGD, REPLICAS, marks=pytest.mark.slow),
        pytest.param(torch.optim.SGD, SHARDS, marks=pytest.mark.slow),
        pytest.param(torch.optim.Adagrad, REPLICAS, marks=pytest.mark.slow),
        pytest.param(torch.optim.Adagrad, SHARDS, marks=pytest.mark.slow),
    ],
)
def test_the_update_is_that_of_an_eager_loop_over_a_float32_copy(kind, options, monkeypatch):
    monkeypatch.setattr(rank_optimizer, "CHUNK_ELEMENTS", {"cpu": 100, "cuda": 100})
    run = Run(kind, **{"grad_dtype": torch.float32} | options)
    copies = {name: nn.Parameter(each.detach().float()) for name, each in run.model.named_parameters()}
    eager = kind(copies.values(), lr=1e-3)
    for _ in range(3):
        run.pipe.step(**text())
        for name, gradient in run.pipe.gradients().items():
            copies[name].grad = gradient.float()
        for optimizer in (run.optimizer, eager):
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
    masters, weights = run.masters(), run.pipe.state_dict()
    assert_same_tensors(masters, {name: each.detach() for name, each in copies.items()}, 1e-6)
    assert all(torch.equal(weights[name], master.bfloat16()) for name, master in masters.items())
    for rank in run.pipe._session.cluster.ranks:  # every copy has followed
        whole = {name: each.cpu() for name, each in rank.state.tensors.items() if name in weights and each.numel()}
        assert all(torch.equal(each, weights[name]) for name, each in whole.items())


def test_without_master_weights_the_optimizer_sees_what_it_would_in_eager():
    run = Run(master_weights=False)
    reference = copy.deepcopy(run.model)
    eager = torch.optim.AdamW(reference.parameters(), lr=1e-3)
    for _ in range(2):
        run.pipe.step(**text())
        for name, gradient in run.pipe.gradients().items():
            reference.get_parameter(name).grad = gradient
        for optimizer in (run.optimizer, eager):
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
    assert_same_tensors(run.pipe.state_dict(), reference.state_dict(), 1e-3)
    assert {value.dtype for value in run.optimizer.state_dict()["state"][0].values() if value.ndim} == {BF16}


@pytest.mark.parametrize(
    "options", [{}, pytest.param({"split_layers": {"head": 2}, "kind": torch.optim.Adafactor}, marks=pytest.mark.slow)]
)
def test_a_checkpoint_resumes_bit_for_bit_even_if_it_is_saved_again_first(options, tmp_path):
    first = fixed(**options).train(range(3))
    first.pipe.save(tmp_path / "a", first.optimizer)
    second, third = fixed(**options), fixed(**options).train([9])
    second.pipe.load(tmp_path / "a", second.optimizer)
    assert_same_tensors(second.pipe.state_dict(), first.pipe.state_dict(), 0)
    second.pipe.save(tmp_path / "b", second.optimizer)
    third.pipe.load(tmp_path / "b", third.optimizer)
    for run in (first, second, third):
        assert_same_tensors(run.train(range(3, 5)).masters(), first.masters(), 0)


@pytest.mark.slow
def test_a_checkpoint_holds_the_masters_without_an_optimizer_and_serves_other_runs(tmp_path):
    first = Run().train(range(3))
    first.pipe.save(tmp_path)
    masters = first.masters()
    wide, plain, replicated = Run(dtype=torch.float32), Run(master_weights=False), Run(lr=0, gpus=4, replicas=2)
    for run in (wide, plain, replicated):
        run.pipe.load(tmp_path)
    assert_same_tensors({name: wide.pipe.state_dict()[name] for name in masters}, masters, 0)
    assert_same_tensors(plain.pipe.state_dict(), first.pipe.state_dict(), 0)
    assert_same_tensors(replicated.train([0]).masters(), masters, 0)


@pytest.mark.slow
def test_a_checkpoint_without_masters_starts_them_from_its_weights(tmp_path):
    old, new = Run(master_weights=False).train(range(2)), Run().train([5])
    old.pipe.save(tmp_path, old.optimizer)
    new.pipe.load(tmp_path, new.optimizer)
    new.optimizer.param_groups[0]["lr"] = 0
    masters = new.train([0]).masters()
    assert_same_tensors(masters, {name: old.pipe.state_dict()[name].float() for name in masters}, 0)
    assert new.optimizer.state_dict()["state"][0]["exp_avg"].dtype is torch.float32


@pytest.mark.parametrize("kind", [torch.optim.AdamW, pytest.param(torch.optim.SGD, marks=pytest.mark.slow)])
def test_state_dicts_resume_bit_for_bit(kind):
    first, second = fixed(kind=kind).train(range(3)), fixed(kind=kind)
    second.optimizer.load_state_dict(first.optimizer.state_dict())
    second.pipe.load_state_dict(first.pipe.state_dict())
    assert_same_tensors(second.train(range(3, 5)).masters(), first.train(range(3, 5)).masters(), 0)


def test_copying_back_keeps_the_masters_and_new_values_replace_them():
    run = Run().train(range(2))
    before = run.masters()
    for _ in range(2):
        run.model.load_state_dict(run.pipe.state_dict())
    with torch.no_grad():
        run.model.embed.weight[3] = 1
    before["embed.weight"][3] = 1
    assert_same_tensors(run.masters(), before, 0)

    run.pipe.load_state_dict(weights := run.pipe.state_dict())
    run.optimizer.param_groups[0]["lr"] = 0
    assert_same_tensors(run.train([0]).masters(), {name: weights[name].float() for name in before}, 0)


def test_exports_hold_the_weights_in_their_own_dtype(tmp_path):
    run = Run(split_layers={"head": 2}).train(range(2))
    run.pipe.export_safetensors(tmp_path)
    exported = {name: value for path in tmp_path.glob("*.safetensors") for name, value in load_file(path).items()}
    weights = run.pipe.state_dict()
    assert_same_tensors(exported, {name: weights[name] for name in exported}, 0)


def test_frozen_and_float32_parameters_get_no_master():
    model = mlp().bfloat16()
    model.a.requires_grad_(False)
    model.body = lambda net, x: net.d(net.b(net.a(x)).float()).square().mean()
    model.d.float()
    pipe = pipecompile.compile(model, 1, master_weights=True)
    optimizer = pipe.optimizer(torch.optim.AdamW(model.parameters()))
    pipe.step(rows().bfloat16())
    optimizer.step()
    state = pipe._session.cluster.ranks[0].state
    assert [name for name in state.tensors if state.master(name) is not None] == ["b.weight", "b.bias"]


@pytest.mark.parametrize(
    "way", sweep(["copy_to_model", "load_state_dict", "freeze", "optimizer's state dict"], quick=1)
)
def test_loaded_masters_outlast_what_a_script_does_before_its_first_step(way, tmp_path):
    first, second = fixed().train(range(3)), fixed()
    first.pipe.save(tmp_path, first.optimizer)
    second.model.requires_grad_(way != "freeze")
    second.pipe.load(tmp_path, second.optimizer)
    second.model.requires_grad_(True)
    if way == "copy_to_model":
        second.pipe.copy_to_model()
        second.pipe.save(tmp_path, second.optimizer)  # which deletes the files that the masters are still to come from
    elif way == "load_state_dict":
        second.model.load_state_dict(second.pipe.state_dict())
    elif way == "optimizer's state dict":
        assert_same_tensors(second.masters(), first.masters(), 0)
    assert_same_tensors(second.train([3]).masters(), first.train([3]).masters(), 0)


class Decay(torch.optim.Optimizer):
    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.data.mul_(0.5)


@pytest.mark.parametrize("options", sweep([{}, {"dtype": torch.float32, "autocast": BF16}], quick=1))
def test_an_optimizer_may_write_to_a_parameter_that_has_no_gradient(options):
    run = Run(Decay, gpus=1, **options).train([0])
    run.model.blocks.requires_grad_(False)
    run.train([1, 2])
    state = run.pipe._session.cluster.ranks[0].state
    name, start = "blocks.0.0.weight", left_in_model(run.model.blocks[0][0].weight)
    for value in (state.cast(name, BF16), state.read("masters")[name].bfloat16()):
        assert torch.equal(value.cpu(), start.bfloat16() / 8)
