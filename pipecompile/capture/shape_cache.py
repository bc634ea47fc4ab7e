"""Work out the shapes of an operator's results once for all equal calls, of which a model's layers make many."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from pipecompile.compat import tracing


class _UncacheableError(Exception):
    """A tensor's layout does not say all that tracing knows of it."""


class ShapeCache:
    """Calls operators on fake tensors, which takes milliseconds if their sizes are symbolic.

    Skipping a repeated call loses no guard: whatever the operator assumes of the sizes, it assumed the first time.
    """

    def __init__(self, shapes: tracing.SymbolicShapes) -> None:
        self._shapes = shapes
        self._known: dict[Hashable, Callable[[], Any]] = {}

    def call(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        with tracing.without_function_modes():
            key = self._key(func, args, kwargs)
            if (repeat := self._known.get(key)) is not None:
                return repeat()
        reads = self._shapes.read_count
        result = func(*args, **kwargs)
        with tracing.without_function_modes():
            reads_number = self._shapes.read_count > reads  # the recorder must see that every time
            if key is not None and not reads_number and _is_repeatable(result, args):
                self._known[key] = self._copier(result)
        return result

    def _copier(self, result: Any) -> Callable[[], Any]:
        """A function that makes new fake tensors like those of a result."""
        if result is None:
            return lambda: None
        if isinstance(result, Tensor):
            return self._shapes.copier(result)
        container, copiers = type(result), [self._copier(item) for item in result]
        return lambda: container([copy() for copy in copiers])

    def _key(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Hashable:
        """None if the call must be made every time. A custom operator's code may do anything."""
        if func.namespace != "aten" or torch.is_inference_mode_enabled():
            return None
        try:
            return func, self._describe(args), self._describe(list(kwargs.items())), torch.get_default_dtype()
        except _UncacheableError:
            return None

    def _describe(self, value: Any) -> Hashable:
        if isinstance(value, Tensor):
            if not tracing.is_only_shape(value):
                raise _UncacheableError
            layout = (*value.shape, *value.stride(), value.storage_offset())
            return self._describe(layout), value.dtype, value.device
        if isinstance(value, (tuple, list)):
            return tuple(map(self._describe, value))
        kind: Any = type(value)  # 1, 1.0 and True are equal
        if isinstance(value, tracing.SYMBOLIC):
            return kind, self._shapes.expression(value)
        return kind, value


def _is_repeatable(result: Any, args: Sequence[Any]) -> bool:
    """Whether a result holds only new tensors that their layouts describe in full."""
    if isinstance(result, (tuple, list)):
        return all(_is_repeatable(item, args) for item in result)
    if result is None:
        return True
    return tracing.is_only_shape(result) and not any(result is argument for argument in args)
