"""The module that torch.onnx exports: it runs many segments side by side, since each export has a high fixed cost.

Its only inputs are one vector for each dynamic size, of that length. A segment's inputs are made by placeholder nodes,
whose shapes are expressions of those sizes. So the exporter knows as much about shapes as it would in a whole stage,
and it never sees a weight that it could rename or fold away.
"""

from __future__ import annotations

import ast
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import onnx_ir as ir
import sympy
from torch import Tensor, nn
from torch.fx import Node
from torch.fx.node import map_aggregate

from pipecompile.codegen.text import call_arguments
from pipecompile.compat.onnx import SCOPES_KEY
from pipecompile.compat.tracing import trace_expression
from pipecompile.export.onnx.operators import foreign_node, own_node, replacement
from pipecompile.export.onnx.segments import Segment, selections_in
from pipecompile.ir.graph import tensor_type
from pipecompile.ir.sizes import ROWS, Sizes

PLACEHOLDERS = "pipecompile.placeholders"
"""The domain of the nodes that stand for the segments' inputs. None of them reaches a file."""


class SideBySide(nn.Module):
    def __init__(self, segments: Sequence[Segment], examples: Sizes, is_opaque: Callable[[Node], bool]) -> None:
        super().__init__()
        self.sizes = list(dict.fromkeys([ROWS, *(size for segment in segments for size in segment.sizes)]))
        """What the lengths of the inputs stand for. The exporter needs an input even if all sizes are fixed."""
        self._segments, self._examples, self._is_opaque = segments, examples, is_opaque
        self._steps = [step for segment in segments for step in segment.run.nodes]
        self._scope_numbers = {step: number for number, step in enumerate(self._steps)}
        self.scopes = nn.ModuleList(_Scope() for _ in self._steps)

    def forward(self, vectors: list[Tensor]) -> list[Tensor]:
        lengths = {size: vector.shape[0] for size, vector in zip(self.sizes, vectors, strict=True)}
        outputs = []
        for number, segment in enumerate(self._segments):
            for result in self._run(number, {size: lengths[size] for size in segment.sizes}):
                parts = result if isinstance(result, (list, tuple)) else [result]
                outputs += [part for part in parts if part is not None]
        return outputs

    def translated_steps(self) -> list[Node]:
        return [step for step in self._steps if not self._is_opaque(step)]

    def step_of(self, node: ir.Node) -> Node | None:
        """The step that an exported node comes from. The optimizer's own nodes have none."""
        scopes = ast.literal_eval(node.metadata_props.get(SCOPES_KEY, "[]"))
        numbers = [int(scope.removeprefix("scopes.")) for scope in scopes if scope.startswith("scopes.")]
        return self._steps[numbers[-1]] if numbers else None

    def _run(self, number: int, lengths: Mapping[sympy.Expr, Any]) -> list[Any]:
        segment = self._segments[number]
        # A size that is no axis has been fixed by the model. What a mask selects is known once a step has selected it.
        sizes: dict[Any, Any] = {symbol: size for symbol, size in self._examples.items() if not selections_in(symbol)}
        sizes |= lengths
        values: dict[Node, Any] = {}

        def value_of(argument: Any) -> Any:
            if isinstance(argument, sympy.Basic):
                if argument not in sizes:
                    sizes[argument] = trace_expression(argument, sizes)
                return sizes[argument]
            return values[argument] if isinstance(argument, Node) else argument

        def call(step: Any) -> Any:
            args, kwargs = map_aggregate((call_arguments(step), step.kwargs), value_of)
            if self._is_opaque(step):
                return own_node(step, args, kwargs, value_of)
            return (replacement(step) or step.target)(*args, **kwargs)

        for place, node in enumerate(segment.run.inputs):
            attributes = {"segment": number, "place": place}
            (values[node],) = foreign_node(f"{PLACEHOLDERS}::Input", [], attributes, [tensor_type(node)], value_of)
        for step in segment.run.nodes:
            values[step] = self.scopes[self._scope_numbers[step]](lambda step=step: call(step))
            if isinstance(values[step], Tensor):
                for size, found in zip(tensor_type(step).shape, values[step].shape, strict=True):
                    if size.is_Symbol:
                        sizes.setdefault(size, found)
        return [values[node] for node in segment.outputs]


def placeholder_of(node: ir.Node) -> tuple[int, int] | None:
    """The number of the segment, and of its input, that an exported node stands for."""
    if node.domain != PLACEHOLDERS:
        return None
    return node.attributes["segment"].as_int(), node.attributes["place"].as_int()


class _Scope(nn.Module):
    """The exporter notes which submodule made each node, and that is how we learn the node's step."""

    def forward(self, call: Callable[[], Any]) -> Any:
        return call()
