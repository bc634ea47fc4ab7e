"""Run a step's eager modules, and keep what `joined_call.py` needs to repeat their calls on the whole batch."""

from __future__ import annotations

import traceback
from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pipecompile.errors import CaptureError
from pipecompile.ir.eager import EagerCall, RowAxes
from pipecompile.ops import eager
from pipecompile.ops.digests import digest
from pipecompile.ops.state_watch import StateWatch
from pipecompile.runtime.places import user_line


class HostCopy(NamedTuple):
    """A tensor that waits on the host until the step has ended."""

    tensor: Tensor
    was_on_cpu: bool

    @classmethod
    def of(cls, tensor: Tensor) -> HostCopy:
        return cls(tensor.detach().to("cpu", copy=True), tensor.is_cpu)

    def restored(self, device: torch.device) -> Tensor:
        return self.tensor if self.was_on_cpu else self.tensor.to(device)


@dataclass
class LoggedCall:
    """One micro-batch's call of a module."""

    operands: dict[int, HostCopy | int | float]
    """By index, those that may differ between micro-batches: the tensors with rows, and the sizes."""
    results: list[Tensor] = field(default_factory=list)
    """As digests."""
    arriving: list[HostCopy | None] = field(default_factory=list)
    """The results' gradients. Empty until the backward pass."""
    gradients: list[Tensor] = field(default_factory=list)
    """The operands' gradients, as digests."""
    failure: str | None = None
    """The error that it raised, and where."""

    @property
    def nbytes(self) -> int:
        copies = [copy for copy in (*self.operands.values(), *self.arriving) if isinstance(copy, HostCopy)]
        return sum(copy.tensor.nbytes for copy in copies)


class EagerLog:
    """The calls on one rank in one step. Only those that have `row_axes` are kept.

    A module that raises on a micro-batch may only lack another one's rows. So its error is held back, and it gives
    zeros, until the operands of all micro-batches have arrived.
    """

    def __init__(self) -> None:
        self.calls: dict[str, dict[int, LoggedCall]] = {}
        """By the call's name and the micro-batch's first row."""
        self.common: dict[str, dict[int, Tensor]] = {}
        """By the call's name and the operand's index: the tensors without rows, such as the weights."""
        self.errors: dict[str, Exception] = {}
        """Those that are held back, by the call's name, the earliest first."""
        self.with_gradient: set[str] = set()
        """The weights that had a gradient before the step, or that a module has used."""
        self.unused_once: set[str] = set()
        """Those that a module has not used, and that only eager modules read. The graph may have got zeros for them."""
        self.local: set[str] = set()
        """The calls that are given a summary of their micro-batch, as `coupled_losses="per_microbatch"` allows."""
        self.changes: dict[str, str] = {}
        """By the call's name, the Python state that it has changed."""

    def forward(
        self, name: str, call: EagerCall, first_row: int, operands: Sequence[Any], shapes: Sequence[Sequence[int]]
    ) -> list[Tensor]:
        if call.row_axes is None:
            return self._watched(name, call, operands, shapes)
        calls = self.calls.setdefault(name, {})
        if first_row not in calls:  # otherwise this is a recomputation
            calls[first_row] = LoggedCall(self._keep_operands(name, call.row_axes, operands))
        if name not in self.errors:
            try:
                results = self._watched(name, call, operands, shapes)
            except (CaptureError, torch.OutOfMemoryError, torch.AcceleratorError):
                raise
            except Exception as error:
                self.errors[name], calls[first_row].failure = error, described(error)
            else:
                calls[first_row].results = calls[first_row].results or result_digests(call, results)
                return results
        device = eager.device_type_of(operands)
        return [
            torch.zeros(shape, dtype=dtype, device=device) for shape, dtype in zip(shapes, call.dtypes, strict=True)
        ]

    def backward(
        self,
        name: str,
        call: EagerCall,
        first_row: int,
        operands: Sequence[Any],
        arriving: Sequence[Tensor | None],
        optional: Container[int],
    ) -> list[Tensor | None]:
        """Run the module again. An operand that it did not use gets zeros, or None if its place is `optional`."""
        if self.errors:
            return [torch.zeros_like(operands[index]) for index in call.trained]
        gradients = eager.differentiate(call, eager.run_module(call, operands), arriving)
        if logged := self.calls.get(name, {}).get(first_row):
            logged.arriving = [None if gradient is None else HostCopy.of(gradient) for gradient in arriving]
            logged.gradients = gradient_digests(call, operands, gradients)
        for place, index in enumerate(call.trained):
            weight = [call.own_weights[index]] if index in call.own_weights else []
            if gradients[place] is not None:
                self.with_gradient.update(weight)
                continue
            self.unused_once.update(weight)
            if place not in optional:
                gradients[place] = operands[index].new_zeros(operands[index].shape)
        return gradients

    def _watched(
        self, name: str, call: EagerCall, operands: Sequence[Any], shapes: Sequence[Sequence[int]]
    ) -> list[Tensor]:
        watch = StateWatch(call)
        results = eager.forward(call, operands, shapes, watch.start)
        if change := watch.change():
            self.changes.setdefault(name, change)
        return results

    def _keep_operands(self, name: str, axes: RowAxes, operands: Sequence[Any]) -> dict[int, HostCopy | int | float]:
        own: dict[int, HostCopy | int | float] = {}
        common = self.common.setdefault(name, {})
        for index, (operand, axis) in enumerate(zip(operands, axes.operands, strict=True)):
            if not isinstance(operand, Tensor):
                own[index] = operand
            elif axis is not None:
                own[index] = HostCopy.of(operand)
            elif (first := common.setdefault(index, operand)) is not operand and eager.differ(first, operand):
                self.local.add(name)
        return own


def described(error: Exception) -> str:
    """As in "IndexError at model.py:12"."""
    place = user_line(list(traceback.walk_tb(error.__traceback__)))
    return type(error).__name__ + (f" at {place.splitlines()[0]}" if place else "")


def compared_results(call: EagerCall) -> dict[int, int | None]:
    """The row axis of each result that has rows, and None for each other one that the graph uses."""
    assert call.row_axes is not None
    axes = enumerate(call.row_axes.results)
    return {index: axis for index, axis in axes if axis is not None or index in call.shared}


def result_digests(call: EagerCall, results: Sequence[Tensor]) -> list[Tensor]:
    return [digest(results[index], axis) for index, axis in compared_results(call).items()]


def gradient_digests(call: EagerCall, operands: Sequence[Any], gradients: Sequence[Tensor | None]) -> list[Tensor]:
    """A missing gradient has the digest of zeros. For a weight that is a single zero, which adds to any shape."""
    assert call.row_axes is not None
    digests = []
    for index, gradient in zip(call.trained, gradients, strict=True):
        axis = call.row_axes.operands[index]
        if gradient is None:
            gradient = operands[index].new_zeros(() if axis is None else operands[index].shape)
        digests.append(digest(gradient, axis))
    return digests
