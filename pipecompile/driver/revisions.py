"""Tell whether a buffer may have changed, without fetching it from its rank."""

from __future__ import annotations

from typing import Any

from pipecompile.compat import tracing
from pipecompile.driver.weights import Weights


class Revisions:
    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        self._seen: dict[str, tuple[Any, ...]] = {}
        self._counts: dict[str, int] = {}

    def of(self, name: str) -> int:
        """A number that stays the same only while the buffer's value does."""
        weights = self._weights
        if name not in weights.in_model:  # a constant, which the ranks are given at the first step
            self._counts[name] = self._counts.get(name, 0) + (not weights.holders)
            return self._counts[name]
        tensor, stamp = weights.in_model[name], weights.latest_stamp(name)
        state = id(tensor), id(stamp), tensor.data_ptr(), tracing.version(tensor)
        is_unwatched = name in weights.stepped or not weights.holders  # the first step also takes writes to `.data`
        if is_unwatched or name not in self._seen or self._seen[name][0] != state:
            self._seen[name] = state, tensor, stamp  # held, so that no other object gets their ids
            self._counts[name] = self._counts.get(name, 0) + 1
        return self._counts[name]
