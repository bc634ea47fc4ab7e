"""Find the nodes that treat each token by itself, and so can run on any tokens that are laid end to end.

A node does if it keeps both the rows and the positions apart. `batch_axis.py` proves the first. It also proves the
second, on a copy of the graph in which there is one row, and the positions pose as the rows. There are three outcomes:

    tokenwise    runs on the tokens                       layers, and the sums over tokens that follow them
    flexible     runs on the tokens or the padded batch   a rotary table, and others that need no weight
    neither      runs on the padded batch                 the shift of the labels; the pooling of a row
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch.fx import Node
from torch.fx.node import map_arg

from pipecompile.ir.graph import Joint, ancestors, body, context, ctx_op, info, is_seed, new_graph, operands
from pipecompile.ir.graph import tensor_type as type_of
from pipecompile.ir.operators import arguments, is_getitem, is_random, op_name, weight_free
from pipecompile.ir.sizes import ROWS
from pipecompile.ir.tokens import LENGTH
from pipecompile.passes.analysis.axis_rules import ADDITIVE
from pipecompile.passes.analysis.batch_axis import BatchPlacement, BatchPlacements, CrossSampleError, OnlyIn
from pipecompile.passes.analysis.coupling import WholeBatchCoupling
from pipecompile.passes.analysis.follow_axis import added_terms, rule_for
from pipecompile.passes.analysis.index_rules import GroupSizes
from pipecompile.passes.analysis.placements import PARTIAL, REPLICATE, Shard
from pipecompile.passes.canonicalize.count_labels import MEAN
from pipecompile.passes.tokens import attention
from pipecompile.passes.tokens.extents import (
    arguments_on_tokens,
    extent_of,
    has_size,
    type_on_padded,
    type_on_tokens,
)


class NotTokenwiseError(Exception):
    """The graph has to run on the padded batch. The message names the line that is the cause."""


def described(node: Node) -> str:
    if ctx_op(node) and operands(node):
        return f"the result of {described(operands(node)[0])}, which is asked for,"
    maker = operands(node)[0] if is_getitem(node) else node
    return f"{op_name(maker).strip('_')} at {info(node).origin}"


def shift_of(node: Node) -> int | None:
    """For `x[:, 1:]`, `x[:, :-1]` and their derivatives: the index in the operand less that in the result."""
    if op_name(node) not in ("slice", "slice_backward") or not operands(node):
        return None
    given, before, after = arguments(node), extent_of(operands(node)[0]), extent_of(node)
    if before is None or after is None or given["dim"] % len(type_of(node).shape) != after.dim:
        return None
    start = given["start"] or 0
    sizes = type_of(operands(node)[0]).shape[before.dim], type_of(node).shape[after.dim]
    if given["step"] != 1 or type(start) is not int or start < 0 or sizes != (before.length, after.length):
        return None
    return start if op_name(node) == "slice" else -start


def missing_at(node: Node) -> int:
    """The positions that a node's values lack. One that sums over the tokens has only its operands to tell."""
    return next((extent.missing for each in (node, *operands(node)) if (extent := extent_of(each))), 0)


class TokenAxis(BatchPlacements):
    """Raises NotTokenwiseError if the tokens cannot be followed through the model's layers."""

    def __init__(self, joint: Joint) -> None:
        self.has_rows = bool(joint.split_inputs)
        self.offsets: dict[Node, int] = {}
        """The tokenwise nodes, each with the position in the row of its first entry."""
        self.flexible: set[Node] = set()
        self.gradients: set[Node] = set()
        self.free = weight_free(joint.graph)
        self._after_mixing: dict[Node, Node] = {}
        """The forward values that depend on several tokens, each with the node that mixed them."""
        self._padded_positions: set[int] = set()
        """Those of the operators that need a weight and the padded batch. Their derivatives may mix tokens."""
        try:
            self._by_rows = WholeBatchCoupling(joint, couples_modules=False) if self.has_rows else None
        except CrossSampleError as error:
            raise NotTokenwiseError(str(error)) from None
        self._across_rows = {*self._by_rows.coupled, *self._by_rows.hoisted} if self._by_rows else set()
        self._copies = _with_positions_as_rows(joint)
        self._originals = {copy: node for node, copy in self._copies.items()}
        super().__init__(replace(joint, graph=next(iter(self._originals)).graph))
        self.attentions = [node for node in self.offsets if attention.is_attention(node)]
        self.body = self._find_body()
        """The tokenwise nodes that need every live token. The others are the head, and need only those that count."""

    def placement(self, node: Node) -> BatchPlacement:
        """Along the positions."""
        return self.of[self._copies[node]]

    def row_placement(self, node: Node) -> BatchPlacement:
        return Shard(0) if self._by_rows is None else self._by_rows.of[node]

    def is_in_order(self, node: Node) -> bool:
        """Whether a value has each token's entries together, row after row, as gathering and putting back assume."""
        extent = extent_of(node)
        if extent is None or self.placement(node) != Shard(extent.dim):
            return False
        if extent.row_dim == extent.dim:
            return self.row_placement(node) == Shard(extent.dim)
        return extent.row_dim is None or type_of(node).shape[extent.row_dim] == ROWS

    def sums_tokens(self, node: Node) -> bool:
        """Whether a tokenwise node's result, or one of its results, is a sum over the tokens."""
        return any(self.placement(each) == PARTIAL for each in (node, *filter(is_getitem, node.users)))

    def _place(self, copy: Node) -> BatchPlacement:
        node = self._originals[copy]
        if is_seed(node) or not self.gradients.isdisjoint(operands(node)):
            self.gradients.add(node)
        mixer = next((self._after_mixing[each] for each in operands(node) if each in self._after_mixing), None)
        placement = self._place_on_tokens(node, copy) if mixer is None or node in self.gradients else None
        if placement is None:
            return self._place_on_padded(node, copy, mixer)
        if placement == PARTIAL and node not in self.gradients and node in self.offsets:
            self._after_mixing[node] = node
        return placement

    def _place_on_padded(self, node: Node, copy: Node, mixer: Node | None) -> BatchPlacement:
        """The result is how tokenwise nodes see the value, once their tokens have been gathered from it."""
        reads_tokens = any(map(self._holds_tokens, operands(node)))
        if attention.is_attention(node) or attention.is_attention_backward(node):
            raise NotTokenwiseError(
                f"{described(mixer)} reads several positions"
                if mixer
                else f"{described(node)} is not plain attention among one row's tokens"
            )
        if node not in self.gradients and node not in self.free and not ctx_op(node):
            if mixer or reads_tokens:
                self._after_mixing[node] = mixer or node
            if any(has_size(each, LENGTH) for each in (node, *operands(node))):
                self._padded_positions.add(info(node).position)
        self.hoisted.append(copy)
        if extent := extent_of(node):
            return Shard(extent.dim)
        return OnlyIn.PREPARE if has_size(node, ROWS, LENGTH) else REPLICATE

    def _holds_tokens(self, node: Node) -> bool:
        return node in self.offsets and self.placement(node) not in (PARTIAL, REPLICATE)

    def _place_on_tokens(self, node: Node, copy: Node) -> BatchPlacement | None:
        if is_getitem(node):
            return self._place_part(node, copy)
        if attention.is_attention(node) or attention.is_attention_backward(node):
            return self._place_attention(node)
        tokenwise = [each for each in operands(node) if self._holds_tokens(each)]
        is_involved = tokenwise or any(map(extent_of, (node, *operands(node))))
        if ctx_op(node) or not is_involved or not self._keeps_rows_apart(node):
            return None
        offsets = {self.offsets[each] for each in tokenwise}
        if (shift := shift_of(node)) is not None:
            if not tokenwise:
                return None
            self.offsets[node] = offsets.pop() + shift
            return self.of[operands(copy)[0]]
        if len(offsets) > 1 or not self._has_one_length(node) or self._numbers_positions(node):
            return None

        given = {each: REPLICATE if self.of[each] == PARTIAL else self.of[each] for each in operands(copy)}
        placement = self._place_operator(copy, given)
        if placement is None or isinstance(placement, OnlyIn) or not info(node).type:
            return None
        if tokenwise or node not in self.free or (placement == PARTIAL and node in self.gradients):
            if placement == PARTIAL and not self._sums_all_rows(node):
                return None
            self.offsets[node] = offsets.pop() if offsets else 0
        elif isinstance(placement, Shard) and self.row_placement(node) != PARTIAL:
            self.flexible.add(node)
        else:
            return None
        return placement

    def _place_part(self, node: Node, copy: Node) -> BatchPlacement | None:
        (whole,) = operands(node)
        if whole in self.offsets:
            self.offsets[node] = self.offsets[whole]
        elif whole in self.flexible:
            self.flexible.add(node)
        else:
            return None
        if attention.is_attention(whole) or attention.is_attention_backward(whole):
            return Shard(attention.TOKENS) if node.args[1] == 0 or node in self.gradients else REPLICATE
        placement = self._place_operator(copy, {operands(copy)[0]: self.placement(whole)})
        if placement is None or (placement == PARTIAL and not self._sums_all_rows(node)):
            raise NotTokenwiseError(f"{described(node)} reads several positions")
        return placement

    def _place_attention(self, node: Node) -> Shard | None:
        call = attention.attention_of(node)
        if not attention.is_replaceable(node, self.has_rows) or node in self._across_rows:
            return None
        if call.mask is not None and call.mask not in self.free:
            return None
        read = [call.query, call.key, call.value, *([operands(node)[0]] if node in self.gradients else [])]
        if any(self.offsets.get(each, 0) or self.placement(each) != Shard(attention.TOKENS) for each in read):
            return None
        self.offsets[node] = 0
        return Shard(attention.TOKENS)

    def _keeps_rows_apart(self, node: Node) -> bool:
        """A value for each row, or random numbers that all rows share, have no place among the tokens."""
        if any(has_size(each, ROWS, LENGTH) and not extent_of(each) for each in (node, *operands(node))):
            return False
        placement = self.row_placement(node)
        if node in self._across_rows or isinstance(placement, OnlyIn):
            return False
        if placement == PARTIAL:
            return self._adds_up_over_rows(node)
        return isinstance(placement, (Shard, GroupSizes)) or not is_random(node)

    def _adds_up_over_rows(self, node: Node) -> bool:
        """Whether each token can hold its own term of a sum over the rows, such as a position table's gradient.

        Whatever is not such a term already would be counted once for each row.
        """

        def is_term(value: Any) -> bool:
            if not isinstance(value, Node) or not extent_of(value):
                return False
            return value in self.offsets if self.row_placement(value) == PARTIAL else has_size(value, ROWS)

        sums = [each for each in operands(node) if self.row_placement(each) == PARTIAL]
        if not all(map(is_term, sums)) or not any(map(is_term, operands(node))):
            return False
        if op_name(node) in ADDITIVE:
            return all(map(is_term, added_terms(node)))
        return bool(sums) or not _is_mean(node)

    def _sums_all_rows(self, node: Node) -> bool:
        """A sum over what all rows share would be taken once for each."""
        return not _is_mean(node) and (not self.has_rows or self.row_placement(node) == PARTIAL)

    def _has_one_length(self, node: Node) -> bool:
        return len({extent.missing for each in (node, *operands(node)) if (extent := extent_of(each))}) <= 1

    def _numbers_positions(self, node: Node) -> bool:
        """`arange(s)` gives each token a value. Only a longer one, as `arange(b*s)`, can serve as local indices."""
        return op_name(node) == "arange" and type_of(node).shape[0] == LENGTH - missing_at(node)

    def _is_trusted(self, copy: Node) -> bool:
        """Once an operator has mixed positions, a derivative is trusted only for want of a rule."""
        if self._padded_positions and (rule_for(copy) or info(copy).position in self._padded_positions):
            return False
        return super()._is_trusted(copy)

    def _find_body(self) -> set[Node]:
        """Attention, the gradients that follow it, and the forward values that any of these read."""
        found: set[Node] = set()
        for node in self.offsets:
            follows = node in self.gradients and any(
                each in found and each in self.gradients for each in operands(node)
            )
            if follows or attention.is_attention(node) or attention.is_attention_backward(node):
                found.add(node)
        found.update(ancestors(found, skip=lambda each: each not in self.offsets or each in self.gradients))
        return found | {part for node in found for part in node.users if is_getitem(part)}


def _is_mean(node: Node) -> bool:
    """On tokens it would divide by too few. `nll_loss_backward` is given its divisor."""
    return op_name(node) == "mean" or (arguments(node).get("reduction") == MEAN and "nll" not in op_name(node))


def _with_positions_as_rows(joint: Joint) -> Mapping[Node, Node]:
    """A copy of each node, in a graph of one row in which `b` counts the positions."""
    graph = new_graph()
    copies = {context(joint.graph): context(graph)}
    for node in body(joint.graph):
        missing = missing_at(node)
        args, kwargs = map_arg(arguments_on_tokens(node, missing, ROWS), copies.__getitem__)
        copy = copies[node] = graph.create_node(node.op, node.target, args, kwargs, name=node.name)
        old = info(node).type
        new = type_on_tokens(old, missing, ROWS) if extent_of(node) else type_on_padded(old)
        copy.meta["info"] = replace(info(node), type=new)
    return copies
