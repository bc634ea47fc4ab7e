"""A strategy for Lightning's Trainer. It compiles the LightningModule in place, and leaves the loops to Lightning."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from collections.abc import Mapping
from contextlib import nullcontext
from itertools import chain
from typing import TYPE_CHECKING, Any, Self, TypeVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from pipecompile import api
from pipecompile.compat import lightning as compat
from pipecompile.inplace.model import InPlaceModel
from pipecompile.integrations import lightning_settings as settings
from pipecompile.integrations.lightning_processes import ScriptProcesses
from pipecompile.integrations.lightning_steps import LightningSteps
from pipecompile.pipeline import Pipeline

T = TypeVar("T")
if TYPE_CHECKING:
    _Strategy: Any
else:
    _Strategy = object  # until `__new__` adds Lightning's


class LightningStrategy(_Strategy):  # type: ignore[misc]
    """Train on a pipeline: `lightning.Trainer(strategy=pipecompile.LightningStrategy(gpus=4))`.

    It takes the options of `compile`. To Lightning the pipeline is one device, the CPU, that sees every batch whole.
    """

    strategy_name = "pipecompile"
    root_device = torch.device("cpu")
    """Where the batches, the outputs and the metrics are."""
    world_size = 1
    """Of data parallelism as Lightning sees it. Replicas share out a batch by themselves."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        return object.__new__(_for_packages(cls, _packages_in_use()))

    def __init__(self, gpus: int, **options: Any) -> None:
        super().__init__()
        self.pipeline: Pipeline | None = None
        """From the first `fit`, `validate`, `test` or `predict` on. It stays open after them."""
        self._options = settings.compile_options(gpus, options)
        self._processes = ScriptProcesses(self._options["timeout"], lambda: self.lightning_module)
        self.global_rank, self.local_rank = self._processes.rank, self._processes.local_rank
        self.node_rank = self._processes.node
        self._in_place: InPlaceModel | None = None
        self._steps: LightningSteps

    # Setting up

    def connect(self, model: Any) -> None:
        package = compat.package_of(type(model))
        self.__class__ = _for_packages(type(self), (package,))
        super().connect(model)

    def setup_environment(self) -> None:
        trainer = self.lightning_module.trainer
        settings.check_trainer(trainer)
        if self._options["device"] is None:
            self._options["device"] = "cuda" if compat.is_a(trainer.accelerator, "CUDAAccelerator") else "cpu"
        package = compat.package_of(type(trainer))
        self.accelerator = importlib.import_module(f"{package}.accelerators").CPUAccelerator()
        compat.summarize_without_calling(trainer)  # the plan would be made for its example

    def setup(self, trainer: Any) -> None:
        pipeline = self._compile()
        self._processes.keep_metrics_apart(self.lightning_module)
        if trainer.state.fn == "fit":
            self.setup_optimizers(trainer)
            for optimizer in self.optimizers:
                pipeline.optimizer(optimizer)
        self.setup_precision_plugin()

    def _compile(self) -> Pipeline:
        """After `setup` and `configure_model` have built the layers. A later run on the module keeps the pipeline."""
        module = self.lightning_module
        if self.pipeline is not None and self._in_place in InPlaceModel.of(module):
            return self.pipeline
        options = dict(self._options)
        if self._in_place is not None:
            if self._in_place.session.model is module:
                options["weights"] = None  # it has had those, and may have trained since
            self._in_place.end()
        for earlier in InPlaceModel.of(module):
            earlier.end()
        self.model_to_device()
        self.precision_plugin.convert_module(module)
        self.pipeline = api.compile(module, inplace=True, **options)
        self._processes.close()
        self._in_place = InPlaceModel.of(module)[0]
        self._steps = LightningSteps(self._in_place)
        return self.pipeline

    def model_to_device(self) -> None:
        """Only away from a GPU. The ranks choose their own devices."""
        module = self.lightning_module
        if any(not (each.is_cpu or each.is_meta) for each in chain(module.parameters(), module.buffers())):
            module.cpu()

    def teardown(self) -> None:
        """The weights and the optimizers' state stay on the ranks, where the model goes on using them."""
        self.precision_plugin.teardown()
        self.checkpoint_io.teardown()

    # Steps

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._steps.running("training_step"):
            return super().training_step(*args, **kwargs)

    def backward(self, *args: Any, **kwargs: Any) -> Any:
        """Lightning itself would tell only a ParallelStrategy that a step does nothing but accumulate."""
        assert self.pipeline is not None
        with self.pipeline.no_sync() if compat.only_accumulates(self.lightning_module.trainer) else nullcontext():
            return super().backward(*args, **kwargs)

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._steps.running("validation_step"):
            return super().validation_step(*args, **kwargs)

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._steps.running("test_step"):
            return super().test_step(*args, **kwargs)

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._steps.running("predict_step"):
            return super().predict_step(*args, **kwargs)

    # Checkpoints

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        self._compile()  # a meta tensor would drop its value, and `weights=` would replace it
        super().load_model_state_dict(checkpoint, strict)

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        """Only the process that writes the checkpoint fetches it."""
        return super().optimizer_state(optimizer) if self.is_global_zero else {}

    # The processes under torchrun. They compute the same values, so there is nothing to reduce.

    @property
    def is_global_zero(self) -> bool:
        return self.global_rank == 0

    def barrier(self, name: str | None = None) -> None:
        """Lightning has one before `setup` and before it asks for a data loader, so splits and shuffling agree."""
        self._processes.share_generators()

    def broadcast(self, obj: T, src: int = 0) -> T:
        return self._processes.gather(obj)[src if self._processes.are_several else 0]

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        decisions = self._processes.gather(bool(decision))
        return False not in decisions if all else True in decisions

    def reduce(self, tensor: T, *args: Any, **kwargs: Any) -> T:
        return tensor

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        return tensor


def _packages_in_use() -> tuple[str, ...]:
    """Those that the script has imported, or else the first that is installed."""
    if imported := tuple(name for name in compat.PACKAGES if sys.modules.get(name) is not None):
        return imported
    for name in compat.PACKAGES:
        if importlib.util.find_spec(name.partition(".")[0]) is not None:
            return (name,)
    raise ModuleNotFoundError("LightningStrategy needs Lightning; run pip install lightning", name="lightning")


def _for_packages(cls: Any, packages: tuple[str | None, ...]) -> Any:
    """A subclass that is also a Strategy of each package. The Trainer accepts nothing else."""
    plain = vars(cls).get("_plain", cls)
    bases = [importlib.import_module(f"{name}.strategies").Strategy for name in packages]
    return type(plain.__name__, (plain, *bases), {"_plain": plain, "__module__": plain.__module__})
