"""The private names of accelerate and of transformers' Trainer. Only the trainers' adapter imports this."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import MethodType, SimpleNamespace
from typing import Any

import torch
from accelerate import DistributedType, PartialState
from accelerate.data_loader import DataLoaderDispatcher
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.utils import convert_to_fp32
from torch import nn
from transformers import PreTrainedModel, TrainingArguments

HOST = torch.device("cpu")


def as_one_process_on_the_host(args: TrainingArguments, is_launched: bool) -> None:
    """Then nothing is moved to a GPU, wrapped, sharded or gathered. A process's index still says who writes."""
    state = PartialState()
    state.distributed_type, state.num_processes, state.device = DistributedType.NO, 1, HOST
    if is_launched:
        state.process_index = int(os.environ["RANK"])
        state.local_process_index = int(os.environ.get("LOCAL_RANK", state.process_index))
    vars(args).update(distributed_state=state, _setup_devices=HOST, _n_gpu=0, dataloader_pin_memory=False)


def load_as_first_process(loader: Any) -> Any:
    """So that all processes get the same batches, also from workers that draw random numbers."""
    if isinstance(loader, DataLoaderDispatcher):
        loader.state = SimpleNamespace(process_index=0, num_processes=1, device=HOST)
    seeding = getattr(loader, "worker_init_fn", None)
    if isinstance(seeding, functools.partial) and "rank" in seeding.keywords:
        seeding.keywords["rank"] = 0
    return loader


def autocast_forward(model: nn.Module, device_type: str, dtype: torch.dtype) -> None:
    """As accelerate does, but for the ranks' device. It is traced, so only outputs that are read become float32."""
    if "_original_forward" in vars(model):
        return
    original = model.forward
    is_method = isinstance(original, MethodType) and original.__self__ is model
    function: Callable[..., Any] = original.__func__ if is_method else original  # type: ignore[attr-defined]

    @functools.wraps(function)
    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        with torch.autocast(device_type, dtype):
            output = function(self, *args, **kwargs) if is_method else function(*args, **kwargs)
        return convert_to_fp32(output)

    vars(model).update(_original_forward=original, forward=MethodType(forward, model))


@contextmanager
def loading_on_the_host() -> Iterator[None]:
    """TRL asks for `device_map="auto"`, and without one a quantized model goes to the first GPU."""
    original = vars(PreTrainedModel)["from_pretrained"]

    @functools.wraps(original.__func__)
    def from_pretrained(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        device_map = "meta" if str(kwargs.get("device_map")) == "meta" else "cpu"
        return original.__func__(cls, *args, **kwargs | {"device_map": device_map})

    PreTrainedModel.from_pretrained = classmethod(from_pretrained)  # type: ignore[assignment,method-assign]
    try:
        yield
    finally:
        PreTrainedModel.from_pretrained = original  # type: ignore[method-assign]


def stop_checkpointing(model: nn.Module) -> None:
    """transformers 5.23 renamed gradient checkpointing to activation checkpointing."""
    name = "activation" if hasattr(PreTrainedModel, "activation_checkpointing_disable") else "gradient"
    for module in model.modules():
        if isinstance(module, PreTrainedModel) and getattr(module, f"is_{name}_checkpointing"):
            getattr(module, f"{name}_checkpointing_disable")()


@contextmanager
def without_checkpointing(args: TrainingArguments) -> Iterator[None]:
    given = {name: value for name, value in vars(args).items() if name.endswith("_checkpointing")}
    vars(args).update(dict.fromkeys(given, False))
    try:
        yield
    finally:
        vars(args).update(given)


def note_prepared(accelerator: Any, model: nn.Module) -> None:
    accelerator._models.append(model)


def plain_optimizer(optimizer: Any) -> Any:
    """Each `train()` wraps it once more."""
    while isinstance(optimizer, AcceleratedOptimizer):
        optimizer = optimizer.optimizer
    return optimizer
