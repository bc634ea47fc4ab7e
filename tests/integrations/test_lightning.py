"""Lightning's Trainer, with one line changed."""

import copy
import sys
from functools import partial

import lightning
import pytest
import torch
import torchmetrics
from lightning.pytorch import callbacks, plugins
from torch import nn
from torch.nn import functional as F

import pipecompile
from pipecompile.driver.step import Step
from tests.support.launching import PYTHON, run, torchrun
from tests.support.lightning_runs import (
    Lit,
    assert_same,
    assert_same_checkpoints,
    assert_same_run,
    fit,
    loader,
    strategy,
    trainer,
)
from tests.support.strict import count_reductions
from tests.support.zoo import VOCAB, ZOO

pytestmark = pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning")


def assert_as_plain(build=Lit, tolerance=1e-4, settings=dict, **options):
    piped = fit(strategy(**options), build, **settings())
    assert_same_run(piped, fit("auto", build, **settings()), tolerance)
    return piped


def traces_of(run):
    return run.strategy.pipeline._compiler.traces


def everything(folder):
    return {
        "max_epochs": 2,
        "accumulate_grad_batches": 2,
        "gradient_clip_val": 0.1,
        "enable_checkpointing": True,
        "enable_model_summary": True,
        "callbacks": [
            callbacks.ModelCheckpoint(folder, monitor="val_loss", save_top_k=-1),
            callbacks.EarlyStopping("val_loss"),
            callbacks.LearningRateMonitor(),
        ],
    }


@pytest.mark.parametrize("ranks", ["here", pytest.param("workers", marks=pytest.mark.processes)])
def test_logs_and_checkpoints_are_the_plain_runs(ranks, tmp_path):
    piped, plain = fit(strategy(), **everything(tmp_path / "a")), fit("auto", **everything(tmp_path / "b"))
    with piped.strategy.pipeline as pipe:
        assert_same_run(piped, plain)
        assert_same_checkpoints(tmp_path / "a", tmp_path / "b")
        assert pipe.plan.microbatches == 2

        for each in (piped, plain):
            each.fit_loop.max_epochs = 3
            each.fit(each.lightning_module, loader(), loader(12))
            each.test(dataloaders=loader(12), ckpt_path="best", verbose=False)
        assert_same_run(piped, plain)
        assert_same(*(each.predict(each.lightning_module, loader(12)) for each in (piped, plain)))
        assert piped.strategy.pipeline is pipe
    assert_same(piped.lightning_module(torch.ones(2, 4)), plain.lightning_module(torch.ones(2, 4)))


def test_either_run_resumes_from_the_others_checkpoint(tmp_path):
    def on_meta():
        with torch.device("meta"):
            layers = Lit().layers
        module = Lit()
        module.layers = layers
        return module

    fit(strategy()).save_checkpoint(tmp_path / "piped")
    fit("auto").save_checkpoint(tmp_path / "plain")
    reseed = callbacks.LambdaCallback(on_fit_start=lambda *_: torch.manual_seed(1))
    resume = partial(fit, max_epochs=2, callbacks=[reseed])
    assert_same_run(resume(strategy(), on_meta, tmp_path / "plain"), resume("auto", Lit, tmp_path / "piped"))


def test_logging_and_bookkeeping_cost_no_forward_pass_and_no_trace(monkeypatch):
    monkeypatch.setattr(Step, "forward", None)
    traces = []
    note = callbacks.LambdaCallback(on_validation_end=lambda run, _: traces.append(traces_of(run)))
    fit(strategy(), max_epochs=3, accumulate_grad_batches=2, callbacks=[note], enable_progress_bar=True)
    assert len(traces) == 4 and traces[1] == traces[-1]


@pytest.mark.slow
def test_a_model_of_transformers_beside_a_metric_with_a_common_name():
    class Language(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model, self.inputs = ZOO["llama"](num_hidden_layers=2)[0], torch.randint(VOCAB, (4, 5))
            self.loss, self.outputs = torchmetrics.MeanMetric(), []

        def training_step(self, batch):
            self.outputs.append(self.model(input_ids=self.inputs, labels=self.inputs).loss)
            self.loss(self.outputs[-1])
            self.log("loss", self.loss)
            return self.outputs[-1]

        configure_optimizers = Lit.configure_optimizers

    assert traces_of(assert_as_plain(Language, 1e-3, lambda: {"limit_val_batches": 0})) == 2


class Annealed(Lit):
    def on_train_batch_start(self, batch, index):
        self.temperature = 1.0 + index % 2


class ByComputedName(Lit):
    def forward(self, x, y=None):
        return super().forward(x * getattr(self, "_".join(["input", "scale"]), 1.0), y)

    def training_step(self, batch):
        return self(*batch)

    def on_train_batch_end(self, *_):
        self.input_scale = 2.0


class ByEpoch(Lit):
    def forward(self, x, y=None):
        return super().forward(x * (1 + self.current_epoch), y)


class CallsForward(Lit):
    def loss(self, x, y):
        return F.cross_entropy(self.forward(x), y)


class BuiltLate(Lit):
    """It has no forward."""

    forward = nn.Module.forward

    def __init__(self):
        super().__init__()
        self.layers = None

    def configure_model(self):
        if self.layers is None:
            self.layers = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 8))
            self.head = nn.Linear(8, 3)

    def loss(self, x, y):
        return F.cross_entropy(self.head(self.layers(x)), y)

    def validation_step(self, batch):
        self.log("val_loss", self.loss(*batch))


class Adversarial(Lit):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4))
        self.critic = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))

    def training_step(self, batch):
        for sign, optimizer in zip((1, -1), self.optimizers(), strict=True):
            with self.toggled_optimizer(optimizer):
                loss = F.softplus(sign * self.critic(self.layers(batch[0]))).mean()
                self.log(f"loss{sign}", loss)
                optimizer.zero_grad()
                self.manual_backward(loss)
                self.clip_gradients(optimizer, 0.1, "norm")
                optimizer.step()

    def validation_step(self, batch):
        pass

    def configure_optimizers(self):
        return [torch.optim.Adam(part.parameters(), lr=0.01) for part in (self.layers, self.critic)]


@pytest.mark.parametrize("build", [Annealed, ByComputedName, ByEpoch, CallsForward, BuiltLate, Adversarial])
def test_kinds_of_module(build):
    settings = {"max_epochs": 2, "limit_val_batches": 0 if build in (Annealed, ByComputedName, ByEpoch) else 1}
    assert traces_of(assert_as_plain(build, settings=lambda: settings))


def test_small_layers_that_the_step_calls_itself_are_right_and_warn():
    class Layered(Lit):
        def loss(self, x, y):
            return Lit.forward(self, x, y)

    with pytest.warns(pipecompile.PipeCompileWarning, match="training_step computes with 100% of the parameters"):
        assert_as_plain(Layered)


@pytest.mark.parametrize("effect", [lambda self, x: self.log("x", x.mean()), lambda self, x: self.rows(x.sum())])
def test_bookkeeping_within_forward_is_refused(effect):
    class Logging(Lit):
        def forward(self, x, y=None):
            effect(self, x)
            return super().forward(x, y)

    with pytest.raises(pipecompile.CaptureError):
        fit(strategy(), Logging)


class WithSGD(Lit):
    """Adam would blow up the rounding of small gradients."""

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)


@pytest.mark.parametrize(
    ("settings", "tolerance"),
    [
        (lambda: {"gradient_clip_val": 0.01, "gradient_clip_algorithm": "value"}, 1e-4),
        (lambda: {"callbacks": [callbacks.WeightAveraging()]}, 1e-4),
        (lambda: {"callbacks": [callbacks.StochasticWeightAveraging(0.01, 1)], "max_epochs": 2}, 1e-4),
        (lambda: {"precision": "bf16-mixed"}, 1e-2),
        (lambda: {"precision": "bf16-true"}, 2e-2),
        (lambda: {"plugins": plugins.MixedPrecision("16-mixed", "cpu"), "gradient_clip_val": 0.1}, 1e-3),
    ],
    ids=["clip by value", "WeightAveraging", "SWA", "bf16-mixed", "bf16-true", "16-mixed"],
)
def test_settings(settings, tolerance):
    assert_as_plain(WithSGD, tolerance, settings)


@pytest.mark.models
@pytest.mark.parametrize(("precision", "tolerance"), [("32-true", 1e-4), ("16-mixed", 2e-2)])
def test_the_ranks_may_have_another_device_than_the_step(device, precision, tolerance):
    class MakesTensors(WithSGD):
        def forward(self, x, y=None):
            return super().forward(x + torch.arange(4, device=self.device), y)

    piped = fit(strategy(), MakesTensors, precision=precision, accelerator=device)
    assert_same_run(piped, fit("auto", MakesTensors, precision=precision), tolerance)
    assert {weight.device.type for weight in piped.lightning_module.parameters()} == {"cpu"}


def test_the_model_works_after_fit_and_under_another_trainer():
    module = fit(strategy()).lightning_module
    twin = copy.deepcopy(module)
    assert_same(module(torch.ones(2, 4)), twin(torch.ones(2, 4)))
    expected = trainer().validate(twin, loader(), verbose=False)
    assert_same(trainer(strategy()).validate(module, loader(), verbose=False), expected)


def test_pytorch_lightning():
    import pytorch_lightning

    class Old(pytorch_lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers, self.temperature = Lit().layers, 1.0

        forward, configure_optimizers = Lit.forward, Lit.configure_optimizers

        def training_step(self, batch):
            return self(*batch)

    modules = [module := Old(), copy.deepcopy(module)]
    for chosen, module in zip((strategy(), "auto"), modules, strict=True):
        settings = {"accelerator": "cpu", "max_epochs": 1, "barebones": True}
        pytorch_lightning.Trainer(strategy=chosen, **settings).fit(module, loader())
    assert_same(*(module.state_dict() for module in modules))


@pytest.mark.parametrize("setting", [{"sync_batchnorm": True}, {"detect_anomaly": True}, {"num_nodes": 2}])
def test_settings_that_cannot_be_honoured_are_named(setting):
    with pytest.raises(ValueError, match=f"cannot honour {next(iter(setting))}="):
        fit(strategy(), **setting)


@pytest.mark.parametrize("option", ["autocast", "loss_fn", "inplace", "micro_batches"])
def test_options_that_do_not_apply_are_named(option):
    with pytest.raises(TypeError, match=f"takes no {option}="):
        strategy(**{option: None})


def test_without_lightning_the_error_says_what_to_install(monkeypatch):
    for name in ("lightning", "lightning.pytorch", "pytorch_lightning"):
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(ModuleNotFoundError, match="pip install lightning"):
        strategy()


@pytest.mark.slow
def test_importing_pipecompile_does_not_import_lightning():
    code = "import sys; from pipecompile import *; print([name for name in sys.modules if 'lightning' in name[:17]])"
    assert run(*PYTHON, "-c", code).strip() == "[]"


UNDER_TORCHRUN = """
import os, sys, torch
from lightning.pytorch.callbacks import ModelCheckpoint
from tests.support.lightning_runs import *

def train(strategy, folder, seed):
    torch.manual_seed(seed)
    saving = ModelCheckpoint(folder, monitor="val_loss", save_top_k=2)
    run = trainer(strategy, max_epochs=3, gradient_clip_val=0.1, enable_checkpointing=True, callbacks=[saving])
    run.fit(Lit(), loader(shuffle=True), loader(12))
    run.test(dataloaders=loader(12), ckpt_path="best", verbose=False)
    run.fit_loop.max_epochs = 4
    run.fit(run.lightning_module, loader(shuffle=True), loader(12), ckpt_path=saving.best_model_path)
    return run

rank = int(os.environ["RANK"])
piped = train(strategy(gpus=int(os.environ["WORLD_SIZE"]), replicas=2), f"{sys.argv[1]}/a", seed=rank)
if rank == 0:
    assert_same_run(piped, train("auto", f"{sys.argv[1]}/b", seed=0))
else:
    assert not piped.logger.rows
"""


@pytest.mark.slow
def test_torchrun_with_replicas_and_a_seed_for_each_process(tmp_path):
    (tmp_path / "script.py").write_text(UNDER_TORCHRUN)
    run(*torchrun(4), tmp_path / "script.py", tmp_path)
    assert_same_checkpoints(tmp_path / "a", tmp_path / "b")


def test_replicas_reduce_only_in_the_last_step_before_an_update(monkeypatch):
    reductions = count_reductions(monkeypatch)
    assert_as_plain(settings=lambda: {"accumulate_grad_batches": 3}, gpus=2, replicas=2)
    assert reductions in (["run"] * 2, ["resume"] * 2)  # one bucket on each rank
