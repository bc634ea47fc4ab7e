"""Cut tensors into the symbolic chunks of a loop."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx import Node

from pipecompile.capture.recorder import Recorder
from pipecompile.compat import tracing
from pipecompile.ir.chunks import Chunking, Line, LoopError, LoopMode
from pipecompile.ir.graph import operands
from pipecompile.ir.operators import arguments, is_getitem, op_name
from pipecompile.ir.sizes import has_rows, size_symbol


@dataclass(eq=False)
class Loop:
    """One `range`, one `split` or one iteration over rows."""

    line: Line
    rounds: Any
    """How many the model's own loop has: a size, or a tensor that follows from the inputs."""
    count: int = 0
    """How many are traced."""
    stands_for_any: bool = False
    chunkings: set[Chunking] = field(default_factory=set)

    def error(self, reason: str, mode: LoopMode = LoopMode.PLAIN) -> LoopError:
        return LoopError(reason, {self.line}, mode)


class Chunker:
    """Tensors that the model cuts at the same places share a `Chunking`, and so their chunks have the same sizes."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._shapes = recorder, recorder.shapes
        self.chunkings: dict[Hashable, Chunking] = {}
        self.row_shapes: dict[Chunking, tuple[Any, Any]] = {}
        """For chunks that stand for rows, the two axes that were flattened."""
        self._masks: dict[Hashable, Tensor] = {}
        self._sorted: dict[Node, tuple[Tensor, Node, Tensor]] = {}
        """By the node of `x[order]`: x, the node that it had, and the order."""
        self._buffers: dict[Node, Tensor] = {}
        self._unchanged: list[tuple[Tensor, Node, Loop]] = []
        """The tensors on both sides of a copy that the model takes for a view. A write would miss the other side."""

    def note_lookup(self, result: Tensor, table: Tensor, order: Tensor) -> None:
        """Remember `table[order]` if the order comes from a sort, and so has each position once."""
        node_of, expression = self._recorder.node_of, self._shapes.expression
        node = node_of(order)
        if order.ndim != 1 or not is_getitem(node) or node.args[1] != 1 or op_name(operands(node)[0]) != "sort":
            return
        is_repeatable = order.device.type == "cpu" or arguments(operands(node)[0]).get("stable")
        if is_repeatable and expression(order.shape[0]) == expression(table.shape[0]):
            self._sorted[node_of(result)] = table, node_of(table), order

    def chunk(self, loop: Loop, index: int, tensor: Tensor, dim: int, step: Hashable, covered: Any = None) -> Tensor:
        """A chunk along `dim`. `step` tells the ways to cut apart. With `covered` the loop ends after so many entries.

        A sum over sorted entries is one over the same entries where they were, and there they are still in their rows.
        """
        if not has_rows(self._shapes.expression(tensor.shape[dim])):
            raise loop.error("the loop does not go through the rows")
        source, order = self._unsorted(tensor) if dim == 0 else (tensor, None)
        selection: Hashable = None if order is None else self._recorder.node_of(order)
        if covered is not None:
            if dim != 0:
                raise loop.error("the loop covers only a part of a later axis")
            selection = selection, loop
            source = source[self._mask(selection, source, order, covered)]
        chunking = self._chunking(loop, source.shape[dim], step, selection)
        chunking.length = self._shapes.expression(source.shape[dim])  # as tensors have it written
        chunk = torch.ops.aten.slice.Tensor(source, dim, *map(self._shapes.size, chunking.bounds(index)))
        if source is not tensor:
            self._expect_unchanged(loop, tensor, chunk)
        return chunk

    def row(self, loop: Loop, index: int, tensor: Tensor) -> Tensor:
        """A row of [b, s, ...] is a chunk of [b*s, ...]."""
        if tensor.ndim < 2 or isinstance(loop.rounds, Tensor) or tensor.shape[0] != loop.rounds:
            raise loop.error("the loop does not go through rows of tokens")
        flat, step = tensor.flatten(0, 1), ("rows", self._shapes.expression(tensor.shape[1]))
        chunk = self.chunk(loop, index, flat, 0, step)
        self.row_shapes[self._chunking(loop, flat.shape[0], step, None)] = tensor.shape[0], tensor.shape[1]
        if not tensor.is_contiguous():
            self._expect_unchanged(loop, tensor, chunk)
        return chunk

    def measured(self, loop: Loop, length: sympy.Expr, step: sympy.Expr) -> Chunking:
        """The chunking of an axis that the model names only by its length."""
        size = self._shapes.size(length)
        if isinstance(loop.rounds, Tensor) or not loop.rounds * self._shapes.size(step) >= size:
            raise loop.error("the loop covers only a part of the axis")
        return self._chunking(loop, size, step, None)

    def buffer(self, tensor: Tensor, length: sympy.Expr) -> Tensor:
        """In place of an empty tensor that each round uses the start of, one that is long enough for any chunk."""
        node = self._recorder.node_of(tensor)
        if op_name(node) != "empty" or has_rows(self._shapes.expression(tensor.shape[0])):
            return tensor
        if node not in self._buffers:
            shape = self._shapes.size(length), *tensor.shape[1:]
            self._buffers[node] = torch.empty(shape, dtype=tensor.dtype, device=tensor.device)
        return self._buffers[node]

    def check_copies(self) -> None:
        for tensor, node, loop in self._unchanged:
            if self._recorder.node_of(tensor) is not node:
                raise loop.error("a chunk or its tensor is written to")
        if any(node.users for node in self._buffers):
            raise LoopError("a buffer is used outside its loop", self.lines())

    def lines(self) -> set[Line]:
        return {line for chunking in self.chunkings.values() for line in chunking.lines}

    def _chunking(self, loop: Loop, length: Any, step: Hashable, selection: Hashable) -> Chunking:
        written = self._shapes.expression(length)
        key = sympy.expand(written), step, loop.count, selection
        if loop.count == 1 and selection is not None:  # no pass would see whether its result is only summed
            raise loop.error("the only chunk is rearranged")
        if key not in self.chunkings:
            most = tracing.example_value(length) // loop.count
            if most < 2:  # PyTorch takes a size of 1 for a constant
                raise loop.error(
                    "the chunks are too small", LoopMode.COUNTED if loop.stands_for_any else LoopMode.PLAIN
                )
            symbol = size_symbol(f"chunk{len(self.chunkings)}")
            self._shapes.temporary(symbol, int(sympy.prevprime(most + 1)))  # a prime is seldom another size too
            self.chunkings[key] = Chunking(symbol, written, loop.count, is_in_order=selection is None)
        chunking = self.chunkings[key]
        chunking.lines.add(loop.line)
        loop.chunkings.add(chunking)
        return chunking

    def _unsorted(self, tensor: Tensor) -> tuple[Tensor, Tensor | None]:
        table, node, order = self._sorted.get(self._recorder.node_of(tensor), (tensor, None, None))
        is_usable = self._recorder.node_of(table) is node and table.requires_grad == tensor.requires_grad
        return (table, order) if is_usable and not tracing.gradient_hooks(tensor) else (tensor, None)

    def _mask(self, key: Hashable, tensor: Tensor, order: Tensor | None, covered: Any) -> Tensor:
        """Which entries come among the first `covered`."""
        if key not in self._masks:
            mask = torch.arange(tensor.shape[0], device=tensor.device) < covered
            self._masks[key] = mask if order is None else torch.zeros_like(mask).scatter(0, order, mask)
        return self._masks[key]

    def _expect_unchanged(self, loop: Loop, *tensors: Tensor) -> None:
        self._unchanged += [(tensor, self._recorder.node_of(tensor), loop) for tensor in tensors]
