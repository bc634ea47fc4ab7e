"""The conventions of a token graph, whose rows are the batch's live tokens laid end to end.

In such a graph `b` counts a micro-batch's tokens, and `n` those of them that go on after the last attention. The
caller's own inputs keep their padded shape, which is [rows, s].
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from itertools import count, takewhile
from typing import NamedTuple

import numpy as np
import sympy

from pipecompile.ir.sizes import BATCH, ROWS, Sizes, for_whole_batch, length_symbol, selection_symbol, size_symbol

LENGTH, PADDED_ROWS = length_symbol(0), size_symbol("rows")
COUNTED = selection_symbol(0)
CACHED = size_symbol("cached")
"""The tokens of one replica, whose keys and values stay on the ranks if documents are sliced."""
LONGEST = size_symbol("longest")
"""The tokens of the longest document that cannot be cut. No micro-batch is planned for fewer."""

TOKEN_ROWS, TOKEN_POSITIONS, IS_COUNTED = "tokens.row", "tokens.position", "tokens.is_counted"
"""The inputs that say where in the padded batch each token is from, and whether it is one of the `n`."""
KEY_RANGES = "tokens.keys"
"""Begins the name of an input, on the CPU, that has each token's index and the range of its keys under one mask."""


class MaskRanges(NamedTuple):
    """Query i of row r sees exactly the keys j with start[r, i] <= j < stop[r, i] and visible[r, j].

    Each is [rows, length]. A range begins and ends with a visible key, and an empty one is 0 to 0.
    """

    start: np.ndarray
    stop: np.ndarray
    visible: np.ndarray
    """False for a key that no query sees, such as padding."""
    undefined: np.ndarray
    """The queries that have all keys hidden by a finite number, and so attend to them all. Their ranges are empty."""


@dataclass(frozen=True)
class Savings:
    """What a step computes of its padded batch."""

    positions: int
    computed: int
    """The positions on which the layers run."""
    counted: int
    """Those on which all after the last attention runs, such as the head."""
    documents: int
    is_sliced: bool
    obstacle: str | None
    """Why no more is saved."""


def ranges_input(mask: int) -> str:
    return f"{KEY_RANGES}{mask + 1 if mask else ''}"


def span_symbol(mask: int) -> sympy.Symbol:
    """span, span2, ...: how many keys a query sees on average. Only costs depend on it."""
    return size_symbol(f"span{mask + 1 if mask else ''}")


def span_symbols(sizes: Sizes) -> list[sympy.Symbol]:
    return list(takewhile(sizes.__contains__, map(span_symbol, count())))


def counts_tokens(sizes: Sizes) -> bool:
    return PADDED_ROWS in sizes


def translated(sizes: Sizes, like: Sizes) -> Sizes:
    """A micro-batch of as many positions, in the terms of another graph: tokens in place of rows, or the reverse."""
    if counts_tokens(sizes) == counts_tokens(like) or LENGTH not in sizes:
        return sizes
    length = sizes[LENGTH]
    if counts_tokens(sizes):
        return {ROWS: math.ceil(sizes[ROWS] / length), LENGTH: length, BATCH: sizes[PADDED_ROWS]}
    tokens, total = sizes[ROWS] * length, sizes[BATCH] * length
    counted = {COUNTED: tokens, for_whole_batch(COUNTED): total}
    return {**like, **sizes, ROWS: tokens, BATCH: total, PADDED_ROWS: sizes[BATCH], **counted}
