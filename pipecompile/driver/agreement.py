"""What the processes of a torchrun job must have in common, by topic. A difference is reported under its topic."""

from __future__ import annotations

import hashlib
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import fields
from typing import Any

from torch import Tensor, nn

from pipecompile.capture.batch import Batch
from pipecompile.compiler.executable import Executable
from pipecompile.compiler.options import Options
from pipecompile.ir.plan import Plan
from pipecompile.runtime.optimizer import OptimizerSpec, settings_of
from pipecompile.runtime.reduction import GroupTransfer
from pipecompile.runtime.transport import as_bytes

COMPILING = "compiling anew, as after a change to the model or to what it reads"
_OPTION_NAMES = {"stages_per_rank": "stages_per_gpu"}


def of_options(options: Options, kind: str) -> dict[str, object]:
    given = {_OPTION_NAMES.get(field.name, field.name): getattr(options, field.name) for field in fields(options)}
    given = {"gpus": options.gpus, "replicas": options.replicas, "device": kind} | given
    return {"call": "compile"} | {f"option {name}": _text(value) for name, value in given.items()}


def of_model(model: nn.Module, loss_fn: object, weights: object) -> dict[str, object]:
    """Values may differ, for rank 0's win. So may the path of `weights`, since each rank reads its own."""
    facts: dict[str, object] = {"option loss_fn": _text(loss_fn), "use of the option weights": weights is not None}
    for name, module in model.named_modules():
        facts[f"module {name}" if name else "model"] = type(module).__name__
    for kind, named in (("parameter", model.named_parameters), ("buffer", model.named_buffers)):
        first: dict[int, str] = {}
        for name, tensor in named(remove_duplicate=False):
            twin = first.setdefault(id(tensor), name)
            facts[f"{kind} {name}"] = _tensor_type(tensor) if twin == name else f"tied to {twin}"
    return facts


def of_batch(batch: Batch) -> dict[str, object]:
    """One rank reads the tokens and another the labels, so batches that differ would go unnoticed."""
    facts: dict[str, object] = {f"shape of {name}": list(tensor.shape) for name, tensor in batch.tensors.items()}
    for name, tensor in batch.tensors.items():
        facts[f"dtype of {name}"] = tensor.dtype
        facts[f"checksum of {name}"] = zlib.crc32(as_bytes(tensor.cpu().contiguous()).numpy().data)
    return facts


def of_optimizer(
    spec: OptimizerSpec, groups: Iterable[Mapping[str, Any]], names: Iterable[list[str]]
) -> dict[str, object]:
    """For every step, since a scheduler may run on some ranks only."""
    facts: dict[str, object] = {"optimizer": spec.kind.__name__}
    for index, (group, members) in enumerate(zip(groups, names, strict=True)):
        facts |= {f"optimizer's {key} in group {index}": _text(value) for key, value in settings_of(group).items()}
        facts[f"optimizer's parameters in group {index}"] = f"{len(members)} (checksum {_digest(sorted(members))})"
    return facts


def of_code(executable: Executable) -> dict[str, object]:
    """Line by line, under the place in the model that each comes from."""
    facts: dict[str, object] = {"call": COMPILING}
    for stage, code in enumerate(executable.staged.code.listings):
        place = "the model"
        for number, line in enumerate(code.splitlines(), 1):
            if line.startswith("    # ") and not line.startswith("    #  "):
                place = line.removeprefix("    # ")
            facts[f"code for {place}, in line {number} of stage {stage}"] = " ".join(line.split())
    return facts | {"compiled programs": _digest([program.code for program in executable.programs])}


def of_reduction(transfers: Mapping[int, GroupTransfer]) -> dict[str, object]:
    """Collectives that some process does not post would leave the others waiting."""
    return {"reduction of gradients (see no_sync)": f"buckets {_digest(transfers)}" if transfers else "none"}


def _tensor_type(tensor: Tensor) -> str:
    shape = "lazy" if nn.parameter.is_lazy(tensor) else list(tensor.shape)
    place = " on the meta device" if tensor.is_meta else ""
    return f"{tensor.dtype}{shape} with requires_grad={tensor.requires_grad}{place}"


def _text(value: Any) -> str:
    """Like `repr`, without what differs between processes anyway: addresses, devices and the order of keys."""
    if value is None or isinstance(value, (bool, int, float, str)):
        return repr(value)
    if isinstance(value, Tensor):
        return repr(value.tolist()) if value.numel() == 1 and not value.is_meta else _tensor_type(value)
    if isinstance(value, Plan):
        return f"{value.schedule} (checksum {_digest((value.stages, value.placement, value.timeline))})"
    if isinstance(value, Mapping):
        entries = sorted(f"{_text(key)}: {_text(item)}" for key, item in value.items())
        return "{" + ", ".join(entries) + "}"
    if isinstance(value, (list, tuple)):
        return "[" + ", ".join(map(_text, value)) + "]"
    if isinstance(value, (set, frozenset)):
        return "[" + ", ".join(sorted(map(_text, value))) + "]"
    if callable(value) or " at 0x" in repr(value) or type(value).__name__ == "device":
        return getattr(value, "__qualname__", type(value).__name__)
    return repr(value)


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:8]
