"""The strategies from `follow_axis.py` that the sharding of a layer can carry out.

A node that has none reads its operands' shards joined. That costs memory, never exactness.
"""

from __future__ import annotations

from collections.abc import Iterable

from torch.fx import Node

from pipecompile.ir.graph import info
from pipecompile.ir.operators import is_random, op_name
from pipecompile.passes.analysis.follow_axis import ShardStrategy, shard_strategies
from pipecompile.passes.analysis.placements import PARTIAL, Placement, Shard

OperandDims = dict[Node, int]
"""The operands that are read in shards, each with the dimension. The others are read whole."""

PRODUCTS = ("mm", "addmm", "bmm", "addmm_", "pipecompile::addmm_")
_RELY_ON_STRIDES = ("as_strided", "empty_strided", "new_empty_strided", "copy")
"""A shard has other strides than the whole, and so have the shards once they are joined."""


def operand_dims(node: Node, dim: int) -> OperandDims | None:
    """What a shard of this dimension of the result is made from. None if it may need all of an operand."""
    return next((strategy.sharded for strategy in _strategies_for(node, Shard(dim))), None)


def summed_operand_dims(node: Node) -> list[OperandDims]:
    """The ways of sharding the operands such that the shards' results add up to the node's."""
    can_drop_addend = op_name(node) == "addmm" and not node.kwargs
    strategies = _strategies_for(node, PARTIAL)
    return [strategy.sharded for strategy in strategies if can_drop_addend or PARTIAL not in strategy.operands.values()]


def _strategies_for(node: Node, result: Placement) -> Iterable[ShardStrategy]:
    """A random operator stays whole, so that it draws the same numbers however a layer is sharded."""
    if isinstance(info(node).type, tuple) or is_random(node) or op_name(node) in _RELY_ON_STRIDES:
        return []
    return (strategy for strategy in shard_strategies(node) if strategy.results == (result,))


def factors(product: Node) -> tuple[Node, Node]:
    left, right = product.args[-2:]
    assert isinstance(left, Node) and isinstance(right, Node)
    return left, right
