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

from pipecompile.capture import conditions, private
from pipecompile.capture.origins import ModuleStack, in_models_backward
from pipecompile.errors import CaptureError
from pipecompile.ir.graph import Info, Origin, Phase, TensorType, body, context, info, new_graph
from pipecompile.ir.operators import is_random
from pipecompile.ir.sizes import Sizes

aten = torch.ops.aten


class Recorder(private.TorchDispatchMode):
    """Sits below autograd and functionalization, so it sees functional aten operators, forward and backward."""

    def __init__(
        self, shapes: private.SymbolicShapes, modules: ModuleStack, read: conditions.Reader, sizes: Sizes
    ) -> None:
        super().__init__()
        self.graph = new_graph()
        self.phase = Phase.F
        self.conditions: list[conditions.Condition] = []
        self.constants: dict[str, Tensor] = {}
        self.fixed_at: Origin | None = None
        """Where the model last turned a symbolic size into a number."""
        self._shapes, self._modules, self._read, self._sizes = shapes, modules, read, sizes
        self._nodes: dict[int, tuple[Tensor, Node]] = {}
        self._values: dict[Node, Any] = {}
        self._forward: list[Info] = []
        self._autograd_numbers: list[int] = []
        self._anchor = Info(None, Origin(), Phase.F, 0)
        self._replaced = self._seed = 0

    @contextmanager
    def watching_seed(self) -> Iterator[None]:
        """Fake tensors draw nothing, so if the generator leaves this state, the model has set it."""
        with torch.random.fork_rng([]):
            self._seed = torch.Generator().seed()
            torch.default_generator.manual_seed(self._seed)
            yield

    def source(self, kind: str, name: str, fake: Tensor) -> None:
        self._bind(self.call(kind, name), fake)

    def constant(self, tensor: Tensor, fake: Tensor) -> None:
        """Record a real tensor that is neither an input, a parameter nor a buffer."""
        name = f"constant_{len(self.constants)}"
        self.constants[name] = tensor
        self.source("constant", name, fake)

    def call(self, method: str, label: Any, *tensors: Tensor) -> Node:
        """Add a call of a `ctx` method."""
        nodes = [self.node_of(tensor) for tensor in tensors]
        return self._describe(self.graph.call_method(method, (context(self.graph), label, *nodes)))

    def node_of(self, tensor: Tensor) -> Node:
        tensor = private.unwrap(tensor)
        if id(tensor) not in self._nodes:
            if isinstance(tensor, private.FakeTensor):
                raise self.error("a tensor appears that no operator made", "Compute it with PyTorch operators")
            self.constant(tensor, tensor)
        return self._nodes[id(tensor)][1]

    def error(self, cause: str, way_out: str) -> CaptureError:
        return CaptureError(f"{cause}, at {self._modules.origin()}. {way_out}.")

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace in ("prim", "profiler"):
            return func(*args, **kwargs)
        if torch.Tag.data_dependent_output in func.tags and not _returns_tensors(func):
            return self.read_value(func, *args, **kwargs)
        if func._schema.is_mutable:
            raise self.error(
                f"{func} writes to a tensor in a way that cannot be captured",
                "Use an operator that returns a new tensor, or register the tensor as a buffer",
            )
        if kwargs.get("generator") is not None:
            raise self.error("the model draws from a torch.Generator of its own", "Use the default generator")
        result = func(*args, **kwargs)
        if _returns_tensors(func) or not func._schema.returns:
            self._bind(node := self._operator(func, args, kwargs), result)
            if is_random(node) and torch.initial_seed() != self._seed:
                raise self.error("the model seeds the generator that it draws from", "Keep fixed noise in a buffer")
        return result

    def read_value(self, func: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Answer `.item()` and its like from the real batch, and note that the graph depends on the answer."""
        node = self._operator(func, args, kwargs)
        outcome = conditions.foregone(node.all_input_nodes[0])
        if outcome is None:
            if cause := conditions.depends_on(node):
                raise self.error(
                    f"Python code reads a value that depends on {cause}",
                    "Keep the decision in tensors (torch.where, a mask), or move it out of the forward pass",
                )
            graph = conditions.extract(node)
            outcome = private.for_real(lambda: conditions.evaluate(graph, self.read, self._sizes))
            self.conditions.append(conditions.Condition(graph, outcome, str(info(node).origin)))
        self.graph.erase_node(node)
        return outcome

    def read(self, kind: str, name: str) -> Tensor:
        return self.constants[name] if kind == "constant" else self._read(kind, name)

    def finish(self) -> None:
        """Give the nodes their types, now that it is known which sizes the model has fixed."""
        for node in body(self.graph):
            value = self._values.get(node)
            if isinstance(value, (tuple, list)):
                node.meta["info"] = replace(info(node), type=tuple(map(self._type, value)))
            else:
                node.meta["info"] = replace(info(node), type=self._type(value))

    def _operator(self, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Node:
        args, kwargs = map_aggregate((tuple(args), kwargs), self._argument)
        return self._describe(self.graph.call_function(func, args, kwargs))

    def _bind(self, node: Node, result: Any) -> None:
        self._values[node] = result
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
            self._autograd_numbers.append(private.next_autograd_number())
            if self._shapes.replaced > self._replaced:
                self._replaced, self.fixed_at = self._shapes.replaced, self._anchor.origin
            return node
        # Autograd numbers its node before the operator is dispatched, so the first operator that saw a higher
        # number is the one being differentiated. Nodes made during the backward pass stay where it has got to.
        number = private.running_autograd_number()
        if number is not None and (index := bisect_right(self._autograd_numbers, number)) < len(self._forward):
            self._anchor = self._forward[index]
        node.meta["info"] = replace(self._anchor, phase=Phase.B, by_autograd=not in_models_backward())
        return node

    def _argument(self, argument: Any) -> Any:
        if isinstance(argument, Tensor):
            return self.node_of(argument)
        if not isinstance(argument, private.SYMBOLIC):
            return argument
        expression = self._shapes.expression(argument)
        if expression.free_symbols:
            return expression
        return {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}[type(argument)](expression)

    def _type(self, value: Any) -> TensorType | None:
        if not isinstance(value, Tensor):
            return None
        shape, strides = (tuple(map(self._shapes.expression, sizes)) for sizes in (value.shape, value.stride()))
        return TensorType(shape, strides, value.dtype, value.device)


def _returns_tensors(func: Any) -> bool:
    return any("Tensor" in str(result.type) for result in func._schema.returns)
