"""Refuse the settings of Lightning that a pipeline cannot honour."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

from pipecompile import api
from pipecompile.compat import lightning as compat
from pipecompile.utils.environment import launched_ranks

_NOT_OPTIONS = {
    "model": "pass the model to the Trainer's fit()",
    "inplace": "the model always trains in place",
    "loss_fn": "training_step computes the loss",
    "example_target": "training_step computes the loss",
    "autocast": 'use Trainer(precision="bf16-mixed") or "16-mixed"',
}
_FOREIGN_PRECISIONS = ("DeepSpeed", "FSDP", "XLA", "TransformerEngine", "Bitsandbytes")


def compile_options(gpus: int, options: Mapping[str, Any]) -> dict[str, Any]:
    """With the defaults. `compile` checks the values, once it has the model."""
    known = inspect.signature(api.compile).parameters
    for name in options:
        if name in _NOT_OPTIONS or name not in known:
            raise TypeError(f"LightningStrategy takes no {name}=; {_NOT_OPTIONS.get(name, 'it has compile() options')}")
    defaults = {name: parameter.default for name, parameter in known.items() if name not in _NOT_OPTIONS}
    return defaults | {"gpus": gpus, **options}


def check_trainer(trainer: Any) -> None:
    for setting, way_out in _refusals(trainer):
        raise ValueError(f"LightningStrategy cannot honour {setting}. {way_out}")


def _refusals(trainer: Any) -> Iterator[tuple[str, str]]:
    if compat.syncs_batch_norm(trainer):
        yield "sync_batchnorm=True", "Leave it out. With microbatches=1 and one replica, BatchNorm sees whole batches."
    if compat.detects_anomalies(trainer):
        yield "detect_anomaly=True", "It would not see the ranks' operators. Leave it out."
    if compat.nodes(trainer) > 1 and launched_ranks() is None:
        yield f"num_nodes={compat.nodes(trainer)}", "Start the script with torchrun on each node."
    gpus = [device.index for device in compat.chosen_devices(trainer) if getattr(device, "type", None) == "cuda"]
    if gpus != list(range(len(gpus))):
        yield f"devices={gpus}", "Choose the GPUs with CUDA_VISIBLE_DEVICES."
    for name in _FOREIGN_PRECISIONS:
        if compat.is_a(trainer.precision_plugin, f"{name}Precision"):
            yield f"{name}Precision", 'Use a plain precision, such as "bf16-mixed" or "bf16-true".'
    if any(compat.is_a(callback, "BatchSizeFinder") for callback in trainer.callbacks):
        yield "BatchSizeFinder", "The plan is made for the first batch. Set the batch size yourself."
    if compat.is_compiled(trainer.lightning_module):
        yield "torch.compile(model)", 'Pass the plain model, and give the strategy backend="inductor".'
