"""Short names for the variables of generated code. The comment above a line gives the module's full path."""

from __future__ import annotations

import linecache
import re
from itertools import islice

from torch.fx import Node

from pipecompile.ir.ctx import SOURCES, Op
from pipecompile.ir.graph import Origin, ctx_key, ctx_op, info, operands
from pipecompile.ir.operators import is_getitem, is_view, schema, storage_of
from pipecompile.passes.analysis.value_names import identifier, is_reserved, operator_word

_ASSIGNMENT = re.compile(r"([A-Za-z]\w*)\s*[-+*/]?=(?!=).*[^,]")
LOOK_AHEAD = 16
"""Operators that a function called within a line, such as an activation, is taken to have at most."""


def source_line(origin: Origin) -> str:
    """Empty if the model's source is not at hand."""
    return linecache.getline(origin.file, origin.line).strip()


def variable_for(node: Node) -> str:
    """The model's own variable; or else the layer that makes the value, or the operator."""
    name = identifier(_description(node))
    return f"{name}_" if is_reserved(name) else name


def _description(node: Node) -> str:
    if ctx_op(node) in SOURCES:
        return _tail(ctx_key(node), 2) + "_grad" * (ctx_op(node) is Op.GRAD)
    if ctx_op(node) in (Op.RECV, Op.LOAD, Op.PREPARED):
        return node.name
    maker = operands(node)[0] if is_getitem(node) else node
    reads_weight = any(ctx_op(storage_of(operand)) is Op.WEIGHT for operand in operands(maker))
    word = (_tail(info(node).origin.module, 1) if reads_weight else "") or operator_word(node)
    word = operator_word(node) if word[0].isdigit() else word
    if not info(node).phase.is_backward and (given := _assigned_name(node) or _result_name(node)):
        return given
    if is_view(node):
        return f"{_description(storage_of(node))}_view"
    return f"d_{word}" if info(node).phase.is_backward else word


def _tail(path: str, count: int) -> str:
    """The last parts of a dotted name. An index does not count as one."""
    parts = path.split(".")
    named = [at for at, part in enumerate(parts) if not part.isdigit()]
    return ".".join(parts[named[-count] if len(named) >= count else 0 :])


def _assigned_name(node: Node) -> str | None:
    """If the value is the result of a line that assigns to a variable, and not on its way back to that line."""
    origin = info(node).origin
    if (match := _ASSIGNMENT.fullmatch(source_line(origin))) is None:
        return None
    later = [node]
    for each in islice(later, LOOK_AHEAD):  # it grows
        later += [user for user in each.users if not ctx_op(user) and user not in later]
    places = {(info(each).origin.file, info(each).origin.line) for each in later[1:]}
    return match[1] if places and (origin.file, origin.line) not in places else None


def _result_name(node: Node) -> str | None:
    """Some operators name their further results, as `topk` does its `indices`."""
    if not is_getitem(node) or not isinstance(index := node.args[1], int) or index == 0:
        return None
    results = getattr(schema(operands(node)[0].target), "returns", ())
    return results[index].name if index < len(results) else None
