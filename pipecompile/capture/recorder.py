"""Write down, as a torch.fx graph, the operators that reach the dispatcher while the model runs on fake tensors."""

from __future__ import annotations

import operator
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from types import CodeType
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_aggregate

from pipecompile.capture.answers import Query
from pipecompile.capture.conditions import Reader
from pipecompile.capture.gradient_shapes import differ_in_rows
from pipecompile.capture.origins import ModuleStack, in_models_backward, model_site
from pipecompile.capture.retry_state import UntraceableError
from pipecompile.capture.shape_cache import ShapeCache
from pipecompile.compat import dispatcher, tracing
from pipecompile.errors import CaptureError
from pipecompile.ir.ctx import Op
from pipecompile.ir.graph import Info, Origin, Phase, TensorType, amend, body, call_ctx, info, new_graph, tensor_type
from pipecompile.ir.operators import is_random
from pipecompile.ir.sizes import ROWS, has_rows

_VIEWS = (torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default)


class Recorder:
    """Builds the joint graph, and knows which node each fake tensor stands for."""

    def __init__(self, shapes: tracing.SymbolicShapes, modules: ModuleStack, read: Reader) -> None:
        self.graph = new_graph()
        self.phase = Phase.F
        self.shapes = shapes
        self.constants: dict[str, Tensor] = {}
        self.host_inputs: dict[str, Tensor] = {}
        """The inputs that `host.py` has computed from the batch."""
        self.fixed_at: Origin | None = None
        """Where the model turned the symbol for its rows into a number."""
        self.differentiated: Origin | None = None
        """The line whose backward pass has begun last."""
        self.hooks = ExitStack()
        """Those on autograd's nodes. They must be removed, as the garbage collector finds no cycle through them."""
        self._modules, self._read = modules, read
        self._shape_cache = ShapeCache(shapes)
        self._nodes: dict[int, tuple[Tensor, Node]] = {}
        """By a tensor's id. The tensor is kept, so that its id is not used again."""
        self._fakes: dict[Node, Any] = {}
        self._forward: list[Info] = []
        self._autograd_numbers: list[int] = []
        """For each forward node, the sequence number that autograd was to give next."""
        self._anchor = Info(None, Origin(), Phase.F, 0)
        """That of the latest forward node, or in the backward pass that of the one being differentiated."""
        self._outer_node = tracing.running_autograd_node()
        self._draws: dict[int, int] = {}
        self._seed = 0
        self._replacements = shapes.replacements()
        shapes.on_read = self._note_read
        self.sizes_read: set[sympy.Basic] = set()
        """Those that were turned into numbers."""
        self.row_readers: set[CodeType] = set()
        """The model's functions in which that happened to a size with rows, as by `len`, `range` or `split`."""
        self._fixes_rows: set[int | None] = set()
        """The autograd nodes whose formulas have read the rows as a number, and so serve the whole batch only."""

    @contextmanager
    def watching_seed(self) -> Iterator[None]:
        """Give the generator a seed of our own, so that `draw` notices if the model sets another."""
        with torch.random.fork_rng([]):
            self._seed = torch.Generator().seed()
            torch.default_generator.manual_seed(self._seed)
            yield

    def source(self, kind: Op, name: str, fake: Tensor) -> None:
        """Record an input, a parameter or a buffer."""
        self._bind(self.call(kind, name), fake)

    def constant(self, tensor: Tensor, fake: Tensor) -> None:
        """Record a real tensor that is neither an input, a parameter nor a buffer."""
        name = f"constant_{len(self.constants)}"
        self.constants[name] = tensor
        self.source(Op.CONSTANT, name, fake)

    def call(self, op: Op, key: Any, *tensors: Tensor) -> Node:
        """Add an operation on `ctx`."""
        nodes = [self.node_of(tensor) for tensor in tensors]
        return self._describe(call_ctx(self.graph, op, key, *nodes))

    def node_of(self, tensor: Tensor) -> Node:
        """The node that holds a tensor's present value. A real tensor becomes a constant."""
        tensor = tracing.unwrap(tensor)
        if id(tensor) not in self._nodes:
            if isinstance(tensor, tracing.FakeTensor):
                raise self.untraceable(
                    "the model uses a tensor that no operator made, such as a new parameter",
                    "Make layers in __init__, and other tensors with PyTorch operators",
                )
            self.constant(tensor, tensor)
        return self._nodes[id(tensor)][1]

    def error(self, cause: str, way_out: str) -> CaptureError:
        return CaptureError(f"{cause}, at {self._modules.origin()}. {way_out}.")

    def untraceable(self, cause: str, way_out: str) -> UntraceableError:
        return UntraceableError(f"{cause}, at {self._modules.origin()}", way_out, self.modules)

    @property
    def modules(self) -> tuple[str, ...]:
        """The modules being called, or being differentiated, outermost first."""
        if self._modules.current or self.phase is not Phase.B:
            return self._modules.current
        return self._anchor.origin.modules

    def note_differentiating(self, gradients: Any) -> None:
        """A pre-hook for autograd's nodes, which may raise before they call any operator."""
        index = bisect_right(self._autograd_numbers, tracing.running_autograd_number() or 0)
        self.differentiated = self._forward[index].origin if index < len(self._forward) else None

    def fake_of(self, node: Node, *dtypes: torch.dtype) -> Tensor | None:
        """A node's value, if it is a tensor, and of one of these dtypes if any are given."""
        fake = self._fakes.get(node)
        return fake if isinstance(fake, Tensor) and (not dtypes or fake.dtype in dtypes) else None

    def run(self, func: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Call an operator on fake tensors, and record it."""
        result = self.fake_result(func, args, kwargs)
        self.record(func, args, kwargs, result)
        return result

    def fake_result(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return self._shape_cache.call(func, args, kwargs)

    def record(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> None:
        """Add a node for a call, unless the operator only reports something of a tensor, such as its size."""
        if not (dispatcher.returns_tensors(func) or dispatcher.returns_nothing(func)):
            return
        with tracing.without_function_modes():
            node = self.operator(func, args, kwargs)
            self._bind(node, result)
            if func in _VIEWS:
                _spell_rows_as_result(node)
        if is_random(node):
            amend(node, draw=self.draw())

    def draw(self) -> int:
        """The `Info.draw` of a random operator.

        It follows a number from the real generator, so code that rewinds that, as a checkpoint does, gets it again.
        """
        if torch.initial_seed() != self._seed:
            raise self.error("the model seeds the generator that it draws from", "Keep fixed noise in a buffer")
        token = tracing.for_real(lambda: int(torch.randint(2**62, (), device="cpu")))
        return self._draws.setdefault(token, len(self._draws))

    def eager(self, op: Op, arguments: tuple[Any, ...], results: Sequence[Tensor]) -> Node:
        """Record the forward or the backward of a module that runs eagerly."""
        node = self._describe(call_ctx(self.graph, op, *arguments))
        self._bind(node, results)
        return node

    def read(self, kind: Query, name: str) -> Tensor:
        """A `Reader` that also knows this graph's constants and host inputs."""
        if kind is Op.INPUT and name in self.host_inputs:
            return self.host_inputs[name]
        return self.constants[name] if kind is Op.CONSTANT else self._read(kind, name)

    def update_types(self) -> None:
        """Bring the nodes' types up to date, in case the model has fixed a size since they were recorded."""
        if (fixed := self.shapes.replacements()) != self._replacements:
            self._replacements = fixed
            for node in body(self.graph):
                self._set_type(node)

    def operator(self, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Node:
        """Add a node for a call, with no result bound to it."""
        node_args, node_kwargs = self.arguments((tuple(args), kwargs))
        return self._describe(self.graph.call_function(func, node_args, node_kwargs))

    def arguments(self, values: Any) -> Any:
        """The same values with nodes for tensors, and expressions for symbolic sizes."""
        return map_aggregate(values, self._argument)

    def _bind(self, node: Node, result: Any) -> None:
        """Make a node stand for a fake result. Each tensor in a tuple gets a node of its own."""
        self._fakes[node] = result
        self._set_type(node)
        if isinstance(result, Tensor):
            if result.layout != torch.strided:
                raise self.error(f"{node.target} gives a sparse tensor", "Use dense tensors (sparse=False)")
            self._nodes[id(result)] = result, node
        elif isinstance(result, (tuple, list)):
            for index, item in enumerate(result):
                if isinstance(item, Tensor):
                    part = self.graph.call_function(operator.getitem, (node, index))
                    part.meta["info"] = info(node)
                    self._bind(part, item)

    def _describe(self, node: Node) -> Node:
        """Give a new node its `Info`, all but the type."""
        node.meta["info"] = self._forward_info() if self.phase is Phase.F else self._backward_info()
        if self.fixed_at is None and self.shapes.is_fixed(ROWS):
            self.fixed_at = self._anchor.origin
        return node

    def _note_read(self, size: sympy.Basic) -> None:
        self.sizes_read.add(size)
        if has_rows(size):
            if self.phase is Phase.B:
                self._fixes_rows.add(tracing.running_autograd_number())
            if site := model_site():
                self.row_readers.add(site[0])

    def _forward_info(self) -> Info:
        self._anchor = Info(None, self._modules.origin(), Phase.F, len(self._forward))
        self._forward.append(self._anchor)
        self._autograd_numbers.append(tracing.next_autograd_number())
        return self._anchor

    def _backward_info(self) -> Info:
        """A backward node has the origin and the position of the forward node that it differentiates.

        Autograd numbers its node before the operator is dispatched, so that is the first forward node that saw a
        higher number. The autograd nodes that the backward pass itself makes stay where that pass has got to.
        """
        number = tracing.running_autograd_number(self._outer_node)
        if number is not None:
            index = bisect_right(self._autograd_numbers, number)
            if index < len(self._forward):
                self._anchor = self._forward[index]
        by_autograd = not in_models_backward() and number not in self._fixes_rows
        return Info(None, self._anchor.origin, Phase.B, self._anchor.position, by_autograd)

    def _argument(self, argument: Any) -> Any:
        if isinstance(argument, Tensor):
            return self.node_of(argument)
        if not isinstance(argument, tracing.SYMBOLIC):
            return argument
        expression = self.shapes.expression(argument)
        if expression.free_symbols:
            return expression
        return tracing.example_value(argument)

    def _set_type(self, node: Node) -> None:
        value = self._fakes.get(node)
        if isinstance(value, (tuple, list)):
            amend(node, type=tuple(map(self._type, value)))
        else:
            amend(node, type=self._type(value))

    def _type(self, value: Any) -> TensorType | None:
        if not isinstance(value, Tensor):
            return None
        shape = tuple(map(self.shapes.expression, value.shape))
        strides = tuple(map(self.shapes.expression, value.stride()))
        return TensorType(shape, strides, value.dtype, value.device)


def _spell_rows_as_result(view: Node) -> None:
    """`x.view(8, -1)` may have the type [b, 4], since b is 8. A micro-batch then needs `x.view(b, -1)`."""
    given: Any = view.args[1]
    shape = []
    for asked, size in zip(given, tensor_type(view).shape, strict=True):
        is_right = asked == -1 or not differ_in_rows(asked, size)
        shape.append(asked if is_right else int(size) if size.is_Integer else size)
    view.update_arg(1, shape)
