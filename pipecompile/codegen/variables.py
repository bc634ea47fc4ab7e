"""Short names for the variables of generated code. The comment above a line gives the module's full path."""

from __future__ import annotations

import linecache
import re
from collections import Counter
from collections.abc import Container, Iterable, Sequence
from itertools import count, islice
from typing import NamedTuple

from torch.fx import Graph, Node

from pipecompile.ir.ctx import SOURCES, Op
from pipecompile.ir.graph import Origin, ctx_key, ctx_op, info, operands
from pipecompile.ir.operators import is_getitem, is_view, op_name, schema, storage_of
from pipecompile.ops.head import HEADS
from pipecompile.passes.analysis.value_names import identifier, is_reserved, operator_word

_ASSIGNMENT = re.compile(r"([A-Za-z]\w*)\s*[-+*/]?=(?!=).*[^,]")
LOOK_AHEAD = 16
"""Operators that a function called within a line, such as an activation, is taken to have at most."""


class Variable(NamedTuple):
    """What the printer is told about a value."""

    name: str
    """A wish, which gets a number if it is taken."""
    is_held: bool
    """Whether its memory outlives the function anyway, so that deleting the variable would free nothing."""


def mark(node: Node, name: str, is_held: bool) -> None:
    node.meta["variable"] = Variable(name, is_held)


def variable(node: Node) -> Variable:
    return node.meta["variable"]


class Names:
    """The variables of one stage. A value that is saved has the same name in the function that loads it."""

    def __init__(self, graphs: Iterable[Graph]) -> None:
        self._known: dict[str, str] = {}
        self._makers: dict[str, Node] = {}
        for graph in graphs:
            for node in graph.nodes:
                if node.users and ctx_op(node) not in SOURCES:
                    self._makers.setdefault(node.name, node)

    def of(self, node: Node) -> str:
        """The model's own variable; or else the layer that makes the value, or the operator."""
        if not node.users:
            return "_"
        if ctx_op(node) in SOURCES:
            return _variable_name(_description(node))
        if node.name not in self._known:
            self._known[node.name] = _variable_name(_description(self._makers[node.name]))
        return self._known[node.name]

    def of_bundle(self, nodes: Sequence[Node], layer: str) -> dict[Node, str]:
        """Those that would bear the same name are told apart by their modules, as in `input_layernorm_rsqrt`."""
        names = {node: self.of(node) for node in nodes}
        counts = Counter(names.values())
        for node, name in names.items():
            module = info(node).origin.module
            if counts[name] == 1:
                continue
            if ctx_op(node) in SOURCES:
                path = ctx_key(node).removeprefix(layer)
                names[node] = _variable_name(f"{path}_grad" if ctx_op(node) is Op.GRAD else path)
            elif module not in ("", layer):
                names[node] = _variable_name(self._by_module(node, name))
        return names

    def _by_module(self, node: Node, name: str) -> str:
        maker = self._makers[node.name]
        module = path_tail(info(maker).origin.module, 1)
        if is_view(maker) and info(storage_of(maker)).origin.module != info(maker).origin.module:
            return f"d_{module}_out" if info(maker).phase.is_backward else f"{module}_in"
        if module in name:
            return name
        return f"d_{module}_{name.removeprefix('d_')}" if info(maker).phase.is_backward else f"{module}_{name}"


def parameter_name(arguments: Sequence[Node], layers: Sequence[str], names: Names) -> str:
    """From the argument of each call, and the layer that the call computes."""
    first = arguments[0]
    if ctx_op(first) in SOURCES:
        return names.of(first)
    is_own = all(layer in info(node).origin.modules for node, layer in zip(arguments, layers, strict=True))
    if is_own or all(node.name == first.name for node in arguments):
        return names.of(first)
    return "d_out" if _is_gradient(first) else "x"


def without_layer(name: str, layer: str) -> str:
    """`d_layers_3_mlp_in` becomes `d_mlp_in`, for a block that other layers call too."""
    match = re.fullmatch(rf"(d_|){identifier(path_tail(layer, 1))}_(.+)", name) if layer else None
    return _variable_name(match[1] + match[2]) if match else name


def _is_gradient(node: Node) -> bool:
    """A value that is loaded has the phase of its reader, but the name that its maker gave it."""
    return info(node).phase.is_backward and node.name.startswith("d_")


def unused(wish: str, taken: Container[str]) -> str:
    choices = (wish if number == 1 else f"{wish}_{number}" for number in count(1))
    return next(name for name in choices if name not in taken)


def source_line(origin: Origin) -> str:
    """Empty if the model's source is not at hand."""
    return linecache.getline(origin.file, origin.line).strip()


def _variable_name(description: str) -> str:
    name = identifier(description)
    return f"{name}_" if is_reserved(name) else name


def _description(node: Node) -> str:
    if ctx_op(node) in SOURCES:
        return path_tail(ctx_key(node), 2) + ("_grad" if ctx_op(node) is Op.GRAD else "")
    if ctx_op(node) in (Op.RECV, Op.LOAD, Op.PREPARED):
        return node.name
    maker = operands(node)[0] if is_getitem(node) else node
    if is_getitem(node) and op_name(maker) in HEADS:  # in the backward pass, not all its results are gradients
        return str(schema(maker.target).returns[node.args[1]].name)
    reads_weight = any(ctx_op(storage_of(operand)) is Op.WEIGHT for operand in operands(maker))
    word = (path_tail(info(node).origin.module, 1) if reads_weight else "") or operator_word(node)
    word = operator_word(node) if word[0].isdigit() else word
    if not info(node).phase.is_backward and (given := _assigned_name(node) or _result_name(node)):
        return given
    if is_view(node):
        return f"{_description(storage_of(node))}_view"
    return f"d_{word}" if info(node).phase.is_backward else word


def path_tail(path: str, length: int) -> str:
    """The last parts of a dotted name. An index does not count as one."""
    parts = path.split(".")
    named = [at for at, part in enumerate(parts) if not part.isdigit()]
    return ".".join(parts[named[-length] if len(named) >= length else 0 :])


def _assigned_name(node: Node) -> str | None:
    """If the value is the result of a line that assigns to a variable, and not on its way back to that line."""
    origin = info(node).origin
    if (match := _ASSIGNMENT.fullmatch(source_line(origin))) is None:
        return None
    later, seen = [node], {node}
    for value in islice(later, LOOK_AHEAD):  # it grows
        for user in value.users:
            if user in seen or ctx_op(user):
                continue
            if (info(user).origin.line, info(user).origin.file) == (origin.line, origin.file):
                return None
            later.append(user)
            seen.add(user)
    return match[1] if len(later) > 1 else None


def _result_name(node: Node) -> str | None:
    """Some operators name their further results, as `topk` does its `indices`."""
    if not is_getitem(node) or not isinstance(index := node.args[1], int) or index == 0:
        return None
    results = getattr(schema(operands(node)[0].target), "returns", ())
    return results[index].name if index < len(results) else None
