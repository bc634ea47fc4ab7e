"""The results of a compilation: the stages, and the programs that the ranks load."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial

import torch

from pipecompile.capture.answers import Reader
from pipecompile.capture.batch import Batch
from pipecompile.capture.trace import Trace
from pipecompile.codegen.rank_code import rank_source
from pipecompile.codegen.stage_code import StageSources
from pipecompile.compiler.cost_model import microbatch_sizes
from pipecompile.compiler.strategy import Strategy
from pipecompile.compiler.token_batch import largest_microbatch
from pipecompile.compiler.token_scheduling import TokenGraph
from pipecompile.ir.ctx import Op
from pipecompile.ir.fusion import BlockSpec
from pipecompile.ir.graph import Phase, body, ctx_key, ctx_op, tensor_type
from pipecompile.ir.plan import Plan
from pipecompile.ir.program import Channel, Compute, Instruction, Pause, Payload, Program
from pipecompile.ir.replicas import Replicas
from pipecompile.ir.shards import shards_of
from pipecompile.ir.sizes import ROWS, Sizes
from pipecompile.ir.stage import StageGraphs, last_additions, ranks_using
from pipecompile.ir.tokens import IS_COUNTED, TOKEN_POSITIONS, TOKEN_ROWS


@dataclass(frozen=True, eq=False)
class Staged:
    """A trace cut into stages. It serves any number of micro-batches."""

    trace: Trace
    """Its graph has the weights whole, also where the stages have shards."""
    training: bool
    strategy: Strategy
    stages: tuple[StageGraphs, ...]
    channels: tuple[Channel, ...]
    code: StageSources
    blocks: dict[tuple[int, str], BlockSpec]
    """The functions in that code which Inductor compiles, by stage and name."""
    tokens: TokenGraph | None = None
    """Set if `trace` is its."""

    @property
    def padded_trace(self) -> Trace:
        return self.trace if self.tokens is None else self.tokens.padded

    @property
    def planned_sizes(self) -> Sizes:
        """Of the micro-batch that the plan was made for. A later trace may have more symbols."""
        return self.strategy.sizes_like(self.trace.joint.sizes)


@dataclass(frozen=True, eq=False)
class Executable:
    """The stages with a schedule for one number of micro-batches."""

    staged: Staged
    plan: Plan
    programs: tuple[Program, ...]
    replicas: Replicas
    _ranks_using: dict[tuple[Op, ...], dict[str, list[int]]] = field(default_factory=dict)

    def bind(self, batch: Batch, read: Reader) -> Batch:
        """A call's batch, with all the inputs and sizes that the graph takes."""
        staged = self.staged
        if staged.tokens is None:
            return staged.trace.bind(batch)
        bind = partial(staged.tokens.bind, batch, read, self.plan, self.replicas.working, staged.planned_sizes[ROWS])
        return batch.remembered(self, bind)

    def memory_risks(self, batch: Batch, read: Reader) -> Iterator[str]:
        """Why a step on this batch may need more memory than was planned."""
        trace, bound, count = self.staged.trace, self.bind(batch, read), self.plan.microbatches
        if self.staged.tokens is None:
            sizes, masks = microbatch_sizes(bound.planning_sizes, count * self.replicas.working), len(trace.kept_masks)
        else:
            sizes, masks = largest_microbatch(bound, trace.joint.is_sliced), 0
        return self.staged.strategy.memory_risks(sizes, masks, held=count if trace.joint.barrier else 0)

    def microbatch_contents(self, batch: Batch, read: Reader) -> Hashable:
        """Equal for executables that put the same rows, or the same tokens, into each micro-batch."""
        if self.staged.tokens is None:
            return self.plan.microbatches
        bound = self.bind(batch, read)
        columns = (bound.tensors[name].numpy().tobytes() for name in (TOKEN_ROWS, TOKEN_POSITIONS, IS_COUNTED))
        return *(bound.parts or ()), *columns

    def rows(self, rank: int, batch: Batch) -> Sequence[range]:
        """The rows of each micro-batch that a rank runs."""
        return self.replicas.rows(rank, batch.rows, self.plan.microbatches, batch.parts)

    def ranks_using(self, *ops: Op) -> dict[str, list[int]]:
        """Within a replica."""
        if ops not in self._ranks_using:
            self._ranks_using[ops] = ranks_using(self.staged.stages, self.plan.placement, *ops)
        return self._ranks_using[ops]

    @cached_property
    def prepared_inputs(self) -> set[tuple[str, int]]:
        """The inputs that are read for the whole batch, each with a rank that does so."""
        return {
            (ctx_key(node), rank)
            for stage, rank in zip(self.staged.stages, self.plan.placement, strict=True)
            for phase, graph in stage.graphs.items()
            if phase.sees_whole_batch
            for node in body(graph)
            if ctx_op(node) is Op.INPUT
        }


def gradient_dtypes_by_shard(trace: Trace, strategy: Strategy) -> dict[str, torch.dtype]:
    """For the weights whose gradients add up in another dtype than their own, as the stages name them."""
    dtypes = trace.joint.gradient_dtypes
    return {shard.key: dtype for name, dtype in dtypes.items() for shard in shards_of(name, strategy.splits)}


def rank_programs(staged: Staged, plan: Plan, instructions: Sequence[Sequence[Instruction]]) -> tuple[Program, ...]:
    """All that each rank needs to run its instructions."""
    joint = staged.trace.joint
    nodes = [node for stage in staged.stages for node in stage.nodes()]
    constants = [node for node in nodes if ctx_op(node) is Op.CONSTANT]
    cpu_constants = frozenset(ctx_key(node) for node in constants if tensor_type(node).device.type == "cpu")
    gradient_dtypes = gradient_dtypes_by_shard(staged.trace, staged.strategy)
    exchanged = {} if joint.coupled is None else {**joint.coupled.gathered, **joint.coupled.scattered}
    saves_memory = bool(plan.recomputed or plan.host_steps)
    return tuple(
        Program(
            rank=rank,
            code=rank_source(rank, plan, instructions[rank]),
            stage_code={stage: code for stage, code in enumerate(staged.code.stages) if plan.placement[stage] == rank},
            block_code=staged.code.blocks,
            blocks={key: spec for key, spec in staged.blocks.items() if plan.placement[key[0]] == rank},
            channels={channel.name: channel for channel in staged.channels},
            exchanged={name: Payload.of(name, value.type, joint.sizes) for name, value in exchanged.items()},
            placement=plan.placement,
            microbatches=plan.microbatches,
            split_inputs=joint.split_inputs,
            cpu_constants=cpu_constants,
            draws=staged.trace.generators,
            gradient_dtypes=gradient_dtypes,
            final_gradients=_final_gradients(staged.stages, instructions[rank]),
            is_frugal=saves_memory or 1.5 * plan.peak_memory[rank] > plan.hardware[rank].memory,
        )
        for rank in range(plan.ranks)
    )


def _final_gradients(stages: Sequence[StageGraphs], program: Sequence[Instruction]) -> dict[Compute, tuple[str, ...]]:
    found: dict[Compute, tuple[str, ...]] = {}
    functions: set[tuple[str, int]] = set()
    later: set[str] = set()
    for step in reversed(program):
        if isinstance(step, Pause):
            break
        if isinstance(step, Compute) and (step.function, step.stage) not in functions:
            functions.add((step.function, step.stage))
            added = last_additions(stages[step.stage].graphs[Phase(step.function)])
            if keys := tuple(key for key in added if key not in later):
                found[step] = keys
                later.update(keys)
    return dict(reversed(found.items()))
