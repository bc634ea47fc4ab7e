"""Cut a row of layers into stages of equal time."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

import numpy as np

from pipecompile.planner.problem import KEPT, PARAMETERS, SAVED, Partition, Problem
from pipecompile.planner.simulator import Floats

Table = Callable[[int], Floats]
"""For a stage's index, its cost if it holds layers i to j - 1, at [i, j]."""


def balanced_cuts(
    problem: Problem, placement: Sequence[int], forced: Collection[int] = (), in_flight: Sequence[int] | None = None
) -> Partition | None:
    """The cuts for this placement whose slowest stage is fastest; among those, the most even. The result is exact.

    A stage's time is that of its layers on its rank, plus one transfer each way at each of its ends. A stage begins
    at each layer in `forced`. With `in_flight`, each stage must hold that many micro-batches in its share of memory.
    """
    transfers = np.array([0.0, *(2 * problem.transfer_time(size, 0, -1) for size in problem.input_bytes[1:]), 0.0])
    barred = _barred(len(transfers), forced)
    spans, ends = _spans(problem.total_time), barred + transfers[:, None] + transfers[None, :]
    by_speed = {speed: spans / speed + ends for speed in set(problem.per_rank("speed"))}

    def times(stage: int) -> Floats:
        table = by_speed[problem.hardware[placement[stage]].speed]
        if in_flight is None:
            return table
        share = problem.hardware[placement[stage]].memory / placement.count(placement[stage])
        return np.where(_memory(problem, in_flight[stage]) <= share, table, np.inf)

    slowest, _ = _cheapest_path(times, len(placement), np.maximum)
    if np.isinf(slowest):
        return None
    _, bounds = _cheapest_path(lambda stage: _squares_up_to(times(stage), slowest), len(placement), np.add)
    return Partition(bounds, tuple(placement))


def smallest_cuts(problem: Problem, placement: Sequence[int], forced: Collection[int] = ()) -> Partition:
    """The cuts that need the least share of any rank's memory, with one micro-batch in flight."""
    needs = _memory(problem, 1) + _barred(len(problem.layers) + 1, forced)
    limits = problem.per_rank("memory")
    limits = np.minimum(limits, 1e6 * limits.min()) if np.isfinite(limits.min()) else np.ones(problem.ranks)
    _, bounds = _cheapest_path(lambda stage: needs / limits[placement[stage]], len(placement), np.maximum)
    return Partition(bounds, tuple(placement))


def in_pieces(problem: Problem, partition: Partition, count: int) -> Partition:
    """Cut each stage into up to `count` that save about equally much, at the narrowest places nearby."""
    saved = problem.totals[SAVED]
    bounds, placement = [0], []
    for span, rank in zip(partition.ranges, partition.placement, strict=True):
        places, cuts = np.arange(span.start + 1, span.stop), {span.stop}
        share = (saved[span.stop] - saved[span.start]) / count
        for piece in range(1, count if len(places) else 0):
            distance = np.abs(saved[places] - saved[span.start] - piece * share)
            cuts.add(int(places[(problem.input_bytes[places] + distance / 4).argmin()]))
        bounds += sorted(cuts)
        placement += [rank] * len(cuts)
    return Partition(tuple(bounds), tuple(placement))


def _spans(totals: Floats) -> Floats:
    return totals[None, :] - totals[:, None]


def _memory(problem: Problem, in_flight: int) -> Floats:
    totals = problem.totals
    at_b = totals[PARAMETERS] + (in_flight - 1) * totals[SAVED] + totals[KEPT]
    buffers = np.append(problem.input_bytes, 0.0)
    activations = np.maximum(_spans(totals[PARAMETERS] + in_flight * totals[SAVED]), _spans(at_b))
    return activations + in_flight * (buffers[:, None] + buffers[None, :])


def _barred(size: int, forced: Collection[int]) -> Floats:
    """Infinite for an empty stage, and for one that spans a forced cut."""
    table = np.where(np.tri(size, dtype=bool), np.inf, 0.0)
    for cut in forced:
        table[:cut, cut + 1 :] = np.inf
    return table


def _squares_up_to(table: Floats, limit: float) -> Floats:
    return np.where(table <= limit, (table / (limit or 1.0)) ** 2, np.inf)


def _cheapest_path(
    costs: Table, steps: int, combine: Callable[[Floats, Floats], Floats]
) -> tuple[float, tuple[int, ...]]:
    """The cheapest way from the first index to the last in exactly `steps` steps, by dynamic programming."""
    best = costs(0)[0]
    choices = []
    for step in range(1, steps):
        options = combine(best[:, None], costs(step))
        choices.append(options.argmin(axis=0))
        best = options[choices[-1], np.arange(len(best))]
    path = [len(best) - 1]
    for choice in reversed(choices):
        path.append(int(choice[path[-1]]))
    return float(best[-1]), (0, *reversed(path))
