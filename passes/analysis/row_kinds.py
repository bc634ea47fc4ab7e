"""Find out how each value of a micro-batch relates to the whole batch's, or that it does not."""

from __future__ import annotations

import enum
from typing import Any

from torch.fx import Node

from pipecompile.ir.ctx import Op
from pipecompile.ir.graph import (
    LOSS_GRADIENT,
    CrossSample,
    Joint,
    TensorType,
    ancestors,
    body,
    ctx_key,
    ctx_op,
    info,
    is_eager,
    operands,
    result_types,
    tensor_type,
)
from pipecompile.ir.operators import arguments, has_effect, is_getitem, op_name, weight_free
from pipecompile.ir.sizes import ROWS, row_symbols
from pipecompile.ops.running_statistics import is_pooled
from pipecompile.passes.analysis.routing_rules import Groups, routed_kind
from pipecompile.passes.analysis.row_rules import LOSSES, PRODUCTS, Rows, result_rows, row_axes, row_axis, same_layout

_LINEAR = frozenset(
    {"reshape", "t", "transpose", "permute", "unsqueeze", "expand", "select", "slice", "unbind", "clone"}
    | {"_to_copy", "neg", "sum", "mean", "mul", "div", "mm", "bmm", "mv", "dot"}
)
"""Linear in one operand while the others are held fixed."""
ADDITIVE = {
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


class Kind(enum.Enum):
    """Of a value without rows. One with rows has a `Rows` as its kind."""

    SHARED = enum.auto()
    """Each micro-batch has the whole batch's value."""
    PARTIAL = enum.auto()
    """The micro-batches' values add up to it."""
    WHOLE = enum.auto()
    """It exists only for the whole batch, in `prepare`."""
    LATE = enum.auto()
    """It exists only for the whole batch, in the epilogue."""
    OWN = enum.auto()
    """Each micro-batch has a value of its own: batch norm's statistics, and what is only asserted."""


class CrossSampleError(Exception):
    pass


class RowKinds:
    """Raises MixesRowsError unless micro-batches can add up to the whole batch, but for what `cross_sample` says."""

    def __init__(self, joint: Joint) -> None:
        self.of: dict[Node, Kind | Rows | Groups] = {}
        self.hoisted: list[Node] = []
        """What mixes rows but needs no parameter, and so is computed on the whole batch before the step."""
        self.cross_sample: CrossSample | None = None
        self._joint, nodes = joint, body(joint.graph)
        self.weight_free = weight_free(joint.graph)
        sinks = [node for node in nodes if ctx_op(node) and has_effect(node)]
        self._used = set(ancestors(sinks))
        urgent = (node for node in sinks if ctx_op(node) is Op.ACCUMULATE or ctx_key(node) == 0 or not joint.trains)
        self._urgent = set(ancestors(urgent))
        """What the loss and the gradients need. PyTorch's derivatives are trusted, so their forward must pass."""
        for node in nodes:
            self.of[node] = self._kind(node)

    def _kind(self, node: Node) -> Kind | Rows | Groups:
        kinds = {operand: self.of[operand] for operand in operands(node)}
        is_free = node in self.weight_free and not ctx_op(node)
        if Kind.LATE in kinds.values() or is_pooled(node):
            return Kind.LATE
        if node not in self._used and not is_free and not ctx_op(node) and Kind.WHOLE not in kinds.values():
            return Kind.OWN
        kind = self._context_kind(node) if ctx_op(node) else self._operator_kind(node, kinds)
        is_gradient = kind is Kind.PARTIAL and info(node).by_autograd and op_name(node) != "mean"  # large, and linear
        if is_free and kind in (None, Kind.PARTIAL) and not is_gradient:
            return self._prepared_kind(node)
        if kind is None and (
            node in self._urgent or is_eager(node) or is_getitem(node) or not all(map(_can_merge, kinds.values()))
        ):
            what = f"the update of {ctx_key(node)}" if ctx_op(node) is Op.UPDATE else op_name(node)
            maker = operands(node)[0] if is_getitem(node) else node
            what = f"{ctx_key(maker)}, which runs eagerly," if is_eager(maker) else f"{what} at {info(node).origin}"
            raise CrossSampleError(f"{what} may mix the rows of the batch")
        return Kind.LATE if kind is None else kind

    def _context_kind(self, node: Node) -> Any:
        if not operands(node):
            axis = self._joint.split_inputs.get(ctx_key(node)) if ctx_op(node) is Op.INPUT else None
            if row_axes(tensor_type(node)) != ([] if axis is None else [axis]):
                raise CrossSampleError(f"the shape of {ctx_key(node)} follows the number of rows")
            return Kind.SHARED if axis is None else Rows(axis)
        kind = self.of[operands(node)[0]]
        if ctx_op(node) is Op.UPDATE:
            return kind if kind is Kind.SHARED else None
        if ctx_op(node) is Op.ACCUMULATE:
            return kind if kind in (Kind.SHARED, Kind.PARTIAL) else None
        return kind if _can_merge(kind) else None

    def _operator_kind(self, node: Node, kinds: dict[Node, Any]) -> Any:
        rows = {operand: kind for operand, kind in kinds.items() if isinstance(kind, Rows)}
        gives_rows = any(map(row_axes, result_types(node)))
        if Kind.WHOLE in kinds.values():
            return None
        if is_eager(node):
            return self._eager_kind(node, kinds, rows)
        if not info(node).by_autograd:
            if (routed := routed_kind(node, kinds)) is not None:
                return routed
            if Kind.OWN in kinds.values() or any(isinstance(kind, Groups) for kind in kinds.values()):
                return None
        if is_getitem(node) and rows:
            return self._part_kind(node, *rows.values())
        if Kind.PARTIAL in kinds.values():
            return Kind.PARTIAL if not rows and not gives_rows and self._is_linear(node, kinds) else None
        if not rows and not gives_rows:
            return None if Kind.OWN in kinds.values() else Kind.SHARED
        if _is_batch_norm(node) and list(rows) == [node.args[0]] and self._joint.trains:
            return self._normalized_kind(node, *rows.values())
        if not gives_rows:
            return self._reduced_kind(node, rows)
        if (layout := result_rows(node, rows)) is not None or not info(node).by_autograd:
            return layout
        # The derivative of operators that keep rows apart keeps them apart too, whatever it is made of.
        axis = row_axis(next(result for result in result_types(node) if row_axes(result)))
        return None if axis is None else Rows(axis)

    def _part_kind(self, node: Node, parent: Rows) -> Kind | Rows | None:
        """A result without rows is a weight's gradient in the backward pass, and a seed or the like otherwise."""
        maker = operands(node)[0]
        if row_axes(tensor_type(node)):
            axis = row_axis(tensor_type(node))
            return None if axis is None else Rows(axis, parent.outer, order=parent.order)
        if op_name(maker).endswith("backward"):
            return Kind.PARTIAL
        if is_eager(maker):
            return Kind.SHARED if self._joint.eager[ctx_key(maker)].shares_results else None
        return Kind.OWN if _is_batch_norm(maker) else Kind.SHARED

    def _normalized_kind(self, node: Node, layout: Rows) -> Rows | None:
        x = tensor_type(operands(node)[0])
        if op_name(node).endswith("functional") or row_symbols(x.numel) != {ROWS}:
            return None
        least_rows = max(1 + (x.numel / x.shape[1] == ROWS), self.cross_sample.least_rows if self.cross_sample else 1)
        reason = (
            self.cross_sample.reason
            if self.cross_sample
            else f"batch_norm at {info(node).origin} mixes the rows of the batch"
        )
        self.cross_sample = CrossSample(
            reason, self.cross_sample.scope if self.cross_sample else "statistics", least_rows
        )
        return layout

    def _eager_kind(self, node: Node, kinds: dict[Node, Any], rows: dict[Node, Rows]) -> Kind | Rows | None:
        """The module has been tried on blocks of whole rows."""
        call = self._joint.eager[ctx_key(node)]
        if Op(node.target) is Op.EAGER_BACKWARD:
            gradients: Any = node.args[3]
            given = [kinds[each] for each in gradients if each is not None]
            if rows:
                return None if Kind.SHARED in given or Kind.PARTIAL in given else Rows(0)
            return given[0] if len(set(given)) == 1 else None
        if any(kind is not Kind.SHARED and kind != Rows(getattr(kind, "axis", 0)) for kind in kinds.values()):
            return None
        if not rows and not any(map(row_axes, result_types(node))):
            return Kind.SHARED if call.shares_results else None
        if call.mixes_rows and not self._joint.trains:
            return None
        if call.mixes_rows and (self.cross_sample is None or self.cross_sample.scope == "statistics"):
            reason = f"{ctx_key(node)} runs eagerly, as {call.cause}, and may mix the rows of the batch"
            self.cross_sample = CrossSample(reason, "module", self.cross_sample.least_rows if self.cross_sample else 1)
        return Rows(0)

    def _reduced_kind(self, node: Node, rows: dict[Node, Rows]) -> Kind | None:
        name = op_name(node)
        if not result_types(node):
            return Kind.SHARED  # an assertion, which holds for the batch if it holds for each part
        if info(node).by_autograd:
            return Kind.PARTIAL
        if not same_layout(rows) or any(layout.numbers is not None for layout in rows.values()):
            return None
        if name in PRODUCTS and name.startswith(("add", "badd")):
            return None
        return Kind.PARTIAL if name in ("sum", "mean", "nansum", *PRODUCTS, *LOSSES) else None

    def _is_linear(self, node: Node, kinds: dict[Node, Any]) -> bool:
        name, given = op_name(node), arguments(node)
        partials = [operand for operand, kind in kinds.items() if kind is Kind.PARTIAL]
        if is_getitem(node):
            return True
        if name in ADDITIVE:
            if given.get("condition") in partials or not is_inexact(tensor_type(node)):
                return len(partials) == len(node.args) and name == "add"
            return True
        if name in _LINEAR:
            uses = [argument for argument in node.args if argument in partials]
            rounds = given.get("rounding_mode") or (name == "_to_copy" and not is_inexact(tensor_type(node)))
            return len(uses) == 1 and not rounds and (name != "div" or node.args[0] in partials)
        # PyTorch's derivative formulas are linear in the gradient, if that is all the gradient that they are given.
        # One that packs the gradient together with other values, as matrix_exp's does, is not linear in the pack.
        others = [operand for operand in kinds if operand not in partials]
        terms = ancestors(partials, skip=lambda each: self.of[each] is not Kind.PARTIAL)
        is_packed = any(map(self._packs_other_values, terms))
        return info(node).by_autograd and not is_packed and not any(map(_is_gradient, others))

    def _packs_other_values(self, node: Node) -> bool:
        if op_name(node) not in ADDITIVE or not info(node).phase.is_backward:
            return False
        terms = [arguments(node)[argument] for argument in ADDITIVE[op_name(node)]]
        terms = list(terms[0]) if isinstance(terms[0], (list, tuple)) else terms
        shared = [term for term in terms if isinstance(term, Node) and self.of[term] is not Kind.PARTIAL]
        return any(ctx_op(each) for term in shared if not _is_gradient(term) for each in ancestors([term]))

    def _prepared_kind(self, node: Node) -> Kind | Rows:
        result = info(node).type
        if not isinstance(result, TensorType):
            return Kind.WHOLE
        axis = row_axis(result)
        if row_axes(result) and (axis is None or row_symbols(result.shape[axis]) != {ROWS}):
            return Kind.WHOLE
        self.hoisted.append(node)
        return Kind.SHARED if axis is None else Rows(axis)


def is_inexact(tensor: TensorType) -> bool:
    return tensor.dtype.is_floating_point or tensor.dtype.is_complex


def _can_merge(kind: Any) -> bool:
    if isinstance(kind, Rows):
        return kind.numbers is None and kind.order is None
    return kind in (Kind.SHARED, Kind.PARTIAL)


def _is_batch_norm(node: Node) -> bool:
    """In training, and not as instance norm, whose rows pose as channels."""
    is_norm = op_name(node).startswith("_native_batch_norm_legit") and arguments(node).get("training")
    return bool(is_norm) and row_axis(tensor_type(operands(node)[0])) != 1


def _is_gradient(node: Node) -> bool:
    reached = ancestors([node], skip=lambda each: not info(each).phase.is_backward)
    return any(ctx_op(each) is Op.INPUT and ctx_key(each) == LOSS_GRADIENT for each in reached)
