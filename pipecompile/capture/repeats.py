"""Layers repeat, and so do their operators' calls. The shapes of a call's results are worked out only once."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from pipecompile.compat import tracing


class _UniqueError(Exception):
    """A tensor's shape does not say all that tracing knows of it."""


class Repeats:
    """With symbolic sizes a call takes milliseconds. Whatever it assumes of them is a guard after the first time."""

    def __init__(self, shapes: tracing.SymbolicShapes) -> None:
        self._shapes = shapes
        self._known: dict[Hashable, Callable[[], Any]] = {}

    def call(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        with tracing.without_function_modes():
            key = self._key(func, args, kwargs)
            if key in self._known:
                return self._known[key]()
        result = func(*args, **kwargs)
        with tracing.without_function_modes():
            results = result if isinstance(result, (tuple, list)) else [result]
            if key is not None and all(_is_new(each, args) for each in results if each is not None):
                makers = [None if each is None else self._shapes.copier(each) for each in results]
                pack = type(result) if results is result else lambda made: made[0]
                self._known[key] = lambda: pack([make and make() for make in makers])
        return result

    def _key(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Hashable:
        """None if the call must be made every time. A custom operator's code may do anything."""
        if func.namespace != "aten" or torch.is_inference_mode_enabled():
            return None
        try:
            return func, self._describe(args), self._describe(list(kwargs.items())), torch.get_default_dtype()
        except _UniqueError:
            return None

    def _describe(self, value: Any) -> Hashable:
        if isinstance(value, Tensor):
            if not tracing.is_only_shape(value):
                raise _UniqueError
            return self._describe((*value.shape, *value.stride(), value.storage_offset())), value.dtype, value.device
        if isinstance(value, (tuple, list)):
            return tuple(map(self._describe, value))
        kind: Any = type(value)  # 1, 1.0 and True are equal
        return kind, self._shapes.expression(value) if isinstance(value, tracing.SYMBOLIC) else value


def _is_new(result: Any, args: Sequence[Any]) -> bool:
    return tracing.is_only_shape(result) and not any(result is argument for argument in args)
