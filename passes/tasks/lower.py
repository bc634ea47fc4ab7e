"""Turn a plan into one list of instructions per rank."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import count
from typing import NamedTuple

from pipecompile.ir.graph import Phase, body, is_seed
from pipecompile.ir.plan import HOST_ACTIONS, Event, Plan
from pipecompile.ir.program import (
    HOST_TRANSFERS,
    Channel,
    Compute,
    Endpoint,
    HostTransfer,
    Instruction,
    Pause,
    Transfer,
)
from pipecompile.ir.stage import StageGraphs
from pipecompile.passes.tasks.late_receives import late_receives


class _Message(NamedTuple):
    channel: Channel
    microbatch: int
    produced: int
    """The index in the timeline of the event that makes it."""
    consumed: int

    def transfer(self, action: str) -> Transfer:
        return Transfer(action, self.channel.name, self.microbatch)


def lower(
    plan: Plan, stages: Sequence[StageGraphs], channels: Sequence[Channel], awaits_gradients: bool = False
) -> tuple[tuple[Instruction, ...], ...]:
    """Put transfers between the tasks, such that all ranks post them in one global order.

    F(1, 0)   becomes   post_recv("F0>F1", 0); wait_recv("F0>F1", 0); forward(1, 0); post_send("F1>F2", 0)

    The order is that in which the simulated tasks end. A receive is posted before the first task that ends after
    its producer does, so the data arrives during that task; on GPUs it may come just after that task instead (see
    `late_receives`). A send is waited for once its consumer should have ended. NCCL matches transfers by order alone
    and may block in any of them; this is safe even then.
    """
    turn = {
        (Endpoint(event.kind[0], event.stage), event.microbatch): index for index, event in enumerate(plan.timeline)
    }
    messages = [
        _Message(channel, microbatch, turn[channel.source, microbatch], turn[channel.target, microbatch])
        for channel in channels
        for microbatch in range(plan.microbatches)
    ]
    messages.sort(key=lambda message: message.produced)
    on_gpus = any(not payload.on_cpu for channel in channels for payload in channel.payloads)
    late = late_receives(plan, [(each.produced, each.consumed) for each in messages]) if on_gpus else {}
    own_messages: list[dict[int, _Message]] = [{} for _ in range(plan.ranks)]
    for number, message in enumerate(messages):
        for end in (message.channel.source, message.channel.target):
            own_messages[plan.placement[end.stage]][number] = message
    own_tasks: list[set[int]] = [set() for _ in range(plan.ranks)]
    for index, event in enumerate(plan.timeline):
        if event.kind not in HOST_ACTIONS:
            own_tasks[event.rank].add(index)

    programs = []
    for rank in range(plan.ranks):
        between = list(_between_passes(rank, plan, stages, awaits_gradients))
        programs.append(tuple(_instructions(rank, plan, stages, own_tasks[rank], own_messages[rank], late, between)))
    return tuple(programs)


def _instructions(
    rank: int,
    plan: Plan,
    stages: Sequence[StageGraphs],
    tasks: set[int],
    messages: Mapping[int, _Message],
    late: Mapping[int, int],
    between_passes: Sequence[Instruction],
) -> Iterator[Instruction]:
    """`tasks` has the rank's indices in the timeline, and `messages` its own by their numbers."""
    # What to do when the walk along the timeline passes each event.
    before: dict[int, list[Transfer]] = defaultdict(list)
    after: dict[int, list[Transfer]] = defaultdict(list)
    pause = max(index for index, event in enumerate(plan.timeline) if event.kind == "F") if between_passes else -1
    before_pause: list[Transfer] = []
    for number, message in messages.items():
        source, target = (plan.placement[end.stage] for end in (message.channel.source, message.channel.target))
        spans_pause = message.produced <= pause < message.consumed  # an activation that only a backward task reads
        if source == target == rank:
            after[message.produced].append(message.transfer("hand_over"))
        elif source == rank:
            after[message.produced].append(message.transfer("post_send"))
            (before_pause if spans_pause else after[message.consumed]).append(message.transfer("wait_send"))
        elif target == rank:
            posted = late.get(number, message.produced)
            after[min(posted, pause) if spans_pause else posted].append(message.transfer("post_recv"))
            (before_pause if spans_pause else before[message.consumed]).append(message.transfer("wait_recv"))

    positions = count(1)
    host: dict[int, list[HostTransfer]] = defaultdict(list)
    for _, position, (action, *task) in (step for step in plan.host_steps if step.rank == rank):
        host[position].append(HostTransfer(HOST_TRANSFERS[HOST_ACTIONS.index(action)], *task))

    yield from _whole_batch_calls(Phase.PREPARE, rank, plan, stages)
    for index in sorted({*tasks, *before, *after, pause} - {-1}):
        event, is_mine = plan.timeline[index], index in tasks
        yield from before.get(index, ())
        if is_mine:
            yield from _calls(event)
        yield from after.get(index, ())
        if is_mine and event.kind != "R":
            yield from host[next(positions)]
        if index == pause:
            yield from before_pause
            yield from between_passes


def _between_passes(
    rank: int, plan: Plan, stages: Sequence[StageGraphs], awaits_gradients: bool
) -> Iterator[Instruction]:
    """All ranks pause here. Every message of the forward pass has arrived, and none of the backward pass is posted.

    What runs on the whole batch may hold parts of both passes. So it runs again once the gradients are known.
    """
    last, is_coupled = len(plan.stages) - 1, any(Phase.COUPLED in stage.graphs for stage in stages)
    if is_coupled:
        yield Pause("gather", last)
        yield from _whole_batch_calls(Phase.COUPLED, rank, plan, stages)
    if awaits_gradients:
        yield Pause("differentiate", last)
        preparing = [stage for stage in stages if Phase.PREPARE in stage.graphs]
        reading = [stage for stage in preparing if any(map(is_seed, body(stage.graphs[Phase.PREPARE])))]
        yield from _whole_batch_calls(Phase.PREPARE, rank, plan, reading)
        yield from _whole_batch_calls(Phase.COUPLED, rank, plan, stages)
    if is_coupled:
        yield Pause("scatter", last)


def _whole_batch_calls(phase: Phase, rank: int, plan: Plan, stages: Sequence[StageGraphs]) -> Iterator[Compute]:
    for stage in stages:
        if plan.placement[stage.index] == rank and phase in stage.graphs:
            yield Compute(phase.value, stage.index, None)


def _calls(event: Event) -> Iterator[Compute]:
    for letter in event.kind:
        yield Compute(Phase[letter].value, event.stage, event.microbatch)
