"""The facts of a report, as plain data. Times are in seconds and sizes in bytes."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from itertools import pairwise
from typing import Any

from pipecompile.compiler.executable import Executable
from pipecompile.costs.links import KnownLinks
from pipecompile.export.report.analysis import Baseline, bottleneck, busy_times, equal_cuts, planned_stages
from pipecompile.export.report.figures import Figures, figures_of
from pipecompile.export.report.modules import stage_modules
from pipecompile.export.report.weights import weights_read
from pipecompile.ir.costs import PRESETS, Hardware
from pipecompile.ir.ctx import Op
from pipecompile.ir.graph import ctx_op, operands, tensor_type
from pipecompile.ir.plan import RECOMPUTE_ALL, RECOMPUTE_CHEAP, Plan
from pipecompile.ir.profile import Profile
from pipecompile.ir.shards import ShardBounds, shard_with_key, shards_of
from pipecompile.ir.sizes import ROWS, lengths
from pipecompile.ir.stage import StageGraphs
from pipecompile.ir.tokens import Savings, counts_tokens, translated
from pipecompile.planner.simulator import Stages


@dataclass(frozen=True)
class StageSummary:
    """Times and sizes are per micro-batch."""

    index: int
    rank: int
    modules: tuple[str, ...]
    parameters: int
    forward: float
    backward_input: float
    backward_weight: float
    recompute: float
    sent_bytes: int
    """To other ranks, forward and backward."""
    activation_bytes: float
    """What the backward pass reads of the forward pass."""
    stored_bytes: float
    """What waits in between, on the device or the host. The rest is recomputed."""
    units: int
    recomputed_units: int
    cheaply_recomputed_units: int
    """Those that recompute only their cheap operators."""
    offloaded_microbatches: int
    k: float | None
    """The time to move `stored_bytes` to the host and back, over F + B + W. Up to 1 the copies can hide."""

    @property
    def time(self) -> float:
        return self.forward + self.backward_input + self.backward_weight + self.recompute


@dataclass(frozen=True)
class RankSummary:
    rank: int
    stages: tuple[int, ...]
    idle: float
    """As a share of the step."""
    peak_memory: float
    reserved_memory: float
    """The part of that which is not tensors."""
    memory_limit: float | None
    host_memory: float
    """The peak of what it has offloaded."""
    host_memory_limit: float | None
    measured_idle: float | None
    measured_peak_memory: int | None


@dataclass(frozen=True)
class ShardSummary:
    """The rows from `start` to `stop` of a sharded weight, and the ranks that use them."""

    start: int
    stop: int
    ranks: list[int]


@dataclass(frozen=True)
class LinkSummary:
    """As the plan has it."""

    bandwidth: float
    source: str
    """One of "measured", "cached" and "assumed"."""


@dataclass(frozen=True)
class Summary:
    advice: tuple[str, ...]
    figures: Figures
    model: str
    parameters: int
    dtypes: tuple[str, ...]
    hardware: str
    device: str
    """The kind that the model was traced for."""
    training: bool
    schedule: str
    replicas: int
    """But for `figures`, the other fields describe one replica."""
    idle_replicas: int
    """Those that get no part of the batch."""
    microbatches: int
    rows: int
    """The rows of the micro-batch that the costs are for."""
    lengths: tuple[int, ...]
    step_time: float
    measured_step_time: float | None
    stages: tuple[StageSummary, ...]
    ranks: tuple[RankSummary, ...]
    busiest_rank: int
    bottleneck: str
    baseline: Baseline
    gain: float
    """The baseline's step time over the plan's."""
    cost_sources: dict[str, float]
    links: dict[str, LinkSummary]
    """By their kind. Empty if the hardware or the plan was given."""
    uncosted: tuple[str, ...]
    shared_weights: dict[str, list[int]]
    split_weights: dict[str, list[ShardSummary]]
    reduction_time: float
    eager_modules: tuple[str, ...]
    unsplittable: str | None
    interaction: str | None
    """The cross-sample dependency that makes micro-batches inexact, if there is one."""
    coupled: str | None
    """Where the part of the loss begins that runs on the whole batch."""
    local_terms: str | None
    """Where that part begins, if it runs within each micro-batch instead."""
    guessed_inputs: str | None
    tokens: Savings | None
    """Of the latest step, if its batch has sequences."""
    planned_tokens: int | None
    """If the plan was made for tokens, how many a micro-batch may have."""

    def as_json(self) -> dict[str, Any]:
        facts = asdict(self)
        first = {"advice": facts.pop("advice"), **facts.pop("figures")}
        return {"format": "pipecompile report", "version": 1, **first, **facts}


def summarize(
    executable: Executable,
    model: str,
    guess: str | None,
    measured: Profile | None,
    savings: Savings | None,
    advice: tuple[str, ...],
) -> Summary:
    plan, staged, strategy = executable.plan, executable.staged, executable.staged.strategy
    joint = staged.trace.joint
    stages, busy = planned_stages(plan), busy_times(plan.timeline, plan.ranks)
    baseline = equal_cuts(plan, staged.training, barrier=staged.trace.joint.barrier is not None)
    figures = figures_of(executable)
    busiest, reason = bottleneck(plan, stages, busy, figures)
    weights = weights_read(node for stage in staged.stages for node in stage.nodes())
    elements = {name: math.prod(shape) for name, shape in strategy.binding.parameters}
    elements |= {weight.key: weight.elements for weight in weights if weight.key in elements}
    users = executable.ranks_using(Op.WEIGHT, Op.GRAD, Op.ACCUMULATE)
    whole = {name: ranks for name, ranks in users.items() if shard_with_key(name, strategy.splits).rows is None}
    names = [_name(hardware, strategy.device) for hardware in dict.fromkeys(plan.hardware)]
    return Summary(
        advice=advice,
        figures=figures,
        model=model,
        parameters=sum(elements.values()),
        dtypes=tuple(dict.fromkeys(weight.dtype for weight in weights)),
        hardware=" and ".join(dict.fromkeys(names)),
        device=strategy.device,
        training=staged.training,
        schedule=plan.schedule,
        replicas=executable.replicas.count,
        idle_replicas=executable.replicas.count - executable.replicas.working,
        microbatches=plan.microbatches,
        rows=translated(strategy.sizes, like={})[ROWS],
        lengths=tuple(lengths(strategy.sizes).values()),
        step_time=plan.step_time,
        measured_step_time=measured.step_time if measured else None,
        stages=_stages(executable, stages),
        ranks=_ranks(plan, busy, measured),
        busiest_rank=busiest,
        bottleneck=reason,
        baseline=baseline,
        gain=baseline.step_time / plan.step_time if plan.step_time else 1.0,
        cost_sources=dict(strategy.sources),
        links=_links(strategy.links, plan.hardware[0]),
        uncosted=strategy.uncosted,
        shared_weights={name: ranks for name, ranks in whole.items() if len(ranks) > 1},
        split_weights={name: _shards(name, strategy.splits, users) for name in strategy.splits},
        reduction_time=plan.reduction_time,
        eager_modules=tuple(dict.fromkeys(call.module for call in joint.eager.values())),
        unsplittable=joint.unsplittable,
        interaction=joint.cross_sample.reason if joint.cross_sample else None,
        coupled=joint.coupled.reason if joint.coupled else None,
        local_terms=joint.local_terms,
        guessed_inputs=guess,
        tokens=savings,
        planned_tokens=strategy.sizes[ROWS] if counts_tokens(strategy.sizes) else None,
    )


def _links(links: KnownLinks, hardware: Hardware) -> dict[str, LinkSummary]:
    return {kind: LinkSummary(getattr(hardware, f"{kind}_bandwidth"), links.source(kind)) for kind in links.kinds}


def _shards(name: str, splits: ShardBounds, users: Mapping[str, list[int]]) -> list[ShardSummary]:
    shards = zip(shards_of(name, splits), pairwise(splits[name]), strict=True)
    return [ShardSummary(start, stop, users.get(shard.key, [])) for shard, (start, stop) in shards]


def _stages(executable: Executable, simulator: Stages) -> tuple[StageSummary, ...]:
    plan, staged = executable.plan, executable.staged
    sizes = executable.staged.planned_sizes
    offloads = Counter(event.stage for event in plan.timeline if event.kind == "offload")

    def summary(stage: StageGraphs, modules: tuple[str, ...]) -> StageSummary:
        at, span, rank = stage.index, plan.stages[stage.index], plan.placement[stage.index]
        layers, levels = plan.layers[span.start : span.stop], plan.recomputed[span.start : span.stop]
        speed = plan.hardware[rank].speed
        forward = sum(layer.forward for layer in layers) / speed
        backward_input = sum(layer.backward_input for layer in layers) / speed
        backward_weight = sum(layer.backward_weight for layer in layers) / speed
        time, copy = forward + backward_input + backward_weight, float(simulator.copy[at])
        weights = {weight.key: weight.elements for weight in weights_read(stage.nodes())}
        sends = [node for node in stage.nodes() if ctx_op(node) is Op.SEND]
        remote = [node for node in sends if plan.placement[int(str(node.kwargs["to_stage"]))] != rank]
        return StageSummary(
            index=at,
            rank=rank,
            modules=modules,
            parameters=sum(weights.values()),
            forward=forward,
            backward_input=backward_input if staged.training else 0.0,
            backward_weight=backward_weight if staged.training else 0.0,
            recompute=max(0.0, float(simulator.recompute[at])),
            sent_bytes=sum(tensor_type(operands(node)[0]).nbytes(sizes) for node in remote),
            activation_bytes=float(simulator.saved[at]),
            stored_bytes=float(simulator.stored[at]),
            units=len(span),
            recomputed_units=levels.count(RECOMPUTE_ALL),
            cheaply_recomputed_units=levels.count(RECOMPUTE_CHEAP),
            offloaded_microbatches=offloads[at],
            k=2 * copy / time if time and math.isfinite(plan.hardware[rank].host_bandwidth) else None,
        )

    return tuple(map(summary, staged.stages, stage_modules(staged.stages)))


def _ranks(plan: Plan, busy: list[float], measured: Profile | None) -> tuple[RankSummary, ...]:
    measured_busy = busy_times(measured.timeline if measured else (), plan.ranks)
    return tuple(
        RankSummary(
            rank=rank,
            stages=tuple(stage for stage, at in enumerate(plan.placement) if at == rank),
            idle=max(0.0, 1 - busy[rank] / (plan.step_time or 1)),
            peak_memory=plan.peak_memory[rank],
            reserved_memory=plan.reserved_memory[rank],
            memory_limit=hardware.memory if math.isfinite(hardware.memory) else None,
            host_memory=plan.host_memory[rank] if plan.host_memory else 0,
            host_memory_limit=hardware.host_memory if math.isfinite(hardware.host_memory) else None,
            measured_idle=max(0.0, 1 - measured_busy[rank] / measured.step_time) if measured else None,
            measured_peak_memory=measured.peak_memory[rank] if measured else None,
        )
        for rank, hardware in enumerate(plan.hardware)
    )


def _name(hardware: Hardware, device: str) -> str:
    """The model may have been traced on a CPU for a GPU that is not a preset."""
    is_other_device = device == "cpu" and (hardware.is_gpu or hardware.peak_flops is not None)
    return _preset(hardware) or ("custom" if is_other_device else device.upper())


def _preset(hardware: Hardware) -> str | None:
    """The name of the preset, whatever its memory, its machine's size, and its speed relative to another rank's."""

    def essence(device: Hardware) -> Hardware:
        device = replace(device, memory=math.inf, host_memory=math.inf, context_memory=0, connection_memory=0)
        return replace(device, speed=1.0, ranks_per_node=None)

    return next((name for name in PRESETS if essence(Hardware.preset(name)) == essence(hardware)), None)
