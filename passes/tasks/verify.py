"""Prove that the ranks' instructions run to their end."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Sequence

from pipecompile.errors import PlanError
from pipecompile.ir.graph import Phase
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

_OPPOSITE = {"post_send": "post_recv", "post_recv": "post_send"}
_FOLLOWS = {Phase.R: (Phase.F,), Phase.B: (Phase.F, Phase.R), Phase.W: (Phase.B,)}


def verify(
    programs: Sequence[Sequence[Instruction]],
    channels: Sequence[Channel],
    placement: Sequence[int],
    is_sliced: bool = False,
) -> None:
    """Raise PlanError unless every rank has its data when it needs it and no rank can wait for ever.

    The model is the harshest that a backend may be: posting a transfer blocks until the peer posts the other half.
    What ends under that model also ends with any amount of buffering.
    """
    by_name = {channel.name: channel for channel in channels}
    for rank, program in enumerate(programs):
        _check_data_flow(rank, program, by_name, placement)
        _check_pause(rank, program)
        if is_sliced:
            _check_slices(rank, program)
    _check_progress(programs, by_name, placement)


def _check_data_flow(
    rank: int, program: Sequence[Instruction], channels: dict[str, Channel], placement: Sequence[int]
) -> None:
    incoming: dict[Endpoint, list[tuple[str, str]]] = defaultdict(list)
    for channel in channels.values():
        is_local = placement[channel.source.stage] == placement[channel.target.stage]
        incoming[channel.target].append(("hand_over" if is_local else "wait_recv", channel.name))

    listed = set(program)

    def prerequisites(step: Instruction) -> list[Instruction]:
        if isinstance(step, Pause):
            return []
        if isinstance(step, HostTransfer):
            turn = HOST_TRANSFERS.index(step.action)
            return [step._replace(action=HOST_TRANSFERS[turn - 1]) if turn else Compute(Phase.F.value, *step[1:])]
        if isinstance(step, Compute):
            if step.microbatch is None:
                return []
            phase = Phase(step.function)
            waits = [Transfer(*arrival, step.microbatch) for arrival in incoming[Endpoint(phase.name, step.stage)]]
            earlier = [step._replace(function=each.value) for each in _FOLLOWS.get(phase, ())]
            needed: list[Instruction] = [*waits, *earlier[:1], *(each for each in earlier[1:] if each in listed)]
            task = step.stage, step.microbatch
            if phase is not Phase.F and HostTransfer(HOST_TRANSFERS[0], *task) in listed:
                return [*needed, HostTransfer(HOST_TRANSFERS[-1], *task)]
            return needed
        if step.action in ("post_send", "hand_over"):
            source = channels[step.channel].source
            return [Compute(Phase[source.kind].value, source.stage, step.microbatch)]
        return [] if step.action == "post_recv" else [step._replace(action=step.action.replace("wait", "post"))]

    done: set[Instruction] = set()
    for step in program:
        if isinstance(step, Pause) and step.action == "differentiate":  # work on the whole batch may now run again
            done = {each for each in done if each.microbatch is not None}
        if step in done:
            raise PlanError(f"rank {rank} would run {step} twice")
        if missing := [needed for needed in prerequisites(step) if needed not in done]:
            raise PlanError(f"rank {rank} would run {step} before {missing[0]}")
        done.add(step)
    for step in program:
        if isinstance(step, Transfer) and step._replace(action=step.action.replace("post", "wait")) not in done:
            raise PlanError(f"rank {rank} would never wait for {step}")


def _check_pause(rank: int, program: Sequence[Instruction]) -> None:
    """The coupled part needs every forward task, and every backward task needs it. No transfer may span a pause."""
    pause = next((index for index, step in enumerate(program) if isinstance(step, Pause)), None)
    for index, step in enumerate(program if pause is not None else ()):
        if isinstance(step, Transfer):
            is_early = step.channel.startswith(Phase.F.name)
        elif isinstance(step, Compute) and Phase(step.function) in (Phase.F, Phase.B):
            is_early = Phase(step.function) is Phase.F
        else:
            continue
        if pause is not None and is_early != (index < pause):
            raise PlanError(f"rank {rank} would run {step} on the wrong side of the coupled part")


def _check_slices(rank: int, program: Sequence[Instruction]) -> None:
    """A slice reads the keys and values of those before it, and gets gradients from those after it."""
    latest: dict[tuple[str, int], int] = {}
    for step in program:
        if isinstance(step, Compute) and step.microbatch is not None:
            if step.function == Phase.F.value:
                due = latest.get(step[:2], -1) + 1
            else:
                due = latest.get(step[:2], latest[Phase.F.value, step.stage] + 1) - 1
            if step.microbatch != due:
                raise PlanError(f"rank {rank} would run {step} out of turn: sliced rows need micro-batch {due} there")
            latest[step[:2]] = step.microbatch


def _check_progress(
    programs: Sequence[Sequence[Instruction]], channels: dict[str, Channel], placement: Sequence[int]
) -> None:
    queues = [
        deque(step for step in program if isinstance(step, Transfer) and step.action in _OPPOSITE)
        for program in programs
    ]
    candidates = list(range(len(queues)))
    while candidates:
        rank = candidates.pop()
        if queues[rank]:
            head = queues[rank][0]
            channel = channels[head.channel]
            peer = placement[(channel.target if head.action == "post_send" else channel.source).stage]
            if peer != rank and queues[peer] and queues[peer][0] == head._replace(action=_OPPOSITE[head.action]):
                queues[rank].popleft()
                queues[peer].popleft()
                candidates += [rank, peer]
    if stuck := [f"rank {rank} at {queue[0]}" for rank, queue in enumerate(queues) if queue]:
        raise PlanError(f"the programs would deadlock: {'; '.join(stuck)}")
