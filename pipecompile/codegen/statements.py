"""Print a graph's nodes as Python statements."""

from __future__ import annotations

import sys
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from pipecompile.codegen.layers import relative_path
from pipecompile.codegen.text import call_arguments, citation, literal, printable, shortened, type_name
from pipecompile.codegen.variables import source_line, unused, variable
from pipecompile.ir.ctx import SOURCES, Op
from pipecompile.ir.graph import Origin, Phase, TensorType, body, ctx_op, info
from pipecompile.ir.operators import has_effect, is_getitem, op_name
from pipecompile.ir.sizes import for_whole_batch

aten = torch.ops.aten

MAX_EXPRESSION, TYPE_COLUMN, MAX_COMMENT = 84, 72, 112
FETCHES = (*SOURCES, Op.LOAD, Op.PREPARED)

_AS_METHODS = frozenset(
    {aten.t.default, aten.transpose.int, aten.permute.default, aten.unsqueeze.default, aten.select.int}
    | {aten.reshape.default, aten.expand.default}
)
"""The views that are also tensor methods, with the same arguments."""


class Statements:
    """The body of a function. Each value is dropped after its last use, which the planned memory relies on."""

    device = "device"
    """The expression for the rank's device."""

    def __init__(self, graph: Graph, phase: Phase, reserved: Collection[str], layer: str = "") -> None:
        """No variable takes a `reserved` name. Comments give the paths of modules relative to `layer`."""
        self._phase, self._layer = phase, layer
        self._nodes = [node for node in graph.nodes if node.op != "placeholder"]
        self._taken = set(reserved)
        """The reserved names, and those of the variables that are still to be read."""
        self.names = {node: variable(node).name for node in graph.nodes if "variable" in node.meta}
        for node in graph.find_nodes(op="placeholder"):
            if node in self.names:
                self._bind(node)
        self._parts = {node: parts for node in body(graph) if (parts := _parts(node))}
        self._inlined: set[Node] = set()
        self._inline()
        bound = self._inlined.union(*(parts.values() for parts in self._parts.values()))
        self._statements = [node for node in self._nodes if node not in bound]
        self._last_reader = {value: node for node in self._statements for value in self._reads(node)}

    def lines(self) -> Iterator[str]:
        fetches: list[str] = []  # they go below the caption of the operator that needs them
        origin = Origin()
        for node in self._statements:
            if node.op == "output":
                continue
            if ctx_op(node) in FETCHES:
                fetches += self._statement(node)
                continue
            if not ctx_op(node):
                yield from self._caption(node, origin)
                origin = info(node).origin
            yield from (*fetches, *self._statement(node))
            fetches.clear()
        yield from fetches

    def _typed(self, line: str, values: Collection[Node]) -> str:
        """The line, with the values' types as a comment."""
        types = [self.type_name(tensor) for value in values if isinstance(tensor := info(value).type, TensorType)]
        return f"{line.ljust(TYPE_COLUMN)}  # {', '.join(types)}" if types else line

    def _inline(self) -> None:
        """Write a value where it is read, if it is read once and that moves no work and holds no memory longer."""
        last_reader = {value: node for node in self._nodes for value in values_read(node)}
        views: set[Node] = set()  # the expressions that only look at variables, and so may stand anywhere
        freeing: set[Node] = set()  # those that read a variable for the last time
        work: list[Node] = []
        for node in self._nodes:
            read = values_read(node)
            for operand in reversed(read if self._takes_expressions(node) else ()):
                is_adjacent = work[-1:] == [operand] and info(operand).origin == info(node).origin
                if _is_read_once(operand, node) and (operand in views or (is_adjacent and operand not in freeing)):
                    self._inlined.add(operand)
                    if len(self._expression(node)) > MAX_EXPRESSION:
                        self._inlined.remove(operand)
                    elif operand not in views:
                        work.pop()
            inner = self._inlined.intersection(read)
            named = [value for value in read if value not in inner and not self._is_held(value)]
            if inner & freeing or any(last_reader[value] is node for value in named):
                freeing.add(node)
            if _is_view(node) and inner <= views:
                views.add(node)
            elif ctx_op(node) not in SOURCES:
                work.append(node)

    def _takes_expressions(self, node: Node) -> bool:
        return node.op != "output" and not ctx_op(node) and not is_getitem(node)

    def _is_held(self, node: Node) -> bool:
        return node not in self.names or variable(node).is_held

    def _statement(self, node: Node) -> Iterator[str]:
        text = self._expression(node)
        dead = self._release(node)
        results = self._bind_results(node)
        targets = [self.names[result] for result in results.values()]
        if node in self._parts and len(results) == 1:
            text += f"[{next(iter(results))}]"
        elif node in self._parts:
            targets = [self.names[results[at]] if at in results else "_" for at in range(_length(node))]
            if "_" in targets:
                dead.append("_")
        yield self._typed(f"{', '.join(targets)} = {text}" if targets else text, results.values())
        dead = [name for name in dead if name not in self._taken]
        if dead and not self._is_last(node):
            yield f"del {', '.join(dead)}"

    def _is_last(self, node: Node) -> bool:
        last = self._statements[-1]
        return node is (self._statements[-2] if last.op == "output" else last)

    def _release(self, node: Node) -> list[str]:
        """Free the names of the variables that a statement reads for the last time. Returns those to delete."""
        dying = [value for value in self._reads(node) if self._last_reader[value] is node]
        self._taken.difference_update(self.names[value] for value in dying)
        return [self.names[value] for value in dying if not self._is_held(value)]

    def _bind_results(self, node: Node) -> dict[int, Node]:
        results = self._parts.get(node) or ({0: node} if node.users else {})
        for result in results.values():
            self._bind(result)
        return results

    def _bind(self, node: Node) -> None:
        self.names[node] = unused(self.names[node], self._taken)
        self._taken.add(self.names[node])

    def _reads(self, node: Node) -> list[Node]:
        """The variables in a node's expression."""
        found: list[Node] = []
        for value in values_read(node):
            found += self._reads(value) if value in self._inlined else [value]
        return list(dict.fromkeys(found))

    def _expression(self, node: Node) -> str:
        args = [self._literal(argument, node) for argument in call_arguments(node)]
        if is_getitem(node):
            return f"{args[0]}[{args[1]}]"
        if node.target is aten.slice.Tensor and node.args[3:] == (sys.maxsize,):
            args.pop()
        if node.target in _AS_METHODS and not node.kwargs:
            is_spread = isinstance(node.args[-1], (list, tuple)) and node.args[-1]
            name = str(node.target).split(".")[1]
            return f"{args[0]}.{name}({args[1][1:-1] if is_spread else ', '.join(args[1:])})"
        given = {name: value for name, value in node.kwargs.items() if not _goes_without_saying(name, value)}
        args += [f"{name}={self._literal(value, node)}" for name, value in given.items()]
        return f"{op_name(node) if node.op == 'call_method' else _callee(node.target)}({', '.join(args)})"

    def _literal(self, argument: Any, node: Node) -> str:
        return literal(argument, self._operand, self.device, node)

    def _operand(self, node: Node) -> str:
        return self._expression(node) if node in self._inlined else self.names[node]

    def type_name(self, tensor: TensorType) -> str:
        is_whole = self._phase.sees_whole_batch
        return type_name(replace(tensor, shape=tuple(map(for_whole_batch, tensor.shape))) if is_whole else tensor)

    def _caption(self, node: Node, before: Origin) -> Iterator[str]:
        """`runtime.places` reads these comments, to say where in the model an error comes from."""
        origin = info(node).origin
        if origin == before:
            return
        is_new_line = (origin.file, origin.line) != (before.file, before.line)
        if is_new_line and origin.modules != before.modules and before != Origin():
            yield ""
        yield f"# {citation(replace(origin, modules=(relative_path(origin.module, self._layer),)))}"
        if is_new_line and not self._phase.is_backward and (text := source_line(origin)):
            yield f"#   {shortened(printable(text), MAX_COMMENT)}"


def values_read(node: Node) -> list[Node]:
    """Unlike `operands`, with a block's parameters."""
    return node.all_input_nodes[1:] if node.op == "call_method" else node.all_input_nodes


def _is_view(node: Node) -> bool:
    return bool(getattr((values_read(node)[0] if is_getitem(node) else node).target, "is_view", False))


def _parts(node: Node) -> dict[int, Node]:
    """The nodes that take a tuple apart, by index, if nothing else reads it."""
    parts = {index: user for user in node.users if is_getitem(user) and isinstance(index := user.args[1], int)}
    is_unpacked = len(parts) == len(node.users) and all(0 <= at < _length(node) and parts[at].users for at in parts)
    return dict(sorted(parts.items())) if is_unpacked else {}


def _length(node: Node) -> int:
    result = info(node).type
    return len(result) if isinstance(result, tuple) else 0


def _is_read_once(value: Node, reader: Node) -> bool:
    """And is a plain operator's only result."""
    if value.op != "call_function" or is_getitem(value) or has_effect(value) or len(value.users) != 1:
        return False
    reads: list[Node] = []
    map_arg((reader.args, reader.kwargs), reads.append)
    return reads.count(value) == 1


def _goes_without_saying(keyword: str, value: Any) -> bool:
    return (keyword == "layout" and value is torch.strided) or (keyword == "pin_memory" and value is False)


@cache
def _callee(target: Any) -> str:
    """`aten.mm` tries its overloads in order, so the first needs no name."""
    name, _, overload = str(target).rpartition(".")
    name = name if target.overloadpacket.overloads()[0] == overload else str(target)
    return name if name.startswith("aten.") else f"torch.ops.{name}"
