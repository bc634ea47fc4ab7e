"""Say when a plan is much slower than one with other options would be, and name those options.

The others are rough plans on the same table of costs, so following the advice gains at least about what it says.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from pipecompile.compiler.options import Options, replica_counts
from pipecompile.compiler.strategy import USUAL_MICROBATCHES_PER_RANK
from pipecompile.ir.costs import Hardware, LayerCost
from pipecompile.ir.gpu_presets import LAUNCH_SECONDS
from pipecompile.ir.plan import MAX_MICROBATCHES, MAX_RANKS, Plan
from pipecompile.planner.constraints import Constraints
from pipecompile.planner.planning import rough_plan, time_without_idling
from pipecompile.planner.problem import Problem
from pipecompile.planner.replay import unlimited
from pipecompile.utils.quantities import format_seconds

MUCH_FASTER, TOLERABLE, VERY_SLOW = 1.2, 1.5, 2.0
"""Ratios of iteration times. Recomputing everything is tolerable."""
LEAST_LAUNCHES = 20
"""While a unit's forward pass takes as long as so many launches, its time is about proportional to its rows."""


class _Alternative(NamedTuple):
    words: str
    problem: Problem
    constraints: Constraints

    def iteration_time(self) -> float:
        plan = rough_plan([self.problem], self.constraints)
        return math.inf if plan is None else plan.iteration_time


class Adviser:
    def __init__(self, plan: Plan, has_barrier: bool, options: Options, machine: Sequence[Hardware]) -> None:
        """`machine` is the ranks' hardware, before the options' limit."""
        self._plan, self._options, self._machine = plan, options, tuple(machine)
        is_reversed = has_barrier and plan.reverses_backward
        self._problem = replace(Problem.of(plan), barrier=has_barrier, reverses_backward=is_reversed)

    def on_memory(self, can_split_further: bool) -> str | None:
        """If memory forces a very slow plan: how slow, and the cheapest way out."""
        plan, problem = self._plan, self._problem
        all_in_flight = plan.microbatches * sum(layer.saved_bytes + layer.output_bytes for layer in plan.layers)
        is_roomy = max(plan.peak_memory) + all_in_flight < problem.per_rank("memory").min()
        if is_roomy or plan.step_time < VERY_SLOW * time_without_idling(problem):
            return None
        boundless = replace(problem, hardware=unlimited(plan.hardware))
        unhindered = _Alternative("", boundless, self._options.constraints).iteration_time()
        if plan.iteration_time < VERY_SLOW * unhindered:
            return None
        cause = (
            f"Memory makes this plan {plan.iteration_time / unhindered:.1f} times as slow as it could be: "
            f"{format_seconds(plan.iteration_time)} an iteration, against {format_seconds(unhindered)}."
        )

        best: tuple[float, str] | None = None
        for way in self._ways_out(can_split_further):
            time = way.iteration_time()
            cost = time * way.problem.ranks * way.problem.replicas / self._options.gpus
            if best is None or MUCH_FASTER * cost < best[0]:
                best = cost, f"The cheapest way out is {way.words}, at about {format_seconds(time)}."
            if best[0] < TOLERABLE * unhindered:
                break
        if best is None or MUCH_FASTER * best[0] > plan.iteration_time:
            return f"{cause} The way out is more memory on each rank, or shorter rows."
        return f"{cause} {best[1]}"

    def on_replicas(self, working: int, rows: float = 1) -> str | None:
        """If another number of replicas would be much faster.

        `working` of the present ones get micro-batches. Those have `rows` in the mean, which may be parted further.
        """
        ideal = time_without_idling(self._problem) * working / self._options.replicas
        if self._plan.iteration_time < MUCH_FASTER * ideal:
            return None
        times = {layout.words: layout.iteration_time() for layout in self._other_layouts(working, rows)}
        words = min(times, key=times.__getitem__, default=None)
        if words is None or self._plan.iteration_time < MUCH_FASTER * times[words]:
            return None
        return (
            f"With {words} an iteration would take about {format_seconds(times[words])}, so it would be "
            f'{self._plan.iteration_time / times[words]:.1f} times as fast. replicas="auto" finds the best count.'
        )

    def _ways_out(self, can_split_further: bool) -> Iterator[_Alternative]:
        """First those that cost nothing, then the one that costs precision, and last those that cost money."""
        options, problem, constraints = self._options, self._problem, self._options.constraints
        if options.recompute is False:
            yield _Alternative('recompute="auto"', problem, replace(constraints, recompute="auto"))
        if options.offload is False:
            yield _Alternative('offload="auto"', problem, replace(constraints, offload="auto"))
        if options.schedule != "auto" or options.stages_per_rank:
            words = 'schedule="auto"' + (" without stages_per_gpu" if options.stages_per_rank else "")
            yield _Alternative(words, problem, replace(constraints, schedule="auto", stages_per_rank=None))
        if can_split_further and 2 * problem.microbatches <= MAX_MICROBATCHES:
            finer = _resized(problem, 1 / 2, 2 * problem.microbatches)
            yield _Alternative(f"microbatches={finer.microbatches}", finer, constraints)
        yield from (layout for layout in self._other_layouts(options.replicas) if layout.problem.ranks > problem.ranks)
        whole = replace(options, memory_limit=None).limited(self._machine)
        if options.memory_limit and whole[0].memory < math.inf:
            yield _Alternative("to leave memory_limit out", replace(problem, hardware=whole), constraints)
        if any(layer.gradient_bytes > layer.trained_bytes for layer in problem.layers):
            narrow = replace(problem, layers=tuple(map(_with_narrow_gradients, problem.layers)))
            yield _Alternative("grad_dtype=torch.bfloat16, which loses some precision", narrow, constraints)
        for factor in (2, 4):
            if options.are_ranks_alike and factor * options.gpus <= MAX_RANKS:
                more = replace(options, ranks=factor * options.ranks).with_replicas(options.replicas)
                yield _Alternative(f"gpus={more.gpus}", self._for_layout(more, problem.microbatches), constraints)

    def _other_layouts(self, working: int, rows: float = 1) -> Iterator[_Alternative]:
        """Each shares out the same micro-batches, or smaller ones to fill its pipeline. The nearest come first."""
        options, total = self._options, working * self._plan.microbatches
        counts = [count for count in replica_counts(options.gpus) if count != options.replicas and count <= total]
        for count in sorted(counts, key=lambda count: abs(math.log(count / options.replicas))):
            layout, each, share = options.with_replicas(count), math.ceil(total / count), 1.0
            to_fill = int(total * rows / (USUAL_MICROBATCHES_PER_RANK * options.gpus))
            if layout.ranks > 1 and (fewer := max(to_fill, self._least_rows(rows))) < rows:
                each, share = math.ceil(round(total * rows) / fewer / count), fewer / math.ceil(rows)
            if options.are_ranks_alike and each <= MAX_MICROBATCHES:
                words = f"replicas={count}" + (f" and microbatches={each}" if options.microbatches else "")
                yield _Alternative(words, _resized(self._for_layout(layout, each), share, each), options.constraints)

    def _least_rows(self, rows: float) -> int:
        """Down to which the costs of a micro-batch of `rows` can be scaled."""
        layers, device = self._problem.layers, self._machine[0]
        per_row = sum(layer.forward for layer in layers) / len(layers) / math.ceil(rows)
        launches = LEAST_LAUNCHES * (device.launch_time or LAUNCH_SECONDS)
        return math.ceil(launches / per_row if per_row else rows)

    def _for_layout(self, layout: Options, microbatches: int) -> Problem:
        """Each rank gets the correction of the one that is as far along the present pipeline."""
        problem, hardware = self._problem, layout.limited(self._machine[:1] * layout.ranks)
        places = [rank * problem.ranks // layout.ranks for rank in range(layout.ranks)]
        correction = problem.correction and tuple(problem.correction[place] for place in places)
        return replace(
            problem, hardware=hardware, microbatches=microbatches, replicas=layout.replicas, correction=correction
        )


def _resized(problem: Problem, share: float, microbatches: int) -> Problem:
    """With micro-batches that have this share of the rows."""
    times = ("forward", "backward_input", "backward_weight", "cheap_time")
    sizes = ("saved_bytes", "kept_bytes", "output_bytes", "working_bytes", "cheap_bytes")
    layers = []
    for layer in problem.layers:
        layers.append(replace(layer, **{name: getattr(layer, name) * share for name in (*times, *sizes)}))
    return replace(problem, layers=tuple(layers), microbatches=microbatches)


def _with_narrow_gradients(layer: LayerCost) -> LayerCost:
    saving = min(layer.gradient_bytes - layer.trained_bytes, layer.parameter_bytes - layer.state_bytes)
    return replace(layer, parameter_bytes=layer.parameter_bytes - saving, gradient_bytes=layer.gradient_bytes - saving)
