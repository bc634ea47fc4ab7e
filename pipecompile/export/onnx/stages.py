"""Turn stages into pure functions from named tensors to named tensors, which chain by those names."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import sympy
import torch
from torch.fx import Node
from torch.fx.node import map_aggregate

from pipecompile.capture.batch import Batch
from pipecompile.capture.trace import Trace
from pipecompile.ir.ctx import SOURCES, Op
from pipecompile.ir.graph import (
    Phase,
    TensorType,
    ancestors,
    body,
    ctx_key,
    ctx_op,
    operands,
    result_types,
    tensor_type,
)
from pipecompile.ir.sizes import Sizes
from pipecompile.ir.stage import StageGraphs

_HELD = (Op.WEIGHT, Op.BUFFER, Op.CONSTANT)


@dataclass
class OnnxStage:
    sizes: Sizes
    """An example of each symbol's value."""
    inputs: dict[str, TensorType] = field(default_factory=dict)
    """All that it reads, weights included. Each symbol that it uses is an axis of one of them."""
    given: dict[Node, str] = field(default_factory=dict)
    """The nodes that stand for those."""
    held: dict[str, Node] = field(default_factory=dict)
    """The inputs that are weights, buffers or constants."""
    steps: list[Node] = field(default_factory=list)
    outputs: dict[str, Node] = field(default_factory=dict)

    def give(self, node: Node, name: str) -> None:
        self.given[node], self.inputs[name] = name, tensor_type(node)

    def complete(self, spare: Mapping[str, TensorType]) -> None:
        """A length that no input shows as an axis of its own, as in [b*s, 8], is read from a spare input."""
        needed = {symbol for node in self.steps for symbol in _symbols(node)}
        for name, tensor in spare.items():
            if needed.difference(*(each.shape for each in self.inputs.values())).intersection(tensor.shape):
                self.inputs[name] = tensor

    def only(self, steps: Sequence[Node]) -> OnnxStage:
        """These steps by themselves, each with inputs of its own."""
        piece = OnnxStage(self.sizes)
        for step in steps:
            for operand in operands(step):
                piece.give(operand, operand.name)
            piece.steps.append(step)
        piece.complete({f"spare {name}": tensor for name, tensor in self.inputs.items()})
        return piece


def onnx_stages(trace: Trace, batch: Batch, stages: Sequence[StageGraphs]) -> list[OnnxStage]:
    """The inputs and outputs of the model keep their names. Other values give way to them."""
    inputs = _input_types(trace, batch)
    taken = set(inputs)
    sources = [node for node in body(trace.joint.graph) if ctx_op(node) in SOURCES]
    held = {ctx_key(node): _claim(ctx_key(node), taken) for node in sources if ctx_op(node) in _HELD}
    outputs = {index: [_claim(name, taken) for name in names] for index, names in _output_names(trace).items()}
    crossing: dict[str, str] = {}

    pieces = []
    for stage in stages:
        piece = OnnxStage(trace.joint.sizes)
        nodes = body(stage.graphs[Phase.F])
        for node in nodes:
            if ctx_op(node) is Op.OUTPUT:
                piece.outputs |= dict.fromkeys(outputs[ctx_key(node)], operands(node)[0])
            elif ctx_op(node) is Op.SEND:
                if ctx_key(node) not in crossing:
                    crossing[ctx_key(node)] = _claim(ctx_key(node), taken)
                piece.outputs[crossing[ctx_key(node)]] = operands(node)[0]
        if not piece.outputs:  # the stage serves training alone, and runtimes refuse an empty graph
            nodes = sorted(sources, key=lambda source: ctx_op(source) is not Op.INPUT)[:1]
            piece.outputs[_claim(f"stage_{stage.index}_unused", taken)] = nodes[0]
        needed = set(ancestors(piece.outputs.values()))
        for node in filter(needed.__contains__, nodes):
            if ctx_op(node) in _HELD:
                piece.give(node, held[ctx_key(node)])
                piece.held[held[ctx_key(node)]] = node
            elif ctx_op(node) in (Op.INPUT, Op.RECV):
                piece.give(node, ctx_key(node) if ctx_op(node) is Op.INPUT else crossing[ctx_key(node)])
            else:
                piece.steps.append(node)
        piece.complete(inputs)
        pieces.append(piece)
    return pieces


def _claim(wish: str, taken: set[str]) -> str:
    choices = (wish if number == 1 else f"{wish}_{number}" for number in count(1))
    taken.add(name := next(choice for choice in choices if choice not in taken))
    return name


def _symbols(node: Node) -> set[sympy.Symbol]:
    leaves: list[Any] = [size for result in result_types(node) for size in result.shape]
    map_aggregate((node.args, node.kwargs), leaves.append)
    return {symbol for leaf in leaves if isinstance(leaf, sympy.Basic) for symbol in leaf.free_symbols}


def _input_types(trace: Trace, batch: Batch) -> dict[str, TensorType]:
    """An input of which the model reads only the shape has no node."""
    nodes = body(trace.joint.graph)
    types = {ctx_key(node): tensor_type(node) for node in nodes if ctx_op(node) is Op.INPUT}
    free = {symbol for node in nodes for symbol in _symbols(node)}
    for name, tensor in batch.tensors.items():
        axes = zip(batch.shapes[name], tensor.shape, strict=True)
        shape = tuple(axis if axis in free else sympy.Integer(size) for axis, size in axes)
        types.setdefault(name, TensorType(shape, (), tensor.dtype, torch.device("cpu")))
    return types


def _output_names(trace: Trace) -> dict[int, list[str]]:
    """By the fields, keys and indices that lead to each tensor: `logits`, `hidden_states.0`, or `output`."""
    indices = [ctx_key(node) for node in body(trace.joint.graph) if ctx_op(node) is Op.OUTPUT]
    markers = {index: torch.empty(0, device="cpu") for index in indices}
    leaves = [markers.get(index, 0) for index in range(len(markers) + len(trace.output_sizes))]
    names: dict[int, list[str]] = defaultdict(list)
    for key, path in _paths(trace.outputs.fill(leaves), (), ()):
        names[key].append(".".join(path if path and not path[0].isdigit() else ("output", *path)))
    return {index: names[id(marker)] or [f"output.{index}"] for index, marker in markers.items()}


def _paths(value: Any, path: tuple[str, ...], above: Sequence[int]) -> Iterator[tuple[int, tuple[str, ...]]]:
    if isinstance(value, torch.Tensor):
        yield id(value), path
    elif id(value) not in above:
        for key, item in _items(value):
            yield from _paths(item, (*path, str(key)), (id(value), *above))


def _items(value: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, (list, tuple)):
        return zip(getattr(value, "_fields", count()), value, strict=False)
    return () if callable(value) else getattr(value, "__dict__", {}).items()
