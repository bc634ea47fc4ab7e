"""Follow an axis through an operator, by the rules in `axis_rules.py`.

`shard_strategies` lists the ways to run a node shard by shard. For `y = mm(x, w)` there are three:

    x           w           y
    Shard(0)    Replicate   Shard(0)
    Replicate   Shard(1)    Shard(1)
    Shard(1)    Shard(0)    Partial

The sharding of a layer picks one by its result, on the way back from a loss to a weight. `result_placement` picks one
by its operands, on the way forward from the inputs, for any axis whose length is a symbol.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import sympy
import torch
from torch.fx import Node

from pipecompile.ir.graph import TensorType, info, result_types, tensor_type
from pipecompile.ir.operators import arguments, has_tag, is_getitem, op_name
from pipecompile.passes.analysis import index_rules
from pipecompile.passes.analysis.axis_labels import AxisLabels, Dims, OperatorCall, TensorArgument
from pipecompile.passes.analysis.axis_rules import ADDITIVE, LINEAR, POINTWISE, RULES, AxisRule
from pipecompile.passes.analysis.placements import (
    PARTIAL,
    REPLICATE,
    Partial,
    Placement,
    Shard,
    SymbolicAxis,
    quotient,
)


@dataclass(frozen=True)
class ShardStrategy:
    """If each shard runs the operator on operands that are placed so, then its results are placed so."""

    operands: Mapping[Node, Placement]
    results: tuple[Placement, ...]

    @property
    def sharded(self) -> dict[Node, int]:
        """The operands that are sharded, each with the dimension."""
        return {node: placement.dim for node, placement in self.operands.items() if isinstance(placement, Shard)}


def rule_for(node: Node) -> AxisRule | None:
    return RULES.get(op_name(node), POINTWISE if has_tag(node, torch.Tag.pointwise) else None)


def shard_strategies(node: Node) -> Iterator[ShardStrategy]:
    """One for each axis along which a node can run shard by shard."""
    rule = rule_for(node)
    if rule is None:
        return
    call = _call_of(node)
    labels = rule.labels(call) if call.results else None
    if labels is None:
        return
    for axis in dict.fromkeys(chain(*labels.results, *labels.operands)):
        strategy = None if axis is None else _strategy(call, labels, axis)
        if strategy is not None and (strategy.sharded or rule.shape_argument):
            yield strategy


def _call_of(node: Node) -> OperatorCall:
    given, operands = arguments(node), []
    for name, value in given.items():
        for item in value if isinstance(value, (list, tuple)) else [value]:
            if isinstance(item, Node):
                has_shape = isinstance(info(item).type, TensorType)
                operands.append(TensorArgument(name, item, tensor_type(item).shape if has_shape else ()))
    results = [result.shape for result in result_types(node)]
    if not results and op_name(node).endswith("_"):  # it writes into its first operand
        results = [operands[0].shape]
    return OperatorCall(given, operands, results)


def _strategy(call: OperatorCall, labels: AxisLabels, axis: Hashable) -> ShardStrategy | None:
    """None if the dimensions with this label differ in size, or if a tensor would need two placements."""
    is_reduced = not any(axis in dims for dims in labels.results)
    if is_reduced and labels.reduce_op is None:
        return None
    sizes = set()

    def placed(dims: Dims, shape: tuple[sympy.Expr, ...], otherwise: Placement) -> Placement:
        if axis not in dims:
            return otherwise
        sizes.add(shape[dims.index(axis)])
        return Shard(dims.index(axis))

    operands: dict[Node, Placement] = {}
    for operand, dims in zip(call.operands, labels.operands, strict=True):
        placement = placed(dims, operand.shape, PARTIAL if is_reduced and operand.name == labels.addend else REPLICATE)
        if operands.setdefault(operand.node, placement) != placement:
            return None
    unsharded = Partial(labels.reduce_op) if is_reduced and labels.reduce_op else REPLICATE
    results = tuple(placed(dims, shape, unsharded) for dims, shape in zip(labels.results, call.results, strict=True))
    return ShardStrategy(operands, results) if len(sizes) == 1 else None


def result_placement(node: Node, sharded: Mapping[Node, Shard], axis: SymbolicAxis) -> Shard | Partial | None:
    """The placement of a node's result, if these operands are sharded along an axis and the others are replicated.

    None if a shard's result may depend on other shards. Of several results, it is that of the first with the axis.
    """
    results = result_types(node)
    dims = [axis.dim(result) for result in results]
    if any(dim is None and axis.dims(result) for dim, result in zip(dims, results, strict=True)):
        return None
    dim = next((dim for dim in dims if dim is not None), None)
    if dim is None:
        return _reduced_placement(node, sharded)
    if is_getitem(node):
        (parent,) = sharded.values()
        return Shard(dim, parent.outer, sorted_by=parent.sorted_by)
    if op_name(node) == "reshape" and sharded:
        return _reshaped_placement(node, dim, sharded, axis)
    if op_name(node) == "repeat":
        return _repeated_placement(node, dim, sharded, axis)
    if (placement := index_rules.special_placement(node, dim, sharded, axis)) is not None:
        return placement

    expected = tuple(REPLICATE if dim is None else Shard(dim) for dim in dims)
    if not any(strategy.results == expected for strategy in _strategies_from(node, sharded)):
        return None
    layout = next(iter(sharded.values()), Shard(dim))
    if index_rules.keeps_local_indices(node):
        return replace(layout, dim=dim)
    return None if index_rules.has_local_indices(sharded) else Shard(dim, layout.outer, sorted_by=layout.sorted_by)


def _strategies_from(node: Node, sharded: Mapping[Node, Shard]) -> Iterator[ShardStrategy]:
    """Those for which exactly these operands are sharded, and all the others replicated."""
    if not index_rules.are_laid_out_alike(sharded):
        return
    dims = {operand: placement.dim for operand, placement in sharded.items()}
    for strategy in shard_strategies(node):
        if strategy.sharded == dims and PARTIAL not in strategy.operands.values():
            yield strategy


def _reduced_placement(node: Node, sharded: Mapping[Node, Shard]) -> Partial | None:
    if index_rules.has_local_indices(sharded):
        return None
    for strategy in _strategies_from(node, sharded):
        if isinstance(strategy.results[0], Partial):
            return strategy.results[0]
    return None


def _reshaped_placement(node: Node, dim: int, sharded: Mapping[Node, Shard], axis: SymbolicAxis) -> Shard | None:
    """A reshape may merge the axis with its neighbours, or take them off again. What lies outside it stays outside."""
    ((source, layout),) = sharded.items()
    before, after = tensor_type(source).shape, tensor_type(node).shape
    outer = quotient(sympy.Mul(*before[: layout.dim], layout.outer), sympy.Mul(*after[:dim]))
    if outer is None or axis.symbols_in(outer):
        return None
    inner = quotient(after[dim], axis.length_in(before[layout.dim]) * outer)
    if inner is None or axis.symbols_in(inner):
        return None
    if layout.sorted_by is not None and (after[dim] != before[layout.dim] or outer != 1):
        return None
    return replace(layout, dim=dim, outer=outer)


def _repeated_placement(node: Node, dim: int, sharded: Mapping[Node, Shard], axis: SymbolicAxis) -> Shard | None:
    """Copies of a sharded dimension lie outside the axis. Those of a replicated tensor are the same for each index."""
    if not sharded:
        return Shard(dim)
    (layout,) = sharded.values()
    copies = sympy.sympify(arguments(node)["repeats"][dim])
    if axis.symbols_in(copies) or (copies != 1 and (layout.sorted_by is not None or layout.index_range is not None)):
        return None
    return replace(layout, dim=dim, outer=copies * layout.outer)


def keeps_partial(node: Node, partials: Collection[Node]) -> bool | None:
    """Whether a node's result is partial if these operands are. None if no rule knows the operator."""
    name, given = op_name(node), arguments(node)
    if is_getitem(node):
        return True
    if name in ADDITIVE:
        if given.get("condition") in partials or not is_inexact(tensor_type(node)):  # an integer has no shares
            return name == "add" and len(partials) == len(node.args)
        return True
    if name not in LINEAR:
        return None
    if given.get("rounding_mode") or (name == "_to_copy" and not is_inexact(tensor_type(node))):
        return False
    uses = [argument for argument in node.args if isinstance(argument, Node) and argument in partials]
    return len(uses) == 1 and (name not in ("div", "index") or uses[0] is node.args[0])


def added_terms(node: Node) -> list[Any]:
    """The tensors and numbers that one of the ADDITIVE operators puts together."""
    terms = [arguments(node)[argument] for argument in ADDITIVE[op_name(node)]]
    return list(terms[0]) if isinstance(terms[0], (list, tuple)) else terms


def is_inexact(tensor: TensorType) -> bool:
    return tensor.dtype.is_floating_point or tensor.dtype.is_complex
