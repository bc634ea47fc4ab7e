"""Symbolic sizes. Graph nodes hold them as sympy expressions among their arguments."""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import sympy

Sizes = Mapping[sympy.Symbol, int]


def size_symbol(name: str) -> sympy.Symbol:
    return sympy.Symbol(name, integer=True, positive=True)


ROWS = size_symbol("b")
"""The rows that a graph runs on: those of one micro-batch."""

BATCH = size_symbol("batch")
"""The rows of the whole batch."""


def length_symbol(index: int) -> sympy.Symbol:
    """s, s2, s3, ...: one for each distinct length among the inputs."""
    return size_symbol("s" if index == 0 else f"s{index + 1}")


def concrete(value: Any, sizes: Sizes) -> Any:
    """Return the Python number or truth value of an expression. Anything else is returned as it is."""
    return _evaluate(value, tuple(sizes.items())) if isinstance(value, sympy.Basic) else value


@lru_cache(maxsize=8192)
def _evaluate(expression: sympy.Basic, sizes: tuple[tuple[sympy.Symbol, int], ...]) -> int | float | bool:
    result = expression.xreplace({symbol: sympy.Integer(size) for symbol, size in sizes})
    if result.is_Boolean:
        return bool(result)
    return int(result) if result.is_Integer else float(result)


def has_rows(value: Any) -> bool:
    return isinstance(value, sympy.Basic) and ROWS in _symbols(value)


@lru_cache(maxsize=8192)
def _symbols(expression: sympy.Basic) -> frozenset[sympy.Symbol]:
    return frozenset(expression.free_symbols)


def for_whole_batch(value: Any) -> Any:
    return value.xreplace({ROWS: BATCH}) if has_rows(value) else value
