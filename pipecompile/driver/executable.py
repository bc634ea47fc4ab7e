"""From a trace to what the ranks load: the passes that depend on the cuts, then those that depend on the plan."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property

from pipecompile.capture.trace import Trace
from pipecompile.driver.layout import Layout
from pipecompile.emit.rank_code import rank_source
from pipecompile.emit.stage_code import stage_source
from pipecompile.ir.graph import Phase, body, label, method, tensor_type
from pipecompile.ir.operators import is_random
from pipecompile.ir.pieces import pieces_of
from pipecompile.ir.plan import Plan
from pipecompile.ir.program import Channel, Program
from pipecompile.ir.replicas import Replicas
from pipecompile.ir.sizes import Sizes
from pipecompile.ir.stage import StageGraphs, ranks_using
from pipecompile.passes import stage_graphs
from pipecompile.passes.lower import lower
from pipecompile.passes.split_layers import split_layers
from pipecompile.passes.verify import verify


@dataclass(frozen=True, eq=False)
class Staged:
    """A trace cut into stages. It serves any number of micro-batches."""

    trace: Trace
    """Its graph has the weights whole, also where the stages have pieces."""
    training: bool
    layout: Layout
    stages: tuple[StageGraphs, ...]
    channels: tuple[Channel, ...]
    code: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Executable:
    staged: Staged
    plan: Plan
    programs: tuple[Program, ...]
    replicas: Replicas
    _labels: dict[tuple[str, ...], dict[str, list[int]]] = field(default_factory=dict)

    def ranks_using(self, *methods: str) -> dict[str, list[int]]:
        """Within a replica."""
        if methods not in self._labels:
            self._labels[methods] = ranks_using(self.staged.stages, self.plan.placement, *methods)
        return self._labels[methods]

    @cached_property
    def prepared_inputs(self) -> set[tuple[str, int]]:
        """The inputs that are read for the whole batch, each with a rank that does so."""
        return {
            (label(node), rank)
            for stage, rank in zip(self.staged.stages, self.plan.placement, strict=True)
            if Phase.PREPARE in stage.graphs
            for node in body(stage.graphs[Phase.PREPARE])
            if method(node) == "input"
        }


def cut_into_stages(trace: Trace, training: bool, layout: Layout, sizes: Sizes, backend: str) -> Staged:
    stages, channels = stage_graphs(split_layers(trace.joint, layout.splits), layout.plan, sizes)
    code = tuple(stage_source(stage, list(trace.joint.sizes), backend) for stage in stages)
    return Staged(trace, training, layout, stages, channels, code)


def build_programs(staged: Staged, plan: Plan, replicas: Replicas, backend: str) -> Executable:
    instructions = lower(plan, staged.stages, staged.channels)
    verify(instructions, staged.channels, plan.placement)
    nodes = [node for stage in staged.stages for node in stage.nodes()]
    joint = staged.trace.joint
    draws = frozenset(["torch"] * any(map(is_random, nodes))).union(*(call.draws for call in joint.eager.values()))
    constants = (node for node in nodes if method(node) == "constant")
    cpu_constants = frozenset(label(node) for node in constants if tensor_type(node).device.type == "cpu")
    splits = staged.layout.splits
    gradient_dtypes = {
        piece.label: dtype for name, dtype in joint.gradient_dtypes.items() for piece in pieces_of(name, splits)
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
