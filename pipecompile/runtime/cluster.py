"""How the driver reaches the ranks, whichever way they were launched."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import torch

from pipecompile.errors import RankError
from pipecompile.runtime import wire
from pipecompile.runtime.executor import TaskError
from pipecompile.runtime.rank import OutOfStepError
from pipecompile.runtime.transport import TransportError

T = TypeVar("T")
Arguments = Callable[[int], tuple[Any, ...]]
"""From a rank's index to its arguments. It is called only for the ranks that this process drives."""


class Cluster(Protocol):
    device: torch.device
    """The device that this process traces for and times on."""
    threads: int
    """Per rank."""
    index: int | None
    """The rank that this process is, under torchrun. None where it drives them all."""

    def call(self, command: Callable[..., T], arguments: Arguments) -> list[T]:
        """Run a method of `Rank` on every rank and return all their results, or raise RankError."""

    def from_first(self, compute: Callable[[], T]) -> T:
        """Where several processes run the script, compute on the first and give them all the result."""

    def gather(self, value: T) -> list[T]:
        """The value of every process that runs the script, in the order of their ranks."""

    def agree(self, facts: Callable[[], Mapping[str, object]]) -> None:
        """Where several processes run the script, raise in all of them unless they state the same facts."""

    def close(self) -> None: ...


@dataclass(frozen=True)
class Failure:
    rank: int
    text: str
    fatal: bool
    """The ranks cannot take another command."""
    order: tuple[int, ...] = ()
    """Of failures in one step, the one earliest in the flow of data is reported."""
    waited_for: int | None = None
    """The peer of the transfer that broke, if that is what happened."""

    def error(self) -> RankError:
        ending = "\nThe ranks have stopped; compile a new pipeline." if self.fatal else ""
        return RankError(self.rank, self.text.rstrip() + ending)


def serve(rank: int, device: torch.device, action: Callable[[], Any]) -> tuple[bytes, Failure | None]:
    """Run a command, free of the caller's autograd and autocast modes. Returns its serialized result, or a failure."""
    try:
        with torch.inference_mode(False), torch.no_grad(), torch.autocast(device.type, enabled=False):
            return wire.dumps(action()), None
    except TaskError as error:
        function, stage, microbatch = error.task
        place = f"{function} of stage {stage}" + ("" if microbatch is None else f", micro-batch {microbatch}")
        order = (1, -stage) if function.startswith("backward") else (0, stage)
        return b"", Failure(
            rank, f"failed in {place}:\n{_traceback(error.__cause__)}", _is_fault(error.__cause__), order
        )
    except OutOfStepError as error:
        peer = error.__cause__.peer if isinstance(error.__cause__, TransportError) else None
        return b"", Failure(rank, f"failed:\n{_traceback(error.__cause__)}", True, waited_for=peer)
    except Exception as error:
        return b"", Failure(rank, f"failed:\n{_traceback(error)}", _is_fault(error))


def results(replies: list[tuple[bytes, Failure | None]]) -> list[Any]:
    if failures := [failure for _, failure in replies if failure is not None]:
        raise min(failures, key=lambda failure: failure.order).error()
    return [wire.loads(data) for data, _ in replies]


def _is_fault(error: BaseException | None) -> bool:
    """After a fault on a CUDA device, its process can use it no more."""
    return isinstance(error, torch.AcceleratorError)


def _traceback(error: BaseException | None) -> str:
    return "".join(traceback.format_exception(error))
