"""What `pipelined` puts in front of a trainer's class.

The model is in place, so the trainer's own loop, loss, optimizer and files work as they are. The trainer is only told
that it is one process on the CPU, where the batches and the outputs are. Under torchrun every process is that one.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from torch import nn
from transformers import TrainingArguments

from pipecompile.compat import accelerate as compat
from pipecompile.errors import PipeCompileError
from pipecompile.integrations.accelerator import PipelineAccelerator, is_pretrained
from pipecompile.integrations.refusals import check_arguments
from pipecompile.pipeline import Pipeline
from pipecompile.utils.environment import launched_ranks

if TYPE_CHECKING:
    _AnyTrainer = Any
else:
    _AnyTrainer = object


class PipelinedTrainer(_AnyTrainer):  # type: ignore[misc]
    compile_options: ClassVar[Mapping[str, Any]]
    accelerator: PipelineAccelerator
    args: TrainingArguments

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        for argument in (*args, *kwargs.values()):  # before a model is loaded
            if isinstance(argument, TrainingArguments):
                check_arguments(argument)
        with compat.loading_on_the_host():
            super().__init__(*args, **kwargs)
        self._find_companions()

    @property
    def pipeline(self) -> Pipeline:
        return self.accelerator.pipeline or self.accelerator.open_pipeline()

    def create_accelerator_and_postprocess(self) -> None:
        """Trainer's constructor calls this first. A subclass's may call the model before it returns."""
        check_arguments(self.args)
        compat.as_one_process_on_the_host(self.args, is_launched=launched_ranks() is not None)
        super().create_accelerator_and_postprocess()
        PipelineAccelerator.take_over(self, self.compile_options)

    # Models

    def _move_model_to_device(self, model: nn.Module, device: object) -> None:
        """The ranks take what they need."""

    def _validate_args(self) -> None:
        super()._validate_args()
        self.accelerator.open_pipeline()

    def call_model_init(self, trial: Any = None) -> nn.Module:
        self.accelerator.close_pipeline()
        with compat.loading_on_the_host():
            return super().call_model_init(trial)

    def train(self, *args: Any, **kwargs: Any) -> Any:
        """The plan recomputes what does not fit, so the model's own checkpointing would only cost time.

        TRL would also switch it off and on at every step, and each time add a hook that needs a new trace.
        """
        check_arguments(self.args)
        if self.model_init is None:
            self._find_companions()
        with compat.without_checkpointing(self.args):
            return super().train(*args, **kwargs)

    def _inner_training_loop(self, *args: Any, **kwargs: Any) -> Any:
        """By now `model_init` has made the model, and a trial of a search has made a new accelerator."""
        self._find_companions()
        return super()._inner_training_loop(*args, **kwargs)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        self._find_companions()
        return super().evaluation_loop(*args, **kwargs)

    def _find_companions(self) -> None:
        """A subclass may keep a teacher in an attribute, and never show it to accelerate."""
        self.accelerator.open_pipeline()
        for name, value in list(vars(self).items()):
            members = value.values() if isinstance(value, dict) else value if isinstance(value, list) else [value]
            if name not in ("model_wrapped", "train_dataset", "eval_dataset"):
                for model in filter(is_pretrained, members):
                    self.accelerator.add_companion(model)

    # Under torchrun

    def hyperparameter_search(self, *args: Any, **kwargs: Any) -> Any:
        if (launched_ranks() or 1) > 1:
            raise PipeCompileError(
                "a pipelined trainer cannot honour hyperparameter_search under torchrun, since only the first process "
                "would learn each trial's settings. Start the script with plain python."
            )
        return super().hyperparameter_search(*args, **kwargs)

    def get_resumed_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        return compat.load_as_first_process(super().get_resumed_dataloader(*args, **kwargs))

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        """The other processes wait for the files, and learn from the first which checkpoint is the best."""
        super()._save_checkpoint(*args, **kwargs)
        self.state.best_model_checkpoint = self.pipeline.gather(self.state.best_model_checkpoint)[0]

    def _save_rng_state(self, output_dir: str) -> None:
        if self.args.should_save:
            super()._save_rng_state(output_dir)

    def _precompute_ref_logps(self, *args: Any, **kwargs: Any) -> Any:
        """TRL's main process writes them to a file, which for a dataset in memory the others would not find."""
        self.accelerator.all_are_main = True
        try:
            return super()._precompute_ref_logps(*args, **kwargs)
        finally:
            self.accelerator.all_are_main = False
