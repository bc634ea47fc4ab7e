"""The library's two entry points."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from pipecompile.capture.batch import NO_TARGET, Batch, read_batch
from pipecompile.capture.tracer import ModelAndLoss
from pipecompile.compiler.arguments import (
    planning_options,
    with_call_options,
    with_coupled_losses,
    with_model_options,
    with_split_layers,
)
from pipecompile.compiler.given_plans import check_parameters
from pipecompile.compiler.options import Options
from pipecompile.compiler.precision import Precision
from pipecompile.driver import agreement, launch
from pipecompile.driver.guards import take_over_from_earlier_pipelines
from pipecompile.driver.watching import unwatched
from pipecompile.inplace.companions import check_companion
from pipecompile.inplace.model import InPlaceModel
from pipecompile.ir.costs import Hardware, LayerCost
from pipecompile.ir.plan import Plan
from pipecompile.loading.deferring import defer_initialization
from pipecompile.pipeline import Pipeline
from pipecompile.planner.planning import best_plan
from pipecompile.planner.problem import Problem
from pipecompile.planner.schedules import SCHEDULES

Size = float | str
HardwareLike = Hardware | str | os.PathLike[str]


@unwatched()
def compile(
    model: nn.Module,
    gpus: int,
    *,
    inplace: bool = False,
    companions: Iterable[nn.Module] = (),
    example_inputs: Any = None,
    loss_fn: Callable[[Any, Any], Tensor] | None = None,
    example_target: Any = None,
    microbatches: int | None = None,
    schedule: str = "auto",
    stages_per_gpu: int | None = None,
    split_at: Iterable[str] | None = None,
    split_layers: bool | str | Mapping[str, int] = "auto",
    memory_limit: Size | Sequence[Size] | None = None,
    optimizer_bytes: float = 8,
    costs: Mapping[Any, LayerCost | Callable[..., LayerCost]] | None = None,
    recompute: bool | str = "auto",
    offload: bool | str = "auto",
    autocast: torch.dtype | None = None,
    master_weights: bool = False,
    grad_dtype: torch.dtype | str = "auto",
    replicas: int | str = 1,
    hardware: HardwareLike | Sequence[HardwareLike] | None = None,
    plan: Plan | str | os.PathLike[str] | None = None,
    weights: str | os.PathLike[str] | None = None,
    batch_axes: Mapping[str, int | None] | None = None,
    coupled_losses: str = "exact",
    schedule_tokens: bool = True,
    device: str | None = None,
    backend: str = "eager",
    timeout: float = 600,
) -> Pipeline:
    """Compile a model, as it is, into a pipeline of `gpus` ranks. This starts no process and changes no value.

    Args:
        model: Any module. Without `loss_fn`, its loss is its scalar output, or that output's `loss` field or key.
        gpus: The number of ranks.
        inplace: Whether the model itself trains on the ranks: its calls run there, and its parameters and gradients are
            the ranks' own. Then a training loop needs no other change. `close()` gives the model its values back.
        companions: Other models that are called without gradients, such as a reference model or a teacher. They run in
            place on the same ranks, and the plan counts their weights.
        example_inputs: One whole batch: a tensor, a tuple of arguments or a mapping of keywords. The cuts are
            balanced for it. Without it they are chosen at the first call.
        loss_fn: `loss_fn(output, target)`, fed by `step(..., target=y)`.
        example_target: The target that goes with `example_inputs`.
        microbatches: How many parts a batch is split into, as far as it can be. By default it is chosen.
        schedule: "auto" searches cuts, placement and order. Or name a schedule, such as "gpipe", "1f1b" or "zbv";
            docs/planning.md lists them.
        stages_per_gpu: For "auto" and the schedules that loop. By default it is chosen.
        split_at: Names of modules; a stage begins at each. The remaining cuts are chosen.
        split_layers: Whether an output head, linear layer or embedding that is too large to balance is cut into
            shards for several ranks. "auto" does so where it pays; or give names of modules with numbers of shards.
        memory_limit: Per rank, in bytes or as text such as "40GiB"; one for all or one each. By default the device's.
        optimizer_bytes: The optimizer's state per trainable parameter.
        costs: From a module's name, a module class or an operator to its cost per call and micro-batch, or to a
            function of its tensor arguments' shapes that returns the cost.
        recompute: Whether activations are computed again for the backward pass, instead of being held. "auto" does
            so only as far as the limit needs.
        offload: Likewise, whether they wait in the host's memory; on CPU ranks, in a temporary file.
        autocast: torch.bfloat16, or torch.float16, which also scales the loss. An enclosing autocast is honoured too.
        master_weights: Whether the optimizer steps a float32 copy of each 16-bit weight. Checkpoints hold that copy,
            and `optimizer_bytes` does not include it.
        grad_dtype: What the gradients of 16-bit weights add up in. "auto" is float32, or the weights' dtype where only
            that fits, with a warning. A parameter's own `grad_dtype` wins.
        replicas: Data-parallel copies of the pipeline, each `gpus // replicas` ranks deep. They share out a batch's
            rows. `microbatches` counts for each, and a list in `memory_limit` or `hardware` describes each.
            "auto" takes the count with the shortest iteration, down to pipelines of one rank.
        hardware: A Hardware, a preset's name, or the path of a JSON or TOML file; one for all or one for each. With it
            nothing is timed.
        plan: A Plan or the path of a saved one, to run instead of searching.
        weights: A safetensors file, a folder or a hub name, from which each rank reads its own tensors. Without it
            the ranks initialize the tensors that are on the meta device.
        batch_axes: From an input's name to the axis that holds its rows, or to None. By default they are inferred.
        coupled_losses: For the terms of a loss that mix the rows of a batch, such as a balance loss. "exact" gives the
            whole batch's. "per_microbatch" computes those terms, and only those, within each micro-batch.
        schedule_tokens: Whether positions that cannot reach the loss are left out, and packed or long rows are cut
            into micro-batches. With False every position is computed, and micro-batches are whole rows.
        device: "cuda" or "cpu". By default CUDA, if it is available.
        backend: "inductor" also compiles each stage's graphs.
        timeout: Seconds that a rank may wait for another.
    """
    if not isinstance(model, nn.Module) or isinstance(model, torch.jit.ScriptModule):
        raise TypeError(f"model must be a torch.nn.Module that is not scripted, not a {type(model).__name__}")
    if loss_fn is not None and (not callable(loss_fn) or isinstance(loss_fn, type)):
        raise TypeError(f"loss_fn must be a function or a module, such as nn.MSELoss(), not {loss_fn!r}")
    if example_target is not None and (loss_fn is None or example_inputs is None):
        raise ValueError("example_target needs both loss_fn and example_inputs; add them, or leave it out")
    for name, flag in (("inplace", inplace), ("schedule_tokens", schedule_tokens)):
        if not isinstance(flag, bool):
            raise TypeError(f"{name} must be True or False, not {flag!r}")
    options = planning_options(
        gpus, microbatches, schedule, stages_per_gpu, memory_limit, hardware, recompute, offload, replicas
    )
    options = with_model_options(options, model, split_at, costs, optimizer_bytes, plan, timeout)
    options = with_call_options(options, model, autocast, batch_axes, backend)
    options = with_coupled_losses(options, coupled_losses)
    options = with_split_layers(options, model, split_layers)
    options = replace(
        options, precision=Precision.of(master_weights, grad_dtype), inplace=inplace, schedule_tokens=schedule_tokens
    )
    if isinstance(companions, nn.Module):
        raise TypeError("companions takes a list of models, as in companions=[reference]")
    for companion in companions:
        options.companions.append(check_companion(companion, [model, *options.companions]))
    if options.plan is not None:
        check_parameters(options.plan, model)
    example = None if example_inputs is None else _example_batch(model, example_inputs, example_target, options)
    kind = launch.device_type(device, options.gpus)
    for earlier in InPlaceModel.of(model):  # as when a notebook's cell runs again
        earlier.end()
    cluster = launch.open_cluster(options, kind)
    cluster.agree(lambda: agreement.of_model(model, loss_fn, weights))
    options = replace(options, nodes=tuple(cluster.gather(launch.node())))
    model_and_loss = ModelAndLoss(model, loss_fn, cluster.device, imitates_gpu=options.imitates_gpu(cluster.device))
    deferred_tensors = defer_initialization(model, weights, cluster)
    take_over_from_earlier_pipelines(model, () if weights is None else deferred_tensors)
    return Pipeline(
        model_and_loss, options, cluster, partial(launch.check_devices, options, kind), example, deferred_tensors
    )


def plan_layers(
    layers: Iterable[LayerCost],
    gpus: int,
    microbatches: int,
    *,
    schedule: str = "auto",
    stages_per_gpu: int | None = None,
    memory_limit: Size | Sequence[Size] | None = None,
    recompute: bool | str = False,
    offload: bool | str | None = None,
    hardware: HardwareLike | Sequence[HardwareLike] | None = None,
) -> Plan:
    """Plan from a table of costs, with no model and no tracing. Times may be in any one unit.

    Only what is given costs anything. The options are those of `compile`, but by default nothing is recomputed, and
    only the schedules that are made for it, such as "po_full", offload.
    """
    table = tuple(layers)
    if not table:
        raise ValueError("layers is empty; pass one LayerCost for each layer")
    if wrong := [layer for layer in table if not isinstance(layer, LayerCost)]:
        raise TypeError(f"layers must hold LayerCosts, not {wrong[0]!r}")
    if offload is None:
        offload = isinstance(schedule, str) and schedule in SCHEDULES and SCHEDULES[schedule].offloads > 0
    options = planning_options(gpus, microbatches, schedule, stages_per_gpu, memory_limit, hardware, recompute, offload)
    if options.microbatches is None:
        raise TypeError("microbatches must be a whole number, not None")
    problem = Problem(table, options.limited(options.hardware or (Hardware(),) * options.ranks), options.microbatches)
    return best_plan([problem], options.constraints)


def _example_batch(model: nn.Module, inputs: Any, target: Any, options: Options) -> Batch:
    target = NO_TARGET if target is None else target
    if isinstance(inputs, Mapping):
        return read_batch(model, (), dict(inputs), target, options.batch_axes)
    args = tuple(inputs) if isinstance(inputs, (tuple, list)) else (inputs,)
    return read_batch(model, args, {}, target, options.batch_axes)
