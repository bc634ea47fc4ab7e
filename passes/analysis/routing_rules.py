"""Sorting tokens by expert, multiplying each group, and putting them back keeps rows apart. These rules prove that.

A micro-batch sorts only its own tokens, so each gets another place than in the whole batch. That cannot matter as long
as places are used only to move tokens there and back, and the groups' sizes only to say where each group ends.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch.fx import Node

from pipecompile.ir.graph import operands, tensor_type
from pipecompile.ir.operators import arguments, is_getitem, op_name
from pipecompile.passes.analysis.row_rules import Rows, is_whole


@dataclass(frozen=True)
class Groups:
    """How many of the micro-batch's tokens have each key; or, if `are_ends`, where each group ends once sorted."""

    keys: Node
    are_ends: bool = False


def routed_kind(node: Node, kinds: Mapping[Node, Any]) -> Rows | Groups | None:
    """None if no rule here applies."""
    name, given = op_name(node), arguments(node)
    source = next(iter(operands(node)), node)
    kind = kinds.get(source)
    if "grouped_mm" in name:
        return _product(node, kinds)
    if isinstance(kind, Groups):
        return (
            replace(kind, are_ends=True)
            if name == "cumsum" and not kind.are_ends
            else kind
            if name == "_to_copy"
            else None
        )
    if name in ("index", "index_select", "index_copy", "index_add", "index_put"):
        return _moved(name, given, kinds)
    if not isinstance(kind, Rows) or kind.outer != 1:
        return None
    if is_getitem(node):
        is_places = kind.order is source and node.args[1] == 1
        return replace(kind, numbers=tensor_type(node).shape[0], into=None) if is_places else None
    if len(tensor_type(source).shape) != 1:
        return None
    if kind.numbers is not None:
        is_floored = name == "floor_divide" or given.get("rounding_mode") == "floor"
        is_tokens = is_floored and type(each := given["other"]) is int and each > 0 and is_whole(kind.numbers / each)
        return replace(kind, numbers=kind.numbers / given["other"]) if is_tokens and kind.into is None else None
    if name == "sort" and kind.order is None and not given["descending"]:
        return Rows(0, order=node)
    return Groups(_keys(source)) if name == "histc" and given["min"] != given["max"] else None


def _keys(node: Node) -> Node:
    """Casting and sorting change no group's size."""
    while op_name(node) in ("_to_copy", "sort") or (is_getitem(node) and op_name(operands(node)[0]) == "sort"):
        node = operands(node)[0]
    return node


def _product(node: Node, kinds: Mapping[Node, Any]) -> Rows | None:
    """Sorted tokens times a matrix per group; or the derivative of that, if it is one operator."""
    found = [kinds[operand] for operand in operands(node)]
    tokens, groups = found[0], [kind for kind in found if isinstance(kind, Groups)]
    if not isinstance(tokens, Rows) or tokens.order is None or tokens.numbers is not None or tokens.axis:
        return None
    has_matrices = len(tensor_type(operands(node)[1]).shape) == 3 and found[1].name == "SHARED"
    return tokens if has_matrices and groups == [Groups(_keys(tokens.order), are_ends=True)] else None


def _moved(name: str, given: Mapping[str, Any], kinds: Mapping[Node, Any]) -> Rows | None:
    """`tokens[places]`, and `tokens[places] = values`."""
    index, *others = given["indices"] if "indices" in given else [given["index"]]
    values = given.get("source", given.get("values"))
    table, places = kinds[given["self"]], kinds.get(index)
    if others or given.get("dim", 0) != 0 or not isinstance(table, Rows) or not isinstance(places, Rows):
        return None
    if table != Rows(0, order=places.into) or places.numbers != tensor_type(given["self"]).shape[0]:
        return None
    if len(tensor_type(index).shape) != 1 or places.outer != 1:
        return None
    moved = Rows(0, order=places.order)
    return moved if values is None else table if kinds[values] == moved else None
