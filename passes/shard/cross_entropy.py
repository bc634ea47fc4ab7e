"""Recognize a cross-entropy, and its derivative, whichever way the model spells it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from torch.fx import Node

from pipecompile.ir.graph import info, operands, tensor_type
from pipecompile.ir.operators import arguments, fill_value, op_name
from pipecompile.passes.analysis.axis_rules import named_dims, reshaped_dim
from pipecompile.passes.shard.shard_graph import with_size

NLL = ("nll_loss_forward", "nll_loss2d_forward")
NLL_BACKWARD = ("nll_loss_backward", "nll_loss2d_backward")


class Smoothing(NamedTuple):
    """A term in which all classes count: the sum of a token's log-probabilities, or the gradient of that."""

    node: Node
    class_weights: Node | None


@dataclass
class CrossEntropy:
    """A log-softmax of which nothing is read but the entries at some labels, and sums over the classes."""

    softmax: Node
    dim: int
    """That of the classes."""
    picks: list[Node] = field(default_factory=list)
    """The operators that read each token's entry at its label."""
    sums: list[Smoothing] = field(default_factory=list)
    backward: Node | None = None
    """The log-softmax's derivative. The gradient that it is given adds up from the next two."""
    pick_gradients: list[Node] = field(default_factory=list)
    sum_gradients: list[Smoothing] = field(default_factory=list)

    @property
    def position(self) -> int:
        """By then the labels are known."""
        return min(info(node).position for node in self.picks)


def match_cross_entropy(softmax: Node) -> CrossEntropy | None:
    if op_name(softmax) != "_log_softmax" or info(softmax).phase.is_backward or not tensor_type(softmax).shape:
        return None
    loss = CrossEntropy(softmax, arguments(softmax)["dim"] % len(tensor_type(softmax).shape))
    if not _match_readers(loss, softmax, loss.dim) or not loss.picks:
        return None
    if loss.backward is not None and not _match_gradient(loss, operands(loss.backward)[0], loss.dim):
        return None
    return loss


def _match_readers(loss: CrossEntropy, value: Node, dim: int) -> bool:
    """Record the readers of the log-probabilities, whose classes are on `dim`. False if one is of no known kind."""
    for user in value.users:
        name = op_name(user)
        if name == "_log_softmax_backward_data" and value is loss.softmax and loss.backward is None:
            loss.backward = user
        elif info(user).phase.is_backward:
            if name not in NLL_BACKWARD:
                return False
        elif (moved := _dim_through(user, value, dim, user)) is not None:
            if not _match_readers(loss, user, moved):
                return False
        elif _is_pick(user, value, dim):
            loss.picks.append(user)
        elif _is_sum_over(user, dim):
            loss.sums.append(Smoothing(user, None))
        elif (weights := _class_weights(user, value, dim)) and all(_is_sum_over(total, dim) for total in user.users):
            loss.sums += [Smoothing(total, weights) for total in user.users]
        else:
            return False
    return True


def _match_gradient(loss: CrossEntropy, node: Node, dim: int) -> bool:
    """Record the terms of the log-probabilities' gradient. False if one is of no known kind."""
    name, read = op_name(node), operands(node)
    if not read:
        return False
    if name == "add" and not node.kwargs and len(read) == 2:
        is_alike = all(tensor_type(term).shape == tensor_type(node).shape for term in read)
        return is_alike and all(_match_gradient(loss, term, dim) for term in read)
    if (moved := _dim_through(node, node, dim, read[0])) is not None:
        return _match_gradient(loss, read[0], moved)
    is_scattered = name == "scatter_add" and fill_value(read[0]) == 0
    if (name in NLL_BACKWARD and dim == 1) or (is_scattered and _takes_one(node, dim)):
        loss.pick_gradients.append(node)
        return True
    weights = _class_weights(node, read[0], dim)
    spread = node if weights is None else read[0]
    if op_name(spread) == "expand" and _has_one_per_token(operands(spread)[0], spread, dim):
        loss.sum_gradients.append(Smoothing(operands(spread)[0], weights))
        return True
    return False


def _dim_through(node: Node, before: Node, dim: int, after: Node) -> int | None:
    """Where the classes are on the other side of a reshape or a cast."""
    if op_name(node) == "reshape":
        return reshaped_dim(tensor_type(before).shape, dim, tensor_type(after).shape)
    if op_name(node) != "_to_copy":
        return None
    old, new = tensor_type(before), tensor_type(after)
    return dim if old.device == new.device and old.dtype.is_floating_point and new.dtype.is_floating_point else None


def _is_pick(node: Node, log_probabilities: Node, dim: int) -> bool:
    if op_name(node) in NLL:
        return arguments(node)["self"] is log_probabilities and dim == 1
    return op_name(node) == "gather" and _takes_one(node, dim)


def _takes_one(node: Node, dim: int) -> bool:
    """Whether a gather or a scatter names one class for each token."""
    given = arguments(node)
    if given["dim"] % len(tensor_type(given["self"]).shape) != dim:
        return False
    return all(_has_one_per_token(given[name], given["self"], dim) for name in ("index", "src") if name in given)


def _has_one_per_token(node: Node, logits: Node, dim: int) -> bool:
    return tensor_type(node).shape == with_size(tensor_type(logits).shape, dim, 1)


def _class_weights(product: Node, value: Node, dim: int) -> Node | None:
    """The other factor, if `product` multiplies `value` by one number for each class."""
    if op_name(product) != "mul" or len(operands(product)) != 2 or product.args[0] is not value:
        return None
    weights, shape = operands(product)[1], tensor_type(value).shape
    expected = tuple(size if at == dim else 1 for at, size in enumerate(shape))
    return weights if tensor_type(weights).shape == expected else None


def _is_sum_over(node: Node, dim: int) -> bool:
    return op_name(node) == "sum" and named_dims(arguments(node), len(tensor_type(operands(node)[0]).shape)) == [dim]
