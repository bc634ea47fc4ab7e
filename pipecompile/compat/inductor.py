"""Every use of Inductor's private interface.

A block is plain aten operators already, with its backward pass written out. So it goes to Inductor's own compiler
directly, without Dynamo and AOTAutograd, which would turn each in-place sum into a temporary and a copy.
"""

from __future__ import annotations

import operator
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx import Graph, GraphModule
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

aten = torch.ops.aten

OPTIONS: dict[str, object] = {
    # The results stay close to eager's.
    "emulate_precision_casts": True,  # half precision rounds after each operator
    "pattern_matcher": False,  # its rewrites move roundings, and take seconds to set up
    # The order and the memory stay as they were planned.
    "reorder_for_locality": False,
    "reorder_for_peak_memory": False,
    "comprehensive_padding": False,
    "layout_optimization": False,
    "triton.cudagraphs": False,  # they would reuse the memory of results that are still saved
    "compile_threads": 1,  # a pool of processes could outlive the rank
}

Size = Any
"""An int, or a symbolic one."""
BoxedFunction = Callable[[list[Any]], Sequence[Tensor]]
"""It takes its arguments as a list and empties it, so that it can free each after its last use."""


class Kernel(NamedTuple):
    """A compiled function. Its arguments are the sizes at `symbolic`, and then the tensors."""

    run: BoxedFunction
    symbolic: tuple[int, ...]
    serves: Callable[[Sequence[int]], bool]
    """Whether all that compiling assumed holds for these sizes."""


def compile_kernel(
    function: Callable[[Sequence[Size], Sequence[Tensor]], Sequence[Tensor]],
    make_operands: Callable[[Sequence[Size]], Sequence[Tensor]],
    sizes: Sequence[int],
    is_fixed: bool,
    decompositions: Mapping[Any, Callable[..., Any]],
) -> Kernel:
    """Compile `function(sizes, operands)`. Unless they are fixed, sizes above 1 become symbols.

    Both functions run once, on fake tensors. `decompositions` take the place of Inductor's own for those operators.
    """
    # These take seconds to import, and the eager backend never needs them.
    from torch._dynamo.source import ConstantSource
    from torch._inductor import config

    shape_env = ShapeEnv(duck_shape=False)
    symbolic = tuple(at for at, size in enumerate(sizes) if size > 1 and not is_fixed)
    symbols: list[Size] = []
    for at in symbolic:
        source = ConstantSource(f"size_{at}")
        expression = shape_env.create_symbol(sizes[at], source, DimDynamic.DYNAMIC)
        symbols.append(shape_env.create_symintnode(expression, hint=sizes[at], source=source))

    def all_sizes(values: Sequence[Size]) -> list[Size]:
        given = dict(zip(symbolic, values, strict=True))
        return [given.get(at, size) for at, size in enumerate(sizes)]

    def flat_function(*arguments: Any) -> list[Tensor]:
        return list(function(all_sizes(arguments[: len(symbolic)]), arguments[len(symbolic) :]))

    fake_mode = FakeTensorMode(shape_env=shape_env)
    tracing = torch._guards.tracing(torch._guards.TracingContext(fake_mode))
    with config.patch(OPTIONS), tracing, enable_python_dispatcher(), torch.no_grad(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"torch\._inductor")  # advice on TF32, complex numbers and such
        with fake_mode:
            examples = [*symbols, *make_operands(all_sizes(symbols))]
        table = _decompositions() | dict(decompositions)
        run = lower(make_fx(flat_function, table, tracing_mode="symbolic")(*examples), examples)
    guards = shape_env.produce_guards_expression(symbols) or "True"

    def serves(others: Sequence[int]) -> bool:
        values = [others[at] for at in symbolic]
        return all_sizes(values) == list(others) and shape_env.evaluate_guards_expression(guards, values)

    return Kernel(run, symbolic, serves)


def lower(module: GraphModule, examples: Sequence[Any]) -> BoxedFunction:
    """Generate and build the kernels of a graph. Its results keep the strides that they have on fake tensors."""
    from torch._inductor.compile_fx import compile_fx_inner
    from torch._inductor.virtualized import V

    module.graph.eliminate_dead_code()
    module.recompile()
    _store_once(module.graph)
    output = module.graph.output_node()
    output.meta["user_visible_output_idxs"] = list(range(len(output.args[0])))  # type: ignore[arg-type]
    with V.set_fake_mode(torch._guards.TracingContext.get().fake_mode):
        return compile_fx_inner(module, examples, is_inference=True)


def _store_once(graph: Graph) -> None:
    """Have each value that leaves the generated code stored where it is made, with its strides, as in eager mode.

    Otherwise Inductor may compute it anew for each view that it hands out. That takes more memory than was planned, and
    the copies may differ in the last bit.
    """
    for reader in graph.nodes:
        if reader.op != "output" and getattr(reader.target, "namespace", "aten") in ("aten", "prims"):
            continue
        for value in reader.all_input_nodes:
            while value.target is operator.getitem or getattr(value.target, "is_view", False):
                value = value.all_input_nodes[0]
            if value.op == "call_function":
                value.meta["inductor_realize_to_strides"] = True


def _decompositions() -> dict[Any, Callable[..., Any]]:
    """Inductor's, but that matrix products stay library calls however small they are."""
    from torch._inductor.decomposition import select_decomp_table

    products = (aten.mm.default, aten.bmm.default, aten.addmm.default)
    return {target: rule for target, rule in select_decomp_table().items() if target not in products}


def operator_name(function: Any) -> str | None:
    """ "aten::mm" for aten.mm and for any of its overloads. None for what is no operator, such as a tensor's method."""
    return getattr(getattr(function, "overloadpacket", function), "_qualified_op_name", None)
