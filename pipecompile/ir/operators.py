"""Questions about the operator that a node calls, answered from its schema and tags."""

from __future__ import annotations

import operator
from functools import cache
from typing import Any

import sympy
import torch
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate

from pipecompile.compat.dispatcher import schema
from pipecompile.ir.ctx import SOURCES, Op
from pipecompile.ir.graph import body, ctx_op, is_eager, operands, tensor_type

_FROM_WEIGHTS = (Op.WEIGHT, Op.GRAD, Op.CACHE, Op.GATHERED, Op.SCATTERED)
_SAME_LAYOUT = (None, torch.preserve_format)

_FILLS = {"zeros": 0, "zeros_like": 0, "new_zeros": 0, "zero": 0, "ones": 1, "ones_like": 1, "new_ones": 1}


@cache
def _name(target: Any) -> str:
    return schema(target).name.removeprefix("aten::") if schema(target) else target.__name__


def op_name(node: Node) -> str:
    """ "mm" for aten.mm.default, "ctx.input" for that method. Operators from outside aten keep their namespace."""
    return f"ctx.{node.target}" if node.op == "call_method" else _name(node.target)


def has_tag(node: Node, tag: torch.Tag) -> bool:
    return tag in getattr(node.target, "tags", ())


def arguments(node: Node) -> dict[str, Any]:
    """An operator's arguments by their names in its schema, defaults included."""
    if schema(node.target) is None:
        return {}
    return {
        argument.name: node.args[index]
        if index < len(node.args)
        else node.kwargs.get(argument.name, argument.default_value)
        for index, argument in enumerate(schema(node.target).arguments)
    }


def set_argument(node: Node, name: str, value: Any) -> None:
    index = list(arguments(node)).index(name)
    if index < len(node.args):
        node.update_arg(index, value)
    else:
        node.update_kwarg(name, value)


def fill_value(node: Node) -> Any:
    """The number with which an operator fills its result, reading at most a shape. None for other operators."""
    name = op_name(node)
    if name in ("full", "full_like", "new_full"):
        return arguments(node)["fill_value"]
    if node.target is torch.ops.aten.fill.Scalar:
        return arguments(node)["value"]
    return _FILLS.get(name)


def reads_sizes(node: Node) -> bool:
    """Whether a symbolic size is among its arguments."""
    given: list[Any] = []
    map_aggregate((node.args, node.kwargs), given.append)
    return any(isinstance(value, sympy.Basic) and value.free_symbols for value in given)


def is_getitem(node: Node) -> bool:
    return node.target is operator.getitem


def is_view(node: Node) -> bool:
    """Whether the result shares the memory of the first operand."""
    if is_getitem(node):
        return is_view(operands(node)[0])
    return bool(getattr(node.target, "is_view", False))


def storage_of(node: Node) -> Node:
    """The node that allocates the memory that `node` looks at."""
    while is_view(node):
        node = operands(node)[0]
    return node


def cast_source(node: Node, widening: bool = False) -> Node | None:
    """The operand of a node that only turns one floating-point dtype into another; with `widening`, without loss."""
    if op_name(node) != "_to_copy" or not operands(node) or node.kwargs.get("memory_format") not in _SAME_LAYOUT:
        return None
    old, new = tensor_type(operands(node)[0]), tensor_type(node)
    if old.device != new.device or not (old.dtype.is_floating_point and new.dtype.is_floating_point):
        return None
    return operands(node)[0] if not widening or old.dtype.itemsize < new.dtype.itemsize else None


def is_random(node: Node) -> bool:
    if not has_tag(node, torch.Tag.nondeterministic_seeded) or op_name(node).endswith("backward"):
        return False
    given = arguments(node)
    return given.get("dropout_p") != 0 and given.get("train") is not False


def has_effect(node: Node) -> bool:
    """Whether a node must run although nothing reads its result."""
    if ctx_op(node):
        return ctx_op(node) not in SOURCES
    signature = schema(node.target)
    return signature is not None and (signature.is_mutable or not signature.returns)


def remove_dead_nodes(graph: Graph) -> None:
    for node in reversed(body(graph)):
        if not node.users and not has_effect(node):
            graph.erase_node(node)


def weight_free(graph: Graph) -> set[Node]:
    """The nodes that depend on no parameter and on no random number: any rank can compute them at any time."""
    found: set[Node] = set()
    for node in body(graph):
        if ctx_op(node) in _FROM_WEIGHTS or has_effect(node) or is_random(node) or is_eager(node):
            continue
        if all(operand in found for operand in operands(node)):
            found.add(node)
    return found
