"""Plans as JSON. A file holds the decisions and the costs; loading simulates them again, so it may be edited."""

from __future__ import annotations

import dataclasses
import json
import os
import re
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from pipecompile.errors import PlanError
from pipecompile.ir.costs import MAX_NUMBER, Hardware, LayerCost, Tie
from pipecompile.ir.plan import (
    HOST_ACTIONS,
    KEEP,
    MAX_LAYERS,
    MAX_MICROBATCHES,
    MAX_RANKS,
    RECOMPUTE_ALL,
    RECOMPUTE_CHEAP,
    Binding,
    Cut,
    Plan,
    Task,
)
from pipecompile.ir.shards import MAX_SHARDS, shards_of
from pipecompile.planner.problem import Partition, Problem
from pipecompile.planner.replay import replay
from pipecompile.planner.schedules import SCHEDULES
from pipecompile.utils.quantities import format_bytes

FORMAT, VERSION = "pipecompile plan", 3
MAX_FILE_BYTES = 2**28

_TASK = re.compile(rf"(F|BW|B|W|{'|'.join(HOST_ACTIONS)})([0-9]{{1,9}})\.([0-9]{{1,9}})")
_KEYS = ("format", "version", "schedule", "microbatches", "stages", "orders", "hardware", "layers", "ties", "model")
_OPTIONAL_KEYS = ("recomputed", "correction", "replicas")
_MODEL_KEYS = ("sizes", "optimizer_bytes", "parameters", "cuts")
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
        with open(os.fspath(path), "rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise PlanError(f"cannot read the plan {path}: {error.strerror}. Give the path that Plan.save wrote.") from None
    try:
        if len(data) > MAX_FILE_BYTES:
            raise PlanError(f"it is larger than {format_bytes(MAX_FILE_BYTES)}")
        return _decode(_parse(data))
    except PlanError as error:
        raise PlanError(f"the plan {path} cannot be used: {error}. Correct the file, or save a new plan.") from None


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


def _parse(data: bytes) -> Any:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if repeated := [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]:
            raise PlanError(f"the key {repeated[0]!r} appears twice in one object")
        return dict(pairs)

    try:
        return json.loads(data, object_pairs_hook=unique)
    except (ValueError, RecursionError) as error:
        raise PlanError(f"it is not valid JSON ({error})") from None


def _decode(document: Any) -> Plan:
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise PlanError(f'it does not say "format": "{FORMAT}"')
    if _integer(document.get("version"), "version", 1, 10**9) > VERSION:
        raise PlanError(f"it has version {document['version']}, and needs a newer pipecompile than this one")
    _check_object(document, "the file", _KEYS + _OPTIONAL_KEYS, _KEYS)
    if document["schedule"] not in ("auto", *SCHEDULES):
        raise PlanError(f"schedule is {document['schedule']!r}, not one of auto, {', '.join(SCHEDULES)}")

    layers = tuple(_instance(LayerCost, *entry) for entry in _entries(document, "layers", 1, MAX_LAYERS))
    hardware = tuple(_instance(Hardware, *entry) for entry in _entries(document, "hardware", 1, MAX_RANKS))
    microbatches = _integer(document["microbatches"], "microbatches", 1, MAX_MICROBATCHES)
    ties = tuple(_tie(*entry, len(layers)) for entry in _entries(document, "ties", 0, MAX_LAYERS))
    partition = _partition(document, len(layers), len(hardware))
    orders = [_order(*entry) for entry in _entries(document, "orders", len(hardware), len(hardware))]
    replicas = _integer(document.get("replicas", 1), "replicas", 1, MAX_RANKS)
    problem = Problem(layers, hardware, microbatches, ties, _correction(document, len(hardware)), replicas=replicas)
    plan = replay(problem, partition, orders, document["schedule"], _recomputed(document, len(layers)))
    for rank, (peak, device) in enumerate(zip(plan.peak_memory, hardware, strict=True)):
        if peak > device.memory * (1 + 1e-12):
            raise PlanError(f"rank {rank} would need {format_bytes(peak)}, and has {format_bytes(device.memory)}")
    model = document["model"]
    return dataclasses.replace(plan, binding=None if model is None else _binding(model, len(layers)))


def _partition(document: dict[str, Any], layers: int, ranks: int) -> Partition:
    bounds, placement = [0], []
    for stage, place in _entries(document, "stages", 1, layers):
        _check_object(stage, place, ("start", "stop", "rank"))
        if _integer(stage["start"], f"{place}.start", 0, layers) != bounds[-1]:
            raise PlanError(f"{place} starts at layer {stage['start']}, but the stages before it end at {bounds[-1]}")
        bounds.append(_integer(stage["stop"], f"{place}.stop", bounds[-1] + 1, layers))
        placement.append(_integer(stage["rank"], f"{place}.rank", 0, ranks - 1))
    if bounds[-1] != layers:
        raise PlanError(f"the stages end at layer {bounds[-1]}, but there are {layers} layers")
    if idle := set(range(ranks)).difference(placement):
        raise PlanError(f"rank {min(idle)} has no stage")
    return Partition(tuple(bounds), tuple(placement))


def _order(text: Any, place: str) -> list[Task]:
    tasks = []
    for word in _text(text, place).split():
        if (match := _TASK.fullmatch(word)) is None:
            raise PlanError(f"{place} holds {word[:20]!r}, which is not a task such as F0.3 (kind, stage, micro-batch)")
        tasks.append(Task(match[1], int(match[2]), int(match[3])))
    return tasks


def _recomputed(document: dict[str, Any], layers: int) -> list[int]:
    levels, given = [KEEP] * layers, document.get("recomputed", {})
    _check_object(given, "recomputed", list(_RECOMPUTED), required=())
    for key in given:
        for layer, place in _entries(given, key, 0, layers, "recomputed"):
            if levels[_integer(layer, place, 0, layers - 1)] != KEEP:
                raise PlanError(f"recomputed lists layer {layer} twice")
            levels[layer] = _RECOMPUTED[key]
    return levels


def _correction(document: dict[str, Any], ranks: int) -> tuple[float, ...]:
    entries = list(_entries(document, "correction", ranks, ranks)) if "correction" in document else []
    for size, place in entries:
        if type(size) not in (int, float) or not abs(size) <= MAX_NUMBER:
            raise PlanError(f"{place} must be a number of bytes, not {size!r:.40}")
    return tuple(size for size, _ in entries)


def _tie(tie: Any, place: str, layers: int) -> Tie:
    _check_object(tie, place, ("layers", "size"))
    users = tuple(_integer(*entry, 0, layers - 1) for entry in _entries(tie, "layers", 2, layers, place))
    return Tie(users, _integer(tie["size"], f"{place}.size", 0, 2**62))


def _binding(model: Any, layers: int) -> Binding:
    _check_object(model, "model", (*_MODEL_KEYS, "splits"), _MODEL_KEYS)
    sizes, optimizer_bytes = model["sizes"], model["optimizer_bytes"]
    if not isinstance(sizes, dict) or not {"b", "batch"} <= sizes.keys():
        raise PlanError("model.sizes must be an object with b, batch and any lengths")
    if type(optimizer_bytes) not in (int, float) or not 0 <= optimizer_bytes <= 1024:
        raise PlanError(f"model.optimizer_bytes must be a number from 0 to 1024, not {optimizer_bytes!r:.40}")
    parameters = []
    for entry, place in _entries(model, "parameters", 0, 10**7, "model"):
        if not isinstance(entry, list) or len(entry) != 2 or not isinstance(entry[1], list):
            raise PlanError(f"{place} must be a name and a shape")
        parameters.append((_text(entry[0], place), tuple(_integer(size, place, 0, 2**62) for size in entry[1])))
    cuts = []
    for cut, place in _entries(model, "cuts", layers - 1, layers - 1, "model"):
        _check_object(cut, place, Cut._fields)
        names = [None if cut[key] is None else _text(cut[key], f"{place}.{key}") for key in ("after", "before")]
        module, operator = (_text(cut[key], f"{place}.{key}") for key in ("module", "operator"))
        cuts.append(Cut(module, operator, _integer(cut["occurrence"], f"{place}.occurrence", 0, 10**9), *names))
    sizes = tuple((name, _integer(size, f"model.sizes.{name}", 1, 2**62)) for name, size in sizes.items())
    return Binding(tuple(parameters), tuple(cuts), sizes, optimizer_bytes, _splits(model, dict(parameters)))


def _splits(model: dict[str, Any], shapes: dict[str, tuple[int, ...]]) -> tuple[tuple[str, tuple[int, ...]], ...]:
    given, splits = model.get("splits", {}), {}
    if not isinstance(given, dict):
        raise PlanError("model.splits must be an object, from a parameter's name to the rows at which it is split")
    for name in given:
        if not shapes.get(name):
            raise PlanError(f"model.splits names {name!r:.80}, which is not a parameter with rows in model.parameters")
        rows = shapes[name][0]
        bounds = [_integer(*entry, 0, rows) for entry in _entries(given, name, 3, MAX_SHARDS + 1, "model.splits")]
        if bounds != sorted({0, *bounds, rows}):
            raise PlanError(f"model.splits.{name} must rise from 0 to {rows}, the parameter's number of rows")
        splits[name] = tuple(bounds)
        if taken := [shard.key for shard in shards_of(name, splits) if shard.key in shapes]:
            raise PlanError(f"a shard in model.splits would be called {taken[0]}, as a parameter is")
    return tuple(splits.items())


def _check_object(value: Any, place: str, keys: Sequence[str], required: Sequence[str] | None = None) -> None:
    if not isinstance(value, dict):
        raise PlanError(f"{place} must be an object with {', '.join(keys)}")
    if unknown := [key for key in value if key not in keys]:
        raise PlanError(f"{place} has the unknown key {unknown[0]!r}; the keys are {', '.join(keys)}")
    if missing := [key for key in (keys if required is None else required) if key not in value]:
        raise PlanError(f"{place} lacks {missing[0]!r}")


def _instance(kind: Any, value: Any, place: str) -> Any:
    fields = dataclasses.fields(kind)
    required = [field.name for field in fields if field.default is dataclasses.MISSING]
    _check_object(value, place, [field.name for field in fields], required)
    try:
        return kind(**value)
    except (TypeError, ValueError, OverflowError) as error:
        raise PlanError(f"in {place}, {error}") from None


def _entries(owner: dict[str, Any], key: str, least: int, most: int, prefix: str = "") -> Iterator[tuple[Any, str]]:
    """A list's items, device with its place in the file."""
    items, place = owner[key], f"{prefix}.{key}".lstrip(".")
    if not isinstance(items, list) or not least <= len(items) <= most:
        count = least if least == most else f"{least} to {most}"
        raise PlanError(f"{place} must be a list of {count} items")
    return ((item, f"{place}[{index}]") for index, item in enumerate(items))


def _integer(value: Any, place: str, least: int, most: int) -> int:
    if type(value) is not int or not least <= value <= most:
        raise PlanError(f"{place} must be a whole number from {least} to {most}, not {value!r:.40}")
    return value


def _text(value: Any, place: str) -> str:
    if not isinstance(value, str):
        raise PlanError(f"{place} must be text, not {value!r:.40}")
    return value
