"""Cut a row of layers into stages of equal time."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from pipecompile.ir.plan import Hardware, LayerCost

Table = NDArray[np.float64]


def balanced_stages(
    layers: Sequence[LayerCost], count: int, hardware: Hardware, forced: Collection[int] = ()
) -> tuple[range, ...]:
    """Return the `count` stages whose slowest is fastest; among those, the most even.

    A stage's time is that of its layers plus one transfer each way at each of its ends.
    A stage begins at each layer in `forced`. The result is exact: dynamic programming over all cuts.
    """
    times = stage_times(layers, hardware)
    for cut in forced:
        times[:cut, cut + 1 :] = np.inf
    slowest, _ = _cheapest_path(times, count, np.maximum)
    assert np.isfinite(slowest), "more stages than layers, or more forced cuts than stages"
    _, bounds = _cheapest_path(np.where(times <= slowest, times**2, np.inf), count, np.add)
    return tuple(range(start, stop) for start, stop in pairwise(bounds))


def stage_times(layers: Sequence[LayerCost], hardware: Hardware) -> Table:
    """Entry [i, j] is the time of a stage of layers i to j - 1, and infinite unless i < j."""
    total = np.cumsum([0.0, *(layer.time for layer in layers)])
    transfer = np.array([0.0, *(2 * hardware.transfer_time(layer.output_bytes) for layer in layers[:-1]), 0.0])
    times = (total + transfer)[None, :] - (total - transfer)[:, None]
    times[np.tril_indices(len(total))] = np.inf
    return times


def _cheapest_path(costs: Table, steps: int, combine: Callable[[Table, Table], Table]) -> tuple[float, list[int]]:
    """The cheapest way from the first index to the last in exactly `steps` steps."""
    best = costs[0]
    choices = []
    for _ in range(steps - 1):
        options = combine(best[:, None], costs)
        choices.append(options.argmin(axis=0))
        best = options.min(axis=0)
    path = [len(costs) - 1]
    for choice in reversed(choices):
        path.append(int(choice[path[-1]]))
    return float(best[-1]), [0, *reversed(path)]
