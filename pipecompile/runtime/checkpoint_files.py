"""Values in a checkpoint's data files: writing them, and small handles by which any process reads them later.

A data file is a run of records, each what `torch.save` writes for one chunk of a tensor or for one object. That is
the layout of torch.distributed.checkpoint. Its own writer is not used, because it keeps every tensor on the host until
the file is complete, and neither it nor its reader knows checksums.
"""

from __future__ import annotations

import io
import os
import weakref
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, BinaryIO, NamedTuple, Self

import torch
from torch import Tensor

from pipecompile.errors import CheckpointError
from pipecompile.runtime import plain_data

CHUNK_BYTES = 2**26
SHARED = "With several nodes, the path must be on a file system that all of them share."
DAMAGED = "Nothing was loaded; use another copy or an earlier checkpoint."


class OpenFile:
    """While anything refers to one, its process can read that file even if a later save has deleted it."""

    def __init__(self, path: str) -> None:
        try:
            self._descriptor = os.open(path, os.O_RDONLY)
        except FileNotFoundError:
            raise CheckpointError(f"{path} is missing. {DAMAGED} {SHARED}") from None
        weakref.finalize(self, os.close, self._descriptor)

    @classmethod
    def at(cls, path: str) -> OpenFile:
        return _open_files.get(path) or _open_files.setdefault(path, cls(path))

    def read(self, offset: int, length: int) -> bytes:
        data = b""
        while len(data) < length:
            more = os.pread(self._descriptor, length - len(data), offset + len(data))
            if not more:
                break
            data += more
        return data


_open_files: weakref.WeakValueDictionary[str, OpenFile] = weakref.WeakValueDictionary()


class Record(NamedTuple):
    path: str
    offset: int
    length: int
    checksum: int

    def read(self) -> bytes:
        data = OpenFile.at(self.path).read(self.offset, self.length)
        if len(data) < self.length:
            raise CheckpointError(f"{self.path} is cut short. {DAMAGED}")
        if zlib.crc32(data) != self.checksum:
            raise CheckpointError(f"{self.path} is damaged: a checksum does not match. {DAMAGED}")
        return data


class Chunk(NamedTuple):
    """A run of a tensor's first axis. A 0-dim tensor counts as one row."""

    start: int
    rows: int
    record: Record


@dataclass(frozen=True)
class SavedTensor:
    shape: tuple[int, ...]
    dtype: torch.dtype
    chunks: tuple[Chunk, ...]

    @property
    def records(self) -> list[Record]:
        return [chunk.record for chunk in self.chunks]

    def read(self) -> Tensor:
        if not self.shape:
            return plain_data.loads(self.chunks[0].record.read())
        whole = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        for start, rows, record in self.chunks:
            low, high = max(start, 0), min(start + rows, self.shape[0])
            whole[low:high] = plain_data.loads(record.read())[low - start : high - start]
        return whole

    def __getitem__(self, rows: slice) -> SavedTensor:
        """Nothing is read yet. The first and the last chunk may reach beyond the result."""
        start, stop, _ = rows.indices(self.shape[0])
        needed = (chunk for chunk in self.chunks if chunk.start < stop and start < chunk.start + chunk.rows)
        chunks = tuple(chunk._replace(start=chunk.start - start) for chunk in needed)
        return SavedTensor((stop - start, *self.shape[1:]), self.dtype, chunks)

    @staticmethod
    def cat(shards: Sequence[SavedTensor]) -> SavedTensor:
        whole, *others = shards
        for shard in others:
            moved = (chunk._replace(start=chunk.start + whole.shape[0]) for chunk in shard.chunks)
            shape = (whole.shape[0] + shard.shape[0], *whole.shape[1:])
            whole = replace(whole, shape=shape, chunks=(*whole.chunks, *moved))
        return whole


@dataclass(frozen=True)
class SavedObject:
    record: Record

    @property
    def records(self) -> list[Record]:
        return [self.record]

    def read(self) -> Any:
        return plain_data.loads(self.record.read())


Saved = SavedTensor | SavedObject


def value_of(value: Any) -> Any:
    return value.read() if isinstance(value, Saved) else value


def files_of(values: Iterable[Any]) -> set[str]:
    return {record.path for value in values if isinstance(value, Saved) for record in value.records}


class DataFileWriter:
    """One process's data file. It is made at the first record, and is on the disk when the block ends."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._stream: BinaryIO | None = None

    def __enter__(self) -> Self:
        check_visible(os.path.dirname(self._path))
        return self

    def __exit__(self, failure: object, *details: object) -> None:
        if self._stream is not None:
            with self._stream:
                if failure is None:
                    self._stream.flush()
                    os.fsync(self._stream.fileno())

    def add(self, value: Any, what: str) -> Saved:
        if isinstance(value, Tensor) and value.layout == torch.strided:
            return self.add_tensor(value)
        return self.add_bytes(plain_data.dumps(value, what))

    def add_tensor(self, tensor: Tensor) -> SavedTensor:
        rows = len(tensor) if tensor.ndim else 1
        step = max(1, CHUNK_BYTES * rows // max(1, tensor.nbytes))
        chunks = []
        for start in range(0, max(1, rows), step):
            part = tensor.detach()[start : start + step] if tensor.ndim else tensor.detach()
            stream = io.BytesIO()
            torch.save(part.to("cpu", copy=True, memory_format=torch.contiguous_format), stream)
            chunks.append(Chunk(start, min(step, rows - start), self.add_bytes(stream.getbuffer()).record))
        return SavedTensor(tuple(tensor.shape), tensor.dtype, tuple(chunks))

    def add_bytes(self, data: bytes | memoryview) -> SavedObject:
        if self._stream is None:
            self._stream = open(self._path, "xb")  # noqa: SIM115
        record = Record(self._path, self._stream.tell(), len(data), zlib.crc32(data))
        self._stream.write(data)
        return SavedObject(record)


def check_visible(folder: str) -> None:
    if not os.path.isdir(folder):
        raise CheckpointError(f"{folder}, which the first process has made, does not exist here. {SHARED}")
