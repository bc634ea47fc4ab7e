"""Write the token graph: the same model, on the batch's live tokens laid end to end."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import sympy
import torch
from torch.fx import Node
from torch.fx.node import map_aggregate, map_arg

from pipecompile.ir.ctx import Op
from pipecompile.ir.graph import (
    Info,
    Joint,
    TensorType,
    ValueType,
    body,
    context,
    ctx_op,
    info,
    new_graph,
    operands,
    tensor_type,
)
from pipecompile.ir.operators import cast_source, is_getitem, is_random, remove_dead_nodes, storage_of
from pipecompile.ir.sizes import ROWS, Sizes
from pipecompile.ir.tokens import COUNTED, IS_COUNTED, TOKEN_POSITIONS, TOKEN_ROWS, ranges_input, span_symbol
from pipecompile.ops.token_attention import TOKEN_ATTENTION, TOKEN_ATTENTION_BACKWARD
from pipecompile.passes.analysis.placements import PARTIAL, REPLICATE, Shard
from pipecompile.passes.tokens import attention
from pipecompile.passes.tokens.extents import (
    arguments_on_tokens,
    extent_of,
    on_padded,
    on_tokens,
    type_on_padded,
    type_on_tokens,
    width_of,
)
from pipecompile.passes.tokens.moves import TokenMoves
from pipecompile.passes.tokens.token_axis import NotTokenwiseError, TokenAxis, described, missing_at, shift_of

WIDEST_OUTPUT = 64
"""Elements for each token. Each micro-batch returns its part of an output in a tensor of the whole batch's size."""
_CPU = torch.device("cpu")


def flatten_tokens(joint: Joint, axis: TokenAxis, masks: Mapping[Node, int], sizes: Sizes) -> Joint:
    """Make the tokens the graph's rows. `masks` numbers each attention's mask, and `sizes` are the new graph's.

    h = attention(embed(ids), mask); loss = sum(nll(head(h), labels))            ids is [b, s], and h [b, s, 8]
    becomes   h = token_attention(embed(ids[places]), ranges)                    ids is [rows, s], and h [1, b, 8]
              loss = sum(nll(head(h[:, counted]), labels[places[counted]]))

    Unlike other passes it leaves the given graph as it is, for that still serves the batches that have nothing to save.
    """
    writer = _Writer(joint, axis, masks, sizes)
    for node in body(joint.graph):
        writer.write(node)
    remove_dead_nodes(writer.graph)
    inputs = (TOKEN_ROWS, TOKEN_POSITIONS, IS_COUNTED, *map(ranges_input, masks.values()))
    calls = {
        name: map_aggregate(shapes, partial(on_tokens, missing=0, tokens=ROWS)) for name, shapes in joint.calls.items()
    }
    return replace(joint, graph=writer.graph, sizes=sizes, split_inputs=dict.fromkeys(inputs, 0), calls=calls)


class _Writer:
    def __init__(self, joint: Joint, axis: TokenAxis, masks: Mapping[Node, int], sizes: Sizes) -> None:
        self.graph, self._axis, self._masks = new_graph(), axis, masks
        device = tensor_type(next(node for node in axis.offsets if isinstance(info(node).type, TensorType))).device
        self._moves = TokenMoves(self.graph, device, {symbol: max(size, 2) for symbol, size in sizes.items()})
        self._padded = {context(joint.graph): context(self.graph)}
        """The nodes that have a value on the padded batch, or one that has nothing to do with tokens."""
        self._own: dict[Node, Node] = {}
        """The tokenwise nodes."""
        self._moved: dict[tuple[Node, sympy.Symbol, int], Node] = {}
        self._draws: dict[int | None, sympy.Symbol] = {}
        self._saved: dict[Node, list[Node]] = {}
        """For each attention, what its derivative reads."""

    def write(self, node: Node) -> None:
        if node not in self._axis.offsets:
            args, kwargs = map_arg(map_aggregate((node.args, node.kwargs), on_padded), partial(self._on_padded, node))
            self._padded[node] = self._copy(node, args, kwargs, type_on_padded(info(node).type))
            return
        tokens = self._tokens_at(node)
        if is_random(node) and self._draws.setdefault(info(node).draw, tokens) != tokens:
            raise NotTokenwiseError(f"{described(node)} would draw other numbers when it is run again")
        if attention.is_attention(node) or attention.is_attention_backward(node):
            self._write_attention(node)
        elif shift_of(node) is not None:
            self._own[node] = self._on_tokens(node, tokens, self._axis.offsets[node], operands(node)[0])
        elif not (is_getitem(node) and operands(node)[0] in self._saved):
            self._own[node] = self._computed(node, tokens, self._axis.offsets[node])

    def _tokens_at(self, node: Node) -> sympy.Symbol:
        return ROWS if node in self._axis.body else COUNTED

    def _copy(self, node: Node, args: Any, kwargs: Any, type: ValueType) -> Node:
        copy = self.graph.create_node(node.op, node.target, args, kwargs, name=node.name)
        copy.meta["info"] = replace(info(node), type=type)
        return copy

    def _computed(self, node: Node, tokens: sympy.Symbol, offset: int) -> Node:
        arguments = arguments_on_tokens(node, missing_at(node), tokens)
        args, kwargs = map_arg(arguments, partial(self._on_tokens, node, tokens, offset))
        return self._copy(node, args, kwargs, _info_on_tokens(node, tokens).type)

    def _on_tokens(self, reader: Node, tokens: sympy.Symbol, offset: int, value: Node) -> Node:
        """An operand of a node that runs on tokens."""
        if value in self._own:
            if self._tokens_at(value) == tokens or self._axis.placement(value) in (PARTIAL, REPLICATE):
                return self._own[value]
            key = value, tokens, info(reader).position
            if key not in self._moved:
                self._moved[key] = self._resized(reader, value, tokens)
        elif value in self._axis.flexible or (value.op != "placeholder" and extent_of(value)):
            key = value, tokens, offset
            if key not in self._moved:
                make = self._computed if value in self._axis.flexible else self._gathered
                self._moved[key] = make(value, tokens, offset)
        else:
            return self._padded[value]
        return self._moved[key]

    def _resized(self, reader: Node, value: Node, tokens: sympy.Symbol) -> Node:
        """From the body to the head, or for a gradient the other way."""
        extent, own = extent_of(value), self._own[value]
        if extent is None or self._axis.placement(value) != Shard(extent.dim):
            raise NotTokenwiseError(f"{described(value)} has the tokens in another order")
        if tensor_type(own).shape[extent.dim] != self._tokens_at(value):
            raise NotTokenwiseError(f"{described(value)} merges the tokens with another axis")
        return (self._moves.narrow if tokens == COUNTED else self._moves.widen)(info(reader), own, extent.dim)

    def _gathered(self, value: Node, tokens: sympy.Symbol, offset: int) -> Node:
        """Each micro-batch computes the padded value anew, so that must not be a layer."""
        axis, extent = self._axis, extent_of(value)
        is_table = ctx_op(storage_of(cast_source(value) or value)) is Op.WEIGHT
        if (
            extent is None
            or not axis.is_in_order(value)
            or not (value in axis.free or value in axis.gradients or is_table)
        ):
            raise NotTokenwiseError(f"{described(value)} reads several positions")
        return self._moves.gather(_info_on_tokens(value, tokens), self._padded[value], extent, offset, tokens)

    def _on_padded(self, reader: Node, value: Node) -> Node:
        """An operand of a node that runs on the padded batch."""
        axis = self._axis
        if value in self._own and axis.placement(value) in (PARTIAL, REPLICATE):
            return self._own[value]
        if value in self._own and ctx_op(reader) and extent_of(value) and width_of(value) > WIDEST_OUTPUT:
            raise NotTokenwiseError(f"the result of {described(value)} is asked for at every position")
        if value not in self._padded:
            extent = extent_of(value)
            if extent is None or not axis.is_in_order(value) or axis.row_placement(value) == REPLICATE:
                raise NotTokenwiseError(f"{described(reader)} reads several positions")
            like = replace(info(value), type=type_on_padded(info(value).type))
            offset, tokens = axis.offsets[value], self._tokens_at(value)
            self._padded[value] = self._moves.put_back(like, self._own[value], extent, offset, tokens)
        return self._padded[value]

    def _write_attention(self, node: Node) -> None:
        is_backward, call, like = attention.is_attention_backward(node), attention.attention_of(node), info(node)
        forward = attention.forward_of(node) if is_backward else node
        query, key, value = (self._on_tokens(node, ROWS, 0, each) for each in (call.query, call.key, call.value))
        mask, sample = self._masks[forward], tensor_type(query)
        ranges = replace(sample.dense([ROWS, sympy.Integer(3)], torch.long), device=_CPU)
        keys, settings = self._moves.input(ranges_input(mask), ranges), (span_symbol(mask), call.dropout_p, call.scale)
        if is_backward:
            gradient = self._on_tokens(node, ROWS, 0, operands(node)[0])
            args = (gradient, query, key, value, *self._saved[forward], keys, None, None, *settings)
            types = tuple(_heads_inside(tensor_type(each)) for each in (query, key, value))
        else:
            args = (query, key, value, keys, None, *settings)
            out = _heads_inside(sample.dense([*sample.shape[:3], tensor_type(value).shape[3]]))
            logsumexp = sample.dense(sample.shape[:3], torch.promote_types(sample.dtype, torch.float32))
            types = (out, logsumexp, ranges.dense([sympy.Integer(2)]))
        made = self.graph.call_function(TOKEN_ATTENTION_BACKWARD if is_backward else TOKEN_ATTENTION, args)
        made.meta["info"] = replace(like, type=types)
        parts = self._saved[node] = [self._moves.add(like, operator.getitem, (made, i), types[i]) for i in range(3)]
        for part in node.users:
            if isinstance(index := part.args[1], int) and index < (3 if is_backward else 1):
                self._own[part] = parts[index]


def _info_on_tokens(node: Node, tokens: sympy.Symbol) -> Info:
    return replace(info(node), type=type_on_tokens(info(node).type, missing_at(node), tokens))


def _heads_inside(type: TensorType) -> TensorType:
    """[1, heads, b, features], laid out with each token's heads together."""
    _, heads, tokens, features = type.shape
    return replace(type, strides=(tokens * heads * features, features, heads * features, sympy.S.One))
