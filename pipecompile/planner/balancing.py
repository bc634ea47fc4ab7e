"""Divide a step's tokens into micro-batches of like work. Each is an array of the tokens' indices."""

from __future__ import annotations

import itertools

import numpy as np

MOST_EXCHANGES = 16


def whole_documents(bounds: np.ndarray, work: np.ndarray, parts: int, most_tokens: float = np.inf) -> list[np.ndarray]:
    """The heaviest document goes to the lightest part, and so on. `work` is each token's.

    No part is empty. None has more than `most_tokens`, if dealing the documents out in turn would achieve that.
    """
    lengths, weights = np.diff(bounds), np.add.reduceat(work, bounds[:-1])
    owners = _greedy(weights, parts)
    for _ in range(MOST_EXCHANGES):
        if not _exchange(owners, weights, parts):
            break
    if np.bincount(owners, lengths).max() > most_tokens:
        by_length, in_turn = _greedy(lengths, parts), np.argsort(np.argsort(-lengths, kind="stable")) % parts
        owners = min(owners, by_length, in_turn, key=lambda each: max(np.bincount(each, lengths).max(), most_tokens))
    of_tokens = np.repeat(owners, lengths)
    return np.split(np.argsort(of_tokens, kind="stable"), np.cumsum(np.bincount(of_tokens))[:-1])


def _greedy(weights: np.ndarray, parts: int) -> np.ndarray:
    owners, totals = np.empty(len(weights), np.int64), np.zeros(parts)
    for document in np.argsort(-weights, kind="stable"):
        owners[document] = totals.argmin()
        totals[owners[document]] += weights[document]
    return owners


def _exchange(owners: np.ndarray, weights: np.ndarray, parts: int) -> bool:
    """Swap a document of the heaviest part for a lighter one elsewhere, if that lowers the larger of the two sums."""
    totals = np.bincount(owners, weights, parts)
    own = np.flatnonzero(owners == totals.argmax())[:MOST_EXCHANGES]
    moved = weights[own, None] - weights
    gains = np.minimum(moved, totals.max() - totals[owners] - moved)
    given, taken = np.unravel_index(gains.argmax(), gains.shape)
    if gains[given, taken] <= 1e-3 * totals.max():
        return False
    owners[[own[given], taken]] = owners[[taken, own[given]]]
    return True


def slices(tokens: np.ndarray, work: np.ndarray, most_tokens: np.ndarray) -> list[np.ndarray]:
    """Cut tokens that keep their order. Later ones see more keys, so their slices are shorter.

    Each slice has its `most_tokens`. If those are too few in all, they are raised in proportion.
    """
    total, parts = len(tokens), len(most_tokens)
    most = np.minimum(most_tokens, total)
    most = np.ceil(most * max(total / most.sum(), 1)).astype(int)
    done, cuts = np.append(0, np.cumsum(work[tokens])), [0]
    for index in range(parts):
        start, left = cuts[-1], parts - index
        stop = int(np.searchsorted(done, done[start] + (done[-1] - done[start]) / left))
        least = max(start + 1, total - most[index + 1 :].sum())
        cuts.append(int(min(max(stop, least), start + most[index], total - left + 1)))
    return [tokens[start:stop] for start, stop in itertools.pairwise(cuts)]
