"""Python that runs on the host for each batch, and gives the graph further inputs.

A function that loops over the images' sizes would tie a trace to those sizes. If it needs no weight, it can run on the
real batch before each step instead, exactly as in eager. Each micro-batch then gets its part of the results.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph

from pipecompile.capture.batch import Batch, Shapes
from pipecompile.capture.conditions import Reader, evaluate, signature
from pipecompile.compat import tracing
from pipecompile.ir.sizes import Sizes

RowCheck = Callable[[Tensor, Sequence[int]], bool]
"""Given a ragged tensor and each row's number of entries, whether no entry refers to another row's."""


@dataclass(frozen=True)
class HostCall:
    function: Callable[..., Sequence[Tensor]]
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    """Here and in `args`, a graph stands for the tensor that it computes from the inputs."""
    shapes: Shapes
    """Of the results, by their names as inputs."""
    checks: Mapping[str, RowCheck]

    @property
    def graphs(self) -> list[Graph]:
        return [argument for argument in (*self.args, *self.kwargs.values()) if isinstance(argument, Graph)]

    @cached_property
    def signature(self) -> Hashable:
        """Equal for calls that give the same for every batch."""

        def key(argument: Any) -> Hashable:
            if isinstance(argument, Graph):
                return signature(argument)
            return repr(argument) if isinstance(argument, (int, float, str)) else id(argument)

        return self.function, tuple(self.kwargs), tuple(map(key, (*self.args, *self.kwargs.values())))

    def results(self, read: Reader, sizes: Sizes) -> Sequence[Tensor]:
        def real(argument: Any) -> Any:
            return evaluate(argument, read, sizes).clone() if isinstance(argument, Graph) else argument

        with torch.no_grad(), torch.autocast("cpu", enabled=False), torch.device("cpu"), tracing.compiling(False):
            return self.function(*map(real, self.args), **{key: real(value) for key, value in self.kwargs.items()})

    def run(self, read: Reader, sizes: Sizes) -> dict[str, Tensor]:
        """An error only says that the trace does not serve this batch. A new trace reports it, with its line."""
        try:
            return dict(zip(self.shapes, self.results(read, sizes), strict=True))
        except Exception as error:
            raise RuntimeError(f"computing {', '.join(self.shapes)} failed") from error

    def check(self, batch: Batch) -> None:
        """Raise unless the results, which the batch holds, are as the graph assumes."""
        counts = batch.ragged_counts
        for name in self.shapes:
            tensor = batch.tensors[name]
            if list(tensor.shape) != batch.shape_of(name, batch.sizes):
                raise IndexError(f"{name} has another shape")
            if name in self.checks and name in counts and not self.checks[name](tensor, counts[name]):
                raise IndexError("an image's placeholders lie in several rows")


def segments_stay_in_rows(starts: Tensor, by_row: Sequence[int]) -> bool:
    firsts = [first for first, count in zip(accumulate(by_row, initial=0), by_row, strict=False) if count]
    return bool(starts[firsts].all())


def shifts_stay_in_rows(shifts: Tensor, by_row: Sequence[int]) -> bool:
    rows = torch.repeat_interleave(torch.tensor(by_row, device="cpu"))
    return torch.equal(rows[shifts + torch.arange(len(shifts), device="cpu")], rows)
