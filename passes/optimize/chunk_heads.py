"""Run an output head and its cross-entropy on a chunk of tokens at a time, so that the whole logits never exist."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import sympy
import torch
from torch.fx import Node

from pipecompile.ir.ctx import Op
from pipecompile.ir.graph import (
    Info,
    Joint,
    Phase,
    TensorType,
    ValueType,
    amend,
    ancestors,
    body,
    ctx_op,
    info,
    is_eager,
    last_node,
    operands,
    result_types,
    tensor_type,
)
from pipecompile.ir.interpreter import copied
from pipecompile.ir.operators import arguments, is_random, op_name, remove_dead_nodes, storage_of
from pipecompile.ir.sizes import Sizes, as_argument, concrete, for_whole_batch
from pipecompile.ops.head import HEAD_LOSS, HEAD_LOSS_BACKWARD, spelled
from pipecompile.passes.analysis.units import floating_nodes
from pipecompile.passes.canonicalize.count_labels import MEAN, NONE, spell_out_reduction
from pipecompile.passes.optimize.match_head import Head, labels_of, match_head

aten = torch.ops.aten

LEAST_LOGITS, LEAST_LOGITS_MADE_TWICE = 2**26, 2**28
"""In a step. Fewer take little memory, and are not worth the schedule's freedom to delay W, or a fourth product."""


def chunk_heads(joint: Joint, planned: Sizes | None = None) -> Joint:
    """A new graph in which each large head is one operator each way. Without such a head, the same graph.

    F: p = log_softmax(mm(h, w.T)); output(sum(nll_loss(p, y)))
    B: dz = log_softmax_backward(nll_loss_backward(d, y), p); dh = mm(dz, w); addmm_(grad(w), dz.T, h)
    becomes   B: losses, dh = head_loss_backward(grad(w), d, h, w, y); output(sum(losses))

    The losses are only reported there, so they can wait for the backward pass, and the logits are made once. If more
    depends on them, F keeps `losses = head_loss(h, w, y)`, and the backward pass makes the logits again.

    A head is large if it is so in the traced batch, or at the `planned` sizes: a small batch's trace serves large ones.
    """

    def logits(head: Head) -> int:
        count = for_whole_batch(tensor_type(head.loss.softmax).numel)
        return max(concrete(count, sizes) for sizes in (joint.sizes, {**joint.sizes, **(planned or {})}))

    if not any(head and logits(head) >= LEAST_LOGITS for head in map(match_head, body(joint.graph))):
        return joint
    joint = replace(joint, graph=copied(body(joint.graph)))
    for softmax in [node for node in reversed(body(joint.graph)) if op_name(node) == "_log_softmax"]:
        head = match_head(softmax)
        if head is None or logits(head) < LEAST_LOGITS or (head := _unreduced(head)) is None:
            continue
        chunker = _HeadChunker(joint, head)
        if head.loss.backward is None or chunker.waiting or logits(head) >= LEAST_LOGITS_MADE_TWICE:
            chunker.rewrite()
            remove_dead_nodes(joint.graph)
    return joint


def _unreduced(head: Head) -> Head | None:
    """With each token's loss spelled out. `count_labels` has done that, unless the labels have no rows."""
    if arguments(head.pick).get("reduction", NONE) == NONE:
        return head
    spell_out_reduction(head.pick)
    return match_head(head.loss.softmax)


class _HeadChunker:
    """All new nodes get one position, so no cut falls between them."""

    def __init__(self, joint: Joint, head: Head) -> None:
        self._joint, self._head, self._floating = joint, head, floating_nodes(joint)
        additions = [node for node in head.path if head.bias in operands(node)]
        counts = [given["total_weight"] for given in map(arguments, head.loss.pick_gradients) if _is_mean(given)]
        self._position = self._latest([head.product, *additions, *counts, labels_of(head.pick)])
        self.waiting = self._waiting_nodes()
        """The forward nodes that move to the backward pass, since they only report the losses. Empty if none can."""
        self._position = max(self._position, self._latest(self._read_by(self.waiting)))
        self._anchor, self._like = head.pick, info(head.product)

    def rewrite(self) -> None:
        head = self._head
        self._write_before(head.pick, Phase.F)
        shared = self._shared_operands()
        losses = tensor_type(head.loss.softmax).dense(tensor_type(shared[0]).shape[:1])
        reported = losses, None if head.statistics is None else tensor_type(head.statistics)
        if self.waiting:
            shared = tuple(self._through_forward(arg) if isinstance(arg, Node) else arg for arg in shared)
            for value in self._read_by(self.waiting):
                alias = self._through_forward(value)
                for node in self.waiting:
                    node.replace_input_with(value, alias)
        else:
            self._report(self._call(HEAD_LOSS, (*shared, head.statistics is not None), reported))
        if head.loss.backward is None:
            return

        self._write_before(head.loss.backward, Phase.B)
        backward = self._write_backward(shared, reported if self.waiting else (losses, None))
        if self.waiting:
            self._report(backward)
            for node in self.waiting:
                last_node(node.graph).append(node)
                amend(node, phase=Phase.B, position=self._position)

    def _waiting_nodes(self) -> list[Node]:
        head, nodes = self._head, body(self._joint.graph)
        if head.loss.backward is None or self._joint.awaits_gradients or self._joint.coupled is not None:
            return []
        found = set(head.results)
        waiting = []
        for node in nodes:
            if node not in found and not found.isdisjoint(operands(node)):
                found.add(node)
                waiting.append(node)
        for node in waiting:
            is_plain = ctx_op(node) in (None, Op.OUTPUT) and not is_eager(node) and not is_random(node)
            if info(node).phase is not Phase.F or not is_plain or _reads_weight(node):
                return []

        # The head moves behind the loss's other terms. It must pass no layer, and nothing that its gradient comes from.
        position = max(self._position, self._latest(self._read_by(waiting)))
        if any(self._position < info(node).position <= position for node in nodes if self._is_layer(node)):
            return []
        sources = [node for node in operands(head.loss.pick_gradients[0]) if info(node).phase.is_backward]
        return [] if any(info(node).position < position for node in sources if node not in self._floating) else waiting

    def _is_layer(self, node: Node) -> bool:
        return node not in self._floating and _reads_weight(node)

    def _read_by(self, waiting: Sequence[Node]) -> list[Node]:
        """The other activations that these nodes read."""
        known = {*waiting, *self._floating, *self._head.results}
        return list(dict.fromkeys(value for node in waiting for value in operands(node) if value not in known))

    def _latest(self, nodes: Sequence[Node]) -> int:
        return max((info(node).position for node in nodes if node not in self._floating), default=0)

    def _through_forward(self, value: Node) -> Node:
        """A value that only B reads still has to come from an earlier stage with F's other activations."""
        if value in self._floating or info(value).position == self._position:
            return value
        self._write_before(value.next, Phase.F)
        return self._call(aten.alias.default, (value,), tensor_type(value))

    def _shared_operands(self) -> tuple[Any, ...]:
        """What the model does to the logits' tokens is done to the hidden state's."""
        head, hidden = self._head, self._head.hidden
        width = tensor_type(hidden).shape[1]
        for node in head.slices:
            hidden = self._reshape(hidden, [*tensor_type(operands(node)[0]).shape[:-1], width])
            view = replace(tensor_type(hidden), shape=(*tensor_type(node).shape[:-1], width))
            hidden = self._call(node.target, (hidden, *node.args[1:]), view, **node.kwargs)
            hidden = self._call(aten.clone.default, (hidden,), view.dense(), memory_format=torch.contiguous_format)
        tokens = tensor_type(labels_of(head.pick)).numel
        hidden = self._reshape(hidden, [tokens, width])
        weight, labels = self._transposed(head.transposed_weight), self._reshape(labels_of(head.pick), [tokens])
        return hidden, weight, head.bias, labels, arguments(head.pick).get("ignore_index"), spelled(head.steps)

    def _report(self, call: Node) -> None:
        """Let the readers of the pick and of the statistics read the operator's first two results."""
        head, result = self._head, result_types(self._head.pick)[0]
        losses = self._cast(self._reshape(self._part(call, 0), result.shape), result.dtype)
        if op_name(head.pick) == "gather":
            losses = self._call(aten.neg.default, (losses,), result.dense())
        for value in head.results:
            value.replace_all_uses_with(self._part(call, 1) if value is head.statistics else losses)

    def _write_backward(self, shared: tuple[Any, ...], reported: tuple[TensorType, TensorType | None]) -> Node:
        head, hidden, weight = self._head, tensor_type(shared[0]), tensor_type(shared[1])
        total = None
        if head.weight_gradient is not None:
            for node in ancestors(operands(head.weight_gradient)[:1]):
                if node > self._anchor:
                    self._anchor.prepend(node)
            total = self._transposed(node) if head.is_gradient_transposed else node
            node.graph.erase_node(head.weight_gradient)
        mask = [head.hidden_gradient is not None, head.bias_gradient is not None]
        gradients = hidden.dense() if mask[0] else None, hidden.dense(weight.shape[:1]) if mask[1] else None
        args = total, self._loss_gradient(reported[0]), mask, *shared, reported[1] is not None
        call = self._call(HEAD_LOSS_BACKWARD, args, (*reported, *gradients))

        if head.hidden_gradient is not None:
            gradient, width = self._part(call, 2), hidden.shape[1]
            for node in head.backward_path:
                if op_name(node) == "slice_backward":
                    gradient = self._reshape(gradient, [*tensor_type(operands(node)[0]).shape[:-1], width])
                    whole = hidden.dense([*tensor_type(node).shape[:-1], width])
                    gradient = self._call(node.target, (gradient, as_argument(whole.shape), *node.args[2:]), whole)
            head.hidden_gradient.replace_all_uses_with(self._reshape(gradient, tensor_type(head.hidden).shape))
        if head.bias_gradient is not None:
            gradient = self._reshape(self._part(call, 3), tensor_type(head.bias_gradient).shape)
            head.bias_gradient.replace_all_uses_with(gradient)
        return call

    def _loss_gradient(self, losses: TensorType) -> Node:
        given = arguments(self._head.loss.pick_gradients[0])
        if "src" in given:
            gradient = self._call(aten.neg.default, (given["src"],), tensor_type(given["src"]).dense())
            return self._cast(self._reshape(gradient, losses.shape), losses.dtype)
        gradient = given["grad_output"]
        if _is_mean(given):
            gradient = self._call(aten.div.Tensor, (gradient, given["total_weight"]), tensor_type(gradient))
        return self._cast(gradient, losses.dtype)

    def _write_before(self, anchor: Node, phase: Phase) -> None:
        origin = info(self._head.product).origin
        self._anchor, self._like = (
            anchor,
            Info(None, origin, phase, self._position, imitates_gpu=self._joint.imitates_gpu),
        )

    def _call(self, target: Any, args: tuple[Any, ...], type: ValueType, **kwargs: Any) -> Node:
        with self._anchor.graph.inserting_before(self._anchor):
            node = self._anchor.graph.call_function(target, args, kwargs)
        node.meta["info"] = replace(self._like, type=type)
        return node

    def _part(self, call: Node, index: int) -> Node:
        results = info(call).type
        assert isinstance(results, tuple)
        return self._call(operator.getitem, (call, index), results[index])

    def _reshape(self, value: Node, shape: Sequence[sympy.Expr]) -> Node:
        if tensor_type(value).shape == tuple(shape):
            return value
        return self._call(aten.reshape.default, (value, as_argument(shape)), tensor_type(value).dense(shape))

    def _cast(self, value: Node, dtype: torch.dtype) -> Node:
        if tensor_type(value).dtype is dtype:
            return value
        return self._call(aten._to_copy.default, (value,), tensor_type(value).dense(dtype=dtype), dtype=dtype)

    def _transposed(self, matrix: Node) -> Node:
        if op_name(matrix) == "t":
            return operands(matrix)[0]
        given = tensor_type(matrix)
        return self._call(
            aten.t.default, (matrix,), replace(given, shape=given.shape[::-1], strides=given.strides[::-1])
        )


def _is_mean(given: dict[str, Any]) -> bool:
    return bool(given.get("reduction") == MEAN)


def _reads_weight(node: Node) -> bool:
    return any(ctx_op(storage_of(operand)) is Op.WEIGHT for operand in operands(node))
