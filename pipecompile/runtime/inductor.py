"""Every use of Inductor. Regions are plain aten operators already, so they go to it without passing through Dynamo."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

_OPTIONS = {
    "compile_threads": 1,  # a pool of processes could outlive the rank, and a region is only a kernel or two
    "emulate_precision_casts": True,  # half precision rounds after each operator, as in eager mode
    "joint_graph_constant_folding": False,  # it would make 0 of 0 * inf
    "comprehensive_padding": False,
    "size_asserts": False,  # the caller checks its operands
    "triton.cudagraphs": False,  # they would reuse the memory of results that are still saved
}


class Layout(NamedTuple):
    dtype: torch.dtype
    shape: Sequence[Any]
    strides: Sequence[Any] | None = None
    """None if it is contiguous."""

    @property
    def steps(self) -> Sequence[Any]:
        if self.strides is not None:
            return self.strides
        steps = [1] * len(self.shape)
        for axis in reversed(range(1, len(steps))):
            steps[axis - 1] = steps[axis] * self.shape[axis]
        return steps

    def empty(self, device: torch.device) -> Tensor:
        return torch.empty_strided(self.shape, self.steps, dtype=self.dtype, device=device)


Layouts = Callable[..., Sequence[Layout]]


class Kernel(NamedTuple):
    run: Callable[..., Sequence[Tensor]]
    serves: Callable[[Sequence[int]], bool]
    """Whether all that compiling assumed holds for these sizes."""


def compile_kernel(
    function: Callable[..., Sequence[Tensor]],
    takes: Layouts,
    gives: Layouts,
    device: torch.device,
    sizes: Sequence[int],
    is_fixed: bool,
) -> Kernel:
    """Unless they are fixed, sizes above 1 become symbols."""
    # These take seconds to import, and the eager backend never needs them.
    from torch._dispatch.python import enable_python_dispatcher
    from torch._dynamo.source import ConstantSource
    from torch._inductor import config
    from torch._inductor.compile_fx import compile_fx
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.fx.experimental.proxy_tensor import make_fx
    from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

    env = ShapeEnv(duck_shape=False)
    fixed = {at: size for at, size in enumerate(sizes) if is_fixed or size < 2}
    free = [at for at in range(len(sizes)) if at not in fixed]

    def symbol(at: int) -> Any:
        source = ConstantSource(f"size_{at}")
        expression = env.create_symbol(sizes[at], source, DimDynamic.DYNAMIC)
        return env.create_symintnode(expression, hint=sizes[at], source=source)

    def all_sizes(symbols: Sequence[Any]) -> list[Any]:
        values = fixed | dict(zip(free, symbols, strict=True))
        return [values[at] for at in range(len(sizes))]

    def with_traced_strides(*arguments: Any) -> list[Tensor]:
        """The operators that read the results rely on their order in memory."""
        given = all_sizes(arguments[: len(free)])
        results = function(*given, *arguments[len(free) :])
        return [layout.empty(device).copy_(each) for layout, each in zip(gives(*given), results, strict=True)]

    symbols, mode = list(map(symbol, free)), FakeTensorMode(shape_env=env)
    with config.patch(_OPTIONS), torch.no_grad(), torch._guards.tracing(torch._guards.TracingContext(mode)):
        with mode, enable_python_dispatcher():
            examples = [*symbols, *(layout.empty(device) for layout in takes(*all_sizes(symbols)))]
        graph = make_fx(with_traced_strides, tracing_mode="symbolic")(*examples)
        compiled: Any = compile_fx(graph, examples)
    guards = env.produce_guards_expression(symbols) or "True"

    def run(*arguments: Any) -> Sequence[Tensor]:
        return compiled(*(arguments[at] for at in free), *arguments[len(sizes) :])

    def serves(others: Sequence[int]) -> bool:
        is_same = all(others[at] == size for at, size in fixed.items())
        return is_same and env.evaluate_guards_expression(guards, [others[at] for at in free])

    return Kernel(run, serves)
