"""What the script wants of a call that is about to run.

Under torchrun the processes may want different things: one prints a loss while the others go on to its backward pass.
All have to run the same, so each takes on the wishes of the others.
"""

from __future__ import annotations

from dataclasses import dataclass

from pipecompile.driver.commands import CommandQueue
from pipecompile.errors import PipeCompileError
from pipecompile.inplace.call import Call


@dataclass(frozen=True)
class Wishes:
    """Each is a set of the output's leaves."""

    unread: frozenset[int]
    needed: frozenset[int]
    """Those that it reads now."""
    read_late: frozenset[int]
    """As in `Habit`."""
    seeds: tuple[int, ...]
    is_backward: bool
    """Whether it has their gradients already."""


def agreed_wishes(
    commands: CommandQueue, call: Call, needed: tuple[int, ...], seeds: tuple[int, ...], is_backward: bool
) -> Wishes:
    own = Wishes(frozenset(call.unread), frozenset(needed), frozenset(call.habit.late_reads), seeds, is_backward)
    numbers, everyone = zip(*commands.gather((call.number, own)), strict=True)
    if len(set(numbers)) > 1:
        raise PipeCompileError(
            "the processes read the outputs of different calls. Read them in the same order in every process."
        )
    return Wishes(
        unread=own.unread.union(*(each.unread for each in everyone)),
        needed=own.needed.union(*(each.needed for each in everyone)),
        read_late=own.read_late.union(*(each.read_late for each in everyone)),
        seeds=max(everyone, key=lambda each: each.is_backward).seeds,
        is_backward=all(each.is_backward for each in everyone),
    )
