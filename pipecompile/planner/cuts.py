"""Cut a sequence of layers into stages of equal time, or of equal memory, by dynamic programming."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from pipecompile.ir.costs import nodes_of
from pipecompile.planner.problem import KEPT, PARAMETERS, SAVED, SPLIT, Partition, Problem
from pipecompile.planner.simulator import F, Floats

SpanCosts = Callable[[int], Floats]
"""For a stage's index, its cost for each span of a band."""


class _End(NamedTuple):
    """One end of a stage: its rank, and the rank across the cut."""

    rank: int
    peer: int


class _Band:
    """The spans of up to `width` layers, which a stage could be. Long models need only a narrow band of all spans.

    At [j, k] is the span that ends before layer j and has `width - k` layers.
    """

    def __init__(self, layers: int, width: int, forced: Collection[int]) -> None:
        stops = np.arange(layers + 1)[:, None]
        starts = stops - np.arange(width, 0, -1)
        cuts = np.array(sorted({0, *forced}))
        earliest = cuts[np.maximum(np.searchsorted(cuts, stops) - 1, 0)]
        self.starts = np.maximum(starts, 0)
        self.barred = np.where(starts < earliest, np.inf, 0.0)
        """Infinite for a span that begins before the first layer, or that crosses a forced cut."""

    def sums(self, totals: Floats) -> Floats:
        return totals[:, None] - totals[self.starts]

    def at_ends(self, values: Floats) -> Floats:
        return values[:, None] + values[self.starts]


def balanced_cuts(
    problem: Problem,
    placement: Sequence[int],
    forced: Collection[int] = (),
    in_flight: Sequence[int] | None = None,
    forward_share: float | None = None,
    with_delays: bool = False,
) -> Partition | None:
    """The cuts for this placement whose slowest stage is fastest; among those, the most even. The result is exact.

    A stage's time is the simulator's, or its link's if that is busy for longer. A stage begins at each layer in
    `forced`. With `in_flight`, each stage must hold that many micro-batches in its share of memory.
    With `forward_share`, a stage has only that share of its time for F, and only the rest for B and W.
    `with_delays` adds a message's delay at each end, which an order without slack waits for.
    """
    cuts, neighbours = np.arange(len(problem.layers) + 1), (placement[0], *placement, placement[-1])
    ends = _alike_ends(problem, placement)
    speeds, limits = problem.per_rank("speed"), problem.per_rank("memory")
    shares = limits / np.maximum(np.bincount(placement, minlength=problem.ranks), 1)

    def times(band: _Band) -> SpanCosts:
        spans = band.sums(problem.total_time)
        if forward_share is not None:
            forward = band.sums(problem.totals[F])
            spans = np.maximum(forward / forward_share, (spans - forward) / (1 - forward_share))

        @lru_cache(maxsize=8)
        def table(start: _End, stop: _End, held: int | None, share: float) -> Floats:
            rank = start.rank
            entering, leaving = (
                problem.message_costs(cuts, rank, start.peer),
                problem.message_costs(cuts, stop.rank, stop.peer),
            )
            before, after = (2 * end.work + with_delays * end.delay for end in (entering, leaving))
            after += SPLIT * problem.hardware[rank].task_overhead
            time = np.maximum(spans / speeds[rank] + before[band.starts] + after[:, None], leaving.wire[:, None])
            fits = held is None or _memory(problem, band, held) <= share
            return np.where(fits, time + band.barred, np.inf)

        def of_stage(stage: int) -> Floats:
            before, rank, after = neighbours[stage : stage + 3]
            held = None if in_flight is None else in_flight[stage]
            return table(ends[rank, before], ends[rank, after], held, shares[rank])

        return of_stage

    floor = problem.total_time / speeds.max()
    band, slowest, _ = _lowest_maximum(times, len(placement), floor, forced, _longest(problem, in_flight, shares))
    if np.isinf(slowest):
        return None

    # Among the cuts with no slower stage, the least sum of squares is the most even.
    table = times(band)
    _, bounds = _cheapest_path(band, lambda stage: _squares_up_to(table(stage), slowest), len(placement), np.add)
    return Partition(bounds, tuple(placement))


def even_cuts(problem: Problem, placement: Sequence[int]) -> Partition:
    """Equally many layers in each stage, or as nearly as can be."""
    layers, count = len(problem.layers), len(placement)
    return Partition(tuple(stage * layers // count for stage in range(count + 1)), tuple(placement))


def smallest_cuts(
    problem: Problem, placement: Sequence[int], forced: Collection[int] = (), in_flight: int = 1
) -> Partition:
    """The cuts that need the least share of any rank's memory, with so many micro-batches in flight."""
    limits = problem.per_rank("memory")
    limits = np.minimum(limits, 1e6 * limits.min()) if np.isfinite(limits.min()) else np.ones(problem.ranks)

    def shares(band: _Band) -> SpanCosts:
        needs = _memory(problem, band, in_flight) + band.barred
        return lambda stage: needs / limits[placement[stage]]

    floor = (problem.totals[PARAMETERS] + problem.totals[SAVED]) / limits.max()
    *_, bounds = _lowest_maximum(shares, len(placement), floor, forced, len(problem.layers))
    return Partition(bounds, tuple(placement))


def subdivide(problem: Problem, partition: Partition, count: int) -> Partition:
    """Cut each stage into up to `count` with about equal activations, where few bytes cross the cuts."""
    saved = problem.totals[SAVED]
    bounds, placement = [0], []
    for span, rank in zip(partition.ranges, partition.placement, strict=True):
        places, cuts = np.arange(span.start + 1, span.stop), {span.stop}
        share = (saved[span.stop] - saved[span.start]) / count
        for part in range(1, count if len(places) else 0):
            distance = np.abs(saved[places] - saved[span.start] - part * share)
            cuts.add(int(places[(problem.input_bytes[places] + distance / 4).argmin()]))
        bounds += sorted(cuts)
        placement += [rank] * len(cuts)
    return Partition(tuple(bounds), tuple(placement))


def _alike_ends(problem: Problem, placement: Sequence[int]) -> dict[tuple[int, int], _End]:
    """For each rank and its peer, the first such pair with the same costs. Those share their tables."""
    firsts: dict[object, _End] = {}
    ends, nodes = {}, nodes_of(problem.hardware)
    neighbours = (placement[0], *placement, placement[-1])
    for rank, peer in dict.fromkeys((*pairwise(neighbours), *pairwise(neighbours[::-1]))):
        kind = problem.hardware[rank], problem.hardware[peer], rank == peer, nodes[rank] == nodes[peer]
        ends[rank, peer] = firsts.setdefault(kind, _End(rank, peer))
    return ends


def _memory(problem: Problem, band: _Band, in_flight: int) -> Floats:
    """What each span holds with so many micro-batches between F and B."""
    totals = problem.totals
    at_b = totals[PARAMETERS] + (in_flight - 1) * totals[SAVED] + totals[KEPT]
    activations = np.maximum(band.sums(totals[PARAMETERS] + in_flight * totals[SAVED]), band.sums(at_b))
    return activations + in_flight * band.at_ends(problem.cut_bytes)


def _longest(problem: Problem, in_flight: Sequence[int] | None, shares: Floats) -> int:
    """The most layers that a stage can have and still fit."""
    if in_flight is None:
        return len(problem.layers)
    held = problem.totals[PARAMETERS] + min(in_flight) * problem.totals[SAVED]
    return int((np.searchsorted(held, held + shares.max(), side="right") - np.arange(len(held))).max())


def _squares_up_to(table: Floats, limit: float) -> Floats:
    return np.where(table <= limit, (table / (limit or 1.0)) ** 2, np.inf)


def _lowest_maximum(
    costs: Callable[[_Band], SpanCosts], stages: int, floor: Floats, forced: Collection[int], longest: int
) -> tuple[_Band, float, tuple[int, ...]]:
    """The cuts whose costliest stage costs least: the band that holds them, that cost, and their bounds.

    `floor` has running totals of a lower bound on the layers' costs. The band grows until that rules out longer spans.
    """
    layers = len(floor) - 1
    width = 2 * math.ceil(layers / stages)
    while True:
        width = min(width, longest, layers)
        band = _Band(layers, width, forced)
        worst, bounds = _cheapest_path(band, costs(band), stages, np.maximum)
        if width == min(longest, layers) or worst < (floor[width + 1 :] - floor[: -width - 1]).min():
            return band, worst, bounds
        width *= 2


def _cheapest_path(
    band: _Band, costs: SpanCosts, stages: int, combine: Callable[[Floats, Floats], Floats]
) -> tuple[float, tuple[int, ...]]:
    """The least combined cost of covering all layers with exactly so many stages, and their bounds."""
    stops = np.arange(len(band.starts))
    best, choices = np.where(stops == 0, 0.0, np.inf), []
    for stage in range(stages):
        options = combine(best[band.starts], costs(stage))
        chosen = options.argmin(axis=1)
        choices.append(band.starts[stops, chosen])
        best = options[stops, chosen]
    path = [len(best) - 1]
    for choice in reversed(choices):
        path.append(int(choice[path[-1]]))
    return float(best[-1]), tuple(reversed(path))
