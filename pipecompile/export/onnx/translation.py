"""Translate each distinct segment into ONNX nodes, through torch.onnx's exporter."""

from __future__ import annotations

import re
import warnings
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import onnx
import onnx_ir as ir
import sympy
import torch
from torch.fx import Node
from torch.fx.node import map_aggregate

from pipecompile.compat.logs import quiet_logs
from pipecompile.compat.onnx import keeping_numbers
from pipecompile.compat.tracing import FakeTensorMode, python_source
from pipecompile.errors import PipeCompileError
from pipecompile.export.onnx.exporter_input import SideBySide, placeholder_of
from pipecompile.export.onnx.operators import custom_translations, is_inexpressible
from pipecompile.export.onnx.segments import Segment, lone_segment, selections_in
from pipecompile.ir.graph import result_types, tensor_type
from pipecompile.ir.operators import is_getitem
from pipecompile.ir.sizes import ROWS, Sizes, concrete

OPSET = 20

CHECKER_ERRORS = (onnx.checker.ValidationError, onnx.shape_inference.InferenceError)
_FAILURES = (torch.onnx.OnnxExporterError, *CHECKER_ERRORS)


@dataclass(frozen=True)
class Template:
    """The ONNX nodes of a segment, which are copied for each segment that equals it."""

    model: ir.Model
    """The exporter's result, which holds the nodes of other templates too."""
    nodes: Mapping[ir.Node, int | None]
    """In order, each with the index of the segment's step that it comes from."""
    inputs: Mapping[ir.Value, int]
    """Each with its index among the segment's inputs."""
    sizes: Mapping[ir.Value, sympy.Expr]
    """The vectors whose lengths are the dynamic sizes. Only `Shape` nodes read them."""
    outputs: Sequence[ir.Value]
    fixed: frozenset[sympy.Symbol]
    """The symbols that the exporter had to replace by their example values."""


class Translator:
    """Finds out by trying which operators the exporter cannot translate. Those become nodes of our domain."""

    def __init__(self, examples: Sizes) -> None:
        self._examples = examples
        self._works: dict[Hashable, bool] = {}

    def is_opaque(self, step: Node) -> bool:
        return is_inexpressible(step) or (bool(self._works) and not self._works.get(_kind(step), True))

    def translate(self, segments: Sequence[Segment]) -> dict[Hashable, Template]:
        """Return a template for each of the segments' keys."""
        distinct: dict[Hashable, Segment] = {}
        for segment in segments:
            distinct.setdefault(segment.key, segment)
        if not distinct:
            return {}
        templates = {}
        together = self._templates(list(distinct.values()))
        for (key, segment), template in zip(distinct.items(), together, strict=True):
            template = template or self._templates([segment])[0]
            assert template is not None
            templates[key] = template
        return templates

    def _templates(self, segments: Sequence[Segment]) -> list[Template | None]:
        module = SideBySide(segments, self._examples, self.is_opaque)
        model = None
        while model is None:
            try:
                model = _export(module, self._examples)
            except _FAILURES as error:
                if not self._find_opaque(segments, str(error)):
                    raise export_error("this model", error) from error
        _name_axes(model.graph, module.sizes, [node for segment in segments for node in segment.outputs])
        outputs = iter(model.graph.outputs)
        return [
            _template(model, module, number, segment, list(islice(outputs, len(segment.outputs))))
            for number, segment in enumerate(segments)
        ]

    def _find_opaque(self, segments: Sequence[Segment], message: str) -> bool:
        """Look for the cause of a failed export, first among the operators that its message names."""
        untried = {}
        for segment in segments:
            for step in segment.run.nodes:
                if not is_getitem(step) and not self.is_opaque(step) and _kind(step) not in self._works:
                    untried[_kind(step)] = step
        dynamic = {size for segment in segments for size in segment.sizes} | _symbols_made(segments)
        named = [lone_segment(step, dynamic) for step in untried.values() if str(step.target) in message]
        others = [lone_segment(step, dynamic) for step in untried.values() if str(step.target) not in message]
        return self._bisect(named) or self._bisect(others)

    def _bisect(self, lone: Sequence[Segment]) -> bool:
        """Try operators by halves, since most of them work. Returns whether any fails."""
        if not lone:
            return False
        kinds = [_kind(segment.run.nodes[0]) for segment in lone]
        try:
            _export(SideBySide(lone, self._examples, lambda step: False), self._examples)
        except _FAILURES:
            if len(lone) == 1:
                self._works[kinds[0]] = False
                return True
            halves = [lone[: len(lone) // 2], lone[len(lone) // 2 :]]
            failed = [self._bisect(half) for half in halves]
            return any(failed)
        self._works |= dict.fromkeys(kinds, True)
        return False


def _export(module: SideBySide, examples: Sizes) -> ir.Model:
    with FakeTensorMode():
        vectors = [torch.empty(concrete(size, examples), device="cpu") for size in module.sizes]
    # The logs and warnings are about `module`, not about the model.
    with quiet_logs(), warnings.catch_warnings(action="ignore"), keeping_numbers():
        program = torch.onnx.export(
            module.eval(),
            (vectors,),
            dynamic_shapes=([{0: torch.export.Dim.AUTO} for _ in vectors],),
            opset_version=OPSET,
            custom_translation_table=custom_translations(module.translated_steps()),
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    onnx.checker.check_model(ir.to_proto(program.model), full_check=True)
    return program.model


def export_error(what: str, error: Exception) -> PipeCompileError:
    cause = str(error.__cause__ or error).strip().partition("\n")[0].rstrip(".")
    return PipeCompileError(
        f"torch.onnx cannot export {what}, although it exports each of its operators: {cause}. Review this model "
        "with export_code() instead."
    )


def axis_name(size: sympy.Basic) -> int | str:
    """b becomes "batch", and s "length"."""
    if not size.free_symbols:
        return int(size)
    renamed = {}
    for symbol in size.free_symbols:
        name = "batch" if symbol == ROWS else symbol.name.replace("s", "length")
        renamed[symbol] = sympy.Symbol(name, integer=True)
    return python_source(size.xreplace(renamed))


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    """The bodies of a `Loop` or an `If`."""
    return [attribute.as_graph() for attribute in node.attributes.values() if attribute.type == ir.AttributeType.GRAPH]


def _kind(step: Node) -> Hashable:
    """Steps of one kind differ only in their tensors' sizes."""

    def general(argument: Any) -> Any:
        if isinstance(argument, Node):
            return [(result.dtype, len(result.shape)) for result in result_types(argument)]
        return "size" if isinstance(argument, sympy.Basic) else argument

    return step.target, repr(map_aggregate((step.args, step.kwargs), general))


def _symbols_made(segments: Sequence[Segment]) -> set[sympy.Expr]:
    """The symbols that count what a mask in these segments selects."""
    results = (result for segment in segments for step in segment.run.nodes for result in result_types(step))
    return {symbol for result in results for size in result.shape for symbol in selections_in(size)}


def _template(
    model: ir.Model, module: SideBySide, number: int, segment: Segment, outputs: Sequence[ir.Value]
) -> Template | None:
    """Pick out one segment's nodes. None if they read another segment's, as the exporter may do to learn a size."""
    needed = _producers(outputs)
    step_numbers = {step: index for index, step in enumerate(segment.run.nodes)}
    nodes, inputs = {}, {}
    for node in filter(needed.__contains__, model.graph):
        placeholder = placeholder_of(node)
        if placeholder is None:
            step = module.step_of(node)
            nodes[node] = None if step is None else step_numbers.get(step)
        elif placeholder[0] == number:
            inputs[node.outputs[0]] = placeholder[1]
        else:
            return None

    sizes = dict(zip(model.graph.inputs, module.sizes, strict=True))
    fixed = set()
    for vector, size in sizes.items():
        if size not in segment.sizes:
            if any(node in nodes for node in vector.consumers()):
                return None
        elif vector.shape is not None and vector.shape.is_static():
            fixed |= size.free_symbols
    return Template(model, nodes, inputs, sizes, outputs, frozenset(fixed))


def _producers(values: Sequence[ir.Value]) -> set[ir.Node]:
    """All nodes on which these values depend, also from within a subgraph."""
    found: set[ir.Node] = set()
    pending: list[ir.Value | None] = list(values)
    while pending:
        value = pending.pop()
        node = None if value is None else value.producer()
        if node is not None and node not in found:
            found.add(node)
            pending.extend(node.inputs)
            for graph in subgraphs(node):
                pending.extend(graph.outputs)
                pending.extend(operand for inner in graph.all_nodes() for operand in inner.inputs)
    return found


def _name_axes(graph: ir.Graph, sizes: Sequence[sympy.Expr], outputs: Sequence[Node]) -> None:
    """Replace the exporter's symbols, such as s77, by our names. An axis that it has had to fix stays a number."""
    shapes = [*((size,) for size in sizes), *(tensor_type(node).shape for node in outputs)]
    declared: dict[tuple[ir.Value, int], int | str] = {}
    names: dict[str, str] = {}
    for value, shape in zip((*graph.inputs, *graph.outputs), shapes, strict=True):
        for axis, (found, size) in enumerate(zip(value.shape or (), shape, strict=False)):
            if not isinstance(found, int):
                declared[value, axis] = axis_name(size)
                names.setdefault(str(found), str(axis_name(size)))
    for value in _values(graph):
        if value.shape is not None:
            axes = enumerate(value.shape)
            value.shape = ir.Shape([declared.get((value, axis), _renamed(size, names)) for axis, size in axes])


def _renamed(size: int | ir.SymbolicDim, names: Mapping[str, str]) -> int | str | None:
    """None for a size with a symbol that we do not know, since it may have another value in each copy."""

    def ours(match: re.Match[str]) -> str:
        name = names[match[0]]
        return name if name.isidentifier() else f"({name})"

    if isinstance(size, int):
        return size
    if size.value is None:
        return None
    try:
        return names.get(size.value) or re.sub(r"\b[A-Za-z_]+\d+\b", ours, size.value)
    except KeyError:
        return None


def _values(graph: ir.Graph) -> Iterator[ir.Value]:
    yield from graph.inputs
    for node in graph.all_nodes():
        yield from node.outputs
        for inner in subgraphs(node):
            yield from inner.inputs
