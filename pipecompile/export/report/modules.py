"""Say in few words which of the model's modules each stage runs."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from pipecompile.ir.ctx import Op
from pipecompile.ir.graph import Phase, body, ctx_key, ctx_op, info, operands
from pipecompile.ir.operators import is_view, storage_of
from pipecompile.ir.stage import StageGraphs

PART = "*"
"""Marks a block of which a stage has only a part."""


class Block(NamedTuple):
    """An item of a list of modules: model.layers.3 is ("model.layers.", 3)."""

    prefix: str
    number: int


def block_of(path: str) -> Block | None:
    """The outermost one that holds this module or parameter."""
    match = re.match(r"((?:[^.]*\.)*?)([0-9]+)(?:\.|$)", path)
    return match and Block(match[1], int(match[2]))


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
    marks: dict[Block | str, str] = {}
    for path in modules:
        block = block_of(path)
        marks[block or path] = PART * (block is not None and path != f"{block.prefix}{block.number}")
    words: list[list[str]] = []
    previous: Block | str = ""
    for item, mark in marks.items():
        if isinstance(item, str):
            words.append([item])
        elif previous == Block(item.prefix, item.number - 1):
            words[-1][1:] = [f"{item.number}{mark}"]
        else:
            words.append([f"{item.prefix}{item.number}{mark}"])
        previous = item
    return ["-".join(ends) for ends in words]


def _layers(stage: StageGraphs) -> Iterator[str]:
    """The module that reads each parameter; or the parameter itself, if a module above its own does."""
    for node in body(stage.graphs[Phase.F]):
        module = info(node).origin.module
        if not is_view(node) and not ctx_op(node):
            for name in (ctx_key(each) for each in map(storage_of, operands(node)) if ctx_op(each) is Op.WEIGHT):
                yield (name.rpartition(".")[0] or name) if module in ("", *_nesting(name)) else module


def _nesting(path: str) -> Iterator[str]:
    return accumulate(path.split("."), lambda outer, inner: f"{outer}.{inner}")
