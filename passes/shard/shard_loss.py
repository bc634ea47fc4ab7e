"""Compute a cross-entropy over logits that come in shards, with a running log-sum-exp."""

from __future__ import annotations

from functools import partial, reduce

import torch
from torch.fx import Node

from pipecompile.ir.graph import operands, result_types, tensor_type
from pipecompile.ir.operators import arguments, op_name
from pipecompile.ops.operators import SOFTMAX_GRADIENT
from pipecompile.passes.canonicalize.count_labels import MEAN, NONE
from pipecompile.passes.shard.cross_entropy import NLL, NLL_BACKWARD, CrossEntropy
from pipecompile.passes.shard.shard_graph import (
    Bounds,
    NodeWriter,
    ShardedValue,
    ShardGraph,
    ranges_of,
    summing_dtype,
    with_size,
)

aten = torch.ops.aten


def shard_loss(graph: ShardGraph, loss: CrossEntropy, bounds: Bounds) -> None:
    """Let each shard of the logits hand the next a few numbers per token, and keep only its own exponentials.

    loss = nll_loss(log_softmax(cat(z0, z1, ...)), label)
    becomes   F   in each shard: top = max(top_before, max(z)); e = exp(z - top); fade = exp(top_before - top)
                      total = total_before * fade + sum(e); picked = z[label] if the label is here else picked_before
                  after the last shard: loss = log(total) + top - picked
              B   before the last shard: scale = d_loss / total
                  in each shard: dz = e * scale - one_hot(label) * d_loss; scale_before = scale * fade
    """
    sharder = _LossSharder(graph, loss, bounds)
    sharder.write_forward()
    if loss.backward is not None:
        sharder.write_backward(loss.backward)


class _LossSharder:
    """A *column* is a tensor of the logits' shape with one class: it has one number for each token."""

    def __init__(self, graph: ShardGraph, loss: CrossEntropy, bounds: Bounds) -> None:
        self._graph, self._loss, self._bounds = graph, loss, bounds
        self._dim, self._classes = loss.dim, bounds[-1]
        self._result = tensor_type(loss.softmax)
        self._dtype = summing_dtype(self._result.dtype)
        self._column = with_size(self._result.shape, loss.dim, 1)
        # For each shard so far. The first has no fade.
        self._tops: list[Node] = []
        self._totals: list[Node] = []
        self._exponentials: list[Node] = []
        self._fades: list[Node] = []

    def write_forward(self) -> None:
        graph, loss, dim = self._graph, self._loss, self._dim
        labels = {pick: self._labels(pick, graph.writer(loss.softmax, 0)) for pick in loss.picks}
        running: dict[Node, Node] = {}  # for each pick and each sum, the same of the logits so far
        for index, classes in enumerate(ranges_of(self._bounds)):
            write = graph.writer(loss.softmax, index)
            logits = graph.shard(operands(loss.softmax)[0], dim, self._bounds, index, write)
            for pick, label in labels.items():
                local, is_elsewhere = write.local_indices(label, classes)
                found = write.call(aten.gather.default, (logits, dim, local), tensor_type(logits).dense(self._column))
                running[pick] = write(aten.where.self, is_elsewhere, running[pick], found) if index else found
            for node, weights in loss.sums:
                term = write.reduce(aten.sum.dim_IntList, self._weighted(logits, weights, index, write), dim)
                running[node] = write(aten.add.Tensor, running[node], term) if index else term
            self._add_to_log_sum_exp(logits, write)

        top, total = self._tops[-1], self._totals[-1]
        for pick in loss.picks:
            write = graph.writer(pick)
            shifted = write(aten.sub.Tensor, running[pick], top)
            self._finish_pick(
                pick, write(aten.sub.Tensor, shifted, write(aten.log.default, total)), labels[pick], write
            )
        for node, weights in loss.sums:
            write, result = graph.writer(node), tensor_type(node)
            log_sum_exp = write(aten.add.Tensor, top, write(aten.log.default, total))
            column = write(aten.sub.Tensor, running[node], self._over_classes(log_sum_exp, weights, write))
            node.replace_all_uses_with(write.cast(write.reshape(column, result.shape), result.dtype))

    def _add_to_log_sum_exp(self, logits: Node, write: NodeWriter) -> None:
        is_first = not self._tops
        top = write.cast(write.reduce(aten.amax.default, logits, self._dim), self._dtype)
        if is_first:  # all of a shard's logits may be -inf
            top = write(aten.clamp_min.default, top, torch.finfo(self._dtype).min)
        else:
            top = write(aten.maximum.default, self._tops[-1], top)
            self._fades.append(write(aten.exp.default, write(aten.sub.Tensor, self._tops[-1], top)))
        exponentials = write(aten.exp.default, write(aten.sub.Tensor, logits, top))
        total = write.reduce(aten.sum.dim_IntList, exponentials, self._dim)
        if not is_first:
            total = write(aten.addcmul.default, total, self._totals[-1], self._fades[-1])
        self._tops.append(top)
        self._totals.append(total)
        self._exponentials.append(write.cast(exponentials, self._result.dtype))

    def _finish_pick(self, pick: Node, picked: Node, labels: Node, write: NodeWriter) -> None:
        """Let the readers of a pick read `picked`, each token's log-probability at its label."""
        self._assert_in_range(pick, labels, write)
        readers = [pick]
        if op_name(pick) in NLL:
            assert arguments(pick)["reduction"] == NONE
            picked = self._as_loss(pick, picked, labels, write)
            readers = [user for user in pick.users if user.args[1] == 0]
        result = result_types(pick)[0]
        value = write.cast(write.reshape(picked, result.shape), result.dtype)
        for reader in readers:
            reader.replace_all_uses_with(value)

    def _assert_in_range(self, pick: Node, labels: Node, write: NodeWriter) -> None:
        """No shard would notice a label that belongs to none."""
        given = arguments(pick)
        _, is_outside = write.local_indices(labels, range(self._classes))
        is_inside = write.test(aten.logical_not.default, is_outside)
        are_inside = write.call(aten.all.default, (is_inside,), tensor_type(is_inside).dense([]))
        message = f"Target is out of bounds: a label must be from 0 to {self._classes - 1}"
        if "ignore_index" in given:
            message += f", or ignore_index, which is {given['ignore_index']}"
        write.call(aten._assert_async.msg, (are_inside, message), None)

    def write_backward(self, backward: Node) -> None:
        graph, loss, dim = self._graph, self._loss, self._dim
        write = graph.writer(backward)
        labels = [self._labels(node, write) for node in loss.pick_gradients]
        gradients = [
            self._gradient(node, label, write) for node, label in zip(loss.pick_gradients, labels, strict=True)
        ]
        smoothings = [(self._as_column(node, write), weights) for node, weights in loss.sum_gradients]
        terms = gradients + [self._over_classes(gradient, weights, write) for gradient, weights in smoothings]
        all_terms = reduce(partial(write, aten.add.Tensor), terms)
        scale = write(aten.div.Tensor, write(aten.neg.default, all_terms), self._totals[-1])

        shards: list[Node] = []
        for index, classes in reversed(list(enumerate(ranges_of(self._bounds)))):
            write, exponentials = graph.writer(backward, index), self._exponentials[index]
            local_labels, own_gradients = [], []
            for label, gradient in zip(labels, gradients, strict=True):
                local, is_elsewhere = write.local_indices(label, classes)
                local_labels.append(local)
                own_gradients.append(write(aten.masked_fill.Scalar, gradient, is_elsewhere, 0))
            result = tensor_type(exponentials).dense(dtype=self._dtype)
            shard = write.call(SOFTMAX_GRADIENT, (exponentials, scale, dim, local_labels, own_gradients), result)
            for gradient, weights in smoothings:
                shard = write(aten.add.Tensor, shard, self._weighted(gradient, weights, index, write))
            shards.insert(0, write.cast(shard, tensor_type(backward).dtype))
            if index:
                scale = write(aten.mul.Tensor, scale, self._fades[index - 1])
        graph.join(backward, ShardedValue(dim, self._bounds, shards))

    def _gradient(self, node: Node, labels: Node, write: NodeWriter) -> Node:
        """That of each token's log-probability at its label."""
        given = arguments(node)
        if op_name(node) not in NLL_BACKWARD:
            return self._as_column(given["src"], write)
        if given["reduction"] == NONE:
            return self._as_loss(node, self._as_column(given["grad_output"], write), labels, write)
        per_token = write.cast(given["grad_output"], self._dtype)
        if given["reduction"] == MEAN:
            per_token = write(aten.div.Tensor, per_token, write.cast(given["total_weight"], self._dtype))
        return self._as_loss(node, per_token, labels, write)

    def _as_loss(self, nll: Node, value: Node, labels: Node, write: NodeWriter) -> Node:
        """What a negative log-likelihood does to a log-probability, and so also to its own gradient."""
        weights, value = arguments(nll)["weight"], write(aten.neg.default, value)
        if weights is not None:
            known, _ = write.local_indices(labels, range(self._classes))
            chosen = write.call(aten.index.Tensor, (weights, [known]), tensor_type(weights).dense(self._column))
            value = write(aten.mul.Tensor, value, write.cast(chosen, self._dtype))
        return write(aten.masked_fill.Scalar, value, self._is_ignored(nll, write), 0)

    def _labels(self, node: Node, write: NodeWriter) -> Node:
        """A column of labels, with 0 for those that are ignored."""
        given = arguments(node)
        labels = write.cast(write.reshape(given.get("target") or given["index"], self._column), torch.long)
        if "target" not in given:
            return labels
        return write(aten.masked_fill.Scalar, labels, self._is_ignored(node, write), 0)

    def _is_ignored(self, nll: Node, write: NodeWriter) -> Node:
        given = arguments(nll)
        labels = write.cast(write.reshape(given["target"], self._column), torch.long)
        return write.test(aten.eq.Scalar, labels, given["ignore_index"])

    def _as_column(self, value: Node, write: NodeWriter) -> Node:
        return write.cast(write.reshape(value, self._column), self._dtype)

    def _along_classes(self, weights: Node, write: NodeWriter) -> Node:
        ones = [self._column[self._dim]] * len(self._column)
        return write.cast(write.reshape(weights, with_size(ones, self._dim, self._classes)), self._dtype)

    def _weighted(self, value: Node, weights: Node | None, index: int, write: NodeWriter) -> Node:
        """Multiply by the weights of one shard's classes."""
        if weights is None:
            return write.cast(value, self._dtype)
        own = self._graph.shard(self._along_classes(weights, write), self._dim, self._bounds, index, write)
        return write(aten.mul.Tensor, value, own)

    def _over_classes(self, value: Node, weights: Node | None, write: NodeWriter) -> Node:
        """The weighted sum of a value that is the same for all classes."""
        if weights is None:
            return write(aten.mul.Tensor, value, self._classes)
        total_weight = write.reduce(aten.sum.dim_IntList, self._along_classes(weights, write), self._dim)
        return write(aten.mul.Tensor, value, total_weight)
