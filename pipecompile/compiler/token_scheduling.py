"""Decide for each batch whether it runs as padded rows, as whole documents or as slices, and keep a graph for each."""

from __future__ import annotations

import copy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from pipecompile.capture.answers import Reader
from pipecompile.capture.batch import Batch
from pipecompile.capture.trace import Trace
from pipecompile.compiler.liveness import Liveness, has_length
from pipecompile.compiler.options import Options
from pipecompile.compiler.token_batch import (
    TokenWork,
    divided,
    in_best_sequence,
    largest_sizes,
    token_batch,
    token_sizes,
)
from pipecompile.ir.graph import Joint, TensorType, TokenCounts
from pipecompile.ir.plan import Plan
from pipecompile.ir.sizes import ROWS, concrete
from pipecompile.ir.tokens import LENGTH, Savings
from pipecompile.passes.tokens.extents import on_padded
from pipecompile.passes.tokens.token_axis import NotTokenwiseError
from pipecompile.planner.balancing import whole_documents
from pipecompile.planner.documents import Documents

LEAST_DEAD_SHARE, LEAST_UNCOUNTED_SHARE = 0.05, 0.2
"""Of a batch's positions. With less to save, and no mask to drop, the padded graph is as fast."""
DEAD_SHARE_FOR_A_BARRIER = 0.15
"""A loss for each row, as in classification, is coupled on tokens. That takes memory, and some idle time."""
SHORTEST_SLICE = {"cpu": 64, "cuda": 256}
"""In tokens, unless the user asks for more micro-batches."""
WIDEST_GATHERED = 4
"""Elements for each position, of a value that a coupled part reads. Each micro-batch sends the whole batch's."""


@dataclass(frozen=True, eq=False)
class TokenGraph:
    """A trace whose graph runs on tokens, and the way from a padded batch to the batch that it takes."""

    trace: Trace
    padded: Trace
    liveness: Liveness
    work: TokenWork

    def bind(self, batch: Batch, read: Reader, plan: Plan, replicas: int, planned_tokens: int) -> Batch:
        """For a batch for which this graph was chosen."""
        batch = self.padded.bind(batch)
        documents, is_sliced = self.liveness.documents(batch, read), self.trace.joint.is_sliced
        work = self.work.by_token(documents)
        parts = divided(documents, work, self.trace.joint, plan, replicas, planned_tokens)
        if not (is_sliced or self.trace.generators):  # random numbers go by a token's place, which no timing may decide
            parts = in_best_sequence(parts, work, plan)
        return token_batch(batch, documents, parts, self.liveness, plan.microbatches if is_sliced else None)


class Choice(NamedTuple):
    graph: TokenGraph | None
    """None for the padded one."""
    savings: Savings | None
    """None if the batch has no sequences."""
    working: int = 1
    """For a token graph, the replicas that can get work."""
    most_microbatches: int = 1
    """For each of those."""

    @property
    def is_sliced(self) -> bool:
        return self.graph is not None and self.graph.trace.joint.is_sliced


class TokenScheduler:
    """For one trace, and the batches that have been bound to it."""

    def __init__(self, trace: Trace, options: Options, device: str) -> None:
        self._trace, self._options = trace, options
        self._shortest_slice = SHORTEST_SLICE["cuda" if trace.joint.imitates_gpu else device]
        self._graphs: dict[bool, TokenGraph | str] = {}
        """By whether it is sliced; or why there is none."""

    def for_layout(self, options: Options) -> TokenScheduler:
        """The token graphs are for one number of replicas, and the analysis of the trace is for any."""
        if options.replicas == self._options.replicas:
            return self
        other = copy.copy(self)
        other._options, other._graphs = options, {}
        return other

    def choose(self, batch: Batch, read: Reader, plan: Plan | None, slices: bool | None) -> Choice:
        """`slices` insists on them or forbids them, where memory has decided that."""
        is_generating = batch.request is not None and bool(batch.request.caches)
        if not self._options.schedule_tokens or is_generating or not self._has_sequences(batch):
            return Choice(None, None)
        if batch.keeps_rows:
            return _padded(batch, "the model draws random numbers, and may have to run again for its logits")
        if isinstance(self._liveness, str):
            return _padded(batch, self._liveness)
        try:
            return self._choose(self._liveness, batch, read, plan, slices)
        except NotTokenwiseError as error:
            return _padded(batch, str(error))

    def _has_sequences(self, batch: Batch) -> bool:
        """The features of a table of floats get the symbol of a length too, until a layer fixes their number."""
        tensors = [tensor for name, tensor in batch.tensors.items() if LENGTH in batch.shapes[name]]
        return not all(tensor.is_floating_point() for tensor in tensors) or self._has_length

    @cached_property
    def _has_length(self) -> bool:
        return has_length(self._trace.joint)

    @cached_property
    def _liveness(self) -> Liveness | str:
        try:
            return Liveness(self._trace)
        except NotTokenwiseError as error:
            return str(error)

    def _choose(self, liveness: Liveness, batch: Batch, read: Reader, plan: Plan | None, slices: bool | None) -> Choice:
        def wants_slices(lengths: np.ndarray) -> bool:
            return self._are_too_few(lengths, plan) if slices is None else slices

        length, obstacle = batch.sizes[LENGTH], liveness.total_need
        usable = batch.rows * (length - liveness.unused_positions)
        counted = int(liveness.counted(batch, read).sum())
        is_full = not liveness.has_masks and usable - counted <= LEAST_DEAD_SHARE * usable
        if is_full and not wants_slices(np.full(batch.rows, length)):
            return _padded(batch, obstacle)

        documents = liveness.documents(batch, read)
        dead, kinds = usable - documents.tokens, []
        if documents.is_causal and wants_slices(documents.lengths):
            kinds.append(True)
        drops_mask = liveness.has_masks and (dead > 0 or len(documents) > batch.rows)
        if drops_mask or dead > LEAST_DEAD_SHARE * usable or usable - counted > LEAST_UNCOUNTED_SHARE * usable:
            kinds.append(False)
        is_worth_a_barrier = drops_mask and dead > DEAD_SHARE_FOR_A_BARRIER * usable
        for is_sliced in kinds:
            if is_sliced not in self._graphs:
                self._graphs[is_sliced] = self._graph(liveness, batch, documents, is_sliced)
            graph = self._graphs[is_sliced]
            if isinstance(graph, TokenGraph) and self._adds_barrier(graph) and not is_worth_a_barrier:
                graph = "the loss works on whole rows, and too little is padding to pay for holding all micro-batches"
            if isinstance(graph, TokenGraph):
                savings = Savings(batch.rows * length, documents.tokens, counted, len(documents), is_sliced, obstacle)
                return Choice(graph, savings, *self._most_microbatches(documents, graph.work, is_sliced))
            obstacle = graph
        return _padded(batch, obstacle)

    def _adds_barrier(self, graph: TokenGraph) -> bool:
        joint = graph.trace.joint
        return joint.barrier is not None and not joint.is_sliced and self._trace.joint.barrier is None

    def _are_too_few(self, lengths: np.ndarray, plan: Plan | None) -> bool:
        """Whether whole documents would leave the ranks idle. A plan without slices is given up only for much."""
        options, is_planned_so = self._options, plan is not None and plan.microbatches > 1 and plan.reverses_backward
        working = min(options.replicas, len(lengths))
        count, share, longest = len(lengths) // working, lengths.sum() / working, lengths.max()
        if (options.plan is not None and not is_planned_so) or (options.schedule != "auto" and count > 1):
            return False
        is_few = count == 1 or longest > share / options.ranks
        if plan is None or is_planned_so:
            is_few |= count < 4 * options.ranks and longest > share / (2 * options.ranks)
        if options.microbatches is not None:
            return bool(is_few and options.microbatches > count and longest > 1)
        return bool(is_few and options.ranks > 1 and longest >= 2 * self._shortest_slice)

    def _most_microbatches(self, documents: Documents, work: TokenWork, is_sliced: bool) -> tuple[int, int]:
        """The replicas that can get work, and the micro-batches that each of those can have."""
        working = min(self._options.replicas, len(documents))
        if not is_sliced:
            return working, len(documents) // working
        lengths = list(map(len, whole_documents(documents.bounds, work.by_token(documents), working)))
        if self._options.microbatches is not None:
            return working, min(lengths)
        return working, min(min(lengths), max(max(lengths) // self._shortest_slice, 1))

    def _graph(self, liveness: Liveness, batch: Batch, documents: Documents, is_sliced: bool) -> TokenGraph | str:
        typical = token_sizes(batch, documents, is_sliced, self._options.replicas)
        try:
            joint = liveness.token_graph(largest_sizes(typical, documents), is_sliced)
            _check_splits_well(joint)
        except NotTokenwiseError as error:
            return str(error)
        if joint.coupled is not None:
            joint = replace(joint, coupled=replace(joint.coupled, reason=_of_tokens(joint.coupled.reason)))
        work = TokenWork.of(joint)
        working, most = self._most_microbatches(documents, work, is_sliced)
        by_token = work.by_token(documents)
        first_share = by_token[whole_documents(documents.bounds, by_token, working)[0]]
        joint = replace(joint, tokens=TokenCounts(typical, working * most, documents.is_causal, first_share))
        output_sizes = {index: on_padded(size) for index, size in self._trace.output_sizes.items()}
        output_types = {
            index: output._replace(shape=tuple(map(on_padded, output.shape)))
            for index, output in self._trace.output_types.items()
        }
        trace = replace(self._trace, joint=joint, output_sizes=output_sizes, output_types=output_types)
        return TokenGraph(trace, self._trace, liveness, work)


def _padded(batch: Batch, obstacle: str | None) -> Choice:
    positions = batch.rows * batch.sizes[LENGTH]
    return Choice(None, Savings(positions, positions, positions, batch.rows, False, obstacle))


def _check_splits_well(joint: Joint) -> None:
    def is_large(value: TensorType) -> bool:
        has_positions = any(size.has(LENGTH, ROWS) for size in value.shape)
        return has_positions and concrete(value.numel, joint.sizes) > WIDEST_GATHERED * joint.sizes[ROWS]

    gathers_much = joint.coupled and any(is_large(value.type) for value in joint.coupled.gathered.values())
    if cause := joint.cross_sample or (joint.coupled if gathers_much else None):
        raise NotTokenwiseError(_of_tokens(cause.reason))


def _of_tokens(reason: str) -> str:
    """The analysis of a token graph takes its tokens for rows."""
    return reason.replace("may mix the rows of the batch", "reads several rows or positions")
