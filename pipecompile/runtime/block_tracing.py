"""Run a block's own function on tensors without values: to show Inductor what to compile, and to place an error."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.overrides import TorchFunctionMode

from pipecompile.compat.inductor import Kernel, Size, compile_kernel, operator_name
from pipecompile.ir.fusion import BlockSpec, OperatorSpec, TensorLayout
from pipecompile.runtime.fallback import call_hidden
from pipecompile.runtime.layouts import SizedLayout

aten = torch.ops.aten

BlockFunction = Callable[..., Any]


def compile_block(
    function: BlockFunction, spec: BlockSpec, device: torch.device, sizes: Sequence[int], is_fixed: bool
) -> Kernel:
    """The kernel returns the block's results without their lists, and after them one tensor for each assertion."""

    def make_operands(sizes: Sequence[Size]) -> list[Tensor]:
        return [layout.empty() for layout in operand_layouts(spec, sizes, device)]

    def traced(sizes: Sequence[Size], operands: Sequence[Tensor]) -> list[Tensor]:
        tracer = _Tracer(spec, sizes, device)
        return [*tracer.run(function, operands), *tracer.assertions]

    return compile_kernel(traced, make_operands, sizes, is_fixed, {aten.nll_loss_backward.default: _nll_loss_backward})


def raise_from_source(
    function: BlockFunction, spec: BlockSpec, sizes: Sequence[int], position: int, error: BaseException
) -> NoReturn:
    """Raise an operator's error again from its line in the stage's source, by which a RankError finds the model's."""
    stepper = _Failing(spec, sizes, position, error)
    stepper.run(function, [stepper.empty(layout) for layout in spec.operands])
    raise error


def operand_layouts(spec: BlockSpec, sizes: Sequence[Size], device: torch.device) -> list[SizedLayout]:
    named = dict(zip(spec.symbols, sizes, strict=True))
    return [SizedLayout.of(layout, named, device) for layout in spec.operands]


def flatten(values: Iterable[Any]) -> list[Any]:
    """The tensors among a block's arguments or results, out of their lists."""
    tensors = []
    for value in values:
        if isinstance(value, list):
            tensors += value
        else:
            tensors.append(value)
    return tensors


def unflatten(tensors: Iterable[Any], lengths: Sequence[int | None]) -> list[Any]:
    rest = iter(tensors)
    return [next(rest) if length is None else list(islice(rest, length)) for length in lengths]


class _Stepper(TorchFunctionMode):
    """Follows a block's function through the operators of its spec. Views run as they are."""

    def __init__(self, spec: BlockSpec, sizes: Sequence[Size], device: torch.device) -> None:
        super().__init__()
        self._spec, self._device = spec, device
        self._sizes = dict(zip(spec.symbols, sizes, strict=True))
        self._position = 0

    def run(self, function: BlockFunction, operands: Sequence[Tensor]) -> list[Tensor]:
        spec = self._spec
        leading = [*self._sizes.values(), self._device] if spec.needs_device else self._sizes.values()
        with self:
            returned = function(*leading, *unflatten(operands, spec.parameters))
        assert self._position == len(spec.operators), "the function does not call the operators of its spec"
        return flatten([returned] if len(spec.results) == 1 else returned or ())

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        operators = self._spec.operators
        if self._position == len(operators) or operator_name(func) != operators[self._position].name:
            return func(*args, **(kwargs or {}))
        operator = operators[self._position]
        results = self.call(operator, func, args, kwargs or {})
        self._position += 1
        if operator.returns_tuple:
            return tuple(results)
        return results[0] if results else None

    def call(self, operator: OperatorSpec, func: Any, args: Sequence[Any], kwargs: Any) -> Sequence[Tensor | None]:
        raise NotImplementedError

    def sized(self, layout: TensorLayout) -> SizedLayout:
        return SizedLayout.of(layout, self._sizes, self._device)


class _Tracer(_Stepper):
    """Hides from Inductor the operators that it may not fuse, and gives all results their traced strides."""

    def __init__(self, spec: BlockSpec, sizes: Sequence[Size], device: torch.device) -> None:
        super().__init__(spec, sizes, device)
        self.assertions: list[Tensor] = []
        """An empty tensor from each. Later fallbacks read the last, so none runs before the check that guards it."""

    def call(self, operator: OperatorSpec, func: Any, args: Sequence[Any], kwargs: Any) -> Sequence[Tensor | None]:
        layouts = [None if layout is None else self.sized(layout) for layout in operator.results]
        if operator.is_fusible:
            returned = func(*args, **kwargs)
            values = returned if operator.returns_tuple else [returned]
            return [layout and _with_strides(value, layout) for value, layout in zip(values, layouts, strict=True)]
        last_assertion = self.assertions[-1:]
        if layouts or operator.writes:
            return call_hidden(self._position, func, args, kwargs, layouts, operator.writes, last_assertion)
        nothing = SizedLayout(torch.uint8, (0,), (1,), self._device)
        self.assertions += flatten(call_hidden(self._position, func, args, kwargs, [nothing], False, last_assertion))
        return []


class _Failing(_Stepper):
    """Computes nothing, and raises at one operator."""

    def __init__(self, spec: BlockSpec, sizes: Sequence[int], position: int, error: BaseException) -> None:
        super().__init__(spec, sizes, torch.device("meta"))
        self._failing, self._error = position, error

    def call(self, operator: OperatorSpec, func: Any, args: Sequence[Any], kwargs: Any) -> Sequence[Tensor | None]:
        if self._position == self._failing:
            raise self._error
        return [None if layout is None else self.empty(layout) for layout in operator.results]

    def empty(self, layout: TensorLayout) -> Tensor:
        return self.sized(layout._replace(on_cpu=False)).empty()


def _with_strides(value: Tensor, layout: SizedLayout) -> Tensor:
    """Inductor's decomposition of an operator may choose other strides than its kernel. The copy is fused away."""
    assert value.dtype is layout.dtype and value.ndim == len(layout.shape), "a result is not as it was traced"
    for size, wanted, given in zip(layout.shape, layout.strides, value.stride(), strict=True):
        if not statically_known_true(size == 1) and not statically_known_true(wanted == given):
            return aten.copy(layout.empty(), value)
    return value


def _nll_loss_backward(
    gradient: Tensor,
    scores: Tensor,
    labels: Tensor,
    class_weights: Tensor | None,
    reduction: int,
    ignore_index: int,
    total_weight: Tensor,
) -> Tensor:
    """By comparing each class with the label, which fuses with what follows. PyTorch's rule scatters into zeros."""
    if reduction == 1:  # the mean
        gradient = gradient / total_weight
    if scores.ndim == 2:
        labels, gradient = labels.unsqueeze(1), gradient.reshape(-1, 1)
    if class_weights is not None:
        gradient = gradient * class_weights
    classes = torch.arange(scores.shape[-1], dtype=torch.int32, device=scores.device)
    counted_labels = torch.where(labels == ignore_index, -1, labels).int()
    return torch.where(classes == counted_labels, -gradient, 0)
