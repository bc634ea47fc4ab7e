"""`save` and `load`: a resumed run is the unbroken run."""

import collections
import dataclasses
import json
import random
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.optim import lr_scheduler

import pipecompile
from pipecompile import CheckpointError, PipeCompileWarning
from pipecompile.runtime import checkpoint_files
from pipecompile.runtime.rank import Rank
from tests.support.gpu import needs_gpu
from tests.support.launching import PYTHON, run
from tests.support.models import WIDTH, Net, TiedLM, around, mlp, rows, text
from tests.support.resuming import QUICK, Run, Stateful, assert_identical
from tests.support.sweeps import sweep

FIXTURE = Path(__file__).parents[1] / "fixtures" / "checkpoint_version_1"
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def some_rows():
    return {"x": rows(6)}


def assert_resumes(path, first, second, before=2):
    """Bit for bit. Returns the resumed run."""
    unbroken = first()
    unbroken.train(before)
    unbroken.save(path)
    at_save, losses, at_end = unbroken.state(), unbroken.train(2), unbroken.state()
    resumed = second(seed=1).load(path)
    assert_identical(resumed.state(), at_save)
    assert resumed.train(2) == losses
    assert_identical(resumed.state(), at_end)
    return resumed


def load_plainly(model, path):
    state = model.state_dict()
    dcp.load(state, checkpoint_id=path, no_dist=True)
    model.load_state_dict(state)
    return model


@pytest.mark.slow
def test_a_run_on_four_ranks_resumes_on_any_number(tmp_path):
    unbroken = Run(4)
    unbroken.train(3)
    unbroken.save(tmp_path)
    losses, state = unbroken.train(3), unbroken.state()
    for ranks, options in [(3, {"device": "meta"}), (1, {}), (4, {"replicas": 2})]:
        resumed = Run(ranks, seed=1, **options).load(tmp_path)
        assert resumed.train(3) == pytest.approx(losses, rel=1e-5)
        torch.testing.assert_close(resumed.state(), state)


def test_dropout_repeats_bit_for_bit_in_a_new_pipeline_and_in_the_same(tmp_path):
    start = partial(Run, 4, partial(TiedLM, dropout=0.3))
    resumed = assert_resumes(tmp_path, start, start)
    at_end = resumed.state()
    resumed.pipe.step(**text())  # these gradients belong to other weights
    resumed.load(tmp_path)
    assert not resumed.pipe.gradients()
    resumed.train(2)
    assert_identical(resumed.state(), at_end)


def test_all_generators_are_restored(tmp_path):
    def draw():
        return (
            random.random(),
            np.random.rand(),
            torch.rand(()).item(),
            torch.initial_seed(),
            runner._seeds(frozenset()),
        )

    pipe = pipecompile.compile(mlp(), 2)
    runner = pipe._session.runner
    pipe.save(tmp_path)
    expected = draw()
    torch.manual_seed(5)
    assert pipe.load(tmp_path) is None
    assert draw() == expected


def test_replicas_save_each_tensor_once(tmp_path):
    resumed = assert_resumes(tmp_path, partial(Run, 4, replicas=2), partial(Run, 4, replicas=2))
    parameters = len(list(resumed.model.parameters()))
    records = sum(file.read_bytes().count(b"PK\x05\x06") for file in tmp_path.glob("*/rank-*"))
    assert records == 4 * parameters  # with AdamW's three tensors


@pytest.mark.parametrize("kind", sweep([torch.optim.AdamW, torch.optim.Adafactor], quick=1))
def test_a_weight_in_shards_is_whole_and_loads_in_other_shards(tmp_path, kind, monkeypatch):
    def start(ranks, shards, **options):
        options |= {"split_layers": {"head": shards}, "costs": {"head": pipecompile.LayerCost(1.0, 1.0, 1.0)}}
        return Run(ranks, optimizers=lambda model: [kind(model.parameters(), 0.05)], hardware="h100", **options)

    monkeypatch.setattr(checkpoint_files, "CHUNK_BYTES", 100)
    unbroken = start(3, 3)
    unbroken.train(2)
    shards = unbroken.pipe._session.weights["embed.weight"].shards
    assert len(shards) == 3
    assert len({rank for shard in shards for rank in shard.ranks}) > 1
    unbroken.save(tmp_path / "run")
    unbroken.pipe.export_safetensors(tmp_path / "model")
    at_save, losses, at_end = unbroken.state(), unbroken.train(2), unbroken.state()
    assert_identical(dict(load_plainly(TiedLM(), tmp_path / "run").state_dict()), at_save[0])
    assert_identical(Run(1, device="meta", weights=tmp_path / "model").state()[0], at_save[0])
    for resumed in (start(2, 2, device="meta"), unbroken):
        assert resumed.load(tmp_path / "run").train(2) == pytest.approx(losses, rel=1e-5)
        torch.testing.assert_close(resumed.state(), at_end)


def test_nothing_is_gathered_and_a_meta_model_needs_no_initializers(tmp_path, monkeypatch):
    def build():
        return around(lambda net, h: h * net.gain, gain=nn.Parameter(torch.randn(WIDTH)))

    first = Run(3, build, batch=some_rows)
    first.train(1)
    monkeypatch.delattr(Rank, "optimizer_state")
    monkeypatch.delattr(Rank, "fetch")
    first.save(tmp_path)
    expected = first.train(2)
    assert Run(2, build, batch=some_rows, device="meta").load(tmp_path).train(2) == pytest.approx(expected)


def test_a_loaded_checkpoint_may_go_before_the_first_step(tmp_path):
    first = Run(2)
    first.train(2)
    first.save(tmp_path / "a")
    state, losses = first.state(), first.train(2)

    second = Run(2, device="meta").load(tmp_path / "a")
    second.save(tmp_path / "a")
    second.save(tmp_path / "b")
    first.save(tmp_path / "a")
    shutil.rmtree(tmp_path / "a")
    assert_identical(second.state(), state)
    assert second.train(2) == losses
    second.save(tmp_path / "a")
    assert not [path for path in checkpoint_files._open_files if path.startswith(str(tmp_path))]
    assert first.load(tmp_path / "b").train(2) == losses


@pytest.mark.slow
def test_a_save_before_the_first_step(tmp_path):
    """Adagrad's constructor makes its state."""
    start = partial(Run, 2, optimizers=lambda model: [torch.optim.Adagrad(model.parameters(), 0.1, 0, 0, 0.5)])
    assert_resumes(tmp_path, partial(start, device="meta"), start, before=0)


def test_weights_load_without_the_optimizer_and_in_another_dtype(tmp_path):
    first = Run(2, seed=1)
    first.save(tmp_path)
    model = TiedLM().double()
    pipe = pipecompile.compile(model, 3)
    pipe.load(tmp_path)
    assert_identical(dict(pipe.state_dict()), {key: value.double() for key, value in first.pipe.state_dict().items()})
    with pytest.warns(PipeCompileWarning, match="behind"):
        model.state_dict()


class Odd(Net):
    def __init__(self):
        super().__init__(None, gain=nn.Parameter(torch.randn(())), unused=nn.Linear(2, 2), flags=torch.rand(3) > 0.5)
        self.norm, self.conv = nn.BatchNorm1d(WIDTH), nn.Conv2d(2, 2, 2).to(memory_format=torch.channels_last)
        self.b.requires_grad_(False)
        self.no_rows, self.no_columns = nn.Parameter(torch.zeros(0, 3)), nn.Parameter(torch.zeros(3, 0))
        self.register_buffer("calls", torch.zeros(()), persistent=False)

    def forward(self, x):
        self.calls += 1
        hidden = self.conv(self.norm(self.chain(x)).view(-1, 2, 2, 2))
        return (hidden * self.gain + self.calls).square().mean()


@pytest.mark.slow
def test_odd_tensors_and_several_optimizers(tmp_path, monkeypatch):
    def optimizers(model):
        matrices = [model.a.weight, model.c.weight]
        rest = [each for each in model.parameters() if all(each is not other for other in matrices)]
        return torch.optim.Adafactor(matrices), torch.optim.SGD(rest, lr=torch.tensor(0.01), momentum=0.9)

    monkeypatch.setattr(checkpoint_files, "CHUNK_BYTES", 50)
    start = partial(Run, 2, lambda: Odd().bfloat16(), optimizers, lambda: {"x": rows(6).bfloat16()}, microbatches=1)
    resumed = assert_resumes(tmp_path, start, start)
    assert resumed.pipe.state_dict()["conv.weight"].is_contiguous(memory_format=torch.channels_last)
    resumed.save(tmp_path)
    assert_identical(dict(load_plainly(Odd().bfloat16(), tmp_path).state_dict()), dict(resumed.pipe.state_dict()))


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_going_back_to_a_checkpoint_resets_a_buffer_that_had_not_changed_by_then(tmp_path, device):
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.zeros(()), persistent=False)

        def reset_parameters(self):
            self.calls.zero_()

    def build():
        return around(lambda net, h: h * net.counter.calls.add_(1).clone(), counter=Counter())

    run = Run(2, build, batch=lambda: {"x": rows()}, device=device)
    run.save(tmp_path)
    losses = run.train(2)
    assert run.load(tmp_path).train(2) == losses


def test_a_non_persistent_buffer_that_training_left_alone_keeps_the_new_models_value(tmp_path):
    def build(value):
        model = around(lambda net, h: h * net.table)
        model.register_buffer("table", torch.full([WIDTH], value), persistent=False)
        return model

    first = Run(2, partial(build, 2.0), batch=some_rows)
    first.train(1)
    first.save(tmp_path)
    second = Run(2, partial(build, 3.0), batch=some_rows).load(tmp_path)
    second.pipe.copy_to_model()
    assert second.model.table[0] == 3


class Counting(torch.optim.Optimizer):
    """It counts its steps in every place there is, and keeps more than tensors in its state."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1, "shape": lambda x: x.tanh()})
        self.steps = 0

    def step(self, closure=None):
        self.steps += 1
        self.state["k"] = self.state.get("k", 0) + 1
        for group in self.param_groups:
            group.setdefault("count", torch.zeros(())).add_(1)
            for parameter in group["params"]:
                state = self.state[parameter]
                state["last"], state["n"] = [*state.get("last", [])[-1:], parameter.grad.clone()], state.get("n", 0) + 1
                count = self.steps + self.state["k"] + group["count"] + state["n"]
                parameter -= group["lr"] * group["shape"](sum(state["last"])) / count


def test_what_an_optimizer_keeps_for_all_its_parameters_is_saved(tmp_path):
    start = partial(Run, 2, optimizers=lambda model: [Counting(model.parameters())])
    resumed = assert_resumes(tmp_path, start, start)
    state = resumed.optimizers[0].state_dict()
    assert state["param_groups"][0]["count"] == state["state"]["k"] == 4
    resumed.save(tmp_path)
    expected = resumed.train(2)
    resumed.load(tmp_path).save(tmp_path)
    assert resumed.load(tmp_path).train(2) == expected


@pytest.mark.slow
def test_the_loss_scale_is_saved(tmp_path):
    def build():
        return Net(lambda net, x: 1e5 * net.chain(x).float().square().mean())

    start = partial(Run, 2, build, batch=some_rows, autocast=torch.float16)
    assert assert_resumes(tmp_path, start, start, before=4).pipe.loss_scale < start().pipe.loss_scale


def test_extra_state_and_hooks(tmp_path):
    def transpose(module, state, prefix, *rest):
        state[prefix + "weight"] = state[prefix + "weight"].T

    def build(gain):
        model = around(lambda net, h: net.e(h) * net.e.gain, e=Stateful(gain))
        model.a = checkpoint_wrapper(model.a)
        model.c.register_state_dict_post_hook(transpose)
        model.c.register_load_state_dict_pre_hook(transpose)
        return model

    first, second = (partial(Run, 2, partial(build, gain), batch=some_rows) for gain in (2.0, 3.0))
    resumed = assert_resumes(tmp_path, first, second)
    resumed.save(tmp_path)
    plain = load_plainly(build(3.0), tmp_path)
    assert plain.e.gain == 2
    assert_identical(dict(plain.state_dict()), dict(resumed.pipe.state_dict()))

    resumed.model.e.gain = -1.0
    resumed.save(tmp_path)
    refusing = second()
    before = refusing.state()
    with pytest.raises(CheckpointError, match="set_extra_state refused"):
        refusing.load(tmp_path)
    assert_identical(refusing.state(), before)


def test_a_scheduler_made_after_load(tmp_path):
    def train(make, scheduler_first):
        opt = pipe.optimizer(torch.optim.Adam(model.parameters()))
        scheduler = make(opt) if scheduler_first else None
        extra = pipe.load(tmp_path / "c", opt) if (tmp_path / "c").exists() else None
        scheduler = scheduler or make(opt)
        scheduler.load_state_dict(extra or scheduler.state_dict())
        for step in range(2 if extra else 4):
            pipe.step(**text()), opt.step(), opt.zero_grad(), scheduler.step()
            if step == 1 and not extra:
                pipe.save(tmp_path / "c", opt, scheduler.state_dict())
        return dict(pipe.state_dict())

    pipe = pipecompile.compile(model := TiedLM(), 1, **QUICK)
    make = partial(lr_scheduler.MultiStepLR, milestones=[1, 3])
    assert_identical(train(make, True), train(make, False))
    with pytest.warns(PipeCompileWarning, match="make the scheduler before you call load"):
        train(partial(lr_scheduler.LinearLR, start_factor=0.5), False)


@dataclasses.dataclass
class Config:
    size: int = 3


def test_extra_holds_ordinary_data(tmp_path):
    opt = torch.optim.SGD(mlp().parameters(), lr=0.1, momentum=0.9)
    warm_up = [lr_scheduler.LambdaLR(opt, lambda step: 1.0), lr_scheduler.MultiStepLR(opt, [3])]
    schedulers = [lr_scheduler.SequentialLR(opt, warm_up, [2]), lr_scheduler.ReduceLROnPlateau(opt)]
    schedulers += [lr_scheduler.OneCycleLR(opt, 0.1, 9), lr_scheduler.CyclicLR(opt, 0.1, 0.2)]
    plain = {
        "schedulers": [each.state_dict() for each in schedulers],
        "generators": (random.getstate(), np.random.default_rng(1).bit_generator.state),
        "containers": [{1}, frozenset("a"), collections.deque([1], 3), collections.defaultdict(list, a=[1]), range(3)],
        (1, None): [b"", b"\xff", 1j, 2**100, Path("a"), np.float32(2), np.bool_(True), torch.bfloat16],
    }
    arrays = [np.random.get_state(), np.array(["a"]), torch.ones(2)]
    pipe = pipecompile.compile(mlp(), 2)
    pipe.save(tmp_path, extra=(plain, arrays))
    loaded = pipe.load(tmp_path)
    assert loaded[0] == plain and loaded[0]["containers"][2].maxlen == 3
    np.testing.assert_equal(loaded[1][:2], arrays[:2])
    assert loaded[1][2].equal(arrays[2])

    with torch.serialization.safe_globals([Config]):
        pipe.save(tmp_path, extra=Config(4))
        assert pipe.load(tmp_path) == Config(4)
    with pytest.raises(CheckpointError, match=r"would run tests.checkpoint.test_checkpoints.Config.*add_safe_globals"):
        pipe.load(tmp_path)


@pytest.mark.slow
def test_the_weights_load_without_pipecompile(tmp_path):
    trained = Run(3)
    trained.train(2)
    trained.save(tmp_path / "run")
    script = """
import sys, torch, torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from tests.support.gpu import needs_gpu
from tests.support.sweeps import sweep
from tests.support.models import TiedLM
model = TiedLM()
state = model.state_dict()
dcp.load(state, checkpoint_id=f"{sys.argv[1]}/run")
model.load_state_dict(state)
torch.save(model.state_dict(), f"{sys.argv[1]}/plain.pt")
dcp_to_torch_save(f"{sys.argv[1]}/run", f"{sys.argv[1]}/all.pt")
assert "pipecompile" not in sys.modules
"""
    run(*PYTHON, "-c", script, tmp_path)
    weights, (moments,), *_ = trained.state()
    assert_identical(dict(torch.load(tmp_path / "plain.pt")), weights)
    everything = torch.load(tmp_path / "all.pt", weights_only=False)
    assert_identical(everything.pop("pipecompile")["optimizer.0.embed.weight.exp_avg"], moments[0]["exp_avg"])
    assert_identical(everything, weights)


@needs_gpu
@pytest.mark.parametrize("fused", [False, True])
def test_a_run_on_a_gpu_resumes_there_and_on_the_cpu(tmp_path, fused):
    def start(ranks, rate=0.0, **options):
        def optimizers(model):
            return [torch.optim.AdamW(model.parameters(), 0.05, fused=fused)]

        return Run(ranks, partial(TiedLM, dropout=rate), optimizers, **options)

    on_gpu = partial(start, 2, 0.3, runs_on="cuda")
    resumed = assert_resumes(tmp_path / "run", on_gpu, on_gpu)
    resumed.save(tmp_path / "run")
    resumed.pipe.export_safetensors(tmp_path / "model")
    state = resumed.state()
    assert_identical(Run(1, device="meta", weights=tmp_path / "model").state()[0], state[0])
    assert_identical(start(3).load(tmp_path / "run").state(), state)


def test_a_checkpoint_of_version_1_still_resumes():
    """Saved by `Run(2)` after three steps. Never write it anew: a new format gets a new fixture beside it."""
    recorded = json.loads(FIXTURE.with_suffix(".json").read_text())
    resumed = Run(3, seed=1).load(FIXTURE)
    assert_identical(dict(load_plainly(TiedLM(), FIXTURE).state_dict()), dict(resumed.pipe.state_dict()))
    assert random.random() == recorded["next random number"]
    resumed.batch = lambda: {key: torch.tensor(value) for key, value in recorded["batch"].items()}
    assert resumed.train(3) == pytest.approx(recorded["losses"], rel=1e-5)
