"""Tell whether a buffer may have changed, without fetching it from its rank."""

from __future__ import annotations

from collections import Counter

from pipecompile.driver.records import Stamp
from pipecompile.driver.weights import Weights


class Revisions:
    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        self._counts: Counter[str] = Counter()
        self._seen: dict[str, tuple[Stamp, Stamp | None]] = {}
        """At the latest count: the model's tensor, and its record's stamp, which is a new object after each load."""

    def of(self, name: str) -> int:
        """A number that stays the same only while the buffer's value does."""
        if self._may_have_changed(name):
            self._counts[name] += 1
            if name in self._weights.in_model:
                record = self._weights[name]
                self._seen[name] = Stamp.of(record.tensor), record.stamp
        return self._counts[name]

    def _may_have_changed(self, name: str) -> bool:
        if not self._weights.shards:  # the first step also takes over writes to `.data`
            return True
        if name not in self._weights.in_model:  # a constant, which the ranks were given at the first step
            return False
        record = self._weights[name]
        if record.is_trained or name not in self._seen:
            return True
        in_model, stamp = self._seen[name]
        return stamp is not record.stamp or not in_model.matches(record.tensor)
