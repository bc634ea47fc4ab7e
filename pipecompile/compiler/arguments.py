"""Check the arguments of `compile` and `plan_layers`, and make `Options` of them."""

from __future__ import annotations

import difflib
import inspect
import math
import numbers
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, cast, get_args

import torch
from torch import nn

from pipecompile.compiler.hardware_files import named_hardware
from pipecompile.compiler.options import Options
from pipecompile.errors import PlanError
from pipecompile.ir.costs import Hardware, LayerCost
from pipecompile.ir.graph import CoupledLosses
from pipecompile.ir.plan import MAX_LAYERS, MAX_MICROBATCHES, MAX_RANKS, Plan
from pipecompile.ir.shards import MAX_SHARDS
from pipecompile.planner.limits import check_limits
from pipecompile.planner.replay import for_replicas
from pipecompile.planner.schedules import SCHEDULES
from pipecompile.planner.storage import checked
from pipecompile.utils.quantities import format_bytes, parse_bytes

MAX_TIMEOUT = 7 * 24 * 3600


def planning_options(
    gpus: Any,
    microbatches: Any,
    schedule: Any,
    stages_per_gpu: Any,
    memory_limit: Any,
    hardware: Any,
    recompute: Any,
    offload: Any,
    replicas: Any = 1,
) -> Options:
    is_auto = isinstance(replicas, str)
    if is_auto and replicas != "auto":
        raise ValueError(f'replicas must be a whole number or "auto", not {replicas!r}')
    if is_auto and any(isinstance(value, (list, tuple)) for value in (hardware, memory_limit)):
        raise ValueError(
            'a list in hardware or memory_limit describes the ranks of one pipeline, whose depth replicas="auto" '
            "leaves open; give one value for all ranks, or a number of replicas"
        )
    replicas = 1 if is_auto else _count("replicas", replicas, MAX_RANKS)
    ranks, left = divmod(_count("gpus", gpus, MAX_RANKS), replicas)
    if left:
        raise ValueError(f"gpus={gpus} cannot be divided among replicas={replicas}; use a multiple of {replicas}")
    if microbatches is not None:
        microbatches = _count("microbatches", microbatches, MAX_MICROBATCHES)
    if not isinstance(schedule, str) or schedule not in ("auto", *SCHEDULES):
        raise ValueError(f"schedule={schedule!r} is not one of {', '.join(map(repr, ('auto', *SCHEDULES)))}")
    if stages_per_gpu is not None:
        stages_per_gpu = _count("stages_per_gpu", stages_per_gpu, MAX_LAYERS)
        if schedule != "auto" and SCHEDULES[schedule].chunks not in (None, stages_per_gpu):
            raise ValueError(
                f"schedule={schedule!r} has stages_per_gpu={SCHEDULES[schedule].chunks}, not {stages_per_gpu}; leave "
                "it out, or use 'interleaved' or 'auto'"
            )
    if memory_limit is not None:
        memory_limit = tuple(
            parse_bytes(limit, "memory_limit") for limit in _per_rank("memory_limit", memory_limit, ranks)
        )
    if hardware is not None:
        hardware = hardware if isinstance(hardware, (list, tuple)) else _hardware(hardware)  # a file is read once
        hardware = tuple(map(_hardware, _per_rank("hardware", hardware, ranks)))
    for name, value in (("recompute", recompute), ("offload", offload)):
        if not isinstance(value, (bool, str)) or value not in (True, False, "auto"):
            raise ValueError(f"{name} must be True, False or 'auto', not {value!r}")
    options = Options(ranks, microbatches, schedule, stages_per_gpu, memory_limit, hardware, recompute, offload)
    chooses = is_auto and ranks > 1
    return replace(options, replicas=replicas, chooses_replicas=chooses, keeps_mixed_rows=chooses and microbatches == 1)


def with_model_options(
    options: Options, model: nn.Module, split_at: Any, costs: Any, optimizer_bytes: Any, plan: Any, timeout: Any
) -> Options:
    options = replace(
        options,
        split_at=_split_at(model, split_at),
        costs=_costs(model, costs),
        optimizer_bytes=_number("optimizer_bytes", optimizer_bytes, 0, 1024),
        timeout=_number("timeout", timeout, 0.001, MAX_TIMEOUT),
    )
    return options if plan is None else _following(options, plan)


def with_split_layers(options: Options, model: nn.Module, wish: Any) -> Options:
    if isinstance(wish, Mapping):
        wish = _shard_counts(model, wish)
    elif not isinstance(wish, (bool, str)) or wish not in (True, False, "auto"):
        raise (ValueError if isinstance(wish, str) else TypeError)(
            f"split_layers must be True, False, 'auto' or a dictionary such as {{'lm_head': 4}}, not {wish!r}"
        )
    if options.plan is not None and wish != "auto" and not _has_shards(options.plan, wish):
        raise PlanError("split_layers= does not agree with plan=, which has settled that. Leave one of them out.")
    return replace(options, split_layers=wish)


def _has_shards(plan: Plan, wish: bool | Mapping[str, int]) -> bool:
    """Whether a plan's shards are those that `split_layers` asks for."""
    planned = {name: len(bounds) - 1 for name, bounds in plan.binding.splits} if plan.binding else {}
    if isinstance(wish, Mapping) and wish:
        return all(planned.get(name, 1) == count for name, count in wish.items())
    return bool(wish) == bool(planned)


def with_call_options(options: Options, model: nn.Module, autocast: Any, batch_axes: Any, backend: Any) -> Options:
    if not isinstance(backend, str) or backend not in ("eager", "inductor"):
        raise ValueError(f'backend must be "eager" or "inductor", not {backend!r}')
    if autocast is not None and autocast is not torch.bfloat16 and autocast is not torch.float16:
        raise ValueError(f"autocast must be torch.bfloat16, torch.float16 or None, not {autocast!r}")
    if not isinstance(batch_axes, Mapping | None):
        raise TypeError(f"batch_axes must be a dictionary from an input's name to an axis or None, not {batch_axes!r}")
    known = inspect.signature(model.forward).parameters
    takes_any = any(parameter.kind is inspect.Parameter.VAR_KEYWORD for parameter in known.values())
    for name, axis in (batch_axes or {}).items():
        if not isinstance(name, str) or isinstance(axis, bool) or not isinstance(axis, int | None):
            raise TypeError(f"batch_axes maps an input's name to an axis or None, not {name!r} to {axis!r}")
        if not takes_any and name.partition(".")[0] not in (*known, "target"):
            raise ValueError(f"batch_axes names {name!r}, but the model's forward takes {', '.join(known)}")
    return replace(options, autocast=autocast, batch_axes=dict(batch_axes or {}), backend=backend)


def with_coupled_losses(options: Options, wish: Any) -> Options:
    if not isinstance(wish, str) or wish not in get_args(CoupledLosses):
        raise ValueError(f'coupled_losses must be "exact" or "per_microbatch", not {wish!r}')
    return replace(options, coupled_losses=cast(CoupledLosses, wish))


def _following(options: Options, plan: Any) -> Options:
    """A plan settles all that the search would have, so options that say otherwise are refused."""
    if not isinstance(plan, (Plan, str, os.PathLike)):
        raise TypeError(f"plan must be a Plan or the path of a saved one, not {plan!r}")
    plan = checked(plan) if isinstance(plan, Plan) else Plan.load(plan)
    if options.chooses_replicas and options.gpus % plan.ranks == 0:
        options = options.with_replicas(options.gpus // plan.ranks)
    if plan.ranks != options.ranks:
        where = f" in each of {options.replicas} replicas" if options.replicas > 1 else ""
        way_out = "Use that many" if options.gpus % plan.ranks else f"Pass replicas={options.gpus // plan.ranks}"
        raise PlanError(f"the plan is for {plan.ranks} ranks{where}, not gpus={options.gpus}. {way_out}, or plan anew.")
    conflicts = {
        "microbatches": options.microbatches not in (None, plan.microbatches),
        "schedule": options.schedule not in ("auto", plan.schedule),
        "stages_per_gpu": options.stages_per_rank not in (None, len(plan.stages) / plan.ranks),
        "split_at": bool(options.split_at),
        "costs": bool(options.costs),
        "recompute": options.recompute not in ("auto", bool(plan.recomputed)),
        "offload": options.offload not in ("auto", bool(plan.host_steps)),
    }
    for name, is_conflict in conflicts.items():
        if is_conflict:
            raise PlanError(f"{name}= does not agree with plan=, which has settled that. Leave one of them out.")
    hardware = options.limited(options.hardware or plan.hardware)
    if options.memory_limit is not None and not any(device.reserved(peers=1) for device in hardware):
        plan = _without_reserve(plan)
    for rank, (peak, device) in enumerate(zip(plan.peak_memory, hardware, strict=True)):
        if peak > device.memory * (1 + 1e-12):
            raise PlanError(
                f"the plan needs {format_bytes(peak)} on rank {rank}, which has {format_bytes(device.memory)}. Raise "
                "memory_limit, or compile without plan=."
            )
    pairs = zip(plan.hardware, hardware, strict=True)
    limited = tuple(replace(old, memory=new.memory, host_memory=new.host_memory) for old, new in pairs)
    plan = replace(plan, hardware=limited)
    check_limits(plan)
    plan = for_replicas(plan, options.replicas)
    return replace(options, plan=plan, microbatches=plan.microbatches)


def _without_reserve(plan: Plan) -> Plan:
    """For a limit that applies to the tensors alone."""
    hardware = tuple(replace(device, context_memory=0, connection_memory=0) for device in plan.hardware)
    return checked(replace(plan, hardware=hardware))


def _count(name: str, value: Any, limit: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    return int(_number(name, value, 1, limit))


def _number(name: str, value: Any, least: float, most: float) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if math.isnan(value) or not least <= float(value) <= most:
        raise ValueError(f"{name} must be from {least} to {most}, not {value}")
    return float(value)


def _per_rank(name: str, value: Any, ranks: int) -> Sequence[Any]:
    if not isinstance(value, (list, tuple)):
        return [value] * ranks
    if len(value) != ranks:
        raise ValueError(
            f"{name} has {len(value)} entries for {ranks} ranks in a pipeline; give one for all, or one for each"
        )
    return value


def _hardware(value: Any) -> Hardware:
    if not isinstance(value, (Hardware, str, os.PathLike)):
        raise TypeError(
            f"hardware must be a Hardware, a preset's name, a file's path, or a list with one per rank, not {value!r}"
        )
    return value if isinstance(value, Hardware) else named_hardware(value)


def _split_at(model: nn.Module, split_at: Any) -> tuple[str, ...]:
    if split_at is None:
        return ()
    names = tuple(split_at) if isinstance(split_at, Iterable) and not isinstance(split_at, str) else (split_at,)
    for name in names:
        if not isinstance(name, str):
            raise TypeError(f"split_at takes names from model.named_modules(), not a {type(name).__name__}")
        if names.count(name) > 1:
            raise ValueError(f"split_at names {name!r} twice; list each module once")
    _check_names("split_at", names, model)
    return names


def _shard_counts(model: nn.Module, wishes: Mapping[Any, Any]) -> dict[str, int]:
    """A module stands for its largest parameter, and a tied parameter goes by its first name."""
    first_names = {id(parameter): name for name, parameter in model.named_parameters()}
    parameters = dict(model.named_parameters(remove_duplicate=False))
    counts: dict[str, int] = {}
    for key, wish in wishes.items():
        if not isinstance(key, str):
            raise TypeError(f"split_layers takes the names of modules or parameters, not a {type(key).__name__}")
        if key not in parameters:
            _check_names("split_layers", [key], model)
        own = [parameters[key]] if key in parameters else list(model.get_submodule(key).parameters(recurse=False))
        matrix = max((weight for weight in own if weight.dim() > 1), key=torch.numel, default=None)
        if matrix is None:
            raise ValueError(f"split_layers names {key!r}, which has no matrix of its own; name a Linear or Embedding")
        count = _count(f"split_layers[{key!r}]", wish, min(len(matrix), MAX_SHARDS))
        if counts.setdefault(first_names[id(matrix)], count) != count:
            raise ValueError(f"split_layers gives {first_names[id(matrix)]} two numbers of shards; leave {key!r} out")
    return counts


def _costs(model: nn.Module, costs: Any) -> dict[Any, Any]:
    if not isinstance(costs, Mapping | None):
        raise TypeError(f"costs must be a dictionary of LayerCosts by module name, class or operator, not {costs!r}")
    operators = (type(torch.ops.aten.mm), type(torch.ops.aten.mm.default))
    for key, cost in (costs or {}).items():
        if not isinstance(key, (str, *operators)) and not (isinstance(key, type) and issubclass(key, nn.Module)):
            raise TypeError(
                f"a key of costs is a module's name or class, or an operator such as torch.ops.aten.mm, not {key!r}"
            )
        if isinstance(key, type) and not any(isinstance(module, key) for module in model.modules()):
            raise ValueError(f"costs names the class {key.__name__}, and the model has no such module; leave it out")
        if not isinstance(cost, LayerCost) and not callable(cost):
            raise TypeError(f"costs[{key!r}] must be a LayerCost or a function that returns one, not {cost!r}")
    _check_names("costs", [key for key in costs or () if isinstance(key, str)], model)
    return dict(costs or {})


def _check_names(option: str, names: Iterable[str], model: nn.Module) -> None:
    known = [name for name, _ in model.named_modules(remove_duplicate=False) if name]
    for name in names:
        if name not in known:
            close = [path for path in known if path.endswith(f".{name}")] or difflib.get_close_matches(name, known)
            hint = f"did you mean {close[0]!r}?" if close else "take the names from model.named_modules()"
            raise ValueError(f"{option} names {name!r}, which is not a submodule of the model; {hint}")
