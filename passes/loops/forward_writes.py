"""Look through writes to slices, which in a functional graph are chains of `slice_scatter`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import sympy
from torch.fx import Graph, Node

from pipecompile.ir.graph import body, operands, tensor_type
from pipecompile.ir.operators import arguments, op_name, remove_dead_nodes


class Span(NamedTuple):
    """The entries that a `slice`, a `slice_scatter` or a `slice_backward` names."""

    dim: int
    start: sympy.Expr
    stop: sympy.Expr

    def misses(self, other: Span) -> bool:
        gaps = (other.start - self.stop, self.start - other.stop)
        return self.dim == other.dim and any(gap.is_nonnegative for gap in gaps)


def span_of(node: Node) -> Span | None:
    """None if it has a step, or counts from the end."""
    given = arguments(node)
    if given["step"] != 1 or given["end"] is None:
        return None
    start, stop = sympy.expand(given["start"] or 0), sympy.expand(given["end"])
    if start.is_negative or stop.is_negative or start.could_extract_minus_sign():
        return None
    return Span(given["dim"] % len(tensor_type(node).shape), start, stop)


def forward_writes(graph: Graph) -> None:
    """Read what was written from where it came, and drop a write that is overwritten unread.

    y = slice_scatter(slice_scatter(x, u, 0:4), v, 4:8); a = slice(y, 0:4); z = slice_scatter(y, w, 0:4)
    becomes   a = u; z = slice_scatter(slice_scatter(x, v, 4:8), w, 0:4)
    """
    for node in body(graph):
        source = operands(node)[-1] if op_name(node) in ("copy", "clone") else None
        if source is not None and op_name(source) == "slice_scatter" and tensor_type(source) == tensor_type(node):
            node.replace_all_uses_with(source)
        elif op_name(node) == "slice" and (span := span_of(node)) is not None:
            *_, source = _past_other_writes(operands(node)[0], span)
            if _writes(source, span):
                node.replace_all_uses_with(arguments(source)["src"])
            else:
                node.update_arg(0, source)
    remove_dead_nodes(graph)
    for node in body(graph):
        if op_name(node) == "slice_scatter" and (span := span_of(node)) is not None:
            chain = list(_past_other_writes(operands(node)[0], span))
            if _writes(chain[-1], span) and all(len(write.users) == 1 for write in chain):
                chain[-1].replace_all_uses_with(operands(chain[-1])[0])
                graph.erase_node(chain[-1])


def _past_other_writes(node: Node, span: Span) -> Iterator[Node]:
    """A tensor and its earlier values, as long as they hold the same in this span."""
    yield node
    while op_name(node) == "slice_scatter" and (written := span_of(node)) is not None and written.misses(span):
        node = operands(node)[0]
        yield node


def _writes(node: Node, span: Span) -> bool:
    if op_name(node) != "slice_scatter" or span_of(node) != span:
        return False
    return tensor_type(arguments(node)["src"]).dtype == tensor_type(node).dtype
