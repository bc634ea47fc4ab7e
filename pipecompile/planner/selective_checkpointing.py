"""Choose the layers to recompute: those that cost the least time per byte freed, and no more than the limit needs."""

from __future__ import annotations

import heapq
import math
from typing import NamedTuple

import numpy as np

from pipecompile.ir.plan import KEEP, RECOMPUTE_ALL, RECOMPUTE_CHEAP
from pipecompile.planner.evaluation import Simulation
from pipecompile.planner.problem import Problem
from pipecompile.planner.simulator import B, F, Floats, Ints


class RecomputeSteps(NamedTuple):
    """The steps from recomputing nothing to recomputing everything. Each raises one layer to a level."""

    layer: Ints
    level: Ints
    price: Floats
    """Time per byte freed. It never falls from one step to the next."""


def cheapest_first(problem: Problem) -> RecomputeSteps:
    """Order the steps greedily. A step changes its neighbours' prices, since a recomputed run stores only one input."""
    layers, inputs = problem.layers, [*problem.input_bytes, 0.0]
    levels = [KEEP] * (len(layers) + 1)  # the extra one serves as either end's neighbour

    def price(index: int, level: int) -> float:
        layer = layers[index]
        if level == RECOMPUTE_CHEAP:
            time, freed = layer.cheap_time, layer.cheap_bytes
        else:
            time, freed = layer.forward, layer.saved_bytes
            if levels[index] == RECOMPUTE_CHEAP:
                time, freed = time - layer.cheap_time, freed - layer.cheap_bytes
            if levels[index + 1] == RECOMPUTE_ALL:
                freed += inputs[index + 1]
            if levels[index - 1] != RECOMPUTE_ALL:
                freed -= inputs[index]
        return time / freed if freed > 0 else math.inf

    queue = []
    for index, layer in enumerate(layers):
        queue.append((price(index, RECOMPUTE_ALL), index, RECOMPUTE_ALL))
        if layer.cheap_bytes:
            queue.append((price(index, RECOMPUTE_CHEAP), index, RECOMPUTE_CHEAP))
    heapq.heapify(queue)

    steps, highest = [], 0.0
    while queue:
        queued_price, index, level = heapq.heappop(queue)
        if levels[index] >= level or queued_price != price(index, level):
            continue  # a later entry has replaced this one
        levels[index] = level
        if queued_price < math.inf:
            highest = max(highest, queued_price)
        steps.append((index, level, highest))
        for other in range(max(index - 1, 0), min(index + 2, len(layers))):
            heapq.heappush(queue, (price(other, RECOMPUTE_ALL), other, RECOMPUTE_ALL))
    return RecomputeSteps(*map(np.array, zip(*steps, strict=True)))


def least_recomputed(simulation: Simulation, steps: RecomputeSteps, target: Floats) -> Ints:
    """Each layer's level, such that each rank's activations stay within `target` in this order, or come nearest to it.

    A step is worth more in a stage whose activations wait longer for their B, and nothing if they do not wait. With
    a barrier all of them wait at once, so how long does not matter.
    """
    problem, candidate, stages = simulation.problem, simulation.candidate, simulation.stages

    # Sort the useful steps by rank, and within a rank by worth.
    waits = _tasks_between_f_and_b(simulation)
    if problem.barrier:
        waits = np.sign(waits)
    stage = np.searchsorted(candidate.partition.bounds, steps.layer, side="right") - 1
    useful = np.flatnonzero(waits[stage] > 0)
    useful = useful[np.lexsort((steps.price[useful] / waits[stage[useful]], stages.rank[stage[useful]]))]
    rank = stages.rank[stage[useful]]
    place_on_rank = np.arange(len(useful)) - np.searchsorted(rank, rank)

    def levels_after(counts: Ints) -> Ints:
        levels, taken = np.zeros(len(problem.layers), np.int64), useful[place_on_rank < counts[rank]]
        np.maximum.at(levels, steps.layer[taken], steps.level[taken])
        return levels

    # Bisect for the number of steps, on all ranks at once.
    low = np.zeros(problem.ranks, np.int64)
    high = np.where(simulation.activations > target, np.bincount(rank, minlength=problem.ranks), 0)
    while (high - low > 1).any():
        middle = (low + high + 1) // 2
        lighter, _ = problem.stages(candidate.partition, candidate.order.kinds, levels_after(middle))
        peaks = simulation.max_by_rank(simulation.levels(lighter).max(axis=(0, 2)))
        is_enough = (peaks <= target + 1e-12 * np.abs(target)) | (middle == high)
        low, high = np.where(is_enough, low, middle), np.where(is_enough, middle, high)
    return levels_after(high)


def _tasks_between_f_and_b(simulation: Simulation) -> Floats:
    """For each stage, how many tasks its rank runs between an F and its B, on average."""
    positions = simulation.positions
    return (positions[B] - positions[F] - 1).mean(axis=1)
