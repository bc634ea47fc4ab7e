"""Balance the forward and the backward pass each by itself, as a barrier between them demands.

Without a barrier, a rank with more forward work makes up for it with less backward work. With one, each pass takes as
long as its busiest rank. That matters where layers differ in their mix of the two, as frozen and trained ones do.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

import numpy as np

from pipecompile.planner.cuts import balanced_cuts
from pipecompile.planner.problem import FUSED, Partition, Problem
from pipecompile.planner.simulator import F, Floats, sum_by_rank

FORWARD_ODDS = (0.7, 1.0, 1.4, 2.0, 3.0)
"""The ratios of a stage's time for F to that for B and W that are tried, as multiples of the whole model's."""
UNEVEN_MIX = 0.05
"""A mix counts as uneven if some first layers have this share of the whole forward pass more, or less, than is due."""


def cuts_for_both_passes(
    problem: Problem, placement: Sequence[int], forced: Collection[int] = (), in_flight: Sequence[int] | None = None
) -> Partition | None:
    """Like `balanced_cuts`, but for the least sum of the two passes' busiest ranks. The result is not exact."""
    balanced = balanced_cuts(problem, placement, forced, in_flight)
    forward = float(problem.totals[F, -1])
    backward = float(problem.total_time[-1]) - forward
    if balanced is None or not 1e-6 * backward < forward < 1e6 * backward:
        return balanced

    def busiest(partition: Partition) -> float:
        stages, _ = problem.stages(partition, FUSED)
        return sum(float(sum_by_rank(stages, durations).max()) for durations in stages.duration)

    shares = [odds * forward / (odds * forward + backward) for odds in FORWARD_ODDS]
    others = [balanced_cuts(problem, placement, forced, in_flight, share) for share in shares]
    return min([balanced, *filter(None, others)], key=busiest)


def in_whole_rounds(problem: Problem, rounds: int) -> Floats:
    """The layers' times, scaled so that each of the model's two most different parts fills whole rounds of the ranks.

    Dealt out by these times, every rank gets the same share of both parts. With f for a frozen layer, on two ranks:

    ffTTTTTT   by time  ffT|TT|TT|T    by these  f|f|TTT|TTT
    """
    times, forward, total = np.diff(problem.total_time), problem.totals[F], problem.total_time
    surplus = np.abs(forward - total * forward[-1] / (total[-1] or 1.0))
    border = int(surplus.argmax())
    if surplus[border] <= UNEVEN_MIX * forward[-1]:
        return times
    share = total[border] / total[-1]
    wanted = min(max(round(share * rounds), 1), rounds - 1) / rounds
    return np.append(times[:border] * wanted / share, times[border:] * (1 - wanted) / (1 - share))
