"""Say in few words which of the model's modules each stage runs."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from pipecompile.ir.ctx import Op
from pipecompile.ir.graph import Phase, body, ctx_key, ctx_op, info, operands
from pipecompile.ir.operators import is_view, op_name, storage_of
from pipecompile.ir.stage import StageGraphs
from pipecompile.ops.head import HEADS

PART = "*"
"""Marks a block of which a stage has only a part."""


class ListItem(NamedTuple):
    """An item of a list of modules: model.layers.3 is ("model.layers.", 3)."""

    prefix: str
    number: int


def list_item_of(path: str) -> ListItem | None:
    """The outermost item that holds this module or parameter."""
    match = re.match(r"((?:[^.]*\.)*?)([0-9]+)(?:\.|$)", path)
    return match and ListItem(match[1], int(match[2]))


def stage_modules(stages: Sequence[StageGraphs]) -> list[tuple[str, ...]]:
    """For each stage, the largest modules whose parameters are used there alone, in the order of use."""
    layers = [list(dict.fromkeys(_layers(stage))) for stage in stages]
    users: dict[str, set[int]] = defaultdict(set)
    for index, paths in enumerate(layers):
        for path in paths:
            for outer in _nesting(path):
                users[outer].add(index)

    def largest(path: str) -> str:
        return next((outer for outer in _nesting(path) if len(users[outer]) == 1), path)

    return [tuple(dict.fromkeys(map(largest, paths))) for paths in layers]


def outline(modules: Sequence[str]) -> list[str]:
    """Runs of blocks become ranges, as in ["model.layers.4*-9", "lm_head"]."""
    marks: dict[ListItem | str, str] = {}
    for path in modules:
        found = list_item_of(path)
        is_part = found is not None and path != f"{found.prefix}{found.number}"
        marks[found or path] = PART if is_part else ""
    ranges: list[list[str]] = []  # each has its first name, and then its last number if it has several
    previous: ListItem | str = ""
    for item, mark in marks.items():
        if isinstance(item, str):
            ranges.append([item])
        elif previous == ListItem(item.prefix, item.number - 1):
            ranges[-1][1:] = [f"{item.number}{mark}"]
        else:
            ranges.append([f"{item.prefix}{item.number}{mark}"])
        previous = item
    return ["-".join(ends) for ends in ranges]


def _layers(stage: StageGraphs) -> Iterator[str]:
    """The module that reads each parameter. If that is an ancestor of the parameter, the parameter's own module."""
    heads = [node for node in stage.nodes() if op_name(node) in HEADS]  # they may run only in the backward pass
    for node in (*body(stage.graphs[Phase.F]), *heads):
        if is_view(node) or ctx_op(node):
            continue
        reader = info(node).origin.module
        for source in map(storage_of, operands(node)):
            if ctx_op(source) is Op.WEIGHT:
                name = ctx_key(source)
                is_ancestor = reader in ("", *_nesting(name))
                yield (name.rpartition(".")[0] or name) if is_ancestor else reader


def _nesting(path: str) -> Iterator[str]:
    """From a.b.c: a, a.b and a.b.c."""
    return accumulate(path.split("."), lambda outer, inner: f"{outer}.{inner}")
