"""Watch what the code that ran has looked up outside the model, so that a later change to it causes a new trace.

    F.gelu = my_gelu                    a function of a module
    nn.Linear.forward = my_forward      an attribute of a class
    library.SCALE = 2                   a global of an installed package
    os.environ["SCALE"] = "2"           an environment variable, or a file

These are noted after the trace and never restored, since a library may fill its own tables as it runs.
"""

from __future__ import annotations

import logging
import os
import stat
import sys
import zlib
from collections.abc import Collection, Iterable, Mapping
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from pipecompile.capture.accessors import Contents, stored_in
from pipecompile.capture.bytecode import names_in
from pipecompile.capture.observer import CallObserver
from pipecompile.capture.places import PLAIN
from pipecompile.capture.python_state import MAX_BYTES, MAX_ITEMS, Snapshot
from pipecompile.compat import surroundings

OBJECT_DEPTH = 2
"""How far a library's global is followed through objects, such as a registry that wraps a dictionary."""


def watch_lookups(snapshot: Snapshot, observer: CallObserver, model: nn.Module) -> None:
    lookups = _Lookups(snapshot, {name for code, _ in observer.functions for name in names_in(code).mentioned})
    for function in observer.functions:
        names = names_in(function.code)
        for chain in names.chains:
            if chain[0] in names.read:
                lookups.add_chain(function.scope, chain, is_users=function.is_users)
    modules = tuple(model.modules())
    for cls in {base for kind in (Tensor, *map(type, modules)) for base in kind.__mro__[:-1]}:
        lookups.add_attributes(cls.__name__, cls, depth=0)
    lookups.finish()

    variables, files = sorted(observer.variables), sorted(observer.files)
    snapshot.watch("", lambda: {"a module's class": tuple(map(type, modules))})
    snapshot.watch("", lambda: {f"the environment variable {name}": os.environ.get(name) for name in variables})
    snapshot.watch("", lambda: {f"the file {path}": _file_stamp(path) for path in files})
    snapshot.watch("", _surroundings)


def watch_constants(snapshot: Snapshot, constants: Iterable[Tensor]) -> None:
    """A write through `.data`, NumPy or shared memory leaves a tensor's version as it was, so the values are checked.

    The smallest come first, up to MAX_BYTES in all.
    """
    checked, total = [], 0
    for tensor in sorted((tensor for tensor in constants if tensor.is_cpu), key=lambda tensor: tensor.nbytes):
        total += tensor.nbytes
        if total <= MAX_BYTES:
            checked.append(tensor)
    snapshot.watch("", lambda: {"a tensor that is neither a parameter nor a buffer": tuple(map(_checksum, checked))})


class _Lookups:
    def __init__(self, snapshot: Snapshot, mentioned: set[str]) -> None:
        self._snapshot = snapshot
        self._mentioned = {name for name in mentioned if not name.startswith("__")} | {"__call__", "forward"}
        self._scopes: dict[int, tuple[Mapping[str, Any], set[str]]] = {}
        self._seen: dict[int, Any] = {}

    def add_chain(self, scope: Mapping[str, Any], chain: tuple[str, ...], is_users: bool) -> None:
        """Follow `a.b.c` from a function's globals, for as long as it leads through modules."""
        for name in chain:
            if name not in scope:
                return
            value, home = scope[name], scope.get("__name__") or ""
            is_infrastructure = home.partition(".")[0] in ("torch", *sys.stdlib_module_names)
            if callable(value) or not is_infrastructure:
                self._scopes.setdefault(id(scope), (scope, set()))[1].add(name)
            if not isinstance(value, ModuleType):
                # The snapshot already has all that the user's own globals lead to.
                if not is_infrastructure and not (is_users and name == chain[0]):
                    self._add_value(f"{home}.{name}", value, OBJECT_DEPTH)
                return
            scope = vars(value)

    def add_attributes(self, path: str, owner: Any, depth: int) -> None:
        read = partial(_mentioned_attributes, owner, self._mentioned)
        self._snapshot.watch(path, read)
        for name, value in read().items():
            self._add_value(f"{path}.{name}", value, depth)

    def finish(self) -> None:
        for scope, names in self._scopes.values():
            self._snapshot.watch(scope.get("__name__") or "", partial(_entries, scope, tuple(names)))

    def _add_value(self, path: str, value: Any, depth: int) -> None:
        if id(value) in self._seen or isinstance(value, (*PLAIN, FunctionType, ModuleType, logging.Logger, Tensor)):
            return
        self._seen[id(value)] = value
        if isinstance(value, (dict, list, set)):
            if len(value) <= MAX_ITEMS:
                self._snapshot.watch(path, partial(stored_in, value))
        elif depth and type(value).__module__.partition(".")[0] not in ("torch", "typing", "threading"):
            for owner in (value,) if isinstance(value, type) else (value, *type(value).__mro__[:-1]):
                if isinstance(getattr(owner, "__dict__", None), Mapping):
                    self.add_attributes(path, owner, depth - 1)


def _entries(scope: Mapping[str, Any], names: Iterable[str]) -> Contents:
    return {name: scope.get(name) for name in names}


def _mentioned_attributes(owner: Any, mentioned: Collection[str]) -> Contents:
    return {name: value for name, value in vars(owner).items() if name in mentioned}


def _file_stamp(path: str) -> tuple[int, ...] | None:
    """Of a folder, a device or a file such as those in /proc, only that it exists."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return (
        (status.st_ino, status.st_mtime_ns, status.st_size) if stat.S_ISREG(status.st_mode) and status.st_size else ()
    )


def _checksum(tensor: Tensor) -> int:
    with torch.no_grad():
        dense = tensor.detach().resolve_conj().resolve_neg().flatten()
        if dense.stride(0) != 1:
            dense = dense.clone(memory_format=torch.contiguous_format)
        return zlib.crc32(dense.view(torch.uint8).numpy().data)


def _surroundings() -> Contents:
    return {
        "a global module hook": tuple(map(_behavior, surroundings.global_module_hooks())),
        "a saved-tensors hook": tuple(map(_behavior, surroundings.saved_tensors_hooks())),
        "a torch function mode": tuple(map(_behavior, surroundings.function_modes())),
        "a dispatch mode": tuple(map(type, surroundings.dispatch_modes())),
    }


def _behavior(value: Any, depth: int = 3) -> Any:
    """A hook or a mode as its code and its settings, so that one that is made anew for each step counts as the same."""
    if isinstance(value, (*PLAIN, Tensor, type, nn.Module)) or not depth:
        return value
    kind: object
    parts: Iterable[Any]
    if isinstance(value, FunctionType):
        cells = [cell.cell_contents for cell in value.__closure__ or () if cell != type(cell)()]
        kind, parts = value.__code__, [*cells, *(value.__defaults__ or ())]
    elif isinstance(value, MethodType):
        kind, parts = value.__func__.__code__, [value.__self__]
    elif isinstance(value, partial):
        kind, parts = value.func, [*value.args, *value.keywords.values()]
    elif isinstance(value, (tuple, list, dict)):
        kind, parts = type(value), value.values() if isinstance(value, dict) else value
    elif hasattr(value, "__dict__"):
        kind, parts = type(value), vars(value).values()
    else:
        return value
    return kind, *(_behavior(part, depth - 1) for part in parts)
