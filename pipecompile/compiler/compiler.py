"""A compilation from end to end: from a call of the model to the program that each rank runs.

model and batch
  | 1. capture      capture/            forward and backward as one graph
  | 2. rewrite      passes/             GRAPH_PASSES, which make it a micro-batch's graph and optimize it;
  |                 passes/tokens/      and for a padded, packed or long batch, a second graph of its tokens
  | 3. plan         costs/, planner/    the cuts, the placement and the order of the tasks
  | 4. cut          passes/             shards, stages with their sends and receives, and STAGE_PASSES
  | 5. generate     codegen/            Python source for each stage, in which equal layers are one block
  | 6. schedule     passes/tasks/       each rank's instructions, proved free of deadlock
programs, which runtime/ executes

`Compiler.executable` runs before every call, and repeats only the steps whose result it does not have yet.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace

import torch

from pipecompile.capture.batch import Batch
from pipecompile.capture.conditions import Reader
from pipecompile.capture.trace import Trace
from pipecompile.capture.tracer import ModelAndLoss
from pipecompile.codegen.fusion import block_specs
from pipecompile.codegen.outline import outline_blocks
from pipecompile.codegen.stage_code import stage_sources
from pipecompile.compiler.barriers import strategy_for
from pipecompile.compiler.cost_model import microbatch_sizes, preparing_planner
from pipecompile.compiler.executable import Executable, Staged, gradient_dtypes_by_shard, rank_programs
from pipecompile.compiler.first_plan import FirstCall
from pipecompile.compiler.layouts import best_layout
from pipecompile.compiler.microbatches import check_local_terms, planned_microbatches, share_out
from pipecompile.compiler.model_work import planned_work
from pipecompile.compiler.options import Options
from pipecompile.compiler.readings import best_reading
from pipecompile.compiler.strategy import Strategy
from pipecompile.compiler.trace_cache import CachedTrace, TraceCache
from pipecompile.compiler.tracing import best_trace
from pipecompile.costs.links import KnownLinks
from pipecompile.errors import warn
from pipecompile.ir.fusion import BlockSpec
from pipecompile.ir.graph import Joint
from pipecompile.ir.replicas import Replicas, for_replica
from pipecompile.ir.sizes import Sizes
from pipecompile.ir.tokens import Savings
from pipecompile.launch.cluster import Cluster
from pipecompile.passes import rewrite_graph, stage_graphs
from pipecompile.passes.tasks.lower import lower
from pipecompile.passes.tasks.verify import verify
from pipecompile.planner.planning import DoesNotFitError
from pipecompile.planner.replay import adapted
from pipecompile.utils.collector import without_gc

_progress = logging.getLogger("pipecompile.progress")


class Compiler:
    """Compiles one model. It plans once, and cuts every later trace at the same places, so no weight has to move."""

    def __init__(
        self,
        model_and_loss: ModelAndLoss,
        options: Options,
        cluster: Cluster,
        before_tracing: Callable[[], None] = lambda: None,
        find_links: Callable[[], KnownLinks] = KnownLinks,
    ) -> None:
        """Tracing may run modules on the device, so `before_tracing` lets a pipeline free memory there."""
        self.model_and_loss, self._cluster = model_and_loss, cluster
        self._given_options = options
        self._options = options
        """The given options with the known links, and with narrower gradients if only those fit."""
        # Under torchrun one process may save a model in place alone, which edits its config.
        self._cache = TraceCache(model_and_loss.device, cluster if options.inplace else None)
        self._strategy: Strategy | None = None
        self._warned: set[str] = set()
        self._before_tracing, self._find_links = before_tracing, find_links
        self.savings: Savings | None = None
        """Those of the call that was compiled last."""

    @property
    def traces(self) -> int:
        """How often the model has been traced."""
        return self._cache.count

    @property
    def options(self) -> Options:
        """With the number of replicas that the plan has chosen, if that was left to it."""
        if self._options.chooses_replicas and self._strategy is not None:
            return self._options.with_replicas(self._strategy.plan.replicas)
        return self._options

    def executable(self, batch: Batch, training: bool, read: Reader) -> Executable:
        """What the ranks run for this call. `read` gives the values that the model's Python code looks at."""
        try:
            return self._compile(batch, training, read)
        except DoesNotFitError:
            if self._options.precision.narrower(self.model_and_loss.model) is None:
                raise
        return self._compile_with_narrow_gradients(batch, training, read)

    def trace(self, batch: Batch, training: bool, read: Reader) -> CachedTrace:
        """Steps 1 and 2: capture and rewrite, unless an earlier trace serves this call."""
        with self._autocast():
            return self._cache.find_or_trace(batch, training, read, self._capture)

    def prepare_to_run(self) -> None:
        """Before a call. The plan stays, but a trace with another device's autocast does not serve."""
        if self.model_and_loss.imitates_autocast:
            self.model_and_loss = replace(self.model_and_loss, may_run=True)
            self._cache.drop_autocast()

    def adopt(self, strategy: Strategy) -> None:
        """Cut as was planned for another model with the same parameters."""
        self._strategy = strategy

    def fix_replicas(self, replicas: int) -> None:
        """Before the first plan: take another model's layout."""
        self._options = self._given_options = self._given_options.with_replicas(replicas)

    def start_over(self) -> None:
        """Let the next call choose the cuts anew. Only while no rank holds weights."""
        self._cache.clear()
        self._strategy, self._options = None, self._given_options

    @contextmanager
    def planning_anew(self) -> Iterator[None]:
        """As `start_over`, but the traces still serve. After an error the old plan stands, as the weights follow it."""
        earlier = self._strategy
        if self._options.precision is not self._given_options.precision:
            self.start_over()
        self._cache.forget_cuts()
        self._strategy = None
        try:
            yield
        except BaseException:
            self._cache.forget_cuts()
            self._strategy = earlier
            raise

    def _compile(self, batch: Batch, training: bool, read: Reader) -> Executable:
        # 1 and 2: capture and rewrite.
        cached = self.trace(batch, training, read)
        bound = cached.trace.bind(batch)

        # 3: plan, at the first call.
        if self._strategy is None:
            self._options = replace(self._options, links=self._find_links())
            call = FirstCall(self.model_and_loss.model, self._cluster, cached, bound, training, read)
            self._strategy = self._first_strategy(call)
        strategy, options = self._strategy, self.options

        # Choose between the padded graph and one of tokens, and share the batch out.
        with without_gc():
            scheduler = cached.scheduler_for(options, self._cluster.device)
            choice = scheduler.choose(bound, read, strategy.plan, strategy.slices)
        trace, self.savings = choice.graph.trace if choice.graph else cached.trace, choice.savings
        replicas, count, most = share_out(cached.trace, bound, training, choice, options, self._warn_once)
        count = min(count or planned_microbatches(strategy, most, options.ranks), batch.most_microbatches or most)
        if choice.graph is None:
            check_local_terms(trace, bound, count * replicas.working, read)

        # 4 and 5: cut and generate, once for each graph.
        if choice.graph not in cached.staged:
            whole = bound.planning_sizes if choice.graph is None else trace.joint.sizes
            sizes = microbatch_sizes(whole, count * replicas.working)
            if strategy.work is None:  # this is the graph that was planned
                planned, parts = strategy.sizes_like(trace.joint.sizes), strategy.plan.microbatches * replicas.working
                work = planned_work(trace.joint, planned, parts)
                strategy = self._strategy = replace(strategy, work=work, links=self._options.links)
            reordered = self._reordered(strategy, trace, replicas)
            staged = self._cut(trace, training, reordered, sizes, replicas)
            cached.staged[choice.graph] = replace(staged, tokens=choice.graph)

        # 6: each rank's program, once for each number of micro-batches.
        key = cached.staged[choice.graph], count, replicas
        if key not in cached.executables:
            cached.executables[key] = self._lower(*key)
        executable = cached.executables[key]

        if training and self._options.memory_limit is not None:
            for risk in executable.memory_risks(batch, read):
                self._warn_once(risk)
        return executable

    @without_gc()
    def _capture(self, batch: Batch, training: bool, read: Reader) -> Trace:
        """Steps 1 and 2. If the result cannot be split into micro-batches, `best_trace` tries them in other ways."""
        _progress.info("tracing the model")
        self._before_tracing()

        def trace(reading: Batch) -> Trace:
            return best_trace(self.model_and_loss, self._options, reading, training, read, self._rewrite)

        with preparing_planner(self.model_and_loss.model, self._options, self._cluster):
            return best_reading(batch, trace, self._options, self._warn_once)

    def _rewrite(self, joint: Joint) -> Joint:
        options = self._options
        gradient_dtypes = options.precision.gradient_dtypes(self.model_and_loss.model)
        coupled_losses = options.coupled_losses if options.may_split else None
        return rewrite_graph(replace(joint, gradient_dtypes=gradient_dtypes, coupled_losses=coupled_losses))

    def _first_strategy(self, call: FirstCall) -> Strategy:
        """Step 3. A `Strategy` is a `Plan` with the facts that it was made from."""
        if self._options.chooses_replicas:
            strategy = best_layout(call, self._options, self._warn_once)
        else:
            strategy = call.strategy(self._options, self._warn_once)
        for sentence in strategy.advice:
            self._warn_once(sentence)
        return strategy

    @without_gc()
    def _reordered(self, strategy: Strategy, trace: Trace, replicas: Replicas) -> Strategy:
        """Step 3 for a later trace, which may need a barrier where the planned one needed none, or the reverse."""
        joint = for_replica(trace.joint, replicas.working)
        model, device = self.model_and_loss.model, self._cluster.device
        return strategy_for(joint, strategy, model, self.options, device, self._warn_once)

    @without_gc()
    def _cut(self, trace: Trace, training: bool, strategy: Strategy, sizes: Sizes, replicas: Replicas) -> Staged:
        """Steps 4 and 5."""
        _progress.info("generating the stages' code")
        joint = strategy.with_large_layers(trace.joint)
        stages, channels = stage_graphs(joint, strategy.plan, sizes)
        symbols = list(joint.sizes)
        outlined = outline_blocks(stages, symbols, gradient_dtypes_by_shard(trace, strategy), replicas.count > 1)
        blocks: dict[tuple[int, str], BlockSpec] = {}
        if self._options.backend == "inductor":
            for stage, outlined_stage in zip(stages, outlined, strict=True):
                blocks |= block_specs(stage, outlined_stage.blocks)
        return Staged(trace, training, strategy, stages, channels, stage_sources(outlined, symbols), blocks)

    def _lower(self, staged: Staged, count: int, replicas: Replicas) -> Executable:
        """Step 6: put the transfers between the plan's tasks."""
        joint = staged.trace.joint
        plan = adapted(staged.strategy.plan, count, staged.training, joint.barrier is not None, joint.is_sliced)
        instructions = lower(plan, staged.stages, staged.channels, joint.awaits_gradients)
        verify(instructions, staged.channels, plan.placement, joint.is_sliced)
        return Executable(staged, plan, rank_programs(staged, plan, instructions), replicas)

    def _compile_with_narrow_gradients(self, batch: Batch, training: bool, read: Reader) -> Executable:
        narrower = self._options.precision.narrower(self.model_and_loss.model)
        assert narrower is not None
        self.start_over()
        self._options = replace(self._given_options, precision=narrower)
        try:
            executable = self._compile(batch, training, read)
        except BaseException:
            self.start_over()
            raise
        self._warn_once(
            "float32 gradients do not fit in memory, so those of 16-bit weights add up in 16 bits, which loses "
            "precision with every micro-batch. Raise gpus or memory_limit, or accept it by passing that grad_dtype."
        )
        return executable

    def _autocast(self) -> torch.autocast | nullcontext[None]:
        dtype = self._options.autocast
        return nullcontext() if dtype is None else torch.autocast(self.model_and_loss.device.type, dtype)

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warn(message)
