"""Stand in for builtins during a trace, and tell the model's calls from PyTorch's."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable
from functools import cache
from types import FrameType
from typing import Any

from pipecompile.utils.libraries import is_installed

_KNOW_SYMBOLS = ("torch", "sympy", "pipecompile", "einops")
"""The packages that are written for symbolic sizes. einops relies on their having no hash."""


def model_frame(frame: FrameType | None) -> FrameType | None:
    """The model's frame on whose behalf this one runs, or None. Python's library and NumPy work for their callers."""
    while frame is not None:
        name = frame.f_globals.get("__name__", "")
        if not _works_for_caller(name):
            return None if knows_symbols(name) else frame
        frame = frame.f_back
    return None


@cache
def knows_symbols(module: str) -> bool:
    return module.partition(".")[0] in _KNOW_SYMBOLS


@cache
def _works_for_caller(module: str) -> bool:
    file = getattr(sys.modules.get(module), "__file__", None)
    is_standard = module.partition(".")[0] in sys.stdlib_module_names and (file is None or is_installed(file))
    return is_standard or module.partition(".")[0] == "numpy"


def callable_as(cls: type, call: Callable[..., Any]) -> Any:
    """What stands in for a builtin class such as `range`. Calling it runs `call`, and in all else it is the class."""
    own = {
        "__mro_entries__": lambda bases: (cls,),
        "__reduce_ex__": lambda protocol: (operator.getitem, ((cls,), 0)),
    }
    methods = {
        "__call__": staticmethod(call),
        "__getattribute__": lambda self, name: own.get(name) or getattr(cls, name),
        "__instancecheck__": lambda self, value: isinstance(value, cls),
        "__subclasscheck__": lambda self, other: issubclass(other, cls),
        "__getitem__": lambda self, item: operator.getitem(cls, item),  # type: ignore[call-overload]
        "__or__": lambda self, other: cls | other,
        "__ror__": lambda self, other: other | cls,
        "__eq__": lambda self, other: other is self or other is cls,
        "__hash__": lambda self: hash(cls),
    }
    return type(cls.__name__, (), methods)()
