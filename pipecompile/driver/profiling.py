"""Put the ranks' measurements of a step together."""

from __future__ import annotations

from collections.abc import Sequence

from pipecompile.ir.graph import Phase
from pipecompile.ir.plan import Event, Plan
from pipecompile.ir.profile import Profile
from pipecompile.runtime.profiling import Span


def profile_of(plan: Plan, measured: Sequence[tuple[list[Span], int]]) -> Profile:
    """`measured` has each rank's tasks and its peak. B and W become one event where the plan has them as one.

    Of several replicas it keeps the first one's timeline, and the highest peak at each place.
    """
    peaks = tuple(max(peak for _, peak in measured[rank :: plan.ranks]) for rank in range(plan.ranks))
    measured = measured[: plan.ranks]
    is_fused = any(event.kind == "BW" for event in plan.timeline)
    origin = min(start for spans, _ in measured for task, start, _ in spans if task.microbatch is not None)
    events: list[Event] = []
    for rank, (spans, _) in enumerate(measured):
        for (function, stage, microbatch), start, end in spans:
            if microbatch is None:
                continue
            event = Event(rank, Phase(function).name, stage, microbatch, start - origin, end - origin)
            if is_fused and event.kind == "W":
                events[-1] = events[-1]._replace(kind="BW", end=event.end)
            else:
                events.append(event)
    events.sort(key=lambda event: event.end)
    return Profile(tuple(events), events[-1].end, peaks)
