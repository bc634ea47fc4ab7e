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
    """A stage's forward pass, as `steps` that lead from `inputs` to `outputs`."""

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

    def add_inputs_for_sizes(self, model_inputs: Mapping[str, TensorType]) -> None:
        """A size that no input has as an axis of its own, as in [b*s, 8], is read from an input of the model."""
        missing = {symbol for node in self.steps for symbol in symbols_of(node)}
        for tensor in self.inputs.values():
            missing -= set(tensor.shape)
        for name, tensor in model_inputs.items():
            if missing.intersection(tensor.shape):
                self.inputs[name] = tensor
                missing -= set(tensor.shape)


def onnx_stages(trace: Trace, batch: Batch, stages: Sequence[StageGraphs]) -> list[OnnxStage]:
    """The inputs and outputs of the model keep their names. Other values give way to them."""
    inputs = _input_types(trace, batch)
    taken = set(inputs)
    sources = [node for node in body(trace.joint.graph) if ctx_op(node) in SOURCES]
    held = {ctx_key(node): claim_name(ctx_key(node), taken) for node in sources if ctx_op(node) in _HELD}
    outputs = {index: [claim_name(name, taken) for name in names] for index, names in _output_names(trace).items()}
    sent: dict[str, str] = {}

    result = []
    for graphs in stages:
        stage = OnnxStage(trace.joint.sizes)
        nodes = body(graphs.graphs[Phase.F])
        for node in nodes:
            if ctx_op(node) is Op.OUTPUT:
                stage.outputs |= dict.fromkeys(outputs[ctx_key(node)], operands(node)[0])
            elif ctx_op(node) is Op.SEND:
                if ctx_key(node) not in sent:
                    sent[ctx_key(node)] = claim_name(ctx_key(node), taken)
                stage.outputs[sent[ctx_key(node)]] = operands(node)[0]
        if not stage.outputs:  # the stage serves training alone, and runtimes refuse an empty graph
            nodes = [next((node for node in sources if ctx_op(node) is Op.INPUT), sources[0])]
            stage.outputs[claim_name(f"stage_{graphs.index}_unused", taken)] = nodes[0]
        needed = set(ancestors(stage.outputs.values()))
        for node in filter(needed.__contains__, nodes):
            if ctx_op(node) in _HELD:
                stage.give(node, held[ctx_key(node)])
                stage.held[held[ctx_key(node)]] = node
            elif ctx_op(node) is Op.INPUT:
                stage.give(node, ctx_key(node))
            elif ctx_op(node) is Op.RECV:
                stage.give(node, sent[ctx_key(node)])
            else:
                stage.steps.append(node)
        stage.add_inputs_for_sizes(inputs)
        result.append(stage)
    return result


def claim_name(wish: str, taken: set[str]) -> str:
    """Take `wish` if it is free, and otherwise the first free one of wish_2, wish_3 and so on."""
    name, number = wish, 1
    while name in taken:
        number += 1
        name = f"{wish}_{number}"
    taken.add(name)
    return name


def symbols_of(node: Node) -> set[sympy.Symbol]:
    """The symbols in a node's arguments and in the shapes of its results."""
    leaves: list[Any] = [size for result in result_types(node) for size in result.shape]
    map_aggregate((node.args, node.kwargs), leaves.append)
    return {symbol for leaf in leaves if isinstance(leaf, sympy.Basic) for symbol in leaf.free_symbols}


def _input_types(trace: Trace, batch: Batch) -> dict[str, TensorType]:
    """The types of all the model's inputs, even of those that have no node since only their shapes are read."""
    nodes = body(trace.joint.graph)
    types = {ctx_key(node): tensor_type(node) for node in nodes if ctx_op(node) is Op.INPUT}
    free = {symbol for node in nodes for symbol in symbols_of(node)}
    for name, tensor in batch.tensors.items():
        axes = zip(batch.shapes[name], tensor.shape, strict=True)
        shape = tuple(axis if axis in free else sympy.Integer(size) for axis, size in axes)
        types.setdefault(name, TensorType(shape, (), tensor.dtype, torch.device("cpu")))
    return types


def _output_names(trace: Trace) -> dict[int, list[str]]:
    """Name each output by the fields, keys and indices that lead to it: `logits`, `hidden_states.0`, or `output`."""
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
