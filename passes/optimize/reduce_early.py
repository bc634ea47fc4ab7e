"""Reduce a layer's values to a few numbers in that layer's stage, instead of sending them all to the last."""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Mapping, Sequence

from torch.fx import Node

from pipecompile.ir.ctx import Op
from pipecompile.ir.graph import Joint, Phase, amend, body, ctx_op, info, is_eager, operands, result_types
from pipecompile.ir.operators import is_getitem, storage_of
from pipecompile.passes.analysis.placements import BATCH_AXIS
from pipecompile.passes.analysis.units import floating_nodes
from pipecompile.passes.canonicalize.simplify import keep_gradients_flowing_back

SMALL_BYTES = 2**16


def reduce_early(joint: Joint) -> Joint:
    """A balance loss reads every layer's router at the end of the model. Its sums need not wait so long.

    r = router(h) | ... more layers ... | shares = sum(softmax(r), 0)
    becomes   r = router(h); shares = sum(softmax(r), 0) | ... more layers ...

    Only positions change, and derivatives move with their operators.
    """
    if not joint.has_coupled_loss:
        return joint
    floating = floating_nodes(joint)
    placed = [node for node in body(joint.graph) if node not in floating]
    forward = [node for node in placed if info(node).phase is Phase.F]
    positions = _early_positions(forward, joint)

    moves: dict[int, int] = defaultdict(int)
    for node in forward:
        moves[info(node).position] = max(moves[info(node).position], positions[node])
    for node in placed:
        amend(node, position=positions.get(node, moves.get(info(node).position, info(node).position)))
    keep_gradients_flowing_back(placed)
    return joint


def _early_positions(forward: Sequence[Node], joint: Joint) -> dict[Node, int]:
    """A small value goes back to its operands if that takes it past a layer. What only leads to such values follows."""

    def is_small(node: Node) -> bool:
        results = result_types(node)
        return not any(BATCH_AXIS.dims(each) or each.nbytes(joint.sizes) > SMALL_BYTES for each in results)

    movable: set[Node] = set()
    for node in reversed(forward):
        leads_to_small = (
            bool(readers := _readers(node)) and movable.issuperset(readers) and not any(map(ctx_op, readers))
        )
        if not _reads_weight(node) and not is_eager(node) and (is_small(node) or leads_to_small):
            movable.add(node)

    earliest: dict[Node, int] = {}
    for node in forward:
        after = [earliest[operand] for operand in operands(node) if operand in earliest]
        earliest[node] = max(after) if node in movable and after else info(node).position

    layers = sorted(info(node).position for node in forward if _reads_weight(node))
    positions = {node: info(node).position for node in forward}
    for node in reversed(forward):
        if node not in movable:
            continue
        if not is_small(node):
            positions[node] = min(positions[each] for each in (node, *_readers(node)))
        elif bisect_right(layers, earliest[node]) < bisect_right(layers, info(node).position):
            positions[node] = earliest[node]
    return _in_order(forward, positions)


def _in_order(forward: Sequence[Node], positions: Mapping[Node, int]) -> dict[Node, int]:
    """No node comes before its operands, and the parts of a tuple stay with it."""
    result: dict[Node, int] = {}
    for node in forward:
        after = [result[operand] for operand in operands(node) if operand in result]
        result[node] = max(after) if is_getitem(node) and after else max([positions[node], *after])
    return result


def _readers(node: Node) -> list[Node]:
    return [user for user in node.users if info(user).phase is Phase.F]


def _reads_weight(node: Node) -> bool:
    return any(ctx_op(storage_of(operand)) is Op.WEIGHT for operand in operands(node))
