"""Call an operator on made-up operands, and take the time."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_aggregate
from torch.utils._pytree import tree_leaves

from pipecompile.costs.operand_rules import is_state, valid_values
from pipecompile.costs.operands import Operand, Values
from pipecompile.ir.ctx import SOURCES, Op
from pipecompile.ir.graph import TensorType, ctx_op, info, operands, result_types, tensor_type
from pipecompile.ir.operators import is_getitem, is_view, storage_of
from pipecompile.ir.sizes import Sizes, concrete

CUDA_LAUNCHES = 8
"""A GPU runs while the host goes on, so several launches share each wait."""


@dataclass(frozen=True)
class State:
    """One of the results of the call's forward kernel."""

    index: int


@dataclass(frozen=True)
class Call:
    target: Any
    args: Any
    kwargs: Any
    is_saved: bool = False
    """Whether its result outlives its task."""
    forward: Call | None = None
    """Makes the `State` among its arguments."""

    @classmethod
    def of(cls, node: Node, sizes: Sizes) -> Call | None:
        """None if no operands can be made up that the operator is sure to accept."""
        chosen = valid_values(node, sizes)
        if chosen is None:
            return None
        if ctx_op(node) is Op.ACCUMULATE:
            term = tensor_type(operands(node)[0])
            total = _operand(term.dense() if 0 in term.strides else term, sizes, is_cold=True)
            return cls(
                torch.ops.aten.add_.Tensor, (total, _operand(term, sizes, _is_cold(operands(node)[0], node))), {}
            )

        makers = {operands(operand)[0] for operand in operands(node) if is_state(operand, node)}
        forward = cls.of(next(iter(makers)), sizes) if len(makers) == 1 else None
        if makers and forward is None:
            return None

        def describe(argument: Any) -> Any:
            if not isinstance(argument, Node):
                return concrete(argument, sizes)
            if is_state(argument, node):
                return State(int(str(argument.args[1])))
            return _operand(tensor_type(argument), sizes, _is_cold(argument, node), chosen.get(argument))

        args, kwargs = map_aggregate((node.args, dict(node.kwargs)), describe)
        return cls(node.target, args, kwargs, _is_saved(node), forward)

    def operands(self) -> Iterator[Operand]:
        """With those of its forward kernel."""
        yield from (leaf for leaf in tree_leaves((self.args, self.kwargs)) if isinstance(leaf, Operand))
        if self.forward is not None:
            yield from self.forward.operands()

    def made(self, wanted: Callable[[Operand], bool] = lambda operand: True) -> Call:
        """With tensors in the place of the state and of the wanted operands."""
        results = self.forward.made().run() if self.forward is not None else ()

        def make(argument: Any) -> Any:
            if isinstance(argument, State):
                return results[argument.index]
            return argument.make() if isinstance(argument, Operand) and wanted(argument) else argument

        args, kwargs = map_aggregate((self.args, self.kwargs), make)
        return replace(self, args=args, kwargs=kwargs, forward=None)

    def run(self) -> Any:
        return self.target(*self.args, **self.kwargs)


class Rehearsal:
    """One call, timed again and again. Other calls run in between, and push what it holds out of the caches."""

    def __init__(self, call: Call, device: torch.device, may_hold: bool) -> None:
        self._call, self._device, self._may_hold = call, device, may_hold and device.type == "cpu"
        self._result: Any = None

    def run(self) -> float:
        is_cuda = self._device.type == "cuda"
        if self._may_hold:
            self._call = self._call.made(lambda operand: operand.is_cold)
        call = self._call.made()
        if is_cuda:
            torch.cuda.synchronize(self._device)
        launches, start = CUDA_LAUNCHES if is_cuda else 1, time.perf_counter()
        for _ in range(launches):
            result = call.run()
        if is_cuda:
            torch.cuda.synchronize(self._device)
        seconds = (time.perf_counter() - start) / launches
        self._result = result if call.is_saved and self._may_hold else None
        return seconds


def bytes_needed(node: Node, call: Call, sizes: Sizes) -> int:
    """For a rehearsal's operands and its results."""
    made = sum(operand.reach * operand.dtype.itemsize for operand in call.operands())
    return made + sum(result.nbytes(sizes) for result in result_types(node))


def _operand(value: TensorType, sizes: Sizes, is_cold: bool, values: Values = None) -> Operand:
    shape = tuple(concrete(size, sizes) for size in value.shape)
    strides = tuple(concrete(stride, sizes) for stride in value.strides)
    return Operand(shape, strides, value.dtype, value.device, is_cold, values)


def _is_cold(operand: Node, reader: Node) -> bool:
    maker = storage_of(operand)
    return ctx_op(maker) in SOURCES or info(maker).phase is not info(reader).phase


def _is_saved(node: Node) -> bool:
    return any(
        info(user).phase is not info(node).phase or ((is_view(user) or is_getitem(user)) and _is_saved(user))
        for user in node.users
    )
