"""Write the weights as safetensors files. Each rank writes shards of its own tensors."""

from __future__ import annotations

import json
import os
import re
import secrets
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pipecompile.capture import private
from pipecompile.checkpoint.calls import DriverFile, agreed_path, explained, on_ranks
from pipecompile.checkpoint.folder import data_file, locked, sync_folder
from pipecompile.checkpoint.keys import Keys
from pipecompile.checkpoint.manifest import OURS
from pipecompile.driver.session import Session
from pipecompile.emit.files import check_replaceable, checked_path
from pipecompile.errors import warn
from pipecompile.loading import hugging_face
from pipecompile.loading.draft import Draft
from pipecompile.loading.files import INDEX, SINGLE
from pipecompile.runtime import checkpoints
from pipecompile.runtime.blueprint import Stored
from pipecompile.runtime.checkpoints import EXPORTED, Conversion
from pipecompile.runtime.saved import SavedTensor

_WEIGHTS = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?")
_DRAFT = ".pipecompile-export-"


class _Shard(NamedTuple):
    rank: int
    conversions: list[Conversion]


def export_safetensors(session: Session, ranks: int, folder: Any, shard_bytes: float) -> None:
    cluster = session.cluster
    path = agreed_path(cluster, "export_safetensors", folder, {"max_shard_size": shard_bytes})
    keys = Keys(session)
    with explained(f"nothing was exported to {path}"), ExitStack() as cleanup:
        draft = cluster.from_first(lambda: cleanup.enter_context(_drafting(checked_path(path, "folder"))))
        if (owner := hugging_face.adapter_owner(session.model)) is not None:
            _write_adapters(session, owner, draft)
        else:
            _write_model(session, keys, ranks, shard_bytes, draft, cleanup)
        cluster.from_first(lambda: _publish(draft, path))


def _write_model(session: Session, keys: Keys, ranks: int, shard_bytes: float, draft: Path, cleanup: ExitStack) -> None:
    cluster, weights = session.cluster, session.weights
    others = keys.others()
    if left_out := [key for key, value in others.items() if not isinstance(value, Tensor)]:
        warn(f"{left_out[0]} is no tensor, so safetensors cannot hold it and it is left out. pipe.save() keeps it.")
    computed = {OURS + key: value for key, value in others.items() if key not in left_out}
    names = keys.names | {key.removeprefix(OURS): key for key in computed}
    prefix, core = hugging_face.core_of(session.model)
    if not hugging_face.is_pretrained(core) or not all(key.startswith(prefix) for key in names):
        prefix, core = "", session.model  # a wrapper that has tensors of its own
    conversions = _conversions(
        core, {key.removeprefix(prefix): names[key] for key in names}, weights.in_model | computed
    )

    def owners(name: str) -> dict[str, int]:
        placed = name not in computed and weights.is_placed(name)
        return {piece.label: weights.owner(piece.label) for piece in weights.pieces(name)} if placed else {}

    homes = {name: owners(name) for each in conversions for name in each.sources}
    shards = _shards(conversions, homes, ranks, shard_bytes)
    files = [f"model-{index + 1:05}-of-{len(shards):05}.safetensors" for index in range(len(shards))]
    by_file = dict(zip(files if files[1:] else [SINGLE], shards, strict=True))

    # What a rank needs and does not own reaches it through a file.
    needs = [
        {name for s in shards if s.rank == rank for c in s.conversions for name in c.sources} for rank in range(ranks)
    ]
    given = {
        label: at for rank in range(ranks) for name in needs[rank] for label, at in homes[name].items() if at != rank
    }
    handed: dict[str, SavedTensor] = {}
    for written in on_ranks(
        cluster,
        checkpoints.write,
        lambda rank: (data_file(draft, rank), [label for label in given if given[label] == rank]),
    ):
        handed |= written.tensors
    file = DriverFile(cluster, data_file(draft, None), cleanup)
    for name in (name for name in homes if not homes[name]):
        handed[name] = file.add_tensor(computed[name] if name in computed else weights.read([name])[name])
    file.close()

    def arguments(rank: int) -> tuple[Any, ...]:
        pieces = {
            name: [label if at == rank else handed[label] for label, at in homes[name].items()] or [handed[name]]
            for name in needs[rank]
        }
        return {str(draft / name): each.conversions for name, each in by_file.items() if each.rank == rank}, pieces

    on_ranks(cluster, checkpoints.write_shards, arguments)
    cluster.from_first(lambda: _describe(core, by_file, draft))


def _conversions(core: nn.Module, names: dict[str, str], tensors: Mapping[str, Tensor]) -> list[Conversion]:
    """One for each set of the model's tensors from which some of the files' are made."""
    is_pretrained = hugging_face.is_pretrained(core)
    first = {name: key for key, name in reversed(names.items())}
    saved = (
        hugging_face.saved_keys(core, names) if is_pretrained else [key for key in names if first[names[key]] == key]
    )
    draft = Draft(seed=0)
    groups: dict[frozenset[str], dict[str, Tensor]] = {}

    def conversion(values: Mapping[str, Tensor]) -> Conversion:
        blueprint = draft.blueprint(*values.values())
        assert blueprint is not None
        return Conversion(
            blueprint.calls, blueprint.results, outputs={key: each.nbytes for key, each in values.items()}
        )

    with draft.recording():
        fakes = {name: draft.read(Stored("", name, (0, 0)), tensors[name].shape, tensors[name].dtype) for name in first}
        state = {key: fakes[names[key]] for key in saved}
        for key, value in (hugging_face.as_published(core, state) if is_pretrained else state).items():
            groups.setdefault(frozenset(conversion({key: value}).sources), {})[key] = value
        return [conversion(values) for values in groups.values()]


def _shards(
    conversions: Sequence[Conversion], homes: Mapping[str, Mapping[str, int]], ranks: int, limit: float
) -> list[_Shard]:
    """A conversion runs where its first source is. One that no rank holds goes to the rank with the least to do."""
    shards: list[list[_Shard]] = [[] for _ in range(ranks)]
    totals, filled = [0] * ranks, [0] * ranks
    for conversion in conversions:
        size = sum(conversion.outputs.values())
        rank = next((at for name in conversion.sources for at in homes[name].values()), totals.index(min(totals)))
        if not shards[rank] or filled[rank] + size > limit:
            shards[rank].append(_Shard(rank, []))
            filled[rank] = 0
        shards[rank][-1].conversions.append(conversion)
        totals[rank], filled[rank] = totals[rank] + size, filled[rank] + size
    return [shard for own in shards for shard in own] or [_Shard(0, [])]


def _describe(core: nn.Module, shards: Mapping[str, _Shard], draft: Path) -> None:
    if hugging_face.is_pretrained(core):
        hugging_face.save_configs(core, draft)
    if SINGLE not in shards:
        parts = [(name, each.outputs) for name, shard in shards.items() for each in shard.conversions]
        metadata = EXPORTED | {"total_size": sum(sum(outputs.values()) for _, outputs in parts)}
        index = {"metadata": metadata, "weight_map": {key: name for name, outputs in parts for key in outputs}}
        (draft / INDEX).write_text(json.dumps(index, indent=2) + "\n")


def _write_adapters(session: Session, owner: Any, draft: Path) -> None:
    """PEFT writes them, from the values of only those tensors that it will ask for."""
    weights = session.weights
    with session.model_guard.paused():
        wanted = hugging_face.saved_with_adapters(owner)
        values = weights.read(name for name, tensor in weights.in_model.items() if id(tensor) in wanted)
        by_id = {id(weights.in_model[name]): nn.Parameter(value, False) for name, value in values.items()}
        with private.swapped(session.model, by_id), torch.no_grad():
            session.cluster.from_first(lambda: owner.save_pretrained(str(draft)))


@contextmanager
def _drafting(folder: Path) -> Iterator[Path]:
    folder.mkdir(parents=True, exist_ok=True)
    check_replaceable(folder, [file.name for file in folder.iterdir() if _WEIGHTS.fullmatch(file.name)])
    with locked(folder, folder):
        for old in folder.glob(_DRAFT + "[0-9a-f]" * 16):
            shutil.rmtree(old, ignore_errors=True)
        draft = folder / (_DRAFT + secrets.token_hex(8))
        draft.mkdir()
        try:
            yield draft
        finally:
            shutil.rmtree(draft, ignore_errors=True)


def _publish(draft: Path, folder: Path) -> None:
    """The file that a reader opens first goes first and comes last, so no reader mixes old shards with new ones."""
    files = [file for file in sorted(draft.rglob("*")) if file.is_file() and file.suffix != ".distcp"]
    moves = {
        file: folder / file.relative_to(draft) for file in sorted(files, key=lambda file: file.name in (SINGLE, INDEX))
    }
    moves = {file: target for file, target in moves.items() if file.name != "README.md" or not target.exists()}
    if (config := folder / "config.json") in moves.values() and config.exists():
        check_replaceable(folder, [] if b'"model_type"' in config.read_bytes() else [config.name])
    for file in moves:
        with file.open("rb") as stream:
            os.fsync(stream.fileno())
    for file in sorted(folder.iterdir(), key=lambda file: file.name not in (SINGLE, INDEX)):
        if _WEIGHTS.fullmatch(file.name) and any(_WEIGHTS.fullmatch(new.name) for new in moves):
            file.unlink()
    for file, target in moves.items():
        target.parent.mkdir(exist_ok=True)
        file.replace(target)
    sync_folder(folder)
