"""The functions of generated code that Inductor compiles, and for which sizes it compiles them."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from pipecompile.errors import PipeCompileError
from pipecompile.runtime.inductor import Kernel, Layout, Layouts, compile_kernel

__all__ = ["Layout", "region"]

MAX_KERNELS = 8
"""For one region. Sizes that none of them serves then run uncompiled."""
MAX_REMEMBERED = 256
"""Sizes for which a region knows its kernel without asking each."""

Sizes = tuple[int, ...]


class _Choice(NamedTuple):
    run: Callable[..., Sequence[Tensor]]
    expected: list[tuple[torch.dtype, Sizes, Sizes]]


class CompiledRegion:
    """The first sizes get a kernel of their own, which is the fastest. Others share one with symbolic sizes."""

    def __init__(self, function: Callable[..., Any], takes: Layouts, gives: Layouts) -> None:
        self._function, self._takes, self._gives = function, takes, gives
        self.symbols = tuple(inspect.signature(takes).parameters)
        self._kernels: dict[torch.device, list[Kernel]] = {}
        self._choices: dict[tuple[torch.device, Sizes], _Choice] = {}

    def __call__(self, *arguments: Any) -> list[Tensor]:
        sizes, tensors = arguments[: len(self.symbols)], arguments[len(self.symbols) :]
        device = tensors[0].device
        run, expected = self._choices.get((device, sizes)) or self._choose(device, sizes, is_fixed=True)
        operands = (
            tensor if (tensor.dtype, tensor.shape, tensor.stride()) == layout else _laid_out(tensor, *layout)
            for tensor, layout in zip(tensors, expected, strict=True)
        )
        return [result.detach() for result in run(*sizes, *operands)]  # an operator, so that a MemoryGauge sees them

    def prepare(self, device: torch.device, microbatches: Iterable[Mapping[str, int]]) -> bool:
        """Compile what these sizes need. Returns whether all of them have a kernel."""
        wanted = sorted({tuple(sizes[name] for name in self.symbols) for sizes in microbatches}, reverse=True)
        choices = [self._choices.get((device, each)) or self._choose(device, each, len(wanted) == 1) for each in wanted]
        return all(choice.run is not self._function for choice in choices)

    def kernel_count(self, device: torch.device) -> int:
        return len(self._kernels.get(device, ()))

    def _choose(self, device: torch.device, sizes: Sizes, is_fixed: bool) -> _Choice:
        kernels = self._kernels.setdefault(device, [])
        kernel = next((each for each in kernels if each.serves(sizes)), None)
        if kernel is None and len(kernels) < MAX_KERNELS:
            kernels.append(kernel := self._compile(device, sizes, is_fixed and not kernels))
        if len(self._choices) == MAX_REMEMBERED:
            del self._choices[next(iter(self._choices))]
        expected = [(each.dtype, tuple(each.shape), tuple(each.steps)) for each in self._takes(*sizes)]
        choice = self._choices[device, sizes] = _Choice(self._function if kernel is None else kernel.run, expected)
        return choice

    def _compile(self, device: torch.device, sizes: Sizes, is_fixed: bool) -> Kernel:
        try:
            return compile_kernel(self._function, self._takes, self._gives, device, sizes, is_fixed)
        except Exception as error:
            tool = "Triton and a C compiler" if device.type == "cuda" else "a C++ compiler, which CXX may name"
            cause = next(iter(str(error).strip().splitlines()), type(error).__name__)
            raise PipeCompileError(
                f"Inductor could not compile {self._function.__name__}: {cause}\nOn this device it needs {tool}. "
                'To train without it, pass backend="eager".'
            ) from error


_LOADED: WeakValueDictionary[str, CompiledRegion] = WeakValueDictionary()
"""By their bytecode: equal regions of other stages, and of the model's other traces, share their kernels."""


def region(takes: Layouts, gives: Layouts) -> Callable[[Callable[..., Any]], CompiledRegion]:
    """Decorates a function of sizes and then tensors. From the sizes these give its operands' and results' layouts."""

    def decorate(function: Callable[..., Any]) -> CompiledRegion:
        codes = [each.__code__ for each in (function, takes, gives)]
        key = repr([(code.co_code, code.co_consts, code.co_names) for code in codes]) + str(inspect.signature(takes))
        return _LOADED.setdefault(key, CompiledRegion(function, takes, gives))

    return decorate


def _laid_out(tensor: Tensor, dtype: torch.dtype, shape: Sizes, strides: Sizes) -> Tensor:
    """A kernel reads memory as it was traced. A value that was received, for one, has lost the gaps of a slice."""
    if (tensor.dtype, tensor.shape) != (dtype, shape):
        raise RuntimeError(f"a region is given {tensor.dtype}{list(tensor.shape)}, not {dtype}{list(shape)}")
    if all(size == 1 or given == wanted for size, given, wanted in zip(shape, tensor.stride(), strides, strict=True)):
        return tensor
    return tensor.new_empty_strided(shape, strides).copy_(tensor)
