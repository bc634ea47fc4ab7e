"""Which layers are worth splitting, and into how many shards."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence

from pipecompile.errors import PlanError
from pipecompile.ir.costs import LayerCost
from pipecompile.ir.ctx import Op
from pipecompile.ir.graph import Joint, body, ctx_key, ctx_op, tensor_type
from pipecompile.ir.shards import MAX_SHARDS, ShardBounds, shards_of
from pipecompile.passes.analysis.units import Units
from pipecompile.passes.shard.large_layers import Layer, find_layers, kept_whole
from pipecompile.planner.constraints import Constraints
from pipecompile.planner.planning import effort
from pipecompile.planner.problem import Problem
from pipecompile.planner.search import Search
from pipecompile.planner.starts import Starts

LARGE_HEAD, LARGE_LAYER, LARGE_IN_MEMORY = 0.25, 0.6, 0.4
"""The shares of a rank's time, and of its memory, from which splitting is tried. A head also gets cheaper by it."""
SHARDS_PER_RANK = 8
"""A shard is made to take this small a part of a rank's time or memory."""
LEAST_ELEMENTS, LEAST_OVERHEADS = 2**18, 8
"""But it has this many weights, and it takes as long as this many tasks' overheads, unless memory needs it."""
ALIGNMENTS = (128, 8, 1)
"""Matrix kernels are fastest on multiples of these."""
WORTH_SPLITTING = 0.02
"""The share of the simulated step that splitting must save."""
LOOK_SECONDS = 0.15
BARRIER_LOOK = 0.1
"""With a barrier each start has to be fitted into memory, which is slow. So they get this share of a whole search."""


def has_large_weight(joint: Joint) -> bool:
    weights = (tensor_type(node) for node in body(joint.graph) if ctx_op(node) is Op.WEIGHT)
    return any(weight.numel >= 2 * LEAST_ELEMENTS for weight in weights)


def proposed_splits(joint: Joint, units: Units, problem: Problem, insist: bool) -> ShardBounds:
    """For the layers that are too large to balance. With `insist`, also for every head, or else the slowest layer."""
    whole = kept_whole(joint)
    layers = [layer for layer in find_layers(joint) if layer.rows > 1 and layer.name not in whole]
    costs = [[problem.layers[unit] for unit in _units_of(layer, units)] for layer in layers]
    counts = [_shards_for(layer, cost, problem) for layer, cost in zip(layers, costs, strict=True)]
    if insist and layers:
        slowest = max(range(len(layers)), key=lambda at: sum(each.time for each in costs[at]))
        for at in [at for at, layer in enumerate(layers) if layer.loss is not None] or [slowest]:
            counts[at] = max(counts[at], min(max(2, problem.ranks), layers[at].rows, MAX_SHARDS))
    wanted: dict[str, int] = {}
    for layer, count in zip(layers, counts, strict=True):
        wanted[layer.name] = max(wanted.get(layer.name, 1), count)
    return _with_companions(joint, layers, wanted)


def requested_splits(joint: Joint, counts: Mapping[str, int]) -> ShardBounds:
    """`counts` has the number of shards for some parameters."""
    layers, whole = find_layers(joint), kept_whole(joint)
    for name in counts:
        if name in whole:
            raise PlanError(f"split_layers names {name}, which cannot be split, since {whole[name]}. Leave it out.")
        if all(layer.name != name for layer in layers):
            raise PlanError(
                f"split_layers names {name}, but on this batch no matrix product or embedding reads that as it is "
                "stored, so its work cannot be split. Leave it out."
            )
    splits = _with_companions(joint, layers, counts)
    if taken := [name for name, count in counts.items() if count > 1 and name not in splits]:
        raise PlanError(f"another tensor of the model has the name of a shard of {taken[0]}. Rename it.")
    return splits


def pays(split: Problem, whole: Problem, constraints: tuple[Constraints, Constraints]) -> bool | None:
    """Whether the first is enough faster than the second, by a short search. None if neither seems to fit."""
    time = _quick_step_time(split, constraints[0]) / (1 - WORTH_SPLITTING)
    speeds = whole.per_rank("speed")
    busiest = max(whole.total_time[-1] / speeds.sum(), max(layer.time for layer in whole.layers) / speeds.max())
    if time < whole.microbatches * busiest:
        return True
    rival = _quick_step_time(whole, constraints[1])
    return None if time == rival == math.inf else time < rival


def _quick_step_time(problem: Problem, constraints: Constraints) -> float:
    """What a short search reaches, with the exchange of tied weights. Infinite if it finds nothing that fits."""
    stages = constraints.least_stages(problem.ranks)
    if len(constraints.forced) >= stages or not Starts(problem, constraints).is_possible(stages):
        return math.inf
    work, engine = effort(problem, constraints, in_seconds=True)
    search = Search(problem, constraints, engine, lambda _: None)
    best = search.best_start(max(LOOK_SECONDS, BARRIER_LOOK * work if problem.barrier else 0.0))
    if constraints.schedule == "auto":
        best = search.improve(LOOK_SECONDS)
    return math.inf if best is None else best.time + best.reduction_time


def _units_of(layer: Layer, units: Units) -> set[int]:
    return set(map(units.of, [*layer.nodes, *([layer.loss.softmax] if layer.loss else [])]))


def _shards_for(layer: Layer, costs: Sequence[LayerCost], problem: Problem) -> int:
    time, hardware = sum(each.time for each in costs), problem.hardware[0]
    share = time * problem.ranks / (float(problem.total_time[-1]) or 1.0)
    count = 1
    if problem.ranks > 1 and share > (LARGE_LAYER if layer.loss is None else LARGE_HEAD):
        overhead = LEAST_OVERHEADS * (hardware.task_overhead + 2 * hardware.message_overhead)
        count = math.ceil(share * SHARDS_PER_RANK)
        count = min(count, int(time / overhead) if overhead else count, 4 * problem.ranks)
    limits = problem.per_rank("memory")
    needs = sum(each.parameter_bytes for each in costs) * (problem.ranks > 1)
    needs += sum(each.saved_bytes + each.working_bytes for each in costs if layer.loss is not None)
    could_fit = problem.held_bytes.sum() < limits.sum()
    if could_fit and (load := needs / limits.min()) > LARGE_IN_MEMORY:
        count = max(count, math.ceil(load * SHARDS_PER_RANK))
    return min(count, int(tensor_type(layer.weights[0]).numel) // LEAST_ELEMENTS, layer.rows, MAX_SHARDS)


def _with_companions(joint: Joint, layers: Iterable[Layer], counts: Mapping[str, int]) -> ShardBounds:
    """A bias is split with its matrix. A parameter is left whole if a shard would get another tensor's name."""
    whole = kept_whole(joint)
    splits: dict[str, tuple[int, ...]] = {}
    for layer in layers:
        if (count := counts.get(layer.name, 1)) > 1:
            for name in map(ctx_key, layer.weights):
                if name not in whole and (name == layer.name or name not in counts):
                    splits.setdefault(name, _bounds(layer.rows, count))
    names = {ctx_key(node) for node in body(joint.graph) if ctx_op(node) in (Op.WEIGHT, Op.BUFFER)}
    return {name: splits[name] for name in splits if names.isdisjoint(shard.key for shard in shards_of(name, splits))}


def _bounds(rows: int, count: int) -> tuple[int, ...]:
    step = next(each for each in ALIGNMENTS if each == 1 or rows >= 4 * each * count)
    return (*(round(rows * at / count / step) * step for at in range(count)), rows)
