"""Watch the Python state that a trace bakes in: modes, hooks, attributes, closures and globals."""

from __future__ import annotations

import array
import contextvars
import ctypes
import enum
import logging
import operator
import random
import sys
import types
import zlib
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import partial
from itertools import chain, filterfalse
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from pipecompile.capture import accessors
from pipecompile.capture.accessors import Contents
from pipecompile.capture.bytecode import names_in
from pipecompile.capture.function_caches import clear_traced_caches
from pipecompile.capture.places import (
    MAX_DEPTH,
    PLAIN,
    DictionaryWatch,
    Holder,
    Place,
    Unwatched,
    changed_in,
    identical,
    join_path,
)
from pipecompile.compat import lightning, model_config
from pipecompile.compat.modules import OPERATOR_TYPES
from pipecompile.compat.tracing import SYMBOLIC, for_real
from pipecompile.utils.libraries import is_users_code

MAX_ITEMS = 10_000
"""The contents of a larger container or array are watched only if the running code names it."""
MAX_BYTES = 2**24
"""Even then they are not if it is larger than this, as a check before each step would take too long."""

_BYTES_PER_ITEM = 64
"""Comparing an item of a container takes about as long as a checksum of this many bytes."""
_GROUP = 256
"""How many dictionaries are compared at once."""

_COMPUTING_NAMES = frozenset({"getattr", "hasattr", "setattr", "attrgetter", "vars", "__dict__"})
"""Code that has one of these may reach an attribute without naming it."""
_ANY_NAME = "<any>"
"""Counts as mentioned once such code of the user's runs."""

_RANDOM = (random.Random, np.random.RandomState, np.random.Generator)
_BUFFERS = (bytearray, array.array, ctypes.Array, ctypes.c_int.__mro__[1])
_CODE: tuple[type, ...] = (nn.Module, type, types.FunctionType, types.MethodType, types.ModuleType, *_RANDOM)

# The functions of both modules are the bound methods of one generator.
_PYTHONS_GENERATOR = vars(random)["getstate"].__self__
_NUMPYS_GENERATOR = vars(np.random)["get_state"].__self__

_Reached = tuple[str, Any, int]
"""An object to visit: its path, itself, and its depth as MAX_DEPTH counts it."""


class _Deferred(NamedTuple):
    """Something deep or large, which is watched once running code mentions this name."""

    name: str
    watch: Callable[[], Iterable[_Reached]]
    is_lightnings: bool = False


class Snapshot:
    """What can be reached from the model and the loss function, at one moment.

    Checking it costs no second walk: if a path leads somewhere new, a holder along the old path has changed.
    """

    def __init__(self, roots: Mapping[str, Any], follows_code: bool = True) -> None:
        """Without `follows_code` it stops at modules, classes, functions and generators."""
        self._names: list[tuple[Any, Mapping[str, Any], list[str]]] = []
        """The watched names of each class or module: its importable owner if it has one, its scope, and the names."""
        self._tensors: list[tuple[str, Tensor]] = []
        self._holders: list[Holder] = []
        self._quick_look: tuple[int, list[DictionaryWatch], list[Holder]] | None = None
        """For this many holders: those that are dictionaries, and the others."""
        self._seen: dict[int, Any] = {}
        self.meta_constants: dict[int, str] = {}
        """The paths, by id, of the tensors on the meta device that are neither parameters nor buffers."""
        self._state: set[int] = set()
        """The ids of the parameters and buffers. Their values live on the ranks, so no graph depends on them."""
        if (model := roots.get("model")) is not None:
            self._state.update(map(id, (*model.parameters(), *model.buffers())))

        self._deferred: list[_Deferred] = []
        self._by_name: list[tuple[str, dict[str, Any]]] = []
        """The paths and attributes of objects of which only those are watched that the running code names."""
        self._lightning_names: set[str] = set()
        """Those of the running code that may be about a LightningModule or a metric."""
        self._mentioned: set[str] = set()
        self._read: set[str] = set()
        """The names that the running code has, and those of them whose values it may use."""
        self._watched_names: dict[int, set[str]] = {}
        """By the id of their scope."""
        self.too_large: list[str] = []
        """The paths of the containers and arrays that the running code names, and whose contents are not watched."""

        self._ignored: tuple[type, ...] = (*PLAIN, *SYMBOLIC, Unwatched, logging.Logger, *OPERATOR_TYPES)
        if not follows_code:
            self._ignored += _CODE
        self._walk((path, value, 0) for path, value in roots.items())

    def extend(self, code: types.CodeType, scope: dict[str, Any]) -> None:
        """Also watch what code with these globals can reach. Call this before it runs for the first time."""

        def walk() -> None:
            self._mentioned |= names_in(code).mentioned
            self._read |= names_in(code).read
            if id(code) not in self._seen:
                self._walk(self._visit_code(code, scope, 0))
            if lightning.may_use_objects(scope.get("__name__") or ""):
                self._follow_lightning(code, scope)
            while named := [entry for entry in self._deferred if self._is_due(entry)]:
                self._deferred = [entry for entry in self._deferred if not self._is_due(entry)]
                for entry in named:
                    self._walk(entry.watch())

        for_real(walk)

    def _is_due(self, entry: _Deferred) -> bool:
        return entry.name in (self._lightning_names if entry.is_lightnings else self._mentioned)

    def _follow_lightning(self, code: types.CodeType, scope: dict[str, Any]) -> None:
        names = names_in(code).mentioned
        self._lightning_names |= names
        if names & _COMPUTING_NAMES and is_users_code(code.co_filename, scope.get("__name__")):
            self._lightning_names.add(_ANY_NAME)
        for path, attributes in list(self._by_name):
            self._walk(self._watch_names(path, attributes, sorted(names), 0))

    def watch(self, path: str, read: Callable[[], Contents]) -> None:
        """Also report a change in what this function returns."""
        self._watch(path, read, None, 0)

    def reaches(self, value: Any) -> bool:
        return id(value) in self._seen

    def reaches_memory(self, array: np.ndarray) -> bool:
        return any(isinstance(seen, np.ndarray) and np.may_share_memory(seen, array) for seen in self._seen.values())

    def _walk(self, roots: Iterable[_Reached]) -> None:
        pending = deque(roots)
        while pending:
            path, value, depth = pending.popleft()
            if not isinstance(value, self._ignored) and id(value) not in self._seen and not _is_our_patch(value):
                self._seen[id(value)] = value
                pending.extend(self._visit(path, value, depth))

    def tensors(self) -> list[tuple[str, Tensor]]:
        """All that it reaches, each with its path."""
        return self._tensors

    def globals(self) -> tuple[tuple[Any, str, Any], ...]:
        """The data that the user's code finds in classes, and in modules that a worker would import afresh."""
        found = []
        for owner, scope, names in self._names:
            if owner is not None and not isinstance(owner, enum.EnumType):
                found += [(owner, name, scope[name]) for name in names if name in scope and _is_data(scope[name])]
        return tuple(found)

    def change(self, loosely: bool = False, within: str | None = None) -> str | None:
        """The path of something that is no longer as it was. `loosely` lets one tensor replace another.

        `within` is a path that an earlier snapshot gave; only what leads there is looked at.
        """
        holders = self._holders
        if within is None and next(changed_in(self._suspects(), loosely), None) is None:
            return None
        if within is not None:
            holders = [holder for holder in holders if within.startswith(holder.path)]
        return next((place.path for place in changed_in(holders, loosely)), None)

    def change_for_reader(self) -> str | None:
        """As `change`, for code that writes no state. To that, an equal list is as good as the one that it replaces."""
        if all(place.holds_equal_list for place in changed_in(self._suspects(), loosely=False)):
            return None
        return next(place.path for place in changed_in(self._holders, loosely=False) if not place.holds_equal_list)

    def _suspects(self) -> Iterator[Holder]:
        """The holders that a quick look does not show to be unchanged."""
        if self._quick_look is None or self._quick_look[0] != len(self._holders):
            whole = [holder for holder in self._holders if _is_whole_dictionary(holder)]
            groups = [DictionaryWatch(whole[start : start + _GROUP]) for start in range(0, len(whole), _GROUP)]
            self._quick_look = len(self._holders), groups, list(filterfalse(_is_whole_dictionary, self._holders))
        _, groups, others = self._quick_look
        return chain(others, *(group.holders for group in groups if not group.is_untouched()))

    def changed_places(self) -> list[Place]:
        """All that are no longer as they were, and that `restore` would put back."""
        return list(dict.fromkeys(changed_in([holder for holder in self._holders if holder.write], loosely=False)))

    def restore(self) -> None:
        for holder in reversed(self._holders):  # where two overlap, the first knows the oldest value
            if holder.write is not None and not identical(holder.read(), holder.saved):
                holder.write(holder.saved)
        clear_traced_caches(self._seen.values())

    def _watch(
        self,
        path: str,
        read: Callable[[], Contents],
        write: Callable[[Contents], Any] | None,
        depth: int,
        owner: Any = None,
    ) -> Iterator[_Reached]:
        """Note what something mutable holds now, and return what that leads to."""
        saved = dict(read())
        self._holders.append(Holder(path, read, write, saved, owner))
        return ((join_path(path, key), item, depth) for key, item in saved.items() if not isinstance(item, PLAIN))

    def _visit(self, path: str, value: Any, depth: int) -> Iterable[_Reached]:
        """Start watching one object, and return what it leads to."""
        if isinstance(value, Tensor):
            self._tensors.append((path, value))
            if value.is_meta and id(value) not in self._state:
                self.meta_constants[id(value)] = path
            traits = accessors.state_traits if id(value) in self._state else accessors.constant_traits
            return self._watch(path, partial(traits, value), None, depth)
        if isinstance(value, _RANDOM):
            write = partial(accessors.reseed, value)
            self._watch(path, lambda: {"state": accessors.generator_state(value)}, write, depth, value)
            return ()
        if isinstance(value, np.ndarray):
            return self._visit_array(path, value)
        if isinstance(value, _BUFFERS):  # a `multiprocessing.Value` holds one
            memory: Any = value
            return self._defer(path, lambda: {"values": zlib.crc32(memory)}, memoryview(memory).nbytes)
        if isinstance(value, contextvars.ContextVar):
            return self._watch(path, lambda: {"value": value.get(None)}, None, depth)
        if isinstance(value, (dict, list, deque, set, tuple, frozenset)):
            return self._visit_container(path, value, depth)
        if isinstance(value, types.FunctionType):
            return self._visit_function(path, value, depth)
        if isinstance(value, types.MethodType):
            return [(path, value.__self__, depth), (path, value.__func__, depth)]
        if isinstance(value, partial):
            return [(path, part, depth) for part in (value.func, value.args, value.keywords)]
        if isinstance(value, (staticmethod, classmethod, property)):
            return [(path, value.fget if isinstance(value, property) else value.__func__, depth)]
        if isinstance(value, type):
            return self._visit_class(value, depth)
        if isinstance(value, Iterator):
            return self._watch(path, lambda: {"position": (repr(value), operator.length_hint(value))}, None, depth)
        if lightning.is_metric(type(value)):
            return self._visit_metric(path, value)
        if lightning.keeps_books(type(value)) and hasattr(value, "__dict__"):
            return self._visit_by_name(path, value)
        if model_config.is_config(value) and depth < MAX_DEPTH:
            return self._visit_config(path, value, depth + 1)
        return self._visit_object(path, value, depth)

    def _visit_config(self, path: str, config: Any, depth: int) -> Iterable[_Reached]:
        """Saving a model rewrites a few fields, which must cost no trace unless the code may read another value."""
        for name in model_config.REWRITTEN_BY_SAVING:
            read = partial(model_config.rewritten_value, config, name)
            self._deferred.append(_Deferred(name, partial(self._watch, path, read, None, 0)))
        others = self._watch_all_but(path, vars(config), model_config.REWRITTEN_BY_SAVING, depth)
        return [*others, (path, type(config), depth)]

    def _watch_all_but(
        self, path: str, attributes: dict[str, Any], ignored: Collection[str], depth: int
    ) -> Iterator[_Reached]:
        def read() -> Contents:
            return {name: item for name, item in attributes.items() if name not in ignored}

        def write(saved: Contents) -> None:
            for name in read().keys() - saved.keys():
                del attributes[name]
            attributes.update(saved)

        return self._watch(path, read, write, depth, attributes)

    def _visit_metric(self, path: str, metric: nn.Module) -> Iterable[_Reached]:
        """Its state changes at every step, and the model that holds it seldom uses it."""
        names = [name for name in path.split(".") if not name.isdigit()]

        def watch_rest() -> Iterable[_Reached]:
            return [*self._watch_all_but(path, vars(metric), lightning.MODULE_ATTRIBUTES, 0), (path, type(metric), 0)]

        for name in (*names[-1:], lightning.METRIC_CACHE):
            self._deferred.append(_Deferred(name, watch_rest, is_lightnings=True))
        return self._watch_names(path, vars(metric), list(lightning.MODULE_ATTRIBUTES), 0)

    def _visit_by_name(self, path: str, value: Any) -> Iterable[_Reached]:
        """A LightningModule holds the training loop's counts and lists beside the model's own settings."""
        attributes = vars(value)
        self._by_name.append((path, attributes))
        self._watched_names.setdefault(id(attributes), set()).add(lightning.DEVICE)  # every trace sees the ranks'
        if isinstance(value, nn.Module):
            ignored = {*lightning.LOOP_ATTRIBUTES, *lightning.MODULE_ATTRIBUTES}
            watch_rest = partial(self._watch_all_but, path, attributes, ignored, 0)
            self._deferred.append(_Deferred(_ANY_NAME, watch_rest, is_lightnings=True))
        names = sorted({*self._lightning_names, *lightning.MODULE_ATTRIBUTES})
        return [*self._watch_names(path, attributes, names, 0), (path, type(value), 0)]

    def _visit_object(self, path: str, value: Any, depth: int) -> Iterable[_Reached]:
        depth = 0 if isinstance(value, nn.Module) else depth + 1
        if isinstance(value, types.ModuleType):
            return ()
        has_dict, slots = isinstance(getattr(value, "__dict__", None), dict), _slots(type(value))
        if depth > MAX_DEPTH:
            for name in vars(value) if has_dict else ():
                watch = partial(self._watch_names, path, vars(value), [name], depth)
                self._deferred.append(_Deferred(name, watch))
            for name in slots:
                self._deferred.append(_Deferred(name, partial(self._watch_slots, path, value, [name], depth)))
            return ()
        found = [(path, vars(value), depth)] if has_dict else []
        if slots:
            found += self._watch_slots(path, value, slots, depth)
        return [*found, (path, type(value), depth)]

    def _watch_slots(self, path: str, value: Any, slots: list[str], depth: int) -> Iterator[_Reached]:
        write = partial(accessors.write_slots, value)
        return self._watch(path, lambda: accessors.read_slots(value, slots), write, depth, value)

    def _visit_array(self, path: str, value: np.ndarray) -> Iterable[_Reached]:
        if value.size >= MAX_ITEMS:
            return self._defer(path, lambda: {"values": zlib.crc32(value.tobytes())}, value.nbytes)
        write = None if value.dtype.hasobject else partial(accessors.write_array, value)
        return self._watch(path, lambda: {"values": value.tobytes()}, write, 0, value)

    def _defer(self, path: str, read: Callable[[], Contents], size: int) -> Iterable[_Reached]:
        """Watch the contents of something of `size` bytes, if the running code names it."""

        def watch() -> Iterable[_Reached]:
            if size > MAX_BYTES:
                self.too_large.append(path)
            else:
                self.watch(path, read)
            return ()

        names = [name for name in path.split(".") if not name.isdigit() and name != "_obj"]
        self._deferred.append(_Deferred(names[-1] if names else "", watch))
        return ()

    def _visit_container(self, path: str, value: Any, depth: int) -> Iterable[_Reached]:
        is_large = len(value) > MAX_ITEMS
        if isinstance(value, (tuple, frozenset)):
            return [] if is_large else [(join_path(path, index), item, depth) for index, item in enumerate(value)]
        read = partial(accessors.stored_in, value)
        if is_large:
            self.watch(path, lambda: {"length": len(value)})
            return self._defer(path, read, _BYTES_PER_ITEM * len(value))
        return self._watch(path, read, partial(accessors.refill, value), depth, value)

    def _visit_class(self, cls: type, depth: int) -> Iterator[_Reached]:
        if _is_users_class(cls):
            read = partial(accessors.class_attributes, cls)
            self._names.append((cls, vars(cls), list(read())))
            yield from self._watch(cls.__name__, read, partial(accessors.write_class, cls), depth, cls)
            yield from ((base.__name__, base, depth) for base in cls.__bases__)

    def _visit_function(self, path: str, function: types.FunctionType, depth: int) -> Iterator[_Reached]:
        if hasattr(function, "__wrapped__"):
            yield path, function.__wrapped__, depth
        code = function.__code__
        if not is_users_code(code.co_filename, function.__module__):
            return
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            read, write = partial(accessors.read_cell, name, cell), partial(accessors.write_cell, name, cell)
            yield from self._watch("", read, write, depth, cell)
        yield from ((path, part, depth) for part in (function.__defaults__, function.__kwdefaults__))
        if vars(function):
            yield function.__name__, vars(function), depth
        yield from self._visit_code(code, function.__globals__, depth, _importable_home(function))

    def _visit_code(
        self, code: types.CodeType, scope: dict[str, Any], depth: int, home: types.ModuleType | None = None
    ) -> Iterator[_Reached]:
        """Of a library's globals this takes only its counters, and `lookups.py` the others."""
        names = names_in(code)
        if not is_users_code(code.co_filename, scope.get("__name__")):
            for name in names.stored:
                if type(scope.get(name)) in (int, float):
                    self._watch_counter(scope, name)
            return
        self._seen[id(code)] = code
        used = [name for name in names.globals if name in scope or name in names.stored]
        yield from self._watch_names("", scope, used, depth, home)
        modules = {name: scope.get(name) for name in used} | {name: sys.modules.get(name) for name in names.imported}
        for name, module in modules.items():
            if isinstance(module, types.ModuleType) and is_users_code(
                vars(module).get("__file__", ""), module.__name__
            ):
                attributes = [attribute for attribute in names.mentioned if attribute in vars(module)]
                yield from self._watch_names(name, vars(module), attributes, depth, module)

    def _watch_counter(self, scope: dict[str, Any], name: str) -> None:
        """A library may count its calls. The count seems to stand still, unless running code uses it."""
        start = scope[name]

        def read() -> Contents:
            return {name: scope.get(name) if name in self._read else start}

        self._watch(scope.get("__name__") or "", read, scope.update, 0, scope)

    def _watch_names(
        self, path: str, scope: dict[str, Any], names: list[str], depth: int, home: types.ModuleType | None = None
    ) -> Iterator[_Reached]:
        """Watch some of the entries of a module or of an object. `home` is the module, if a worker would import it."""
        self._names.append((home, scope, names))
        watched = self._watched_names.setdefault(id(scope), set())
        names = [name for name in names if name not in watched and not _is_our_patch(scope.get(name))]
        watched.update(names)
        if not names:
            return iter(())

        def write(saved: Contents) -> None:
            for name in names:
                if name in saved:
                    scope[name] = saved[name]
                else:
                    scope.pop(name, None)

        return self._watch(path, lambda: {name: scope[name] for name in names if name in scope}, write, depth, scope)


def global_random_state() -> dict[str, Any]:
    """Roots for the generators behind `random.random()` and `numpy.random.rand()`."""
    return {"random": _PYTHONS_GENERATOR, "numpy.random": _NUMPYS_GENERATOR}


def _is_whole_dictionary(holder: Holder) -> bool:
    return type(holder.owner) in (dict, OrderedDict) and getattr(holder.read, "func", None) is accessors.stored_in


def _importable_home(function: types.FunctionType) -> types.ModuleType | None:
    """The module whose globals a function uses, if a worker would import it."""
    module = sys.modules.get(function.__module__)
    if module is None or function.__module__ == "__main__" or vars(module) is not function.__globals__:
        return None
    return module


def _is_our_patch(value: Any) -> bool:
    """Whether it is in a global or an attribute only while the model is traced."""
    is_function = type(value) is types.FunctionType
    home = value.__globals__.get("__name__") if is_function else type(value).__module__
    return (home or "").startswith("pipecompile.capture.")


def _is_data(value: Any) -> bool:
    """Whether a global or a class attribute is neither code, a descriptor, a module nor a logger."""
    is_code = callable(value) or hasattr(value, "__get__")
    return not is_code and not isinstance(value, (types.ModuleType, logging.Logger))


def _slots(cls: type) -> list[str]:
    """The attributes that instances of the user's classes keep outside a `__dict__`."""
    slots = []
    for base in cls.__mro__:
        if "__slots__" in vars(base) and _is_users_class(base):
            slots += [name for name, item in vars(base).items() if isinstance(item, types.MemberDescriptorType)]
    return slots


def _is_users_class(cls: type) -> bool:
    return is_users_code(getattr(sys.modules.get(cls.__module__), "__file__", None), cls.__module__)
