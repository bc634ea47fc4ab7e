"""The blocks of generated code as Inductor compiles them, and for which sizes it does."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from pipecompile.compat.inductor import Kernel, compile_kernel
from pipecompile.errors import PipeCompileError
from pipecompile.ir.fusion import BlockSpec
from pipecompile.runtime.block_tracing import (
    BlockFunction,
    compile_block,
    flatten,
    operand_layouts,
    raise_from_source,
    unflatten,
)
from pipecompile.runtime.fallback import FallbackError
from pipecompile.runtime.layouts import SizedLayout

MAX_KERNELS = 8
"""For one block. Sizes that none of them serves then run uncompiled."""
MAX_REMEMBERED = 256
"""Sizes for which a block knows its kernel without asking each."""


class _Choice(NamedTuple):
    """How a block runs at given sizes. Without a kernel it runs uncompiled."""

    kernel: Kernel | None
    operands: list[SizedLayout]


class BlockKernels:
    """One block's kernels. The first sizes get their own, which is the fastest. Others share a symbolic one."""

    def __init__(self, function: BlockFunction, spec: BlockSpec, device: torch.device) -> None:
        self._function, self._spec, self._device = function, spec, device
        self._kernels: list[Kernel] = []
        self._choices: dict[tuple[int, ...], _Choice] = {}
        self.warning: str | None = None
        """Why it compiles no more."""

    def compile_one(self, microbatches: Iterable[Mapping[str, int]]) -> bool:
        """Compile one of the kernels that these sizes need. Returns whether any was missing."""
        wanted = {tuple(sizes[name] for name in self._spec.symbols) for sizes in microbatches}
        missing = [sizes for sizes in wanted if self.choose(sizes).kernel is None]
        if not missing or self.warning is not None:
            return False
        self._compile(max(missing), is_fixed=len(wanted) == 1 and not self._kernels)
        self._choices.clear()
        return True

    def choose(self, sizes: tuple[int, ...]) -> _Choice:
        """It never compiles, for that would keep the other ranks waiting in the middle of a step."""
        if sizes not in self._choices:
            if len(self._choices) == MAX_REMEMBERED:
                del self._choices[next(iter(self._choices))]
            kernel = next((kernel for kernel in self._kernels if kernel.serves(sizes)), None)
            self._choices[sizes] = _Choice(kernel, operand_layouts(self._spec, sizes, self._device))
        return self._choices[sizes]

    def _compile(self, sizes: Sequence[int], is_fixed: bool) -> None:
        if len(self._kernels) == MAX_KERNELS:
            self.warning = (
                f"Inductor has compiled a part of the model {MAX_KERNELS} times, for different sizes, so further "
                "sizes run that part uncompiled. Pad batches to a few shapes."
            )
            return
        try:
            self._kernels.append(compile_block(self._function, self._spec, self._device, sizes, is_fixed))
        except Exception as error:
            name = self._function.__name__
            _check_compiler(name, self._device)
            self.warning = f"Inductor failed on the block {name}, so it runs uncompiled: {_first_line(error)}"


_SHARED: WeakValueDictionary[tuple[str, torch.device], BlockKernels] = WeakValueDictionary()
"""Equal blocks of a rank's other stages, and of the model's other traces, have the same kernels."""


def kernels_for(function: BlockFunction, spec: BlockSpec, device: torch.device) -> BlockKernels:
    return _SHARED.setdefault((spec.key, device), BlockKernels(function, spec, device))


def compiled_function(function: BlockFunction, spec: BlockSpec, kernels: BlockKernels) -> BlockFunction:
    """What takes the place of a block's function in its stage."""
    size_count = len(spec.symbols)
    leading_count = size_count + spec.needs_device

    def call(*arguments: Any) -> Any:
        sizes, leading = arguments[:size_count], arguments[:leading_count]
        operands = flatten(arguments[leading_count:])
        del arguments  # the list now has the only reference to a saved tensor, so the kernel can free it
        kernel, layouts = kernels.choose(sizes)
        if kernel is None or not _bring_into_layouts(operands, layouts, spec):
            return function(*leading, *unflatten(operands, spec.parameters))
        operands[:0] = [sizes[at] for at in kernel.symbolic]
        try:
            outputs = kernel.run(operands)
        except FallbackError as failure:
            position, error = failure.position, failure.__cause__
        else:
            # Detaching is an operator, which lets a MemoryGauge see tensors that generated code has allocated.
            results = unflatten(map(Tensor.detach, outputs), spec.results)
            return results[0] if len(results) == 1 else tuple(results) or None
        assert error is not None
        raise_from_source(function, spec, sizes, position, error)

    return call


def _bring_into_layouts(operands: list[Any], layouts: Sequence[SizedLayout], spec: BlockSpec) -> bool:
    """Copy the operands that lie otherwise than they were traced, and return whether the kernel can then take them.

    A value that was received, for one, has lost the gaps of a slice.
    """
    for at, (operand, layout) in enumerate(zip(operands, layouts, strict=True)):
        if operand is None or not layout.has_type_of(operand):
            return False
        if operand.is_neg():  # as `z.conj().imag` is: its memory holds the opposite values
            return False
        if not layout.has_strides_of(operand):
            if at in spec.gradients or layout.is_expanded:
                return False
            operands[at] = layout.copy_of(operand)
    return True


def _check_compiler(name: str, device: torch.device) -> None:
    """Raise if Inductor cannot compile even one sum, for then the fault lies with the machine and not with a block."""
    try:
        compile_kernel(lambda _, given: [given[0] + 1], lambda _: [torch.empty(2, device=device)], (), True, {})
    except Exception as error:
        tool = "Triton and a C compiler" if device.type == "cuda" else "a C++ compiler, which CXX may name"
        raise PipeCompileError(
            f"Inductor could not compile {name}: {_first_line(error)}\nOn this device it needs {tool}. "
            'To train without it, pass backend="eager".'
        ) from error


def _first_line(error: Exception) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
