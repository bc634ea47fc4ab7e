"""What the planner reads (costs) and what it writes (a Plan). Numbers only."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True)
class LayerCost:
    """What one unit of the model, or a run of them, costs per micro-batch."""

    forward: float
    backward_input: float
    backward_weight: float
    saved_bytes: int = 0
    """Held from F to B."""
    kept_bytes: int = 0
    """Held from B to W."""
    output_bytes: int = 0
    """What crosses a cut after this layer, each way."""
    parameter_bytes: int = 0
    """All that the layer holds throughout: weights, gradients and optimizer state."""

    @property
    def time(self) -> float:
        return self.forward + self.backward_input + self.backward_weight


@dataclass(frozen=True)
class Hardware:
    """The link between two ranks."""

    link_latency: float = 0.0
    link_bandwidth: float = float("inf")

    def transfer_time(self, size: int) -> float:
        return self.link_latency + size / self.link_bandwidth


class Task(NamedTuple):
    """One stage's work on one micro-batch. `kind` is "F", "B", "W", or "BW" for B and W as one task."""

    kind: str
    stage: int
    microbatch: int


@dataclass(frozen=True)
class Event:
    """A task with its rank and its simulated times."""

    rank: int
    kind: str
    stage: int
    microbatch: int
    start: float
    end: float


@dataclass(frozen=True)
class Plan:
    """Where the model is cut, which rank runs each stage, and in what order."""

    schedule: str
    stages: tuple[range, ...]
    """The layers of each stage, in model order."""
    placement: tuple[int, ...]
    """The rank of each stage."""
    microbatches: int
    timeline: tuple[Event, ...]
    """Sorted by end time. Every event comes after those that it depends on, even where times are equal."""
    peak_memory: tuple[int, ...]
    """Estimated bytes per rank."""

    @property
    def ranks(self) -> int:
        return len(self.peak_memory)

    @property
    def step_time(self) -> float:
        """From the first start to the last end on any rank."""
        return self.timeline[-1].end - min(event.start for event in self.timeline)
