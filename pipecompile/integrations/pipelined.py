"""The one line for transformers' Trainer and its subclasses. Importing this imports none of them."""

from __future__ import annotations

import inspect
from typing import Any, TypeVar, cast

from pipecompile.api import compile

T = TypeVar("T", bound=type)
_TRAINERS_OWN = {
    "inplace": "the model always trains in place",
    "autocast": "set bf16=True or fp16=True in the training arguments",
    "loss_fn": "pass compute_loss_func to the trainer, or override compute_loss",
    "example_target": "pass the labels in example_inputs",
}


def pipelined(trainer_class: T, gpus: int, **options: Any) -> T:
    """Return a subclass of a `transformers.Trainer` whose model trains in place on `gpus` ranks.

    Its logs and checkpoints are those of the plain trainer on one device. `options` are those of `compile`, and
    `trainer.pipeline` is the `Pipeline`.
    """
    from transformers import Trainer

    from pipecompile.integrations.refusals import check_trainer_class
    from pipecompile.integrations.trainer import PipelinedTrainer

    if not isinstance(trainer_class, type) or not issubclass(trainer_class, Trainer):
        raise TypeError(f"pass transformers.Trainer or a subclass of it, not {trainer_class!r}")
    check_trainer_class(trainer_class)
    for name in options:
        if name in _TRAINERS_OWN:
            raise TypeError(f"pipelined() takes no {name}=; {_TRAINERS_OWN[name]}")
        if name == "model" or name not in inspect.signature(compile).parameters:
            raise TypeError(f"pipelined() takes the options of compile(), and {name}= is none of them")

    bases = (trainer_class,) if issubclass(trainer_class, PipelinedTrainer) else (PipelinedTrainer, trainer_class)
    members = {"compile_options": {"gpus": gpus, **options}, "__doc__": trainer_class.__doc__, "__module__": __name__}
    return cast(T, type(trainer_class.__name__, bases, members))
