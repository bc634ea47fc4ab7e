"""Find the coupled part of a step: the operators that mix rows, all that follows them, and their derivatives.

    loss = cross_entropy(images @ texts.T, arange(b))     the product and the loss are coupled, the two towers are not

The rest of the graph is the *body*, and is placed as `batch_axis.py` says. A coupled node has the placement with which
the body sees it. There are two ways to run the coupled nodes, and each has a class here:

    WholeBatchCoupling   once, on values that are gathered from all micro-batches: exact
    LocalCoupling        in each micro-batch, as if that were the batch
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from functools import cached_property

import sympy
from torch.fx import Node

from pipecompile.ir.ctx import SOURCES, Op
from pipecompile.ir.eager import EagerCall
from pipecompile.ir.graph import (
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
from pipecompile.ir.operators import arguments, is_getitem, is_random, is_view, op_name, storage_of
from pipecompile.ir.sizes import ROWS, concrete
from pipecompile.ops.running_statistics import is_pooled
from pipecompile.passes.analysis.axis_rules import ADDITIVE, is_mask
from pipecompile.passes.analysis.batch_axis import (
    BatchPlacement,
    BatchPlacements,
    CrossSampleError,
    OnlyIn,
    can_merge,
    is_batch_norm,
    is_gradient,
    rows_as_numbers,
    sharded_sizes,
)
from pipecompile.passes.analysis.follow_axis import is_inexact
from pipecompile.passes.analysis.index_rules import hands_out_features
from pipecompile.passes.analysis.placements import BATCH_AXIS, PARTIAL, REPLICATE, Shard

_CUTS = ("slice", "select", "split", "split_with_sizes", "reshape")


class Coupling(BatchPlacements):
    """Raises CrossSampleError only if the coupled part cannot be told apart from the body."""

    def __init__(self, joint: Joint) -> None:
        self.coupled: set[Node] = set()
        self.repeated: set[Node] = set()
        """The body's nodes that the coupled part computes again for itself, since it cannot use their values."""
        self.reason = ""
        """Where rows are first mixed."""
        self._positions: set[int] = set()
        """Those whose derivatives are coupled."""
        self._outer: dict[sympy.Expr, sympy.Expr] = {}
        """By the size of a sharded dimension that the coupled part reads, its layout. A gradient gets the same."""
        self._forward: dict[int, list[Node]] = defaultdict(list)
        for node in body(joint.graph):
            if not info(node).phase.is_backward and not ctx_op(node):
                self._forward[info(node).position].append(node)
        try:
            super().__init__(joint)
            self._check()
        except CrossSampleError as error:
            raise CrossSampleError(self.reason or str(error)) from None

    @cached_property
    def weights(self) -> int:
        """How many elements of parameters, or of what is made from them alone, the coupled part reads."""
        inside = self.coupled | self.repeated
        read = {storage_of(operand) for node in inside for operand in operands(node) if operand not in inside}
        weights = (node for node in read - self.weight_free if self.of[node] == REPLICATE)
        return sum(concrete(result.numel, self._joint.sizes) for node in weights for result in result_types(node))

    def _place(self, node: Node) -> BatchPlacement:
        if not self.coupled.isdisjoint(operands(node)):
            self.weight_free.discard(node)
        if not (self.coupled and self._follows_coupling(node)):
            try:
                return super()._place(node)
            except CrossSampleError as error:
                self.reason = self.reason or str(error)
                if ctx_op(node) is Op.INPUT:  # such as a matrix of targets, with a row and a column for each sample
                    return OnlyIn.PREPARE
        return self._couple(node)

    def _follows_coupling(self, node: Node) -> bool:
        coupled = [operand for operand in operands(node) if operand in self.coupled]
        if not info(node).phase.is_backward:
            return bool(coupled) and not self._returns_to_body(node)
        if ctx_op(node):
            return False
        if any(self.of[operand] is OnlyIn.COUPLED for operand in coupled):
            return True
        from_body = (each for each in operands(node) if each not in self.coupled and each not in self.weight_free)
        joins_gradients = op_name(node) == "add" and any(info(each).phase.is_backward for each in from_body)
        return info(node).position in self._positions and not joins_gradients

    def _is_trusted(self, node: Node) -> bool:
        """Nor where a value of the coupled part's gets its rows back, as by a reshape."""
        reads_rows = any(isinstance(self.of[operand], Shard) for operand in operands(node))
        is_body = info(node).position not in self._positions and (reads_rows or self.coupled.isdisjoint(operands(node)))
        return is_body and super()._is_trusted(node)

    def _is_uniform(self, node: Node, sizes: set[sympy.Expr]) -> bool:
        return node not in self.coupled and super()._is_uniform(node, sizes)

    def _couple(self, node: Node) -> BatchPlacement:
        if ctx_op(node) is Op.ACCUMULATE:
            raise CrossSampleError(f"the gradient of {ctx_key(node)} has the rows of the batch")
        self.coupled.add(node)
        self.weight_free.discard(node)
        needed = ancestors([node], skip=lambda each: each in self.coupled or each in self.repeated or self._takes(each))
        self.repeated.update(needed[:-1])
        for each in needed:
            if each is node or each not in self.weight_free:
                self._couple_derivative(each)
            for operand in operands(each):
                if isinstance(layout := self.of[operand], Shard) and operand not in self.repeated:
                    self._outer.update(dict.fromkeys(sharded_sizes(operand), layout.outer))
        return self._seen_from_body(node)

    def _couple_derivative(self, node: Node) -> None:
        """A view that was written to is made again just before it is read, and the reader's derivative is there.

        Those nodes may have been removed since.
        """
        if ctx_op(node) or (info(node).phase.is_backward and info(node).by_autograd):
            return
        position = info(node).position
        self._positions.add(position)
        while position and all(_only_refreshes(earlier, node) for earlier in self._forward[position - 1]):
            position -= 1
            self._positions.add(position)

    def _seen_from_body(self, node: Node) -> BatchPlacement:
        value = info(node).type
        if not isinstance(value, TensorType):
            return OnlyIn.COUPLED
        if not BATCH_AXIS.dims(value):
            return REPLICATE
        dim = BATCH_AXIS.dim(value)
        return OnlyIn.COUPLED if dim is None else Shard(dim, self._outer.get(value.shape[dim], sympy.S.One))

    def _needed_by_body(self) -> list[Node]:
        """The body's nodes that still have to run: for its own sinks, or because the coupled part reads them."""
        inside = self.coupled | self.repeated
        read = (operand for node in inside for operand in operands(node) if operand not in inside)
        sinks = (node for node in self.of if ctx_op(node) not in (None, *SOURCES) and node not in self.coupled)
        return ancestors([*read, *sinks], skip=self.coupled.__contains__)

    def _takes(self, node: Node) -> bool:
        """Whether the coupled part can use the body's value of a node."""
        raise NotImplementedError

    def _returns_to_body(self, node: Node) -> bool:
        """Whether a forward node that reads a coupled one belongs to the body."""
        raise NotImplementedError

    def _check(self) -> None:
        raise NotImplementedError


class WholeBatchCoupling(Coupling):
    def __init__(self, joint: Joint, couples_modules: bool) -> None:
        """Unless it `couples_modules`, an eager module that mixes rows sees each micro-batch by itself."""
        self._couples_modules = couples_modules
        super().__init__(joint)

    def _runs_by_microbatch(self, call: EagerCall) -> bool:
        return not (call.mixes_rows and self._couples_modules) and super()._runs_by_microbatch(call)

    def _takes(self, node: Node) -> bool:
        """The driver gathers tensors of the forward pass. What needs no weight is made again from the whole batch."""
        if info(node).phase.is_backward or node in self.weight_free or not isinstance(info(node).type, TensorType):
            return False
        is_seed = is_getitem(node) and self.of[node] == REPLICATE and _differs_on_whole_batch(operands(node)[0])
        return can_merge(self.of[node]) and (not is_seed or is_eager(operands(node)[0]))

    def _returns_to_body(self, node: Node) -> bool:
        return False

    def _check(self) -> None:
        """No operator may run on both sides whose result, or whose derivative's, depends on the side."""
        inside = self.coupled | self.repeated
        in_body = {_identity(node) for node in self._needed_by_body() if _differs_on_whole_batch(node)}
        for node in inside:
            if is_pooled(node) or (_differs_on_whole_batch(node) and _identity(node) in in_body):
                raise CrossSampleError(self.reason)


class LocalCoupling(Coupling):
    """A coupled term reaches back as far as its values depend on the size of the batch, so it has its own counts."""

    def __init__(self, joint: Joint) -> None:
        self._follows_batch: set[Node] = set()
        super().__init__(joint)

    def _place(self, node: Node) -> BatchPlacement:
        placement = super()._place(node)
        if self._depends_on_batch(node, placement) or not self._follows_batch.isdisjoint(operands(node)):
            self._follows_batch.add(node)
        return placement

    def _depends_on_batch(self, node: Node, placement: BatchPlacement) -> bool:
        """Rows that were joined, as by `cat`, come to a micro-batch in another order than it would give them."""
        if node in self.hoisted[-1:]:
            given = set().union(*map(sharded_sizes, operands(node)))
            return not isinstance(placement, Shard) or not (sharded_sizes(node) <= given or not given)
        return placement == PARTIAL or bool(rows_as_numbers(node, isinstance(placement, Shard)))

    def _takes(self, node: Node) -> bool:
        if info(node).phase.is_backward and is_gradient(node):
            return True
        return node not in self.weight_free and node not in self._follows_batch

    def _returns_to_body(self, node: Node) -> bool:
        """A coupled term ends where it is added to an exact one, or stacked with it to be summed."""
        given: Mapping[Node, BatchPlacement] = {operand: self.of[operand] for operand in operands(node)}
        is_sum = op_name(node) in ADDITIVE and set(given.values()) == {PARTIAL, REPLICATE}
        return is_pooled(node) or OnlyIn.EPILOGUE in given.values() or is_sum

    def _seen_from_body(self, node: Node) -> BatchPlacement:
        """A micro-batch's gradient without rows is its share of a weight's."""
        placement = super()._seen_from_body(node)
        return PARTIAL if placement == REPLICATE and info(node).phase.is_backward else placement

    def _check(self) -> None:
        """A buffer changes once per step. And a value that is repeated has one derivative, so it serves one side."""
        inside = self.coupled | self.repeated
        if any(map(hands_out_features, self.coupled)):  # each micro-batch would begin again at the first image
            raise CrossSampleError(self.reason)
        if any(map(self._selects_by_other_rows, inside)) or any(map(_cuts_rows_into_blocks, inside)):
            raise CrossSampleError(self.reason)
        for node in inside:
            has_derivative = node not in self.weight_free and any(map(is_inexact, result_types(node)))
            is_shared = has_derivative and any(user in self._urgent and user not in inside for user in node.users)
            reads_prepared = any(self.of[each] is OnlyIn.PREPARE and each not in inside for each in operands(node))
            is_square_input = ctx_op(node) is Op.INPUT and len(BATCH_AXIS.dims(tensor_type(node))) > 1
            if ctx_op(node) is Op.UPDATE or (node in self.repeated and is_shared) or reads_prepared or is_square_input:
                raise CrossSampleError(self.reason)
        for node, placement in self.of.items():
            if placement is OnlyIn.EPILOGUE and not is_pooled(node) and not self.coupled.isdisjoint(operands(node)):
                raise CrossSampleError(self.reason)

    def _selects_by_other_rows(self, node: Node) -> bool:
        """What a mask selects in each row is counted on the whole batch. A micro-batch's own mask has to agree."""
        masks = operands(node) if op_name(node) == "nonzero" else []
        if op_name(node) == "index":
            masks = list(filter(is_mask, arguments(node)["indices"]))
        return any(self.of.get(each) is OnlyIn.PREPARE or each in self.hoisted for each in ancestors(masks))


def _cuts_rows_into_blocks(node: Node) -> bool:
    """As `logps[:n]`, `chunk(2)` and `view(2, -1)` do with stacked pairs. A micro-batch's halves are no such pairs."""
    if info(node).phase.is_backward or op_name(node) not in _CUTS:
        return False
    shape = tensor_type(operands(node)[0]).shape
    if ROWS not in shape or (op_name(node) == "slice" and arguments(node)["step"] != 1):
        return False
    dim = shape.index(ROWS)
    if op_name(node) == "reshape":
        result = tensor_type(node)
        return any(each > dim and not (result.shape[each] / ROWS).is_integer for each in BATCH_AXIS.dims(result))
    return any(result.shape.count(ROWS) < shape.count(ROWS) for result in result_types(node))


def _only_refreshes(node: Node, reader: Node) -> bool:
    is_refresh = is_view(node) or op_name(node).endswith("_scatter")
    return is_refresh and info(node).origin == info(reader).origin


def _differs_on_whole_batch(node: Node) -> bool:
    """Random numbers are drawn for each micro-batch, and batch norm has each one's statistics."""
    has_rows = any(map(BATCH_AXIS.dims, result_types(node)))
    return is_eager(node) or is_batch_norm(node) or (is_random(node) and has_rows)


def _identity(node: Node) -> object:
    """Equal for an eager module and its derivative, and for a random operator and its recomputation."""
    if is_eager(node):
        return ctx_key(node)
    return info(node).draw if is_random(node) else node
