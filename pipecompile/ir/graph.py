"""The joint graph: forward and backward in one torch.fx graph, and what is known about each node.

Operators are `call_function` nodes. All contact with the outside is a `call_method` node on the `ctx` placeholder:
`ctx.py` lists those operations.

A module that cannot be traced is `ctx.eager(name, operands, shapes)`, with `ctx.eager_backward(name, operands,
gradients)` as its derivative. These two count as operators.

The graph is functional. The only operators that write in place are those that add into a `ctx.grad`.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import numpy as np
import sympy
import torch
from torch.fx import Graph, Node

from pipecompile.ir.chunks import Chunking
from pipecompile.ir.ctx import Op
from pipecompile.ir.eager import EagerCall
from pipecompile.ir.sizes import BATCH, Sizes, concrete

EAGER = (Op.EAGER.value, Op.EAGER_BACKWARD.value)
_OPS: dict[object, Op] = {op.value: op for op in Op if op.value not in EAGER}
LOSS_GRADIENT = "loss.grad"
"""The input with which the backward pass begins: 1, unless the step or its loss is scaled."""
OUTPUT_GRADIENT = "gradient of output "
"""Begins the name of an input that takes its place, where the loss is computed outside the model."""
DRAWN = "drawn #"
"""Begins the name of an input that the driver draws for each call, such as a decision of layer drop."""
CoupledLosses = Literal["exact", "per_microbatch"]


class Phase(enum.Enum):
    """When a node runs. The values name the generated functions."""

    PREPARE = "prepare"
    """Once per step, on the whole batch."""
    F = "forward"
    COUPLED = "coupled"
    """Once per step, on the whole batch, between the two passes."""
    R = "recompute"
    B = "backward_input"
    W = "backward_weight"

    @property
    def is_backward(self) -> bool:
        return self in (Phase.B, Phase.W)

    @property
    def sees_whole_batch(self) -> bool:
        return self in (Phase.PREPARE, Phase.COUPLED)


@dataclass(frozen=True)
class TensorType:
    shape: tuple[sympy.Expr, ...]
    strides: tuple[sympy.Expr, ...]
    dtype: torch.dtype
    device: torch.device

    @property
    def numel(self) -> sympy.Expr:
        return sympy.Mul(*self.shape)

    def nbytes(self, sizes: Sizes) -> int:
        return math.prod(concrete(size, sizes) for size in self.shape) * self.dtype.itemsize

    def dense(self, shape: Iterable[sympy.Expr] | None = None, dtype: torch.dtype | None = None) -> TensorType:
        """A contiguous tensor on the same device."""
        shape = self.shape if shape is None else tuple(shape)
        strides = tuple(sympy.Mul(*shape[axis + 1 :]) for axis in range(len(shape)))
        return TensorType(shape, strides, dtype or self.dtype, self.device)

    def order(self, sizes: Sizes) -> tuple[int, ...]:
        """The axes from outermost to innermost in memory. Those that take no memory keep their place."""
        strides = [concrete(stride, sizes) for stride in self.strides]
        stored = [axis for axis, size in enumerate(self.shape) if size != 1 and strides[axis] != 0]
        by_stride = iter(sorted(stored, key=lambda axis: -strides[axis]))
        return tuple(next(by_stride) if axis in stored else axis for axis in range(len(self.shape)))


ValueType = TensorType | tuple[TensorType | None, ...] | None


@dataclass(frozen=True)
class Origin:
    """Where in the model a node comes from."""

    modules: tuple[str, ...] = ()
    """The submodules being called, outermost first."""
    file: str = ""
    line: int = 0

    @property
    def module(self) -> str:
        return self.modules[-1] if self.modules else ""

    def __str__(self) -> str:
        place = f"{self.file}:{self.line}" if self.file else ""
        return f"{self.module} ({place})" if self.module and place else self.module or place or "the model"


@dataclass(frozen=True)
class Info:
    type: ValueType
    origin: Origin
    phase: Phase
    position: int
    """The place along the forward pass. A backward node has that of the forward node that it differentiates."""
    by_autograd: bool = False
    """Made by one of PyTorch's own derivative formulas, rather than by the model's code."""
    draw: int | None = None
    """Random operators with the same one get the same numbers, as under the model's own checkpointing."""
    flops: sympy.Expr = sympy.S.Zero
    """Of a module that runs eagerly."""
    imitates_gpu: bool = False
    """Of a head in chunks, whose sizes depend on the device. As in `Joint`."""


@dataclass(frozen=True)
class Joint:
    """A joint graph with what the passes need to know about it. Passes edit `graph` in place."""

    graph: Graph
    sizes: Sizes
    """The value of each symbol in the batch that was traced."""
    split_inputs: Mapping[str, int]
    """The inputs that hold the batch's rows, each with the axis that does."""
    unsplittable: str | None = None
    """Why the batch cannot be split into micro-batches, if it cannot."""
    calls: Mapping[str, Sequence[Sequence[tuple[sympy.Expr, ...]]]] = field(default_factory=dict)
    """For each module that is called, for each call, the shapes of its tensor arguments."""
    merges: Mapping[int, Merge] = field(default_factory=dict)
    """How each output's values from the micro-batches combine."""
    differentiated: frozenset[int] = frozenset({0})
    """The outputs at which the backward pass begins: the loss, unless that is outside the model."""
    input_gradients: Mapping[str, int] = field(default_factory=dict)
    """For each input that gets a gradient, the output that holds it."""
    awaits_gradients: bool = False
    """Whether the step pauses after its forward pass, until the outputs' gradients have been computed from them."""
    eager: Mapping[str, EagerCall] = field(default_factory=dict)
    chunkings: tuple[Chunking, ...] = ()
    """The loops that were traced on symbolic chunks, until `roll_loops` has replaced them."""
    cross_sample: CrossSample | None = None
    coupled_losses: CoupledLosses | None = None
    """What `split_batch` is to do with operators that mix rows. With None it leaves such a batch whole."""
    coupled: Coupled | None = None
    local_terms: str | None = None
    """Where rows are mixed, if those terms of the loss are computed within each micro-batch."""
    coupled_weights: int = 0
    """How many elements of parameters the coupled part, or those terms, read."""
    epilogue: Graph | None = None
    """What the driver computes after a step, from the outputs with negative indices."""
    gradient_dtypes: Mapping[str, torch.dtype] = field(default_factory=dict)
    """For the parameters whose gradients add up in another dtype than their own."""
    is_sliced: bool = False
    """Whether micro-batches read earlier ones' keys and values, so that their backward tasks must run in reverse."""
    canonical: Joint | None = None
    """The whole batch's graph as it was before `split_batch`, from which a token graph can be made."""
    tokens: TokenCounts | None = None
    """Set for a token graph, whose `sizes` are then the largest that a batch of the traced shape can have."""
    imitates_gpu: bool = False
    """Whether it is traced on the CPU but planned for a GPU, and so has the kernels that the GPU would run."""

    @property
    def typical_sizes(self) -> Sizes:
        """Those for which times are estimated."""
        return self.sizes if self.tokens is None else self.tokens.sizes

    @property
    def most_microbatches(self) -> int:
        return self.sizes[BATCH] if self.tokens is None else self.tokens.most_microbatches

    @property
    def trains(self) -> bool:
        return any(ctx_op(node) is Op.ACCUMULATE or info(node).phase.is_backward for node in body(self.graph))

    @property
    def barrier(self) -> str | None:
        """Why every micro-batch's forward pass has to end before any backward pass begins, if it has to."""
        if self.is_sliced:
            return "long rows are sliced along the sequence"
        if self.coupled is not None:
            return self.coupled.reason
        return "the script reads the model's output before backward()" if self.awaits_gradients else None

    @property
    def has_coupled_loss(self) -> bool:
        """Whether on the whole batch or within each micro-batch."""
        return self.coupled is not None or self.local_terms is not None

    @property
    def weights(self) -> int:
        """How many elements the parameters have that it reads."""
        return sum(int(tensor_type(node).numel) for node in body(self.graph) if ctx_op(node) is Op.WEIGHT)


class TokenCounts(NamedTuple):
    """Of the batch for which a token graph was made."""

    sizes: Sizes
    most_microbatches: int
    is_causal: bool
    work: np.ndarray
    """For each token of the first replica."""


@dataclass(frozen=True)
class CrossSample:
    """A cross-sample dependency: one row's result depends on another's, so micro-batches give other gradients."""

    reason: str
    scope: Literal["statistics", "module", "step"]
    """What would see a micro-batch as if it were the batch: batch norm, a module that runs eagerly, or everything.

    In the last case the batch is not split.
    """
    least_rows: int = 1


@dataclass(frozen=True)
class Coupled:
    """The part of a step that needs all rows at once, such as a contrastive loss with its derivative.

    It runs once, on the last stage's rank, after every micro-batch's forward pass and before any backward pass.
    """

    graph: Graph
    reason: str
    gathered: Mapping[str, Exchanged]
    scattered: Mapping[str, Exchanged]


@dataclass(frozen=True)
class Exchanged:
    """A value that passes through the driver, on its way into the coupled part or out of it."""

    type: TensorType
    merge: Merge
    """How the micro-batches' values make the whole batch's."""


@dataclass(frozen=True)
class Merge:
    """`how` is "first", "sum", "mean" (by rows), "list", "spread" (each row gets its micro-batch's value, on a new
    first axis) or "concatenate": along `axis`, within each of its `groups` equal parts.
    """

    how: str
    axis: int = 0
    groups: Any = 1


class OutputShard(NamedTuple):
    """The key of one part of an output that a sharded layer gives. The driver joins the parts."""

    output: int
    dim: int
    part: int


def info(node: Node) -> Info:
    return node.meta["info"]


def amend(node: Node, **changes: Any) -> None:
    node.meta["info"] = replace(info(node), **changes)


def tensor_type(node: Node) -> TensorType:
    value = info(node).type
    assert isinstance(value, TensorType), node
    return value


def result_types(node: Node) -> list[TensorType]:
    value = info(node).type
    return [item for item in (value if isinstance(value, tuple) else (value,)) if item is not None]


def context(graph: Graph) -> Node:
    return next(iter(graph.nodes))


def new_graph() -> Graph:
    graph = Graph()
    graph.placeholder("ctx")
    return graph


def body(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if node.op in ("call_function", "call_method")]


def last_node(graph: Graph) -> Node:
    return next(iter(reversed(graph.nodes)))  # in torch 2.11 `reversed` gives no iterator


def operands(node: Node) -> list[Node]:
    return [operand for operand in node.all_input_nodes if operand.op != "placeholder"]


def ctx_op(node: Node) -> Op | None:
    """The operation on `ctx` that a node is. None for an operator."""
    return _OPS.get(node.target) if node.op == "call_method" else None


def call_ctx(graph: Graph, op: Op, /, *args: Any, **kwargs: Any) -> Node:
    """Add an operation on `ctx` at the graph's insertion point. The caller gives it its `Info`."""
    return graph.call_method(op.value, (context(graph), *args), kwargs)


def is_eager(node: Node) -> bool:
    return node.op == "call_method" and node.target in EAGER


def is_drawn(node: Node) -> bool:
    return ctx_op(node) is Op.INPUT and ctx_key(node).startswith(DRAWN)


def is_seed(node: Node) -> bool:
    """Whether it is a gradient with which the backward pass begins."""
    return ctx_op(node) is Op.INPUT and (ctx_key(node) == LOSS_GRADIENT or ctx_key(node).startswith(OUTPUT_GRADIENT))


def ctx_key(node: Node) -> Any:
    """The first argument of a `ctx` method: the name of a tensor, or the index of an output."""
    return node.args[1]


def insert(anchor: Node, target: Callable[..., Any] | Op, args: tuple[Any, ...], type: ValueType, **kw: Any) -> Node:
    """Add a node before `anchor`, with its origin, phase and position."""
    graph = anchor.graph
    with graph.inserting_before(anchor):
        node = call_ctx(graph, target, *args, **kw) if isinstance(target, Op) else graph.call_function(target, args, kw)
    node.meta["info"] = replace(info(anchor), type=type)
    return node


def ancestors(roots: Iterable[Node], skip: Callable[[Node], bool] = lambda node: False) -> list[Node]:
    """The roots and all that they read, each after its operands. A skipped node is neither listed nor entered."""
    done: dict[Node, None] = {}
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, expanded = stack.pop()
        if expanded:
            done[node] = None
        elif node not in done:
            stack.append((node, True))
            stack.extend((operand, False) for operand in reversed(operands(node)) if not skip(operand))
    return list(done)
