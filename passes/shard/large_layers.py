"""Find the layers that can be sharded: products and lookups that read a parameter, and the losses behind them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from torch.fx import Node

from pipecompile.ir.ctx import Op
from pipecompile.ir.graph import Joint, Phase, body, ctx_key, ctx_op, info, is_eager, operands, tensor_type
from pipecompile.ir.operators import arguments, is_getitem, is_view, op_name
from pipecompile.passes.analysis.placements import PARTIAL, Partial, Shard
from pipecompile.passes.shard.cross_entropy import CrossEntropy, match_cross_entropy
from pipecompile.passes.shard.strategies import PRODUCTS, OperandDims, factors, operand_dims, summed_operand_dims

LONGEST_CHAIN = 24
"""The most operators between a projection and its loss."""


@dataclass
class Layer:
    """One use of a parameter that can run shard by shard."""

    weights: list[Node]
    """The matrix, and then the parameters that have a row for each of its rows, such as a bias."""
    nodes: dict[Node, Shard | Partial]
    """Its forward operators, each with the placement of its result."""
    loss: CrossEntropy | None = None

    @property
    def name(self) -> str:
        return str(ctx_key(self.weights[0]))

    @property
    def rows(self) -> int:
        return int(tensor_type(self.weights[0]).shape[0])

    @property
    def position(self) -> int:
        """Where its shards run."""
        return info(next(iter(self.nodes))).position if self.loss is None else self.loss.position


def find_layers(joint: Joint) -> list[Layer]:
    """The heads, which end in a loss, come first. A product that belongs to one is listed again by itself."""
    heads: list[Layer] = []
    others: list[Layer] = []
    for node in body(joint.graph):
        if info(node).phase is not Phase.F:
            continue
        loss = match_cross_entropy(node)
        if loss is not None and (head := _head(loss)) is not None:
            heads.append(head)
        others += _layers_of(node)
    return heads + others


def kept_whole(joint: Joint) -> dict[str, str]:
    """The parameters that cannot be sharded, each with the reason."""
    reasons = {}
    for node in body(joint.graph):
        if ctx_op(node) is Op.UPDATE:
            reasons[ctx_key(node)] = "the forward pass writes to it"
        elif ctx_op(node) is Op.ACCUMULATE and is_getitem(gradient := operands(node)[0]):
            maker = operands(gradient)[0]
            if is_eager(maker):
                reasons[ctx_key(node)] = f"{joint.eager[ctx_key(maker)].module}, which runs eagerly, trains it"
    return reasons


def _stored_weight(node: Node, dim: int) -> Node | None:
    """The parameter of which a value is a view or a cast, if the parameter's rows are on this dimension."""
    while ctx_op(node) is not Op.WEIGHT:
        dims = operand_dims(node, dim) if is_view(node) or op_name(node) == "_to_copy" else None
        if not dims:
            return None
        ((node, dim),) = dims.items()
    return node if dim == 0 else None


def _weights(dims: OperandDims) -> list[Node]:
    found = (_stored_weight(operand, dim) for operand, dim in dims.items())
    return [weight for weight in found if weight is not None]


def _layers_of(node: Node) -> Iterator[Layer]:
    if op_name(node) == "embedding":
        given = arguments(node)
        if not given["scale_grad_by_freq"] and (table := _stored_weight(given["weight"], 0)):
            yield Layer([table], {node: PARTIAL})
    elif op_name(node) in PRODUCTS:
        rank = len(tensor_type(node).shape)
        for dim in (rank - 1, rank - 2):
            if weights := _projection(node, dim):
                yield Layer(weights, {node: Shard(dim)})
        for dims in summed_operand_dims(node):
            for weight in _weights(dims):
                yield Layer([weight], {node: PARTIAL})


def _projection(product: Node, dim: int) -> list[Node]:
    """The matrix whose rows give this dimension of a product, and then the bias. Empty if there is no such matrix."""
    if dim < len(tensor_type(product).shape) - 2:
        return []
    dims = operand_dims(product, dim) or {}
    matrix = _weights({operand: at for operand, at in dims.items() if operand in factors(product)})
    if not matrix:
        return []
    bias = _weights({operand: at for operand, at in dims.items() if operand not in factors(product)})
    return list(dict.fromkeys(matrix + bias))


def _head(loss: CrossEntropy) -> Layer | None:
    """Follow the classes back from a loss to the projections that give its logits."""
    matrices: list[Node] = []
    others: list[Node] = []
    nodes: dict[Node, Shard | Partial] = {}
    seen: set[Node] = set()

    def comes_from_projection(node: Node, dim: int, depth: int) -> bool:
        if node in seen or depth > LONGEST_CHAIN or info(node).phase is not Phase.F:
            return nodes.get(node) == Shard(dim)
        seen.add(node)
        if op_name(node) in PRODUCTS:
            weights = _projection(node, dim)
            if not weights:
                return False
            matrices.append(weights[0])
            others.extend(weights[1:])
        else:
            dims = operand_dims(node, dim) or {}
            found = [comes_from_projection(operand, at, depth + 1) for operand, at in dims.items()]
            if not any(found):
                return False
            others.extend(_weights(dims))
        nodes[node] = Shard(dim)
        return True

    if not comes_from_projection(operands(loss.softmax)[0], loss.dim, 0):
        return None
    for reader in {user for node in nodes for user in node.users} - {*nodes, loss.softmax}:
        is_early = info(reader).phase is Phase.F and info(reader).position <= loss.position
        if is_early and _does_work(reader):  # it would have to wait for the last shard, and its gradient for the first
            return None
    matrices.sort(key=lambda matrix: -int(tensor_type(matrix).numel))
    return Layer(list(dict.fromkeys(matrices + others)), nodes, loss)


def _does_work(node: Node) -> bool:
    """Whether it is more than an output, or a view for one."""
    if is_view(node):
        return any(map(_does_work, node.users))
    return ctx_op(node) is not Op.OUTPUT
