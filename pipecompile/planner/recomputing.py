"""Choose the layers to recompute: those that cost the least time per byte saved, and no more than a limit needs."""

from __future__ import annotations

import heapq
import math
from typing import NamedTuple

import numpy as np

from pipecompile.ir.plan import KEEP, REDO_ALL, REDO_CHEAP
from pipecompile.planner.evaluation import Outcome
from pipecompile.planner.problem import Problem
from pipecompile.planner.simulator import B, F, Floats, Ints


class Ladder(NamedTuple):
    """Steps from recomputing nothing to recomputing everything. Each takes one layer to a level."""

    layer: Ints
    level: Ints
    price: Floats
    """Time per byte saved. It never falls."""


def ladder(problem: Problem) -> Ladder:
    """Greedily. A layer saves more beside one that is wholly recomputed, since one of them need not store its input."""
    layers, inputs = problem.layers, [*problem.input_bytes, 0.0]
    levels = [KEEP] * (len(layers) + 1)  # the extra one serves as either end's neighbour

    def price(index: int, level: int) -> float:
        layer, is_light = layers[index], levels[index] == REDO_CHEAP
        time, size = layer.cheap_time, layer.cheap_bytes
        if level == REDO_ALL:
            time, size = layer.forward - is_light * time, layer.saved_bytes - is_light * size
            size += inputs[index + 1] * (levels[index + 1] == REDO_ALL)
            size -= inputs[index] * (levels[index - 1] != REDO_ALL)
        return time / size if size > 0 else math.inf

    queue = [(price(at, REDO_ALL), at, REDO_ALL) for at in range(len(layers))]
    queue += [(price(at, REDO_CHEAP), at, REDO_CHEAP) for at, layer in enumerate(layers) if layer.cheap_bytes]
    heapq.heapify(queue)
    steps, highest = [], 0.0
    while queue:
        offered, index, level = heapq.heappop(queue)
        if levels[index] >= level or offered != price(index, level):
            continue
        levels[index], highest = level, max(highest, offered if offered < math.inf else 0.0)
        steps.append((index, level, highest))
        for other in range(max(index - 1, 0), min(index + 2, len(layers))):
            heapq.heappush(queue, (price(other, REDO_ALL), other, REDO_ALL))
    return Ladder(*map(np.array, zip(*steps, strict=True)))


def least_recomputed(outcome: Outcome, steps: Ladder, target: Floats) -> Ints:
    """The levels with which each rank's activations stay within `target` in this order, or come nearest to it.

    A step counts for more in a stage whose activations wait longer for their B, and for nothing if they do not wait.
    """
    problem, partition, stages = outcome.problem, outcome.candidate.partition, outcome.stages
    waits = _tasks_between(outcome)
    stage = np.searchsorted(partition.bounds, steps.layer, side="right") - 1
    useful = np.flatnonzero(waits[stage] > 0)
    useful = useful[np.lexsort((steps.price[useful] / waits[stage[useful]], stages.rank[stage[useful]]))]
    rank = stages.rank[stage[useful]]
    place = np.arange(len(useful)) - np.searchsorted(rank, rank)

    def levels(counts: Ints) -> Ints:
        result, taken = np.zeros(len(problem.layers), np.int64), useful[place < counts[rank]]
        np.maximum.at(result, steps.layer[taken], steps.level[taken])
        return result

    low = np.zeros(problem.ranks, np.int64)
    high = np.bincount(rank, minlength=problem.ranks) * (outcome.activations > target)
    while (high - low > 1).any():
        middle = (low + high + 1) // 2
        trial, _ = problem.stages(partition, outcome.candidate.order.kinds, levels(middle))
        is_enough = outcome.over_stages(outcome.levels(trial).max(axis=(0, 2))) <= target + 1e-12 * np.abs(target)
        is_enough |= middle == high
        low, high = np.where(is_enough, low, middle), np.where(is_enough, middle, high)
    return levels(high)


def _tasks_between(outcome: Outcome) -> Floats:
    """For each stage, how many tasks its rank runs between an F and its B, on average."""
    positions = outcome.positions
    return (positions[B] - positions[F] - 1).mean(axis=1)
