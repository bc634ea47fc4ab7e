"""Answer the model when it wants a tensor's values: as a Python number, or to select elements by a mask."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx import Graph, Node

from pipecompile.capture import conditions
from pipecompile.capture.batch import Batch
from pipecompile.capture.lessons import Lessons, Survived
from pipecompile.capture.masks import MaskCondition
from pipecompile.capture.origins import model_site
from pipecompile.capture.recorder import Recorder
from pipecompile.compat import tracing
from pipecompile.ir.ctx import Op
from pipecompile.ir.graph import ancestors, ctx_op, info
from pipecompile.ir.sizes import ROWS, has_rows, row_symbols, selection_symbol

aten = torch.ops.aten
SELECTING = (aten.index.Tensor, aten.nonzero.default)
TRIAL_OPERATORS = 50
"""A branch that only raises runs fewer before it does."""
_TRUTH = (aten._local_scalar_dense.default, aten.is_nonzero.default)
_KEEP_IN_TENSORS = "Keep the decision in tensors (torch.where, a mask)"


class Values:
    def __init__(self, recorder: Recorder, batch: Batch, lessons: Lessons) -> None:
        self._recorder, self._lessons = recorder, lessons
        self.batch = batch
        """With the counts of the masks so far."""
        self.conditions: list[conditions.Condition | MaskCondition] = []
        self.masks: list[tuple[sympy.Symbol, Graph]] = []
        self.selects_too_few = False
        """Whether a mask selects under two elements, which makes their number a constant."""
        self._counts: dict[Node, Any] = {}
        self._trial_ends: int | None = None

    def read(self, func: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Answer `.item()` and its like from the real batch, and note that the graph depends on the answer."""
        recorder = self._recorder
        node = recorder.operator(func, args, kwargs)
        try:
            if (outcome := conditions.foregone(node.all_input_nodes[0])) is not None:
                return outcome
            if cause := conditions.depends_on(node):
                return self._unknown(node, cause, func, args[0])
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
                    indices += [shapes.empty([self._count(func, index)], None, torch.long, index.device)] * index.ndim
                else:
                    indices.append(index)
            return func(source, indices)
        return shapes.empty([self._count(func, source), source.ndim], None, torch.long, source.device)

    def end_trial(self, now: bool = False) -> None:
        if self._trial_ends is not None and (now or len(self._recorder.graph.nodes) > self._trial_ends):
            raise Survived

    def _count(self, func: Any, mask: Tensor) -> Any:
        """A mask that begins with the rows gives a new symbol. Any other's count is a condition of the trace."""
        recorder = self._recorder
        node = recorder.node_of(mask)
        if cause := conditions.depends_on(node):
            raise recorder.untraceable(
                f"the shape that {func} gives depends on {cause}",
                "Keep shapes fixed: multiply by a mask or use torch.where instead of selecting elements",
            )
        if node not in self._counts:
            first = recorder.shapes.expression(mask.shape[0]) if mask.ndim else sympy.S.One
            is_by_rows = row_symbols(first) == {ROWS} and not has_rows(first / ROWS) and (first / ROWS).is_integer
            graph, counts = conditions.extract(node), []
            if is_by_rows and not any(ctx_op(each) is Op.BUFFER for each in ancestors([node])):
                counts = tracing.for_real(lambda: conditions.count_by_row(graph, recorder.read, self.batch.sizes))
            if sum(counts) < 2:
                self.selects_too_few |= bool(counts)
                self._counts[node] = self.read(_TRUTH[0], recorder.run(aten.count_nonzero.default, mask))
            else:
                symbol = next((each for each, known in self.batch.counts.items() if known == counts), None)
                if symbol is None:
                    recorder.shapes.variable(symbol := selection_symbol(len(self.batch.counts)), sum(counts))
                    self.batch = self.batch.with_counts({symbol: counts})
                self.masks.append((symbol, graph))
                self._counts[node] = recorder.shapes.size(symbol)
        return self._counts[node]

    def _unknown(self, node: Node, cause: str, func: Any, tensor: Tensor) -> Any:
        recorder, lessons = self._recorder, self._lessons
        is_truth = func is _TRUTH[1] or (func is _TRUTH[0] and tensor.dtype == torch.bool)
        site = model_site() if is_truth else None
        if site is not None and (assertion := lessons.assertions.get(site)):
            # On the host, since a failed assertion on a GPU is the end of its process.
            holds = recorder.run((aten.ne if assertion.value else aten.eq).Scalar, tensor, 0)
            if holds.device.type != "cpu":
                holds = recorder.run(aten._to_copy.default, holds, device=torch.device("cpu"))
            recorder.run(aten._assert_async.msg, holds, assertion.message)
            return assertion.value
        if self._trial_ends is not None:
            self.end_trial(now=func is not _TRUTH[0] or is_truth)
            return float("nan") if tensor.is_floating_point() else 0  # for the error's message
        if lessons.trial is not None and lessons.trial[0] == site:
            self._trial_ends = len(recorder.graph.nodes) + TRIAL_OPERATORS
            return lessons.trial[1]
        error = recorder.untraceable(f"Python code reads a value that depends on {cause}", _KEEP_IN_TENSORS)
        error.site, error.is_suspect = site, not self._has_rows(tensor) and self._follows_activations(node)
        raise error

    def _follows_activations(self, node: Node) -> bool:
        """Other than by way of indices, such as the experts that a router has chosen."""
        fake_of = self._recorder.fake_of
        reached = ancestors([node], skip=lambda each: fake_of(each, torch.int64, torch.int32) is not None)
        return any(self._has_rows(fake) for each in reached if (fake := fake_of(each, *tracing.FLOATS)) is not None)

    def _has_rows(self, tensor: Tensor) -> bool:
        return any(has_rows(self._recorder.shapes.expression(size)) for size in tensor.shape)
