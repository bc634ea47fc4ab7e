"""Loss scaling for float16, whose small gradients would round to zero. The driver holds the one scale of all ranks."""

from __future__ import annotations

from dataclasses import dataclass

STEPS_BEFORE_GROWTH = 500
LARGEST = 2.0**24


@dataclass
class LossScale:
    """Always a power of two, so scaling and unscaling lose nothing."""

    value: float = 2.0**10
    good_updates: int = 0

    def update(self, is_finite: bool) -> None:
        self.good_updates = (self.good_updates + 1) * is_finite
        if not is_finite:
            self.value = max(self.value / 2, 1 / LARGEST)
        elif self.good_updates == STEPS_BEFORE_GROWTH:
            self.value, self.good_updates = min(2 * self.value, LARGEST), 0
