"""Take the tensors out of any Python object, and put others back."""

from __future__ import annotations

import enum
import io
import pickle
import types
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from pipecompile.ir.closures import CapturedObject, ClosureOpener, FunctionTemplate, block_lists

_LEAVES = (torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)
_BY_REFERENCE = (type, types.FunctionType, types.ModuleType, enum.Enum, FunctionTemplate, CapturedObject)


@dataclass(frozen=True)
class Structure:
    """An object with holes where its tensors and symbolic sizes were. Equal objects give equal structures.

    It is made with pickle, so it covers containers that pytree does not know, such as dataclasses and caches.
    The bytes never leave the job's own processes.
    """

    data: bytes
    references: tuple[Any, ...]

    def fill(self, leaves: Sequence[Any]) -> Any:
        tables = {"leaf": leaves, "last": leaves[::-1], "reference": self.references}
        return _Filler(io.BytesIO(self.data), tables).load()


def take_apart(
    value: Any,
    reducer: Callable[[Any], Any] | None = None,
    copies_modules: bool = False,
    as_tree: bool = False,
    model: nn.Module | None = None,
) -> tuple[Structure, list[Any]]:
    """Return the structure and its leaves. An object that appears twice is one leaf.

    `reducer` is as pickle's `reducer_override`. `as_tree` lists whatever appears twice once for each place, so that the
    result does not depend on which objects are identical. The tensors that a function for `flex_attention` captures
    are leaves too, unless they are the parameters or buffers of `model`.
    """
    stream = io.BytesIO()
    referred = _BY_REFERENCE if copies_modules else (*_BY_REFERENCE, nn.Module)
    extractor = _Extractor(stream, reducer, referred, as_tree, ClosureOpener(model))
    extractor.dump(value)
    leaves, last, references = ([item for _, item in table.values()] for table in extractor.tables.values())
    return Structure(stream.getvalue(), tuple(references)), leaves + last[::-1]


class _Filler(pickle.Unpickler):
    def __init__(self, stream: io.BytesIO, tables: dict[str, Sequence[Any]]) -> None:
        super().__init__(stream)
        self._tables = tables

    def persistent_load(self, key: tuple[str, int]) -> Any:
        return self._tables[key[0]][key[1]]


class _Extractor(pickle.Pickler):
    def __init__(
        self,
        stream: io.BytesIO,
        reducer: Callable[[Any], Any] | None,
        referred: tuple[type, ...],
        as_tree: bool,
        closures: ClosureOpener,
    ) -> None:
        super().__init__(stream)
        self._reducer, self._referred, self.fast = reducer, referred, as_tree
        self.tables: dict[str, dict[int, tuple[int, Any]]] = {"leaf": {}, "last": {}, "reference": {}}
        self._closures = closures
        self._last: set[int] = set()
        """The ids of block masks' lists. They come last, since a batch's first tensor tells how many rows it has."""

    def persistent_id(self, item: Any) -> tuple[str, int] | None:
        if isinstance(item, _LEAVES):
            kind = "last" if id(item) in self._last else "leaf"
        elif isinstance(item, self._referred) and not self._closures.opens(item):
            kind = "reference"
        else:
            return None
        table = self.tables[kind]
        return kind, table.setdefault(len(table) if self.fast else id(item), (len(table), item))[0]

    def reducer_override(self, item: Any) -> Any:
        if (reduced := self._closures.reduced(item)) is not NotImplemented:
            self._last.update(id(tensor) for _, tensor in block_lists(item) if id(tensor) not in self.tables["leaf"])
            return reduced
        return NotImplemented if self._reducer is None else self._reducer(item)
