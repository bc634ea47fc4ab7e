"""Ask the simulator about a finished plan: what its ranks hold, what holds it back, and what it gains."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from pipecompile.codegen.text import counted
from pipecompile.export.report.figures import Figures
from pipecompile.export.report.modules import list_item_of
from pipecompile.ir.plan import RECOMPUTE_ALL, Event, Plan
from pipecompile.planner.candidate import Candidate, FixedOrder
from pipecompile.planner.engine import engine_for
from pipecompile.planner.evaluation import Decisions, Simulation
from pipecompile.planner.problem import KIND_NAMES, Partition, Problem
from pipecompile.planner.replay import adapted, unlimited
from pipecompile.planner.schedules import SCHEDULES
from pipecompile.planner.simulator import Stages
from pipecompile.utils.quantities import format_seconds

COPIES = ("offload", "reload")
"""These events run beside a rank's tasks."""
BUSY_ENOUGH = 0.9


@dataclass(frozen=True)
class Baseline:
    """The usual pipeline: 1F1B, one stage per rank, equally many blocks in each, and the plan's micro-batches."""

    step_time: float
    peak_memory: float
    recomputes: bool
    fits: bool


def planned_stages(plan: Plan) -> Stages:
    """The simulator's view of the stages, which takes no simulation."""
    used = {event.kind for event in plan.timeline}.difference(("R", *COPIES))
    kinds = next(kinds for kinds, names in KIND_NAMES.items() if used == set(names))
    recomputed = np.array(plan.recomputed) if plan.recomputed else None
    stages, _ = Problem.of(plan).stages(Partition.of(plan.stages, plan.placement), kinds, recomputed)
    return stages


def busy_times(timeline: Sequence[Event], ranks: int) -> list[float]:
    busy = [0.0] * ranks
    for event in timeline:
        if event.kind not in COPIES:
            busy[event.rank] += event.end - event.start
    return busy


def memory_over_time(plan: Plan, simulation: Simulation, ranks: Iterable[int]) -> dict[int, list[tuple[float, float]]]:
    """For each task of these ranks: its end, and the rank's peak memory since the end of the task before."""
    levels = simulation.levels(simulation.stages)
    curves: dict[int, list[tuple[float, float]]] = {rank: [] for rank in ranks}
    for event in plan.timeline:
        if event.rank in curves and event.kind not in ("R", *COPIES):
            turn = simulation.problem.turn(event.kind, event.microbatch)
            level = levels["FBW".index(event.kind[0]), event.stage, turn]
            curves[event.rank].append((event.end, float(simulation.fixed[event.rank] + level)))
    return curves


def bottleneck(plan: Plan, stages: Stages, busy: Sequence[float], figures: Figures) -> tuple[int, str]:
    """The rank that is busiest, and a sentence on what limits the iteration."""
    rank = busy.index(max(busy))
    if (after := figures.exposed_reduction_time + figures.update_time) > plan.step_time:
        what = "the update" if after < 1.1 * figures.update_time else "the gradients' reduction and the update"
        return rank, (
            f"{what}, at {after / figures.iteration_time:.0%} of the iteration. A larger batch, or accumulation over "
            "several steps, lowers that share."
        )
    share, mean = busy[rank] / (plan.step_time or 1), sum(busy) / len(busy)
    period = busy[rank] / plan.microbatches
    if plan.microbatches == 1 and plan.ranks > 1:
        return rank, "there is one micro-batch, so the ranks take turns."
    if len(stages.wire) and stages.wire.max() > period:
        stage = int(stages.wire.argmax())
        return rank, (
            f"the link from stage {stage} to stage {stage + 1}. A message takes {format_seconds(stages.wire[stage])}, "
            f"and the busiest rank needs only {format_seconds(period)} for a micro-batch."
        )
    load = f"Rank {rank} works for {share:.0%} of the step"
    if busy[rank] >= 1.02 * mean > 0:
        load += f", {busy[rank] / mean - 1:.0%} more than the average rank"
    heaviest = max(layer.time for layer in plan.layers)
    if plan.ranks > 1 and heaviest * plan.ranks > sum(layer.time for layer in plan.layers):
        assert plan.binding is not None
        unit = [layer.time for layer in plan.layers].index(heaviest)
        name = _first_parameters(plan)[unit] or f"number {unit}"
        load += f". The unit with {name} is more than a rank's share, and no cut can divide it"
    if share >= BUSY_ENOUGH:
        return rank, f"computation. {load}."
    microbatches = counted(plan.microbatches, "micro-batch", "es")
    waits = "for messages, for copies to and from the host," if plan.host_steps else "for messages"
    return rank, f"waiting {waits} and for the pipeline to fill and drain, with {microbatches}. {load}."


def equal_cuts(plan: Plan, training: bool, barrier: bool) -> Baseline:
    """Simulate the baseline. If it fits only with everything recomputed, it recomputes, as its users would."""
    ranks, count = plan.ranks, plan.microbatches
    problem = replace(Problem.of(plan), hardware=unlimited(plan.hardware), correction=())
    starts = _block_starts(plan)
    starts = starts if len(starts) >= ranks else list(range(len(plan.layers)))
    firsts = (starts[len(starts) * rank // ranks] for rank in range(1, ranks))
    partition = Partition((0, *firsts, len(plan.layers)), tuple(range(ranks)))
    order = FixedOrder("1f1b", SCHEDULES["1f1b"].keys(ranks, 1, count))

    def baseline(recomputes: bool) -> Baseline:
        decisions = Decisions(recomputed=np.full(len(plan.layers), RECOMPUTE_ALL) if recomputes else None)
        simulation = Simulation(problem, Candidate(partition, order), engine_for(order.keys.size), decisions)
        if training and not barrier:  # a `Plan`, with an object for each task, takes much longer than its simulation
            time, peaks = float(simulation.finish.max()), (simulation.fixed + simulation.activations).tolist()
        else:
            other = adapted(simulation.plan(), count, training, barrier)
            time, peaks = other.step_time, list(other.peak_memory)
        fits = all(peak <= device.memory for peak, device in zip(peaks, plan.hardware, strict=True))
        return Baseline(time, max(peaks), recomputes, fits)

    plain = baseline(False)
    if plain.fits or not training:
        return plain
    recomputing = baseline(True)
    return recomputing if recomputing.fits else plain


def _first_parameters(plan: Plan) -> list[str | None]:
    """The name of each unit's first parameter."""
    assert plan.binding is not None
    cuts = plan.binding.cuts
    return [cuts[0].after if cuts else None, *(cut.before for cut in cuts)]


def _block_starts(plan: Plan) -> list[int]:
    """The first unit of each item of a list of modules, such as a transformer's layers."""
    firsts: dict[object, int] = {}
    for unit, name in enumerate(_first_parameters(plan)):
        block = list_item_of(name or "")
        if block is not None:
            firsts.setdefault(block, unit)
    return list(firsts.values())
