"""Plans as JSON. A file holds the decisions and the costs; loading simulates them again, so it may be edited."""

from __future__ import annotations

import dataclasses
import json
import os
import re
import reprlib
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from msgspec import UNSET
from msgspec.structs import asdict

from pipecompile.errors import PlanError
from pipecompile.ir.costs import Hardware, LayerCost, Tie
from pipecompile.ir.plan import HOST_ACTIONS, KEEP, RECOMPUTE_ALL, RECOMPUTE_CHEAP, Binding, Cut, Plan, Task
from pipecompile.ir.shards import shards_of
from pipecompile.planner.file_schema import ModelEntry, PlanFile, SplitRows, SymbolSize, Version
from pipecompile.planner.limits import check_limits
from pipecompile.planner.problem import SPLIT, Partition, Problem
from pipecompile.planner.replay import replay
from pipecompile.planner.schedules import SCHEDULES
from pipecompile.utils.data_files import read_json
from pipecompile.utils.schemas import validated

FORMAT, VERSION = "pipecompile plan", 3
MAX_FILE_BYTES = 2**28

_WORD = re.compile(r"\S{1,30}")
_TASK = re.compile(rf"(F|BW|B|W|{'|'.join(HOST_ACTIONS)})([0-9]{{1,9}})\.([0-9]{{1,9}})")
_RECOMPUTED = {"all": RECOMPUTE_ALL, "cheap": RECOMPUTE_CHEAP}


def save_plan(plan: Plan, path: str | os.PathLike[str]) -> None:
    """Write a plan. An older file is replaced whole or not at all."""
    path = Path(path)
    lines = [f' "{key}": {_dump(value)}' for key, value in _encode(plan).items()]
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, "draft")
        draft.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")
        draft.replace(path)


def load_plan(path: str | os.PathLike[str]) -> Plan:
    try:
        return _decode(read_json(Path(path), MAX_FILE_BYTES, marker=FORMAT))
    except OSError as error:
        raise PlanError(f"cannot read the plan {path}: {error.strerror}. Give the path that Plan.save wrote.") from None
    except (PlanError, ValueError) as error:
        fault = str(error) if str(error).endswith("?") else f"{error}."
        raise PlanError(f"the plan {path} cannot be used: {fault} Correct the file, or save a new plan.") from None


def checked(plan: Plan) -> Plan:
    """Check a Plan object as if it came from a file, since it may have been edited too."""
    try:
        return _decode(json.loads(json.dumps(_encode(plan))))
    except (PlanError, AttributeError, IndexError, TypeError, ValueError) as error:
        raise PlanError(f"the plan cannot be used: {error}. Make a new one.") from None


def _encode(plan: Plan) -> dict[str, Any]:
    stages = zip(plan.stages, plan.placement, strict=True)
    document: dict[str, Any] = {
        "format": FORMAT,
        "version": VERSION,
        "schedule": plan.schedule,
        "microbatches": plan.microbatches,
        "replicas": plan.replicas,
        "stages": [{"start": stage.start, "stop": stage.stop, "rank": rank} for stage, rank in stages],
        "orders": [" ".join(map(str, order)) for order in plan.orders()],
    }
    if plan.recomputed:
        document["recomputed"] = {}
        for key, wanted in _RECOMPUTED.items():
            document["recomputed"][key] = [layer for layer, level in enumerate(plan.recomputed) if level == wanted]
    if plan.correction:
        document["correction"] = plan.correction
    document["hardware"] = list(map(_without_defaults, plan.hardware))
    document["layers"] = list(map(_without_defaults, plan.layers))
    document["ties"] = list(map(dataclasses.asdict, plan.ties))
    document["model"] = plan.binding and _encode_binding(plan.binding)
    return document


def _encode_binding(binding: Binding) -> dict[str, Any]:
    model = {
        "sizes": dict(binding.sizes),
        "optimizer_bytes": binding.optimizer_bytes,
        "parameters": binding.parameters,
        "cuts": [cut._asdict() for cut in binding.cuts],
    }
    if binding.splits:
        model["splits"] = dict(binding.splits)
    return model


def _without_defaults(record: Any) -> dict[str, Any]:
    """A dataclass's fields that differ from their defaults. That leaves out the infinities, which JSON cannot hold."""
    values = ((field, getattr(record, field.name)) for field in dataclasses.fields(record))
    return {field.name: value for field, value in values if value != field.default}


def _dump(value: Any, indent: str = " ") -> str:
    """One list item to a line, but for numbers."""
    if isinstance(value, dict):
        items = [f'{indent} "{key}": {_dump(item, indent + " ")}' for key, item in value.items()]
        return "{\n" + ",\n".join(items) + f"\n{indent}}}"
    if isinstance(value, (list, tuple)) and not all(isinstance(item, (int, float)) for item in value):
        return "[\n" + ",\n".join(f"{indent} {json.dumps(item)}" for item in value) + f"\n{indent}]"
    return json.dumps(value)


def _decode(document: dict[str, Any]) -> Plan:
    if document.get("format") != FORMAT:
        raise PlanError(f'it does not say "format": "{FORMAT}"')
    if validated(document.get("version"), Version, "version") > VERSION:
        raise PlanError(f"it has version {document['version']}, and needs a newer pipecompile than this one")
    file: PlanFile = validated(document, PlanFile)
    if file.schedule not in ("auto", *SCHEDULES):
        raise PlanError(f"schedule is {reprlib.repr(file.schedule)}, not one of auto, {', '.join(SCHEDULES)}")

    layers, hardware = _records(LayerCost, file.layers, "layers"), _records(Hardware, file.hardware, "hardware")
    problem = Problem(layers, hardware, file.microbatches, _ties(file), _correction(file), replicas=file.replicas)
    plan = replay(problem, _partition(file), _orders(file), file.schedule, _recomputed(file))
    check_limits(plan)
    return dataclasses.replace(plan, binding=None if file.model is None else _binding(file.model, len(layers)))


def _records(kind: Any, entries: Sequence[Any], place: str) -> tuple[Any, ...]:
    """The dataclasses check their own ranges."""
    records = []
    for index, entry in enumerate(entries):
        try:
            records.append(kind(**asdict(entry)))
        except (TypeError, ValueError, OverflowError) as error:
            raise PlanError(f"in {place}[{index}], {error}") from None
    return tuple(records)


def _ties(file: PlanFile) -> tuple[Tie, ...]:
    for index, tie in enumerate(file.ties):
        _check_range(f"the last of ties[{index}].layers", max(tie.layers), 0, len(file.layers) - 1)
    return tuple(Tie(tie.layers, tie.size) for tie in file.ties)


def _correction(file: PlanFile) -> tuple[float, ...]:
    if file.correction is UNSET:
        return ()
    _check_length("correction", file.correction, len(file.hardware))
    return file.correction


def _partition(file: PlanFile) -> Partition:
    layers, ranks = len(file.layers), len(file.hardware)
    bounds, placement = [0], []
    for index, stage in enumerate(file.stages):
        place = f"stages[{index}]"
        if stage.start != bounds[-1]:
            raise PlanError(f"{place} starts at layer {stage.start}, but the stages before it end at {bounds[-1]}")
        _check_range(f"{place}.stop", stage.stop, stage.start + 1, layers)
        _check_range(f"{place}.rank", stage.rank, 0, ranks - 1)
        bounds.append(stage.stop)
        placement.append(stage.rank)
    if bounds[-1] != layers:
        raise PlanError(f"the stages end at layer {bounds[-1]}, but there are {layers} layers")
    if idle := set(range(ranks)).difference(placement):
        raise PlanError(f"rank {min(idle)} has no stage")
    return Partition(tuple(bounds), tuple(placement))


def _orders(file: PlanFile) -> list[list[Task]]:
    """The tasks are counted, by their dots, before any is built."""
    _check_length("orders", file.orders, len(file.hardware))
    count = sum(order.count(".") for order in file.orders)
    most = len(file.stages) * file.microbatches * (SPLIT + len(HOST_ACTIONS))
    if count > most:
        raise PlanError(
            f"orders holds {count:,} tasks, and {len(file.stages)} stages with {file.microbatches} micro-batches "
            f"can have {most:,}"
        )
    return [_order(text, f"orders[{rank}]") for rank, text in enumerate(file.orders)]


def _order(text: str, place: str) -> list[Task]:
    tasks = []
    for word in _WORD.finditer(text):
        if (match := _TASK.fullmatch(word[0])) is None:
            raise PlanError(f"{place} holds {word[0]!r}, which is not a task such as F0.3 (kind, stage, micro-batch)")
        tasks.append(Task(match[1], int(match[2]), int(match[3])))
    return tasks


def _recomputed(file: PlanFile) -> list[int]:
    levels = [KEEP] * len(file.layers)
    for key, level in _RECOMPUTED.items():
        for index, layer in enumerate(getattr(file.recomputed, key)):
            _check_range(f"recomputed.{key}[{index}]", layer, 0, len(levels) - 1)
            if levels[layer] != KEEP:
                raise PlanError(f"recomputed lists layer {layer} twice")
            levels[layer] = level
    return levels


def _binding(model: ModelEntry, layers: int) -> Binding:
    if not {"b", "batch"} <= model.sizes.keys():
        raise PlanError("model.sizes must be an object with b, batch and any lengths")
    _check_length("model.cuts", model.cuts, layers - 1)
    cuts = tuple(Cut(**asdict(cut)) for cut in model.cuts)
    sizes = tuple((name, validated(size, SymbolSize, f"model.sizes.{name:.80}")) for name, size in model.sizes.items())
    return Binding(model.parameters, cuts, sizes, model.optimizer_bytes, tuple(_splits(model).items()))


def _splits(model: ModelEntry) -> dict[str, tuple[int, ...]]:
    shapes = dict(model.parameters)
    splits: dict[str, tuple[int, ...]] = {}
    for name, given in model.splits.items():
        if not shapes.get(name):
            raise PlanError(f"model.splits names {name!r:.80}, which is not a parameter with rows in model.parameters")
        splits[name] = bounds = validated(given, SplitRows, f"model.splits.{name}")
        rows = shapes[name][0]
        if bounds[-1] != rows or list(bounds) != sorted({0, *bounds}):
            raise PlanError(f"model.splits.{name} must rise from 0 to {rows}, the parameter's number of rows")
        if taken := [shard.key for shard in shards_of(name, splits) if shard.key in shapes]:
            raise PlanError(f"a shard in model.splits would be called {taken[0]}, as a parameter is")
    return splits


def _check_length(place: str, items: Sequence[Any], length: int) -> None:
    if len(items) != length:
        raise PlanError(f"{place} must be a list of {length} items, not of {len(items)}")


def _check_range(place: str, value: int, least: int, most: int) -> None:
    if not least <= value <= most:
        raise PlanError(f"{place} must be a whole number from {least} to {most}, not {reprlib.repr(value)}")
