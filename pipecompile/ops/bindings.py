"""Find the names that an eager module's code reads: methods, class attributes, globals and closure variables."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache, partial
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from torch import nn

from pipecompile.ir.closures import CapturedObject, FunctionTemplate


class BoundName(NamedTuple):
    path: str
    """As in "my_model.Block.forward". It is the same in every process."""
    is_users: bool
    """Whether it lies in the user's own code, and not in an installed library."""
    read: Callable[[], Any]


def bindings(references: Iterable[Any], is_users: Callable[[str], bool]) -> list[BoundName]:
    """Start at `forward` of the classes among `references`, and at the functions among them.

    `is_users` tells that of a Python module, by its name. Calls are followed within the user's code, and within the
    files that define those classes.
    """
    return _Search(references, is_users).found()


def code_identity(value: Any) -> str | None:
    """Equal in two processes if they have the same function. None for anything that cannot be called."""
    value = getattr(value, "__func__", value)
    if isinstance(value, FunctionType):
        return f"{value.__code__.co_qualname}:{value.__code__.co_firstlineno}"
    return str(getattr(value, "__qualname__", type(value).__qualname__)) if callable(value) else None


class _Search:
    def __init__(self, references: Iterable[Any], is_users: Callable[[str], bool]) -> None:
        self._is_users = is_users
        self._pending = [item.function if isinstance(item, FunctionTemplate) else item for item in references]
        self._homes = {cls.__module__ for reference in self._pending for cls in _own_bases(reference)}
        self._classes: list[type] = []
        self._attributes = {"forward", "backward"}
        """The names that some code takes from some object."""

    def found(self) -> list[BoundName]:
        found: dict[str, BoundName] = {}
        visited: set[int] = set()
        while self._pending:
            values, self._pending = self._pending, []
            new: list[BoundName] = []
            for value in values:
                if isinstance(value, CapturedObject):
                    name = f"a {type(value.value).__name__} that a function captures ({len(found) + len(new)})"
                    new.append(BoundName(name, True, partial(getattr, value, "value")))
                value = getattr(value, "__func__", value) if isinstance(value, (staticmethod, classmethod)) else value
                if isinstance(value, (type, FunctionType)) and id(value) not in visited and self._is_followed(value):
                    visited.add(id(value))
                    self._classes += _own_bases(value)
                    new += self._read_by(value) if isinstance(value, FunctionType) else ()
            for binding in (*new, *self._class_attributes()):
                if found.setdefault(binding.path, binding) is binding:
                    self._pending.append(binding.read())
        return list(found.values())

    def _is_followed(self, value: Any) -> bool:
        return value.__module__ in self._homes or self._is_users(value.__module__)

    def _read_by(self, function: FunctionType) -> Iterator[BoundName]:
        names, scope, home = _names(function.__code__), function.__globals__, function.__module__
        self._attributes |= names
        is_users = self._is_users(home)
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            yield BoundName(f"{home}.{function.__qualname__}.{name}", is_users, partial(_contents_of, cell))
        for name in names & scope.keys():
            yield BoundName(f"{home}.{name}", is_users, partial(scope.get, name))
            if isinstance(module := scope[name], ModuleType):
                yield from self._in(module.__name__, module.__name__, module, names)

    def _class_attributes(self) -> Iterator[BoundName]:
        for cls in dict.fromkeys(self._classes):
            yield from self._in(cls.__module__, f"{cls.__module__}.{cls.__qualname__}", cls, self._attributes)

    def _in(self, home: str, path: str, owner: Any, names: Iterable[str]) -> Iterator[BoundName]:
        for name in names:
            if name in vars(owner) and not name.startswith("__"):
                yield BoundName(f"{path}.{name}", self._is_users(home), partial(vars(owner).get, name))


def _own_bases(value: Any) -> list[type]:
    """A class and its bases, without those that every module or autograd function has."""
    if not isinstance(value, type):
        return []
    common = ("builtins", "torch.autograd")
    return [cls for cls in value.__mro__ if cls is not nn.Module and not cls.__module__.startswith(common)]


def _contents_of(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # it has not been assigned yet
        return None


@lru_cache(maxsize=1024)
def _names(code: CodeType) -> frozenset[str]:
    nested = [_names(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    return frozenset(code.co_names).union(*nested)
