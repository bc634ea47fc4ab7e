"""Read a loop's source for the ways in which the number of its rounds could show without a variable changing.

zip(chunks, weights)     another iterator, which may end the loop
len(parts), parts[1]     a list that grows with each round
yield chunk              a caller whose variables are out of sight
"""

from __future__ import annotations

import ast
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from types import FrameType

from pipecompile.capture.python_sizes.source import Function, called_name, reads_of, running_function, spans

_MAKE_CHUNKS = ("range", "split", "chunk", "tensor_split", "unbind")
_JOIN = ("sum", "torch.cat", "torch.concat", "torch.stack")


@dataclass(frozen=True)
class LoopSyntax:
    sources: int
    """How many iterables it goes through side by side."""
    lists: frozenset[str]
    """The local lists that it only appends to, and that are then only summed or joined."""
    joins: Mapping[int, bool]
    """The lines on which its parts are summed or joined, each with whether a stack there has an entry per round."""


def loop_syntax(frame: FrameType) -> LoopSyntax | None:
    """For the loop that this frame is about to begin. None unless its source is of the plain kind."""
    function = running_function(frame)
    return None if function is None else _syntax_at(function, frame.f_lineno)


@lru_cache(maxsize=64)
def _syntax_at(function: Function, line: int) -> LoopSyntax | None:
    loops = [node for node in ast.walk(function) if _begins_on(node, line)]
    parents = {child: node for node in ast.walk(function) for child in ast.iter_child_nodes(node)}
    named_zip = None if loops else _zip_named_on(function, line)
    if named_zip is not None:
        reads = _uses(named_zip, function, parents)
        loops = [node for node in ast.walk(function) if len(reads) == 1 and _iterable_of(node) is reads[0]]
    if len(loops) != 1:
        return None
    lists: dict[str, dict[int, bool]] = {}
    match loop := loops[0]:
        case ast.For(iter=iterable) if not any(isinstance(node, (ast.Yield, ast.YieldFrom)) for node in ast.walk(loop)):
            for name in _appended_to(loop) - _shared_names(function):
                reads = [read for read in reads_of(name, function) if not _is_appended_to(read, parents)]
                last = _last_line_of_list(name, loop, parents[loop])
                if (lines := _joins_of([read for read in reads if read.lineno <= last], parents)) is not None:
                    lists[name] = lines
            joins = {
                line: any(found.get(line) for found in lists.values()) for found in lists.values() for line in found
            }
        case ast.ListComp(generators=[generator]) | ast.GeneratorExp(generators=[generator]):
            iterable = generator.iter
            if (lines := _joins_of(_uses(loop, function, parents), parents)) is None:
                return None
            joins = lines
        case _:
            return None
    iterable = named_zip or iterable
    is_zip = isinstance(iterable, ast.Call) and ast.unparse(iterable.func) == "zip"
    sources = iterable.args if isinstance(iterable, ast.Call) and is_zip else [iterable]
    return LoopSyntax(len(sources), frozenset(lists), joins) if all(map(_is_direct, sources)) else None


def _begins_on(node: ast.AST, line: int) -> bool:
    if isinstance(node, ast.For):
        return node.lineno == line or spans(node.iter, line)
    is_comprehension = isinstance(node, (ast.ListComp, ast.GeneratorExp, ast.SetComp, ast.DictComp))
    return is_comprehension and isinstance(node, ast.expr) and spans(node, line)


def _zip_named_on(function: Function, line: int) -> ast.expr | None:
    """The call in `pairs = zip(...)`, which begins to iterate before the loop does."""
    values = [node.value for node in ast.walk(function) if isinstance(node, ast.Assign) and spans(node, line)]
    return values[0] if len(values) == 1 and called_name(values[0]) == "zip" else None


def _iterable_of(node: ast.AST) -> ast.expr | None:
    if isinstance(node, (ast.ListComp, ast.GeneratorExp)):
        return node.generators[0].iter
    return node.iter if isinstance(node, ast.For) else None


def _is_direct(source: ast.expr) -> bool:
    """Whether nothing such as `enumerate` or `islice` stands between the chunks and the loop."""
    return isinstance(source, (ast.Name, ast.Attribute, ast.Subscript)) or called_name(source) in _MAKE_CHUNKS


def _appended_to(loop: ast.For) -> set[str]:
    names = set()
    for node in ast.walk(loop):
        match node:
            case ast.Attribute(value=ast.Name(id=name), attr="append"):
                names.add(name)
    return names


def _last_line_of_list(name: str, loop: ast.For, parent: ast.AST) -> float:
    """After `parts = torch.cat(parts)`, just behind the loop, the name no longer means the list."""
    for _, block in ast.iter_fields(parent):
        if isinstance(block, list) and loop in block[:-1]:
            match block[block.index(loop) + 1]:
                case ast.Assign(targets=[ast.Name(id=target)], end_lineno=int(line)) if target == name:
                    return line
    return math.inf


def _is_appended_to(read: ast.Name, parents: Mapping[ast.AST, ast.AST]) -> bool:
    return called_name(parents.get(parents[read])) == "append" and isinstance(parents[read], ast.Attribute)


def _shared_names(function: Function) -> set[str]:
    """The variables that other functions can see too."""
    names = {node.arg for node in ast.walk(function) if isinstance(node, ast.arg)}
    return names.union(*(node.names for node in ast.walk(function) if isinstance(node, (ast.Global, ast.Nonlocal))))


def _uses(value: ast.expr, function: Function, parents: Mapping[ast.AST, ast.AST]) -> list[ast.Name] | list[ast.expr]:
    """The expression itself, or the reads of the local variable that it is assigned to."""
    match parents[value]:
        case ast.Assign(targets=[ast.Name(id=name)]) if name not in _shared_names(function):
            return reads_of(name, function)
    return [value]


def _joins_of(uses: list[ast.Name] | list[ast.expr], parents: Mapping[ast.AST, ast.AST]) -> dict[int, bool] | None:
    """As `LoopSyntax.joins`. None if a list is used in any other way."""
    lines: dict[int, bool] = {}
    for use in uses:
        call = parents[use]
        if not isinstance(call, ast.Call) or call.args[:1] != [use] or ast.unparse(call.func) not in _JOIN:
            return None
        shows_count = called_name(call) == "stack" and not _is_summed(call, parents)
        for line in range(call.lineno, (call.end_lineno or call.lineno) + 1):
            lines[line] = lines.get(line, False) or shows_count
    return lines


def _is_summed(stack: ast.Call, parents: Mapping[ast.AST, ast.AST]) -> bool:
    match parents[stack]:
        case ast.Attribute(attr="sum") | ast.Call(func=ast.Attribute(value=ast.Name(id="torch"), attr="sum")):
            return True
    return False
