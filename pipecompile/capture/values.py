"""Answer the model when it wants a tensor's values: as a Python number, or to select elements by a mask."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx import Graph, Node

from pipecompile.capture import conditions
from pipecompile.capture.batch import Batch
from pipecompile.capture.host import HostCall
from pipecompile.capture.masks import MaskCondition
from pipecompile.capture.origins import model_site
from pipecompile.capture.recorder import Recorder
from pipecompile.capture.retry_state import Assertion, BranchSurvived, RetryState
from pipecompile.compat import tracing
from pipecompile.ir.graph import ancestors, info, operands
from pipecompile.ir.sizes import has_rows, selection_symbol

aten = torch.ops.aten
SELECTING = (aten.index.Tensor, aten.nonzero.default)
"""The operators whose result's shape depends on how many elements a mask selects."""
FORCED_OPERATORS = 50
"""A forced branch that runs more operators than this is no mere `raise`."""
_ITEM, _IS_NONZERO = aten._local_scalar_dense.default, aten.is_nonzero.default
KEEP_SHAPES_FIXED = "Keep shapes fixed: multiply by a mask or use torch.where instead of selecting elements"
_KEEP_IN_TENSORS = "Keep the decision in tensors (torch.where, a mask)"


class Values:
    """Gives the values that follow from the batch, and keeps what the graph then assumes about other batches."""

    def __init__(self, recorder: Recorder, batch: Batch, retry: RetryState) -> None:
        self._recorder, self._retry = recorder, retry
        self.batch = batch
        """The traced batch, with the counts of the masks so far."""
        self.conditions: list[conditions.Condition | MaskCondition] = []
        self.masks: list[tuple[sympy.Expr, Graph]] = []
        """As in `Trace`."""
        self.host_calls: list[HostCall] = []
        self.selects_too_few = False
        """Whether a mask selects under two elements, which makes their number a constant."""
        self._counts: dict[Node, Any] = {}
        self._assumed: set[Hashable] = set()
        self._forced_until: int | None = None
        """While a forced branch runs, the number of nodes at which it has survived."""

    def read(self, func: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Answer `.item()` and its like from the real batch, and note that the graph depends on the answer."""
        recorder = self._recorder
        node = recorder.operator(func, args, kwargs)
        try:
            if (outcome := conditions.foregone(node.all_input_nodes[0])) is not None:
                return outcome
            if cause := conditions.depends_on(node):
                return self._read_unknown(node, cause, func, args[0])
            graph = conditions.extract(node)
            outcome = tracing.for_real(lambda: conditions.evaluate(graph, recorder.read, self.batch.sizes))
            self.conditions.append(conditions.Condition(graph, outcome, str(info(node).origin)))
            return outcome
        finally:
            recorder.graph.erase_node(node)

    def select(self, func: Any, args: Sequence[Any]) -> Tensor:
        """The fake result of one of SELECTING, whose mask must follow from the inputs."""
        source, shapes = args[0], self._recorder.shapes
        if func is aten.index.Tensor:
            indices = []
            for index in args[1]:
                if index is not None and index.dtype in (torch.bool, torch.uint8):
                    positions = shapes.empty([self._count(index)], None, torch.long, index.device)
                    indices += [positions] * index.ndim
                else:
                    indices.append(index)
            return func(source, indices)
        return shapes.empty([self._count(source), source.ndim], None, torch.long, source.device)

    def count_as_size(self, count: Tensor) -> Any:
        """`mask.sum()` as the size that `x[mask]` has. Any other tensor is returned as it is."""
        node = self._recorder.node_of(count)
        if node.target is not aten.sum.default or count.dtype != torch.long:
            return count
        mask = self._recorder.fake_of(operands(node)[0], torch.bool)
        return count if mask is None or not self._count_by_row(mask) else self._count(mask)

    def link(self, mask: Tensor, size: sympy.Expr) -> bool:
        """Whether a mask selects in each row what that row adds to `size`. If so, the trace assumes it."""
        if self._count_by_row(mask) != self.batch.by_row(size):
            return False
        self._assume_count(self._recorder.node_of(mask), size)
        return True

    def end_forced_branch(self, now: bool = False) -> None:
        """Abandon the trace if a forced branch has run long enough without raising."""
        if self._forced_until is not None and (now or len(self._recorder.graph.nodes) > self._forced_until):
            raise BranchSurvived

    def _count(self, mask: Tensor) -> Any:
        """How many elements a mask selects: a symbol if the mask begins with the rows, or else a checked number."""
        recorder = self._recorder
        node = recorder.node_of(mask)
        if cause := conditions.depends_on(node):
            raise recorder.untraceable(f"the shape of what a mask selects depends on {cause}", KEEP_SHAPES_FIXED)
        if node in self._counts:
            return self._counts[node]

        by_row = self._count_by_row(mask)
        if sum(by_row) < 2:
            self.selects_too_few |= bool(by_row)
            self._counts[node] = self.read(_ITEM, recorder.run(aten.count_nonzero.default, mask))
        else:
            self._assume_count(node, self._size_for(by_row))
        return self._counts[node]

    def _assume_count(self, mask: Node, size: sympy.Expr) -> None:
        graph = conditions.extract(mask)
        if (key := (size, conditions.signature(graph))) not in self._assumed:
            self._assumed.add(key)
            self.masks.append((size, graph))
        self._counts[mask] = self._recorder.shapes.size(size)

    def _count_by_row(self, mask: Tensor) -> list[int]:
        """How many elements a mask selects in each row. Empty unless it begins with the rows and follows from them."""
        recorder, node = self._recorder, self._recorder.node_of(mask)
        entries = self.batch.by_row(recorder.shapes.expression(mask.shape[0])) if mask.ndim else None
        if entries is None or not conditions.follows_from_inputs(node):
            return []
        graph = conditions.extract(node)
        return tracing.for_real(lambda: conditions.count_by_row(graph, recorder.read, self.batch.sizes, entries))

    def _size_for(self, by_row: list[int]) -> sympy.Expr:
        """Masks that select equally many elements in each row share a symbol, as do images and their placeholders."""
        for symbol, known in self.batch.counts.items():
            factor = sum(by_row) // sum(known) if symbol in self.batch.symbols else 1
            if self.batch.by_row(factor * symbol) == by_row:
                return factor * symbol
        symbol = selection_symbol(len(self.batch.counts))
        self._recorder.shapes.variable(symbol, sum(by_row))
        self.batch = self.batch.with_counts({symbol: by_row})
        return symbol

    def _read_unknown(self, node: Node, cause: str, func: Any, tensor: Tensor) -> Any:
        """Answer for a value that is not known before the step. Only the retry state can give one."""
        recorder, forced = self._recorder, self._retry.forced_branch
        is_truth = func is _IS_NONZERO or (func is _ITEM and tensor.dtype == torch.bool)
        site = model_site() if is_truth else None
        if site is not None and (assertion := self._retry.assertions.get(site)):
            self._record_assertion(tensor, assertion)
            return assertion.value
        if self._forced_until is not None:
            # A branch that is about to raise may read numbers for its message, but nothing else.
            self.end_forced_branch(now=func is not _ITEM or is_truth)
            return float("nan") if tensor.is_floating_point() else 0
        if forced is not None and forced.site == site:
            self._forced_until = len(recorder.graph.nodes) + FORCED_OPERATORS
            return forced.value
        error = recorder.untraceable(f"Python code reads a value that depends on {cause}", _KEEP_IN_TENSORS)
        error.site = site
        error.reads_batch_summary = not self._has_rows(tensor) and self._follows_activations(node)
        raise error

    def _record_assertion(self, tensor: Tensor, assertion: Assertion) -> None:
        """It is checked on the host, since a failed assertion on a GPU is the end of its process."""
        run = self._recorder.run
        holds = run(aten.ne.Scalar if assertion.value else aten.eq.Scalar, tensor, 0)
        if holds.device.type != "cpu":
            holds = run(aten._to_copy.default, holds, device=torch.device("cpu"))
        run(aten._assert_async.msg, holds, assertion.message)

    def _follows_activations(self, node: Node) -> bool:
        """Whether floats with rows lead to a node, other than through indices such as a router's choice of experts."""
        fake_of = self._recorder.fake_of
        for earlier in ancestors([node], skip=lambda operand: fake_of(operand, torch.int64, torch.int32) is not None):
            fake = fake_of(earlier, *tracing.FLOATS)
            if fake is not None and self._has_rows(fake):
                return True
        return False

    def _has_rows(self, tensor: Tensor) -> bool:
        return any(has_rows(self._recorder.shapes.expression(size)) for size in tensor.shape)
