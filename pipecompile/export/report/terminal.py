"""The report as text that fits a terminal."""

from __future__ import annotations

import textwrap
from collections.abc import Callable, Iterator
from typing import Any, Self

from pipecompile.codegen.text import printable
from pipecompile.export.report.summary import Summary
from pipecompile.export.report.wording import Table, findings, headline, tables

WIDTH = 100


class Report(str):
    """A string, which notebooks show as HTML."""

    _html: Callable[[], str]

    def __new__(cls, summary: Summary, html: Callable[[], str]) -> Self:
        blocks = [_wrapped(headline(summary)), *(list(_table(table)) for table in tables(summary))]
        blocks.append([line for finding in findings(summary) for line in _wrapped(finding)])
        report = super().__new__(cls, "\n\n".join("\n".join(block) for block in blocks))
        report._html = html
        return report

    def _repr_html_(self) -> str:
        return self._html()

    def __repr__(self) -> str:
        """So that a prompt shows lines, and not one long literal."""
        return str(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)


def _table(table: Table) -> Iterator[str]:
    rows = [table.header, *table.rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    yield table.title
    for *numbers, words in rows:
        start = "".join(f"{cell.rjust(width)}  " for cell, width in zip(numbers, widths, strict=False))
        yield from _wrapped(words, start, " " * len(start))
    yield from _wrapped(table.footnote)


def _wrapped(text: str, first: str = "", later: str = "  ") -> list[str]:
    return textwrap.wrap(printable(text), WIDTH, initial_indent=first, subsequent_indent=later, break_on_hyphens=False)
