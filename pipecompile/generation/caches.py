"""A cache is any object with tensors and numbers in it. Nothing here knows its class, or a model's.

One trace serves all steps only if whatever grows is a symbol in it. What that is shows in the calls so far: the axes
that follow the input's length or have changed, and the integers that have changed, such as a count of tokens.
"""

from __future__ import annotations

import copy
import enum
import types
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pipecompile.capture.batch import KnownInput
from pipecompile.capture.request import OutputType
from pipecompile.generation.kept import KeptTensor
from pipecompile.ir.sizes import lengths

_OPAQUE = (type, types.FunctionType, types.MethodType, types.ModuleType, enum.Enum, nn.Module, Tensor)


class OpenedCaches(NamedTuple):
    copies: dict[str, Any]
    """By the argument's name, what to trace with."""
    known: dict[int, KnownInput]
    """By the id of each tensor in those."""
    originals: dict[int, Tensor]
    """Likewise, the caller's tensor."""
    entries: dict[str, Tensor | int]
    """The caller's tensors and integers, by their paths."""


class Growth:
    """What has been seen to grow in a model's caches, by its path."""

    def __init__(self) -> None:
        self._axes: dict[str, tuple[int, ...]] = {}
        self._counters: set[str] = set()

    def opened(self, caches: Mapping[str, Any], rows: int) -> OpenedCaches:
        opened, lent = OpenedCaches({}, {}, {}, {}), dict[int, Tensor]()

        def as_input(path: str, entry: Tensor | int) -> Any:
            opened.entries[path] = entry
            if isinstance(entry, int):
                if path not in self._counters or entry < 2:
                    return entry
                counter = _Counter(entry)
                opened.known[id(counter.tensor)] = KnownInput(path, None, (0,))
                return counter
            if id(entry) not in lent:
                tensor = lent[id(entry)] = entry.borrowed() if isinstance(entry, KeptTensor) else entry
                row_axis = 0 if entry.ndim and len(entry) == rows else None
                growing = tuple(axis for axis in self._axes.get(path, ()) if axis != row_axis and axis < entry.ndim)
                opened.known[id(tensor)], opened.originals[id(tensor)] = KnownInput(path, row_axis, growing), entry
            return lent[id(entry)]

        opened.copies.update(_mapped(dict(caches), "", as_input, {}))
        return opened

    def learn(
        self, before: Mapping[str, Tensor | int], caches: Mapping[str, Any], types: Mapping[int, OutputType]
    ) -> None:
        """From the caches after a call. `types` has the traced ones of its results, by their ids."""

        def compare(path: str, entry: Tensor | int) -> None:
            old = before.get(path)
            if isinstance(entry, int) and isinstance(old, int) and old != entry:
                self._counters.add(path)
            elif isinstance(entry, Tensor) and id(entry) in types:
                axes = set(self._axes.get(path, ()))
                for axis, size in enumerate(types[id(entry)].shape):
                    has_changed = (
                        isinstance(old, Tensor) and old.ndim == entry.ndim and old.size(axis) != entry.size(axis)
                    )
                    if has_changed or lengths(dict.fromkeys(size.free_symbols, 0)):
                        axes.add(axis)
                self._axes[path] = tuple(sorted(axes))

        _mapped(dict(caches), "", compare, {})


class _Counter:
    """An integer that a trace gets as a symbol. It travels as the length of a tensor without elements."""

    def __init__(self, value: int) -> None:
        self.tensor = torch.empty(value, 0, device="cpu")

    def __reduce__(self) -> tuple[Any, ...]:
        return _length_of, (self.tensor,)


def _length_of(tensor: Tensor) -> int:
    return tensor.shape[0]


def _mapped(value: Any, path: str, function: Callable[[str, Any], Any], copies: dict[int, Any]) -> Any:
    """A copy with the function's results in place of the tensors and integers."""
    if isinstance(value, Tensor) or type(value) is int:
        return function(path.lstrip("."), value)
    if type(value) is tuple:
        return tuple(_mapped(item, f"{path}.{index}", function, copies) for index, item in enumerate(value))
    if (table := _table_of(value)) is None:
        return value
    if id(value) not in copies:
        copies[id(value)] = copy.copy(value)
        new = _table_of(copies[id(value)])
        for key, item in list(_items(table)):
            new[key] = _mapped(item, f"{path}.{key}", function, copies)
    return copies[id(value)]


def overwritten(old: Any, new: Any, successors: dict[int, Any]) -> Any:
    """`old` with the contents of `new`, if it is alike, or else `new`. So a cache and its layers stay the same objects.

    `successors` gets what has taken each new object's place, by the id of that.
    """
    if id(new) in successors:
        return successors[id(new)]
    if old is new or type(old) is not type(new) or (table := _table_of(old)) is None:
        return new
    successors[id(new)] = old
    before = dict(_items(table))
    contents = {key: overwritten(before.get(key), item, successors) for key, item in _items(_table_of(new))}
    table.clear()
    if isinstance(table, list):
        table.extend(contents.values())
    else:
        table.update(contents)
    return old


def _table_of(value: Any) -> Any:
    """The list or the dictionary in which a mutable object has its contents. None for other values."""
    if type(value) in (list, dict):
        return value
    return None if isinstance(value, (*_OPAQUE, list, dict, tuple)) else getattr(value, "__dict__", None)


def _items(table: Any) -> Any:
    return enumerate(table) if isinstance(table, list) else table.items()
