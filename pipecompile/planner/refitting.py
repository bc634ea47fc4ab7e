"""Give a plan a barrier or a reversed backward pass, or take them away. No stage, and so no weight, has to move.

A barrier changes what a rank holds from a few micro-batches to all of them. So unlike `replay.adapted`, this chooses
anew what is recomputed and offloaded, and the stages' code has to be generated from its result.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from pipecompile.ir.plan import RECOMPUTE_ALL, Plan
from pipecompile.planner.candidate import Candidate, FixedOrder, PriorityRule, in_turns, keys_of, priority_rules
from pipecompile.planner.constraints import Constraints
from pipecompile.planner.engine import engine_for
from pipecompile.planner.evaluation import Simulation
from pipecompile.planner.fitting import MemoryFitter
from pipecompile.planner.planning import CORRECTIONS, Measure, with_measured_memory, with_worst_correction
from pipecompile.planner.problem import FUSED, SPLIT, Partition, Problem
from pipecompile.planner.replay import named_order
from pipecompile.planner.search import best_of, nearest_of


def refitted(
    plan: Plan, barrier: bool, constraints: Constraints, measure: Measure | None = None, reverses_backward: bool = False
) -> Plan:
    """The fastest order found that fits in memory, or else the one that comes nearest. Check its `peak_memory`."""
    problem = replace(Problem.of(plan), barrier=barrier, reverses_backward=reverses_backward)
    if barrier and set(plan.recomputed) == {RECOMPUTE_ALL}:  # perhaps by the user's wish, and it now holds more
        constraints = replace(constraints, recompute=True)
    results = []
    for _ in range(CORRECTIONS):
        planned = _best_order(plan, problem, constraints)
        results.append(planned if measure is None else with_measured_memory(planned, measure))
        if results[-1].fits or not planned.fits:
            break
        problem = with_worst_correction(results)
    best = best_of(results) or nearest_of(results)
    return replace(best.plan(), binding=plan.binding)


def _best_order(plan: Plan, problem: Problem, constraints: Constraints) -> Simulation:
    candidates = list(_candidates(plan, problem, constraints))
    fitter = MemoryFitter.of(problem, constraints, on_work=lambda simulation, repeats: None)
    engine = engine_for(len(candidates) * SPLIT * len(plan.stages) * plan.microbatches)
    plain = sorted((fitter.simulate(candidate, engine) for candidate in candidates), key=lambda start: start.time)

    fitted, to_beat = [], math.inf
    for start in plain:
        if start.time > to_beat:  # recomputation and offload only add time
            break
        fitted.append(fitter.fit(start))
        if fitted[-1].fits:
            to_beat = min(to_beat, fitted[-1].time)
    return best_of(fitted) or nearest_of(fitted)


def _candidates(plan: Plan, problem: Problem, constraints: Constraints) -> Iterator[Candidate]:
    """Each order as it is, and with each way of fitting it. The first waits for no memory, so is never stuck."""
    partition = Partition.of(plan.stages, plan.placement)
    kinds = FUSED if any(event.kind == "BW" for event in plan.timeline) else SPLIT
    as_planned = replace(problem, barrier=True, reverses_backward=plan.reverses_backward)
    own = FixedOrder(
        plan.schedule, keys_of(in_turns(plan.orders(), as_planned), kinds, len(plan.stages), plan.microbatches)
    )
    named = named_order(plan, plan.microbatches)
    orders: list[FixedOrder | PriorityRule] = [named or own]
    if named is None or constraints.schedule == "auto":
        orders += priority_rules(problem)
    budget = problem.budget(partition, in_flight=problem.ranks)
    for order in orders:
        yield Candidate(partition, order)
        for policy in constraints.fit_policies:
            yield Candidate(partition, order, budget, policy)
