"""The trainers and settings that a pipeline cannot honour, each with its way out."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

from pipecompile.errors import PipeCompileError

if TYPE_CHECKING:
    from transformers import TrainingArguments

_PLACES_WEIGHTS = "The pipeline places the weights itself. Remove it; for data parallelism pass replicas="
_SPLITS_LAYERS = "The pipeline cuts the model itself. Remove it; split_layers= shards a layer that is too large"
_COMPILES = 'Remove it, and pass backend="inductor" to pipelined()'
_FULL_EVAL = "Remove it. To evaluate in 16 bits, load the model in that dtype or set bf16=True"

TRAINERS = {
    "DistillationTrainer": "its loss reads the output heads' weights instead of calling the models",
    "AsyncGRPOTrainer": "it places the model itself, and sends its weights to vLLM",
    "AsyncDistillationTrainer": "it places the model itself, and sends its weights to vLLM",
}
ARGUMENTS = {
    "deepspeed": _PLACES_WEIGHTS,
    "fsdp": _PLACES_WEIGHTS,
    "parallelism_config": _SPLITS_LAYERS,
    "torch_compile": _COMPILES,
    "use_liger_kernel": f"Its kernels cannot be traced. {_COMPILES}",
    "use_vllm": "vLLM needs the whole model from one GPU. Remove it, so that the ranks generate",
    "use_transformers_continuous_batching": "Remove it, so that the ranks generate",
    "activation_offloading": "Remove it, and pass offload=True to pipelined()",
    "auto_find_batch_size": "Remove it: the plan fits the batch to the memory, by micro-batches and recomputation",
    "bf16_full_eval": _FULL_EVAL,
    "fp16_full_eval": _FULL_EVAL,
    "debug": "Its hooks read every activation. Remove it, or debug with the plain trainer",
}
LAUNCHER_VARIABLES = {
    "ACCELERATE_USE_DEEPSPEED": _PLACES_WEIGHTS,
    "ACCELERATE_USE_FSDP": _PLACES_WEIGHTS,
    "ACCELERATE_USE_MEGATRON_LM": _SPLITS_LAYERS,
    "ACCELERATE_USE_PARALLELISM_CONFIG": _SPLITS_LAYERS,
}


def check_trainer_class(trainer_class: type) -> None:
    for base in trainer_class.__mro__:
        if base.__name__ in TRAINERS and base.__module__.startswith("trl."):
            raise PipeCompileError(
                f"{base.__name__} cannot be pipelined: {TRAINERS[base.__name__]}. Use a subclass of Trainer whose "
                "compute_loss calls the models."
            )


def check_arguments(args: TrainingArguments) -> None:
    if refusals := [f"a pipelined trainer cannot honour {what}. {way_out}." for what, way_out in _refused(args)]:
        raise PipeCompileError("\n".join(refusals))


def _refused(args: TrainingArguments) -> Iterator[tuple[str, str]]:
    yield from ((name, way_out) for name, way_out in ARGUMENTS.items() if getattr(args, name, None))
    for name, way_out in LAUNCHER_VARIABLES.items():
        if os.environ.get(name, "").lower() in ("true", "1"):
            yield f"{name}, which accelerate's configuration sets", way_out
    if args.mixed_precision == "fp8":
        yield "mixed precision in fp8", "Set bf16=True"
    optimizer = getattr(args.optim, "value", args.optim)
    if optimizer.endswith(("lomo", "_layerwise")):
        yield f'optim="{optimizer}"', "It steps during the backward pass. Choose another optimizer"
