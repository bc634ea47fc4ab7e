"""How the driver reaches the ranks, whichever way they were launched."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import torch

from pipecompile.errors import PipeCompileError, RankError
from pipecompile.launch import wire
from pipecompile.launch.interrupts import StepAbandoned
from pipecompile.launch.link import Message
from pipecompile.runtime.abandoning import AbandonedError
from pipecompile.runtime.executor import TaskError
from pipecompile.runtime.places import model_line
from pipecompile.runtime.rank import OutOfStepError
from pipecompile.runtime.transport import TransportError

T = TypeVar("T")
Arguments = Callable[[int], tuple[Any, ...]]
"""From a rank's index to its arguments. It is called only for the ranks that this process drives."""
Facts = Callable[[], Mapping[str, object]]
"""By topic, what the processes that run the script must have in common. It is called only if there are several."""


class Cluster(Protocol):
    """All the ranks of a pipeline: `Workers` under plain `python`, and `Torchrun` under torchrun."""

    device: torch.device
    """The device that this process traces for and times on."""
    threads: int
    """Per rank."""
    index: int | None
    """The rank that this process is, under torchrun. None where it drives them all."""

    def call(self, command: Callable[..., T], arguments: Arguments, facts: Facts = dict) -> list[T]:
        """Run a method of `Rank` on every rank and return all their results, or raise RankError.

        The facts are agreed on first, at no further cost. Ctrl-C makes a step raise StepAbandoned: see `interrupts`.
        """

    def read(self, command: Callable[..., T], arguments: Mapping[int, tuple[Any, ...]]) -> dict[int, T]:
        """Run a command on the ranks that have arguments, and return their results, or raise RankError.

        It must have no transfers and change nothing. Where several processes run the script, any may read alone.
        """

    def from_first(self, compute: Callable[[], T]) -> T:
        """Where several processes run the script, compute on the first and give them all the result."""

    def gather(self, value: T) -> list[T]:
        """The value of every process that runs the script, in the order of their ranks."""

    def agree(self, facts: Facts) -> None:
        """Where several processes run the script, raise in all of them unless they state the same facts."""

    def linger(self) -> None:
        """Where several processes run the script, let the others read this one's rank until they have closed too."""

    def close(self) -> None: ...


@dataclass(frozen=True)
class Failure:
    """An error on a rank, as plain data that can be sent to other processes."""

    rank: int
    text: str
    fatal: bool
    """Whether the ranks cannot take another command."""
    order: tuple[int, ...] = ()
    """Of failures in one step, the one earliest in the flow of data is reported."""
    waited_for: int | None = None
    """The peer of the transfer that broke, if that is what happened. The cause is then likely to lie elsewhere."""
    is_abandoned: bool = False

    def error(self) -> RankError:
        if self.is_abandoned:
            return StepAbandoned(self.rank, self.text)
        ending = "\nThe ranks have stopped; compile a new pipeline." if self.fatal else ""
        return RankError(self.rank, self.text.rstrip() + ending)


Reply = tuple[Message, Failure | None]
"""A command's serialized result, or its failure."""

_FAULT = "That is a fault on its CUDA device, which a process cannot recover from."
_LATE = "A fault can be reported later than the line that caused it; CUDA_LAUNCH_BLOCKING=1 finds that line."


def serve(rank: int, device: torch.device, action: Callable[[], Any]) -> Reply:
    """Run a command, free of the caller's autograd and autocast modes."""
    try:
        with torch.inference_mode(False), torch.no_grad(), torch.autocast(device.type, enabled=False):
            return wire.dumps(action()), None
    except Exception as error:
        failure = _failure(rank, device, error)
        for raised in filter(None, (error, error.__cause__)):  # they hold activations, in a cycle with the executor
            traceback.clear_frames(raised.__traceback__)
        return Message(), failure


def results(replies: Sequence[Reply]) -> list[Any]:
    """Each rank's result. Raises the earliest failure, if there is any."""
    if failures := [failure for _, failure in replies if failure is not None]:
        raise min(failures, key=lambda failure: failure.order).error()
    return [wire.loads(data) for data, _ in replies]


def stopped_error() -> PipeCompileError:
    return PipeCompileError("the ranks have stopped, and their weights are gone; compile a new pipeline")


def summary(error: BaseException) -> str:
    return "".join(traceback.format_exception_only(error)).strip()


def _failure(rank: int, device: torch.device, error: Exception) -> Failure:
    cause: BaseException = error
    if isinstance(error, (TaskError, OutOfStepError)) and error.__cause__ is not None:
        cause = error.__cause__
    place = ""
    order: tuple[int, ...] = ()
    if isinstance(error, TaskError):
        function, stage, microbatch = error.task
        place = f" in {function} of stage {stage}" + ("" if microbatch is None else f", micro-batch {microbatch}")
        order = (1, -stage) if function.startswith("backward") else (0, stage)
    line = model_line(list(traceback.walk_tb(cause.__traceback__)))
    is_out_of_step = isinstance(error, OutOfStepError)
    is_fault = _has_fault(device, may_wait=not is_out_of_step)
    if isinstance(cause, AbandonedError) and not is_fault:  # first, since its zeros may have made other ranks fail
        return Failure(rank, "has abandoned the step at Ctrl-C.", False, (-1,), is_abandoned=True)
    lines = [f"failed{place}, at {line}" if line else f"failed{place}:", summary(cause)]
    if is_fault:
        lines += [_FAULT, _LATE]
    text = "\n".join(lines) + "\n\n" + "".join(traceback.format_exception(cause))
    peer = cause.peer if isinstance(cause, TransportError) and not is_fault else None
    return Failure(rank, text, is_out_of_step or is_fault, order, peer)


def _has_fault(device: torch.device, may_wait: bool) -> bool:
    """Whether every call to the device now fails. An error's type does not tell that, so this makes a call."""
    try:
        if device.type == "cuda" and may_wait:
            torch.cuda.synchronize(device)
        elif device.type == "cuda":
            torch.cuda.current_stream(device).query()
    except RuntimeError:
        return True
    return False
