"""Find the layers that can be split: matrix products and lookups that read a parameter, and the losses behind them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from torch.fx import Node

from pipecompile.ir.ctx import Op
from pipecompile.ir.graph import Joint, Phase, body, ctx_key, ctx_op, info, is_eager, operands, tensor_type
from pipecompile.ir.operators import arguments, is_getitem, is_view, op_name
from pipecompile.passes.analysis.shard_rules import PRODUCTS, Axes, factors, operand_axes, summed_axes
from pipecompile.passes.shard.split_loss import Loss, match_loss

LONGEST_CHAIN = 24
"""Of operators between a projection and its loss."""


@dataclass
class Layer:
    """One use of a parameter that can be done piece by piece."""

    weights: list[Node]
    """The matrix, and then the parameters that have a row for each of its rows, such as a bias."""
    nodes: dict[Node, int | None] = field(default_factory=dict)
    """Its forward operators, each with the axis on which its result is in pieces; None if the pieces add up to it."""
    loss: Loss | None = None

    @property
    def name(self) -> str:
        return str(ctx_key(self.weights[0]))

    @property
    def rows(self) -> int:
        return int(tensor_type(self.weights[0]).shape[0])

    @property
    def position(self) -> int:
        """Where its pieces run."""
        return info(next(iter(self.nodes))).position if self.loss is None else self.loss.position


def find_layers(joint: Joint) -> list[Layer]:
    """The heads, which end in a loss, come first. A product that belongs to one is listed again by itself."""
    forward = [node for node in body(joint.graph) if info(node).phase is Phase.F]
    heads = (_head(loss) for loss in filter(None, map(match_loss, forward)))
    return [*filter(None, heads), *(layer for node in forward for layer in _layers_of(node))]


def kept_whole(joint: Joint) -> dict[str, str]:
    """The parameters that cannot be split, each with the reason."""
    reasons = {}
    for node in body(joint.graph):
        if ctx_op(node) is Op.UPDATE:
            reasons[ctx_key(node)] = "the forward pass writes to it"
        elif ctx_op(node) is Op.ACCUMULATE and is_getitem(part := operands(node)[0]) and is_eager(operands(part)[0]):
            reasons[ctx_key(node)] = f"{joint.eager[ctx_key(operands(part)[0])].module}, which runs eagerly, trains it"
    return reasons


def stored_weight(node: Node, axis: int) -> Node | None:
    """The parameter of which a value is a view or a cast, if that has its rows on this axis."""
    while ctx_op(node) is not Op.WEIGHT:
        axes = operand_axes(node, axis) if is_view(node) or op_name(node) == "_to_copy" else None
        if not axes:
            return None
        ((node, axis),) = axes.items()
    return node if axis == 0 else None


def _layers_of(node: Node) -> Iterator[Layer]:
    if op_name(node) == "embedding":
        given = arguments(node)
        if not given["scale_grad_by_freq"] and (table := stored_weight(given["weight"], 0)):
            yield Layer([table], {node: None})
    elif op_name(node) in PRODUCTS:
        rank = len(tensor_type(node).shape)
        for axis in (rank - 1, rank - 2):
            if weights := _projection(node, axis):
                yield Layer(weights, {node: axis})
        for axes in summed_axes(node):
            yield from (Layer([weight], {node: None}) for weight in _weights(axes))


def _projection(product: Node, axis: int) -> list[Node]:
    """The matrix whose rows give this axis of a product, and the bias."""
    axes = operand_axes(product, axis) or {}
    matrix = _weights({factor: axes[factor] for factor in factors(product) if factor in axes})
    return matrix and list(dict.fromkeys([*matrix, *_weights(axes)]))


def _weights(axes: Axes) -> list[Node]:
    return [weight for operand, axis in axes.items() if (weight := stored_weight(operand, axis))]


def _head(loss: Loss) -> Layer | None:
    """The way back from a loss to the projections that give its logits."""
    matrices: list[Node] = []
    others: list[Node] = []
    nodes: dict[Node, int | None] = {}
    seen: set[Node] = set()

    def visit(node: Node, axis: int, depth: int) -> bool:
        if node in seen or depth > LONGEST_CHAIN or info(node).phase is not Phase.F:
            return nodes.get(node) == axis
        seen.add(node)
        if op_name(node) in PRODUCTS:
            weights = _projection(node, axis)
            matrices.extend(weights[:1])
            others.extend(weights[1:])
            is_on_the_way = bool(weights)
        else:
            axes = operand_axes(node, axis) or {}
            if is_on_the_way := sum(visit(*each, depth + 1) for each in axes.items()) > 0:
                others.extend(_weights(axes))
        if is_on_the_way:
            nodes[node] = axis
        return is_on_the_way

    if not visit(operands(loss.softmax)[0], loss.axis, 0):
        return None
    readers = {user for node in nodes for user in node.users} - {*nodes, loss.softmax}
    early = (user for user in readers if info(user).phase is Phase.F and info(user).position <= loss.position)
    if any(map(_does_work, early)):  # it would have to wait for the last piece, and its gradient for the first
        return None
    matrices.sort(key=lambda matrix: -int(tensor_type(matrix).numel))
    return Layer(list(dict.fromkeys([*matrices, *others])), nodes, loss)


def _does_work(node: Node) -> bool:
    return ctx_op(node) is not Op.OUTPUT and (not is_view(node) or any(map(_does_work, node.users)))
