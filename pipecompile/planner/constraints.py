"""What the user's options demand of a plan."""

from __future__ import annotations

import math
from dataclasses import dataclass

from pipecompile.planner.candidate import FitPolicy
from pipecompile.planner.schedules import SCHEDULES

USUAL_CHUNKS = (2, 3, 4)
"""The numbers of stages per rank to try for a schedule that takes any number."""


@dataclass(frozen=True)
class Constraints:
    schedule: str = "auto"
    stages_per_rank: int | None = None
    forced: tuple[int, ...] = ()
    """The layers at which a stage must begin."""
    recompute: bool | str = False
    offload: bool | str = False
    """Each is True, False, or "auto" for as much as the memory limit needs."""

    @property
    def fit_policies(self) -> list[FitPolicy]:
        """The mixes of recomputation and offload that the search starts from."""
        if not (self.recompute or self.offload):
            return []
        if self.recompute != "auto":
            shares = [0.0]
        elif self.offload:
            shares = [0.0, 0.5, 1.0]
        else:
            shares = [1.0]
        return [FitPolicy(share, bool(self.offload)) for share in shares]

    def stage_count(self, ranks: int) -> int | None:
        """The number of stages, or None if the search may choose it. Forced cuts add as few as they can."""
        if self.stages_per_rank is not None:
            return self.stages_per_rank * ranks
        return max(ranks, len(self.forced) + 1) if self.forced else None

    def least_chunks(self, ranks: int) -> int:
        """The stages per rank that the forced cuts need."""
        return math.ceil((len(self.forced) + 1) / ranks)

    def least_stages(self, ranks: int) -> int:
        if self.stages_per_rank is not None or self.schedule == "auto":
            return self.stage_count(ranks) or ranks
        return ranks * (SCHEDULES[self.schedule].chunks or max(USUAL_CHUNKS[0], self.least_chunks(ranks)))
