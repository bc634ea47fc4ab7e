"""Read the model's source around a running line. Where there is no source, the answers are the cautious ones."""

from __future__ import annotations

import ast
import linecache
import re
from functools import lru_cache
from types import FrameType

Function = ast.FunctionDef | ast.Lambda
_CHECKING = frozenset({"_assert", "_check", "_check_with", "torch_compilable_check"})
_REPORTING = _CHECKING | {"print", "warn", "warning", "warning_once", "info", "info_once", "debug", "error", "critical"}
"""The functions that only show their text, or raise it."""
_LOGGING = re.compile(
    r"_?(log|report)(_\w+|[A-Z]\w*)?|add_(scalars?|histogram|text|images?)|track|set_(description|postfix)|exception|print_exc"
)
"""The names under which trackers and their like take a value."""


def running_function(frame: FrameType) -> Function | None:
    """The innermost `def` around a frame's line, or else the outermost `lambda`."""
    return _function_at(parsed_file(frame), frame.f_lineno)


def writes_message(frame: FrameType) -> bool:
    """Whether text that this frame is making can only end up in an error, a warning or a log."""
    function = running_function(frame)
    return isinstance(function, ast.FunctionDef) and _is_message(function, frame.f_lineno)


def only_reports(frame: FrameType) -> bool:
    """Whether its line is in a `try`, or under `suppress`, that does nothing but log, whichever way it ends."""
    function = running_function(frame)
    return isinstance(function, ast.FunctionDef) and _is_in_logging_attempt(function, frame.f_lineno)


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


def parsed_file(frame: FrameType) -> ast.Module | None:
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


@lru_cache(maxsize=256)
def _is_in_logging_attempt(function: ast.FunctionDef, line: int) -> bool:
    for node in ast.walk(function):
        if isinstance(node, ast.Try) and node.handlers:
            statements = [*node.body, *node.orelse, *(part for handler in node.handlers for part in handler.body)]
        elif isinstance(node, ast.With) and "suppress" in (called_name(item.context_expr) for item in node.items):
            statements = node.body
        else:
            continue
        if any(spans(part, line) for part in node.body) and all(map(_logs, statements)):
            return _keeps_to_itself(node, function)
    return False


def _logs(statement: ast.stmt) -> bool:
    """Whether it only logs, or sets local variables."""
    match statement:
        case ast.Expr():
            return _reports(statement) and called_name(statement.value) not in _CHECKING
        case ast.If() | ast.For():
            return all(map(_logs, (*statement.body, *statement.orelse)))
        case ast.With():
            return all(map(_logs, statement.body))
        case ast.Assign():
            return all(isinstance(target, ast.Name) for target in statement.targets)
    return isinstance(statement, (ast.Pass, ast.Import, ast.ImportFrom))


def _keeps_to_itself(statement: ast.stmt, function: ast.FunctionDef) -> bool:
    """Whether it calls no in-place method, and nothing else reads the variables that it sets."""
    nodes = list(ast.walk(statement))
    if any((called_name(node) or "").endswith("_") for node in nodes):
        return False
    stored = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    shared = [node.names for node in ast.walk(function) if isinstance(node, (ast.Global, ast.Nonlocal))]
    is_local = all(map(stored.isdisjoint, shared))
    return is_local and all(read in nodes for name in stored for read in reads_of(name, function))


def _is_text(value: ast.expr) -> bool:
    return isinstance(value, ast.JoinedStr) or called_name(value) in ("format", "str", "repr")


def _reports(statement: ast.stmt | None) -> bool:
    if isinstance(statement, ast.Expr):
        name = called_name(statement.value) or ""
        return name in _REPORTING or bool(_LOGGING.fullmatch(name))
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
