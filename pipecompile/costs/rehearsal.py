"""Call an operator on made-up operands, which lie in memory as the real ones will."""

from __future__ import annotations

import time
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_aggregate

from pipecompile.ir.graph import SOURCES, info, is_eager, method, operands, tensor_type
from pipecompile.ir.operators import is_getitem, is_view, storage_of
from pipecompile.ir.sizes import Sizes, concrete

CUDA_LAUNCHES = 8
"""A GPU runs while the host goes on, so several launches share each wait."""


@dataclass(frozen=True)
class Operand:
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    is_cold: bool
    """A weight, a gradient or what an earlier task has saved: it will not be in the processor's caches."""

    def make(self) -> Tensor:
        """Zero is a valid index, and a half is in the domain of logarithms and probabilities."""
        reach = 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        value = 0.5 if self.dtype.is_floating_point else self.dtype == torch.bool
        storage = torch.full([max(reach, 1)], value, dtype=self.dtype, device=self.device)
        if self.device.type == "cuda" and self.dtype.is_floating_point and self.dtype.itemsize > 1:
            storage.uniform_(0.1, 0.9)  # equal numbers draw less power, and so run faster
        return storage.as_strided(self.shape, self.strides)


@dataclass(frozen=True)
class Result:
    """State that a kernel leaves for its derivative, such as attention's seed. Made up, it could crash the process."""

    call: Call
    index: int

    def make(self) -> Tensor:
        args, kwargs = self.call.arguments()
        return self.call.target(*args, **kwargs)[self.index]


@dataclass(frozen=True)
class Call:
    target: Any
    args: Any
    kwargs: Any
    is_saved: bool = False
    """Whether its result outlives its task."""

    @classmethod
    def of(cls, node: Node, sizes: Sizes) -> Call:
        def describe(argument: Any) -> Any:
            if not isinstance(argument, Node):
                return concrete(argument, sizes)
            value, maker = tensor_type(argument), storage_of(argument)
            if _is_state(argument) and info(argument).phase is not info(node).phase:
                return Result(cls.of(operands(argument)[0], sizes), int(str(argument.args[1])))
            shape, strides = (tuple(concrete(size, sizes) for size in part) for part in (value.shape, value.strides))
            is_cold = method(maker) in SOURCES or info(maker).phase is not info(node).phase
            return Operand(shape, strides, value.dtype, value.device, is_cold)

        if method(node) == "accumulate":
            gradient = describe(operands(node)[0])
            return cls(torch.ops.aten.add_.Tensor, (gradient, gradient), {})
        args, kwargs = map_aggregate((node.args, dict(node.kwargs)), describe)
        return cls(node.target, args, kwargs, _is_saved(node))

    def arguments(self) -> Any:
        return map_aggregate((self.args, self.kwargs), _made)


class Rehearsal:
    """One call, timed again and again. Other calls run in between, and push what it holds out of the caches."""

    def __init__(self, call: Call, device: torch.device, may_hold: bool) -> None:
        self._call, self._device, self._may_hold = call, device, may_hold and device.type == "cpu"
        self._arguments: Any = None
        self._result: Any = None

    def run(self) -> float:
        call, is_cuda = self._call, self._device.type == "cuda"
        if self._arguments is None:
            self._arguments = map_aggregate((call.args, call.kwargs), self._held)
        args, kwargs = map_aggregate(self._arguments, _made)
        if is_cuda:
            torch.cuda.synchronize(self._device)
        launches, start = CUDA_LAUNCHES if is_cuda else 1, time.perf_counter()
        for _ in range(launches):
            result = call.target(*args, **kwargs)
        if is_cuda:
            torch.cuda.synchronize(self._device)
        seconds = (time.perf_counter() - start) / launches
        self._result = result if call.is_saved and self._may_hold else None
        return seconds

    def _held(self, argument: Any) -> Any:
        is_lasting = isinstance(argument, Result) or (isinstance(argument, Operand) and argument.is_cold)
        return argument.make() if is_lasting and self._may_hold else argument


def _made(argument: Any) -> Any:
    return argument.make() if isinstance(argument, (Operand, Result)) else argument


def _is_state(node: Node) -> bool:
    is_part = is_getitem(node) and not is_view(node) and not is_eager(operands(node)[0])
    return is_part and not tensor_type(node).dtype.is_floating_point


def _is_saved(node: Node) -> bool:
    return any(
        info(user).phase is not info(node).phase or ((is_view(user) or is_getitem(user)) and _is_saved(user))
        for user in node.users
    )
