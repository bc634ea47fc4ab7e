"""A trainer's `Accelerator`, which hands models and optimizers to the pipeline instead of placing and wrapping them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from accelerate import Accelerator
from torch import nn
from torch.optim import Optimizer
from transformers import PreTrainedModel, Trainer

from pipecompile.api import compile
from pipecompile.compat import accelerate as compat
from pipecompile.errors import PipeCompileError
from pipecompile.inplace.model import InPlaceModel
from pipecompile.pipeline import Pipeline

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


class PipelineAccelerator(Accelerator):  # type: ignore[misc]
    """Under torchrun each process computes as the only one, and only the first is the main one, which writes."""

    pipeline: Pipeline | None
    all_are_main: bool
    _trainer: Any
    _options: dict[str, Any]
    _device_type: str
    _compiled: nn.Module | None
    _companions: list[nn.Module]

    @classmethod
    def take_over(cls, trainer: Trainer, options: Mapping[str, Any]) -> None:
        """Change the class of the trainer's own, since the trainer and its subclasses have configured that one."""
        self = trainer.accelerator
        self.__class__ = cls
        self._trainer, self._options = trainer, {"device": "cpu" if trainer.args.use_cpu else None, **options}
        self._companions = list(self._options.pop("companions", ()))
        self._device_type = str(self._options["device"] or ("cuda" if torch.cuda.is_available() else "cpu"))
        self.pipeline, self._compiled, self.all_are_main = None, None, False
        if self.mixed_precision == "fp16" and self._device_type == "cuda":  # accelerate ignores fp16 on the CPU
            self.native_amp, self.scaler = True, torch.amp.GradScaler("cpu")

    # Models

    def open_pipeline(self) -> Pipeline:
        """That of the trainer's present model. It is compiled if the model is new, or its pipeline has been closed."""
        model = self._trainer.model
        compat.stop_checkpointing(model)
        if self.pipeline is None or model is not self._compiled or not InPlaceModel.of(self._trainer.model):
            if (getattr(model, "tp_size", None) or 1) > 1:
                raise PipeCompileError("a pipelined trainer cannot honour tp_plan. Load the model without it.")
            self.close_pipeline()
            self.pipeline = compile(model, inplace=True, companions=self._companions, **self._options)
            self._compiled = model
        return self.pipeline

    def close_pipeline(self) -> None:
        if self.pipeline is not None:
            self.pipeline.close()

    def add_companion(self, model: nn.Module) -> None:
        """Unless it is in place already, as the trainer's model and its parts are."""
        pipeline = self.open_pipeline()
        taken = {id(weight) for other in (self._trainer.model, *self._companions) for weight in other.parameters()}
        if taken.isdisjoint(map(id, model.parameters())) and not InPlaceModel.of(model):
            pipeline.add_companion(model)
            self._companions.append(model)

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> nn.Module:
        """A small module that trains beside the model, such as a projection, stays in the script's process."""
        self.open_pipeline()
        if evaluation_mode or is_pretrained(model):
            self.add_companion(model)
        if self.native_amp:
            device_type = self._device_type if InPlaceModel.of(model) else "cpu"
            compat.autocast_forward(model, device_type, _DTYPES[self.mixed_precision])
        compat.note_prepared(self, model)
        return model

    @contextmanager
    def autocast(self, autocast_handler: Any = None) -> Iterator[None]:
        """For the script's tensors and for the ranks'."""
        with ExitStack() as contexts:
            contexts.enter_context(super().autocast(autocast_handler))
            if self.native_amp and self._device_type != "cpu":
                enabled = autocast_handler is None or autocast_handler.enabled
                contexts.enter_context(torch.autocast(self._device_type, _DTYPES[self.mixed_precision], enabled))
            yield

    def no_sync(self, model: nn.Module) -> AbstractContextManager[None]:
        """Trainers run the steps that only accumulate in it."""
        return self.open_pipeline().no_sync()

    # Optimizers and data

    def prepare_optimizer(self, optimizer: Optimizer, device_placement: bool | None = None) -> Optimizer:
        self.open_pipeline().optimizer(compat.plain_optimizer(optimizer))
        return super().prepare_optimizer(optimizer, device_placement=False)

    def prepare_data_loader(self, *args: Any, **kwargs: Any) -> Any:
        return compat.load_as_first_process(super().prepare_data_loader(*args, **kwargs))

    # Processes

    @property
    def process_index(self) -> int:
        """Trainers slice their batches and choose their seeds by it."""
        return 0

    @property
    def is_main_process(self) -> bool:
        return self.all_are_main or super().is_main_process

    def wait_for_everyone(self) -> None:
        self.open_pipeline().gather(None)

    def main_process_first(self) -> AbstractContextManager[None]:
        return self._first_if(self.state.is_main_process)

    def local_main_process_first(self) -> AbstractContextManager[None]:
        return self._first_if(self.is_local_main_process)

    @contextmanager
    def _first_if(self, is_first: bool) -> Iterator[None]:
        if not is_first:
            self.wait_for_everyone()
        yield
        if is_first:
            self.wait_for_everyone()


def is_pretrained(value: object) -> bool:
    """Whether it is a model of transformers, or wraps one as PEFT does."""
    return isinstance(value, nn.Module) and any(isinstance(module, PreTrainedModel) for module in value.modules())
