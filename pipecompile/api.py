"""`compile`, the library's entry point."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from pipecompile.capture.batch import NO_TARGET, Batch, read_batch
from pipecompile.capture.tracer import Subject
from pipecompile.driver import launch
from pipecompile.driver.options import checked_options
from pipecompile.pipeline import Pipeline


def compile(
    model: nn.Module,
    gpus: int,
    *,
    example_inputs: Any = None,
    loss_fn: Callable[[Any, Any], Tensor] | None = None,
    example_target: Any = None,
    microbatches: int | None = None,
    schedule: str = "auto",
    split_at: Iterable[str] | None = None,
    device: str | None = None,
    timeout: float = 600,
) -> Pipeline:
    """Compile a model, as it is, into a pipeline of `gpus` ranks. This starts no process and changes no tensor.

    Args:
        model: Any module. Without `loss_fn`, its loss is its scalar output, or that output's `loss` field or key.
        gpus: The number of ranks.
        example_inputs: One whole batch: a tensor, a tuple of arguments or a mapping of keywords. The cuts are
            balanced for it. Without it they are chosen at the first call.
        loss_fn: `loss_fn(output, target)`, fed by `step(..., target=y)`.
        example_target: The target that goes with `example_inputs`.
        microbatches: How many parts a batch is split into, unless it has fewer rows. By default up to 4 per rank.
        schedule: "gpipe", "1f1b", "zero_bubble", or "auto" for the one that simulates fastest.
        split_at: Names of modules; a stage begins at each. The remaining cuts are chosen.
        device: "cuda" or "cpu". By default CUDA, if it is available.
        timeout: Seconds that a rank may wait for another.
    """
    if not isinstance(model, nn.Module) or isinstance(model, torch.jit.ScriptModule):
        raise TypeError(f"model must be a torch.nn.Module that is not scripted, not a {type(model).__name__}")
    if loss_fn is not None and (not callable(loss_fn) or isinstance(loss_fn, type)):
        raise TypeError(f"loss_fn must be a function or a module, such as nn.MSELoss(), not {loss_fn!r}")
    if example_target is not None and (loss_fn is None or example_inputs is None):
        raise ValueError("example_target needs both loss_fn and example_inputs; add them, or leave it out")
    options = checked_options(model, gpus, microbatches, schedule, split_at, timeout)
    example = None if example_inputs is None else _example_batch(model, example_inputs, example_target)
    kind = launch.device_type(device, options.ranks)
    cluster = launch.open_cluster(options, kind)
    subject = Subject(model, loss_fn, cluster.device)
    return Pipeline(subject, options, cluster, partial(launch.check_devices, options, kind), example)


def _example_batch(model: nn.Module, inputs: Any, target: Any) -> Batch:
    target = NO_TARGET if target is None else target
    if isinstance(inputs, Mapping):
        return read_batch(model, (), dict(inputs), target)
    return read_batch(model, tuple(inputs) if isinstance(inputs, (tuple, list)) else (inputs,), {}, target)
