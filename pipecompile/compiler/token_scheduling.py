"""Decide for each batch whether it runs as padded rows, as whole documents or as slices, and keep a graph for each."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from pipecompile.capture.answers import Reader
from pipecompile.capture.batch import Batch
from pipecompile.capture.trace import Trace
from pipecompile.compiler.liveness import Liveness
from pipecompile.compiler.options import Options
from pipecompile.compiler.token_batch import (
    TokenWork,
    divided,
    in_best_sequence,
    largest_sizes,
    token_batch,
    token_sizes,
)
from pipecompile.ir.graph import Joint, TokenCounts
from pipecompile.ir.plan import Plan
from pipecompile.ir.sizes import ROWS, concrete, lengths
from pipecompile.ir.tokens import LENGTH, Savings
from pipecompile.passes.tokens.extents import on_padded
from pipecompile.passes.tokens.token_axis import NotTokenwiseError
from pipecompile.planner.documents import Documents

LEAST_DEAD_SHARE, LEAST_UNCOUNTED_SHARE = 0.05, 0.2
"""Of a batch's positions. With less to save, and no mask to drop, the padded graph is as fast."""
SHORTEST_SLICE = {"cpu": 64, "cuda": 256}
"""In tokens, unless the user asks for more micro-batches."""
WIDEST_GATHERED = 4
"""Elements for each position, of a value that a coupled part reads. Each micro-batch sends the whole batch's."""


@dataclass(frozen=True, eq=False)
class TokenGraph:
    """A trace whose graph runs on tokens, and the way from a padded batch to the batch that it takes."""

    trace: Trace
    _scheduler: TokenScheduler

    @cached_property
    def _work(self) -> TokenWork:
        return TokenWork.of(self.trace.joint)

    def bind(self, batch: Batch, read: Reader, plan: Plan, replicas: int, planned_tokens: int) -> Batch:
        """For a batch for which this graph was chosen."""
        batch = self._scheduler.trace.bind(batch)
        documents, is_sliced = self._scheduler.documents(batch, read), self.trace.joint.is_sliced
        work = self._work.by_token(documents)
        parts = divided(documents, work, plan, replicas, planned_tokens, is_sliced)
        if not (is_sliced or self.trace.generators):  # random numbers go by a token's place, which no timing may decide
            parts = in_best_sequence(parts, work, plan)
        return token_batch(batch, documents, parts, self._scheduler.liveness, plan.microbatches if is_sliced else None)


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
    """For one trace."""

    def __init__(self, trace: Trace, options: Options, device: str) -> None:
        self.trace, self._options, self._shortest_slice = trace, options, SHORTEST_SLICE.get(device, 1)
        self._graphs: dict[bool, TokenGraph | str] = {}
        """By whether it is sliced; or why there is none."""
        self._obstacle: str | None = None

    @cached_property
    def liveness(self) -> Liveness:
        return Liveness(self.trace)

    def documents(self, batch: Batch, read: Reader) -> Documents:
        for owner, known in batch.bindings:
            if owner is self:
                return known
        documents = self.liveness.documents(batch, self.trace.reader(batch, read))
        batch.bindings.append((self, documents))
        return documents

    def choose(self, batch: Batch, read: Reader, plan: Plan | None, slices: bool | None) -> Choice:
        """`slices` insists on them or forbids them, where memory has decided that."""
        is_generating = batch.request is not None and bool(batch.request.caches)
        if not self._options.schedule_tokens or is_generating or not lengths(batch.sizes):
            return Choice(None, None)
        positions = batch.rows * batch.sizes[LENGTH]
        try:
            if self._obstacle is None and self._try_proof():
                return self._choose(batch, self.documents(batch, read), plan, slices)
        except NotTokenwiseError as error:
            return Choice(None, Savings(positions, positions, positions, batch.rows, False, str(error)))
        return Choice(None, Savings(positions, positions, positions, batch.rows, False, self._obstacle))

    def _try_proof(self) -> bool:
        try:
            return bool(self.liveness)
        except NotTokenwiseError as error:
            self._obstacle = str(error)
            return False

    def _choose(self, batch: Batch, documents: Documents, plan: Plan | None, slices: bool | None) -> Choice:
        positions, obstacle = batch.rows * batch.sizes[LENGTH], self.liveness.total_need
        wanted = [False] if self._saves_work(batch, documents) else []
        if documents.is_causal and (self._has_too_few(documents, plan) if slices is None else slices):
            wanted.insert(0, True)
        for is_sliced in wanted:
            if is_sliced not in self._graphs:
                self._graphs[is_sliced] = self._graph(batch, documents, is_sliced)
            if isinstance(graph := self._graphs[is_sliced], TokenGraph):
                counted = int(documents.is_counted.sum())
                savings = Savings(positions, documents.tokens, counted, len(documents), is_sliced, obstacle)
                return Choice(graph, savings, *self._most_microbatches(documents, is_sliced))
            obstacle = graph
        return Choice(None, Savings(positions, positions, positions, batch.rows, False, obstacle))

    def _saves_work(self, batch: Batch, documents: Documents) -> bool:
        usable = batch.rows * (batch.sizes[LENGTH] - self.liveness.unused_positions)
        dead, uncounted = usable - documents.tokens, usable - int(documents.is_counted.sum())
        if self.trace.kept_masks and (dead > 0 or len(documents) > batch.rows):
            return True
        return dead > LEAST_DEAD_SHARE * usable or uncounted > LEAST_UNCOUNTED_SHARE * usable

    def _has_too_few(self, documents: Documents, plan: Plan | None) -> bool:
        """Whether whole documents would leave the ranks idle. A plan without slices is given up only for much."""
        options, is_planned_so = self._options, plan is not None and plan.microbatches > 1 and plan.reverses_backward
        if options.plan is not None and not is_planned_so:
            return False
        count = len(documents) // min(options.replicas, len(documents))
        share = documents.tokens * count / len(documents)
        if options.schedule != "auto" and documents.longest < share:
            return False
        is_few = documents.longest > share / options.ranks
        if plan is None or is_planned_so:
            is_few |= count < 4 * options.ranks and documents.longest > share / (2 * options.ranks)
        if options.microbatches is not None:
            return options.microbatches > count and is_few and documents.longest > 1
        return options.ranks > 1 and is_few and documents.longest >= 2 * self._shortest_slice

    def _most_microbatches(self, documents: Documents, is_sliced: bool) -> tuple[int, int]:
        """The replicas that can get work, and the micro-batches that each of those can have."""
        working = min(self._options.replicas, len(documents))
        if not is_sliced:
            return working, len(documents) // working
        lengths_ = sorted(documents.bounds[1:] - documents.bounds[:-1], reverse=True)
        least = documents.tokens if working == 1 else int(lengths_[working - 1])
        if self._options.microbatches is not None:
            return working, least
        return working, max(min(least, documents.tokens // working // self._shortest_slice), 1)

    def _graph(self, batch: Batch, documents: Documents, is_sliced: bool) -> TokenGraph | str:
        trace, liveness = self.trace, self.liveness
        typical = token_sizes(batch, documents, is_sliced, self._options.replicas)
        working, most = self._most_microbatches(documents, is_sliced)
        counts = TokenCounts(typical, working * most, documents.is_causal)
        try:
            joint = liveness.token_graph(largest_sizes(typical, documents), is_sliced)
            _check_splits_well(joint)
        except NotTokenwiseError as error:
            return str(error)
        sizes = {index: on_padded(size) for index, size in trace.output_sizes.items()}
        return TokenGraph(replace(trace, joint=replace(joint, tokens=counts), output_sizes=sizes), self)


def _check_splits_well(joint: Joint) -> None:
    if joint.cross_sample is not None:
        raise NotTokenwiseError(joint.cross_sample.reason.replace("the rows of the batch", "positions"))
    for value in joint.coupled.gathered.values() if joint.coupled else ():
        has_positions = any(size.has(LENGTH, ROWS) for size in value.type.shape)
        per_position = concrete(value.type.numel, joint.sizes) / joint.sizes[ROWS]
        if has_positions and per_position > WIDEST_GATHERED:
            raise NotTokenwiseError(joint.coupled.reason.replace("the rows of the batch", "positions"))
