"""Write down, as a torch.fx graph, the operators that reach the dispatcher while the model runs on fake tensors."""

from __future__ import annotations

import operator
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_aggregate

from pipecompile.capture.answers import Query
from pipecompile.capture.conditions import Reader
from pipecompile.capture.lessons import UntraceableError
from pipecompile.capture.origins import ModuleStack, in_models_backward
from pipecompile.capture.repeats import Repeats
from pipecompile.compat import dispatcher, tracing
from pipecompile.errors import CaptureError
from pipecompile.ir.ctx import Op
from pipecompile.ir.graph import Info, Origin, Phase, TensorType, amend, body, call_ctx, info, new_graph
from pipecompile.ir.operators import is_random
from pipecompile.ir.sizes import ROWS


class Recorder:
    """Builds the joint graph, and knows which node each fake tensor stands for."""

    def __init__(self, shapes: tracing.SymbolicShapes, modules: ModuleStack, read: Reader) -> None:
        self.graph = new_graph()
        self.phase = Phase.F
        self.shapes = shapes
        self.constants: dict[str, Tensor] = {}
        self.fixed_at: Origin | None = None
        """Where the model turned the symbol for its rows into a number."""
        self._modules, self._read = modules, read
        self._repeats = Repeats(shapes)
        self._nodes: dict[int, tuple[Tensor, Node]] = {}
        self._fakes: dict[Node, Any] = {}
        self._forward: list[Info] = []
        self._autograd_numbers: list[int] = []
        self._anchor = Info(None, Origin(), Phase.F, 0)
        self._draws: dict[int, int] = {}
        self._seed = 0
        self._replacements = shapes.replacements()

    @contextmanager
    def watching_seed(self) -> Iterator[None]:
        """If the generator has another seed later, the model has set it."""
        with torch.random.fork_rng([]):
            self._seed = torch.Generator().seed()
            torch.default_generator.manual_seed(self._seed)
            yield

    def source(self, kind: Op, name: str, fake: Tensor) -> None:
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
        tensor = tracing.unwrap(tensor)
        if id(tensor) not in self._nodes:
            if isinstance(tensor, tracing.FakeTensor):
                raise self.untraceable("a tensor appears that no operator made", "Compute it with PyTorch operators")
            self.constant(tensor, tensor)
        return self._nodes[id(tensor)][1]

    def error(self, cause: str, way_out: str) -> CaptureError:
        return CaptureError(f"{cause}, at {self._modules.origin()}. {way_out}.")

    def untraceable(self, cause: str, way_out: str) -> UntraceableError:
        return UntraceableError(f"{cause}, at {self._modules.origin()}", way_out, self.modules)

    @property
    def modules(self) -> tuple[str, ...]:
        """Those being called, or being differentiated."""
        return self._modules.current or (self._anchor.origin.modules if self.phase is Phase.B else ())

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
        return self._repeats.call(func, args, kwargs)

    def record(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> None:
        """Add a node for a call, unless the operator only reports something of a tensor, such as its size."""
        if not (dispatcher.returns_tensors(func) or dispatcher.returns_nothing(func)):
            return
        with tracing.without_function_modes():
            node = self.operator(func, args, kwargs)
            self._bind(node, result)
        if is_random(node):
            amend(node, draw=self.draw())

    def draw(self) -> int:
        """A real number is drawn for each random operator, so code that rewinds the generator gets the same again."""
        if torch.initial_seed() != self._seed:
            raise self.error("the model seeds the generator that it draws from", "Keep fixed noise in a buffer")
        token = tracing.for_real(lambda: int(torch.randint(2**62, (), device="cpu")))
        return self._draws.setdefault(token, len(self._draws))

    def eager(self, op: Op, arguments: tuple[Any, ...], results: Sequence[Tensor]) -> Node:
        self._bind(node := self._describe(call_ctx(self.graph, op, *arguments)), results)
        return node

    def read(self, kind: Query, name: str) -> Tensor:
        return self.constants[name] if kind is Op.CONSTANT else self._read(kind, name)

    def finish(self) -> None:
        """Give the nodes their final types, now that it is known which sizes the model has fixed."""
        self.update_types()

    def update_types(self) -> None:
        """A node's type is that of the moment when it was recorded, and the model may have fixed a size since."""
        if (fixed := self.shapes.replacements()) != self._replacements:
            self._replacements = fixed
            for node in body(self.graph):
                self._set_type(node)

    def operator(self, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Node:
        return self._describe(self.graph.call_function(func, *self.arguments((tuple(args), kwargs))))

    def arguments(self, values: Any) -> Any:
        """With nodes for tensors, and expressions for symbolic sizes."""
        return map_aggregate(values, self._argument)

    def _bind(self, node: Node, result: Any) -> None:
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
        if self.phase is Phase.F:
            self._anchor = node.meta["info"] = Info(None, self._modules.origin(), Phase.F, len(self._forward))
            self._forward.append(self._anchor)
            self._autograd_numbers.append(tracing.next_autograd_number())
            self._note_fixed_rows()
            return node
        # Autograd numbers its node before the operator is dispatched, so the first operator that saw a higher
        # number is the one being differentiated. Nodes made during the backward pass stay where it has got to.
        number = tracing.running_autograd_number()
        if number is not None and (index := bisect_right(self._autograd_numbers, number)) < len(self._forward):
            self._anchor = self._forward[index]
        node.meta["info"] = replace(self._anchor, phase=Phase.B, by_autograd=not in_models_backward())
        self._note_fixed_rows()
        return node

    def _note_fixed_rows(self) -> None:
        if self.fixed_at is None and self.shapes.is_fixed(ROWS):
            self.fixed_at = self._anchor.origin

    def _argument(self, argument: Any) -> Any:
        if isinstance(argument, Tensor):
            return self.node_of(argument)
        if not isinstance(argument, tracing.SYMBOLIC):
            return argument
        expression = self.shapes.expression(argument)
        if expression.free_symbols:
            return expression
        return {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}[type(argument)](expression)

    def _set_type(self, node: Node) -> None:
        value = self._fakes.get(node)
        amend(node, type=tuple(map(self._type, value)) if isinstance(value, (tuple, list)) else self._type(value))

    def _type(self, value: Any) -> TensorType | None:
        if not isinstance(value, Tensor):
            return None
        shape, strides = (tuple(map(self.shapes.expression, sizes)) for sizes in (value.shape, value.stride()))
        return TensorType(shape, strides, value.dtype, value.device)
