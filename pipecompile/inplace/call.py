"""All that is known of one call of a model in place."""

from __future__ import annotations

import weakref
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from pipecompile.capture.batch import Batch
from pipecompile.capture.request import Request
from pipecompile.capture.trace import Trace
from pipecompile.compiler.executable import Executable
from pipecompile.driver.runner import Drawn
from pipecompile.driver.step import Step
from pipecompile.driver.weights import Weights
from pipecompile.errors import PipeCompileError
from pipecompile.inplace.lazy import Promise
from pipecompile.inplace.surroundings import Surroundings


@dataclass
class Habit:
    """What the script has done with the output of a call like this one."""

    seeds: tuple[int, ...] = ()
    """The leaves that got a gradient, the last time."""
    late_reads: set[int] = field(default_factory=set)
    """Those that it has read although there was no room to keep them."""


@dataclass(eq=False)
class Call:
    number: int
    batch: Batch
    """With copies of the script's tensors."""
    outline: Trace
    layouts: Mapping[int, Tensor]
    """For each tensor of the output, one like it on the meta device."""
    device: torch.device
    """Where the script gets them."""
    drawn: Drawn
    surroundings: Surroundings
    habit: Habit
    unnamed: frozenset[int]
    """The leaves that the script holds, but by its source cannot read."""
    writes: Mapping[str, int]
    """`TensorRecord.writes` of all that it reads."""
    promises: weakref.WeakValueDictionary[int, Promise] = field(default_factory=weakref.WeakValueDictionary)
    buffers: dict[str, Tensor] = field(default_factory=dict)
    """The values that it read, of those that have been updated since."""
    writes_after: Mapping[str, int] = field(default_factory=dict)
    """The same as `writes`, once it has run."""
    executables: dict[Request, Executable] = field(default_factory=dict)
    first: Executable | None = None
    """What ran first."""
    results: tuple[int, ...] = ()
    """The leaves that this computed."""
    paused: Step | None = None
    kept: dict[int, Step] = field(default_factory=dict)
    """The leaves that wait on the ranks."""
    failure: str | None = None

    @property
    def differentiable(self) -> list[int]:
        return [index for index, output in self.outline.output_types.items() if output.requires_grad]

    @property
    def unread(self) -> list[int]:
        """The leaves that the script can still read, and that have no value in this process."""
        return sorted({index for index, promise in self.promises.items() if not promise.is_kept} - self.unnamed)

    @property
    def is_waiting(self) -> bool:
        return self.first is None and self.failure is None

    def bytes_of(self, leaves: Collection[int]) -> int:
        return sum(self.layouts[index].nbytes for index in leaves)

    def outdated_by(self, weights: Weights) -> str | None:
        """A tensor that it reads, and whose value of that time is gone."""
        for name, count in self.writes.items():
            if name not in self.buffers and (name not in weights.in_model or weights[name].writes != count):
                return name
        return None

    def check_can_run(self, weights: Weights, consequence: str) -> None:
        if self.failure is not None:
            raise PipeCompileError(f"this call of the model has failed, with {self.failure}")
        if (name := self.outdated_by(weights)) is not None:
            raise PipeCompileError(f"{name} has been modified since the model was called, so {consequence}.")
