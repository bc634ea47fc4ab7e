"""Read the model's source around a running line. Where there is no source, the answers are the cautious ones."""

from __future__ import annotations

import ast
import linecache
from functools import lru_cache
from types import FrameType

Function = ast.FunctionDef | ast.Lambda
_REPORTING = frozenset(
    {"print", "warn", "warning", "warning_once", "info", "info_once", "debug", "error"}
    | {"_assert", "_check", "_check_with", "torch_compilable_check"}
)
"""The functions that only show their text, or raise it."""


def running_function(frame: FrameType) -> Function | None:
    """The innermost `def` around a frame's line, or else the outermost `lambda`."""
    return _function_at(_parsed_file(frame), frame.f_lineno)


def writes_message(frame: FrameType) -> bool:
    """Whether text that this frame is making can only end up in an error, a warning or a log."""
    function = running_function(frame)
    return isinstance(function, ast.FunctionDef) and _is_message(function, frame.f_lineno)


def spans(node: ast.stmt | ast.expr, line: int) -> bool:
    return node.lineno <= line <= (node.end_lineno or node.lineno)


def called_name(node: ast.AST | None) -> str | None:
    """`f` for `f(x)` and `a.f(x)`. None for anything but a call."""
    if isinstance(node, ast.Call) and isinstance(node.func, (ast.Name, ast.Attribute)):
        return node.func.id if isinstance(node.func, ast.Name) else node.func.attr
    return None


def reads_of(name: str, within: ast.AST) -> list[ast.Name]:
    names = [node for node in ast.walk(within) if isinstance(node, ast.Name)]
    return [node for node in names if node.id == name and isinstance(node.ctx, ast.Load)]


def _parsed_file(frame: FrameType) -> ast.Module | None:
    return _parsed("".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals)))


@lru_cache(maxsize=16)
def _parsed(source: str) -> ast.Module | None:
    try:
        return ast.parse(source)
    except SyntaxError:
        return None


@lru_cache(maxsize=256)
def _function_at(module: ast.Module | None, line: int) -> Function | None:
    nodes = ast.walk(module) if module else ()  # outer nodes come first
    around = [node for node in nodes if isinstance(node, Function) and spans(node, line)]
    named = [node for node in around if isinstance(node, ast.FunctionDef)]
    return named[-1] if named else next(iter(around), None)


@lru_cache(maxsize=256)
def _is_message(function: ast.FunctionDef, line: int) -> bool:
    """The line reports something, or assigns to a local variable that only such lines read."""
    statement = _only_statement(function, line)
    match statement:
        case ast.Assign(targets=[ast.Name(id=name)]) | ast.AugAssign(target=ast.Name(id=name)):
            if any(isinstance(node, (ast.Global, ast.Nonlocal)) for node in ast.walk(function)):
                return False
            readers = [_only_statement(function, read.lineno) for read in reads_of(name, function)]
            return _is_text(statement.value) and all(map(_reports, readers))
    return _reports(statement)


def _is_text(value: ast.expr) -> bool:
    return isinstance(value, ast.JoinedStr) or called_name(value) in ("format", "str", "repr")


def _reports(statement: ast.stmt | None) -> bool:
    if isinstance(statement, ast.Expr):
        return called_name(statement.value) in _REPORTING
    return isinstance(statement, ast.Raise)


def _only_statement(function: ast.FunctionDef, line: int) -> ast.stmt | None:
    """The statement on a line, unless it shares that line with another, as in `if x: raise`."""
    found = []
    for node in ast.walk(function):
        if isinstance(node, ast.stmt) and spans(node, line):
            parts = [part for part in ast.iter_child_nodes(node) if isinstance(part, ast.expr)]
            if node.lineno == line or any(spans(part, line) for part in parts):
                found.append(node)
    return found[0] if len(found) == 1 else None
