"""Make a symbolic size act, for the model's code, as the number that it stands for.

    isinstance(n, int), type(n), n > 3     as for an int, and n stays symbolic
    str(n), json.dumps(n), n.to_bytes()    as for its value, which the trace then assumes
    raise ValueError(f"{n} rows")          as for its value, and n stays symbolic: a message decides nothing

PyTorch's own Python needs to see a `SymInt`, so each method first looks at who calls it.
"""

from __future__ import annotations

import builtins
import json
import operator
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any

import numpy as np
import sympy
import torch
from torch import Tensor, nn

from pipecompile.capture.bytecode import names_in
from pipecompile.capture.observer import Function
from pipecompile.capture.python_sizes.patching import callable_as, knows_symbols, model_frame
from pipecompile.capture.python_sizes.source import writes_message
from pipecompile.compat import tracing
from pipecompile.ir.sizes import ROWS
from pipecompile.utils.attributes import patched

_plain_len = len
_NUMBERS: dict[type, type] = {torch.SymInt: int, torch.SymFloat: float}
_COMPARISONS = ("__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__", "__bool__")
_OPERATORS = ("__divmod__", "__rdivmod__", "__xor__", "__rxor__", "__rand__", "__ror__", "__invert__")
"""Those of Python's numbers that PyTorch's may lack."""
_ARITHMETIC = {np.add: operator.add, np.subtract: operator.sub, np.multiply: operator.mul, np.divide: operator.truediv}
_ARITHMETIC |= {np.floor_divide: operator.floordiv, np.remainder: operator.mod}


class _Key(torch.SymInt):
    """A size that the model has hashed. It stays hashable after the trace, since a dictionary may still hold it."""

    def __hash__(self) -> int:
        return hash(int(self))


class SizesAsNumbers:
    """Patches `SymInt` and `SymFloat` while the model runs."""

    def __init__(self, shapes: tracing.SymbolicShapes, has_symbolic_len: bool) -> None:
        """Replacing `len` slows all of Python, so only a trace that needs it asks for that."""
        self._shapes, self._has_symbolic_len = shapes, has_symbolic_len
        self.compared: set[sympy.Symbol] = set()
        """The symbols of the sizes that the model's own code has compared with something else."""
        self._unhashed: TypeError | None = None
        self._scopes: list[dict[str, Any]] = []

    @contextmanager
    def acting(self, known: Iterable[Function] = ()) -> Iterator[None]:
        """`known` are the functions that have run before. `prepare` must be shown each other one before it runs."""
        with ExitStack() as stack:
            for symbolic, number in _NUMBERS.items():
                stack.enter_context(patched(symbolic, self._methods(symbolic, number)))
            iterencode = _encoding_values(json.JSONEncoder.iterencode)
            stack.enter_context(patched(json.JSONEncoder, {"iterencode": iterencode}))
            if self._has_symbolic_len:
                stack.enter_context(patched(builtins, {"len": _symbolic_len}))
            stack.callback(self._restore_scopes)
            for function in known:
                self.prepare(function)
            yield
        if self._unhashed is not None:  # the model may have caught it
            raise self._unhashed

    def prepare(self, function: Function) -> None:
        """`type(n)` asks the object nothing. So the function gets a global of that name; PyTorch keeps the builtin."""
        if "type" in names_in(function.code).globals - function.scope.keys() and not knows_symbols(function.package):
            function.scope["type"] = _TYPE
            self._scopes.append(function.scope)

    def _restore_scopes(self) -> None:
        while self._scopes:
            self._scopes.pop().pop("type", None)

    def _methods(self, symbolic: type, number: type) -> dict[str, Any]:
        for_model: dict[str, Callable[..., Any]] = {
            "__repr__": lambda frame, size: repr(_shown(frame, size)),
            "__format__": lambda frame, size, spec: format(_shown(frame, size), spec),
            "__reduce_ex__": lambda frame, size, protocol: (number, (_value(size),)),
            **{name: self._comparison(getattr(symbolic, name)) for name in _COMPARISONS},
        }
        if number is int:
            for_model["__hash__"] = lambda frame, size: self._hash(size)
            for_model["__round__"] = lambda frame, size, digits=None: round(int(size), digits) if digits else size
        else:
            for_model["is_integer"] = self._comparison(torch.SymFloat.is_integer)
        methods = {name: _by_caller(getattr(symbolic, name), method) for name, method in for_model.items()}
        missing = [name for name in _OPERATORS if hasattr(number, name) and not hasattr(symbolic, name)]
        methods |= {name: _on_values(name) for name in missing}
        return methods | {"__getattribute__": _attribute_getter(symbolic, number), "__array_ufunc__": _numpy_function}

    def _comparison(self, compare: Callable[..., Any]) -> Callable[..., Any]:
        """It gives a real `bool`, as `is True` and `str` would otherwise show."""

        def comparison(frame: FrameType, *operands: Any) -> Any:
            sizes = {self._shapes.expression(size) for size in operands if isinstance(size, tracing.SYMBOLIC)}
            if len(sizes) > 1 or len(operands) == 1 or not isinstance(operands[1], tracing.SYMBOLIC):
                self.compared.update(*(size.free_symbols for size in sizes))
            result = compare(*operands)
            return bool(result) if isinstance(result, torch.SymBool) else result

        return comparison

    def _hash(self, size: torch.SymInt) -> int:
        """A cache keyed by a length should hold plain numbers, so that fails, and the next trace fixes the lengths."""
        if not self._shapes.expression(size).free_symbols <= {ROWS}:
            self._unhashed = TypeError("a size is used as a key")
            raise self._unhashed
        size.__class__ = _Key
        return hash(size)


def _value(item: Any) -> Any:
    """A size's value in the traced batch, which the trace then assumes. Anything else is returned as it is."""
    if isinstance(item, torch.SymInt):
        return int(item)
    return float(item) if isinstance(item, torch.SymFloat) else item


def _symbolic_len(value: Any, /) -> Any:
    """The builtin forces the result to an int."""
    return value.__len__() if isinstance(value, Tensor) else _plain_len(value)


def _shown(frame: FrameType, size: Any) -> Any:
    return tracing.example_value(size) if writes_message(frame) else _value(size)


def _by_caller(original: Callable[..., Any], for_model: Callable[..., Any]) -> Callable[..., Any]:
    def method(*args: Any) -> Any:
        frame = model_frame(sys._getframe(1))
        return original(*args) if frame is None else for_model(frame, *args)

    return method


def _on_values(name: str) -> Callable[..., Any]:
    return lambda size, *others: getattr(_value(size), name)(*map(_value, others))


def _attribute_getter(symbolic: type, number: type) -> Callable[[Any, str], Any]:
    """`isinstance` and `match` ask for `__class__` when the real type does not fit."""
    special = {name for name in dir(number) if not hasattr(symbolic, name) and not name.startswith("_")} | {"__class__"}

    def get(size: Any, name: str) -> Any:
        if name in special and model_frame(sys._getframe(1)):
            return number if name == "__class__" else getattr(_value(size), name)
        return object.__getattribute__(size, name)

    return get


def _numpy_function(size: Any, function: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
    """Arithmetic with NumPy's scalars stays symbolic."""
    plain = [operand.item() if isinstance(operand, np.generic) else operand for operand in operands]
    are_scalars = all(isinstance(operand, (int, float, *tracing.SYMBOLIC)) for operand in plain)
    if function in _ARITHMETIC and method == "__call__" and are_scalars and not options:
        return _ARITHMETIC[function](*plain)
    return getattr(function, method)(*map(_value, operands), **options)


def _encoding_values(encode: Callable[..., Any]) -> Callable[..., Any]:
    """The JSON encoder is written in C, and looks at the real type."""

    def iterencode(encoder: json.JSONEncoder, data: Any, *args: Any, **kwargs: Any) -> Any:
        frame = model_frame(sys._getframe(1))
        return encode(encoder, data if frame is None else _with_values(frame, data), *args, **kwargs)

    return iterencode


def _with_values(frame: FrameType, data: Any) -> Any:
    if isinstance(data, dict):
        return {_with_values(frame, key): _with_values(frame, item) for key, item in data.items()}
    if isinstance(data, (tuple, list)):
        return tuple(_with_values(frame, item) for item in data)
    return _shown(frame, data) if isinstance(data, tracing.SYMBOLIC) else data


def _type_of(*args: Any, **kwargs: Any) -> Any:
    found = type(*args, **kwargs)
    if found is Tensor and isinstance(args[0], nn.Parameter):  # the fake tensor in a parameter's place
        return nn.Parameter
    return _TYPES.get(found, found)


_TYPE = callable_as(type, _type_of)
_TYPES: Mapping[type, Any] = {**_NUMBERS, _Key: int, type: _TYPE}
