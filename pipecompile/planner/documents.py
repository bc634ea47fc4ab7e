"""Find a batch's live tokens, and the documents that they form, from the tokens that count and what each one sees."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pipecompile.ir.tokens import MaskRanges

EXACT_ROUNDS = 8
"""A sliding window adds tokens round after round. After so many, the rest of each row is taken as live."""


@dataclass(frozen=True)
class Documents:
    """The live tokens, row after row. A document is a run of them that reads no other, and that no other reads."""

    rows: np.ndarray
    positions: np.ndarray
    is_counted: np.ndarray
    keys: np.ndarray
    """[masks, tokens, 2]: the first of the tokens that each one sees, and the one after the last."""

    def __len__(self) -> int:
        return len(self.bounds) - 1

    @property
    def tokens(self) -> int:
        return len(self.rows)

    @cached_property
    def bounds(self) -> np.ndarray:
        """Where each begins, and where the last one ends. Without attention they are the rows."""
        if not len(self.keys):
            return np.append(np.flatnonzero(np.diff(self.rows, prepend=-1)), self.tokens)
        own = np.arange(self.tokens)
        earliest = np.minimum.accumulate(self.keys[..., 0].min(0)[::-1])[::-1]
        furthest = np.maximum.accumulate(self.keys[..., 1].max(0))
        return np.append(np.flatnonzero((earliest >= own) & (np.append(0, furthest[:-1]) <= own)), self.tokens)

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.bounds)

    @property
    def spans(self) -> np.ndarray:
        """[masks, tokens]: how many keys each token sees."""
        return self.keys[..., 1] - self.keys[..., 0]

    @cached_property
    def is_causal(self) -> bool:
        """Whether there is attention, and no token sees a later one."""
        return bool(len(self.keys) and (self.keys[..., 1] <= np.arange(1, self.tokens + 1)).all())


def live_positions(counted: np.ndarray, masks: Sequence[MaskRanges]) -> np.ndarray:
    """[rows, length]: the counted positions, the keys that those see, the keys that these see, and so on."""
    live = counted
    for _ in range(EXACT_ROUNDS):
        grown = np.logical_or.reduce([live, *(_seen_by(live, mask) for mask in masks)])
        if np.array_equal(grown, live):
            return live
        live = grown
    return live | (live.any(1, keepdims=True) & np.logical_or.reduce([mask.visible for mask in masks]))


def _seen_by(queries: np.ndarray, mask: MaskRanges) -> np.ndarray:
    firsts = np.nonzero(queries)[0] * queries.shape[1]
    begun, ended = (np.bincount(firsts + end[queries], minlength=queries.size + 1) for end in (mask.start, mask.stop))
    return (np.cumsum(begun - ended)[:-1] > 0).reshape(queries.shape) & mask.visible


def documents_of(live: np.ndarray, counted: np.ndarray, masks: Sequence[MaskRanges]) -> Documents | None:
    """None if a query's keys are not one run of live tokens, as when a hole in the mask has a label that counts."""
    rows, positions = np.nonzero(live)
    own, before = np.arange(len(rows)), np.append(0, np.cumsum(live))
    keys = np.empty((len(masks), len(rows), 2), np.int64)
    for found, mask in zip(keys, masks, strict=True):
        start, stop = (before[rows * live.shape[1] + end[live]] for end in (mask.start, mask.stop))
        hidden_before = np.append(0, np.cumsum(~mask.visible[live]))
        if mask.undefined[live].any() or (hidden_before[start] != hidden_before[stop]).any():
            return None
        found[:, 0], found[:, 1] = np.where(start < stop, start, own), np.where(start < stop, stop, own)
    return Documents(rows, positions, counted[live], keys)
