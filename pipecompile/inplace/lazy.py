"""The tensors that a call of a model in place returns. Each gets its value when that is first needed.

Arithmetic on a loss waits too. So `(loss / 2).backward()` needs no value, and forward and backward run as one step.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from pipecompile.compat import dispatcher, subclasses
from pipecompile.driver.stand_ins import StandIn, from_shape, needs_only_shape, plain

aten = torch.ops.aten
_CAN_WAIT = {aten.clone, aten._to_copy, aten.sum, aten.mean}
"""Beside views and pointwise operators."""
MOST_WAITING = 48
"""Operators in one expression. A running total would otherwise wait for ever, and hold every batch."""


class Promise:
    """A value that is computed at most once, and never changed."""

    def __init__(self, compute: Callable[[], Tensor], is_costly: Callable[[], bool], operators: int = 0) -> None:
        self.operators = operators
        """How many wait in it."""
        self._state: Tensor | tuple[Callable[[], Tensor], Callable[[], bool]] = compute, is_costly

    @property
    def is_kept(self) -> bool:
        return isinstance(self._state, Tensor)

    @property
    def is_costly(self) -> bool:
        """Whether asking for the value now would run the model."""
        return not isinstance(self._state, Tensor) and self._state[1]()

    def keep(self, value: Tensor) -> None:
        if not isinstance(self._state, Tensor):
            self._state = value

    @subclasses.outside_torch_compile
    def value(self) -> Tensor:
        if not isinstance(self._state, Tensor):
            with subclasses.as_at_top_level():
                self.keep(self._state[0]())
        assert isinstance(self._state, Tensor)
        return self._state


class _Cell:
    """The memory of a lazy tensor and its views."""

    def __init__(self, promise: Promise) -> None:
        self.promise = promise
        self._tensor: Tensor | None = None

    @property
    def is_costly(self) -> bool:
        return self._tensor is None and self.promise.is_costly

    def tensor(self) -> Tensor:
        """A number is copied, since other promises may still read its first value."""
        if self._tensor is None:
            value = self.promise.value()
            with torch.inference_mode(False):
                self._tensor = value.clone() if value.numel() == 1 else value
        return self._tensor


class LazyTensor(StandIn):
    _cell: _Cell

    @classmethod
    def of(cls, promise: Promise | _Cell, layout: Tensor, device: torch.device) -> LazyTensor:
        lazy = cls.like(layout, device)
        lazy._cell = promise if isinstance(promise, _Cell) else _Cell(promise)
        return lazy

    def plain(self) -> Tensor:
        return self._cell.tensor().view(self.shape)

    def take_memory(self) -> None:
        subclasses.set_layout(self, self.plain())

    @property
    def data(self) -> Tensor:
        return subclasses.plain_data(self)

    @data.setter
    def data(self, value: Tensor) -> None:
        self._cell = _Cell(_known(plain(value)))
        subclasses.set_layout(self, self.like(value, value.device))

    def register_hook(self, hook: Any) -> Any:
        self._note_watched()
        return super().register_hook(hook)

    def retain_grad(self) -> None:
        self._note_watched()
        super().retain_grad()

    def _note_watched(self) -> None:
        """For `autograd.py`, which knows whether the whole gradient will come by."""
        if hasattr(self.grad_fn, "is_watched"):
            self.grad_fn.is_watched = True  # type: ignore[union-attr]

    @classmethod
    def dispatch(cls, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if needs_only_shape(operator):
            return from_shape(operator, args, kwargs)
        tensors = [leaf for leaf in subclasses.leaves_of((args, kwargs)) if isinstance(leaf, Tensor)]
        if _can_wait(operator, args, tensors) and (waiting := cls._later(operator, args, kwargs)) is not None:
            return waiting
        if torch.Tag.inplace_view in operator.tags:
            args[0].data = operator(args[0].plain(), *args[1:], **kwargs)  # as by `squeeze_`
            return args[0]
        values = {id(tensor): (tensor, tensor.plain()) for tensor in tensors if isinstance(tensor, LazyTensor)}
        args, kwargs = dispatcher.tree_map_only(LazyTensor, lambda lazy: values[id(lazy)][1], (args, kwargs))
        result = operator(*args, **kwargs)
        return next((lazy for lazy, value in values.values() if value is result), result)

    @classmethod
    def _later(cls, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
        """None unless the result is one number too."""
        ones = dispatcher.tree_map_only(Tensor, torch.ones_like, (args, kwargs))
        example = operator(*ones[0], **ones[1])
        if not isinstance(example, Tensor) or example.numel() != 1:
            return None
        if operator.is_view:
            is_same = example.dtype == args[0].dtype
            return cls.of(args[0]._cell, example, example.device) if is_same else None

        operands = dispatcher.tree_map_only(Tensor, _Operand, (args, kwargs))
        promises = [leaf.promise for leaf in subclasses.leaves_of(operands) if isinstance(leaf, _Operand)]
        if (operators := 1 + sum(each.operators for each in promises)) > MOST_WAITING:
            return None

        def compute() -> Tensor:
            values = dispatcher.tree_map_only(_Operand, _Operand.value, operands)
            return operator(*values[0], **values[1])

        promise = Promise(compute, lambda: any(each.is_costly for each in promises), operators)
        if not dispatcher.is_mutable(operator):
            return cls.of(promise, example, example.device)
        args[0]._cell.promise = promise
        return args[0]


class _Operand:
    """A tensor of one element, with the value that it has now."""

    def __init__(self, tensor: Tensor) -> None:
        self._shape = tensor.shape
        is_costly = isinstance(tensor, LazyTensor) and tensor._cell.is_costly
        self.promise = tensor._cell.promise if is_costly else _known(tensor.clone())  # type: ignore[attr-defined]

    def value(self) -> Tensor:
        return self.promise.value().clone().view(self._shape)


def _known(value: Tensor) -> Promise:
    promise = Promise(lambda: value, bool)
    promise.keep(value)
    return promise


def _can_wait(operator: Any, args: tuple[Any, ...], tensors: Sequence[Tensor]) -> bool:
    is_simple = operator.is_view or torch.Tag.pointwise in operator.tags or operator.overloadpacket in _CAN_WAIT
    if not is_simple or torch.Tag.nondeterministic_seeded in operator.tags or not dispatcher.returns_tensors(operator):
        return False
    costly = [tensor for tensor in tensors if isinstance(tensor, LazyTensor) and tensor._cell.is_costly]
    if not costly or any(tensor.numel() != 1 for tensor in tensors):
        return False
    is_in_place = operator.overloadpacket.__name__.endswith("_")
    return not dispatcher.is_mutable(operator) or (is_in_place and costly[0] is args[0])
