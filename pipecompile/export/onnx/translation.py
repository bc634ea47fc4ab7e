"""One piece through torch.onnx's exporter. Weights go in as inputs, so none is read, renamed or folded away."""

from __future__ import annotations

import ast
import re
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import onnx
import onnx_ir as ir
import sympy
import torch
from torch import Tensor, nn
from torch.fx import Node
from torch.fx.node import map_aggregate

from pipecompile.codegen.text import call_arguments, citation
from pipecompile.compat.onnx import SCOPES_KEY
from pipecompile.compat.tracing import FakeTensorMode, python_source, trace_expression
from pipecompile.errors import PipeCompileError
from pipecompile.export.onnx.operators import is_inexpressible, own_node, stand_in, translations
from pipecompile.export.onnx.stages import OnnxStage
from pipecompile.ir.ctx import Op
from pipecompile.ir.graph import Origin, TensorType, ctx_op, info, result_types, tensor_type
from pipecompile.ir.operators import is_getitem
from pipecompile.ir.sizes import ROWS, concrete, has_rows
from pipecompile.utils.logs import quiet_logs

OPSET = 20

_FAILURES = (torch.onnx.OnnxExporterError, onnx.checker.ValidationError, onnx.shape_inference.InferenceError)


class Translator:
    """Finds out by trying which operators the exporter cannot translate, and remembers them for later pieces."""

    def __init__(self) -> None:
        self._works: dict[Hashable, bool] = {}

    def is_opaque(self, step: Node) -> bool:
        return is_inexpressible(step) or not self._works.get(_kind(step), True)

    def translate(self, piece: OnnxStage, name: str) -> ir.Model:
        try:
            return _export(piece, name, self.is_opaque)
        except _FAILURES:
            untried = (step for step in piece.steps if not is_getitem(step) and not self.is_opaque(step))
            self._try(piece, list({_kind(step): step for step in untried if _kind(step) not in self._works}.values()))
        try:
            return _export(piece, name, self.is_opaque)
        except _FAILURES as error:
            cause = str(error.__cause__ or error).strip().partition("\n")[0].rstrip(".")
            raise PipeCompileError(
                f"torch.onnx cannot export {name}, although it exports each of its operators: {cause}. Review this "
                "model with export_code() instead."
            ) from error

    def _try(self, piece: OnnxStage, steps: Sequence[Node]) -> None:
        """By halves, since most operators work."""
        try:
            if steps:
                _export(piece.only(steps), "trial", lambda step: False)
            self._works |= dict.fromkeys(map(_kind, steps), True)
        except _FAILURES:
            if len(steps) == 1:
                self._works[_kind(steps[0])] = False
            else:
                self._try(piece, steps[: len(steps) // 2])
                self._try(piece, steps[len(steps) // 2 :])


def axis_name(size: sympy.Basic) -> int | str:
    """b becomes "batch", and s "length"."""
    if not size.free_symbols:
        return int(size)
    names = {each: "batch" if each == ROWS else each.name.replace("s", "length") for each in size.free_symbols}
    return python_source(size.xreplace({each: sympy.Symbol(name, integer=True) for each, name in names.items()}))


def _counts_selected(symbol: sympy.Symbol) -> bool:
    return symbol != ROWS and has_rows(symbol)


def _kind(step: Node) -> Hashable:
    """Steps of one kind differ only in their tensors' sizes."""

    def general(argument: Any) -> Any:
        if isinstance(argument, Node):
            return [(each.dtype, len(each.shape)) for each in result_types(argument)]
        return "size" if isinstance(argument, sympy.Basic) else argument

    return step.target, repr(map_aggregate((step.args, step.kwargs), general))


def _export(piece: OnnxStage, name: str, is_opaque: Callable[[Node], bool]) -> ir.Model:
    function = _Function(piece, is_opaque).eval()
    with FakeTensorMode():
        types = piece.inputs.values()
        examples = [torch.empty(_shape(each, piece), dtype=each.dtype, device="cpu") for each in types]
    axes = [
        {axis: torch.export.Dim.AUTO for axis, size in enumerate(each.shape) if size.free_symbols} for each in types
    ]
    table = translations([step for step in piece.steps if not is_opaque(step)])
    with quiet_logs(), warnings.catch_warnings(action="ignore"):  # they are about `function`, not about the model
        program = torch.onnx.export(
            function,
            (examples,),
            dynamic_shapes=(axes,),
            opset_version=OPSET,
            custom_translation_table=table,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    model = program.model
    model.producer_name, model.producer_version, model.graph.name = "pipecompile", None, name
    model.graph.metadata_props.clear()
    _name_values(model.graph, piece)
    _name_nodes(model.graph, function.origins)
    _name_axes(model.graph, piece)
    for value in [each for each in model.graph.inputs if not each.uses()]:
        if value.name in piece.held and ctx_op(piece.held[value.name]) is Op.CONSTANT:
            model.graph.inputs.remove(value)
    onnx.checker.check_model(ir.to_proto(model), full_check=True)
    return model


def _shape(tensor: TensorType, piece: OnnxStage) -> list[int]:
    return [concrete(size, piece.sizes) for size in tensor.shape]


class _Scope(nn.Module):
    """The exporter notes which submodule made each node, and that is how we learn its origin."""

    def forward(self, call: Callable[[], Any]) -> Any:
        return call()


class _Function(nn.Module):
    """Runs a piece. One without outputs, which is a trial, returns all that its steps make."""

    def __init__(self, piece: OnnxStage, is_opaque: Callable[[Node], bool]) -> None:
        super().__init__()
        self.origins = list(dict.fromkeys(info(step).origin for step in piece.steps))
        self.scopes = nn.ModuleList(_Scope() for _ in self.origins)
        self._scope_at = {origin: at for at, origin in enumerate(self.origins)}
        self._piece, self._is_opaque = piece, is_opaque

    def forward(self, inputs: list[Tensor]) -> list[Tensor]:
        piece = self._piece
        named = dict(zip(piece.inputs, inputs, strict=True))
        values: dict[Any, Any] = {node: named[name] for node, name in piece.given.items()}
        symbols: dict[Any, Any] = {
            size: named[name].shape[axis]
            for name, tensor in reversed(piece.inputs.items())
            for axis, size in enumerate(tensor.shape)
            if size.is_Symbol
        }
        # A size that is no axis has been fixed by the model. What a mask selects is known once a step has selected it.
        is_trial = not piece.outputs
        symbols = {each: size for each, size in piece.sizes.items() if is_trial or not _counts_selected(each)} | symbols

        def real(argument: Any) -> Any:
            if isinstance(argument, sympy.Basic) and argument not in values:
                values[argument] = trace_expression(argument, symbols)
            return values[argument] if isinstance(argument, (Node, sympy.Basic)) else argument

        def run(step: Any) -> Any:
            args, kwargs = map_aggregate((call_arguments(step), step.kwargs), real)
            if self._is_opaque(step):
                return own_node(step, args, kwargs, real)
            return (stand_in(step) or step.target)(*args, **kwargs)

        made = {}
        for step in piece.steps:
            made[step] = self.scopes[self._scope_at[info(step).origin]](lambda step=step: run(step))
            values.setdefault(step, made[step])
            if isinstance(made[step], Tensor):
                for size, found in zip(tensor_type(step).shape, made[step].shape, strict=True):
                    if size.is_Symbol:
                        symbols.setdefault(size, found)
        if piece.outputs:
            return [values[node] for node in piece.outputs.values()]
        results = (result if isinstance(result, (list, tuple)) else [result] for result in made.values())
        return [each for result in results for each in result if each is not None]


def _name_values(graph: ir.Graph, piece: OnnxStage) -> None:
    """An output that is an input, or that is also another output, needs a node of its own to bear its name."""
    for at, value in enumerate(graph.outputs):
        if value.is_graph_input() or value.is_initializer() or value in graph.outputs[:at]:
            graph.append(copy := ir.node("Identity", [value]))
            copy.outputs[0].type, copy.outputs[0].shape = value.type, value.shape
            graph.outputs[at] = copy.outputs[0]
    wishes = dict(zip(graph.inputs, piece.inputs, strict=True)) | dict(zip(graph.outputs, piece.outputs, strict=False))
    taken = set(wishes.values())
    for value in _values(graph):
        if value not in wishes and value.name in taken:
            value.name = f"{value.name}/inner"
    for value, name in wishes.items():
        value.name = name


def _name_nodes(graph: ir.Graph, origins: Sequence[Origin]) -> None:
    """As in model.layers.0.mlp/MatMul, with the model's line in place of the exporter's notes about this file."""
    seen: Counter[str] = Counter()
    for node in graph.all_nodes():
        scopes = ast.literal_eval(node.metadata_props.get(SCOPES_KEY, "[]"))
        found = [origins[int(scope.partition(".")[2])] for scope in scopes if scope.startswith("scopes.")]
        origin = found[-1] if found else Origin()
        name = f"{origin.module}/{node.op_type}".lstrip("/")
        seen[name] += 1
        node.name = name if seen[name] == 1 else f"{name}_{seen[name]}"
        node.metadata_props.clear()
        node.doc_string = citation(origin) if found else None


def _name_axes(graph: ir.Graph, piece: OnnxStage) -> None:
    """Ours replace the exporter's symbols. An axis that it has had to fix stays a number."""
    types = [*piece.inputs.values(), *map(tensor_type, piece.outputs.values())]
    declared = {
        (value, axis): axis_name(size)
        for value, tensor in zip((*graph.inputs, *graph.outputs), types, strict=False)
        for axis, size in enumerate(tensor.shape)
        if value.shape is not None and not isinstance(value.shape[axis], int)
    }
    names = {str(value.shape[axis]): str(name) for (value, axis), name in declared.items() if value.shape is not None}
    for value in _values(graph):
        value.metadata_props.clear()
        if value.shape is not None:
            sizes = (declared.get((value, axis), _renamed(size, names)) for axis, size in enumerate(value.shape))
            value.shape = ir.Shape(list(sizes))


def _renamed(size: int | ir.SymbolicDim, names: Mapping[str, str]) -> int | str | None:
    def replacement(match: re.Match[str]) -> str:
        name = names.get(match[0], match[0])
        return name if name.isidentifier() else f"({name})"

    if isinstance(size, int):
        return size
    return size.value and (names.get(size.value) or re.sub(r"\bs\d+\b", replacement, size.value))


def _values(graph: ir.Graph) -> list[ir.Value]:
    made = (value for node in graph.all_nodes() for value in node.outputs)
    return [*graph.inputs, *graph.initializers.values(), *made]
