"""Find out from the script's source which fields of a call's output it can read.

    outputs = model(**batch)
    outputs.loss.backward()        holds the logits, but never names them

Logits need every position, and cannot be made up for once the weights have changed. So they are left out only where the
source shows that the variable is used for nothing but named fields.
"""

from __future__ import annotations

import ast
import inspect
import sys
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from functools import lru_cache
from types import FrameType
from typing import Any

from torch import Tensor

from pipecompile.capture.python_sizes.source import parsed_file, reads_of, running_function
from pipecompile.ir.structure import Structure, take_apart

_SEE_ALL_VARIABLES = ("locals", "globals", "vars", "eval", "exec", "breakpoint")


def unnamed_leaves(output: Structure, leaves: Mapping[int, Any]) -> frozenset[int]:
    """Those that the running call's caller cannot reach. `leaves` are like the output's, each an object of its own."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_globals.get("__name__", "").partition(".")[0] in ("pipecompile", "torch"):
        frame = frame.f_back
    if frame is None or (names := _named_fields(frame)) is None:
        return frozenset()
    values = _by_field(output.fill([leaves[index] for index in range(len(leaves))]))
    if not names <= values.keys():  # such as a method
        return frozenset()
    named = set(map(id, take_apart([values[name] for name in names])[1]))
    return frozenset(index for index, leaf in leaves.items() if isinstance(leaf, Tensor) and id(leaf) not in named)


def _by_field(output: Any) -> Mapping[str, Any]:
    if is_dataclass(output):
        return {field.name: getattr(output, field.name) for field in fields(output)}
    return output if isinstance(output, Mapping) else {}


def _named_fields(frame: FrameType) -> frozenset[str] | None:
    """None if the output may be used otherwise. A notebook's later cells may use any global."""
    is_global = frame.f_code.co_name == "<module>"
    if is_global and "__file__" not in frame.f_globals:
        return None
    scope = parsed_file(frame) if is_global else running_function(frame)
    place = inspect.getframeinfo(frame, 0).positions
    return None if scope is None or place is None else _fields_in(scope, place.end_lineno, place.end_col_offset)


@lru_cache(maxsize=256)
def _fields_in(scope: ast.AST, end_line: int | None, end_column: int | None) -> frozenset[str] | None:
    """Of the variable that is assigned the call which ends there."""
    nodes, variable = list(ast.walk(scope)), None
    for node in nodes:
        match node:
            case ast.Assign([ast.Name(name)], ast.Call() as call):
                variable = name if (call.end_lineno, call.end_col_offset) == (end_line, end_column) else variable
            case ast.Name(name) if name in _SEE_ALL_VARIABLES:
                return None
    is_shared = any(isinstance(node, ast.Global | ast.Nonlocal) and variable in node.names for node in nodes)
    if variable is None or is_shared:
        return None

    field_of: dict[ast.AST, str] = {}
    for node in nodes:
        match node:
            case ast.Attribute(read, field) | ast.Subscript(read, ast.Constant(str(field))):
                field_of[read] = field
    reads = reads_of(variable, scope)
    return frozenset(field_of[read] for read in reads) if all(read in field_of for read in reads) else None
