"""The one simulator: given each rank's order of tasks, find when they run and how much memory they hold."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Sequence

from pipecompile.errors import PlanError
from pipecompile.ir.plan import Event, Hardware, LayerCost, Task


def simulate(
    stages: Sequence[LayerCost], placement: Sequence[int], orders: Sequence[Iterable[Task]], hardware: Hardware
) -> tuple[Event, ...]:
    """Run every task as early as its rank and the task that feeds it allow. A transfer is a pure delay."""
    queues = [deque(order) for order in orders]
    free_at = [0.0] * len(queues)
    ends: dict[Task, float] = {}
    waiting: dict[Task, list[int]] = {}
    runnable = deque(range(len(queues)))
    events = []
    while runnable:
        rank = runnable.popleft()
        while queues[rank]:
            task = queues[rank][0]
            start = free_at[rank]
            if (feeder := _feeder(task, len(stages))) is not None:
                if feeder not in ends:
                    waiting.setdefault(feeder, []).append(rank)
                    break
                size = stages[min(feeder.stage, task.stage)].output_bytes
                delay = 0.0 if placement[feeder.stage] == rank else hardware.transfer_time(size)
                start = max(start, ends[feeder] + delay)
            done = queues[rank].popleft()._replace(kind=task.kind[0])  # BW feeds what B feeds
            ends[done] = free_at[rank] = start + _duration(task.kind, stages[task.stage])
            runnable.extend(waiting.pop(done, ()))
            events.append(Event(rank, *task, start, ends[done]))
    if stuck := [f"rank {rank} at {queue[0]}" for rank, queue in enumerate(queues) if queue]:
        raise PlanError(f"the schedule cannot run; these tasks wait for ever: {', '.join(stuck)}")
    return tuple(sorted(events, key=lambda event: event.end))


def _feeder(task: Task, stages: int) -> Task | None:
    kind, stage, microbatch = task
    if kind == "F":
        return Task("F", stage - 1, microbatch) if stage else None
    if kind == "W":
        return Task("B", stage, microbatch)
    return Task("F", stage, microbatch) if stage == stages - 1 else Task("B", stage + 1, microbatch)


def _duration(kind: str, cost: LayerCost) -> float:
    parts = {"F": cost.forward, "B": cost.backward_input, "W": cost.backward_weight}
    return sum(parts[letter] for letter in kind)


def peak_memory(stages: Sequence[LayerCost], placement: Sequence[int], timeline: Iterable[Event]) -> tuple[int, ...]:
    """Per rank: what its stages hold throughout, plus the most activations that it holds between two tasks."""
    held = [0] * (max(placement) + 1)
    for cost, rank in zip(stages, placement, strict=True):
        held[rank] += cost.parameter_bytes
    peak = list(held)
    for event in timeline:
        cost = stages[event.stage]
        change = {"F": cost.saved_bytes, "B": cost.kept_bytes - cost.saved_bytes, "W": -cost.kept_bytes}
        for letter in event.kind:
            held[event.rank] += change[letter]
            peak[event.rank] = max(peak[event.rank], held[event.rank])
    return tuple(peak)
