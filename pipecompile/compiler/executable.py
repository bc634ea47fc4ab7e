"""From a trace to what the ranks load: the passes that depend on the cuts, then those that depend on the plan."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property

from pipecompile.capture.trace import Trace
from pipecompile.codegen.rank_code import rank_source
from pipecompile.codegen.stage_code import stage_source
from pipecompile.compiler.strategy import Strategy
from pipecompile.ir.ctx import Op
from pipecompile.ir.graph import Phase, body, ctx_key, ctx_op, tensor_type
from pipecompile.ir.operators import is_random
from pipecompile.ir.plan import Plan
from pipecompile.ir.program import Channel, Program
from pipecompile.ir.replicas import Replicas
from pipecompile.ir.shards import shards_of
from pipecompile.ir.sizes import Sizes
from pipecompile.ir.stage import StageGraphs, ranks_using
from pipecompile.passes import stage_graphs
from pipecompile.passes.shard.split_layers import split_layers
from pipecompile.passes.tasks.lower import lower
from pipecompile.passes.tasks.verify import verify


@dataclass(frozen=True, eq=False)
class Staged:
    """A trace cut into stages. It serves any number of micro-batches."""

    trace: Trace
    """Its graph has the weights whole, also where the stages have pieces."""
    training: bool
    strategy: Strategy
    stages: tuple[StageGraphs, ...]
    channels: tuple[Channel, ...]
    code: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Executable:
    staged: Staged
    plan: Plan
    programs: tuple[Program, ...]
    replicas: Replicas
    _ranks_using: dict[tuple[Op, ...], dict[str, list[int]]] = field(default_factory=dict)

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
            if Phase.PREPARE in stage.graphs
            for node in body(stage.graphs[Phase.PREPARE])
            if ctx_op(node) is Op.INPUT
        }


def cut_into_stages(trace: Trace, training: bool, strategy: Strategy, sizes: Sizes, backend: str) -> Staged:
    stages, channels = stage_graphs(split_layers(trace.joint, strategy.splits), strategy.plan, sizes)
    code = tuple(stage_source(stage, list(trace.joint.sizes), backend) for stage in stages)
    return Staged(trace, training, strategy, stages, channels, code)


def build_programs(staged: Staged, plan: Plan, replicas: Replicas, backend: str) -> Executable:
    instructions = lower(plan, staged.stages, staged.channels)
    verify(instructions, staged.channels, plan.placement)
    nodes = [node for stage in staged.stages for node in stage.nodes()]
    joint = staged.trace.joint
    draws = frozenset(["torch"] * any(map(is_random, nodes))).union(*(call.draws for call in joint.eager.values()))
    constants = (node for node in nodes if ctx_op(node) is Op.CONSTANT)
    cpu_constants = frozenset(ctx_key(node) for node in constants if tensor_type(node).device.type == "cpu")
    splits = staged.strategy.splits
    gradient_dtypes = {
        shard.label: dtype for name, dtype in joint.gradient_dtypes.items() for shard in shards_of(name, splits)
    }
    saves = bool(plan.recomputed or plan.host_steps)
    programs = tuple(
        Program(
            rank=rank,
            code=rank_source(rank, plan, instructions[rank]),
            stage_code={stage: code for stage, code in enumerate(staged.code) if plan.placement[stage] == rank},
            channels={channel.name: channel for channel in staged.channels},
            placement=plan.placement,
            microbatches=plan.microbatches,
            split_inputs=joint.split_inputs,
            cpu_constants=cpu_constants,
            draws=draws,
            gradient_dtypes=gradient_dtypes,
            is_frugal=saves or 1.5 * plan.peak_memory[rank] > plan.hardware[rank].memory,
            backend=backend,
        )
        for rank in range(plan.ranks)
    )
    return Executable(staged, plan, programs, replicas)
