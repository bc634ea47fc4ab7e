"""Watch the Python state that a trace bakes in: modes, hooks, attributes, closures and globals."""

from __future__ import annotations

import dis
import enum
import functools
import logging
import operator
import pickle
import random
import sys
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pipecompile.capture.libraries import is_installed
from pipecompile.compat.modules import TABLES
from pipecompile.compat.tracing import SYMBOLIC, gradient_hooks, has_accumulation_hooks, is_wrapped, version

MAX_DEPTH = 3
"""How many objects other than modules, functions and containers a path may pass through."""
MAX_ITEMS = 10_000
"""Of a larger container only the length is watched."""

_PLAIN = (bool, int, float, complex, str, bytes, type(None), np.generic, torch.dtype, torch.device)
_RANDOM = (random.Random, np.random.RandomState, np.random.Generator)
_CODE: tuple[type, ...] = (nn.Module, type, types.FunctionType, types.MethodType, types.ModuleType, *_RANDOM)

# The functions of both modules are the bound methods of one generator.
_PYTHONS_GENERATOR = vars(random)["getstate"].__self__
_NUMPYS_GENERATOR = vars(np.random)["get_state"].__self__

Contents = dict[Any, Any]
_Reached = tuple[str, Any, int]
"""An object to visit: its path, itself, and its depth as MAX_DEPTH counts it."""


class Unwatched:
    """Objects of this class are invisible to a snapshot."""


@dataclass(frozen=True)
class _Holder:
    """Something mutable, with what it held."""

    path: str
    read: Callable[[], Contents]
    write: Callable[[Contents], Any] | None
    saved: Contents


class Snapshot:
    """What can be reached from the model and the loss function, at one moment.

    Checking it costs no second walk: if a path leads somewhere new, a holder along the old path has changed.
    """

    def __init__(self, roots: Mapping[str, Any], follows_code: bool = True) -> None:
        """Without `follows_code` it stops at modules, classes, functions and generators."""
        self._names: list[tuple[Any, Mapping[str, Any], list[str]]] = []
        """The watched names of each class or module: its importable owner if it has one, its scope, and the names."""
        self._tensors: list[tuple[str, Tensor]] = []
        self._holders: list[_Holder] = []
        self._seen: dict[int, Any] = {}
        self.meta_constants: dict[int, str] = {}
        """The paths, by id, of the tensors on the meta device that are neither parameters nor buffers."""
        self._state: set[int] = set()
        """The ids of the parameters and buffers. Their values live on the ranks, so no graph depends on them."""
        if (model := roots.get("model")) is not None:
            self._state.update(map(id, (*model.parameters(), *model.buffers())))

        ignored: tuple[type, ...] = (*_PLAIN, *SYMBOLIC, Unwatched, logging.Logger)
        if not follows_code:
            ignored += _CODE
        pending = deque((path, value, 0) for path, value in roots.items())
        while pending:
            path, value, depth = pending.popleft()
            if not isinstance(value, ignored) and id(value) not in self._seen:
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
                found += [(owner, name, scope[name]) for name in names if _is_data(scope[name])]
        return tuple(found)

    def change(self, loosely: bool = False, within: str | None = None) -> str | None:
        """The path of something that is no longer as it was. `loosely` lets one tensor replace another.

        `within` is a path that an earlier snapshot gave; only what leads there is looked at.
        """
        holders = self._holders
        if within is not None:
            holders = [holder for holder in holders if within.startswith(holder.path)]
        for holder in holders:
            now, saved = holder.read(), holder.saved
            if len(now) == len(saved) and (not now or _identical(now, saved)):
                continue
            now = _visible(now)
            for key in (*saved, *now):
                if key not in now or key not in saved or not _same(now[key], saved[key], loosely):
                    return _join(holder.path, key)
        return None

    def restore(self) -> None:
        for holder in self._holders:
            if holder.write is not None and not _identical(holder.read(), holder.saved):
                holder.write(holder.saved)

    def _watch(
        self, path: str, read: Callable[[], Contents], write: Callable[[Contents], Any] | None, depth: int
    ) -> Iterator[_Reached]:
        """Note what something mutable holds now, and return what that leads to."""
        saved = dict(read())
        self._holders.append(_Holder(path, read, write, saved))
        return ((_join(path, key), item, depth) for key, item in saved.items() if not isinstance(item, _PLAIN))

    def _visit(self, path: str, value: Any, depth: int) -> Iterable[_Reached]:
        """Start watching one object, and return what it leads to."""
        if isinstance(value, Tensor):
            self._tensors.append((path, value))
            if value.is_meta and id(value) not in self._state:
                self.meta_constants[id(value)] = path
            traits = _state_traits if id(value) in self._state else _constant_traits
            return self._watch(path, functools.partial(traits, value), None, depth)
        if isinstance(value, _RANDOM):
            self._watch(path, lambda: {"state": _random_state(value)}, functools.partial(_reseed, value), depth)
            return ()
        if isinstance(value, np.ndarray):
            if value.size >= MAX_ITEMS:
                return ()
            return self._watch(path, lambda: {"values": value.tobytes()}, None, depth)
        if isinstance(value, (dict, list, deque, set, tuple, frozenset)):
            return self._visit_container(path, value, depth)
        if isinstance(value, types.FunctionType):
            return self._visit_function(path, value, depth)
        if isinstance(value, types.MethodType):
            return [(path, value.__self__, depth), (path, value.__func__, depth)]
        if isinstance(value, functools.partial):
            return [(path, part, depth) for part in (value.func, value.args, value.keywords)]
        if isinstance(value, (staticmethod, classmethod, property)):
            return [(path, value.fget if isinstance(value, property) else value.__func__, depth)]
        if isinstance(value, type):
            return self._visit_class(value, depth)
        if isinstance(value, Iterator):
            return self._watch(path, lambda: {"position": (repr(value), operator.length_hint(value))}, None, depth)
        return self._visit_object(path, value, depth)

    def _visit_object(self, path: str, value: Any, depth: int) -> Iterable[_Reached]:
        depth = 0 if isinstance(value, nn.Module) else depth + 1
        if isinstance(value, types.ModuleType) or depth > MAX_DEPTH:
            return ()
        found = [(path, vars(value), depth)] if isinstance(getattr(value, "__dict__", None), dict) else []
        if slots := _slots(type(value)):
            found += self._watch(path, lambda: _read_slots(value, slots), functools.partial(_write_slots, value), depth)
        return [*found, (path, type(value), depth)]

    def _visit_container(self, path: str, value: Any, depth: int) -> Iterable[_Reached]:
        if len(value) > MAX_ITEMS:
            return self._watch(path, lambda: {"length": len(value)}, None, depth)
        if isinstance(value, (tuple, frozenset)):
            return [(_join(path, index), item, depth) for index, item in enumerate(value)]
        if isinstance(value, dict):
            return self._watch(path, lambda: value, functools.partial(_refill, value), depth)
        return self._watch(path, lambda: dict(enumerate(value)), functools.partial(_refill, value), depth)

    def _visit_class(self, cls: type, depth: int) -> Iterator[_Reached]:
        if _is_users_class(cls):
            names = [name for name in vars(cls) if name == "__call__" or not name.startswith(("__", "_abc"))]
            yield from self._watch_names(cls.__name__, vars(cls), names, functools.partial(setattr, cls), depth, cls)
            yield from ((base.__name__, base, depth) for base in cls.__bases__)

    def _visit_function(self, path: str, function: types.FunctionType, depth: int) -> Iterator[_Reached]:
        if hasattr(function, "__wrapped__"):
            yield path, function.__wrapped__, depth
        code, scope = function.__code__, function.__globals__
        if not _is_users(code.co_filename, function.__module__):
            return
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        if cells:
            yield from self._watch(
                "", functools.partial(_read_cells, cells), functools.partial(_write_cells, cells), depth
            )
        yield path, function.__defaults__, depth
        loaded, attributes = _names_used(code)
        yield from self._watch_names("", scope, loaded, scope.__setitem__, depth, _importable_home(function))
        for name in loaded:
            module = scope.get(name)
            if isinstance(module, types.ModuleType) and _is_users(vars(module).get("__file__", ""), module.__name__):
                yield from self._watch_names(name, vars(module), attributes, vars(module).__setitem__, depth, module)

    def _watch_names(
        self,
        path: str,
        scope: Mapping[str, Any],
        names: Iterable[str],
        assign: Callable[[str, Any], None],
        depth: int,
        owner: Any,
    ) -> Iterator[_Reached]:
        present = [name for name in names if name in scope]
        self._names.append((owner, scope, present))

        def write(saved: Contents) -> None:
            for name, item in saved.items():
                assign(name, item)

        return self._watch(path, lambda: {name: scope.get(name) for name in present}, write, depth)


def global_random_state() -> dict[str, Any]:
    """Roots for the generators behind `random.random()` and `numpy.random.rand()`."""
    return {"random": _PYTHONS_GENERATOR, "numpy.random": _NUMPYS_GENERATOR}


def _importable_home(function: types.FunctionType) -> types.ModuleType | None:
    """The module whose globals a function uses, if a worker would import it."""
    module = sys.modules.get(function.__module__)
    if module is None or function.__module__ == "__main__" or vars(module) is not function.__globals__:
        return None
    return module


def _is_data(value: Any) -> bool:
    """Whether a global or a class attribute is neither code, a descriptor, a module nor a logger."""
    is_code = callable(value) or hasattr(value, "__get__")
    return not is_code and not isinstance(value, (types.ModuleType, logging.Logger))


def _identical(now: Contents, saved: Contents) -> bool:
    return now.keys() == saved.keys() and all(map(operator.is_, now.values(), saved.values()))


def _visible(contents: Contents) -> Contents:
    return {key: item for key, item in contents.items() if not isinstance(item, Unwatched)}


def _same(new: Any, old: Any, loosely: bool, depth: int = 0) -> bool:
    """Whether a value is as it was. `loosely`, any two tensors are the same, and so are objects that hold the same."""
    if new is old or (loosely and isinstance(new, Tensor) and isinstance(old, Tensor)):
        return True
    if type(new) is not type(old):
        return False
    if isinstance(new, _PLAIN):
        return bool(new == old)
    if isinstance(new, _RandomState):
        return pickle.dumps(new.state) == pickle.dumps(old.state)  # it may hold arrays
    if isinstance(new, SYMBOLIC):
        return repr(new) == repr(old)
    if isinstance(new, tuple) or (loosely and isinstance(new, list)):
        return len(new) == len(old) and all(_same(a, b, loosely, depth) for a, b in zip(new, old, strict=True))
    if not loosely or depth > MAX_DEPTH:
        return loosely
    new, old = (item if isinstance(item, dict) else getattr(item, "__dict__", {}) for item in (new, old))
    return _same(tuple(new.items()), tuple(old.items()), loosely, depth + 1)


def _join(path: str, key: Any) -> str:
    return path if str(key) in TABLES else f"{path}.{key}".lstrip(".")


def _state_traits(tensor: Tensor) -> Contents:
    return {
        "requires_grad": tensor.requires_grad,
        "dtype": tensor.dtype,
        "shape": tuple(tensor.shape),
        "hooks": (*gradient_hooks(tensor), has_accumulation_hooks(tensor)),
    }


def _constant_traits(tensor: Tensor) -> Contents:
    is_real = not is_wrapped(tensor) and type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return {"requires_grad": tensor.requires_grad, "values": (version(tensor), is_real and tensor.data_ptr())}


def _slots(cls: type) -> list[str]:
    """The attributes that instances of the user's classes keep outside a `__dict__`."""
    slots = []
    for base in cls.__mro__:
        if "__slots__" in vars(base) and _is_users_class(base):
            slots += [name for name, item in vars(base).items() if isinstance(item, types.MemberDescriptorType)]
    return slots


def _read_slots(value: Any, slots: list[str]) -> Contents:
    return {name: getattr(value, name) for name in slots if hasattr(value, name)}


def _write_slots(value: Any, saved: Contents) -> None:
    for name, item in saved.items():
        object.__setattr__(value, name, item)


@dataclass(frozen=True)
class _RandomState:
    state: Any


def _random_state(generator: Any) -> _RandomState:
    if isinstance(generator, np.random.Generator):
        return _RandomState(generator.bit_generator.state)
    return _RandomState(generator.getstate() if isinstance(generator, random.Random) else generator.get_state())


def _reseed(generator: Any, saved: Contents) -> None:
    state = saved["state"].state
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def _refill(container: Any, saved: Contents) -> None:
    container.clear()
    if isinstance(container, dict):
        for key, item in saved.items():
            container[key] = item
    elif isinstance(container, set):
        container.update(saved.values())
    else:
        container.extend(saved.values())


def _read_cells(cells: Mapping[str, types.CellType]) -> Contents:
    return {name: cell.cell_contents for name, cell in cells.items() if cell != types.CellType()}


def _write_cells(cells: Mapping[str, types.CellType], saved: Contents) -> None:
    for name, item in saved.items():
        cells[name].cell_contents = item


def _is_users_class(cls: type) -> bool:
    return _is_users(getattr(sys.modules.get(cls.__module__), "__file__", None), cls.__module__)


def _is_users(file: str | None, module: str | None) -> bool:
    """Whether code is the user's own. Installed libraries' globals and class attributes are taken as fixed."""
    if (module or "").split(".")[0] in ("pipecompile", "torch", *sys.stdlib_module_names):
        return False
    return file is None or not is_installed(file)


@functools.lru_cache(maxsize=1024)
def _names_used(code: types.CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """The globals that code loads, and all the names in it, nested functions included."""
    loaded = {step.argval for step in dis.get_instructions(code) if step.opname in ("LOAD_GLOBAL", "STORE_GLOBAL")}
    names = set(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            inner_loaded, inner_names = _names_used(constant)
            loaded |= inner_loaded
            names |= inner_names
    return frozenset(loaded), frozenset(names)
