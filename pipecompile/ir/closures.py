"""Open the functions of `flex_attention`, so that the tensors that they capture are found like any others.

    lambda b, h, q, k: document[b, q] == document[b, k]
    is pickled as   its code, and {"document": document}

Each batch brings a new function with a new `document`. Opened, two of them differ only in a tensor.
"""

from __future__ import annotations

import builtins
import dis
import sys
from collections import UserDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, is_dataclass
from functools import cached_property, lru_cache, partial
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

MOST_ITEMS = 1000
"""A larger container is not searched for tensors."""

_SIZES = (torch.SymInt, torch.SymFloat, torch.SymBool)
_PICKLED = (bool, int, float, str, type(None), torch.dtype, torch.device, type, FunctionType, ModuleType, nn.Module)


@dataclass(frozen=True)
class FunctionTemplate:
    """A function without the values that it captures. It keeps the modules that it uses."""

    code: CodeType
    scope: tuple[tuple[str, Any], ...]
    function: FunctionType = field(compare=False)
    """With that code and those globals, for a `Snapshot` to watch."""

    def filled(self, cells: tuple[Any, ...], values: dict[str, Any], defaults: Any, keywords: Any) -> FunctionType:
        scope = {"__builtins__": builtins, **dict(self.scope), **values}  # PyTorch's C++ imports through them
        function = FunctionType(self.code, scope, None, defaults, tuple(map(CellType, cells)))
        function.__kwdefaults__ = keywords
        return function


class CapturedObject:
    """Something that a function captures and that stays as it is. It equals only a holder of the same object."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, CapturedObject) and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)


class _Call:
    """Is unpickled as `function(*args)`."""

    def __init__(self, function: Callable[..., Any], *args: Any) -> None:
        self._function, self._args = function, args

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        return self._function, self._args


def is_block_mask(value: Any) -> bool:
    flex = sys.modules.get("torch.nn.attention.flex_attention")
    return flex is not None and isinstance(value, flex.BlockMask)


def is_mod(value: Any) -> bool:
    """Whether it is a function with the arguments of a `mask_mod` or a `score_mod`."""
    return isinstance(value, FunctionType) and value.__code__.co_argcount - len(value.__defaults__ or ()) in (4, 5)


def tensors_within(value: Any) -> list[tuple[str, Tensor]]:
    """Those of a `BlockMask` or a mod, each with the attribute or the variable that holds it."""
    opener = ClosureOpener()
    opener.reduced(value)
    return [*block_lists(value), *opener.tensors]


def block_lists(value: Any) -> list[tuple[str, Tensor]]:
    attributes = vars(value) if is_block_mask(value) else {}
    return [(name, item) for name, item in attributes.items() if isinstance(item, Tensor)]


class ClosureOpener:
    """Finds what to pickle in the place of functions. The parameters and buffers of `model` stay in them."""

    def __init__(self, model: nn.Module | None = None) -> None:
        self._model = model
        self._opened: dict[int, tuple[Any, Any]] = {}
        self.tensors: list[tuple[str, Tensor]] = []
        """Those found so far, each with the variable that holds it."""

    @cached_property
    def _state(self) -> set[int]:
        return set() if self._model is None else set(map(id, (*self._model.parameters(), *self._model.buffers())))

    def reduced(self, value: Any) -> Any:
        """As pickle's `reducer_override`, for a `BlockMask` or a mod."""
        if is_block_mask(value):
            attributes = vars(value) | {"mask_mod": self.stand_in(value.mask_mod, "mask_mod")}
            return _with_attributes, (type(value), attributes)
        return self.opened(value).__reduce__() if self.opens(value) else NotImplemented

    def opens(self, value: Any) -> bool:
        """Whether it is a mod that cannot be pickled by reference."""
        return is_mod(value) and self.opened(value) is not None

    def stand_in(self, value: Any, name: str = "") -> Any:
        if (opened := self.opened(value, name)) is not None:
            return opened
        if type(value) is tuple:
            return tuple(map(self.stand_in, value))
        return value if isinstance(value, _PICKLED) else _Call(getattr, CapturedObject(value), "value")

    def opened(self, value: Any, name: str = "") -> Any:
        """None for a value that need not be opened, since it leads to no tensor and to no function made on the spot."""
        if isinstance(value, Tensor) and id(value) not in self._state:
            self.tensors.append((name, value))
            return value
        if isinstance(value, (Tensor, *_SIZES)):
            return None if isinstance(value, Tensor) else value
        if id(value) not in self._opened:
            self._opened[id(value)] = value, None  # a function that calls itself finds the original
            self._opened[id(value)] = value, self._open(value, name)
        return self._opened[id(value)][1]

    def _open(self, value: Any, name: str) -> Any:
        if isinstance(value, FunctionType):
            return self._open_function(value)
        if isinstance(value, partial):
            keywords = self._stand_ins(value.keywords)
            return _Call(_partial, self.stand_in(value.func), self.stand_in(value.args, name), keywords)
        if isinstance(value, MethodType):
            return _Call(MethodType, self.stand_in(value.__func__), self.stand_in(value.__self__, name))
        if type(value) in (tuple, list, dict) and len(value) > MOST_ITEMS:
            return None
        if type(value) in (tuple, list) and self._holds_any({f"{name}.{at}": item for at, item in enumerate(value)}):
            return type(value)(map(self.stand_in, value))
        if type(value) is dict and self._holds_any(value):
            return self._stand_ins(value)
        if _is_record(value) and self._holds_any(vars(value)):
            return _Call(_with_attributes, type(value), self._stand_ins(vars(value)))
        return None

    def _open_function(self, function: FunctionType) -> _Call | None:
        code, home = function.__code__, function.__globals__
        if home.get("__name__", "").startswith("torch.") and "<" not in function.__qualname__:
            return None  # one of PyTorch's own, which leads to its configuration and to no tensor of the user's
        read, assigns = _variables_of(code)
        closure = function.__closure__ or ()
        if assigns or CellType() in closure:
            return None
        cells = {name: cell.cell_contents for name, cell in zip(code.co_freevars, closure, strict=True)}
        used = {name: home[name] for name in read if name in home}
        modules = {name: value for name, value in used.items() if isinstance(value, ModuleType)}
        values = {name: value for name, value in used.items() if name not in modules}
        defaults, keywords = function.__defaults__, function.__kwdefaults__ or {}
        by_name = dict(zip(reversed(code.co_varnames[: code.co_argcount]), reversed(defaults or ()), strict=False))
        if not self._holds_any(values | cells | keywords | by_name) and "<" not in function.__qualname__:
            return None
        scope = {"__name__": home.get("__name__"), **modules}
        blank = FunctionType(code, dict(scope), closure=tuple(CellType() for _ in cells))
        template = FunctionTemplate(code, tuple(scope.items()), blank)
        parts = tuple(map(self.stand_in, cells.values())), self._stand_ins(values), self.stand_in(defaults)
        return _Call(FunctionTemplate.filled, template, *parts, self._stand_ins(keywords))

    def _holds_any(self, items: Mapping[Any, Any]) -> bool:
        opened = [self.opened(item, str(name)) for name, item in items.items()]
        return any(item is not None for item in opened)

    def _stand_ins(self, items: Mapping[Any, Any]) -> dict[Any, Any]:
        return {name: self.stand_in(item, str(name)) for name, item in items.items()}


def _is_record(value: Any) -> bool:
    """Whether an object is no more than its attributes: a dataclass, a tokenizer's result, or a mod with `__call__`."""
    if isinstance(value, (*_PICKLED, dict)) or not hasattr(value, "__dict__"):
        return False
    has_own_call = isinstance(getattr(type(value), "__call__", None), FunctionType)  # noqa: B004
    return has_own_call or is_dataclass(value) or isinstance(value, (SimpleNamespace, UserDict))


def _with_attributes(kind: type, attributes: dict[str, Any]) -> Any:
    made = kind.__new__(kind)  # type: ignore[call-overload]
    vars(made).update(attributes)
    return made


def _partial(function: Callable[..., Any], args: tuple[Any, ...], keywords: dict[str, Any]) -> partial[Any]:
    return partial(function, *args, **keywords)


@lru_cache(maxsize=1024)
def _variables_of(code: CodeType) -> tuple[tuple[str, ...], bool]:
    """The globals that code reads, and whether it assigns to a variable outside itself, which a copy would not."""
    steps = list(dis.get_instructions(code))
    read = [step.argval for step in steps if step.opname == "LOAD_GLOBAL"]
    assigns = any(
        step.opname == "STORE_GLOBAL" or (step.opname == "STORE_DEREF" and step.argval in code.co_freevars)
        for step in steps
    )
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            inner_read, inner_assigns = _variables_of(constant)
            read, assigns = [*read, *inner_read], assigns or inner_assigns
    return tuple(dict.fromkeys(read)), assigns
