"""Follow the batch axis through a joint graph, to find how each value of a micro-batch relates to the whole batch's.

    Shard(dim)   the micro-batch's own rows    activations
    Replicate    the whole batch's value       weights, a causal mask
    Partial      one term of a sum             the loss, the weights' gradients

`follow_axis.py` answers for each operator. This file adds what is particular to a training step: its inputs and
outputs, PyTorch's derivatives, batch norm, modules that run eagerly, and the work that can be done on the whole batch
before or after the step.
"""

from __future__ import annotations

import enum
from collections.abc import Mapping
from typing import Any

import sympy
from torch.fx import Node

from pipecompile.ir.ctx import Op
from pipecompile.ir.eager import EagerCall
from pipecompile.ir.graph import (
    OUTPUT_GRADIENT,
    CrossSample,
    Joint,
    Merge,
    TensorType,
    ancestors,
    body,
    ctx_key,
    ctx_op,
    info,
    is_eager,
    is_seed,
    operands,
    result_types,
    tensor_type,
)
from pipecompile.ir.operators import arguments, fill_value, has_effect, is_getitem, op_name, weight_free
from pipecompile.ir.sizes import ROWS, has_rows, row_symbols
from pipecompile.ops.running_statistics import is_pooled
from pipecompile.passes.analysis.axis_rules import ADDITIVE
from pipecompile.passes.analysis.follow_axis import added_terms, keeps_partial, result_placement
from pipecompile.passes.analysis.index_rules import (
    GroupSizes,
    are_laid_out_alike,
    has_local_indices,
    moves_from_another_order,
    routed_placement,
)
from pipecompile.passes.analysis.placements import BATCH_AXIS, PARTIAL, REPLICATE, Placement, Shard

SHAPE_ARGUMENTS = ("size", "shape", "sizes", "input_size", "input_sizes", "self_size", "repeats", "stride", "N")


class OnlyIn(enum.Enum):
    """Where a value exists that has no placement."""

    PREPARE = enum.auto()
    """For the whole batch, before the step."""
    EPILOGUE = enum.auto()
    """For the whole batch, after the step."""
    COUPLED = enum.auto()
    """For the whole batch, between the forward and the backward pass. See `coupling.py`."""
    MICROBATCH = enum.auto()
    """Each micro-batch has a value of its own: batch norm's statistics, and what is only asserted."""


BatchPlacement = Placement | OnlyIn | GroupSizes


class CrossSampleError(Exception):
    """The loss or a gradient may depend on several rows at once."""


class BatchPlacements:
    """The placement of every node. Raises CrossSampleError unless the micro-batches can add up to the whole batch.

    Batch norm and eager modules do not raise: they see each micro-batch by itself, and `cross_sample` says so.
    A mean over the rows counts as `Partial`, a sum, since `split_batch` scales it.
    """

    def __init__(self, joint: Joint) -> None:
        self.of: dict[Node, BatchPlacement] = {}
        self.hoisted: list[Node] = []
        """What reads several rows but no parameter, and so is computed on the whole batch before the step."""
        self.cross_sample: CrossSample | None = None
        self.weight_free = weight_free(joint.graph)
        self._joint, self._trains = joint, joint.trains

        nodes = body(joint.graph)
        sinks = [node for node in nodes if ctx_op(node) and has_effect(node)]
        self._used = set(ancestors(sinks))
        if self._trains:
            needed = {*joint.differentiated, *joint.input_gradients.values()}
            sinks = [sink for sink in sinks if ctx_op(sink) is Op.ACCUMULATE or ctx_key(sink) in needed]
        self._seeded = {
            f"{OUTPUT_GRADIENT}{ctx_key(sink)}": operands(sink)[0] for sink in sinks if ctx_op(sink) is Op.OUTPUT
        }
        """By the name that an output's gradient would have, its value."""
        self._urgent = set(ancestors(sinks))
        """What the loss and the gradients need, which therefore cannot wait for the epilogue."""
        self._rearranged_sizes: set[sympy.Expr] = set()
        """Those of the dimensions that are not in the order of the rows: s*b from flattening [s, b], or sorted ones."""
        self._uniform: set[Node] = set()
        """The backward pass's values that are the same all along the sharded dimension, and so fit any layout."""
        for node in nodes:
            placement = self.of[node] = self._place(node)
            if isinstance(placement, Shard):
                self._note_layout(node, placement)

    def _note_layout(self, node: Node, placement: Shard) -> None:
        sizes = sharded_sizes(node)
        if placement.outer != 1 or placement.sorted_by is not None:
            self._rearranged_sizes |= sizes
        elif info(node).phase.is_backward and self._is_uniform(node, sizes):
            self._uniform.add(node)

    def _is_uniform(self, node: Node, sizes: set[sympy.Expr]) -> bool:
        if ctx_op(node) or is_eager(node) or op_name(node) in ("arange", "repeat") or node in self.hoisted[-1:]:
            return False
        sharded = [operand for operand in operands(node) if isinstance(self.of[operand], Shard)]
        return all(operand in self._uniform and sharded_sizes(operand) == sizes for operand in sharded)

    def _place(self, node: Node) -> BatchPlacement:
        given = {operand: self.of[operand] for operand in operands(node)}
        if OnlyIn.EPILOGUE in given.values() or is_pooled(node):
            return OnlyIn.EPILOGUE
        if ctx_op(node):
            placement = self._place_ctx(node)
        elif node in self.weight_free:
            return self._place_weight_free(node, given)
        elif node not in self._used and OnlyIn.PREPARE not in given.values():
            return OnlyIn.MICROBATCH
        else:
            placement = self._place_operator(node, given) or self._place_after_hoisting(node, given)
        if placement is not None:
            return placement
        if node in self._urgent or is_eager(node) or is_getitem(node) or not all(map(can_merge, given.values())):
            raise CrossSampleError(f"{_description(node, self._joint)} may mix the rows of the batch")
        return OnlyIn.EPILOGUE

    def _place_ctx(self, node: Node) -> BatchPlacement | None:
        if not operands(node):
            dim = self._joint.split_inputs.get(ctx_key(node)) if ctx_op(node) is Op.INPUT else None
            if BATCH_AXIS.dims(tensor_type(node)) != ([] if dim is None else [dim]):
                raise CrossSampleError(f"the shape of {ctx_key(node)} follows the number of rows")
            if dim is not None and is_seed(node) and self.of[output := self._seeded[ctx_key(node)]] != Shard(dim):
                raise CrossSampleError(
                    f"{_description(output, self._joint)} gives an output with its rows out of order"
                )
            return REPLICATE if dim is None else Shard(dim)
        placement = self.of[operands(node)[0]]
        if ctx_op(node) is Op.UPDATE:
            return placement if placement == REPLICATE else None
        if ctx_op(node) is Op.ACCUMULATE:
            return placement if placement in (REPLICATE, PARTIAL) else None
        return placement if can_merge(placement) else None

    def _place_weight_free(self, node: Node, given: Mapping[Node, BatchPlacement]) -> BatchPlacement:
        """What cannot be sharded moves to `prepare`. So does a sum, such as a count, which may then be a divisor."""
        placement = self._place_operator(node, given)
        is_derivative = info(node).by_autograd and op_name(node) != "mean"  # large, and only used linearly
        if placement is not None and (placement != PARTIAL or is_derivative):
            return placement
        result = info(node).type
        if not isinstance(result, TensorType):
            return OnlyIn.PREPARE
        dim = BATCH_AXIS.dim(result)
        if BATCH_AXIS.dims(result) and dim is None:
            return OnlyIn.PREPARE
        self.hoisted.append(node)
        return REPLICATE if dim is None else Shard(dim)

    def _place_after_hoisting(self, node: Node, given: Mapping[Node, BatchPlacement]) -> BatchPlacement | None:
        """A table that needs no weight may be flattened in another order than the activations that it goes with.

        If `prepare` makes it whole, each micro-batch can take the block that lies beside its own activations.
        """
        in_blocks: dict[Node, BatchPlacement] = {}
        for operand, layout in given.items():
            is_free = operand in self.weight_free and not any(user in self.of for user in operand.users)
            if not (is_free and isinstance(layout, Shard) and layout.outer != 1 and can_merge(layout)):
                continue
            if row_symbols(tensor_type(operand).shape[layout.dim]) == {ROWS} and not is_getitem(operand):
                in_blocks[operand] = Shard(layout.dim)
        if not in_blocks or info(node).phase.is_backward:
            return None
        if (placement := self._place_operator(node, {**given, **in_blocks})) is not None:
            self.of.update(in_blocks)
            self.hoisted.extend(in_blocks)
        return placement

    def _place_operator(self, node: Node, given: Mapping[Node, BatchPlacement]) -> BatchPlacement | None:
        if OnlyIn.PREPARE in given.values():
            return None
        sharded = {operand: placement for operand, placement in given.items() if isinstance(placement, Shard)}
        if is_eager(node):
            return self._place_eager(node, given, sharded)
        if not self._is_trusted(node):
            if (routed := routed_placement(node, given)) is not None:
                return routed
            if _is_histogram(node, given):
                return PARTIAL
            if not all(isinstance(placement, Placement) for placement in given.values()):
                return None

        gives_rows = _has_rows(node)
        if is_getitem(node) and sharded:
            return result_placement(node, sharded, BATCH_AXIS) if gives_rows else self._place_extra_result(node)
        if PARTIAL in given.values():
            return PARTIAL if not sharded and not gives_rows and self._is_linear(node, given) else None
        if not sharded and not gives_rows:
            return None if OnlyIn.MICROBATCH in given.values() else REPLICATE
        if is_batch_norm(node) and list(sharded) == [node.args[0]] and self._trains:
            return self._place_batch_norm(node, *sharded.values())
        if not result_types(node):
            return REPLICATE  # an assertion, which holds for the batch if it holds for each part
        if self._is_trusted(node):
            return self._place_derivative(node, sharded)
        placement = result_placement(node, self._with_uniform_adapted(sharded), BATCH_AXIS)
        return PARTIAL if placement is not None and not gives_rows else placement

    def _is_trusted(self, node: Node) -> bool:
        """Whether it is PyTorch's derivative of an operator that keeps the rows apart."""
        return info(node).by_autograd

    def _with_uniform_adapted(self, sharded: Mapping[Node, Shard]) -> Mapping[Node, Shard]:
        others = [layout for operand, layout in sharded.items() if operand not in self._uniform]
        if len(others) in (0, len(sharded)) or has_local_indices(sharded):
            return sharded
        return {
            operand: _laid_out_like(others[0], layout.dim) if operand in self._uniform else layout
            for operand, layout in sharded.items()
        }

    def _place_derivative(self, node: Node, sharded: Mapping[Node, Shard]) -> Placement | None:
        """The derivative of operators that keep rows apart keeps them apart too, whatever it is made of.

        That takes a gradient that is laid out like its tensor, which a hook or a custom backward need not return.
        """
        known = {operand: layout for operand, layout in sharded.items() if self._is_known(operand, layout)}
        layouts = {} if has_local_indices(sharded) else _layouts_by_size(known)  # indices move rows between layouts
        if any(len(found) > 1 for found in layouts.values()) or moves_from_another_order(node, known):
            return None
        if not _has_rows(node):
            return PARTIAL
        result = next(filter(BATCH_AXIS.dims, result_types(node)))
        if (dim := BATCH_AXIS.dim(result)) is None:
            return None

        size, given_sizes = result.shape[dim], set().union(*map(sharded_sizes, sharded))
        reads_rearranged = not self._rearranged_sizes.isdisjoint(given_sizes)
        is_uniform = bool(sharded) and self._uniform.issuperset(sharded)
        if is_uniform and given_sizes == {size}:
            return Shard(dim)
        placement = result_placement(node, sharded, BATCH_AXIS)
        if placement is not None and not (is_uniform and reads_rearranged):
            return placement
        if op_name(node) == "reshape" and layouts:
            return None
        if size in layouts:
            return _laid_out_like(layouts[size].pop(), dim)
        # The order is unknown, so it counts as one of its own. The model's code may pair it with no other.
        is_unknown = size in self._rearranged_sizes or (reads_rearranged and not size.is_Symbol)
        return Shard(dim, sorted_by=node if is_unknown else None)

    def _is_known(self, node: Node, layout: Shard) -> bool:
        """Whether a value's layout shows that of the tensor whose gradient it is."""
        return node not in self._uniform and (layout.sorted_by is None or not info(layout.sorted_by).by_autograd)

    def _place_extra_result(self, node: Node) -> BatchPlacement | None:
        """A result without rows is a weight's gradient in the backward pass, and a seed or the like otherwise."""
        maker = operands(node)[0]
        if op_name(maker).endswith("backward"):
            return PARTIAL
        if is_eager(maker):
            return REPLICATE if self._joint.eager[ctx_key(maker)].shares_results else None
        return OnlyIn.MICROBATCH if is_batch_norm(maker) else REPLICATE

    def _place_batch_norm(self, node: Node, layout: Shard) -> Shard | None:
        """Each micro-batch is normalized by its own statistics, once `pool_statistics` has taken the averages out."""
        x = tensor_type(operands(node)[0])
        if op_name(node).endswith("functional") or row_symbols(x.numel) != {ROWS}:
            return None
        least_rows = 2 if x.numel / x.shape[1] == ROWS else 1  # a variance needs two values
        reason = f"batch_norm at {info(node).origin} mixes the rows of the batch"
        first = self.cross_sample or CrossSample(reason, "statistics")
        self.cross_sample = CrossSample(first.reason, first.scope, max(first.least_rows, least_rows))
        return layout

    def _place_eager(
        self, node: Node, given: Mapping[Node, BatchPlacement], sharded: Mapping[Node, Shard]
    ) -> BatchPlacement | None:
        """The module has been tried on blocks of whole rows."""
        if Op(node.target) is Op.EAGER_BACKWARD:
            arriving: Any = node.args[3]
            gradients = {given[gradient] for gradient in arriving if gradient is not None}
            if sharded:
                known = [layout for operand, layout in sharded.items() if self._is_known(operand, layout)]
                is_sorted = any(layout.sorted_by is not None for layout in known)
                is_interleaved = any(layout.outer != 1 for layout in sharded.values())
                return None if is_sorted or is_interleaved or gradients & {REPLICATE, PARTIAL} else Shard(0)
            return gradients.pop() if len(gradients) == 1 else None

        call = self._joint.eager[ctx_key(node)]
        if not all(placement == REPLICATE or _is_plain_shard(placement) for placement in given.values()):
            return None
        if not sharded and not _has_rows(node):
            return REPLICATE if call.shares_results else None
        if not self._runs_by_microbatch(call):
            return None
        if call.mixes_rows and (self.cross_sample is None or self.cross_sample.scope == "statistics"):
            reason = f"{ctx_key(node)} runs eagerly, as {call.cause}, and may mix the rows of the batch"
            self.cross_sample = CrossSample(reason, "module", self.cross_sample.least_rows if self.cross_sample else 1)
        return Shard(0)

    def _runs_by_microbatch(self, call: EagerCall) -> bool:
        return self._trains or not call.mixes_rows

    def _is_linear(self, node: Node, given: Mapping[Node, BatchPlacement]) -> bool:
        partials = [operand for operand, placement in given.items() if placement == PARTIAL]
        if (by_rule := keeps_partial(node, partials)) is not None:
            return by_rule
        # PyTorch's derivative formulas are linear in the gradient, if that is all the gradient that they are given.
        # One that packs the gradient together with other values, as matrix_exp's does, is not linear in the pack.
        if not self._is_trusted(node) or any(is_gradient(operand) for operand in given if operand not in partials):
            return False
        terms = ancestors(partials, skip=lambda operand: self.of[operand] != PARTIAL)
        return not any(map(self._packs_other_values, terms))

    def _packs_other_values(self, node: Node) -> bool:
        """Whether a node of the backward pass joins a gradient with a value that comes from the step's sources."""
        if op_name(node) not in ADDITIVE or not info(node).phase.is_backward:
            return False
        others = [term for term in added_terms(node) if isinstance(term, Node) and self.of[term] != PARTIAL]
        return any(map(ctx_op, ancestors(term for term in others if not is_gradient(term))))


def sharded_sizes(node: Node) -> set[sympy.Expr]:
    return {result.shape[dim] for result in result_types(node) for dim in BATCH_AXIS.dims(result)}


def _layouts_by_size(sharded: Mapping[Node, Shard]) -> dict[sympy.Expr, set[Shard]]:
    layouts: dict[sympy.Expr, set[Shard]] = {}
    for node, layout in sharded.items():
        layouts.setdefault(tensor_type(node).shape[layout.dim], set()).add(_laid_out_like(layout, 0))
    return layouts


def _laid_out_like(layout: Shard, dim: int) -> Shard:
    return Shard(dim, layout.outer, sorted_by=layout.sorted_by)


def _description(node: Node, joint: Joint) -> str:
    maker = operands(node)[0] if is_getitem(node) else node
    if is_eager(maker):
        return f"{ctx_key(maker)}, which runs eagerly as {joint.eager[ctx_key(maker)].cause},"
    what = f"the update of {ctx_key(node)}" if ctx_op(node) is Op.UPDATE else op_name(node)
    return f"{what} at {info(node).origin}"


def _has_rows(node: Node) -> bool:
    return any(map(BATCH_AXIS.dims, result_types(node)))


def _is_plain_shard(placement: BatchPlacement) -> bool:
    return isinstance(placement, Shard) and placement == Shard(placement.dim)


def can_merge(placement: BatchPlacement) -> bool:
    """Whether the driver can put the whole batch's value together from the micro-batches'."""
    if isinstance(placement, Shard):
        return placement.index_range is None and placement.sorted_by is None
    return placement in (REPLICATE, PARTIAL) or (isinstance(placement, GroupSizes) and not placement.are_ends)


def merge_of(placement: BatchPlacement) -> Merge:
    if isinstance(placement, Shard):
        return Merge("concatenate", placement.dim, placement.outer)
    return Merge("first" if placement == REPLICATE else "sum")


def rows_as_numbers(node: Node, gives_rows: bool) -> dict[str, Any]:
    """The arguments in which `b` is the whole batch's, as in `total / b`. In a shape it is the micro-batch's."""
    if gives_rows and op_name(node) == "arange":
        return {}
    found = {}
    for name, value in arguments(node).items():
        values = value if isinstance(value, (list, tuple)) else [value]
        if any(map(has_rows, values)) and not (gives_rows and name in SHAPE_ARGUMENTS):
            found[name] = value
    return found


def _is_histogram(node: Node, given: Mapping[Node, BatchPlacement]) -> bool:
    """Whether it adds each row's values into bins that all rows share, as when tokens are counted by expert."""
    if op_name(node) not in ("scatter_add", "index_add") or _has_rows(node):
        return False
    named = arguments(node)
    bins, index, values = named["self"], named["index"], named.get("src", named.get("source"))
    dim = named["dim"] % max(len(tensor_type(node).shape), 1)
    sharded = {operand: layout for operand, layout in given.items() if isinstance(layout, Shard)}
    dims = {index: dim if op_name(node) == "scatter_add" else 0, values: dim}
    if {operand: layout.dim for operand, layout in sharded.items()} != dims or has_local_indices(sharded):
        return False
    return are_laid_out_alike(sharded) and (given[bins] == PARTIAL or fill_value(bins) == 0)


def is_batch_norm(node: Node) -> bool:
    """In training, and not as instance norm, whose rows pose as channels."""
    if not op_name(node).startswith("_native_batch_norm_legit") or not arguments(node).get("training"):
        return False
    return BATCH_AXIS.dim(tensor_type(operands(node)[0])) != 1


def is_gradient(node: Node) -> bool:
    reached = ancestors([node], skip=lambda operand: not info(operand).phase.is_backward)
    return any(map(is_seed, reached))
