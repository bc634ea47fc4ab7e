"""Take the tensors out of any Python object, and put others back."""

from __future__ import annotations

import enum
import io
import pickle
import types
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from pipecompile.capture.private import SYMBOLIC

_BY_REFERENCE = (type, types.FunctionType, types.ModuleType, enum.Enum, nn.Module)


@dataclass(frozen=True)
class Structure:
    """An object with holes where its tensors and symbolic sizes were. Equal objects give equal structures.

    It is made with pickle, so it covers containers that pytree does not know, such as dataclasses and caches.
    The bytes never leave the process.
    """

    data: bytes
    references: tuple[Any, ...]

    def fill(self, leaves: Sequence[Any]) -> Any:
        tables = {"leaf": leaves, "reference": self.references}

        class Filler(pickle.Unpickler):
            def persistent_load(self, key: tuple[str, int]) -> Any:
                return tables[key[0]][key[1]]

        return Filler(io.BytesIO(self.data)).load()


def take_apart(value: Any) -> tuple[Structure, list[Any]]:
    """Return the structure and its leaves. An object that appears twice is one leaf."""
    tables: dict[str, dict[int, tuple[int, Any]]] = {"leaf": {}, "reference": {}}

    class Extractor(pickle.Pickler):
        def persistent_id(self, item: Any) -> tuple[str, int] | None:
            if isinstance(item, (torch.Tensor, *SYMBOLIC)):
                kind = "leaf"
            elif isinstance(item, _BY_REFERENCE):
                kind = "reference"
            else:
                return None
            return kind, tables[kind].setdefault(id(item), (len(tables[kind]), item))[0]

    stream = io.BytesIO()
    Extractor(stream).dump(value)
    leaves, references = ([item for _, item in table.values()] for table in tables.values())
    return Structure(stream.getvalue(), tuple(references)), leaves
