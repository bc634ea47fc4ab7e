"""Cross-entropy over logits that come in pieces, with a running log-sum-exp."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import partial, reduce
from typing import NamedTuple

import torch
from torch.fx import Node

from pipecompile.ir.graph import info, operands, result_types, tensor_type
from pipecompile.ir.operators import arguments, op_name
from pipecompile.ops.operators import SOFTMAX_GRADIENT
from pipecompile.passes.analysis.shard_rules import reshaped_axis, summed_dims
from pipecompile.passes.canonicalize.count_labels import MEAN, NONE
from pipecompile.passes.shard.shard_graph import Bounds, Parts, ShardGraph, Writer, runs, wide, with_size

aten = torch.ops.aten

NLL = ("nll_loss_forward", "nll_loss2d_forward")
_NLL_BACKWARD = ("nll_loss_backward", "nll_loss2d_backward")


class Smoothing(NamedTuple):
    """A term in which all classes count: the sum of a token's log-probabilities, or the gradient of that."""

    node: Node
    class_weights: Node | None


@dataclass
class Loss:
    """A log-softmax of which nothing is read but the entries at some labels, and sums over the classes."""

    softmax: Node
    axis: int
    picks: list[Node] = field(default_factory=list)
    sums: list[Smoothing] = field(default_factory=list)
    backward: Node | None = None
    pick_gradients: list[Node] = field(default_factory=list)
    sum_gradients: list[Smoothing] = field(default_factory=list)

    @property
    def position(self) -> int:
        """By then the labels are known."""
        return min(info(node).position for node in self.picks)


def match_loss(softmax: Node) -> Loss | None:
    if op_name(softmax) != "_log_softmax" or info(softmax).phase.is_backward or not tensor_type(softmax).shape:
        return None
    loss = Loss(softmax, arguments(softmax)["dim"] % len(tensor_type(softmax).shape))
    if not _match_readers(loss, softmax, loss.axis) or not loss.picks:
        return None
    if loss.backward is not None and not _match_gradient(loss, operands(loss.backward)[0], loss.axis):
        return None
    return loss


def _match_readers(loss: Loss, value: Node, axis: int) -> bool:
    for user in value.users:
        name, given = op_name(user), arguments(user)
        if name == "_log_softmax_backward_data" and value is loss.softmax and loss.backward is None:
            loss.backward = user
        elif info(user).phase.is_backward:
            if name not in _NLL_BACKWARD:
                return False
        elif (moved := _axis_through(user, value, axis, user)) is not None:
            if not _match_readers(loss, user, moved):
                return False
        elif (name in NLL and given["self"] is value and axis == 1) or (name == "gather" and _takes_one(user, axis)):
            loss.picks.append(user)
        elif name == "sum" and summed_dims(user) == [axis]:
            loss.sums.append(Smoothing(user, None))
        elif (weights := _class_weights(user, value, axis)) and _is_summed(user, axis):
            loss.sums += [Smoothing(total, weights) for total in user.users]
        else:
            return False
    return True


def _match_gradient(loss: Loss, node: Node, axis: int) -> bool:
    name, read = op_name(node), operands(node)
    if name == "add" and not node.kwargs and len(read) == 2:
        is_alike = all(tensor_type(term).shape == tensor_type(node).shape for term in read)
        return is_alike and all(_match_gradient(loss, term, axis) for term in read)
    if read and (moved := _axis_through(node, node, axis, read[0])) is not None:
        return _match_gradient(loss, read[0], moved)
    is_scattered = name == "scatter_add" and op_name(read[0]) == "full" and arguments(read[0])["fill_value"] == 0
    if (name in _NLL_BACKWARD and axis == 1) or (is_scattered and _takes_one(node, axis)):
        loss.pick_gradients.append(node)
        return True
    weights = _class_weights(node, read[0], axis) if read else None
    spread = node if weights is None else read[0]
    if op_name(spread) == "expand" and _has_one_per_token(operands(spread)[0], spread, axis):
        loss.sum_gradients.append(Smoothing(operands(spread)[0], weights))
        return True
    return False


def _axis_through(node: Node, before: Node, axis: int, after: Node) -> int | None:
    """Where the classes are on the other side of a reshape or a cast."""
    if op_name(node) == "reshape":
        return reshaped_axis(tensor_type(before), axis, tensor_type(after))
    if op_name(node) != "_to_copy":
        return None
    ends = tensor_type(before), tensor_type(after)
    return axis if ends[0].device == ends[1].device and all(end.dtype.is_floating_point for end in ends) else None


def _takes_one(node: Node, axis: int) -> bool:
    given = arguments(node)
    is_along = given["dim"] % len(tensor_type(given["self"]).shape) == axis
    indexed = (given[name] for name in ("index", "src") if name in given)
    return is_along and all(_has_one_per_token(each, given["self"], axis) for each in indexed)


def _has_one_per_token(node: Node, logits: Node, axis: int) -> bool:
    return tensor_type(node).shape == with_size(tensor_type(logits).shape, axis, 1)


def _class_weights(product: Node, value: Node, axis: int) -> Node | None:
    if op_name(product) != "mul" or len(operands(product)) != 2 or product.args[0] is not value:
        return None
    weights, shape = operands(product)[1], tensor_type(value).shape
    expected = tuple(size if at == axis else 1 for at, size in enumerate(shape))
    return weights if tensor_type(weights).shape == expected else None


def _is_summed(node: Node, axis: int) -> bool:
    return all(op_name(user) == "sum" and summed_dims(user) == [axis] for user in node.users)


def split_loss(shards: ShardGraph, loss: Loss, bounds: Bounds) -> None:
    """Each piece hands the next a few numbers per token, and keeps only its own exponentials.

    F   top = max(top_before, max(z)); e = exp(z - top); fade = exp(top_before - top)
        total = total_before * fade + sum(e); picked = z[label] if the label is here else picked_before
        after the last piece: loss = log(total) + top - picked
    B   before the last piece: scale = d_loss / total
        dz = e * scale - one_hot(label) * d_loss; scale_before = scale * fade
    """
    _Splitter(shards, loss, bounds).run()


class _Splitter:
    def __init__(self, shards: ShardGraph, loss: Loss, bounds: Bounds) -> None:
        self._shards, self._loss, self._bounds, self._axis = shards, loss, bounds, loss.axis
        self._result = tensor_type(loss.softmax)
        self._dtype = wide(self._result.dtype)
        self._column = with_size(self._result.shape, loss.axis, 1)
        self._exponentials: list[Node] = []
        self._fades: list[Node] = []

    def run(self) -> None:
        total = self._forward()
        if self._loss.backward is not None:
            self._backward(self._loss.backward, total)

    def _forward(self) -> Node:
        shards, loss, axis = self._shards, self._loss, self._axis
        labels = {pick: self._labels(pick, shards.writer(loss.softmax, 0)) for pick in loss.picks}
        running: dict[Node, Node] = {}
        tops: list[Node] = []
        totals: list[Node] = []
        for shard, rows in enumerate(runs(self._bounds)):
            op = shards.writer(loss.softmax, shard)
            logits = shards.part(operands(loss.softmax)[0], axis, self._bounds, shard, op)
            for pick, label in labels.items():
                local, is_elsewhere = op.within(label, rows)
                found = op.add(aten.gather.default, (logits, axis, local), tensor_type(logits).dense(self._column))
                running[pick] = op(aten.where.self, is_elsewhere, running[pick], found) if shard else found
            for node, weights in loss.sums:
                term = op.reduce(aten.sum.dim_IntList, self._weighted(logits, weights, shard, op), axis)
                running[node] = op(aten.add.Tensor, running[node], term) if shard else term
            top = op.cast(op.reduce(aten.amax.default, logits, axis), self._dtype)
            if shard:
                top = op(aten.maximum.default, tops[-1], top)
                self._fades.append(op(aten.exp.default, op(aten.sub.Tensor, tops[-1], top)))
            else:  # all of a piece's logits may be -inf
                top = op(aten.clamp_min.default, top, torch.finfo(self._dtype).min)
            exponentials = op(aten.exp.default, op(aten.sub.Tensor, logits, top))
            total = op.reduce(aten.sum.dim_IntList, exponentials, axis)
            totals.append(op(aten.addcmul.default, total, totals[-1], self._fades[-1]) if shard else total)
            tops.append(top)
            self._exponentials.append(op.cast(exponentials, self._result.dtype))

        for pick in loss.picks:
            op = shards.writer(pick)
            shifted = op(aten.sub.Tensor, running[pick], tops[-1])
            self._finish_pick(pick, op(aten.sub.Tensor, shifted, op(aten.log.default, totals[-1])), labels[pick], op)
        for node, weights in loss.sums:
            op = shards.writer(node)
            each = op(aten.add.Tensor, tops[-1], op(aten.log.default, totals[-1]))
            result = op(aten.sub.Tensor, running[node], self._over_classes(each, weights, op))
            node.replace_all_uses_with(op.cast(op.reshape(result, tensor_type(node).shape), tensor_type(node).dtype))
        return totals[-1]

    def _finish_pick(self, pick: Node, picked: Node, labels: Node, op: Writer) -> None:
        given, result, classes = arguments(pick), result_types(pick)[0], self._bounds[-1]
        is_right = op.test(aten.logical_not.default, op.within(labels, range(classes))[1])
        ignored = f", or ignore_index, which is {given['ignore_index']}" if "ignore_index" in given else ""
        message = f"Target is out of bounds: a label must be from 0 to {classes - 1}{ignored}"
        are_right = op.add(aten.all.default, (is_right,), tensor_type(is_right).dense([]))
        op.add(aten._assert_async.msg, (are_right, message), None)
        if op_name(pick) in NLL:
            assert given["reduction"] == NONE
            picked = self._as_loss(pick, picked, labels, op)
        value = op.cast(op.reshape(picked, result.shape), result.dtype)
        for reader in [user for user in pick.users if user.args[1] == 0] if op_name(pick) in NLL else [pick]:
            reader.replace_all_uses_with(value)

    def _backward(self, backward: Node, total: Node) -> None:
        shards, loss, axis = self._shards, self._loss, self._axis
        op = shards.writer(backward)
        labels = [self._labels(node, op) for node in loss.pick_gradients]
        gradients = [self._gradient(*each, op) for each in zip(loss.pick_gradients, labels, strict=True)]
        spread = [(self._as_column(node, op), weights) for node, weights in loss.sum_gradients]
        terms = [*gradients, *(self._over_classes(*each, op) for each in spread)]
        scale = op(aten.div.Tensor, op(aten.neg.default, reduce(partial(op, aten.add.Tensor), terms)), total)

        parts = []
        for shard, rows in reversed(list(enumerate(runs(self._bounds)))):
            op, exponentials = shards.writer(backward, shard), self._exponentials[shard]
            places, values = [], []
            for label, gradient in zip(labels, gradients, strict=True):
                local, is_elsewhere = op.within(label, rows)
                places.append(local)
                values.append(op(aten.masked_fill.Scalar, gradient, is_elsewhere, 0))
            result = tensor_type(exponentials).dense(dtype=self._dtype)
            part = op.add(SOFTMAX_GRADIENT, (exponentials, scale, axis, places, values), result)
            for gradient, weights in spread:
                part = op(aten.add.Tensor, part, self._weighted(gradient, weights, shard, op))
            parts.append(op.cast(part, tensor_type(backward).dtype))
            scale = op(aten.mul.Tensor, scale, self._fades[shard - 1]) if shard else scale
        shards.join(backward, Parts(axis, self._bounds, parts[::-1], False))

    def _gradient(self, node: Node, labels: Node, op: Writer) -> Node:
        """That of each token's log-probability at its label."""
        given = arguments(node)
        if op_name(node) not in _NLL_BACKWARD:
            return self._as_column(given["src"], op)
        if given["reduction"] == NONE:
            return self._as_loss(node, self._as_column(given["grad_output"], op), labels, op)
        each = op.cast(given["grad_output"], self._dtype)
        if given["reduction"] == MEAN:
            each = op(aten.div.Tensor, each, op.cast(given["total_weight"], self._dtype))
        return self._as_loss(node, each, labels, op)

    def _as_loss(self, nll: Node, value: Node, labels: Node, op: Writer) -> Node:
        """What a negative log-likelihood does to a log-probability, and so also to its own gradient."""
        given, value = arguments(nll), op(aten.neg.default, value)
        if (weights := given["weight"]) is not None:
            known, _ = op.within(labels, range(self._bounds[-1]))
            chosen = op.add(aten.index.Tensor, (weights, [known]), tensor_type(weights).dense(self._column))
            value = op(aten.mul.Tensor, value, op.cast(chosen, self._dtype))
        return op(aten.masked_fill.Scalar, value, self._is_ignored(nll, op), 0)

    def _labels(self, node: Node, op: Writer) -> Node:
        """One for each token, in the shape of the logits; 0 where it is ignored."""
        given = arguments(node)
        labels = op.cast(op.reshape(given.get("target") or given["index"], self._column), torch.long)
        return op(aten.masked_fill.Scalar, labels, self._is_ignored(node, op), 0) if "target" in given else labels

    def _is_ignored(self, nll: Node, op: Writer) -> Node:
        given = arguments(nll)
        labels = op.cast(op.reshape(given["target"], self._column), torch.long)
        return op.test(aten.eq.Scalar, labels, given["ignore_index"])

    def _as_column(self, value: Node, op: Writer) -> Node:
        return op.cast(op.reshape(value, self._column), self._dtype)

    def _along_classes(self, weights: Node, op: Writer) -> Node:
        shape = with_size([self._column[self._axis]] * len(self._column), self._axis, self._bounds[-1])
        return op.cast(op.reshape(weights, shape), self._dtype)

    def _weighted(self, value: Node, weights: Node | None, shard: int, op: Writer) -> Node:
        if weights is None:
            return op.cast(value, self._dtype)
        own = self._shards.part(self._along_classes(weights, op), self._axis, self._bounds, shard, op)
        return op(aten.mul.Tensor, value, own)

    def _over_classes(self, value: Node, weights: Node | None, op: Writer) -> Node:
        """The weighted sum of a value that is the same for all classes."""
        if weights is None:
            return op(aten.mul.Tensor, value, self._bounds[-1])
        return op(aten.mul.Tensor, value, op.reduce(aten.sum.dim_IntList, self._along_classes(weights, op), self._axis))
