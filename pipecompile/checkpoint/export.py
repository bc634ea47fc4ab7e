"""Write the weights as safetensors files. Each rank writes files of its own tensors."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pipecompile.checkpoint.calls import DriverFile, agreed_path, explained, on_ranks
from pipecompile.checkpoint.export_folder import publish, staging_folder
from pipecompile.checkpoint.folder import data_file
from pipecompile.checkpoint.keys import Keys
from pipecompile.checkpoint.manifest import OURS
from pipecompile.compat import hugging_face, tracing
from pipecompile.driver.session import Session
from pipecompile.errors import warn
from pipecompile.loading.files import INDEX, SINGLE
from pipecompile.loading.recording import DeferredRecorder
from pipecompile.runtime import checkpoints
from pipecompile.runtime.checkpoint_files import SavedTensor
from pipecompile.runtime.checkpoints import EXPORTED, Conversion
from pipecompile.runtime.deferred import Stored
from pipecompile.utils.files import checked_path


class _WeightsFile(NamedTuple):
    rank: int
    conversions: list[Conversion]


def export_safetensors(session: Session, ranks: int, folder: Any, file_bytes: float) -> None:
    cluster = session.commands
    path = agreed_path(cluster, "export_safetensors", folder, {"max_shard_size": file_bytes})
    with explained(f"nothing was exported to {path}"), ExitStack() as cleanup:
        staging = cluster.from_first(lambda: cleanup.enter_context(staging_folder(checked_path(path, "folder"))))
        if (owner := hugging_face.adapter_owner(session.model)) is not None:
            _write_adapters(session, owner, staging)
        else:
            _write_model(session, ranks, file_bytes, staging, DriverFile(cluster, data_file(staging, None), cleanup))
        cluster.from_first(lambda: publish(staging, path))


def _write_model(session: Session, ranks: int, file_bytes: float, staging: Path, file: DriverFile) -> None:
    cluster, weights = session.commands, session.weights
    core, names, computed = _exported(session)
    conversions = _conversions(core, names, weights.in_model | computed)

    # What a rank needs and does not own reaches it through a file.
    sources = dict.fromkeys(name for conversion in conversions for name in conversion.sources)
    owners: dict[str, dict[str, int]] = {name: {} for name in sources}  # by name and shard key
    handed: dict[str, SavedTensor] = {}
    for name in sources:
        if name in computed:
            handed[name] = file.add_tensor(computed[name])
        elif weights[name].is_placed:
            owners[name] = {shard.key: shard.owner for shard in weights[name].shards}
        else:
            handed[name] = file.add_tensor(weights.read([name])[name])
    file.close()
    files = _assign_files(conversions, owners, ranks, file_bytes)
    needs: list[set[str]] = [set() for _ in range(ranks)]
    for rank, own_conversions in files.values():
        needs[rank].update(name for conversion in own_conversions for name in conversion.sources)

    def to_hand_over(rank: int) -> tuple[Any, ...]:
        needed_elsewhere = set().union(*needs[:rank], *needs[rank + 1 :])
        keys = [key for name in needed_elsewhere for key, owner in owners[name].items() if owner == rank]
        return data_file(staging, rank), keys

    def to_write(rank: int) -> tuple[Any, ...]:
        parts: dict[str, list[str | SavedTensor]] = {}
        for name in needs[rank]:
            if owners[name]:
                parts[name] = [key if owner == rank else handed[key] for key, owner in owners[name].items()]
            else:
                parts[name] = [handed[name]]
        own_files = {
            str(staging / name): planned.conversions for name, planned in files.items() if planned.rank == rank
        }
        return own_files, parts

    for written in on_ranks(cluster, checkpoints.write, to_hand_over):
        handed |= written.tensors
    on_ranks(cluster, checkpoints.write_safetensors, to_write)
    cluster.from_first(lambda: _describe(core, files, staging))


def _exported(session: Session) -> tuple[nn.Module, dict[str, str], dict[str, Tensor]]:
    """The module that the files describe; by its keys, the tensors' names; and the values of those that have none."""
    keys = Keys(session)
    others = keys.others()
    if left_out := [key for key, value in others.items() if not isinstance(value, Tensor)]:
        warn(f"{left_out[0]} is no tensor, so safetensors cannot hold it and it is left out. pipe.save() keeps it.")
    computed = {OURS + key: value for key, value in others.items() if key not in left_out}
    names = keys.names | {name.removeprefix(OURS): name for name in computed}
    prefix, core = hugging_face.core_of(session.model)
    if hugging_face.is_pretrained(core) and all(key.startswith(prefix) for key in names):
        return core, {key.removeprefix(prefix): name for key, name in names.items()}, computed
    return session.model, names, computed


def _conversions(core: nn.Module, names: dict[str, str], tensors: Mapping[str, Tensor]) -> list[Conversion]:
    """One for each set of the model's tensors from which some of the files' are made."""
    is_pretrained = hugging_face.is_pretrained(core)
    first = {name: key for key, name in reversed(names.items())}
    saved = hugging_face.saved_keys(core, names) if is_pretrained else reversed(first.values())
    recorder = DeferredRecorder(seed=0)
    groups: dict[frozenset[str], dict[str, Tensor]] = {}

    def conversion(values: Mapping[str, Tensor]) -> Conversion:
        deferred = recorder.deferred(*values.values())
        assert deferred is not None
        sizes = {key: value.nbytes for key, value in values.items()}
        return Conversion(deferred.calls, deferred.results, outputs=sizes)

    with recorder.recording():
        fakes = {
            name: recorder.read(Stored("", name, (0, 0)), tensors[name].shape, tensors[name].dtype) for name in first
        }
        state = {key: fakes[names[key]] for key in saved}
        for key, value in (hugging_face.as_published(core, state) if is_pretrained else state).items():
            groups.setdefault(frozenset(conversion({key: value}).sources), {})[key] = value
        return [conversion(values) for values in groups.values()]


def _assign_files(
    conversions: Sequence[Conversion], owners: Mapping[str, Mapping[str, int]], ranks: int, limit: float
) -> dict[str, _WeightsFile]:
    """By file name. A conversion runs where its first source is, or else on the rank with the least to do."""
    files: list[list[_WeightsFile]] = [[] for _ in range(ranks)]
    totals, filled = [0] * ranks, [0] * ranks
    for conversion in conversions:
        size = sum(conversion.outputs.values())
        source_ranks = [owner for name in conversion.sources for owner in owners[name].values()]
        rank = source_ranks[0] if source_ranks else totals.index(min(totals))
        if not files[rank] or filled[rank] + size > limit:
            files[rank].append(_WeightsFile(rank, []))
            filled[rank] = 0
        files[rank][-1].conversions.append(conversion)
        totals[rank] += size
        filled[rank] += size
    ordered = [file for own in files for file in own] or [_WeightsFile(0, [])]
    if len(ordered) == 1:
        return {SINGLE: ordered[0]}
    return {f"model-{index:05}-of-{len(ordered):05}.safetensors": file for index, file in enumerate(ordered, 1)}


def _describe(core: nn.Module, files: Mapping[str, _WeightsFile], staging: Path) -> None:
    if hugging_face.is_pretrained(core):
        hugging_face.save_configs(core, staging)
    if SINGLE not in files:
        parts = [(name, conversion.outputs) for name, file in files.items() for conversion in file.conversions]
        metadata = EXPORTED | {"total_size": sum(sum(outputs.values()) for _, outputs in parts)}
        index = {"metadata": metadata, "weight_map": {key: name for name, outputs in parts for key in outputs}}
        (staging / INDEX).write_text(json.dumps(index, indent=2) + "\n")


def _write_adapters(session: Session, owner: Any, staging: Path) -> None:
    """PEFT writes them, from the values of only those tensors that it will ask for."""
    weights = session.weights
    wanted = hugging_face.saved_with_adapters(owner)
    values = weights.read(name for name, tensor in weights.in_model.items() if id(tensor) in wanted)
    by_id = {id(weights.in_model[name]): nn.Parameter(value, False) for name, value in values.items()}
    with tracing.swapped(session.model, by_id), torch.no_grad():
        session.commands.from_first(lambda: owner.save_pretrained(str(staging)))
