"""What `Pipeline.profile` measures."""

from __future__ import annotations

from dataclasses import dataclass, field

from pipecompile.ir.plan import Event


@dataclass(frozen=True)
class Profile:
    """One real step, in the same terms as a `Plan`."""

    timeline: tuple[Event, ...] = field(repr=False)
    """The tasks by end time, in seconds from the first start. Copies to and from the host are not listed."""
    step_time: float
    peak_memory: tuple[int, ...]
    """Per rank, the most bytes in tensors: weights, gradients, optimizer state and activations."""
