"""Follow the chunks of a loop through a graph, and replace what they add up to by the value for the whole axis.

    Piece   one chunk of a whole value           x[:c], and what position-wise operators make of it
    Terms   some chunks' shares of whole values  a sum over a chunk, a weight's gradient, a running sum

Pieces of one value that are joined in order are that value, and so are all of its shares when they are added.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import sympy
import torch
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate

from pipecompile.ir.chunks import Chunking
from pipecompile.ir.ctx import Op
from pipecompile.ir.graph import (
    Phase,
    TensorType,
    body,
    ctx_key,
    ctx_op,
    info,
    insert,
    operands,
    result_types,
    tensor_type,
)
from pipecompile.ir.operators import arguments, fill_value, is_getitem, is_random, op_name
from pipecompile.passes.analysis.axis_rules import ADDITIVE
from pipecompile.passes.analysis.batch_axis import SHAPE_ARGUMENTS
from pipecompile.passes.analysis.follow_axis import keeps_partial, result_placement
from pipecompile.passes.analysis.placements import PARTIAL, Partial, Shard, SymbolicAxis, quotient
from pipecompile.passes.canonicalize.count_labels import MEAN
from pipecompile.passes.loops.chunk_wholes import Wholes
from pipecompile.passes.loops.forward_writes import span_of

aten = torch.ops.aten
Index = int | None
"""Which chunk. None for a value that is the same in all but the last, such as a gradient that was only expanded."""


@dataclass(frozen=True)
class Piece:
    whole: Node
    chunk: Index
    layout: Shard


@dataclass(frozen=True)
class Terms:
    shares: tuple[tuple[Node, Index], ...]
    start: Any = None
    """What the sum began with, unless that was zero."""


Part = Piece | Terms


class ChunkParts:
    """Edits the graph. What then remains in `of` is dead, unless the loop cannot be rolled."""

    def __init__(self, graph: Graph, chunking: Chunking) -> None:
        self.of: dict[Node, Part | None] = {}
        """None for a node that needs a single chunk."""
        self.wholes = Wholes(chunking)
        self._chunking, self._last = chunking, chunking.count - 1
        self._axis = SymbolicAxis(lambda size: frozenset(size.free_symbols & {chunking.size}))
        self._accumulated: dict[str, list[Node]] = defaultdict(list)
        for node in body(graph):
            given = {operand: self.of[operand] for operand in operands(node) if operand in self.of}
            if not given and not self._has_size([node.args, node.kwargs, [each.shape for each in result_types(node)]]):
                self.wholes.note(node)
            elif ctx_op(node) is Op.ACCUMULATE:
                self._accumulate(node)
            elif isinstance(part := self._follow(node, given), Node):
                node.replace_all_uses_with(_laid_out_like(node, part))
            else:
                self.of[node] = part

    def _follow(self, node: Node, given: Mapping[Node, Part | None]) -> Part | Node | None:
        if node.op != "call_function" or is_random(node) or not result_types(node):
            return None
        if (part := self._cut_or_joined(node, given)) is not None:
            return part
        pieces = {operand: part for operand, part in given.items() if isinstance(part, Piece)}
        terms = {operand: part for operand, part in given.items() if isinstance(part, Terms)}
        if len(pieces) + len(terms) < len(given):
            return None
        if terms and not pieces:
            return self._linear(node, terms)
        is_unread = op_name(node).startswith("nll_loss") and arguments(node)["reduction"] != MEAN
        if terms and not (is_unread and list(terms) == [arguments(node).get("total_weight")]):
            return None
        return self._position_wise(node, pieces, {operand: self._total(node, part) for operand, part in terms.items()})

    def _cut_or_joined(self, node: Node, given: Mapping[Node, Part | None]) -> Part | Node | None:
        name, named = op_name(node), arguments(node)
        if name == "slice" and not given and (found := self._chunk_named(node, operands(node)[0])):
            return Piece(self.wholes.first(operands(node)[0]), found[1], Shard(found[0]))
        if name == "slice_backward" and (found := self._chunk_named(node, node)):  # zeros around one chunk
            whole = self._whole_of(named["grad_output"], *found)
            return whole and Terms(((whole, found[1]),))
        if name == "cat" and len(named["tensors"]) == self._chunking.count:
            dim = named["dim"] % len(tensor_type(node).shape)
            return self._joined([self._whole_of(part, dim, index) for index, part in enumerate(named["tensors"])])
        if name == "slice_scatter":
            return self._written(node)
        if name == "sum" and op_name(operands(node)[0]) == "stack":
            return self._summed_stack(node, operands(node)[0])
        return None

    def _chunk_named(self, node: Node, whole: Node) -> tuple[int, int] | None:
        """The dimension and the chunk that a slice's bounds name."""
        span = span_of(node)
        factor = span and quotient(tensor_type(whole).shape[span.dim], self._chunking.length)
        for index in range(self._chunking.count) if span and factor else ():
            if span and span[1:] == tuple(sympy.expand(factor * bound) for bound in self._chunking.bounds(index)):
                return span.dim, index
        return None

    def _whole_of(self, node: Node, dim: int, index: int) -> Node | None:
        """The value of which a node is this chunk."""
        part = self.of.get(node)
        if not isinstance(part, Piece) or part.layout != Shard(dim):
            return None
        return part.whole if part.chunk == index or (part.chunk is None and index != self._last) else None

    def _joined(self, wholes: Sequence[Node | None]) -> Node | None:
        return wholes[0] if self._chunking.is_in_order and len(set(wholes)) == 1 else None

    def _written(self, node: Node) -> Node | None:
        """A tensor into which every chunk has been written."""
        written: dict[int, Node | None] = {}
        while len(written) < self._chunking.count:
            found = self._chunk_named(node, node) if op_name(node) == "slice_scatter" else None
            if found is None or found[1] in written:
                return None
            written[found[1]] = self._whole_of(arguments(node)["src"], *found)
            node = operands(node)[0]
        return self._joined(list(written.values()))

    def _position_wise(self, node: Node, pieces: Mapping[Node, Piece], totals: Mapping[Node, Node]) -> Part | None:
        """The last chunk's sizes fit no rule. It needs none: it is joined only to chunks with the same whole."""
        chunks = {piece.chunk for piece in pieces.values()} - {None}
        if len(chunks) > 1:
            return None
        results = result_types(node)
        dims = [dim for result in results for dim in self._axis.dims(result)]
        numbers = [value for name, value in arguments(node).items() if not dims or name not in SHAPE_ARGUMENTS]
        if self._has_size(numbers) and op_name(node) != "arange":
            return None
        is_last = self._last in chunks or any(self.wholes.is_last(result.shape) for result in results)
        if is_last:
            placement: Shard | Partial | None = Shard(dims[0]) if dims else PARTIAL
        else:
            placement = self._placement(node, {operand: piece.layout for operand, piece in pieces.items()}, dims)
        if placement != PARTIAL and not isinstance(placement, Shard):
            return None
        whole = self.wholes.of(node, {**totals, **{operand: piece.whole for operand, piece in pieces.items()}}, is_last)
        chunk = self._last if is_last else next(iter(chunks), None)
        return Piece(whole, chunk, placement) if isinstance(placement, Shard) else Terms(((whole, chunk),))

    def _placement(self, node: Node, sharded: Mapping[Node, Shard], dims: list[int]) -> Shard | Partial | None:
        """As in `batch_axis.py`, PyTorch's derivatives are trusted, since their forward operators must pass too."""
        if is_getitem(node) and not dims:
            return PARTIAL if op_name(operands(node)[0]).endswith(("backward", "loss_forward")) else None
        placement = result_placement(node, sharded, self._axis)
        if placement is None and info(node).by_autograd and op_name(node) != "reshape":
            if not dims:
                return PARTIAL
            first = next(filter(self._axis.dims, result_types(node)))
            return None if self._axis.dim(first) is None else Shard(dims[0])
        return None if isinstance(placement, Shard) and placement.outer != 1 else placement

    def _linear(self, node: Node, terms: Mapping[Node, Terms]) -> Terms | Node | None:
        name, named = op_name(node), arguments(node)
        if self._has_size([node.args, node.kwargs]):
            return None
        if name in ("add", "sub", "rsub") and named["alpha"] == 1:
            kept, other = (named["other"], named["self"]) if name == "rsub" else (named["self"], named["other"])
            second = self._as_terms(other)
            return self._added(node, [self._as_terms(kept), second if name == "add" else self._negated(node, second)])
        chunks = {chunk for part in terms.values() for _, chunk in part.shares}
        if len(chunks) > 1 or any(part.start is not None for part in terms.values()):
            return None
        if name in ADDITIVE:
            added: list[Any] = []
            map_aggregate([named[argument] for argument in ADDITIVE[name]], added.append)
            if not all(each in terms or self._as_terms(each).start is None for each in added):
                return None
        is_linear = keeps_partial(node, terms)
        if not (info(node).by_autograd and len(terms) == 1 if is_linear is None else is_linear):
            return None
        whole = self.wholes.of(node, {operand: self._total(node, part) for operand, part in terms.items()}, False)
        return Terms(((whole, chunks.pop()),))

    def _as_terms(self, value: Any) -> Terms:
        part = self.of.get(value) if isinstance(value, Node) else None
        if isinstance(part, Terms):
            return part
        return Terms((), None if (fill_value(value) if isinstance(value, Node) else value) == 0 else value)

    def _negated(self, node: Node, terms: Terms) -> Terms | None:
        shares = [(self.wholes.call(node, aten.neg.default, (x,), tensor_type(x)), chunk) for x, chunk in terms.shares]
        return Terms(tuple(shares)) if terms.start is None else None

    def _summed_stack(self, node: Node, stack: Node) -> Terms | Node | None:
        parts = [self.of.get(part) for part in arguments(stack)["tensors"]]
        if arguments(stack)["dim"] != 0 or arguments(node).get("dim") not in (
            None,
            [0],
            [-len(tensor_type(stack).shape)],
        ):
            return None
        return self._added(node, [part if isinstance(part, Terms) else None for part in parts])

    def _added(self, node: Node, parts: Sequence[Terms | None]) -> Terms | Node | None:
        """A second start would be something that each round adds. And float16 may hold a chunk's sum, but not all's."""
        known, result = [part for part in parts if part is not None], tensor_type(node)
        starts = [part.start for part in known if part.start is not None]
        terms = Terms(tuple(share for part in known for share in part.shares), next(iter(starts), None))
        types = [tensor_type(whole) for whole, _ in terms.shares]
        may_overflow = info(node).phase is Phase.F and any(
            each.dtype == torch.float16 != result.dtype for each in types
        )
        if len(known) < len(parts) or len(starts) > 1 or may_overflow or any(t.shape != result.shape for t in types):
            return None
        return self._completed(node, terms, result) or terms

    def _completed(self, node: Node, terms: Terms, result: TensorType) -> Node | None:
        """The value of a sum that has each chunk's share of each of its wholes."""
        chunks: dict[Node, list[Index]] = defaultdict(list)
        for whole, chunk in terms.shares:
            chunks[whole].append(chunk)
        for found in chunks.values():
            named = [chunk for chunk in found if chunk is not None]
            if len(found) != self._chunking.count or self._last not in named or len(set(named)) < len(named):
                return None
        total = self._sum(node, list(chunks), result)
        return total if terms.start is None else insert(node, aten.add.Tensor, (total, terms.start), result)

    def _total(self, node: Node, terms: Terms) -> Node:
        """The whole of which one chunk's terms are the share."""
        wholes = [whole for whole, _ in terms.shares]
        if len(wholes) == 1:
            return wholes[0]
        types = list(map(tensor_type, wholes))
        return self._sum(node, wholes, types[0].dense(dtype=reduce(torch.promote_types, [t.dtype for t in types])))

    def _sum(self, node: Node, wholes: Sequence[Node], result: TensorType) -> Node:
        total = None
        for whole in wholes:
            if tensor_type(whole).dtype != result.dtype:
                whole = self.wholes.call(node, aten._to_copy.default, (whole,), result, dtype=result.dtype)
            total = whole if total is None else self.wholes.call(node, aten.add.Tensor, (total, whole), result)
        assert total is not None
        return total

    def _accumulate(self, node: Node) -> None:
        """Under a reentrant checkpoint each chunk adds to a weight's gradient by itself."""
        self.of[node] = None
        sinks = self._accumulated[ctx_key(node)]
        sinks.append(node)
        parts = [self.of.get(operands(sink)[0]) for sink in sinks]
        terms = [part for part in parts if isinstance(part, Terms) and part.start is None]
        shares = Terms(tuple(share for part in terms for share in part.shares))
        if len(terms) == len(parts) and (total := self._completed(node, shares, tensor_type(operands(node)[0]))):
            node.update_arg(2, total)
            del self.of[node]
            for sink in self._accumulated.pop(ctx_key(node))[:-1]:
                node.graph.erase_node(sink)

    def _has_size(self, values: Any) -> bool:
        found: list[Any] = []
        map_aggregate(values, found.append)
        return any(isinstance(value, sympy.Basic) and value.has(self._chunking.size) for value in found)


def _laid_out_like(node: Node, whole: Node) -> Node:
    """The nodes after a join were traced for its dtype and its strides."""
    wanted, given = tensor_type(node), tensor_type(whole)
    if given.dtype == wanted.dtype and (
        given.strides == wanted.strides or op_name(node) not in ("cat", "slice_scatter")
    ):
        return whole
    options = {"dtype": wanted.dtype, "memory_format": torch.contiguous_format}
    return insert(node, aten._to_copy.default, (whole,), wanted.dense(), **options)
