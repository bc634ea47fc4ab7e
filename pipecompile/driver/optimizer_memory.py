"""Check that the real optimizer's state fits where the plan assumed `optimizer_bytes`."""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from pipecompile.compiler.executable import Executable
from pipecompile.compiler.ownership import owning_replicas
from pipecompile.compiler.precision import Precision
from pipecompile.errors import PlanError
from pipecompile.ir.ctx import HOLDING, Op
from pipecompile.ir.shards import shards_of
from pipecompile.runtime.optimizer import OptimizerSpec, settings_of
from pipecompile.utils.quantities import format_bytes


def check_state_fits(
    optimizer: Optimizer,
    spec: OptimizerSpec,
    tensors: Mapping[str, Tensor],
    executable: Executable,
    precision: Precision,
) -> None:
    plan, binding = executable.plan, executable.staged.strategy.binding
    sizes, splits = _state_bytes(optimizer, spec, precision), dict(binding.splits)
    trainers = executable.ranks_using(Op.GRAD, Op.ACCUMULATE)
    replicas = executable.replicas
    owners = owning_replicas(tensors.items(), splits, executable.ranks_using(*HOLDING), replicas.count)
    planned, actual = np.zeros((2, replicas.depth, replicas.count))
    state = elements = 0
    gathered: dict[int, str] = {}
    for name, tensor in tensors.items():
        shards = [shard for shard in shards_of(name, splits) if shard.key in trainers]
        size = sizes.get(id(tensor))
        if not shards or not tensor.numel() or size is None:
            continue
        if not spec.is_elementwise:  # it takes all gradients at once, where the plan has counted a chunk of them
            size += tensor.numel() * precision.training_bytes(tensor, binding.optimizer_bytes).widened_gradient
        gatherer = trainers[shards[0].key][0], owners[shards[0].key]
        for shard in shards:
            owner, count = (trainers[shard.key][0], owners[shard.key]), shard.elements(tensor)
            planned[owner] += binding.optimizer_bytes * count
            actual[owner if spec.is_elementwise else gatherer] += size * count / tensor.numel()
        if name in splits and not spec.is_elementwise:
            actual[gatherer] += 2 * tensor.numel() * precision.optimizer_dtype(tensor).itemsize
            gathered[gatherer[0]] = name
        state, elements = state + size, elements + tensor.numel()
    needs = np.add(plan.peak_memory, actual.max(axis=1) - planned.max(axis=1)).tolist()
    for rank, (need, hardware) in enumerate(zip(needs, plan.hardware, strict=True)):
        if need > max(hardware.memory, plan.peak_memory[rank]) * (1 + 1e-12):
            excess = f"take rank {rank} to {format_bytes(need)}, over its limit of {format_bytes(hardware.memory)}"
            kind = spec.kind.__name__
            if rank in gathered:
                raise PlanError(
                    f"{kind} needs {gathered[rank]} whole, which is held in shards, and that would {excess}. Give that "
                    "weight to an elementwise optimizer of torch.optim, such as AdamW, or compile with "
                    "split_layers=False."
                )
            raise PlanError(
                f"the state of {kind} would {excess}. Compile with optimizer_bytes={math.ceil(state / elements)}."
            )


def _state_bytes(optimizer: Optimizer, spec: OptimizerSpec, precision: Precision) -> dict[int, int]:
    """By each parameter's id. One step on the meta device shows the state without allocating it."""
    sizes = {}
    for group in optimizer.param_groups:
        known: dict[tuple[torch.Size, torch.dtype], int | None] = {}
        for parameter in group["params"]:
            key = parameter.shape, precision.optimizer_dtype(parameter)
            if key not in known:
                known[key] = _probe_state_bytes(spec, settings_of(group), *key)
            if (size := known[key]) is not None:
                sizes[id(parameter)] = size
    return sizes


def _probe_state_bytes(
    spec: OptimizerSpec, settings: Mapping[str, object], shape: torch.Size, dtype: torch.dtype
) -> int | None:
    if not (dtype.is_floating_point or dtype.is_complex):  # as for a quantized weight, which is never trained
        return None
    parameter = nn.Parameter(torch.empty(shape, dtype=dtype, device="meta"))
    parameter.grad = torch.empty_like(parameter)
    probe = copy.deepcopy(spec).build()
    plain = {flag: False for flag in ("fused", "foreach", "capturable") if flag in settings}
    probe.param_groups.append({**copy.deepcopy(settings), **plain, "params": [parameter]})
    try:
        probe.step()
    except Exception:  # it reads values, usually after it has made its state
        if not probe.state:
            return None
    return sum(value.nbytes for value in probe.state[parameter].values() if isinstance(value, Tensor) and value.ndim)
