"""Turn the graph of the whole batch into the graph of a micro-batch, or find out why there is none."""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_aggregate

from pipecompile.capture.private import IntTrueDiv
from pipecompile.ir.graph import (
    Joint,
    Merge,
    Phase,
    TensorType,
    amend,
    ancestors,
    body,
    info,
    insert,
    label,
    method,
    operands,
    result_types,
    tensor_type,
)
from pipecompile.ir.operators import (
    arguments,
    is_getitem,
    is_random,
    op_name,
    remove_dead_nodes,
    set_argument,
    weight_free,
)
from pipecompile.ir.sizes import BATCH, ROWS, for_whole_batch, has_rows
from pipecompile.passes.count_labels import MEAN, NONE
from pipecompile.passes.row_rules import LOSSES, PRODUCTS, Rows, result_rows, row_axes, row_axis, same_layout

aten = torch.ops.aten
SHARE = IntTrueDiv(ROWS, BATCH)

_LINEAR = frozenset(
    {"reshape", "t", "transpose", "permute", "unsqueeze", "expand", "select", "slice", "unbind", "clone"}
    | {"_to_copy", "neg", "sum", "mean", "mul", "div", "mm", "bmm", "mv", "dot"}
)
"""Linear in one operand while the others are held fixed."""
_ADDITIVE = {
    "add": ("self", "other"),
    "sub": ("self", "other"),
    "rsub": ("self", "other"),
    "where": ("self", "other"),
    "cat": ("tensors",),
    "stack": ("tensors",),
    "slice_scatter": ("self", "src"),
    "select_scatter": ("self", "src"),
}
"""Linear in all of these arguments together."""
_SHAPE_ARGUMENTS = ("size", "shape", "sizes", "input_size", "input_sizes", "self_size", "repeats", "stride", "N")


class Kind(enum.Enum):
    """How a value without rows relates to the whole batch's value. One with rows has a `Rows` as its kind."""

    SHARED = enum.auto()
    """Each micro-batch has the whole batch's value."""
    PARTIAL = enum.auto()
    """The micro-batches' values add up to it."""
    WHOLE = enum.auto()
    """It exists only for the whole batch, in `prepare`."""


class _MixesRowsError(Exception):
    pass


def split_batch(joint: Joint) -> Joint:
    """Make the micro-batches' losses and gradients add up to exactly those of the whole batch.

    count = sum(mask); loss = sum(errors * mask) / count + mean(x) + penalty(w)
    becomes   prepare: count = sum(whole mask)
              forward: loss = sum(errors * mask) / count + mean(x) * b/batch + penalty(w) * b/batch

    If rows interact, the graph stays as it is and `unsplittable` says where.
    """
    splitter = _Splitter(joint)
    try:
        if joint.unsplittable is None:
            for node in body(joint.graph):
                splitter.visit(node)
    except _MixesRowsError as error:
        return replace(joint, unsplittable=str(error))
    splitter.apply()
    remove_dead_nodes(joint.graph)
    return replace(joint, merges=splitter.merges)


class _Splitter:
    """Finds the kind of every value, and collects the edits to make once all are known to be fine."""

    def __init__(self, joint: Joint) -> None:
        self.kinds: dict[Node, Kind | Rows] = {}
        self.merges: dict[int, Merge] = {}
        self._split_inputs = joint.split_inputs
        self._weight_free = weight_free(joint.graph)
        self._hoisted: list[Node] = []
        self._scalings: list[Callable[[], Any]] = []

    def visit(self, node: Node) -> None:
        kind = self._context_kind(node) if method(node) else self._operator_kind(node)
        is_gradient = kind is Kind.PARTIAL and info(node).by_autograd and op_name(node) != "mean"  # large, and linear
        if node in self._weight_free and not method(node) and kind in (None, Kind.PARTIAL) and not is_gradient:
            kind = self._prepared_kind(node)
        elif kind is None:
            what = f"the update of {label(node)}" if method(node) == "update" else op_name(node)
            raise _MixesRowsError(f"{what} at {info(node).origin} may mix the rows of the batch")
        self.kinds[node] = kind

    def apply(self) -> None:
        _hoist(self._hoisted)
        for node, kind in self.kinds.items():
            if not (isinstance(kind, Rows) and op_name(node) == "arange"):
                _use_whole_batch_size(node, gives_rows=isinstance(kind, Rows))
        for scale in self._scalings:
            scale()

    def _context_kind(self, node: Node) -> Kind | Rows | None:
        if not operands(node):
            axes = row_axes(tensor_type(node))
            is_split = method(node) == "input" and label(node) in self._split_inputs
            return (Rows(0) if is_split else Kind.SHARED) if axes == [0] * is_split else None
        kind = self.kinds[operands(node)[0]]
        if kind is Kind.SHARED and method(node) != "accumulate" and any(map(is_random, ancestors([node]))):
            return None  # each micro-batch draws its own, so there is no one value to return or to keep
        if method(node) == "output" and kind is not Kind.WHOLE:
            if isinstance(kind, Rows):
                self.merges[label(node)] = Merge("concatenate", kind.axis, kind.outer)
                return None if kind.numbers else kind
            self.merges[label(node)] = Merge("sum" if kind is Kind.PARTIAL else "first")
            return kind
        if method(node) == "accumulate" and kind is Kind.SHARED:
            self._scalings.append(lambda: node.update_arg(2, _share_of(node.args[2], node)))
            return kind
        return kind if kind is (Kind.PARTIAL if method(node) == "accumulate" else Kind.SHARED) else None

    def _operator_kind(self, node: Node) -> Kind | Rows | None:
        kinds = {operand: self.kinds[operand] for operand in operands(node)}
        rows = {operand: kind for operand, kind in kinds.items() if isinstance(kind, Rows)}
        gives_rows = any(map(row_axes, result_types(node)))
        if Kind.WHOLE in kinds.values():
            return None
        if is_getitem(node) and rows:
            return self._part_kind(node, *rows.values())
        if Kind.PARTIAL in kinds.values():
            return Kind.PARTIAL if not rows and not gives_rows and self._is_linear(node, kinds) else None
        if not rows and not gives_rows:
            return Kind.SHARED
        kind = self._rows_kind(node, rows) if gives_rows else self._reduced_kind(node, rows)
        if kind is not None and rows and node not in self._weight_free:
            self._rescale_mean(node, kind)
        return kind

    def _part_kind(self, node: Node, parent: Rows) -> Kind | Rows | None:
        """A result without rows is a weight's gradient in the backward pass, and a seed or the like otherwise."""
        if row_axes(tensor_type(node)):
            axis = row_axis(tensor_type(node))
            return None if axis is None else Rows(axis, parent.outer)
        return Kind.PARTIAL if op_name(operands(node)[0]).endswith("backward") else Kind.SHARED

    def _rows_kind(self, node: Node, rows: dict[Node, Rows]) -> Rows | None:
        layout = result_rows(node, rows)
        if layout is not None or not info(node).by_autograd:
            return layout
        # The derivative of operators that keep rows apart keeps them apart too, whatever it is made of.
        axis = row_axis(next(result for result in result_types(node) if row_axes(result)))
        return None if axis is None else Rows(axis)

    def _reduced_kind(self, node: Node, rows: dict[Node, Rows]) -> Kind | None:
        name = op_name(node)
        if not result_types(node):
            return Kind.SHARED  # an assertion, which holds for the batch if it holds for each part
        if info(node).by_autograd:
            return Kind.PARTIAL
        if not same_layout(rows) or any(layout.numbers for layout in rows.values()):
            return None
        if name in PRODUCTS and name.startswith(("add", "badd")):
            return None
        return Kind.PARTIAL if name in ("sum", "mean", "nansum", *PRODUCTS, *LOSSES) else None

    def _rescale_mean(self, node: Node, kind: Kind | Rows) -> None:
        """An operator that divides by its own number of elements gets the micro-batch's share of the rows."""
        name, reduction = op_name(node), arguments(node).get("reduction", NONE)
        if kind is Kind.PARTIAL and (name == "mean" or reduction == MEAN):
            self._scalings.append(partial(self._scale_result, node))
        elif reduction == MEAN and name.endswith("backward") and not name.startswith("nll_loss"):
            self._scalings.append(lambda: node.update_arg(0, _share_of(node.args[0], node)))

    def _scale_result(self, node: Node) -> None:
        scaled = _share_of(node, node.next)
        scaled.meta["info"] = info(node)
        node.replace_all_uses_with(scaled, delete_user_cb=lambda user: user is not scaled)
        self.kinds[scaled] = Kind.PARTIAL

    def _is_linear(self, node: Node, kinds: dict[Node, Kind | Rows]) -> bool:
        name, given = op_name(node), arguments(node)
        partials = [operand for operand, kind in kinds.items() if kind is Kind.PARTIAL]
        if is_getitem(node):
            return True
        if name in _ADDITIVE:
            if given.get("condition") in partials or not _is_inexact(tensor_type(node)):
                return len(partials) == len(node.args) and name == "add"
            self._scalings.extend(partial(self._share_terms, node, argument) for argument in _ADDITIVE[name])
            return True
        if name in _LINEAR:
            uses = [argument for argument in node.args if argument in partials]
            rounds = given.get("rounding_mode") or (name == "_to_copy" and not _is_inexact(tensor_type(node)))
            return len(uses) == 1 and not rounds and (name != "div" or node.args[0] in partials)
        # PyTorch's derivative formulas are linear in the gradient, if that is all the gradient that they are given.
        # One that packs the gradient together with other values, as matrix_exp's does, is not linear in the pack.
        others = [operand for operand in kinds if operand not in partials]
        is_packed = any(
            map(self._packs_other_values, ancestors(partials, skip=lambda each: self.kinds[each] is not Kind.PARTIAL))
        )
        return info(node).by_autograd and not is_packed and not any(map(self._is_shared_gradient, others))

    def _packs_other_values(self, node: Node) -> bool:
        if op_name(node) not in _ADDITIVE or not info(node).phase.is_backward:
            return False
        terms = [arguments(node)[argument] for argument in _ADDITIVE[op_name(node)]]
        terms = list(terms[0]) if isinstance(terms[0], (list, tuple)) else terms
        shared = [term for term in terms if isinstance(term, Node) and self.kinds[term] is not Kind.PARTIAL]
        sources = (method(each) for term in shared if not self._is_shared_gradient(term) for each in ancestors([term]))
        return any(sources)

    def _is_shared_gradient(self, node: Node) -> bool:
        return info(node).phase.is_backward and any(
            op_name(ancestor) == "ones" and info(ancestor).phase.is_backward for ancestor in ancestors([node])
        )

    def _share_terms(self, node: Node, argument: str) -> None:
        """Among terms that are partial sums, a shared one would be counted once per micro-batch."""

        def term(value: Any) -> Any:
            if isinstance(value, Node):
                return value if self.kinds.get(value) is Kind.PARTIAL else _share_of(value, node)
            return value and SHARE * for_whole_batch(value)

        set_argument(node, argument, map_aggregate(arguments(node)[argument], term))

    def _prepared_kind(self, node: Node) -> Kind | Rows:
        """What mixes rows but needs no parameter is computed on the whole batch before the step."""
        result = info(node).type
        if not isinstance(result, TensorType) or (row_axes(result) and row_axis(result) is None):
            return Kind.WHOLE
        self._hoisted.append(node)
        axis = row_axis(result)
        return Kind.SHARED if axis is None else Rows(axis)


def _hoist(nodes: list[Node]) -> None:
    """Replace nodes by copies that run, with all that they read, in `prepare`."""
    copies: dict[Node, Node] = {}
    for node in ancestors(nodes):
        with node.graph.inserting_before(node):
            copy = copies[node] = node.graph.node_copy(node, lambda operand: copies.get(operand, operand))
        copy.args, copy.kwargs = map_aggregate((copy.args, copy.kwargs), for_whole_batch)
        amend(copy, phase=Phase.PREPARE)
    for node in nodes:
        node.replace_all_uses_with(copies[node])


def _use_whole_batch_size(node: Node, gives_rows: bool) -> None:
    """In a shape `b` means the micro-batch's rows. As a number, as in `total / b`, it means the whole batch's."""
    for name, value in arguments(node).items():
        values = value if isinstance(value, (list, tuple)) else [value]
        if any(map(has_rows, values)) and not (gives_rows and name in _SHAPE_ARGUMENTS):
            set_argument(node, name, map_aggregate(value, for_whole_batch))


def _share_of(value: Any, before: Node) -> Node:
    result = tensor_type(value)
    dtype = result.dtype if _is_inexact(result) else torch.get_default_dtype()
    return insert(before, aten.mul.Tensor, (value, SHARE), result.dense(dtype=dtype))


def _is_inexact(tensor: TensorType) -> bool:
    return tensor.dtype.is_floating_point or tensor.dtype.is_complex
