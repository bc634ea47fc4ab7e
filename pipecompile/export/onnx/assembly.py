"""Build a stage's ONNX model from a copy of each of its segments' templates."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Mapping

import onnx
import onnx_ir as ir
import sympy
from onnx_ir.passes.common import CommonSubexpressionEliminationPass
from onnx_ir.tensor_adapters import from_torch_dtype
from torch.fx import Node

from pipecompile.codegen.text import citation
from pipecompile.export.onnx.segments import Segment, SegmentedStage
from pipecompile.export.onnx.stages import claim_name
from pipecompile.export.onnx.translation import CHECKER_ERRORS, OPSET, Template, axis_name, export_error, subgraphs
from pipecompile.ir.ctx import Op
from pipecompile.ir.graph import Origin, TensorType, ctx_op, info
from pipecompile.ir.sizes import Sizes

IR_VERSION = 10


def assemble(segmented: SegmentedStage, templates: Mapping[Hashable, Template], name: str) -> ir.Model:
    """The model has passed onnx.checker. Its weights are among its inputs."""
    stage = segmented.stage
    used = [templates[segment.key] for segment in segmented.segments]
    fixed = {symbol: stage.sizes[symbol] for template in used for symbol in template.fixed}
    builder = _GraphBuilder(segmented, fixed, name)
    for segment, template in zip(segmented.segments, used, strict=True):
        builder.add(segment, template)
    builder.add_outputs()

    graph = builder.graph
    model = ir.Model(graph, ir_version=IR_VERSION, producer_name="pipecompile")
    CommonSubexpressionEliminationPass()(model)  # each copy has computed the sizes anew
    for value in list(graph.inputs):
        if not value.uses() and value.name in stage.held and ctx_op(stage.held[value.name]) is Op.CONSTANT:
            graph.inputs.remove(value)
    for node in graph.all_nodes():
        graph.opset_imports.setdefault(node.domain, 1)
    builder.name_all()
    try:
        onnx.checker.check_model(ir.to_proto(model), full_check=True)
    except CHECKER_ERRORS as error:
        raise export_error(name, error) from error
    return model


class _GraphBuilder:
    def __init__(self, segmented: SegmentedStage, fixed: Sizes, name: str) -> None:
        self._stage, self._axes = segmented.stage, segmented.axes
        inputs = {name: _input(name, tensor, fixed) for name, tensor in self._stage.inputs.items()}
        self.graph = ir.Graph(list(inputs.values()), [], nodes=[], opset_imports={"": OPSET}, name=name)
        self._values: dict[Node | str, ir.Value] = {node: inputs[name] for node, name in self._stage.given.items()}
        """The stage's values by their nodes, and its inputs also by their names."""
        self._values.update(inputs.items())
        self._constants: dict[ir.Value, ir.Value] = {}
        """For each initializer of a template, the stage's."""
        self._origins: dict[ir.Node, Origin] = {}

    def add(self, segment: Segment, template: Template) -> None:
        copies = {value: self._values[segment.run.inputs[place]] for value, place in template.inputs.items()}
        for node, step in template.nodes.items():
            if node.op_type == "Identity" and node.inputs[0] in copies:
                copies[node.outputs[0]] = copies[node.inputs[0]]
                continue
            origin = None if step is None else info(segment.run.nodes[step]).origin
            self.graph.append(self._copy_node(node, template, copies, origin))
        for result, value in zip(segment.outputs, template.outputs, strict=True):
            self._values[result] = self._copy_of(value, copies)

    def add_outputs(self) -> None:
        """An output that is an input, a constant or another output needs a node of its own to bear its name."""
        for node in self._stage.outputs.values():
            value = self._values[node]
            if value.producer() is None or value.is_graph_output():
                identity = ir.node("Identity", [value], outputs=[_value_like(value)])
                self.graph.append(identity)
                value = identity.outputs[0]
            self.graph.outputs.append(value)

    def name_all(self) -> None:
        """A node is named as in model.layers.0.mlp/MatMul and cites the model's line. Its results take its name."""
        taken = {*self._stage.inputs, *self._stage.outputs}
        constants = [value for value in self._constants.values() if value.uses()]
        for number, value in enumerate(constants):
            value.name = claim_name(f"constant_{number}", taken)
            self.graph.register_initializer(value)
        seen: Counter[str] = Counter()
        for node in self.graph.all_nodes():
            origin = self._origins.get(node)
            name = f"{origin.module}/{node.op_type}" if origin and origin.module else node.op_type
            seen[name] += 1
            node.name = name if seen[name] == 1 else f"{name}_{seen[name]}"
            node.doc_string = citation(origin) if origin else None
            for index, value in enumerate(node.outputs):
                value.name = claim_name(f"{node.name}:{index}", taken)
            for value in (value for graph in subgraphs(node) for value in graph.inputs):
                value.name = claim_name(f"{node.name}:input", taken)
        for value, name in zip(self.graph.outputs, self._stage.outputs, strict=True):
            value.name = name

    def _copy_node(
        self, node: ir.Node, template: Template, copies: dict[ir.Value, ir.Value], origin: Origin | None
    ) -> ir.Node:
        outputs = [_value_like(value) for value in node.outputs]
        copies.update(zip(node.outputs, outputs, strict=True))
        measured = node.inputs[0] if node.op_type == "Shape" else None
        if measured is not None and measured in template.sizes:
            source, axis = self._axes[template.sizes[measured]]
            return ir.node("Shape", [self._values[source]], {"start": axis, "end": axis + 1}, outputs=outputs)

        attributes = []
        for attribute in node.attributes.values():
            if attribute.type == ir.AttributeType.GRAPH:
                attribute = ir.AttrGraph(
                    attribute.name, self._copy_graph(attribute.as_graph(), template, copies, origin)
                )
            attributes.append(attribute)
        inputs = [None if value is None else self._copy_of(value, copies) for value in node.inputs]
        copy = ir.Node(node.domain, node.op_type, inputs, attributes, outputs=outputs)
        if origin is not None:
            self._origins[copy] = origin
        return copy

    def _copy_graph(
        self, graph: ir.Graph, template: Template, copies: dict[ir.Value, ir.Value], origin: Origin | None
    ) -> ir.Graph:
        inputs = [_value_like(value) for value in graph.inputs]
        copies.update(zip(graph.inputs, inputs, strict=True))
        nodes = [self._copy_node(node, template, copies, origin) for node in graph]
        outputs = [self._copy_of(value, copies) for value in graph.outputs]
        return ir.Graph(inputs, outputs, nodes=nodes, name=graph.name)

    def _copy_of(self, value: ir.Value, copies: Mapping[ir.Value, ir.Value]) -> ir.Value:
        if value in copies:
            return copies[value]
        if value not in self._constants:
            assert value.const_value is not None
            self._constants[value] = _value_like(value)
            self._constants[value].const_value = value.const_value
        return self._constants[value]


def _input(name: str, tensor: TensorType, fixed: Sizes) -> ir.Value:
    """ONNX holds a complex number as two real ones, on a further axis."""
    numbers = {symbol: sympy.Integer(size) for symbol, size in fixed.items()}
    shape = [axis_name(size.xreplace(numbers)) for size in tensor.shape]
    if tensor.dtype.is_complex:
        shape.append(2)
    dtype = from_torch_dtype(tensor.dtype.to_real())
    return ir.Value(name=name, type=ir.TensorType(dtype), shape=ir.Shape(shape))


def _value_like(value: ir.Value) -> ir.Value:
    return ir.Value(type=value.type, shape=value.shape)
