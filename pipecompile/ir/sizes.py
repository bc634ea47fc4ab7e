"""Symbolic sizes. Graph nodes hold them as sympy expressions among their arguments."""

from __future__ import annotations

import itertools
import re
from collections.abc import Container, Iterable, Mapping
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


def selection_symbol(index: int) -> sympy.Symbol:
    """n, n2, ...: how many elements a mask selects in a micro-batch, or how many images it has.

    In the whole batch they are all_n, all_n2, ...
    """
    return size_symbol("n" if index == 0 else f"n{index + 1}")


def new_entries_symbol(taken: Container[object]) -> sympy.Symbol:
    """entries, entries2, ...: the length of a table that describes the whole batch's images, such as their sizes."""
    symbols = (size_symbol("entries" if index == 0 else f"entries{index + 1}") for index in itertools.count())
    return next(symbol for symbol in symbols if symbol not in taken)


def concrete(value: Any, sizes: Sizes) -> Any:
    """Return the Python number or truth value of an expression. Anything else is returned as it is."""
    if isinstance(value, sympy.Integer):
        return int(value)
    return _evaluate(value, tuple(sizes.items())) if isinstance(value, sympy.Basic) else value


@lru_cache(maxsize=8192)
def _evaluate(expression: sympy.Basic, sizes: tuple[tuple[sympy.Symbol, int], ...]) -> int | float | bool:
    result = expression.xreplace({symbol: sympy.Integer(size) for symbol, size in sizes})
    if result.is_Boolean:
        return bool(result)
    return int(result) if result.is_Integer else float(result)


def as_argument(shape: Iterable[sympy.Expr]) -> list[Any]:
    """A shape as an operator takes it, with Python's integers where it has no symbol."""
    return [int(size) if size.is_Integer else size for size in shape]


def has_rows(value: Any) -> bool:
    return bool(row_symbols(value))


def row_symbols(value: Any) -> frozenset[sympy.Symbol]:
    """Those of its symbols that count something of which each micro-batch has a part."""
    return _row_symbols(value) if isinstance(value, sympy.Basic) else frozenset()


def selection_symbols(value: Any) -> frozenset[sympy.Symbol]:
    """Those of its row symbols that differ from row to row, and may be 0 in a micro-batch."""
    return row_symbols(value) - {ROWS}


@lru_cache(maxsize=8192)
def _row_symbols(expression: sympy.Basic) -> frozenset[sympy.Symbol]:
    return frozenset(symbol for symbol in expression.free_symbols if re.fullmatch(r"b|n\d*", symbol.name))


def for_whole_batch(value: Any) -> Any:
    whole = {symbol: BATCH if symbol == ROWS else size_symbol(f"all_{symbol}") for symbol in row_symbols(value)}
    return value.xreplace(whole) if whole else value


def lengths(sizes: Sizes) -> Sizes:
    return {symbol: size for symbol, size in sizes.items() if re.fullmatch(r"s\d*", symbol.name)}
