"""What `Pipeline.profile` measures."""

from __future__ import annotations

import os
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

    def export_trace(self, path: str | os.PathLike[str]) -> None:
        """Write the timeline as JSON that Perfetto opens. `Pipeline.export_trace` adds the predicted one."""
        from pipecompile.ir.perfetto import trace_json
        from pipecompile.utils.files import checked_path, on_first_rank, write_text  # ir/ comes before emit/

        file = checked_path(path, "file")
        on_first_rank(lambda: write_text(file, trace_json({"measured": self.timeline})))
