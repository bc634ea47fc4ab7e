"""The places in which Python state lives, and whether they still hold what they held."""

from __future__ import annotations

import operator
import pickle
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pipecompile.capture.accessors import Contents, GeneratorState
from pipecompile.compat.modules import TABLES
from pipecompile.compat.tracing import SYMBOLIC

MAX_DEPTH = 3
"""How many objects other than modules, functions and containers a path may pass through.

Beyond that, only the attributes are watched that the running code names.
"""
MISSING: Any = object()
"""What a place holds that does not exist."""
PLAIN = (bool, int, float, complex, str, bytes, type(None), np.generic, torch.dtype, torch.device)


class Unwatched:
    """Objects of this class are invisible to a snapshot."""


@dataclass(frozen=True)
class Holder:
    """Something mutable, with what it held."""

    path: str
    read: Callable[[], Contents]
    write: Callable[[Contents], Any] | None
    saved: Contents
    owner: Any = None
    """The object that holds it, by which two snapshots know the same holder."""


@dataclass(frozen=True)
class Place:
    """One attribute, item or variable. The places of different snapshots are equal if they are the same in memory."""

    owner: int
    key: Any
    holder: Holder = field(compare=False)

    @property
    def path(self) -> str:
        return join_path(self.holder.path, self.key)

    def get(self) -> Any:
        return self.holder.read().get(self.key, MISSING)

    def holds(self, value: Any) -> bool:
        return _same(self.get(), value, loosely=False)

    @property
    def holds_equal_list(self) -> bool:
        """Whether another list of the same plain items has replaced the one that was here."""
        new, old = self.get(), self.holder.saved.get(self.key, MISSING)
        are_lists = type(new) is type(old) is list and all(isinstance(item, PLAIN) for item in new)
        return are_lists and _same(tuple(new), tuple(old), loosely=False)


def assign(values: Mapping[Place, Any]) -> None:
    """Put values in places. Those of one container go in together, since a list's keys are its indices."""
    contents: dict[int, tuple[Holder, Contents]] = {}
    for place, value in values.items():
        holder = place.holder
        key = place.owner if isinstance(holder.owner, (list, deque)) else id(holder)
        contents.setdefault(key, (holder, dict(holder.read())))[1][place.key] = value
    for holder, items in contents.values():
        assert holder.write is not None
        holder.write({key: item for key, item in items.items() if item is not MISSING})


class DictionaryWatch:
    """Holders that are whole dictionaries. A model has thousands, so they are compared without a loop in Python."""

    def __init__(self, holders: Sequence[Holder]) -> None:
        self.holders = holders
        self._dictionaries = [holder.owner for holder in holders]
        self._lengths = [len(holder.saved) for holder in holders]
        self._keys = [key for holder in holders for key in holder.saved]
        self._values = [value for holder in holders for value in holder.saved.values()]

    def is_untouched(self) -> bool:
        if list(map(len, self._dictionaries)) != self._lengths:
            return False
        filled = list(filter(None, self._dictionaries))
        keys, values = chain.from_iterable(map(dict.keys, filled)), chain.from_iterable(map(dict.values, filled))
        return all(map(operator.is_, keys, self._keys)) and all(map(operator.is_, values, self._values))


def changed_in(holders: Iterable[Holder], loosely: bool) -> Iterator[Place]:
    for holder in holders:
        now, saved = holder.read(), holder.saved
        if len(now) == len(saved) and (not now or identical(now, saved)):
            continue
        now, saved = _visible(now), _visible(saved)
        for key in saved | now:
            if key not in now or key not in saved or not _same(now[key], saved[key], loosely):
                yield Place(id(holder.owner), key, holder)


def identical(now: Contents, saved: Contents) -> bool:
    return now.keys() == saved.keys() and all(map(operator.is_, now.values(), saved.values()))


def _visible(contents: Contents) -> Contents:
    return {key: item for key, item in contents.items() if not isinstance(item, Unwatched)}


def _same(new: Any, old: Any, loosely: bool, depth: int = 0) -> bool:
    """Whether a value is as it was. `loosely`, any two tensors are the same, and so are objects that hold the same."""
    if new is old or (loosely and isinstance(new, Tensor) and isinstance(old, Tensor)):
        return True
    if loosely and type(new) is int and isinstance(old, SYMBOLIC):  # the model has fixed that size since
        return repr(new) == repr(old)
    if type(new) is not type(old):
        return False
    if isinstance(new, (*PLAIN, types.MethodType)):  # each look-up of a method makes a new object
        return bool(new == old)
    if isinstance(new, GeneratorState):
        return pickle.dumps(new.state) == pickle.dumps(old.state)  # it may hold arrays
    if isinstance(new, SYMBOLIC):
        return repr(new) == repr(old)
    if isinstance(new, tuple) or (loosely and isinstance(new, list)):
        if len(new) == len(old) and all(map(operator.is_, new, old)):
            return True
        return len(new) == len(old) and all(_same(a, b, loosely, depth) for a, b in zip(new, old, strict=True))
    if not loosely or depth > MAX_DEPTH:
        return loosely
    new, old = (item if isinstance(item, dict) else getattr(item, "__dict__", {}) for item in (new, old))
    return _same(tuple(new.items()), tuple(old.items()), loosely, depth + 1)


def join_path(path: str, key: Any) -> str:
    return path if str(key) in TABLES else f"{path}.{key}".lstrip(".")
