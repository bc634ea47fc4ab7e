"""Timelines in the Trace Event format, which Perfetto and chrome://tracing open."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pipecompile.ir.plan import HOST_ACTIONS, Event, Task


def trace_json(timelines: Mapping[str, Sequence[Event]]) -> str:
    """Each timeline is a process, with a track for each rank's tasks and one for its copies to and from the host."""
    events = [each for process, item in enumerate(timelines.items(), 1) for each in _events(process, *item)]
    lines = ",\n".join(map(json.dumps, events))
    return f'{{"otherData": {{"format": "pipecompile trace"}}, "traceEvents": [\n{lines}\n]}}\n'


def _events(process: int, title: str, timeline: Sequence[Event]) -> Iterator[dict[str, Any]]:
    yield {"ph": "M", "name": "process_name", "pid": process, "args": {"name": title}}
    ends: dict[int, int] = {}
    for rank, kind, stage, microbatch, start, end in sorted(timeline, key=lambda event: (event.start, event.end)):
        is_copy = kind in HOST_ACTIONS
        place = {"pid": process, "tid": (track := 100_000 * process + 2 * rank + is_copy)}
        if track not in ends:
            yield {"ph": "M", "name": "thread_name", **place, "args": {"name": f"rank {rank}" + " copies" * is_copy}}
            yield {"ph": "M", "name": "thread_sort_index", **place, "args": {"sort_index": track}}
        first = max(round(start * 1e9), ends.get(track, 0))  # a viewer drops a slice that rounding has made overlap
        ends[track] = max(first + 1, round(end * 1e9))
        times = {"ts": first / 1e3, "dur": (ends[track] - first - 1) / 1e3}
        details = {"stage": stage, "microbatch": microbatch}
        yield {"ph": "X", "name": str(Task(kind, stage, microbatch)), "cat": kind, **place, **times, "args": details}
