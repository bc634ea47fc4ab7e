"""Benchmark one operator: call it on synthetic operands, and take the time."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_aggregate

from pipecompile.costs.head import workspace
from pipecompile.costs.operand_rules import is_forward_state, valid_values
from pipecompile.costs.operands import Operand, Values
from pipecompile.ir.ctx import SOURCES, Op
from pipecompile.ir.graph import TensorType, ctx_op, info, operands, result_types, tensor_type
from pipecompile.ir.operators import is_getitem, is_view, storage_of
from pipecompile.ir.sizes import Sizes, concrete

CUDA_LAUNCHES = 8
"""A GPU runs while the host goes on, so several launches share each wait."""


@dataclass(frozen=True)
class ForwardState:
    """An argument of a backward kernel that only its forward kernel can make: that kernel's result at `index`."""

    index: int


@dataclass(frozen=True)
class SyntheticCall:
    """A call with an `Operand` in the place of each tensor, until `with_tensors` makes them."""

    target: Any
    args: Any
    kwargs: Any
    is_saved: bool = False
    """Whether its result outlives its task."""
    forward: SyntheticCall | None = None
    """Makes the `ForwardState` among its arguments."""

    @classmethod
    def of(cls, node: Node, sizes: Sizes) -> SyntheticCall | None:
        """None if no operands can be made that the operator is sure to accept."""
        chosen = valid_values(node, sizes)
        if chosen is None:
            return None
        if ctx_op(node) is Op.ACCUMULATE:
            return cls._accumulation(node, sizes)

        makers = {operands(operand)[0] for operand in operands(node) if is_forward_state(operand, node)}
        forward = cls.of(next(iter(makers)), sizes) if len(makers) == 1 else None
        if makers and forward is None:
            return None

        def describe(argument: Any) -> Any:
            if not isinstance(argument, Node):
                return concrete(argument, sizes)
            if is_forward_state(argument, node):
                return ForwardState(int(str(argument.args[1])))
            return _operand(tensor_type(argument), sizes, is_cold(argument, node), chosen.get(argument))

        args, kwargs = map_aggregate((node.args, dict(node.kwargs)), describe)
        return cls(node.target, args, kwargs, is_saved(node), forward)

    @classmethod
    def _accumulation(cls, node: Node, sizes: Sizes) -> SyntheticCall:
        """`ctx.accumulate` runs as `gradient.add_(term)`. A term may be expanded, but a gradient is not."""
        (term,) = operands(node)
        layout = tensor_type(term)
        gradient = _operand(layout.dense() if 0 in layout.strides else layout, sizes, cold=True)
        return cls(torch.ops.aten.add_.Tensor, (gradient, _operand(layout, sizes, is_cold(term, node))), {})

    def operands(self) -> Iterator[Operand]:
        """Its own, and those of its forward kernel."""
        leaves: list[Any] = []
        map_aggregate((self.args, self.kwargs), leaves.append)
        yield from (leaf for leaf in leaves if isinstance(leaf, Operand))
        if self.forward is not None:
            yield from self.forward.operands()

    def with_tensors(self, wanted: Callable[[Operand], bool] = lambda operand: True) -> SyntheticCall:
        """The call with real tensors for the wanted operands, and for the forward kernel's state."""
        results = self.forward.with_tensors().run() if self.forward is not None else ()

        def make(argument: Any) -> Any:
            if isinstance(argument, ForwardState):
                return results[argument.index]
            return argument.make() if isinstance(argument, Operand) and wanted(argument) else argument

        args, kwargs = map_aggregate((self.args, self.kwargs), make)
        return replace(self, args=args, kwargs=kwargs, forward=None)

    def run(self) -> Any:
        return self.target(*self.args, **self.kwargs)


class OperatorBenchmark:
    """One call, timed again and again. Other calls run in between, and push what it holds out of the caches."""

    def __init__(self, call: SyntheticCall, device: torch.device, may_hold: bool) -> None:
        """With `may_hold`, cold operands and a saved result stay allocated between runs, as they do in a step."""
        self._call, self._device = call, device
        self._may_hold = may_hold and device.type == "cpu"
        self._result: Any = None

    def run(self) -> float:
        """The seconds that one call takes."""
        is_cuda = self._device.type == "cuda"
        if self._may_hold:
            self._call = self._call.with_tensors(lambda operand: operand.is_cold)
        call = self._call.with_tensors()
        if is_cuda:
            torch.cuda.synchronize(self._device)
        launches = CUDA_LAUNCHES if is_cuda else 1
        start = time.perf_counter()
        for _ in range(launches):
            result = call.run()
        if is_cuda:
            torch.cuda.synchronize(self._device)
        seconds = (time.perf_counter() - start) / launches
        self._result = result if call.is_saved and self._may_hold else None
        return seconds


def bytes_needed(node: Node, call: SyntheticCall, sizes: Sizes) -> int:
    """For a benchmark's operands, its workspace and its results."""
    inputs = sum(operand.storage_elements * operand.dtype.itemsize for operand in call.operands())
    return inputs + workspace(node, sizes) + sum(result.nbytes(sizes) for result in result_types(node))


def is_cold(operand: Node, reader: Node) -> bool:
    """Whether an operand is a weight, or comes from an earlier task, and so is not in the processor's caches."""
    maker = storage_of(operand)
    return ctx_op(maker) in SOURCES or info(maker).phase is not info(reader).phase


def is_saved(node: Node) -> bool:
    """Whether a later task reads the node's result, or a view of it."""
    for user in node.users:
        if info(user).phase is not info(node).phase:
            return True
        if (is_view(user) or is_getitem(user)) and is_saved(user):
            return True
    return False


def _operand(value: TensorType, sizes: Sizes, cold: bool, values: Values = None) -> Operand:
    shape = tuple(concrete(size, sizes) for size in value.shape)
    strides = tuple(concrete(stride, sizes) for stride in value.strides)
    return Operand(shape, strides, value.dtype, value.device, cold, values)
