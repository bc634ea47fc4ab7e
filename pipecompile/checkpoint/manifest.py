"""A checkpoint's table of contents, which is written twice.

`.metadata` is torch.distributed.checkpoint's, for every other reader. It is a pickle, so pipecompile reads the JSON
manifest instead, which also has the format's version and the checksums.
"""

from __future__ import annotations

import json
import os
import pickle
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from pipecompile.compat.distributed import storage_info
from pipecompile.errors import CheckpointError
from pipecompile.runtime.checkpoint_files import DAMAGED, Chunk, Record, Saved, SavedObject, SavedTensor
from pipecompile.utils.data_files import MAX_VALUES, read_json

FORMAT, VERSION = "pipecompile checkpoint", 1
OURS = "pipecompile."
"""Begins every key that is not one of the model's state dict."""

Entries = Mapping[str, Saved]


def metadata_of(entries: Entries) -> bytes:
    # Importing this takes a second, which only a run that saves should pay.
    from torch.distributed.checkpoint import filesystem, metadata

    described: dict[str, Any] = {}
    places = {}

    def place(record: Record) -> Any:
        return storage_info("/".join(Path(record.path).parts[-2:]), record.offset, record.length)

    for key, saved in entries.items():
        if isinstance(saved, SavedObject):
            described[key] = metadata.BytesStorageMetadata()
            places[metadata.MetadataIndex(key)] = place(saved.record)
            continue
        chunks = []
        for index, (start, rows, record) in enumerate(saved.chunks):
            offsets = torch.Size([start, *(0 for _ in saved.shape[1:])] if saved.shape else [])
            sizes = torch.Size([rows, *saved.shape[1:]] if saved.shape else [])
            chunks.append(metadata.ChunkStorageMetadata(offsets, sizes))
            places[metadata.MetadataIndex(key, offsets, index)] = place(record)
        properties = metadata.TensorProperties(saved.dtype)
        described[key] = metadata.TensorStorageMetadata(properties, torch.Size(saved.shape), chunks)
    nesting = {key: tuple(key.split(".", 1)) if key.startswith(OURS) else (key,) for key in entries}
    return pickle.dumps(metadata.Metadata(described, nesting, places, version=filesystem.CURRENT_DCP_VERSION))


def manifest_of(entries: Entries, metadata: bytes) -> bytes:
    def fields(record: Record) -> list[Any]:
        return [os.path.basename(record.path), record.offset, record.length, record.checksum]

    def entry(saved: Saved) -> dict[str, Any]:
        if isinstance(saved, SavedObject):
            return {"record": fields(saved.record)}
        chunks = [[chunk.start, chunk.rows, fields(chunk.record)] for chunk in saved.chunks]
        return {"shape": saved.shape, "dtype": str(saved.dtype).removeprefix("torch."), "chunks": chunks}

    table = {key: entry(saved) for key, saved in entries.items()}
    checksums = {"entries": _checksum(table), "metadata": zlib.crc32(metadata)}
    return json.dumps({"format": FORMAT, "version": VERSION, "checksums": checksums, "entries": table}).encode()


def read_manifest(path: Path, metadata: bytes) -> dict[str, Saved]:
    def record(name: str, *numbers: int) -> Record:
        return Record(str(path.with_name(name)), *numbers)

    def entry(saved: Mapping[str, Any]) -> Saved:
        if "record" in saved:
            return SavedObject(record(*saved["record"]))
        chunks = tuple(Chunk(start, rows, record(*fields)) for start, rows, fields in saved["chunks"])
        return SavedTensor(tuple(saved["shape"]), dtypes[saved["dtype"]], chunks)

    dtypes = {name: value for name, value in vars(torch).items() if isinstance(value, torch.dtype)}
    try:
        # `.metadata` has the same entries, so its size bounds an honest manifest's.
        manifest = read_json(path, 2**24 + 8 * len(metadata), MAX_VALUES + len(metadata))
        if manifest["version"] > VERSION:
            raise CheckpointError(
                f"{path} has format version {manifest['version']}, and this release of pipecompile reads up to "
                f"{VERSION}. Load it with a newer release."
            )
        if (manifest["format"], manifest["checksums"]["entries"]) != (FORMAT, _checksum(manifest["entries"])):
            raise ValueError("its checksum does not match")
        if manifest["checksums"]["metadata"] != zlib.crc32(metadata):
            raise CheckpointError(f"{path.parent.parent / '.metadata'} is cut short or damaged. {DAMAGED}")
        return {key: entry(saved) for key, saved in manifest["entries"].items()}
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise CheckpointError(f"{path} is missing, cut short or damaged ({error}). {DAMAGED}") from None


def _checksum(table: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps(table).encode())
