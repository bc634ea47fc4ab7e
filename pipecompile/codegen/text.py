"""The small pieces that all printers share: literals, types and counts."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import PurePath
from typing import Any

import sympy
import torch
from torch.fx import Node

from pipecompile.compat.tracing import python_source
from pipecompile.errors import CaptureError
from pipecompile.ir.graph import Origin, TensorType, info

MAX_LINE = 116
"""Within a function, whose lines are indented."""


def literal(value: Any, name_of: Callable[[Node], str], device: str = "ctx.device", node: Node | None = None) -> str:
    """An argument of a node, as Python. `device` stands for any device but the CPU."""
    if isinstance(value, Node):
        return name_of(value)
    if isinstance(value, sympy.Basic):
        return python_source(value)
    if isinstance(value, (list, tuple)):
        return f"[{', '.join(literal(item, name_of, device, node) for item in value)}]"
    if isinstance(value, torch.device):
        return '"cpu"' if value.type == "cpu" else device
    if isinstance(value, (torch.dtype, torch.layout, torch.memory_format)):
        return str(value)
    if isinstance(value, complex):
        return f"complex({literal(value.real, name_of)}, {literal(value.imag, name_of)})"
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    if type(value) is str:
        return quoted(value)
    if value is None or type(value) in (bool, int, float):
        return repr(value)
    raise CaptureError(
        f"an operator in {info(node).origin if node else Origin()} takes a {type(value).__name__}, which cannot be "
        "sent to the ranks. Give it only tensors, numbers and strings."
    )


def call_arguments(node: Node) -> tuple[Any, ...]:
    """Without the `ctx` whose method it calls."""
    return node.args[1:] if node.op == "call_method" else node.args


def quoted(text: str) -> str:
    return repr(text) if '"' in text else f'"{repr(text)[1:-1]}"'


def printable(text: str) -> str:
    """A name from the model must neither end the comment that holds it nor steer a terminal."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


@lru_cache(maxsize=4096)
def citation(origin: Origin) -> str:
    """The module and the line, without the folders of this machine."""
    return printable(str(replace(origin, file=PurePath(origin.file).name)))


def wrapped(opening: str, items: Sequence[str], closing: str) -> list[str]:
    """A list in brackets, on one line if it fits, and else with the brackets on lines of their own."""
    line = f"{opening}{', '.join(items)}{closing}"
    return [line] if len(line) <= MAX_LINE else [opening, *filled(items), closing]


def filled(items: Sequence[str]) -> list[str]:
    """Indented lines, each with as many of the items as fit."""
    rows: list[str] = []
    for item in items:
        if rows and len(f"{rows[-1]} {item},") <= MAX_LINE:
            rows[-1] += f" {item},"
        else:
            rows.append(f"    {item},")
    return rows


def shortened(text: str, width: int) -> str:
    return text if len(text) <= width else f"{text[: width - 3]}..."


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.").replace("float", "f").replace("uint", "u").replace("int", "i")


@lru_cache(maxsize=4096)
def type_name(tensor: TensorType) -> str:
    """As in f32[b, s, 384]."""
    return f"{dtype_name(tensor.dtype)}[{', '.join(map(python_source, tensor.shape))}]"


def counted(number: int, noun: str, plural: str = "s") -> str:
    return f"{number:,} {noun}{'' if number == 1 else plural}"
