"""A plan: the planner's result, and the records that it is made of."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from typing import NamedTuple

from pipecompile.ir.costs import Hardware, LayerCost, Tie
from pipecompile.ir.iteration import AfterStep, LastGradients, after_step

MAX_RANKS = 1024
MAX_MICROBATCHES = 4096
MAX_LAYERS = 10_000
MAX_TASKS = 10_000_000

KEEP, RECOMPUTE_CHEAP, RECOMPUTE_ALL = 0, 1, 2
"""What a layer recomputes: nothing, its `cheap_bytes`, or all that it saves."""
HOST_ACTIONS = ("offload", "release", "reload")
"""Start the copy to the host; wait for it and free the device's memory; start the copy back."""


class Task(NamedTuple):
    """One stage's work on one micro-batch: "F", "B", "W", "BW" for B and W as one task, or one of HOST_ACTIONS."""

    kind: str
    stage: int
    microbatch: int

    def __str__(self) -> str:
        return f"{self.kind}{self.stage}.{self.microbatch}"


class HostStep(NamedTuple):
    """One of HOST_ACTIONS, which its rank takes when it has run `position` tasks."""

    rank: int
    position: int
    task: Task


class Event(NamedTuple):
    """A task with its rank and its simulated times; or "R", the recomputation before a B; or "offload" or "reload"."""

    rank: int
    kind: str
    stage: int
    microbatch: int
    start: float
    end: float


class Cut(NamedTuple):
    """Where a layer of a traced model begins, named so that another trace of the model can find it.

    It is the nth call of an operator in a module. If that is gone, any place between the two parameters will do.
    """

    module: str
    operator: str
    occurrence: int
    after: str | None
    before: str | None


@dataclass(frozen=True)
class Binding:
    """What ties a plan's layers to a model."""

    parameters: tuple[tuple[str, tuple[int, ...]], ...]
    """Names and shapes."""
    cuts: tuple[Cut, ...]
    """One for each layer but the first."""
    sizes: tuple[tuple[str, int], ...]
    """The size symbols' values in the micro-batch that the costs are for."""
    optimizer_bytes: float
    """What the costs assume per trainable parameter."""
    splits: tuple[tuple[str, tuple[int, ...]], ...] = ()
    """The parameters that are held in shards, each with the rows at which those begin and end."""


@dataclass(frozen=True)
class Plan:
    """Where the layers are cut, which rank runs each stage, and in what order."""

    schedule: str
    """The named schedule, or "auto" for a plan that only the search finds."""
    stages: tuple[range, ...]
    """The layers of each stage, in model order."""
    placement: tuple[int, ...]
    """The rank of each stage."""
    microbatches: int
    timeline: tuple[Event, ...] = field(repr=False)
    """Sorted by end time. Every event comes after those that it depends on, even where times are equal."""
    peak_memory: tuple[float, ...]
    """Per rank."""
    reduction_time: float
    """What tied weights on different ranks add to each update. It is not part of `step_time`."""
    layers: tuple[LayerCost, ...] = field(repr=False)
    hardware: tuple[Hardware, ...] = field(repr=False)
    ties: tuple[Tie, ...] = field(repr=False, default=())
    binding: Binding | None = field(repr=False, default=None)
    recomputed: tuple[int, ...] = field(repr=False, default=())
    """KEEP, RECOMPUTE_CHEAP or RECOMPUTE_ALL for each layer. Empty if nothing is recomputed."""
    host_steps: tuple[HostStep, ...] = field(repr=False, default=())
    correction: tuple[float, ...] = field(repr=False, default=())
    """Per rank, by how much the generated programs' peak exceeds what the layers' costs add up to."""
    reserved_memory: tuple[float, ...] = field(repr=False, default=())
    """Per rank, the part of `peak_memory` that is not tensors: the CUDA context and NCCL's buffers."""
    replicas: int = field(repr=False, default=1)
    """How many copies of the pipeline its memory and its `iteration_time` are for."""
    host_memory: tuple[float, ...] = field(repr=False, default=())
    """Per rank, the peak of the offloaded activations on the host."""

    @property
    def ranks(self) -> int:
        return len(self.hardware)

    @property
    def step_time(self) -> float:
        """From the first start, which is at 0, to the last end on any rank."""
        return self.timeline[-1].end

    @property
    def iteration_time(self) -> float:
        """A step, the reduction of the gradients and the optimizer's update, as they overlap."""
        return self.step_time + self.reduction_time + sum(self.after_step)

    @property
    def after_step(self) -> AfterStep:
        last = {event.stage: event for event in self.timeline if event.kind in ("W", "BW")}
        stages = []
        for stage, event in last.items():
            layers, start = [self.layers[layer] for layer in self.stages[stage]], event.start
            if event.kind == "BW":  # all of its B comes first
                weight_time = sum(layer.backward_weight for layer in layers) / self.hardware[event.rank].speed
                start = max(start, event.end - weight_time)
            stages.append(LastGradients(event.rank, layers, start, event.end))
        return after_step(stages, self.step_time, self.hardware, self.replicas)

    @property
    def has_barrier(self) -> bool:
        """Whether every F comes before every backward task, as a coupled loss needs."""
        last_forward = max(index for index, event in enumerate(self.timeline) if event.kind == "F")
        return all(event.kind not in ("B", "W", "BW") for event in self.timeline[:last_forward])

    @property
    def reverses_backward(self) -> bool:
        """Whether the backward tasks take the last micro-batch first, as sliced rows need. That implies a barrier."""
        backward = (event.microbatch for event in self.timeline if event.kind in ("B", "BW"))
        return next(backward, self.microbatches - 1) == self.microbatches - 1

    def has_order_for(self, barrier: bool, reverses_backward: bool) -> bool:
        """Whether it serves a step that needs these. A plan that has either also serves a step that does not."""
        return (not barrier or self.has_barrier) and (not reverses_backward or self.reverses_backward)

    @property
    def offloaded_stages(self) -> frozenset[int]:
        return frozenset(step.task.stage for step in self.host_steps)

    def orders(self) -> list[list[Task]]:
        """Each rank's tasks and host steps, in the order in which it takes them."""
        orders: list[list[Task]] = [[] for _ in self.hardware]
        for event in self.timeline:
            if event.kind not in ("R", *HOST_ACTIONS):
                orders[event.rank].append(Task(event.kind, event.stage, event.microbatch))
        for step in reversed(self.host_steps):
            orders[step.rank].insert(step.position, step.task)
        return orders

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the plan as versioned JSON."""
        from pipecompile.planner.storage import save_plan  # which imports this module

        save_plan(self, path)

    @staticmethod
    def load(path: str | os.PathLike[str]) -> Plan:
        """Read a saved plan. Raises PlanError if it is damaged or could not run."""
        from pipecompile.planner.storage import load_plan

        return load_plan(path)
