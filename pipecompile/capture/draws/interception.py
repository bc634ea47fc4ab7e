"""Take the place of the functions that draw from Python's and NumPy's global generators, while the model is traced."""

from __future__ import annotations

import random
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import wraps
from types import FrameType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn

from pipecompile.capture.origins import NOT_THE_MODEL
from pipecompile.capture.python_state import global_random_state
from pipecompile.capture.retry_state import GlobalName
from pipecompile.utils.libraries import is_installed

Handler = Callable[[Callable[..., Any], FrameType, tuple[Any, ...], dict[str, Any]], Any]
"""Is given the function, the frame that calls it, and the arguments."""

_STEERING = ("seed", "getstate", "setstate", "get_state", "set_state")
_NUMPYS_SEED = np.random.seed
"""Unlike the others, it is no method."""
_UNIFORM = ("random", "random_sample", "rand")


def generator_of(value: Any) -> str | None:
    """The name "random" or "numpy.random" for those modules' functions, which are the methods of their generators."""
    if type(value).__name__ not in ("method", "builtin_function_or_method"):
        return None
    return next((name for name, generator in global_random_state().items() if value.__self__ is generator), None)


def steers_generator(function: Any) -> bool:
    """Whether it seeds one of the two generators, or saves or restores its state."""
    return function is _NUMPYS_SEED or (generator_of(function) is not None and function.__name__ in _STEERING)


def is_uniform(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether the call gives numbers between 0 and 1."""
    if generator_of(function) is None:
        return False
    has_unit_bounds = not kwargs and all(type(bound) in (int, float) for bound in args) and args in ((), (0, 1))
    return function.__name__ in _UNIFORM or (function.__name__ == "uniform" and has_unit_bounds)


def drawing_functions(model: nn.Module) -> Iterator[GlobalName]:
    """Also under the names that `from random import random` has given them in the model's files and the user's."""
    homes = {type(module).__module__ for module in model.modules()}
    scopes = []
    for home, module in list(sys.modules.items()):
        if type(module) is ModuleType and home.partition(".")[0] not in NOT_THE_MODEL:
            file = vars(module).get("__file__")
            if home in homes or (isinstance(file, str) and not is_installed(file)):
                scopes.append(vars(module))
    for scope in (vars(random), vars(np.random), *scopes):
        yield from (
            GlobalName(scope, name) for name, value in scope.items() if generator_of(value) or value is _NUMPYS_SEED
        )


def enclosing_function(frame: FrameType) -> GlobalName | None:
    """The function that a frame is in, by the global name under which its caller finds it. None for a method."""
    while "<locals>" in frame.f_code.co_qualname and frame.f_back is not None:
        if not frame.f_code.co_qualname.startswith(f"{frame.f_back.f_code.co_qualname}.<locals>"):
            return None
        frame = frame.f_back
    for scope in (frame.f_back.f_globals if frame.f_back else {}, frame.f_globals):
        for name, value in scope.items():
            if type(value) is FunctionType and value.__code__ is frame.f_code:
                return GlobalName(scope, name)
    return None


@contextmanager
def intercepting(names: Iterable[GlobalName], handler: Handler) -> Iterator[None]:
    """Hand the model's calls of these functions to `handler`. Other code, and probes, call the real ones."""
    threads = {threading.get_ident()}

    def replacement(function: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            caller = sys._getframe(1)
            is_models = caller.f_globals.get("__name__", "").partition(".")[0] not in NOT_THE_MODEL
            if is_models and threading.get_ident() in threads and torch.compiler.is_compiling():
                return handler(function, caller, args, kwargs)
            return function(*args, **kwargs)

        return call

    originals = [(scope, name, scope[name]) for scope, name in names]
    try:
        for scope, name, function in originals:
            scope[name] = replacement(function)
        yield
    finally:
        threads.clear()  # a module that was imported meanwhile may have kept a replacement
        for scope, name, function in originals:
            scope[name] = function
