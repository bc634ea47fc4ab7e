"""Run one LightningModule under a plain Trainer and under the strategy, and compare what Lightning logs and writes."""

import lightning
import torch
import torchmetrics
from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities import grad_norm, rank_zero_only
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import pipecompile
from tests.support.in_place import OPTIONS, batch


class Remembering(Logger):
    name, version = "remembering", 0

    def __init__(self):
        super().__init__()
        self.rows = []

    @rank_zero_only
    def log_metrics(self, metrics, step=None):
        self.rows.append({"step": step, **metrics})

    def log_hyperparams(self, *args, **kwargs):
        pass


class Lit(lightning.LightningModule):
    """With the usual bookkeeping: metrics, a count and a list of outputs."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(4, 6), nn.Linear(6, 6), nn.Linear(6, 3)])
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)
        self.rows = torchmetrics.SumMetric()
        self.losses, self.batches, self.temperature = [], 0, 1.0
        self.example_input_array = torch.zeros(1, 4)

    def forward(self, x, y=None):
        for layer in self.layers:
            x = layer(x.tanh())
        return x / self.temperature if y is None else F.cross_entropy(x / self.temperature, y)

    def loss(self, x, y):
        return self(x, y)

    def training_step(self, batch):
        loss = self.loss(*batch)
        self.log("loss", loss, on_epoch=True, prog_bar=True, sync_dist=True)
        self.losses.append(loss.detach())
        self.batches += 1
        return loss

    def on_before_optimizer_step(self, optimizer):
        self.log_dict(grad_norm(self, 2))

    def validation_step(self, batch):
        logits = self(batch[0])
        self.accuracy(logits, batch[1])
        self.rows(len(logits))
        self.log_dict({"val_loss": F.cross_entropy(logits, batch[1]), "accuracy": self.accuracy, "rows": self.rows})

    test_step = validation_step

    def predict_step(self, batch):
        return self(batch[0])

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.02)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def loader(rows=18, **options):
    return DataLoader(TensorDataset(*batch(rows, rows)), batch_size=6, **options)


def strategy(**options):
    return pipecompile.LightningStrategy(**OPTIONS | options)


def trainer(strategy="auto", **settings):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}
    usual = {"accelerator": "cpu", "max_epochs": 1, "log_every_n_steps": 1, "logger": Remembering()}
    return lightning.Trainer(strategy=strategy, **quiet | usual | settings)


def fit(strategy, build=Lit, ckpt_path=None, **settings):
    """Returns the trainer."""
    torch.manual_seed(0)
    run = trainer(strategy, **settings)
    run.fit(build(), loader(shuffle=True), loader(12), ckpt_path=ckpt_path)
    return run


def assert_same(actual, expected, tolerance=1e-4):
    """For logs and checkpoints, which also hold text."""
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for key in expected:
            assert_same(actual[key], expected[key], tolerance)
    elif isinstance(expected, (list, tuple)):
        for own, other in zip(actual, expected, strict=True):
            assert_same(own, other, tolerance)
    elif isinstance(expected, (torch.Tensor, float)):
        torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)
    else:
        assert actual == expected


def assert_same_run(actual, expected, tolerance=1e-4):
    assert_same(actual.logger.rows, expected.logger.rows, tolerance)
    assert_same(actual.lightning_module.state_dict(), expected.lightning_module.state_dict(), tolerance)


def assert_same_checkpoints(actual, expected):
    """Folders of them. A callback's state has paths."""
    names = sorted(path.name for path in expected.iterdir())
    assert names and names == sorted(path.name for path in actual.iterdir())
    for name in names:
        own, other = (torch.load(folder / name, weights_only=True) for folder in (actual, expected))
        assert {type(tensor) for tensor in own["state_dict"].values()} == {torch.Tensor}
        assert_same(own | {"callbacks": None}, other | {"callbacks": None})
