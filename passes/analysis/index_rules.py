"""Rules for a symbolic axis that depend on what an index holds, which no label can say.

    x[arange(b), positions]    each shard counts from 0, and finds its own rows
    x[mask]                    each shard selects from its own rows, and so has a part of the whole selection
    fill_placeholders          each shard has as many features as placeholders, which capture checks for each batch
    segment_attention          no segment reaches into another shard, which is checked likewise
    sort, grouped_mm, ...      tokens are sorted by expert, multiplied group by group, and put back
    places[order] = arange(n)  each shard inverts its own order, and `x[places]` puts its tokens back

A shard sorts only its own tokens, so each token gets another place than in the whole batch. That cannot matter as long
as places are used only to move tokens there and back, and the groups' sizes only to say where each group ends.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch.fx import Node
from torch.fx.node import map_arg

from pipecompile.ir.ctx import Op
from pipecompile.ir.graph import ctx_key, ctx_op, info, is_eager, operands, tensor_type
from pipecompile.ir.operators import arguments, is_getitem, is_random, op_name
from pipecompile.ir.tokens import IS_COUNTED
from pipecompile.passes.analysis.axis_rules import is_mask
from pipecompile.passes.analysis.placements import REPLICATE, Shard, SymbolicAxis, quotient

_LOOKUPS = ("index", "_unsafe_index", "index_put", "_unsafe_index_put")
_MOVES = ("index", "index_select", "index_copy", "index_add", "index_put")
_WITHIN_ROWS = ("pipecompile::fill_placeholders", "pipecompile::segment_attention")
_LOCAL_ORDER = "pipecompile::local_order"
_KEEP_VALUES = ("unsqueeze", "expand", "t", "transpose", "permute", "clone", "_to_copy", "repeat")


def keeps_local_indices(node: Node) -> bool:
    return op_name(node) in _KEEP_VALUES


def hands_out_features(node: Node) -> bool:
    """Whether it writes values, one after the other, into the places that a mask selects."""
    if op_name(node) != "index_put":
        return op_name(node) in ("masked_scatter", "pipecompile::fill_placeholders")
    given = arguments(node)
    return (
        not info(node).by_autograd and any(map(is_mask, given["indices"])) and tensor_type(given["values"]).numel != 1
    )


def has_local_indices(sharded: Mapping[Node, Shard]) -> bool:
    return any(placement.index_range is not None for placement in sharded.values())


def are_laid_out_alike(sharded: Mapping[Node, Shard]) -> bool:
    """Whether an index into the sharded dimension means the same in all these tensors."""
    layouts = {(tensor_type(node).shape[shard.dim], shard.outer, shard.sorted_by) for node, shard in sharded.items()}
    return len(layouts) <= 1


def special_placement(node: Node, dim: int, sharded: Mapping[Node, Shard], axis: SymbolicAxis) -> Shard | None:
    """For a node whose result has the axis on `dim`. None if no rule here applies."""
    name = op_name(node)
    if name == "arange":
        count = tensor_type(node).shape[0]
        return Shard(0, index_range=count) if node.args in ((count,), (0, count), (0, count, 1)) else None
    if name == "pipecompile::ctc_loss":  # its targets may be a selection, which its lengths divide among the rows
        placements = [sharded.get(operand) for operand in node.args[:4] if isinstance(operand, Node)]
        return Shard(0) if placements == [Shard(1), Shard(0), Shard(0), Shard(0)] else None
    if name.removesuffix("_backward") in _WITHIN_ROWS:
        return Shard(0) if all(sharded.get(operand) == Shard(0) for operand in operands(node)) else None
    if name == "nonzero_static" and len(tensor_type(mask := operands(node)[0]).shape) == 1:  # of the counted tokens
        is_counted = ctx_op(mask) is Op.INPUT and ctx_key(mask) == IS_COUNTED
        return Shard(0, index_range=tensor_type(mask).shape[0]) if is_counted else None
    if name == _LOCAL_ORDER:
        return Shard(0, index_range=tensor_type(node).shape[0]) if list(sharded.values()) == [Shard(0)] else None
    if name not in _LOOKUPS or (table := arguments(node)["self"]) not in sharded:
        return None
    layout = sharded[table]
    before, after = tensor_type(table).shape[layout.dim], tensor_type(node).shape[dim]
    if name == "index" and dim == 0 and _selects_own_entries(arguments(node), sharded):
        return Shard(0)
    if before == after and are_laid_out_alike(sharded) and _looks_up_own_entries(arguments(node), sharded):
        return Shard(dim, sorted_by=layout.sorted_by)
    return None


def _selects_own_entries(given: dict[str, Any], sharded: Mapping[Node, Shard]) -> bool:
    """`x[mask]`, where both begin with the axis. What it selects is then in the order of the axis."""
    masks = given["indices"]
    return len(masks) == 1 and is_mask(masks[0]) and sharded[given["self"]] == sharded.get(masks[0]) == Shard(0)


def _looks_up_own_entries(given: dict[str, Any], sharded: Mapping[Node, Shard]) -> bool:
    """`x[arange(b), positions]`, and the same as an assignment."""
    table, indices = given["self"], given["indices"]
    layout = sharded[table]
    local = [operand for operand, placement in sharded.items() if placement.index_range is not None]
    if table in local or given.get("values") in local or any(map(is_mask, indices)) or layout.outer != 1:
        return False
    if [dim for dim, index in enumerate(indices) if index in local] != [layout.dim]:
        return False
    dims_from_last = {len(tensor_type(index).shape) - sharded[index].dim for index in indices if index in sharded}
    own = sharded[indices[layout.dim]]
    points_into_table = (
        own.target_sorted_by is layout.sorted_by and own.index_range == tensor_type(table).shape[layout.dim]
    )
    return len(dims_from_last) == 1 and points_into_table


@dataclass(frozen=True)
class GroupSizes:
    """How many of a shard's tokens have each key; or, if `are_ends`, where each group ends once they are sorted."""

    keys: Node
    are_ends: bool = False


def routed_placement(node: Node, placements: Mapping[Node, object]) -> Shard | GroupSizes | None:
    """For the operators that route tokens to experts. `placements` has the operands'. None if no rule here applies."""
    if not operands(node):
        return None
    name, given, source = op_name(node), arguments(node), operands(node)[0]
    placement = placements[source]
    if "grouped_mm" in name:
        return _grouped_product(node, placements)
    if isinstance(placement, GroupSizes):
        if name == "cumsum" and not placement.are_ends:
            return replace(placement, are_ends=True)
        return placement if name == "_to_copy" else None
    if (inverse := _inverse_order(node, placements)) is not None:
        return inverse
    if name in _MOVES:
        return _moved(given, placements)
    if not isinstance(placement, Shard) or placement.outer != 1:
        return None
    if _inverts_local_order(source if is_getitem(node) else node):
        return placement
    if is_getitem(node):
        is_order = placement.sorted_by is source and node.args[1] == 1
        return replace(placement, index_range=tensor_type(node).shape[0], target_sorted_by=None) if is_order else None
    if len(tensor_type(source).shape) != 1:
        return None
    if placement.index_range is not None:
        return _token_indices(name, given, placement)
    if name == "sort" and placement.sorted_by is None and not given["descending"]:
        return Shard(0, sorted_by=node)
    return GroupSizes(_keys(source)) if name == "histc" and given["min"] != given["max"] else None


def _inverse_order(node: Node, placements: Mapping[Node, object]) -> Shard | None:
    """Each token's place once they are sorted: `argsort(order)`, or `arange(n)` written into the places `order`."""
    name, given, source = op_name(node), arguments(node), operands(node)[0]
    if is_getitem(node):
        inverse = placements[source]
        if not isinstance(inverse, Shard) or inverse.target_sorted_by is None:
            return None
        return inverse if node.args[1] == 1 else replace(inverse, target_sorted_by=None)  # the values count from 0
    if name == "sort" and not given["descending"]:
        order = source
    elif name in ("index_put", "index_copy", "scatter") and not (given.get("accumulate") or given.get("reduce")):
        order, *others = given["indices"] if "indices" in given else [given["index"]]
        values = given.get("values", given.get("source", given.get("src")))
        if others or order is None or values is None or op_name(values) != "arange":
            return None
        shape, table = tensor_type(values).shape, placements[source]
        if placements[values] != Shard(0, index_range=shape[0]) or not isinstance(table, Shard):
            return None
        if not shape == tensor_type(node).shape == tensor_type(order).shape:  # then nothing is left of the table
            return None
    else:
        return None
    if not is_getitem(order) or op_name(sort := operands(order)[0]) != "sort":
        return None
    count = tensor_type(order).shape[0]
    is_order = placements[order] == Shard(0, index_range=count, sorted_by=sort)
    return Shard(0, index_range=count, target_sorted_by=sort) if is_order else None


def _inverts_local_order(node: Node) -> bool:
    """`argsort(order)`. Each row's indices stay in that row's range, so sorting them moves none out of it."""
    return op_name(node) == "sort" and op_name(operands(node)[0]) == _LOCAL_ORDER and not arguments(node)["descending"]


def _token_indices(name: str, given: dict[str, Any], choices: Shard) -> Shard | None:
    """`order // k`: from an index into all the tokens' k choices to that of the token."""
    is_floored = name == "floor_divide" or given.get("rounding_mode") == "floor"
    if not is_floored or type(given["other"]) is not int or given["other"] <= 0 or choices.target_sorted_by is not None:
        return None
    tokens = quotient(choices.index_range, given["other"])
    return None if tokens is None else replace(choices, index_range=tokens)


def _keys(node: Node) -> Node:
    """Casting and sorting change no group's size."""
    while op_name(node) in ("_to_copy", "sort") or (is_getitem(node) and op_name(operands(node)[0]) == "sort"):
        node = operands(node)[0]
    return node


def _grouped_product(node: Node, placements: Mapping[Node, object]) -> Shard | None:
    """Sorted tokens times a matrix per group; or the derivative of that, if it is one operator."""
    tokens, matrices = placements[operands(node)[0]], operands(node)[1]
    if not isinstance(tokens, Shard) or tokens.sorted_by is None or tokens.index_range is not None or tokens.dim != 0:
        return None
    if len(tensor_type(matrices).shape) != 3 or placements[matrices] != REPLICATE:
        return None
    groups = [each for operand in operands(node) if isinstance(each := placements[operand], GroupSizes)]
    if len(groups) != 1 or not groups[0].are_ends:
        return None
    return tokens if are_equal(groups[0].keys, _keys(tokens.sorted_by)) else None


def are_equal(first: Node, second: Node) -> bool:
    """Whether they are computed alike from the same values, as by the two runs of a checkpoint."""
    pending, seen = [(first, second)], set()
    while pending:
        one, other = pair = pending.pop()
        if one is other or pair in seen:
            continue
        seen.add(pair)
        (call, reads), (other_call, other_reads) = _taken_apart(one), _taken_apart(other)
        if call != other_call or ctx_op(one) or is_eager(one) or (is_random(one) and info(one).draw is None):
            return False
        pending.extend(zip(reads, other_reads, strict=True))
    return True


def _taken_apart(node: Node) -> tuple[object, list[Node]]:
    """A call with gaps for its operands, and the operand of each gap."""
    reads: list[Node] = []

    def gap(operand: Node) -> Any:
        reads.append(operand)
        return ...

    return (node.target, info(node).draw, map_arg((node.args, node.kwargs), gap)), reads


def _moved(given: Mapping[str, Any], placements: Mapping[Node, object]) -> Shard | None:
    """`tokens[order]`, and `tokens[order] = values`."""
    index, *others = given["indices"] if "indices" in given else [given["index"]]
    table, order = placements[given["self"]], placements.get(index)
    if others or not isinstance(table, Shard) or not isinstance(order, Shard):
        return None
    dim, shape = given.get("dim", 0), tensor_type(given["self"]).shape
    if table != Shard(dim, sorted_by=order.target_sorted_by) or order.index_range != shape[dim]:
        return None
    if len(tensor_type(index).shape) != 1 or order.outer != 1:
        return None
    moved = Shard(dim, sorted_by=order.sorted_by)
    values = given.get("source", given.get("values"))
    if values is None:
        return moved
    return table if placements[values] == moved else None


def moves_from_another_order(node: Node, sharded: Mapping[Node, Shard]) -> bool:
    """Whether a move of tokens is given any of these in another order than its local indices are meant for."""
    if op_name(node) not in _MOVES:
        return False
    given = arguments(node)
    index, *others = given["indices"] if "indices" in given else [given["index"]]
    order = sharded.get(index)
    if others or order is None or order.index_range is None:
        return False
    moved: Any = given.get("source", given.get("values"))
    sorts = [(given["self"], order.target_sorted_by), (moved, order.sorted_by)]
    return any(
        operand in sharded and sharded[operand] != Shard(sharded[operand].dim, sorted_by=sort)
        for operand, sort in sorts
    )
